"""Finds labels and JSON in the text that a model wrote."""

import json
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

from rollmill.core.errors import InvalidAction

CUT_OFF = "the reply was cut off before its action was complete"
SEVERAL_ACTIONS = "the reply holds several actions, and it is not clear which is meant"


def label(name: str) -> re.Pattern[str]:
    """`Name:`, with the Markdown that models put around it."""
    return re.compile(rf"(?<![A-Za-z])[*_]{{0,2}}{name}[*_]{{0,2}}[ \t]{{0,2}}:(?:\*\*|__)?[ \t]*", re.IGNORECASE)


ACTION_LABEL = label("Action")
IMAGINED_OBSERVATION = re.compile(r"\n\**Observation\**:")
"""Where a model goes on to write the environment's part too. What came before is complete, and the rest is ignored."""

_OBJECT_START = re.compile(r"""\{\s*+(?:"[^"\n]{0,200}+"|'[^'\n]{0,200}+'|(?P<bare_key>\w++))\s*+:""")
_STRING_OR_BRACE = re.compile(r'"(?>(?:[^"\\]++|\\.)*)"?|[{}]', re.DOTALL)
_KEY = re.compile(r"""[{,]\s*+["']?([\w-]++)["']?\s*+:""")
_NOTHING_BUT_MARKUP = re.compile(r"\s*+(?:```\w*+|<tool_call>)?[\s\[]*+")
_PLACEHOLDERS = ("...", "…", "<")


def meant_json_object(
    text: str, keys: Collection[str], is_action: Callable[[dict[str, Any]], bool] = lambda _: True
) -> dict[str, Any]:
    """The object that states the action, among prose that may have braces and objects of its own.

    It has one of `keys`, and passes `is_action`. Raises InvalidAction if it is broken, or if several differ.
    """
    meant = None
    previous_end = 0
    for start, end in _object_spans(text, keys):
        if meant is not None and IMAGINED_OBSERVATION.search(text, previous_end, start):
            break
        previous_end = end
        found = _decode_candidate(text[start:end], keys)
        if found is None or not is_action(found):
            continue
        if meant is not None and found != meant:
            raise InvalidAction(SEVERAL_ACTIONS)
        if meant is None and _NOTHING_BUT_MARKUP.fullmatch(text, 0, start):
            return found
        meant = found
    return first_json_object(text) if meant is None else meant


def _object_spans(text: str, keys: Collection[str]) -> Iterator[tuple[int, int]]:
    """The outermost stretches that begin as an object does, whether or not they are valid JSON."""
    position = 0
    while opening := _OBJECT_START.search(text, position):
        position = opening.end()
        if opening["bare_key"] is None or opening["bare_key"] in keys:
            position = _end_of_braces(text, opening.start())
            yield opening.start(), position


def _end_of_braces(text: str, start: int) -> int:
    depth = 0
    for token in _STRING_OR_BRACE.finditer(text, start):
        if token[0] == "{":
            depth += 1
        elif token[0] == "}":
            depth -= 1
            if depth == 0:
                return token.end()
    return len(text)


def _decode_candidate(written: str, keys: Collection[str]) -> dict[str, Any] | None:
    """None for an object about something else, or a pattern such as `{"name": ...}`. A broken action raises."""
    try:
        found: dict[str, Any] = json.loads(written, strict=False)
    except (ValueError, RecursionError) as error:
        is_pattern = isinstance(error, json.JSONDecodeError) and written.startswith(_PLACEHOLDERS, error.pos)
        if is_pattern or not any(key in keys for key in _KEY.findall(written)):
            return None
        raise InvalidAction(f"no valid JSON object was found ({error})") from None
    return found if any(key in keys for key in found) else None


def first_json_object(text: str) -> dict[str, Any]:
    """The object that starts at the first brace. Raises InvalidAction if there is none."""
    start = text.find("{")
    if start < 0:
        raise InvalidAction("no valid JSON object was found (no braces)")
    try:
        found: dict[str, Any] = json.JSONDecoder(strict=False).raw_decode(text, start)[0]
    except (ValueError, RecursionError) as error:
        raise InvalidAction(f"no valid JSON object was found ({error})") from None
    return found
