"""The environment's actions as an MCP server, over streamable HTTP with plain JSON replies and no session."""

import base64
from collections.abc import Awaitable, Callable
from typing import Any

from rollmill.core.errors import InvalidAction
from rollmill.environments.values import ActionSpec, Description, Observation
from rollmill.policies.agent.wire import Json, text_part
from rollmill.policies.llm.action_formats import action_format_for, strict_object
from rollmill.policies.llm.images import media_type_of
from rollmill.policies.llm.messages import paragraphs
from rollmill.policies.llm.tool_schemas import acceptable_parameters

PROTOCOL_VERSIONS = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
_METHOD_NOT_FOUND = -32601
_OVER = "The episode is over."
_SEND_MESSAGE = ActionSpec(
    "send_message", "Speak to the user, and get the reply.", strict_object({"text": {"type": "string"}})
)


class ActionServer:
    """One attempt's. `take_step` has the runner apply an action, and gives None once the episode is over."""

    def __init__(
        self, environment: Description, first: Observation, take_step: Callable[[Any], Awaitable[Observation | None]]
    ) -> None:
        self._format = action_format_for(environment)
        self._take_step = take_step
        self._total_reward = 0.0
        self.first_observation = self._format.show(first, 0, 0)[0]
        self.briefing = paragraphs([environment.instructions, self._format.goal, self.first_observation])

    async def answer(self, request: Json) -> Json | None:
        """To one JSON-RPC message. None for a notification."""
        if "id" not in request or "method" not in request:
            return None
        response = {"jsonrpc": "2.0", "id": request["id"]}
        parameters = request.get("params") or {}
        match request["method"]:
            case "initialize":
                return response | {"result": self._introduction(parameters.get("protocolVersion"))}
            case "ping":
                return response | {"result": {}}
            case "tools/list":
                return response | {"result": {"tools": self._tools()}}
            case "tools/call":
                return response | {"result": await self._call(str(parameters["name"]), parameters.get("arguments"))}
        return response | {"error": {"code": _METHOD_NOT_FOUND, "message": "Method not found"}}

    def _introduction(self, version: object) -> Json:
        return {
            "protocolVersion": version if version in PROTOCOL_VERSIONS else PROTOCOL_VERSIONS[-1],
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "rollmill", "version": "1"},
            "instructions": self.briefing,
        }

    def _tools(self) -> list[Json]:
        messages = [_SEND_MESSAGE] if self._format.environment.takes_messages else []
        return [
            {"name": spec.name, "description": spec.description, "inputSchema": acceptable_parameters(spec.parameters)}
            for spec in (*self._format.specs(), *messages)
        ]

    def _action_of(self, name: str, arguments: Json) -> Any:
        if name != _SEND_MESSAGE.name or not self._format.environment.takes_messages:
            return self._format.from_call(name, arguments)
        if not isinstance(arguments.get("text"), str):
            raise InvalidAction(f"{name} needs a text")
        return arguments["text"]

    async def _call(self, name: str, arguments: Json | None) -> Json:
        try:
            if not isinstance(arguments, dict | None):
                raise InvalidAction("The arguments must be a JSON object")
            action = self._action_of(name, arguments or {})
        except InvalidAction as error:
            return {"content": [text_part(str(error))], "isError": True}
        observation = await self._take_step(action)
        if observation is None:
            return {"content": [text_part(_OVER)], "isError": True}

        self._total_reward += observation.reward
        text, images = self._format.show(observation, observation.reward, self._total_reward)
        content = [text_part(text), *map(_image_content, images)]
        if observation.done:
            content.append(text_part(_OVER))
        return {"content": content, "isError": observation.metadata.get("error") is True}


def _image_content(image: bytes) -> Json:
    return {"type": "image", "data": base64.b64encode(image).decode(), "mimeType": media_type_of(image)}
