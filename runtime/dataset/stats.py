"""A run's figures, computed by DuckDB from its shards."""

import os
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq

from rollmill.runtime.dataset.bucket import open_folder
from rollmill.runtime.dataset.codecs import Codecs
from rollmill.runtime.dataset.folder import RunFolder
from rollmill.runtime.dataset.reader import read_batches, unreadable
from rollmill.runtime.dataset.schema import episode_schema, error_schema

_EPISODES = """
    SELECT count(*) AS episodes, count(*) - count(total_reward) AS ungraded, count_if(attempts > 1) AS retried,
        coalesce(sum(steps), 0) AS steps, avg(steps) AS mean_steps, avg(total_reward) AS mean_reward,
        min(total_reward) AS min_reward, max(total_reward) AS max_reward,
        coalesce(sum(policy_seconds), 0) AS policy_seconds, coalesce(sum(env_seconds), 0) AS env_seconds
    FROM data"""
_FAILED = """
    SELECT count(*) AS failed
    FROM (SELECT round, task_index, sample FROM errors EXCEPT SELECT round, task_index, sample FROM data)"""
_CALLS = """
    SELECT count(*) AS calls, sum(c.prompt_tokens) AS prompt_tokens, sum(c.completion_tokens) AS completion_tokens,
        sum(c.cached_tokens) AS cached_tokens, sum(c.cost) AS cost,
        quantile_cont(c.latency, [0.5, 0.9, 0.99]) AS latency
    FROM (SELECT unnest(calls) AS c FROM data)"""
_STOP_REASONS = "SELECT stop_reason, count(*) FROM data GROUP BY 1 ORDER BY 2 DESC, 1"
_FLAGS = "SELECT flag, count(*) FROM (SELECT unnest(flags) AS flag FROM data) GROUP BY 1 ORDER BY 2 DESC, 1"
_ERRORS = "SELECT stage, error, count(*) FROM errors GROUP BY 1, 2 ORDER BY 3 DESC, 1, 2 LIMIT 10"


def stats(run: str | os.PathLike[str]) -> dict[str, Any]:
    folder = open_folder(run)
    manifest = folder.manifest()
    codecs = Codecs.for_spaces(manifest["spaces"])
    with duckdb.connect() as database:
        # Through Arrow, because DuckDB would read a folder's name as a pattern.
        database.register("data", _scan(folder, "data", episode_schema(codecs)))
        database.register("errors", _scan(folder, "errors", error_schema(codecs)))
        try:
            figures = _one_row(database, _EPISODES) | _one_row(database, _FAILED)
            model = _one_row(database, _CALLS)
            stop_reasons, flags, errors = (database.sql(query).fetchall() for query in (_STOP_REASONS, _FLAGS, _ERRORS))
        except (duckdb.Error, pa.ArrowException, OSError):
            for shard in folder.shards() + folder.shards("errors"):
                list(read_batches(shard))  # names the damaged one
            raise
    if model["calls"]:
        model["latency"] = dict(zip(("p50", "p90", "p99"), model["latency"], strict=True))
    return {
        "environment": manifest["environment"],
        "state": manifest["state"],
        "stopped": manifest.get("stopped"),
        "planned": manifest["plan"]["episodes"],
        **figures,
        "retried": figures["retried"] or 0,
        "stop_reasons": dict(stop_reasons),
        "flags": dict(flags),
        "errors": [dict(zip(("stage", "error", "count"), row, strict=True)) for row in errors],
        "model": model if model["calls"] else None,
        "spent": manifest.get("usage"),
    }


def _scan(folder: RunFolder, kind: str, schema: Any) -> Any:
    shards = folder.shards(kind)
    for shard in shards:
        try:
            with shard.open() as file:
                pq.read_metadata(file)
        except (pa.ArrowException, OSError) as error:
            raise unreadable(shard, error) from None
    unused = {"observations", "actions", "images"}
    kept = pa.schema([field for field in schema if field.name not in unused])
    options = pyarrow.dataset.ParquetFragmentScanOptions(page_checksum_verification=True)
    parquet = pyarrow.dataset.ParquetFileFormat(default_fragment_scan_options=options)
    return pyarrow.dataset.dataset([shard.path for shard in shards], kept, parquet, folder.filesystem)


def _one_row(database: duckdb.DuckDBPyConnection, query: str) -> dict[str, Any]:
    result = database.sql(query)
    return dict(zip(result.columns, result.fetchall()[0], strict=True))
