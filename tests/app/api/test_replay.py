import json

import pytest

import rollmill
from rollmill._api.replay import replay
from rollmill._api.rescore import rescore
from rollmill.runtime.analysis.audit import verify
from rollmill.runtime.analysis.stats import stats
from rollmill.runtime.dataset.reader import StoredRun
from rollmill.runtime.driver.progress import ProgressListener
from support.tools import CARTPOLE, ROOT, cli, content, world, write_tasks

DRIFTING = """
import rollmill

class Drifting(rollmill.Environment):
    choices = ["go"]

    def reset(self, *, task):
        self.count, self.fault = 0, task["fault"] if {broken} else None
        return rollmill.Observation("other" if self.fault == "reset" else "start")

    def step(self, action):
        self.count += 1
        fault = self.fault if self.count == 2 else None
        if fault == "raise" or (self.fault == "text" and self.count == 3):
            raise RuntimeError("no")
        text = "x" * 100 + str(self.count + (fault == "text"))
        return rollmill.Observation(text, fault == "reward", done=self.count == 3 or fault == "end")
"""

VERIFIED = """
import gymnasium
import rollmill
from rollmill.environments.wiring import ScoresCutEpisodes

class Verified(rollmill.Environment, ScoresCutEpisodes):
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, task):
        self.reward = task["reward"]
        return rollmill.Observation("start")

    def step(self, action):
        raise NotImplementedError

    def score_cut_episode(self):
        metadata = {"ungraded": "no verdict"} if self.reward == "nan" else {}
        return rollmill.Observation("", float(self.reward), done=True, metadata=metadata)

def half(episode, task):
    return 0.5
"""


def start_times(run):
    return sorted(episode.started_at for episode in rollmill.load(run))


@pytest.mark.parametrize("environment", [CARTPOLE, world("Kaleidoscope"), world("GlobalDice"), "guessing"])
async def test_an_unchanged_environment_is_reproducible(collect, environment):
    policy = world("say_go") if "Dice" in str(environment) else "random"
    summary, _ = collect(environment, policy, tasks=10, group_size=2, limits={"max_steps": 12})
    comparison = await replay(StoredRun(summary.output), None, ["resources.actors=1"], ProgressListener())
    assert comparison.episodes == 20
    assert comparison.first == []


@pytest.mark.parametrize(("recorded", "replayed", "sharer"), [(1, 8, "the replay"), (8, 1, "the recorded episode")])
async def test_a_difference_says_if_the_global_generators_were_shared(collect, recorded, replayed, sharer):
    summary, _ = collect(world("OffloadedGlobalDice"), world("say_go"), tasks=8, concurrency=recorded)
    overrides = ["resources.actors=1", f"resources.concurrency={replayed}"]
    comparison = await replay(StoredRun(summary.output), None, overrides, ProgressListener())
    assert comparison.different
    for _, difference in comparison.first:
        assert f"({sharer} shared the global random generators" in difference


def test_the_first_difference_is_named(collect, tmp_path):
    (tmp_path / "drifting.py").write_text(DRIFTING.format(broken=False))
    tasks = write_tasks(tmp_path, [{"fault": fault} for fault in ("none", "reset", "text", "reward", "end", "raise")])
    summary, _ = collect(f"{tmp_path}/drifting.py:Drifting", tasks=tasks)
    (tmp_path / "drifting.py").write_text(DRIFTING.format(broken="1 == 1"))
    result = cli("replay", summary.output, cwd="/")
    assert result.returncode == 1
    assert "1 of 6 episodes" in result.stdout
    assert [line.split(maxsplit=1)[1] for line in result.stdout.splitlines()[3:]] == [
        "0/1/0, step 0 (the reset): the observation was 'start', and is now 'other'",
        f"0/2/0, step 2: the observation was ...{'x' * 60}2', and is now ...{'x' * 60}3'",
        "0/3/0, step 2: the reward was 0.0, and is now 1.0",
        "0/4/0, step 2: the episode went on, and now it terminated",
        "0/5/0, failed at step 2: RuntimeError: no",
    ]
    (tmp_path / "drifting.py").unlink()
    assert "--config" in cli("replay", summary.output).stderr
    assert cli("stats", summary.output).returncode == 0


@pytest.mark.usefixtures("ray_instance")
async def test_rescoring_changes_the_scores_alone_and_calls_no_model(collect, model, tmp_path):
    tasks = write_tasks(tmp_path, [{"prompt": "Say it.", "answer": answer} for answer in ("ok", "OK", "no")])
    source, _ = collect("question", model.policy(), tasks=tasks, graders=["exact"])
    model.stop()
    config = tmp_path / "new.json"
    output = tmp_path / "rescored"
    config.write_text(json.dumps({"graders": [{"type": "exact", "ignore_case": True, "weight": 2}]}))
    for _ in range(2):  # the second time, nothing is missing
        summary = await rescore(StoredRun(source.output), str(config), str(output), [], ProgressListener())
        assert summary.complete
        assert content(output)["total_reward"].to_pylist() == [2, 2, 0]
    assert content(output, ["scores", "total_reward"]).equals(content(source.output, ["scores", "total_reward"]))
    assert start_times(output) == start_times(source.output)
    assert verify(output).faults == []
    comparison = await replay(StoredRun(output), None, [], ProgressListener())
    assert comparison.episodes == 3

    for target, overrides, message in [
        (source.output, [], "must be outside"),
        (output, ["graders.0.weight=3"], "weight"),
    ]:
        with pytest.raises(rollmill.ConfigError, match=message):
            await rescore(StoredRun(source.output), str(config), str(target), overrides, ProgressListener())


async def test_a_reward_that_was_earned_without_a_step_survives_a_rescore(collect, tmp_path):
    (tmp_path / "verified.py").write_text(VERIFIED)
    (tmp_path / "new.yaml").write_text("graders: [verified.py:half]")
    tasks = write_tasks(tmp_path, [{"reward": 1}, {"reward": 0}, {"reward": "nan"}])
    source, played = collect(f"{tmp_path}/verified.py:Verified", lambda _: "outside the space", tasks=tasks)
    assert [(episode.steps, episode.total_reward) for episode in played] == [(0, 1), (0, 0), (0, None)]
    assert stats(StoredRun(source.output))["ungraded_reasons"] == {"the environment: no verdict": 1}

    output = tmp_path / "rescored"
    await rescore(StoredRun(source.output), str(tmp_path / "new.yaml"), str(output), [], ProgressListener())
    assert content(output)["total_reward"].to_pylist() == [1.5, 0.5, None]


def test_a_grader_that_needs_the_workspace_gets_it_by_replay(collect, tmp_path):
    environment = {"type": "file", "root_directory": str(ROOT / "examples/notes/folder")}
    source, _ = collect(environment, f"{ROOT}/examples/solvers.py:Clerk", tasks=ROOT / "examples/notes/tasks.jsonl")
    (tmp_path / "new.yaml").write_text("graders: [{type: file, path: result.txt}]")
    result = cli("rescore", source.output, "--config", tmp_path / "new.yaml", "--output", tmp_path / "rescored")
    assert result.returncode == 0, result.stderr
    assert source.mean_reward == 0
    assert [episode.scores for episode in rollmill.load(tmp_path / "rescored")] == [{"file": 1}] * 3


@pytest.mark.parametrize(
    ("environment", "rewards"), [("question", [1, 0, 1]), ({"type": "question", "match": "exact"}, [2, 0, None])]
)
async def test_a_rescored_question_is_as_if_run_with_those_graders(collect, tmp_path, environment, rewards):
    rows = [{"answer": "4", "key": "4"}, {"answer": "5", "key": "5"}, {"key": "4"}]
    tasks = write_tasks(tmp_path, [row | {"prompt": "2 + 2?"} for row in rows])
    graders = [{"type": "exact", "field": "key"}]
    source, _ = collect(environment, lambda _: "4", tasks=tasks)
    direct, _ = collect(environment, lambda _: "4", "direct", tasks=tasks, graders=graders)
    config = tmp_path / "new.json"
    config.write_text(json.dumps({"graders": graders}))
    output = tmp_path / "rescored"
    await rescore(StoredRun(source.output), str(config), str(output), [], ProgressListener())
    assert content(output)["total_reward"].to_pylist() == rewards
    assert str(content(output).to_pylist()) == str(content(direct.output).to_pylist())
    assert (await replay(StoredRun(output), None, [], ProgressListener())).episodes == 3


async def test_differing_output_can_be_allowed_and_is_flagged(collect, tmp_path, bubblewrap):
    class Timed:
        def reset(self, *, task):
            self.actions = [rollmill.Action("finish", {}), rollmill.Action("execute", {"command": task["prompt"]})]

        def act(self, observation):
            return self.actions.pop()

    environment = {"type": "cli", "safe_mode": False}
    tasks = write_tasks(tmp_path, [{"prompt": "date +%N; touch made"}, {"prompt": "true"}])
    source, _ = collect(environment, Timed, tasks=tasks)
    config = tmp_path / "new.yaml"
    config.write_text("graders: [{type: command, command: test -e $WORKSPACE/made}]")
    arguments = (StoredRun(source.output), str(config), str(tmp_path / "rescored"), [], ProgressListener())
    assert (await rescore(*arguments)).failed == 1
    assert (await rescore(*arguments, allow_differences=True)).complete
    rows = content(tmp_path / "rescored").select(["total_reward", "flags"]).to_pydict()
    assert rows == {"total_reward": [1, 0], "flags": [["replay_differed"], []]}

    run = {"environment": environment, "policy": Timed, "tasks": tasks}
    assert not rollmill.check(run).ok
    assert rollmill.check(run, allow_differences=True).ok
