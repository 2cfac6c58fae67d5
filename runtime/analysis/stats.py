"""A run's figures, as plain JSON values, which `rollmill stats --json` prints."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
import pyarrow as pa

from rollmill.runtime.analysis.causes import count_by_cause
from rollmill.runtime.analysis.database import Database, scratch_database
from rollmill.runtime.analysis.estimates import interval, pass_at
from rollmill.runtime.analysis.scores import PassRule, grader_means, schema_with_merit, ungraded_reasons
from rollmill.runtime.dataset.manifest import Manifest
from rollmill.runtime.dataset.reader import StoredRun
from rollmill.runtime.dataset.schema import CALL, ShardKind, select
from rollmill.runtime.plan import KEY_COLUMNS

MAX_CALLS_FOR_EXACT_QUANTILES = 200_000
MAX_ERRORS_SHOWN = 10

_EPISODE_COLUMNS = [
    *KEY_COLUMNS,
    "task_id",
    "steps",
    "total_reward",
    "attempts",
    "stop_reason",
    "flags",
    "duration",
    "policy_seconds",
    "env_seconds",
    "source",
]
_ERROR_COLUMNS = [*KEY_COLUMNS, "stage"]
_CALL_FIELDS = ["prompt_tokens", "completion_tokens", "cached_tokens", "cost", "latency"]

_EPISODE_TOTALS = """
    SELECT
        count(*) AS episodes,
        count(*) - count(total_reward) AS ungraded,
        count(*) FILTER (attempts > 1) AS retried,
        coalesce(sum(steps), 0) AS steps,
        avg(steps) AS mean_steps,
        avg(total_reward) AS mean_reward,
        min(total_reward) AS min_reward,
        max(total_reward) AS max_reward,
        coalesce(sum(policy_seconds), 0) AS policy_seconds,
        coalesce(sum(env_seconds), 0) AS env_seconds,
        coalesce(sum(greatest(duration - policy_seconds - env_seconds, 0)), 0) AS waiting_seconds
    FROM data"""
_SOURCES = """
    SELECT
        source,
        count(*) AS episodes,
        count(*) - count(total_reward) AS ungraded,
        avg(total_reward) AS mean_reward,
        avg(({merit} >= $1)::INT) AS pass_rate,
        avg(steps) AS mean_steps
    FROM data WHERE source IS NOT NULL GROUP BY source ORDER BY source"""
_FAILED_EPISODES = """
    SELECT count(*)
    FROM (SELECT DISTINCT round, task_index, sample FROM errors)
    ANTI JOIN data USING (round, task_index, sample)"""
# The samples of one task are alike, so the task is the unit: this is the standard error of a mean over clusters.
_TASKS_AND_STANDARD_ERROR = """
    SELECT count(*), sqrt(sum((total - n * $1) ** 2) * count(*) / (count(*) - 1)) / sum(n)
    FROM (SELECT sum(total_reward) AS total, count(*) AS n FROM data WHERE total_reward IS NOT NULL GROUP BY task_id)"""
_GROUP_OUTCOMES = """
    SELECT written, graded, passed, has_no_spread, count(*) AS groups
    FROM (
        SELECT
            count(*) AS written,
            count({merit}) AS graded,
            count(*) FILTER ({merit} >= $1) AS passed,
            min({merit}) = max({merit}) AS has_no_spread
        FROM data GROUP BY round, task_index)
    GROUP BY ALL"""
_CALL_TOTALS = """
    SELECT
        count(*) AS calls,
        sum(prompt_tokens) AS prompt_tokens,
        sum(completion_tokens) AS completion_tokens,
        sum(cached_tokens) AS cached_tokens,
        sum(cost) AS cost
    FROM calls"""
_STOP_REASONS = "SELECT stop_reason, count(*) FROM data WHERE stop_reason IS NOT NULL GROUP BY 1 ORDER BY 2 DESC, 1"
_FLAGS = "SELECT flag, count(*) FROM (SELECT unnest(flags) AS flag FROM data) GROUP BY 1 ORDER BY 2 DESC, 1"


def stats(run: StoredRun, pass_reward: float = 1.0, pass_grader: str | None = None) -> dict[str, Any]:
    """The command line calls this, in its own process. Raises ConfigError if the run is damaged or has duplicates."""
    manifest = run.manifest
    with scratch_database() as database:
        schema = schema_with_merit(run, _EPISODE_COLUMNS)
        episodes = PassRule(pass_reward, pass_grader).batches(run, _EPISODE_COLUMNS)
        database.create(ShardKind.DATA, "FROM batch", schema, episodes)
        database.require_distinct(ShardKind.DATA, run.folder)
        _load(database, run, ShardKind.ERRORS, _ERROR_COLUMNS)

        figures = episode_figures(database, manifest, pass_reward)
        return {
            "environment": manifest.environment,
            **run.status(figures["episodes"]),
            "planned": manifest.plan.episodes,
            **figures,
            "pass_grader": pass_grader,
            "graders": grader_means(run),
            "ungraded_reasons": ungraded_reasons(run) if figures["ungraded"] else {},
            "errors": _commonest_errors(run, database),
            "model": _model_figures(run, database),
            "spent": msgspec.to_builtins(manifest.usage),
            "skipped": run.skipped,
        }


def episode_figures(database: Database, manifest: Manifest, pass_reward: float, merit: str = "merit") -> dict[str, Any]:
    """From the tables `data` and `errors`. An episode passes if its column `merit` has `pass_reward` or more."""
    totals = database.record(_EPISODE_TOTALS)
    mean_reward = totals["mean_reward"]
    graded_tasks, standard_error = database.rows(_TASKS_AND_STANDARD_ERROR, mean_reward or 0.0)[0]
    outcomes = database.records(_GROUP_OUTCOMES.format(merit=merit), pass_reward)
    sources = database.records(_SOURCES.format(merit=merit), pass_reward)
    return {
        **totals,
        "failed": database.value(_FAILED_EPISODES),
        "graded_tasks": graded_tasks,
        "reward_interval": interval(mean_reward, standard_error, graded_tasks),
        **_group_figures([_GroupOutcome(**outcome) for outcome in outcomes], manifest),
        "pass_reward": pass_reward,
        "sources": {record.pop("source"): record for record in sources},
        "stop_reasons": dict(database.rows(_STOP_REASONS)),
        "flags": dict(database.rows(_FLAGS)),
    }


def _load(database: Database, run: StoredRun, kind: ShardKind, columns: list[str]) -> None:
    """Into a table that is named for the kind."""
    schema = select(run.schemas.known[kind], columns)
    database.create(kind, "FROM batch", schema, run.batches(columns, kind))


def _commonest_errors(run: StoredRun, database: Database) -> list[dict[str, Any]]:
    causes = [
        {"stage": stage, "error": error, "count": count}
        for stage in database.column("SELECT DISTINCT stage FROM errors ORDER BY 1")
        for error, count in sorted(count_by_cause(_errors_in_stage(run, stage)).items())
    ]
    return sorted(causes, key=lambda cause: -cause["count"])[:MAX_ERRORS_SHOWN]


def _errors_in_stage(run: StoredRun, stage: str) -> Iterator[tuple[str, str | None]]:
    for batch in run.batches(["stage", "error", "task_id"], ShardKind.ERRORS):
        for row in batch.to_pylist():
            if row["stage"] == stage:
                yield row["error"] or "", row["task_id"]


@dataclass(frozen=True, slots=True)
class _GroupOutcome:
    """How a group's episodes went, and how many `groups` went just so."""

    written: int
    graded: int
    passed: int
    has_no_spread: bool | None
    groups: int


def _group_figures(outcomes: list[_GroupOutcome], manifest: Manifest) -> dict[str, Any]:
    group_size = manifest.plan.group_size
    if manifest.is_collected:  # a collector writes whole groups only, of any size
        group_size = max((outcome.written for outcome in outcomes), default=group_size)
        incomplete = 0
    else:
        complete = sum(outcome.groups for outcome in outcomes if outcome.written >= group_size)
        incomplete = manifest.plan.tasks - complete
    return {
        "groups": sum(outcome.groups for outcome in outcomes),
        "group_size": group_size,
        "incomplete_groups": incomplete,
        "no_spread_share": _no_spread_share(outcomes),
        "pass_at_k": _pass_at_each_k(outcomes, group_size),
    }


def _no_spread_share(outcomes: list[_GroupOutcome]) -> float | None:
    """Of the groups that have at least two rewards to compare."""
    comparable = [outcome for outcome in outcomes if outcome.graded > 1]
    if not comparable:
        return None
    without_spread = sum(outcome.groups for outcome in comparable if outcome.has_no_spread)
    return without_spread / sum(outcome.groups for outcome in comparable)


def _pass_at_each_k(outcomes: list[_GroupOutcome], group_size: int) -> dict[str, float]:
    """For the group size, and for each power of two below it."""
    passes = [(outcome.graded, outcome.passed, outcome.groups) for outcome in outcomes]
    powers_of_two = {2**power for power in range(group_size.bit_length())}
    chances = {}
    for k in sorted(powers_of_two | {group_size}):
        chance = pass_at(k, passes)
        if chance is not None:
            chances[str(k)] = chance
    return chances


def _model_figures(run: StoredRun, database: Database) -> dict[str, Any] | None:
    schema = pa.schema([CALL.field(name) for name in _CALL_FIELDS])
    database.create("calls", "FROM batch", schema, _call_batches(run))
    totals = database.record(_CALL_TOTALS)
    if not totals["calls"]:
        return None
    return totals | {"latency": _latency_percentiles(database, totals["calls"])}


def _call_batches(run: StoredRun) -> Iterator[pa.RecordBatch]:
    """A row for each model call. The token ids, which are most of the column, are not read."""
    for batch in run.batches(["calls"], call_fields=_CALL_FIELDS):
        calls = batch["calls"].flatten()
        if len(calls):
            yield pa.RecordBatch.from_struct_array(calls)


def _latency_percentiles(database: Database, calls: int) -> dict[str, float]:
    function = "quantile_cont" if calls <= MAX_CALLS_FOR_EXACT_QUANTILES else "approx_quantile"
    latencies = database.value(f"SELECT {function}(latency, [0.5, 0.9, 0.99]) FROM calls")
    if latencies is None:  # the run has no such field
        return {}
    return dict(zip(("p50", "p90", "p99"), latencies, strict=True))
