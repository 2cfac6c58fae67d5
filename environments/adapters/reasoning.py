"""The `reasoning_gym` environment: a generated question, and the generator's own score for the answer."""

import asyncio
import contextlib
import json
import math
import os
import pickle
from dataclasses import dataclass
from typing import Any

from rollmill.core.errors import ConfigError, RollmillError, explain, suggest
from rollmill.core.execution import running_time
from rollmill.core.execution.run_context import queueing
from rollmill.core.execution.shared_resources import shared
from rollmill.core.extras import require
from rollmill.environments.base import AsyncEnvironment
from rollmill.environments.blocking import BlockingForm
from rollmill.environments.question import answer_in
from rollmill.environments.sandbox.python_programs import python_sandbox, start_program
from rollmill.environments.sandbox.spec import SandboxSpec
from rollmill.environments.values import Observation, Task, options_of
from rollmill.environments.warm_processes import Process, WarmProcesses
from rollmill.environments.wiring import Wiring

_SCORER_TIMEOUT_S = 100.0


@dataclass(frozen=True, slots=True)
class _Generator:
    """One of reasoning-gym's datasets, by its name and settings."""

    name: str
    settings: dict[str, Any]


@dataclass(frozen=True, slots=True)
class _Verdict:
    """A score, or None if the scorer failed. The remark says what went wrong, with the scorer or with the answer."""

    score: float | None
    remark: str | None


class AsyncReasoningGymEnvironment(AsyncEnvironment):
    """Solve the problem. Put your final answer, and nothing else, between <answer> and </answer>."""

    name = "reasoning_gym"

    def __init__(self, dataset: str | None = None, sandbox: str = "bubblewrap", **settings: Any) -> None:
        """`dataset` is the generator's name, unless a task has its own. The other settings are the generator's."""
        self._gym = require("reasoning_gym", "reasoning-gym")
        reserved = sorted({"seed", "size"} & set(settings))
        if reserved:
            raise ConfigError(f"{reserved[0]} is not a setting here; the run's own seed and tasks decide it")
        self._sandbox = python_sandbox(sandbox, os.path.realpath(self._gym.__file__))
        self._dataset = dataset
        self._settings = settings
        self._resources = contextlib.AsyncExitStack()
        self._scorer: _Scorer | None = None

    def _generator_for(self, task: Task) -> _Generator:
        """Raises ConfigError if the task and the settings do not make a generator."""
        name = task.get("dataset") or self._dataset
        known = self._gym.factory.DATASETS
        if name not in known:
            raise ConfigError(
                f"dataset must name a generator, as a setting or in each task. {suggest(str(name or ''), known)}"
            )
        settings = self._settings | options_of(task)
        _, config_class = known[name]
        try:
            if name == "composite":
                parts = [{"weight": 1, "config": {}} | part for part in settings.get("datasets", ())]
                settings["datasets"] = [self._gym.composite.DatasetSpec(**part) for part in parts]
            config = config_class(**settings)
            if hasattr(config, "validate"):
                config.validate()
        except (TypeError, ValueError, AssertionError) as error:
            raise ConfigError(f"the settings do not suit {name}: {explain(error)}") from None
        return _Generator(str(name), settings)

    def preflight_task(self, task: Task) -> None:
        self._generator_for(task)

    async def reset(self, *, seed: int | None = None, task: Task | None = None) -> Observation:
        self._generator = self._generator_for(task or {})
        dataset = self._gym.create_dataset(self._generator.name, size=1, seed=seed, **self._generator.settings)
        self._entry = dataset[0]
        return Observation(self._entry["question"])

    async def step(self, action: Any) -> Observation:
        answer = _final_answer(answer_in(action) or "")
        if self._scorer is None:
            opening = shared(("scorer", self._sandbox.kind), lambda: contextlib.aclosing(_Scorer(self._sandbox)))
            self._scorer = await self._resources.enter_async_context(opening)
        verdict = await self._scorer.score(self._generator, self._entry, answer)
        metadata = {"expected": self._entry["answer"]}
        if verdict.remark:
            metadata["remark"] = verdict.remark
        reward = math.nan if verdict.score is None else verdict.score  # NaN leaves the episode ungraded
        return Observation("", reward, done=True, metadata=metadata)

    async def close(self) -> None:
        self._scorer = None
        await self._resources.aclose()


def _final_answer(reply: str) -> str:
    """What the last answer tags hold, or else the whole reply. A model's reasoning is left out."""
    reply = reply.rpartition("</think>")[2]
    before, closing_tag, _ = reply.rpartition("</answer>")
    if closing_tag:
        reply = before.rpartition("<answer>")[2]
    return reply.strip()


class _Scorer:
    """The process of `scorer.py`, which an actor's episodes share because importing the generators takes seconds."""

    def __init__(self, sandbox: SandboxSpec) -> None:
        self._sandbox = sandbox
        self._lock = asyncio.Lock()
        self._processes = WarmProcesses()

    async def score(self, generator: _Generator, entry: dict[str, Any], answer: str) -> _Verdict:
        """Raises RollmillError if the process has ended, and TimeoutError if it does not reply."""
        with queueing():
            await self._lock.acquire()
        try:
            async with running_time.timeout(_SCORER_TIMEOUT_S), self._processes.borrowed(self._start) as process:
                return await _exchange(process, pickle.dumps((generator.name, generator.settings, entry, answer)))
        finally:
            self._lock.release()

    async def _start(self) -> Process:
        return await start_program(self._sandbox, __package__, "scorer.py")

    async def aclose(self) -> None:
        await self._processes.close()


async def _exchange(process: Process, request: bytes) -> _Verdict:
    assert process.stdin and process.stdout
    process.stdin.write(request)
    line = await process.stdout.readline()
    if not line:
        raise RollmillError("the scorer's process has ended")
    score, remark = json.loads(line)  # what comes back is never unpickled
    return _Verdict(score, remark)


class ReasoningGymEnvironment(BlockingForm):
    """The blocking form of AsyncReasoningGymEnvironment, whose docstring replaces this one."""

    _wiring = Wiring(AsyncReasoningGymEnvironment)
