"""Time and peak memory of stats, export and the viewer, on a CartPole run and on one ten times its size."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

COMMAND = [sys.executable, "-m", "rollmill"]
CONFIG = Path(__file__).resolve().parent.parent / "configs" / "cartpole.yaml"
QUESTIONS = [
    "overview",
    "episodes?sort=total_reward&descending=1",
    "episodes?task=77&page=99",
    "episode?round=0&task=7&sample=0",
]


def measure(*arguments: object) -> tuple[float, float]:
    started = time.perf_counter()
    process = subprocess.Popen([*COMMAND, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return time.perf_counter() - started, usage.ru_maxrss / 1024


def view(run: Path) -> None:
    started = time.perf_counter()
    with subprocess.Popen([*COMMAND, "view", run], stdout=subprocess.PIPE, text=True) as server:
        url = server.stdout.readline().strip()
        print(f"view: ready in {time.perf_counter() - started:.1f} s")
        for question in QUESTIONS:
            started = time.perf_counter()
            with urllib.request.urlopen(f"{url}api/{question}") as answer:
                assert json.load(answer)
            print(f"  {question}: {time.perf_counter() - started:.2f} s")
        server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=100_000)
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the runs for next time")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.keep or Path(temporary)
        runs = {count: folder / str(count) for count in (options.episodes, 10 * options.episodes)}
        for count, run in runs.items():
            measure("run", CONFIG, "--output", run, "--set", f"tasks={count}")
        export = ["export", "--output", Path(temporary) / "out.parquet", "--format"]
        for name, arguments in {
            "stats": ["stats"],
            "export transitions": [*export, "transitions"],
            "export episodes, filtered, best of each task": [
                *export,
                "episodes",
                "--where",
                "steps > 20",
                "--best",
                "1",
            ],
        }.items():
            (time_a, memory_a), (time_b, memory_b) = (measure(*arguments, run) for run in runs.values())
            print(f"{name}: {time_a:.1f} s to {time_b:.1f} s ({time_b / time_a:.1f}x);", end=" ")
            print(f"{memory_a:.0f} MB to {memory_b:.0f} MB ({memory_b / memory_a:.2f}x)", flush=True)
        view(runs[10 * options.episodes])


if __name__ == "__main__":
    main()
