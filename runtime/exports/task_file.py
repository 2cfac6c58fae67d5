"""`tasks`: a task file for the next run, with how each task went in this one."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from rollmill.core.errors import ConfigError
from rollmill.policies.models.responses import scrub_all
from rollmill.runtime.analysis.database import Database
from rollmill.runtime.analysis.scores import schema_with_merit
from rollmill.runtime.analysis.task_figures import with_figures
from rollmill.runtime.dataset.reader import StoredRun
from rollmill.runtime.exports.files import Output, Rows, table_file
from rollmill.runtime.exports.format import Format
from rollmill.runtime.exports.options import Options
from rollmill.runtime.exports.reasons import Reason
from rollmill.runtime.exports.selection import Choice, Selection, WhereFilter
from rollmill.runtime.plan import KEY_COLUMNS

FIGURES = pa.schema(
    [
        ("task_id", pa.string()),
        ("pass_rate", pa.float64()),
        ("mean_reward", pa.float64()),
        ("samples", pa.int64()),
        ("source", pa.string()),
    ]
)
"""What `--where` can use."""

_COLUMNS = [*KEY_COLUMNS, "task_id", "total_reward", "env_seed", "source"]
_BY_TASK = """
    CREATE TABLE task_figures AS
    SELECT
        task_id,
        min(source) AS source,
        avg((merit >= $1)::INTEGER) AS pass_rate,
        avg(total_reward) AS mean_reward,
        count(merit) AS samples,
        CASE WHEN min(env_seed) = max(env_seed) THEN min(env_seed) END AS seed
    FROM task_episodes GROUP BY task_id"""


class TaskExport(Format):
    """A row for each task. Its `--where` chooses tasks, and not episodes."""

    barred = ()
    allowable = ()

    def __init__(self, run: StoredRun, options: Options) -> None:
        if options.best:
            raise ConfigError("--best cannot be used with tasks, whose figures are of all of a task's episodes")
        super().__init__(run, options)
        self._figures: dict[str, dict[str, Any]] = {}
        """By id, for the tasks that are chosen."""
        self._written: set[str] = set()

    def select(self, database: Database) -> Selection:
        """Every episode, since `rows` leaves out those of the other tasks."""
        self._choose_tasks(database)
        return Selection(self.run, database, where=None, barred=())

    def _choose_tasks(self, database: Database) -> None:
        where = self.options.where
        rule = self.options.pass_rule
        task_filter = None if where is None else WhereFilter(where, FIGURES)
        schema = schema_with_merit(self.run, _COLUMNS)
        database.create("task_episodes", "FROM batch", schema, rule.batches(self.run, _COLUMNS))
        database.rows(_BY_TASK, rule.reward)
        tasks = database.records("FROM task_figures")
        if task_filter:
            matches = task_filter.mask(pa.Table.from_pylist(tasks, FIGURES))
            tasks = [task for task, is_match in zip(tasks, matches, strict=True) if is_match]
        self._figures = {task["task_id"]: task for task in tasks}
        if len({_id_in_part(task) for task in tasks}) < len(tasks):
            raise ConfigError("the parts use the same ids; export one at a time, with a --where on source")

    def open(self, path: Path) -> Output:
        if path.suffix.lower() != ".jsonl":  # tasks have no one schema
            raise ConfigError(f"a task file's name must end in .jsonl, and {path.name} does not")
        return table_file(path, self.schema)

    def rows(self, choice: Choice) -> Iterator[Rows]:
        batch = choice.batch
        task_ids = batch["task_id"].to_pylist()
        is_chosen = [task_id in self._figures for task_id in task_ids]
        self.count(batch.filter(pa.array(is_chosen)))
        if not all(is_chosen):
            self.left_out[Reason.NOT_MATCHING] += is_chosen.count(False)
        rows = []
        for place, task_id in enumerate(task_ids):
            if is_chosen[place] and task_id not in self._written:
                self._written.add(task_id)
                changes: set[str] = set()
                task = scrub_all(json.loads(batch["task"][place].as_py()), changes)
                self.flags.update(changes.difference(batch["flags"][place].as_py()))
                rows.append(_row(task, self._figures[task_id]))
        yield rows


def _id_in_part(figures: dict[str, Any]) -> str:
    task_id: str = figures["task_id"]
    return task_id.removeprefix(f"{figures['source']}/") if figures["source"] else task_id


def _row(task: dict[str, Any], figures: dict[str, Any]) -> dict[str, Any]:
    """The id and the seed came from the task's place in the old file, so they are written out."""
    if task.get("id") is None:
        task["id"] = _id_in_part(figures)
    if figures["source"]:
        if task.get("source") not in (None, figures["source"]):
            task["original_source"] = task["source"]
        task["source"] = figures["source"]
    if task.get("seed") is None and figures["seed"] is not None:
        task["seed"] = figures["seed"]
    return with_figures(task, figures)
