"""Finished episodes and failed attempts as Arrow batches, built a column at a time."""

from collections.abc import Sequence
from itertools import chain, pairwise
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rollmill.core.redaction import redact, without_keys
from rollmill.environments.outcomes import Flag, StopReason
from rollmill.environments.scrubbing import scrub
from rollmill.environments.values import Description
from rollmill.runtime.dataset.codecs import Codec, Codecs
from rollmill.runtime.dataset.descriptions import to_plain
from rollmill.runtime.dataset.episode_buffer import EpisodeBuffer
from rollmill.runtime.dataset.json_values import to_json
from rollmill.runtime.dataset.policy_outputs import encode_outputs, outputs_column
from rollmill.runtime.dataset.schema import CALL, episode_schema, error_schema
from rollmill.runtime.dataset.stacked_episodes import STOP_REASONS, LaneEpisode, StackedEpisodes
from rollmill.runtime.dataset.stacked_values import rows_to_arrow
from rollmill.runtime.dataset.stored_task import stored_task
from rollmill.runtime.episode_ids import NO_ROW, identify, task_of
from rollmill.runtime.messages import Failure, Job
from rollmill.runtime.plan import KEY_COLUMNS

Column: TypeAlias = list[Any] | pa.Array
_CALL_FIELDS = [field.name for field in CALL]


class RowEncoder:
    """Turns an actor's finished episodes into rows, with every column that this version knows.

    The worker calls `encode` for each report. It raises Unstorable, or an Arrow error for a batch that is too large.
    """

    def __init__(self, codecs: Codecs, environment: str, usual_description: dict[str, Any]) -> None:
        self._codecs = codecs
        self._schema = episode_schema(codecs)
        self._environment = scrub(environment, set())
        self._usual_description = usual_description
        self._last_usual: object = None
        """The object that was last found to equal the usual description. Most environments give the same one."""

    def encode(self, episodes: Sequence[EpisodeBuffer]) -> pa.RecordBatch:
        observations = [e.observations for e in episodes]
        observation_offsets = _offsets(observations)
        columns = {
            **self._identity_columns(episodes),
            "policy_version": [e.policy_version for e in episodes],
            "steps": [len(e.rewards) for e in episodes],
            "terminated": [e.terminated for e in episodes],
            "truncated": [e.truncated for e in episodes],
            "stop_reason": [e.stop_reason for e in episodes],
            "stop_detail": [redact(e.stop_detail) if e.stop_detail else e.stop_detail for e in episodes],
            **_value_columns("observation", self._codecs.observations, observations),
            **_value_columns("action", self._codecs.actions, [e.actions for e in episodes]),
            "rewards": [e.rewards for e in episodes],
            "infos": _sparse_column([e.infos for e in episodes], observation_offsets, pa.string()),
            "images": _sparse_column([e.images for e in episodes], observation_offsets, pa.binary()),
            "scores": [to_json(e.scores, e.flags) if e.scores else "{}" for e in episodes],
            "total_reward": [e.total_reward for e in episodes],
            "messages": [to_json(e.transcript.messages, e.flags) if e.transcript else None for e in episodes],
            "tools": [_tools(e) for e in episodes],
            "calls": [_calls(e) for e in episodes],
            "attempts": [e.attempts for e in episodes],
            "started_at": [round(e.started_at * 1e6) for e in episodes],
            "duration": [e.duration for e in episodes],
            "policy_seconds": [e.policy_seconds for e in episodes],
            "env_seconds": [e.env_seconds for e in episodes],
            "answer": [None if e.answer is None else scrub(e.answer, e.flags) for e in episodes],
            "helper_calls": [e.helper_calls for e in episodes],
            "artifacts": [_artifacts(e) for e in episodes],
            "policy_outputs": [encode_outputs(e.stacked_outputs()) if e.outputs else [] for e in episodes],
        }
        columns["flags"] = [sorted(e.flags) for e in episodes]  # last, since encoding the others can add flags
        return _batch(columns, self._schema)

    def encode_stacked(self, stacked: StackedEpisodes) -> pa.RecordBatch:
        """The same rows as `encode` would give, with no Python object for a step."""
        episodes = stacked.episodes
        count = len(episodes)
        by_episode = dict(stacked.by_episode)
        stops = by_episode.pop("stop")
        is_terminated = stops == STOP_REASONS.index(StopReason.DONE)
        started_at = np.round(by_episode.pop("started_at") * 1e6).astype(np.int64)
        offsets = np.concatenate([[0], np.cumsum(by_episode["steps"])])
        step_offsets = pa.array(offsets, pa.int32())
        observation_offsets = pa.array(offsets + np.arange(count + 1), pa.int32())
        observation_count = len(stacked.observations)
        infos = (
            pa.nulls(observation_count, pa.string()) if stacked.infos is None else pa.array(stacked.infos, pa.string())
        )
        observations = rows_to_arrow(self._codecs.observations, stacked.observations)
        actions = rows_to_arrow(self._codecs.actions, stacked.actions)
        columns = {
            **self._identity_columns(episodes),
            **{name: pa.array(values, self._schema.field(name).type) for name, values in by_episode.items()},
            "terminated": pa.array(is_terminated),
            "truncated": pa.array(~is_terminated),
            "stop_reason": pa.array(STOP_REASONS, pa.string()).take(stops),
            "observations": pa.ListArray.from_arrays(observation_offsets, observations),
            "actions": pa.ListArray.from_arrays(step_offsets, actions),
            "rewards": pa.ListArray.from_arrays(step_offsets, pa.array(stacked.rewards)),
            "infos": pa.ListArray.from_arrays(observation_offsets, infos),
            "images": pa.ListArray.from_arrays(observation_offsets, pa.nulls(observation_count, pa.binary())),
            "scores": pa.repeat("{}", count),
            "total_reward": _total_rewards(stacked, offsets),
            "attempts": [e.job.attempt for e in episodes],
            "started_at": pa.array(started_at, self._schema.field("started_at").type),
            "policy_outputs": outputs_column(stacked.outputs, offsets),
            "flags": [sorted(e.flags) for e in episodes],
        }
        for name in ("calls", "helper_calls", "artifacts"):
            columns[name] = pa.array([()] * count, self._schema.field(name).type)
        nulls = {field.name: pa.nulls(count, field.type) for field in self._schema if field.name not in columns}
        return _batch(columns | nulls, self._schema)

    def _identity_columns(self, episodes: Sequence[EpisodeBuffer | LaneEpisode]) -> dict[str, Column]:
        return {
            **_key_columns([e.job for e in episodes]),
            "task_id": [scrub(e.ids.task_id, e.flags) for e in episodes],
            "task": [NO_ROW if e.job.task == NO_ROW else self._task(e) for e in episodes],
            "environment": pa.repeat(self._environment, len(episodes)),
            "env_seed": [e.ids.env_seed for e in episodes],
            "policy_seed": [e.ids.policy_seed for e in episodes],
            "description": [self._own_description(e) for e in episodes],
            "source": [e.job.source for e in episodes],
        }

    def _task(self, episode: EpisodeBuffer | LaneEpisode) -> str:
        return scrub(stored_task(episode.job.task, self._environment), episode.flags)

    def _own_description(self, episode: EpisodeBuffer | LaneEpisode) -> str | None:
        """The episode's description as JSON, unless it is the one in `run.json`."""
        description = episode.description
        if description is None or description is self._last_usual:
            return None
        plain = to_plain(description) if isinstance(description, Description) else description
        if plain != self._usual_description:
            return to_json(plain, episode.flags, lenient=True)
        self._last_usual = description
        return None


def encode_failures(failures: Sequence[Failure], codecs: Codecs, run_seed: int) -> pa.RecordBatch:
    """Rows for `errors/`. The driver builds these, since a failure's actor may be gone."""
    jobs = [failure.job for failure in failures]
    ids = [identify(job, task_of(job), run_seed) for job in jobs]
    actions = [failure.actions or [] for failure in failures]
    are_actions_lost = pa.array([failure.actions is None for failure in failures], pa.bool_())
    columns = {
        **_key_columns(jobs),
        "task_id": [scrub(one.task_id, set()) for one in ids],
        "env_seed": [one.env_seed for one in ids],
        "policy_seed": [one.policy_seed for one in ids],
        "attempt": [job.attempt for job in jobs],
        "stage": [failure.stage for failure in failures],
        **_value_columns("action", codecs.actions, actions, are_actions_lost),
        "error": [failure.error for failure in failures],
        "traceback": [failure.traceback for failure in failures],
        "actor": [failure.actor for failure in failures],
        "failed_at": [int(failure.failed_at * 1e6) for failure in failures],
    }
    return _batch(columns, error_schema(codecs))


def _total_rewards(stacked: StackedEpisodes, offsets: NDArray[np.int64]) -> pa.Array:
    """By Python's `sum`, as for any other episode. NumPy's rounds differently."""
    rewards = stacked.rewards.tolist()
    totals = np.array([sum(rewards[start:end]) for start, end in pairwise(offsets.tolist())], np.float64)
    is_not_finite = ~np.isfinite(totals)
    for row in np.flatnonzero(is_not_finite).tolist():
        stacked.episodes[row].flags.add(Flag.REWARD_NOT_FINITE)
    has_timed_out = stacked.by_episode["stop"] == STOP_REASONS.index(StopReason.EPISODE_TIMEOUT)
    return pa.array(totals, mask=is_not_finite | has_timed_out)


def _key_columns(jobs: Sequence[Job]) -> dict[str, Column]:
    return {name: [job.key[at] for job in jobs] for at, name in enumerate(KEY_COLUMNS)}


def _tools(episode: EpisodeBuffer) -> str | None:
    if episode.transcript and episode.transcript.tools:
        return to_json(episode.transcript.tools, episode.flags)
    return None


def _artifacts(episode: EpisodeBuffer) -> list[tuple[str, bytes]]:
    stored = []
    for name, content in episode.artifacts.items():
        text = content.decode(errors="surrogateescape")
        redacted = without_keys(text)
        if redacted is not text:
            episode.flags.add(Flag.SECRET_REDACTED)
            content = redacted.encode(errors="surrogateescape")
        stored.append((scrub(name, episode.flags), content))
    return stored


def _calls(episode: EpisodeBuffer) -> list[tuple[Any, ...]]:
    if episode.transcript is None:
        return []
    return [tuple(getattr(call, name) for name in _CALL_FIELDS) for call in episode.transcript.calls]


def _offsets(lists: Sequence[Sequence[Any]]) -> pa.Array:
    """Where each list starts, were they all joined, and where the last ends."""
    return pa.array(np.cumsum([0, *map(len, lists)]), pa.int32())


def _value_columns(
    noun: str, codec: Codec, lists: Sequence[Sequence[Any]], is_null: pa.Array | None = None
) -> dict[str, Column]:
    """The column of observations or of actions, and the column of their kinds."""
    offsets = _offsets(lists)
    flat = list(chain.from_iterable(lists))
    values = pa.ListArray.from_arrays(offsets, codec.to_arrow(flat), mask=is_null)
    flat_kinds = codec.kinds(flat)
    kinds = [None] * len(lists) if flat_kinds is None else pa.ListArray.from_arrays(offsets, flat_kinds, mask=is_null)
    return {f"{noun}s": values, f"{noun}_kinds": kinds}


def _sparse_column(entries: Sequence[dict[int, Any]], offsets: pa.Array, value_type: pa.DataType) -> pa.Array:
    """For each episode, a list with a value for each observation. It is null where the episode has no entry."""
    starts = offsets.to_pylist()
    length = starts.pop()
    if not any(entries):
        return pa.ListArray.from_arrays(offsets, pa.nulls(length, value_type))
    flat: list[Any] = [None] * length
    for start, entry in zip(starts, entries, strict=True):
        for at, value in entry.items():
            flat[start + at] = value
    return pa.ListArray.from_arrays(offsets, pa.array(flat, value_type))


def _batch(columns: dict[str, Column], schema: pa.Schema) -> pa.RecordBatch:
    arrays = []
    for field in schema:
        column = columns[field.name]
        arrays.append(pa.array(column, field.type) if isinstance(column, list) else column)
    return pa.RecordBatch.from_arrays(arrays, schema=schema)
