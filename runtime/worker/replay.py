"""The runner for recorded episodes: it plays their actions again, and compares what happens with the record."""

import dataclasses
import math
from typing import Any

from rollmill.core.errors import RollmillError
from rollmill.core.execution.clock import Stage
from rollmill.environments.answers.notes import current_notes
from rollmill.environments.base import Environment
from rollmill.environments.outcomes import Flag, StopReason
from rollmill.environments.values import Observation, Task
from rollmill.policies.contract import EpisodeContext, Player
from rollmill.runtime.dataset.episode_buffer import EpisodeBuffer
from rollmill.runtime.messages import Failure
from rollmill.runtime.rollouts import Rollout
from rollmill.runtime.worker.episode import AGENT_IN_SANDBOX
from rollmill.runtime.worker.runner import Attempt
from rollmill.runtime.worker.step_loop import StepLoop

EXCERPT_MARGIN = 60
"""How many characters are shown on each side of a difference."""


class Difference(RollmillError):
    """The environment did not do what is on record."""


def difference_in(failure: Failure) -> str | None:
    """How a replayed episode differed, if that is why it failed."""
    if failure.stage is not Stage.REPLAY:
        return None
    return failure.error.removeprefix(f"{Difference.__name__}: ")


def note_shared_generators(failure: Failure, live: EpisodeBuffer) -> None:
    """Say in a difference if shared random generators may have caused it. Call it once `live` has all its flags."""
    recording = failure.job.recording
    if recording is None or failure.stage is not Stage.REPLAY:
        return
    if Flag.SHARED_RANDOM in recording.flags:
        failure.error += " (the recorded episode shared the global random generators)"
    elif Flag.SHARED_RANDOM in live.flags:
        failure.error += " (the replay shared the global random generators with other episodes)"


class NoEnvironment(Environment):
    """Stands in where graders need only the record."""

    inline = True

    def reset(self, *, seed: int | None = None, task: Task | None = None) -> Observation:
        raise NotImplementedError

    def step(self, action: Any) -> Observation:
        raise NotImplementedError


class Replay:
    """The runner of `replay`, `rescore` and `check`. It returns the recorded episode, for the slot to grade anew.

    With `plays_environment`, the actions are applied again first, and a difference fails the attempt.
    Otherwise, `builds_environment` builds it all the same, for a grader that reads only its settings.
    With `allows_differences`, a difference that is only in an observation flags the episode instead.
    """

    def __init__(
        self, *, plays_environment: bool, builds_environment: bool = False, allows_differences: bool = False
    ) -> None:
        self._builds_environment = builds_environment
        self._allows_differences = allows_differences
        self._plays_environment = plays_environment

    async def run(self, attempt: Attempt) -> EpisodeBuffer:
        live = attempt.buffer
        recording = live.job.recording
        assert recording
        recorded = EpisodeBuffer.from_rollout(recording, live.job, live.codecs)
        if recording.helper_calls:
            from rollmill.runtime.grading.judge import without_verdicts  # which is slow to import

            recorded.helper_calls = without_verdicts(recording)
        if not self._plays_environment:
            if self._builds_environment:
                await attempt.open_environment()
            return recorded

        if any(info.get(AGENT_IN_SANDBOX) is True for info in recording.infos[:1]):
            raise RollmillError("it cannot be replayed, since its agent ran in the sandbox, and not by recorded steps")
        if Flag.SHARED_SEED in recording.flags:
            raise RollmillError("it cannot be replayed, since it had no seed of its own (shared_seed)")
        player = _RecordedPlayer(recording, recorded, live, self._allows_differences)
        config = dataclasses.replace(
            attempt.config, max_steps=recording.steps, episode_timeout=math.inf, max_size=math.inf
        )
        try:
            await StepLoop().run(dataclasses.replace(attempt, player=player, config=config))
            player.compare_endings()
        except Difference:
            attempt.clock.stage = Stage.REPLAY
            raise
        recorded.answer = live.answer
        recorded.artifacts = live.artifacts | recorded.artifacts
        return recorded


class _RecordedPlayer(Player):
    """Gives the recorded actions. It compares before each, since after a difference the next may well raise."""

    def __init__(
        self, recording: Rollout, recorded: EpisodeBuffer, live: EpisodeBuffer, allows_differences: bool
    ) -> None:
        self._allows_differences = allows_differences
        self._actions = recording.actions
        self._steps_of_cut_replies = {
            call["first_step"]
            for call in recording.calls
            if call["step_count"] and Flag.CUT_GENERATION in call["flags"]
        }
        self._is_oracle = any(info.get("oracle") is True for info in recording.infos)
        self._recorded = recorded
        self._live = live

    async def begin(self, context: EpisodeContext) -> None:
        pass

    async def act(self, observation: Observation) -> Any:
        step = len(self._live.rewards)
        self._compare(step)
        if notes := current_notes.get():
            notes.is_reply_cut = step in self._steps_of_cut_replies
            notes.is_oracle = self._is_oracle
        return self._actions[step]

    def _compare(self, step: int) -> None:
        recorded = self._recorded
        live = self._live
        is_different = live.observations[step] != recorded.observations[step]
        if is_different and self._allows_differences:
            recorded.flags.add(Flag.REPLAY_DIFFERED)
        elif is_different:
            decode = live.codecs.observations.decode
            was = _shown(decode(recorded.observations[step]))
            now = _shown(decode(live.observations[step]))
            at = _first_difference(was, now)
            raise Difference(f"{_place(step)}: the observation was {_excerpt(was, at)}, and is now {_excerpt(now, at)}")
        if step and not _is_same_reward(recorded.rewards[step - 1], live.rewards[-1]):
            raise Difference(
                f"{_place(step)}: the reward was {recorded.rewards[step - 1]}, and is now {live.rewards[-1]}"
            )

    def compare_endings(self) -> None:
        step = len(self._live.rewards)
        self._compare(step)
        was = _ending(self._recorded) if step == len(self._recorded.rewards) else "went on"
        now = _ending(self._live)
        if was != now:
            raise Difference(f"{_place(step)}: the episode {was}, and now it {now}")


def _is_same_reward(was: float, now: float) -> bool:
    return was == now or (math.isnan(was) and math.isnan(now))


def _place(step: int) -> str:
    return f"step {step}" if step else "step 0 (the reset)"


def _ending(buffer: EpisodeBuffer) -> str:
    """What the environment did at the last step. Any other stop reason was not its doing."""
    if buffer.stop_reason == StopReason.DONE:
        return "terminated"
    if buffer.stop_reason == StopReason.ENV_TRUNCATED:
        return "was truncated"
    return "went on"


def _shown(value: Any) -> str:
    """As `repr`, but with arrays written out whole."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_shown(item)}" for key, item in value.items()) + "}"
    return repr(value.tolist() if hasattr(value, "tolist") else value)


def _first_difference(was: str, now: str) -> int:
    for at, (old, new) in enumerate(zip(was, now, strict=False)):
        if old != new:
            return at
    return min(len(was), len(now))


def _excerpt(text: str, at: int) -> str:
    start = max(0, at - EXCERPT_MARGIN)
    end = at + EXCERPT_MARGIN
    before = "..." if start > 0 else ""
    after = "..." if end < len(text) else ""
    return before + text[start:end] + after
