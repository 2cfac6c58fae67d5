"""Two runs task by task, paired as `stats` pairs them."""

from typing import Any

from rollmill.core.errors import ConfigError
from rollmill.runtime.analysis.browsing.index import Index
from rollmill.runtime.analysis.browsing.previews import previews
from rollmill.runtime.analysis.browsing.query import ROWS_PER_PAGE, Query, order_clause, page_clause
from rollmill.runtime.analysis.database import Database
from rollmill.runtime.analysis.paired_runs import IS_PAIRED, MIN_CHANGE, compare_in

_SHOWN = {
    "": IS_PAIRED,
    "better": f"{IS_PAIRED} AND change > {MIN_CHANGE}",
    "worse": f"{IS_PAIRED} AND change < -{MIN_CHANGE}",
    "same": f"{IS_PAIRED} AND abs(change) <= {MIN_CHANGE}",
    "left_out": f"({IS_PAIRED}) IS NOT TRUE",
}
_SORTABLE = {name: name for name in ("task_id", "first", "second", "change")} | {"size": "-abs(change)"}
_A_ROW_OF_EACH = "SELECT task_id, min(id) FROM all_data WHERE task_id IN (SELECT unnest(?::VARCHAR[])) GROUP BY 1"


class Comparison:
    """Keeps the latest pairing, so that sorting it and turning its pages do not read the runs again."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._subject: object = None
        self._figures: dict[str, Any] = {}

    def page(self, first: Index, second: Index, query: Query) -> dict[str, Any]:
        """The figures of `stats`, and one page of the tasks. By default the largest changes come first."""
        graders = [name for name in first.episodes.graders if name in second.episodes.graders]
        grader = query.get("grader") or None
        if grader and grader not in graders:
            raise ConfigError(f'the two runs do not both have a grader "{grader}"')
        if query.get("show", "") not in _SHOWN:
            raise ConfigError(f'"show" must be one of {", ".join(filter(None, _SHOWN))}')
        self._pair(first, second, bool(query.get("by_id")), grader)

        matching = f"FROM pairs WHERE {_SHOWN[query.get('show', '')]} AND contains(lower(task_id), lower(?))"
        order = order_clause(query, _SORTABLE, "size", "task_id")
        task = query.get("task", "")
        rows = self._database.records(
            f"SELECT *, {_SHOWN['same']} AS is_same {matching} {order} {page_clause(query)}", task
        )
        task_ids = [row["task_id"] for row in rows]
        prompts = _prompts(second, task_ids) | _prompts(first, task_ids)
        return {
            **self._figures,
            "graders": graders,
            "count": self._database.value(f"SELECT count(*) {matching}", task),
            "per_page": ROWS_PER_PAGE,
            "rows": [row | {"prompt": prompts.get(row["task_id"])} for row in rows],
        }

    def _pair(self, first: Index, second: Index, by_id: bool, grader: str | None) -> None:
        subject = first.snapshot, second.snapshot, by_id, grader
        if subject != self._subject:
            self._subject = None  # the table is about to change, even if that fails
            self._figures = compare_in(self._database, first.run, second.run, by_id=by_id, pass_grader=grader)
            self._subject = subject


def _prompts(index: Index, task_ids: list[str]) -> dict[str, str | None]:
    row_ids = dict(index.database.rows(_A_ROW_OF_EACH, task_ids))
    texts = previews(index, row_ids.values())
    return {task_id: texts[row_id]["prompt"] for task_id, row_id in row_ids.items()}
