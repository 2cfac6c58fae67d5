"""An agent that is a Python function. It runs in the actor: on its event loop if it is async, or else on a thread."""

import asyncio
import contextlib
import functools
import inspect
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rollmill.core.errors import ConfigError, explain, locate
from rollmill.core.execution.pinned_thread import PinnedThread
from rollmill.core.execution.run_context import resolve_path
from rollmill.core.loading.spec import ComponentSpec, accepted_keywords, name_of
from rollmill.environments.terminal.actions import TerminalActions
from rollmill.policies.agent.program import Briefing, Ending, Running, addresses
from rollmill.policies.agent.proxy import Proxy

KEYWORDS = ("prompt", "base_url", "api_key", "mcp_url", "observation")


class FunctionAgent:
    """A `Program`."""

    episodes_per_actor = 32
    mounts = None

    def __init__(self, target: object) -> None:
        if not (isinstance(target, str) or callable(target)):
            raise ConfigError(f"policy.function must be file.py:name, module:name or a function, not {target!r:.80}")
        source = target.rpartition(":")[0] if isinstance(target, str) else ""
        self.files: list[Path] = [resolve_path(source)] if source.endswith(".py") else []
        places = {source: self.files[0]} if self.files else {}
        self._function = ComponentSpec(target, places=places).load()
        self._keywords = accepted_keywords(self._function, KEYWORDS)
        try:
            inspect.signature(self._function).bind(**dict.fromkeys(self._keywords))
        except TypeError as error:
            raise ConfigError(f"the agent {name_of(target)} can take only {', '.join(KEYWORDS)}: {error}") from None

    def check(self, terminal: TerminalActions | None) -> list[Path]:
        return []

    async def try_to_start(self, terminal: TerminalActions | None) -> None:
        """It was loaded, and its signature checked, when this was built."""

    async def start(
        self, briefing: Briefing, proxy: Proxy, terminal: TerminalActions | None, closing: contextlib.AsyncExitStack
    ) -> Running:
        root, mcp_url = addresses(await proxy.port(), briefing.key)
        offered = dict(
            zip(KEYWORDS, (briefing.prompt, f"{root}/v1", briefing.key, mcp_url, briefing.observation), strict=True)
        )
        return _RunningFunction(functools.partial(self._function, **{name: offered[name] for name in self._keywords}))


class _RunningFunction:
    """A thread cannot be killed. It ends when its next request is refused."""

    def __init__(self, call: Callable[[], Any]) -> None:
        self._call = call
        self._task: asyncio.Task[Any] | None = None

    async def wait(self) -> Ending:
        self._task = asyncio.current_task()
        try:
            answer = await self._result()
        except SystemExit as exit:
            return Ending(crash=f"the agent raised SystemExit: {exit.code}" if exit.code else None)
        except Exception as error:
            stderr = "".join(traceback.format_exception(error))
            return Ending(stderr=stderr, crash=f"the agent raised {explain(error)}{locate(error)}")
        return Ending("" if answer is None else str(answer))

    async def _result(self) -> object:
        if inspect.iscoroutinefunction(self._call):
            return await self._call()
        with contextlib.closing(PinnedThread()) as thread:  # not the slot's, which the environment's steps need
            result = await thread.call(self._call)
        return await result if inspect.isawaitable(result) else result

    async def kill(self) -> None:
        if self._task:
            self._task.cancel()
