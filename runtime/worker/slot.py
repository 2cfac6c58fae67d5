"""One place for an episode in a worker: builds the environment, plays, grades, closes, and names what went wrong."""

import asyncio
import copy
import functools
import traceback
from typing import TYPE_CHECKING

from rollmill.core.errors import explain, locate
from rollmill.core.execution.clock import Clock, Stage, Timeout
from rollmill.core.execution.global_rng import RandomStream
from rollmill.core.execution.invoker import Invoker
from rollmill.core.execution.pinned_thread import PinnedThread
from rollmill.core.execution.run_context import current_clock
from rollmill.core.logging import current_episode, log
from rollmill.core.redaction import redact
from rollmill.environments.base import Environment
from rollmill.environments.handle import EnvironmentHandle
from rollmill.environments.outcomes import Flag
from rollmill.environments.sandbox.contract import SandboxError
from rollmill.policies.contract import Policy
from rollmill.policies.models.budget import StopRun
from rollmill.policies.opponent import Opponent
from rollmill.runtime.dataset.episode_buffer import EpisodeBuffer
from rollmill.runtime.dataset.json_values import Unstorable
from rollmill.runtime.episode_ids import EpisodeIds, identify, task_of
from rollmill.runtime.grading.answers import graded_answer
from rollmill.runtime.grading.grader import GradingFailed, NothingToGradeBy, random_seed
from rollmill.runtime.messages import Failure, Job
from rollmill.runtime.worker.context import WorkerContext
from rollmill.runtime.worker.replay import note_shared_generators
from rollmill.runtime.worker.runner import Attempt
from rollmill.runtime.worker.shortages import is_blameless, is_shortage, require_room

if TYPE_CHECKING:
    from rollmill.policies.helpers import HelperCalls

MAX_ERROR_LENGTH = 2_000
MAX_TRACEBACK_LENGTH = 20_000


class Slot:
    """Plays one episode at a time, and keeps a reusable environment between them.

    The worker calls it on the actor's event loop. All of an episode's blocking code runs on the slot's one thread,
    because a grader may be handed the environment's thread-bound handles.
    """

    def __init__(self, context: WorkerContext) -> None:
        self._context = context
        self.job: Job | None = None
        self.clock: Clock | None = None
        """Set while there is work for the monitors to watch."""
        self.left_code_running = False
        """Whether it has abandoned a thread on which a call never returned."""
        self._environment: EnvironmentHandle | None = None
        self._move_to_new_thread()

    def _move_to_new_thread(self) -> None:
        self._thread = PinnedThread()
        self._environment_invoker = Invoker(self._thread, inline=self._context.run_spec.environment_info.inline)
        self._use(self._context.policies.current)

    def _use(self, policy: Policy) -> None:
        self.policy = policy
        self._policy_invoker = Invoker(self._thread)
        self._player = self.policy.player(self._policy_invoker)

    async def run(self, job: Job) -> EpisodeBuffer | Failure:
        """One attempt. Raises only StopRun, and the worker's own cancellation."""
        had_mixed_up = RandomStream.has_mixed_up()
        result = await self._play(job)
        is_final = isinstance(result, EpisodeBuffer) or result.stage is Stage.REPLAY  # the scheduler retries the rest
        if is_final and not had_mixed_up and RandomStream.has_mixed_up():
            log.info("episode_played_again", cause="it may have drawn another episode's random numbers")
            result = await self._play(job)
        if isinstance(result, Failure) and result.is_blameless:
            await require_room()
        return result

    async def _play(self, job: Job) -> EpisodeBuffer | Failure:
        context = self._context
        attempt = self._begin(job)
        buffer = attempt.buffer
        clock = attempt.clock
        is_environment_sound = False
        helper_calls = _begin_helper_calls(buffer, clock) if context.helpers else None
        try:
            policy = context.policies.for_job(job)
            if self.policy is not policy:
                self._use(policy)
                attempt.player = self._player
            buffer.policy_version = self.policy.version
            buffer = await context.runner.run(attempt)
            if clock.overdue:  # its code swallowed the cancellation, and what it returned then is no result
                raise asyncio.CancelledError
            if context.graders and buffer.grader_reward is not None:
                await self._grade(buffer, clock)
            if helper_calls:
                helper_calls.raise_fault()
            is_environment_sound = buffer.grader_reward is not None
            return buffer
        except StopRun:
            raise
        except BaseException as error:
            failure = self._failure(buffer, clock, error)
        finally:
            if helper_calls:
                helper_calls.cancel()
            if not (is_environment_sound and context.run_spec.environment_info.reusable):
                has_closed = await self._close_environment()
                if not has_closed:
                    buffer.flags.add(Flag.CLOSE_FAILED)
            self._release_random_streams(buffer)
            self.clock = None
            self.job = None
        note_shared_generators(failure, buffer)
        return failure

    def _begin(self, job: Job) -> Attempt:
        context = self._context
        task = task_of(job)
        ids = identify(job, task, context.run_spec.seed)
        buffer = EpisodeBuffer(job, ids, context.codecs, attempts=job.attempt)
        self.job = job
        self.clock = Clock()
        current_episode.set(job.key)
        current_clock.set(self.clock)
        open_environment = functools.partial(self._open_environment, ids)
        return Attempt(buffer, context.config, self.clock, open_environment, self._player, task, task_of(job))

    async def _open_environment(self, ids: EpisodeIds) -> EnvironmentHandle:
        context = self._context
        self._seed_random_streams(ids)
        if self._environment is None:
            settings = copy.deepcopy(context.environment_settings)
            if context.policies.opponent:
                settings["opponent"] = Opponent(context.policies.opponent, self._thread)
            self._environment = await EnvironmentHandle.build(
                context.environment_factory, settings, self._environment_invoker
            )
            self._seed_random_streams(ids)  # what a constructor draws must not shift the episode's numbers
        return self._environment

    def _seed_random_streams(self, ids: EpisodeIds) -> None:
        if self._context.run_spec.environment_info.uses_global_random:
            self._environment_invoker.stream = RandomStream((ids.env_seed or 0) % 2**32)
        if self.policy.uses_global_random:
            self._policy_invoker.stream = RandomStream(ids.policy_seed)

    def _release_random_streams(self, buffer: EpisodeBuffer) -> None:
        for invoker in (self._environment_invoker, self._policy_invoker):
            if invoker.stream is None:
                continue
            was_shared = invoker.stream.release()
            invoker.stream = None
            if was_shared:
                buffer.flags.add(Flag.SHARED_RANDOM)

    async def _grade(self, buffer: EpisodeBuffer, clock: Clock) -> None:
        """A grader that fails leaves the episode ungraded, with the cause among its scores."""
        context = self._context
        environment = self._environment.environment if self._environment else None
        weighted_sum = buffer.grader_reward or 0.0
        if self._thread.is_stuck and not isinstance(environment, Environment):  # in a policy whose time ran out
            self._abandon_thread()
        for grader in context.graders:
            clock.enter(Stage.GRADE)
            invoker = Invoker(self._thread, inline=grader.inline)
            invoker.stream = RandomStream(random_seed(buffer.ids.policy_seed))
            episode = buffer.to_rollout(context.run_spec.environment_info.name)
            if grader is context.graders[0]:
                buffer.answer = graded_answer(context.graders, episode, environment)
                episode.answer = buffer.answer
            try:
                score = await grader.score(invoker, episode, environment)
            except (StopRun, GradingFailed, SandboxError):
                raise
            except BaseException as error:
                if is_shortage(error):
                    raise
                cause = self._cause(clock, error)
                if isinstance(error, NothingToGradeBy):
                    cause = cause.removeprefix(f"{NothingToGradeBy.__name__}: ")
                else:
                    buffer.grader_error = f'the grader "{grader.name}" raised {cause}{locate(error)}'
                buffer.scores[grader.name] = None
                buffer.scores[f"{grader.name}.reason"] = cause
            else:
                buffer.scores[grader.name] = score
                weighted_sum += grader.weight * score
            finally:
                invoker.stream.release()
            if grader.built_in:
                buffer.helper_calls[:] = episode.helper_calls  # with those that it made
                buffer.artifacts = episode.artifacts
            if self._thread.is_stuck:
                break
        buffer.grader_reward = None if None in buffer.scores.values() else weighted_sum

    def _failure(self, buffer: EpisodeBuffer, clock: Clock, error: BaseException) -> Failure:
        stage = Stage.RECORD if isinstance(error, Unstorable) else clock.stage
        lines = self._thread.stack() or traceback.format_exception(error)  # of a hang, where it hangs
        details = redact("".join(lines))[-MAX_TRACEBACK_LENGTH:]
        return Failure(
            buffer.job, stage, self._cause(clock, error), details, buffer.actions, is_blameless=is_blameless(error)
        )

    def _cause(self, clock: Clock, error: BaseException) -> str:
        """What went wrong, in a line. A cancellation that is not a timeout is the worker's, and is raised again."""
        limits = self._context.run_spec.limits
        if clock.clear_timeout(Timeout.STEP):
            return f"TimeoutError: {clock.stage} took over {limits.step_timeout:g} s (limits.step_timeout)"
        if clock.clear_timeout(Timeout.EPISODE):
            return f"TimeoutError: the episode took over {limits.episode_timeout:g} s (limits.episode_timeout)"
        task = asyncio.current_task()
        if task is None or task.cancelling() or isinstance(error, GeneratorExit):
            raise error
        return redact(explain(error))[:MAX_ERROR_LENGTH]

    async def _close_environment(self) -> bool:
        """Returns False if `close` raised or hung."""
        handle = self._environment
        self._environment = None
        has_closed = True
        if handle and self._thread.is_stuck and isinstance(handle.environment, Environment):
            self._thread.submit(handle.environment.close)  # for when the stuck call returns, if it ever does
        elif handle:
            has_closed = await self._close_within_deadline(handle)
        if self._thread.is_stuck:
            self._abandon_thread()
        return has_closed

    def _abandon_thread(self) -> None:
        self.left_code_running = True
        self._thread.close()
        self._move_to_new_thread()

    async def _close_within_deadline(self, handle: EnvironmentHandle) -> bool:
        clock = Clock()
        clock.enter(Stage.CLOSE)
        self.clock = clock
        task = asyncio.current_task()
        is_draining = task is not None and task.cancelling() > 0
        try:
            await handle.close()
        except BaseException as error:
            log.warning("close_failed", error=explain(error) if is_draining else self._cause(clock, error))
            return False
        finally:
            self.clock = None
        return True

    async def close(self) -> None:
        await self._close_environment()
        self._thread.close()


def _begin_helper_calls(buffer: EpisodeBuffer, clock: Clock) -> "HelperCalls":
    """They are seeded as the environment is, so that a group's samples meet the same simulated user."""
    from rollmill.policies import helpers  # only a run that has some pays for the model client

    recording = buffer.job.recording
    seed = (recording.env_seed if recording else buffer.ids.env_seed) or 0
    calls = helpers.HelperCalls(buffer.helper_calls, seed, clock, recording.helper_calls if recording else None)
    helpers.current_helper_calls.set(calls)
    return calls
