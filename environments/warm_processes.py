"""Keeps helper processes between requests, because starting one costs far more than a request does."""

import asyncio
import contextlib
import os
import signal
from collections.abc import AsyncIterator, Awaitable, Callable

Process = asyncio.subprocess.Process


class WarmProcesses:
    """Processes that each serve one request at a time. The caller limits how many are borrowed at once.

    Each must be started in a session of its own, so that a kill reaches whatever it has started.
    """

    def __init__(self) -> None:
        self._idle: list[Process] = []

    @contextlib.asynccontextmanager
    async def borrowed(self, start: Callable[[], Awaitable[Process]]) -> AsyncIterator[Process]:
        """An idle process, or else a new one. An error or a cancellation kills it, since a reply may still come."""
        process = self._take_idle() or await start()
        try:
            yield process
        except BaseException:
            _kill(process)
            raise
        self._idle.append(process)

    def _take_idle(self) -> Process | None:
        while self._idle:
            process = self._idle.pop()
            if process.returncode is None:
                return process
        return None

    def kill_idle(self) -> None:
        while self._idle:
            _kill(self._idle.pop())

    async def close(self) -> None:
        """Kills the idle processes, and waits until they have ended."""
        processes = list(self._idle)
        self.kill_idle()
        for process in processes:
            await process.wait()


def _kill(process: Process) -> None:
    if process.returncode is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
