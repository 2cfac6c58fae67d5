"""The list of a run's groups, and the samples of one."""

from statistics import fmean
from typing import Any

from rollmill.runtime.analysis.browsing.divergence import divergence
from rollmill.runtime.analysis.browsing.index import Index
from rollmill.runtime.analysis.browsing.listing import listed_rows
from rollmill.runtime.analysis.browsing.previews import previews
from rollmill.runtime.analysis.browsing.query import ROWS_PER_PAGE, NotFound, Query, order_clause, page_clause
from rollmill.runtime.rollouts import advantages_of

MAX_REWARDS_LISTED = 32

_GROUPS = """
    SELECT
        round,
        task_index,
        min(id) AS id,
        min(task_id) AS task_id,
        min(source) AS source,
        count(*) AS samples,
        avg(total_reward) AS mean_reward,
        CASE WHEN count(total_reward) > 1 THEN max(total_reward) - min(total_reward) END AS spread
    FROM data WHERE contains(lower(task_id), lower(?)) GROUP BY round, task_index"""
_SORTABLE = {name: name for name in ("round", "task_index", "task_id", "source", "samples", "mean_reward", "spread")}
_SPREAD_FILTERS = {"yes": "spread > 0", "no": "spread = 0"}
_REWARDS = """
    SELECT round, task_index, list(total_reward ORDER BY sample) FROM data
    WHERE task_index IN (SELECT unnest(?::BIGINT[])) GROUP BY ALL"""
_FAILED_COUNTS = """
    SELECT round, task_index, count(DISTINCT sample) FROM errors ANTI JOIN data USING (round, task_index, sample)
    WHERE task_index IN (SELECT unnest(?::BIGINT[])) GROUP BY ALL"""
_FAILED_SAMPLES = """
    SELECT sample, min(task_id) AS task_id, count(*) AS attempts, max_by(stage, id) AS stage, max_by(error, id) AS error
    FROM all_errors ANTI JOIN all_data USING (round, task_index, sample)
    WHERE round = ? AND task_index = ? GROUP BY sample ORDER BY sample"""


def groups(index: Index, query: Query) -> dict[str, Any]:
    """One page, and how many groups match. A group's `spread` is its highest reward less its lowest, if it has two."""
    matching = f"FROM ({_GROUPS}) WHERE {_SPREAD_FILTERS.get(query.get('spread', ''), 'true')}"
    order = order_clause(query, _SORTABLE, "task_index", "round, task_index")
    task = query.get("task", "")
    rows = index.database.records(f"{matching} {order} {page_clause(query)}", task)
    texts = previews(index, (row["id"] for row in rows))
    tasks = [row["task_index"] for row in rows]
    rewards = {(round, task): values for round, task, values in index.database.rows(_REWARDS, tasks)}
    failed = {(round, task): count for round, task, count in index.database.rows(_FAILED_COUNTS, tasks)}
    for row in rows:
        key = row["round"], row["task_index"]
        row["prompt"] = texts[row["id"]]["prompt"]
        row["rewards"] = rewards[key][:MAX_REWARDS_LISTED]
        row["failed"] = failed.get(key, 0)
    count = index.database.value(f"SELECT count(*) {matching}", task)
    return {"count": count, "per_page": ROWS_PER_PAGE, "rows": rows}


def group(index: Index, round: int, task_index: int) -> dict[str, Any]:
    """All of its samples: those that are stored, have `failed`, or are `missing`. Raises NotFound if it has none."""
    samples = listed_rows(index, "FROM all_data WHERE round = ? AND task_index = ? ORDER BY sample", round, task_index)
    failed = index.database.records(_FAILED_SAMPLES, round, task_index)
    if not samples and not failed:
        raise NotFound(f"the run has no group {round}/{task_index}")

    rewards = [sample["total_reward"] for sample in samples]
    graded = [reward for reward in rewards if reward is not None]
    for sample, advantage in zip(samples, advantages_of(rewards), strict=True):
        sample["advantage"] = advantage

    manifest = index.run.manifest
    planned = range(0 if manifest.is_collected else manifest.plan.group_size)
    known = {sample["sample"] for sample in samples + failed}
    return {
        "task_id": (samples or failed)[0]["task_id"],
        "mean_reward": fmean(graded) if graded else None,
        "samples": samples,
        "failed": failed,
        "missing": [sample for sample in planned if sample not in known],
        "divergence": divergence(index, {sample["id"]: sample["sample"] for sample in samples}),
    }
