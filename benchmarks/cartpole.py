"""Recorded CartPole on rollmill against a bare, unrecorded loop in one process.

Usage: scripts/offline .venv/bin/python benchmarks/cartpole.py [--episodes N] [--rounds N]
"""

import argparse
import statistics
import tempfile
import time

import gymnasium

import rollmill
from rollmill.actors.embedded import usable_cpus


def bare_loop(episodes: int, seeded: bool) -> float:
    """Steps per second. Seeding each reset is what a repeatable dataset needs, and what the fastest loop leaves out."""
    env = gymnasium.make("CartPole-v1")
    env.action_space.seed(0)
    steps, started = 0, time.perf_counter()
    for episode in range(episodes):
        env.reset(seed=episode if seeded else None)
        done = False
        while not done:
            _, _, terminated, truncated, _ = env.step(env.action_space.sample())
            done = terminated or truncated
            steps += 1
    return steps / (time.perf_counter() - started)


def recorded(episodes: int) -> float:
    """Steps per second with default settings, from the first actor's being ready to the last shard's being on disk."""
    with tempfile.TemporaryDirectory() as folder:
        environment = {"type": "gymnasium", "id": "CartPole-v1"}
        summary = rollmill.run({"environment": environment, "policy": "random", "tasks": episodes, "output": folder})
    assert summary.complete
    return summary.steps / summary.seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(f"{usable_cpus()} CPUs; steps per second\n{'bare':>10}{'bare, seeded':>14}{'rollmill':>10}")
    rounds = []
    for _ in range(options.rounds):  # in turns, because a shared machine's speed drifts
        bare, seeded = (bare_loop(options.episodes // 5, is_seeded) for is_seeded in (False, True))
        ours = recorded(options.episodes)
        rounds.append((ours / bare, ours / seeded))
        print(f"{bare:>10,.0f}{seeded:>14,.0f}{ours:>10,.0f}", flush=True)
    for name, ratios in zip(("bare", "bare, seeded"), zip(*rounds, strict=True), strict=True):
        print(f"rollmill / {name}: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
