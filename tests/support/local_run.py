"""A run without Ray: the real scheduler and one real worker, on this event loop."""

import dataclasses
import json
import subprocess
import sys

import pyarrow as pa

from rollmill.runtime.config.loading import load_config
from rollmill.runtime.dataset.row_decoder import episodes_in
from rollmill.runtime.dataset.schema import episode_schema
from rollmill.runtime.driver.backlog import Backlog
from rollmill.runtime.driver.prepare import prepare
from rollmill.runtime.driver.scheduler import Scheduler
from rollmill.runtime.messages import Job
from rollmill.runtime.worker.worker import Worker
from support.tools import ROOT


class LocalWorker(Worker):
    name = "local"

    def kill(self):
        pass


class LocalRun:
    """The pool and the receiver."""

    def __init__(self):
        self.played = []
        self.failures = []
        self.events = []

    async def play(self, tasks, slots, **keys):
        self.config = load_config({"output": "never-written", **keys})
        self.run_spec = (await prepare(self.config)).run_spec
        jobs = [Job((0, index, 0), json.dumps(task)) for index, task in enumerate(tasks)]
        return await self.schedule(jobs, slots, self.config.limits.attempts)

    async def replay(self, slots):
        """A new run, which replays this one's episodes."""
        replay = LocalRun()
        replay.config = self.config
        replay.run_spec = dataclasses.replace(self.run_spec, replays=True)
        jobs = [Job((0, each.task_index, 0), json.dumps(each.task), recording=each) for each in self.played]
        return await replay.schedule(jobs, slots, attempts=1)

    async def schedule(self, jobs, slots, attempts):
        backlog = Backlog(iter(jobs), len(jobs), attempts)
        scheduler = Scheduler(backlog, self, self, [slots], self.config.limits, 60)
        await scheduler.run()
        self.stopped = scheduler.stopped
        self.played.sort(key=lambda episode: episode.task_index)
        return self

    async def start(self, slots):
        self.worker = LocalWorker(self.run_spec, slots, "run", "local")
        return self.worker

    def needs(self):
        return "nothing"

    @property
    def episodes(self):
        return len(self.played)

    async def receive(self, report):
        codecs = self.run_spec.codecs()
        for rows in report.rows:
            self.played += episodes_in(pa.ipc.read_record_batch(rows, episode_schema(codecs)), codecs)
        self.failures += report.failures
        self.events += [json.loads(line)["event"] for line in report.log_lines]


def start_scenario(file, name, *arguments, prefix=()):
    """Run a test file's coroutine function in a process of its own, whose exit code says whether it passed."""
    program = (
        f"import asyncio, runpy, sys; sys.path.insert(0, {str(ROOT / 'tests')!r}); "
        f"asyncio.run(runpy.run_path({file!r})[{name!r}](*sys.argv[1:]))"
    )
    return subprocess.Popen([*prefix, sys.executable, "-c", program, *map(str, arguments)])
