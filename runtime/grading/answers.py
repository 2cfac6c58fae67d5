"""Graders that compare text with what is expected: the final answer, or a file's content."""

import asyncio
import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from rollmill.core.errors import ConfigError
from rollmill.core.execution.run_context import queueing
from rollmill.core.text import decode
from rollmill.environments.answers.matching import Matcher
from rollmill.environments.answers.math_matching import MathMatcher
from rollmill.environments.blocking import has_attribute
from rollmill.environments.outcomes import Flag
from rollmill.environments.question import answer_in, question_in
from rollmill.environments.sandbox.contract import FileRefused
from rollmill.environments.sandbox.workspace import MOUNT
from rollmill.environments.terminal.actions import terminal_of
from rollmill.environments.terminal.workspace import TaskWorkspace
from rollmill.environments.values import Task
from rollmill.policies.transcript import AGENTS_ANSWER, deciding_call
from rollmill.runtime.grading.grader import BuiltInGrader, Grader, NothingToGradeBy
from rollmill.runtime.rollouts import Rollout

MAX_FILE_BYTES = 16 * 2**20


def final_answer(episode: Rollout) -> str | None:
    """None if the episode was cut short, or did not end on an answer."""
    if AGENTS_ANSWER in episode.artifacts:
        return episode.artifacts[AGENTS_ANSWER].decode(errors="replace")
    if not episode.terminated or not episode.actions:
        return None
    return answer_in(episode.actions[-1])


def _is_last_reply_cut(episode: Rollout) -> bool:
    return bool(episode.calls) and Flag.CUT_GENERATION in episode.calls[deciding_call(episode.calls)]["flags"]


def graded_answer(graders: Iterable[Grader], episode: Rollout, environment: object) -> str | None:
    """For the `answer` column: what the first answer grader extracts, or else what the environment or policy gave."""
    for grader in graders:
        if isinstance(grader.built_in, Exact | Math):
            answer = grader.built_in.matcher.answer_in(final_answer(episode), is_cut=_is_last_reply_cut(episode))
            return answer.text if answer else None
        if grader.built_in and (text := grader.built_in.graded_answer(episode, environment)) is not None:
            return text
    return final_answer(episode) if episode.answer is None else episode.answer


@contextlib.contextmanager
def _blaming_the_task() -> Iterator[None]:
    """A matcher raises ValueError only for an expected answer that it cannot use."""
    try:
        yield
    except ValueError as error:
        raise NothingToGradeBy(str(error)) from None


class _Expecting(BuiltInGrader):
    """Grades against the `expected` setting, or else against the task's `field`."""

    checks_correctness = True

    def __init__(self, expected: Any, field: str) -> None:
        self._expected = expected
        self._field = field
        self.expects_the_tasks_answer = expected is None and field == "answer"

    def _expected_in(self, task: Task) -> object:
        """Raises ValueError if nothing is expected."""
        expected = task.get(self._field) if self._expected is None else self._expected
        if expected is None:
            raise ValueError(f'the task has no "{self._field}"')
        return expected


class _Comparison(_Expecting):
    """Grades by a `Matcher`, whose ValueError for a faulty task leaves the episode ungraded."""

    def __init__(self, matcher: Matcher, expected: Any, field: str) -> None:
        super().__init__(expected, field)
        self.matcher = matcher
        if expected is not None:
            try:
                matcher.matches(None, expected)
            except ValueError as error:
                raise ConfigError(str(error)) from None


class Exact(_Comparison):
    """1 if the final answer is the expected one."""

    inline = True
    _kind = "exact"

    def __init__(
        self,
        expected: Any = None,
        field: str = "answer",
        ignore_case: bool = False,
        tolerance: float = 0.0,
        extract: str | None = None,
    ) -> None:
        super().__init__(Matcher(self._kind, ignore_case, tolerance, extract), expected, field)

    def grade(self, episode: Rollout, task: Task) -> float:
        is_cut = _is_last_reply_cut(episode)
        with _blaming_the_task():
            return float(self.matcher.matches(final_answer(episode), self._expected_in(task), is_cut=is_cut))


class Contains(Exact):
    """1 if the final answer contains the expected text."""

    _kind = "contains"


class Regex(Exact):
    """1 if the expected pattern is found in the final answer."""

    _kind = "regex"


class Numeric(Exact):
    """1 if the final answer's number is the expected one, within `tolerance`."""

    _kind = "numeric"


class Choice(Exact):
    """1 if the final answer picks the expected option of a multiple-choice question, by its letter."""

    _kind = "choice"

    def __init__(self, expected: Any = None, field: str = "answer", extract: str | None = None) -> None:
        super().__init__(expected, field, extract=extract)


class Math(_Expecting):
    """1 if the final answer is mathematically equal to the expected one. One too slow to compare scores 0."""

    def __init__(
        self,
        expected: Any = None,
        field: str = "answer",
        extract: str | None = None,
        timeout: float = 5,
        sandbox: str = "bubblewrap",
    ) -> None:
        super().__init__(expected, field)
        self.matcher = MathMatcher(extract, timeout, sandbox)

    async def grade(self, episode: Rollout, task: Task) -> float:
        is_cut = _is_last_reply_cut(episode)
        reply = final_answer(episode)
        problem = question_in(task.get("prompt"))
        # A comparison has a limit of its own, and the wait for it is not this episode's doing.
        with _blaming_the_task(), queueing():
            comparison = self.matcher.submit(reply, self._expected_in(task), is_cut=is_cut, problem=problem)
            return float(await asyncio.wrap_future(comparison))


class FileContent(_Comparison):
    """1 if a file in the workspace matches. One that is missing, too large or not text scores 0."""

    def __init__(
        self,
        path: str | None = None,
        match: str = "exact",
        expected: Any = None,
        field: str = "answer",
        ignore_case: bool = False,
        tolerance: float = 0.0,
    ) -> None:
        super().__init__(Matcher(match, ignore_case, tolerance, extract="none"), expected, field)
        self._path = path

    def check_compatible(self, environment: Any) -> None:
        super().check_compatible(environment)
        if not (terminal_of(environment) or has_attribute(environment, "workspace")):
            raise ConfigError('the grader "file" needs an environment that has a workspace')

    async def grade(self, episode: Rollout, task: Task, environment: Any) -> float:
        name = self._path or task.get("path")
        if not name:
            raise NothingToGradeBy('neither the grader nor the task has a "path"')
        if terminal := terminal_of(environment):
            workspace = terminal.task_workspace
            text = await workspace.from_any_loop(_text_in_sandbox(workspace, name))
        else:
            text = await asyncio.to_thread(_text_in, environment.workspace, name)
        with _blaming_the_task():
            return float(await asyncio.to_thread(self.matcher.matches, text, self._expected_in(task)))


async def _text_in_sandbox(workspace: TaskWorkspace, name: str) -> str | None:
    try:
        raw = await workspace.sandbox.read(workspace.real(name))
    except FileRefused:
        return None
    return await asyncio.to_thread(decode, raw) if len(raw) <= MAX_FILE_BYTES else None


def _text_in(workspace: Path, name: str) -> str | None:
    path = Path(os.path.realpath(workspace / name.removeprefix(f"{MOUNT}/")))
    # A link that the agent planted is followed here with the actor's rights, so it could point at the answers.
    if not path.is_relative_to(workspace):
        return None
    is_readable = os.path.isfile(path) and os.access(path, os.R_OK)
    if not is_readable or path.stat().st_size > MAX_FILE_BYTES:
        return None
    return decode(path.read_bytes())
