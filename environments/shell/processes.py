"""Runs commands with bounded time and output, and ends all that they leave in their process group."""

import asyncio
import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import Any

# A command that has written this much is stopped, or `yes` would keep a core busy until its timeout.
_FLOOD = 64 * 2**20


@dataclass(slots=True)
class Output:
    """The start of a stream."""

    limit: int
    kept: bytes = b""
    total: int = 0

    def text(self) -> str:
        text = self.kept.decode(errors="replace")
        if self.total <= len(self.kept):
            return text
        if self.total >= _FLOOD:
            return f"{text}\n[cut: the command was stopped after {_FLOOD // 2**20} MiB of output]"
        return f"{text}\n[cut: {self.total - len(self.kept)} more bytes]"


@dataclass(frozen=True, slots=True)
class Result:
    stdout: Output
    stderr: Output
    exit_code: int | None
    """128 plus the signal for one that was killed, as a shell reports it. None if it timed out."""


async def run_pipeline(
    commands: Sequence[Sequence[str]],
    directory: Path | str,
    variables: Mapping[str, str],
    timeout: float,
    max_output: int,
    *,
    with_lifeline: bool = False,
) -> Result:
    """With a lifeline, the input is a pipe that closes only when this process has died or has stopped waiting.

    asyncio's own subprocesses will not do: they start a thread each, and wait for ever on a pipe that a stray holds.
    """
    loop, stirred = asyncio.get_running_loop(), asyncio.Event()
    outputs, processes = (Output(max_output), Output(max_output)), []
    with contextlib.ExitStack() as ending:

        def pipe(closed_by: contextlib.ExitStack) -> tuple[int, int]:
            ours, theirs = os.pipe()
            ending.callback(os.close, ours)
            closed_by.callback(os.close, theirs)
            return ours, theirs

        with contextlib.ExitStack() as handing_over:
            (out, their_out), (err, their_err) = pipe(handing_over), pipe(handing_over)
            source = pipe(ending)[0] if with_lifeline else subprocess.DEVNULL
            for at, command in enumerate(commands):
                following, sink = (subprocess.DEVNULL, their_out) if at == len(commands) - 1 else os.pipe()
                if sink != their_out:
                    handing_over.callback(os.close, following)
                    handing_over.callback(os.close, sink)
                # A session of its own also detaches it from the user's terminal.
                streams: dict[str, Any] = {"stdin": source, "stdout": sink, "stderr": their_err}
                processes.append(
                    subprocess.Popen(command, cwd=directory, env=variables, start_new_session=True, **streams)
                )
                ending.callback(_end, processes[-1])
                source = following

        def read(descriptor: int, output: Output) -> bool:
            try:
                chunk = os.read(descriptor, 2**16)
            except BlockingIOError:
                return False
            output.kept += chunk[: output.limit - len(output.kept)]
            output.total += len(chunk)
            if not chunk or output.total >= _FLOOD:
                loop.remove_reader(descriptor)
                stirred.set()
            return bool(chunk) and output.total < _FLOOD

        for descriptor, output in zip((out, err), outputs, strict=True):
            os.set_blocking(descriptor, False)
            loop.add_reader(descriptor, read, descriptor, output)
            ending.callback(loop.remove_reader, descriptor)

        deadline, pause = monotonic() + timeout, 0.02
        while (code := processes[-1].poll()) is None and monotonic() < deadline:
            if any(output.total >= _FLOOD for output in outputs):
                code = -signal.SIGKILL
                break
            # A closed pipe means that the exit is near. A stray can keep it open, so the exit is looked for anyway.
            pause = 0.001 if stirred.is_set() else min(2 * pause, 0.05)
            stirred.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await stirred.wait()
        for process in processes:
            _kill(process)
        for descriptor, output in zip((out, err), outputs, strict=True):
            while read(descriptor, output):
                pass
    return Result(*outputs, code if code is None or code >= 0 else 128 - code)


def _kill(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)


def _end(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        _kill(process)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(0.1)
