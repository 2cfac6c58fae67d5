"""What an agent can do in `terminal` and in `harbor`."""

import asyncio
import contextlib
import math
import posixpath
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from rollmill.core.errors import InvalidAction
from rollmill.core.execution.run_context import own_timeout
from rollmill.core.redaction import valid_unicode
from rollmill.environments.actions import action
from rollmill.environments.blocking import async_form_of
from rollmill.environments.defaults import set_defaults
from rollmill.environments.goals import AsyncGoalEnvironment
from rollmill.environments.sandbox.contract import MAX_FILE_BYTES, FileRefused, SandboxError, Shell
from rollmill.environments.sandbox.observations import observation_of
from rollmill.environments.sandbox.spec import SandboxSpec, require_positive
from rollmill.environments.sandbox.workspace import MAX_PATH_CHARS
from rollmill.environments.terminal.text_files import edited, page_of
from rollmill.environments.terminal.workspace import TaskWorkspace
from rollmill.environments.values import Observation

INSTRUCTIONS = (
    "You have a shell. Its directory, variables and background processes last from one command to the next. "
    "Commands get no input, so do not start interactive programs. Call finish when the task is done."
)
_WHAT_LASTS = "Files are kept, and variables are not."


class TerminalActions(AsyncGoalEnvironment):
    """The base of both environments. A subclass's `reset` opens the workspace, on `_closing`."""

    instructions: str | None = INSTRUCTIONS
    uses_global_random = False
    episodes_per_actor = 4

    def __init__(self, timeout: float, max_output: int) -> None:
        require_positive(timeout=timeout, max_output=max_output)
        self.timeout = timeout
        self.max_output = int(max_output)
        self._closing = contextlib.AsyncExitStack()
        self._workspace: TaskWorkspace | None = None
        self._shell: Shell | None = None
        self.user: str | None = None
        """Who runs the agent's commands. None leaves it to the sandbox."""
        self.agent_mounts: list[Path] = []
        """For an agent that runs in the sandbox. Its runner sets them before the reset."""
        self.first_sandbox: SandboxSpec | None = None
        """The first task's, in which the driver tries such an agent's command."""
        self.has_setup = False
        self.task_folders: set[Path] = set()
        """Those that the tasks name, which the driver sends to nodes that lack them."""

    def note_needs(self, spec: SandboxSpec) -> None:
        """So that the default concurrency suits the most demanding of a run's sandboxes."""
        set_defaults(
            self,
            memory_per_episode=max(self.memory_per_episode or 0, int(spec.max_memory)),
            cpus_per_actor=max(self.cpus_per_actor, math.ceil(spec.cpus or 1)),
        )

    @property
    def task_workspace(self) -> TaskWorkspace:
        """The episode's, for graders."""
        if self._workspace is None:
            raise SandboxError("there is no episode; call reset first")
        return self._workspace

    async def close(self) -> None:
        """End the episode's sandbox, with all its processes and files."""
        self._workspace = None
        self._shell = None
        self._tracked.current_observation = None  # so that another step begins with a reset
        await self._closing.aclose()

    @property
    def _directory(self) -> str:
        """The shell's, as the sandbox knows it."""
        if self._shell and not self._shell.has_ended:
            return self._shell.directory
        return self.task_workspace.sandbox.directory

    def _start(self) -> Observation:
        """The first observation, but for the goal."""
        workspace = self.task_workspace
        image = workspace.sandbox.image
        metadata = {"image_digest": image.digest} if image and image.digest else {}
        return Observation(
            {"directory": workspace.shown(self._directory), "status": "ready"}, metadata=metadata | workspace.version
        )

    def _with_agents_mounts(self, spec: SandboxSpec) -> SandboxSpec:
        return replace(spec, mounts=list(dict.fromkeys([*spec.mounts, *self.agent_mounts])))

    def time_left(self) -> float:
        """Of the time that the task itself allows."""
        return math.inf

    async def _close_shell(self) -> None:
        shell, self._shell = self._shell, None
        if shell:
            await shell.close()

    async def _living_shell(self) -> Shell:
        workspace = self.task_workspace
        if self._shell is None or self._shell.has_ended:
            await self._close_shell()
            self._shell = await workspace.sandbox.open_shell(max_output=self.max_output, user=self.user)
            if workspace.shell_init:
                await self._shell.run(workspace.real(workspace.shell_init), self.timeout)
        return self._shell

    @action
    async def execute(self, command: str) -> Observation:
        """Run a command in the shell."""
        timeout = min(self.timeout, self.time_left())
        has_ended_meanwhile = self._shell is not None and self._shell.has_ended
        with own_timeout(timeout):
            shell = await self._living_shell()
            result = await shell.run(self.task_workspace.real(valid_unicode(command)), timeout)
        observation = observation_of(command, result, self.timeout, self.task_workspace.shown)
        new_shell = f"a new shell in {self.task_workspace.shown(self.task_workspace.sandbox.directory)}"
        if shell.has_ended:
            await self._close_shell()
            observation.data["message"] = f"The shell has ended. The next command gets {new_shell}. {_WHAT_LASTS}"
        elif has_ended_meanwhile:
            observation.data["message"] = f"The last shell was killed, so this command got {new_shell}. {_WHAT_LASTS}"
        return observation

    @action
    async def read(
        self,
        path: str,
        offset: Annotated[int, "The first line to show, from 1."] = 1,
        limit: Annotated[int, "How many lines to show at most."] = 500,
    ) -> dict[str, Any]:
        """Read a text file, a page at a time."""
        return await asyncio.to_thread(page_of, await self._read(path), path, offset, limit, self.max_output)

    @action
    async def write(self, path: str, content: str) -> dict[str, Any]:
        """Write a whole file, and make its folders if need be."""
        raw = content.encode(errors="replace")
        await self._write(path, raw)
        return {"path": path, "bytes_written": len(raw), "success": True}

    @action
    async def edit(self, path: str, old: str, new: str) -> dict[str, Any]:
        """Replace a piece of text in a file. `old` must occur there exactly once."""
        raw, line = await asyncio.to_thread(edited, await self._read(path), path, old, new)
        await self._write(path, raw)
        return {"path": path, "line": line, "success": True}

    def _locate(self, path: str) -> str:
        if not path or "\0" in path or len(path) > MAX_PATH_CHARS:
            raise InvalidAction("Invalid path")
        if path.startswith("~/") or path.endswith("/"):
            raise InvalidAction(f"Invalid path {path}: it must name a file, and ~ is not expanded")
        return posixpath.join(self._directory, self.task_workspace.real(path))

    async def _read(self, path: str) -> bytes:
        try:
            return await self.task_workspace.sandbox.read(self._locate(path), user=self.user)
        except FileRefused as error:
            raise InvalidAction(f"Cannot read {path}: {error}") from None

    async def _write(self, path: str, content: bytes) -> None:
        if len(content) > MAX_FILE_BYTES:
            raise InvalidAction(f"File too large: {len(content)} bytes, and the limit is {MAX_FILE_BYTES}")
        try:
            await self.task_workspace.sandbox.write(self._locate(path), content, user=self.user)
        except FileRefused as error:
            raise InvalidAction(f"Cannot write {path}: {error}") from None


def terminal_of(environment: object) -> TerminalActions | None:
    """The environment, or its async form, if that is `terminal` or `harbor`."""
    inner = async_form_of(environment)
    return inner if isinstance(inner, TerminalActions) else None
