"""Runs and kills programs on the node itself, outside any sandbox."""

import asyncio
import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping
from pathlib import Path

from rollmill.core.execution import running_time

SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"
MAX_REASON_CHARACTERS = 1000
REAP_TIMEOUT_S = 0.1


class ProgramFailed(Exception):
    """Its message is the end of what the program said."""


async def run_program(*command: str | Path, timeout: float, variables: Mapping[str, str] | None = None) -> bytes:
    """A program's output. It has our variables and rights, and ends with the actor. Raises ProgramFailed."""
    process = await asyncio.create_subprocess_exec(
        *command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env={**os.environ, **(variables or {})},
    )
    try:
        async with running_time.timeout(timeout):
            output, errors = await process.communicate()
    except TimeoutError:
        raise ProgramFailed(f"it took over {timeout:g} s") from None
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
    if process.returncode:
        said = b"\n".join([output.strip(), errors.strip()]).decode(errors="replace").strip()
        raise ProgramFailed(said[-MAX_REASON_CHARACTERS:] or f"it ended with the exit code {process.returncode}")
    return output


def kill_group(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)


def kill_and_reap(process: subprocess.Popen[bytes]) -> None:
    """If the process still runs, kills its group and waits a moment for its exit."""
    if process.poll() is None:
        kill_group(process)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(REAP_TIMEOUT_S)
