"""The conversation that a model would have had, had it taken a scripted policy's actions.

It comes from the real player, fed replies that are written from the actions, so it cannot drift from what a run shows.
"""

import json
from collections.abc import Iterable
from typing import Any

import numpy as np

from rollmill.environments.values import Action, Description, Observation, Task
from rollmill.policies.contract import EndEpisode, EpisodeContext
from rollmill.policies.llm.action_formats import ActionFormat, DeclaredActions, SpaceActions
from rollmill.policies.llm.conversation import LLMPlayer
from rollmill.policies.llm.reply_formats import ConstrainedTextFormat, ReactFormat, ReplyFormat, ToolsFormat
from rollmill.policies.llm.settings import PlaySettings
from rollmill.policies.models.completions import Request
from rollmill.policies.models.responses import Reply
from rollmill.policies.transcript import Message, Transcript


class UnwritableAction(Exception):
    """No reply would be read as this action, as with one that the environment does not have."""


class _ScriptedModel:
    """Stands in for a model, and answers with the message that it was last given."""

    next_message: Message

    async def __call__(self, request: Request) -> Reply:
        return Reply(self.next_message)


def transcript_for_actions(
    settings: PlaySettings, environment: Description, task: Task, seen: Iterable[Observation], actions: Iterable[Any]
) -> Transcript:
    """The transcript of a model that answers each observation in `seen` with the action beside it.

    The chat exports call it, in the user's own process. Raises UnwritableAction if an action is read back changed.
    """
    model = _ScriptedModel()
    without_retries = settings.model_copy(update={"reply_attempts": 1, "on_invalid": "stop"})
    player = LLMPlayer(model, without_retries)
    player.start(EpisodeContext(0, task, environment))
    action_format = player.reply_format.action_format

    for observation, action in zip(seen, actions, strict=True):
        written = _as_value(action_format, action)
        model.next_message = _write_reply(player.reply_format, written)
        read_back = _as_value(action_format, _act_at_once(player, observation))
        if _json(read_back) != _json(written):
            raise UnwritableAction
    return player.transcript


def _act_at_once(player: LLMPlayer, observation: Observation) -> Any:
    """The scripted model never waits, so the player's coroutine ends in one step, and needs no event loop."""
    try:
        player.act(observation).send(None)
    except StopIteration as finished:
        return finished.value
    except EndEpisode:
        raise UnwritableAction from None
    raise AssertionError("the player waited for something other than its model")


def _as_value(action_format: ActionFormat, action: Any) -> Any:
    """The action as the value that a reply would hold, in one spelling, so that two can be compared."""
    is_message = action_format.environment.takes_messages and isinstance(action, str)
    if is_message:
        return action.strip()
    if isinstance(action_format, SpaceActions):
        return action
    if isinstance(action_format, DeclaredActions):
        return _as_named_call(action_format, action)
    return _as_text(action)


def _as_named_call(action_format: DeclaredActions, action: Any) -> dict[str, Any]:
    if isinstance(action, Action):
        name = action.name
        parameters: Any = action.parameters
    elif isinstance(action, dict):
        name = str(action.get("name"))
        parameters = action.get("parameters")
    else:
        name = str(action).strip()
        parameters = None
    declared_names = {spec.name.lower(): spec.name for spec in action_format.specs()}
    return {"name": declared_names.get(str(name).lower(), ""), "parameters": parameters or {}}


def _write_reply(reply_format: ReplyFormat, value: Any) -> Message:
    if reply_format.action_format.environment.takes_messages and isinstance(value, str):
        return {"role": "assistant", "content": value}
    if isinstance(reply_format, ToolsFormat):
        name, arguments = _tool_name_and_arguments(reply_format.action_format, value)
        name = reply_format.tool_names.get(name, name)
        tool_call = {"id": "", "type": "function", "function": {"name": name, "arguments": arguments}}
        return {"role": "assistant", "content": "", "tool_calls": [tool_call]}

    if isinstance(reply_format, ReactFormat):
        name, arguments = _tool_name_and_arguments(reply_format.action_format, value)
        text = f"Action: {name}\nAction Input: {arguments}"
    elif isinstance(reply_format, ConstrainedTextFormat):
        text = _json({"action": value})
    elif isinstance(reply_format.action_format, SpaceActions):
        text = f"Action: {_as_text(value)}"
    else:
        text = _as_text(value)
    return {"role": "assistant", "content": text}


def _tool_name_and_arguments(action_format: ActionFormat, value: Any) -> tuple[str, str]:
    if isinstance(action_format, DeclaredActions):
        return value["name"], _json(value["parameters"])
    return "act", _json({"action": value})


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else _json(value)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=_from_numpy)


def _from_numpy(value: object) -> Any:
    if not isinstance(value, np.ndarray | np.generic):
        raise UnwritableAction
    if value.dtype.kind != "f":
        return value.tolist()
    # Through text, so that a float32's 0.1 is not written as 0.10000000149011612.
    digits = np.asarray(value).astype(str)
    return digits.astype(float).tolist()
