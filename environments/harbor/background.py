"""The processes that run in a Harbor task's container while no command does."""

import asyncio

from rollmill.core.execution.running_time import now
from rollmill.environments.sandbox.contract import ROOT_USER, Sandbox
from rollmill.environments.sandbox.process_tree import LIST_PROCESSES, Process, processes_in

QUIET_S = 1.0
POLL_INTERVAL_S = 0.1
MAX_IDLE_TICKS = 3  # an idle server's timers use a little


async def background_processes(sandbox: Sandbox) -> dict[int, Process]:
    """By id. Raises CommandFailed."""
    output = await sandbox.run(f"echo 1 $$ $PPID; {LIST_PROCESSES} 2>/dev/null || :", user=ROOT_USER)
    first_line, _, listing = output.partition(b"\n")
    ours = set(map(int, first_line.split()))
    return {process.pid: process for process in processes_in(listing) if process.pid not in ours}


async def wait_until_quiet(sandbox: Sandbox, timeout: float) -> None:
    """Give servers that were just started the time to come up.

    Harbor takes seconds between one phase and the next, and published tasks count on that without saying so.
    """
    deadline = now() + timeout
    quiet_since = now()
    ticks_then = 0
    while now() < min(quiet_since + QUIET_S, deadline):
        processes = (await background_processes(sandbox)).values()
        ticks = sum(process.cpu_ticks for process in processes)
        if abs(ticks - ticks_then) > MAX_IDLE_TICKS or any(process.is_busy for process in processes):
            quiet_since = now()
            ticks_then = ticks
        await asyncio.sleep(POLL_INTERVAL_S)
