"""An episode's messages as one timeline: each tool call with its result, and each reply with its call and its steps."""

import bisect
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Any

from rollmill._viewer.steps import STEPS_PER_PAGE, error_in, reward_text
from rollmill.environments.outcomes import Flag
from rollmill.environments.values import Action
from rollmill.policies.llm.thinking import without_thinking
from rollmill.policies.transcript import Message, prompt_places
from rollmill.runtime.analysis.browsing.texts import content_of, fields_of, reasoning_of, tool_calls_of
from rollmill.runtime.rollouts import Rollout

SUMMARY_LENGTH = 120

_PICTURE_URL = re.compile(r"data:image/(png|jpeg|gif|webp);base64,")
_ERROR = re.compile(r"\s*error\b", re.IGNORECASE)
_CALL_FIELDS = (
    "parent",
    "model",
    "policy_version",
    "finish_reason",
    "prompt_tokens",
    "completion_tokens",
    "cached_tokens",
    "cost",
    "latency",
    "step_count",
)

ToolCall = tuple[int, int]
"""The place of a message, and which of its tool calls."""


class Conversation:
    """How the messages, the calls and the steps of one episode belong together."""

    def __init__(self, episode: Rollout) -> None:
        self._episode = episode
        self._messages = episode.messages or []
        self._calls = episode.calls
        self._call_by_reply = {call["reply"]: number for number, call in enumerate(self._calls)}
        self.is_tree = any(call["prompt_spans"] is not None for call in self._calls)
        self._results = dict(pair for thread in self._threads() for pair in self._results_in(thread))
        self._result_places = set(self._results.values())
        self._step_by_tool_call: dict[ToolCall, int] = {}
        self._other_steps: dict[int, list[int]] = defaultdict(list)
        """By a reply's place: the steps that it led to, other than by its tool calls."""
        for call in self._calls:
            self._assign_steps(call)
        self.tool_steps = set(self._step_by_tool_call.values())
        # An agent's calls need not be in the order of their steps.
        self._latest_steps = list(accumulate((call["first_step"] for call in self._calls), max))

    def _threads(self) -> list[Iterable[int]]:
        """Runs of places in which a tool's result follows its call. An id may be used again in another."""
        if not self.is_tree:
            return [range(len(self._messages))]
        return [[place for start, end in call["prompt_spans"] for place in range(start, end)] for call in self._calls]

    def _results_in(self, thread: Iterable[int]) -> Iterator[tuple[ToolCall, int]]:
        waiting: dict[str, ToolCall] = {}
        for place in thread:
            message = self._messages[place]
            if message["role"] == "tool" and (tool_call := waiting.pop(str(message.get("tool_call_id")), None)):
                yield tool_call, place
            for position, call in enumerate(tool_calls_of(message)):
                waiting[call["id"]] = place, position

    def _assign_steps(self, call: dict[str, Any]) -> None:
        place = call["reply"]
        first = call["first_step"] + 1
        steps = list(range(first, min(first + call["step_count"], self._episode.steps + 1)))
        tool_calls = tool_calls_of(self._messages[place])
        is_one_to_one = not self.is_tree and len(steps) == len(tool_calls)
        for position, tool_call in enumerate(tool_calls):
            if steps and (is_one_to_one or self._was_played((place, position), tool_call["name"], steps[0])):
                self._step_by_tool_call[place, position] = steps.pop(0)
        if Flag.FALLBACK_ACTION in (call["flags"] or ()) and first <= self._episode.steps:
            steps.append(first)
        self._other_steps[place] = steps

    def _was_played(self, tool_call: ToolCall, name: str, step: int) -> bool:
        action = self._episode.actions[step - 1]
        if self.is_tree:  # an agent has tools of its own too, and may put a server's name before the environment's
            return isinstance(action, Action) and name.endswith(action.name)
        # The player answers an unusable call itself, and plays the others in order.
        return not self._is_answered_by_error(tool_call) or self._episode.infos[step].get("error") is True

    def _is_answered_by_error(self, tool_call: ToolCall) -> bool:
        return tool_call in self._results and bool(_ERROR.match(content_of(self._messages[self._results[tool_call]])))

    def places_of_page(self, page: int) -> range:
        """From the reply that led to the page's first step, up to the one that led to the next page's."""
        start = page * STEPS_PER_PAGE
        stop = start + STEPS_PER_PAGE
        end = len(self._messages) if stop > self._episode.steps else self._reply_that_led_to(stop)
        return range(self._reply_that_led_to(start) if page else 0, end)

    def _reply_that_led_to(self, step: int) -> int:
        number = bisect.bisect_left(self._latest_steps, step - 1)
        return int(self._calls[number]["reply"]) if number < len(self._calls) else len(self._messages)

    def places_of_call(self, number: int) -> list[int]:
        """What the model was sent, and its reply."""
        return [*prompt_places(self._calls, number), self._calls[number]["reply"]]

    def calls(self) -> list[dict[str, Any]]:
        """Each with a `summary` of its reply."""
        return [
            self._call(number) | {"summary": _summary(self._messages[call["reply"]])}
            for number, call in enumerate(self._calls)
        ]

    def _call(self, number: int) -> dict[str, Any]:
        call = self._calls[number]
        return {"number": number, "flags": call["flags"] or [], **{name: call[name] for name in _CALL_FIELDS}}

    def message(self, place: int) -> dict[str, Any]:
        """One that `is_result` is also in the `tool_uses` of the reply that it answers."""
        message = self._messages[place]
        number = self._call_by_reply.get(place)
        call = None if number is None else self._call(number)
        tool_calls = tool_calls_of(message)
        return {
            "place": place,
            "role": message["role"],
            "reasoning": reasoning_of(message),
            **_content(message),
            "thinking": _thinking_in(content_of(message)) if message["role"] == "assistant" else "",
            "tool_uses": [self._tool_use((place, position), one) for position, one in enumerate(tool_calls)],
            "is_result": place in self._result_places,
            "steps": self._other_steps.get(place, []),
            "call": call,
        }

    def _tool_use(self, key: ToolCall, tool_call: dict[str, Any]) -> dict[str, Any]:
        use = tool_call | {"fields": fields_of(tool_call["arguments"]), "result": None, "step": None, "reward": None}
        if key in self._results:
            content = _content(self._messages[self._results[key]])
            use["result"] = content | {"fields": fields_of(content["text"])}
        step = self._step_by_tool_call.get(key)
        if step is None:
            return use | {"error": "error" if self._is_answered_by_error(key) else None}
        error = error_in(self._episode.observations[step], self._episode.infos[step])
        return use | {"step": step, "reward": reward_text(self._episode.rewards[step - 1]), "error": error}


def _content(message: Message) -> dict[str, Any]:
    """`attachments` names the parts that the page cannot show, such as a picture that is on another site."""
    images = []
    attachments = []
    for part in message["content"] if isinstance(message.get("content"), list) else ():
        image = part.get("image_url")
        url = str(image.get("url") if isinstance(image, dict) else image)
        if _PICTURE_URL.match(url):
            images.append(url)
        elif image:
            attachments.append(f"image: {url[:SUMMARY_LENGTH]}")
        elif "text" not in part and "refusal" not in part:
            attachments.append(str(part.get("type")))
    return {"text": content_of(message), "images": images, "attachments": attachments}


def _thinking_in(text: str) -> str:
    """The start of a reply, if the server left the model's thinking there. Its tags stay, so that nothing is hidden."""
    answer = without_thinking(text).strip()
    whole = text.rstrip()
    thinking = whole[: len(whole) - len(answer)] if whole.endswith(answer) else ""
    return thinking if thinking.strip() else ""


def _summary(reply: Message) -> str:
    calls = " ".join(f"{call['name']}({call['arguments'][:SUMMARY_LENGTH]})" for call in tool_calls_of(reply))
    return (calls or without_thinking(content_of(reply)))[:SUMMARY_LENGTH]
