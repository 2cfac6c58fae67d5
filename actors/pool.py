"""Environment actors as the scheduler's workers."""

import asyncio
import itertools
import math
from typing import Any

import ray

from rollmill.actors.environment_actor import cause_of, kill, launch, require_ray
from rollmill.actors.meter import launch_ledger
from rollmill.environments.errors import ConfigError
from rollmill.policies.ledger import Allowance, Usage
from rollmill.runtime.blueprint import Surroundings
from rollmill.runtime.config import Resources
from rollmill.runtime.plan import Job
from rollmill.runtime.scheduler import WorkerLost
from rollmill.runtime.worker import Report


def cluster_cpus() -> int:
    return int(ray.cluster_resources().get("CPU", 0))


class ActorWorker:
    def __init__(self, actor: Any, name: str) -> None:
        self.actor, self.name = actor, name

    async def call(self, method: str, *args: Any) -> Any:
        require_ray()
        try:
            return await getattr(self.actor, method).remote(*args)
        except ray.exceptions.RayError as error:
            raise WorkerLost(cause_of(error)) from None

    async def exchange(self, jobs: list[Job]) -> Report:
        report: Report = await self.call("exchange", jobs)
        return report

    async def drain(self, grace: float) -> Report:
        report: Report = await self.call("drain", grace)
        return report

    def kill(self) -> None:
        kill(self.actor)


class ActorPool:
    def __init__(
        self, blueprint: bytes, surroundings: Surroundings, run_id: str, resources: Resources, slots: list[int]
    ) -> None:
        self._blueprint, self._surroundings, self._run_id = blueprint, surroundings, run_id
        self._callers = sum(slots)
        self._numbers = itertools.count()
        self._ledger: Any = None
        cpus = resources.cpus
        if cpus is None:  # a whole CPU each if there are enough, or else an even share, so that all fit
            free = int(ray.available_resources().get("CPU", 0))
            cpus = math.floor(1000 / math.ceil(len(slots) / free)) / 1000 if free else 0
        self._needs = {"CPU": cpus, "GPU": resources.gpus, **resources.custom}
        self._options = {"num_cpus": cpus, "num_gpus": resources.gpus, "resources": resources.custom}

    def needs(self) -> str:
        free = ray.available_resources() if ray.is_initialized() else {}
        listed = [f"{amount:g} {name} ({free.get(name, 0):g} free)" for name, amount in self._needs.items() if amount]
        return ", ".join(listed) or "only a worker process"

    def require_fit(self) -> None:
        """For a cluster that cannot grow."""
        total = ray.cluster_resources()
        for name, amount in self._needs.items():
            if amount > total.get(name, 0):
                raise ConfigError(f"each actor needs {amount:g} {name}, but this machine has {total.get(name, 0):g}")

    def limit_spending(self, allowance: Allowance, spent: Usage) -> None:
        self._ledger = launch_ledger(allowance, spent, self._callers)

    async def start(self, slots: int) -> ActorWorker:
        actor = launch(self._surroundings, scheduling_strategy="SPREAD", **self._options)
        worker = ActorWorker(actor, f"actor-{next(self._numbers)}")
        try:
            if problem := await worker.call(
                "start_worker", self._blueprint, slots, self._run_id, worker.name, self._ledger
            ):
                raise WorkerLost(problem)
        except (WorkerLost, asyncio.CancelledError):
            worker.kill()
            raise
        return worker

    def close(self) -> None:
        if self._ledger is not None:
            kill(self._ledger)
