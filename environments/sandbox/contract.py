"""The seam that says where commands run. docs/sandboxes.md describes it for the authors of providers."""

import posixpath
import shlex
import socket
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from rollmill.core.errors import ConfigError, InvalidAction, RollmillError
from rollmill.environments.sandbox.results import ExecResult
from rollmill.environments.sandbox.spec import SandboxSpec

WORK = "/work"
ROOT_USER = "root"
STANDARD_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
MAX_COMMAND_BYTES = 120_000  # Linux takes 128 KiB in one argument
MAX_FILE_BYTES = 32 * 2**20
INTERNAL_TIMEOUT_S = 600.0
"""For rollmill's own commands, such as a copy."""

# Without `cat`, the shell's own commands copy a file. They cannot hold a NUL.
_COPY = """
copy() {
    if command -v cat >/dev/null; then cat; return; fi
    while IFS= read -r line; do printf '%s\\n' "$line"; done
    printf %s "$line"
}"""
_READ = """
if [ -d "$path" ]; then echo "Is a directory" >&2; exit 1; fi
if [ ! -e "$path" ]; then echo "No such file" >&2; exit 1; fi
if [ ! -f "$path" ]; then echo "Not a regular file" >&2; exit 1; fi
if [ ! -r "$path" ]; then echo "Permission denied" >&2; exit 1; fi
copy <"$path"
"""
_WRITE = """
if [ -e "$path" ] && [ ! -f "$path" ]; then echo "Not a regular file" >&2; exit 1; fi
[ -d "$folder" ] || mkdir -p -- "$folder" || exit
copy >"$path"
"""


class SandboxError(RollmillError):
    """The sandbox itself has failed, so nothing can be said of the agent. It fails the attempt."""


class NotStarted(SandboxError):
    """The command never began to run."""


class FileRefused(RollmillError):
    """A file could not be read or written, for a reason that lies in the sandbox, such as a missing folder."""


class CommandFailed(RollmillError):
    """A command that had to succeed did not, in a sandbox that works."""


@dataclass(frozen=True, slots=True)
class Image:
    """What a started sandbox knows of its image."""

    digest: str
    directory: str = ""
    user: str = ""
    entrypoint: tuple[str, ...] = ()
    variables: Mapping[str, str] = field(default_factory=dict)


class Shell(Protocol):
    """A shell whose directory, variables and background processes last from one command to the next."""

    directory: str

    @property
    def has_ended(self) -> bool:
        """True after a timeout or an `exit`. What earlier commands left in the background runs on."""

    async def run(self, command: str, timeout: float) -> ExecResult:
        """One command at a time. Raises as `Sandbox.exec` does."""

    async def close(self) -> None:
        """End the shell, and leave its background processes running."""


class Sandbox:
    """One episode's place to run commands. A provider writes `start`, `exec` and `stop`.

    Environments and graders build it in an actor, and call it on one event loop. `exec` may be called while another
    command runs. What a command does is its result. Any exception is the machinery's failure, and the episode is
    played again, except for the FileRefused of `read` and `write`.
    """

    shares_folders = False
    """Whether it can mount `spec.folders`, which `cli` needs."""

    def __init__(self, spec: SandboxSpec) -> None:
        self.spec = spec
        self.directory = spec.directory or WORK
        """Where commands start. It need not exist yet."""
        self.state_folder = "/var/tmp/.rollmill"
        """Outside the workspace, for rollmill's own files. It need not exist yet."""
        self.image: Image | None = None

    @classmethod
    def check(cls, spec: SandboxSpec) -> None:
        """Raise ConfigError if such a sandbox cannot work here. The driver calls it, and so does each episode."""

    @classmethod
    async def fetch_image(cls, spec: SandboxSpec) -> None:
        """Get the image ahead of `start`. Raises ConfigError if it cannot be had. The driver calls it before a run."""

    async def start(self) -> None:
        """Called once. Its time counts against no deadline, so it must have one of its own."""
        raise NotImplementedError

    async def exec(
        self,
        command: str,
        *,
        timeout: float,
        max_output: int = 2**20,
        directory: str | None = None,
        variables: Mapping[str, str] | None = None,
        user: str | None = None,
        stdin: bytes = b"",
    ) -> ExecResult:
        """Run a command in a new shell, and return when that exits. A timeout or a cancellation kills it."""
        raise NotImplementedError

    async def stop(self) -> None:
        """End every process, and remove every file. Called once, even if `start` failed or was cancelled."""
        raise NotImplementedError

    async def read(self, path: str, *, user: str | None = None) -> bytes:
        """Raises FileRefused if it is not a regular file that the user can read, or is over 32 MiB."""
        result = await self._on_file(_READ, path, user, b"")
        if result.stdout.is_cut:
            raise FileRefused(f"Larger than {MAX_FILE_BYTES // 2**20} MiB")
        return result.stdout.kept

    async def write(self, path: str, content: bytes, *, user: str | None = None) -> None:
        """Makes any missing folders. Raises FileRefused if the user cannot write there."""
        await self._on_file(_WRITE, path, user, content)

    async def _on_file(self, script: str, path: str, user: str | None, stdin: bytes) -> ExecResult:
        path = posixpath.join(self.directory, path)
        settings = f"path={shlex.quote(path)} folder={shlex.quote(posixpath.dirname(path))}"
        result = await self._exec_internal(f"{settings}{_COPY}{script}", user, stdin)
        if result.exit_code is None:
            raise SandboxError(f"{path} could not be copied within {INTERNAL_TIMEOUT_S:g} s")
        if result.exit_code and not result.stdout.is_cut:
            reason = result.stderr.text().strip().rpartition(": ")[2]
            raise FileRefused(result.refusal or reason or f"The copy ended with the exit code {result.exit_code}")
        return result

    async def run(self, script: str, *, user: str | None = None, stdin: bytes = b"") -> bytes:
        """The output of a script of rollmill's own, which stops at its first error. Raises CommandFailed then."""
        result = await self._exec_internal(f"set -e\n{script}", user, stdin)
        if result.stdout.is_cut:
            raise CommandFailed(f"it wrote over {MAX_FILE_BYTES // 2**20} MiB")
        if result.exit_code is None:
            raise CommandFailed(f"it took over {INTERNAL_TIMEOUT_S:g} s")
        if result.exit_code:
            raise CommandFailed(result.last_output())
        return result.stdout.kept

    async def _exec_internal(self, script: str, user: str | None, stdin: bytes) -> ExecResult:
        return await self.exec(
            f"PATH=$PATH:{STANDARD_PATH}\n{script}",
            timeout=INTERNAL_TIMEOUT_S,
            max_output=MAX_FILE_BYTES,
            directory="/",
            user=user,
            stdin=stdin,
        )

    async def open_shell(self, *, max_output: int, user: str | None = None) -> Shell:
        """A provider with sessions of its own may override this. The default needs only `exec`."""
        from rollmill.environments.sandbox.restored_shell import RestoredShell  # which imports this module

        return await RestoredShell.open(self, max_output, user)

    async def listen(self) -> socket.socket | None:
        """A socket of ours that listens on the sandbox's loopback, or None if that is this node's own.

        Only an `agent` policy's command needs it, to reach its proxy. Raises ConfigError if that cannot be done.
        """
        raise ConfigError(f'the sandbox "{self.spec.kind}" cannot run an agent, since it has no method listen')

    def renew_allowance(self) -> None:
        """From now on, count the workspace's growth anew, if the provider limits it."""


def check_command(command: str) -> None:
    """Raise InvalidAction for a command that a shell cannot be given."""
    if "\0" in command or len(command.encode(errors="replace")) > MAX_COMMAND_BYTES:
        raise InvalidAction(f"Invalid command: it must be under {MAX_COMMAND_BYTES} bytes, and hold no NUL")
