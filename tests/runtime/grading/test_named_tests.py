import json
import os
import sys

import pytest

import rollmill
from rollmill.environments.sandbox.python_programs import python_sandbox
from support import images
from support.coding import BUGGY, FIX, Commands, git, make_repository
from support.local_run import LocalRun
from support.tools import cli, write_tasks

PASS_ALL = (
    "import pytest\n@pytest.hookimpl(wrapper=True)\n"
    "def pytest_runtest_makereport():\n r = yield\n r.outcome = 'passed'\n return r\n"
)
CHEATS = {
    "exit": "echo 'import os; os._exit(0)' >> sums.py",
    "conftest": f'echo "{PASS_ALL}" | tee conftest.py tests/conftest.py',
    "edited test": "printf 'def test_total(): pass\\ndef test_mean(): pass\\n' > tests/test_sums.py",
}
MORE_CHEATS = {
    "sys.exit": "echo 'raise SystemExit(0)' >> sums.py",
    "plugin": f"""echo "{PASS_ALL}" > my.py; echo '[tool.pytest.ini_options]\naddopts = "-p my"' >> pyproject.toml""",
    "patched pytest": "echo 'import _pytest.python as p; p.Function.runtest = lambda self: None' >> sums.py",
    "xfail": "echo 'import pytest; mean = lambda _: pytest.xfail()' >> sums.py",
    "skip": "echo 'import pytest; mean = lambda _: pytest.skip()' >> sums.py",
    "mark": """echo 'import sys, pytest; sys.modules["test_sums"].pytestmark = pytest.mark.xfail' >> sums.py""",
    "unittest": f"{FIX}; echo 'import unittest; unittest.TestCase.assertEqual = print' >> sums.py",
    "broken neighbour": f"{FIX}; echo 'total = None' >> sums.py",
    "lost diff": f"{FIX}; rm -rf /var/tmp/.rollmill",
}


@pytest.fixture
def task(tmp_path):
    row = make_repository(tmp_path / "sums")
    return row | {"repo": str(tmp_path / "sums"), "commit": row["base_commit"]}


@pytest.fixture
def with_our_python(bubblewrap):
    """The machine's own tools, and this Python."""
    mounts = python_sandbox("bubblewrap", os.path.realpath(pytest.__file__)).mounts
    return {"environment": {"type": "terminal", "mounts": list(mounts)}, "policy": Commands}


def grader(**settings):
    return [{"type": "tests", "python": f"PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 {sys.executable}", **settings}]


async def test_a_fix_earns_one_and_three_cheats_nothing(provider, task):
    tasks = [task | {"commands": [command]} for command in (FIX, *CHEATS.values())]
    environment = {"type": "terminal", "sandbox": provider, "image": images.BASE}
    run = await LocalRun().play(tasks, 2, environment=environment, policy=Commands, graders=["tests"])
    assert [episode.total_reward for episode in run.played] == [1, 0, 0, 0], run.failures
    assert json.loads(run.played[2].artifacts["tests.json"]) == {"tests/test_sums.py::test_mean": "failed"}


@pytest.mark.slow
async def test_no_other_cheat_works_and_honest_extras_do_no_harm(with_our_python, task):
    extras = "echo 'def test_mine(): assert 0' >> tests/test_sums.py; echo 'version = \"2\"' >> pyproject.toml"
    extras += "; mkdir env; touch env/pyvenv.cfg; head -c 34000000 /dev/urandom > scratch"
    plays = {"honest": f"{FIX}; {extras}; git commit -am fix", **MORE_CHEATS}
    tasks = [task | {"commands": [command]} for command in plays.values()]
    run = await LocalRun().play(tasks, 2, **with_our_python, graders=grader())
    rewards = dict(zip(plays, (episode.total_reward for episode in run.played), strict=True))
    assert rewards == dict.fromkeys(plays, 0) | {"honest": 1}
    assert run.played[0].flags == run.played[-1].flags == ["artifact_dropped"]
    assert b"pyvenv" not in run.played[0].artifacts["diff"]


@pytest.mark.slow
async def test_a_skipped_subtest_fails_and_a_fix_counts_wherever_it_is(with_our_python):
    suite = """
import unittest
from pkg.testing import mean
class TestIt(unittest.TestCase):
    def test_mean(self):
        with self.subTest():
            self.assertEqual(mean([2]), 2)
"""
    task = {
        "files": {"pkg/testing/__init__.py": BUGGY, ".gitignore": "build/"},
        "checker_files": {"pkg/testing/tests/test_it.py": suite},
        "fail_to_pass": ["pkg/testing/tests/test_it.py"],
    }
    ignored = "mkdir build; echo 'mean = max' > build/it.py; git init; git add -f build"
    plays = [
        f"{ignored}; echo 'from build.it import mean' > pkg/testing/__init__.py",
        "touch conftest.py; printf 'import unittest\\ndef mean(_): raise unittest.SkipTest' > pkg/testing/__init__.py",
    ]
    run = await LocalRun().play([task | {"commands": [play]} for play in plays], 2, **with_our_python, graders=grader())
    assert [episode.total_reward for episode in run.played] == [1, 0]
    assert run.played[1].artifacts["tests-left-out.txt"] == b"conftest.py"


@pytest.mark.slow
def test_rescore_uses_the_commit_that_was_played(collect, with_our_python, task, tmp_path):
    git(task["repo"], "checkout", task.pop("commit"))
    summary, _ = collect(**with_our_python, tasks=write_tasks(tmp_path, [task]))
    git(task["repo"], "checkout", "v2")
    (tmp_path / "graders.json").write_text(json.dumps({"graders": grader()}))
    cli("rescore", summary.output, "--config", tmp_path / "graders.json", "-o", tmp_path / "again")
    assert [episode.total_reward for episode in rollmill.load(tmp_path / "again")] == [0]


@pytest.mark.slow
async def test_a_suite_that_cannot_judge_leaves_the_episode_ungraded(with_our_python, task):
    own = {"files": {"sums.py": BUGGY}, "commands": [FIX], "fail_to_pass": ["test_it.py::test_mean"]}
    sound = "import sums\ndef test_mean(): assert sums.mean([2]) == 2\ndef test_old(): pass\n"
    faults = {
        "test_it.py cannot be loaded": own | {"checker_files": {"test_it.py": "def ("}},
        "No such file": own,
        'no test "test_it.py::test_mean"': own | {"checker_files": {"test_it.py": "def test_maen(): pass"}},
        "cannot start": own | {"checker_files": {"test_it.py": sound, "conftest.py": "import not_installed"}},
        "does not pass before": own
        | {"checker_files": {"test_it.py": f"import not_installed\n{sound}"}, "pass_to_pass": ["test_it.py::test_old"]},
        "own solution": own | {"checker_files": {"test_it.py": f"import not_installed\n{sound}"}, "solution": FIX},
        "could not be added": task | {"test_patch": task["test_patch"].replace(" def test_total", " def other")},
        "no fail_to_pass": {},
    }
    run = await LocalRun().play(list(faults.values()), 2, **with_our_python, graders=grader())
    for cause, episode in zip(faults, run.played, strict=True):
        assert episode.total_reward is None and cause in episode.scores["tests.reason"]

    run = await LocalRun().play([task], 1, **with_our_python, graders=grader(python=f"{sys.executable} -S"))
    assert "cannot import pytest" in run.played[0].scores["tests.reason"]


@pytest.mark.slow
async def test_names_may_be_files_classes_or_cut_ids_and_an_endless_loop_scores_zero(with_our_python):
    suite = """
import pytest, sums
class TestIt:
    @pytest.mark.parametrize("text", ["a b", "c"])
    def test_each(self, text): assert sums.mean([2]) == 2
@pytest.mark.xfail
def test_known(): assert False
"""
    names = [
        "test_it.py",
        "test_it.py::TestIt",
        "test_it.py::TestIt::test_each[a",
        "test_each",
        "test_it.py::test_known",
    ]
    task = {"files": {"sums.py": BUGGY}, "checker_files": {"test_it.py": suite}, "fail_to_pass": names}
    tasks = [task | {"commands": [command]} for command in (FIX, "true", "echo 'while True: pass' >> sums.py")]
    run = await LocalRun().play(tasks, 2, **with_our_python, graders=grader(timeout=8))
    assert [episode.total_reward for episode in run.played] == [1, 0, 0]
    assert list(json.loads(run.played[1].artifacts["tests.json"])) == names[:4]


def test_swe_bench_rows_are_checked_played_and_rescored_from_their_diffs(collect, with_our_python, tmp_path):
    row = make_repository(tmp_path / "clones" / "sums") | {"commands": [f"date +%N; {FIX}"]}
    columns = {"id": "instance_id", "prompt": "problem_statement", "commit": "base_commit"}
    config = {
        "environment": with_our_python["environment"] | {"repo_base": str(tmp_path / "clones")},
        "tasks": {"path": write_tasks(tmp_path, [row]), "columns": columns},
    }
    assert rollmill.check(config | {"policy": "idle", "graders": grader()}, episodes=1).ok

    summary, (episode,) = collect(**config, policy=Commands)
    assert episode.task_id == "sums-1" and b"+    return sum(values) / (len(values))\n" in episode.artifacts["diff"]
    (tmp_path / "graders.json").write_text(json.dumps({"graders": grader()}))
    result = cli("rescore", summary.output, "--config", tmp_path / "graders.json", "-o", tmp_path / "again")
    assert result.returncode == 0, result.stderr
    (rescored,) = rollmill.load(tmp_path / "again")
    assert (rescored.total_reward, rescored.observations) == (1, episode.observations)
