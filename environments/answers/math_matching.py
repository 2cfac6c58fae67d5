"""Whether an answer is mathematically equal to the expected one."""

import functools
import importlib.util
import math
import os
from concurrent.futures import Future

from rollmill.core.errors import ConfigError
from rollmill.core.execution.background_loop import in_background
from rollmill.environments.answers.extraction import Answer, Extractor, marked_answer
from rollmill.environments.answers.matching import expected_texts
from rollmill.environments.answers.math_copies import is_copy
from rollmill.environments.answers.math_literals import is_literal, matches_literal
from rollmill.environments.answers.math_pool import MathPool
from rollmill.environments.answers.math_reading import expected_formula, given_formula, without_unit_letter
from rollmill.environments.answers.numbers import is_bare_number
from rollmill.environments.sandbox.python_programs import python_sandbox

MAX_ANSWER_CHARACTERS = 2000


class MathMatcher:
    """Compares by math-verify, which runs in a sandbox. Building it raises ConfigError if either is missing."""

    def __init__(self, extract: str | None = None, timeout: float = 5.0, sandbox: str = "bubblewrap") -> None:
        if not 0 < timeout < math.inf:
            raise ConfigError(f"timeout must be a positive number of seconds, not {timeout}")
        self._extractor = Extractor("auto" if extract is None else extract)
        self.takes_plain_answers = not self._extractor.needs_a_pattern
        self._timeout = timeout
        self._pool = _pool_for(sandbox, os.getpid())

    def answer_in(self, reply: str | None, *, is_cut: bool = False) -> Answer | None:
        """As `Matcher.answer_in`."""
        answer = None if reply is None else self._extractor.answer_in(reply, is_cut=is_cut)
        if answer and is_cut and not answer.is_marked and not is_bare_number(answer.text):
            return None
        return answer

    def submit(
        self, reply: str | None, expected: object, *, is_cut: bool = False, problem: object = None
    ) -> Future[bool]:
        """Whether the reply matches. This or its result raises ValueError if `expected` gives nothing to judge by."""
        answer = self.answer_in(reply, is_cut=is_cut)
        options = [_result_of(text) for text in expected_texts(expected)]
        problem_text = problem if isinstance(problem, str) else ""
        return in_background(self._matches_any(answer, _formula_of(answer), options, problem_text))

    async def _matches_any(self, answer: Answer | None, given: str | None, options: list[str], problem: str) -> bool:
        verdicts = [await self._matches(answer, given, option, problem) for option in options]
        return any(verdicts)

    async def _matches(self, answer: Answer | None, given: str | None, expected: str, problem: str) -> bool:
        if is_literal(expected):
            return answer is not None and matches_literal(answer.text[-MAX_ANSWER_CHARACTERS:], expected)
        wanted = expected_formula(expected)
        if wanted is None:
            raise ValueError(f"math cannot read the expected answer {expected!r:.80} as one formula")
        if given is None or is_copy(given, wanted, problem):
            return await self._pool.compare(wanted, None, self._timeout)
        wanted_amount = without_unit_letter(wanted, other=given)
        given_amount = without_unit_letter(given, other=wanted)
        return await self._pool.compare(wanted_amount, given_amount, self._timeout)


@functools.cache
def _pool_for(sandbox_kind: str, pid: int) -> MathPool:
    """One for each process. math-verify is only looked for here, since importing it takes a second."""
    package = importlib.util.find_spec("math_verify")
    if package is None or package.origin is None:
        raise ConfigError("math needs the package math-verify. Install it with: pip install math-verify")
    return MathPool(python_sandbox(sandbox_kind, os.path.realpath(package.origin)))


def _result_of(expected: str) -> str:
    """It may be a worked solution that marks its result."""
    if not expected.strip():
        raise ValueError("the expected answer is empty")
    return marked_answer(expected) or expected


def _formula_of(answer: Answer | None) -> str | None:
    """What another `extract` than `auto` gives may still hold a box."""
    if answer is None:
        return None
    text = answer.text[-MAX_ANSWER_CHARACTERS:]
    marked = marked_answer(text)
    return given_formula(marked or text, is_marked=answer.is_marked or marked is not None)
