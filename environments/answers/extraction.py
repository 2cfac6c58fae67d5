"""Finds the answer in a reply: the `extract` setting."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from rollmill.core.errors import ConfigError
from rollmill.environments.answers.hedges import guesses_below
from rollmill.environments.values import Task

MAX_CHARACTERS_SEARCHED = 20_000
"""How much of the end of a reply `auto` searches."""

_BOX_OR_BRACE = re.compile(r"\\(?:boxed|fbox)\s{0,3}\{|\\.|[{}]", re.DOTALL)
_BOX_WITHOUT_BRACES = re.compile(r"\\boxed +([^\s{$][^\s$]*)")
_ANSWER_TAG = re.compile(r"<answer>((?:(?!</?answer>).)*)</answer>", re.DOTALL | re.IGNORECASE)
_ANSWER_LABEL = re.compile(
    r"""
    (?: ^[ \t#>*_-]{0,8}(?:the\ )?(?:correct\ )? | (?<=[.!?])\ [*_]{0,2} | \bfinal\ | \bthe\ (?=answer\ is) )
    answer (?:\ is)? [*_]{0,2} \ ? : (?:\*\*|__)? \s* (?=(.+))
    """,
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
_GSM8K_MARK = re.compile(r"#### *(-?\$?[\d.,/]*\d)\s*\Z")
_OPENING = re.compile(r"\\(?:boxed|fbox)(?!\s*\{\s*\})|<answer>(?!\s*</)|\banswer(?: is)?[*_]{0,2} ?:", re.IGNORECASE)
_FINISHED_SENTENCES = re.compile(r".*[.!](?= )")
_WRAPPER = re.compile(
    r"(?:\*\*([^*]+)\*\*|`([^`]+)`|\${1,2}([^$]+)\${1,2}|\\\((.+)\\\)|\\(?:text|textbf|mathrm|mathbf)\{([^{}]+)\})\.?"
)


@dataclass(frozen=True, slots=True)
class Answer:
    """What a reply offers as its answer."""

    text: str
    is_marked: bool = False
    """Whether the reply set it apart, as with a box. Otherwise it is the whole reply."""


class Extractor:
    """One value of `extract`: `auto`, `none` or a regular expression. Building it raises ConfigError."""

    def __init__(self, setting: str) -> None:
        self._setting = setting
        self._pattern: re.Pattern[str] | None = None
        if setting in ("auto", "none"):
            return
        if not isinstance(setting, str) or re.fullmatch(r"\w*", setting):
            raise ConfigError(f'extract must be auto, none or a pattern such as "Result: (.*)", not "{setting}"')
        try:
            self._pattern = re.compile(setting)
        except re.error as error:
            raise ConfigError(f"extract is not a regular expression: {error}") from None

    @property
    def needs_a_pattern(self) -> bool:
        return self._pattern is not None

    def answer_in(self, reply: str, *, is_cut: bool = False) -> Answer | None:
        """None if a pattern has no match in the reply, or if `max_tokens` cut the reply in its last mark."""
        if self._pattern:
            return _last_match(self._pattern, reply, is_cut)
        mark = _last_mark(reply) if self._setting == "auto" else None
        if mark is None:
            return Answer(reply)
        text = _finished_part(mark, reply) if is_cut else mark.text
        return None if text is None else Answer(_unwrapped(text), is_marked=True)


def _last_match(pattern: re.Pattern[str], reply: str, is_cut: bool) -> Answer | None:
    """The first group that took part in the last match, or all of that match if the pattern has no group."""
    matches = [match for match in pattern.finditer(reply) if match[0]]
    if not matches:
        return None
    last = matches[-1]
    groups = [group for group in range(1, pattern.groups + 1) if last[group] is not None]
    group = groups[0] if groups else 0
    if is_cut and last.start(group) > 0 and last.end(group) == len(reply):
        return None
    return Answer(last[group].strip(), is_marked=True)


class _Mark(NamedTuple):
    """Text that a reply sets apart as an answer, and where that text starts."""

    start: int
    text: str


def marked_answer(reply: str) -> str | None:
    """The content of the last box, answer tag or "Answer:" line. The last, so that many guesses earn no more than one.

    Of two marks that are nested, that is the inner one. An empty mark, as when a reply quotes its prompt, is none.
    """
    mark = _last_mark(reply)
    return _unwrapped(mark.text) if mark else None


def _last_mark(reply: str) -> _Mark | None:
    """Its `start` counts from the start of the searched tail."""
    tail = reply[-MAX_CHARACTERS_SEARCHED:]
    marks = list(_boxes_in(tail))
    for pattern in (_BOX_WITHOUT_BRACES, _ANSWER_TAG, _GSM8K_MARK):
        marks += [_Mark(found.start(1), found[1]) for found in pattern.finditer(tail)]
    if labels := [label for label in _ANSWER_LABEL.finditer(tail) if label[1].strip()]:
        marks.append(_labelled_answer(labels[-1]))
    return max((mark for mark in marks if mark.text.strip()), default=None)


def _labelled_answer(label: re.Match[str]) -> _Mark:
    """The label's line. Nothing closes it as a brace does a box, so other guesses directly below are part of it."""
    start, end = label.span(1)
    given = label[1].strip(" \r*_`$().").casefold()
    for line in guesses_below(label.string, end):
        if line["guess"].casefold() != given:
            end = line.end()
    return _Mark(start, label.string[start:end])


def _finished_part(mark: _Mark, cut_reply: str) -> str | None:
    """What more tokens could not have changed. None if the reply had begun another mark."""
    tail = cut_reply[-MAX_CHARACTERS_SEARCHED:]
    if _OPENING.search(tail, mark.start):
        return None
    rest = tail[mark.start + len(mark.text) :]
    if rest or _WRAPPER.fullmatch(mark.text.strip()):
        return mark.text
    sentences = _FINISHED_SENTENCES.match(mark.text)
    return sentences[0] if sentences else None


def reference_answer(task: Task) -> str | None:
    """What a right reply would say: the task's answer, or the result that it marks if it is a worked solution."""
    answer = task.get("answer")
    if isinstance(answer, list) and answer:
        answer = answer[0]
    if not isinstance(answer, str | int | float) or answer == "":
        return None
    return marked_answer(str(answer)) or str(answer)


def _boxes_in(text: str) -> Iterator[_Mark]:
    """Each box that is closed."""
    open_braces: list[re.Match[str]] = []
    for token in _BOX_OR_BRACE.finditer(text):
        if token[0] == "}" and open_braces:
            opening = open_braces.pop()
            if opening[0] != "{":
                yield _Mark(opening.end(), text[opening.end() : token.start()])
        elif token[0].endswith("{") and token[0] != r"\{":
            open_braces.append(token)


def _unwrapped(text: str) -> str:
    """Without the Markdown or LaTeX that is around all of it."""
    text = text.strip()
    if text.count("**") == 1:  # the label and the answer were in bold together
        text = re.sub(r"\*\*\.?\Z", "", text)
    while wrapped := _WRAPPER.fullmatch(text):
        text = next(group for group in wrapped.groups() if group is not None).strip()
    return text
