"""A run's failed attempts and ungraded episodes, by cause."""

from typing import Any

from rollmill.runtime.analysis.browsing.index import Index
from rollmill.runtime.analysis.browsing.listing import KEY_ORDER
from rollmill.runtime.analysis.browsing.query import ROWS_PER_PAGE, Query, page_clause

MAX_CAUSES = 50

_WORDING = "CASE WHEN min({0}) = max({0}) THEN min({0}) ELSE min(pattern) END"
_CAUSES = f"""
    SELECT cause, stage, {_WORDING.format("error")} AS error, count(*) AS count, count(*) OVER () AS among
    FROM errors GROUP BY cause, stage ORDER BY 4 DESC, 2, 3 LIMIT {MAX_CAUSES}"""
_REASONS = f"""
    SELECT cause, {_WORDING.format("reason")} AS reason, count(*) AS count, count(*) OVER () AS among
    FROM data WHERE total_reward IS NULL GROUP BY cause ORDER BY 3 DESC, 2 LIMIT {MAX_CAUSES}"""
_FILTERS = {
    "cause": "cause = ?",
    "stage": "stage = ?",
    "group": "round || '/' || task_index = ?",
    "episode": "round || '/' || task_index || '/' || sample = ?",
}


def failures(index: Index, query: Query) -> dict[str, Any]:
    """The commonest causes of both, and one page of the attempts. `is_stored` says that a later one succeeded."""
    names = [name for name in _FILTERS if query.get(name)]
    parameters = [query[name] for name in names]
    matching = f"FROM errors WHERE {' AND '.join(['true', *(_FILTERS[name] for name in names)])}"
    page = f"""
        SELECT
            * EXCLUDE (id, pattern),
            EXISTS (
                FROM all_data stored
                WHERE stored.round = page.round AND stored.task_index = page.task_index AND stored.sample = page.sample
            ) AS is_stored
        FROM ({matching} ORDER BY {KEY_ORDER}, attempt, id {page_clause(query)}) page
        ORDER BY {KEY_ORDER}, attempt, id"""
    return {
        "count": index.database.value(f"SELECT count(*) {matching}", *parameters),
        "per_page": ROWS_PER_PAGE,
        "causes": index.database.records(_CAUSES),
        "ungraded": index.database.records(_REASONS),
        "rows": index.database.records(page, *parameters),
    }
