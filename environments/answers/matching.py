"""Whether an answer is the expected one."""

import math
import re
import unicodedata
from decimal import Decimal
from typing import Any

from rollmill.core.errors import ConfigError, suggest
from rollmill.environments.answers.extraction import Answer, Extractor, marked_answer
from rollmill.environments.answers.letters import chosen_letter, only_letter
from rollmill.environments.answers.numbers import (
    is_bare_number,
    is_hedged,
    is_miscalculated,
    last_number,
    marked_number,
    number_in_bold,
    only_number,
)

KINDS = ("exact", "contains", "regex", "numeric", "choice")
_EXTRACTED_BY_DEFAULT = ("numeric", "choice")
_STATED_ANSWER = re.compile(r"\banswer is ([^\n]{1,100})\s*\Z", re.IGNORECASE)


def require_known(kind: str, kinds: tuple[str, ...]) -> None:
    if kind not in kinds:
        raise ConfigError(f'unknown match "{kind}". {suggest(str(kind), kinds)}')


class Matcher:
    """One way to compare answers, for the `question` environment and the answer graders. `kind` is one of KINDS.

    Building it raises ConfigError.
    """

    def __init__(
        self, kind: str = "exact", ignore_case: bool = False, tolerance: float = 0.0, extract: str | None = None
    ) -> None:
        require_known(kind, KINDS)
        if extract is None:
            extract = "auto" if kind in _EXTRACTED_BY_DEFAULT else "none"
        self._kind = kind
        self._ignore_case = ignore_case
        self._tolerance = tolerance
        self._is_auto = extract == "auto"
        self._extractor = Extractor(extract)
        self.takes_plain_answers = kind != "regex" and not self._extractor.needs_a_pattern
        """Whether a reply that is just the expected answer should match."""

    def answer_in(self, reply: str | None, *, is_cut: bool = False) -> Answer | None:
        """What the reply offers as its answer, if anything. `is_cut` says that `max_tokens` ended it."""
        answer = None if reply is None else self._extractor.answer_in(reply, is_cut=is_cut)
        if answer is None or answer.is_marked or not is_cut:
            return answer
        # Wherever unfinished working stops, its last number or letter is not yet an answer.
        if self._kind == "numeric":
            return answer if is_bare_number(answer.text) else None
        if self._kind == "choice":
            return answer if only_letter(answer.text) else None
        return answer

    def matches(self, reply: str | None, expected: object, *, is_cut: bool = False) -> bool:
        """A list accepts any of its items. Raises ValueError if `expected` gives nothing to judge by.

        It does so even for no reply, so that a faulty task is ungraded whatever the policy did.
        """
        answer = self.answer_in(reply, is_cut=is_cut)
        # Every option is tried, even after a match, so that a faulty one always raises.
        verdicts = [self._matches(answer or Answer(""), text) for text in expected_texts(expected)]
        return answer is not None and any(verdicts)

    def _matches(self, answer: Answer, expected: str) -> bool:
        if self._kind == "exact":
            return self._matches_text(answer, expected)
        if not expected.strip():
            raise ValueError("the expected answer is empty")
        if self._kind == "numeric":
            return self._matches_number(answer, expected)
        if self._kind == "choice":
            return _expected_letter(expected) == chosen_letter(answer.text, is_marked=answer.is_marked)
        if self._kind == "regex":
            return self._matches_pattern(answer.text, expected)
        return self._normalized(expected) in self._normalized(answer.text)

    def _matches_text(self, answer: Answer, expected: str) -> bool:
        given = self._normalized(answer.text)
        wanted = self._normalized(expected)
        ends_a_sentence = self._is_auto and answer.is_marked and given == f"{wanted}."
        return given == wanted or ends_a_sentence

    def _matches_number(self, answer: Answer, expected: str) -> bool:
        wanted = _expected_number(expected)
        given = self._number_in(answer)
        if given is None or is_hedged(answer.text, given) or is_miscalculated(answer.text, given):
            return False
        if given == wanted:
            return True
        if given == given.to_integral_value() and wanted == wanted.to_integral_value():
            return abs(given - wanted) <= self._tolerance  # a float could not tell large integers apart
        return math.isclose(given, wanted, rel_tol=1e-12, abs_tol=self._tolerance * (1 + 1e-9))

    def _number_in(self, answer: Answer) -> Decimal | None:
        if answer.is_marked:
            return marked_number(answer.text)
        in_bold = number_in_bold(answer.text) if self._is_auto else None
        return last_number(answer.text) if in_bold is None else in_bold

    def _matches_pattern(self, answer: str, pattern: str) -> bool:
        flags = re.IGNORECASE if self._ignore_case else re.NOFLAG
        try:
            return re.search(pattern, answer.strip(), flags) is not None
        except re.error as error:
            raise ValueError(f"{pattern!r:.80} is not a regular expression: {error}") from None

    def _normalized(self, text: str) -> str:
        text = text.replace("\r\n", "\n")
        text = unicodedata.normalize("NFC", text).strip()
        return text.casefold() if self._ignore_case else text


def expected_texts(expected: object) -> list[str]:
    """Each text that a task's answer accepts. Raises ValueError unless it is text, a number or a list of those."""
    options: list[Any] = expected if isinstance(expected, list) else [expected]
    if not options or not all(isinstance(option, str | int | float) for option in options):
        raise ValueError(f"the expected answer must be text, a number or a list of those, not {expected!r:.80}")
    return [spelling for option in options for spelling in _spellings(option)]


def _spellings(expected: str | float) -> list[str]:
    if isinstance(expected, bool):
        return [str(expected), str(expected).lower()]
    if isinstance(expected, float) and expected.is_integer():
        # pandas writes a column of whole numbers as floats if it has a gap.
        return [str(expected), str(int(expected))]
    if isinstance(expected, float) and "e" in str(expected):  # Python prints 0.00001 as 1e-05
        return [str(expected), format(Decimal(str(expected)), "f")]
    return [str(expected)]


def _expected_number(expected: str) -> Decimal:
    """The expected answer may be a worked solution that marks its result. Raises ValueError unless that is a number."""
    result = marked_answer(expected)
    if result is None:
        stated = _STATED_ANSWER.search(expected)
        result = stated[1] if stated else expected
    number = only_number(result)
    if number is not None:
        return number
    if not re.search(r"\d", result):
        raise ValueError(f"the expected answer {result!r:.80} holds no number")
    raise ValueError(f"the expected answer {result!r:.80} is not one plain number; for formulas, use the math grader")


def _expected_letter(expected: str) -> str:
    letter = chosen_letter(marked_answer(expected) or expected, is_marked=False)
    if letter:
        return letter
    advice = "; a position could count from 0 or from 1, so give the letter" if expected.strip().isdecimal() else ""
    raise ValueError(f"the expected answer {expected!r:.80} is not the letter of an option{advice}")
