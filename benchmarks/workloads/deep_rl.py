"""CPU for a recorded step, over the whole process tree: a network on CartPole, and random play in MuJoCo and Atari."""

import os
from collections.abc import Iterator
from typing import Any

from harness import peers
from harness.figures import CPU_PER_STEP, Figure
from harness.trials import CONTENDERS, ROOT, contender, rollmill_run

_SECONDS = 4
_WIDTH = 256
PONG = {
    "type": "gymnasium",
    "id": "ALE/Pong-v5",
    "frameskip": 1,
    "wrappers": ["AtariPreprocessing", {"type": "FrameStackObservation", "stack_size": 4}],
    "options": {"inline": True, "reusable": True},
}


def _ours(environment: dict[str, Any], policy: str, tasks: int, width: int | None = None) -> float:
    """`width` is each actor's."""
    cores = len(os.sched_getaffinity(0))
    config = {"environment": environment, "policy": policy, "tasks": tasks, "limits": {"max_steps": 27_000}}
    resources = {"concurrency": width and width * cores}
    return 1e6 * rollmill_run(config | {"resources": resources}, rollmill=peers.WITH_TORCH / "rollmill")[0].cpu_each


def _theirs(tool: str, id: str, width: int = 1) -> float:
    python = peers.program(tool) if tool == "envpool" else peers.WITH_TORCH / "python"
    return 1e6 * contender("deep_rl.py", tool, id, width, _SECONDS, python=python, OMP_NUM_THREADS="1").cpu_each


def network() -> Iterator[Figure]:
    policy = f"{CONTENDERS}/networks.py:ActorCritic"
    theirs = _theirs("sb3", "CartPole-v1", _WIDTH)
    ours = _ours({"type": "gymnasium", "id": "CartPole-v1"}, policy, 80_000, _WIDTH)
    yield Figure("CartPole with a network, against Stable-Baselines3", ours, theirs, CPU_PER_STEP, at_most=1)
    example = {"type": f"{ROOT}/examples/numpy_cartpole.py:CartPole"}
    ours = _ours(example, policy, 300_000, _WIDTH)
    yield Figure("The same on the example vector environment", ours, theirs, CPU_PER_STEP, at_most=0.2)
    ours = _ours(example, policy, 400_000, 4 * _WIDTH)
    theirs = _theirs("sb3", "CartPole-v1", 4 * _WIDTH)
    yield Figure("The same, 1,024 wide", ours, theirs, CPU_PER_STEP, at_most=0.2)
    ours = _ours(example, "random", 300_000, _WIDTH)
    yield Figure("The example, random, against EnvPool", ours, _theirs("envpool", "CartPole-v1", _WIDTH), CPU_PER_STEP)


def simulators() -> Iterator[Figure]:
    ours = _ours({"type": "gymnasium", "id": "HalfCheetah-v5"}, "random", 256)
    yield Figure("HalfCheetah, against a bare loop", ours, _theirs("bare", "HalfCheetah-v5"), CPU_PER_STEP, at_most=1.3)
    yield Figure("HalfCheetah, against EnvPool", ours, _theirs("envpool", "HalfCheetah-v5", 16), CPU_PER_STEP)
    ours = _ours(PONG, "random", 48, 4)
    yield Figure("Stacked Pong, against a bare loop", ours, _theirs("bare", "ALE/Pong-v5"), CPU_PER_STEP, at_most=1.4)
    yield Figure("Stacked Pong, against EnvPool", ours, _theirs("envpool", "ALE/Pong-v5", 4), CPU_PER_STEP)
