"""Reads a run back as `Rollout` objects. Nothing that the run names is imported or unpickled."""

import itertools
import json
import os
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rollmill.environments.errors import ConfigError
from rollmill.runtime.dataset.bucket import open_folder
from rollmill.runtime.dataset.codecs import Codec, Codecs
from rollmill.runtime.dataset.folder import Shard
from rollmill.runtime.rollouts import Rollout

_ENCODED = ("observations", "observation_kinds", "actions", "action_kinds")


class DamagedShard(ConfigError):
    pass


def load(run: str | os.PathLike[str]) -> Iterator[Rollout]:
    """The run's episodes, streamed in the order in which they were written."""
    folder = open_folder(run)
    codecs = Codecs.for_spaces(folder.manifest()["spaces"])
    batches = (batch for shard in folder.shards() for batch in read_batches(shard))
    return (episode for batch in batches for episode in _episodes(batch, codecs))


def read_batches(shard: Shard, columns: list[str] | None = None) -> Iterator[Any]:
    try:
        with shard.open() as raw, pq.ParquetFile(raw, page_checksum_verification=True) as file:
            for group in range(file.num_row_groups):
                yield from file.read_row_group(group, columns).to_batches(max_chunksize=65536 if columns else 1024)
    except (pa.ArrowException, OSError) as error:
        raise unreadable(shard, error) from None


def unreadable(shard: Shard, error: Exception) -> ConfigError:
    if getattr(error, "errno", None) or "AWS Error" in str(error) or "google::cloud" in str(error):
        return ConfigError(f"{shard} cannot be read: {error}")
    return DamagedShard(f"{shard} is damaged: {error}")


def _episodes(batch: Any, codecs: Codecs) -> Iterator[Rollout]:
    rows = batch.drop_columns(list(_ENCODED)).to_pylist()
    observations = _values(batch, "observation", codecs.observations)
    actions = _values(batch, "action", codecs.actions)
    for row in rows:
        for name in ("task", "scores", "messages", "tools"):
            row[name] = row[name] and json.loads(row[name])
        row["infos"] = [json.loads(info) if info else {} for info in row["infos"]]
        yield Rollout(
            observations=list(itertools.islice(observations, row["steps"] + 1)),
            actions=list(itertools.islice(actions, row["steps"])),
            **row,
        )


def _values(batch: Any, noun: str, codec: Codec) -> Iterator[Any]:
    return iter(codec.from_arrow(batch[f"{noun}s"].flatten(), batch[f"{noun}_kinds"].flatten()))
