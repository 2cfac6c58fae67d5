"""The Ray actor in which environments live: one that a user's program steps, or many that a run's worker plays."""

import asyncio
import functools
import sys
from pathlib import Path
from typing import Any

import psutil
import ray
from ray.actor import ActorHandle

from rollmill.actors.budget_actor import RemoteRateLimiter
from rollmill.actors.file_sync import FileBundle
from rollmill.actors.guards import tie_children_to_actor
from rollmill.actors.serialization import pack, unpack
from rollmill.actors.session_folder import append_to_logs
from rollmill.core import temp_dirs
from rollmill.core.errors import explain
from rollmill.core.execution.garbage import collect_less_often
from rollmill.core.execution.global_rng import RandomStream, follow_tasks_and_threads
from rollmill.core.execution.invoker import Invoker
from rollmill.core.execution.pinned_thread import PinnedThread
from rollmill.core.loading.spec import ComponentSpec
from rollmill.core.logging import capture_structlog
from rollmill.core.redaction import RedactedStream, redact
from rollmill.environments.handle import EnvironmentHandle, bound_factory
from rollmill.runtime.messages import Job, Report, RowsOnNode, WorkerLost
from rollmill.runtime.run_spec import ProcessEnv, RunSpec
from rollmill.runtime.worker.hang_monitor import HangMonitor
from rollmill.runtime.worker.worker import Worker

MAX_POLICY_COPIES = 2  # episodes in flight may still read the files of the policy before
MIN_BYTES_LEFT_ON_NODE = 100 * 1024  # Ray sends any smaller result to its caller
_MONITOR_THREAD = "hang_monitor"


class EnvironmentActor:
    """Runs in its own process, where a `RemoteEnvironment` or an `ActorWorker` calls it through Ray.

    Users' objects come and go pickled (see `serialization`). What a method raises arrives as a RayTaskError.
    """

    def __init__(self, process_env: ProcessEnv, bundle: FileBundle | None = None) -> None:
        tie_children_to_actor()
        append_to_logs()
        self._local_root = bundle.unpack() if bundle else None
        self._policy_roots: list[Path] = []
        self._other_roots: dict[str, Path | None] = {}
        process_env.adopt(self._local_root)
        sys.stderr = RedactedStream(sys.stderr)
        sys.stdout = sys.stderr  # Ray forwards both to the driver, whose stdout is for results
        self._call_lock = asyncio.Lock()  # Ray would let a second `step` in while the first is waiting

    async def node_id(self) -> str:
        return ray.get_runtime_context().get_node_id()

    # One environment, stepped from outside.

    async def open(self, pickled_spec: bytes) -> bytes:
        """Builds the environment, and returns its description."""
        spec: ComponentSpec = unpack(pickled_spec).localized(self._local_root)
        self._invoker = Invoker(PinnedThread())
        self._environment = await EnvironmentHandle.build(*bound_factory(spec), self._invoker)
        return pack(await self._environment.describe())

    async def reset(self, pickled_seed_and_task: bytes) -> bytes:
        """Returns the first observation and the description, which a reset may change."""
        seed, task = unpack(pickled_seed_and_task)
        async with self._call_lock:
            if seed is not None:
                self._invoker.stream = RandomStream(seed % 2**32)
            observation = await self._environment.reset(seed=seed, task=task)
            description = await self._environment.describe()
            return pack((observation, description))

    async def step(self, pickled_action: bytes) -> bytes:
        async with self._call_lock:
            observation = await self._environment.step(unpack(pickled_action))
            return pack(observation)

    async def close(self) -> None:
        async with self._call_lock:
            await self._environment.close()

    # Many environments, with the policy and the episode loop beside them.

    async def start_worker(
        self,
        pickled_run_spec: bytes,
        slots: int,
        run_id: str,
        name: str,
        budget_actor: "ActorHandle[Any] | None",
        max_memory: int | None,
    ) -> str | None:
        """Builds the worker. Returns what went wrong, if anything did."""
        capture_structlog()
        follow_tasks_and_threads(asyncio.get_running_loop())
        rate_limiter = None if budget_actor is None else RemoteRateLimiter(budget_actor)
        try:
            run_spec: RunSpec = unpack(pickled_run_spec).localized(self._local_root)
            self._worker = Worker(run_spec, slots, run_id, name, rate_limiter)
        except Exception as error:
            return redact(explain(error))
        if problem := await self._worker.update_policies():
            return problem
        used_memory = psutil.Process().memory_info().rss
        if max_memory and used_memory > max_memory:
            return f"it takes {used_memory / 2**20:.0f} MiB before any episode, which is over resources.memory"
        self._hang_monitor = HangMonitor(self._worker, run_spec.limits.step_timeout, max_memory)
        collect_less_often()
        return None

    async def set_policy(
        self, new: tuple[bytes, ProcessEnv, FileBundle | None] | None, pickled_weights: bytes | None, version: int
    ) -> str | None:
        """For the episodes that start from now on. Returns what went wrong, if that is known already.

        `new` is None if the policy stays. Its pickle holds the policy's spec and its `inline` option.
        """
        spec, inline, own_root = self._unpack_policy(*new) if new else (None, None, None)
        if own_root:
            self._policy_roots.append(own_root)
            if len(self._policy_roots) > MAX_POLICY_COPIES:
                await asyncio.to_thread(temp_dirs.release_shared_folder, self._policy_roots.pop(0))
        weights = [] if pickled_weights is None else [unpack(pickled_weights)]
        await self._worker.set_policy(spec, inline, version, weights)
        return await self._worker.update_policies()

    async def add_other_policy(
        self, name: str, pickled_policy: bytes, process_env: ProcessEnv, bundle: FileBundle | None
    ) -> None:
        """For the jobs that name it."""
        spec, inline, self._other_roots[name] = self._unpack_policy(pickled_policy, process_env, bundle)
        await self._worker.set_other_policy(name, spec, inline)

    async def remove_other_policy(self, name: str) -> None:
        await self._worker.set_other_policy(name, None, None)
        if root := self._other_roots.pop(name, None):
            await asyncio.to_thread(temp_dirs.release_shared_folder, root)

    def _unpack_policy(
        self, pickled_policy: bytes, process_env: ProcessEnv, bundle: FileBundle | None
    ) -> tuple[ComponentSpec, bool | None, Path | None]:
        """The last is this node's copy of its files, if it brings any."""
        process_env.adopt(self._local_root)
        own_root = bundle.unpack() if bundle else None
        spec, inline = unpack(pickled_policy)
        return spec.localized(own_root or self._local_root), inline, own_root

    async def exchange(self, jobs: list[Job], slots: int, interval: float) -> Report:
        return await self._worker.exchange(jobs, slots, interval)

    @ray.method(num_returns=2)
    async def exchange_leaving_rows(self, jobs: list[Job], slots: int, interval: float) -> tuple[Report, list[bytes]]:
        """The second result stays in this node's object store. It is the driver's, so it outlives this actor."""
        report = await self._worker.exchange(jobs, slots, interval)
        rows = report.rows
        size = sum(map(len, rows))
        if size < MIN_BYTES_LEFT_ON_NODE:
            return report, []
        report.rows = []
        report.rows_on_node = RowsOnNode(size)
        return report, rows

    @ray.method(concurrency_group=_MONITOR_THREAD)
    def watch(self) -> WorkerLost:
        """Returns when this actor must be killed. It has its own thread, so that it can answer while others cannot."""
        return self._hang_monitor.watch()

    async def drain(self, grace: float) -> Report:
        report = await self._worker.drain(grace)
        for root in (self._local_root, *self._policy_roots, *self._other_roots.values()):
            if root:
                await asyncio.to_thread(temp_dirs.release_shared_folder, root)
        return report


def require_ray() -> None:
    """Before a call that may come after a shutdown: Ray would start itself again, and not on loopback alone."""
    if not ray.is_initialized():
        raise WorkerLost("Ray has been shut down")


def launch(
    process_env: ProcessEnv, bundle: "FileBundle | ray.ObjectRef[FileBundle] | None", **options: Any
) -> "ActorHandle[Any]":
    """Asks Ray for an `EnvironmentActor` with these actor options, and does not wait for it."""
    require_ray()
    actor: ActorHandle[Any] = _actor_class().options(**options).remote(process_env, bundle)
    return actor


def kill(actor: "ActorHandle[Any]") -> None:
    if ray.is_initialized():
        ray.kill(actor)


@functools.cache
def _actor_class() -> Any:
    return ray.remote(concurrency_groups={_MONITOR_THREAD: 1})(EnvironmentActor)  # type: ignore[call-overload]
