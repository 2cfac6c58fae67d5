"""Joins into batches the requests of episodes that each have a loop of their own."""

import asyncio
import contextlib
import functools
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollmill.core.execution.global_rng import RandomStream
from rollmill.environments import stacks
from rollmill.environments.action_masks import action_mask_of
from rollmill.environments.outcomes import Flag
from rollmill.environments.values import Observation
from rollmill.policies.contract import EpisodeContext, Player
from rollmill.policies.lane_player import Choices, LanePlayer, NewEpisodes
from rollmill.policies.outputs import WithOutputs

MAX_WAIT_S = 0.005
"""For the other episodes' requests. So one that is slow, or hangs, holds up no other for long."""


@dataclass(slots=True)
class _Request:
    context: EpisodeContext
    observation: Observation
    is_first: bool
    answer: asyncio.Future[Any]


class Gatherer:
    """Makes one call at a time. It lives on the event loop of the process that plays."""

    def __init__(self, lane_player: LanePlayer) -> None:
        self._lane_player = lane_player
        self._lane_count = 0
        self._waiting: dict[int, _Request] = {}
        self._expected: set[int] = set()
        """The lanes that were answered last, and are likely to ask again soon."""
        self._all_have_asked = asyncio.Event()
        self._serving: asyncio.Task[None] | None = None

    def new_lane(self) -> int:
        self._lane_count += 1
        return self._lane_count - 1

    async def ask(self, lane: int, context: EpisodeContext, observation: Observation, is_first: bool) -> Any:
        request = _Request(context, observation, is_first, asyncio.get_running_loop().create_future())
        self._waiting[lane] = request
        self.stop_expecting(lane)
        if self._serving is None or self._serving.done():
            self._serving = asyncio.create_task(self._serve())
        return await request.answer

    def stop_expecting(self, lane: int) -> None:
        self._expected.discard(lane)
        if not self._expected:
            self._all_have_asked.set()

    async def _serve(self) -> None:
        while self._waiting:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(MAX_WAIT_S):
                    await self._all_have_asked.wait()
            requests = self._waiting
            self._waiting = {}
            self._expected = set(requests)
            self._all_have_asked.clear()
            try:
                await self._answer(requests)
            except Exception as error:  # as when an observation cannot be stacked
                _fail(requests, [(lane, error) for lane in requests])

    async def _answer(self, requests: dict[int, _Request]) -> None:
        stream = RandomStream(secrets.randbits(32))  # what is drawn from it is flagged, but must not repeat
        async with stream.alone():
            choices = await self._lane_player.thread.call(functools.partial(self._choose, requests))
            has_drawn = stream.has_drawn()
        _fail(requests, choices.errors)
        for row, lane in enumerate(choices.lanes.tolist()):
            request = requests[lane]
            if has_drawn:
                request.context.flags.add(Flag.SHARED_RANDOM)
            if not request.answer.done():
                outputs = {name: values[row] for name, values in choices.outputs.items()}
                request.answer.set_result(WithOutputs(choices.actions[row], outputs))

    def _choose(self, requests: dict[int, _Request]) -> Choices:
        for lane, request in requests.items():
            context = request.context
            if request.is_first:
                lanes = np.array([lane])
                new = NewEpisodes(lanes, [context.seed], [context.task], [context.is_evaluation], context.environment)
                self._lane_player.begin(new)
        seen = [request.observation for request in requests.values()]
        observations = stacks.stack(context.environment.observation_space, [one.data for one in seen])
        masks = [action_mask_of(one.data, one.metadata) for one in seen]
        return self._lane_player.act(np.array(list(requests)), observations, masks)

    def close(self) -> None:
        if self._serving:
            self._serving.cancel()


def _fail(requests: dict[int, _Request], errors: list[tuple[int, BaseException]]) -> None:
    for lane, error in errors:
        if not requests[lane].answer.done():
            cause = RuntimeError(repr(error)) if isinstance(error, StopIteration) else error  # a future refuses it
            requests[lane].answer.set_exception(cause)


class GatheredPlayer(Player):
    """One slot's share of the batches."""

    def __init__(self, gatherer: Gatherer, prepare: Callable[[], Awaitable[None]]) -> None:
        self._gatherer = gatherer
        self._prepare = prepare
        self._lane = gatherer.new_lane()

    async def begin(self, context: EpisodeContext) -> None:
        await self._prepare()
        self._context = context
        self._is_first = True

    async def act(self, observation: Observation) -> Any:
        is_first = self._is_first
        self._is_first = False
        return await self._gatherer.ask(self._lane, self._context, observation, is_first)

    def finish(self, unseen: Observation | None) -> None:
        self._gatherer.stop_expecting(self._lane)
