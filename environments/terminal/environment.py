"""The `terminal` environment."""

from dataclasses import replace
from pathlib import Path

from rollmill.core.errors import ConfigError
from rollmill.core.execution.run_context import current_run, queueing
from rollmill.environments.blocking import BlockingForm
from rollmill.environments.defaults import set_defaults
from rollmill.environments.goals import with_goal
from rollmill.environments.sandbox.contract import CommandFailed
from rollmill.environments.sandbox.registry import fetch_image, provider_of, require
from rollmill.environments.sandbox.spec import (
    MAX_MEMORY_BYTES,
    MAX_PROCESSES,
    MAX_WORKSPACE_BYTES,
    SandboxSpec,
    absolute_mounts,
    require_positive,
)
from rollmill.environments.terminal.actions import TerminalActions
from rollmill.environments.terminal.artifacts import begin_diff, check_artifacts, collect
from rollmill.environments.terminal.diffs import DIFF, Diffs
from rollmill.environments.terminal.recipe import Recipe, script_of, text_field
from rollmill.environments.terminal.repositories import check_source, is_repository
from rollmill.environments.terminal.workspace import SetupFailed, opened, require_success
from rollmill.environments.values import Artifacts, Observation, Task
from rollmill.environments.wiring import Wiring


# A run builds this class in its actors. Its docstring is shown to users.
class AsyncTerminalEnvironment(TerminalActions):
    """A lasting shell in a sandbox, with a task's image, repository, files and set-up."""

    name = "terminal"

    def __init__(
        self,
        *,
        sandbox: str = "bubblewrap",
        image: str | None = None,
        workdir: str | None = None,
        user: str | None = None,
        repo: str | None = None,
        repo_base: str | None = None,
        commit: str | None = None,
        setup: str | list[str] | None = None,
        setup_timeout: float = 600,
        shell_init: str = "",
        artifacts: list[str] | None = None,
        timeout: float = 120,
        max_output: int = 20_000,
        network: bool = False,
        max_memory: int = MAX_MEMORY_BYTES,
        max_processes: int = MAX_PROCESSES,
        max_workspace_size: int = MAX_WORKSPACE_BYTES,
        cpus: float | None = None,
        mounts: list[Path] | None = None,
        variables: dict[str, str] | None = None,
    ) -> None:
        super().__init__(timeout, max_output)
        require_positive(
            setup_timeout=setup_timeout,
            max_memory=max_memory,
            max_processes=max_processes,
            max_workspace_size=max_workspace_size,
            cpus=1 if cpus is None else cpus,
        )
        check_artifacts(artifacts)
        provider_of(sandbox)
        self.artifacts = artifacts
        spec = SandboxSpec(
            kind=sandbox,
            image=image,
            directory=workdir,
            user=None if user is None else str(user),
            network=network,
            max_memory=max_memory,
            max_processes=max_processes,
            max_workspace_size=max_workspace_size,
            max_file_size=2 * max_workspace_size,  # which bounds a file that was removed but is still written to
            cpus=cpus,
            mounts=absolute_mounts(mounts),
            variables={name: str(value) for name, value in (variables or {}).items()},
        )
        self.recipe = Recipe(
            sandbox=spec,
            repo=None if repo is None else str(repo),
            repo_base=None if repo_base is None else str(repo_base),
            commit=text_field({"commit": commit}, "commit"),
            setup=script_of(setup),
            setup_timeout=setup_timeout,
            shell_init=shell_init,
        )
        self._diffs: Diffs | None = None
        self._checked_images: set[object] = set()
        set_defaults(self, agent_folders=[mount.resolve() for mount in spec.mounts])
        self.note_needs(spec)

    async def preflight_run(self) -> None:
        if self.recipe.sandbox.image:
            require(self.recipe.sandbox)
            await fetch_image(self.recipe.sandbox)

    def preflight_task(self, task: Task) -> None:
        """Raise ConfigError if its workspace could not be built. The driver calls this before a run."""
        recipe = self.recipe.for_task(task)
        if recipe.sandbox.image not in self._checked_images:
            require(recipe.sandbox)
            self._checked_images.add(recipe.sandbox.image)
        if recipe.sandbox.user and not recipe.sandbox.image:
            raise ConfigError("user needs an image")
        check_source(recipe)
        self.first_sandbox = self.first_sandbox or recipe.sandbox
        self.has_setup |= bool(recipe.setup or recipe.shell_init)
        source = recipe.source()
        if isinstance(source, Path) and source not in self.task_folders and source.is_dir():
            self.task_folders.add(source)
            if not is_repository(source):  # of a repository, the agent gets only what was committed
                self.agent_folders = [*self.agent_folders, source]

    async def reset(self, *, seed: int | None = None, task: Task | None = None) -> Observation:
        """Build the task's workspace. Raises ConfigError or SetupFailed if that cannot be done."""
        await self.close()
        recipe = self.recipe.for_task(task or {})
        require(recipe.sandbox)
        recipe = replace(recipe, sandbox=self._with_agents_mounts(recipe.sandbox))
        self._workspace = await self._closing.enter_async_context(opened(recipe))
        with queueing():
            self._diffs = await self._begin_diff()
            if recipe.shell_init and not recipe.setup:  # a set-up has already run it
                await self._try_shell_init()
        start = self._start()
        return Observation(with_goal(start.data, task), metadata=start.metadata)

    async def _try_shell_init(self) -> None:
        """Raises SetupFailed if it ends its shell. The agent could then run no command, and would score zero."""
        result = await self.task_workspace.run_script(":", self.timeout)
        require_success(result, "shell_init", f"{self.timeout:g} s (timeout)")

    async def _begin_diff(self) -> Diffs | None:
        run = current_run.get()
        is_required = DIFF in (self.artifacts or ()) or (run is not None and run.needs_diff)
        if self.artifacts is not None and not is_required:
            return None
        try:
            return await begin_diff(self.task_workspace)
        except CommandFailed as error:
            if is_required:
                raise SetupFailed(f"the workspace's diff could not be prepared: {error}") from None
            return None

    async def collect_artifacts(self) -> Artifacts:
        with queueing():  # each copy has a timeout of its own
            return await collect(self.task_workspace, self._diffs, self.artifacts or ())


class TerminalEnvironment(BlockingForm):
    """The blocking form of `AsyncTerminalEnvironment`, for the user's own process. It takes that class's docstring."""

    _wiring = Wiring(AsyncTerminalEnvironment, node_settings=("mounts",))
