"""Episodes and groups as users see them.

Users' pickles name this module and these fields, so the classes must stay here.
"""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from rollmill.policies.sequences import sequences_of
from rollmill.policies.transcript import deciding_call, prompt_places


@dataclass(frozen=True, slots=True)
class Transition:
    """One step. The observations are the environment's `data`; `info` came with `next_observation`."""

    observation: Any
    action: Any
    reward: float
    next_observation: Any
    terminated: bool
    truncated: bool
    info: dict[str, Any]

    @property
    def done(self) -> bool:
        return self.terminated or self.truncated


@dataclass(slots=True, kw_only=True, eq=False, repr=False)
class Rollout:
    """One episode: a row of the dataset, with native values in place of Arrow and JSON.

    Graders get one in the actor. `rollmill.load`, `rollmill.rollout` and a `Collector` give them to the user's process.
    """

    observations: list[Any]
    actions: list[Any]
    rewards: list[float]
    infos: list[dict[str, Any]]
    images: list[bytes | None]
    steps: int
    total_reward: float | None
    terminated: bool
    truncated: bool
    stop_reason: str
    stop_detail: str | None = None
    flags: list[str] = field(default_factory=list)
    scores: dict[str, Any] = field(default_factory=dict)
    answer: str | None = None
    messages: list[dict[str, Any]] | None = None
    tools: list[dict[str, Any]] | None = None
    description: dict[str, Any] | None = None
    calls: list[dict[str, Any]] = field(default_factory=list)
    helper_calls: list[dict[str, Any]] = field(default_factory=list)
    artifacts: dict[str, bytes] = field(default_factory=dict)
    policy_outputs: dict[str, Any] = field(default_factory=dict)
    environment: str
    source: str | None = None
    round: int = 0
    task_index: int = 0
    sample: int = 0
    task_id: str = "0"
    task: dict[str, Any] = field(default_factory=dict)
    env_seed: int | None = None
    policy_seed: int
    policy_version: int = 0
    attempts: int = 1
    started_at: datetime
    duration: float
    policy_seconds: float
    env_seconds: float
    _transitions: list[Transition] | None = field(default=None, init=False)

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        """A pickle from an earlier release lacks the fields that were added since."""
        _, values = state
        added_since: dict[str, Any] = {
            "answer": None,
            "helper_calls": [],
            "artifacts": {},
            "source": None,
            "policy_outputs": {},
        }
        for name, value in (added_since | values).items():
            setattr(self, name, value)

    @property
    def raw_reply(self) -> str | None:
        """The model's last reply as it wrote it. Reasoning that the server split off is put back, in <think> tags."""
        if not self.messages or not self.calls:
            return None
        call = self.calls[deciding_call(self.calls)]
        message = self.messages[call["reply"]]
        text: str = message.get("content") or ""
        reasoning = message.get("reasoning_content") or message.get("reasoning")
        if not reasoning:
            return text
        was_still_thinking = "cut_generation" in call["flags"] and text in ("", reasoning)
        return f"<think>{reasoning}" if was_still_thinking else f"<think>{reasoning}</think>{text}"

    def sequences(self) -> list[dict[str, Any]]:
        """Its token sequences, with the columns of the `tokens` export. Empty unless every call has its token ids."""
        rewards = {"reward": self.total_reward, "step_rewards": self.rewards}
        return [
            {name: getattr(sequence, name) for name in sequence.__slots__} | rewards | {"part": part}
            for part, sequence in enumerate(sequences_of(self.calls))
        ]

    def prompt_of(self, call: int) -> list[dict[str, Any]]:
        """The messages that the model was sent in `calls[call]`."""
        places = prompt_places(self.calls, call)
        assert self.messages is not None
        return [self.messages[place] for place in places]

    @property
    def transitions(self) -> list[Transition]:
        """The episode step by step. Only the last can be terminated or truncated."""
        if self._transitions is None:
            last = self.steps - 1
            self._transitions = [
                Transition(
                    self.observations[step],
                    self.actions[step],
                    self.rewards[step],
                    self.observations[step + 1],
                    self.terminated and step == last,
                    self.truncated and step == last,
                    self.infos[step + 1],
                )
                for step in range(self.steps)
            ]
        return self._transitions

    def __repr__(self) -> str:
        return (
            f"Rollout(environment={self.environment!r}, task_id={self.task_id!r}, sample={self.sample}, "
            f"steps={self.steps}, total_reward={self.total_reward}, stop_reason={self.stop_reason!r})"
        )


@dataclass(frozen=True, slots=True)
class Group:
    """The samples of one task in one round."""

    task: dict[str, Any]
    round: int
    task_index: int
    episodes: list[Rollout]
    advantages: list[float | None]
    """Each episode's total reward minus the mean of the graded ones. None for one that is ungraded."""

    @property
    def source(self) -> str | None:
        """Its part of a mixture."""
        return self.episodes[0].source


def advantages_of(rewards: Sequence[float | None]) -> list[float | None]:
    """Each of a group's total rewards minus the mean of the graded ones. None for an episode that is ungraded."""
    graded = [reward for reward in rewards if reward is not None]
    if len(set(graded)) < 2:  # the mean of equal rewards can be off by a rounding error, which is no advantage
        return [None if reward is None else 0.0 for reward in rewards]
    mean = statistics.fmean(graded)
    return [None if reward is None else reward - mean for reward in rewards]
