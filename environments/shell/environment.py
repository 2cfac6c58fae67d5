"""The `cli` environment."""

import asyncio
import contextlib
import os
from pathlib import Path
from typing import Any

from rollmill.core.errors import ConfigError, InvalidAction
from rollmill.environments.actions import action
from rollmill.environments.blocking import BlockingForm
from rollmill.environments.defaults import set_defaults
from rollmill.environments.goals import AsyncGoalEnvironment, with_goal
from rollmill.environments.sandbox.alias import with_real_folder
from rollmill.environments.sandbox.contract import NotStarted, Sandbox
from rollmill.environments.sandbox.observations import failure, observation_of, timed_out
from rollmill.environments.sandbox.processes import SYSTEM_PATH
from rollmill.environments.sandbox.registry import fetch_image, require, started
from rollmill.environments.sandbox.results import ExecResult
from rollmill.environments.sandbox.sensitive_paths import DENIED, is_sensitive
from rollmill.environments.sandbox.spec import (
    MAX_FILE_SIZE_BYTES,
    MAX_MEMORY_BYTES,
    MAX_WORKSPACE_BYTES,
    SandboxSpec,
    absolute_mounts,
    require_positive,
)
from rollmill.environments.sandbox.workspace import MOUNT, Workspace, WorkspaceTemplate, check_files
from rollmill.environments.shell.pipelines import run_pipeline
from rollmill.environments.shell.safe_commands import ALLOWED, SafeMode
from rollmill.environments.shell.safe_line import Blocked
from rollmill.environments.values import Observation, Task
from rollmill.environments.wiring import Wiring

MAX_SAFE_LINE_CHARS = 100_000

_SAFE_INSTRUCTIONS = (
    f"You have a read-only command line, with quotes, globs and pipes. The commands are: {', '.join(ALLOWED)}."
)
_FULL_INSTRUCTIONS = (
    "You have a bash shell. Each command starts afresh in your current directory, which only the cd action changes. "
    "Files last from one command to the next; variables and background processes do not."
)


# A run builds this class in its actors. Its docstring and those of its actions are shown to users and models.
class AsyncCLIEnvironment(AsyncGoalEnvironment):
    """A command line: read-only in safe mode, and otherwise a full shell in a sandbox."""

    name = "cli"
    uses_global_random = False
    episodes_per_actor = 8

    def __init__(
        self,
        working_directory: str | Path | None = None,
        safe_mode: bool = True,
        timeout: float = 30,
        *,
        sandbox: str = "bubblewrap",
        network: bool = False,
        max_output: int = 20_000,
        max_memory: int = MAX_MEMORY_BYTES,
        max_file_size: int = MAX_FILE_SIZE_BYTES,
        max_workspace_size: int = MAX_WORKSPACE_BYTES,
        mounts: list[Path] | None = None,
        variables: dict[str, str] | None = None,
        isolate: bool = False,
        image: str | None = None,
    ) -> None:
        require_positive(
            timeout=timeout,
            max_output=max_output,
            max_memory=max_memory,
            max_file_size=max_file_size,
            max_workspace_size=max_workspace_size,
        )
        if image and safe_mode:
            raise ConfigError("image needs safe_mode: false, since safe mode uses no sandbox")
        self.workspace_template = WorkspaceTemplate(working_directory, isolate, "working_directory")
        self.working_directory = self.workspace_template.in_place
        self.safe_mode = safe_mode
        self.timeout = timeout
        self.max_output = max_output
        set_defaults(self, instructions=_SAFE_INSTRUCTIONS if safe_mode else _FULL_INSTRUCTIONS)
        self.sandbox = SandboxSpec(
            kind=sandbox,
            network=network,
            max_memory=max_memory,
            max_file_size=max_file_size,
            max_workspace_size=max_workspace_size,
            mounts=absolute_mounts(mounts),
            image=image,
            variables={name: str(value) for name, value in (variables or {}).items()},
        )
        if not safe_mode:
            require(self.sandbox, shares_folders=True)
        set_defaults(
            self, agent_folders=[self.workspace_template.folder, *(mount.resolve() for mount in self.sandbox.mounts)]
        )
        self._workspace = Workspace(self.working_directory)
        self._last_command: str | None = None
        self._running: Sandbox | None = None
        self._closing = contextlib.AsyncExitStack()

    @property
    def workspace(self) -> Path:
        """The real folder, for graders."""
        return self._workspace.root

    @property
    def _directory(self) -> str:
        """The current directory, as the agent sees it."""
        return self._workspace.show(self._workspace.directory)

    async def reset(self, *, seed: int | None = None, task: Task | None = None) -> Observation:
        """Open a new workspace. Raises ConfigError if the task's `files` are not valid."""
        await self.close()
        self._workspace = await asyncio.to_thread(self.workspace_template.open, task)
        self._last_command = None
        message = "Safe mode: commands can only read." if self.safe_mode else "The shell is ready."
        data = {"directory": self._directory, "status": "ready", "message": message}
        return Observation(with_goal(data, task))

    async def close(self) -> None:
        """Kill the episode's processes, and remove its workspace if that is a private copy."""
        await self._stop_sandbox()
        workspace = self._workspace
        self._workspace = Workspace(self.working_directory)
        self._tracked.current_observation = None  # the workspace is gone, so another step must begin with a reset
        if workspace.is_private:
            await asyncio.to_thread(workspace.close)

    async def preflight_run(self) -> None:
        await fetch_image(self.sandbox)

    def preflight_task(self, task: Task) -> None:
        """Raise ConfigError if the task's `files` are not valid. The driver calls this before a run."""
        check_files(task.get("files") or {})

    def get_status(self) -> dict[str, Any]:
        return {
            "directory": self._directory,
            "last_command": self._last_command,
            "safe_mode": self.safe_mode,
            "steps": self.get_state().step_count,
        }

    @action
    async def execute(self, command: str) -> Observation:
        """Run a command line."""
        self._last_command = command
        workspace = self._workspace
        run = self._run_read_only if self.safe_mode else self._run_in_shell
        try:
            result = await run(command)
        except Blocked as blocked:
            return failure(str(blocked), {"reason": blocked.reason, "command": command})
        except TimeoutError:
            return timed_out(self.timeout, {"command": command})
        return observation_of(command, result, self.timeout, workspace.show)

    async def _run_read_only(self, command: str) -> ExecResult:
        if "\0" in command or len(command) > MAX_SAFE_LINE_CHARS:
            raise Blocked("the line is too long, or holds a NUL")
        command = command.encode(errors="replace").decode()  # a lone surrogate cannot be passed to a program
        workspace = self._workspace
        pipeline = await asyncio.to_thread(SafeMode(workspace, self.timeout).plan, command)
        workspace.existing_directory(".", confined=False)  # raises if the current directory has been removed
        variables = {"PATH": SYSTEM_PATH, "LANG": "C.UTF-8"}
        if workspace.is_private:
            variables["TZ"] = "UTC"
        return await run_pipeline(pipeline, workspace.directory, variables, self.timeout, self.max_output)

    async def _run_in_shell(self, command: str) -> ExecResult:
        workspace = self._workspace
        if workspace.is_private and self.sandbox.kind == "none":
            command = with_real_folder(command, str(workspace.root))
        has_served = self._running is not None
        try:
            result = await self._exec(command)
        except NotStarted:
            if not has_served:
                raise
            await self._stop_sandbox()  # an earlier command broke it, and it holds nothing that this one needs
            result = await self._exec(command)
        if not os.path.isdir(workspace.directory):
            workspace.directory = workspace.root
        return result

    async def _exec(self, command: str) -> ExecResult:
        workspace = self._workspace
        if self._running is None:
            self._running = await self._closing.enter_async_context(started(self._episodes_sandbox()))
        directory = workspace.directory if os.path.isdir(workspace.directory) else workspace.root
        return await self._running.exec(
            command, timeout=self.timeout, max_output=self.max_output, directory=self._path_in_shell(directory)
        )

    async def _stop_sandbox(self) -> None:
        self._running = None
        await self._closing.aclose()

    def _episodes_sandbox(self) -> SandboxSpec:
        workspace = self._workspace
        if workspace.temp_dir is None:  # the user's own folder keeps its path, and is no place for dotfiles
            folders = {str(workspace.root): workspace.root}
            variables = {"HOME": "/tmp", "TMPDIR": "/tmp"}
        else:
            tmp = workspace.temp_dir / "tmp"
            folders = {MOUNT: workspace.root, "/tmp": tmp}
            variables = {"HOME": self._path_in_shell(workspace.root), "TMPDIR": self.sandbox.path_inside(tmp, "/tmp")}
        return self.sandbox.over(folders, variables)

    def _path_in_shell(self, path: Path) -> str:
        return self.sandbox.path_inside(path, self._workspace.show(path))

    @action
    def cd(self, directory: str) -> dict[str, Any]:
        """Change the current directory."""
        workspace = self._workspace
        is_sandboxed = not self.safe_mode and self.sandbox.kind != "none"
        confined = workspace.is_private or is_sandboxed
        if self.safe_mode:
            target = workspace.resolve(directory, confined=confined)
            if is_sensitive(target, workspace.root):
                raise InvalidAction(DENIED)
        workspace.change_directory(directory, confined=confined)
        return {"action": "cd", "directory": self._directory, "success": True}

    @action
    def pwd(self) -> dict[str, Any]:
        """Show the current directory."""
        return {"action": "pwd", "directory": self._directory}


class CLIEnvironment(BlockingForm):
    """The blocking form of `AsyncCLIEnvironment`, for the user's own process. It takes that class's docstring."""

    _wiring = Wiring(AsyncCLIEnvironment, node_settings=("mounts",))
