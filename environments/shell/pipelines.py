"""Runs safe mode's pipelines with bounded time and output, and kills all that they leave in their process groups."""

import asyncio
import contextlib
import os
import signal
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rollmill.core.execution.running_time import now
from rollmill.environments.sandbox.processes import kill_and_reap, kill_group
from rollmill.environments.sandbox.results import ExecResult, Output, exit_code_of

MIN_POLL_INTERVAL_S = 0.001
FIRST_POLL_INTERVAL_S = 0.04
MAX_POLL_INTERVAL_S = 0.05
_CHUNK_BYTES = 2**16


@contextlib.contextmanager
def _reading(outputs: Mapping[int, Output], on_end: Callable[[], None]) -> Iterator[None]:
    """Fills each output from its file descriptor while the block runs, and then reads what is left in the pipe.

    `on_end` is called when a pipe closes or floods.
    """
    loop = asyncio.get_running_loop()

    def read(descriptor: int, output: Output) -> bool:
        """Returns whether there may be more to read at once."""
        try:
            chunk = os.read(descriptor, _CHUNK_BYTES)
        except BlockingIOError:
            return False
        output.add(chunk)
        if chunk and not output.is_flooded:
            return True
        loop.remove_reader(descriptor)
        on_end()
        return False

    for descriptor, output in outputs.items():
        os.set_blocking(descriptor, False)
        loop.add_reader(descriptor, read, descriptor, output)
    try:
        yield
        for descriptor, output in outputs.items():
            while read(descriptor, output):
                pass
    finally:
        for descriptor in outputs:
            loop.remove_reader(descriptor)


@dataclass(frozen=True, slots=True)
class _Pipeline:
    """Running commands, and the descriptors from which to read the last one's stdout and the stderr of all."""

    processes: list[subprocess.Popen[bytes]]
    stdout: int
    stderr: int


async def run_pipeline(
    commands: Sequence[Sequence[str]], directory: Path, variables: Mapping[str, str], timeout: float, max_output: int
) -> ExecResult:
    """Runs the commands, each piped to the next, with no shell. Raises OSError if one cannot be started.

    asyncio's own subprocesses will not do: they start a thread each, and wait for ever on a pipe that is held open.
    """
    stdout = Output(max_output)
    stderr = Output(max_output)
    pipe_ended = asyncio.Event()
    with contextlib.ExitStack() as cleanup:
        pipeline = _start_pipeline(commands, directory, variables, cleanup)
        with _reading({pipeline.stdout: stdout, pipeline.stderr: stderr}, pipe_ended.set):
            exit_code = await _wait_for_exit(pipeline.processes[-1], (stdout, stderr), pipe_ended, timeout)
            for process in pipeline.processes:
                kill_group(process)
    return ExecResult(stdout, stderr, exit_code)


def _start_pipeline(
    commands: Sequence[Sequence[str]], directory: Path, variables: Mapping[str, str], cleanup: contextlib.ExitStack
) -> _Pipeline:
    """`cleanup` is given the processes, and the two descriptors that stay open."""
    # Our copies of the children's descriptors are closed once they have started, or no pipe would ever end.
    with contextlib.ExitStack() as child_ends:
        stdout_reader, stdout_writer = _open_pipe(cleanup, child_ends)
        stderr_reader, stderr_writer = _open_pipe(cleanup, child_ends)
        links = [_open_pipe(child_ends, child_ends) for _ in commands[1:]]
        stdins = [subprocess.DEVNULL, *(reader for reader, _ in links)]
        stdouts = [*(writer for _, writer in links), stdout_writer]
        processes = []
        for command, stdin, stdout in zip(commands, stdins, stdouts, strict=True):
            process = subprocess.Popen(
                command,
                cwd=directory,
                env=variables,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr_writer,
                start_new_session=True,  # which also detaches it from the user's terminal
            )
            cleanup.callback(kill_and_reap, process)
            processes.append(process)
    return _Pipeline(processes, stdout_reader, stderr_reader)


def _open_pipe(reader_owner: contextlib.ExitStack, writer_owner: contextlib.ExitStack) -> tuple[int, int]:
    reader, writer = os.pipe()
    reader_owner.callback(os.close, reader)
    writer_owner.callback(os.close, writer)
    return reader, writer


async def _wait_for_exit(
    process: subprocess.Popen[bytes], outputs: Sequence[Output], pipe_ended: asyncio.Event, timeout: float
) -> int | None:
    """The exit code, or None after `timeout`. A process that floods its output counts as killed."""
    deadline = now() + timeout
    interval = FIRST_POLL_INTERVAL_S
    while process.poll() is None:
        if now() >= deadline:
            return None
        if any(output.is_flooded for output in outputs):
            return exit_code_of(-signal.SIGKILL)
        # A closed pipe means that the exit is near. A stray child can keep it open, so the exit is polled for anyway.
        if pipe_ended.is_set():
            interval = MIN_POLL_INTERVAL_S
            pipe_ended.clear()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(interval):
                await pipe_ended.wait()
        interval = min(2 * interval, MAX_POLL_INTERVAL_S)
    return exit_code_of(process.returncode)
