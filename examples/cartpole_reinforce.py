"""A linear NumPy policy learns CartPole through a Collector, by policy gradients against each group's mean."""

import asyncio
from typing import Any

import numpy as np

import rollmill


class Linear:
    inline = True

    def __init__(self, weights: Any) -> None:
        self.weights = weights

    def reset(self, *, seed: int) -> None:
        self.random = np.random.default_rng(seed)

    def act(self, observation: rollmill.Observation) -> int:
        return int(self.random.logistic() < observation.data @ self.weights)


def gradient(episode: rollmill.Rollout, weights: Any) -> Any:
    """Of the log-probability of the episode's actions."""
    seen = np.array(episode.observations[:-1])
    return (np.array(episode.actions) - 1 / (1 + np.exp(-seen @ weights))) @ seen


async def train(most_rounds: int = 100) -> float:
    """Returns the mean return of the last round, whose 128 episodes start from seeds that were never trained on."""
    weights = np.zeros(4)
    config = {"environment": {"type": "gymnasium", "id": "CartPole-v1"}, "tasks": 32, "group_size": 4}
    async with rollmill.Collector(config | {"policy": {"type": Linear, "weights": weights}}) as collector:
        for round in range(most_rounds):
            groups = sorted([group async for group in collector.stream()], key=lambda group: group.task_index)
            pairs = [pair for group in groups for pair in zip(group.episodes, group.advantages, strict=True)]
            mean = float(np.mean([episode.total_reward for episode, _ in pairs]))
            print(f"round {round}: mean return {mean:.1f}")
            if mean >= 475:  # Gymnasium's threshold
                break
            step = sum(advantage * gradient(episode, weights) for episode, advantage in pairs)
            weights = weights + 2 * step / np.linalg.norm(step)
            await collector.set_policy({"type": Linear, "weights": weights})
    return mean


if __name__ == "__main__":
    asyncio.run(train())
