import contextlib
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rollmill
from rollmill.environments.terminal.diffs import changes_in
from rollmill.environments.terminal.text_files import page_of
from support import images
from support.coding import Commands, git, make_repository
from support.local_run import LocalRun
from support.tools import do


@pytest.fixture
def terminal(bubblewrap):
    with contextlib.ExitStack() as closing:

        def terminal(task=None, **settings):
            env = closing.enter_context(contextlib.closing(rollmill.make_environment("terminal", **settings)))
            env.reset(task=task)
            return env

        yield terminal


def run(env, command):
    return do(env, "execute", command=command)


@pytest.mark.parametrize("sandbox", ["bubblewrap", "none"])
def test_the_shell_lasts_and_the_agent_is_told_when_it_ends(terminal, sandbox):
    env = terminal({"files": {"sub/a": "text\n"}, "setup": "echo made > /work/b"}, sandbox=sandbox, timeout=1)
    run(env, "cd sub; word=kept; sleep 600 & false")
    result = run(env, "echo $? $word $PWD; cat ../b; kill -INT %1; wait $!")
    assert list(result) == ["command", "stdout", "stderr", "exit_code", "success"]
    assert (result["stdout"], result["exit_code"]) == ("1 kept /work/sub\nmade\n", 130)
    assert do(env, "read", path="a")["content"] == "text\n"
    timed_out = run(env, "echo before; sleep 600")
    assert (timed_out["error"], timed_out["stdout"]) == ("Command timed out after 1 s", "before\n")
    assert "new shell in /work" in timed_out["message"]
    exited = run(env, "echo $word $PWD; exit 3")
    assert (exited["stdout"], exited["exit_code"]) == ("/work\n", 3) and "new shell" in exited["message"]


@pytest.mark.parametrize(
    "mischief",
    [
        "echo 'unclosed",
        "cat <<END\nnever ended",
        "break; continue; return",
        "exec 3>&- 8>&- 9>&- </dev/zero",
        "printf() { :; }; eval() { :; }; alias command=false",
        "set -C; set -u; IFS=x; PATH=$PATH:",
        "kill -9 -1; sleep 0.1",
        "kill -STOP $$",
        "exec sleep 600",
        "yes",
        "rm -rf /work/* /tmp/* /var/tmp/*; mkdir gone; cd gone; rmdir ../gone",
    ],
)
def test_no_command_spoils_the_next(terminal, mischief):
    env = terminal(timeout=1)
    run(env, mischief)
    assert run(env, "echo fine")["stdout"] == "fine\n"
    assert env.collect_artifacts() == {"diff": b""}


def test_read_pages_and_edit_changes_one_place_or_says_why_not(terminal):
    env = terminal({"files": {"a": "x = 1\n  y = 2\nx = 1\n", "dos": "one\r\ntwo\r\n"}}, max_output=100)
    run(env, r"seq 1000 > long; printf 'a\0b\377\0\0\0' > binary; printf 'caf\351\n' > latin; chmod +x a")
    page = do(env, "read", path="long", offset=5, limit=2)
    assert (page["content"], page["total_lines"]) == ("5\n6\n", 1000) and "offset=7" in page["message"]
    assert do(env, "read", path="long")["last_line"] == 36
    assert "has only 1000 lines" in do(env, "read", path="long", offset=1001)["error"]
    assert do(env, "read", path="binary")["error"].startswith("Not a text file")
    assert do(env, "read", path="absent")["error"] == "Cannot read absent: No such file"
    assert do(env, "write", path="/usr/new", content="")["error"] == "Cannot write /usr/new: Read-only file system"

    assert "2 times in a, at lines 1, 3" in do(env, "edit", path="a", old="x = 1", new="")["error"]
    assert "like line 2" in do(env, "edit", path="a", old="\ty = 2", new="")["error"]
    assert do(env, "edit", path="a", old="2\nx = 1", new="3")["line"] == 2
    do(env, "edit", path="dos", old="one\ntwo", new="1\n2")
    do(env, "edit", path="latin", old="café", new="thé")
    assert (
        run(env, r"test -x a && cat a dos; printf 'th\351\n' | cmp - latin")["stdout"] == "x = 1\n  y = 3\n1\r\n2\r\n"
    )


@given(st.text("ab \n\r\x0cé", max_size=60), st.integers(1, 5))
def test_the_pages_of_a_file_add_up_to_it(text, limit):
    pages = [page_of(text.encode(), "f", 1, limit, 100)]
    while "message" in pages[-1]:
        pages.append(page_of(text.encode(), "f", pages[-1]["last_line"] + 1, limit, 100))
    assert "".join(page["content"] for page in pages) == text


def assert_has_no_future(env):
    assert run(env, "git status --short; git describe; git log --all --format=%s")["stdout"] == "v1\nBegin\n"
    everything = run(env, "git cat-file --batch-all-objects --batch | grep -a -c -e secret -e test_mean")
    assert everything["stdout"] == "0\n" and " + 1" in run(env, "cat sums.py")["stdout"]


@pytest.mark.parametrize("prefix", ["", "file://"])
def test_a_repository_has_its_history_up_to_the_commit_and_no_further(terminal, tmp_path, monkeypatch, prefix):
    monkeypatch.setenv("ROLLMILL_CACHE_DIR", str(tmp_path / "cache"))
    task = make_repository(tmp_path / "sums")
    settings = {"repo_base": f"{prefix}{tmp_path}"}
    assert_has_no_future(terminal(task | {"commit": task["base_commit"][:10]}, **settings))
    with pytest.raises(rollmill.ConfigError, match=r"the commit 0123abc of .*sums cannot be had"):
        terminal(task | {"commit": "0123abc"}, **settings)


def test_an_images_own_repository_loses_its_later_commits(terminal, podman, tmp_path):
    task = make_repository(tmp_path / "sums")
    (tmp_path / "Dockerfile").write_text(f"FROM {images.BASE}\nCOPY sums /testbed\nWORKDIR /testbed\n")
    images.podman("build", "--tag=localhost/rollmill-test-sums", tmp_path)
    try:
        row = task | {"repo": "owner/sums", "commit": task["base_commit"], "image": "localhost/rollmill-test-sums"}
        env = terminal(row, sandbox="podman")
        assert_has_no_future(env)
        env.close()
    finally:
        images.podman("rmi", "--force", "localhost/rollmill-test-sums")


def test_the_diff_is_the_agents_change_whatever_it_does_with_git(terminal, tmp_path):
    make_repository(tmp_path / "sums")
    setup = "echo '*.log' > .gitignore; echo a > kept.log; git add -f kept.log; git init -q nested; echo a > nested/a"
    env = terminal({"repo": str(tmp_path / "sums"), "setup": setup}, artifacts=["diff", "out", "absent", "sums.py"])
    run(env, r"echo b >> kept.log; echo b > nested/a; echo > new.log; mkdir out; printf '\0\1' > 'out/é \"x'")
    run(env, "python3 -c 'import sums'; rm pyproject.toml; git add -A; git commit -qm mine; rm -rf .git")
    artifacts = env.collect_artifacts()
    assert list(artifacts) == ["diff", 'out/é \\"x', "sums.py"]
    changes = {change.path: change.is_new for change in changes_in(artifacts["diff"])}
    assert changes == {"kept.log": False, "nested/a": False, 'out/é \\"x': True, "pyproject.toml": False}

    subprocess.run(setup, shell=True, cwd=tmp_path / "sums", check=True)
    (tmp_path / "patch").write_bytes(artifacts["diff"])
    git(tmp_path / "sums", "apply", tmp_path / "patch")
    assert (tmp_path / "sums" / "out" / 'é \\"x').read_bytes() == b"\0\1"


def test_an_image_without_git_still_gives_a_diff_and_its_digest(terminal, podman, tmp_path):
    env = terminal(image=images.BASE, setup="rm /usr/bin/git", user="root", artifacts=["diff"])
    assert env.get_current_observation().info["image_digest"].startswith("sha256:")
    do(env, "write", path="new", content="line\n")
    assert env.collect_artifacts()["diff"].endswith(b"+line\n")


def test_a_user_owns_the_workspace_and_not_the_image(terminal, podman):
    env = terminal({"files": {"a": "1"}}, sandbox="podman", image=images.BASE, user="worker")
    assert run(env, "id -un; echo 2 > a && touch /etc/passwd")["stdout"] == "worker\n"
    assert do(env, "write", path="/etc/passwd", content="")["error"].endswith("Permission denied")
    assert env.collect_artifacts()["diff"].endswith(b"+2\n")


async def test_a_failed_set_up_is_no_episode_and_slow_work_has_its_own_timeouts(bubblewrap):
    tasks = [
        {"setup": "sleep 1.2", "commands": ["sleep 1.2; echo done"]},
        {"setup": "echo no such package >&2; false\necho never"},
        {"setup": "sleep 600"},
    ]
    environment = {"type": "terminal", "setup_timeout": 3}
    limits = {"step_timeout": 1, "attempts": 1}
    played = await LocalRun().play(tasks, 3, environment=environment, policy=Commands, limits=limits)
    assert [episode.observations[1]["stdout"] for episode in played.played] == ["done\n"]
    assert [(failure.stage, failure.error.partition(": ")[2]) for failure in played.failures] == [
        ("reset", "setup ended with the exit code 1: no such package"),
        ("reset", "setup took over 3 s (setup_timeout): no output, and the exit code None"),
    ]


async def test_a_shell_init_that_ends_its_shell_is_no_episode(bubblewrap):
    environment = {"type": "terminal", "shell_init": "source venv/bin/activate || exit 1"}
    tasks = [{"commands": ["true"]}, {"commands": ["echo $word"], "files": {"venv/bin/activate": "word=set"}}]
    run = await LocalRun().play(tasks, 2, environment=environment, policy=Commands, limits={"attempts": 1})
    assert [episode.observations[1].get("stdout") for episode in run.played] == ["set\n"]
    (failure,) = run.failures
    assert failure.stage == "reset" and "shell_init ended with the exit code 1" in failure.error


async def test_the_file_and_command_graders_look_into_the_terminals_sandbox(bubblewrap):
    check = {"check": "grep -q right $WORKSPACE/out && test -e /tmp/installed", "path": "out", "answer": "right"}
    tasks = [check | {"commands": [f"echo {word} > out"], "solution": "echo right > out"} for word in ("right", "no")]
    tasks.append(tasks[1] | {"check": "false"})
    environment = {"type": "terminal", "setup": "touch /tmp/installed"}
    run = await LocalRun().play(tasks, 2, environment=environment, policy=Commands, graders=["command", "file"])
    assert [(e.scores["command"], e.scores["file"]) for e in run.played] == [(1, 1), (0, 0), (None, 0)]


async def test_cli_and_its_checker_run_in_an_image(provider):
    task = {"commands": ["id -un worker > out"], "check": "grep worker $WORKSPACE/out && id worker"}
    environment = {"type": "cli", "safe_mode": False, "sandbox": provider, "image": images.BASE}
    run = await LocalRun().play([task], 1, environment=environment, policy=Commands, graders=["command"])
    assert [episode.total_reward for episode in run.played] == [1], run.failures


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sandbox": "podmen"}, 'unknown sandbox "podmen". Did you mean "podman"'),
        ({"sandbox": "none", "image": "any"}, "none cannot run an image"),
        ({"repo": "owner/name"}, "owner/name is not a folder.*repo_base"),
        ({"repo": "https://127.0.0.1:1/a"}, "needs a commit"),
        ({"commit": 123}, "commit must be text"),
        ({"artifacts": "diff"}, "artifacts must be a list"),
        ({"variables": {"a b": 1}}, "needs a name"),
    ],
)
def test_bad_settings_are_refused_before_anything_runs(bubblewrap, settings, message):
    with pytest.raises(rollmill.ConfigError, match=message):
        rollmill.check({"environment": {"type": "terminal", **settings}, "policy": "idle"})


def test_a_missing_engine_or_image_is_named_with_its_remedy(podman, monkeypatch, tmp_path):
    config = {"environment": {"type": "terminal", "sandbox": "podman", "image": images.MISSING}, "policy": "idle"}
    with pytest.raises(rollmill.ConfigError, match=r'(?s)"127.0.0.1:1/no-such-image" could not be pulled.*Correct'):
        rollmill.check(config)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(rollmill.ConfigError, match=r"podman was not found\. Install podman"):
        rollmill.check(config)
