"""The `harbor` environment."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from rollmill.core.errors import ConfigError
from rollmill.core.execution.background_loop import run_blocking
from rollmill.core.execution.clock import Clock
from rollmill.core.execution.run_context import current_clock, own_timeout, queueing, resolve_path
from rollmill.core.execution.running_time import now
from rollmill.core.logging import log
from rollmill.environments.answers.notes import current_notes
from rollmill.environments.blocking import BlockingForm
from rollmill.environments.defaults import set_defaults
from rollmill.environments.goals import prompt_of
from rollmill.environments.harbor import rewards
from rollmill.environments.harbor.services import set_up_step, start_entrypoint, wait_until_healthy
from rollmill.environments.harbor.task_folder import Step, TaskFolder, resolved
from rollmill.environments.harbor.verifier import Verifier
from rollmill.environments.sandbox.bubblewrap import has_users
from rollmill.environments.sandbox.contract import ROOT_USER, CommandFailed
from rollmill.environments.sandbox.engine import any_engine
from rollmill.environments.sandbox.observations import observation_of
from rollmill.environments.sandbox.registry import require, started
from rollmill.environments.sandbox.spec import (
    MAX_MEMORY_BYTES,
    MAX_WORKSPACE_BYTES,
    Build,
    SandboxSpec,
    absolute_mounts,
    require_positive,
)
from rollmill.environments.sandbox.transfer import upload
from rollmill.environments.sandbox.users import is_root
from rollmill.environments.terminal.actions import TerminalActions
from rollmill.environments.terminal.artifacts import begin_diff, check_artifacts, collect
from rollmill.environments.terminal.diffs import DIFF, Diffs
from rollmill.environments.terminal.recipe import text_field
from rollmill.environments.terminal.workspace import SetupFailed, TaskWorkspace, make_directory
from rollmill.environments.values import Artifacts, Observation, Task
from rollmill.environments.wiring import ScoresCutEpisodes, UnsupportedTask, Wiring

SOLVE = "/solution/solve.sh"
"""The command with which the `oracle` policy solves a step. For no other policy is the solution there."""
MAX_SOLUTION_S = 3600.0
MAX_PROCESSES = 4096


def folder_of(task: Task) -> Path:
    """Raises ConfigError if the task names none."""
    folder = text_field(task, "folder")
    if folder is None:
        raise ConfigError("harbor needs tasks: a folder of Harbor tasks, or a task file whose rows have a `folder`")
    return resolve_path(folder)


# A run builds this class in its actors. Its docstring is shown to users.
class AsyncHarborEnvironment(TerminalActions, ScoresCutEpisodes):
    """A Harbor task: a terminal in the task's container, with the reward of its verifier."""

    name = "harbor"
    _task: TaskFolder
    _verifier: Verifier

    def __init__(
        self,
        *,
        sandbox: str | None = None,
        images: dict[str, str] | None = None,
        network: bool | None = None,
        reward_weights: dict[str, float] | None = None,
        artifacts: list[str] | None = None,
        timeout: float = 300,
        setup_timeout: float = 600,
        max_output: int = 20_000,
        mounts: list[Path] | None = None,
        variables: dict[str, str] | None = None,
        host_variables: dict[str, str] | None = None,
    ) -> None:
        super().__init__(timeout, max_output)
        require_positive(setup_timeout=setup_timeout)
        check_artifacts(artifacts)
        _require_mapping("images", images, str, "names of images")
        _require_mapping("reward_weights", reward_weights, int | float, "numbers")
        self._images = images or {}
        self._network = network
        self._weights = reward_weights
        self._kept_paths = artifacts or []
        self._setup_timeout = setup_timeout
        self._host_variables = {name: str(value) for name, value in (host_variables or {}).items()}
        self._spec = SandboxSpec(
            kind=sandbox or any_engine().name,
            max_processes=MAX_PROCESSES,
            mounts=absolute_mounts(mounts),
            variables={name: str(value) for name, value in (variables or {}).items()},
        )
        set_defaults(self, agent_folders=[mount.resolve() for mount in self._spec.mounts])
        self._has_warned_of_network = False
        self._clock = Clock()
        self._deadline = math.inf
        self._step_rewards: list[rewards.Rewards] = []
        self._artifacts: Artifacts = {}
        self._diffs: Diffs | None = None

    def _sandbox_for(self, task: TaskFolder) -> SandboxSpec:
        container = task.file.environment
        image: str | Build = Build(task.environment, tuple(self._images.items()))
        if container.docker_image:
            image = self._images.get(container.docker_image, container.docker_image)
        storage = container.storage_mb * 2**20 if container.storage_mb else MAX_WORKSPACE_BYTES
        return replace(
            self._spec,
            image=image,
            image_timeout=container.build_timeout_sec,
            directory=container.workdir,
            network=container.network_mode == "public" if self._network is None else self._network,
            cpus=container.cpus,
            max_memory=container.memory_mb * 2**20 if container.memory_mb else MAX_MEMORY_BYTES,
            max_workspace_size=storage,
            max_file_size=2 * storage,
            variables={**resolved(container.env, self._host_variables), **self._spec.variables},
        )

    def _read_task(self, row: Task) -> tuple[TaskFolder, SandboxSpec]:
        """Raises ConfigError, or UnsupportedTask."""
        task = TaskFolder(folder_of(row))
        lacking = list(
            task.unsupported(is_network_chosen=self._network is not None, host_variables=self._host_variables)
        )
        if lacking:
            raise UnsupportedTask(task.folder.name, list(dict.fromkeys(lacking)))
        task.require_complete()
        spec = self._sandbox_for(task)
        require(spec)
        if spec.kind == "bubblewrap" and not all(map(is_root, task.users)) and not has_users():
            raise UnsupportedTask(task.folder.name, ["a user other than root (use podman, or run rollmill as root)"])
        return task, spec

    def preflight_task(self, task: Task) -> None:
        """Raise ConfigError if it could not be played. The driver calls this before a run."""
        folder, spec = self._read_task(task)
        self.note_needs(spec)
        self.first_sandbox = self.first_sandbox or spec
        self.task_folders.add(folder.folder)
        if spec.kind == "bubblewrap" and spec.network and self._network is None and not self._has_warned_of_network:
            self._has_warned_of_network = True
            log.warning(
                "tasks_share_the_nodes_network",
                advice="under bubblewrap, their servers can clash; set network to false or true, or use podman",
            )

    async def reset(self, *, seed: int | None = None, task: Task | None = None) -> Observation:
        """Start the task's container. Raises ConfigError or SetupFailed if that cannot be done."""
        await self.close()
        self._task, spec = self._read_task(task or {})
        self._step_rewards = []
        self._artifacts = {}
        self._clock = current_clock.get() or Clock()
        sandbox = await self._closing.enter_async_context(started(self._with_agents_mounts(spec)))
        if sandbox.image and not spec.directory:
            sandbox.directory = sandbox.image.directory or "/"
        self._workspace = TaskWorkspace(sandbox)
        self._verifier = Verifier(sandbox)
        with queueing():
            await self._start_container()
        self._start_agents_clock()
        start = self._start()
        return Observation(self._briefing(prompt_of(task)), metadata=start.metadata)

    async def _start_container(self) -> None:
        task = self._task
        workspace = self.task_workspace
        sandbox = workspace.sandbox
        await make_directory(sandbox)
        if task.environment.is_dir() and not task.has_dockerfile:
            await upload(sandbox, task.environment, sandbox.directory, user=ROOT_USER)
        await self._verifier.make_folders()
        await start_entrypoint(sandbox)
        await wait_until_healthy(sandbox, task.file.environment.healthcheck)
        await set_up_step(sandbox, self._step, self._setup_timeout)
        await self._verifier.note_processes()
        if DIFF in self._kept_paths and sandbox.directory == "/":
            raise SetupFailed("the artifact diff needs a working directory below /")
        self._diffs = await begin_diff(workspace) if DIFF in self._kept_paths else None

    @property
    def _step(self) -> Step:
        return self._task.steps[len(self._step_rewards)]

    def _briefing(self, prompt: str | None = None) -> dict[str, Any]:
        data: dict[str, Any] = {"goal": prompt or self._step.instruction, **self._start().data}
        if len(self._task.steps) > 1:
            data["step"] = f"{len(self._step_rewards) + 1} of {len(self._task.steps)}; finish ends this step"
        if skills := self._task.file.environment.skills_dir:
            data["skills"] = f"Each folder in {skills} has a SKILL.md, with instructions that you may use."
        return data

    def _start_agents_clock(self) -> None:
        self.task_workspace.sandbox.renew_allowance()
        self.user = self._step.agent_user
        allowed = self._step.agent_timeout or math.inf
        self._deadline = self._agents_time() + allowed
        # In an earlier step the policy is left to finish its turn, since it has the next step to play.
        is_last = self._step is self._task.steps[-1]
        self._clock.agent_deadline = now() + allowed if is_last else math.inf

    def _agents_time(self) -> float:
        """A clock that stands still while the episode queues."""
        return now() - self._clock.excluded

    def time_left(self) -> float:
        return self._deadline - self._agents_time()

    async def step(self, action: Any) -> Observation:
        if self._workspace is None:
            raise ConfigError("harbor needs a task: call reset(task={'folder': ...}) first")
        data: dict[str, Any] = {}
        if self.time_left() > 0:
            observation = await super().step(action)
            if observation.done or self.time_left() > 0:
                return observation
            data = observation.data
        data["error"] = f"Out of time: the task allows {self._step.agent_timeout:g} s"
        return await self._end_step(data, has_timed_out=True)

    async def execute(self, command: str) -> Observation:
        notes = current_notes.get()
        if command == SOLVE and notes and notes.is_oracle:
            return await self._solve()
        return await super().execute(command)

    async def _solve(self) -> Observation:
        sandbox = self.task_workspace.sandbox
        if self._step.solution is None:
            raise ConfigError(f"{self._task.folder} has no solution/solve.sh for the oracle to run")
        with queueing():
            await upload(sandbox, self._step.solution, "/solution", user=ROOT_USER)
            await sandbox.run(f"chmod +x {SOLVE}", user=ROOT_USER)
        variables = {"DEBIAN_FRONTEND": "noninteractive"} | resolved(self._task.file.solution.env, self._host_variables)
        timeout = min(self.time_left(), MAX_SOLUTION_S)
        with own_timeout(timeout):
            result = await sandbox.exec(
                SOLVE, timeout=timeout, max_output=self.max_output, variables=variables, user=self.user
            )
        observation = observation_of(SOLVE, result, timeout, self.task_workspace.shown)
        observation.metadata["oracle"] = True
        return observation

    async def finish(self, answer: str = "") -> Observation:  # type: ignore[override]
        return await self._end_step({"action": "finish", "answer": answer})

    async def score_cut_episode(self) -> Observation:
        """As in Harbor, the steps that are left are verified too, with nothing done in them."""
        while not (observation := await self._end_step({})).done:
            pass
        return observation

    async def _end_step(self, data: dict[str, Any], *, has_timed_out: bool = False) -> Observation:
        """Verify this step, and begin the next if there is one."""
        self._clock.agent_deadline = math.inf
        metadata: dict[str, Any] = {"agent_timeout": True} if has_timed_out else {}
        try:
            with queueing():  # the verifier and the set-up have timeouts of their own
                goes_on = await self._verify_step()
                if goes_on:
                    await self._set_up_later_step()
            if goes_on:
                self._start_agents_clock()
                return Observation(data | self._briefing(), metadata=metadata)
            metadata["rewards"] = rewards.over_steps(self._step_rewards, self._task.file.multi_step_reward_strategy)
            reward = rewards.total(metadata["rewards"], self._weights)
        except rewards.NoReward as error:
            reward = math.nan
            metadata["ungraded"] = str(error)
        if self._verifier.has_seen_forgery:
            metadata["reward_file_forged"] = True
        if len(self._task.steps) > 1:
            names = (step.name for step in self._task.steps)
            metadata["step_rewards"] = dict(zip(names, self._step_rewards, strict=False))
        return Observation(data, reward, done=True, truncated=has_timed_out, metadata=metadata)

    async def _verify_step(self) -> bool:
        """Returns whether another step follows. Raises NoReward."""
        step = self._step
        await self._close_shell()
        paths = [*step.artifacts, "/logs/artifacts", *self._kept_paths]
        kept = await collect(self.task_workspace, self._diffs, paths, ROOT_USER)
        try:
            earned = await self._verifier.verify(step, resolved(step.verifier_variables, self._host_variables))
        finally:
            kept["verifier.txt"] = self._verifier.output
            prefix = f"{step.name}:" if step.name else ""
            self._artifacts |= {name if name == DIFF else prefix + name: data for name, data in kept.items()}
        self._step_rewards.append(earned)
        is_enough = all(earned.get(name, -math.inf) >= least for name, least in step.min_rewards.items())
        return is_enough and step is not self._task.steps[-1]

    async def _set_up_later_step(self) -> None:
        """It may fail by the task's fault, or by what the agent did before. Raises NoReward then."""
        try:
            await self._verifier.hide()
            await set_up_step(self.task_workspace.sandbox, self._step, self._setup_timeout)
        except (SetupFailed, CommandFailed) as error:
            raise rewards.NoReward(f'the step "{self._step.name}" could not begin: {error}') from None

    async def collect_artifacts(self) -> Artifacts:
        return self._artifacts


def _require_mapping(setting: str, mapping: object, kind: Any, values: str) -> None:
    is_valid = isinstance(mapping, dict) and all(isinstance(value, kind) for value in mapping.values())
    if mapping is not None and not is_valid:
        raise ConfigError(f"{setting} must map names to {values}, not {mapping!r:.80}")


class HarborEnvironment(BlockingForm, ScoresCutEpisodes):
    """The blocking form of `AsyncHarborEnvironment`, for the user's own process. It takes that class's docstring."""

    _wiring = Wiring(AsyncHarborEnvironment, node_settings=("mounts",))
    _inner: AsyncHarborEnvironment

    def score_cut_episode(self) -> Observation:
        return run_blocking(lambda _: self._inner.score_cut_episode())
