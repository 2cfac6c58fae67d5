"""A user's `BatchPolicy` as the runtime's `Policy`."""

import inspect
from typing import Any

from rollmill.core.errors import ConfigError, RollmillError, explain, locate
from rollmill.core.execution.global_rng import RandomStream
from rollmill.core.execution.invoker import Invoker
from rollmill.core.execution.rng_states import seed_global_generators, torch_generators
from rollmill.core.execution.running_time import now
from rollmill.core.loading.spec import ComponentSpec
from rollmill.policies.batched.batch import BatchPolicy
from rollmill.policies.batched.calls import BatchCalls
from rollmill.policies.batched.gathering import GatheredPlayer, Gatherer
from rollmill.policies.contract import Player, Policy


class BatchedPolicy(Policy):
    """The user's class is built by the first `update`, and so never in the driver, which may have no GPU."""

    has_lane_player = True
    is_batched = True

    def __init__(self, code: Any, spec: ComponentSpec) -> None:
        is_built = isinstance(code, BatchPolicy)
        self._class: type[BatchPolicy] = type(code) if is_built else code
        name = self._class.__name__
        if self._class.act is BatchPolicy.act or inspect.iscoroutinefunction(self._class.act):
            raise ConfigError(f"{name} needs a method act(batch), which is not async")
        if is_built and spec.arguments:
            raise ConfigError("a policy that is already built takes no settings")
        self._settings = {} if is_built else spec.bind(code)
        self._instance: BatchPolicy | None = code if is_built else None
        self.takes_weights = self._class.set_weights is not BatchPolicy.set_weights
        self._is_loaded = False
        self._new_weights: list[Any] = []
        """Empty, or the latest that were set and not yet applied."""
        self._calls = BatchCalls()
        self._gatherer = Gatherer(self._calls)

    def player(self, invoker: Invoker) -> Player:
        return GatheredPlayer(self._gatherer, self._load)

    def lane_player(self) -> BatchCalls:
        return self._calls

    @property
    def needs_update(self) -> bool:
        return not self._is_loaded or bool(self._new_weights)

    @property
    def seconds_in_call(self) -> float:
        started = self._calls.call_started
        return 0.0 if started is None else now() - started

    def set_weights(self, weights: Any) -> None:
        self._new_weights = [weights]

    async def _load(self) -> None:
        """For `rollout` and for an opponent, which have no worker to do it."""
        if not self._is_loaded:
            await self.update(0)

    async def update(self, run_seed: int) -> None:
        weights = self._new_weights
        self._new_weights = []
        async with RandomStream(run_seed % 2**32).alone():
            await self._calls.thread.call(lambda: self._update(weights, run_seed % 2**32))
        self._is_loaded = True

    def _update(self, weights: list[Any], seed: int) -> None:
        doing = "could not be built"
        try:
            if self._instance is None:
                self._instance = self._build(seed)
            doing = "failed in set_weights"
            for latest in weights:
                self._calls.call_started = now()
                self._instance.set_weights(latest)
            doing = "cannot be used"
            self._calls.use(self._instance)
        except (Exception, SystemExit) as error:
            raise RollmillError(f"{self._class.__name__} {doing}: {explain(error)}{locate(error)}") from error
        finally:
            self._calls.call_started = None

    def _build(self, seed: int) -> BatchPolicy:
        """With the generators seeded, so that a network's first weights are the same in every actor."""
        had_torch = bool(torch_generators())
        instance: BatchPolicy = self._class(**self._settings)
        if torch_generators() and not had_torch:
            seed_global_generators(seed)
            instance = self._class(**self._settings)
        return instance

    async def close(self) -> None:
        self._gatherer.close()
        self._calls.thread.close()
