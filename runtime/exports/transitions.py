"""`transitions`: a row for each step, under RLlib's column names."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rollmill.core.errors import ConfigError
from rollmill.runtime.dataset.codecs import codec_for
from rollmill.runtime.dataset.manifest import FrameStorage
from rollmill.runtime.dataset.reader import StoredRun
from rollmill.runtime.dataset.spaces import SpaceSpec, members_of
from rollmill.runtime.exports.files import Output, Rows
from rollmill.runtime.exports.format import Format
from rollmill.runtime.exports.options import Options
from rollmill.runtime.exports.output_columns import OutputColumns
from rollmill.runtime.exports.reasons import Reason
from rollmill.runtime.exports.selection import Choice
from rollmill.runtime.plan import KEY_COLUMNS

MAX_CHUNK_BYTES = 2**20
"""Of decoded arrays. It is small because both writers take many times the size of a list of bytes."""


class Transitions(Format):
    """Works on Arrow arrays, a chunk of steps at a time, so that no episode is ever decoded whole."""

    def __init__(self, run: StoredRun, options: Options) -> None:
        """With `--tensors`, arrays of several axes get Arrow's tensor type, in place of nested lists."""
        super().__init__(run, options)
        self._as_tensors = options.as_tensors
        self._spaces = run.manifest.spaces
        self._storage = run.manifest.storage.frames
        row_bytes = 2 * _array_bytes(self._spaces.observation) + _array_bytes(self._spaces.action)
        self._steps_per_chunk = math.ceil(MAX_CHUNK_BYTES / max(1, row_bytes))
        self.schema = pa.schema(
            [
                ("eps_id", pa.string()),
                ("t", pa.int64()),
                ("obs", self._exported_type(self._spaces.observation)),
                ("actions", self._exported_type(self._spaces.action)),
                ("rewards", pa.float64()),
                ("new_obs", self._exported_type(self._spaces.observation)),
                ("terminateds", pa.bool_()),
                ("truncateds", pa.bool_()),
                ("task_id", pa.string()),
                ("info", pa.string()),
            ]
        )
        self._outputs = OutputColumns(run, taken=self.schema.names)
        for name, values in self._outputs.of(pa.RecordBatch.from_pylist([], run.schema)).items():
            self.schema = self.schema.append(pa.field(name, values.type))

    def open(self, path: Path) -> Output:
        if self._as_tensors and path.suffix.lower() != ".parquet":
            raise ConfigError("--tensors needs a .parquet output")
        return super().open(path)

    def _exported(self, values: pa.Array, space: SpaceSpec | None) -> pa.Array:
        return _with_shapes(values, space, self._storage, self._as_tensors)

    def _exported_type(self, space: SpaceSpec | None) -> pa.DataType:
        no_values = pa.array([], codec_for(space, self._storage).type)
        return self._exported(no_values, space).type

    def rows(self, choice: Choice) -> Iterator[Rows]:
        batch = choice.batch.filter(pc.greater(choice.batch["steps"], 0))
        self.left_out[Reason.NO_STEP] += len(choice.batch) - len(batch)
        self.count(batch)
        steps = _Steps(batch, self._outputs.of(batch))
        for start in range(0, steps.count, self._steps_per_chunk):
            stop = min(start + self._steps_per_chunk, steps.count)
            yield self._chunk(steps, start, stop)

    def _chunk(self, steps: "_Steps", start: int, stop: int) -> pa.RecordBatch:
        places = np.arange(start, stop)
        episodes = steps.episode_of[start:stop]
        is_last = places == steps.episode_ends[episodes] - 1

        observation_places = places + episodes  # each earlier episode has one more observation than steps
        first = observation_places[0]
        stored_observations = steps.observations[first : observation_places[-1] + 2]
        observations = self._exported(stored_observations, self._spaces.observation)

        columns = {
            "eps_id": steps.episode_ids.take(episodes),
            "t": places - steps.episode_starts[episodes],
            "obs": observations.take(observation_places - first),
            "actions": self._exported(steps.actions[start:stop], self._spaces.action),
            "rewards": steps.rewards[start:stop],
            "new_obs": observations.take(observation_places - first + 1),
            "terminateds": steps.is_terminated[episodes] & is_last,
            "truncateds": steps.is_truncated[episodes] & is_last,
            "task_id": steps.task_ids.take(episodes),
            "info": steps.infos.take(observation_places + 1).fill_null("{}"),
            **{name: values[start:stop] for name, values in steps.outputs.items()},
        }
        return pa.record_batch(columns).cast(self.schema)


class _Steps:
    """The steps of a batch's episodes, end to end, with their values still as stored. Each episode has at least one."""

    def __init__(self, batch: pa.RecordBatch, outputs: dict[str, pa.Array]) -> None:
        # One value for each episode.
        lengths = batch["steps"].to_numpy()
        self.episode_ends = np.cumsum(lengths)
        self.episode_starts = self.episode_ends - lengths
        keys = [batch[name].cast(pa.string()) for name in KEY_COLUMNS]
        self.episode_ids = pc.binary_join_element_wise(*keys, "/")
        self.task_ids = batch["task_id"]
        self.is_terminated = batch["terminated"].to_numpy(zero_copy_only=False)
        self.is_truncated = batch["truncated"].to_numpy(zero_copy_only=False)

        # One value for each step, and one more observation for each episode.
        self.episode_of = np.repeat(np.arange(len(batch)), lengths)
        self.count = len(self.episode_of)
        self.observations = batch["observations"].flatten()
        self.infos = batch["infos"].flatten()
        if len(self.infos) != len(self.observations):  # the run has no such column
            self.infos = pa.nulls(len(self.observations), pa.string())
        self.outputs = outputs
        self.actions = batch["actions"].flatten()
        self.rewards = self._rewards_with_scores(batch)

    def _rewards_with_scores(self, batch: pa.RecordBatch) -> NDArray[np.float64]:
        """What graders gave an episode is added to its last step."""
        rewards: NDArray[np.float64] = batch["rewards"].flatten().to_numpy(zero_copy_only=False, writable=True)
        has_scores = pc.not_equal(batch["scores"], "{}").fill_null(False)
        is_scored = pc.and_(has_scores, batch["total_reward"].is_valid()).to_numpy(zero_copy_only=False)
        environment_rewards = np.bincount(self.episode_of, weights=rewards, minlength=len(batch))
        grader_rewards = batch["total_reward"].fill_null(0).to_numpy() - environment_rewards
        last_steps = self.episode_ends[is_scored] - 1
        rewards[last_steps] += grader_rewards[is_scored]
        return rewards


def _array_bytes(space: SpaceSpec | None) -> int:
    """The decoded size of the arrays in one value. All else is about as large in a batch as it is in a row."""
    if space is None:
        return 0
    if "shape" in space:
        return int(math.prod(space["shape"]) * np.dtype(space["dtype"]).itemsize)
    return sum(map(_array_bytes, members_of(space)))


def _with_shapes(values: pa.Array, space: SpaceSpec | None, storage: FrameStorage, as_tensors: bool) -> pa.Array:
    """Arrays as nested lists or as tensors, since a reader of this format has no run.json to give their shapes."""
    if space is None:
        return values
    if members := members_of(space):
        columns = [
            _with_shapes(column, member, storage, as_tensors)
            for column, member in zip(values.flatten(), members, strict=True)
        ]
        return pa.StructArray.from_arrays(columns, values.type.names)

    codec = codec_for(space, storage)
    if codec.has_frames:
        list_codec = codec_for(space, FrameStorage.LIST)
        values = list_codec.to_arrow([frame.tobytes() for frame in codec.from_arrow(values)])
    shape = space.get("shape", ())
    if len(shape) > 1 and as_tensors:
        return pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(values.type.value_type, shape), values)
    if len(shape) > 1:
        values = values.flatten()
        for size in reversed(shape):
            values = pa.FixedSizeListArray.from_arrays(values, size)
    return values
