"""What the three APIs have in common: each reads a request as a chat completion's, and writes the reply."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

from rollmill.core.errors import RollmillError
from rollmill.policies.models.responses import Reply
from rollmill.policies.transcript import Message

Json = dict[str, Any]
Event = tuple[str | None, Json | str]
"""A server-sent event's name, if it has one, and its data."""

OVERFLOW = "context_length_exceeded"


class Unsupported(RollmillError):
    """The agent asked for something that the proxy cannot do. That is not the policy's fault, so the attempt fails."""


@dataclass(slots=True)
class Ask:
    """One of the agent's requests, in the chat format. It has no sampling, since the run sets that."""

    messages: list[Message]
    fields: Json
    """Its tools, its stop strings and its response format."""
    max_tokens: int | None
    model: str
    """As the agent named it, which is how the reply names it too."""
    is_streamed: bool
    tool_origins: dict[str, Json] = field(default_factory=dict)
    """For each tool that the chat format has no form for, how the agent's API knows it."""


class Api(Protocol):
    """One of the protocols that agents speak, as a module. The proxy calls it."""

    def read(self, body: Json) -> Ask:
        """Raises Unsupported. A malformed body raises LookupError, TypeError, ValueError or AttributeError."""

    def write(self, ask: Ask, reply: Reply, name: str) -> Json:
        """The response's body. `name` is unique among the episode's replies."""

    def events(self, response: Json) -> Iterator[Event]:
        """The same response, as a stream."""

    def error(self, code: str, message: str) -> Json:
        """An error's body."""

    def error_event(self, code: str, message: str) -> Event:
        """An error, in a stream that has begun."""


def present(**values: object) -> Json:
    return {name: value for name, value in values.items() if value is not None}


def positive(value: object) -> int | None:
    return value if type(value) is int and value > 0 else None


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def as_content(parts: list[Json]) -> str | list[Json]:
    """Plain text where that says the same, since not every chat template takes parts."""
    if all(part["type"] == "text" for part in parts):
        return "\n\n".join(part["text"] for part in parts)
    return parts


def tool_result(call_id: str, parts: list[Json], images: list[Json]) -> Message:
    """A tool's message cannot hold pictures, so those are added to `images`, for the next user message."""
    images += [part for part in parts if part["type"] != "text"]
    text = as_content([part for part in parts if part["type"] == "text"])
    return {"role": "tool", "content": text, "tool_call_id": call_id}


def function_tool(name: str, description: str | None, parameters: Json | None) -> Json:
    schema = parameters or {"type": "object", "properties": {}}
    return {"type": "function", "function": present(name=name, description=description, parameters=schema)}


def function_call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def with_tools(fields: Json, tools: list[Json], choice: object, is_parallel: bool | None) -> Json:
    """Servers refuse the other two in a request that has no tools."""
    return fields | present(tools=tools, tool_choice=choice, parallel_tool_calls=is_parallel) if tools else fields


def arguments_of(call: Json) -> Json | None:
    """None unless the model wrote a JSON object."""
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        arguments = json.loads(call["function"]["arguments"] or "{}", parse_constant=str)
        if isinstance(arguments, dict):
            return arguments
    return None


def openai_error(code: str, message: str) -> Json:
    return {"error": {"message": message, "type": "invalid_request_error", "param": None, "code": code}}
