"""What a workload finds, and the table of it."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field

CPU_PER_STEP = "µs a step"


@dataclass(frozen=True, slots=True)
class Figure:
    """rollmill's amount over another's, from one round. Higher is better, unless it has an `at_most` or is CPU time."""

    name: str
    ours: float
    theirs: float
    unit: str
    at_least: float | None = None
    at_most: float | None = None


@dataclass(slots=True)
class Series:
    """One figure, over the rounds."""

    rounds: list[Figure] = field(default_factory=list)

    @property
    def figure(self) -> Figure:
        return self.rounds[0]

    @property
    def ratios(self) -> list[float]:
        return [figure.ours / figure.theirs for figure in self.rounds]

    @property
    def ratio(self) -> float:
        return statistics.median(self.ratios)

    @property
    def speeds(self) -> list[float]:
        """rollmill's speed over the other's, in each round. Empty if the figure is not about speed."""
        if self.figure.unit == CPU_PER_STEP:
            return [1 / ratio for ratio in self.ratios]
        return self.ratios if self.figure.at_most is None else []

    @property
    def is_met(self) -> bool:
        at_least, at_most = self.figure.at_least, self.figure.at_most
        return (at_least is None or self.ratio >= at_least) and (at_most is None or self.ratio <= at_most)


def gather(figures: Iterable[Figure]) -> list[Series]:
    by_name: dict[str, Series] = {}
    for figure in figures:
        by_name.setdefault(figure.name, Series()).rounds.append(figure)
    return list(by_name.values())


def number(value: float) -> str:
    if value >= 100:
        return f"{value:,.0f}"
    if value >= 10:
        return f"{value:.1f}"
    return f"{value:.2f}" if value >= 0.01 else f"{value:.3f}"


def table(all_series: Iterable[Series]) -> str:
    lines = ["| Figure | rollmill | Against | Ratio | Range | Target |", "|---|---|---|---|---|---|"]
    for series in all_series:
        figure, ratios = series.figure, series.ratios
        ours = statistics.median(one.ours for one in series.rounds)
        theirs = statistics.median(one.theirs for one in series.rounds)
        spread = f"{number(min(ratios))} to {number(max(ratios))}" if len(ratios) > 1 else ""
        target = f"≥ {figure.at_least:g}" if figure.at_least else f"≤ {figure.at_most:g}" if figure.at_most else ""
        cells = [figure.name, f"{number(ours)} {figure.unit}", number(theirs), f"{number(series.ratio)}×", spread]
        lines.append(f"| {' | '.join(cells)} | {target}{'' if series.is_met else ', **missed**'} |")
    return "\n".join(lines)
