"""Finds an answer that only copies the problem. To "Compute $99^2$", `99^2` is equal in value, and is no answer."""

import math
import re

from rollmill.environments.answers.math_notation import SPACE
from rollmill.environments.answers.math_reading import every_formula

MAX_PROBLEM_CHARACTERS = 4000

_TYPESETTING = re.compile(rf"{SPACE}|[?]|\\!|\\(?:left|right|displaystyle)(?![a-z])")
_SIMPLE_FRACTION = re.compile(r"\\frac\{([^{}]*)\}\{([^{}]*)\}")
_NAME = re.compile(r"\A\\?[A-Za-z]+(?:_\w+)?(?:\([a-z]\))?=")
_NUMBER = re.compile(r"[-+]?[\d.,]+(?:\\?%|\^\\circ)?")
_FRACTION = re.compile(r"-?(\d{1,18})/(\d{1,18})")


def is_copy(given: str, expected: str, problem: str) -> bool:
    """Whether `given` is a formula of the problem, and is written neither as `expected` is nor as a plain value."""
    spelling = _spelling(given)
    is_as_expected = sorted(spelling) == sorted(_spelling(expected))  # its terms may be in another order
    if is_as_expected or _is_plain_value(spelling):
        return False
    return spelling in map(_spelling, every_formula(problem[-MAX_PROBLEM_CHARACTERS:]))


def _spelling(formula: str) -> str:
    formula = _TYPESETTING.sub("", formula)
    formula = re.sub(r"\\[dt](?=frac|binom)", r"\\", formula)
    formula = re.sub(r"\\cdot|\\times", "*", formula)
    formula = _SIMPLE_FRACTION.sub(r"\1/\2", formula)
    return _NAME.sub("", re.sub("[{}]", "", formula))


def _is_plain_value(spelling: str) -> bool:
    """A number, or a fraction in lowest terms. A right answer is often one of the problem's own by chance."""
    if fraction := _FRACTION.fullmatch(spelling):
        return math.gcd(int(fraction[1]), int(fraction[2])) == 1
    return _NUMBER.fullmatch(spelling) is not None
