"""Sandboxed episodes of five commands."""

from collections.abc import Iterator

from contenders.worlds import COMMANDS
from harness.figures import Figure
from harness.trials import CONTENDERS, contender, rollmill_run
from rollmill.actors.embedded import usable_cpus

_EPISODES, _IN_FLIGHT = 400, 8 * usable_cpus()  # as many as rollmill has by default


def five_commands() -> Iterator[Figure]:
    config = {
        "environment": {"type": "cli", "safe_mode": False},
        "policy": f"{CONTENDERS}/worlds.py:Typist",
        "tasks": _EPISODES,
        "limits": {"max_steps": len(COMMANDS)},
    }
    before = contender("bare_bubblewrap.py", _EPISODES, _IN_FLIGHT, *COMMANDS).rate
    ours = rollmill_run(config, counting="episodes")[0].rate
    bare = (before + contender("bare_bubblewrap.py", _EPISODES, _IN_FLIGHT, *COMMANDS).rate) / 2
    yield Figure("Shell, against bare bubblewrap", ours, bare, "episodes/s", at_least=0.8)
