"""What a session needs of the agent itself, whether that is a command or a function."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from rollmill.environments.terminal.actions import TerminalActions
from rollmill.policies.agent.proxy import Proxy


@dataclass(frozen=True, slots=True)
class Briefing:
    """All that the agent is given."""

    prompt: str
    observation: str
    key: str


@dataclass(frozen=True, slots=True)
class Ending:
    """How one run of the agent ended."""

    answer: str = ""
    stderr: str = ""
    crash: str | None = None
    could_not_start: bool = False


class Running(Protocol):
    """One run of the agent."""

    async def wait(self) -> Ending:
        """Called once. What it raises is a failure of the machinery."""

    async def kill(self) -> None:
        """Make `wait` return soon, if that can be done."""


class Program(Protocol):
    """The agent as a config names it. The policy builds one in each process, which may raise ConfigError."""

    episodes_per_actor: int
    files: list[Path]
    """The user's own files that it names."""

    @property
    def mounts(self) -> list[Path] | None:
        """What a sandbox must have for it to run there. None if it never runs in one."""

    def check(self, terminal: TerminalActions | None) -> list[Path]:
        """Returns the folders that a sandbox shows it. The driver calls it, and it raises ConfigError."""

    async def try_to_start(self, terminal: TerminalActions | None) -> None:
        """Raise ConfigError if it could not start. The driver calls it, after `check`."""

    async def start(
        self, briefing: Briefing, proxy: Proxy, terminal: TerminalActions | None, closing: contextlib.AsyncExitStack
    ) -> Running:
        """`terminal` is the environment, if it has a sandbox. `closing` is unwound once the agent has ended."""


def addresses(port: int, key: str) -> tuple[str, str]:
    """The proxy's root, and its MCP server."""
    return f"http://127.0.0.1:{port}", f"http://127.0.0.1:{port}/mcp/{key}"
