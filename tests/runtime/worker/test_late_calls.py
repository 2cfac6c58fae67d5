"""Blocking code that is usually quick, and sometimes blocks."""

import asyncio
import random
import threading
import time

import numpy as np
import pytest

import rollmill
from rollmill.core.execution import invoker
from rollmill.core.execution.global_rng import RandomStream
from rollmill.core.execution.invoker import Invoker
from rollmill.core.execution.pinned_thread import PinnedThread
from support.local_run import LocalRun
from support.worlds import roll_global_dice, say_go


@pytest.fixture(autouse=True)
def fresh_process(monkeypatch):
    """In which every function stays quick and no turn runs out, however slow the machine is."""
    monkeypatch.setattr(invoker, "MAX_QUICK_CALL_S", 60)
    monkeypatch.setattr(invoker, "MAX_TURN_S", 60)
    as_in_a_new_process(monkeypatch)


def as_in_a_new_process(monkeypatch):
    monkeypatch.setattr(RandomStream, "_current", None)
    monkeypatch.setattr(RandomStream, "_has_seen_a_draw", False)
    monkeypatch.setattr(RandomStream, "_has_mixed_up", False)
    monkeypatch.setattr(RandomStream, "_is_warming_up", True)


def invoker_with(seed):
    new = Invoker(PinnedThread())
    new.stream = RandomStream(seed)
    return new


def alone(seed, rolls):
    random.seed(seed)
    np.random.seed(seed)
    return [roll_global_dice(None) for _ in range(rolls)]


@pytest.mark.parametrize("draws_late", [False, True])
async def test_late_calls_overlap_and_a_first_draw_among_them_changes_no_row_or_replay(draws_late, monkeypatch):
    meeting = threading.Barrier(8)
    have_met = threading.Event()

    class Meeting(rollmill.Environment):
        def reset(self):
            self.count = 0
            return rollmill.Observation("ready")

        def step(self, action):
            self.count += 1
            if self.count == 1:
                return rollmill.Observation("warm")
            if not have_met.is_set():
                meeting.wait(30)
                have_met.set()
            time.sleep(0.003)
            return rollmill.Observation(roll_global_dice(None) if draws_late else "met", done=self.count == 3)

    run = await LocalRun().play([{}] * 8, 8, environment=Meeting, policy=say_go)
    assert (len(run.played), run.failures) == (8, [])
    assert run.events.count("episode_played_again") == (8 if draws_late else 0)
    for episode in run.played:
        expected = alone(episode.env_seed, 2) if draws_late else ["met", "met"]
        assert (episode.observations[2:], episode.flags, episode.attempts) == (expected, [], 1)

    have_met.clear()
    as_in_a_new_process(monkeypatch)
    replay = await run.replay(8)
    assert (len(replay.played), replay.failures) == (8, [])


async def test_code_that_draws_takes_turns_and_equals_its_solo_run():
    class Dice(rollmill.Environment):
        def reset(self):
            self.count = 0
            return rollmill.Observation(roll_global_dice(None))

        def step(self, action):
            self.count += 1
            time.sleep(0.003 * (self.count % 2))
            return rollmill.Observation(roll_global_dice(None), done=self.count == 4)

    async def roll_twice(observation):
        first = roll_global_dice(None)
        await asyncio.sleep(0.001)
        return [first, roll_global_dice(None)]

    run = await LocalRun().play([{}] * 16, 8, environment=Dice, policy=roll_twice)
    assert len(run.played) == 16 and "episode_played_again" not in run.events
    for episode in run.played:
        assert (episode.observations, episode.flags) == (alone(episode.env_seed, 5), [])
        assert [roll for action in episode.actions for roll in action] == alone(episode.policy_seed, 8)


async def test_the_loop_turns_during_a_turn_and_waiters_keep_their_order_though_one_is_cancelled():
    may_end = threading.Event()
    order = []
    invokers = [invoker_with(seed) for seed in range(4)]
    late = asyncio.create_task(invokers[0].call(lambda: [random.random(), may_end.wait(30), random.random()]))
    waiters = [asyncio.create_task(invokers[n].call(order.append, n)) for n in (1, 2, 3)]
    for _ in range(10):
        await asyncio.sleep(0)
    assert order == []
    waiters[0].cancel()
    may_end.set()
    await asyncio.wait(waiters)
    solo = random.Random(0)
    assert (await late, order) == ([solo.random(), True, solo.random()], [2, 3])
    assert not any(each.stream.release() for each in invokers)


async def test_a_call_that_outlasts_its_turn_lets_the_others_go_on_and_both_are_flagged(monkeypatch):
    monkeypatch.setattr(invoker, "MAX_TURN_S", 0.01)
    may_end = threading.Event()
    stuck, other = invoker_with(0), invoker_with(1)
    late = asyncio.create_task(stuck.call(lambda: may_end.wait(30) and random.random()))
    await asyncio.sleep(0)
    await other.call(may_end.set)
    assert await late
    assert [other.stream.release(), stuck.stream.release()] == [True, True]
