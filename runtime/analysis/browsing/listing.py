"""The list of episodes: filtered, searched, sorted and paged."""

from dataclasses import dataclass, field
from typing import Any

from rollmill.core.errors import ConfigError
from rollmill.runtime.analysis.browsing.index import Index
from rollmill.runtime.analysis.browsing.previews import previews
from rollmill.runtime.analysis.browsing.query import ROWS_PER_PAGE, Query, number, order_clause, page_clause
from rollmill.runtime.analysis.browsing.search import Search
from rollmill.runtime.plan import KEY_COLUMNS

KEY_ORDER = ", ".join(KEY_COLUMNS)
SCORE = "score."
"""Before a grader's name, to make the name of its column."""

_LISTED_COLUMNS = [
    *KEY_COLUMNS,
    "task_id",
    "total_reward",
    "steps",
    "stop_reason",
    "flags",
    "attempts",
    "policy_version",
    "duration",
    "source",
    "completion_tokens",
    "reason",
]
_TEXT_FILTERS = {
    "task": "contains(lower(task_id), lower(?))",
    "task_id": "task_id = ?",
    "source": "source = ?",
    "stop_reason": "stop_reason = ?",
    "flag": "list_contains(flags, ?)",
    "graded": "(total_reward IS NOT NULL) = (? = 'yes')",
    "cause": "cause = ?",
    "group": "round || '/' || task_index = ?",
}
_RANGES = {"reward": "total_reward", "steps": "steps", "round": "round", "policy_version": "policy_version"}
_BOUNDS = {"min": ">=", "max": "<="}


@dataclass(slots=True)
class _Selection:
    """The episodes that a query picks."""

    conditions: list[str] = field(default_factory=lambda: ["true"])
    parameters: list[object] = field(default_factory=list)
    search: Search | None = None

    def require(self, condition: str, parameter: object) -> None:
        self.conditions.append(condition)
        self.parameters.append(parameter)

    @property
    def sql(self) -> str:
        return f"FROM data WHERE {' AND '.join(self.conditions)}"


def episodes(index: Index, query: Query) -> dict[str, Any]:
    """One page, and how many episodes match. While `searched` is below 1, asking again may find more."""
    order = _order(index, query)
    selection = _select(index, query)
    rows = listed_rows(index, f"{selection.sql} {order} {page_clause(query)}", *selection.parameters)
    if search := selection.search:
        unread = [row["id"] for row in rows if row["id"] not in search.excerpts]
        search.excerpts |= index.read(unread, search.phrase.first_hit)
        rows = [row | {"hit": search.excerpts[row["id"]]} for row in rows]
    return {
        "count": index.database.value(f"SELECT count(*) {selection.sql}", *selection.parameters),
        "per_page": ROWS_PER_PAGE,
        "rows": rows,
        "searched": _share_searched(index, selection),
    }


def neighbours(index: Index, query: Query, row_id: int) -> dict[str, Any]:
    """An episode's `position` in a list, from 1, and the episodes on either side. All are null if it is not listed."""
    order = _order(index, query)
    selection = _select(index, query)
    key_fields = ", ".join(f"'{name}': listed.{name}" for name in KEY_COLUMNS)
    around = f"""
        WITH listed AS MATERIALIZED (SELECT id, {KEY_ORDER}, row_number() OVER ({order}) AS position {selection.sql})
        SELECT listed.position - own.position AS distance, listed.position, {{{key_fields}}} AS key
        FROM listed, listed own WHERE own.id = ? AND abs(listed.position - own.position) <= 1"""
    rows = index.database.rows(around, *selection.parameters, row_id)
    keys = {distance: key for distance, _, key in rows}
    return {
        "position": next((position for distance, position, _ in rows if distance == 0), None),
        "count": index.database.value(f"SELECT count(*) {selection.sql}", *selection.parameters),
        "previous": keys.get(-1),
        "next": keys.get(1),
        "searched": _share_searched(index, selection),
    }


def listed_rows(index: Index, from_clause: str, *parameters: object) -> list[dict[str, Any]]:
    """Episodes as a list shows them, with their `scores` and previews."""
    graders = index.episodes.graders
    columns = ", ".join(["id", *_LISTED_COLUMNS, *graders.values()])
    rows = index.database.records(f"SELECT {columns} {from_clause}", *parameters)
    texts = previews(index, (row["id"] for row in rows))
    for row in rows:
        row["scores"] = {name: row.pop(column) for name, column in graders.items()}
        row |= texts[row["id"]]
    return rows


def _score_columns(index: Index) -> dict[str, str]:
    return {f"{SCORE}{name}": column for name, column in index.episodes.graders.items()}


def _order(index: Index, query: Query) -> str:
    columns = {name: name for name in _LISTED_COLUMNS} | _score_columns(index)
    return order_clause(query, columns, "task_index", KEY_ORDER)


def _select(index: Index, query: Query) -> _Selection:
    selection = _Selection()
    ranges = _RANGES | _score_columns(index)
    for name, text in query.items():
        bound, _, column = name.partition("_")
        if text and name in _TEXT_FILTERS:
            selection.require(_TEXT_FILTERS[name], text)
        elif text and bound in _BOUNDS:
            if column not in ranges:
                raise ConfigError(f'there is no column "{column}" to filter by')
            selection.require(f"{ranges[column]} {_BOUNDS[bound]} ?", number(query, name))
    if query.get("q"):
        selection.search = index.searches.advance(query["q"])
        selection.require("id IN (SELECT id FROM hits WHERE search = ?)", selection.search.number)
    return selection


def _share_searched(index: Index, selection: _Selection) -> float:
    if selection.search is None or not index.episodes.size:
        return 1
    return selection.search.rows_scanned / index.episodes.size
