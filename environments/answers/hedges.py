"""Whether the words around an answer take it back, or offer another beside it."""

import re
from collections.abc import Iterator
from decimal import Decimal
from typing import NamedTuple

CHARACTERS_AROUND = 80

_DENIED_BEFORE = re.compile(
    r"""
    (?: \b (?:not|never|cannot|neither|nor) | n['\u2019]t | ≠ | \\neq? | !=
      | [<>]= | \w\ [<>] | [≤≥] | \\[lg]eq?
      | (?<!\bno\ ) \b(?:more|less|greater)\ than )
    (?: \s+ (?:be|equal|to|exactly) )* [\s*$}]* \Z
    """,
    re.VERBOSE | re.IGNORECASE,
)
_DENIED_AFTER = re.compile(
    r"""
    [ *$}]* (?: [^\W\d]+ )?? [ ,(]*
    (?: \b or \ + (?:more|less|fewer|greater|higher|lower|above|below) \b
      | \b is \ + (?: wrong | incorrect | not \ (?:right|correct|the\ answer) ) \b )
    """,
    re.VERBOSE | re.IGNORECASE,
)
_OR = re.compile(
    r"""
    [\s}]* (?P<unit> [^\W\d]+ | \\?% | ° )?? [\s,.;(}]*
    \b (?: or | maybe | perhaps | possibly )
    (?: [\s,}]+ (?:maybe|perhaps|possibly|else|even|it|is|could|might|be) )*
    [\s}]* (?: [a-z] \s* = \s* )?
    """,
    re.VERBOSE | re.IGNORECASE,
)
_UNIT = re.compile(r"[ }]*([^\W\d]+|\\?%|°)")

_GUESS_ON_NEXT_LINE = re.compile(
    r"""
    \n [\s*_`$(,]* (?: (?:or|and|maybe|perhaps|possibly) \b [\s*_`$(,]* )*
    (?P<guess> [A-Z] | -? \d+ (?:[.,/]\d+)* ) [ \t\r*_`$).,?]* $
    """,
    re.VERBOSE | re.IGNORECASE | re.MULTILINE,
)


class Mention(NamedTuple):
    """A number, and where it is in a text."""

    value: Decimal
    start: int
    end: int


def is_denied(before: str, after: str) -> bool:
    """Whether what stands between these texts is said not to be the answer, or only to be a bound on it."""
    return bool(_DENIED_BEFORE.search(before[-CHARACTERS_AROUND:]) or _DENIED_AFTER.match(after[:CHARACTERS_AROUND]))


def guesses_below(text: str, end_of_line: int) -> Iterator[re.Match[str]]:
    """The lines directly below that hold only a `guess`: a letter or a number, alone or after a word such as "or"."""
    while line := _GUESS_ON_NEXT_LINE.match(text, end_of_line):
        yield line
        end_of_line = line.end()


def are_alternatives(text: str, first: Mention, second: Mention) -> bool:
    """True of `11 or 12`. False of one amount that is given twice, as in `120 minutes, or 2 hours`."""
    between = text[first.end : second.start]
    if len(between) > CHARACTERS_AROUND:
        return False
    if between.strip(" }") == "and":
        return text[: first.start].rstrip(" }").lower().endswith("between")
    joined = _OR.fullmatch(between)
    if not joined or first.value == second.value:
        return False

    first_unit = joined["unit"]
    after_second = _UNIT.match(text, second.end)
    second_unit = after_second[1] if after_second else None
    if first_unit and second_unit:
        return first_unit.removesuffix("s") == second_unit.removesuffix("s")
    if first_unit or second_unit:  # a percentage, or cents
        return first.value != 100 * second.value and second.value != 100 * first.value
    return not (_is_rounded(text, first, second) or _is_rounded(text, second, first))


def _is_rounded(text: str, fraction: Mention, decimal: Mention) -> bool:
    """As in `1/3, or 0.33`."""
    is_fraction = "/" in text[fraction.start : fraction.end]
    places = len(text[decimal.start : decimal.end].partition(".")[2])
    return is_fraction and places > 0 and abs(fraction.value - decimal.value) < Decimal(10) ** -places
