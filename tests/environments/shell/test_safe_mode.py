import contextlib
import shlex
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollmill import Action, CLIEnvironment
from rollmill.environments.shell.safe_line import Blocked, split
from support.tools import do


@pytest.fixture
def env(tmp_path):
    (tmp_path / "src").mkdir()
    files = {"summary.txt": "one\ntwo words\n", "src/a b.py": "needle\n", ".env": "needle=hidden", "-delete": ""}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "src" / "link").symlink_to("../.env")
    with CLIEnvironment(working_directory=tmp_path, safe_mode=True, timeout=10) as env:
        yield env
    assert {name: (tmp_path / name).read_text() for name in files} == files and not (tmp_path / "made").exists()


def test_each_action_gives_its_documented_keys(env, tmp_path):
    assert list(env.reset().data) == ["directory", "status", "message"]
    result = {"command": "echo hi", "stdout": "hi\n", "stderr": "", "exit_code": 0, "success": True}
    assert do(env, "execute", command="echo hi") == result
    assert do(env, "cd", directory="src") == {"action": "cd", "directory": f"{tmp_path}/src", "success": True}
    assert do(env, "pwd") == {"action": "pwd", "directory": f"{tmp_path}/src"}
    failed = env.step(Action("execute", {"command": "cat none"}))
    assert (failed.data["success"], failed.data["exit_code"], failed.metadata) == (False, 1, {})
    assert env.get_status() == {
        "directory": f"{tmp_path}/src",
        "last_command": "cat none",
        "safe_mode": True,
        "steps": 4,
    }
    assert do(env, "cd", directory="none")["error"].startswith("Directory not found")


@pytest.mark.parametrize(
    "line",
    [
        "cat summary.txt",
        "grep 'two words' *.txt | wc -l",
        'cat "src/a b.py" src/a\\ b.py src/*.py',
        "head -1 summary.txt | tail -n 1",
        "find . -name '*.py' -type f",
        "ls -la src",
        "echo 'a;b' '$HOME' \"*\" none*",
        "grep -c -e one -e two summary.txt",
        "grep --color=never one summary.txt",
        "echo --color-text: red | grep --color -c -- --color-text",
        "echo ls --color | grep -ce --color",
        "pwd",
        "whoami",
        "hostname",
        "which ls",
        "date -u +%Y",
        "du -s src",
    ],
)
def test_an_allowed_line_gives_what_a_shell_gives(env, line, tmp_path):
    variables = {"PATH": "/usr/local/bin:/usr/bin:/bin", "LANG": "C.UTF-8"}
    expected = subprocess.check_output(["bash", "-c", line], cwd=tmp_path, text=True, env=variables)
    assert do(env, "execute", command=line)["stdout"] == expected


@pytest.mark.parametrize(
    "line",
    [
        *("rm summary.txt", "ls; touch made", "ls && touch made", "ls\ntouch made", "echo x > made", "ls | tee made"),
        *("echo $(touch made)", "echo `touch made`", "ls &", "A=1 ls", "/bin/ls", "echo 'open", "ls |", ""),
        *("find . -delete", "find . -exec touch made {} +", "find . -fprint made", "find *", "date -s nonsense"),
        *("hostname ''", "tail -f summary.txt", "grep -f .env x", "wc --files0-from=.env", "cat /dev/zero"),
    ],
)
def test_what_could_write_or_run_is_blocked(env, line):
    observation = env.step(Action("execute", {"command": line}))
    assert (observation.data["error"], observation.metadata) == ("Command blocked by safe mode", {"error": True})


@pytest.mark.parametrize("line", ["cat .env", "cat .e*", "head src/link", "cat /proc/self/environ", "grep a ./.env"])
def test_a_sensitive_file_is_refused(env, line):
    assert do(env, "execute", command=line)["error"] == "Access denied: Sensitive file"


@pytest.mark.parametrize("line", ["grep -r needle .", "grep -R needle", "grep -r --include=* needle ."])
def test_a_recursive_search_passes_over_sensitive_files(env, line):
    assert do(env, "execute", command=line)["stdout"].removeprefix("./") == "src/a b.py:needle\n"


def test_a_private_workspace_confines_reading(tmp_path):
    with CLIEnvironment(tmp_path, isolate=True) as env:
        assert do(env, "execute", command="pwd")["stdout"] == "/work\n"
        assert do(env, "execute", command="cat /etc/passwd")["error"].startswith("Access denied")
        assert do(env, "execute", command="echo ../*")["stdout"] == "../*\n"


@given(st.lists(st.lists(st.text(), min_size=1, max_size=4), min_size=1, max_size=3))
def test_quoted_words_come_back_as_they_were(commands):
    words = split(" | ".join(map(shlex.join, commands)))
    assert [[word.text for word in command] for command in words] == commands
    assert not any(word.is_glob for command in words for word in command)


@given(st.text("ab '\"\\*;#"))
def test_an_accepted_line_has_the_words_that_shlex_finds(line):
    with contextlib.suppress(Blocked):
        (words,) = split(line)
        assert "#" in line or [word.text for word in words] == shlex.split(line)
