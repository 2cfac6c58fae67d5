"""Reads a number as people and models write it. A number that is part of a formula is not read at all."""

import itertools
import re
import unicodedata
from decimal import Decimal

from rollmill.environments.answers.equations import is_false_equation
from rollmill.environments.answers.hedges import Mention, are_alternatives, is_denied

MAX_CHARACTERS_SEARCHED = 2000
"""How much of the end of a text is searched for a number."""

_NUMBER = re.compile(
    r"""
    (?P<sign> (?<![\w)}\]-]) - )?
    (?: (?P<whole> \d+ ) \ (?= \d+/\d ) )?
    (?P<digits> \d{1,3} (?:,\d{3})+ (?!\d) (?:\.\d+)? | \d+ (?:\.\d+)? | \.\d+ )
    (?P<exponent> [eE] [-+]? \d{1,3} )?
    (?: \s?/\s? (?P<denominator> \d+ (?:\.\d+)? ) )?
    """,
    re.VERBOSE | re.ASCII,
)
_FORMULA_BEFORE = re.compile(
    r"""
    (?:
        [\^√±∓] \s? [{(]? | [\w}] _ \{? | [A-Za-z}] \{                       # a power, a root, an index, an argument
      | (?: \\ (?:sqrt|sin|cos|tan|log|ln|exp|pm|mp|times|cdot|div|frac) | sqrt ) \s? [(\[]?
      | (?: [\d)}π] | \b[a-z] | \\pi ) \s? [-+*/×÷·] \s? \(?                 # the second operand
      | \d [:,.]                                                             # a time, a ratio, a decimal comma
      | --
    ) \Z
    """,
    re.VERBOSE,
)
_FORMULA_AFTER = re.compile(
    r"""
      \s? (?: [\^π√] | \\ (?:pi|sqrt|sin|cos|tan|log|ln|frac|times|cdot|pm)(?![a-z]) | sqrt )
    | [abcdefijknpqrtuvwxyz] \b | \ [ixyz] \W* \Z | _ | [⁰¹²³⁴-⁹]            # a variable, or i; not the units m, g, s
    | \s? [-+*/×] \s? (?: [abcijknpqrtxyz] \b | \\ (?:pi|sqrt|frac) | [π√] )  # the first operand
    """,
    re.VERBOSE,
)
_LAST_OF_A_TUPLE = re.compile(r"[(\[{][^()\[\]{}A-Za-z]*(?:\\infty)?, ?\Z")
_WORD = re.compile(r"(?<![\\A-Za-z])[^\W\d_]{2,}")
_LIST_OF_ASSIGNMENTS = re.compile(r"=[^=]*\d\s*(?:[,;]|,? and |\\text\{ ?and ?\})\s*[A-Za-z](?:_\{?\w\}?)?\s*=[^=]*\Z")
_LIST_WORD = re.compile(r"\b(?:and|to)\b")

_DASHES = dict.fromkeys(map(ord, "\N{MINUS SIGN}\N{EN DASH}\N{HYPHEN}\N{NON-BREAKING HYPHEN}\N{FIGURE DASH}"), "-")
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_THIN_SPACE = r"(?:\\[,;: ]|[\u00a0\u2009\u202f])"
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\\(?:left|right|!|displaystyle)(?![a-z])|\\?\$|[€£¥₹]|(?<!\d)\*\*|\*\*(?!\d)", ""),
        (r"\{,\}", ","),
        (rf"(?<=\d){_THIN_SPACE}(?=\d{{3}}(?!\d))", ","),
        (rf"{_THIN_SPACE}|~", " "),
        (r"\^\{?\\circ\}?", "°"),
        (r"\\(?:boxed|fbox|mbox|text\w{0,2}|math[a-z]{2})\s?\{", " "),
        (r"(?:(?<=[a-z]{2})|(?<=\bm)|(?<=\dm))\}?\^\{?[23]\}?(?!\d)", ""),  # square and cubic units
        (r"(?<=\d) ?(?:\\times|\\cdot|[×·*x]) ?10\^(?:\{([-+]?\d+)\}|([-+]?\d+))", r"e\1\2"),
        (r"\\[dt]?frac ?(?:\{(-?[\d.,]+)\}|(\d)) ?(?:\{([\d.]+)\}|(\d))", "\0\\1\\2/\\3\\4"),
        (r"(?<=\d) ?\x00", " "),  # a fraction after a whole number
        (r"\x00", ""),
    )
]


def last_number(text: str) -> Decimal | None:
    """The last, so that a list of guesses earns no more than one guess. None if that is part of a formula."""
    plain = _without_typesetting(text[-MAX_CHARACTERS_SEARCHED:])
    numbers = list(_NUMBER.finditer(plain))
    if not numbers or _is_in_a_formula(numbers[-1]):
        return None
    return _value_of(numbers[-1])


def only_number(text: str) -> Decimal | None:
    """The text's number, if it holds just one, with nothing but words or units beside it. `x = 5` counts as 5."""
    if len(text) > MAX_CHARACTERS_SEARCHED:
        return None
    plain = _without_typesetting(text)
    numbers = list(_NUMBER.finditer(plain))
    if len(numbers) != 1 or _is_in_a_formula(numbers[0]):
        return None
    has_symbols = re.search(r"\\(?!approx)[A-Za-z]|[<>≤≥∞]", plain)
    return None if has_symbols else _value_of(numbers[0])


def is_bare_number(text: str) -> bool:
    """Whether the text is a number and nothing else."""
    return only_number(text) is not None and not re.search(r"[^\W\d_]", text)


def marked_number(text: str) -> Decimal | None:
    """The number in a box or on an answer line. Several numbers with no words between them are a formula or a list."""
    if _LIST_OF_ASSIGNMENTS.search(text[-MAX_CHARACTERS_SEARCHED:]):
        return None
    result = text.rpartition("=")[2]
    result = re.sub(r"(?<=\d)\s*\\[pb]mod\s*\{?\d+\}?\s*\Z", "", result)
    result = re.sub(r"\A\s*-\s+", "-", result)
    without_aside = re.sub(r"(?<=\S) \([^()]*[^\W\d_]{2}[^()]*\)\.?\Z", "", result)
    number = only_number(without_aside)
    if number is None and _WORD.search(_LIST_WORD.sub("", text)):
        return last_number(text)
    return number


def number_in_bold(text: str) -> Decimal | None:
    """The one number that the last sentence sets in bold, if there is just one."""
    sentence = re.split(r"\n|(?<=[.!?]) ", text[-MAX_CHARACTERS_SEARCHED:].rstrip())[-1]
    spans = [span for span in re.findall(r"\*\*([^*]+)\*\*", sentence) if re.search(r"\d", span)]
    is_heading = sentence.lstrip("-#* ").startswith(tuple(spans))
    if len(spans) != 1 or is_heading or "=" in sentence:
        return None
    return only_number(spans[0])


def is_hedged(text: str, number: Decimal) -> bool:
    """Whether the text's last mention of the number denies it, or offers another number beside it."""
    plain, mentions, place = _mentions_in(text, number)
    if place is None:
        return False
    if is_denied(plain[: mentions[place].start], plain[mentions[place].end :]):
        return True
    neighbours = mentions[max(0, place - 1) : place + 2]
    return any(are_alternatives(plain, first, second) for first, second in itertools.pairwise(neighbours))


def is_miscalculated(text: str, number: Decimal) -> bool:
    """Whether the text's last mention of the number ends a false equation, as in `13 = 12`."""
    if "=" not in text:
        return False
    plain, mentions, place = _mentions_in(text, number)
    if place is None:
        return False
    result = mentions[place]
    before = _NUMBER.sub(lambda found: str(_value_of(found)), plain[: result.start])
    return is_false_equation(before, result.value, plain[result.end :])


def _mentions_in(text: str, number: Decimal) -> tuple[str, list[Mention], int | None]:
    """The text without its typesetting, the numbers in that, and the index of the last that is `number`."""
    plain = _without_typesetting(text[-MAX_CHARACTERS_SEARCHED:])
    mentions = []
    for found in _NUMBER.finditer(plain):
        if (value := _value_of(found)) is not None:
            mentions.append(Mention(value, found.start(), found.end()))
    places = [place for place, mention in enumerate(mentions) if mention.value == number]
    return plain, mentions, max(places, default=None)


def _without_typesetting(text: str) -> str:
    """The text with its typographic and LaTeX numbers in plain notation."""
    text = text.replace("\0", " ").translate(_DASHES)
    text = re.sub(r"(?<=10)[⁰¹²³⁴-⁹⁻]+", lambda power: "^" + power[0].translate(_SUPERSCRIPTS), text)
    text = re.sub(r"[¼-¾⅐-⅞]", lambda fraction: "\0" + unicodedata.normalize("NFKC", fraction[0]), text)
    text = re.sub(r"(?![0-9])\d", lambda digit: str(int(digit[0])), text).replace("\N{FRACTION SLASH}", "/")
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text


def _is_in_a_formula(number: re.Match[str]) -> bool:
    before = number.string[max(0, number.start() - 60) : number.start()]
    after = number.string[number.end() :]
    if _FORMULA_BEFORE.search(before) or _FORMULA_AFTER.match(after):
        return True
    if _LAST_OF_A_TUPLE.search(before):
        return True
    # 7 250 may be one number or two.
    return bool(re.fullmatch(r"\d{3}(\.\d+)?", number[0]) and re.search(r"(?<![\d.,])\d{1,3} \Z", before))


def _value_of(number: re.Match[str]) -> Decimal | None:
    """None for a fraction over zero, and for a whole number beside an improper fraction."""
    value = Decimal(number["digits"].replace(",", "") + (number["exponent"] or ""))
    if number["denominator"]:
        denominator = Decimal(number["denominator"])
        if not denominator:
            return None
        value /= denominator
    if number["whole"]:
        if value >= 1:
            return None
        value += Decimal(number["whole"])
    return value.copy_negate() if number["sign"] else value
