"""A private copy of the global random generators (`random` and `numpy.random`) for each piece of user code.

The state is swapped only when another stream takes its turn, so code that runs alone pays once per episode.
"""

import random
import types
from collections.abc import Awaitable, Generator
from typing import Any, ClassVar, TypeVar

import numpy as np

T = TypeVar("T")


def _read_state() -> tuple[Any, Any]:
    kind, key, *rest = np.random.get_state()
    return random.getstate(), (kind, key.tolist(), *rest)  # type: ignore[attr-defined]  # NumPy loads a list faster


class RandomStream:
    _current: ClassVar["RandomStream | None"] = None
    _on_threads: ClassVar[int] = 0
    _collisions: ClassVar[int] = 0
    _seen_in_use: ClassVar[bool] = False

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._state: tuple[Any, Any] | None = None
        self._collided = False

    def enter(self) -> None:
        """Make the global generators this stream's."""
        previous = RandomStream._current
        if previous is self:
            return
        if previous is not None:
            previous._save()
        if RandomStream._on_threads:
            RandomStream._collisions += 1
            self._collided = True
        RandomStream._current = self
        if self._state is None:
            random.seed(self._seed)
            np.random.seed(self._seed)
            self._state = _read_state()
        else:
            random.setstate(self._state[0])
            np.random.set_state(self._state[1])

    def _save(self) -> None:
        state = _read_state()
        if state != self._state:
            self._state, RandomStream._seen_in_use = state, True

    async def on_thread(self, call: Awaitable[T]) -> T:
        """Await a call on another thread, whose generators cannot be protected from the next stream to enter."""
        self.enter()
        before = RandomStream._collisions
        RandomStream._on_threads += 1
        try:
            return await call
        finally:
            RandomStream._on_threads -= 1
            self._collided |= RandomStream._collisions != before

    @types.coroutine
    def on_loop(self, awaitable: Awaitable[T]) -> Generator[Any, Any, T]:
        """Await a coroutine, entering this stream each time that it resumes."""
        steps = awaitable.__await__()
        resume: Any = steps.send
        value: Any = None
        while True:
            self.enter()
            try:
                request = resume(value)
            except StopIteration as end:
                return end.value  # type: ignore[no-any-return]
            try:
                resume, value = steps.send, (yield request)
            except BaseException as error:
                resume, value = steps.throw, error

    def release(self) -> bool:
        """End the stream. True if it may have shared its numbers with another, and so may not repeat."""
        if RandomStream._current is self:
            if self._collided:
                self._save()
            RandomStream._current = None
        return self._collided and RandomStream._seen_in_use
