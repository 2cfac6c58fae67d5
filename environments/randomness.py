"""A private copy of the global random generators (`random` and `numpy.random`) for each piece of user code.

The state is swapped only when another stream takes its turn, so code that runs alone pays once per episode.
"""

import asyncio
import random
import types
from collections.abc import Awaitable, Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, ClassVar, TypeVar

import numpy as np

T = TypeVar("T")


def _read_state() -> tuple[Any, Any]:
    kind, key, *rest = np.random.get_state()
    return random.getstate(), (kind, key.tolist(), *rest)  # type: ignore[attr-defined]  # NumPy loads a list faster


class RandomStream:
    _current: ClassVar["RandomStream | None"] = None
    _resuming: ClassVar["RandomStream | None"] = None  # whose coroutine is running at this moment
    _on_threads: ClassVar[int] = 0
    _collisions: ClassVar[int] = 0
    _seen_in_use: ClassVar[bool] = False

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._state: tuple[Any, Any] | None = None
        self._collided = self._is_released = False

    def enter(self) -> None:
        """Make the global generators this stream's."""
        previous = RandomStream._current
        if previous is self or self._is_released:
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
        returned = self._leave_for_thread()
        try:
            return await call
        finally:
            returned()

    def _leave_for_thread(self) -> Callable[[], None]:
        before = RandomStream._collisions
        RandomStream._on_threads += 1

        def returned() -> None:
            RandomStream._on_threads -= 1
            self._collided |= RandomStream._collisions != before

        return returned

    @types.coroutine
    def on_loop(self, awaitable: Awaitable[T]) -> Generator[Any, Any, T]:
        """Await a coroutine, entering this stream each time that it resumes."""
        steps = awaitable.__await__()
        resume: Any = steps.send
        value: Any = None
        while True:
            self.enter()
            RandomStream._resuming = None if self._is_released else self
            try:
                request = resume(value)
            except StopIteration as end:
                return end.value  # type: ignore[no-any-return]
            finally:
                RandomStream._resuming = None
            try:
                resume, value = steps.send, (yield request)
            except BaseException as error:
                resume, value = steps.throw, error

    def release(self) -> bool:
        """End the stream. True if it may have shared its numbers with another, and so may not repeat."""
        self._is_released = True
        if RandomStream._current is self:
            if self._collided:
                self._save()
            RandomStream._current = None
        return self._collided and RandomStream._seen_in_use


def follow_tasks_and_threads(loop: asyncio.AbstractEventLoop) -> None:
    """Make the tasks that a coroutine starts share its stream, and account for the threads. For loops that we own."""

    async def within(stream: RandomStream, coroutine: Awaitable[T]) -> T:
        return await stream.on_loop(coroutine)

    def new_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
        stream = RandomStream._resuming
        return asyncio.Task(within(stream, coroutine) if stream else coroutine, loop=loop, **options)

    class Executor(ThreadPoolExecutor):
        def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
            returned = RandomStream._resuming and RandomStream._resuming._leave_for_thread()
            future = super().submit(function, *args, **kwargs)
            if returned:
                future.add_done_callback(lambda _: loop.call_soon_threadsafe(returned))
            return future

    loop.set_task_factory(new_task)
    loop.set_default_executor(Executor(max_workers=256))  # the default has room for six episodes on two cores
