"""`replay --video`: one episode as a film. It is played in this process, without Ray."""

import contextlib
import dataclasses
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import gymnasium

from rollmill._api.replay import prepare_replay
from rollmill.core.errors import ConfigError, RollmillError
from rollmill.core.loading.spec import ComponentSpec, accepted_keywords
from rollmill.core.logging import LogDestination, current_destination, episode_label
from rollmill.environments.gym import GymnasiumEnvironment
from rollmill.environments.handle import as_environment, bound_factory
from rollmill.environments.outcomes import Flag
from rollmill.policies.contract import NoPolicy
from rollmill.runtime.dataset.manifest import FrameStorage
from rollmill.runtime.dataset.reader import StoredRun
from rollmill.runtime.dataset.row_decoder import episodes_in
from rollmill.runtime.dataset.schema import ShardKind
from rollmill.runtime.driver.parts import of_part
from rollmill.runtime.driver.replay_config import config_for
from rollmill.runtime.exports.film import Film, as_picture
from rollmill.runtime.messages import Job, Key
from rollmill.runtime.plan import KEY_COLUMNS, keys_of
from rollmill.runtime.rollouts import Rollout
from rollmill.runtime.run_spec import RunSpec
from rollmill.runtime.worker.replay import difference_in
from rollmill.runtime.worker.worker import Worker

SCREENSHOT_RATE = 1


async def make_video(
    source: StoredRun, wanted: str | None, output: str, config_path: str | None, overrides: Iterable[str]
) -> str:
    """Returns a line for the user. Raises ConfigError for bad input, and RollmillError if the replay differs.

    An environment that can render is replayed. For any other, the film shows the recorded pictures.
    """
    current_destination.set(LogDestination(lambda _: None, {}))
    key, episode = _find(source, _key_of(wanted) if wanted else None)
    with contextlib.closing(Film(Path(output).expanduser())) as film:
        if any(episode.images):
            film.rate = SCREENSHOT_RATE
            for image in filter(None, episode.images):
                film.add_encoded(image)
        elif Flag.SHARED_SEED not in episode.flags:
            config = config_for(source.manifest, config_path, overrides, NoPolicy, with_graders=False)
            part = config._parts()[episode.source]
            prepared = await prepare_replay(of_part(source.manifest, episode.source), part, FrameStorage.BINARY)
            if _can_render(prepared.environment):
                await _replay(_filmed(prepared.run_spec, film), key, episode)
        if not film.frames:
            _add_observations(film, episode)
        film.publish()
    return f"{output}: {film.frames:,} frames of episode {episode_label(key)}"


def _key_of(text: str) -> Key:
    parts = text.split("/")
    if len(parts) > 3 or not all(part.isdecimal() for part in parts):
        raise ConfigError(f'--episode must be TASK, TASK/SAMPLE or ROUND/TASK/SAMPLE, such as 0/7/0, not "{text}"')
    numbers = [int(part) for part in parts]
    if len(numbers) == 1:
        numbers.append(0)  # the first sample
    if len(numbers) == 2:
        numbers.insert(0, 0)  # the first round
    round, task_index, sample = numbers
    return round, task_index, sample


def _find(source: StoredRun, wanted: Key | None) -> tuple[Key, Rollout]:
    """With no key, the episode with the lowest."""
    found = None
    for shard in source.shards[ShardKind.DATA]:
        keys = (tuple(key) for batch in source.batches_in(shard, KEY_COLUMNS) for key in keys_of(batch).tolist())
        for place, key in enumerate(keys):
            if wanted in (None, key) and (found is None or key < found[0]):
                found = (key, shard, place)
    if found is None:
        raise ConfigError(f"{source.folder} has no episode {episode_label(wanted) if wanted else 'yet'}")
    key, shard, place = found
    return key, next(episodes_in(source.row(shard, place), source.codecs, lazy_frames=True))


def _can_render(environment: object) -> bool:
    if not isinstance(environment, GymnasiumEnvironment):
        return False
    return "rgb_array" in environment.env.metadata.get("render_modes", ())


class _Camera(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Renders after the reset and after each step."""

    def __init__(self, env: gymnasium.Env[Any, Any], film: Film) -> None:
        super().__init__(env)
        self._film = film
        film.rate = env.metadata.get("render_fps") or film.rate

    def reset(self, **arguments: Any) -> Any:
        return self._filming(self.env.reset(**arguments))

    def step(self, action: Any) -> Any:
        return self._filming(self.env.step(action))

    def _filming(self, result: Any) -> Any:
        picture = as_picture(self.env.render())
        if picture is not None:
            self._film.add(picture)
        return result


def _filmed(run_spec: RunSpec, film: Film) -> RunSpec:
    spec = run_spec.environment
    rendering = dict.fromkeys(accepted_keywords(spec.load(), ["render_mode"]), "rgb_array")
    factory, settings = bound_factory(dataclasses.replace(spec, arguments={**spec.arguments, **rendering}))

    def build() -> GymnasiumEnvironment:
        environment = as_environment(factory(**settings))
        assert isinstance(environment, GymnasiumEnvironment)
        environment.env = _Camera(environment.env, film)
        return environment

    return dataclasses.replace(run_spec, environment=ComponentSpec(build, base=spec.base))


async def _replay(run_spec: RunSpec, key: Key, episode: Rollout) -> None:
    worker = Worker(run_spec, 1, "video", "video")
    try:
        report = await worker.exchange([Job(key, json.dumps(episode.task), recording=episode)], 1)
        while not (report.finished or report.failures or report.stop):
            report = await worker.exchange([], 1)
    finally:
        await worker.drain(0)
    if not report.finished:
        cause = report.stop or difference_in(report.failures[0]) or report.failures[0].error
        raise RollmillError(f"episode {episode_label(key)} did not replay: {cause}")


def _add_observations(film: Film, episode: Rollout) -> None:
    for observation in episode.observations:
        picture = as_picture(observation)
        if picture is None:
            cannot = "be replayed (shared_seed)" if Flag.SHARED_SEED in episode.flags else "be rendered as rgb_array"
            raise ConfigError(f"there is nothing to film: the episode has no pictures, and cannot {cannot}")
        film.add(picture)
