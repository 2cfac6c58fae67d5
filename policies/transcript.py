"""The record of an episode's conversation with a model."""

from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]


@dataclass(slots=True)
class Call:
    """One model call. Its prompt was `messages[:prompt_head] + messages[prompt_from:reply]`."""

    prompt_head: int
    prompt_from: int
    reply: int
    first_step: int
    step_count: int = 0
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
    prefix_length: int | None = None
    """How many prompt ids are those of the previous call's prompt and completion. `new_prompt_ids` are the rest."""
    new_prompt_ids: list[int] | None = None
    completion_ids: list[int] | None = None
    logprobs: list[float | None] | None = None
    logprobs_kind: str | None = None


@dataclass(slots=True)
class Transcript:
    messages: list[Message] = field(default_factory=list)
    tools: list[dict[str, Any]] | None = None
    calls: list[Call] = field(default_factory=list)
