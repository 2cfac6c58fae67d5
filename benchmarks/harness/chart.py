"""Draws the speeds, as bars from parity."""

import statistics
from pathlib import Path

from matplotlib.figure import Figure as Canvas

from harness.figures import Series, number

_AHEAD, _BEHIND = "#2a6fb0", "#c9772b"


def draw(all_series: list[Series], path: Path) -> None:
    shown = [series for series in all_series if series.speeds]
    canvas = Canvas(figsize=(9, 1.2 + 0.34 * len(shown)), layout="constrained")
    axes = canvas.subplots()
    for row, series in enumerate(shown):
        ratio, low, high = statistics.median(series.speeds), min(series.speeds), max(series.speeds)
        axes.barh(row, ratio - 1, left=1, height=0.6, color=_AHEAD if ratio >= 1 else _BEHIND)
        axes.plot([low, high], [row, row], color="black", linewidth=1)
        axes.annotate(f"{number(ratio)}×", (max(high, 1), row), xytext=(6, 0), textcoords="offset points", va="center")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.set_xticks([0.1, 1, 10, 100], ["0.1×", "1×", "10×", "100×"])
    axes.set_xlim(0.1, 3 * max([100, *(max(series.speeds) for series in shown)]))
    axes.set_yticks(range(len(shown)), [series.figure.name.replace("`", "") for series in shown])
    axes.invert_yaxis()
    axes.set_xlabel("rollmill's speed over the other's (median, and range of the rounds)")
    axes.spines[["top", "right"]].set_visible(False)
    canvas.savefig(path, dpi=110)
