"""Draws a value that fits a JSON Schema, for the parameters of a random action."""

import math
import random
import string
from fractions import Fraction
from typing import Any

Schema = dict[str, Any]

DEFAULT_SPAN = 9
"""With no bounds in its schema, a number is from 0 to this."""
DEFAULT_TEXT_LENGTH = 4
MAX_OPTIONAL_DEPTH = 8
"""Below this depth, an array that may be empty is. Otherwise a recursive schema would have no end."""


def draw_value(schema: Schema, generator: random.Random) -> Any:
    """Optional properties are left out. Keywords such as `pattern`, `format` and `uniqueItems` are not obeyed."""
    return _Drawer(schema, generator).draw(schema, depth=0)


class _Drawer:
    """Walks one schema, from whose root its references start."""

    def __init__(self, root: Schema, generator: random.Random) -> None:
        self._definitions: dict[str, Schema] = root.get("definitions", {}) | root.get("$defs", {})
        self._generator = generator

    def draw(self, given: Schema | bool, depth: int) -> Any:
        generator = self._generator
        schema = self._resolved(given)
        if "const" in schema:
            return schema["const"]
        if "enum" in schema:
            return generator.choice(schema["enum"])
        kind = schema.get("type")
        if isinstance(kind, list):
            kind = generator.choice(kind)
        match kind:
            case "object":
                properties = schema.get("properties", {})
                return {name: self.draw(properties.get(name, {}), depth + 1) for name in schema.get("required", ())}
            case "array":
                return [self.draw(item, depth + 1) for item in _item_schemas(schema, depth)]
            case "integer":
                step = _as_fraction(schema.get("multipleOf", 1)).numerator  # its least multiple that is whole
                return int(_draw_multiple(schema, Fraction(step), generator))
            case "number" if "multipleOf" in schema:
                return float(_draw_multiple(schema, _as_fraction(schema["multipleOf"]), generator))
            case "number":
                return _draw_number(schema, generator)
            case "boolean":
                return generator.random() < 0.5
            case "null":
                return None
        length = _length(DEFAULT_TEXT_LENGTH, schema.get("minLength"), schema.get("maxLength"))
        return "".join(generator.choices(string.ascii_lowercase, k=length))

    def _resolved(self, given: Schema | bool) -> Schema:
        """With what it refers to, and with one of its alternatives. The keywords beside those still hold."""
        if isinstance(given, bool):
            return {}
        schema = dict(given)
        parts = list(schema.pop("allOf", ()))
        if "$ref" in schema:
            _, _, name = schema.pop("$ref").rpartition("/")
            parts.append(self._definitions[name])
        for keyword in ("anyOf", "oneOf"):
            if keyword in schema:
                parts.append(self._generator.choice(schema.pop(keyword)))
        for part in parts:
            schema = self._resolved(part) | schema
        return schema


def _item_schemas(schema: Schema, depth: int) -> list[Schema]:
    """One for each item to draw."""
    items = schema.get("items", {})
    if isinstance(items, list):  # how drafts before 2020 spell prefixItems
        return items
    if schema.get("prefixItems"):
        return list(schema["prefixItems"])
    usual_length = 1 if depth < MAX_OPTIONAL_DEPTH else 0
    return [items] * _length(usual_length, schema.get("minItems"), schema.get("maxItems"))


def _length(usual: int, least: int | None, most: int | None) -> int:
    length = max(usual, least or 0)
    return length if most is None else min(length, most)


def _draw_number(schema: Schema, generator: random.Random) -> float:
    low, high = _bounds(schema, DEFAULT_SPAN)
    excluded = _excluded(schema)
    if low in excluded:
        low = math.nextafter(low, math.inf)
    if high in excluded:
        high = math.nextafter(high, -math.inf)
    return min(generator.uniform(low, high), high)  # rounding can take it past `high`


def _draw_multiple(schema: Schema, step: Fraction, generator: random.Random) -> Fraction:
    low, high = _bounds(schema, max(DEFAULT_SPAN, math.ceil(step)))
    excluded = [_as_fraction(bound) for bound in _excluded(schema)]
    first = math.ceil(_as_fraction(low) / step)
    last = math.floor(_as_fraction(high) / step)
    if first * step in excluded:
        first += 1
    if last * step in excluded:
        last -= 1
    return generator.randint(first, max(first, last)) * step


def _as_fraction(number: float) -> Fraction:
    """Through text, so that 0.1 is a tenth."""
    return Fraction(str(number))


def _bounds(schema: Schema, span: int) -> tuple[float, float]:
    """The tightest of its bounds, exclusive or not. One that is missing is `span` from the other, or else 0."""
    low = max(_numbers(schema, "minimum", "exclusiveMinimum"), default=None)
    high = min(_numbers(schema, "maximum", "exclusiveMaximum"), default=None)
    if low is None:
        low = 0 if high is None else min(0, high - span)
    if high is None:
        high = low + span
    return low, high


def _excluded(schema: Schema) -> list[float]:
    """The bounds that are not values themselves."""
    excluded = _numbers(schema, "exclusiveMinimum", "exclusiveMaximum")
    # Draft 4 and OpenAPI 3.0 have a switch in their place.
    if schema.get("exclusiveMinimum") is True:
        excluded += _numbers(schema, "minimum")
    if schema.get("exclusiveMaximum") is True:
        excluded += _numbers(schema, "maximum")
    return excluded


def _numbers(schema: Schema, *keywords: str) -> list[float]:
    values = [schema[keyword] for keyword in keywords if keyword in schema]
    return [value for value in values if type(value) in (int, float) and math.isfinite(value)]
