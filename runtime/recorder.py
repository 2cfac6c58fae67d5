"""Takes the workers' reports, and keeps the run's folder up to date: shards, errors, logs and `run.json`."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import pyarrow as pa

from rollmill.environments import logs
from rollmill.environments.errors import RollmillError
from rollmill.policies.ledger import Usage
from rollmill.runtime.blueprint import Blueprint
from rollmill.runtime.dataset.codecs import Codecs
from rollmill.runtime.dataset.folder import RunFolder
from rollmill.runtime.dataset.rows import RowEncoder
from rollmill.runtime.dataset.sink import Sink, Totals
from rollmill.runtime.plan import Plan
from rollmill.runtime.slot import identify
from rollmill.runtime.worker import Report

_MOST_TIMED = 100  # of one report's episodes, which can be thousands


class Journal:
    """The run's log. Lines wait in memory until the folder is claimed."""

    def __init__(self, on_warning: Callable[[str], None]) -> None:
        self._lines: list[str] = []
        self._on_warning = on_warning

    def write(self, line: str) -> None:
        self._lines.append(line)
        if '"level": "warning"' in line:
            self._on_warning(line)

    async def save(self, folder: RunFolder, name: str) -> None:
        lines, self._lines = self._lines, []
        # A log that cannot be written is no reason to stop; the sink will report the disk.
        with contextlib.suppress(OSError):
            if lines:
                await asyncio.to_thread(folder.add_to_log, name, "\n".join(lines) + "\n")


class Gauges:
    """Is told of a run's counts and times. This one keeps none; a cluster's passes them to Ray."""

    def count(self, name: str, amount: int) -> None:
        pass

    def time(self, name: str, seconds: Iterable[float]) -> None:
        pass

    def level(self, name: str, value: int) -> None:
        pass


class Recorder:
    def __init__(
        self,
        folder: RunFolder,
        manifest: dict[str, Any],
        blueprint: Blueprint,
        plan: Plan,
        totals: Totals,
        journal: Journal,
    ) -> None:
        self._folder, self._manifest, self._journal, self._seed = folder, manifest, journal, blueprint.seed
        self._encoder = RowEncoder(Codecs.for_spaces(blueprint.traits.spaces), blueprint.traits.name)
        self.sink = Sink(folder, plan, totals)
        self.usage = Usage(**manifest["usage"] or {})
        self.gauges = Gauges()

    @property
    def episodes(self) -> int:
        return self.sink.totals.episodes

    async def receive(self, report: Report) -> None:
        for line in report.log_lines:
            self._journal.write(line)
        if report.usage:
            self.usage.add(report.usage)
            self.gauges.count("tokens", report.usage.tokens)
            self.gauges.time("model_call_seconds", report.usage.latencies)
        for rows in report.rows:
            batch = pa.ipc.read_record_batch(rows, self._encoder.schema)
            self.gauges.count("episodes", batch.num_rows)
            self.gauges.count("steps", int(batch["steps"].to_numpy().sum()))
            self.gauges.time("episode_seconds", batch["duration"].to_numpy()[:_MOST_TIMED].tolist())
            await self.sink.add_episodes(batch)
        if failures := report.failures:
            self.gauges.count("errors", len(failures))
            for failure in failures:
                where = {"actor": failure.actor, "episode": logs.label(failure.job.key), "stage": failure.stage}
                logs.log.warning("episode_failed", **where, attempt=failure.job.attempt, error=failure.error)
            traces = [identify(failure.job, self._seed)[1] for failure in failures]
            await self.sink.add_errors(self._encoder.encode_failures(failures, traces))

    async def tend(self) -> None:
        """Called a few times a second."""
        self.gauges.time("shard_write_seconds", self.sink.write_seconds)
        self.sink.write_seconds.clear()
        is_due = self.sink.is_due and not self.sink.is_writing
        if is_due:
            if self.usage.calls:  # before the rows, so that a resumed run never has more budget than is left
                await self.save_state("running")
            await self.sink.flush(wait=False)
        if is_due or self._folder.is_local:
            await self._journal.save(self._folder, self.sink.name)

    async def save_state(self, state: str, stopped: str | None = None) -> None:
        counts = ("calls", "prompt_tokens", "completion_tokens", "cost")
        usage = {name: getattr(self.usage, name) for name in counts} if self.usage.calls else None
        self._manifest |= {"state": state, "stopped": stopped, "usage": usage}
        try:
            await asyncio.to_thread(self._folder.write_manifest, dict(self._manifest))
        except (OSError, RollmillError) as error:
            self.sink.fail(error)
        await self._journal.save(self._folder, self.sink.name)
