"""A run's short columns, loaded shard by shard into tables that only ever grow."""

import json
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollmill.runtime.analysis.browsing.row_groups import RowGroup
from rollmill.runtime.analysis.causes import cause_of, key_of
from rollmill.runtime.analysis.database import Database
from rollmill.runtime.analysis.scores import why_ungraded
from rollmill.runtime.dataset.folder import Shard
from rollmill.runtime.dataset.reader import StoredRun
from rollmill.runtime.dataset.schema import ShardKind, select
from rollmill.runtime.dataset.shards import read_row_group_sizes
from rollmill.runtime.plan import KEY_COLUMNS

_EPISODE_COLUMNS = [
    *KEY_COLUMNS,
    "task_id",
    "total_reward",
    "steps",
    "stop_reason",
    "flags",
    "attempts",
    "policy_version",
    "source",
    "started_at",
    "duration",
    "policy_seconds",
    "env_seconds",
    "scores",
    "calls",
]
_SUMMED_CALL_FIELDS = ["prompt_tokens", "completion_tokens", "cost"]
_CALL_FIELDS = [*_SUMMED_CALL_FIELDS, "model"]
_ERROR_COLUMNS = [*KEY_COLUMNS, "task_id", "attempt", "stage", "error", "traceback"]


class ShardTable:
    """One kind of shard, in the table `all_<kind>`. A row's `id` counts from 0, in the order of loading."""

    kind: ShardKind
    columns: list[str]
    query = "FROM batch"

    def __init__(self, run: StoredRun, database: Database) -> None:
        self._run = run
        self._database = database
        self.name = f"all_{self.kind}"
        self.size = 0
        self._loaded: set[str] = set()
        self._schema = select(run.schemas.known[self.kind], self.columns, _CALL_FIELDS)
        empty = self._numbered(self._derive(self._schema.empty_table(), None))
        database.create(self.name, self.query, empty.schema)

    @property
    def has_lost_shards(self) -> bool:
        return not self._loaded <= {shard.path for shard in self._run.shards[self.kind]}

    def catch_up(self) -> None:
        for shard in self._run.shards[self.kind]:
            if shard.path not in self._loaded:
                self._load(shard)
                self._loaded.add(shard.path)

    def _load(self, shard: Shard) -> None:
        # All of it is read first, so that a damaged shard adds no rows.
        batches = list(self._run.batches_in(shard, self.columns, self.kind, _CALL_FIELDS))
        table = self._numbered(self._derive(pa.Table.from_batches(batches, self._schema), shard))
        self._database.insert(f"{self.name} BY NAME", self.query, [table])
        self.size += len(table)

    def _numbered(self, table: pa.Table) -> pa.Table:
        return table.append_column("id", [np.arange(self.size, self.size + len(table))])

    def _derive(self, table: pa.Table, shard: Shard | None) -> pa.Table:
        """The stored columns, with those that are worked out from them. The empty table has no shard."""
        raise NotImplementedError


class EpisodeTable(ShardTable):
    """Adds the sums of each episode's calls, a column for each grader, and why an episode is ungraded."""

    kind = ShardKind.DATA
    columns = _EPISODE_COLUMNS
    query = "SELECT * REPLACE (epoch_ms(started_at) AS started_at, coalesce(flags, []) AS flags) FROM batch"

    def __init__(self, run: StoredRun, database: Database) -> None:
        self.graders: dict[str, str] = {}
        """Each grader's column. Those are numbered, so that a grader's name is never part of a query."""
        self.row_groups: list[RowGroup] = []
        super().__init__(run, database)

    def _load(self, shard: Shard) -> None:
        sizes = read_row_group_sizes(shard)
        shard_start = start = self.size
        super()._load(shard)
        for number, size in enumerate(sizes):
            if size:
                self.row_groups.append(RowGroup(shard, number, start, size, shard_start))
            start += size

    def _derive(self, table: pa.Table, shard: Shard | None) -> pa.Table:
        derived = {
            **_call_columns(table["calls"].combine_chunks()),
            **self._score_columns(table["scores"].combine_chunks()),
            **self._reason_columns(table, shard),
        }
        for name, column in derived.items():
            table = table.append_column(name, column)
        return table.drop_columns(["calls", "scores"])

    def _score_columns(self, scores: pa.Array) -> dict[str, pa.Array]:
        distinct = scores.dictionary_encode()
        parsed = [json.loads(text) for text in distinct.dictionary.to_pylist()]
        # A text is the reason why another score is null.
        names = dict.fromkeys(name for row in parsed for name, score in row.items() if not isinstance(score, str))
        columns = {}
        for name in names:
            values = pa.array([row.get(name) for row in parsed], pa.float64())
            columns[self._column_of(name)] = values.take(distinct.indices)
        return columns

    def _column_of(self, grader: str) -> str:
        if grader not in self.graders:
            self.graders[grader] = f"score_{len(self.graders)}"
            self._database.execute(f"ALTER TABLE {self.name} ADD COLUMN {self.graders[grader]} DOUBLE")
        return self.graders[grader]

    def _reason_columns(self, table: pa.Table, shard: Shard | None) -> dict[str, pa.Array]:
        rows: list[dict[str, Any]] = []
        if shard and table["total_reward"].null_count:
            names = ["task_id", "total_reward", "scores", "stop_reason", "flags", "infos"]
            for batch in self._run.batches_in(shard, names):
                rows += batch.filter(batch["total_reward"].is_null()).to_pylist()
        reasons = [why_ungraded(row) for row in rows]
        columns = _cause_columns(reasons, [row["task_id"] for row in rows])
        columns["reason"] = pa.array(reasons, pa.string())
        is_ungraded = table["total_reward"].is_null().to_numpy()
        places = pa.array(np.cumsum(is_ungraded) - 1, mask=~is_ungraded)
        return {name: column.take(places) for name, column in columns.items()}


class ErrorTable(ShardTable):
    """Adds each failed attempt's cause."""

    kind = ShardKind.ERRORS
    columns = _ERROR_COLUMNS

    def _derive(self, table: pa.Table, shard: Shard | None) -> pa.Table:
        errors = pc.fill_null(table["error"], "").to_pylist()
        for name, column in _cause_columns(errors, table["task_id"].to_pylist()).items():
            table = table.append_column(name, column)
        return table


def _cause_columns(messages: list[str], task_ids: list[str]) -> dict[str, pa.Array]:
    causes = list(map(cause_of, messages, task_ids))
    return {"pattern": pa.array(causes, pa.string()), "cause": pa.array(map(key_of, causes), pa.string())}


def _call_columns(calls: pa.Array) -> dict[str, pa.Array]:
    """A sum is null where no call has that figure."""
    owners = pc.list_parent_indices(calls).to_numpy()
    flat = calls.flatten()
    counts = np.bincount(owners, minlength=len(calls))
    first_calls = pa.array(np.cumsum(counts) - counts, mask=counts == 0)
    columns = {"call_count": pa.array(counts), "model": flat.field("model").take(first_calls)}
    for name in _SUMMED_CALL_FIELDS:
        values = flat.field(name)
        is_known = values.is_valid().to_numpy(zero_copy_only=False)
        sums = np.bincount(owners[is_known], values.drop_null().to_numpy(), minlength=len(calls))
        is_unknown = np.bincount(owners[is_known], minlength=len(calls)) == 0
        columns[name] = pa.array(sums, mask=is_unknown).cast(pa.float64() if name == "cost" else pa.int64())
    return columns
