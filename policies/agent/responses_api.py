"""OpenAI's Responses, without stored state, as an `Api`."""

import itertools
import json
import time
from collections.abc import Iterator

from rollmill.policies.agent import wire
from rollmill.policies.agent.wire import Ask, Event, Json, Unsupported, present
from rollmill.policies.models.responses import Reply
from rollmill.policies.transcript import Message, reasoning_of

_STATEFUL = ("previous_response_id", "conversation", "background", "prompt")
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_CALLS = ("function_call", "custom_tool_call")

error = wire.openai_error


def read(body: Json) -> Ask:
    for name in _STATEFUL:
        if body.get(name):
            raise Unsupported(f"the proxy keeps no state for {name}; have the agent send its whole input each time")
    origins: dict[str, Json] = {}
    tools = list(_tools(body.get("tools") or [], None, origins))
    choice = body.get("tool_choice")
    if isinstance(choice, dict):
        choice = {"type": "function", "function": {"name": _flat_name(choice)}} if "name" in choice else choice["mode"]
    fields = present(response_format=_response_format((body.get("text") or {}).get("format")))
    return Ask(
        messages=_messages(body.get("instructions"), body["input"]),
        fields=wire.with_tools(fields, tools, choice, body.get("parallel_tool_calls")),
        max_tokens=wire.positive(body.get("max_output_tokens")),
        model=str(body.get("model")),
        is_streamed=bool(body.get("stream")),
        tool_origins=origins,
    )


def _flat_name(item: Json) -> str:
    return f"{item['namespace']}__{item['name']}" if item.get("namespace") else str(item["name"])


def _tools(tools: list[Json], namespace: str | None, origins: dict[str, Json]) -> Iterator[Json]:
    """Tools that the provider itself would run, such as its web search, are left out."""
    for tool in tools:
        if tool["type"] == "namespace":
            yield from _tools(tool["tools"], tool["name"], origins)
        elif tool["type"] in ("function", "custom"):
            is_custom = tool["type"] == "custom"
            origin = present(type=_CALLS[is_custom], name=tool["name"], namespace=namespace)
            name = _flat_name(origin)
            origins[name] = origin
            yield wire.function_tool(name, tool.get("description"), _FREE_TEXT if is_custom else tool.get("parameters"))


def _response_format(given: Json | None) -> Json | None:
    if not given or given["type"] == "text":
        return None
    if given["type"] != "json_schema":
        return given
    return {"type": "json_schema", "json_schema": {key: value for key, value in given.items() if key != "type"}}


def _messages(instructions: str | None, items: str | list[Json]) -> list[Message]:
    """A turn of the model is several items here, and one message there."""
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    messages: list[Message] = [{"role": "system", "content": instructions}] if instructions else []
    images: list[Json] = []
    for item in items:
        kind = item.get("type") or "message"
        if kind in ("function_call_output", "custom_tool_call_output"):
            messages.append(wire.tool_result(item["call_id"], _parts(item["output"]), images))
            continue
        if images:
            messages.append({"role": "user", "content": images})
            images = []
        if kind == "message" and item["role"] != "assistant":
            _add_others_message(messages, item)
        else:
            _add_to_models_turn(messages, kind, item)
    return [*messages, {"role": "user", "content": images}] if images else messages


def _add_others_message(messages: list[Message], item: Json) -> None:
    role = "user" if item["role"] == "user" else "system"
    parts = _parts(item["content"])
    if role == "system" and [message["role"] for message in messages] == ["system"]:  # templates take only one
        parts = [wire.text_part(messages.pop()["content"]), *parts]
    messages.append({"role": role, "content": wire.as_content(parts)})


def _add_to_models_turn(messages: list[Message], kind: str, item: Json) -> None:
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": ""})
    turn = messages[-1]
    if kind == "message":
        turn["content"] += "".join(part["text"] for part in _parts(item["content"]))
    elif kind == "reasoning":
        if text := "".join(part["text"] for part in item.get("content") or item.get("summary") or ()):
            turn["reasoning_content"] = text
    elif kind in _CALLS:
        is_custom = kind == "custom_tool_call"
        arguments = json.dumps({"input": item["input"]}, ensure_ascii=False) if is_custom else item["arguments"]
        turn.setdefault("tool_calls", []).append(wire.function_call(item["call_id"], _flat_name(item), arguments))
    else:
        raise Unsupported(f'the proxy cannot pass on an input item of the type "{kind}"')


def _parts(content: str | list[Json]) -> list[Json]:
    if isinstance(content, str):
        return [wire.text_part(content)]
    parts = []
    for part in content:
        if part["type"] in ("input_text", "output_text", "text", "refusal"):
            parts.append(wire.text_part(part.get("text") or part.get("refusal") or ""))
        elif part["type"] == "input_image" and part.get("image_url"):
            parts.append(wire.image_part(part["image_url"]))
        else:
            raise Unsupported(f'the proxy cannot pass on a content part of the type "{part["type"]}", or a file id')
    return parts


def write(ask: Ask, reply: Reply, name: str) -> Json:
    input_tokens = reply.prompt_tokens or 0
    output_tokens = reply.completion_tokens or 0
    return {
        "id": f"resp_{name}",
        "object": "response",
        "created_at": int(time.time()),
        "status": "incomplete" if reply.is_cut else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if reply.is_cut else None,
        "error": None,
        "model": ask.model,
        "output": list(_output(ask, reply.message, name)),
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": {
            "input_tokens": input_tokens,
            "input_tokens_details": {"cached_tokens": reply.cached_tokens or 0},
            "output_tokens": output_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": input_tokens + output_tokens,
        },
    }


def _output(ask: Ask, message: Message, name: str) -> Iterator[Json]:
    if reasoning := reasoning_of(message):
        yield {"type": "reasoning", "id": f"rs_{name}", "summary": [{"type": "summary_text", "text": reasoning}]}
    if message["content"] or "tool_calls" not in message:
        part = {"type": "output_text", "text": message["content"], "annotations": [], "logprobs": []}
        yield {"type": "message", "id": f"msg_{name}", "role": "assistant", "status": "completed", "content": [part]}
    for number, call in enumerate(message.get("tool_calls", ())):
        function = call["function"]
        origin = ask.tool_origins.get(function["name"], {"type": "function_call", "name": function["name"]})
        item = origin | {"id": f"fc_{name}_{number}", "call_id": call["id"], "status": "completed"}
        if origin["type"] == "custom_tool_call":
            yield item | {"input": str((wire.arguments_of(call) or {}).get("input", ""))}
        else:
            yield item | {"arguments": function["arguments"]}


def events(response: Json) -> Iterator[Event]:
    begun: Json = response | {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
    steps = itertools.chain(
        [("created", {"response": begun}), ("in_progress", {"response": begun})],
        *(_item_events(index, item) for index, item in enumerate(response["output"])),
        [(response["status"], {"response": response})],
    )
    for number, (kind, data) in enumerate(steps):
        yield f"response.{kind}", {"type": f"response.{kind}", "sequence_number": number, **data}


def _item_events(index: int, item: Json) -> Iterator[tuple[str, Json]]:
    place = {"output_index": index, "item_id": item["id"]}
    empty = {key: type(item[key])() for key in ("content", "summary", "arguments", "input") if key in item}
    yield "output_item.added", {"output_index": index, "item": item | empty}
    if item["type"] == "message":
        (part,) = item["content"]
        place["content_index"] = 0
        yield "content_part.added", place | {"part": part | {"text": ""}}
        yield "output_text.delta", place | {"delta": part["text"], "logprobs": []}
        yield "output_text.done", place | {"text": part["text"], "logprobs": []}
        yield "content_part.done", place | {"part": part}
    elif item["type"] == "function_call":
        yield "function_call_arguments.delta", place | {"delta": item["arguments"]}
        yield "function_call_arguments.done", place | {"arguments": item["arguments"], "name": item["name"]}
    yield "output_item.done", {"output_index": index, "item": item}


def error_event(code: str, message: str) -> Event:
    response = {"object": "response", "status": "failed", "output": [], **error(code, message)}
    return "response.failed", {"type": "response.failed", "sequence_number": 0, "response": response}
