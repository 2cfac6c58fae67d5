"""git for rollmill's own scripts in a sandbox. If the image has none, the node's is copied in."""

import asyncio
import re
import shlex
import shutil
from pathlib import Path

from rollmill.environments.sandbox.contract import CommandFailed, FileRefused, Sandbox
from rollmill.environments.sandbox.node_cache import once_in_a_run
from rollmill.environments.sandbox.processes import ProgramFailed, run_program

LDD_TIMEOUT_S = 60.0

PLAIN_GIT = """
unset GIT_DIR GIT_WORK_TREE GIT_INDEX_FILE
export GIT_CONFIG_NOSYSTEM=1 GIT_CONFIG_GLOBAL=/dev/null HOME=/nonexistent XDG_CONFIG_HOME=/nonexistent
"""
"""The start of a script whose git reads nobody's settings."""

_LIBRARY = re.compile(r"^\s*(?:(?P<name>\S+) => )?(?P<path>/\S+) \(0x", re.MULTILINE)


async def git_prelude(sandbox: Sandbox) -> str:
    """The start of a script in which `git` works, whatever the image. Raises CommandFailed if there is none to use."""
    if await sandbox.run("command -v git || :"):
        return PLAIN_GIT
    folder = f"{sandbox.state_folder}/git"
    files = await once_in_a_run("the node's git", _nodes_git)
    if not files:
        raise CommandFailed("git is neither in the sandbox nor on this machine; install it")
    try:
        for name, path in files.items():
            await sandbox.write(f"{folder}/{name}", await asyncio.to_thread(path.read_bytes))
    except FileRefused as error:
        raise CommandFailed(f"the sandbox has no git, and this machine's could not be copied in: {error}") from None
    git = shlex.join([f"{folder}/loader", "--library-path", folder, f"{folder}/git"])
    prelude = f'{PLAIN_GIT}git() {{ {git} "$@"; }}\n'
    await sandbox.run(f"{prelude}chmod +x {shlex.quote(folder)}/*; git --version")
    return prelude


async def _nodes_git() -> dict[str, Path]:
    """The program, its libraries and their loader, by the names that they are to have."""
    program = shutil.which("git")
    if not (program and shutil.which("ldd")):
        return {}
    try:
        listing = await run_program("ldd", program, timeout=LDD_TIMEOUT_S)
    except ProgramFailed:
        return {}
    libraries = {found["name"] or "loader": Path(found["path"]) for found in _LIBRARY.finditer(listing.decode())}
    return {"git": Path(program), **libraries}
