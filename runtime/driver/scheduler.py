"""Hands episodes to workers as they have room, and replaces the workers that are lost."""

import asyncio
import contextlib
import math
from collections import Counter
from dataclasses import dataclass, field

from rollmill.core.execution import running_time
from rollmill.core.execution.clock import Stage
from rollmill.core.execution.running_time import now
from rollmill.core.logging import log
from rollmill.runtime.config import Limits
from rollmill.runtime.driver.backlog import Backlog
from rollmill.runtime.driver.broken_graders import BrokenGraderWatch
from rollmill.runtime.driver.failure_rate import FailureRateWatch
from rollmill.runtime.driver.scheduler_protocols import Pool, Receiver, WorkerHandle
from rollmill.runtime.messages import REPORT_INTERVAL_S, Failure, Job, Key, Report, WorkerLost

# Handing out work.
REPORTS_PER_SECOND = 8  # from all workers together, as far as the longest interval allows
MAX_REPORT_INTERVAL_S = 8.0  # a lost actor loses this much finished work, and a stop takes this long to be heard
LOOKAHEAD_INTERVALS = 2  # of work wait in a worker's queue, so that it never idles between reports
MAX_QUEUED = 8192
MAX_QUEUED_IN_ALL = 500_000
WARM_UP_S = 5.0  # how long work is held back for actors that are still starting

# Starting workers.
STARTS_BETWEEN_BACKOFFS = 3
START_BACKOFF_S = 30.0  # between rounds of failed starts, while other actors are at work
WARN_OF_NO_WORKERS_S = 10.0
WARN_OF_FEW_WORKERS_S = 60.0

# Losing workers.
HEARTBEAT_GRACE_S = 10.0  # beyond step_timeout
MAX_ACCIDENTS = 3  # lost nodes that one episode may be on, before it is suspected of bringing them down
SUSPECT_GROUPS = 8  # into which a lost worker's suspects are split

# Stopping.
STOP_GRACE_S = 30.0  # when a worker asks for the stop, since model calls in flight are already paid for
WIND_DOWN_S = 8.0  # beyond the grace, for a worker's last report


@dataclass(slots=True, eq=False)
class WorkerState:
    """What the scheduler knows of one live worker."""

    worker: WorkerHandle
    index: int
    """Into the list of slots. A worker's replacement gets the same index."""
    held: dict[Key, Job] = field(default_factory=dict)
    """The jobs that it was sent and has not reported."""
    rate: float = 0.0
    """Episodes per second, smoothed."""
    has_suspects: bool = False
    is_retiring: bool = False

    def update_rate(self, report: Report, seconds: float) -> None:
        finished = len(report.finished)
        latest = (finished + len(report.failures)) / max(seconds, 0.001)
        # At most doubling, so that a few quick episodes cannot pile slow ones on one worker.
        ceiling = 2 * self.rate + 2 * finished + 2
        self.rate = min((self.rate + latest) / 2, ceiling)


class Scheduler:
    """Sees a backlog through a pool of workers. It lives on the driver's event loop, where a `RunSession` calls it.

    Exactly once: an unfinished job is either in the backlog or held by one worker, and moves with no await between.
    No hang: each wait for a worker has a deadline. `slots` has an entry for each worker: its episodes at once.
    """

    def __init__(
        self, backlog: Backlog, pool: Pool, receiver: Receiver, slots: list[int], limits: Limits, start_timeout: float
    ) -> None:
        self._backlog = backlog
        self._pool = pool
        self._receiver = receiver
        self._slots = list(slots)
        self._limits = limits
        self._start_timeout = start_timeout
        self._workers: set[WorkerState] = set()
        self._starting: set[asyncio.Task[None]] = set()
        self._backing_off = 0
        self._start_error: str | None = None
        self._accidents: Counter[Key] = Counter()
        self._graders = BrokenGraderWatch()
        self._failure_rate = FailureRateWatch(backlog, limits.max_failure_rate)
        self._has_rows_on_nodes = False
        self._receiving = 0
        """Reports that the receiver has not done with. Their rows may yet be lost."""
        self._warm_at = 0.0
        self._work_changed = asyncio.Event()
        self._ended = asyncio.Event()
        self._grace = 0.0
        self.first_ready: float | None = None
        """When the first worker had started, by the event loop's clock."""
        self.stopped: str | None = None
        """Why the run ended before its plan did."""
        self.has_broken_grader = False

    @property
    def actors(self) -> int:
        """How many workers are live."""
        return len(self._workers)

    @property
    def has_ended(self) -> bool:
        """Whether it hands out no more work."""
        return self._ended.is_set()

    def stop(self, reason: str | None, grace: float = 0.0) -> None:
        """End the run. Episodes in flight get `grace` seconds to finish, and all that have finished are collected.

        The first call's reason stands. A later call can only shorten the grace.
        """
        if self._ended.is_set():
            self._grace = min(self._grace, grace)
            return
        self.stopped = reason
        self._grace = grace
        self._ended.set()
        self._work_changed.set()

    def grow(self, slots: list[int]) -> None:
        """Take on more workers, and share the slots out anew. The list must be no shorter than before."""
        self._slots = list(slots)

    def wake(self) -> None:
        """Tell idle workers that jobs were added to the backlog."""
        self._work_changed.set()

    async def run(self) -> None:
        """Returns when a closed backlog is done or the run is stopped, with every worker killed. Call it once.

        Failed episodes and lost workers raise nothing: see `stopped`. A receiver's error comes in an ExceptionGroup.
        """
        async with asyncio.TaskGroup() as group:
            tasks: list[asyncio.Task[None]] = []
            await self._supervise(group, tasks)
            for task in self._starting:
                task.cancel()
            ended = now() + self._report_interval  # a worker hears of it only after its next report
            # Polled, because `stop` may shorten the grace meanwhile.
            while not all(task.done() for task in tasks) and now() < ended + self._grace + WIND_DOWN_S:
                await asyncio.wait(tasks, timeout=0.2)
            for task in tasks:
                task.cancel()

    async def _supervise(self, group: asyncio.TaskGroup, tasks: list[asyncio.Task[None]]) -> None:
        """Until the run ends: keeps a task in `tasks` for each wanted worker, and stops the run if none can start."""
        last_had_any = now()
        last_had_all = now()
        has_warned = False
        while not self._ended.is_set():
            for index in range(len(tasks), len(self._slots)):
                tasks.append(group.create_task(self._keep_worker_running(index)))
            running = len(self._workers)
            wanted = len(tasks)

            warn_after = WARN_OF_FEW_WORKERS_S if running else WARN_OF_NO_WORKERS_S
            if running == wanted:
                last_had_all = now()
                has_warned = False
            elif now() - last_had_all > warn_after and not has_warned:
                has_warned = True
                log.warning("waiting_for_actors", running=running, wanted=wanted, each_needs=self._pool.needs())

            if running:
                last_had_any = now()
            elif self._backing_off == wanted:
                self.stop(f"no actor could be started: {self._start_error}")
            elif now() - last_had_any > self._start_timeout:
                waited = f"{self._start_timeout:g} s (resources.start_timeout)"
                self.stop(f"no actor started within {waited}; each needs {self._pool.needs()}")

            self._work_changed.set()  # an idle worker's share grows when the warm-up ends
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(0.5):
                    await self._ended.wait()

    async def _keep_worker_running(self, index: int) -> None:
        """Starts a worker and drives it, and then its replacements, until the run ends."""
        failed_starts = 0
        while not self._ended.is_set():
            try:
                worker = await self._start_worker(index, failed_starts)
            except WorkerLost as error:
                failed_starts += 1
                self._start_error = str(error)
                log.warning("actor_failed_to_start", error=str(error))
                continue
            failed_starts = 0
            if self.first_ready is None:
                self.first_ready = asyncio.get_running_loop().time()
                self._warm_at = now() + WARM_UP_S
            state = WorkerState(worker, index)
            self._workers.add(state)
            try:
                await self._drive(state)
            except WorkerLost as loss:
                await self._recover(state, loss)
            finally:
                self._workers.discard(state)
                worker.kill()

    async def _start_worker(self, index: int, failed_starts: int) -> WorkerHandle:
        """While a task is in here it holds no jobs, so the run's end cancels it at once."""
        task = asyncio.current_task()
        assert task is not None
        self._starting.add(task)
        try:
            if failed_starts and failed_starts % STARTS_BETWEEN_BACKOFFS == 0:
                self._backing_off += 1
                await asyncio.sleep(START_BACKOFF_S)
                self._backing_off -= 1
            return await self._pool.start(self._slots[index])
        finally:
            self._starting.discard(task)

    async def _drive(self, state: WorkerState) -> None:
        """Trades jobs for reports until the run ends or the worker retires, and then drains it. Raises WorkerLost."""
        while not self._ended.is_set():
            if state.is_retiring and not state.held:
                break
            jobs = self._jobs_for(state)
            for job in jobs:
                state.held[job.key] = job
            if state.held:
                report = await self._exchange(state, jobs)
                await self._settle(state, report)
            else:
                self._work_changed.clear()
                await self._work_changed.wait()
        with contextlib.suppress(TimeoutError):
            async with running_time.timeout(self._grace + WIND_DOWN_S):
                last_report = await state.worker.drain(self._grace)
            await self._settle(state, last_report)

    async def _exchange(self, state: WorkerState, jobs: list[Job]) -> Report:
        timeout = self._limits.step_timeout + HEARTBEAT_GRACE_S
        slots = self._slots[state.index]
        awaits_jobs = self._backlog.is_open and len(state.held) < slots  # it gets none until it reports
        interval = REPORT_INTERVAL_S if awaits_jobs else self._report_interval
        sent = now()
        try:
            async with running_time.timeout(interval + timeout):
                report = await state.worker.exchange(jobs, slots, interval)
        except TimeoutError:
            raise WorkerLost(f"it was silent for over {timeout:g} s (limits.step_timeout)", is_hang=True) from None
        state.update_rate(report, now() - sent)
        return report

    @property
    def _report_interval(self) -> float:
        """The more workers, the longer. A worker whose queue runs low reports at once, all the same."""
        return min(max(len(self._slots) / REPORTS_PER_SECOND, REPORT_INTERVAL_S), MAX_REPORT_INTERVAL_S)

    def _jobs_for(self, state: WorkerState) -> list[Job]:
        """Takes the worker's next jobs from the backlog. Suspects get a worker to themselves."""
        if state.is_retiring:
            return []
        if not state.held:
            suspects = self._backlog.take_suspects()
            state.has_suspects = bool(suspects)
            if suspects:
                return suspects
        if state.has_suspects:
            return []
        return self._backlog.take(self._most_to_hold(state) - len(state.held))

    def _most_to_hold(self, state: WorkerState) -> int:
        """Enough to fill the worker's slots and its queue, but no more than its share of what is left."""
        is_warming_up = now() < self._warm_at
        workers = len(self._slots) if is_warming_up else len(self._workers)
        fair_share = math.ceil(self._backlog.unfinished / workers)
        slots = self._slots[state.index]
        lookahead = int(state.rate * LOOKAHEAD_INTERVALS * self._report_interval)
        queued = min(lookahead, MAX_QUEUED, MAX_QUEUED_IN_ALL // workers)
        if queued < slots and fair_share < 2 * slots:
            queued = 0  # near the end, a slow episode must not wait here while another worker has a free slot
        return min(slots + queued, fair_share)

    async def _settle(self, state: WorkerState, report: Report, *, is_suspect: bool = False) -> None:
        """Accounts for a report's jobs, passes it to the receiver, and stops the run if it should end."""
        backlog = self._backlog
        finished = [job for key in report.finished if (job := state.held.pop(key, None))]
        backlog.unfinished -= len(finished)
        if report.rows_on_node:
            report.rows_on_node.jobs = finished
            report.rows_on_node.play_again = self._play_again
            self._has_rows_on_nodes = True
        for job in (*report.unstarted, *(failure.job for failure in report.failures)):
            del state.held[job.key]
            self._work_changed.set()
        backlog.give_back(report.unstarted)
        report.failures = [failure for failure in report.failures if not backlog.excuse(failure)]
        for failure in report.failures:
            backlog.fail(failure, is_suspect=is_suspect)
        if report.wants_replacing:
            state.is_retiring = True
        too_many_failures = self._check_failure_rate(report, is_lethal=is_suspect)

        self._receiving += 1
        try:
            await self._receiver.receive(report)
            if self._has_rows_on_nodes and not backlog.unfinished:
                self._has_rows_on_nodes = False
                await self._receiver.secure()
        finally:
            self._receiving -= 1

        if self._limits.max_failure_rate < 1 and (reason := self._graders.reason_to_stop(report)):
            self.has_broken_grader = True
            self.stop(reason)
        elif not backlog.unfinished and not backlog.is_open:
            if not self._receiving:
                self.stop(None)
        elif report.stop:
            self.stop(report.stop, STOP_GRACE_S)
        elif too_many_failures:
            self.stop(too_many_failures)

    def _play_again(self, jobs: list[Job]) -> None:
        """They had finished, but their rows were lost with a node."""
        self._backlog.add(jobs)
        self._work_changed.set()

    def _check_failure_rate(self, report: Report, is_lethal: bool) -> str | None:
        if not (report.failures or self._failure_rate.is_sampling):
            return None
        in_flight = (min(len(state.held), self._slots[state.index]) for state in self._workers)
        held = (job for state in self._workers for job in state.held.values())
        succeeded = self._receiver.episodes + len(report.finished)
        return self._failure_rate.reason_to_stop(report, succeeded, in_flight, held, is_lethal=is_lethal)

    async def _recover(self, state: WorkerState, loss: WorkerLost) -> None:
        """Returns a lost worker's jobs to the backlog. Only one that is known to be at fault spends an attempt."""
        jobs = list(state.held.values())
        if self._ended.is_set() or not jobs:
            return
        log.warning("actor_lost", actor=state.worker.name, episodes=len(jobs), cause=str(loss))
        self._work_changed.set()

        if loss.is_accident:
            self._accidents.update(job.key for job in jobs)
            if all(self._accidents[job.key] <= MAX_ACCIDENTS for job in jobs):
                self._requeue_unchanged(state, jobs)
                return

        culprit = _find_culprit(state, loss)
        if culprit is None:
            self._backlog.suspect(jobs, self._suspect_groups(state, loss))
            return
        culprit.actor = state.worker.name
        await self._settle(state, Report(failures=[culprit]), is_suspect=True)
        self._backlog.give_back(state.held.values())

    def _requeue_unchanged(self, state: WorkerState, jobs: list[Job]) -> None:
        """An accident neither accuses these jobs nor clears them."""
        if state.has_suspects:
            self._backlog.suspect(jobs, 1)
        else:
            self._backlog.give_back(jobs)

    def _suspect_groups(self, state: WorkerState, loss: WorkerLost) -> int:
        """Into how many groups to split a lost worker's jobs, in search of the one at fault."""
        if loss.is_hang:  # each round costs a whole step_timeout, so there must be few
            has_one_slot = self._slots[state.index] == 1
            return len(state.held) if has_one_slot else 2 * SUSPECT_GROUPS
        if state.has_suspects:
            return SUSPECT_GROUPS
        return 1  # the first loss may have been a kill from outside


def _find_culprit(state: WorkerState, loss: WorkerLost) -> Failure | None:
    """The job that the loss names, or a suspect that had the worker to itself."""
    if loss.culprit and loss.culprit.job.key in state.held:
        return loss.culprit
    if state.has_suspects and len(state.held) == 1:
        (job,) = state.held.values()
        return Failure(job, Stage.ACTOR, f"the actor was lost: {loss}")
    return None
