"""A real shell that stays in a piped sandbox, and reads its commands from a named pipe."""

import asyncio
import os
import shlex
from collections.abc import Awaitable, Callable, Collection

from rollmill.core.errors import InvalidAction
from rollmill.core.execution import running_time
from rollmill.environments.sandbox.contract import check_command
from rollmill.environments.sandbox.jobs import Job, exit_code_in, make_pipe
from rollmill.environments.sandbox.results import ExecResult

_RETRY_WRITE_S = 0.001

# It is one line, so that all of it is read before the command can change how lines are read.
# `command` keeps a syntax error from ending the shell, and passes by the agent's own functions.
# After an unclosed quote, bash parses rightly again only from the next line, so an empty one comes first.
_RUN = "\n{restore_code}command eval {command} </dev/null; {{ {report}; }} >|{status} 2>/dev/null\n"
# The exit code, the background processes and the directory.
# `jobs` leaves out a process that was disowned, so the shell's children are listed too, if the kernel tells them.
_REPORT = (
    "command printf 'done %s ' $?; "
    "command jobs -p; "
    "command read -r __children </proc/$$/task/$$/children || command :; "
    """command printf '%s /%s\\0' "${__children-}" "$PWD"; """
    "command unset __children"
)

Guard = Callable[[Callable[[], Awaitable[ExecResult]]], Awaitable[ExecResult]]
Kill = Callable[[Job, Collection[int]], Awaitable[None]]


class LastingShell:
    """The `Shell` of the built-in providers. Its sandbox starts the job, after building this, and gives it two calls.

    `guard` runs a command within the size limit. `kill` ends a job, and spares the processes that it is given.
    """

    def __init__(self, job: Job, directory: str, guard: Guard, kill: Kill) -> None:
        self._job = job
        self._guard = guard
        self._kill = kill
        make_pipe(job.stdin_path)
        self._input = os.open(job.stdin_path, os.O_RDWR | os.O_NONBLOCK)  # for reading too, so as not to wait
        self._background: list[int] = []
        self._last_exit_code = 0
        self.directory = directory
        self._is_closed = False

    @property
    def has_ended(self) -> bool:
        """A background process can also end it, between two commands."""
        return self._is_closed or self._job.is_lost

    async def run(self, command: str, timeout: float) -> ExecResult:
        check_command(command)
        if self.has_ended:
            raise InvalidAction("The shell cannot be started")
        return await self._guard(lambda: self._run(command, timeout))

    async def _run(self, command: str, timeout: float) -> ExecResult:
        message = None
        try:
            deadline = running_time.now() + timeout
            await self._send(command, deadline)
            message = await self._job.next_message(deadline - running_time.now())
            exit_code = exit_code_in(message)
            return self._job.take_result(exit_code)
        finally:
            if message and message.startswith(b"done ") and not self._job.is_lost:
                self._note_state(message)
            else:
                await self._end(has_exited=message is not None and message.startswith(b"exit "))

    async def _send(self, command: str, deadline: float) -> None:
        restore_code = f"{{ (exit {self._last_exit_code}) && :; }} 2>/dev/null; " if self._last_exit_code else ""
        line = _RUN.format(
            restore_code=restore_code, command=shlex.quote(command), report=_REPORT, status=self._job.status_inside
        )
        unsent = line.encode(errors="replace")
        while unsent and not self._job.is_lost and running_time.now() < deadline:
            try:
                unsent = unsent[os.write(self._input, unsent) :]
            except BlockingIOError:
                await asyncio.sleep(_RETRY_WRITE_S)

    def _note_state(self, message: bytes) -> None:
        numbers, _, directory = message.partition(b"/")
        self._last_exit_code = exit_code_in(message) or 0
        self._background = [int(word) for word in numbers.split()[2:] if word.isdigit() and len(word) < 10]
        if directory.startswith(b"/"):
            self.directory = directory.decode(errors="replace")

    async def close(self) -> None:
        await self._end(has_exited=self._job.is_lost)

    async def _end(self, *, has_exited: bool) -> None:
        if self._is_closed:
            return
        try:
            if not has_exited:
                await self._kill(self._job, self._background)
        finally:
            self.abandon()
            self._job.detach()

    def abandon(self) -> None:
        """For a sandbox that is ending anyway."""
        if not self._is_closed:
            self._is_closed = True
            os.close(self._input)
