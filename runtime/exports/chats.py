"""`sft` and `dpo`: conversations, as TRL loads them."""

import contextlib
import copy
import json
import sqlite3
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
import pyarrow as pa

from rollmill.core.errors import ConfigError
from rollmill.core.loading.validation import validate
from rollmill.environments.outcomes import Flag
from rollmill.environments.values import Observation
from rollmill.policies.llm.reply_formats import reply_format_for
from rollmill.policies.llm.scripted_chat import UnwritableAction, transcript_for_actions
from rollmill.policies.llm.settings import PlaySettings
from rollmill.policies.models.responses import scrub_all
from rollmill.policies.transcript import Message, Transcript
from rollmill.runtime.dataset.descriptions import described_in, with_plain
from rollmill.runtime.dataset.reader import StoredRun
from rollmill.runtime.exports.chat_images import ImagesFound, image_urls, with_placeholders
from rollmill.runtime.exports.files import MESSAGES
from rollmill.runtime.exports.format import ORIGIN_COLUMNS, UNSAFE, Format, LeftOut, origin
from rollmill.runtime.exports.options import Options
from rollmill.runtime.exports.reasons import Reason
from rollmill.runtime.exports.threads import is_tree, main_thread, threads_of
from rollmill.runtime.rollouts import Rollout

_RENDERED = (
    "These conversations were rendered from a scripted policy's observations and actions. No model had them: "
    "if the policy called a model itself, its prompts and replies were not recorded. "
    "To record those, use the policy agent."
)


@dataclass(frozen=True, slots=True)
class _Chat:
    """An episode's conversation, split where the model first replies."""

    prompt: list[Message]
    completion: list[Message]
    """From the model's first turn to its last."""
    tools: str | None
    """As JSON."""


class Chats(Format):
    """The base of the formats that hold conversations. A scripted episode is rendered as if a model had played it."""

    # Every reply in a conversation is trained on, and a malformed one may not even be as the model wrote it.
    barred = (*UNSAFE, Flag.MALFORMED_REPLY)
    allowable: tuple[str, ...] = barred
    takes_several_runs = True
    gains_columns = True

    def __init__(self, run: StoredRun, options: Options) -> None:
        super().__init__(run, options)
        self._settings = validate(PlaySettings, options.policy)
        self._description = described_in(run.manifest)
        reply_format_for(self._settings, self._description)  # raises ConfigError if they do not suit the environment

    def _chats_of(self, episode: Rollout, *, only_main: bool = False) -> list[_Chat]:
        """One, or one for each thread of an agent. A change that its text needs is added to the episode's flags."""
        flags = set(episode.flags)
        if episode.messages is None:
            transcript = self._render(episode)
            replies = [call.reply for call in transcript.calls]
            chats = [_split_chat(transcript.messages, replies, transcript.tools, flags)]
            self.warning = _RENDERED
        elif self._settings.model_fields_set:
            raise ConfigError("--set is for scripted episodes; a model's conversation is exported as it happened")
        elif is_tree(episode):
            chats = self._chats_of_agent(episode, flags, only_main)
        else:
            replies = [call["reply"] for call in episode.calls]
            chats = [_split_chat(episode.messages, replies, episode.tools, flags)]
        episode.flags[:] = sorted(map(str, flags))
        return chats

    def _chats_of_agent(self, episode: Rollout, flags: set[str], only_main: bool) -> list[_Chat]:
        threads = threads_of(episode)
        if not threads:
            raise LeftOut(Reason.NO_TURN)
        self.count_joins(sum(len(thread.calls) for thread in threads), len(threads))
        return [
            _split_chat(
                [copy.deepcopy(message) for message in thread.messages(episode)],
                list(thread.calls),
                thread.tools,
                flags,
            )
            for thread in ([main_thread(threads, episode)] if only_main else threads)
        ]

    def _message_columns(self, **columns: list[Message]) -> dict[str, Any]:
        """The same columns, with their images moved to a column of their own. Raises ImagesFound if there is none."""
        urls = [url for messages in columns.values() for url in image_urls(messages)]
        if "images" in self.schema.names:
            return {name: with_placeholders(messages) for name, messages in columns.items()} | {"images": urls}
        if urls:
            raise ImagesFound
        return columns

    def _render(self, episode: Rollout) -> Transcript:
        description = self._description
        if episode.description:
            description = with_plain(description, episode.description)
        try:
            return transcript_for_actions(
                self._settings, description, episode.task, _observations_acted_on(episode), episode.actions
            )
        except UnwritableAction:
            raise LeftOut(Reason.ACTION_A_MODEL_COULD_NOT_WRITE) from None


def _observations_acted_on(episode: Rollout) -> Iterator[Observation]:
    for step in range(episode.steps):
        reward = episode.rewards[step - 1] if step else 0.0
        yield Observation(episode.observations[step], reward, metadata=episode.infos[step], image=episode.images[step])


def _split_chat(
    messages: list[Message], replies: list[int], tools: list[dict[str, Any]] | None, flags: set[str]
) -> _Chat:
    """`replies` are the places of the model's messages."""
    if not replies:
        raise LeftOut(Reason.NO_TURN)
    messages = messages[: replies[-1] + 1]
    _adapt_tool_calls(messages, flags)
    for message in messages:
        _adapt_reasoning(message)
    tools_json = json.dumps(tools, ensure_ascii=False) if tools else None
    return _Chat(prompt=messages[: replies[0]], completion=messages[replies[0] :], tools=tools_json)


def _adapt_tool_calls(messages: list[Message], flags: set[str]) -> None:
    """Chat templates want a call's arguments as a mapping, and a result to name its tool."""
    tool_names: dict[str, str] = {}
    for message in messages:
        for call in message.get("tool_calls") or ():
            function = call["function"]
            # A call in a task's own prompt may already have a mapping, or text that is not JSON.
            with contextlib.suppress(KeyError, TypeError, ValueError):
                function["arguments"] = scrub_all(json.loads(function["arguments"]), flags)  # escapes are now text
            if "id" in call:
                tool_names[call["id"]] = function["name"]
        if message.get("tool_call_id") in tool_names:
            message["name"] = tool_names[message["tool_call_id"]]


def _adapt_reasoning(message: Message) -> None:
    """Servers and chat templates each have their own name for it, and a template ignores the others."""
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    if not reasoning or not isinstance(reasoning, str):
        return
    message["reasoning_content"] = reasoning
    if not (message.get("tool_calls") and message.get("content")):  # gpt-oss's template refuses all three at once
        message["thinking"] = reasoning


class Sft(Chats):
    """`sft`: one conversation for each episode, or for each of an agent's threads."""

    schema = pa.schema(
        [
            ("messages", MESSAGES),
            ("tools", pa.string()),
            *ORIGIN_COLUMNS,
            ("sample", pa.int32()),
            ("reward", pa.float64()),
        ]
    )

    def __init__(self, run: StoredRun, options: Options) -> None:
        super().__init__(run, options)
        policy = run.manifest.config["policy"]
        if policy["type"] == "agent" or policy.get("latest_pages"):  # given these, TRL trains only on the completion
            self.schema = pa.schema(
                [*self.schema, ("prompt", MESSAGES), ("completion", MESSAGES), ("part", pa.int32())]
            )

    def rows_of(self, episode: Rollout, advantage: float | None, is_best: bool) -> Iterator[dict[str, Any]]:
        for part, chat in enumerate(self._chats_of(episode)):
            if is_tree(episode):
                _mark_as_context(chat.prompt)
            row = {
                **self._message_columns(messages=chat.prompt + chat.completion),
                "tools": chat.tools,
                **origin(episode),
                "sample": episode.sample,
                "reward": episode.total_reward,
            }
            if "part" in self.schema.names:
                start = len(chat.prompt)
                row |= {"prompt": row["messages"][:start], "completion": row["messages"][start:], "part": part}
            yield row


def _mark_as_context(prompt: list[Message]) -> None:
    """These turns are trained on in another row, or the model never wrote them. `weight` is OpenAI's word for it."""
    for message in prompt:
        if message["role"] == "assistant":
            message["weight"] = 0


@dataclass(frozen=True, slots=True)
class _Half:
    """One of the two episodes of a preference pair."""

    chat: _Chat
    reward: float | None
    sample: int
    flags: list[str]
    stop_reason: str


class _WaitingHalves:
    """The first episode of each pair, until the second is read. On disk, as the two can be a whole run apart."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")  # a temporary file, which SQLite removes
        self._database.execute("CREATE TABLE halves (round, task, half, PRIMARY KEY (round, task))")

    def add(self, group: tuple[int, int], half: _Half) -> None:
        self._database.execute("INSERT INTO halves VALUES (?, ?, ?)", (*group, json.dumps(msgspec.to_builtins(half))))

    def pop(self, group: tuple[int, int]) -> _Half | None:
        found = self._database.execute("SELECT half FROM halves WHERE round = ? AND task = ?", group).fetchone()
        if found is None:
            return None
        self._database.execute("DELETE FROM halves WHERE round = ? AND task = ?", group)
        return self._decode(found[0])

    def __iter__(self) -> Iterator[_Half]:
        for (text,) in self._database.execute("SELECT half FROM halves"):
            yield self._decode(text)

    @staticmethod
    def _decode(text: str) -> _Half:
        values = json.loads(text)  # not msgspec's parser, since a message may hold NaN or a lone surrogate
        chat = _Chat(**values.pop("chat"))
        return _Half(chat, **values)

    def close(self) -> None:
        self._database.close()


class Dpo(Chats):
    """`dpo`: one row for each group, with its best episode as chosen and its worst as rejected."""

    schema = pa.schema(
        [
            ("prompt", MESSAGES),
            ("chosen", MESSAGES),
            ("rejected", MESSAGES),
            ("tools", pa.string()),
            *ORIGIN_COLUMNS,
            ("chosen_reward", pa.float64()),
            ("rejected_reward", pa.float64()),
            ("chosen_sample", pa.int32()),
            ("rejected_sample", pa.int32()),
        ]
    )
    # An ungraded episode cannot be ranked.
    allowable = (Flag.CUT_GENERATION, Flag.FALLBACK_ACTION, Flag.MALFORMED_REPLY)
    wants_pairs = True

    def __init__(self, run: StoredRun, options: Options) -> None:
        if options.best:
            raise ConfigError("--best cannot be used with dpo, which pairs each group's best with its worst")
        super().__init__(run, options)
        self._waiting = _WaitingHalves()

    def rows_of(self, episode: Rollout, advantage: float | None, is_best: bool) -> Iterator[dict[str, Any]]:
        (chat,) = self._chats_of(episode, only_main=True)
        half = _Half(chat, episode.total_reward, episode.sample, episode.flags, episode.stop_reason)
        group = (episode.round, episode.task_index)
        earlier = self._waiting.pop(group)
        if earlier is None:
            self._waiting.add(group, half)
            return
        if reason := _why_not_a_pair(earlier.chat, half.chat):
            self._withdraw(earlier, reason)
            raise LeftOut(reason)

        chosen = half if is_best else earlier
        rejected = earlier if is_best else half
        yield {
            **self._message_columns(
                prompt=chosen.chat.prompt, chosen=chosen.chat.completion, rejected=rejected.chat.completion
            ),
            "tools": chosen.chat.tools,
            **origin(episode),
            "chosen_reward": chosen.reward,
            "rejected_reward": rejected.reward,
            "chosen_sample": chosen.sample,
            "rejected_sample": rejected.sample,
        }

    def _withdraw(self, half: _Half, reason: Reason) -> None:
        """It was counted as exported when it was read, before its partner was known."""
        self.left_out[reason] += 1
        self.flags -= Counter(half.flags)
        self.stop_reasons -= Counter([half.stop_reason])

    def close(self) -> None:
        for half in self._waiting:
            self._withdraw(half, Reason.NOT_IN_A_PAIR)
        self._waiting.close()


def _why_not_a_pair(one: _Chat, other: _Chat) -> Reason | None:
    if one.prompt != other.prompt:
        return Reason.PROMPTS_DIFFER
    if one.completion == other.completion:
        return Reason.SAME_CONVERSATION
    if image_urls(one.completion + other.completion):
        return Reason.IMAGE_AFTER_PROMPT
    return None
