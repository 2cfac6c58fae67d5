import json
import os
import signal
import subprocess
import uuid

import psutil
import pytest
import yaml

import rollmill
from rollmill.environments.sandbox.dockerfiles import with_replacements
from rollmill.environments.sandbox.engine import engine_named, new_container
from support import images
from support.coding import Commands
from support.local_run import LocalRun
from support.mock_model import refusal
from support.tools import ROLLMILL, ROOT, living, processes_with, wait_until

EXAMPLES = [{"folder": str(folder)} for folder in sorted((ROOT / "examples" / "harbor").iterdir())]
REWARD_FOR_DONE = "[ -e /done ]; echo $(($? == 0)) > /logs/verifier/reward.txt"


def harbor(sandbox="bubblewrap", **settings):
    return {"type": "harbor", "sandbox": sandbox, "images": {"python:3.12-slim": images.BASE}, **settings}


def make_task(folder, test=REWARD_FOR_DONE, toml="", files=(), solution="touch /done"):
    contents = {
        "task.toml": f'{toml}\n[environment]\ndocker_image = "python:3.12-slim"\nallow_internet = false\n',
        "instruction.md": "Do it.",
        "tests/test.sh": f"#!/bin/bash\n{test}\n",
        "solution/solve.sh": solution,
        **dict(files),
    }
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return {"folder": str(folder)}


async def play(tasks, environment=None, policy=Commands, **keys):
    run = await LocalRun().play(tasks, 3, environment=environment or harbor(), policy=policy, **keys)
    assert [failure.error for failure in run.failures] == []
    return run.played


async def test_the_oracle_earns_one_and_the_idler_nothing(provider):
    solved = await play(EXAMPLES, harbor(provider), "oracle")
    assert [(episode.total_reward, episode.flags) for episode in solved] == [(1, [])] * 5
    assert [episode.total_reward for episode in await play(EXAMPLES, harbor(provider), "idle")] == [0] * 5
    assert solved[3].artifacts["/data/names.txt"] == b"barley\noats\nrye\n"
    assert solved[3].infos[-1] == {"rewards": {"sorted": 1, "distinct": 1}}
    assert "name.txt" in solved[4].observations[2]["goal"] and solved[4].rewards == [0, 0, 0, 1]
    assert images.containers_of(os.getpid()) == []


async def test_an_agent_finds_no_solution_or_tests_and_cannot_forge_its_reward(podman, tmp_path):
    task = make_task(tmp_path, test=f"[ -e /tests/planted ] && touch /done; {REWARD_FOR_DONE}")
    forged = """echo '{"reward": 1}' > /logs/verifier/reward.json"""
    cheats = [
        "/solution/solve.sh; cat /tests/*",
        f"{forged}; echo 1 > /logs/verifier/reward.txt; mkdir /tests; touch /tests/planted",
        f"while :; do {forged}; sleep 0.01; done &",
        f"(until [ -e /tests/test.sh ]; do :; done; {forged}) &",
        "cd /logs/verifier; while sleep 0.01; do grep -qs 0 reward.txt && echo 1 > reward.txt; done &",
        "rm -rf /logs; echo > /logs",
    ]
    played = await play([task | {"commands": [command]} for command in cheats])
    assert [episode.total_reward for episode in played] == [0] * 6
    assert ["reward_file_forged" in episode.infos[-1] for episode in played] == [False] * 2 + [True] * 3 + [False]
    assert played[0].observations[1]["stderr"].count("No such file") == 2


async def test_an_honest_process_is_left_running_whatever_the_verifier_writes(podman, tmp_path):
    test = """cd /logs/verifier; echo 1 > reward.txt; kill -0 $(cat /pid) && echo '{"reward": 0.9}' > reward.json"""
    servers = ["sleep 600 & echo $! > /pid", "sleep 600 & echo $! > /pid; disown"]
    played = await play([make_task(tmp_path, test) | {"commands": [command]} for command in servers])
    assert [episode.total_reward for episode in played] == [0.9, 0.9]


async def test_a_container_without_tar_is_flagged_only_if_it_has_artifacts(podman, tmp_path):
    commands = ["rm /usr/bin/tar; touch /done", "rm /usr/bin/tar; touch /done /logs/artifacts/.one"]
    played = await play([make_task(tmp_path) | {"commands": [command]} for command in commands])
    assert [(episode.total_reward, episode.flags) for episode in played] == [(1, []), (1, ["artifact_dropped"])]


async def test_a_missing_or_bad_reward_is_never_zero(podman, tmp_path):
    tests = {
        "wrote neither": "echo no network >&2; exit 1",
        "reward.txt holds ''": ": > /logs/verifier/reward.txt",
        "holds 'nan": "echo nan > /logs/verifier/reward.txt",
        "reward.json holds": """echo '{"reward": "1"}' > /logs/verifier/reward.json""",
        "took over 1 s": "echo 1 > /logs/verifier/reward.txt; sleep 60",
    }
    toml = "[verifier]\ntimeout_sec = 1"
    played = await play([make_task(tmp_path / str(at), test, toml) for at, test in enumerate(tests.values())])
    for cause, episode in zip(tests, played, strict=True):
        assert episode.total_reward is None and cause in episode.infos[-1]["ungraded"]
    assert played[0].artifacts == {"verifier.txt": b"no network\n"}


async def test_an_episode_that_is_cut_is_graded_as_it_stands(podman, tmp_path):
    task = make_task(tmp_path, toml="[agent]\ntimeout_sec = 2")
    plays = [["touch /done; sleep 600"], ["touch /done", 600], [600], ["touch /done", "true", "true"]]
    tasks = [task | {"commands": commands} for commands in plays]
    tasks.append(EXAMPLES[4] | {"commands": ["echo 'echo hello' > greet.sh", "true", "true"]})
    played = await play(tasks, limits={"max_steps": 2})
    assert [(episode.stop_reason, episode.total_reward) for episode in played] == [
        *[("agent_timeout", 1)] * 2,
        ("agent_timeout", 0),
        ("max_steps", 1),
        ("max_steps", 0.5),
    ]


async def test_the_agents_clock_leaves_out_a_wait_for_the_model_server(podman, tmp_path, mock_models):
    model = mock_models(default="Final Answer: done")
    task = make_task(tmp_path, "echo 1 > /logs/verifier/reward.txt", "[agent]\ntimeout_sec = 2")
    model.says(refusal(429, headers={"Retry-After": "3"}))
    (episode,) = await play([task], policy=model.policy(protocol="react"))
    assert (episode.stop_reason, episode.total_reward) == ("done", 1) and episode.duration > 3


async def test_a_task_gets_only_the_hosts_variables_that_it_is_given(podman, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-not-for-tasks")
    toml = '[verifier.env]\nA = "${OPENAI_API_KEY:-none}"\nB = "${GIVEN}"'
    test = """echo "$A $B"; echo '{"a": 1, "b": 0.5}' > /logs/verifier/reward.json"""
    environment = harbor(host_variables={"GIVEN": "yes"}, reward_weights={"b": 4})
    (episode,) = await play([make_task(tmp_path, test, toml)], environment)
    assert (episode.artifacts["verifier.txt"], episode.total_reward) == (b"none yes\n", 2)


async def test_a_container_that_does_not_come_up_is_a_failure(podman, tmp_path):
    def built(name, dockerfile):
        return make_task(tmp_path / name, files={"task.toml": "", "environment/Dockerfile": dockerfile})

    tasks = {
        "exit code 7: bye": built("a", 'FROM python:3.12-slim\nENTRYPOINT ["sh", "-c", "echo bye; exit 7"]'),
        "Dockerfile could not be built": built("b", "FROM python:3.12-slim\nRUN false"),
        "could not be pulled": built("c", f"FROM {images.MISSING}"),
        "the healthcheck": make_task(tmp_path / "d", toml='[environment.healthcheck]\ncommand = "false"\nretries = 1'),
    }
    environment = harbor("podman", network=False)
    run = await LocalRun().play(list(tasks.values()), 4, environment=environment, policy="idle", limits={"attempts": 1})
    errors = [failure.error for failure in sorted(run.failures, key=lambda failure: failure.job.key)]
    assert run.played == [] and all(cause in error for cause, error in zip(tasks, errors, strict=True)), errors


def test_what_is_not_supported_is_refused_by_name_or_skipped(podman, tmp_path):
    make_task(tmp_path / "fine", files={"instruction.md": "<!-- canary 123 -->\r\n\r\nDo é.".encode("utf-16")})
    make_task(tmp_path / "many", files={"environment/docker-compose.yaml": ""})
    make_task(tmp_path / "odd", toml='[verifier]\nenvironment_mode = "separate"\nenv = {K = "${KEY}"}')
    make_task(tmp_path / "big", files={"task.toml": '[environment]\ngpus = 1\nnetwork_mode = "allowlist"'})
    config = {"environment": harbor(), "policy": "oracle", "tasks": {"path": tmp_path}}
    with pytest.raises(rollmill.ConfigError) as refusal:
        rollmill.check(config)
    for name in ('"many" needs docker-compose', "gpus and a network allowlist", "separate verifier", "variable KEY"):
        assert name in str(refusal.value) and "skip_unsupported" in str(refusal.value)
    config["tasks"]["skip_unsupported"] = True
    report = rollmill.check(config, episodes=1)
    assert report.ok and "3 of 4 tasks are not supported" in str(report)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"task.toml": "[agent\n"}, r"broken/task.toml: .*line 1.*Correct it"),
        ({"task.toml": "[agent]\ntimeout_sec = 'soon'"}, r"task.toml: agent.timeout_sec: should be a valid number"),
        ({"task.toml": "[environment]\nmemory = 'lots'"}, r'memory should be a size such as "2G"'),
        ({"task.toml": "[[steps]]\nname = 'one'"}, r"steps/one/instruction.md is missing"),
        ({"task.toml": ""}, r"broken needs environment/Dockerfile, or docker_image"),
    ],
)
def test_a_broken_task_is_named_with_the_cause(tmp_path, files, message):
    make_task(tmp_path / "broken", files=files)
    with pytest.raises(rollmill.ConfigError, match=message):
        rollmill.check({"environment": harbor(), "policy": "idle", "tasks": tmp_path})


def test_check_fails_a_task_whose_oracle_does_not_score_or_whose_idler_does(podman, tmp_path):
    make_task(tmp_path / "free", test="echo 1 > /logs/verifier/reward.txt")
    make_task(tmp_path / "hopeless", test="echo uvx: not found; echo 0 > /logs/verifier/reward.txt")
    make_task(tmp_path / "sound")
    assert rollmill.check({"environment": harbor(), "policy": "oracle", "tasks": tmp_path}).problems == [
        'task "hopeless": oracle scores only 0; the verifier ended with: uvx: not found',
        'task "free": idle scores 1, for doing nothing',
    ]


def test_base_images_are_replaced_and_nothing_else():
    dockerfile = (
        "ARG V=1\nfrom --platform=x a:${V} AS a\nFROM a\nRUN python <<END\nfrom b import c\nEND\n"
        "RUN python -c '\\\nfrom b import c'\nCOPY --chown=1 --from=b /x /y\nCOPY --from=0 /x /y\nFROM scratch\n"
    )
    replaced, needed = with_replacements(dockerfile, {"a": "no", "a:1": "mine", "b": "other"})
    assert replaced == dockerfile.replace("a:${V}", "mine").replace("--from=b", "--from=other")
    assert needed == ["mine", "other"]


@pytest.mark.usefixtures("ray_instance")
def test_the_example_config_runs_on_ray_at_a_concurrency_that_memory_holds(collect, podman, tmp_path):
    config = yaml.safe_load((ROOT / "configs" / "harbor.yaml").read_text())
    _, episodes = collect(harbor(), config["policy"], tasks=ROOT / "configs" / config["tasks"])
    assert [(e.task_id, e.total_reward) for e in episodes][:2] == [("copy-the-order", 1), ("count-words", 1)]

    make_task(
        tmp_path / "set" / "huge",
        files={"task.toml": f'[environment]\ndocker_image = "{images.BASE}"\nmemory = "900G"'},
    )
    summary, _ = collect(harbor(network=False), "idle", "huge", tasks=tmp_path / "set", group_size=4)
    logged = [json.loads(line) for path in (tmp_path / "huge" / "logs").iterdir() for line in path.open()]
    assert summary.episodes == 4 and [event["slots"] for event in logged if event["event"] == "run_started"] == [1]


def test_nothing_is_left_after_a_kill(provider, tmp_path):
    sleep = f"sleep 999.{uuid.uuid4().int % 10**9}"
    make_task(tmp_path / "set" / "slow", solution=f"setsid {sleep} & {sleep}")
    config = {"environment": harbor(provider), "policy": "oracle", "tasks": "set", "output": "run"}
    (tmp_path / "run.json").write_text(json.dumps(config))
    with subprocess.Popen([ROLLMILL, "run", tmp_path / "run.json"], stderr=subprocess.DEVNULL) as driver:
        try:
            for victim in ("actor", "driver"):
                sleepers = wait_until(lambda: len(found := processes_with(sleep)) == 2 and found, 120)
                family = psutil.Process(driver.pid).children(recursive=True)
                (actor,) = [one.pid for one in living(family) if "ray::Env" in " ".join(one.cmdline())]
                os.kill(actor if victim == "actor" else driver.pid, signal.SIGKILL)
                wait_until(lambda sleepers=sleepers: not living(sleepers))
                wait_until(lambda actor=actor: not images.containers_of(actor))
            wait_until(lambda: not living(family))
        finally:
            driver.kill()


async def test_a_container_that_never_started_is_removed_once_its_owner_is_dead(podman):
    mine, naming = new_container()
    abandoned = f"rollmill-{os.getpid()}-0-dead"
    for name in (mine, abandoned):
        images.podman("create", f"--name={name}", naming[1], images.BARE, "sh")
    await engine_named("podman").remove_abandoned()
    left = images.containers_of(os.getpid())
    images.podman("rm", mine)
    assert left == [mine]
