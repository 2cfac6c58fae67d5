"""A policy as the callable that a two-player environment is given."""

import asyncio
from typing import Any

from rollmill.core.execution.global_rng import RandomStream
from rollmill.core.execution.invoker import Invoker
from rollmill.core.execution.pinned_thread import PinnedThread
from rollmill.environments.values import Description, Observation
from rollmill.policies.contract import EpisodeContext, Player, Policy
from rollmill.policies.outputs import split_outputs

_SEED_MASK = 0x5EED5EED  # so that the opponent does not draw the same numbers as the game


class Opponent:
    """Plays the other side for one environment, which calls it from `reset` and `step`, in the same process.

    Whatever its policy raises comes out of the environment, and so fails the attempt.
    """

    def __init__(self, policy: Policy, thread: PinnedThread) -> None:
        self._policy = policy
        self._invoker = Invoker(thread)
        self._player: Player | None = None

    def begin(self, seed: int | None, environment: Description) -> None:
        """Start a game. `seed` is the environment's, so all of a group's samples meet the same opponent."""
        own_seed = ((seed or 0) ^ _SEED_MASK) % 2**31
        self._context = EpisodeContext(own_seed, {}, environment)
        self._player = None
        self._invoker.stream = RandomStream(own_seed) if self._policy.uses_global_random else None

    async def __call__(self, message: str) -> Any:
        """The opponent's answer to what the game shows it."""
        # In a task of its own, so that the game has its own random numbers back when this returns.
        return await asyncio.create_task(self._act(message))

    async def _act(self, message: str) -> Any:
        if self._player is None:
            self._player = self._policy.player(self._invoker)
            await self._player.begin(self._context)
        returned = await self._player.act(Observation(message))
        move, _ = split_outputs(returned, self._context.environment.action_space)
        return move
