"""`run` and `arun`: checks the input, claims the output, and lets the scheduler loose on a pool of actors."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

from rollmill.actors.cluster import Instance, connected
from rollmill.actors.metrics import RayGauges
from rollmill.actors.parcels import pack_with_code
from rollmill.actors.pool import ActorPool, Kit, check_runtime_env, room_for_actors
from rollmill.actors.shipping import ship
from rollmill.environments import logs, scratch
from rollmill.environments.errors import ConfigError
from rollmill.environments.lanes import Lane, run_blocking
from rollmill.runtime.backlog import Backlog
from rollmill.runtime.blueprint import Prepared, prepare
from rollmill.runtime.config import RunConfig
from rollmill.runtime.config_file import ConfigSource, load_config
from rollmill.runtime.dataset.bucket import open_folder
from rollmill.runtime.dataset.folder import RunFolder
from rollmill.runtime.dataset.sink import count_written
from rollmill.runtime.manifest import new_manifest, resumed_manifest
from rollmill.runtime.plan import Plan
from rollmill.runtime.recorder import Journal, Recorder
from rollmill.runtime.scheduler import Scheduler
from rollmill.runtime.sizing import slots_per_actor
from rollmill.runtime.summary import Onlooker, RunSummary
from rollmill.runtime.tasks import TaskFile, Tasks


def run(config: ConfigSource) -> RunSummary:
    """Collect the episodes that a config plans and its output does not yet hold.

    Bad input raises ConfigError before anything is written. Failed episodes raise nothing: see `complete`.
    """
    return run_blocking(lambda _: arun(config))


async def arun(config: ConfigSource) -> RunSummary:
    """The async form of `run`. Cancelling it saves all that has finished."""
    return await execute(load_config(config), Onlooker())


async def execute(config: RunConfig, onlooker: Onlooker) -> RunSummary:
    journal, fields = Journal(onlooker.warn), {"actor": "driver"}
    async with contextlib.AsyncExitStack() as stack:
        stack.callback(logs.destination.reset, logs.destination.set(logs.Destination(journal.write, fields)))
        folder = open_folder(config._destination)
        check_runtime_env(config.resources)
        folder.earlier_manifest()
        tasks = Tasks(config.tasks) if isinstance(config.tasks, int) else TaskFile(config._locate(config.tasks))
        stack.callback(tasks.close)
        prepared = await prepare(config)
        prepared.check_tasks(tasks)
        parcel = pack_with_code(prepared.blueprint, prepared.blueprint.recipes)
        fresh = new_manifest(config, prepared, tasks)
        manifest = resumed_manifest(folder, fresh, tasks)
        fields["run"] = manifest["run_id"]
        if not _was_finished(folder, manifest):
            await prepared.preflight()

        await stack.enter_async_context(_claimed(folder))
        stack.callback(scratch.sweep)  # the workspaces of actors that were killed
        manifest = resumed_manifest(folder, fresh, tasks)  # again, now that no other run can change it
        for edit in manifest["source_edits"]:
            if edit["at"] == fresh["created_at"]:
                logs.log.warning("edited_since_the_last_start", files=", ".join(edit["files"]))
        plan = Plan(tasks, config.group_size)
        totals = await asyncio.to_thread(count_written, folder, plan)
        recorder = Recorder(folder, manifest, prepared.blueprint, plan, totals, journal)
        return await _Run(config, prepared, parcel, folder, plan, recorder, onlooker).collect(manifest["run_id"])


@contextlib.asynccontextmanager
async def _claimed(folder: RunFolder) -> AsyncIterator[None]:
    """On a thread, since a lease may have to be waited for. A claim that comes after a cancellation is given up."""
    lane, held = Lane(), contextlib.ExitStack()
    try:
        await lane.call(lambda: held.enter_context(folder.claim()))
        yield
    finally:
        if lane.is_stuck:
            lane.submit(held.close)
        else:
            await lane.call(held.close)
        lane.close()


def _was_finished(folder: RunFolder, manifest: dict[str, Any]) -> bool:
    """A finished run needs no model, whose server may be long gone."""
    earlier = folder.earlier_manifest()
    return earlier is not None and earlier["state"] == "complete" and earlier["plan"] == manifest["plan"]


class _Run:
    def __init__(
        self,
        config: RunConfig,
        prepared: Prepared,
        parcel: bytes,
        folder: RunFolder,
        plan: Plan,
        recorder: Recorder,
        onlooker: Onlooker,
    ) -> None:
        self._config, self._prepared, self._parcel, self._folder = config, prepared, parcel, folder
        self._plan, self._recorder, self._onlooker = plan, recorder, onlooker
        self._backlog = Backlog(plan.missing(), plan.size - recorder.episodes, config.limits.attempts)
        self._scheduler: Scheduler | None = None
        self._stopped: str | None = None

    async def collect(self, run_id: str) -> RunSummary:
        allowance, usage = self._config.limits.allowance(), self._recorder.usage
        if self._backlog.unfinished and allowance:
            self._stopped = allowance.exhausted_by(usage.tokens, usage.cost)
        if self._stopped or not self._backlog.unfinished:
            return await self._conclude()
        self._onlooker.show(self._summary())
        resources = self._config.resources
        async with connected(resources.address) as instance:
            slots = self._slots(room_for_actors(resources))
            with contextlib.closing(ActorPool(self._kit(run_id, instance), resources, slots, instance)) as pool:
                if instance is not Instance.EMBEDDED:
                    self._recorder.gauges = RayGauges(run_id)
                logs.log.info("run_started", missing=self._backlog.unfinished, actors=len(slots), slots=sum(slots))
                await self._recorder.save_state("running")
                if self._recorder.sink.failure:
                    raise ConfigError(self._recorder.sink.failure)
                if allowance:
                    pool.limit_spending(allowance, usage)
                limits = self._config.limits
                self._scheduler = Scheduler(self._backlog, pool, self._recorder, slots, limits, resources.start_timeout)
                try:
                    await self._watch(self._scheduler, instance)
                finally:
                    summary = await self._conclude()
        return summary

    def _slots(self, room: int) -> list[int]:
        return slots_per_actor(self._config.resources, self._prepared, room, max(1, self._backlog.unfinished))

    def _kit(self, run_id: str, instance: Instance) -> Kit:
        config, shipment = self._config, None
        if instance is Instance.CLUSTER:
            extras = map(config._locate, config.resources.files)
            shipment = ship(self._prepared.blueprint.recipes, config._base, extras, self._folder.location)
        return Kit(self._parcel, self._prepared.surroundings, shipment, run_id)

    async def _take_up_new_nodes(self, scheduler: Scheduler) -> None:
        with contextlib.closing(Lane()) as lane:  # the call blocks for as long as the head is away
            while True:
                await asyncio.sleep(2)
                with contextlib.suppress(Exception):
                    scheduler.grow(self._slots(await lane.call(lambda: room_for_actors(self._config.resources))))

    async def _watch(self, scheduler: Scheduler, instance: Instance) -> None:
        scheduling = asyncio.create_task(scheduler.run())
        growing = asyncio.create_task(self._take_up_new_nodes(scheduler)) if instance is Instance.CLUSTER else None
        try:
            while not scheduling.done():
                await asyncio.wait([scheduling], timeout=0.25)
                await self._recorder.tend()
                if failure := self._recorder.sink.failure:
                    scheduler.stop(failure)
                self._onlooker.show(self._summary())
                self._recorder.gauges.level("actors", scheduler.actors)
                self._recorder.gauges.level("episodes_left", self._backlog.unfinished)
        finally:
            if growing:
                growing.cancel()
            scheduler.stop("interrupted")  # only a cancellation finds it still running
            await scheduling

    async def _conclude(self) -> RunSummary:
        sink = self._recorder.sink
        await sink.flush()
        if sink.failure:  # what was counted as it came may not all be on disk
            sink.totals = sink.saved
        self._stopped = sink.failure or self._stopped or (self._scheduler.stopped if self._scheduler else None)
        if sink.totals.episodes == self._plan.size:
            self._stopped = None
        summary = self._summary()
        logs.log.info("run_ended", episodes=summary.episodes, failed=summary.failed, stopped=summary.stopped)
        await self._recorder.save_state("complete" if summary.complete else "incomplete", summary.stopped)
        self._onlooker.end(summary)
        return summary

    def _summary(self) -> RunSummary:
        totals, usage, backlog = self._recorder.sink.totals, self._recorder.usage, self._backlog
        began = self._scheduler and self._scheduler.first_ready
        latencies = sorted(usage.latencies)
        return RunSummary(
            output=self._folder.location,
            planned=self._plan.size,
            episodes=totals.episodes,
            failed=backlog.failed,
            errors=backlog.errors,
            commonest_error=next((cause for cause, _ in backlog.causes.most_common(1)), None),
            retried=totals.retried,
            ungraded=totals.episodes - totals.graded,
            steps=totals.steps,
            mean_reward=totals.mean_reward,
            stop_reasons=dict(totals.stop_reasons.most_common()),
            flags=dict(totals.flags.most_common()),
            tokens=usage.tokens,
            cost=usage.cost,
            latency={f"p{p}": latencies[len(latencies) * p // 100] for p in (50, 90, 99) if latencies},
            seconds=asyncio.get_running_loop().time() - began if began else 0.0,
            stopped=self._stopped,
        )
