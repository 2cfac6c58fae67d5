"""Each way to look at a run, on runs that lack a column that this version knows, or have one that it does not."""

import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rollmill
from rollmill._cli.formatting import stats_text
from rollmill._viewer.endpoints import ENDPOINTS
from rollmill.runtime.analysis.audit import verify
from rollmill.runtime.analysis.browsing.index import Index
from rollmill.runtime.analysis.database import scratch_database
from rollmill.runtime.analysis.paired_runs import compare
from rollmill.runtime.analysis.stats import stats
from rollmill.runtime.dataset.reader import StoredRun
from rollmill.runtime.dataset.schema import CALL
from rollmill.runtime.exports.export import export
from support.mock_model import MockModel
from support.tools import world, write_tasks

EPISODES = 4


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Two groups that a model played, and one that failed."""
    folder = tmp_path_factory.mktemp("original")
    tasks = write_tasks(folder, [{"prizes": {"a": 1}}, {"prizes": {"b": 1}}, {"broken": "now"}])
    with MockModel() as model:
        model.default = "a"
        config = {"environment": world("Lottery"), "policy": model.policy(), "tasks": tasks, "group_size": 2}
        return rollmill.run(config | {"output": folder / "run", "limits": {"attempts": 1}}).output


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


def rewrite(run, folder, change):
    """Changes each shard in the folder, and lists the resulting columns in run.json."""
    for shard in (run / folder).iterdir():
        table = change(pq.read_table(shard))
        pq.write_table(table, shard)
    manifest = json.loads((run / "run.json").read_text())
    manifest["columns" if folder == "data" else "error_columns"] = table.schema.names
    if "calls" in table.schema.names:
        manifest["call_fields"] = table.schema.field("calls").type.value_type.names
    (run / "run.json").write_text(json.dumps(manifest))


def with_call_fields(table, fields):
    calls = pa.array(table["calls"].to_pylist(), pa.list_(pa.struct(fields)))
    return table.drop_columns("calls").append_column("calls", calls)


def assert_everything_works(run, tmp_path, where="true"):
    assert verify(run).faults == ["missing episodes: 2 (0/2/0, 0/2/1)"]

    stored = StoredRun(run)
    figures = stats(stored)
    assert json.loads(json.dumps(figures)) == figures
    assert (figures["episodes"], figures["failed"]) == (EPISODES, 2)
    assert "mean reward" in stats_text(figures)
    assert compare(stored, stored)["change"] in (0, None)

    assert export(stored, "transitions", str(tmp_path / "steps.parquet"), where=where).episodes == EPISODES

    with scratch_database() as database:
        index = Index(stored, database)
        query = {"round": "0", "task": "1", "sample": "0"}
        answers = {name: endpoint(index, query) for name, endpoint in ENDPOINTS.items()}
        rows = ENDPOINTS["episodes"](index, {})["rows"]
        assert ENDPOINTS["episodes"](index, {"q": "no such words"})["count"] == 0
    assert json.loads(json.dumps(answers)) == answers
    assert answers["overview"]["episodes"] == EPISODES
    assert [row["flags"] for row in rows] == [[]] * EPISODES


@pytest.mark.parametrize(
    "column", ["task", "infos", "scores", "flags", "stop_reason", "messages", "calls", "started_at", "duration"]
)
def test_without_a_column(run, tmp_path, column):
    rewrite(run, "data", lambda table: table.drop_columns(column))
    assert_everything_works(run, tmp_path, where=f"{column} IS NULL")


@pytest.mark.parametrize("name", ["latency", "flags", "completion_tokens"])
def test_without_a_field_of_calls(run, tmp_path, name):
    rewrite(run, "data", lambda table: with_call_fields(table, [field for field in CALL if field.name != name]))
    assert_everything_works(run, tmp_path, where=f"calls[1].{name} IS NULL")


def test_without_a_column_of_errors(run, tmp_path):
    rewrite(run, "errors", lambda table: table.drop_columns("traceback"))
    assert_everything_works(run, tmp_path)


def test_with_unknown_columns(run, tmp_path):
    for folder in ("data", "errors"):
        rewrite(run, folder, lambda table: table.append_column("novelty", pa.repeat(0.5, len(table))))
    rewrite(run, "data", lambda table: with_call_fields(table, [*CALL, pa.field("mood", pa.string())]))
    assert_everything_works(run, tmp_path, where="len(calls) = 1")
