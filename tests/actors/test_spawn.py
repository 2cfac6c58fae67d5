import asyncio

import pytest

import rollmill
from support.tools import WORLDS

pytestmark = pytest.mark.usefixtures("ray_instance")


async def test_settings_reach_the_constructor_and_a_policy_can_play_it():
    async with rollmill.spawn("guessing", target=50) as env:
        await env.reset(seed=1)
        assert (await env.step("50")).text == "Correct!"
        assert (await rollmill.arollout(env, lambda _: "50")).total_reward == 1
    with pytest.raises(rollmill.RollmillError, match="it is closed"):
        await env.reset()


async def test_steps_sent_together_do_not_interleave():
    async with rollmill.spawn(f"{WORLDS}:AsyncCounter") as env:
        await env.reset()
        observations = await asyncio.gather(*(env.step("go") for _ in range(3)))
    assert sorted(observation.text for observation in observations) == ["at 1", "at 2", "at 3"]


async def test_an_exception_keeps_its_type_and_the_actor_lives():
    async with rollmill.spawn(f"{WORLDS}:Scripted") as env:
        with pytest.raises(RuntimeError, match="broken reset"):
            await env.reset(task={"at": "reset", "do": "raise"})
        assert (await env.reset(task={})).text == "ready"


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [("hang", TimeoutError, "took over 3 s"), ("segfault", rollmill.RollmillError, "its process died")],
)
async def test_a_hang_or_a_crash_raises(fault, error, message):
    async with rollmill.spawn(f"{WORLDS}:Scripted", step_timeout=3) as env:
        with pytest.raises(error, match=message):
            await env.reset(task={"at": "reset", "do": fault})
