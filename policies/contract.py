"""What the runtime needs of a policy. Users write a function or a class with `act`, and `scripted` adapts those."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rollmill.core.errors import RollmillError
from rollmill.core.execution.clock import Clock
from rollmill.core.execution.invoker import Invoker
from rollmill.environments.outcomes import StopReason
from rollmill.environments.values import Description, Observation, Task
from rollmill.policies.lane_player import LanePlayer
from rollmill.policies.models.budget import RateLimiter, Usage
from rollmill.policies.transcript import Transcript


class EndEpisode(RollmillError):
    """The policy cannot go on, and that is part of the record. The episode is kept, as truncated."""

    def __init__(self, reason: StopReason, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail

    def __str__(self) -> str:
        return self.detail


@dataclass(slots=True)
class EpisodeContext:
    """What a player is given at the start of an episode."""

    seed: int
    """The policy's seed, which is not the environment's."""
    task: Task
    environment: Description
    clock: Clock = field(default_factory=Clock)
    """The episode's clock, which the player pauses for waits that are not the episode's doing."""
    flags: set[str] = field(default_factory=set)
    """The episode's flags, to which the player may add."""
    group: int | None = None
    """The same for all samples of one task in one round."""
    token_limit: int | None = None
    max_steps: int = 1000
    is_evaluation: bool = False

    @property
    def task_id(self) -> str | None:
        """The task's own, if it has one."""
        given = self.task.get("id")
        return None if given is None else str(given)

    def token_limit_reached(self, tokens_used: int) -> EndEpisode | None:
        """What ends the episode, if so many tokens leave it no further model call."""
        if self.token_limit is None or tokens_used < self.token_limit:
            return None
        return EndEpisode(StopReason.TOKEN_LIMIT, f"{tokens_used} tokens are used, of {self.token_limit}")


class Player:
    """Chooses the actions of one episode at a time, and is used again for the next.

    The episode loop calls it on the event loop: in an actor during a run, and in the user's own process under
    `rollout` and `rollmill check`. So it must not block. `begin` and `act` may be cancelled by a timeout, and may raise
    EndEpisode to truncate the episode, StopRun to stop the run, or anything else to fail the attempt.
    """

    has_own_loop = False
    """True for a user's own agent, which its own runner plays without `act`."""
    transcript: Transcript | None = None
    """The conversation, if it holds one. The loop takes it once `begin` has returned, and stores it at the end."""

    async def begin(self, context: EpisodeContext) -> None:
        """Called once for each attempt, after the environment's reset. It must forget the last, however that ended."""
        raise NotImplementedError

    async def act(self, observation: Observation) -> Any:
        """Called once for each step, with the result of the reset or of the last action. Returns the next action.

        Outputs may come with it: see `split_outputs`.
        """
        raise NotImplementedError

    def finish(self, unseen: Observation | None) -> None:
        """Called when an episode that will be kept has ended, and not after a failed attempt. Raising fails it.

        `unseen` is its last observation, unless `act` was already given that.
        """


class Policy:
    """What the players of one process share, such as a model client or a user's loaded code.

    A run builds one in the driver, to check it, and one in each actor, to play. `rollout` builds one in the user's own
    process. The constructor takes the config's settings, and raises ConfigError for bad ones.
    """

    inline = False
    """True if its players never wait."""
    uses_global_random = False
    """True if its players may draw from the global generators, which are then seeded for each episode."""
    default_concurrency: int | None = None
    """How many episodes to keep in flight where the config does not say."""
    episodes_per_actor: int | None = None
    """The same for each actor, for a policy that does much work of its own."""
    calls_a_model = False
    has_lane_player = False
    is_batched = False
    """True if it is much cheaper for many episodes at once."""
    takes_weights = False
    files: tuple[Path, ...] = ()
    """The user's own that its settings name. Nodes are sent them, and a resume notices an edit."""
    has_prices = False
    """True if it knows what its calls cost, which `limits.total_cost` needs."""
    version = 0
    """Set by the worker when a trainer updates the policy, and stored with each episode and model call."""
    variables: tuple[str, ...] = ()
    """The environment variables that it reads. The driver passes them on to the actors."""

    def player(self, invoker: Invoker) -> Player:
        """A new player, which runs any user code through `invoker`. Must neither wait nor raise.

        Called where episodes are played: by each slot of an actor, by `rollout`, and by an opponent for each game.
        """
        raise NotImplementedError

    def lane_player(self) -> LanePlayer:
        """The same one each time, if it `has_lane_player`. A worker never uses it while any `player` plays."""
        raise NotImplementedError

    @property
    def needs_update(self) -> bool:
        """While it does, the worker starts no episode. It calls `update` once those in flight have ended."""
        return False

    async def update(self, run_seed: int) -> None:
        """Load the user's network, or apply new weights. Raises RollmillError, which stops the run."""

    def set_weights(self, weights: Any) -> None:
        """For the next `update`. The worker calls it only if the policy `takes_weights`."""

    @property
    def seconds_in_call(self) -> float:
        """How long a call that all episodes share has been running. Past `step_timeout`, the actor is given up."""
        return 0.0

    def check_compatible(self, environment: Description) -> None:
        """Raise ConfigError if it cannot play this environment. The driver and `rollout` call it before any episode."""

    def check_environment(self, environment: object) -> list[Path]:
        """The driver calls it with its trial instance. Returns the folders that the policy's sandbox shows the agent.

        Raises ConfigError.
        """
        return []

    async def preflight(self, environment: Description) -> None:
        """Raise ConfigError if a service that it needs is misconfigured.

        The driver calls it once, after `check_compatible` and before any actor plays with this policy.
        """

    def join_run(self, rate_limiter: RateLimiter | None) -> None:
        """The worker calls this in each actor, before the first `player`. The preflight has passed. Must not raise.

        `rate_limiter` is None if the run has no limits on model calls.
        """

    def identity(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Those of its settings that must not change on a resume. The driver asks, for run.json. Must not raise."""
        return dict(settings)

    def take_usage(self) -> Usage | None:
        """What it has spent on a model since the last call. An actor's worker asks for each report. Must not raise."""
        return None

    async def close(self) -> None:
        """Release connections. Should not raise.

        The driver calls it after the preflight, `rollout` after its episode, and an actor's worker when the run ends
        or a replaced policy's last episode has.
        """


class NoPolicy(Policy):
    """The policy of a replay's config. It is never asked to act."""

    inline = True

    def player(self, invoker: Invoker) -> Player:
        return Player()
