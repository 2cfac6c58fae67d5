"""An episode while it is played: values encoded at the moment they were seen, ready to become a row."""

import copy
import dataclasses
import json
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollmill.environments.outcomes import Flag, StopReason
from rollmill.environments.values import Description, Observation
from rollmill.policies.outputs import Outputs, as_arrays
from rollmill.policies.transcript import Call, Transcript
from rollmill.runtime.dataset.codecs import Codecs
from rollmill.runtime.dataset.json_values import Unstorable
from rollmill.runtime.dataset.stored_task import stored_task
from rollmill.runtime.episode_ids import EpisodeIds
from rollmill.runtime.messages import Job
from rollmill.runtime.rollouts import Rollout

REWARD_WITHOUT_STEPS = "reward_without_steps"
"""In the only `info` of an episode that the environment scored although it took no step, as a Harbor task can be."""


def reward_without_steps(episode: Rollout) -> float:
    """What the environment gave the episode that is not in its `rewards`."""
    if episode.steps or not episode.infos:
        return 0.0
    return float(episode.infos[0].get(REWARD_WITHOUT_STEPS, 0.0))


def encode_info(codecs: Codecs, metadata: dict[str, Any], flags: set[str]) -> Any:
    """Raises Unstorable."""
    encoded = codecs.infos.encode(metadata, flags)
    if metadata.get("error") is True:
        flags.add(Flag.ACTION_ERROR)
        if metadata.get("tool_exception") is True:
            flags.add(Flag.TOOL_EXCEPTION)
    return encoded


def too_large(max_size: float, steps: int) -> Unstorable:
    return Unstorable(f"the episode is larger than {max_size:,} bytes (limits.max_episode_size) after {steps:,} steps")


@dataclass(slots=True, eq=False)
class EpisodeBuffer:
    """All that one attempt has recorded. A runner fills it in the actor, and the graders add their scores."""

    job: Job
    ids: EpisodeIds
    codecs: Codecs
    observations: list[Any] = field(default_factory=list)
    """Encoded, as are the actions and the infos."""
    actions: list[Any] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    infos: dict[int, Any] = field(default_factory=dict)
    """By the observation's index, as are the images. Most observations have neither."""
    images: dict[int, bytes] = field(default_factory=dict)
    outputs: dict[str, list[NDArray[Any]]] = field(default_factory=dict)
    """The policy's, for each step."""
    size: int = 0
    """About how many bytes the observations, actions, infos, images and artifacts take."""
    flags: set[str] = field(default_factory=set)
    terminated: bool = False
    truncated: bool = False
    stop_reason: str = ""
    """Empty until the episode has ended. A recorded episode may have a reason that this version does not know."""
    stop_detail: str | None = None
    transcript: Transcript | None = None
    description: Description | dict[str, Any] | None = None
    answer: str | None = None
    helper_calls: list[dict[str, Any]] = field(default_factory=list)
    artifacts: dict[str, bytes] = field(default_factory=dict)
    scores: dict[str, float | str | None] = field(default_factory=dict)
    grader_reward: float | None = 0.0
    """The graders' weighted scores, and any reward that has no step to go to. None if the episode is ungraded."""
    grader_error: str | None = None
    """What a grader raised, unless it only had nothing to grade by. It is not stored."""
    policy_version: int = 0
    attempts: int = 1
    started_at: float = field(default_factory=time.time)
    duration: float = 0.0
    policy_seconds: float = 0.0
    env_seconds: float = 0.0

    def add_observation(self, observation: Observation) -> None:
        """Raises Unstorable."""
        codec = self.codecs.observations
        encoded = codec.encode(observation.data, self.flags)
        self.observations.append(encoded)
        self.size += codec.size_of(encoded)
        if observation.metadata:
            self._add_info(observation.metadata)
        if observation.image is not None:
            self._add_image(observation.image)

    def add_action(self, action: Any) -> Any:
        """Returns the action as the environment is to get it. Raises Unstorable, or OutsideSpace."""
        codec = self.codecs.actions
        encoded, accepted = codec.accept(action, self.flags)
        self.actions.append(encoded)
        self.size += codec.size_of(encoded)
        return accepted

    def add_outputs(self, given: Mapping[str, Any]) -> None:
        """For the action that was just added. Raises Unstorable, or TypeError."""
        arrays = as_arrays(given)
        if len(self.actions) == 1:
            self.outputs = {name: [] for name in arrays}
        if arrays.keys() != self.outputs.keys():
            raise Unstorable(f"the policy's outputs were {list(self.outputs)}, and are now {list(arrays)}")
        for name, array in arrays.items():
            earlier = self.outputs[name]
            if earlier and earlier[0].shape != array.shape:
                raise Unstorable(f'the output "{name}" had the shape {earlier[0].shape}, and now has {array.shape}')
            earlier.append(array)
            self.size += array.nbytes

    def stacked_outputs(self) -> Outputs:
        """An action that has no result, as when the time ran out, leaves no output."""
        steps = len(self.rewards)
        return {name: np.stack(values[:steps]) for name, values in self.outputs.items() if steps}

    def _add_info(self, metadata: dict[str, Any]) -> None:
        encoded = encode_info(self.codecs, metadata, self.flags)
        self.infos[len(self.observations) - 1] = encoded
        self.size += self.codecs.infos.size_of(encoded)

    def _add_image(self, image: object) -> None:
        if not isinstance(image, bytes | bytearray | memoryview):
            raise Unstorable(f"an image must be encoded bytes, not {type(image).__name__}")
        encoded = bytes(image)
        self.images[len(self.observations) - 1] = encoded
        self.size += len(encoded)

    def add_to_last_info(self, metadata: dict[str, Any]) -> None:
        last = len(self.observations) - 1
        earlier = self.codecs.infos.decode(self.infos[last]) if last in self.infos else {}
        self._add_info(earlier | metadata)

    def add_late_score(self, score: Observation) -> None:
        """Add a reward and its metadata to the last step's. Raises Unstorable."""
        self.add_to_last_info(score.metadata)
        if self.rewards:
            self.rewards[-1] += score.reward
        elif self.grader_reward is None or not math.isfinite(score.reward):
            self.grader_reward = None
        elif score.reward:
            self.grader_reward = score.reward
            self.add_to_last_info({REWARD_WITHOUT_STEPS: score.reward})  # for a rescore, which makes a new total

    def add_artifacts(self, artifacts: object) -> None:
        """Raises Unstorable."""
        if not isinstance(artifacts, Mapping):
            raise Unstorable(f"collect_artifacts must return a dict, not {type(artifacts).__name__}")
        for name, content in artifacts.items():
            if content is None:
                self.flags.add(Flag.ARTIFACT_DROPPED)
            elif isinstance(name, str) and isinstance(content, bytes | bytearray):
                self.artifacts[name] = bytes(content)
                self.size += len(content)
            else:
                raise Unstorable(f"the artifact {name!r:.80} must be bytes, not {type(content).__name__}")

    def terminate(self) -> None:
        self.terminated = True
        self.stop_reason = StopReason.DONE

    def truncate(self, reason: StopReason, detail: str | None = None) -> None:
        self.truncated = True
        self.stop_reason = reason
        self.stop_detail = detail

    @property
    def total_reward(self) -> float | None:
        """None if the episode is ungraded."""
        if self.grader_reward is None:
            return None
        total = sum(self.rewards) + self.grader_reward
        return total if math.isfinite(total) else None

    def to_rollout(self, environment: str) -> Rollout:
        """A copy that shares nothing with the buffer."""
        codecs = self.codecs
        transcript = copy.deepcopy(self.transcript)
        places = range(len(self.observations))
        round, task_index, sample = self.job.key
        return Rollout(
            observations=[codecs.observations.decode(value) for value in self.observations],
            actions=[codecs.actions.decode(value) for value in self.actions],
            rewards=list(self.rewards),
            infos=[codecs.infos.decode(self.infos[at]) if at in self.infos else {} for at in places],
            images=[self.images.get(at) for at in places],
            steps=len(self.rewards),
            total_reward=self.total_reward,
            terminated=self.terminated,
            truncated=self.truncated,
            stop_reason=str(self.stop_reason),
            stop_detail=self.stop_detail,
            flags=sorted(map(str, self.flags)),
            answer=self.answer,
            helper_calls=[dict(call) for call in self.helper_calls],
            artifacts=dict(self.artifacts),
            policy_outputs=self.stacked_outputs(),
            messages=transcript.messages if transcript else None,
            tools=transcript.tools if transcript else None,
            calls=[dataclasses.asdict(call) for call in transcript.calls] if transcript else [],
            environment=environment,
            source=self.job.source,
            round=round,
            task_index=task_index,
            sample=sample,
            task_id=self.ids.task_id,
            task=json.loads(stored_task(self.job.task, environment)),
            env_seed=self.ids.env_seed,
            policy_seed=self.ids.policy_seed,
            policy_version=self.policy_version,
            attempts=self.attempts,
            started_at=datetime.fromtimestamp(self.started_at, UTC),
            duration=self.duration,
            policy_seconds=self.policy_seconds,
            env_seconds=self.env_seconds,
        )

    @classmethod
    def from_rollout(cls, episode: Rollout, job: Job, codecs: Codecs) -> "EpisodeBuffer":
        """A stored episode, as it was before it was graded."""
        transcript = None
        if episode.messages is not None:
            transcript = Transcript(episode.messages, episode.tools, [Call(**call) for call in episode.calls])
        has_timed_out = episode.stop_reason == StopReason.EPISODE_TIMEOUT
        has_finite_rewards = Flag.REWARD_NOT_FINITE not in episode.flags
        never_reached_graders = episode.total_reward is None and not episode.scores and has_finite_rewards
        known_flags: set[str] = set()  # encoding again finds only what the episode is already flagged with
        return cls(
            job,
            EpisodeIds(episode.task_id, episode.env_seed, episode.policy_seed),
            codecs,
            observations=[codecs.observations.encode(value, known_flags) for value in episode.observations],
            actions=[codecs.actions.encode(value, known_flags) for value in episode.actions],
            rewards=episode.rewards,
            infos={at: codecs.infos.encode(info, known_flags) for at, info in enumerate(episode.infos) if info},
            images={at: image for at, image in enumerate(episode.images) if image is not None},
            flags=set(episode.flags),
            terminated=episode.terminated,
            truncated=episode.truncated,
            stop_reason=episode.stop_reason,
            stop_detail=episode.stop_detail,
            transcript=transcript,
            artifacts=dict(episode.artifacts),
            outputs={name: list(values) for name, values in episode.policy_outputs.items()},
            description=episode.description,
            grader_reward=None if has_timed_out or never_reached_graders else reward_without_steps(episode),
            policy_version=episode.policy_version,
            attempts=episode.attempts,
            started_at=episode.started_at.timestamp(),
            duration=episode.duration,
            policy_seconds=episode.policy_seconds,
            env_seconds=episode.env_seconds,
        )
