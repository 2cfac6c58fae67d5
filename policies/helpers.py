"""Helper models: those that an environment calls, such as a simulated user."""

import asyncio
import contextvars
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Self

from rollmill.core.errors import ConfigError, RollmillError
from rollmill.core.execution.clock import Clock, Stage
from rollmill.core.loading import env_vars
from rollmill.core.loading.validation import validate
from rollmill.policies.contract import EndEpisode
from rollmill.policies.llm.thinking import without_thinking
from rollmill.policies.models.client import ModelClient
from rollmill.policies.models.completions import CompletionClient
from rollmill.policies.models.errors import ModelError
from rollmill.policies.models.preflight import preflight
from rollmill.policies.models.recording import call_seed, helper_call
from rollmill.policies.models.request import Request
from rollmill.policies.models.settings import ClientSettings
from rollmill.policies.transcript import Message, StoredCall


class HelperCalls:
    """One attempt's. With `recorded`, the replies come from there, and no model is called."""

    def __init__(self, calls: list[StoredCall], seed: int, clock: Clock, recorded: list[StoredCall] | None) -> None:
        self.loop = asyncio.get_running_loop()
        self._calls = calls
        self._seed = seed
        self._clock = clock
        self._recorded = None if recorded is None else list(recorded)
        self._counts: Counter[str] = Counter()
        self._in_flight: set[asyncio.Task[Any]] = set()
        self._fault: Exception | None = None

    async def complete(self, role: str, client: CompletionClient, messages: list[Message], seed: int | None) -> str:
        if seed is None:
            seed = call_seed(self._seed ^ zlib.crc32(role.encode()), self._counts[role])
        self._counts[role] += 1
        try:
            if self._recorded is not None:
                return _take_reply(self._recorded, role, seed)
            request = asyncio.create_task(client.complete(Request(messages, seed=seed)))
            self._in_flight.add(request)
            request.add_done_callback(self._in_flight.discard)
            with self._clock.queueing():  # the client's own timeouts apply
                reply = await request
            if reply.is_cut or not without_thinking(reply.text).strip():
                raise ModelError("its reply was cut short or empty; raise its sampling.max_tokens")
        except (ModelError, EndEpisode) as error:
            named = ModelError(f'the helper model "{role}": {error}')
            self._fault = self._fault or named
            raise named from None
        except Exception as error:
            self._fault = self._fault or error
            raise
        self._calls.append(helper_call(role, reply))
        return reply.text

    def raise_fault(self) -> None:
        """The environment may have caught it, and given a reward that the policy did not earn."""
        if self._fault:
            self._clock.stage = Stage.STEP
            raise self._fault

    def cancel(self) -> None:
        """At the attempt's end. A blocking environment's call is in a task of its own."""
        for request in self._in_flight:
            request.cancel()


def _take_reply(recorded: list[StoredCall], role: str, seed: int) -> str:
    for place, call in enumerate(recorded):
        if (call["role"], call["seed"]) == (role, seed):
            return str(recorded.pop(place)["reply"])
    raise RollmillError(f'the environment calls the model "{role}" where the record has no such call')


current_helper_calls: contextvars.ContextVar[HelperCalls | None] = contextvars.ContextVar("helpers", default=None)


class HelperClient(ModelClient):
    """What a run gives an environment for a `ModelClient`. All of a process's episodes share it."""

    def __init__(self, role: str, given: Mapping[str, Any]) -> None:
        self._role = role
        self._client = CompletionClient(validate(ClientSettings, env_vars.resolve(given), ("environment", role)))

    @property
    def client(self) -> CompletionClient:
        return self._client

    async def preflight(self) -> None:
        """Called in the driver. Raises ConfigError."""
        self._client.require_key()
        await preflight(self._client, {})

    def __deepcopy__(self, memo: object) -> Self:
        return self

    async def _reply_to(self, messages: list[Message], seed: int | None) -> str:
        calls = current_helper_calls.get()
        if calls is None:
            return without_thinking(await super()._reply_to(messages, seed))
        return without_thinking(await calls.complete(self._role, self._client, messages, seed))

    def complete(self, messages: str | Sequence[Message], *, seed: int | None = None) -> str:
        calls = current_helper_calls.get()
        if calls is None:
            return super().complete(messages, seed=seed)
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            return asyncio.run_coroutine_threadsafe(self.acomplete(messages, seed=seed), calls.loop).result()
        raise ConfigError(f"async or inline code must await {self._role}.acomplete, since complete would block it")

    async def __aexit__(self, *exception: object) -> None:
        """The run closes it."""
