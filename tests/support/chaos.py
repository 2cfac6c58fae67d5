"""A user's project, and a run of it under SIGKILLs. The long benchmark uses this too."""

import contextlib
import json
import random
import time
from collections import Counter

import psutil

from rollmill.runtime.dataset.bucket import open_folder
from rollmill.runtime.dataset.sink import MIN_FLUSH_INTERVAL_S
from support.cluster import ADDRESS
from support.tools import ROLLMILL, content, wait_until, write_tasks

FILES = {
    "world.py": """
import os, random, time
from pathlib import Path
import rollmill

class Reader(rollmill.Environment):
    def __init__(self, shelf: Path, brake: str, padding: int):
        self.choices, self.brake = (shelf / "deep" / "words.txt").read_text().split(), brake
        self.padding = padding

    def reset(self, *, seed, task):
        self.random, self.left = random.Random(seed), 1 + seed % 3
        padding = "." * self.padding if seed % 8 == 0 else ""
        return rollmill.Observation(task["prompt"] + (Path(__file__).parent / "motto.txt").read_text() + padding)

    def step(self, action):
        from scoring.rules import score  # a sibling that the driver never imports

        if os.path.exists(self.brake):
            time.sleep(0.5)
        self.left -= 1
        return rollmill.Observation(self.random.choice(self.choices), score(action), done=not self.left)
""",
    "scoring/__init__.py": "",
    "scoring/rules.py": "def score(action):\n    return len(action)\n",
    "shelf/deep/words.txt": "a bb ccc dddd",
    "motto.txt": "Read on.",
}


class Project:
    """Its episodes are slow for as long as `brake` exists. With `large_rows`, some stay on their node for a writer."""

    def __init__(self, folder, tasks, large_rows=False):
        self.folder, self.brake, self.log = folder / "project", folder / "brake", folder / "driver.log"
        self.config, self.output = self.folder / "run.json", self.folder / "run"
        for name, text in FILES.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(text)
        write_tasks(self.folder, [{"prompt": f"Task {index}. "} for index in range(tasks)])
        environment = {"type": "world.py:Reader", "shelf": "shelf", "brake": str(self.brake)}
        environment["padding"] = 150_000 if large_rows else 0
        config = {"environment": environment, "policy": "random", "tasks": "tasks.jsonl", "group_size": 2}
        self.config.write_text(json.dumps(config | {"output": "run", "resources": {"files": ["motto.txt"]}}))

    def on(self, cluster, *settings):
        options = [word for setting in (f"resources.address={ADDRESS}", *settings) for word in ("--set", setting)]
        return cluster.driver(ROLLMILL, "run", self.config, "--output", self.output, *options, log=self.log)

    def events(self, name):
        with contextlib.suppress(OSError, ValueError):
            return [event for event in self._log_events() if event["event"] == name]
        return []

    def _log_events(self):
        folder = open_folder(str(self.output))
        for name in folder.names_in("logs"):
            with folder.filesystem.open_input_stream(f"{folder.root}/logs/{name}") as file:
                yield from map(json.loads, file.read().splitlines())

    def equals(self, other):
        """An episode that is twice killed while alone in its actor spends an attempt, so that column may differ."""
        return content(self.output, ["attempts"]).equals(content(other, ["attempts"]))


def shake(project, cluster, kinds, seed):
    """Strikes once for each of `kinds`, at random moments, then lets the run finish. Returns the strikes by kind."""
    generator, left, struck = random.Random(seed), list(kinds), Counter()
    generator.shuffle(left)
    workers = [cluster.add_node(), cluster.add_node()]
    project.brake.touch()

    def actors(prefix="ray::Env"):
        return [actor for node in workers for actor in node.processes(prefix)]

    while True:
        starts = len(project.events("run_started"))
        if not left:
            project.brake.unlink()
        with project.on(cluster) as (run, driver):
            while left:
                wait_until(
                    lambda n=starts: run.poll() is not None or (len(project.events("run_started")) > n and actors())
                )
                time.sleep(generator.uniform(0, 3))
                assert run.poll() is None, project.log.read_text()
                struck[kind := left.pop()] += 1
                if kind == "actor":
                    generator.choice(wait_until(actors)).kill()
                elif kind == "writer":
                    _kill_a_writer(wait_until(lambda: actors("ray::Writer"), 120))
                elif kind == "node":
                    workers.pop(generator.randrange(2)).kill()
                    workers.append(cluster.add_node())
                elif kind == "node with rows":
                    _kill_a_node_that_holds_rows(project, workers)
                    workers.append(cluster.add_node())
                else:
                    if kind == "sink":  # it lives in the driver, so this strikes that while a shard is being written
                        _wait_for_a_draft(open_folder(str(project.output)))
                    with contextlib.suppress(psutil.NoSuchProcess):
                        driver.kill()
                    break
            else:
                project.brake.unlink(missing_ok=True)
                assert run.wait(600) == 0, project.log.read_text()
                return struck


def _kill_a_node_that_holds_rows(project, workers):
    """Between two flushes. Returns once the driver has found rows missing, so that no other fault hides that."""
    node = wait_until(lambda: next((node for node in workers if node.processes("ray::Env")), None))
    shards, losses = len(project.events("shard_written")), len(project.events("rows_lost"))
    wait_until(lambda: len(project.events("shard_written")) > shards, 120)
    time.sleep(0.8 * MIN_FLUSH_INTERVAL_S)
    workers.remove(node)
    node.kill()
    wait_until(lambda: len(project.events("rows_lost")) > losses, 240)


def _kill_a_writer(writers):
    """While it writes a shard, if one comes soon."""
    deadline = time.monotonic() + 10
    with contextlib.suppress(psutil.NoSuchProcess):
        while not (busy := [one for one in writers if ".write" in "".join(one.cmdline())]):
            if time.monotonic() > deadline:
                break
            time.sleep(0.001)
        (busy or writers)[0].kill()


def _wait_for_a_draft(folder):
    deadline = time.monotonic() + 90
    while not folder.names_in(".staging"):
        assert time.monotonic() < deadline, "no shard was written"
        time.sleep(0.0003)
