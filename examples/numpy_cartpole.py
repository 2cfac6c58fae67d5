"""CartPole for thousands of lanes at once, in which each episode depends on its own seed alone.

Two things make that so. `reset` takes a list of seeds with a `reset_mask`, as Gymnasium's `SyncVectorEnv` does.
And a lane's random numbers are a hash of its seed, where a shared generator would tie it to the other lanes.
"""

from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray

GRAVITY = 9.8
PUSH = 10.0
POLE_MASS = 0.1
TOTAL_MASS = 1.1
HALF_POLE = 0.5
STEP_SECONDS = 0.02
MAX_POSITION = 2.4
MAX_ANGLE = np.radians(12)


def uniform(seeds: NDArray[np.uint64], count: int) -> NDArray[np.float64]:
    """For each seed, `count` numbers from 0 up to 1, by SplitMix64."""
    places = seeds[:, None] * np.uint64(count) + np.arange(1, count + 1, dtype=np.uint64)
    bits = places * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return (bits >> np.uint64(11)) * 2.0**-53


class CartPole(VectorEnv):
    """Keep the pole upright by pushing the cart left (0) or right (1)."""

    metadata: ClassVar[dict[str, Any]] = {"autoreset_mode": AutoresetMode.DISABLED}
    episodes_per_actor = 1024
    uses_global_random = False

    def __init__(self, num_envs: int, max_episode_steps: int = 500) -> None:
        self.num_envs = num_envs
        self.max_episode_steps = max_episode_steps
        bounds = np.array([2 * MAX_POSITION, np.inf, 2 * MAX_ANGLE, np.inf], np.float32)
        self.single_observation_space = spaces.Box(-bounds, bounds)
        self.single_action_space = spaces.Discrete(2)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.state = np.zeros((4, num_envs))
        self.steps = np.zeros(num_envs, np.int64)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        lanes = np.flatnonzero((options or {}).get("reset_mask", np.ones(self.num_envs)))
        if seed is None:
            seed = int(self.np_random.integers(2**31))
        seeds = seed + lanes if isinstance(seed, int) else [seed[lane] for lane in lanes.tolist()]
        self.state[:, lanes] = 0.1 * uniform(np.array(seeds, np.uint64), 4).T - 0.05
        self.steps[lanes] = 0
        return self.state.T.astype(np.float32, order="C"), {}

    def step(self, actions: NDArray[np.int64]) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        position, speed, angle, spin = self.state
        sine = np.sin(angle)
        cosine = np.cos(angle)
        pull = (PUSH * (2 * actions - 1) + POLE_MASS * HALF_POLE * spin**2 * sine) / TOTAL_MASS
        inertia = HALF_POLE * (4 / 3 - POLE_MASS * cosine**2 / TOTAL_MASS)
        spin_change = (GRAVITY * sine - cosine * pull) / inertia
        speed_change = pull - POLE_MASS * HALF_POLE * spin_change * cosine / TOTAL_MASS
        self.state += STEP_SECONDS * np.array([speed, speed_change, spin, spin_change])
        self.steps += 1

        terminated = (abs(position) > MAX_POSITION) | (abs(angle) > MAX_ANGLE)  # these are views of the new state
        truncated = self.steps >= self.max_episode_steps
        return self.state.T.astype(np.float32, order="C"), np.ones(self.num_envs), terminated, truncated, {}
