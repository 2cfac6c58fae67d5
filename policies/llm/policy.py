"""The `llm` policy as a run sees it."""

from typing import Any

from rollmill.core.errors import ConfigError
from rollmill.core.execution.invoker import Invoker
from rollmill.core.loading.validation import validate
from rollmill.environments.values import Description
from rollmill.policies.contract import Player
from rollmill.policies.llm.conversation import LLMPlayer
from rollmill.policies.llm.reply_formats import reply_format_for
from rollmill.policies.llm.settings import LLMSettings
from rollmill.policies.model_policy import ModelPolicy
from rollmill.policies.models.completions import CompletionClient
from rollmill.policies.models.preflight import preflight
from rollmill.policies.uniform import can_sample


class LLMPolicy(ModelPolicy):
    """A model plays."""

    default_concurrency = 64

    def __init__(self, client: CompletionClient | None = None, /, **settings: Any) -> None:
        """`client` is a `ModelClient`'s, when `rollout` is given one. Otherwise the settings describe it."""
        self.settings = validate(LLMSettings, settings, ("policy",))
        super().__init__(self.settings, client)

    def player(self, invoker: Invoker) -> Player:
        return LLMPlayer(self._client.complete, self.settings, lambda: self.version, self.settings.latest_pages)

    def check_compatible(self, environment: Description) -> None:
        self._client.require_key()
        reply_format_for(self.settings, environment)  # raises for actions that cannot be written
        if self.settings.on_invalid == "random" and not can_sample(environment):
            raise ConfigError(f'on_invalid is random, but "{environment.name}" declares no actions to draw from')

    async def preflight(self, environment: Description) -> None:
        reply_format = reply_format_for(self.settings, environment)
        await preflight(self._client, reply_format.fields)
