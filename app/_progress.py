"""A run's progress on stderr: a live bar on a terminal, plain lines anywhere else."""

import json
import sys
import time
from collections import Counter, deque

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from rollmill._printing import latencies, number, one_line
from rollmill.runtime.summary import Onlooker, RunSummary

_WARNINGS_OF_A_KIND = 3
_RATE_WINDOW = 60.0
_UNSHOWN = ("event", "level", "timestamp", "run")


class Progress(Onlooker):
    def __init__(self) -> None:
        self.summary: RunSummary | None = None
        """The last one, once the run has ended."""
        console = Console(file=sys.stderr)
        is_live = sys.stderr.isatty() and not console.is_dumb_terminal
        self._live = Live(console=console, auto_refresh=False, transient=True) if is_live else None
        self._samples: deque[tuple[float, int, int]] = deque()
        self._warnings: Counter[str] = Counter()
        self._started = self._next_line = time.monotonic()

    def show(self, summary: RunSummary) -> None:
        self._draw(self._line(summary), summary.episodes, summary.planned)

    def count(self, done: int, planned: int) -> None:
        self._draw(f"{done:,}/{planned:,} episodes", done, planned)

    def _draw(self, line: str, done: int, planned: int) -> None:
        now = time.monotonic()
        if self._live:
            self._live.start()
            self._live.update(Group(ProgressBar(planned, done), Text(f"\n{line}")), refresh=True)
        elif now >= self._next_line:  # often at first, and once a minute in a night's log
            self._next_line = now + min(60.0, max(5.0, (now - self._started) / 10))
            print(line, file=sys.stderr, flush=True)

    def _line(self, summary: RunSummary) -> str:
        samples = self._samples
        while samples and (
            not summary.seconds or (len(samples) > 1 and samples[1][0] < summary.seconds - _RATE_WINDOW)
        ):
            samples.popleft()
        samples.append((summary.seconds, summary.episodes + summary.failed, summary.steps))
        seconds, episodes, steps = (new - old for new, old in zip(samples[-1], samples[0], strict=True))
        left = (summary.planned - samples[-1][1]) * seconds / episodes if episodes else None
        parts = [
            f"{summary.episodes:,}/{summary.planned:,} episodes",
            f"{number(steps / seconds if seconds else 0)} steps/s",
            f"mean reward {number(summary.mean_reward)}",
            f"{summary.errors:,} errors",
            "time left unknown"
            if left is None
            else f"{left // 3600:.0f}:{left // 60 % 60:02.0f}:{int(left % 60):02} left",
            f"{summary.tokens:,} tokens" if summary.tokens else "",
            f"cost {number(summary.cost)}" if summary.cost else "",
            latencies(summary.latency),
        ]
        return " | ".join(filter(None, parts))

    def warn(self, log_line: str) -> None:
        try:
            event = json.loads(log_line)
        except ValueError:
            return
        name = str(event.get("event"))
        self._warnings[name] += 1
        if self._warnings[name] <= _WARNINGS_OF_A_KIND:
            details = ", ".join(f"{key} {value}" for key, value in event.items() if key not in _UNSHOWN)
            more = " (further ones go to the log only)" if self._warnings[name] == _WARNINGS_OF_A_KIND else ""
            print(
                f"warning: {one_line(name.replace('_', ' ') + ': ' + details, 400)}{more}", file=sys.stderr, flush=True
            )

    def end(self, summary: RunSummary) -> None:
        self.summary = summary
        if not self._live and summary.seconds:
            print(self._line(summary), file=sys.stderr, flush=True)
        self.close()

    def close(self) -> None:
        if self._live:
            self._live.stop()
