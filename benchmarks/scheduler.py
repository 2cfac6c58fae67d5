"""The real scheduler, plan, backlog and sink against simulated actors and writers. No Ray, and no rows."""

import argparse
import asyncio
import itertools
import resource
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa

from rollmill.core.execution.garbage import collect_less_often
from rollmill.runtime.config import Limits
from rollmill.runtime.dataset.bucket import open_folder
from rollmill.runtime.dataset.folder import RunFolder
from rollmill.runtime.dataset.schema import ShardKind
from rollmill.runtime.dataset.sink import Sink
from rollmill.runtime.dataset.writers import Parcel, ShardEncoder, Staged
from rollmill.runtime.driver.backlog import Backlog
from rollmill.runtime.driver.scheduler import Scheduler
from rollmill.runtime.episode_ids import NO_ROW
from rollmill.runtime.messages import Job, Report, RowsOnNode
from rollmill.runtime.plan import Plan
from rollmill.runtime.totals import Totals

ACTORS_PER_NODE = 100
SLOTS = 16
ROW_BYTES = 10_000
PLAYING_S = 0.25


class Actor:
    """It plays whatever it is given in a quarter of a second, and leaves the rows on its node."""

    def __init__(self, number: int) -> None:
        self.name = f"actor-{number}"
        self.node = f"node-{number // ACTORS_PER_NODE}"

    async def exchange(self, jobs: list[Job], slots: int, interval: float) -> Report:
        await asyncio.sleep(PLAYING_S)
        rows = RowsOnNode(ROW_BYTES * len(jobs)) if jobs else None
        return Report([job.key for job in jobs], rows_on_node=rows, node=self.node, totals=Totals(len(jobs)))

    async def drain(self, grace: float) -> Report:
        return Report()

    def kill(self) -> None:
        pass


class Simulation:
    """The pool, the receiver and the writers. Each shard is an empty file, which the sink commits as any other."""

    def __init__(self, plan: Plan, folder: RunFolder) -> None:
        self._folder = folder
        self._numbers = itertools.count()
        encoders = dict.fromkeys(ShardKind, ShardEncoder(pa.schema([]), pa.schema([])))
        self.sink = Sink(folder, encoders, plan, Totals())
        self.sink.writer = self

    @property
    def episodes(self) -> int:
        return self.sink.totals.episodes

    async def start(self, slots: int) -> Actor:
        return Actor(next(self._numbers))

    def needs(self) -> str:
        return "nothing"

    async def receive(self, report: Report) -> None:
        if report.finished:
            await self.sink.add_episodes(Parcel.of_report(report))

    async def secure(self) -> None:
        await self.sink.flush()

    async def stage(self, parcels: Sequence[Parcel]) -> Staged:
        return Staged(await asyncio.to_thread(self._folder.stage, lambda file: None))


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--actors", type=int, default=10_000)
    parser.add_argument("--episodes", type=int, default=100_000_000)
    options = parser.parse_args()
    collect_less_often()  # as `rollmill run` does
    plan = Plan(options.episodes // 10, 10)
    backlog = Backlog(plan.missing(itertools.repeat(NO_ROW)), plan.size, 3)
    with tempfile.TemporaryDirectory() as name, (folder := open_folder(Path(name, "run"))).claim():
        world = Simulation(plan, folder)
        started = time.perf_counter()
        await Scheduler(backlog, world, world, [SLOTS] * options.actors, Limits(), 60).run()
        seconds = time.perf_counter() - started
        assert world.sink.saved.episodes == plan.size, world.sink.failure
        shards = len(folder.names_in("data"))
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{plan.size:,} episodes in {seconds:.0f} s and {shards:,} commits; peak memory {megabytes:.0f} MB")
    assert next(plan.missing(itertools.repeat(NO_ROW)), None) is None


if __name__ == "__main__":
    asyncio.run(main())
