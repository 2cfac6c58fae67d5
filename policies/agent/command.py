"""An agent that is a command. It runs in the environment's sandbox if that has one, or else in one of its own."""

import contextlib
import os
import secrets
import shlex
import sys
from dataclasses import replace
from pathlib import Path

from rollmill.core.errors import ConfigError
from rollmill.core.execution.run_context import resolve_path
from rollmill.environments.sandbox.contract import ROOT_USER, CommandFailed, Sandbox
from rollmill.environments.sandbox.process_tree import LIST_PROCESSES, descendants, processes_in
from rollmill.environments.sandbox.registry import require, started
from rollmill.environments.sandbox.spec import SandboxSpec, check_variables
from rollmill.environments.terminal.actions import TerminalActions
from rollmill.environments.terminal.workspace import make_directory
from rollmill.policies.agent.program import Briefing, Ending, Running, addresses
from rollmill.policies.agent.proxy import Proxy
from rollmill.policies.agent.settings import AgentSettings

MAX_ANSWER_BYTES = 2**20
MAX_VARIABLE_BYTES = 120_000  # Linux takes 128 KiB in one
NO_LIMIT = 2**40
PROBE_TIMEOUT_S = 60.0
_FOREVER_S = 1e8  # the episode has the deadline
_NOT_RUN = (126, 127)
_SCRIPTS = (".py", ".js", ".mjs", ".sh")
_SYSTEM_FOLDERS = (Path("/"), Path("/usr"), Path("/usr/local"))
_SYSTEM_PROGRAMS = (Path("/bin"), Path("/usr/bin"))  # the sandbox has its own
_PASSED_ON = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH")


class CommandAgent:
    """A `Program`."""

    episodes_per_actor = 4  # an agent takes seconds of CPU to start, and hundreds of MB

    def __init__(self, settings: AgentSettings) -> None:
        assert settings.command
        check_variables(settings.variables)
        self._settings = settings
        self._words = [_located(word) for word in settings.command]
        self.files = [Path(word) for word in self._words if os.path.isabs(word) and os.path.isfile(word)]
        needed = [*self.files, *(resolve_path(mount) for mount in settings.mounts)]
        if settings.command[0] == "python":
            self._words[0] = sys.executable
            needed += [Path(sys.executable), *(Path(entry) for entry in sys.path if entry.endswith("-packages"))]
        self.mounts = _mounts_for(needed)

    def _own_sandbox(self) -> SandboxSpec:
        settings = self._settings
        kind = settings.sandbox or "none"
        passed_on = {name: os.environ[name] for name in _PASSED_ON if name in os.environ and kind == "none"}
        return SandboxSpec(
            kind=kind,
            image=settings.image,
            network=settings.network,
            mounts=self.mounts,
            variables=passed_on,
            max_memory=NO_LIMIT,
            max_file_size=NO_LIMIT,
        )

    def check(self, terminal: TerminalActions | None) -> list[Path]:
        misplaced = self._settings.model_fields_set.intersection(("sandbox", "image", "network"))
        if terminal and misplaced:
            raise ConfigError(
                f"the agent runs in the environment's sandbox, so set {min(misplaced)} on the environment"
            )
        if not terminal:
            require(self._own_sandbox())
        for mount in self.mounts:
            if not mount.exists():
                raise ConfigError(f"policy.mounts: {mount} does not exist")
        is_sandboxed = terminal is not None or self._settings.sandbox not in (None, "none")
        return self.mounts if is_sandboxed else []

    async def try_to_start(self, terminal: TerminalActions | None) -> None:
        """Raise ConfigError unless its program and its script are there."""
        spec = terminal.first_sandbox if terminal else self._own_sandbox()
        if spec is None:
            return
        async with contextlib.AsyncExitStack() as closing:
            try:
                sandbox = await closing.enter_async_context(
                    started(replace(spec, mounts=[*{*spec.mounts, *self.mounts}]))
                )
            except ConfigError:
                if terminal:  # one task's image stops no run
                    return
                raise
            if listener := await sandbox.listen():
                listener.close()
            if not (terminal and terminal.has_setup):  # which may install it
                await self._require_files(sandbox, is_in_workspace=terminal is not None)

    async def _require_files(self, sandbox: Sandbox, *, is_in_workspace: bool) -> None:
        program, *arguments = self._words
        probes = {program: f'found=$(command -v -- {shlex.quote(program)}) && [ -x "$found" -o "$found" = "$name" ]'}
        if program == sys.executable:
            probes[program] = f"{shlex.quote(program)} -c pass"
        if arguments and arguments[0].endswith(_SCRIPTS):
            probes[arguments[0]] = f"[ -f {shlex.quote(arguments[0])} ]"
        for word, probe in probes.items():
            if is_in_workspace and "/" in word and not os.path.isabs(word):  # a task's files may bring it
                continue
            name = "name=" if "/" in word else f"name={shlex.quote(word)}"
            result = await sandbox.exec(
                f"{name}; {probe}", timeout=PROBE_TIMEOUT_S, directory="/", variables=self._settings.variables
            )
            if result.exit_code != 0:
                said = result.stderr.text().strip()
                where = "" if sandbox.spec.kind == "none" else " in its sandbox; see policy.mounts and policy.variables"
                raise ConfigError(
                    f'the agent cannot start: "{word}" is not found or cannot be run{where}. {said}'.strip()
                )

    async def start(
        self, briefing: Briefing, proxy: Proxy, terminal: TerminalActions | None, closing: contextlib.AsyncExitStack
    ) -> Running:
        if terminal:
            sandbox = terminal.task_workspace.sandbox
            shell_init = terminal.task_workspace.shell_init
        else:
            sandbox = await closing.enter_async_context(started(self._own_sandbox()))
            shell_init = ""
            await make_directory(sandbox)
        if listener := await sandbox.listen():
            port = listener.getsockname()[1]
            closing.callback((await proxy.serve(listener)).close)
        else:
            port = await proxy.port()
        variables = {**self._settings.variables, **_variables(briefing, port)}
        command = f"{shell_init}\nexec {shlex.join(self._words)}"
        return _RunningCommand(sandbox, command, variables, briefing.prompt, terminal.user if terminal else None)


def _located(word: str) -> str:
    """The agent starts elsewhere than in the config's folder, so the files that it names need their whole paths."""
    with contextlib.suppress(OSError, ValueError):  # a long script is no path
        path = resolve_path(word)
        if path.is_file():
            return os.path.normpath(path)
    return word


def _mounts_for(paths: list[Path]) -> list[Path]:
    """A program in a virtual environment needs all of that, and the Python that it links to."""
    mounts = set()
    for path in paths:
        environment = next((one for one in (path, *path.parents[:2]) if (one / "pyvenv.cfg").exists()), None)
        python = environment / "bin" / "python" if environment else path
        mounts.add(Path(os.path.normpath(environment or path)))
        if environment or path == Path(sys.executable):
            mounts.add(python.resolve().parents[1])
    own = {mount for mount in mounts if mount not in _SYSTEM_FOLDERS and mount.parent not in _SYSTEM_PROGRAMS}
    return sorted(mount for mount in own if own.isdisjoint(mount.parents))


def _variables(briefing: Briefing, port: int) -> dict[str, str]:
    root, mcp_url = addresses(port, briefing.key)
    texts = {"ROLLMILL_PROMPT": briefing.prompt, "ROLLMILL_OBSERVATION": briefing.observation}
    return {
        **{name: text for name, text in texts.items() if _fits_a_variable(text)},
        "OPENAI_BASE_URL": f"{root}/v1",
        "OPENAI_API_KEY": briefing.key,
        "ANTHROPIC_BASE_URL": root,
        "ANTHROPIC_API_KEY": briefing.key,
        "ROLLMILL_MCP_URL": mcp_url,
    }


def _fits_a_variable(text: str) -> bool:
    return "\0" not in text and len(text.encode(errors="replace")) <= MAX_VARIABLE_BYTES


class _RunningCommand:
    """It is killed from inside the sandbox, and not by a cancellation, which would lose its output."""

    def __init__(
        self, sandbox: Sandbox, command: str, variables: dict[str, str], prompt: str, user: str | None
    ) -> None:
        self._sandbox = sandbox
        self._pid_file = shlex.quote(f"{sandbox.state_folder}-agent-{secrets.token_hex(4)}")
        self._command = f"{{ echo $$ >{self._pid_file}; }} 2>/dev/null\n{command}"
        self._variables = variables
        self._prompt = prompt
        self._user = user

    async def wait(self) -> Ending:
        result = await self._sandbox.exec(
            self._command,
            timeout=_FOREVER_S,
            max_output=MAX_ANSWER_BYTES,
            variables=self._variables,
            user=self._user,
            stdin=self._prompt.encode(errors="replace"),
        )
        stderr = result.stderr.text()
        if result.exit_code == 0:
            return Ending(result.stdout.text().strip(), stderr)
        last_line = stderr.strip().rpartition("\n")[2][-300:]
        crash = f"the agent ended with the exit code {result.exit_code}: {last_line}".removesuffix(": ")
        return Ending("", stderr, crash, could_not_start=result.exit_code in _NOT_RUN)

    async def kill(self) -> None:
        with contextlib.suppress(CommandFailed, ValueError):
            script = f"read -r pid <{self._pid_file}; kill -s STOP $pid; echo $pid; {LIST_PROCESSES} 2>/dev/null || :"
            pid, _, listing = (await self._sandbox.run(script, user=ROOT_USER)).partition(b"\n")
            family = {int(pid), *descendants({int(pid)}, processes_in(listing))}
            pids = " ".join(map(str, family))
            # All are stopped first, or a shell could see its child die, and go on to its next command.
            await self._sandbox.run(f"kill -s STOP {pids} || :; kill -s KILL {pids}", user=ROOT_USER)
