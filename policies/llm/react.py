"""Reads the input of a ReAct step as an action's arguments, in the many ways that models write it."""

import json
import re
from typing import Any

from rollmill.core.errors import InvalidAction
from rollmill.environments.values import ActionSpec
from rollmill.policies.llm.parsing import first_json_object, meant_json_object

_CODE_FENCE = re.compile(r"(`{3,}+)[\w+#-]*+\r?\n(.*?)\r?\n\1", re.DOTALL)


def read_arguments(spec: ActionSpec, written: str) -> dict[str, Any]:
    """From a JSON object, or else from a bare value that can be for only one parameter. Raises InvalidAction."""
    written = _unfenced(written)
    properties = spec.parameters.get("properties")
    required = spec.parameters.get("required", [])

    takes_nothing = properties == {}
    says_nothing = not required and written.lower() in ("none", "null", "n/a")
    if takes_nothing or says_nothing or not written:
        return {}

    properties = properties or {}
    candidates = required if len(required) == 1 else list(properties)
    if len(candidates) > 1 and not required:
        candidates = [name for name in candidates if _is_a_choice(written, properties[name])]
    if len(candidates) != 1:
        return meant_json_object(written, properties)
    (name,) = candidates

    if written.startswith("{"):
        try:
            return first_json_object(written)
        except InvalidAction:
            # Broken JSON that names the parameter is a mistake. Other text in braces may well be the value.
            if re.match(rf"\{{\s*[\"']?{re.escape(name)}\b", written):
                raise
    if _ends_with_arguments(written, name):
        raise InvalidAction("the input must be a JSON object or a bare value, not both")
    return {name: _bare_value(written, properties.get(name, {}))}


def _unfenced(written: str) -> str:
    """The content of an input that is one code block. One of several blocks keeps its fences."""
    fenced = _CODE_FENCE.fullmatch(written)
    if fenced is None:
        return written
    marks, content = fenced.groups()
    inner_fence = re.search(rf"^{marks}(.*)", content, re.MULTILINE)
    is_first_block_closed = inner_fence is not None and not inner_fence[1].strip()
    return written if is_first_block_closed else content


def _ends_with_arguments(written: str, name: str) -> bool:
    """Whether prose leads up to `{"name": ...}`, so that either it or the whole text may be the value."""
    arguments = re.search(rf'(?:\n|[}}:.] )\{{\s*+"{re.escape(name)}"\s*+:', written)
    is_at_end = written.removesuffix("```").rstrip().endswith("}")
    return arguments is not None and is_at_end


def _is_a_choice(written: str, schema: dict[str, Any] | bool) -> bool:
    return isinstance(schema, dict) and "enum" in schema and _bare_value(written, schema) in schema["enum"]


def _bare_value(written: str, schema: dict[str, Any]) -> Any:
    try:
        value = json.loads(written)
    except (ValueError, RecursionError):
        return written
    wants_text = schema.get("type", "string") == "string"
    if wants_text and not isinstance(value, str):
        return written  # so that 1.50 stays "1.50"
    return value
