"""From launch to exit, where there is next to no work."""

import statistics
import sys
from collections.abc import Callable, Iterator

from harness.figures import Figure
from harness.trials import CONTENDERS, ROLLMILL, Trial, launch, rollmill_run
from workloads.cartpole import CONFIG


def _medians(*contenders: Callable[[], Trial]) -> list[float]:
    """In turns, after one turn that compiles and caches."""
    turns = [[start().launch_to_exit for start in contenders] for _ in range(4)]
    return [statistics.median(seconds) for seconds in zip(*turns[1:], strict=True)]


def small_run() -> Iterator[Figure]:
    ours, bare = _medians(
        lambda: rollmill_run(CONFIG | {"tasks": 10})[0], lambda: launch([sys.executable, CONTENDERS / "bare_ray.py"])
    )
    yield Figure("Ten episodes, launch to exit, against bare Ray", ours, bare, "s", at_most=1.3)
    ours, bare = _medians(lambda: launch([ROLLMILL, "--help"]), lambda: launch([sys.executable, "-c", "import ray"]))
    yield Figure("`rollmill --help`, against `import ray`", ours, bare, "s", at_most=1)
