"""Brings a Harbor task's container to the state in which its agent begins."""

import asyncio
import shlex

from rollmill.core.execution.running_time import now
from rollmill.environments.harbor.background import wait_until_quiet
from rollmill.environments.harbor.task_file import Healthcheck
from rollmill.environments.harbor.task_folder import Step
from rollmill.environments.sandbox.contract import ROOT_USER, Sandbox
from rollmill.environments.sandbox.transfer import upload
from rollmill.environments.terminal.workspace import SetupFailed, require_success

ENTRYPOINT_WAIT_S = 10.0
POLL_INTERVAL_S = 0.05


async def start_entrypoint(sandbox: Sandbox) -> None:
    """It is given an idle command, as in Harbor, and most run that last. One that never does gets a fixed wait.

    Raises SetupFailed if it ends, as the container then would.
    """
    if not (sandbox.image and sandbox.image.entrypoint):
        return
    folder = f"{sandbox.state_folder}-entrypoint"
    await sandbox.run(f"mkdir -p {folder}; chmod 777 {folder}", user=ROOT_USER)
    entrypoint = shlex.join([*sandbox.image.entrypoint, "sh", "-c", f": >{folder}/ready; sleep infinity"])
    start = f"{{ {entrypoint}; echo $? >{folder}/ended; }} >{folder}/log 2>&1 &"
    await sandbox.exec(start, timeout=ENTRYPOINT_WAIT_S)

    look = f"cd {folder}; if [ -s ended ]; then cat ended; tail -c 1000 log; elif [ -e ready ]; then printf ready; fi"
    deadline = now() + ENTRYPOINT_WAIT_S
    while not (state := await sandbox.run(look, user=ROOT_USER)) and now() < deadline:
        await asyncio.sleep(POLL_INTERVAL_S)
    if state == b"ready":
        await wait_until_quiet(sandbox, ENTRYPOINT_WAIT_S)
    elif state:
        exit_code, _, output = state.decode(errors="replace").partition("\n")
        raise SetupFailed(f"the image's entrypoint ended with the exit code {exit_code}: {output.strip()}")


async def wait_until_healthy(sandbox: Sandbox, check: Healthcheck | None, user: str | None = None) -> None:
    """By Docker's rules: failures in the start period do not count. Raises SetupFailed."""
    if check is None:
        return
    counts_from = now() + check.start_period_sec
    failures = 0
    while True:
        is_starting = now() < counts_from
        result = await sandbox.exec(check.command, timeout=check.timeout_sec, user=user)
        if result.exit_code == 0:
            return
        if not is_starting:
            failures += 1
        if failures >= max(check.retries, 1):
            require_success(result, f"the healthcheck `{check.command}`", f"{check.timeout_sec:g} s")
        await asyncio.sleep(check.start_interval_sec if is_starting else check.interval_sec)


async def set_up_step(sandbox: Sandbox, step: Step, timeout: float) -> None:
    """Raises SetupFailed, or CommandFailed."""
    if step.workdir:
        await upload(sandbox, step.workdir, sandbox.directory, user=ROOT_USER)
        if (step.workdir / "setup.sh").is_file():
            result = await sandbox.exec("bash ./setup.sh", timeout=timeout, user=step.agent_user)
            require_success(result, f'setup.sh of the step "{step.name}"', f"{timeout:g} s (setup_timeout)")
    await wait_until_healthy(sandbox, step.healthcheck, step.agent_user)
