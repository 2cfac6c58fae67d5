"""Puts episodes together into groups for a `Collector`, and lets no more be played than its consumer has room for."""

import asyncio
import dataclasses
import itertools
import logging
import math
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import StrEnum

import pyarrow as pa

from rollmill.core.errors import RollmillError
from rollmill.core.logging import episode_label
from rollmill.policies.models.budget import Usage
from rollmill.runtime.dataset.row_decoder import episodes_in
from rollmill.runtime.dataset.schema import episode_schema
from rollmill.runtime.driver.backlog import Backlog
from rollmill.runtime.driver.parts import Backlogs, Parts, first_of
from rollmill.runtime.driver.recorder import Recorder
from rollmill.runtime.messages import EVALUATION_ROUND, Failure, Job, Report
from rollmill.runtime.rollouts import Group, Rollout, advantages_of
from rollmill.runtime.tasks.rows import Tasks

MAX_STRETCH = 8

_logger = logging.getLogger("rollmill")


class DropReason(StrEnum):
    """Why a group was not delivered. The values are the keys of `Collector.dropped`."""

    FAILED = "failed"
    STALE = "stale"
    NO_SPREAD = "no_spread"


@dataclass(slots=True)
class _PendingGroup:
    """One task's jobs, and what has come back for them."""

    feed: "Feed"
    jobs: list[Job]
    episodes: list[Rollout] = field(default_factory=list)
    rows: list[pa.RecordBatch] = field(default_factory=list)
    """The same episodes, each as a batch of one row, if they are to be written."""
    errors: list[str] = field(default_factory=list)
    """One for each job that has spent all its attempts."""

    @property
    def is_complete(self) -> bool:
        return len(self.episodes) + len(self.errors) == len(self.jobs)


@dataclass(slots=True)
class Feed:
    """The groups that one consumer asked for. At most `window` of them are being played, or waiting to be taken.

    Only those groups hold decoded episodes, so the window also bounds its memory.
    """

    unstarted: Iterator[list[Job]]
    """The jobs of each group that is not yet queued. A round begins when its first group is."""
    window: int
    is_evaluation: bool = False
    """Whether its groups are delivered as they are, and never written."""
    wanted_episodes: int = 0
    """While fewer are unfinished, the window stretches, since a group may be waiting for just one slow episode."""
    unfinished_episodes: int = 0
    playing: int = 0
    complete: deque[_PendingGroup] = field(default_factory=deque)
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when a group is complete, or the collector stops."""
    dropped_in_a_row: int = 0
    max_dropped_in_a_row: float = math.inf
    is_closed: bool = False

    @property
    def has_room(self) -> bool:
        if self.is_closed:
            return False
        groups = self.playing + len(self.complete)
        is_consumer_waiting = len(self.complete) < self.window / 2
        may_stretch = self.unfinished_episodes < self.wanted_episodes and is_consumer_waiting
        return groups < (MAX_STRETCH if may_stretch else 1) * self.window


class GroupAssembler:
    """The scheduler's receiver for a `Collector`, and the source of its jobs.

    It lives in the driver, and all its methods must be called on the scheduler's event loop. A group is written when
    it is taken, and not when it arrives, so that a stale one can be played again under the same keys.
    """

    def __init__(self, parts: Parts, max_staleness: int | None, drop_no_spread: bool) -> None:
        self._codecs = first_of(parts).run_spec.codecs()
        self._schema = episode_schema(self._codecs)
        self._max_attempts = {source: part.run_spec.limits.attempts for source, part in parts.items()}
        self._max_staleness = max_staleness
        self._drop_no_spread = drop_no_spread
        self._playing: dict[tuple[int, int], _PendingGroup] = {}
        """By round and task index."""
        self._evaluations = 0
        self._end_reason: str | None = None
        self.backlogs = Backlogs(
            {source: Backlog(iter(()), 0, attempts, is_open=True) for source, attempts in self._max_attempts.items()}
        )
        self.recorder: Recorder | None = None
        self.on_new_jobs: Callable[[], None] = lambda: None
        self.next_round_number = 0
        self.policy_version = 0
        self.episodes = 0
        """How many have finished, whether or not they were delivered."""
        self.dropped: Counter[DropReason] = Counter()
        self.usage = Usage()

    def rounds_of(self, tasks: Tasks, group_size: int, rounds: int | None) -> Iterator[list[Job]]:
        """For a `Feed`. With None, they have no end."""
        for _ in itertools.count() if rounds is None else range(rounds):
            number = self.next_round_number
            self.next_round_number += 1
            yield from _groups_of(tasks, group_size, number, None)

    def evaluation_of(self, tasks: Tasks, group_size: int, policy: str | None) -> Iterator[list[Job]]:
        """For a `Feed`. Each has a round of its own below 0, so that its keys are its own."""
        number = EVALUATION_ROUND - self._evaluations
        self._evaluations += 1
        yield from _groups_of(tasks, group_size, number, policy)

    def close(self, feed: Feed) -> None:
        """The collector must call it in the end. What is already with an actor is played, and thrown away."""
        feed.is_closed = True
        keys = [key for key, pending in self._playing.items() if pending.feed is feed]
        for key in keys:
            del self._playing[key]
        for backlog in self.backlogs.by_source.values():
            backlog.withdraw({round for round, _ in keys})

    def end(self, reason: str) -> None:
        """Say that no more episodes will come. The first reason is kept."""
        if not self._end_reason:
            self._end_reason = reason
        for pending in self._playing.values():
            pending.feed.changed.set()

    async def take(self, feed: Feed) -> Group | None:
        """The next complete group, or None when the feed has no more. Raises RollmillError if none can come."""
        while True:
            self._fill_window(feed)
            if feed.dropped_in_a_row >= feed.max_dropped_in_a_row:
                counts = {str(reason): count for reason, count in self.dropped.items()}
                raise RollmillError(f"{feed.dropped_in_a_row:,} groups in a row were dropped; so far: {counts}")
            if feed.complete:
                group = await self._accept_or_drop(feed.complete.popleft())
                if group:
                    feed.dropped_in_a_row = 0
                    self._fill_window(feed)
                    return group
            elif not feed.playing or feed.is_closed:
                return None
            elif self._end_reason:
                raise RollmillError(f"the collector has stopped: {self._end_reason}")
            else:
                feed.changed.clear()
                await feed.changed.wait()

    def _fill_window(self, feed: Feed) -> None:
        while feed.has_room and (jobs := next(feed.unstarted, None)):
            self._queue_group(feed, jobs)

    def _queue_group(self, feed: Feed, jobs: list[Job]) -> None:
        self._playing[jobs[0].key[:2]] = _PendingGroup(feed, jobs)
        feed.playing += 1
        feed.unfinished_episodes += len(jobs)
        self.backlogs.by_source[jobs[0].source].add(jobs)
        self.on_new_jobs()

    async def _accept_or_drop(self, pending: _PendingGroup) -> Group | None:
        """None if the group is dropped. One without spread is written all the same."""
        feed = pending.feed
        if pending.errors:
            if not feed.is_evaluation:
                self.dropped[DropReason.FAILED] += 1
            feed.dropped_in_a_row += 1
            round, index, sample = pending.jobs[0].key
            label = episode_label((max(round, EVALUATION_ROUND), index, sample))
            _logger.warning("dropped the group of episode %s: %s", label, pending.errors[0])
            return None
        if feed.is_evaluation:
            for episode in pending.episodes:
                episode.round = EVALUATION_ROUND
            return _group_of(pending.episodes)
        if self._is_stale(pending):
            self.dropped[DropReason.STALE] += 1
            self._queue_group(feed, pending.jobs)  # to skip it would favour the tasks whose episodes are short
            return None
        if self.recorder:
            await self.recorder.add(pa.concat_batches(pending.rows))
        group = _group_of(pending.episodes)
        if self._drop_no_spread and not has_spread(group):
            self.dropped[DropReason.NO_SPREAD] += 1
            feed.dropped_in_a_row += 1
            return None
        return group

    def _is_stale(self, pending: _PendingGroup) -> bool:
        if self._max_staleness is None:
            return False
        oldest_version = min(episode.policy_version for episode in pending.episodes)
        return self.policy_version - oldest_version > self._max_staleness

    async def receive(self, report: Report) -> None:
        """Called by the scheduler. The recorder gets the logs, usage and failures now, and the rows later."""
        if report.usage:
            self.usage.add(report.usage)
        if self.recorder:
            failures = [failure for failure in report.failures if failure.job.key[0] > EVALUATION_ROUND]
            await self.recorder.receive(dataclasses.replace(report, finished=[], rows=[], failures=failures))
        else:
            for line in report.log_lines:
                _logger.info(line)
        for rows in report.rows:
            self._add_episodes(pa.ipc.read_record_batch(rows, self._schema))
        for failure in report.failures:
            self._add_failure(failure)

    async def secure(self) -> None:
        """All its rows come to the driver."""

    def _add_episodes(self, batch: pa.RecordBatch) -> None:
        self.episodes += len(batch)
        # Never the whole batch as a list: with compressed frames, that of an abandoned round can be gigabytes.
        for position, episode in enumerate(episodes_in(batch, self._codecs)):
            pending = self._playing.get((episode.round, episode.task_index))
            if pending is None:
                continue
            pending.episodes.append(episode)
            if self.recorder:
                pending.rows.append(batch.slice(position, 1))
            self._hand_over_if_complete(pending)

    def _add_failure(self, failure: Failure) -> None:
        if failure.job.attempt < self._max_attempts[failure.job.source]:  # the backlog will retry it
            return
        pending = self._playing.get(failure.job.key[:2])
        if pending is not None:
            pending.errors.append(failure.error)
            self._hand_over_if_complete(pending)

    def _hand_over_if_complete(self, pending: _PendingGroup) -> None:
        """Called for each episode that has ended."""
        pending.feed.unfinished_episodes -= 1
        if pending.is_complete:
            del self._playing[pending.jobs[0].key[:2]]
            pending.feed.playing -= 1
            pending.feed.complete.append(pending)
            pending.feed.changed.set()
        self._fill_window(pending.feed)


def _groups_of(tasks: Tasks, group_size: int, round: int, policy: str | None) -> Iterator[list[Job]]:
    for index, entry in enumerate(tasks.entries(max(round, EVALUATION_ROUND))):
        first = Job((round, index, 0), entry.row, task_id=entry.task_id, policy=policy, source=entry.source)
        yield [first._replace(key=(round, index, sample)) for sample in range(group_size)]


def _group_of(episodes: list[Rollout]) -> Group:
    episodes = sorted(episodes, key=lambda episode: episode.sample)
    advantages = advantages_of([episode.total_reward for episode in episodes])
    first = episodes[0]
    return Group(first.task, first.round, first.task_index, episodes, advantages)


def has_spread(group: Group) -> bool:
    distinct_rewards = {episode.total_reward for episode in group.episodes if episode.total_reward is not None}
    return len(distinct_rewards) > 1
