"""`options: {process: true}`: a user's grader in processes of its own, which can be killed."""

import asyncio
import os
import pickle
import struct
import sys

import cloudpickle

from rollmill.core.errors import RollmillError
from rollmill.core.execution.run_context import queueing
from rollmill.core.loading.spec import ComponentSpec
from rollmill.environments.warm_processes import Process, WarmProcesses
from rollmill.runtime.rollouts import Rollout

MAX_PROCESSES = 4
LENGTH = struct.Struct("<Q")
"""Each message on a pipe is its length, and then that many bytes of pickle."""

_PROGRAM = "rollmill.runtime.grading.process_program"


class GraderProcesses:
    """One grader's warm processes in one actor. They have the actor's rights, and each grades one episode at a time."""

    def __init__(self, spec: ComponentSpec, name: str) -> None:
        self._spec = spec
        self._name = name
        self._processes = WarmProcesses()
        self._room = asyncio.Semaphore(min(MAX_PROCESSES, os.cpu_count() or 1))

    async def score(self, episode: Rollout, seed: int) -> float:
        """Raises what the grader does, or RollmillError if its process ends. A cancellation kills the process."""
        with queueing():
            await self._room.acquire()
        try:
            async with self._processes.borrowed(self._start) as process:
                _send(process, _framed((episode, seed)))
                outcome = await _receive(process)
        finally:
            self._room.release()
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    async def _start(self) -> Process:
        introduction = _framed(sys.path) + _framed((self._spec, self._name))
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-P", "-m", _PROGRAM, stdin=pipe, stdout=pipe, start_new_session=True
        )
        _send(process, introduction)
        return process

    async def close(self) -> None:
        await self._processes.close()


def _framed(message: object) -> bytes:
    pickled: bytes = cloudpickle.dumps(message)
    return LENGTH.pack(len(pickled)) + pickled


def _send(process: Process, messages: bytes) -> None:
    assert process.stdin
    process.stdin.write(messages)


async def _receive(process: Process) -> float | BaseException:
    assert process.stdout
    try:
        (length,) = LENGTH.unpack(await process.stdout.readexactly(LENGTH.size))
        outcome: float | BaseException = pickle.loads(await process.stdout.readexactly(length))
    except asyncio.IncompleteReadError:
        raise RollmillError(f"the grader's process ended with the exit code {await process.wait()}") from None
    return outcome
