"""Whether the equation that leads to an answer is false, as `13 = 12` is. Only plain arithmetic is judged."""

import ast
import operator
import re
from collections.abc import Callable
from decimal import Decimal

MAX_SIDE_CHARACTERS = 200

_EQUALS = re.compile(r"(?<![<>!=])=+")
_UNIT = r"[\s}]*(?P<unit>[^\W\d]+|\\?%|°)?"
_SIDE = re.compile(rf"(?:.*\b(?i:answer) is:?)?(?P<arithmetic>[-+*/().\dE\s]+){_UNIT}[\s}}]*", re.DOTALL)
_TIMES = re.compile(r"[×·]|\\times|\\cdot")
_DIVIDED_BY = re.compile(r"÷|\\div")
_OPERATIONS: dict[type[ast.operator], Callable[[float, float], float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}


def is_false_equation(before: str, result: Decimal, after: str) -> bool:
    """Whether `before` ends by equating the result with another value. Its numbers must be as `Decimal` prints them.

    Of the earlier sides, only bare numbers count, since working is often run together: `3 + 4 = 7 * 2 = 14`.
    """
    *sides, rest = _EQUALS.split(_DIVIDED_BY.sub("/", _TIMES.sub("*", before)))
    if rest.strip() or "mod" in after[:20]:
        return False
    result_unit = _unit_in(re.match(_UNIT, after))
    for distance, text in enumerate(reversed(sides)):
        side = _SIDE.fullmatch(text) if len(text) <= MAX_SIDE_CHARACTERS else None
        if side is None or _unit_in(side) not in ("", result_unit):  # a formula, or a conversion to another unit
            return False
        arithmetic = side["arithmetic"].strip()
        if distance > 0 and not re.fullmatch(r"-?[\d.]+", arithmetic):
            continue
        scales = (1,) if _unit_in(side) == result_unit else (1, 100, 0.01)  # a percentage, or cents
        if all(_differs(arithmetic, scale, result) for scale in scales):
            return True
    return False


def _unit_in(found: re.Match[str] | None) -> str:
    return (found["unit"] or "").removesuffix("s") if found else ""


def _differs(arithmetic: str, scale: float, result: Decimal) -> bool:
    """By more than rounding up or down explains. False if the arithmetic cannot be worked out."""
    try:
        value = _value_of(ast.parse(arithmetic, mode="eval").body) * scale
        last_place = 10.0 ** int(result.as_tuple().exponent)
    except (SyntaxError, ValueError, ArithmeticError):
        return False
    if rounded := re.fullmatch(r"-?\d+\.(\d+)", arithmetic):  # as in 0.33 = 1/3
        last_place = max(last_place, 10.0 ** -len(rounded[1]))
    return abs(value - float(result)) > max(0.999 * last_place, 1e-9 * abs(value))


def _value_of(node: ast.expr) -> float:
    match node:
        case ast.Constant(value=int() | float() as number):
            return float(number)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_value_of(operand)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATIONS:
            return _OPERATIONS[type(op)](_value_of(left), _value_of(right))
    raise ValueError("not plain arithmetic")
