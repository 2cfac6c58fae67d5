"""An episode's stored calls, as sequences of tokens to train on."""

from dataclasses import dataclass, field

from rollmill.environments.outcomes import Flag
from rollmill.policies.token_paths import TokenPaths
from rollmill.policies.transcript import StoredCall

NONE = -1
"""The version and the step of a token that has none."""


@dataclass(slots=True)
class TokenSequence:
    """After the prompt come the model's tokens, with a mask of 1, and the environment's, with 0 and a logprob of 0."""

    prompt_ids: list[int]
    policy_version: int
    completion_ids: list[int] = field(default_factory=list)
    loss_mask: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    token_versions: list[int] = field(default_factory=list)
    token_steps: list[int] = field(default_factory=list)

    def add_model_tokens(self, call: StoredCall) -> None:
        count = len(call["completion_ids"])
        self.completion_ids += call["completion_ids"]
        self.loss_mask += [1] * count
        self.logprobs += call["logprobs"]
        self.token_versions += [call["policy_version"]] * count
        self.token_steps += [call["first_step"] if call["step_count"] else NONE] * count

    def add_environment_tokens(self, ids: list[int]) -> None:
        self.completion_ids += ids
        self.loss_mask += [0] * len(ids)
        self.logprobs += [0.0] * len(ids)
        self.token_versions += [NONE] * len(ids)
        self.token_steps += [NONE] * len(ids)


def was_delivered(call: StoredCall) -> bool:
    """Whether the agent got a whole reply, or at least acted on a cut one."""
    return Flag.UNDELIVERED not in call["flags"] and Flag.SIDE_CALL_CUT not in call["flags"]


def sequences_of(calls: list[StoredCall]) -> list[TokenSequence]:
    """A new sequence begins wherever a prompt does not extend an earlier call's ids. Each sampled token is in just one.

    There is none unless every call has its ids and logprobs.
    """
    if not all(map(_has_token_ids, filter(was_delivered, calls))):
        return []
    sequences: list[TokenSequence] = []
    ending_with: dict[int, TokenSequence] = {}
    paths = TokenPaths()
    for number, call in enumerate(calls):
        earlier = add_call(paths, number, call)
        if not was_delivered(call):
            continue
        sequence = ending_with.get(earlier)
        if sequence and call["prefix_length"] == len(sequence.prompt_ids) + len(sequence.completion_ids):
            del ending_with[earlier]
            sequence.add_environment_tokens(call["new_prompt_ids"])
        else:
            sequence = TokenSequence(prompt_ids_of(paths, number, call), call["policy_version"])
            sequences.append(sequence)
        sequence.add_model_tokens(call)
        ending_with[number] = sequence
    return sequences


def add_call(paths: TokenPaths, number: int, call: StoredCall) -> int:
    """Returns the number of the call whose ids it starts with."""
    earlier: int = number - 1 if call.get("prefix_call") is None else call["prefix_call"]
    paths.add(earlier, call["prefix_length"], (call["new_prompt_ids"] or []) + (call["completion_ids"] or []))
    return earlier


def prompt_ids_of(paths: TokenPaths, number: int, call: StoredCall) -> list[int]:
    return paths.ids_of(number)[: (call["prefix_length"] or 0) + len(call["new_prompt_ids"])]


def _has_token_ids(call: StoredCall) -> bool:
    return None not in (call["new_prompt_ids"], call["completion_ids"], call["logprobs"])
