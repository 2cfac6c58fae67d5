"""The `random` policy: uniform over the action space, the declared actions or the listed choices."""

import copy
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollmill.core.errors import ConfigError
from rollmill.core.execution.invoker import Invoker
from rollmill.environments.action_masks import action_mask_of
from rollmill.environments.stacks import Stack, map_arrays
from rollmill.environments.values import Action, Description, Observation
from rollmill.policies.contract import EpisodeContext, Player, Policy
from rollmill.policies.lane_player import Choices, LanePlayer, NewEpisodes
from rollmill.policies.random_values import draw_value

_NUMBERS_AHEAD = 256


class RandomPolicy(Policy):
    """Draws each action from the episode's policy seed, among the legal ones if there is an action mask."""

    inline = True
    has_lane_player = True
    _lane_player: LanePlayer | None = None

    def check_compatible(self, environment: Description) -> None:
        if not can_sample(environment):
            raise ConfigError(
                f'nothing can be drawn at random for "{environment.name}": '
                "it declares no action_space, no actions and no choices"
            )

    def player(self, invoker: Invoker) -> Player:
        return _RandomPlayer()

    def lane_player(self) -> LanePlayer:
        if self._lane_player is None:
            self._lane_player = _RandomLanePlayer()
        return self._lane_player

    async def close(self) -> None:
        if self._lane_player:
            self._lane_player.thread.close()


class _RandomPlayer(Player):
    """Keeps its sampler for as long as the environment's description stays the same."""

    def __init__(self) -> None:
        self._environment: Description | None = None

    async def begin(self, context: EpisodeContext) -> None:
        if context.environment is not self._environment:
            self._environment = context.environment
            self._sampler = Sampler(context.environment)
        self._sampler.seed(context.seed)

    async def act(self, observation: Observation) -> Any:
        mask = action_mask_of(observation.data, observation.metadata)
        return self._sampler.draw() if mask is None else self._sampler.draw_legal(mask)


class _RandomLanePlayer(LanePlayer):
    """Draws in each lane what `_RandomPlayer` would."""

    def __init__(self) -> None:
        super().__init__()
        self._samplers: dict[int, Sampler] = {}

    def begin(self, new: NewEpisodes) -> None:
        for lane, seed in zip(new.lanes.tolist(), new.seeds, strict=True):
            if lane not in self._samplers:
                self._samplers[lane] = Sampler(new.environment)
            self._samplers[lane].seed(seed)

    def act(self, lanes: NDArray[np.intp], observations: Stack, masks: Sequence[Any] | None) -> Choices:
        samplers = self._samplers
        if masks is None:
            return Choices(lanes, [samplers[lane].draw() for lane in lanes.tolist()])
        actions = {}
        errors: list[tuple[int, BaseException]] = []
        for lane, mask in zip(lanes.tolist(), masks, strict=True):
            try:
                actions[lane] = samplers[lane].draw() if mask is None else samplers[lane].draw_legal(mask)
            except ValueError as error:
                errors.append((lane, error))
        return Choices(np.array(list(actions), np.intp), list(actions.values()), errors=errors)


def can_sample(environment: Description) -> bool:
    return environment.action_space is not None or bool(environment.actions or environment.choices)


class Sampler:
    """Draws an environment's actions from a generator of its own. Call `seed`, then `draw` for each action."""

    def __init__(self, environment: Description) -> None:
        generator = random.Random(0)
        self.seed: Callable[[int], object] = generator.seed
        self.draw: Callable[[], Any]
        space: Any = environment.action_space
        self._generator = generator
        self._space = space
        self._is_discrete = type(space).__name__ == "Discrete" and space.n < 2**32
        if self._is_discrete:
            # Not the space's own `sample`: NumPy's generator takes longer to seed and to call than a fast step does.
            start = int(space.start)
            count = int(space.n)
            uniform = generator.random
            self.draw = lambda: start + int(uniform() * count)
        elif type(space).__name__ == "Box" and space.dtype.kind == "f" and space.shape and space.is_bounded():
            box = _BoxSampler(space)
            self.seed = box.seed
            self.draw = box.draw
        elif space is not None:
            self._space = copy.deepcopy(space)
            self.seed = self._space.seed
            self.draw = self._space.sample
        elif environment.actions:
            self.draw = lambda: _draw_action(environment, generator)
        else:
            self.draw = lambda: str(generator.choice(environment.choices))

    def draw_legal(self, mask: Any) -> Any:
        """Raises ValueError for a mask that does not fit the space. With no space, a mask has no known meaning."""
        space = self._space
        if space is None:
            return self.draw()
        try:
            if not self._is_discrete:
                return space.sample(_as_gymnasium_mask(mask, space))
            legal = np.flatnonzero(np.reshape(mask, space.n))
        except Exception as error:
            raise ValueError(f"the action_mask does not fit the action space {space}: {error}") from None
        position = legal[int(self._generator.random() * len(legal))] if len(legal) else 0  # as Gymnasium's `sample`
        return int(space.start + position)


class _BoxSampler:
    """Draws what a bounded Box's `sample` would, many steps ahead. One call of `sample` costs half a MuJoCo step."""

    def __init__(self, space: Any) -> None:
        self._space = space
        self._steps_ahead = max(1, _NUMBERS_AHEAD // max(1, space.low.size))
        self.seed(0)

    def seed(self, seed: int) -> None:
        self._generator = np.random.default_rng(seed)
        self._ahead: list[NDArray[Any]] = []

    def draw(self) -> NDArray[Any]:
        if not self._ahead:
            space = self._space
            actions = self._generator.uniform(space.low, space.high, (self._steps_ahead, *space.shape))
            self._ahead = list(actions.astype(space.dtype)[::-1])
        return self._ahead.pop()


def _as_gymnasium_mask(mask: Any, space: Any) -> Any:
    """For a MultiDiscrete space, RLlib and Stable-Baselines3 put the parts' masks end to end."""
    if type(space).__name__ == "MultiDiscrete" and not isinstance(mask, tuple):
        is_flat = np.ndim(mask[0]) == 0
        mask = tuple(np.split(np.asarray(mask), np.cumsum(space.nvec)[:-1]) if is_flat else mask)
    return map_arrays(lambda part: None if part is None else np.asarray(part, np.int8), mask)


def _draw_action(environment: Description, generator: random.Random) -> Action:
    spec = generator.choice(environment.actions)
    parameters = {"type": "object"} | spec.parameters  # a tool's own schema may leave that out
    return Action(spec.name, draw_value(parameters, generator))
