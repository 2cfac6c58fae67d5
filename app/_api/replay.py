"""`replay`: a stored run's episodes, sent through the actors again with no policy, and compared with the record."""

import bisect
import contextlib
import dataclasses
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from rollmill._api.sessions import Sessions
from rollmill.core.errors import ConfigError
from rollmill.environments.outcomes import Flag
from rollmill.policies.contract import NoPolicy
from rollmill.policies.models.budget import Usage
from rollmill.runtime.config import RunConfig
from rollmill.runtime.dataset.manifest import FrameStorage, Manifest
from rollmill.runtime.dataset.reader import StoredRun
from rollmill.runtime.driver.backlog import Backlog
from rollmill.runtime.driver.parts import Backlogs, Parts, Source, naming, of_part
from rollmill.runtime.driver.prepare import (
    Prepared,
    UnusableEnvironment,
    prepare,
)
from rollmill.runtime.driver.progress import ProgressListener
from rollmill.runtime.driver.replay_config import config_for
from rollmill.runtime.driver.run_log import RunLog
from rollmill.runtime.messages import Failure, Job, Key, Report
from rollmill.runtime.plan import Written
from rollmill.runtime.worker.episode import AGENT_IN_SANDBOX
from rollmill.runtime.worker.replay import NoEnvironment, difference_in

MAX_LISTED_EPISODES = 10


@dataclass(slots=True)
class Comparison:
    """How a replay went. It is also the scheduler's receiver, in the driver."""

    planned: int
    episodes: int = 0
    """Those that were the same."""
    different: int = 0
    failed: int = 0
    first: list[tuple[Key, str]] = field(default_factory=list)
    """The episodes with the lowest keys that were not the same, each with what happened."""
    stopped: str | None = None

    async def receive(self, report: Report) -> None:
        self.episodes += len(report.finished)
        for failure in report.failures:
            difference = difference_in(failure)
            if difference is None:
                self.failed += 1
            else:
                self.different += 1
            text = difference or _failure_text(failure)
            bisect.insort(self.first, (failure.job.key, text))
            del self.first[MAX_LISTED_EPISODES:]

    async def secure(self) -> None:
        """It keeps no rows."""


def _failure_text(failure: Failure) -> str:
    where = f"step {len(failure.actions)}" if failure.actions else failure.stage
    return f"failed at {where}: {failure.error}"


async def replay(
    source: StoredRun, config_path: str | None, overrides: Iterable[str], listener: ProgressListener
) -> Comparison:
    """Apply each episode's actions again, and compare the result with the record. Nothing is written.

    The command line calls it, in the driver. Raises ConfigError for bad input, and RollmillError if Ray fails.
    """
    with RunLog(listener.warn):
        config = config_for(source.manifest, config_path, overrides, NoPolicy, with_graders=False)
        parts: Parts = {}
        for name, part in config._parts().items():
            # A difference counts as a failure, which must neither be retried nor stop the replay.
            part.limits = part.limits.model_copy(update={"attempts": 1, "max_failure_rate": 1})
            with naming(name):
                parts[name] = await prepare_replay(of_part(source.manifest, name), part, FrameStorage.BINARY)
        sessions = Sessions(parts)
        counts = count_episodes(source)
        comparison = Comparison(counts.total())
        if not comparison.planned:
            return comparison

        jobs = {name: replay_jobs(source, name, Written(), whole_episodes=False) for name in parts}
        backlogs = Backlogs({name: Backlog(jobs[name], counts[name], 1) for name in parts})
        async with (
            sessions.started(source.manifest.run_id, backlogs, comparison, Usage()),
            contextlib.aclosing(sessions.work()) as ticks,
        ):
            async for _ in ticks:
                listener.count(comparison.planned - backlogs.unfinished, comparison.planned)
        comparison.stopped = sessions.stopped
        return comparison


async def prepare_replay(
    manifest: Manifest, config: RunConfig, frames: FrameStorage, allow_differences: bool = False
) -> Prepared:
    """As `prepare`, but for actors that replay, and that describe the environment as the stored run did."""
    try:
        prepared = await prepare(config, frames, has_graders=manifest.played_with_graders)
    except UnusableEnvironment as error:
        is_stored_environment = config.environment._base is not None
        if not is_stored_environment:
            raise
        raise ConfigError(f"{error}. If the environment has moved, name a config that has it with --config") from None

    current_info = prepared.run_spec.environment_info
    if config.environment.type is not NoEnvironment and current_info.spaces != manifest.spaces:
        raise ConfigError("the environment's spaces have changed since the run")
    stored_info = dataclasses.replace(
        current_info, name=manifest.environment, spaces=manifest.spaces, description=manifest.description
    )
    run_spec = dataclasses.replace(
        prepared.run_spec, environment_info=stored_info, replays=True, allows_differences=allow_differences
    )
    return dataclasses.replace(prepared, run_spec=run_spec)


def count_episodes(source: StoredRun) -> Counter[Source]:
    """Reads every column, so as to find a damaged shard, or an episode's second copy, before any work is done."""
    seen = Written()
    counts: Counter[Source] = Counter()
    for batch in source.batches():
        is_first_copy = seen.mark(batch)
        if not is_first_copy.all():
            raise ConfigError(f"{source.folder} holds an episode twice; see rollmill verify")
        counts.update(batch["source"].to_pylist())
    return counts


def replay_jobs(source: StoredRun, part: Source, written: Written, *, whole_episodes: bool) -> Iterator[Job]:
    """A job for each of a part's episodes that is not yet written. Its frames stay compressed until they are read."""
    for episode in source.episodes(lazy_frames=True):
        key = (episode.round, episode.task_index, episode.sample)
        if episode.source != part or key in written:
            continue
        if not whole_episodes:  # of these, a comparison needs only to know which replies were cut, and who played
            episode.messages = None
            episode.calls = [call for call in episode.calls if Flag.CUT_GENERATION in call["flags"]]
            episode.images = []
            episode.infos = [info for info in episode.infos if "oracle" in info or AGENT_IN_SANDBOX in info]
            episode.artifacts = {}
        task = json.dumps(episode.task, ensure_ascii=False)
        yield Job(key, task, task_id=episode.task_id, recording=episode, source=part)
