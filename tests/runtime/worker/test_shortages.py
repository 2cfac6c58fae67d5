"""A full temporary disk, and leaked file descriptors."""

import asyncio
import os
import resource
import subprocess
import tempfile

import pytest

import rollmill
from rollmill.core import temp_dirs
from rollmill.environments.sandbox import disk_space
from support.local_run import LocalRun, start_scenario
from support.tools import errors, log_events, world, write_tasks

pytestmark = pytest.mark.slow

FILL = "sleep 0.1; head -c 40000000 /dev/zero > big; sleep 30"
NEIGHBOUR = {"prompt": "sleep 0.2; head -c 9000 /dev/zero > out 2>/dev/null", "check": "test -s $WORKSPACE/out"}


def agent(observation):
    if "goal" in observation:
        return rollmill.Action("execute", {"command": observation["goal"]})
    return rollmill.Action("finish")


def play(tasks, **settings):
    environment = {"type": "cli", "safe_mode": False, **settings}
    return LocalRun().play(tasks, 4, environment=environment, policy=agent, graders=["command"])


async def play_on_a_small_disk(folder):
    assert os.path.ismount(folder) and tempfile.gettempdir() == folder
    tasks = [{"prompt": FILL, "check": "false"}, *[NEIGHBOUR] * 5]

    run = await play(tasks)
    assert [(e.task_index, e.total_reward, e.attempts) for e in run.played] == [(n, 1, 1) for n in range(1, 6)]
    assert [(f.job.key[1], "temporary disk" in f.error) for f in run.failures] == [(0, True)] * 3

    builder = {"prompt": "sleep 0.05; head -c 1100000 /dev/zero > out; sleep 0.4", "check": "test -s $WORKSPACE/out"}
    run = await play([{"prompt": f"sleep 0.2; {FILL}", "check": "false"}, builder, builder])
    outcomes = [(e.task_index, e.total_reward, e.attempts) for e in run.played]
    assert outcomes == [(1, 1, 1), (2, 1, 1)], (outcomes, run.failures, run.stopped)

    run = await play(tasks, max_workspace_size=2**20)
    assert [(e.total_reward, e.attempts) for e in run.played] == [(0, 1), *[(1, 1)] * 5]
    assert run.played[0].observations[1]["error"].startswith("Workspace too large")

    # A checker that lacks room once, and has it again by its verdict.
    fill_briefly = f"touch {folder}/once; cat /dev/zero > big; rm big; exit 1"
    run = await play([{"prompt": "true", "check": f"[ -e {folder}/once ] || {{ {fill_briefly}; }}"}], sandbox="none")
    assert [e.total_reward for e in run.played] == [1]

    last_full = temp_dirs.when_last_full()
    hoard = temp_dirs.new_folder()
    subprocess.run(f"cat /dev/zero > {hoard}/big", shell=True, capture_output=True)
    disk_space.MAX_WAIT_FOR_ROOM_S = 0.1
    run = await play([NEIGHBOUR])
    assert (run.played, run.failures) == ([], []) and "TMPDIR" in run.stopped
    temp_dirs.remove(hoard)
    assert temp_dirs.when_last_full() != last_full and not temp_dirs.check_if_full()


def test_a_full_disk_costs_the_neighbours_no_reward_and_no_attempt(bubblewrap, tmp_path):
    mount = 'mount -t tmpfs -o size=16m tmpfs "$0" && TMPDIR="$0" exec "$@"'
    private_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, str(tmp_path)]
    if subprocess.run([*private_disk, "true"]).returncode:
        pytest.skip("no mount namespace can be made here")
    with start_scenario(__file__, "play_on_a_small_disk", tmp_path, prefix=private_disk) as process:
        try:
            assert process.wait(120) == 0
        finally:
            process.kill()


def test_code_that_passes_the_size_limit_under_its_checker_scores_zero(bubblewrap):
    task = {"prompt": "echo 'head -c 9000 /dev/zero > $WORKSPACE/big' > run.sh", "check": "bash $WORKSPACE/run.sh"}
    run = asyncio.run(play([task], max_workspace_size=1000))
    assert [episode.total_reward for episode in run.played] == [0]


@pytest.mark.usefixtures("ray_instance")
def test_an_actor_that_leaks_descriptors_is_replaced_and_only_one_that_takes_all_spends_an_attempt(collect, tmp_path):
    class Leaky(rollmill.Environment):
        def reset(self, *, task):
            resource.setrlimit(resource.RLIMIT_NOFILE, (400, 400))
            for _ in range(task["leaks"]):
                os.open(os.devnull, os.O_RDONLY)
            return rollmill.Observation("ready")

        def step(self, action):
            try:
                with open(os.devnull):
                    return rollmill.Observation("read", reward=1, done=True)
            except OSError:
                return rollmill.Observation("unread", done=True)

    tasks = write_tasks(tmp_path, [{"leaks": 1000 if index == 190 else 2} for index in range(200)])
    summary, episodes = collect(Leaky, world("say_go"), concurrency=1, tasks=tasks, limits={"attempts": 1})
    assert [(e.total_reward, e.attempts) for e in episodes] == [(1, 1)] * 199
    assert [failure["task_index"] for failure in errors(summary.output)] == [190]
    assert "file_descriptors_running_out" in [event["event"] for event in log_events(summary.output)]
