"""The shell that is a sandbox's first process. It reads requests from a pipe that lasts for the episode.

It runs no command itself, so it always answers. When the pipe closes, as it does if we die, the sandbox ends.
"""

import asyncio
import contextlib
import itertools
import socket
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from rollmill.core.execution import running_time
from rollmill.environments.sandbox.contract import SandboxError
from rollmill.environments.sandbox.processes import kill_and_reap

REPLY_TIMEOUT_S = 120.0
MAX_REPLY_BYTES = 16 * 2**20
MIN_POLL_INTERVAL_S = 0.001
MAX_POLL_INTERVAL_S = 0.02

# Requests reply on descriptor 8, since programs in containers like to log to the first process's output.
_PRELUDE = "exec 8>&1 >/dev/null 2>&1\n"
_REQUEST = "printf '{start}' >&8 || exit 1\n{script}\nprintf '{end}' >&8 || exit 1\n"


class Launcher:
    """The process, and our end of its pipe. Building it raises OSError if the program cannot be run."""

    def __init__(self, command_line: Sequence[str], variables: Mapping[str, str] | None, log: Path) -> None:
        self._log = log
        self._turn = asyncio.Lock()
        self._numbers = itertools.count()
        self._unsent = _PRELUDE.encode()
        self._socket, child_socket = socket.socketpair()  # unlike a pipe, a command cannot open it through /proc
        with child_socket, contextlib.ExitStack() as on_failure:
            on_failure.enter_context(self._socket)
            self._socket.setblocking(False)
            with log.open("wb") as errors:
                self._process = subprocess.Popen(
                    command_line,
                    cwd=log.parent,  # podman leaves a file there when a container runs out of memory
                    env=variables,
                    stdin=child_socket.fileno(),
                    stdout=child_socket.fileno(),
                    stderr=errors,
                    start_new_session=True,
                )
            on_failure.pop_all()

    @property
    def pid(self) -> int:
        """Of the program that was started, such as bwrap."""
        return self._process.pid

    async def ask(self, script: str) -> bytes:
        """What a script writes to descriptor 8. Raises SandboxError if the launcher has ended, or is silent."""
        async with self._turn:
            number = next(self._numbers)
            start, end = f"<reply {number}>", f"</reply {number}>"
            self._unsent += _REQUEST.format(start=start, script=script, end=end).encode(errors="replace")
            try:
                async with running_time.timeout(REPLY_TIMEOUT_S):
                    await self._send()
                    received = await self._receive_until(end.encode())
            except TimeoutError:
                raise SandboxError(f"the sandbox did not answer for {REPLY_TIMEOUT_S:g} s") from None
            except ConnectionError:
                await self._wait_for_exit(1.0)
                reason = self._log.read_text(errors="replace").strip()[-1000:] or "it gave no reason"
                what = "the sandbox ended" if number else "the shell did not start"
                raise SandboxError(f"{what}: {reason}") from None
        return received.rpartition(start.encode())[2].removesuffix(end.encode())

    async def _send(self) -> None:
        """What a cancelled request left unsent goes first, or the shell would read half a script."""
        while self._unsent:
            try:
                self._unsent = self._unsent[self._socket.send(self._unsent) :]
            except BlockingIOError:
                await asyncio.sleep(MIN_POLL_INTERVAL_S)

    async def _receive_until(self, end: bytes) -> bytes:
        loop = asyncio.get_running_loop()
        received = b""
        while not received.endswith(end):
            chunk = await loop.sock_recv(self._socket, 2**16)
            if not chunk:
                raise ConnectionResetError
            received = received[-MAX_REPLY_BYTES:] + chunk
        return received

    async def close(self, timeout: float) -> bool:
        """Close the pipe, and kill the process if it does not end in time. Returns whether it ended well by itself."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)  # a forked child of ours may hold a copy of the socket
        try:
            await self._wait_for_exit(timeout)
        finally:
            kill_and_reap(self._process)
            self._socket.close()
        return self._process.returncode == 0

    async def _wait_for_exit(self, timeout: float) -> None:
        deadline = running_time.now() + timeout
        interval = MIN_POLL_INTERVAL_S
        while self._process.poll() is None and running_time.now() < deadline:
            await asyncio.sleep(interval)
            interval = min(2 * interval, MAX_POLL_INTERVAL_S)
