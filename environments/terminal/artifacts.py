"""What is kept of a workspace when its episode ends."""

import posixpath
from collections.abc import Iterable

from rollmill.core.errors import ConfigError
from rollmill.core.logging import log
from rollmill.environments.sandbox.contract import CommandFailed
from rollmill.environments.sandbox.transfer import download
from rollmill.environments.terminal.diffs import DIFF, Diffs
from rollmill.environments.terminal.workspace import TaskWorkspace
from rollmill.environments.values import Artifacts


def check_artifacts(artifacts: object) -> None:
    is_list = isinstance(artifacts, list | tuple) and all(isinstance(name, str) and name for name in artifacts)
    if artifacts is not None and not is_list:
        raise ConfigError(f"artifacts must be a list of paths and `diff`, not {artifacts!r:.80}")


async def begin_diff(workspace: TaskWorkspace) -> Diffs:
    """Called before the agent's first action. Raises CommandFailed."""
    diffs = await Diffs.open(workspace.sandbox)
    await diffs.mark_baseline()
    workspace.sandbox.renew_allowance()
    return diffs


async def collect(
    workspace: TaskWorkspace, diffs: Diffs | None, paths: Iterable[str], user: str | None = None
) -> Artifacts:
    """The diff, and each file at or below the paths. A path that does not exist gives nothing."""
    sandbox = workspace.sandbox
    sandbox.renew_allowance()  # taking the diff copies each changed file
    artifacts: Artifacts = {}
    names = [path for path in paths if path != DIFF]
    if diffs:
        names.insert(0, DIFF)
    for name in names:
        try:
            if diffs and name == DIFF:
                artifacts |= await _diff(diffs)
                continue
            files = await download(sandbox, posixpath.join(sandbox.directory, workspace.real(name)), user=user)
            artifacts |= {posixpath.join(name, inner) if inner else name: data for inner, data in files.items()}
        except CommandFailed as error:
            log.info("artifact_dropped", name=name, cause=str(error))
            artifacts[name] = None
    return artifacts


async def _diff(diffs: Diffs) -> Artifacts:
    """A scratch file must not cost the agent its work. Raises CommandFailed."""
    try:
        return {DIFF: await diffs.take()}
    except CommandFailed:
        return {DIFF: await diffs.take_without_large_files(), "the diff's large files": None}
