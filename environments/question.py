"""The `question` environment: one prompt, one answer."""

import math
from typing import Any, TypeGuard

from rollmill.core.errors import ConfigError
from rollmill.core.execution.run_context import current_run, queueing
from rollmill.environments.actions import as_action
from rollmill.environments.answers.matching import KINDS, Matcher, require_known
from rollmill.environments.answers.math_matching import MathMatcher
from rollmill.environments.answers.notes import AnswerNotes, current_notes
from rollmill.environments.base import Environment
from rollmill.environments.values import Action, Observation, Task


class QuestionEnvironment(Environment):
    """The reward is 1 if the reply matches the task's `answer`. A run's graders take the place of that by default."""

    name = "question"
    instructions = ""

    def __init__(
        self, match: str = "auto", ignore_case: bool = False, tolerance: float = 0.0, extract: str | None = None
    ) -> None:
        require_known(match, ("auto", "none", "math", *KINDS))
        if match == "auto":
            run = current_run.get()
            match = "none" if run and run.has_graders else "exact"
        if match == "none" and (ignore_case or tolerance):
            raise ConfigError("ignore_case and tolerance would do nothing here; set them on the grader, or set match")
        if match == "none" and extract is not None:
            raise ConfigError("extract would do nothing here; set it on the grader, or set match")
        if match == "math" and (ignore_case or tolerance):
            raise ConfigError("ignore_case and tolerance do not apply to match: math")

        self.matcher: Matcher | MathMatcher | None = None
        if match == "math":
            self.matcher = MathMatcher(extract)
        elif match != "none":
            self.matcher = Matcher(match, ignore_case, tolerance, extract)
        self._expected: object = None
        self._question: object = None
        if type(self) is QuestionEnvironment:  # a subclass makes its own promises
            self.inline = match != "math"
            self.reusable = True
            self.uses_global_random = False

    def preflight_task(self, task: Task) -> None:
        if task.get("prompt") is None:
            raise ConfigError('the "question" environment needs a task with a "prompt"')

    def reset(self, *, seed: int | None = None, task: Task | None = None) -> Observation:
        task = task or {}
        self.preflight_task(task)
        self._expected = task.get("answer")
        self._question = question_in(task["prompt"])
        return Observation(self._question)

    def step(self, action: Any) -> Observation:
        if self.matcher is None:
            return Observation("", 0.0, done=True)
        reply = answer_in(action) or ""
        notes = current_notes.get() or AnswerNotes()
        answer = self.matcher.answer_in(reply, is_cut=notes.is_reply_cut)
        notes.answer = answer.text if answer else None
        try:
            if isinstance(self.matcher, MathMatcher):
                verdict = self.matcher.submit(reply, self._expected, is_cut=notes.is_reply_cut, problem=self._question)
                with queueing():
                    is_correct = verdict.result()
            else:
                is_correct = self.matcher.matches(reply, self._expected, is_cut=notes.is_reply_cut)
        except ValueError as error:  # a reward of NaN leaves the episode ungraded
            return Observation("", math.nan, done=True, metadata={"ungraded": str(error)})
        return Observation("", float(is_correct), done=True)


def question_in(prompt: object) -> object:
    """The text of the last message of a prompt that is a conversation, or else the prompt itself."""
    if not isinstance(prompt, list) or not prompt:
        return prompt
    last = prompt[-1]
    if not isinstance(last, dict) or not ("content" in last or "role" in last):
        return prompt
    content = last.get("content")
    if is_content_parts(content):
        return "\n".join(part["text"] for part in content if isinstance(part.get("text"), str))
    return "" if content is None else content


def is_content_parts(content: object) -> TypeGuard[list[dict[str, Any]]]:
    """Whether a message's content is a list of typed parts, such as texts and images."""
    if not isinstance(content, list) or not content:
        return False
    return all(isinstance(part, dict) and isinstance(part.get("type"), str) for part in content)


def answer_in(action: object) -> str | None:
    """The answer that an episode's last action gave: `finish`'s, or the action itself where that is plain."""
    if isinstance(action, dict):
        action = as_action(action)
    if action is None:
        return None
    if not isinstance(action, Action):
        return str(action)
    if str(action.name).lower() != "finish":
        return None
    parameters = action.parameters or {}
    return str(parameters.get("answer", ""))
