"""Hands episodes to workers as they have room, and replaces the workers that are lost."""

import asyncio
import contextlib
import math
from dataclasses import dataclass, field
from typing import Protocol

from rollmill.environments import logs
from rollmill.environments.errors import RollmillError
from rollmill.runtime.backlog import Backlog
from rollmill.runtime.config import Limits
from rollmill.runtime.plan import Job, Key
from rollmill.runtime.trace import Failure
from rollmill.runtime.worker import Report

_LOOKAHEAD = 0.5  # seconds of work that wait in a worker's queue, so that it never idles between reports
_MOST_QUEUED = 8192
_STARTS = 3
_HEAD_START = 5.0  # how long work is held back for actors that are still starting
_SILENCE = 10.0  # beyond step_timeout
_WIND_DOWN = 8.0
_FEWEST_FAILURES_TO_STOP = 50
_GRACE = 30.0


class WorkerLost(RollmillError):
    """A worker died, or could not be started."""


class WorkerHandle(Protocol):
    @property
    def name(self) -> str: ...

    async def exchange(self, jobs: list[Job]) -> Report: ...

    async def drain(self, grace: float) -> Report: ...

    def kill(self) -> None: ...


class Pool(Protocol):
    async def start(self, slots: int) -> WorkerHandle:
        """Waits for as long as there is no room for it."""

    def needs(self) -> str:
        """What a worker that has not started is waiting for."""


class Receiver(Protocol):
    @property
    def episodes(self) -> int: ...

    async def receive(self, report: Report) -> None:
        """Waits while the output is behind, which holds the workers back."""


@dataclass(slots=True, eq=False)
class _Seat:
    """One worker's term of service."""

    worker: WorkerHandle
    slots: int
    held: dict[Key, Job] = field(default_factory=dict)
    rate: float = 0.0
    has_suspects: bool = False
    is_retiring: bool = False


class Scheduler:
    def __init__(
        self, backlog: Backlog, pool: Pool, receiver: Receiver, slots: list[int], limits: Limits, start_timeout: float
    ) -> None:
        self._backlog, self._pool, self._receiver = backlog, pool, receiver
        self._slots, self._limits, self._start_timeout = slots, limits, start_timeout
        self._seats: set[_Seat] = set()
        self._starting: set[asyncio.Task[None] | None] = set()
        self._changed = asyncio.Event()
        self._ended = asyncio.Event()
        self._grace = 0.0
        self._start_error: str | None = None
        self.first_ready: float | None = None
        self.stopped: str | None = None
        """Why the run ended before its plan did."""

    def stop(self, reason: str | None, grace: float = 0.0) -> None:
        """End the run. Episodes in flight get `grace` seconds to finish, and all that have finished are collected."""
        if not self._ended.is_set():
            self.stopped, self._grace = reason, grace
            self._ended.set()
            self._changed.set()
        self._grace = min(self._grace, grace)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self._keep_filled(slots)) for slots in self._slots]
            await self._supervise(tasks)
            for task in filter(None, self._starting):
                task.cancel()
            now = asyncio.get_running_loop().time
            ended = now()
            while not all(task.done() for task in tasks) and now() < ended + self._grace + _WIND_DOWN:
                await asyncio.wait(tasks, timeout=0.2)
            for task in tasks:
                task.cancel()

    async def _supervise(self, tasks: list[asyncio.Task[None]]) -> None:
        now = asyncio.get_running_loop().time
        last_staffed, has_warned = now(), False
        while not self._ended.is_set():
            if self._seats:
                last_staffed = now()
            elif all(task.done() for task in tasks):
                self.stop(f"no actor could be started: {self._start_error}")
            elif now() - last_staffed > self._start_timeout:
                waited = f"{self._start_timeout:g} s (resources.start_timeout)"
                self.stop(f"no actor started within {waited}; each needs {self._pool.needs()}")
            elif now() - last_staffed > 10 and not has_warned:
                has_warned = True
                logs.log.warning("waiting_for_actors", each_needs=self._pool.needs())
            self._changed.set()  # an idle worker's share grows when the head start ends
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(0.5):
                    await self._ended.wait()

    async def _keep_filled(self, slots: int) -> None:
        failed_starts, task = 0, asyncio.current_task()
        while not self._ended.is_set() and failed_starts < _STARTS:
            self._starting.add(task)
            try:
                seat = _Seat(await self._pool.start(slots), slots)
            except WorkerLost as error:
                failed_starts, self._start_error = failed_starts + 1, str(error)
                logs.log.warning("actor_failed_to_start", error=str(error))
                continue
            finally:
                self._starting.discard(task)
            failed_starts = 0
            self.first_ready = self.first_ready or asyncio.get_running_loop().time()
            self._seats.add(seat)
            try:
                await self._drive(seat)
            except WorkerLost as error:
                await self._recover(seat, str(error))
            finally:
                self._seats.discard(seat)
                seat.worker.kill()

    async def _drive(self, seat: _Seat) -> None:
        now, patience = asyncio.get_running_loop().time, self._limits.step_timeout + _SILENCE
        while not self._ended.is_set() and (seat.held or not seat.is_retiring):
            jobs = self._jobs_for(seat)
            seat.held.update((job.key, job) for job in jobs)
            if not seat.held:
                self._changed.clear()
                await self._changed.wait()
                continue
            sent = now()
            try:
                async with asyncio.timeout(patience):
                    report = await seat.worker.exchange(jobs)
            except TimeoutError:
                raise WorkerLost(f"it was blocked for over {patience:g} s (limits.step_timeout)") from None
            # At most doubling, so that a few quick episodes cannot pile slow ones on one worker.
            rate = (len(report.finished) + len(report.failures)) / max(now() - sent, 0.001)
            seat.rate = min((seat.rate + rate) / 2, 2 * seat.rate + 2 * len(report.finished) + 2)
            await self._settle(seat, report)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._grace + _WIND_DOWN):
                last = await seat.worker.drain(self._grace)
            await self._settle(seat, last)

    def _jobs_for(self, seat: _Seat) -> list[Job]:
        if seat.is_retiring or (seat.has_suspects and seat.held):
            return []
        suspects = [] if seat.held else self._backlog.take_suspects()
        seat.has_suspects = bool(suspects)
        if suspects:
            return suspects
        is_early = asyncio.get_running_loop().time() < (self.first_ready or 0) + _HEAD_START
        fair_share = math.ceil(self._backlog.unfinished / len(self._slots if is_early else self._seats))
        wanted = seat.slots + min(int(seat.rate * _LOOKAHEAD), _MOST_QUEUED)
        return self._backlog.take(min(wanted, fair_share) - len(seat.held))

    async def _settle(self, seat: _Seat, report: Report, *, is_suspect: bool = False) -> None:
        backlog = self._backlog
        backlog.unfinished -= sum(seat.held.pop(key, None) is not None for key in report.finished)
        for failure in report.failures:
            del seat.held[failure.job.key]
            backlog.fail(failure, is_suspect=is_suspect)
            self._changed.set()
        seat.is_retiring |= report.wants_replacing
        await self._receiver.receive(report)
        if not backlog.unfinished:
            self.stop(None)
        elif report.stop:
            self.stop(report.stop, _GRACE)  # calls in flight are already paid for
        elif report.failures and self._is_mostly_failing():
            self.stop(f"{backlog.failed} episodes have failed, which is over limits.max_failure_rate")

    def _is_mostly_failing(self) -> bool:
        # Episodes in flight count as successes, because failures tend to come back first.
        failed = self._backlog.failed
        others = self._receiver.episodes + sum(min(len(seat.held), seat.slots) for seat in self._seats)
        return failed >= _FEWEST_FAILURES_TO_STOP and failed > self._limits.max_failure_rate * (failed + others)

    async def _recover(self, seat: _Seat, cause: str) -> None:
        jobs = list(seat.held.values())
        if self._ended.is_set() or not jobs:
            return
        logs.log.warning("actor_lost", actor=seat.worker.name, episodes=len(jobs), cause=cause)
        if len(jobs) == 1 and seat.has_suspects:
            failure = Failure(jobs[0], "actor", f"the actor was lost: {cause}", actor=seat.worker.name)
            await self._settle(seat, Report(failures=[failure]), is_suspect=True)
        else:
            self._backlog.suspect(jobs, again=seat.has_suspects)
            self._changed.set()
