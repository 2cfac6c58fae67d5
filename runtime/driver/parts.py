"""A run as its parts. A mixture has one for each name, and any other run has one, called None."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

import msgspec

from rollmill.core.errors import ConfigError
from rollmill.environments.values import Description
from rollmill.runtime.config import RunConfig
from rollmill.runtime.config.sections import MIXTURE
from rollmill.runtime.dataset.descriptions import to_plain
from rollmill.runtime.dataset.manifest import FrameStorage, Manifest, PartInfo
from rollmill.runtime.driver.backlog import MAX_FAILED_TASKS, Backlog
from rollmill.runtime.driver.manifest import new_manifest, plan_info, stored_config_of
from rollmill.runtime.driver.prepare import Prepared, prepare
from rollmill.runtime.messages import Job
from rollmill.runtime.plan import Plan
from rollmill.runtime.tasks.mixtures import tasks_of_part
from rollmill.runtime.tasks.rows import Tasks

Source = str | None
Parts = dict[Source, Prepared]

_NO_DESCRIPTION = to_plain(Description(MIXTURE))
"""A mixture's, so that each of its rows has its own."""
_OWN_KEYS = ("environment", "graders", "tasks", "limits")


@contextlib.contextmanager
def naming(source: Source) -> Iterator[None]:
    """Put the part's name before a ConfigError."""
    try:
        yield
    except ConfigError as error:
        if source is None:
            raise
        raise ConfigError(f"mixture.{source}: {error}") from error.__cause__


async def prepare_parts(config: RunConfig, frames: FrameStorage) -> Parts:
    """`prepare`, for each. Raises ConfigError."""
    if config.mixture is None:
        return {None: await prepare(config, frames)}
    parts: Parts = {}
    for source, part in config._parts().items():
        with naming(source):
            prepared = await prepare(part, frames)
        info = replace(prepared.run_spec.environment_info, description=_NO_DESCRIPTION)
        parts[source] = replace(prepared, run_spec=replace(prepared.run_spec, environment_info=info))

    first, *others = parts
    for other in others:
        if parts[other].run_spec.environment_info.spaces != parts[first].run_spec.environment_info.spaces:
            raise ConfigError(
                f'the parts "{first}" and "{other}" have different spaces, so their episodes cannot share a dataset; '
                "play them as two runs"
            )
    return parts


def first_of(parts: Parts) -> Prepared:
    """For what all parts share: the seed, the spaces and the policy."""
    return next(iter(parts.values()))


def check_tasks(parts: Parts, tasks: Tasks) -> None:
    for source, prepared in parts.items():
        with naming(source):
            prepared.check_tasks(tasks_of_part(tasks, source))


async def preflight(parts: Parts) -> None:
    for source, prepared in parts.items():
        with naming(source):
            await prepared.preflight()


def manifest_of(config: RunConfig, parts: Parts, tasks: Tasks) -> Manifest:
    manifests = {
        source: new_manifest(part.config, part, tasks_of_part(tasks, source)) for source, part in parts.items()
    }
    if config.mixture is None:
        return manifests[None]
    plan = plan_info(tasks, config.group_size)
    weights = {name: part.weight for name, part in config.mixture.items()}
    return msgspec.structs.replace(joined(manifests, stored_config_of(config), weights), plan=plan)


def joined(
    manifests: Mapping[Source, Manifest], top_level: dict[str, object], weights: Mapping[str, float]
) -> Manifest:
    """A mixture's manifest, from those that its parts would have as runs of their own. The reverse of `of_part`."""
    identity: dict[str, object] = {}
    mixture = {}
    parts = {}
    sources: dict[str, str] = {}
    for source, manifest in manifests.items():
        assert source is not None
        mixture[source] = {"weight": weights[source], **{key: manifest.config[key] for key in _OWN_KEYS}}
        parts[source] = PartInfo(manifest.environment, manifest.played_with_graders)
        sources |= manifest.sources
        identity[f"mixture.{source}.weight"] = weights[source]
        for key, value in manifest.identity.items():
            identity[f"mixture.{source}.{key}" if key.startswith(_OWN_KEYS) else key] = value
    return msgspec.structs.replace(
        next(iter(manifests.values())),
        environment=MIXTURE,
        config=top_level | {"mixture": mixture},
        identity=identity,
        sources=sources,
        parts=parts,
        env_spec=None,
    )


def of_part(manifest: Manifest, source: Source) -> Manifest:
    """As if that part were the whole run, but for its plan."""
    if source is None:
        return manifest
    own = {key: manifest.config["mixture"][source][key] for key in _OWN_KEYS}
    prefix = f"mixture.{source}."
    return msgspec.structs.replace(
        manifest,
        environment=manifest.parts[source].environment,
        played_with_graders=manifest.parts[source].played_with_graders,
        config={key: value for key, value in manifest.config.items() if key != "mixture"} | own,
        identity={key.removeprefix(prefix): value for key, value in manifest.identity.items()},
        parts={},
    )


class Backlogs:
    """One for each part, so that no part waits behind another. It sums them up for the run."""

    def __init__(self, by_source: Mapping[Source, Backlog]) -> None:
        self.by_source = by_source

    @property
    def unfinished(self) -> int:
        return sum(backlog.unfinished for backlog in self.by_source.values())

    @property
    def failed(self) -> int:
        return sum(backlog.failed for backlog in self.by_source.values())

    @property
    def errors(self) -> int:
        return sum(backlog.errors for backlog in self.by_source.values())

    @property
    def causes(self) -> Counter[str]:
        return sum((backlog.causes for backlog in self.by_source.values()), Counter())

    @property
    def failed_tasks(self) -> list[str]:
        return [task for backlog in self.by_source.values() for task in backlog.failed_tasks][:MAX_FAILED_TASKS]


def missing_episodes(parts: Parts, tasks: Tasks, plan: Plan, written: int) -> Backlogs:
    """Those of the plan that are not written, of which there are `written`."""
    if None in parts:
        attempts = parts[None].config.limits.attempts
        return Backlogs({None: Backlog(plan.missing(tasks.rows()), plan.size - written, attempts)})

    def jobs_of(source: Source) -> Iterator[Job]:
        for index, entry in enumerate(tasks.entries(0)):
            if entry.source != source:
                continue
            for sample in range(plan.group_size):
                key = (0, index, sample)
                is_written = key in plan
                if not is_written:
                    yield Job(key, entry.row, task_id=entry.task_id, source=source)

    return Backlogs(
        {
            source: Backlog(jobs_of(source), sum(1 for _ in jobs_of(source)), part.config.limits.attempts)
            for source, part in parts.items()
        }
    )
