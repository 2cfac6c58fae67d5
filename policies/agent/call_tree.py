"""An agent's calls as a tree. Each message is stored once, so a record grows with the conversation's length."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import cast

import msgspec

from rollmill.environments.outcomes import Flag
from rollmill.policies.agent.wire import Json, arguments_of
from rollmill.policies.models.recording import record_reply
from rollmill.policies.models.responses import Reply, scrub_all
from rollmill.policies.token_paths import TokenPaths
from rollmill.policies.transcript import Call, Message, Transcript, reasoning_of, spans_of

_ENCODER = msgspec.json.Encoder(order="sorted")


@dataclass(slots=True, eq=False)
class _Node:
    """One message, at the end of the one path of messages that leads to it."""

    message: Message
    children: dict[bytes, "_Node"] = field(default_factory=dict)
    """By each form in which the agent has sent them."""
    replies: list["_Node"] = field(default_factory=list)
    """Of the calls whose prompt ended here."""
    place: int | None = None
    """In the transcript, once a call that holds it is recorded."""
    call: int | None = None
    """The call whose reply it is."""
    last_call: int | None = None
    """The latest call whose prompt held it."""


@dataclass(frozen=True, slots=True)
class Prompt:
    """A request's messages, as they will be sent and stored."""

    nodes: list[_Node]
    tools: list[Json]

    @property
    def messages(self) -> list[Message]:
        return [node.message for node in self.nodes]


class CallTree:
    """One attempt's transcript. The session calls `prompt_of` before each model call, and `record` after it."""

    def __init__(self, flags: set[str]) -> None:
        self.transcript = Transcript()
        self._flags = flags
        self._root = _Node({})
        self._places: dict[bytes, int] = {}
        self._tool_places: dict[bytes, int] = {}
        self._replies_with_calls: dict[str, Message] = {}
        self._tokens = TokenPaths()
        self._prompt_lengths: list[int] = []

    def prompt_of(self, messages: list[Message], tools: list[Json]) -> Prompt:
        """A reply that comes back in another form, such as with its arguments spaced anew, gets the server's again."""
        nodes = []
        node = self._root
        for message in messages:
            key = _key_of(message)
            if key not in node.children:
                node.children[key] = self._new_child(node, message)
            node = node.children[key]
            nodes.append(node)
        return Prompt(nodes, tools)

    def _new_child(self, node: _Node, message: Message) -> _Node:
        message = scrub_all(message, self._flags)
        if message["role"] != "assistant":
            return _Node(message)
        gist = _gist_of(message)
        for reply in reversed(node.replies):
            if _gist_of(reply.message) == gist and _has_no_other_reasoning(message, reply.message):
                return reply
        # After a compaction there is no prefix to keep, but some servers need their own fields beside a tool call.
        original = self._replies_with_calls.get(gist)
        return _Node(original if original and _has_no_other_reasoning(message, original) else message)

    def record(self, prompt: Prompt, reply: Reply, first_step: int, policy_version: int) -> Call:
        calls = self.transcript.calls
        number = len(calls)
        parent = _parent_of(prompt.nodes)
        nearest = next((node.last_call for node in reversed(prompt.nodes) if node.last_call is not None), None)
        prefix_call = nearest if parent is None else parent
        self._store(prompt.nodes, number, parent)
        reply_place = self._store_reply(reply.message, number, prompt.nodes[-1])

        head, start = _as_head_and_rest(_spans_of(prompt.nodes), reply_place)
        call = Call(head, start, reply_place, first_step, policy_version=policy_version)
        call.parent = parent
        call.prefix_call = prefix_call
        shared = 0 if parent is None else self._prompt_lengths[parent]
        call.prompt_spans = _spans_of(prompt.nodes[shared:])
        self._prompt_lengths.append(len(prompt.nodes))
        call.tool_indices = [self._place_of_tool(tool) for tool in prompt.tools]
        earlier_ids = self._tokens.ids_of(prefix_call) if reply.tokens and prefix_call is not None else None
        record_reply(reply, call, earlier_ids)
        self._tokens.add(prefix_call, call.prefix_length, (call.new_prompt_ids or []) + (call.completion_ids or []))
        calls.append(call)
        return call

    def _store(self, nodes: list[_Node], number: int, parent: int | None) -> None:
        """Give each message a place. What follows a reply is simply appended, which keeps a plain loop in one span."""
        messages = self.transcript.messages
        follows_parent = False
        for node in nodes:
            if node.place is None:
                key = _key_of(node.message)
                if follows_parent or not self.transcript.calls or key not in self._places:
                    self._places[key] = len(messages)
                    messages.append(node.message)
                node.place = self._places[key]
            if node.call is not None:
                follows_parent = node.call == parent
            elif node.message["role"] == "assistant":
                follows_parent = False
            node.last_call = number

    def _store_reply(self, message: Message, number: int, end_of_prompt: _Node) -> int:
        """Returns its place."""
        place = len(self.transcript.messages)
        key = _key_of(message)
        self.transcript.messages.append(message)
        self._places[key] = place
        node = _Node(message, place=place, call=number)
        end_of_prompt.replies.append(node)
        end_of_prompt.children[key] = node
        if "tool_calls" in message:
            self._replies_with_calls[_gist_of(message)] = message
        return place

    def _place_of_tool(self, tool: Json) -> int:
        key = _key_of(tool)
        if key not in self._tool_places:
            tools = self.transcript.tools = self.transcript.tools or []
            self._tool_places[key] = len(tools)
            tools.append(tool)
        return self._tool_places[key]


def _spans_of(nodes: list[_Node]) -> list[list[int]]:
    """Each of these nodes has been given its place."""
    return spans_of(cast(int, node.place) for node in nodes)


def _key_of(value: Json) -> bytes:
    try:
        return _ENCODER.encode(value)
    except UnicodeEncodeError:  # half a surrogate pair
        return json.dumps(value, sort_keys=True).encode()


def _gist_of(message: Message) -> str:
    """What stays the same when a client parses a reply and writes it out again."""
    content = message.get("content") or ""
    text = content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
    calls = [
        (call.get("id"), call["function"]["name"], arguments_of(call) or {}) for call in message.get("tool_calls", ())
    ]
    return json.dumps([text.strip(), calls], sort_keys=True)


def _has_no_other_reasoning(message: Message, reply: Message) -> bool:
    return reasoning_of(message).strip() in ("", reasoning_of(reply).strip())


def _parent_of(nodes: list[_Node]) -> int | None:
    """The last call whose whole prompt is followed here by a turn of the model, even one that the agent rewrote."""
    for before, node in _pairs_from_the_end(nodes):
        if node.call is not None:
            return node.call
        if before.replies and node.message["role"] == "assistant":
            return before.replies[-1].call
    return None


def _pairs_from_the_end(nodes: list[_Node]) -> Iterator[tuple[_Node, _Node]]:
    return ((nodes[at - 1], nodes[at]) for at in range(len(nodes) - 1, 0, -1))


def _as_head_and_rest(spans: list[list[int]], reply: int) -> tuple[int | None, int | None]:
    """`prompt_head` and `prompt_from`, where those can say the same as the spans."""
    match spans:
        case [[start, end]] if end == reply:
            return 0, start
        case [[0, head]]:
            return head, reply
        case [[0, head], [start, end]] if end == reply:
            return head, start
    return None, None


def repair_tool_calls(reply: Reply, number: int) -> None:
    """A result needs an id to answer to, and some servers give none, or the same one twice."""
    seen = {""}
    for index, call in enumerate(reply.message.get("tool_calls", ())):
        if call["id"] in seen:
            call["id"] = f"call_{number}_{index}"
            reply.flags.add(Flag.TOOL_CALL_REWRITTEN)
        seen.add(call["id"])
        if arguments_of(call) is None:
            reply.flags.add(Flag.MALFORMED_REPLY)
