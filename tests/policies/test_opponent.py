import contextlib

import pytest

import rollmill
from rollmill.core.execution.pinned_thread import PinnedThread
from rollmill.core.loading.spec import ComponentSpec
from rollmill.environments.values import Description
from rollmill.policies.opponent import Opponent
from rollmill.policies.registry import make_policy


def with_outputs(message):
    return rollmill.WithOutputs("[4]", {"logp": -1.0})


class Batched(rollmill.BatchPolicy):
    def act(self, batch):
        return ["[4]"] * len(batch)


@pytest.mark.parametrize("code", [with_outputs, Batched])
async def test_the_game_gets_an_opponents_move_without_its_outputs(code):
    policy = make_policy(ComponentSpec(code))
    with contextlib.closing(PinnedThread()) as thread:
        opponent = Opponent(policy, thread)
        opponent.begin(0, Description("game"))
        move = await opponent("Your turn.")
    await policy.close()
    assert move == "[4]"
