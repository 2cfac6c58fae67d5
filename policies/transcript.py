"""The record of an episode's conversation with a model."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, TypeGuard

Message = dict[str, Any]
"""In OpenAI's chat format."""
StoredCall = dict[str, Any]
"""A model call, as a row holds it."""

AGENTS_ANSWER = "agent-answer.txt"
"""The artifact that holds an agent's final answer, where no step could take it."""


def is_message(value: object) -> bool:
    return isinstance(value, dict) and "role" in value


def is_conversation(value: object) -> TypeGuard[list[Message]]:
    return isinstance(value, list) and len(value) > 0 and all(map(is_message, value))


def reasoning_of(message: Message) -> str:
    """Servers have two names for the field."""
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    return reasoning if isinstance(reasoning, str) else ""


@dataclass(slots=True)
class Call:
    """One model call. Its prompt was `messages[:prompt_head] + messages[prompt_from:reply]`, or see `prompt_spans`."""

    prompt_head: int | None
    prompt_from: int | None
    reply: int
    first_step: int
    step_count: int = 0
    """How many steps, from `first_step` on, took their actions from this reply."""
    model: str | None = None
    policy_version: int = 0
    seed: int | None = None
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    cost: float | None = None
    latency: float = 0.0
    flags: list[str] = field(default_factory=list)
    """Plain strings, not `Flag`s, since users are handed this list."""
    prefix_length: int | None = None
    """How many prompt ids are those of `prefix_call`'s prompt and completion. `new_prompt_ids` are the rest."""
    new_prompt_ids: list[int] | None = None
    completion_ids: list[int] | None = None
    logprobs: list[float | None] | None = None
    logprobs_kind: str | None = None
    parent: int | None = None
    """The call that this one continues."""
    prefix_call: int | None = None
    """None is the call before."""
    prompt_spans: list[list[int]] | None = None
    """For an agent's call: the start and the end of each run of `messages` that follows its parent's prompt."""
    tool_indices: list[int] | None = None
    """For an agent's call: which of `tools` it was offered."""


@dataclass(slots=True)
class Transcript:
    """Every message of an episode, and the calls that index into them. The player writes it, and the row stores it."""

    messages: list[Message] = field(default_factory=list)
    tools: list[dict[str, Any]] | None = None
    calls: list[Call] = field(default_factory=list)
    acting: Call | None = None
    """For an agent: the call that the latest action came from. Otherwise that is the last call."""


def spans_of(places: Iterable[int]) -> list[list[int]]:
    """The start and the end of each run of consecutive places, as `Call.prompt_spans` holds them."""
    spans: list[list[int]] = []
    for place in places:
        if spans and spans[-1][1] == place:
            spans[-1][1] += 1
        else:
            spans.append([place, place + 1])
    return spans


def prompt_places(calls: list[StoredCall], number: int) -> list[int]:
    """Where in `messages` the prompt of a stored call is."""
    call = calls[number]
    if call["prompt_head"] is not None:
        return [*range(call["prompt_head"]), *range(call["prompt_from"], call["reply"])]
    ancestry = [call]
    while ancestry[-1]["parent"] is not None:
        ancestry.append(calls[ancestry[-1]["parent"]])
    return [place for one in reversed(ancestry) for start, end in one["prompt_spans"] for place in range(start, end)]


def deciding_call(calls: list[StoredCall]) -> int:
    """The number of the stored call that the episode ended on. An agent may have made side calls after it."""
    acting = [number for number, call in enumerate(calls) if call["step_count"] and call.get("prompt_spans")]
    return max(acting, key=lambda number: calls[number]["first_step"], default=len(calls) - 1)
