import json
import shutil
from collections import Counter

import gymnasium
import numpy as np
import pyarrow.parquet as pq
import pytest
from gymnasium.utils.env_checker import data_equivalence
from hypothesis import given
from hypothesis import strategies as st

import rollmill
from rollmill import Action, Observation
from rollmill.environments.values import Description
from rollmill.policies.llm.scripted_chat import transcript_for_actions
from rollmill.policies.llm.settings import PlaySettings
from rollmill.runtime.analysis.database import scratch_database
from rollmill.runtime.dataset.reader import StoredRun
from rollmill.runtime.dataset.spaces import space_of, spec_of_space
from rollmill.runtime.exports.export import export
from rollmill.runtime.exports.selection import Selection
from support.mock_model import completion, tool_calls
from support.tools import CARTPOLE, ROOT, cli, content, world, write_tasks
from support.worlds import Kaleidoscope

NOTES = {"type": "file", "root_directory": str(ROOT / "examples/notes/folder")}


def rows_of(run, form, path, **options):
    done = export(StoredRun(run), form, str(path), **options)
    return done, [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture(scope="module")
def lottery(tmp_path_factory):
    """Twenty tasks with a spread, one without, and one that is ungraded; six samples of each."""
    folder = tmp_path_factory.mktemp("lottery")
    rows = [{"id": f"t{n}", "prizes": {"a": 1}, "says": "Choose.\u2028"} for n in range(20)]
    rows += [{"id": "flat", "hint": "Nothing helps."}, {"id": "void", "prizes": {"a": "nan", "b": "nan"}}]
    config = {"environment": world("Lottery"), "policy": "random", "tasks": write_tasks(folder, rows), "group_size": 6}
    return rollmill.run(config | {"output": folder / "run", "resources": {"actors": 1}}).output


def test_a_scripted_episode_is_rendered_as_a_model_would_have_had_it(collect, model, tmp_path):
    tasks = write_tasks(tmp_path, [{"prompt": "Find the Room in the note about the boiler, and write it."}])
    summary, (scripted,) = collect(NOTES, f"{ROOT}/examples/solvers.py:Clerk", tasks=tasks)
    model.says(*(tool_calls((action.name, action.parameters)) for action in scripted.actions))
    played, _ = collect(NOTES, model.policy(), "played", tasks=tasks)

    _, (ours,) = rows_of(summary.output, "sft", tmp_path / "sft.jsonl")
    _, (models,) = rows_of(played.output, "sft", tmp_path / "sft.jsonl")
    for message in ours["messages"]:  # the mock model gives every call this id
        if "tool_call_id" in message:
            message["tool_call_id"] = "id0"
        for call in message.get("tool_calls", ()):
            call["id"] = "id0"
    assert ours == models
    assert json.loads(ours["tools"]) == model.requests[0]["tools"]
    assert ours["messages"][2]["tool_calls"][0]["function"] == {"name": "search", "arguments": {"pattern": "boiler.*"}}
    assert (ours["messages"][3]["name"], ours["messages"][-1]["role"]) == ("search", "assistant")

    model.says(tool_calls(("search", "{broken")), tool_calls(("finish", {})))
    malformed, _ = collect(NOTES, model.policy(), "bad", tasks=tasks)
    with pytest.raises(rollmill.ConfigError, match="malformed_reply 1"):
        export(StoredRun(malformed.output), "sft", str(tmp_path / "b.jsonl"))

    from datasets import load_dataset

    expected = rows_of(summary.output, "sft", tmp_path / "sft.jsonl")[1][0]["messages"]
    export(StoredRun(summary.output), "sft", str(tmp_path / "sft.parquet"))
    for kind, name in (("json", "sft.jsonl"), ("parquet", "sft.parquet")):
        loaded = load_dataset(kind, data_files=str(tmp_path / name), split="train", cache_dir=str(tmp_path / "cache"))
        assert loaded[0]["messages"] == expected


@pytest.mark.parametrize("settings", [{}, {"protocol": "tools"}, {"protocol": "react"}, {"constrained": True}])
@given(st.integers(0, 999), st.text())
def test_any_valid_action_can_be_dictated_in_any_protocol(settings, seed, text):
    spaces = gymnasium.spaces
    space = spaces.Dict(
        {"a": spaces.Box(-1, 1, (2, 2)), "b": spaces.Tuple([spaces.Discrete(3), spaces.MultiBinary(2)])}
    )
    space.seed(seed)
    cases = [(Description("", action_space=space), space.sample()), (Description("", action_space=space["b"][0]), 2)]
    cases += [(rollmill.FileEnvironment().describe(), Action("Read", {"filepath": text})), (Description(""), text)]
    for description, action in cases:
        assert (
            len(transcript_for_actions(PlaySettings(**settings), description, {}, [Observation("x")], [action]).calls)
            == 1
        )


def test_best_where_and_the_split(lottery, tmp_path):
    done, rows = rows_of(lottery, "sft", tmp_path / "a.jsonl", best=2, where="task_id != 't0' -- a remark")
    assert done.left_out == {"not_best": 80, "not_matching": 6, "ungraded": 6}
    assert {type(reason) for reason in done.left_out} == {str}
    assert done.episodes == len(rows) == 40
    by_task = {
        task: sorted(e.total_reward for e in rollmill.load(lottery) if e.task_id == task) for task in ("t1", "t2")
    }
    assert all(sorted(r["reward"] for r in rows if r["task_id"] == task) == best[-2:] for task, best in by_task.items())
    assert {row["messages"][0]["content"] for row in rows if row["task_id"] == "flat"} == {"Nothing helps."}

    result = cli("export", lottery, "--format", "sft", "-o", tmp_path / "b.parquet", "--test-share", "0.3")
    train, test = (pq.read_table(tmp_path / f"b-{side}.parquet")["task_id"].to_pylist() for side in ("train", "test"))
    assert train and test and not set(train) & set(test) and len(train + test) == 126
    assert "ungraded 6" in result.stdout
    assert rows_of(lottery, "sft", tmp_path / "c.jsonl", include=["ungraded"])[0].episodes == 132


def test_dpo_pairs_each_groups_best_with_its_worst(lottery, tmp_path):
    done, rows = rows_of(lottery, "dpo", tmp_path / "a.jsonl")
    mixed = Counter(task for task, _ in {(e.task_id, e.total_reward) for e in rollmill.load(lottery)})
    assert sorted(row["task_id"] for row in rows) == sorted(task for task, kinds in mixed.items() if kinds == 2)
    assert done.episodes == 2 * len(rows) > 20
    for row in rows:
        assert [m["role"] for m in row["prompt"]] == ["system", "user"] and row["chosen_reward"] == 1
        assert [row[side] for side in ("chosen", "rejected")] == [[{"role": "assistant", "content": c}] for c in "ab"]


def test_neither_episode_of_a_dropped_pair_is_counted_as_exported(collect, tmp_path):
    grader = {"type": lambda episode, task: episode.sample, "name": "g"}
    summary, _ = collect(world("Lottery"), tasks=20, group_size=2, graders=[grader])
    done, rows = rows_of(summary.output, "dpo", tmp_path / "a.jsonl")
    assert done.left_out == {"same_conversation": 40 - 2 * len(rows)}
    assert done.stop_reasons == {"done": 2 * len(rows)}


def test_equal_rewards_are_exported_with_no_advantage_however_their_mean_rounds(collect):
    grader = {"type": lambda episode, task: 0.1, "name": "g"}
    summary, _ = collect(world("Lottery"), "random", tasks=1, group_size=3, graders=[grader])
    with scratch_database() as database:
        choices = Selection(StoredRun(summary.output), database, None, []).choose(None, advantages=True, pairs=False)
        assert [advantage for choice in choices for advantage in choice.advantages] == [0, 0, 0]


def test_tokens_split_where_the_prefix_breaks_and_doubtful_episodes_stay_out(collect, mock_models, tmp_path):
    def turn(prompt, ids, reason="stop"):
        choice = {"token_ids": ids, "logprobs": {"content": [{"logprob": -n / 10} for n in ids]}}
        return completion("42", reason, usage=(len(prompt), len(ids)), choice=choice, top={"prompt_token_ids": prompt})

    model = mock_models(owner="vllm")
    model.says(turn([1], [2]), turn([1, 2, 3], [4, 5]), turn([1, 9], [6]))
    model.says(turn([1], [2]), turn([1, 2], [3]), turn([1, 2, 3], [4], "length"))
    grader = {"type": lambda episode, task: 4.0 * episode.sample, "name": "g"}
    policy = model.policy(capture_tokens=True)
    summary, _ = collect(world("Counter"), policy, group_size=2, concurrency=1, graders=[grader])
    done, rows = rows_of(summary.output, "tokens", tmp_path / "a.jsonl")
    assert done.left_out == {"cut_generation": 1} and done.flags == {"prefix_break": 1, "prompt_truncated": 1}
    assert [[row[name] for name in ("prompt_ids", "completion_ids", "loss_mask", "logprobs")] for row in rows] == [
        [[1], [2, 3, 4, 5], [1, 0, 1, 1], [-0.2, 0, -0.4, -0.5]],
        [[1, 9], [6], [1], [-0.6]],
    ]
    assert [(row["advantage"], row["reward"], row["part"]) for row in rows] == [(-2, 1, 0), (-2, 1, 1)]


@pytest.mark.usefixtures("ray_instance")
def test_transitions_load_in_ray_data_with_the_scores_on_the_last_step(collect, tmp_path):
    import ray.data

    grader = {"type": lambda episode, task: 0.5, "name": "g"}
    summary, episodes = collect(CARTPOLE, tasks=9, graders=[grader], limits={"max_steps": 15})
    export(StoredRun(summary.output), "transitions", str(tmp_path / "a.parquet"))
    rows = ray.data.read_parquet(str(tmp_path / "a.parquet")).take_all()
    names = ("eps_id", "t", "obs", "actions", "rewards", "new_obs", "terminateds", "truncateds")
    assert sorted([np.asarray(row[name]).tolist() for name in names] for row in rows) == [
        [
            f"0/{e.task_index}/0",
            at,
            t.observation.tolist(),
            t.action,
            1 + t.done / 2,
            t.next_observation.tolist(),
            t.terminated,
            t.truncated,
        ]
        for e in episodes
        for at, t in enumerate(e.transitions)
    ]


def test_minari_loads_every_standard_space_exactly(collect, tmp_path, monkeypatch):
    import minari

    class Standard(gymnasium.Env):
        s = gymnasium.spaces
        observation_space = s.Dict({"picture": s.Box(0, 255, (40, 40, 3), np.uint8), "word": s.Text(5)})
        action_space = s.Tuple([s.Discrete(3, start=1), s.Box(-np.inf, 1, (2,)), s.MultiDiscrete([2, 3])])

        def reset(self, *, seed=None, options=None):
            return self.observation_space.sample(), {}

        def step(self, action):
            return self.observation_space.sample(), 1.0, False, False, {}

    summary, episodes = collect(Standard, tasks=3, concurrency=1, limits={"max_steps": 2})
    monkeypatch.chdir(tmp_path)
    export(StoredRun(summary.output), "minari", "sets/standard-v0")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "sets"))
    dataset = minari.load_dataset("standard-v0")
    assert (dataset.observation_space, dataset.action_space) == (Standard.observation_space, Standard.action_space)
    for theirs, ours in zip(dataset.iterate_episodes(), episodes, strict=True):
        assert data_equivalence(theirs.observations["picture"], np.array([o["picture"] for o in ours.observations]))
        assert theirs.observations["word"] == [o["word"] for o in ours.observations]
        assert theirs.actions[0].tolist() == [a[0] for a in ours.actions]
        assert theirs.truncations.tolist() == [False, True]
    _, rows = rows_of(summary.output, "transitions", tmp_path / "a.jsonl")
    assert rows[0]["obs"]["picture"] == episodes[0].observations[0]["picture"].tolist()


def test_minari_refuses_a_space_with_a_member_that_is_not_standard(collect, tmp_path):
    summary, _ = collect(world("Kaleidoscope"), limits={"max_steps": 1})
    with pytest.raises(rollmill.ConfigError, match="standard Gymnasium spaces"):
        export(StoredRun(summary.output), "minari", str(tmp_path / "a-v0"))


def test_a_space_comes_back_from_its_spec():
    for space in (*Kaleidoscope().action_space.values(), gymnasium.make("CartPole-v1").observation_space):
        space_spec = json.loads(json.dumps(spec_of_space(space)))
        assert space_spec["type"] == "Other" or spec_of_space(space_of(space_spec)) == space_spec


def test_episodes_are_compacted_whole(lottery, tmp_path):
    export(StoredRun(lottery), "episodes", str(tmp_path / "data" / "all.parquet"))
    assert str(content(tmp_path).to_pylist()) == str(content(lottery).to_pylist())
    assert len(rows_of(lottery, "episodes", tmp_path / "all.jsonl")[1]) == 132


@pytest.mark.parametrize(
    ("form", "name", "options", "message"),
    [
        ("sft", "a.jsonl", {"where": "totl_reward > 0"}, "--where: .*totl_reward"),
        ("sft", "a.jsonl", {"where": "true; DROP TABLE x"}, "--where"),
        ("sft", "a.jsonl", {"where": "steps > avg(steps)"}, "--where"),
        ("sft", "a.jsonl", {"where": "task_id::INT > 0"}, "--where"),
        ("sft", "a.jsonl", {"where": "EXISTS (FROM read_text('README.md'))"}, "--where"),
        ("sft", "a.jsonl", {"where": "false"}, "nothing to export.*not_matching 132"),
        ("tokens", "a.parquet", {}, "capture_tokens"),
        ("minari", "a-v0", {}, "Gymnasium spaces"),
        ("sft", "a.jsonl", {"test_share": 0.0001}, "no task falls in a-test.jsonl"),
        ("sfft", "a.jsonl", {}, 'Did you mean "sft"'),
        ("sft", "a.csv", {}, r"must end in \.jsonl"),
        ("dpo", "a.jsonl", {"include": ["ungraded"]}, "cannot include"),
    ],
)
def test_a_refusal_leaves_no_file_and_an_earlier_one_whole(lottery, tmp_path, form, name, options, message):
    (tmp_path / "a.jsonl").write_text("earlier")
    with pytest.raises(rollmill.ConfigError, match=message):
        export(StoredRun(lottery), form, str(tmp_path / name), **options)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a.jsonl": "earlier"}


def test_a_damaged_shard_is_named_and_the_rest_is_read_on_request(lottery, tmp_path):
    run = shutil.copytree(lottery, tmp_path / "run")
    (run / "data" / "torn.parquet").write_bytes(next((run / "data").iterdir()).read_bytes()[:-20])
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    for command in (["stats", run], ["export", run, "--format", "episodes", "-o", tmp_path / "a.jsonl"]):
        refused, skipped = cli(*command), cli(*command, "--skip-damaged")
        assert (refused.returncode, skipped.returncode) == (2, 0) and "132" in skipped.stdout
        assert all("torn.parquet is damaged" in result.stderr for result in (refused, skipped))
    with pytest.warns(UserWarning, match="torn.parquet"):
        assert len(list(rollmill.load(run, skip_damaged=True))) == 132
    with pytest.raises(rollmill.ConfigError, match="inside the run"):
        export(StoredRun(run), "episodes", str(run / "data" / "a.parquet"))
    shutil.copy(next((lottery / "data").iterdir()), run / "data" / "copy.parquet")
    with pytest.raises(rollmill.ConfigError, match="more than once"):
        export(StoredRun(run, skip_damaged=True), "sft", str(tmp_path / "b.jsonl"))
    (run / "data" / "copy.parquet").unlink()
    assert before == {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
