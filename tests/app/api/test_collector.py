import asyncio
import os
import runpy
import signal
import time
from types import SimpleNamespace

import pytest

import rollmill
from rollmill.runtime.analysis.audit import verify
from rollmill.runtime.driver import scheduler
from support.mock_model import completion
from support.tools import ROOT, wait_until, world, write_tasks

pytestmark = pytest.mark.usefixtures("ray_instance")

LOTTERY = {"environment": world("Lottery"), "policy": "random", "resources": {"actors": 1}}


def saying(word):
    return lambda data: word


def seeds_and_actions(episodes):
    return [(episode.env_seed, episode.actions) for episode in episodes]


def first_action(group):
    return group.episodes[0].actions[0]


async def test_rounds_are_whole_groups_on_warm_actors_and_match_a_batch_run(collect, tmp_path):
    config = {"environment": "guessing", "policy": "random", "tasks": 5, "group_size": 3, "output": tmp_path / "out"}
    tasks = [{"id": "x", "seed": 4}, {}]
    async with rollmill.Collector(config | {"resources": {"actors": 1}}) as collector:
        streamed = [group async for group in collector.stream(2)]
        await collector.set_policy(lambda data: str(os.getpid()))
        first = await collector.collect(tasks, group_size=2)
        second = await collector.collect(tasks, group_size=2)
        assert await collector.collect([]) == []

    streamed.sort(key=lambda group: (group.round, group.task_index))
    first_round = [episode for group in streamed[:5] for episode in group.episodes]
    _, batch_run = collect("guessing", tasks=5, group_size=3)
    assert seeds_and_actions(first_round) == seeds_and_actions(batch_run)
    assert len({group.episodes[0].env_seed for group in streamed}) == 10
    assert [(group.round, group.task, len(group.episodes)) for group in first] == [(2, tasks[0], 2), (2, {}, 2)]
    assert len({group.episodes[0].task_id for group in first + second}) == 3
    assert first[0].episodes[0].actions == second[0].episodes[0].actions
    assert first[0].episodes[0].policy_version == 1

    async with rollmill.Collector(config) as collector:
        (group,) = await collector.collect([{}])
    assert group.round == 4
    audit = verify(tmp_path / "out")
    assert audit.episodes == 41
    assert audit.faults == []
    with pytest.raises(rollmill.ConfigError, match="written by a Collector"):
        rollmill.run(config)


async def test_a_stream_waits_for_its_consumer_even_one_that_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(scheduler, "HEARTBEAT_GRACE_S", 0.5)
    marks = tmp_path / "marks"

    def leave_a_mark(data):
        with marks.open("a") as file:
            file.write("x")
        return "a"

    config = LOTTERY | {"policy": leave_a_mark, "tasks": 10**6, "group_size": 2, "limits": {"step_timeout": 3}}
    async with rollmill.Collector(config, buffer=3) as collector:
        async for _ in collector.stream():
            wait_until(lambda: len(marks.read_text()) == 8)
            time.sleep(4)
            assert len(marks.read_text()) == 8
            break
        groups = await collector.collect([{"n": n % 10} for n in range(20)])
    task_ids = [group.episodes[0].task_id for group in groups]
    assert task_ids[:10] == task_ids[10:]
    assert len(set(task_ids)) == 10


async def test_stale_groups_are_played_again_and_a_new_actor_gets_the_new_policy():
    async with rollmill.Collector(LOTTERY | {"policy": saying("old"), "tasks": 12}, max_staleness=0) as collector:
        stream = collector.stream()
        before = await anext(stream)
        assert await collector.set_policy(lambda data: f"new {os.getpid()}", version=7) == 7
        after = [group async for group in stream]
        assert sorted(group.task_index for group in [before, *after]) == list(range(12))
        assert collector.dropped["stale"] >= 1
        assert all(first_action(group).startswith("new") for group in after)
        assert {group.episodes[0].policy_version for group in after} == {7}

        actor_pid = int(first_action(after[-1]).removeprefix("new "))
        os.kill(actor_pid, signal.SIGKILL)
        (group,) = await collector.collect([{}])
        (episode,) = group.episodes
        assert first_action(group).startswith("new")
        assert episode.policy_version == 7
        assert episode.attempts == 1

        with pytest.raises(rollmill.ConfigError, match="from 7 on"):
            await collector.set_policy(version=3)
        with pytest.raises(rollmill.ConfigError, match='Did you mean "random"'):
            await collector.set_policy("rondom")


async def test_equal_rewards_have_no_advantage_however_their_mean_rounds():
    config = LOTTERY | {"tasks": 1, "group_size": 3, "graders": [lambda episode, task: 0.1]}
    async with rollmill.Collector(config) as collector:
        assert [group.advantages async for group in collector.stream()] == [[0, 0, 0]]


async def test_failed_and_flat_groups_are_dropped_and_an_ungraded_episode_has_no_advantage(tmp_path):
    rows = [{"scores": [4, None, 0]}, {"scores": [1, 1, None]}, {"broken": "now"}]
    config = LOTTERY | {"tasks": write_tasks(tmp_path, rows), "group_size": 3}
    config["graders"] = [lambda episode, task: task["scores"][episode.sample]]
    async with rollmill.Collector(config, drop_no_spread=True) as collector:
        assert [group.advantages async for group in collector.stream()] == [[2, None, -2]]
        assert collector.dropped == {"no_spread": 1, "failed": 1}
        assert {type(reason) for reason in collector.dropped} == {str}
        with pytest.raises(rollmill.ConfigError, match="task 1: a task must be a dict"):
            await collector.collect([{}, "text"])
    with pytest.raises(rollmill.RollmillError, match="not open"):
        await collector.collect([{}])


async def test_streams_from_before_a_reopening_leave_the_new_rounds_alone():
    collector = rollmill.Collector(LOTTERY | {"tasks": 4}, buffer=1)
    async with collector:
        closed_later = collector.stream()
        read_later = collector.stream()
        await anext(closed_later)
        await anext(read_later)

    async with collector, asyncio.timeout(60):
        stream = collector.stream()  # its round has the same number as that of `closed_later`
        await anext(stream)
        await closed_later.aclose()
        assert [group.task_index async for group in stream] == [1, 2, 3]
        with pytest.raises(rollmill.RollmillError, match="start a new stream"):
            await anext(read_later)


async def test_a_call_has_the_version_of_its_moment_and_a_spent_budget_raises(model):
    is_changed = False

    async def second_call_waits(body):
        while len(body["messages"]) > 2 and not is_changed:
            await asyncio.sleep(0.01)
        return "go"

    model.default = second_call_waits
    config = {"environment": world("Counter"), "policy": model.policy(), "limits": {"total_tokens": 50}}
    async with rollmill.Collector(config | {"resources": {"actors": 1}}) as collector:
        collecting = asyncio.create_task(collector.collect([{}]))
        await asyncio.to_thread(wait_until, lambda: len(model.requests) == 2)
        await collector.set_policy()
        is_changed = True
        (group,) = await collecting
        (episode,) = group.episodes
        assert episode.policy_version == 0
        assert [call["policy_version"] for call in episode.calls] == [0, 0, 1]
        with pytest.raises(rollmill.RollmillError, match="total_tokens"):
            await collector.collect([{}])


def test_the_grpo_function_gives_a_row_for_each_prompt(mock_models):
    choice = {"token_ids": [7], "logprobs": {"content": [{"logprob": -1}]}}
    reply = completion("a", usage=(2, 1), choice=choice, top={"prompt_token_ids": [1, 2]})
    model = mock_models(owner="vllm", default=reply)
    trainer = SimpleNamespace(
        num_generations=2,
        num_generations_eval=1,
        model=SimpleNamespace(training=True),
        state=SimpleNamespace(global_step=0),
    )
    config = LOTTERY | {"policy": model.policy(capture_tokens=True)}
    tasks = {"p": {"prizes": {"a": 3}}, "q": {"broken": "now"}}
    synced = []
    with rollmill.GRPORollouts(config, task_of=tasks.get, sync=synced.append) as rollouts:
        rows = rollouts(["q", "q", "p", "p"], trainer)
        assert rollouts.reward(**rows) == [None, None, 3, 3]
        assert rows["env_mask"] == [[0], [0], [1], [1]]
        assert rows["prompt_ids"] == [[1, 2]] * 4
        assert rows["completion_ids"] == [[7]] * 4
        assert rows["logprobs"] == [[0], [0], [-1], [-1]]
        assert synced == []
        with pytest.raises(rollmill.ConfigError, match="whole groups"):
            rollouts(["p", "q"], trainer)

        trainer.state.global_step = 1
        trainer.model.training = False
        assert rollouts(["p"], trainer)["rollmill_reward"] == [3]
        with pytest.raises(rollmill.RollmillError, match="no episode of the batch"):
            rollouts(["q"], trainer)
        assert synced == [trainer]


async def test_the_numpy_example_solves_cartpole():
    example = runpy.run_path(str(ROOT / "examples" / "cartpole_reinforce.py"))
    assert await example["train"]() >= 475
