"""Plays many episodes at once in one process. An environment actor is a thin shell around this."""

import asyncio
import contextlib
import os
import socket
from collections import deque
from collections.abc import Collection, Coroutine, Sequence
from time import perf_counter
from typing import TYPE_CHECKING, Any

from rollmill.core.errors import RollmillError, explain
from rollmill.core.execution import running_time
from rollmill.core.execution.clock import Clock
from rollmill.core.execution.run_context import RunContext, current_run
from rollmill.core.loading.spec import ComponentSpec
from rollmill.core.logging import LogDestination, current_destination, log
from rollmill.core.redaction import redact
from rollmill.policies.models.budget import RateLimiter, StopRun
from rollmill.runtime.dataset.episode_buffer import EpisodeBuffer
from rollmill.runtime.dataset.row_encoder import RowEncoder
from rollmill.runtime.dataset.stacked_episodes import StackedEpisodes, joined_where_possible
from rollmill.runtime.messages import REPORT_INTERVAL_S, Failure, Job, Report
from rollmill.runtime.run_spec import RunSpec
from rollmill.runtime.worker.context import WorkerContext
from rollmill.runtime.worker.deadlines import DeadlineMonitor
from rollmill.runtime.worker.lockstep.chooser import Lockstep
from rollmill.runtime.worker.os_limits import Descriptors, DescriptorWatch, room_for_episodes
from rollmill.runtime.worker.outbox import Outbox
from rollmill.runtime.worker.slot import Slot

if TYPE_CHECKING:
    from rollmill.runtime.worker.lockstep.roster import Outcomes

HEARTBEAT_S = 1.0  # how long a report with no results is held back, at least
CLOSE_TIMEOUT_S = 3.0
STARTED_AT_ONCE = 16
MAX_SET_ASIDE_AT_ONCE = 64  # each gets a thread and an environment, where lockstep may have had thousands of lanes
MAX_LOG_LINES = 10_000
OUT_OF_DESCRIPTORS = "it ran out of file descriptors; close the files and sockets that an episode opens"


class Worker:
    """One actor's share of a run: a queue of jobs, and the slots or the lockstep loop that play them.

    The scheduler calls `exchange` over and over, one call at a time, and `drain` at the end. The calls arrive through
    the actor, on its event loop; `check` makes them directly. A failed attempt is reported, and raises nothing.
    """

    def __init__(
        self, run_spec: RunSpec, slots: int, run_id: str, name: str, rate_limiter: RateLimiter | None = None
    ) -> None:
        """Loads the user's code, and raises what that raises."""
        self._log_lines: deque[str] = deque(maxlen=MAX_LOG_LINES)
        self._log_destination = LogDestination(self._log_lines.append, {"run": run_id, "actor": name})
        self._run = RunContext(
            run_spec.environment.base, run_spec.has_graders, run_spec.local_root, run_spec.needs_diff
        )
        self._set_context_variables()
        run_spec.remember_secrets()

        self._context = WorkerContext(run_spec, slots, rate_limiter)
        self._policies = self._context.policies
        info = run_spec.environment_info
        self._outbox = Outbox(RowEncoder(self._context.codecs, info.name, info.description), name)

        self._queue: deque[Job] = deque()
        self._low_water = 0
        """At this length of the queue, it is time to ask for more."""
        self._report_is_due = asyncio.Event()
        self._wanted_slots = 0
        self._capacity = 0
        self._idle: list[Slot] = []
        self._busy: dict[Slot, asyncio.Task[None]] = {}
        self._lockstep = Lockstep(self._context, self._queue)
        self._exclusive: asyncio.Task[None] | None = None
        """Lockstep, or a policy's update, while one of them runs."""
        self.deadlines = DeadlineMonitor(self._busy, run_spec.limits.step_timeout)
        self._deadlines_task: asyncio.Task[None] | None = None

        self._stop_reason: str | None = None
        self._internal_error: str | None = None
        self._wants_replacing = False
        self._descriptor_watch = DescriptorWatch()
        self._descriptors = Descriptors.PLENTY
        """The fewest that have been left. Once they are few, no more episodes start."""
        log.info("actor_started", slots=slots, host=socket.gethostname(), pid=os.getpid())

    def _set_context_variables(self) -> None:
        """Each call from outside arrives in a context of its own."""
        current_destination.set(self._log_destination)
        current_run.set(self._run)

    async def set_policy(
        self, spec: ComponentSpec | None, inline: bool | None, version: int, weights: Sequence[Any] = ()
    ) -> None:
        """Episodes in flight keep the policy that they began with. The arguments are `OpenPolicies.replace`'s."""
        self._set_context_variables()
        self._policies.replace(spec, inline, weights, version)
        await self._close_unused_policies()

    async def set_other_policy(self, name: str, spec: ComponentSpec | None, inline: bool | None) -> None:
        """Add a policy for the jobs that name it, or without a spec remove it."""
        self._set_context_variables()
        self._policies.set_other(name, spec, inline)
        await self._close_unused_policies()

    async def update_policies(self) -> str | None:
        """Load networks and apply weights now, unless episodes are in flight. Returns why the run cannot go on."""
        self._set_context_variables()
        if self._policies.outdated() and not (self._busy or self._exclusive):
            await asyncio.shield(self._start_exclusive(self._update_policies()))
        return self._stop_reason

    async def _update_policies(self) -> None:
        try:
            for policy in self._policies.outdated():
                await policy.update(self._context.run_spec.seed)
        except RollmillError as error:
            self._stop(error)

    async def _close_unused_policies(self) -> None:
        playing = [*(slot.policy for slot in self._busy), *filter(None, [self._lockstep.policy])]
        for policy in self._policies.take_unused(playing):
            await self._lockstep.close(policy)
            await policy.close()

    def work_of(self, task: object) -> tuple[Job | None, Clock | None]:
        """What a task of the event loop is playing. The hang monitor calls this from its own thread."""
        for slot, slot_task in self._busy.copy().items():
            if slot_task is task:
                return slot.job, slot.clock
        return None, None

    async def exchange(self, jobs: list[Job], slots: int, interval: float = REPORT_INTERVAL_S) -> Report:
        """Take more jobs, and return when they are running low, or with results after `interval` seconds.

        Raises RollmillError if this worker can no longer be trusted to finish its jobs.
        """
        self._set_context_variables()
        if self._deadlines_task is None:
            self._deadlines_task = asyncio.create_task(self.deadlines.watch())
        if self._stop_reason is None:
            self._queue.extend(jobs)
        self._resize(slots)
        if self._has_given_up():
            raise RollmillError(OUT_OF_DESCRIPTORS)

        await self._start_work()
        self._outbox.report_interval = interval
        await self._wait_until_report_is_due(interval)

        cause = self._internal_error or self.deadlines.uncancellable or self._stalled_policy()
        if cause:
            raise RollmillError(cause)
        return self._report()

    async def _start_work(self) -> None:
        """Slots, lockstep and a policy's update each need the global random generators, so they take turns."""
        waiting = max(0, len(self._queue) - max(0, self._capacity - len(self._busy)))
        self._low_water = waiting // 2
        if waiting:
            self._report_is_due.clear()
        if self._exclusive or not self._queue:
            return
        if self._may_start_in_a_slot():
            most = min(self._capacity, MAX_SET_ASIDE_AT_ONCE) if self._lockstep.set_aside else self._capacity
            await self._start_slots(min(len(self._queue), most - len(self._busy)))
        elif self._busy:
            return
        elif self._policies.outdated():
            self._start_exclusive(self._update_policies())
        elif self._may_start():
            self._start_exclusive(self._lockstep.run(self._capacity, self._may_start, self._accept_outcomes))

    def _may_start(self) -> bool:
        return not (self._takes_no_more or self._policies.outdated())

    def _may_start_in_a_slot(self) -> bool:
        return bool(self._queue) and self._may_start() and not self._lockstep.takes(self._queue[0])

    @property
    def _takes_no_more(self) -> bool:
        return self._descriptors is not Descriptors.PLENTY or self._lockstep.is_stuck

    def _start_exclusive(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        async def run() -> None:
            try:
                await work
            except Exception as error:
                self._internal_error = str(error) if type(error) is RollmillError else explain(error)
            finally:
                self._exclusive = None
                self._report_is_due.set()

        self._exclusive = asyncio.create_task(run())
        return self._exclusive

    def _stalled_policy(self) -> str | None:
        timeout = self._context.run_spec.limits.step_timeout
        if any(policy.seconds_in_call > timeout for policy in self._policies):
            return f"TimeoutError: a call of the policy took over {timeout:g} s (limits.step_timeout)"
        return None

    def _stop(self, error: Exception) -> None:
        self._stop_reason = self._stop_reason or redact(str(error))
        self._empty_queue()
        self._report_is_due.set()

    def _empty_queue(self) -> list[Job]:
        self._lockstep.take_no_more()
        self._lockstep.set_aside.clear()
        jobs = list(self._queue)
        self._queue.clear()
        return jobs

    def _has_given_up(self) -> bool:
        """Whether it lacks descriptors, and has reported all that it ever will."""
        if self._descriptors is Descriptors.PLENTY or not self._outbox.is_empty:
            return False
        return self._descriptors is Descriptors.NONE or not (self._busy or self._exclusive or self._queue)

    def _resize(self, slots: int) -> None:
        if slots == self._wanted_slots:
            return
        self._wanted_slots = slots
        self._capacity = room_for_episodes(slots)
        if self._capacity < slots:
            advice = "raise ulimit -Hn, or resources.actors"
            log.warning("too_few_open_files", playing=self._capacity, wanted=slots, advice=advice)

    async def _start_slots(self, count: int) -> None:
        """A few at a time, or the first episode's request would not leave until the last episode was built."""
        for started in range(1, count + 1):
            slot = self._idle.pop() if self._idle else Slot(self._context)
            self._busy[slot] = asyncio.create_task(self._keep_busy(slot))
            if started % STARTED_AT_ONCE == 0:
                await asyncio.sleep(0)

    async def _wait_until_report_is_due(self, interval: float) -> None:
        for _ in range(max(1, int(HEARTBEAT_S / interval))):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(interval):
                    await self._report_is_due.wait()
            if self._report_is_due.is_set() or not self._outbox.is_empty:
                return

    async def _keep_busy(self, slot: Slot) -> None:
        """Play queued jobs in this slot, until there are none or there are too many slots."""
        time_slice = self._context.config.time_slice
        slice_ends = perf_counter() + time_slice
        try:
            while len(self._busy) <= self._capacity and self._may_start_in_a_slot():
                job = self._queue.popleft()
                self._lockstep.set_aside.discard(job.key)
                self._accept(await slot.run(job))
                self._wants_replacing |= slot.left_code_running
                if len(self._queue) <= self._low_water:
                    self._report_is_due.set()
                if perf_counter() > slice_ends:
                    await asyncio.sleep(0)
                    slice_ends = perf_counter() + time_slice
        except StopRun as stop:
            self._stop(stop)
        except Exception as error:  # a fault of ours; losing the job silently would hang the run
            self._internal_error = explain(error)
        finally:
            del self._busy[slot]
            self._idle.append(slot)
            if self._queue and not self._busy:  # it is another kind of work's turn
                self._report_is_due.set()

    def _accept_outcomes(self, outcomes: "Outcomes") -> None:
        for stacked in joined_where_possible(outcomes.finished):
            self._accept(stacked)
        for failure in outcomes.failures:
            self._accept(failure)
        self._wants_replacing |= self._lockstep.is_stuck
        if len(self._queue) <= self._low_water and not self._outbox.is_empty:
            self._report_is_due.set()

    def _accept(self, result: EpisodeBuffer | StackedEpisodes | Failure) -> None:
        """Put a result in the outbox, unless a lack of descriptors may have caused it."""
        left = self._descriptor_watch.left(self._capacity)
        if left is not Descriptors.PLENTY and self._descriptors is not Descriptors.NONE:
            if self._descriptors is Descriptors.PLENTY:
                log.warning("file_descriptors_running_out", advice="close what an episode opens, or raise ulimit -Hn")
            self._descriptors = left
            self._wants_replacing = True
            self._report_is_due.set()
        if self._descriptors is Descriptors.NONE:
            return  # even a success may hide an error. The actor is lost, and the scheduler looks for the culprit
        if self._descriptors is Descriptors.FEW and isinstance(result, Failure):
            result.is_blameless = True
        self._outbox.add(result)

    async def drain(self, grace: float) -> Report:
        """Start nothing more, give running episodes `grace` seconds, close everything, and report for the last time."""
        self._set_context_variables()
        self._empty_queue()
        if playing := [*self._busy.values(), *filter(None, [self._exclusive])]:
            await _wait_at_most(grace, playing)
        if self._exclusive:
            self._exclusive.cancel()
        await self._close_slots()
        if self._deadlines_task:
            self._deadlines_task.cancel()
        await self._close_shared_resources()
        return self._report()

    async def _close_slots(self) -> None:
        closing = [asyncio.create_task(slot.close()) for slot in self._idle]
        for task in self._busy.values():
            task.cancel()  # the slot then closes its environment
            closing.append(task)
        if closing:
            await _wait_at_most(CLOSE_TIMEOUT_S, closing)

    async def _close_shared_resources(self) -> None:
        closing = self._run.closing
        self._context.close_with(closing)
        for policy in self._policies:  # the stack runs backwards, so these come first
            closing.push_async_callback(self._lockstep.close, policy)
        await _wait_at_most(CLOSE_TIMEOUT_S, [asyncio.create_task(closing.aclose())])

    def _report(self) -> Report:
        self._report_is_due.clear()
        report = self._outbox.take()
        report.stop = self._stop_reason
        report.wants_replacing = self._wants_replacing
        if self._takes_no_more:
            report.unstarted = self._empty_queue()
        usage = self._context.take_usage()
        if usage.calls:
            report.usage = usage
        # One by one, since other threads may be adding lines.
        report.log_lines = [self._log_lines.popleft() for _ in range(len(self._log_lines))]
        return report


async def _wait_at_most(seconds: float, tasks: Collection[asyncio.Task[None]]) -> None:
    with contextlib.suppress(TimeoutError):
        async with running_time.timeout(seconds):
            await asyncio.wait(tasks)
