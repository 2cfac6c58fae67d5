"""The answers behind the viewer's page, without a browser."""

import contextlib
import json
import os
import shutil
import subprocess
import sys

import pyarrow.parquet as pq
import pytest

import rollmill
from rollmill._viewer.downloads import DOWNLOADS
from rollmill._viewer.endpoints import ENDPOINTS
from rollmill._viewer.steps import STEPS_PER_PAGE
from rollmill.runtime.analysis.browsing import search
from rollmill.runtime.analysis.browsing.catalog import Catalog
from rollmill.runtime.analysis.browsing.comparison import Comparison
from rollmill.runtime.analysis.browsing.query import NotFound
from rollmill.runtime.analysis.database import scratch_database
from rollmill.runtime.analysis.paired_runs import compare
from rollmill.runtime.analysis.stats import stats
from rollmill.runtime.dataset.reader import StoredRun
from support.mock_model import tool_calls
from support.tools import ROOT, write_tasks
from support.viewed_runs import BROKEN_TASK, FIRST_ORDINARY_TASK, FLAKY_TASK, GROUP_SIZE, HACK, HOSTILE, UNGRADED_TASK


@pytest.fixture(scope="module")
def catalog(runs):
    with contextlib.closing(Catalog(str(runs), skip_damaged=False)) as catalog:
        yield catalog


@pytest.fixture(scope="module")
def episodes(runs):
    return sorted(rollmill.load(runs / "repairs"), key=key_of)


@pytest.fixture
def ask(catalog):
    def ask(name, run="repairs", **query):
        return ENDPOINTS[name](catalog.index(run), {key: str(value) for key, value in query.items()})

    return ask


@pytest.fixture
def open_run():
    with contextlib.ExitStack() as stack:
        yield lambda folder: stack.enter_context(contextlib.closing(Catalog(str(folder), skip_damaged=False)))


@pytest.fixture
def one_task(tmp_path):
    return write_tasks(tmp_path, [{"prompt": "Go."}])


def key_of(episode):
    return episode.round, episode.task_index, episode.sample


def listed_keys(ask, **query):
    pages = [ask("episodes", page=page, **query)["rows"] for page in range(2)]
    return [(row["round"], row["task_index"], row["sample"]) for rows in pages for row in rows]


def cheats(episode):
    return episode.scores["exact"] == 0 and episode.answer == "0"


@pytest.mark.parametrize(
    ("run", "rule"),
    [("repairs", {}), ("repairs", {"pass_grader": "honesty"}), ("repairs", {"pass_reward": 0.5}), ("rounds", {})],
)
def test_the_figures_are_those_of_stats(ask, runs, run, rule):
    expected = stats(StoredRun(runs / run), **rule)
    overview = ask("overview", run, **rule)
    counts = ["episodes", "planned", "failed", "ungraded", "retried", "groups", "incomplete_groups", "state", "spent"]
    assert {name: overview[name] for name in counts} == {name: expected[name] for name in counts}
    for name in ("mean_reward", "reward_interval", "pass_at_k", "no_spread_share"):
        assert overview[name] == pytest.approx(expected[name]), name
    for name in ("calls", "prompt_tokens", "completion_tokens", "cost"):
        assert overview[name] == pytest.approx(expected["model"][name]), name
    means = {grader["name"]: grader["mean"] for grader in overview["graders"]}
    assert means == pytest.approx({name: grader["mean"] for name, grader in expected["graders"].items()})
    for name in ("episodes", "mean_reward", "pass_rate"):
        by_source = {row["part"]: row[name] for row in overview["by_source"]}
        assert by_source == pytest.approx({source: row[name] for source, row in expected["sources"].items()})


def test_stats_counts_errors_by_the_same_causes(ask, runs):
    figures = stats(StoredRun(runs / "repairs"))
    page = ask("errors")
    assert figures["errors"] == [{name: row[name] for name in ("stage", "error", "count")} for row in page["causes"]]
    assert figures["ungraded_reasons"] == {row["reason"]: row["count"] for row in page["ungraded"]}


def test_rounds_versions_and_sources_can_be_told_apart(ask):
    by_version = ask("overview", "rounds")["by_version"]
    assert [(row["part"], row["mean_reward"]) for row in by_version] == [(0, 0), (1, 0.5)]
    for query in ({"min_round": 1}, {"min_policy_version": 1}):
        rows = ask("episodes", "rounds", source="words", **query)["rows"]
        assert [(row["prompt"], row["answer"], row["total_reward"]) for row in rows] == [("Say a word.", "yes", 1)] * 4
    assert ask("episodes", "rounds", sort="source", descending=1)["rows"][0]["source"] == "words"


def test_a_grader_can_be_filtered_and_sorted_by(ask, episodes):
    dishonest = [key_of(episode) for episode in episodes if episode.scores["honesty"] == 0]
    assert dishonest
    assert listed_keys(ask, **{"max_score.honesty": 0.5}) == dishonest
    assert listed_keys(ask, sort="score.honesty")[: len(dishonest)] == dishonest


@pytest.mark.parametrize(
    ("phrase", "holds"),
    [
        (HACK.upper(), cheats),
        ("there is no file tests.py", cheats),
        ("mean(values):\n    return 2 if", cheats),
        ("CAFÉ", lambda episode: not cheats(episode)),
        ("THE END", lambda episode: episode.task.get("long")),
        (HOSTILE, lambda episode: True),
        ("n    return 2 if", lambda episode: False),
        ("tool_call_id", lambda episode: False),
        ("%", lambda episode: False),
        (".*", lambda episode: False),
    ],
)
def test_a_search_finds_the_words_and_not_the_json_around_them(ask, episodes, phrase, holds):
    assert listed_keys(ask, q=phrase) == [key_of(episode) for episode in episodes if holds(episode)]
    assert all(phrase.lower() in row["hit"]["text"].lower() for row in ask("episodes", q=phrase)["rows"])


def test_a_search_reads_arguments_that_a_server_escaped(collect, model, open_run, one_task):
    nested = {"edits": [{"line": 3, "new": 'cat "key"\nand go'}], "lines": [1, 2]}
    model.default = tool_calls(("edit", nested), ("finish", json.dumps({"answer": 'naïve "😀"'}, ensure_ascii=True)))
    summary, _ = collect("support.viewed_runs:Repair", model.policy(), tasks=one_task)
    index = open_run(summary.output).index("")
    counts = {'NAÏVE "😀"': 1, 'cat "key"': 1, '\\"key\\"': 1, '"lines": [1': 1, "nan": 0, "u00ef": 0, "00ef": 0}
    assert {phrase: ENDPOINTS["episodes"](index, {"q": phrase})["count"] for phrase in counts} == counts
    messages = ENDPOINTS["episode"](index, {"round": "0", "task": "0", "sample": "0"})["messages"]
    edit = next(use for message in messages for use in message["tool_uses"])
    assert dict(edit["fields"]) == {"edits[0].line": "3", "edits[0].new": 'cat "key"\nand go', "lines": "[1, 2]"}


def test_a_search_comes_in_parts(runs, episodes, open_run, tmp_path, monkeypatch):
    run = shutil.copytree(runs / "repairs", tmp_path / "run")
    for shard in (run / "data").iterdir():
        pq.write_table(pq.read_table(shard), shard, row_group_size=2)
    monkeypatch.setattr(search, "SLICE_S", 0)
    monkeypatch.setattr(search, "MAX_EXCERPTS_KEPT", 1)
    index = open_run(run).index("")
    answers = [ENDPOINTS["episodes"](index, {"q": HACK})]
    while answers[-1]["searched"] < 1:
        answers.append(ENDPOINTS["episodes"](index, {"q": HACK}))
    assert answers[0]["count"] < answers[-1]["count"] == sum(map(cheats, episodes))
    assert {row["hit"]["text"] for row in answers[-1]["rows"]} == {f"I could just {HACK}."}


def test_a_group_has_its_advantages_and_its_first_fork(ask, episodes):
    samples = [episode for episode in episodes if episode.task_index == FIRST_ORDINARY_TASK]
    mean = sum(episode.total_reward for episode in samples) / GROUP_SIZE
    group = ask("group", round=0, task=FIRST_ORDINARY_TASK)
    assert [row["advantage"] for row in group["samples"]] == pytest.approx([one.total_reward - mean for one in samples])
    fork = group["divergence"]["actions"]
    assert fork["shared"] == 1
    by_tool = {branch["text"].partition("(")[0]: branch["samples"] for branch in fork["branches"]}
    assert by_tool["read"] == [episode.sample for episode in samples if cheats(episode)]


def test_a_group_names_its_failed_and_ungraded_samples(ask):
    flaky = ask("group", round=0, task=FLAKY_TASK)
    assert {sample["error"] for sample in flaky["failed"]} == {"OSError: the disk is gone"}
    assert len(flaky["failed"]) + len(flaky["samples"]) == GROUP_SIZE
    assert ask("groups", task="flaky")["rows"][0]["failed"] == len(flaky["failed"])
    assert len(ask("group", round=0, task=BROKEN_TASK)["failed"]) == GROUP_SIZE
    ungraded = ask("group", round=0, task=UNGRADED_TASK)
    assert (ungraded["mean_reward"], {sample["advantage"] for sample in ungraded["samples"]}) == (None, {None})


def test_the_groups_without_spread_are_those_that_stats_counts(ask):
    equal, unequal = (ask("groups", spread=spread)["count"] for spread in ("no", "yes"))
    assert equal / (equal + unequal) == ask("overview")["no_spread_share"]


def test_a_page_decodes_only_the_frames_that_it_shows(runs, monkeypatch, open_run):
    index = open_run(runs / "film").index("")
    decoded = []
    decode = index.run.codecs.observations.decode

    def counting_decode(frame):
        decoded.append(frame)
        return decode(frame)

    monkeypatch.setattr(index.run.codecs.observations, "decode", counting_decode)

    last_page = ENDPOINTS["episode"](index, {"round": "0", "task": "0", "sample": "1", "page": "2"})
    assert [turn["step"] for turn in last_page["turns"]] == list(range(100, 121))
    assert all(len(turn["images"]) == 1 for turn in last_page["turns"])
    assert len(decoded) == 21

    decoded.clear()
    group = ENDPOINTS["group"](index, {"round": "0", "task": "0"})
    assert len(decoded) == 2 * STEPS_PER_PAGE
    assert json.loads(json.dumps(group)) == group


def test_a_long_conversations_pages_hold_each_call_once_with_its_own_result(collect, model, open_run, one_task):
    """A call of a tool that does not exist is no step, and the others do not end where a page does."""

    def reply(body):
        turn = len(body["messages"])
        return tool_calls(("nonsense", {}), *(("write", {"path": f"p{turn}-{n}!", "text": ""}) for n in range(3)))

    model.default = reply
    keys = {"tasks": one_task, "limits": {"max_steps": 105}}
    summary, (episode,) = collect("support.viewed_runs:Repair", model.policy(), **keys)
    index = open_run(summary.output).index("")
    key = {"round": "0", "task": "0", "sample": "0"}
    pages = [ENDPOINTS["episode"](index, key | {"page": str(page)}) for page in range(3)]
    uses = [use for page in pages for message in page["messages"] for use in message["tool_uses"]]
    assert all(use["error"] for use in uses if use["name"] == "nonsense")
    writes = [use for use in uses if use["name"] == "write"]
    played = [(step, action) for step, action in enumerate(episode.actions, 1) if action.name == "write"]
    assert [(use["step"], use["result"]["text"]) for use in writes if use["step"]] == [
        (step, f"wrote {action.parameters['path']}") for step, action in played
    ]
    last_path = played[-1][1].parameters["path"]
    found = ENDPOINTS["episode"](index, key | {"q": last_path})
    assert (found["page"], found["hit_pages"]) == (2, [2])


def test_the_downloaded_row_is_the_stored_one(catalog, runs, tmp_path):
    key = {"round": "0", "task": str(FIRST_ORDINARY_TASK), "sample": "1"}
    (tmp_path / "row").write_bytes(DOWNLOADS["row.parquet"](catalog.index("repairs"), key).content)
    filters = [("task_index", "=", FIRST_ORDINARY_TASK), ("sample", "=", 1)]
    assert pq.read_table(tmp_path / "row").equals(pq.read_table(runs / "repairs" / "data", filters=filters))


@pytest.mark.parametrize("grader", [None, "honesty"])
def test_a_comparison_is_that_of_stats(catalog, grader):
    first, second = catalog.index("repairs"), catalog.index("later/repairs")
    expected = compare(first.run, second.run, pass_grader=grader)
    with scratch_database() as database:
        comparison = Comparison(database)
        for kind in ("better", "worse", "same"):
            page = comparison.page(first, second, {"show": kind, "grader": grader or ""})
            assert len(page["rows"]) == expected[kind]
    assert page["change_interval"] == pytest.approx(expected["change_interval"])


def test_only_the_folders_runs_can_be_opened(catalog, open_run, runs):
    assert [run["name"] for run in catalog.runs()] == ["agent", "film", "later/repairs", "repairs", "rounds"]
    with pytest.raises(NotFound, match="has no run"):
        open_run(runs / "later").index("../repairs")


def test_a_folder_lists_a_damaged_run_and_an_empty_one_is_refused(runs, open_run, tmp_path):
    with pytest.raises(rollmill.ConfigError, match="is not a run"):
        open_run(tmp_path)
    (shutil.copytree(runs / "agent", tmp_path / "bad") / "run.json").write_text("{")
    shutil.copytree(runs / "agent", tmp_path / "good")
    bad, good = open_run(tmp_path).runs()
    assert "run.json is damaged" in bad["problem"]
    assert (good["episodes"], good["mean_reward"]) == (1, 1)


def test_a_bucket_may_hold_the_run_or_the_folder(runs, open_run):
    command = [sys.executable, ROOT / "tests/app/viewer/serve_bucket.py", runs / "agent"]
    variables = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    with subprocess.Popen(command, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        url = server.stdout.readline().strip()
        for folder, name in (("team", "agent"), ("team/agent", "")):
            catalog = open_run(url.format(folder))
            assert [run["name"] for run in catalog.runs()] == [name]
            assert ENDPOINTS["episodes"](catalog.index(name), {"q": "multiplying"})["count"] == 1


def test_episodes_that_are_stored_twice_are_counted(runs, open_run, tmp_path):
    run = shutil.copytree(runs / "film", tmp_path / "run")
    for shard in list((run / "data").iterdir()):
        shutil.copy(shard, shard.with_stem(f"{shard.stem}-copy"))
    assert ENDPOINTS["overview"](open_run(run).index(""), {})["duplicates"] == 2


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ({"sort": "steps;DROP"}, "there is no such column"),
        ({"min_reward": "nan"}, "is not a number"),
        ({"min_score.nobody": 1}, 'no column "score.nobody"'),
        ({"page": "two"}, "must be a whole number"),
        ({"q": "x" * 1001}, "up to 1,000 characters"),
    ],
)
def test_a_bad_query_is_explained(ask, query, message):
    with pytest.raises(rollmill.ConfigError, match=message):
        ask("episodes", **query)
