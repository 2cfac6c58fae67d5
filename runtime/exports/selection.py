"""Which episodes an export takes, and why it leaves out the others. Works from the short columns, in flat memory."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import duckdb
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rollmill.core.errors import ConfigError, suggest
from rollmill.runtime.analysis.database import Database
from rollmill.runtime.dataset.reader import StoredRun
from rollmill.runtime.dataset.schema import select
from rollmill.runtime.exports.reasons import Reason
from rollmill.runtime.plan import KEY_COLUMNS

_COLUMNS = [*KEY_COLUMNS, "task_id", "total_reward", "flags"]

_GROUP = "PARTITION BY round, task_index"
_IS_BEST = f"row_number() OVER ({_GROUP} ORDER BY total_reward DESC, sample) = 1"
_IS_WORST = f"row_number() OVER ({_GROUP} ORDER BY total_reward, sample) = 1"
_HAS_SPREAD = f"min(total_reward) OVER ({_GROUP}) < max(total_reward) OVER ({_GROUP})"
# As in `advantages_of`, equal rewards give exactly 0, though their mean can be off by a rounding error.
_ADVANTAGE = f"""
    CASE
        WHEN {_HAS_SPREAD} THEN total_reward - avg(total_reward) OVER ({_GROUP})
        WHEN total_reward IS NOT NULL THEN 0
    END"""
_RANK_IN_TASK = """
    row_number() OVER (PARTITION BY task_id ORDER BY total_reward DESC NULLS LAST, round, task_index, sample)"""


class WhereFilter:
    """The user's own SQL, as one expression over one row. It has no tables, and no files.

    Making one and `mask` both raise ConfigError if the SQL fails.
    """

    def __init__(self, sql: str, schema: pa.Schema) -> None:
        self._sql = sql
        self._names: list[str] = schema.names
        self._connection = duckdb.connect(
            config={"enable_external_access": False, "autoinstall_known_extensions": False}
        )
        self._connection.execute("SET python_enable_replacements = false; SET lock_configuration = true")
        words = set(re.findall(r"\w+", sql.lower()))
        self.columns: list[str] = [name for name in schema.names if name in words]
        """Those that the SQL may name, and so must be read."""
        self.mask(schema.empty_table())  # finds most mistakes before a shard is read

    def mask(self, batch: pa.RecordBatch | pa.Table) -> NDArray[np.bool_]:
        """For each row, whether it matches."""
        row_numbers = np.arange(len(batch))
        numbered = pa.table(batch).append_column("__row", [row_numbers])
        try:
            matching = self._connection.from_arrow(numbered).filter(duckdb.SQLExpression(self._sql))
            matching_numbers = matching.select("__row").fetchnumpy()["__row"]
        except duckdb.Error as error:
            raise ConfigError(f"--where: {self._explain(error)}") from None
        return np.isin(row_numbers, matching_numbers)

    def _explain(self, error: duckdb.Error) -> str:
        """For an unknown column, DuckDB offers only those that were read, and our own row number."""
        unknown = re.search(r'Referenced (?:column|table) "(.*?)" not found', str(error))
        if unknown:
            return f'there is no column "{unknown[1]}" in this format. {suggest(unknown[1], self._names)}'
        return " ".join(str(error).splitlines()[:2])


@dataclass(frozen=True, slots=True)
class Choice:
    """A batch of chosen episodes, and how each stands in its group."""

    batch: pa.RecordBatch
    advantages: Sequence[float | None]
    """None unless the format wants advantages."""
    is_best: Sequence[bool]
    """False unless the format wants pairs."""

    def take(self, rows: list[int]) -> "Choice":
        advantages = [self.advantages[row] for row in rows]
        is_best = [self.is_best[row] for row in rows]
        return Choice(self.batch.take(rows), advantages, is_best)


class Selection:
    """Decides on every episode in a scratch table, and then reads the chosen ones. `export` makes one.

    An episode's `place` is its position in the whole run. Raises ConfigError for a bad `--where` or a faulty run.
    """

    def __init__(self, run: StoredRun, database: Database, where: str | None, barred: Sequence[str]) -> None:
        self._run = run
        self._database = database
        self._where = None if where is None else WhereFilter(where, run.schema)

        schema = pa.schema([*select(run.schema, _COLUMNS), ("place", pa.int64()), ("matches", pa.bool_())])
        query = f"SELECT * EXCLUDE (flags, matches), {_reason_sql(barred)} AS reason FROM batch"
        database.create("episodes", query, schema, self._short_batches())
        database.require_distinct("episodes", run.folder)

        self.total: int = database.value("SELECT count(*) FROM episodes")
        counts = database.rows("SELECT reason, count(*) FROM episodes WHERE reason IS NOT NULL GROUP BY 1")
        self.left_out: Counter[str] = Counter(dict(counts))

    def _short_batches(self) -> Iterator[pa.RecordBatch]:
        columns = list(_COLUMNS)
        if self._where:
            columns += [name for name in self._where.columns if name not in _COLUMNS]
        start = 0
        for batch in self._run.batches(columns):
            places = np.arange(start, start + len(batch))
            matches = self._where.mask(batch) if self._where else np.ones(len(batch), bool)
            short = batch.select(_COLUMNS)
            yield short.append_column("place", pa.array(places)).append_column("matches", pa.array(matches))
            start += len(batch)

    def choose(self, best: int | None, *, advantages: bool, pairs: bool) -> Iterator[Choice]:
        """The chosen episodes, in the run's order. Call it once: it adds those that it passes over to `left_out`."""
        if best:
            self._create_chosen(advantages, qualify=f"QUALIFY {_RANK_IN_TASK} <= {best:d}")
            self._count_unchosen(Reason.NOT_BEST)
        elif pairs:
            qualify = f"QUALIFY {_HAS_SPREAD} AND ({_IS_BEST} OR {_IS_WORST})"
            self._create_chosen(advantages, qualify=qualify, is_best=_IS_BEST)
            self._count_unchosen(Reason.NOT_IN_A_PAIR)
        else:
            self._create_chosen(advantages)
        return self._read_chosen()

    def _create_chosen(self, advantages: bool, *, qualify: str = "", is_best: str = "false") -> None:
        """An advantage is against all of the group's graded episodes, whether or not they are exported."""
        advantage = _ADVANTAGE if advantages else "NULL::DOUBLE"
        self._database.execute(f"""
            CREATE TABLE chosen AS
            SELECT place, advantage, {is_best} AS is_best
            FROM (SELECT *, {advantage} AS advantage FROM episodes)
            WHERE reason IS NULL {qualify}
            ORDER BY place""")

    def _count_unchosen(self, reason: Reason) -> None:
        eligible = self.total - self.left_out.total()
        chosen = self._database.value("SELECT count(*) FROM chosen")
        if chosen < eligible:
            self.left_out[reason] = eligible - chosen

    def _read_chosen(self) -> Iterator[Choice]:
        query = "SELECT place, advantage, is_best FROM chosen WHERE place >= ? AND place < ? ORDER BY place"
        start = 0
        for batch in self._run.batches():
            if chosen := self._database.rows(query, start, start + len(batch)):
                places, advantages, is_best = zip(*chosen, strict=True)
                yield Choice(batch.take(np.array(places) - start), advantages, is_best)
            start += len(batch)


def _reason_sql(barred: Sequence[str]) -> str:
    """The first reason that leaves an episode out, or null. `barred` holds our own names, never the user's text."""
    cases = [f"WHEN NOT matches THEN '{Reason.NOT_MATCHING}'"]
    for name in barred:
        condition = "total_reward IS NULL" if name == Reason.UNGRADED else f"'{name}' IN flags"
        cases.append(f"WHEN {condition} THEN '{name}'")
    return f"CASE {' '.join(cases)} END"
