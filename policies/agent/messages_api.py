"""Anthropic's Messages, as an `Api`."""

import json
from collections.abc import Iterator

from rollmill.policies.agent import wire
from rollmill.policies.agent.wire import Ask, Event, Json, Unsupported, present
from rollmill.policies.models.responses import Reply
from rollmill.policies.transcript import Message, reasoning_of

SIGNATURE = "rollmill"
"""Clients send a thinking block back only if it has one."""
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


def read(body: Json) -> Ask:
    messages: list[Message] = []
    if body.get("system"):
        messages.append({"role": "system", "content": wire.as_content(_parts(body["system"]))})
    for message in body["messages"]:
        blocks = message["content"]
        if isinstance(blocks, str):
            blocks = [wire.text_part(blocks)]
        messages += [_models_turn(blocks)] if message["role"] == "assistant" else _others_turn(message["role"], blocks)

    # Tools without a schema are ones that the provider itself would run, or that only its models know.
    declared = [tool for tool in body.get("tools") or () if "input_schema" in tool]
    tools = [wire.function_tool(tool["name"], tool.get("description"), tool["input_schema"]) for tool in declared]
    choice = body.get("tool_choice") or {}
    named = {"type": "function", "function": {"name": choice["name"]}} if "name" in choice else None
    is_parallel = False if choice.get("disable_parallel_tool_use") else None
    fields = present(stop=body.get("stop_sequences") or None, response_format=_response_format(body))
    return Ask(
        messages=messages,
        fields=wire.with_tools(fields, tools, named or _TOOL_CHOICES.get(choice.get("type", "")), is_parallel),
        max_tokens=wire.positive(body.get("max_tokens")),
        model=str(body.get("model")),
        is_streamed=bool(body.get("stream")),
    )


def _response_format(body: Json) -> Json | None:
    given = (body.get("output_config") or {}).get("format") or body.get("output_format")
    return {"type": "json_schema", "json_schema": {"name": "output", "schema": given["schema"]}} if given else None


def _models_turn(blocks: list[Json]) -> Message:
    turn: Message = {"role": "assistant", "content": ""}
    for block in blocks:
        if block["type"] == "text":
            turn["content"] += block["text"]
        elif block["type"] == "thinking":
            turn["reasoning_content"] = turn.get("reasoning_content", "") + block["thinking"]
        elif block["type"] == "tool_use":
            call = wire.function_call(block["id"], block["name"], json.dumps(block["input"], ensure_ascii=False))
            turn.setdefault("tool_calls", []).append(call)
        elif block["type"] != "redacted_thinking":
            raise _unsupported(block)
    return turn


def _others_turn(role: str, blocks: list[Json]) -> list[Message]:
    parts: list[Json] = []
    results = [block for block in blocks if block["type"] == "tool_result"]
    messages = [wire.tool_result(block["tool_use_id"], _parts(block.get("content") or ""), parts) for block in results]
    parts += _parts([block for block in blocks if block["type"] != "tool_result"])
    if parts or not results:
        messages.append({"role": role, "content": wire.as_content(parts)})
    return messages


def _parts(blocks: str | list[Json]) -> list[Json]:
    if isinstance(blocks, str):
        return [wire.text_part(blocks)]
    return [_part(block) for block in blocks]


def _part(block: Json) -> Json:
    match block:
        case {"type": "text", "text": text} | {"type": "document", "source": {"type": "text", "data": text}}:
            return wire.text_part(text)
        case {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": data}}:
            return wire.image_part(f"data:{media_type};base64,{data}")
        case {"type": "image", "source": {"type": "url", "url": url}}:
            return wire.image_part(url)
    raise _unsupported(block)


def _unsupported(block: Json) -> Unsupported:
    return Unsupported(f'the proxy cannot pass on a content block of the type "{block["type"]}"')


def write(ask: Ask, reply: Reply, name: str) -> Json:
    message = reply.message
    blocks: list[Json] = []
    if reasoning := reasoning_of(message):
        blocks.append({"type": "thinking", "thinking": reasoning, "signature": SIGNATURE})
    if message["content"] or "tool_calls" not in message:
        blocks.append(wire.text_part(message["content"]))
    for call in message.get("tool_calls", ()):
        arguments = wire.arguments_of(call) or {}  # the API has no form for those that are not JSON
        blocks.append({"type": "tool_use", "id": call["id"], "name": call["function"]["name"], "input": arguments})

    stop_reason = "tool_use" if "tool_calls" in message else "end_turn"
    cached_tokens = reply.cached_tokens or 0
    return {
        "id": f"msg_{name}",
        "type": "message",
        "role": "assistant",
        "model": ask.model,
        "content": blocks,
        "stop_reason": "max_tokens" if reply.is_cut else stop_reason,
        "stop_sequence": None,
        "usage": {
            "input_tokens": max(0, (reply.prompt_tokens or 0) - cached_tokens),
            "cache_read_input_tokens": cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": reply.completion_tokens or 0,
        },
    }


def events(response: Json) -> Iterator[Event]:
    begun: Json = response | {"content": [], "stop_reason": None, "usage": response["usage"] | {"output_tokens": 0}}
    yield _event("message_start", message=begun)
    for index, block in enumerate(response["content"]):
        empty = {key: type(block[key])() for key in ("text", "thinking", "signature", "input") if key in block}
        yield _event("content_block_start", index=index, content_block=block | empty)
        for key in empty:
            delta = {"type": f"{key}_delta", key: block[key]}
            if key == "input":
                delta = {"type": "input_json_delta", "partial_json": json.dumps(block[key], ensure_ascii=False)}
            yield _event("content_block_delta", index=index, delta=delta)
        yield _event("content_block_stop", index=index)
    ending = {"stop_reason": response["stop_reason"], "stop_sequence": None}
    yield _event("message_delta", delta=ending, usage=response["usage"])
    yield _event("message_stop")


def _event(kind: str, **data: object) -> Event:
    return kind, {"type": kind, **data}


def error(code: str, message: str) -> Json:
    if code == wire.OVERFLOW:  # agents know an overflow by Anthropic's own words
        message = f"prompt is too long: {message}"
    return {"type": "error", "error": {"type": "invalid_request_error", "message": message}}


def error_event(code: str, message: str) -> Event:
    return "error", error(code, message)
