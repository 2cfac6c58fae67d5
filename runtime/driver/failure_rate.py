"""Enforces `limits.max_failure_rate`, without taking a few bad tasks at the top of a file for a broken run."""

import random
from collections.abc import Iterable
from dataclasses import dataclass

from rollmill.core.logging import log
from rollmill.runtime.driver.backlog import Backlog
from rollmill.runtime.episode_ids import task_id_of
from rollmill.runtime.messages import Job, Key, Report

MIN_FAILURES_TO_STOP = 50
LETHAL_FAILURE_WEIGHT = 5  # towards that number, since each such failure costs several actors
SAMPLED_TASKS = 20
MAX_NAMED_TASKS = 5
MAX_NAME_CHARS = 60


@dataclass(slots=True)
class _Sample:
    """Episodes of other tasks, whose first attempts decide whether the run goes on."""

    pending: set[Key]
    size: int
    withdrawn: int
    """The backlog's count when they were drawn."""
    failed: int = 0


class FailureRateWatch:
    """The scheduler shows it each report, in the driver, once the backlog has accounted for that.

    When most episodes have failed, it moves a random sample of the other tasks to the front. If those mostly fail
    too, the run should stop. If not, the failures so far count no more.
    """

    def __init__(self, backlog: Backlog, max_rate: float) -> None:
        self._backlog = backlog
        self._max_rate = max_rate
        self._random = random.Random(0)
        self._sample: _Sample | None = None
        self._forgiven = 0
        self._forgiven_lethal = 0
        self._failing_tasks: set[tuple[int, int]] = set()
        """The round and the index of each task that has failed an attempt."""
        self._names: list[str] = []

    @property
    def is_sampling(self) -> bool:
        """If not, only reports with failures need be shown."""
        return self._sample is not None

    def reason_to_stop(
        self, report: Report, succeeded: int, in_flight: Iterable[int], held: Iterable[Job], *, is_lethal: bool
    ) -> str | None:
        """`held` are the workers' jobs, and `in_flight` how many each is playing. `is_lethal` is of the report.

        Both are read only when most episodes have failed, since there may be thousands of workers.
        """
        for failure in report.failures:
            self._note_failing(failure.job)
        if self._sample and self._sample.withdrawn != self._backlog.withdrawn:
            self._sample = None
        if self._sample:
            return self._reason(succeeded) if self._has_failed_too(self._sample, report) else None
        if not (report.failures and self._is_mostly_failing(succeeded)):
            return None
        # Episodes in flight count as successes, because failures tend to come back first.
        if not self._is_mostly_failing(succeeded + sum(in_flight)):
            return None
        self._sample = self._draw_sample(held, alone=is_lethal)
        return None if self._sample else self._reason(succeeded)

    def _note_failing(self, job: Job) -> None:
        if job.key[:2] in self._failing_tasks:
            return
        self._failing_tasks.add(job.key[:2])
        if len(self._names) < MAX_NAMED_TASKS:
            name = task_id_of(job)
            self._names.append(f'"{name[:MAX_NAME_CHARS]}"')

    def _is_mostly_failing(self, successes: int) -> bool:
        failed = self._backlog.failed - self._forgiven
        lethal = self._backlog.lethal - self._forgiven_lethal
        weighted_failures = (failed - lethal) + LETHAL_FAILURE_WEIGHT * lethal
        return weighted_failures >= MIN_FAILURES_TO_STOP and failed > self._max_rate * (failed + successes)

    def _draw_sample(self, held: Iterable[Job], *, alone: bool) -> _Sample | None:
        """None if every task that is left has failed already."""
        left = (*self._backlog.waiting(), *held)
        one_of_each = {job.key[:2]: job.key for job in left if job.key[:2] not in self._failing_tasks}
        if not one_of_each:
            return None
        keys = set(self._random.sample(list(one_of_each.values()), min(SAMPLED_TASKS, len(one_of_each))))
        self._backlog.put_first(keys, alone=alone)
        log.warning("trying_other_tasks", cause="most episodes have failed", failing=self._failing_task_names())
        return _Sample(keys, len(keys), self._backlog.withdrawn)

    def _has_failed_too(self, sample: _Sample, report: Report) -> bool:
        """Also ends a sample that can no longer fail."""
        failed = sample.pending.intersection(failure.job.key for failure in report.failures)
        sample.failed += len(failed)
        sample.pending.difference_update(failed, report.finished)
        allowed = self._max_rate * sample.size
        if sample.failed + len(sample.pending) <= allowed:
            self._sample = None
            self._forgiven = self._backlog.failed
            self._forgiven_lethal = self._backlog.lethal
        return sample.failed > allowed

    def _failing_task_names(self) -> str:
        unnamed = len(self._failing_tasks) - len(self._names)
        names = ", ".join(self._names)
        return f"{names} and {unnamed:,} more" if unnamed else names

    def _reason(self, succeeded: int) -> str:
        cause, _ = self._backlog.causes.most_common(1)[0]
        return (
            f"{self._backlog.failed} episodes have failed and {succeeded} succeeded, which is over "
            f"limits.max_failure_rate (set it to 1 to go on regardless). The tasks {self._failing_task_names()} "
            f"had errors; most with {cause}"
        )
