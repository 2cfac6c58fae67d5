"""One attempt's model calls: their limits, their retries, and whose fault a failed one is."""

import asyncio
import contextvars
import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field

from rollmill.core.execution.running_time import now
from rollmill.environments.outcomes import Flag, StopReason
from rollmill.policies.agent.attribution import credit_step, flag_cut_side_calls
from rollmill.policies.agent.call_tree import CallTree, Prompt, repair_tool_calls
from rollmill.policies.agent.wire import OVERFLOW, Ask, Json
from rollmill.policies.contract import EndEpisode, EpisodeContext
from rollmill.policies.models.completions import CompletionClient, tokens_of
from rollmill.policies.models.errors import CallGivenUp
from rollmill.policies.models.recording import call_seed
from rollmill.policies.models.request import Request
from rollmill.policies.models.responses import Reply, scrub_all
from rollmill.policies.models.router import Affinity
from rollmill.policies.transcript import Call

EPISODE_OVER = "episode_over"
MIN_TIMEOUT_S = 1.0
"""An agent that leaves a call sooner than this was not waiting for it."""


@dataclass(frozen=True, slots=True)
class Refusal:
    """What the agent is told in place of a reply."""

    code: str
    message: str


_OVER = Refusal(EPISODE_OVER, "The episode is over.")


@dataclass(slots=True, eq=False)
class Exchange:
    """One model call, and the agent's requests for it."""

    number: int
    outcome: "asyncio.Future[Reply | Refusal]"
    listeners: list[Callable[[], bool]] = field(default_factory=list)
    """For each request, whether its client is still there."""
    is_delivered: bool = False
    call: Call | None = None
    request: Request | None = None
    began_at: float = field(default_factory=now)

    @property
    def is_held_up(self) -> bool:
        """Whether it has met a failure or a queue, and not only the time that the model takes."""
        if self.request is None:
            return False
        return self.request.has_failed or (self.request.sent_at or now()) - self.began_at > MIN_TIMEOUT_S

    @property
    def is_abandoned(self) -> bool:
        return not self.is_delivered and not any(is_there() for is_there in self.listeners)

    @property
    def is_refused(self) -> bool:
        return self.outcome.done() and isinstance(self.outcome.result(), Refusal)

    def refuse_if_unanswered(self) -> None:
        if not self.outcome.done():
            self.outcome.set_result(_OVER)


class ModelCalls:
    """The proxy calls `exchange_for` with each request. `interrupt` is given whatever must end the attempt."""

    def __init__(
        self,
        client: CompletionClient,
        context: EpisodeContext,
        max_calls: int,
        version: Callable[[], int],
        interrupt: Callable[[Exception], None],
    ) -> None:
        self.tree = CallTree(context.flags)
        self.steps = 0
        """How many the episode has taken."""
        self.overflow: EndEpisode | None = None
        """Set while the latest call to end is one that did not fit."""
        self._client = client
        self._context = context
        self._max_calls = max_calls
        self._version = version
        self._interrupt = interrupt
        self._variables = contextvars.copy_context()  # the episode's, and not the proxy's
        self._affinity = Affinity(context.group)
        self._by_body: dict[bytes, list[Exchange]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._last_fields: tuple[Json, Json] = ({}, {})
        self._count = 0
        self._tokens_used = 0
        self._last_number: float = float("inf")

    def exchange_for(self, ask: Ask, body: bytes, *, is_retry: bool, is_there: Callable[[], bool]) -> Exchange:
        """A repeated request is not sampled again if its client gave up on the first, or says that it is a retry.

        Otherwise it is meant, as when an agent draws several samples.
        """
        earlier = self._by_body.setdefault(hashlib.blake2b(body).digest(), [])
        candidates = [one for one in earlier if one.is_abandoned] or (earlier if is_retry else [])
        exchange = candidates[-1] if candidates else self._begin(ask)
        if not candidates:
            earlier.append(exchange)
        exchange.listeners.append(is_there)
        return exchange

    def _begin(self, ask: Ask) -> Exchange:
        exchange = Exchange(self._count, asyncio.get_running_loop().create_future())
        if self._count > self._last_number:
            exchange.outcome.set_result(_OVER)
        elif limit := self._limit_reached():
            self._interrupt(limit)
            exchange.outcome.set_result(Refusal(EPISODE_OVER, f"The episode is over: {limit}."))
        else:
            prompt = self.tree.prompt_of(ask.messages, ask.fields.get("tools", []))
            self._count += 1
            task = asyncio.create_task(self._call(exchange, ask, prompt), context=self._variables.copy())
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
            task.add_done_callback(lambda _: exchange.refuse_if_unanswered())
        return exchange

    def _limit_reached(self) -> EndEpisode | None:
        if self._count >= self._max_calls:
            return EndEpisode(StopReason.CALL_LIMIT, f"the agent has made {self._count} model calls (max_calls)")
        return self._context.token_limit_reached(self._tokens_used)

    async def _call(self, exchange: Exchange, ask: Ask, prompt: Prompt) -> None:
        context = self._context
        version = self._version()  # now, since it may change during the call
        try:
            request = Request(
                messages=prompt.messages,
                fields=self._scrubbed(ask),
                seed=call_seed(context.seed, exchange.number),
                affinity=self._affinity,
                clock=context.clock,
                max_tokens=ask.max_tokens,
                task_id=context.task_id,
            )
            exchange.request = request
            reply = await self._client.complete(request)
            self._tokens_used += sum(tokens_of(request, reply))
            repair_tool_calls(reply, exchange.number)
            exchange.call = self.tree.record(prompt, reply, self.steps, version)
        except EndEpisode as overflow:  # the agent may shorten its history, and go on
            self.overflow = overflow
            exchange.outcome.set_result(Refusal(OVERFLOW, f"The context window is exceeded: {overflow}"))
        except Exception as error:
            self._interrupt(error)
        else:
            self.overflow = None
            exchange.outcome.set_result(reply)

    def _scrubbed(self, ask: Ask) -> Json:
        """Tools can be long, and are the same in most calls."""
        if ask.fields != self._last_fields[0]:
            self._last_fields = (ask.fields, scrub_all(ask.fields, self._context.flags))
        return self._last_fields[1]

    def note_step(self, action: object) -> None:
        credit_step(self.tree.transcript, action, self.steps)
        self.steps += 1

    def _exchanges(self) -> list[Exchange]:
        return [exchange for exchanges in self._by_body.values() for exchange in exchanges if exchange.request]

    async def has_timed_out(self) -> bool:
        """Whether the agent gave up on a slow reply, and got none to a later call.

        Raises CallGivenUp if it gave up on one that was held up, once that is over, so that the next attempt can work.
        """
        abandoned = [exchange for exchange in self._exchanges() if exchange.is_abandoned and not exchange.is_refused]
        if held_up := [exchange.outcome for exchange in abandoned if exchange.is_held_up]:
            await asyncio.wait(held_up)
            raise CallGivenUp("the agent stopped waiting for a call that the server or a rate limit held up")
        last_delivered = max((exchange.number for exchange in self._exchanges() if exchange.is_delivered), default=-1)
        return any(one.number > last_delivered and now() - one.began_at > MIN_TIMEOUT_S for one in abandoned)

    def allow_only(self, more_calls: int) -> None:
        self._last_number = min(self._count + more_calls, self._max_calls) - 1

    async def close(self) -> None:
        """Cancel the calls in flight, and flag the replies that the agent never got."""
        self.allow_only(0)
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)
        for exchange in self._exchanges():
            if exchange.call and not exchange.is_delivered:
                exchange.call.flags.append(str(Flag.UNDELIVERED))
        limits = [(one.call, one.request.max_tokens) for one in self._exchanges() if one.call and one.request]
        flag_cut_side_calls(self.tree.transcript, limits)
        for call in self.tree.transcript.calls:
            self._context.flags.update([Flag.UNDELIVERED] if Flag.UNDELIVERED in call.flags else call.flags)
