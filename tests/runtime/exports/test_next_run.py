"""The figures and the exports with which a user chooses what to play next."""

import json
import shutil

import pytest

import rollmill
from rollmill._cli.formatting import comparison_text
from rollmill.runtime.analysis.audit import verify
from rollmill.runtime.analysis.paired_runs import compare
from rollmill.runtime.analysis.scores import PassRule
from rollmill.runtime.analysis.stats import stats
from rollmill.runtime.dataset.reader import StoredRun
from rollmill.runtime.exports.export import export
from support.tools import ROOT, content, write_tasks


def right(episode, task):
    if task["solved"] is None:
        raise OSError("no key")
    return episode.sample < task["solved"]


def wordy(episode, task):
    return episode.sample


@pytest.fixture
def shaped(collect, tmp_path):
    """Four samples of each task, of which 0, 1, 4 and an unknown number are right."""

    def shaped(output="run", prompt="Go"):
        tasks = write_tasks(tmp_path, [{"prompt": prompt, "solved": solved} for solved in (0, 1, 4, None)])
        graders = [right, {"type": wordy, "weight": -0.125}]
        summary, _ = collect("question", lambda _: "", output=output, tasks=tasks, group_size=4, graders=graders)
        return StoredRun(summary.output)

    return shaped


def test_stats_tell_accuracy_from_shaping(shaped):
    run = shaped()
    figures = stats(run, pass_grader="right")
    assert figures["graders"] == {"right": {"mean": 5 / 12, "graded": 12}, "wordy": {"mean": 1.5, "graded": 16}}
    assert figures["ungraded_reasons"] == {"right: OSError: no key": 4}
    assert (figures["pass_at_k"]["1"], figures["no_spread_share"]) == pytest.approx((5 / 12, 2 / 3))
    assert (stats(run)["pass_at_k"]["1"], stats(run)["no_spread_share"]) == pytest.approx((2 / 12, 0))
    with pytest.raises(rollmill.ConfigError, match='Did you mean "right"'):
        stats(run, pass_grader="rigth")


def test_runs_with_other_wording_are_paired_by_id_on_request(shaped):
    runs = shaped(), shaped("other", "Please go")
    assert (compare(*runs)["tasks"], compare(*runs, by_id=True)["tasks"]) == (0, 3)
    assert "--by-id" in comparison_text(compare(*runs))


def test_two_runs_are_compared_by_one_grader_on_request(shaped):
    run = shaped()
    assert compare(run, run, pass_grader="right")["first_mean"] == pytest.approx(5 / 12)
    with pytest.raises(rollmill.ConfigError, match="no grader"):
        compare(run, run, pass_grader="rigth")


@pytest.mark.parametrize("own", [{}, {"samples": ["mine"], "pass_rate": 0.125}])
def test_an_exported_task_keeps_its_own_fields_and_pairs_with_its_source(collect, tmp_path, own):
    tasks = write_tasks(tmp_path, [{"prompt": "Go", "answer": "a", **own}])
    runs = []
    for name in ("first", "second"):
        summary, _ = collect("question", lambda _: "a", output=name, tasks=tasks)
        runs.append(StoredRun(summary.output))
        tasks = tmp_path / f"{name}.jsonl"
        export(runs[-1], "tasks", str(tasks))
        row = json.loads(tasks.read_text())
        kept = {name.removeprefix("original_"): row[name] for name in row if name.startswith("original_")}
        assert (kept, row["samples"]) == (own, 1)
    assert compare(*runs)["tasks"] == 1


def test_a_column_that_tasks_lack_is_explained(shaped, tmp_path):
    with pytest.raises(rollmill.ConfigError, match=r'no column "total_reward".*mean_reward'):
        export(shaped(), "tasks", str(tmp_path / "next.jsonl"), where="total_reward > 0")


def test_a_task_file_has_each_tasks_figures(shaped, tmp_path):
    def exported(where=None):
        export(run, "tasks", str(tmp_path / "next.jsonl"), where=where, pass_rule=PassRule(grader="right"))
        return {row["id"]: row for row in map(json.loads, (tmp_path / "next.jsonl").read_text().splitlines())}

    run = shaped()
    assert {id: (row["pass_rate"], row["mean_reward"], row["samples"]) for id, row in exported().items()} == {
        "0": (0, -0.1875, 4),
        "1": (0.25, 0.0625, 4),
        "2": (1, 0.8125, 4),
        "3": (None, None, 0),
    }
    assert list(exported("pass_rate BETWEEN 0.1 AND 0.9")) == ["1"]


def test_an_exported_task_is_dealt_as_it_was(collect, tmp_path):
    summary, before = collect("guessing", tasks=6)
    export(StoredRun(summary.output), "tasks", str(tmp_path / "next.jsonl"), where="task_id IN ('2', '5')")
    _, after = collect("guessing", output="next", tasks=tmp_path / "next.jsonl")
    assert {e.task_id: e.env_seed for e in after} == {e.task_id: e.env_seed for e in (before[2], before[5])}


def test_a_copied_run_plays_only_the_rest_again(collect, tmp_path):
    summary, before = collect("guessing", tasks=6, group_size=2)
    export(StoredRun(summary.output), "run", str(tmp_path / "copy"), where="task_index < 4")
    assert stats(StoredRun(tmp_path / "copy"))["state"] == "incomplete"
    with pytest.raises(rollmill.ConfigError, match="exists"):
        export(StoredRun(summary.output), "run", str(tmp_path / "copy"))

    _, after = collect("guessing", output="copy", tasks=6, group_size=2)
    assert [a.started_at == b.started_at for a, b in zip(after, before, strict=True)] == [True] * 8 + [False] * 4
    assert content(tmp_path / "copy").equals(content(summary.output))
    assert verify(tmp_path / "copy").faults == []


def test_a_copy_of_a_format_1_run_stays_in_format_1(tmp_path):
    source = shutil.copytree(ROOT / "tests/release/format_1/numeric", tmp_path / "old")
    export(StoredRun(source), "run", str(tmp_path / "copy"))
    assert list(json.loads((tmp_path / "copy/run.json").read_text())) == [
        *json.loads((source / "run.json").read_text()),
        "origin",
    ]
    assert verify(tmp_path / "copy").faults == []
