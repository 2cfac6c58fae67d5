import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rollmill
from rollmill import Action, FileEnvironment
from rollmill.environments.sandbox.sensitive_paths import is_sensitive_name
from support.tools import do


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "secret_project"  # only names below the root count
    (root / "src").mkdir(parents=True)
    (root / "src" / "main.py").write_text("print('é')\n")
    (root / "tokenizer.py").write_text("words")
    (root / ".env").write_text("KEY=1")
    (tmp_path / "outside.txt").write_text("not for the agent")
    return root


def test_each_action_gives_its_documented_keys(root):
    with FileEnvironment(root_directory=root) as env:
        assert list(env.reset().data) == ["directory", "contents", "status"]
        assert do(env, "list", path="./src") == {
            "action": "list",
            "path": f"{root}/src",
            "contents": [{"name": "main.py", "type": "file", "path": f"{root}/src/main.py", "size": 12}],
            "count": 1,
        }
        assert do(env, "READ", filepath="tokenizer.py")["content"] == "words"
        assert do(env, "write", filepath="new/é.txt", content="é")["bytes_written"] == 2
        assert do(env, "create_dir", dirname="a/b")["success"] and (root / "a/b").is_dir()
        assert do(env, "search", pattern="*.py")["matches"] == ["src/main.py", "tokenizer.py"]
        assert do(env, "navigate", path="src")["directory"] == f"{root}/src"
        assert env.get_status() == {
            "current_directory": f"{root}/src",
            "root_directory": str(root),
            "safe_mode": True,
            "steps": 6,
        }
        assert [action.name for action, _ in env.get_history(n=2)] == ["search", "navigate"]


@pytest.mark.parametrize(
    ("pattern", "matches"),
    [
        ("src/**/a.py", ["src/a.py", "src/x/y/a.py"]),
        ("**/src/**/y/**/*.py", ["src/x/y/a.py"]),
        ("src/*/a.py", ["src/x/y/a.py"]),
        ("**/a.py", ["a.py", "src/a.py", "src/x/y/a.py"]),
    ],
)
def test_two_stars_match_any_number_of_folders(pattern, matches):
    with FileEnvironment(isolate=True) as env:
        env.reset(task={"files": dict.fromkeys(["a.py", "src/a.py", "src/data.py", "src/x/y/a.py"], "")})
        assert do(env, "search", pattern=pattern)["matches"] == matches


@pytest.mark.parametrize(
    ("name", "parameters", "error"),
    [
        ("read", {"filepath": ".env"}, "Access denied: Sensitive file"),
        ("read", {"filepath": "innocent"}, "Access denied: Sensitive file"),
        ("write", {"filepath": "api_token.txt", "content": ""}, "Access denied: Sensitive file"),
        ("read", {"filepath": "../outside.txt"}, "Access denied"),
        ("read", {"filepath": "/etc/passwd"}, "Access denied"),
        ("read", {"filepath": "out/outside.txt"}, "Access denied"),
        ("write", {"filepath": "dangling", "content": "x"}, "Access denied"),
        ("navigate", {"path": ".."}, "Access denied"),
        ("create_dir", {"dirname": "out/made"}, "Access denied"),
        ("read", {"filepath": "none"}, "File not found"),
        ("read", {"filepath": "pipe"}, "Not a file"),
        ("read", {"filepath": "a\0b"}, "Invalid path"),
        ("read", {"filepath": "picture"}, "Binary file"),
        ("read", {"filepath": "large"}, "File too large"),
        ("write", {"filepath": "x", "content": "é" * 51}, "File too large"),
        ("write", {"filepath": "tokenizer.py/x", "content": ""}, "File exists"),
        ("list", {"path": "none"}, "Directory not found"),
        ("navigate", {"path": "large"}, "Not a directory"),
        ("delete", {}, "Unknown action"),
    ],
)
def test_a_refusal_is_an_observation(root, name, parameters, error):
    for link, target in {"out": "..", "innocent": ".env", "dangling": "../planted"}.items():
        (root / link).symlink_to(target)
    (root / "picture").write_bytes(b"\x89PNG\0")
    (root / "large").write_text("x" * 101)
    os.mkfifo(root / "pipe")
    observation = FileEnvironment(root, max_file_size=100).step(Action(name, parameters))
    assert observation.data["error"].startswith(error) and observation.metadata == {"error": True}
    assert sorted(os.listdir(root.parent)) == ["outside.txt", "secret_project"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"])
def test_a_file_reads_the_same_in_any_known_encoding(root, encoding):
    (root / "menu.txt").write_bytes("One café, please.\r\n".encode(encoding))
    assert do(FileEnvironment(root), "read", filepath="menu.txt")["content"] == "One café, please.\r\n"


def test_a_write_that_would_pass_the_size_limit_is_refused(root):
    with FileEnvironment(root, max_workspace_size=10, isolate=True) as env:
        assert do(env, "write", filepath="a", content="x" * 10)["success"]
        assert do(env, "write", filepath="new/b", content="x")["error"].startswith("Workspace too large")
        assert not (env.workspace / "new").exists()
        assert do(env, "write", filepath="a", content="x" * 9)["success"]
        assert do(env, "write", filepath="b", content="x")["success"]
        env.reset()
        assert do(env, "write", filepath="b", content="x" * 10)["success"]


def test_a_subclass_uses_the_global_generators_unless_it_says_otherwise(root):
    class Unknown(FileEnvironment):
        pass

    class Promising(FileEnvironment):
        uses_global_random = False

    assert not FileEnvironment(root).uses_global_random
    assert Unknown(root).uses_global_random
    assert not Promising(root).uses_global_random


def test_sensitive_names_match_as_whole_words():
    assert all(map(is_sensitive_name, [".env", ".env.local", "api_token.txt", "apiToken", "id_rsa.pub", "tls.key"]))
    assert not any(map(is_sensitive_name, ["tokenizer.py", "secretary.txt", "environment.yml", "monkey", ".venv"]))


def test_no_path_leads_out_of_the_root(root):
    (root / "out").symlink_to(root.parent)
    env = FileEnvironment(root, safe_mode=False, isolate=True)

    @given(st.lists(st.sampled_from(["..", ".", "", "src", "out", "work", "outside.txt", "\\", "~"]), max_size=6))
    def check(parts):
        assert "not for the agent" not in str(do(env, "read", filepath="/".join(parts)))
        do(env, "write", filepath="/".join([*parts, "planted"]), content="")
        assert sorted(os.listdir(env.workspace.parent)) == ["tmp", "work"]

    check()
    env.close()
    assert not list(root.parent.rglob("planted"))


def test_a_private_workspace_hides_its_path_and_leaves_nothing(root):
    with FileEnvironment(root, isolate=True) as env:
        first = env.reset(task={"prompt": "Tidy up.", "files": {"src/extra.txt": "more"}})
        do(env, "write", filepath="/work/tokenizer.py", content="changed")
        assert do(env, "read", filepath="src/extra.txt")["filepath"] == "/work/src/extra.txt"
        assert (first.data["goal"], first.data["directory"]) == ("Tidy up.", "/work")
        workspace = env.workspace
        assert env.step(Action("finish", {"answer": "done"})).terminated
    assert not workspace.exists() and (root / "tokenizer.py").read_text() == "words"
    with pytest.raises(rollmill.ConfigError, match="must be a relative path"):
        env.reset(task={"files": {"../x": ""}})


def test_a_react_agent_with_tools_around_it(root):
    env, replies = FileEnvironment(root), iter(["Action: find\nAction Input: *.py", "Action: finish\nAction Input: 2"])
    agent = rollmill.ReactAgent(name="File Assistant", provider=lambda messages: next(replies))

    @agent.tool()
    def find(pattern: str) -> str:
        """Search for files."""
        return "\n".join(do(env, "search", pattern=pattern)["matches"])

    assert agent.run("How many?") == "2"
    assert agent.last_episode.observations[1] == "src/main.py\ntokenizer.py"
