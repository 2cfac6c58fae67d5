import contextlib
import csv
import io
import json
import subprocess
import sys
from unittest.mock import Mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

import rollmill
from rollmill.runtime.config import TaskSource
from rollmill.runtime.config.loading import load_config
from rollmill.runtime.tasks import json_files, tables
from rollmill.runtime.tasks.rows import TaskFile, open_tasks

ROW = {"q": "Why?", "n": 3, "gap": None, "options": ["a", "b"], "holes": ["a", None], "info": {"values": "<é>"}}
QUIZ = "Statement 1 | x. Statement 2 | y.,0,1,2,None,B\n"
WRAPPED = '{"canary": "x", "examples": [{"input": "not True is", "target": "False"}]}'
TEXT = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\r\ufeff")).filter(str.strip)
JINJA = st.lists(st.sampled_from(["{{", "}}", "{%", "%}", "{#", "#}", "7*7", "q", "\\", "\r\n", "<"])).map("".join)


def read(path, content=None, **keys):
    if content is not None:
        path.write_bytes(content.encode())
    config = load_config(
        {"environment": "question", "policy": "random", "tasks": {"path": path, **keys}, "output": "x"}
    )
    tasks = open_tasks(config)
    rows = list(map(json.loads, tasks.rows()))
    tasks.close()
    return rows


def render(folder, template, row=ROW):
    return read(folder / "a.jsonl", json.dumps(row), template=template)[0]["prompt"]


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        (r"{{ q }} Use \boxed{}, 5% of \frac{a}{b^{2}}.", r"Why? Use \boxed{}, 5% of \frac{a}{b^{2}}."),
        (r"\def\f#1{#1} {{ n }} {a#}", r"\def\f#1{#1} 3 {a#}"),
        (r"\boxed{ {{- n -}} } {% raw %}\boxed{{x}}{% endraw %}", r"\boxed{3} \boxed{{x}}"),
        (r"Answer in \boxed{q}.", r"Answer in \boxed{q}."),
        ("{% for o in options %}{{ 'AB'[loop.index0] }}) {{ o }}/{{ loop.length }} {% endfor %}", "A) a/2 B) b/2 "),
        ("{{ options | join(', ') ~ n }} {{ '-'.join(options) }} {{ q | replace('?', '!') }}", "a, b3 a-b Why!"),
        ("{{ gap | default('x') }}{{ gap or 'y' }}{% if gap is none and not gap %}z{% endif %}", "xyz"),
        ("{{ info.values }} {{ info | tojson }} {{ holes | tojson }}", '<é> {"values": "<é>"} ["a", null]'),
        ("{{ row['q'] }}{% if absent is defined %}!{% endif %}\n", "Why?"),
    ],
)
def test_a_template_makes_the_prompt(tmp_path, template, prompt):
    assert render(tmp_path, template) == prompt


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ problem }}", "a.jsonl, line 1: tasks.template: 'problem' is undefined; the row has: q, n"),
        ("{{ info.kind }}", "the value has no attribute 'kind'"),
        *((form, '"gap" is null') for form in ("{{ gap }}", "{{ gap ~ q }}", "{{ gap | trim }}", "{{ '%s' % gap }}")),
        ("{{ holes | join }}", r'"holes\[1\]" is null'),
        *((form, '"options" is a list') for form in ("{{ options }}", "{{ '{}'.format(options) }}")),
        ("{{ info | upper }}", '"info" is an object'),
        ("{{ q.split() ~ q }}", "prints a list"),
        ("{{ info.get('x') }}", "null"),
        ("{{ info.get('x') | trim }}", "null"),
        (r"{{ q }}\n{{ n }}", "not a line break"),
        ("{{ q.strip }}", "prints a function"),
        ("{q}", "write {{ q }}"),
        *((form, "line 1: .*raw") for form in (r"\boxed{{}}", r"\boxed{{{ n }}}", r"\text{%}")),
        *((form, "would be lost") for form in (r"\boxed{{n}}", "x^{{2}}")),
        *((form, "control character") for form in ("\boxed{}", "\text{a}", r"{{ '\frac' }}")),
        ("{{ q.__class__ }}", "unsafe"),
        ("{{ options.append(1) }}", "unsafe"),
        ("{{ options | random }}", "No filter named 'random'"),
        ("{{ 9 ** (9 ** 9) }}", "too large"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "loop iterations"),
        ("{{ 'x' * 10 ** 9 }}", "64 MiB"),
        ("{{ 'x' | center(1000000000) }}", "64 MiB"),
        ("{{ q.ljust(10 ** 9) }}", "64 MiB"),
        ("{{ '%999999999s' % q }}", "64 MiB"),
        ("{{ (q * 9999) | replace('?', q * 9999) }}", "64 MiB"),
        ("{% for a in range(99999) %}{{ q * 9999 }}{% endfor %}", "64 MiB"),
        ("{% set s = namespace(t=q) %}{% for a in range(28) %}{% set s.t = s.t ~ s.t %}{% endfor %}", "64 MiB"),
    ],
)
def test_a_template_that_would_go_wrong_is_refused(tmp_path, template, message):
    with pytest.raises(rollmill.ConfigError, match=message):
        render(tmp_path, template)


def test_a_field_that_only_a_late_row_lacks_is_named_with_that_row(tmp_path):
    with pytest.raises(rollmill.ConfigError, match=r"line 100: tasks.template: 'q' is undefined"):
        read(tmp_path / "a.jsonl", '{"q": 1}\n' * 99 + '{"p": 1}', template="{{ q }}")


def test_a_changed_template_changes_the_digest_that_a_resume_compares(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text(json.dumps(ROW))
    digests = []
    for template in ("{{ q }}", "{{ q }}", "{{ q }}!"):
        tasks = TaskFile(path, TaskSource(path=path, template=template))
        digests.append(tasks.digest(1))
        tasks.close()
    assert digests[0] == digests[1] != digests[2]


def test_jinja_is_not_imported_without_a_template(tmp_path):
    (tmp_path / "a.csv").write_text("prompt\na\n")
    code = "import sys, pathlib, rollmill.runtime.tasks.rows as r; r.TaskFile(pathlib.Path(sys.argv[1]))"
    subprocess.run(
        [sys.executable, "-c", f"{code}; assert 'jinja2' not in sys.modules", tmp_path / "a.csv"], check=True
    )


def test_a_file_in_verls_layout(tmp_path):
    messages = [{"role": "user", "content": "1 + 1?"}]
    row = {"prompt": messages, "reward_model": {"style": "rule", "ground_truth": "2"}, "extra_info": {"index": 7}}
    path = tmp_path / "a.parquet"
    pq.write_table(pa.Table.from_pylist([row]), path)
    columns = {"answer": "reward_model.ground_truth", "id": "extra_info.index"}
    assert read(path, columns=columns) == [{**row, "answer": "2", "id": 7}]
    assert read(path, columns={"prompt": "prompt.-1.content"})[0]["prompt"] == "1 + 1?"
    [task] = read(path, template="{{ prompt[-1].content }} Be brief.")
    assert task == {**row, "prompt": "1 + 1? Be brief.", "original_prompt": messages}
    with pytest.raises(rollmill.ConfigError, match=r"row 1: .*reward_model has only: style, ground_truth"):
        read(path, columns={"answer": "reward_model.truth"})


def test_a_name_with_a_dot_comes_before_a_path_and_nested_yaml_stays_as_typed(tmp_path):
    columns = {"answer": "a.b"}
    assert read(tmp_path / "a.jsonl", '{"a.b": 1, "a": {"b": 2}}', columns=columns) == [{"answer": 1, "a": {"b": 2}}]
    assert read(tmp_path / "a.csv", "A.B,a\n1,2\n", columns=columns) == [{"answer": "1", "a": "2"}]
    assert read(tmp_path / "a.yaml", "- {a: {b: 1.10}, c: d}", columns=columns)[0]["answer"] == "1.10"


def test_a_file_in_mmlus_layout(tmp_path):
    template = "{{ question }} A. {{ column_2 }} D. {{ column_5 }}"
    rows = read(tmp_path / "a.csv", QUIZ * 2, header=False, columns={"question": 1, "answer": 6}, template=template)
    assert [(row["prompt"], row["answer"]) for row in rows] == [
        ("Statement 1 | x. Statement 2 | y. A. 0 D. None", "B")
    ] * 2


@pytest.mark.parametrize(
    ("name", "content", "keys", "message"),
    [
        ("a.csv", QUIZ + QUIZ.replace(",B", ",C"), {"columns": {"prompt": 1}}, "needs tasks.header: false"),
        ("a.csv", QUIZ + QUIZ.replace(",B", ",C"), {"template": "{{ column_1 }}"}, "set tasks.header: false"),
        ("a.csv", "x,1,1\ny,2,3\n", {}, "set tasks.header: false"),
        ("a.csv", QUIZ, {"header": False, "columns": {"prompt": 0}}, "a position from 1, not 0"),
        ("a.csv", QUIZ, {"header": False, "columns": {"prompt": 7}}, 'no column "column_7"'),
        ("a.csv", "a,b,c\nd,e,f\ng,h\n", {"header": False}, "line 3: there are 2 cells, but the first row has 3"),
        ("a.csv", QUIZ, {"records": "x"}, "tasks.records is for a JSON file"),
        ("a.json", WRAPPED, {"header": False}, "tasks.header is for a CSV"),
        ("a.json", WRAPPED, {}, "set tasks.records: examples"),
        ("a.json", WRAPPED, {"records": "example"}, 'Did you mean "examples"'),
        ("a.json", WRAPPED, {"records": "canary"}, "must name a list"),
        ("a.json", WRAPPED[:-1], {"records": "examples"}, "not closed"),
        ("a.json", WRAPPED * 2, {"records": "examples"}, "more after its end"),
        ("a.json", "[{}]", {"records": "examples"}, "one JSON object"),
    ],
)
def test_a_wrong_or_missing_setting_is_named(tmp_path, name, content, keys, message):
    with pytest.raises(rollmill.ConfigError, match=message):
        read(tmp_path / name, content, **keys)


@pytest.mark.parametrize(
    ("name", "content", "setting"),
    [("a.csv", "Why so?,B\nHow so?,C\n", "tasks.header"), ("a.jsonl", WRAPPED, "tasks.records")],
)
def test_a_file_that_can_be_read_without_the_setting_gets_a_warning(tmp_path, monkeypatch, name, content, setting):
    log = Mock()
    monkeypatch.setattr(json_files, "log", log)
    monkeypatch.setattr(tables, "log", log)
    assert len(read(tmp_path / name, content)) == 1
    assert setting in log.warning.call_args.kwargs["advice"]


def test_a_title_above_a_headerless_table_gets_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "log", Mock())
    read(tmp_path / "a.csv", "My quiz,,,,,\n" + QUIZ, header=False)
    assert tables.log.warning.call_args.args == ("first_row_looks_like_a_title",)


@seed(1)
@given(JINJA | TEXT)
def test_a_rows_text_is_never_run_as_a_template(tmp_path_factory, text):
    assert render(tmp_path_factory.getbasetemp(), "<{{ q }}|{{ q ~ '' }}>", {"q": text}) == f"<{text}|{text}>"


@seed(2)
@given(JINJA)
def test_any_template_renders_or_is_a_config_error(tmp_path_factory, template):
    with contextlib.suppress(rollmill.ConfigError):
        assert isinstance(render(tmp_path_factory.getbasetemp(), template or "x"), str)


@seed(3)
@given(st.lists(st.tuples(TEXT, TEXT, TEXT), min_size=1, max_size=5))
def test_any_headerless_table_comes_back_cell_for_cell(tmp_path_factory, cells):
    file = io.StringIO()
    csv.writer(file).writerows([("Why?", "a", "b"), *cells])
    rows = read(tmp_path_factory.getbasetemp() / "any.csv", file.getvalue(), header=False, encoding="utf-8")
    assert [tuple(row.values()) for row in rows[1:]] == cells


@seed(4)
@given(
    st.lists(st.fixed_dictionaries({"a": st.text()}), min_size=1),
    st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text() | st.lists(st.integers()),
    st.integers(1, 9),
)
def test_wrapped_json_reads_the_same_wherever_its_chunks_end(tmp_path_factory, rows, other, chunk):
    content = json.dumps({"before": other, "data": {"test": rows, "train": other}, "after": other})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_files, "_CHUNK_CHARACTERS", chunk)
        assert read(tmp_path_factory.getbasetemp() / "any.json", content, records="data.test") == rows
