"""Decides which of a worker's jobs are played in lockstep, and keeps a runner for each policy."""

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from rollmill.policies.contract import Policy
from rollmill.runtime.messages import Job, Key
from rollmill.runtime.worker.context import WorkerContext

if TYPE_CHECKING:
    from rollmill.runtime.worker.lockstep.roster import Outcomes
    from rollmill.runtime.worker.lockstep.runner import LockstepRunner


class Lockstep:
    """The worker calls it on the actor's event loop."""

    def __init__(self, context: WorkerContext, queue: deque[Job]) -> None:
        self._context = context
        self._queue = queue
        self._runners: dict[Policy, LockstepRunner] = {}
        self._is_possible = context.run_spec.environment_info.lanes is not None
        self.set_aside: set[Key] = set()
        """The queued jobs that slots must play. They are at the queue's front."""
        self.policy: Policy | None = None
        """The one that is playing in lockstep now."""
        self.is_stuck = False

    def takes(self, job: Job) -> bool:
        if not self._is_possible or job.key in self.set_aside:
            return False
        return self._context.run_spec.plays_in_lockstep(self._context.policies.for_job(job))

    async def run(self, width: int, may_start: Callable[[], bool], report: Callable[["Outcomes"], None]) -> None:
        """Play from the front of the queue for as long as it `takes` the jobs. Raises as `LockstepRunner.run` does."""
        from rollmill.runtime.worker.lockstep.runner import LockstepRunner  # which imports Gymnasium

        policies = self._context.policies
        if not self._queue:
            return
        policy = policies.for_job(self._queue[0])
        if policy not in self._runners:
            self._runners[policy] = LockstepRunner(self._context, policy, self._queue)
        runner = self._runners[policy]

        def put_back_and_report(outcomes: "Outcomes") -> None:
            self._queue.extendleft(outcomes.set_aside)
            self.set_aside.update(job.key for job in outcomes.set_aside)
            if runner.is_stuck:
                self.is_stuck = True
            if runner.draws_globally:
                self._is_possible = False
            report(outcomes)

        def is_next(job: Job) -> bool:
            return may_start() and self.takes(job) and policies.for_job(job) is policy

        self.policy = policy
        try:
            await runner.run(width, is_next, put_back_and_report)
        finally:
            self.policy = None

    def take_no_more(self) -> None:
        """Call it before taking any job out of the queue."""
        for runner in self._runners.values():
            runner.take_no_more()

    async def close(self, policy: Policy) -> None:
        """Close the environments that this policy has played in."""
        if runner := self._runners.pop(policy, None):
            await runner.close()
