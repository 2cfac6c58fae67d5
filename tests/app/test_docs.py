import itertools
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess

import jsonschema
import pytest
import yaml

import rollmill
from rollmill._cli.catalogue import config_schema
from support import images
from support.coding import FIX
from support.mock_model import completion, tool_calls
from support.tools import ROOT, cli

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    f"{page.name}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S), 1)
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs(name, ray_instance, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "example.py").write_text(EXAMPLES[name])
    assert runpy.run_path("example.py", run_name="__main__")


def blocks(language, *names):
    return [
        code
        for page in PAGES
        if page.name in names
        for code in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)
    ]


def run_commands(folder, *names, changes=()):
    """In a folder that has the checkout's configs. The viewer would serve for ever, so it has tests of its own."""
    shutil.copytree(ROOT / "configs", folder / "configs")
    script = "".join(blocks("sh", *names)).replace("\\\n", "")
    for old, new in changes:
        assert old in script
        script = script.replace(old, new)
    lines = re.findall(r"^(?:scripts/)?rollmill (?!view)(.*)", script, re.M)
    for line in lines:
        result = cli(*shlex.split(line, comments=True), cwd=folder)
        assert result.returncode == 0, (line, result.stdout, result.stderr)
    return len(lines)


def test_the_readmes_commands_run(tmp_path, mock_models, ray_instance):
    url = mock_models(default="1").url
    changes = [
        ("cartpole.yaml   #", "cartpole.yaml --set tasks=50 #"),
        ("guessing_llm.yaml", f"guessing_llm.yaml --set tasks=1 --set policy.model=mock --set policy.base_url={url}"),
        ('smol, base_url: "http://127.0.0.1:8089/v1"', f'mock, base_url: "{url}"'),
    ]
    assert run_commands(tmp_path, "README.md", changes=changes) == 5
    assert (tmp_path / "steps.parquet").exists()


def test_the_guides_commands_run(tmp_path, ray_instance):
    environment = {"type": "guessing", "high": 3}
    rollmill.run({"environment": environment, "policy": "random", "tasks": 60, "output": tmp_path / "runs" / "night"})
    (tmp_path / "graders.yaml").write_text("graders: [{type: numeric, expected: 2}]")
    assert run_commands(tmp_path, "command-line.md", "inspecting.md", "training.md") == 4
    assert (tmp_path / "sft-test.jsonl").exists() and (tmp_path / "runs" / "night_strict" / "data").exists()


def test_the_yaml_examples_are_configs_or_parts_of_one():
    examples = map(yaml.safe_load, blocks("yaml", *(page.name for page in PAGES)))
    configs = [example for example in examples if isinstance(example, dict) and "apiVersion" not in example]
    assert len(configs) > 5
    schema = config_schema()
    validator_class = jsonschema.validators.validator_for(schema)
    validator_class.check_schema(schema)
    validator = validator_class(schema)
    for config in configs:
        whole = {"environment": "guessing", "policy": "random"} | config
        validator.validate(whole)
        rollmill.RunConfig(**whole)


def test_troubleshooting_quotes_real_messages():
    layers = ("app", "actors", "runtime", "policies", "environments", "core")
    source = "".join(path.read_text() for layer in layers for path in (ROOT / layer).rglob("*.py"))
    quoted = re.findall(r"^\|[^|`]*`([^`]+)`", (ROOT / "docs" / "troubleshooting.md").read_text(), re.M)
    assert len(quoted) > 10 and [text for text in quoted if text not in source] == []


def test_links_between_pages_lead_somewhere():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            if file.endswith(".png"):
                assert (page.parent / file).is_file()
                continue
            headings = re.findall(r"^#+ (.*)", (page.parent / file if file else page).read_text(), re.M)
            assert not anchor or anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ], (page, anchor)


def test_every_config_is_named_by_a_test():
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    assert [path.name for path in (ROOT / "configs").iterdir() if f'"{path.name}"' not in tests] == []


def test_the_math_guide_goes_from_a_public_file_to_the_next_runs_tasks(tmp_path, mock_models, bubblewrap, ray_instance):
    def answer(request):
        prompt = request["messages"][-1]["content"]
        if "sqrt" not in prompt:
            return r"<think>Easy.</think>It is \boxed{0.5}"
        is_lucky = request["seed"] % 2
        return r"\boxed{2\sqrt3}" if is_lucky else completion("<think>Perhaps", "length")

    (config,) = blocks("yaml", "math.md")
    config = config.replace("my-model", "mock")
    (tmp_path / "math.yaml").write_text(config.replace("http://127.0.0.1:8000/v1", mock_models(default=answer).url))
    (tmp_path / "problems.jsonl").write_text(*blocks("jsonl", "math.md"))
    assert run_commands(tmp_path, "math.md") == 7

    first, middling, again = (list(rollmill.load(tmp_path / "runs" / name)) for name in ("math", "middling", "again"))
    rewards = {index: {e.total_reward for e in first if e.task_index == index} for index in range(3)}
    assert rewards == {0: {1.1}, 1: {0, 1}, 2: {0.1}}
    assert {(e.task_id, e.task["prompt"]) for e in middling} == {
        ("1", r"Simplify $\sqrt{12}$. Put the final answer in \boxed{}.")
    }
    began = {(e.task_index, e.sample): e.started_at for e in first}
    assert len(again) == 24
    assert all((e.started_at > began[e.task_index, e.sample]) == ("cut_generation" in e.flags) for e in again)


def test_the_coding_guide_goes_from_a_repository_to_a_sound_task_set(tmp_path, mock_models, podman, ray_instance):
    commands = itertools.cycle([FIX, "ls"])

    def answer(request):
        if len(request["messages"]) > 2:
            return tool_calls(("finish", {}))
        return tool_calls(("execute", {"command": next(commands)}))

    tasks, config, harbor = blocks("yaml", "coding.md")
    *making_the_repository, _building_the_image = blocks("sh", "coding.md")[0].splitlines()
    author = {f"GIT_{role}_{key}": "test" for role in ("AUTHOR", "COMMITTER") for key in ("NAME", "EMAIL")}
    subprocess.run(["sh", "-ec", "\n".join(making_the_repository)], cwd=tmp_path, env=os.environ | author, check=True)
    (tmp_path / "bugs.yaml").write_text(tasks)
    config = config.replace("localhost/my-python", images.BASE).replace("my-model", "mock")
    (tmp_path / "coding.yaml").write_text(config.replace("http://127.0.0.1:8000/v1", mock_models(default=answer).url))
    (tmp_path / "harbor.yaml").write_text(
        harbor.replace("podman", f'podman, images: {{"python:3.12-slim": {images.BASE}}}')
    )
    for name, reward in (("sound", None), ("free", 1), ("hopeless", 0)):
        task = shutil.copytree(ROOT / "examples/harbor/count-words", tmp_path / "harbor-tasks" / name)
        if reward is not None:
            (task / "tests/test.sh").write_text(f"echo {reward} > /logs/verifier/reward.txt")
    assert run_commands(tmp_path, "coding.md") == 9

    episodes = list(rollmill.load(tmp_path / "runs" / "coding"))
    assert {(bool(e.artifacts["diff"]), e.total_reward) for e in episodes} == {(True, 1), (False, 0)}
    assert [json.loads(line)["id"] for line in (tmp_path / "sound.jsonl").open()] == ["sound"]
    steps = json.loads((tmp_path / "trajectories.jsonl").open().readline())["steps"]
    assert [step["source"] for step in steps] == ["system", "user", "agent", "agent"]
    assert steps[2]["observation"]["results"][0]["source_call_id"] == steps[2]["tool_calls"][0]["tool_call_id"]


def test_the_agent_guide_goes_from_a_program_to_its_conversations(tmp_path, mock_models, ray_instance):
    config = blocks("yaml", "agents.md")[0].replace("my-model", "mock")
    (tmp_path / "agent.yaml").write_text(config.replace("http://127.0.0.1:8000/v1", mock_models(default="42").url))
    (tmp_path / "questions.jsonl").write_text(*blocks("jsonl", "agents.md"))
    shutil.copy(ROOT / "examples/agents/ask_twice.py", tmp_path)
    assert run_commands(tmp_path, "agents.md") == 3
    rows = [json.loads(line) for line in (tmp_path / "agent.jsonl").open()]
    assert [(len(row["messages"]), row["reward"]) for row in rows] == [(4, 1)] * 2


@pytest.mark.slow
def test_the_deep_rl_guide_goes_from_an_expert_to_exports_and_a_film(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    assert run_commands(tmp_path, "deep-rl.md") == 4
    assert (tmp_path / "configs" / "cartpole_expert.yaml").exists()
    assert [episode.total_reward for episode in rollmill.load(tmp_path / "runs/cartpole_expert")] == [500] * 20
    assert all((tmp_path / name).exists() for name in ("steps.parquet", "sets/cartpole-v0/data", "expert.mp4"))

    (tmp_path / "pong.yaml").write_text(*blocks("yaml", "deep-rl.md"))
    assert cli("run", "pong.yaml", "--set", "limits.max_steps=5", cwd=tmp_path).returncode == 0
    assert {episode.observations[0].shape for episode in rollmill.load(tmp_path / "runs/pong")} == {(4, 84, 84)}
