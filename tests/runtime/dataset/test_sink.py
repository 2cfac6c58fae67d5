"""The real sink and scheduler, with real shards, against simulated nodes. And the contract of every shard writer."""

import asyncio
import contextlib
import itertools
import random
import tempfile
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray
from hypothesis import given, settings
from hypothesis import strategies as st

from rollmill.actors import writer_pool
from rollmill.actors.writer_pool import WriterActors
from rollmill.core.logging import LogDestination, current_destination
from rollmill.runtime.config import Limits
from rollmill.runtime.dataset import sink as sink_module
from rollmill.runtime.dataset.folder import RunFolder
from rollmill.runtime.dataset.schema import ShardKind
from rollmill.runtime.dataset.sink import Sink
from rollmill.runtime.dataset.writers import DriverWriter, Parcel, ShardEncoder, Staged
from rollmill.runtime.driver.backlog import Backlog
from rollmill.runtime.driver.scheduler import Scheduler
from rollmill.runtime.episode_ids import NO_ROW
from rollmill.runtime.messages import Job, Report, RowsOnNode
from rollmill.runtime.plan import Plan
from rollmill.runtime.totals import Totals


def rows_of(tasks, padding=0):
    """Task n earns n."""
    count = len(tasks)
    zeros = np.zeros(count, np.int64)
    columns = {"round": zeros, "task_index": np.array(tasks, np.int64), "sample": zeros, "steps": zeros + 1}
    columns |= {"total_reward": np.array(tasks, float), "attempts": zeros + 1, "flags": [["odd"]] * count}
    return pa.record_batch(columns | {"stop_reason": ["done"] * count, "text": ["x" * padding] * count})


ENCODER = ShardEncoder(rows_of([0]).schema, rows_of([0]).schema)


def sink_in(path, plan):
    return Sink(RunFolder(path), {ShardKind.DATA: ENCODER}, plan, Totals())


def parcel_of(tasks, node=None, padding=0):
    parcel = Parcel.of_batch(rows_of(tasks, padding))
    parcel.node = node
    return parcel


def shards_in(path):
    return [pq.read_table(shard)["task_index"].to_pylist() for shard in sorted(Path(path, "data").glob("*.parquet"))]


async def test_a_second_copy_is_dropped(tmp_path):
    sink = sink_in(tmp_path, Plan(7, 1))
    await sink.add_episodes(parcel_of([0, 1, 1]))
    await sink.flush()
    await sink.add_episodes(parcel_of(range(5)))
    again = []
    on_node = parcel_of([4, 5])
    on_node.rows_on_node = RowsOnNode(1, None, [Job((0, task, 0), NO_ROW) for task in (4, 5)], again.extend)
    await sink.add_episodes(on_node)
    assert [job.key for job in again] == [(0, 5, 0)]
    await sink.add_episodes(parcel_of([5]))
    await sink.flush()
    assert shards_in(tmp_path) == [[0, 1], [2, 3, 4, 5]] and sink.totals == sink.saved and sink.saved.reward == 15


async def test_a_busy_node_fills_its_own_shards_and_quiet_nodes_share_one(tmp_path, monkeypatch):
    monkeypatch.setattr(sink_module, "SHARD_BYTES", 1_000_000)
    sink = sink_in(tmp_path, Plan(1000, 1))
    for task in range(100):
        await sink.add_episodes(parcel_of([task], f"quiet {task}"))
        await sink.add_episodes(parcel_of([100 + task], "busy", padding=20_000))
    await sink.flush()
    shards = shards_in(tmp_path)
    assert sorted(itertools.chain(*shards)) == list(range(200))
    assert [min(shard) >= 100 for shard in shards] == [True, True, False]


async def test_actors_wait_while_the_writers_are_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(sink_module, "SHARD_BYTES", 1)
    sink = sink_in(tmp_path, Plan(10, 1))
    caught_up = asyncio.Event()
    stage = sink.writer.stage

    async def stage_late(parcels):
        await caught_up.wait()
        return await stage(parcels)

    sink.writer.stage = stage_late
    await sink.add_episodes(parcel_of([0], "a"))
    await sink.add_episodes(parcel_of([1], "b"))
    third = asyncio.create_task(sink.add_episodes(parcel_of([2], "a")))
    for _ in range(100):
        await asyncio.sleep(0)
    assert not third.done()
    caught_up.set()
    await third
    await sink.flush()
    assert sorted(shards_in(tmp_path)) == [[0], [1], [2]]


async def test_a_shard_that_takes_long_gets_a_warning(tmp_path, monkeypatch):
    sink = sink_in(tmp_path, Plan(10, 1))
    has_warned = asyncio.Event()
    stage = sink.writer.stage

    async def stage_late(parcels):
        await has_warned.wait()
        return await stage(parcels)

    sink.writer.stage = stage_late
    monkeypatch.setattr(sink_module, "WARN_OF_SLOW_SHARD_S", 0)
    current_destination.set(LogDestination(lambda line: "waiting_for_a_shard" in line and has_warned.set(), {}))
    await sink.add_episodes(parcel_of([0], "a"))
    await asyncio.wait_for(sink.flush(), 60)
    assert shards_in(tmp_path) == [[0]]


class Cluster:
    """The pool, the receiver and the shard writer. Rows stay on nodes, and are lost at random."""

    def __init__(self, path, plan, seed, losses):
        self.random = random.Random(seed)
        self.losses = losses
        self.sink = sink_in(path, plan)
        self.in_driver = self.sink.writer
        self.sink.writer = self

    @property
    def episodes(self):
        return self.sink.totals.episodes

    async def receive(self, report):
        if report.finished:
            await self.sink.add_episodes(Parcel.of_report(report))

    async def secure(self):
        await self.sink.flush()

    async def dawdle(self):
        for _ in range(self.random.randrange(10)):
            await asyncio.sleep(0)

    async def stage(self, parcels):
        await self.dawdle()
        lost = [parcel for parcel in parcels if parcel.rows_on_node and self.random.random() < 0.3][: self.losses]
        self.losses -= len(lost)
        kept = [
            Parcel(parcel.keys, parcel.totals, parcel.rows or parcel.rows_on_node.reference)
            for parcel in parcels
            if parcel not in lost
        ]
        return Staged((await self.in_driver.stage(kept)).draft if kept else None, lost)

    async def start(self, slots):
        return Worker(self, f"node {self.random.randrange(3)}")


class Worker:
    name = "simulated"

    def __init__(self, cluster, node):
        self.cluster = cluster
        self.node = node

    async def exchange(self, jobs, slots, interval):
        await self.cluster.dawdle()
        parcel = parcel_of([job.key[1] for job in jobs])
        report = Report([job.key for job in jobs], parcel.rows, node=self.node, totals=parcel.totals)
        if self.cluster.random.random() < 0.7:
            report.rows_on_node = RowsOnNode(parcel.size, parcel.rows)
            report.rows = []
        return report

    async def drain(self, grace):
        return Report()

    def kill(self):
        pass


@settings(max_examples=40)
@given(
    seed=st.integers(),
    tasks=st.integers(1, 60),
    slots=st.lists(st.integers(1, 5), min_size=1, max_size=5),
    losses=st.integers(0, 8),
    shard_bytes=st.sampled_from([3000, 10**6]),
)
def test_rows_that_are_lost_with_a_node_are_played_again_and_written_once(seed, tasks, slots, losses, shard_bytes):
    async def run(path):
        plan = Plan(tasks, 1)
        cluster = Cluster(path, plan, seed, losses)
        backlog = Backlog(plan.missing(itertools.repeat(NO_ROW)), plan.size, attempts=1)
        async with asyncio.timeout(60):
            await Scheduler(backlog, cluster, cluster, slots, Limits(), 60).run()
            await cluster.sink.flush()
        return cluster.sink

    with tempfile.TemporaryDirectory() as path, pytest.MonkeyPatch.context() as patch:
        patch.setattr(sink_module, "SHARD_BYTES", shard_bytes)
        sink = asyncio.run(run(path))
        assert sorted(itertools.chain(*shards_in(path))) == list(range(tasks))
    expected = Totals()
    expected.add(rows_of(range(tasks)))
    assert (sink.failure, sink.totals, sink.saved) == (None, expected, expected)


@pytest.fixture
def writer_actors(ray_instance, monkeypatch):
    monkeypatch.setattr(writer_pool, "MIN_BYTES_FOR_A_WRITER", 0)
    with contextlib.ExitStack() as stack:
        yield lambda folder: stack.enter_context(contextlib.closing(WriterActors(folder, ENCODER, {})))


def parcels_on_this_node():
    parcels = [parcel_of(tasks, ray.get_runtime_context().get_node_id()) for tasks in ([0, 1], [2])]
    parcels[0].rows_on_node = RowsOnNode(parcels[0].size, ray.put(parcels[0].rows))
    parcels[0].rows = []
    return parcels


async def check_contract(writer, folder, parcels):
    before = folder.shards()
    staged = await writer.stage(parcels)
    assert folder.shards() == before and not staged.lost and folder.names_in(".staging") == [staged.draft]
    folder.commit(staged.draft, f"data/{len(before)}.parquet")
    assert pq.read_table(folder.shards()[-1].path).equals(pa.table(rows_of([0, 1, 2])))


async def test_the_driver_stages_a_shard_and_publishes_nothing(tmp_path):
    folder = RunFolder(tmp_path)
    await check_contract(DriverWriter(folder, ENCODER), folder, [parcel_of([0, 1]), parcel_of([2])])


@pytest.mark.parametrize("reaches_output", [True, False])
async def test_so_does_a_writer_actor_and_its_death_loses_nothing(reaches_output, writer_actors, tmp_path):
    folder = RunFolder(tmp_path)
    if reaches_output:
        (tmp_path / ".staging").mkdir()
    writers = writer_actors(folder)
    await check_contract(writers, folder, parcels_on_this_node())
    (writer,) = writers._writers.values()
    assert writer.reaches_output is reaches_output

    pid = await writer.actor.__ray_call__.remote(lambda _: psutil.Process().pid)
    psutil.Process(pid).kill()
    await check_contract(writers, folder, parcels_on_this_node())
    assert writer.actor is None
