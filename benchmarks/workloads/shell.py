"""Sandboxed episodes of five commands."""

from collections.abc import Iterator

from contenders.worlds import COMMANDS
from harness.figures import Figure
from harness.trials import CONTENDERS, contender, rollmill_run


def five_commands() -> Iterator[Figure]:
    config = {
        "environment": {"type": "cli", "safe_mode": False},
        "policy": f"{CONTENDERS}/worlds.py:Typist",
        "tasks": 600,
        "limits": {"max_steps": len(COMMANDS)},
    }
    before = contender("bare_bubblewrap.py", 300, 8, *COMMANDS).rate
    ours = rollmill_run(config, counting="episodes")[0].rate
    bare = (before + contender("bare_bubblewrap.py", 300, 8, *COMMANDS).rate) / 2
    yield Figure("Shell, against bare bubblewrap", ours, bare, "episodes/s", at_least=0.8)
