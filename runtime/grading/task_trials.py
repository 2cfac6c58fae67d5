"""Remembers what a grader has found out about a task, such as whether its own solution passes."""

import asyncio
import hashlib
import json
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

T = TypeVar("T")

MAX_TASKS_REMEMBERED = 4096


@dataclass(slots=True)
class _Trial(Generic[T]):
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    result: T = field(init=False)
    is_done: bool = False


class TaskTrials(Generic[T]):
    """One grader's trials in one actor. Episodes of the same task wait for one trial, and share its result."""

    def __init__(self) -> None:
        self._trials: OrderedDict[bytes, _Trial[T]] = OrderedDict()

    async def result_for(self, task: object, run: Callable[[], Awaitable[T]]) -> T:
        """`task` is any JSON value that identifies it. If `run` raises, the next episode tries again."""
        key = hashlib.sha256(json.dumps(task).encode()).digest()
        trial = self._trials.setdefault(key, _Trial())
        if len(self._trials) > MAX_TASKS_REMEMBERED:
            self._trials.popitem(last=False)
        async with trial.lock:
            if not trial.is_done:
                trial.result = await run()
                trial.is_done = True
        return trial.result
