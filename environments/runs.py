"""What a built-in environment may know of the run that it is in."""

import contextlib
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True, slots=True)
class RunContext:
    base: Path
    """The config's folder, which may hold answers and checkers."""
    has_graders: bool
    closing: contextlib.AsyncExitStack = field(default_factory=contextlib.AsyncExitStack)
    """For what episodes share, such as a browser. It is unwound when the worker ends."""


current_run: ContextVar[RunContext | None] = ContextVar("current_run", default=None)
