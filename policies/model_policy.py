"""What the `llm` and `agent` policies have in common: a model client."""

from collections.abc import Mapping
from typing import Any

from rollmill.policies.contract import Policy
from rollmill.policies.models.budget import RateLimiter, Usage
from rollmill.policies.models.completions import CompletionClient
from rollmill.policies.models.settings import MAY_CHANGE_ON_RESUME, ClientSettings


class ModelPolicy(Policy):
    """Its players share one client, and so its connections, its limits and its usage."""

    validates_own_settings = True
    calls_a_model = True

    def __init__(self, settings: ClientSettings, client: CompletionClient | None = None) -> None:
        self._client = client or CompletionClient(settings)
        self.variables = self._client.address.variables
        self.has_prices = settings.prices is not None

    def join_run(self, rate_limiter: RateLimiter | None) -> None:
        self._client.join_run(rate_limiter)

    def identity(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        kept = {name: value for name, value in settings.items() if name not in MAY_CHANGE_ON_RESUME}
        return {"model": self._client.address.model} | kept

    def take_usage(self) -> Usage:
        return self._client.take_usage()

    async def close(self) -> None:
        await self._client.close()
