"""The `agent` policy as a run sees it."""

from pathlib import Path
from typing import Any

from rollmill.core.execution.invoker import Invoker
from rollmill.core.loading.validation import validate
from rollmill.environments.terminal.actions import TerminalActions, terminal_of
from rollmill.environments.values import Description
from rollmill.policies.agent.command import CommandAgent
from rollmill.policies.agent.function import FunctionAgent
from rollmill.policies.agent.program import Program
from rollmill.policies.agent.proxy import Proxy
from rollmill.policies.agent.session import AgentSession
from rollmill.policies.agent.settings import AgentSettings
from rollmill.policies.contract import EpisodeContext, Player
from rollmill.policies.llm.action_formats import action_format_for
from rollmill.policies.model_policy import ModelPolicy
from rollmill.policies.models.preflight import preflight


class AgentPolicy(ModelPolicy):
    """A user's own agent plays. Its sessions share one proxy, and one model client."""

    def __init__(self, **settings: Any) -> None:
        self.settings = validate(AgentSettings, settings, ("policy",))
        super().__init__(self.settings)
        self.program = _program_for(self.settings)
        self.episodes_per_actor = self.program.episodes_per_actor
        self.files = tuple(self.program.files)
        self._proxy: Proxy | None = None
        self._terminal: TerminalActions | None = None

    def player(self, invoker: Invoker) -> Player:
        return AgentPlayer(self)

    def new_session(self, context: EpisodeContext) -> AgentSession:
        if self._proxy is None:
            self._proxy = Proxy(self._client.address.model)
        max_calls = self.settings.max_calls or context.max_steps
        return AgentSession(self.program, self._proxy, self._client, context, max_calls, lambda: self.version)

    def check_compatible(self, environment: Description) -> None:
        self._client.require_key()
        action_format_for(environment)  # raises for actions that cannot be written

    def check_environment(self, environment: object) -> list[Path]:
        self._terminal = terminal_of(environment)
        return self.program.check(self._terminal)

    async def preflight(self, environment: Description) -> None:
        await self.program.try_to_start(self._terminal)
        await preflight(self._client, {})

    async def close(self) -> None:
        proxy, self._proxy = self._proxy, None
        if proxy:
            await proxy.close()
        await super().close()


def _program_for(settings: AgentSettings) -> Program:
    return CommandAgent(settings) if settings.command else FunctionAgent(settings.function)


class AgentPlayer(Player):
    """Only the agent's runner can play it, through the session that `begin` makes."""

    has_own_loop = True
    session: AgentSession

    def __init__(self, policy: AgentPolicy) -> None:
        self._policy = policy
        self.mounts = policy.program.mounts
        """What the environment's sandbox must have. None for a function, which never runs there."""

    async def begin(self, context: EpisodeContext) -> None:
        self.session = self._policy.new_session(context)
        self.transcript = self.session.transcript
