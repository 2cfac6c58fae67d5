"""Two checks of the browser: memory over many episodes in a row, and how many MiniWoB++ pages reset and step."""

import argparse
import contextlib
import statistics
import sys
import tempfile
import threading
from pathlib import Path

import psutil

import rollmill
from rollmill.environments.web.miniwob import task_names

SOLVER = f"{Path(__file__).resolve().parent.parent}/examples/solvers.py:MiniWoB"


def actors_memory() -> float:
    """MB of the actors and their browsers. Proportional, since a browser's processes share most of their pages."""
    total = 0
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if process.name().startswith("ray::Env"):
                total += sum(one.memory_full_info().pss for one in (process, *process.children(recursive=True)))
    return total / 1e6


def memory(episodes: int) -> None:
    samples: list[float] = []
    ended = threading.Event()

    def sample() -> None:
        while not ended.wait(1):
            samples.extend(filter(None, [actors_memory()]))

    threading.Thread(target=sample, daemon=True).start()
    with tempfile.TemporaryDirectory() as folder:
        config = {"environment": {"type": "miniwob", "page": "click-button"}, "policy": SOLVER, "tasks": episodes}
        summary = rollmill.run(config | {"resources": {"actors": 1, "concurrency": 1}, "output": folder})
    ended.set()
    tenths = [statistics.median(samples[at * len(samples) // 10 : (at + 1) * len(samples) // 10]) for at in range(10)]
    print(f"{summary.episodes} episodes, {summary.errors} errors, mean reward {summary.mean_reward}")
    print(f"MB in each tenth of the run: {', '.join(f'{value:.0f}' for value in tenths)}")
    print(f"last tenth over second: {tenths[-1] / tenths[1]:.2f}")


def coverage() -> None:
    names, worked, repeated = task_names(), 0, 0
    with contextlib.closing(rollmill.make_environment("miniwob")) as env:
        for name in names:
            try:
                first, second = (env.reset(seed=1, task={"page": name}).data for _ in range(2))
                stepped = env.step(rollmill.Action("click", {"selector": "#query"})).data
            except Exception as error:
                print(f"{name}: {error}", file=sys.stderr)
                continue
            worked += bool(first["goal"]) and "error" not in stepped
            repeated += first == second
            if first != second or "error" in stepped:
                print(f"{name}: {stepped.get('error', 'two resets differ')}", file=sys.stderr)
    print(f"of {len(names)} pages, {worked} reset and step, and {repeated} show the same for the same seed")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["memory", "coverage"])
    parser.add_argument("--episodes", type=int, default=1000)
    options = parser.parse_args()
    memory(options.episodes) if options.check == "memory" else coverage()
