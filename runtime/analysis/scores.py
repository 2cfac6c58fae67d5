"""What the graders said: each one's mean, why episodes are ungraded, and which episodes pass."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from rollmill.core.errors import ConfigError, suggest
from rollmill.environments.outcomes import Flag
from rollmill.runtime.analysis.causes import count_by_cause
from rollmill.runtime.dataset.reader import StoredRun
from rollmill.runtime.dataset.schema import select

MAX_REASONS_SHOWN = 10
_REASON = ".reason"


@dataclass(frozen=True, slots=True)
class PassRule:
    """An episode passes if its total reward, or else the named grader's score, is at least `reward`."""

    reward: float = 1.0
    grader: str | None = None

    def batches(self, run: StoredRun, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """The run's rows, with a column `merit`: what is compared with `reward`, or null if the episode is ungraded.

        `columns` must have `total_reward`. Raises ConfigError if the rule does not fit the run.
        """
        if not math.isfinite(self.reward):
            raise ConfigError(f"--pass-reward must be a finite number, not {self.reward}")
        if self.grader is None:
            for batch in run.batches(columns):
                yield batch.append_column("merit", batch["total_reward"])
            return
        names = grader_means(run)
        if self.grader not in names:
            raise ConfigError(f'--pass-grader: the run has no grader "{self.grader}". {suggest(self.grader, names)}')
        for batch in run.batches([*columns, "scores"]):
            distinct = batch["scores"].dictionary_encode()
            scores = [json.loads(text).get(self.grader) for text in distinct.dictionary.to_pylist()]
            merit = pa.array(scores, pa.float64()).take(distinct.indices)
            yield batch.select(columns).append_column("merit", merit)


def schema_with_merit(run: StoredRun, columns: Sequence[str]) -> pa.Schema:
    """That of `PassRule.batches`."""
    return select(run.schema, columns).append(pa.field("merit", pa.float64()))


def grader_means(run: StoredRun) -> dict[str, dict[str, Any]]:
    """By grader: its mean score, before its weight, and how many episodes it `graded`."""
    sums: dict[str, float] = {}
    counts: Counter[str] = Counter()
    for batch in run.batches(["scores"]):
        for distinct in batch["scores"].drop_null().value_counts().to_pylist():
            for name, score in json.loads(distinct["values"]).items():
                if isinstance(score, str):  # the reason why another is null
                    continue
                sums.setdefault(name, 0.0)
                if score is not None:
                    sums[name] += score * distinct["counts"]
                    counts[name] += distinct["counts"]
    return {
        name: {"mean": total / counts[name] if counts[name] else None, "graded": counts[name]}
        for name, total in sums.items()
    }


def ungraded_reasons(run: StoredRun) -> dict[str, int]:
    """The commonest, with how many episodes have each."""
    batches = run.batches(["task_id", "total_reward", "scores", "stop_reason", "flags", "infos"])
    rows = (row for batch in batches for row in batch.filter(batch["total_reward"].is_null()).to_pylist())
    reasons = count_by_cause((why_ungraded(row), row["task_id"]) for row in rows)
    return dict(reasons.most_common(MAX_REASONS_SHOWN))


def why_ungraded(row: dict[str, Any]) -> str:
    """`row` has the stored `scores`, `flags`, `infos` and `stop_reason`."""
    for name, value in json.loads(row["scores"] or "{}").items():
        if isinstance(value, str):
            return f"{name.removesuffix(_REASON)}: {value}"
    last_info = json.loads((row["infos"] or [None])[-1] or "{}")
    if isinstance(last_info.get("ungraded"), str):
        return f"the environment: {last_info['ungraded']}"
    if Flag.REWARD_NOT_FINITE in (row["flags"] or ()):
        return "the environment: a reward was not finite"
    return f"it ended by {row['stop_reason']}"
