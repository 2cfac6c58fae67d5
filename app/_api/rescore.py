"""`rescore`: a replay that grades the episodes anew, and writes them to a new run."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from rollmill._api.replay import count_episodes, prepare_replay, replay_jobs
from rollmill._api.run import Run
from rollmill._api.sessions import Sessions
from rollmill.core.errors import ConfigError
from rollmill.environments.outcomes import Flag
from rollmill.policies.contract import NoPolicy
from rollmill.runtime.config import Component, RunConfig
from rollmill.runtime.dataset.bucket import open_folder
from rollmill.runtime.dataset.manifest import FrameStorage, Manifest
from rollmill.runtime.dataset.reader import StoredRun
from rollmill.runtime.driver.backlog import Backlog
from rollmill.runtime.driver.manifest import rescored_manifest
from rollmill.runtime.driver.parts import Backlogs, Source, first_of, joined, naming, of_part, preflight
from rollmill.runtime.driver.prepare import (
    Prepared,
    grader_specs,
    warn_if_answers_go_unchecked,
)
from rollmill.runtime.driver.progress import ProgressListener
from rollmill.runtime.driver.recorder import recording
from rollmill.runtime.driver.replay_config import config_for
from rollmill.runtime.driver.resume import frame_storage
from rollmill.runtime.driver.run_log import RunLog
from rollmill.runtime.grading.grader import Grader
from rollmill.runtime.messages import Job, Key
from rollmill.runtime.plan import KEY_COLUMNS, Written
from rollmill.runtime.summary import RunSummary
from rollmill.runtime.tasks.rows import Tasks
from rollmill.runtime.worker.replay import NoEnvironment

_WITHOUT_MATCHING = {"type": "question", "match": "none"}


async def rescore(
    source: StoredRun,
    config_path: str,
    output: str,
    overrides: Iterable[str],
    listener: ProgressListener,
    *,
    allow_differences: bool = False,
) -> RunSummary:
    """Write a run's episodes to a new run, graded by another config's graders. It resumes as any run does.

    The command line calls it, in the driver. Raises ConfigError for bad input, and RollmillError if Ray fails.
    """
    with RunLog(listener.warn) as run_log:
        config = config_for(source.manifest, config_path, overrides, NoPolicy, with_graders=True)
        config.output = output if "://" in output else Path(output).expanduser().absolute()
        folder = open_folder(config._destination)
        if Path(folder.root).resolve().is_relative_to(Path(source.folder.root).resolve()):
            raise ConfigError(f"the output {folder} must be outside the run that is rescored")
        configs = config._parts()
        if not any(part.graders for part in configs.values()):
            raise ConfigError(f"{config_path} has no graders")
        frames = frame_storage(config, folder, default=source.manifest.storage.frames)
        earlier = folder.earlier_manifest()
        rescores = {}
        for name, part in configs.items():
            with naming(name):
                resumed = of_part(earlier, name) if earlier and (name is None or name in earlier.parts) else None
                stored = of_part(source.manifest, name)
                rescores[name] = await _prepare_rescore(stored, part, resumed, frames, allow_differences)
        parts = {name: rescore.prepared for name, rescore in rescores.items()}
        counts = count_episodes(source)
        sessions = Sessions(parts)
        fresh_manifest = _joined_like(source.manifest, {name: rescore.manifest for name, rescore in rescores.items()})
        await preflight(parts)

        written = Written()
        async with recording(folder, fresh_manifest, first_of(parts).run_spec, Tasks(0), written, run_log) as recorder:
            if recorder.episodes:
                counts = Counter(name for key, name in _keys(source) if key not in written)
            backlogs = {}
            for name, rescore in rescores.items():
                jobs = replay_jobs(source, name, written, whole_episodes=True)
                jobs = map(_without_matching, jobs) if rescore.drops_matching else jobs
                backlogs[name] = Backlog(jobs, counts[name], configs[name].limits.attempts)
            return await Run(config, sessions, Backlogs(backlogs), recorder, listener).collect()


@dataclass(frozen=True, slots=True)
class _Rescore:
    """How one part of a run is rescored."""

    prepared: Prepared
    manifest: Manifest
    drops_matching: bool


async def _prepare_rescore(
    stored: Manifest, config: RunConfig, resumed: Manifest | None, frames: FrameStorage, allow_differences: bool
) -> _Rescore:
    if stored.config["graders"] and not config.graders:
        raise ConfigError("it had graders, and would lose their rewards; give it some, if only the same")
    drops_matching = bool(config.graders) and _drops_matching(stored, config, resumed)
    is_by_default = drops_matching and (config.environment.model_extra or {}).get("match") != "none"
    if drops_matching:
        config.environment = Component.model_validate(_WITHOUT_MATCHING)
    with_environment = [grader for grader in map(Grader, grader_specs(config)) if grader.wants_environment]
    if not with_environment:
        config.environment = Component(type=NoEnvironment)

    prepared = await prepare_replay(stored, config, frames, allow_differences)
    if all(grader.reads_diff for grader in with_environment):
        run_spec = dataclasses.replace(prepared.run_spec, replays_environment=False)
        prepared = dataclasses.replace(prepared, run_spec=run_spec)
    if is_by_default:
        warn_if_answers_go_unchecked(prepared.graders)
    manifest = rescored_manifest(stored, config, prepared)
    if drops_matching:
        manifest = msgspec.structs.replace(manifest, config=manifest.config | {"environment": _WITHOUT_MATCHING})
    return _Rescore(prepared, manifest, drops_matching)


def _joined_like(source: Manifest, manifests: dict[Source, Manifest]) -> Manifest:
    if not source.parts:
        return manifests[None]
    return joined(manifests, source.config, {name: part["weight"] for name, part in source.config["mixture"].items()})


def _drops_matching(source: Manifest, config: RunConfig, resumed: Manifest | None) -> bool:
    """Whether the new graders take the place of `question`'s own reward, as they would in a run."""
    was_question = source.config["environment"]["type"] == "question" == config.environment.type
    match = (config.environment.model_extra or {}).get("match", "auto")
    if not was_question or match not in ("auto", "none"):
        return False
    return resumed is None or resumed.config["environment"] == _WITHOUT_MATCHING  # it goes on as it began


def _without_matching(job: Job) -> Job:
    episode = job.recording
    assert episode
    if episode.steps:
        episode.rewards = [0.0]
        episode.total_reward = 0.0
        episode.infos[-1] = {}
        episode.flags = [flag for flag in episode.flags if flag != Flag.REWARD_NOT_FINITE]
    return job


def _keys(source: StoredRun) -> Iterator[tuple[Key, Source]]:
    for batch in source.batches([*KEY_COLUMNS, "source"]):
        for row in batch.to_pylist():
            yield (row["round"], row["task_index"], row["sample"]), row["source"]
