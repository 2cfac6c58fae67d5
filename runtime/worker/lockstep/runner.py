"""Feeds the lockstep loop from a worker's queue, and watches it for a hang."""

import asyncio
import copy
import functools
import secrets
import threading
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from rollmill.core.errors import RollmillError
from rollmill.core.execution.clock import Stage
from rollmill.core.execution.global_rng import RandomStream
from rollmill.core.execution.running_time import now
from rollmill.core.logging import log
from rollmill.core.redaction import redact
from rollmill.environments.gym import GymnasiumEnvironment
from rollmill.environments.handle import as_environment
from rollmill.environments.lanes.contract import Lanes
from rollmill.environments.lanes.separate import SeparateLanes
from rollmill.environments.lanes.vectorized import SeededLanes, SharedSeedLanes
from rollmill.policies.contract import Policy
from rollmill.runtime.messages import Failure, Job, Key
from rollmill.runtime.run_spec import LaneKind
from rollmill.runtime.worker.context import WorkerContext
from rollmill.runtime.worker.deadlines import POLL_INTERVAL_S
from rollmill.runtime.worker.lockstep.loop import LockstepLoop
from rollmill.runtime.worker.lockstep.roster import Outcomes
from rollmill.runtime.worker.slot import MAX_TRACEBACK_LENGTH

T = TypeVar("T")

TURN_S = 0.05
"""How long the loop plays before the worker gets its results, and may give it more jobs."""


class LockstepRunner:
    """One policy's lanes. The worker calls it on the actor's event loop, and runs no slot meanwhile."""

    def __init__(self, context: WorkerContext, policy: Policy, queue: deque[Job]) -> None:
        self._context = context
        self._policy = policy
        self._player = policy.lane_player()
        self._queue = queue
        self._loop: LockstepLoop | None = None
        self._held: dict[Key, Job] = {}
        """The jobs that the loop has taken, and whose outcome the worker does not have."""
        self._quota = 0
        """How many more the loop may take in this turn. Jobs that came later may be meant for newer weights."""
        self._taking = threading.Lock()
        self.is_stuck = False
        """Its thread is in a call that never returned."""
        self.draws_globally = False

    async def run(self, width: int, may_start: Callable[[Job], bool], report: Callable[[Outcomes], None]) -> None:
        """Until its episodes have ended, and the queue's first job may not start.

        Raises RollmillError for a hang that is no one episode's, and the actor must then be given up.
        """
        async with RandomStream(secrets.randbits(32)).alone():
            loop = await self._loop_of(width)
            loop.detector.reset()
            while not (self.is_stuck or self.draws_globally):
                first = self._queue[0] if self._queue else None
                self._quota = len(self._queue) if first and may_start(first) else 0
                if not self._quota and loop.is_idle:
                    return
                take_jobs = functools.partial(self._take_jobs, first.policy if first else None)
                report(await self._play_a_turn(loop, take_jobs))

    async def _loop_of(self, width: int) -> LockstepLoop:
        if self._loop is None or self._loop.width != width:
            await self.close()
            lanes = await self._watched(functools.partial(self._build_lanes, width))
            self._loop = LockstepLoop(self._context, lanes, self._player, width)
        return self._loop

    def _build_lanes(self, width: int) -> Lanes:
        info = self._context.run_spec.environment_info
        if info.lanes is LaneKind.SEPARATE:
            return SeparateLanes(self._build_environment, width, info.reusable)
        single = self._build_environment()
        single.close()
        return (SeededLanes if info.lanes is LaneKind.SEEDED else SharedSeedLanes)(single, width)

    def _build_environment(self) -> GymnasiumEnvironment:
        context = self._context
        environment = as_environment(context.environment_factory(**copy.deepcopy(context.environment_settings)))
        assert isinstance(environment, GymnasiumEnvironment)
        return environment

    def _take_jobs(self, policy_name: str | None, wanted: int) -> list[Job]:
        """Called on the loop's thread."""
        jobs: list[Job] = []
        queue = self._queue
        with self._taking:
            for _ in range(min(wanted, self._quota)):
                if queue[0].policy != policy_name:
                    self._quota = len(jobs)
                    break
                job = queue.popleft()
                jobs.append(job)
                self._held[job.key] = job
            self._quota -= len(jobs)
        return jobs

    def take_no_more(self) -> None:
        """Call it before taking any job out of the queue."""
        with self._taking:
            self._quota = 0

    async def _play_a_turn(self, loop: LockstepLoop, take_jobs: Callable[[int], list[Job]]) -> Outcomes:
        version = self._policy.version
        try:
            outcomes: Outcomes = await self._watched(lambda: loop.play(take_jobs, version, TURN_S))
        except _LaneHangs as hang:
            return self._after_a_hang(hang.failure)
        ended = [episode.job for stacked in outcomes.finished for episode in stacked.episodes]
        for job in (*ended, *outcomes.set_aside, *(failure.job for failure in outcomes.failures)):
            del self._held[job.key]
        if loop.draws_globally:
            self.draws_globally = True
            advice = "have it draw from self.np_random"
            log.warning("lockstep_given_up", cause="the environment uses a global random generator", advice=advice)
        return outcomes

    def _after_a_hang(self, failure: Failure) -> Outcomes:
        """All that the loop holds is lost with it."""
        self.take_no_more()
        del self._held[failure.job.key]
        return Outcomes(failures=[failure], set_aside=list(self._held.values()))

    async def _watched(self, function: Callable[[], T]) -> T:
        """Run it on the thread, until one call of the user's code has lasted for `step_timeout`."""
        timeout = self._context.run_spec.limits.step_timeout
        call = self._player.thread.submit(function)
        ended = call.ended()
        activity = None
        since = now()
        while not ended.done():
            await asyncio.wait([ended], timeout=POLL_INTERVAL_S)
            loop = self._loop
            calls, stage, lane = (loop.calls, loop.stage, loop.lanes.current) if loop else (0, Stage.BUILD, None)
            if (calls, stage, lane) != activity or stage is Stage.POLICY:  # the worker watches the policy's calls
                activity = (calls, stage, lane)
                since = now()
            elif now() - since > timeout and not call.has_ended:
                raise self._hang(stage, lane, f"over {timeout:g} s (limits.step_timeout)")
        result: T = call.outcome()
        return result

    def _hang(self, stage: Stage, lane: int | None, limit: str) -> Exception:
        self.is_stuck = True
        cause = f"TimeoutError: {stage} took {limit}"
        if lane is None or self._loop is None or self._loop.job_in(lane).key not in self._held:
            return RollmillError(cause)
        stack = redact("".join(self._player.thread.stack()))[-MAX_TRACEBACK_LENGTH:]
        return _LaneHangs(Failure(self._loop.job_in(lane), stage, cause, stack))

    async def close(self) -> None:
        """Close the environments. Raises RollmillError if that hangs."""
        self.take_no_more()
        if self._loop and not self.is_stuck:
            await self._watched(self._loop.lanes.close)
        self._loop = None


class _LaneHangs(RollmillError):
    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.error)
        self.failure = failure
