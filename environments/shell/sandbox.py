"""A full shell for one command at a time, inside bubblewrap."""

import functools
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rollmill.environments.errors import ConfigError, InvalidAction, RollmillError
from rollmill.environments.runs import current_run
from rollmill.environments.shell.processes import Result, run_pipeline
from rollmill.environments.shell.safe_commands import SYSTEM_PATH

_LONGEST_COMMAND = 120_000  # Linux takes 128 KiB in one argument
_MOST_PROCESSES = 512
_TMPFS_BYTES = str(256 * 2**20)
_SYSTEM = ("/usr", "/etc/alternatives", "/etc/ld.so.cache", "/etc/passwd", "/etc/group")
_FOR_NETWORK = ("/etc/resolv.conf", "/etc/hosts", "/etc/nsswitch.conf", "/etc/ssl/certs", "/etc/pki/ca-trust")

# The outer shell sets the limits, and proves with one byte that it started: without that, a failure is the sandbox's
# and not the command's. It is the namespace's first process, so when it ends the kernel ends the rest. The command gets
# a shell of its own, because a first process cannot be signalled, even by itself.
_WRAPPER = """
exec 3<&0 </dev/null
{prelude}
exec 3<&-
ulimit -c 0 -f {file_blocks} {limits} 2>/dev/null
printf +
cd -- "$2" 2>/dev/null || cd -- "$3" || exit
{{ bash --norc -c -- "$1" bash 2>&4 4>&-; }} 4>&2 2>/dev/null
exit $?
"""
_WATCH_LIFELINE = "{ read -r -u 3; kill -KILL 0; } >/dev/null 2>&1 &"


@dataclass(frozen=True, slots=True)
class Sandbox:
    kind: str = "bubblewrap"
    network: bool = False
    max_memory: int = 2 * 2**30
    max_file_size: int = 256 * 2**20
    mounts: Sequence[Path] = ()
    variables: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.kind not in ("bubblewrap", "none"):
            raise ConfigError(f'sandbox must be "bubblewrap" or "none", not "{self.kind}"')

    def require(self) -> None:
        for mount in self.mounts:
            if not mount.exists():
                raise ConfigError(f"mounts: {mount} does not exist")
        if self.kind == "bubblewrap" and (problem := _why_not_bubblewrap(os.environ.get("PATH", ""))):
            advice = (
                "Install bubblewrap 0.8 or newer; or set sandbox: none, to run the agent's commands with your rights"
            )
            raise ConfigError(f"the agent's code needs a sandbox, but {problem}. {advice}")

    def place_of(self, folder: Path, mount: str) -> str:
        """Where a command finds a folder that it was given."""
        return mount if self.kind == "bubblewrap" else str(folder)

    async def run(
        self,
        command: str,
        folders: Mapping[str, Path],
        directories: tuple[str, str],
        variables: Mapping[str, str],
        timeout: float,
        max_output: int,
    ) -> Result:
        """`folders` are writable, by their place inside. It starts in the first of `directories` that exists."""
        if "\0" in command or len(encoded := command.encode(errors="replace")) > _LONGEST_COMMAND:
            raise InvalidAction(f"Invalid command: it must be under {_LONGEST_COMMAND} bytes, and hold no NUL")
        is_sandboxed = self.kind == "bubblewrap"
        # Outside a user namespace, a limit on processes would count all that the user has.
        limits = f"-d {self.max_memory // 1024}" + (f" -u {_MOST_PROCESSES}" if is_sandboxed else "")
        prelude = "" if is_sandboxed else _WATCH_LIFELINE
        script = _WRAPPER.format(prelude=prelude, file_blocks=max(1, self.max_file_size // 1024), limits=limits)
        line = ["bash", "--norc", "-c", script, "bash", encoded.decode(), *directories]
        everything = {
            "PATH": SYSTEM_PATH,
            "LANG": "C.UTF-8",
            "TZ": "UTC",
            "PYTHONHASHSEED": "0",
            **variables,
            **self.variables,
        }
        line = self.around(line, folders)
        result = await run_pipeline([line], "/", everything, timeout, max_output + 1, with_lifeline=not is_sandboxed)
        if not result.stdout.kept.startswith(b"+"):
            raise RollmillError(f"the shell did not start: {result.stderr.text().strip() or 'it gave no reason'}")
        result.stdout.kept, result.stdout.total = result.stdout.kept[1:], result.stdout.total - 1
        result.stderr.kept = result.stderr.kept[:max_output]
        return result

    def around(self, line: list[str], folders: Mapping[str, Path]) -> list[str]:
        """The command line that runs another inside. Start it in a session of its own."""
        return (
            [shutil.which("bwrap") or "bwrap", *self._arguments(folders), *line] if self.kind == "bubblewrap" else line
        )

    def _arguments(self, folders: Mapping[str, Path]) -> list[str]:
        arguments = [*_isolation(), *(["--share-net"] if self.network else [])]
        if run := current_run.get():  # in a container, a project and its answers often live under /usr
            for project in {run.base, Path.cwd()}:
                if project.is_relative_to("/usr") and len(project.parts) > 3:
                    arguments += ["--tmpfs", str(project), "--remount-ro", str(project)]
        if "/tmp" not in folders:
            arguments += ["--size", _TMPFS_BYTES, "--tmpfs", "/tmp"]
        binds = [("--ro-bind-try", str(path), str(path)) for path in (*self.mounts, *_FOR_NETWORK * self.network)]
        binds += [("--bind", str(folder), place) for place, folder in folders.items()]
        for bind in sorted(binds, key=lambda bind: len(bind[2])):  # outer ones first
            arguments += bind
        return [*arguments, "--remount-ro", "/"]


@functools.cache
def _isolation() -> tuple[str, ...]:
    # No --new-session: the caller starts the session, or a kill during start-up can miss the sandbox.
    # --die-with-parent follows the thread that started it, which is the event loop's.
    arguments = [
        *("--unshare-all", "--unshare-user", "--disable-userns", "--die-with-parent", "--as-pid-1"),
        *("--cap-drop", "ALL", "--hostname", "sandbox", "--chdir", "/", "--proc", "/proc", "--remount-ro", "/proc"),
        *("--dev", "/dev", "--size", _TMPFS_BYTES, "--tmpfs", "/dev/shm", "--remount-ro", "/dev"),
    ]
    for path in _SYSTEM:
        arguments += ["--ro-bind-try", path, path]
    for path in ("/bin", "/sbin", "/lib", "/lib32", "/lib64"):
        arguments += ["--symlink", os.readlink(path), path] if os.path.islink(path) else ["--ro-bind-try", path, path]
    return tuple(arguments)


@functools.cache
def _why_not_bubblewrap(search_path: str) -> str | None:
    program = shutil.which("bwrap", path=search_path)
    if sys.platform != "linux" or program is None:
        return "bwrap was not found"
    line = [program, *_isolation(), "bash", "-c", ":"]
    trial = subprocess.run(line, env={"PATH": SYSTEM_PATH}, stdin=subprocess.DEVNULL, capture_output=True, timeout=60)
    return f"bwrap does not work here ({trial.stderr.decode(errors='replace').strip()})" if trial.returncode else None
