"""A `rollout_func` for TRL's GRPO trainer."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

from rollmill._api.collector import Collector
from rollmill._api.policy_updates import with_sampling
from rollmill._integrations.trl_sampling import sampling_to_add
from rollmill.core.errors import ConfigError, RollmillError
from rollmill.core.execution.background_loop import run_blocking
from rollmill.core.loading.validation import validate
from rollmill.environments.outcomes import Flag
from rollmill.policies.sequences import TokenSequence, sequences_of
from rollmill.runtime.config import Component
from rollmill.runtime.config.loading import ConfigSource
from rollmill.runtime.exports.tokens import Tokens
from rollmill.runtime.rollouts import Group, Rollout


class GRPORollouts:
    """Pass it as `rollout_func`, and its `reward` as `reward_funcs`. Enter it with `with`.

    `task_of` gives a prompt's task row. `sync` is called with the trainer before each batch that follows an optimizer
    step, to bring the model server's weights up to date; it may return a new policy, written as in a config.
    """

    def __init__(
        self,
        config: ConfigSource,
        *,
        task_of: Callable[[Any], Mapping[str, Any]] = lambda prompt: {"prompt": prompt},
        sync: Callable[[Any], Any] = lambda trainer: None,
    ) -> None:
        self._collector = Collector(config)
        self._task_of = task_of
        self._sync = sync
        self._policy = self._collector._config.policy
        self._added_sampling: dict[str, Any] = {}
        if not (self._policy.model_extra or {}).get("capture_tokens"):
            raise ConfigError("GRPO needs the llm or the agent policy, with capture_tokens: true")

    def __enter__(self) -> Self:
        self._policy = self._collector._config.policy
        self._added_sampling = {}
        run_blocking(lambda _: self._collector.__aenter__())
        return self

    def __exit__(self, *exception: object) -> None:
        run_blocking(lambda _: self._collector.__aexit__())

    def __call__(self, prompts: Sequence[Any], trainer: Any) -> dict[str, list[Any]]:
        """TRL calls it for each batch, in the trainer's process, and wants a row for each entry of `prompts`.

        Raises ConfigError if the batch is not whole groups, or the policy's sampling contradicts the trainer's.
        Raises RollmillError if no episode can be trained on, for another reason than that it was cut.
        """
        step = trainer.state.global_step
        group_size = trainer.num_generations if trainer.model.training else trainer.num_generations_eval
        group_prompts = _one_for_each_group(prompts, group_size)
        arguments = getattr(trainer, "args", None)
        is_new_step = step > self._collector.policy_version
        policy = self._following(arguments, self._sync(trainer) if is_new_step else None)
        if policy or is_new_step:
            version = max(step, self._collector.policy_version)
            run_blocking(lambda _: self._collector.set_policy(policy, version=version))
        tasks = [self._task_of(prompt) for prompt in group_prompts]
        return _batch_of(self._collect(tasks, group_size), getattr(arguments, "mask_truncated_completions", False))

    def _following(self, arguments: object, new_policy: object) -> Component | None:
        """The policy, with the trainer's sampling. None if the actors have it already."""
        if new_policy is not None:
            self._policy = validate(Component, new_policy, ("policy",))
        added = sampling_to_add(self._policy.model_extra or {}, arguments)
        if new_policy is None and added == self._added_sampling:
            return None
        self._added_sampling = added
        return with_sampling(self._policy, added)

    def _collect(self, tasks: list[Mapping[str, Any]], group_size: int) -> list[Rollout | None]:
        """Each task's episodes in turn, with None in place of those of a dropped group."""
        groups = run_blocking(lambda _: self._collector.collect(tasks, group_size=group_size))
        groups_by_task = {group.task_index: group for group in groups}
        episodes: list[Rollout | None] = []
        for task_index in range(len(tasks)):
            if task_index in groups_by_task:
                episodes.extend(groups_by_task[task_index].episodes)
            else:
                episodes.extend([None] * group_size)
        return episodes

    def evaluate(self, tasks: Iterable[Mapping[str, Any]], policy: Any = None, **options: Any) -> list[Group]:
        """The blocking form of `Collector.evaluate`. It does not call `sync`."""
        return run_blocking(lambda _: self._collector.evaluate(tasks, policy, **options))

    def metrics(self) -> dict[str, float]:
        """As `Collector.metrics`."""
        return self._collector.metrics()

    @staticmethod
    def reward(rollmill_reward: list[float | None], **others: Any) -> list[float | None]:
        """TRL calls it with the batch's extra columns. A masked episode's reward is None."""
        return rollmill_reward


def _one_for_each_group(prompts: Sequence[Any], group_size: int) -> list[Any]:
    """TRL has already repeated each prompt `group_size` times in a row."""
    group_prompts = list(prompts[::group_size])
    repeated = [prompt for prompt in group_prompts for _ in range(group_size)]
    if repeated != list(prompts):
        raise ConfigError(f"each process's batch must be whole groups of num_generations ({group_size}) prompts")
    return group_prompts


def _batch_of(episodes: list[Rollout | None], masks_cut_episodes: bool) -> dict[str, list[Any]]:
    """TRL's columns. An episode that cannot be trained on gets a masked row and no reward."""
    sequences_by_episode = [_trainable_sequences(episode) for episode in episodes]
    first_usable = next((sequences[0] for sequences in sequences_by_episode if sequences), None)
    if first_usable is None:
        flags = _flags_of(episodes)
        raise RollmillError(f"no episode of the batch can be trained on; they failed, are ungraded or have {flags}")
    _warn_of_unused_tokens(sequences_by_episode)
    masked_row = _masked_row_like(first_usable)

    rows: list[TokenSequence] = []
    rewards: list[float | None] = []
    for episode, sequences in zip(episodes, sequences_by_episode, strict=True):
        if episode is not None and sequences:
            row = max(sequences, key=_count_sampled_tokens)
            if masks_cut_episodes and Flag.CUT_GENERATION in episode.flags:  # TRL sees only a cut at the very end
                row.loss_mask = [0] * len(row.loss_mask)
            rows.append(row)
            rewards.append(episode.total_reward)
        else:
            rows.append(masked_row)
            rewards.append(None)
    return {
        "prompt_ids": [row.prompt_ids for row in rows],
        "completion_ids": [row.completion_ids for row in rows],
        "logprobs": [row.logprobs for row in rows],
        "env_mask": [row.loss_mask for row in rows],
        "rollmill_reward": rewards,
    }


def _trainable_sequences(episode: Rollout | None) -> list[TokenSequence]:
    """Empty for an episode that failed, is ungraded, or whose tokens are not the model's own. A cut one counts."""
    if episode is None or episode.total_reward is None:
        return []
    if any(flag in Tokens.barred and flag != Flag.CUT_GENERATION for flag in episode.flags):
        return []
    return sequences_of(episode.calls)


def _count_sampled_tokens(sequence: TokenSequence) -> int:
    return sum(sequence.loss_mask)


def _masked_row_like(usable: TokenSequence) -> TokenSequence:
    """A row that adds nothing to the loss. It borrows its ids, which must be valid for the model."""
    return TokenSequence(
        prompt_ids=usable.prompt_ids,
        policy_version=0,
        completion_ids=usable.completion_ids[-1:],
        loss_mask=[0],
        logprobs=[0.0],
    )


def _flags_of(episodes: list[Rollout | None]) -> list[str]:
    flags: set[str] = set()
    for episode in episodes:
        if episode is not None:
            flags.update(episode.flags)
    return sorted(flags)


def _warn_of_unused_tokens(sequences_by_episode: list[list[TokenSequence]]) -> None:
    masked = sum(not sequences for sequences in sequences_by_episode)
    counts = [sorted(map(_count_sampled_tokens, sequences)) for sequences in sequences_by_episode]
    logger = logging.getLogger("rollmill")
    if masked:
        logger.warning("of %d episodes, %d are masked out", len(counts), masked)
    if split := [parts for parts in counts if len(parts) > 1]:
        message = "the prefix broke in %d of %d episodes, so %d of %d sampled tokens are not trained on"
        unused_tokens = sum(sum(parts[:-1]) for parts in split)  # all but each episode's longest part
        sampled_tokens = sum(map(sum, counts))
        logger.warning(message, len(split), len(counts), unused_tokens, sampled_tokens)
