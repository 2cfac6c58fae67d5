"""A command's result as the observation that the agent gets, in `cli`, `terminal` and `harbor`."""

from collections.abc import Callable

from rollmill.environments.sandbox.results import ExecResult
from rollmill.environments.values import Observation


def observation_of(command: str, result: ExecResult, timeout: float, show: Callable[[str], str]) -> Observation:
    """`show` takes the workspace's temporary name out of the output. An exit code other than 0 is no error."""
    if result.refusal:
        return failure(result.refusal, {"command": command})
    data = {"command": command, "stdout": show(result.stdout.text()), "stderr": show(result.stderr.text())}
    if result.exit_code is None:
        return timed_out(timeout, data)
    return Observation({**data, "exit_code": result.exit_code, "success": result.exit_code == 0})


def timed_out(timeout: float, details: dict[str, str]) -> Observation:
    return failure(f"Command timed out after {timeout:g} s", details)


def failure(error: str, details: dict[str, str]) -> Observation:
    return Observation({"error": error, **details, "success": False}, metadata={"error": True})
