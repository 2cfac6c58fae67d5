"""Tries a checker on its task's own `solution`. A checker that refuses that says nothing by refusing the agent."""

from dataclasses import replace

from rollmill.core.logging import log
from rollmill.environments.answers.code_blocks import code_in
from rollmill.environments.answers.extraction import reference_answer
from rollmill.environments.files import FileEnvironment
from rollmill.environments.sandbox.results import MAX_SHOWN_CHARACTERS, ExecResult
from rollmill.environments.shell.environment import AsyncCLIEnvironment
from rollmill.environments.terminal.environment import AsyncTerminalEnvironment
from rollmill.environments.terminal.workspace import opened
from rollmill.runtime.grading.checker import Checker, Work
from rollmill.runtime.grading.task_trials import TaskTrials


class SolutionTrials:
    """One `command` grader's trials in one actor. A task is tried once, when an episode first fails its check."""

    def __init__(self) -> None:
        self._refusals: TaskTrials[str | None] = TaskTrials()
        self._has_warned = False

    async def require_accepted(self, checker: Checker, environment: object) -> None:
        """Raises RuntimeError if the task has a solution, and the checker refuses it."""
        solution = checker.task.get("solution")
        if not isinstance(solution, str) or not solution.strip():
            return
        refusal = await self._refusals.result_for(
            checker.task, lambda: self._refusal_of(solution, checker, environment)
        )
        if refusal:
            raise RuntimeError(f"the checker refuses the task's own solution: {refusal}")

    async def _refusal_of(self, solution: str, checker: Checker, environment: object) -> str | None:
        """What the checker said, if it refused the solution."""
        result = await self._check(solution, checker, environment)
        if result is None or checker.has_passed(result):
            return None
        return "it timed out" if result.exit_code is None else result.last_output()

    async def _check(self, solution: str, checker: Checker, environment: object) -> ExecResult | None:
        """None if the solution cannot be tried."""
        if checker.code_path:
            return await checker.run(Work(None, solution, code_in(solution, checker.code_path)))
        if type(environment) is AsyncTerminalEnvironment:
            return await self._check_in_terminal(solution, checker, environment)
        # Not a subclass, which may set up more than the folder and the task's files.
        if type(environment) is not AsyncCLIEnvironment and type(environment) is not FileEnvironment:
            return None

        folder = environment.workspace_template.folder
        shell = AsyncCLIEnvironment(folder, False, checker.timeout, sandbox="none", isolate=True)
        shell.sandbox = checker.sandbox  # before any command runs
        try:
            await shell.reset(task=checker.task)
            outcome = (await shell.execute(solution)).data
            if outcome["success"]:
                answer = reference_answer(checker.task) or outcome["stdout"].strip()
                return await checker.run(Work(shell.workspace, answer))
        finally:
            await shell.close()
        self._warn_once(outcome.get("error") or outcome["stderr"][-MAX_SHOWN_CHARACTERS:])
        return None

    async def _check_in_terminal(
        self, solution: str, checker: Checker, environment: AsyncTerminalEnvironment
    ) -> ExecResult | None:
        async with opened(environment.recipe.for_task(checker.task)) as workspace:
            outcome = await workspace.run_script(solution, environment.timeout)
            if outcome.exit_code == 0:
                answer = reference_answer(checker.task) or outcome.stdout.text().strip()
                return await replace(checker, terminal=workspace).run(Work(None, answer))
        self._warn_once(outcome.last_output())
        return None

    def _warn_once(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning("solution_failed", cause=cause, effect="its task's checker is not tried on it")
