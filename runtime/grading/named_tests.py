"""The `tests` grader: the agent's diff, in a new workspace with the hidden tests."""

import contextlib
import json
import posixpath
import shlex
from dataclasses import dataclass
from typing import Any

from rollmill.core.errors import ConfigError
from rollmill.core.execution.run_context import queueing
from rollmill.core.logging import log
from rollmill.environments.blocking import async_form_of
from rollmill.environments.outcomes import Flag
from rollmill.environments.sandbox.contract import CommandFailed, FileRefused
from rollmill.environments.sandbox.spec import require_positive
from rollmill.environments.terminal.diffs import DIFF, Diffs, changes_in
from rollmill.environments.terminal.environment import AsyncTerminalEnvironment
from rollmill.environments.terminal.recipe import Recipe, text_field
from rollmill.environments.terminal.workspace import SetupFailed, TaskWorkspace, opened
from rollmill.environments.values import Task
from rollmill.runtime.grading.first_failures import FirstFailures
from rollmill.runtime.grading.grader import BuiltInGrader, GradingFailed, NothingToGradeBy
from rollmill.runtime.grading.hidden_suite import XFAILED, HiddenSuite, SuiteFault, SuiteReport
from rollmill.runtime.grading.protected_paths import SHARED_SETTINGS, ProtectedPaths, pytests_part
from rollmill.runtime.grading.task_trials import TaskTrials
from rollmill.runtime.rollouts import Rollout

FAILURES = "tests.json"
"""The artifact that lists the named tests which did not pass."""
LEFT_OUT = "tests-left-out.txt"
_ANY_PYTHON = '"$(command -v python || echo python3)"'


@dataclass(frozen=True, slots=True)
class _Control:
    """What the suite does without the agent's work."""

    report: SuiteReport
    is_of_solution: bool
    """Whether the task's own solution was applied, or else nothing."""


class NamedTests(BuiltInGrader):
    """1 if all of the task's fail_to_pass and pass_to_pass tests pass.

    Only the diff is taken from the episode, so nothing else that the agent changed can reach the tests.
    """

    checks_correctness = True
    reads_diff = True

    def __init__(self, timeout: float = 900, python: str | None = None, arguments: list[str] | None = None) -> None:
        require_positive(timeout=timeout)
        if isinstance(arguments, str):
            raise ConfigError("arguments must be a list")
        self._timeout = timeout
        self._python = python or _ANY_PYTHON
        self._arguments = [str(argument) for argument in arguments or ()]
        self._controls: TaskTrials[_Control] = TaskTrials()
        self._first_failures = FirstFailures()

    def check_compatible(self, environment: Any) -> None:
        if not isinstance(async_form_of(environment), AsyncTerminalEnvironment):
            raise ConfigError('the grader "tests" needs the environment terminal')

    async def grade(self, episode: Rollout, task: Task, environment: Any) -> float:
        """Raises SuiteFault if the tests cannot judge. What the agent's work causes scores 0."""
        suite = HiddenSuite(task)
        recipe = environment.recipe.for_task(task).as_played(episode.infos[0])
        if DIFF not in episode.artifacts and Flag.ARTIFACT_DROPPED not in episode.flags:
            raise NothingToGradeBy("the episode has no stored diff")
        try:
            with queueing():  # the set-up and the tests have timeouts of their own
                report = await self._test(recipe, suite, episode.artifacts.get(DIFF))
                failures = report.failures
                if failures:
                    _require_fair(report, await self._control(recipe, task), suite)
                elif report.xfailed:
                    failures = _marked_by_the_agent(report, await self._control(recipe, task))
        except SetupFailed as error:  # it worked before the episode, so it may well work again
            raise GradingFailed(f"in the tests' workspace, {error}") from None

        episode.artifacts[FAILURES] = json.dumps(failures, indent=1).encode()
        if not failures:
            self._first_failures.end()
            return 1.0
        if left_out := _left_out(episode.artifacts.get(DIFF, b""), suite):
            episode.artifacts[LEFT_OUT] = "\n".join(left_out).encode()
        log.info("tests_failed", count=len(failures), output=report.output)
        self._first_failures.add(report.output)
        return 0.0

    async def _test(self, recipe: Recipe, suite: HiddenSuite, diff: bytes | None) -> SuiteReport:
        if diff is None:
            reason = "the agent left a diff that was too large, or broke what takes it"
            return SuiteReport(reason, dict.fromkeys(suite.names, "no diff"), has_finished=True)
        async with opened(recipe) as workspace:
            diffs = await Diffs.open(workspace.sandbox)
            await suite.install(workspace, diffs)
            await _apply(workspace, diffs, diff, ProtectedPaths(suite.hidden_paths, suite.test_files))
            return await suite.run(workspace, self._python, self._arguments, self._timeout)

    async def _control(self, recipe: Recipe, task: Task) -> _Control:
        """Each actor runs it once for a task, when an episode first fails."""

        async def run() -> _Control:
            diff = await self._diff_of_solution(recipe, task)
            report = await self._test(recipe, HiddenSuite(task), diff or b"")
            return _Control(report, is_of_solution=diff is not None)

        return await self._controls.result_for([task, recipe.commit], run)

    async def _diff_of_solution(self, recipe: Recipe, task: Task) -> bytes | None:
        """None if the task has none that runs."""
        script = text_field(task, "solution")
        patch = text_field(task, "patch")
        if not (script or patch):
            return None
        async with opened(recipe) as workspace:
            diffs = await Diffs.open(workspace.sandbox)
            await diffs.mark_baseline()
            try:
                if patch and not script:
                    await diffs.apply(patch.encode(errors="replace"))
                elif (outcome := await workspace.run_script(script or "", self._timeout)).exit_code != 0:
                    raise CommandFailed(outcome.last_output())
                return await diffs.take()
            except CommandFailed as error:
                log.warning("solution_failed", cause=str(error), effect="its task's tests are not tried on it")
                return None


async def _apply(workspace: TaskWorkspace, diffs: Diffs, diff: bytes, protected: ProtectedPaths) -> None:
    changes = [change for change in changes_in(diff) if not protected.covers(change)]
    settings = {change.path for change in changes if posixpath.basename(change.path) in SHARED_SETTINGS}
    originals = {path: await _content(workspace, path) for path in settings}
    try:
        await diffs.apply(b"".join(change.patch for change in changes))
    except CommandFailed as error:
        raise SuiteFault(f"the diff does not apply, as when setup makes other files each time: {error}") from None

    sandbox = workspace.sandbox
    for path, original in originals.items():
        if pytests_part(path, await _content(workspace, path)) != pytests_part(path, original):
            await sandbox.run(shlex.join(["rm", "-rf", "--", posixpath.join(sandbox.directory, path)]))
            if original is not None:
                await sandbox.write(path, original)


def _left_out(diff: bytes, suite: HiddenSuite) -> list[str]:
    protected = ProtectedPaths(suite.hidden_paths, suite.test_files)
    return [change.path for change in changes_in(diff) if protected.covers(change)]


async def _content(workspace: TaskWorkspace, path: str) -> bytes | None:
    with contextlib.suppress(FileRefused):
        return await workspace.sandbox.read(path)
    return None


def _require_fair(report: SuiteReport, control: _Control, suite: HiddenSuite) -> None:
    """Raise SuiteFault unless the failures can be laid to the agent's work."""
    without_agent = control.report
    if control.is_of_solution:
        if without_agent.failures:
            raise SuiteFault(f"the tests refuse the task's own solution: {_first_failure(without_agent)}")
        return

    if not without_agent.has_finished:
        if report.has_finished:  # so the suite can run, and the bug itself stopped it before
            return
        what = "time out" if without_agent.has_timed_out else "cannot start"
        raise SuiteFault(f"the tests {what}, even without the agent's work: {without_agent.output}")
    for name in report.failures:
        if name in without_agent.unknown_names and (name in report.unknown_names or not report.has_finished):
            raise SuiteFault(f'there is no test "{name}"')
        if name in suite.pass_to_pass and name in without_agent.failures:
            raise SuiteFault(f'"{name}" is in pass_to_pass, but does not pass before: {without_agent.output}')


def _marked_by_the_agent(report: SuiteReport, control: _Control) -> dict[str, str]:
    """The expected failures that are not expected without the agent's work. Raises SuiteFault if that is unknown."""
    new = sorted(report.xfailed - control.report.xfailed)
    if new and not control.report.is_all_collected:
        raise SuiteFault(f'"{new[0]}" failed under an xfail mark, and only a solution could show whose mark that is')
    return dict.fromkeys(new, XFAILED)


def _first_failure(report: SuiteReport) -> str:
    name, outcome = next(iter(report.failures.items()))
    return f'"{name}": {outcome}. {report.output}'
