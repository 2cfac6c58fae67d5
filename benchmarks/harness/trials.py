"""Runs one contender in processes of its own, and measures all of them from outside."""

import contextlib
import ctypes
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow.compute as pc
import pyarrow.parquet as pq

ROOT = Path(__file__).resolve().parents[2]
CONTENDERS = ROOT / "benchmarks" / "contenders"
ROLLMILL = Path(sys.executable).with_name("rollmill")
_SAMPLE_EVERY = 0.25
_PATIENCE = 1800
_PR_SET_CHILD_SUBREAPER = 36


@dataclass(slots=True)
class Trial:
    """The timed part, from `began` to `ended`, leaves out starting and stopping. `count` is the work done in it."""

    launch_to_exit: float = 0.0
    began: float = 0.0
    ended: float = 0.0
    count: int = 0
    peak_bytes: int = 0
    """Of the whole process tree, from samples."""
    peak_rss: int = 0
    """Of the largest single process, from the kernel. It is never below the harness's own size."""
    stdout: str = ""
    cpu_samples: list[tuple[float, float]] = field(default_factory=list)

    @property
    def rate(self) -> float:
        return self.count / (self.ended - self.began)

    @property
    def cpu_each(self) -> float:
        before, after = np.interp([self.began, self.ended], *zip(*self.cpu_samples, strict=True))
        return float(after - before) / self.count


def launch(command: Sequence[object], variables: Mapping[str, str] = {}, *, with_memory: bool = False) -> Trial:
    """Runs in an empty folder. Memory is measured only on request, since reading it slows the processes."""
    # Orphans, as a browser leaves when it closes, then stay in the tree, and their CPU time with them.
    ctypes.CDLL(None).prctl(*map(ctypes.c_ulong, (_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)))
    trial, line, bystanders = Trial(), list(map(str, command)), set(psutil.Process().children(recursive=True))
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        started = next_memory_sample = time.time()
        process = subprocess.Popen(
            line, cwd=folder, env={**os.environ, **variables}, stdout=out, stderr=err, start_new_session=True
        )
        waiter = threading.Thread(target=os.waitid, args=(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT))
        waiter.start()
        try:
            while not _ends_soon(waiter) and time.time() < started + _PATIENCE:
                is_due = with_memory and (before := time.time()) >= next_memory_sample
                _sample(bystanders, trial, is_due)
                if is_due:  # the reading locks a process's memory map, so it may take a fiftieth of the time at most
                    next_memory_sample = before + 50 * (time.time() - before)
            trial.launch_to_exit = time.time() - started
            _sample(bystanders, trial, with_memory=False)
        finally:
            os.killpg(process.pid, signal.SIGKILL)  # before it is reaped, while the group's id is still its own
            waiter.join()
            _, status, usage = os.wait4(process.pid, 0)
            code = process.returncode = os.waitstatus_to_exitcode(status)
            trial.peak_rss = 1024 * usage.ru_maxrss
            _end_orphans(bystanders)
        if code:
            err.seek(0)
            raise RuntimeError(f"{' '.join(line)} failed:\n{err.read()[-3000:].decode(errors='replace')}")
        out.seek(0)
        trial.stdout = out.read().decode()
    return trial


def _ends_soon(waiter: threading.Thread) -> bool:
    waiter.join(_SAMPLE_EVERY)
    return not waiter.is_alive()


def _end_orphans(bystanders: set[psutil.Process]) -> None:
    while orphans := set(psutil.Process().children()) - bystanders:
        for orphan in orphans:
            orphan.kill()
            orphan.wait()


def _sample(bystanders: set[psutil.Process], trial: Trial, with_memory: bool) -> None:
    seconds = memory = 0
    for process in set(psutil.Process().children(recursive=True)) - bystanders:
        with contextlib.suppress(psutil.Error):
            seconds += sum(process.cpu_times()[:4])  # its own, and that of the children it has reaped
            memory += process.memory_full_info().pss if with_memory else 0
    earlier = trial.cpu_samples[-1][1] if trial.cpu_samples else 0.0
    trial.cpu_samples.append((time.time(), max(seconds, earlier)))
    trial.peak_bytes = max(trial.peak_bytes, memory)


def contender(script: str, *arguments: object, python: object = sys.executable, **variables: str) -> Trial:
    """One of the scripts in contenders/, which times itself."""
    trial = launch([python, CONTENDERS / script, *arguments], variables)
    trial.began, trial.ended, trial.count = json.loads(trial.stdout.splitlines()[-1])
    return trial


@dataclass(frozen=True, slots=True)
class Dataset:
    episodes: int
    mean_reward: float
    failed_attempts: int
    last_start: float
    stored_bytes: int
    plain_bytes: int
    """Before Parquet's encoding and compression."""


def rollmill_run(
    config: dict[str, Any],
    *,
    counting: str = "steps",
    with_memory: bool = False,
    prefix: Sequence[str] = (),
    rollmill: Path = ROLLMILL,
) -> tuple[Trial, Dataset]:
    """The command as a user runs it. Timed from the first episode's start until all is synced to disk."""
    with tempfile.TemporaryDirectory() as folder:
        file, output = Path(folder, "config.json"), Path(folder, "run")
        file.write_text(json.dumps(config | {"output": str(output)}))
        trial = launch([*prefix, rollmill, "run", file], with_memory=with_memory)
        shards = list((output / "data").glob("*.parquet"))
        table = pq.read_table(shards, columns=["steps", "total_reward", "started_at"])
        first, last = (moment.as_py().timestamp() for moment in pc.min_max(table["started_at"]).values())
        # run.json is written for the last time once the last shard is synced.
        trial.began, trial.ended = first, (output / "run.json").stat().st_mtime
        trial.count = pc.sum(table["steps"]).as_py() if counting == "steps" else table.num_rows
        return trial, Dataset(
            episodes=table.num_rows,
            mean_reward=pc.mean(table["total_reward"]).as_py(),
            failed_attempts=sum(pq.read_metadata(shard).num_rows for shard in output.glob("errors/*.parquet")),
            last_start=last,
            stored_bytes=sum(shard.stat().st_size for shard in shards),
            plain_bytes=sum(pq.read_table(shard).nbytes for shard in shards),
        )
