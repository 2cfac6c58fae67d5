"""The sandboxed processes that run math-verify. All of this is on rollmill's background event loop."""

import asyncio
import json
import signal
from collections import deque

from rollmill.core.errors import RollmillError
from rollmill.core.execution import running_time
from rollmill.environments.sandbox.python_programs import start_program
from rollmill.environments.sandbox.results import exit_code_of
from rollmill.environments.sandbox.spec import SandboxSpec
from rollmill.environments.warm_processes import Process, WarmProcesses

MAX_PROCESSES = 4
SLOW_COMPARISON_S = 0.5  # when every process has been busy for this long, those who wait get another
MAX_IDLE_S = 60.0
MAX_REPLY_WAIT_S = 600.0  # only against a hang: the program limits its own CPU time


class MathPool:
    """Warm processes, shared by all of one actor's episodes. One serves them all, until an answer is slow."""

    def __init__(self, sandbox: SandboxSpec) -> None:
        self._sandbox = sandbox
        self._processes = WarmProcesses()
        self._busy: dict[object, float] = {}
        """For each comparison in progress, the time from which it counts as slow."""
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._timer: asyncio.TimerHandle | None = None

    async def compare(self, expected: str, answer: str | None, max_cpu_s: float) -> bool:
        """Raises ValueError if `expected` cannot be read, and RollmillError if the process fails."""
        turn = asyncio.get_running_loop().create_future()
        self._waiting.append(turn)
        self._admit()
        try:
            await turn
            async with self._processes.borrowed(lambda: self._start(turn)) as process:
                verdict = await _exchange(process, [expected, answer, max_cpu_s])
        finally:
            self._busy.pop(turn, None)
            self._admit()
        if verdict is None:
            raise ValueError(f"math-verify cannot read the expected answer {expected!r:.80}")
        return verdict

    async def _start(self, turn: object) -> Process:
        self._busy[turn] += 10 * SLOW_COMPARISON_S  # importing SymPy is not a slow answer
        self._admit()
        return await start_program(self._sandbox, __package__, "math_program.py")

    def _admit(self) -> None:
        """Let the next comparison go if it may, and set the timer for when that could change."""
        loop = asyncio.get_running_loop()
        if self._timer:
            self._timer.cancel()
        while self._waiting and len(self._busy) < MAX_PROCESSES:
            all_slow_at = max(self._busy.values(), default=0.0)
            if loop.time() < all_slow_at:
                self._timer = loop.call_at(all_slow_at, self._admit)
                return
            turn = self._waiting.popleft()
            if not turn.cancelled():
                self._busy[turn] = loop.time() + SLOW_COMPARISON_S
                turn.set_result(None)
        if not self._busy:
            self._timer = loop.call_later(MAX_IDLE_S, self._processes.kill_idle)


async def _exchange(process: Process, request: list[object]) -> bool | None:
    assert process.stdin and process.stdout
    process.stdin.write(json.dumps(request).encode() + b"\n")
    async with running_time.timeout(MAX_REPLY_WAIT_S):
        line = await process.stdout.readline()
        if line:
            verdict: bool | None = json.loads(line)
            return verdict
        exit_code = exit_code_of(await process.wait())
    if exit_code == 128 + signal.SIGPROF:  # the answer used up its time
        return False
    if exit_code == 128 + signal.SIGVTALRM:  # the expected answer did
        return None
    raise RollmillError(f"the process of math-verify ended with the exit code {exit_code}")
