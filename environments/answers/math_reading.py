"""Finds the one formula that an answer gives, among its words and units."""

import re

from rollmill.environments.answers.hedges import guesses_below, is_denied
from rollmill.environments.answers.math_notation import as_latex, without_unicode
from rollmill.environments.answers.math_words import (
    TEXT_COMMAND,
    Span,
    as_prose,
    formulas_in,
    with_formulas_unwrapped,
)
from rollmill.environments.answers.numbers import is_hedged, is_miscalculated, only_number

_ANNOUNCEMENT = re.compile(r"\banswer(?:\b[^.\d]{0,40} (?:is|be):?|:)\Z", re.IGNORECASE)
_JOINER = re.compile(r"[,( ]*(?:,|and|[.;]? ?or)(?: (?:maybe|perhaps|possibly))?,?", re.IGNORECASE)
_ASSIGNMENT = re.compile(r"\\?[A-Za-z]+(?:_\{?\w\}?)? ?=[^=]*")
_ASIDE = re.compile(r"(?<=\S)\s+\((?!or\b|maybe|perhaps|possibly)[^()\\]*\b[a-z]{3,} [^()\\]*\)\.?\Z")
_EXCLAMATION = re.compile(r"([a-z]{2} \$?\d+)!(?=\s+[A-Z]|\Z)")
_BULLET = re.compile(r"((?:\s|\A)[A-Za-z]{3,}|[:.]|\*\*) *\n\s*- ")
_DOUBT = re.compile(r"\b(?:or|not|wrong|incorrect|false|maybe|perhaps|possibly|at (?:least|most))\b", re.IGNORECASE)
_OPERATION_BEFORE = re.compile(r"\b(?:negative|minus|twice|root of|half of)\Z", re.IGNORECASE)
_OPERATION_AFTER = re.compile(r"(?:squared|cubed|factorial|and a half|halves|thirds|tenths|hundredths)\b")
_CLAUSE = re.compile(r"\b(?:is|are|if|for|when|where|even|odd)\b")
_FACTORS = {
    "hundred": r"\times 10^{2}",
    "thousand": r"\times 10^{3}",
    "million": r"\times 10^{6}",
    "billion": r"\times 10^{9}",
    "trillion": r"\times 10^{12}",
    "percent": r"\%",
}

_UNIT_LETTERS = re.compile(
    r"""
    (?P<amount> (?:[A-Za-z]\ ?=\ ?)? -?[\d.,]+ (?:\ ?\\times\ ?10\^\{?-?\d+\}?)? ) (?:\ |~|\\[,;\ ])+
    (?P<letter> [mshglLNJKVWA] ) (?:/[a-z]+)? (?:\^\{?[23]\}?)?
    """,
    re.VERBOSE,
)


def given_formula(text: str, *, is_marked: bool) -> str | None:
    """The LaTeX that a reply offers. None if it offers none, or takes it back."""
    is_typeset = TEXT_COMMAND.search(text) is not None
    text = _prepared(text, is_marked=is_marked)
    lists = _lists_in(text)
    if not lists:
        return text if text.isalpha() else None  # what looks like a word may be a product, as cba is
    if is_marked and len(lists) > 1 and is_typeset:
        return None  # as in "2 hours 30 minutes", which is not 30
    if is_marked and len(lists) == 1 and _DOUBT.search(" ".join(_words_around(text, lists[0]))):
        return None
    with_numbers = [spans for spans in lists if re.search(r"[\d\\]", text[spans[0].start : spans[-1].end])]
    announced = _announced(text, lists)
    if announced and _has_other_guesses_below(text, announced):
        return None
    spans = announced or (with_numbers or lists)[-1]
    return _formula(text, spans if is_marked and len(lists) == 1 else _without_working(text, spans))


def expected_formula(text: str) -> str | None:
    """None unless the text has one formula, or announces one, and its words take nothing from that."""
    text = _prepared(text, is_marked=True)
    lists = _lists_in(text)
    if announced := _announced(text, lists):
        return _formula(text, announced)
    if len(lists) != 1:
        return None
    before, after = _words_around(text, lists[0])
    if _DOUBT.search(f"{before} {after}") or _CLAUSE.search(after):
        return None
    return _formula(text, lists[0])


def every_formula(text: str) -> list[str]:
    """The LaTeX of each formula in a text, such as a problem."""
    text = _prepared(text, is_marked=False)
    formulas = (as_latex(text[span.start : span.end]) for span in formulas_in(text))
    return [formula for formula in formulas if formula]


def without_unit_letter(formula: str, other: str) -> str:
    """The `m` of `5 m` may be a unit or a variable. It is a unit if the other formula has no variable."""
    with_unit = _UNIT_LETTERS.fullmatch(formula)
    other_value = re.sub(r"\\[A-Za-z]+", "", other.rpartition("=")[2])
    if with_unit and not re.search("[A-Za-z]", other_value):
        return with_unit["amount"]
    return formula


def _prepared(text: str, *, is_marked: bool) -> str:
    text = with_formulas_unwrapped(without_unicode(text)).strip()
    if is_marked:
        return _ASIDE.sub("", " ".join(text.split()))
    text = _BULLET.sub(r"\1\n", text)
    return _EXCLAMATION.sub(r"\1.", text)


def _lists_in(text: str) -> list[list[Span]]:
    """The formulas, with those that `and` or `or` joins in one list. So a hedge equals neither of its parts."""
    lists: list[list[Span]] = []
    for span in formulas_in(text):
        if lists and _JOINER.fullmatch(as_prose(text[lists[-1][-1].end : span.start])):
            lists[-1].append(span)
        else:
            lists.append([span])
    return lists


def _announced(text: str, lists: list[list[Span]]) -> list[Span] | None:
    """The last that follows words such as "the answer is"."""
    for spans in reversed(lists):
        before = text[max(0, spans[0].start - 60) : spans[0].start]
        if _ANNOUNCEMENT.search(as_prose(before)):
            return spans
    return None


def _has_other_guesses_below(text: str, spans: list[Span]) -> bool:
    formula = text[spans[0].start : spans[-1].end]
    end_of_line = text.find("\n", spans[-1].end)
    if end_of_line < 0:
        return False
    return any(line["guess"] != formula and not line["guess"].isalpha() for line in guesses_below(text, end_of_line))


def _without_working(text: str, spans: list[Span]) -> list[Span]:
    """Only the result of a calculation such as `2 + 3 = 5`. An equation, or a list of values, stays whole."""
    formulas = [text[span.start : span.end] for span in spans]
    last = re.sub(r"[\s.]*\\end\{align\w*\*?\}\Z", "", formulas[-1])
    *steps, result = re.split(r"(?<![<>!])=", last)
    if not steps or all(_ASSIGNMENT.fullmatch(formula) for formula in formulas):
        return spans
    has_variable = re.search(r"[A-Za-z]", re.sub(r"\\[A-Za-z]+|\d x \d", "", steps[0]))
    is_list = re.search(r"[A-Za-z] ?=[^=]*, ?[A-Za-z] ?=", last)
    if is_list or (has_variable and len(steps) == 1):
        return spans[-1:]
    end = spans[-1].start + len(last)
    return [Span(end - len(result.lstrip()), end)]


def _words_around(text: str, spans: list[Span]) -> tuple[str, str]:
    return as_prose(text[: spans[0].start]), as_prose(text[spans[-1].end :])


def _formula(text: str, spans: list[Span]) -> str | None:
    before, after = _words_around(text, spans)
    if is_denied(before, after) or _OPERATION_BEFORE.search(before) or _OPERATION_AFTER.match(after):
        return None
    formula = ", ".join(text[span.start : span.end] for span in spans)
    number = only_number(formula.rpartition("=")[2])
    if number is not None:
        prose = as_prose(text)
        is_assignment = "=" in formula  # `x = 1 or x = 2` is a list of solutions, and no hedge
        if is_miscalculated(prose, number) or (not is_assignment and is_hedged(prose, number)):
            return None
    for word in re.split(r"[ .,]+", after.lower()):
        factor = _FACTORS.get(word.removesuffix("s"))
        if factor is None:
            break
        formula += factor
    return as_latex(formula)
