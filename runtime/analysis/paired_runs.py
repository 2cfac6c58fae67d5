"""Two runs side by side, task by task. The result is plain JSON values, which `rollmill stats A B --json` prints."""

from typing import Any

import pyarrow as pa

from rollmill.runtime.analysis.database import Database, scratch_database
from rollmill.runtime.analysis.estimates import interval
from rollmill.runtime.analysis.scores import PassRule, schema_with_merit
from rollmill.runtime.analysis.task_figures import comparable_row
from rollmill.runtime.dataset.reader import StoredRun

_COMPARED_COLUMNS = ["task_id", "task", "env_seed", "total_reward"]
MIN_CHANGE = 1e-9

_BY_TASK = "SELECT task_id, min(row) AS row, min(env_seed) AS seed, avg(merit) AS reward FROM {} GROUP BY 1"
_CREATE_PAIRS = f"""
    CREATE OR REPLACE TABLE pairs AS
    SELECT
        task_id,
        a.reward AS first,
        b.reward AS second,
        b.reward - a.reward AS change,
        a.row = b.row AS is_same_task,
        a.seed = b.seed AS is_same_seed
    FROM ({_BY_TASK.format("first_run")}) a FULL JOIN ({_BY_TASK.format("second_run")}) b USING (task_id)"""
IS_PAIRED = "is_same_task AND change IS NOT NULL"
_COMPARISON = f"""
    SELECT
        count(*) AS tasks,
        avg(first) AS first_mean,
        avg(second) AS second_mean,
        avg(change) AS change,
        stddev_samp(change) / sqrt(count(*)) AS error,
        count(*) FILTER (change > {MIN_CHANGE}) AS better,
        count(*) FILTER (change < -{MIN_CHANGE}) AS worse,
        count(*) FILTER (abs(change) <= {MIN_CHANGE}) AS same,
        count(*) FILTER (NOT is_same_seed) AS other_seed
    FROM pairs WHERE {IS_PAIRED}"""
_UNPAIRED = """
    SELECT
        count(*) FILTER (is_same_task IS NULL) AS in_one_run,
        count(*) FILTER (NOT is_same_task) AS other_row,
        count(*) FILTER (is_same_task AND change IS NULL) AS ungraded
    FROM pairs"""
_LARGEST_CHANGES = f"""
    SELECT task_id, first, second
    FROM pairs WHERE {IS_PAIRED} AND abs(change) > {MIN_CHANGE}
    ORDER BY abs(change) DESC, task_id LIMIT 10"""


def compare(
    first: StoredRun, second: StoredRun, *, by_id: bool = False, pass_grader: str | None = None
) -> dict[str, Any]:
    """Pairs the tasks that have the same id and, unless `by_id`, the same row. A change is the second less the first.

    It compares total rewards, or else the scores of `pass_grader`. The command line calls this, in its own process.
    Raises ConfigError if either run is damaged, or lacks that grader.
    """
    with scratch_database() as database:
        return compare_in(database, first, second, by_id=by_id, pass_grader=pass_grader)


def compare_in(
    database: Database, first: StoredRun, second: StoredRun, *, by_id: bool, pass_grader: str | None
) -> dict[str, Any]:
    """As `compare`. It leaves the table `pairs` in the database, with a row for each task of either run."""
    row = "0" if by_id else "hash(task)"
    query = f"SELECT task_id, {row} AS row, env_seed, merit FROM batch"
    for table, run in (("first_run", first), ("second_run", second)):
        schema = schema_with_merit(run, _COMPARED_COLUMNS)
        batches = PassRule(grader=pass_grader).batches(run, _COMPARED_COLUMNS)
        database.create(table, query, schema, map(_with_comparable_rows, batches))
    database.execute(_CREATE_PAIRS)
    figures = database.record(_COMPARISON)
    return {
        **figures,
        "environments": [first.manifest.environment, second.manifest.environment],
        "pass_grader": pass_grader,
        "change_interval": interval(figures["change"], figures["error"], figures["tasks"]),
        "left_out": database.record(_UNPAIRED),
        "largest_changes": database.records(_LARGEST_CHANGES),
    }


def _with_comparable_rows(batch: pa.RecordBatch) -> pa.RecordBatch:
    distinct = batch["task"].dictionary_encode()
    rows = [comparable_row(task) for task in distinct.dictionary.to_pylist()]
    tasks = pa.array(rows, batch["task"].type).take(distinct.indices)
    return batch.set_column(batch.schema.get_field_index("task"), batch.schema.field("task"), tasks)
