"""Builds the list of chat messages of one episode."""

import json
from typing import Any

from rollmill.environments.question import is_content_parts, question_in
from rollmill.environments.scrubbing import scrub
from rollmill.policies.llm.images import image_part
from rollmill.policies.models.responses import KEPT_FIELDS, scrub_all
from rollmill.policies.transcript import Message, is_conversation

# Task files also keep notes in their messages, such as a language, and servers refuse fields that they do not know.
_CHAT_FIELDS = {"name", "tool_calls", "tool_call_id", "function_call", "audio", "cache_control", *KEPT_FIELDS}


class MessageBuilder:
    """Appends an `LLMPlayer`'s side of the conversation to its transcript, scrubbing all text on the way.

    What the user's side has to say is held back until `flush`, and then goes as one message, because some chat
    templates refuse two user messages in a row.
    """

    def __init__(self, messages: list[Message], flags: set[str]) -> None:
        self._messages = messages
        self._flags = flags
        self._pending_texts: list[str] = []
        self._pending_images: list[bytes] = []
        self._pending_start: Message | None = None  # the task's last user message, if that is more than a text
        self._task_question: object = None  # what `question` shows of a task's last message that is not pending text

    def append(self, role: str, text: str, **fields: str) -> None:
        """Add a whole message at once, ahead of what is pending."""
        self._messages.append({"role": role, "content": scrub(text, self._flags), **fields})

    def add_text(self, text: str) -> None:
        """Add a paragraph to the next user message."""
        self._pending_texts.append(text)

    def add_images(self, images: list[bytes]) -> None:
        """Add encoded images to the next user message."""
        self._pending_images += images

    def retract_text(self, text: str) -> None:
        """Take back the last pending paragraph, if it is this one."""
        if self._pending_texts and self._pending_texts[-1] == text:
            self._pending_texts.pop()

    def add_task_prompt(self, prompt: Any) -> None:
        """A task's `prompt` is text, any other JSON value, or a conversation, as trainers' task files hold."""
        if prompt is None:
            return
        if not is_conversation(prompt):
            self.add_text(_as_text(prompt))
            return
        *earlier, last = [scrub_all(_chat_message(message), self._flags) for message in prompt]
        for message in earlier:
            self._add_task_message(message)

        is_plain_text = isinstance(last["content"], str) and set(last) == {"role", "content"}
        if last["role"] == "user" and is_plain_text:
            self.add_text(last["content"])  # the first observation joins it
            return
        if last["role"] == "user":
            self._pending_start = last
        else:
            self._add_task_message(last)
        if last["role"] != "system":  # servers want a user message after that
            self._task_question = question_in(prompt)

    def repeats_task_prompt(self, text: str) -> bool:
        """Whether this only repeats the end of the task's conversation, which cannot be retracted as a text can."""
        return text == self._task_question

    def _add_task_message(self, message: Message) -> None:
        if message["role"] == "system" and self._has_only_system_message():
            self._messages[0] = _followed_by(message, self._messages[0]["content"])
        else:
            self._messages.append(message)

    def _has_only_system_message(self) -> bool:
        return len(self._messages) == 1 and self._messages[0]["role"] == "system"

    @property
    def has_pending_content(self) -> bool:
        """Whether the next user message would be more than an empty text."""
        return any(self._pending_texts) or bool(self._pending_images or self._pending_start)

    def pending_message(self) -> Message | None:
        """The user message that `flush` would add."""
        content = self._pending_content()
        if self._pending_start:
            return _followed_by(self._pending_start, content)
        return None if content is None else {"role": "user", "content": content}

    def _pending_content(self) -> str | list[dict[str, Any]] | None:
        if not self._pending_texts and not self._pending_images:
            return None
        text = scrub(paragraphs(self._pending_texts), self._flags)
        if not self._pending_images:
            return text
        # Tool messages cannot carry images, so theirs follow in this one.
        parts = [{"type": "text", "text": text or "The image that came with the result:"}]
        parts.extend(map(image_part, self._pending_images))
        return parts

    def flush(self) -> None:
        if message := self.pending_message():
            self._messages.append(message)
        self._pending_texts.clear()
        self._pending_images.clear()
        self._pending_start = None


def paragraphs(texts: list[str]) -> str:
    """The texts that are not empty, with a blank line between each two."""
    return "\n\n".join(filter(None, texts))


def _chat_message(given: Message) -> Message:
    """A task's message as servers take it. Parquet gives each message the keys of all the others, set to null."""
    content = given.get("content")
    if is_content_parts(content):
        content = _without_nulls(content)
    elif content is not None:
        content = _as_text(content)
    message = {"role": given["role"], "content": content}
    for name, value in given.items():
        if name in _CHAT_FIELDS and value is not None and value != []:
            message[name] = value
    if isinstance(message.get("tool_calls"), list):
        message["tool_calls"] = [_without_nulls(_with_text_arguments(call)) for call in message["tool_calls"]]
    return message


def _with_text_arguments(call: Any) -> Any:
    """Files that were made for chat templates hold a call's arguments as a mapping, which servers refuse."""
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("arguments"), dict):
        return call
    return call | {"function": function | {"arguments": _as_text(function["arguments"])}}


def _without_nulls(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return value


def _followed_by(message: Message, more: str | list[dict[str, Any]] | None) -> Message:
    """The message, with more content after its own."""
    if not more:
        return message
    own = message["content"] or ""
    if isinstance(own, str) and isinstance(more, str):
        return message | {"content": paragraphs([own, more])}
    return message | {"content": _as_parts(own) + _as_parts(more)}


def _as_parts(content: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
    if isinstance(content, list):
        return content
    return [{"type": "text", "text": content}] if content else []


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
