"""Recorded CartPole under a random policy."""

from collections.abc import Iterator

from harness import peers
from harness.figures import Figure
from harness.trials import contender, rollmill_run

CONFIG = {"environment": {"type": "gymnasium", "id": "CartPole-v1"}, "policy": "random", "tasks": 100_000}


def speed() -> Iterator[Figure]:
    vector, before = contender("cartpole.py", "vector", 4).rate, contender("cartpole.py", "bare", 5).rate
    ours = rollmill_run(CONFIG)[0].rate
    bare = (before + contender("cartpole.py", "bare", 5).rate) / 2
    parallel = contender("cartpole.py", "parallel", 5).rate
    minari = contender("cartpole.py", "minari", 3, python=peers.program("minari")).rate
    yield Figure("CartPole, against a bare loop", ours, bare, "steps/s", at_least=1.2)
    yield Figure("CartPole, against a bare loop on each core", ours, parallel, "steps/s")
    yield Figure("CartPole, against `AsyncVectorEnv`", ours, vector, "steps/s", at_least=8)
    yield Figure("CartPole, against Minari", ours, minari, "steps/s", at_least=25)
    by_call = contender("cartpole.py", "ray", 4).rate
    yield Figure("CartPole, against a Ray call per step", ours, by_call, "steps/s", at_least=100)


def scale() -> Iterator[Figure]:
    before, large, after = (
        rollmill_run(CONFIG | {"tasks": tasks}, with_memory=True)[0] for tasks in (100_000, 1_000_000, 100_000)
    )
    seconds, peak = (before.launch_to_exit + after.launch_to_exit) / 2, (before.peak_bytes + after.peak_bytes) / 2
    yield Figure("Ten times the episodes, time", large.launch_to_exit, seconds, "s", at_most=11)
    yield Figure("Ten times the episodes, memory", large.peak_bytes / 1e6, peak / 1e6, "MB", at_most=1.2)
