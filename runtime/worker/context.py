"""What the slots and the lockstep loop of one worker share."""

import contextlib

from rollmill.environments.handle import bound_factory
from rollmill.policies.helper_arguments import helpers_of
from rollmill.policies.models.budget import RateLimiter, Usage
from rollmill.runtime.grading.grader import Grader
from rollmill.runtime.run_spec import RunSpec
from rollmill.runtime.worker.episode import EpisodeConfig
from rollmill.runtime.worker.live_runner import LiveRunner
from rollmill.runtime.worker.open_policies import OpenPolicies
from rollmill.runtime.worker.replay import NoEnvironment, Replay
from rollmill.runtime.worker.runner import Runner

LOOP_TURN_S = 0.01  # how long all the slots together may keep the event loop from turning
MIN_TIME_SLICE_S = 0.0005


class WorkerContext:
    """The run's policies, graders, helpers and environment factory, built once for each worker."""

    def __init__(self, run_spec: RunSpec, slots: int, rate_limiter: RateLimiter | None) -> None:
        """Loads the user's code, and raises what that raises."""
        self.run_spec = run_spec
        self.policies = OpenPolicies(run_spec, rate_limiter)
        self.environment_factory, settings = bound_factory(run_spec.environment)
        self.graders = [Grader(grader) for grader in run_spec.graders]
        self._built_in_graders = [grader.built_in for grader in self.graders if grader.built_in]
        for grader in self._built_in_graders:
            grader.join_run(rate_limiter)
        self.helpers = helpers_of(run_spec.environment)
        for helper in self.helpers.values():
            helper.client.join_run(rate_limiter)
        self.environment_settings = settings | self.helpers

        limits = run_spec.limits
        self.config = EpisodeConfig(
            max_steps=limits.max_steps,
            episode_timeout=limits.episode_timeout,
            token_limit=limits.token_limit,
            max_size=int(limits.max_episode_size),
            time_slice=max(MIN_TIME_SLICE_S, LOOP_TURN_S / slots),
        )
        self.runner = _runner_for(run_spec)
        self.codecs = run_spec.codecs()

    def take_usage(self) -> Usage:
        """Of all the model calls since it was last taken."""
        usage = self.policies.take_usage()
        for grader in self._built_in_graders:
            if of_grader := grader.take_usage():
                usage.add(of_grader)
        for helper in self.helpers.values():
            usage.add(helper.client.take_usage())
        return usage

    def close_with(self, closing: contextlib.AsyncExitStack) -> None:
        """Have the stack close them all."""
        for policy in self.policies:
            closing.push_async_callback(policy.close)
        for grader in self.graders:
            closing.push_async_callback(grader.close)
        for helper in self.helpers.values():
            closing.push_async_callback(helper.client.close)


def _runner_for(run_spec: RunSpec) -> Runner:
    if not run_spec.replays:
        return LiveRunner()
    has_environment = run_spec.environment.load() is not NoEnvironment
    return Replay(
        plays_environment=has_environment and run_spec.replays_environment,
        builds_environment=has_environment,
        allows_differences=run_spec.allows_differences,
    )
