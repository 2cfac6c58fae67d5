"""The columns of format 1. docs/dataset.md says what each means."""

from typing import Any

import pyarrow as pa

from rollmill.runtime.dataset.codecs import Codecs

FORMAT_VERSION = 1

_STRINGS, _IDS, _TIME = pa.list_(pa.string()), pa.list_(pa.int32()), pa.timestamp("us", tz="UTC")
_KEY = [("round", pa.int32()), ("task_index", pa.int64()), ("sample", pa.int32()), ("task_id", pa.string())]
_SEEDS = [("env_seed", pa.int64()), ("policy_seed", pa.int64())]

CALL = pa.struct(
    [
        *((name, pa.int32()) for name in ("prompt_head", "prompt_from", "reply", "first_step", "step_count")),
        ("model", pa.string()),
        ("policy_version", pa.int64()),
        ("seed", pa.int64()),
        ("finish_reason", pa.string()),
        *((name, pa.int32()) for name in ("prompt_tokens", "completion_tokens", "cached_tokens")),
        ("cost", pa.float64()),
        ("latency", pa.float64()),
        ("flags", _STRINGS),
        ("prefix_length", pa.int32()),
        ("new_prompt_ids", _IDS),
        ("completion_ids", _IDS),
        ("logprobs", pa.list_(pa.float64())),
        ("logprobs_kind", pa.string()),
    ]
)


def episode_schema(codecs: Codecs) -> Any:
    return pa.schema(
        [
            *_KEY,
            ("task", pa.string()),
            ("environment", pa.string()),
            *_SEEDS,
            ("policy_version", pa.int64()),
            ("steps", pa.int32()),
            ("terminated", pa.bool_()),
            ("truncated", pa.bool_()),
            ("stop_reason", pa.string()),
            ("stop_detail", pa.string()),
            ("observations", pa.list_(codecs.observations.type)),
            ("actions", pa.list_(codecs.actions.type)),
            ("observation_kinds", _STRINGS),
            ("action_kinds", _STRINGS),
            ("rewards", pa.list_(pa.float64())),
            ("infos", _STRINGS),
            ("images", pa.list_(pa.binary())),
            ("scores", pa.string()),
            ("total_reward", pa.float64()),
            ("flags", _STRINGS),
            ("messages", pa.string()),
            ("tools", pa.string()),
            ("description", pa.string()),
            ("calls", pa.list_(CALL)),
            ("attempts", pa.int32()),
            ("started_at", _TIME),
            *((name, pa.float64()) for name in ("duration", "policy_seconds", "env_seconds")),
        ]
    )


def error_schema(codecs: Codecs) -> Any:
    return pa.schema(
        [
            *_KEY,
            *_SEEDS,
            ("attempt", pa.int32()),
            ("stage", pa.string()),
            ("actions", pa.list_(codecs.actions.type)),
            ("action_kinds", _STRINGS),
            ("error", pa.string()),
            ("traceback", pa.string()),
            ("actor", pa.string()),
            ("failed_at", _TIME),
        ]
    )
