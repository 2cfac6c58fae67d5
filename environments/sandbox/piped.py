"""What the built-in providers share: commands go through one pipe to a launcher, and need only its shell."""

import asyncio
import contextlib
import shlex
import signal
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from rollmill.core import temp_dirs
from rollmill.environments.sandbox.contract import ROOT_USER, Image, Sandbox, SandboxError, Shell, check_command
from rollmill.environments.sandbox.disk_space import DiskGuard, Layer, WorkspaceTooLarge
from rollmill.environments.sandbox.jobs import Job, exit_code_in, make_pipe
from rollmill.environments.sandbox.lasting_shell import LastingShell
from rollmill.environments.sandbox.launcher import REPLY_TIMEOUT_S, Launcher
from rollmill.environments.sandbox.process_tree import kill_tree
from rollmill.environments.sandbox.results import ExecResult, exit_code_of
from rollmill.environments.sandbox.spec import SandboxSpec, check_variables
from rollmill.environments.sandbox.users import Switchers, find_account, is_root

PIPES = "/dev/rollmill"
"""Where a sandbox finds the jobs' pipes, out of the way of the image's own files."""
BEST_SHELL = ("/bin/sh", "-c", "command -v bash >/dev/null && exec bash --norc -s; exec /bin/sh -s")
"""Starts the launcher in an image."""
MAX_WRITE_ON_LOOP_BYTES = 2**18

# Job control gives each job a process group, or a command's `kill 0` would reach its neighbours.
# bash counts a file's size in KiB, and other shells in half of that.
_SET_UP = """
if [ "$BASH" ]; then set -m; ulimit -f {file_kib}; else ulimit -f $((2 * {file_kib})); fi
ulimit -c 0
{limits}
if [ -p {probe} ]; then printf shared; fi >&8
printf '\\0%s\\0' "$BASH" >&8
{{ command -v setpriv; printf '\\0'; command -v su; }} >&8
{exports}"""
# Only bash reaps while it waits for input. Under another shell, the dead would keep the loop going.
# So would a child whose SIGCHLD bash missed, unless it is sent another.
_KILL_ALL_OTHERS = 'while kill -s KILL -- -1 && [ "$BASH" ]; do kill -s CHLD $$; done'


@dataclass(frozen=True, slots=True)
class Launch:
    """How a provider's launcher is started."""

    command_line: list[str]
    variables: Mapping[str, str] | None = None
    """Of that process. None passes on our own, which only a container engine's client may get."""
    limits: str = ""
    """Commands for the launcher, such as `ulimit`."""
    defaults: Mapping[str, str] | None = None
    """Variables for commands, unless the spec has its own values."""
    writable: Collection[Path] = ()
    """The node's folders in which commands can write, beside the spec's."""


class PipedSandbox(Sandbox):
    """A provider on this node. A subclass writes `_prepare`, and may override what ends processes."""

    shares_folders = True
    _pipes_inside = PIPES
    _exit_timeout = 5.0
    """Seconds for the launcher to end by itself."""

    def __init__(self, spec: SandboxSpec) -> None:
        super().__init__(spec)
        self._folder: Path | None = None
        self._running: Launcher | None = None
        self._jobs: list[Job] = []
        self._shells: list[LastingShell] = []
        self._disk: DiskGuard | None = None
        self._user_prefixes: dict[str, str] = {}
        self._default_user = ROOT_USER

    async def _prepare(self, folder: Path, pipes: Path) -> Launch:
        """Get the image, and say how to start. `folder` is the sandbox's own, and `pipes` must be seen at PIPES."""
        raise NotImplementedError

    async def _find_layer(self) -> Layer | None:
        """Where the node keeps what commands write to the image. Called once the launcher runs."""
        return None

    def _adopt(self, image: Image) -> None:
        self.image = image
        self._default_user = self.spec.user or image.user or ROOT_USER
        if not self.spec.directory and image.directory not in ("", "/"):
            self.directory = image.directory

    @property
    def _launcher(self) -> Launcher:
        if self._running is None:
            raise SandboxError("the sandbox is not running")
        return self._running

    async def start(self) -> None:
        spec = self.spec
        self._folder = temp_dirs.new_folder()
        self._pipes = self._folder / "pipes"
        self._pipes.mkdir()
        self._pipes.chmod(0o711)
        make_pipe(self._pipes / "probe")
        launch = await self._prepare(self._folder, self._pipes)
        self._running = Launcher(launch.command_line, launch.variables, self._folder / "log")
        await self._set_up_launcher(launch)

        writable = [*launch.writable, *filter(temp_dirs.is_temporary, spec.folders.values())]  # never the user's own
        layer = await self._find_layer()
        if writable or layer:
            self._disk = DiskGuard(writable, spec.max_workspace_size, spec.max_file_size, layer)

    async def _set_up_launcher(self, launch: Launch) -> None:
        script = _SET_UP.format(
            file_kib=max(1, int(self.spec.max_file_size) // 1024),
            limits=launch.limits,
            probe=shlex.quote(f"{self._pipes_inside}/probe"),
            exports=_exports({**(launch.defaults or {}), **self.spec.variables}),
        )
        reply = (await self._launcher.ask(script)).decode(errors="replace")
        is_shared, bash, setpriv, su = (field.strip() for field in reply.split("\0"))
        if not is_shared:
            raise SandboxError(
                "the sandbox cannot share a named pipe with this process. "
                "Its engine must run on this Linux machine, and see the same temporary folder (TMPDIR)"
            )
        self._is_bash = bool(bash)
        self._shell = f"{shlex.quote(bash)} --norc" if bash else "/bin/sh"
        self._switchers = Switchers(setpriv, su)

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
        check_command(command)
        name = "bash" if self._is_bash else "sh"
        script = await self._script(f"-c -- {shlex.quote(command)} {name}", directory, variables, user)
        return await self._guarded(lambda: self._run_job(script, timeout, max_output, stdin))

    async def _script(
        self, arguments: str, directory: str | None, variables: Mapping[str, str] | None, user: str | None
    ) -> str:
        become_user = await self._user_prefix(user or self._default_user)
        change_directory = f"cd -- {shlex.quote(directory or self.directory)} || exit"
        return f"{change_directory}\n{_exports(variables or {})}\n{become_user} {self._shell} {arguments}"

    async def _user_prefix(self, user: str) -> str:
        """The start of a command that replaces the shell."""
        if is_root(user):
            return "exec"
        if user not in self._user_prefixes:
            self._require_users(user)
            account = find_account(user, await self._table("/etc/passwd"), await self._table("/etc/group"))
            if not await self._launcher.ask(f"{self._switchers.setpriv or 'false'} --reuid=0 true && printf y >&8"):
                self._switchers = Switchers("", self._switchers.su)  # BusyBox's cannot change the user
            home = {} if "HOME" in self.spec.variables else {"HOME": account.home}
            self._user_prefixes[user] = f"{_exports(home)}\nexec {self._switchers.prefix(account)}"
        return self._user_prefixes[user]

    async def _table(self, path: str) -> str:
        script = f"""while IFS= read -r line; do printf '%s\\n' "$line"; done <{path} >&8"""
        return (await self._launcher.ask(script)).decode(errors="replace")

    def _require_users(self, user: str) -> None:
        if self.image is None:
            raise SandboxError(f'only an image has users such as "{user}"')

    async def _guarded(self, command: Callable[[], Awaitable[ExecResult]]) -> ExecResult:
        """Raises DiskFull if the disk was full at any time during the command."""
        if self._disk is None:
            return await command()
        try:
            return await self._disk.run(command)
        except WorkspaceTooLarge as refusal:  # its output is dropped, since that depends on when it was stopped
            result = ExecResult.of(exit_code_of(-signal.SIGXFSZ), b"", str(refusal).encode(), max_output=2**10)
            return replace(result, refusal=str(refusal))

    def _new_job(self, max_output: int) -> Job:
        job = Job(self._pipes, self._pipes_inside, max_output)
        self._jobs = [other for other in self._jobs if other.is_open or not other.is_lost]
        self._jobs.append(job)
        return job

    async def _run_job(self, script: str, timeout: float, max_output: int, stdin: bytes) -> ExecResult:
        job = self._new_job(max_output)
        message = None
        try:
            if len(stdin) > MAX_WRITE_ON_LOOP_BYTES:
                await asyncio.to_thread(job.stdin_path.write_bytes, stdin)
            elif stdin:
                job.stdin_path.write_bytes(stdin)
            await job.start(self._launcher, script, has_stdin=bool(stdin))
            try:
                message = await job.next_message(timeout)
            finally:
                if message is None or not message.startswith(b"exit "):
                    await self._kill(job)
                elif not self.spec.keeps_processes:
                    with contextlib.suppress(SandboxError):  # the result stands, and the processes are gone too
                        await self._kill(job)
            return job.take_result(exit_code_in(message))
        finally:
            job.detach()

    async def _kill(self, job: Job, spared: Collection[int] = ()) -> None:
        """It also proves that the sandbox is alive, so that the kill of a whole sandbox is no command's result."""
        if self.spec.keeps_processes:
            await kill_tree(self._launcher, job.pid, spared)
        else:
            await self._launcher.ask(self._kill_leftovers(job))

    def _kill_leftovers(self, job: Job) -> str:
        return _KILL_ALL_OTHERS

    async def _remove_inside(self, paths: list[str]) -> None:
        """For the disk guard. An overlay's files must be removed through it."""
        names = "".join(f"{path}\0" for path in paths).encode(errors="surrogateescape")
        script = await self._script("-c 'xargs -0 rm -f --'", "/", None, ROOT_USER)
        await self._run_job(script, 60, 0, names)

    async def open_shell(self, *, max_output: int, user: str | None = None) -> Shell:
        script = await self._script("-s", None, None, user)
        script = f"cd /; [ -d {shlex.quote(self.directory)} ] || mkdir -p -- {shlex.quote(self.directory)}\n{script}"
        job = self._new_job(max_output)
        shell = LastingShell(job, self.directory, self._guarded, self._kill)
        self._shells.append(shell)
        await job.start(self._launcher, script, has_stdin=True)
        if self._is_bash:  # without job control, background processes would ignore SIGINT
            await shell.run("set -m", REPLY_TIMEOUT_S)
        return shell

    def renew_allowance(self) -> None:
        if self._disk:
            self._disk.renew_allowance()

    async def stop(self) -> None:
        launcher, self._running = self._running, None
        folder, self._folder = self._folder, None
        async with contextlib.AsyncExitStack() as ending:
            if folder:
                ending.push_async_callback(asyncio.to_thread, temp_dirs.remove, folder)
            for shell in self._shells:
                ending.callback(shell.abandon)
            for job in self._jobs:
                ending.callback(job.close)
            if launcher and not await launcher.close(self._exit_timeout):
                await self._clean_up_after_kill()

    async def _clean_up_after_kill(self) -> None:
        """Called if the launcher did not end well by itself."""


def _exports(variables: Mapping[str, str]) -> str:
    check_variables(variables)
    return "".join(f"export {name}={shlex.quote(str(value))}\n" for name, value in variables.items())
