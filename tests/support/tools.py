import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pyarrow.parquet as pq

from rollmill import Action

ROOT = Path(__file__).resolve().parents[2]
ROLLMILL = str(Path(sys.executable).parent / "rollmill")
WORLDS = str(ROOT / "tests" / "support" / "worlds.py")
CARTPOLE = {"type": "gymnasium", "id": "CartPole-v1"}
TIMING = ["started_at", "duration", "policy_seconds", "env_seconds"]


def world(name, /, **settings):
    return {"type": f"{WORLDS}:{name}", **settings}


def do(environment, name, /, **parameters):
    return environment.step(Action(name, parameters)).data


def living(processes):
    def is_alive(process):
        with contextlib.suppress(psutil.Error):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return list(filter(is_alive, processes))


def processes_with(text):
    return living(p for p in psutil.process_iter(["cmdline"]) if text in " ".join(p.info["cmdline"] or ()))


def cli(*arguments, cwd=None, **variables):
    command = [ROLLMILL, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True, timeout=240)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s: {condition}"
        time.sleep(0.05)
    return result


def content(run, ignoring=()):
    """A dataset in the plan's order, without what depends on the clock."""
    table = pq.read_table(Path(run) / "data").drop_columns([*TIMING, *ignoring])
    return table.sort_by([("task_index", "ascending"), ("sample", "ascending")])


def errors(run):
    folder = Path(run) / "errors"
    rows = pq.read_table(folder).to_pylist() if folder.exists() else []
    return sorted(rows, key=lambda row: (row["task_index"], row["sample"], row["attempt"]))


def log_events(run):
    return [json.loads(line) for path in (Path(run) / "logs").iterdir() for line in path.read_text().splitlines()]


def everything_in(run):
    """All that a run has written, decompressed, as one text."""
    files = [path for path in Path(run).rglob("*") if path.is_file()]
    return "".join(str(pq.read_table(p).to_pylist()) if p.suffix == ".parquet" else p.read_text() for p in files)


def write_tasks(folder, rows):
    path = folder / "tasks.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
