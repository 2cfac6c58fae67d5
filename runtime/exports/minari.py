"""`minari`: a dataset folder, written by Minari's own code. Minari is optional, so it is imported only when used."""

import contextlib
import json
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from rollmill.core.errors import ConfigError
from rollmill.core.logging import log
from rollmill.environments.outcomes import Flag
from rollmill.environments.values import Description
from rollmill.runtime.dataset.descriptions import described_in
from rollmill.runtime.dataset.reader import StoredRun
from rollmill.runtime.dataset.spaces import SpaceSpec, members_of
from rollmill.runtime.exports.files import Output, Rows
from rollmill.runtime.exports.format import Format, LeftOut
from rollmill.runtime.exports.minari_infos import stacked_infos
from rollmill.runtime.exports.options import Options
from rollmill.runtime.exports.reasons import Reason
from rollmill.runtime.rollouts import Rollout

if TYPE_CHECKING:
    import gymnasium
    from minari import MinariDataset
    from minari.data_collector import EpisodeBuffer

_DATASET_NAME = re.compile(r"[\w-]+-v\d+")
_DATASETS_PATH_VARIABLE = "MINARI_DATASETS_PATH"


class Minari(Format):
    """A row is a whole episode. Its frames stay compressed until it is written, so only one is decoded at a time."""

    def __init__(self, run: StoredRun, options: Options) -> None:
        super().__init__(run, options)
        spaces = run.manifest.spaces
        if not (_is_standard(spaces.observation) and _is_standard(spaces.action)):
            raise ConfigError(
                "minari needs an environment with standard Gymnasium spaces; try --format transitions, "
                "or record with a wrapper that leaves out the others, as ImgObsWrapper does for MiniGrid's mission"
            )
        try:
            import h5py  # noqa: F401
            import minari.data_collector  # noqa: F401
        except ImportError:
            raise ConfigError("this format needs Minari. Install it with: pip install 'minari[hdf5]' pillow") from None
        self._description = described_in(run.manifest)
        if run.manifest.env_spec is None:
            log.warning("no_env_spec", effect="recover_environment() will not work on this export")

    def open(self, path: Path) -> Output:
        return _DatasetFolder(path, self._description, self.run.manifest.env_spec)

    def rows_of(self, episode: Rollout, advantage: float | None, is_best: bool) -> Iterator[Rollout]:
        if not episode.steps:
            raise LeftOut(Reason.NO_STEP)
        space: Any = self._description.action_space
        if Flag.ACTION_ERROR in episode.flags and not all(map(space.contains, episode.actions)):
            raise LeftOut(Reason.ACTION_OUTSIDE_SPACE)
        yield episode


def _is_standard(space: SpaceSpec | None) -> bool:
    if space is None or space["type"] == "Other":
        return False
    return all(map(_is_standard, members_of(space)))


class _DatasetFolder(Output):
    """The draft is a folder of Minari datasets, with this one alone in it."""

    def __init__(self, path: Path, description: Description, env_spec: dict[str, Any] | None) -> None:
        super().__init__(path)
        if not _DATASET_NAME.fullmatch(path.name):
            raise ConfigError(f"a Minari dataset is a folder with a name like cartpole-v0, not {path.name}")
        if path.exists():
            raise ConfigError(f"the output {path} exists")
        self._description = description
        self._env_spec = env_spec
        self._dataset: MinariDataset | None = None
        self._draft.make_folder()

    def write(self, rows: Rows) -> None:
        buffers = [_to_buffer(episode) for episode in rows]
        if self._dataset is None:
            self._dataset = self._create(buffers)
        else:
            self._dataset.update_dataset_from_buffer(buffers)

    def _create(self, buffers: list["EpisodeBuffer"]) -> "MinariDataset":
        import minari

        # Minari warns of each field about the author that is left empty.
        with _datasets_path(self._draft.path), warnings.catch_warnings(action="ignore"):
            return minari.create_dataset_from_buffers(
                self.path.name,
                buffers,
                env=_holder_of(self._env_spec) if self._env_spec else None,
                observation_space=self._description.observation_space,
                action_space=self._description.action_space,
                description=f"Episodes of {self._description.name}, collected by rollmill",
                data_format="hdf5",
                jpeg_encoding=False,  # its default would alter pictures
            )

    def publish(self) -> None:
        if self._dataset is not None:
            os.rename(self._draft.path / self.path.name, self.path)


def _holder_of(env_spec: dict[str, Any]) -> "gymnasium.Env[Any, Any]":
    """Given the spec itself, Minari would build the environment. An export runs nothing that a run names."""
    import gymnasium

    holder = gymnasium.Env[Any, Any]()
    holder.spec = gymnasium.envs.registration.EnvSpec.from_json(json.dumps(env_spec))
    return holder


@contextlib.contextmanager
def _datasets_path(folder: Path) -> Iterator[None]:
    """Minari takes the place of a new dataset only from an environment variable."""
    before = os.environ.get(_DATASETS_PATH_VARIABLE)
    os.environ[_DATASETS_PATH_VARIABLE] = str(folder.absolute())
    try:
        yield
    finally:
        if before is None:
            del os.environ[_DATASETS_PATH_VARIABLE]
        else:
            os.environ[_DATASETS_PATH_VARIABLE] = before


def _to_buffer(episode: Rollout) -> "EpisodeBuffer":
    from minari.data_collector import EpisodeBuffer

    rewards = list(episode.rewards)
    if episode.scores and episode.total_reward is not None:
        grader_reward = episode.total_reward - sum(rewards)
        rewards[-1] += grader_reward
    before_last_step = [False] * (episode.steps - 1)
    return EpisodeBuffer(
        seed=episode.env_seed,
        observations=_stack(episode.observations),
        actions=_stack(episode.actions),
        rewards=rewards,
        terminations=[*before_last_step, episode.terminated],
        truncations=[*before_last_step, episode.truncated],
        infos=stacked_infos(episode.infos),
    )


def _stack(values: Sequence[Any]) -> Any:
    """The values as one array, or as a dict or a tuple of arrays. It is filled in place, so no frame is held twice."""
    stacked = _empty_stack(values[0], len(values))
    for step, value in enumerate(values):
        _put(stacked, step, value)
    return stacked


def _empty_stack(example: Any, length: int) -> Any:
    if isinstance(example, dict):
        return {key: _empty_stack(item, length) for key, item in example.items()}
    if isinstance(example, tuple):
        return tuple(_empty_stack(item, length) for item in example)
    if isinstance(example, str):
        return [""] * length
    array = np.asarray(example)
    return np.empty((length, *array.shape), array.dtype)


def _put(stacked: Any, step: int, value: Any) -> None:
    if isinstance(value, dict):
        for key, item in value.items():
            _put(stacked[key], step, item)
    elif isinstance(value, tuple):
        for member, item in zip(stacked, value, strict=True):
            _put(member, step, item)
    else:
        stacked[step] = value
