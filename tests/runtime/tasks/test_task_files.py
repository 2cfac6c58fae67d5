import csv
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import rollmill
from rollmill.runtime.config.loading import load_config
from rollmill.runtime.dataset.codecs import Strings
from rollmill.runtime.dataset.json_values import Unstorable
from rollmill.runtime.inputs import text
from rollmill.runtime.tasks import json_files
from rollmill.runtime.tasks.rows import open_tasks

ROWS = [
    {"id": "007", "prompt": 'Café, "two"\nlines; here', "answer": "1,50"},
    {"id": "8", "prompt": "b", "answer": "no"},
]
CLEAN = 'id,prompt,answer\n007,"Café, ""two""\nlines; here","1,50"\n8,b,no\n'
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
JAPANESE = "id,prompt\n1,日本の首都はどこですか。\n"
BOMB = "- a0: &a0 [x, x]\n" + "".join(f"  a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


def read(path, content=None, **keys):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    config = load_config(
        {"environment": "guessing", "policy": "random", "tasks": {"path": path, **keys}, "output": "x"}
    )
    return list(map(json.loads, open_tasks(config).rows()))


def parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *(("a.csv", CLEAN.encode(encoding)) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252")),
        ("a.csv", CLEAN.replace("\n", "\r\n")),
        (
            "a.CSV",
            'sep=;\nID; Prompt ;ANSWER\n007;"Café, ""two""\nlines; here";1,50\n;;\n\n8;b;no'.replace("; P", ";P"),
        ),
        ("a.csv", "My prompts, 2026\nPrompt\n\n" + CLEAN),
        ("a.csv", ',id,prompt,answer,\n0,007,"Café, ""two""\nlines; here","1,50",\n1,8,b,no,\n'),
        ("a.csv", CLEAN.replace("8,b", "\ufeffid,prompt,answer\n8,b")),
        ("a.tsv", 'id\tprompt\tanswer\n007\t"Café, ""two""\nlines; here"\t1,50\n8\tb\tno\n'),
        ("a.csv.gz", gzip.compress(CLEAN.encode())),
        ("a.jsonl.gz", gzip.compress(LINES.encode("utf-16"))),
        ("a.jsonl", LINES.replace('"prompt"', '"Prompt"')),
        ("a.json", LINES),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.yaml", yaml.safe_dump(ROWS).replace("'007'", "007").replace("'no'", "no")),
        ("a.yml", yaml.safe_dump_all(ROWS)),
        ("a.parquet", parquet(ROWS)),
        ("a.parquet.gz", gzip.compress(parquet(ROWS))),
    ],
    ids=lambda value: value if value[:2] == "a." else "",
)
def test_a_file_as_it_is_really_saved_reads_as_a_clean_one(tmp_path, name, content):
    assert read(tmp_path / name, content) == ROWS


def test_a_repeated_header_whose_first_name_has_a_space_is_no_task(tmp_path):
    rows = read(tmp_path / "a.csv", "Task Name,Prompt\na,b\n" * 2)
    assert rows == [{"task_name": "a", "prompt": "b"}] * 2


@pytest.mark.parametrize("answer", ["0.00001", "3.14159265358979323846", "12345678901234567890.0", "-0", "2.5", "7"])
def test_a_number_in_yaml_is_expected_as_it_was_typed(tmp_path, answer):
    (row,) = read(tmp_path / "a.yaml", f"- answer: {answer}")
    assert str(row["answer"]) == answer


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CLEAN + "8,c,d\n", 'line 5: the id "8" is already used on line 4'),
        ("a.csv", CLEAN + "9,torn", "line 5: there are 2 cells, but the header names 3"),
        ("a.csv", CLEAN + "9,a,b,c\n", "line 5: there are 4 cells.*put quotes"),
        ("a.csv", CLEAN + '9,"open,a\n10,b,c\n', "line 5: a quote is not closed"),
        ("a.csv", "id,Prompt,prompt\n1,a,b\n", 'line 1: the column "prompt" appears twice'),
        ("a.csv", CLEAN.encode() + b"9,\xe9,a\n", "line 5: this is not UTF-8"),
        ("a.csv", CLEAN.encode("cp1252") + "9,é,a\n".encode(), "line 2: this is not UTF-8"),
        ("a.csv", CLEAN + "9,\0\0\0,a\n", "line 5: this is not UTF-8.*a NUL character"),
        ("a.csv", CLEAN + '9,"a"b,c\n', "line 5: a quote inside a cell must be doubled"),
        ("a.csv", JAPANESE.encode("shift_jis"), "line 2: this is not UTF-8.*set tasks.encoding"),
        ("a.yaml", "- prompt: é\n".encode() + b"- prompt: \xe9\n", "line 2: this is not UTF-8"),
        ("a.yaml", "- id: 1\n\tprompt: a\n", "line 2: a tab cannot be used here"),
        ("a.csv", "id,prompt\n", "holds no tasks"),
        ("a.csv.gz", gzip.compress(CLEAN.encode())[:-12], "cut short"),
        ("a.json", '[{"id": 1},\n{"id": 2}', "line 2: the list is not closed"),
        ("a.json", '[{"id": 1},\n{"id": }]', "line 2: Expecting value"),
        ("a.json", '{"data": [{"id": 1}]}', "must be a list of tasks"),
        ("a.jsonl", '{"a": ' + "[" * 101 + "]" * 101 + "}", "line 1: it is nested more than 100"),
        ("a.json", "[" * 100_000, "line 1: it is nested more than 100"),
        ("a.yaml", BOMB, "larger than 64 MiB"),
        ("a.yaml", "- id: 1\n- id: 2\n  id: 3\n", 'line 3: the key "id" appears twice'),
        ("a.parquet", parquet([{"id": 1}, {"id": 1}]), 'row 2: the id "1" is already used on row 1'),
        ("a.parquet", parquet(ROWS)[:-9], "not a whole Parquet file"),
        ("a.xlsx", "PK", "save it as CSV"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_wrong_file_is_refused_with_its_place_and_cause(tmp_path, name, content, message):
    with pytest.raises(rollmill.ConfigError, match=f"{name}.*{message}"):
        read(tmp_path / name, content)


@pytest.mark.parametrize(
    ("encoding", "prompt"),
    [("cp1251", "Сколько?"), ("Shift-JIS", "日本の首都は表"), ("utf-8", "é"), ("utf-16-le", "é"), ("latin-1", "Ã©")],
)
@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("a.csv", "prompt\n%s\n"),
        ("a.jsonl", '{"prompt": "%s"}\n'),
        ("a.jsonl", '[{"prompt": "%s"}]'),
        ("a.json", '[{"prompt": "%s"}]'),
        ("a.yaml", "- prompt: %s\n"),
    ],
)
def test_tasks_encoding_names_the_codec(tmp_path, name, template, encoding, prompt):
    byte_order_mark = "\ufeff" if encoding.startswith("utf") else ""
    content = (byte_order_mark + template % prompt).encode(encoding)
    assert read(tmp_path / name, content, encoding=encoding) == [{"prompt": prompt}]


@pytest.mark.parametrize(
    ("name", "content", "encoding", "message"),
    [
        ("a.csv", CLEAN, "klingon", 'tasks.encoding must name a text encoding.*not "klingon"'),
        ("a.csv", CLEAN, "base64", "must name a text encoding"),
        ("a.csv", CLEAN, "", "must name a text encoding"),
        ("a.csv", CLEAN, "ascii", "line 2: this is not ascii text, as tasks.encoding says"),
        ("a.csv", CLEAN.encode("utf-16-le"), "utf-16", "not valid utf-16"),
        ("a.parquet", parquet(ROWS), "utf-8", "tasks.encoding is for a text file, and this is a Parquet file"),
        ("", None, "utf-8", "tasks.encoding is for a text file, and this is a Hugging Face dataset"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_wrong_tasks_encoding_is_refused(tmp_path, name, content, encoding, message):
    with pytest.raises(rollmill.ConfigError, match=message):
        read(tmp_path / name, content, encoding=encoding)


@pytest.mark.parametrize("prompt", ["20°", "€5", "“a”", "2×3", "çà"])
def test_windows_1252_with_few_words_is_not_taken_for_another_code_page(tmp_path, prompt):
    assert read(tmp_path / "a.csv", f"prompt\n{prompt}\n".encode("cp1252")) == [{"prompt": prompt}]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_decides_the_encoding_however_late_it_comes(tmp_path, encoding):
    content = "prompt\n" + ("a" * 2**16 + "\n") * 64 + "One café, please.\n"
    rows = read(tmp_path / "a.tsv.gz", gzip.compress(content.encode(encoding)))
    assert rows[-1] == {"prompt": "One café, please."}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32"])
def test_the_sample_may_end_inside_any_character(tmp_path, monkeypatch, encoding):
    prompt = "é日😀" * 50
    for chunk_bytes in range(16, 48):
        monkeypatch.setattr(text, "_CHUNK_BYTES", chunk_bytes)
        assert read(tmp_path / "a.csv", f"prompt\n{prompt}\n".encode(encoding)) == [{"prompt": prompt}]


def test_a_bad_byte_beyond_the_sample_is_refused_with_its_line(tmp_path):
    content = ("prompt\n" + ("é" * 2**15 + "\n") * 64).encode() + b"\xe9\n"
    with pytest.raises(rollmill.ConfigError, match="line 66: this is not UTF-8"):
        read(tmp_path / "a.csv", content)


def test_columns_a_limit_and_a_shuffle(tmp_path):
    path, columns = tmp_path / "a.csv", {"prompt": "My Question"}
    rows = read(
        path, "Title\nMY QUESTION,Prompt\n" + "".join(f"q{n},old\n" for n in range(50)), columns=columns, shuffle=3
    )
    assert rows != sorted(rows, key=lambda row: row["id"]) and rows != read(path, columns=columns, shuffle=4)
    assert sorted(rows, key=lambda row: row["id"]) == [
        {"prompt": f"q{n}", "original_prompt": "old", "id": n} for n in range(50)
    ]
    assert read(path, columns=columns, shuffle=3, limit=5) == rows[:5] and len(read(path, limit=2)) == 2
    with pytest.raises(
        rollmill.ConfigError, match='line 3: there is no column "Query" for the prompt; there are: my_q'
    ):
        read(path, columns={"prompt": "Query"})
    assert read(path, "prompt\nOne, two\nThree; four, five\n") == [
        {"prompt": "One, two"},
        {"prompt": "Three; four, five"},
    ]


def test_a_cell_that_says_answer_is_no_header_and_yaml_answers_stay_as_typed(tmp_path):
    assert [row["word"] for row in read(tmp_path / "a.csv", "word,synonym\nbig,large\nreply,answer\n")] == [
        "big",
        "reply",
    ]
    rows = read(tmp_path / "a.yaml", "- {Solution: 3.10}\n- {Solution: [1e3, 2, 2.5]}", columns={"answer": "solution"})
    assert rows == [{"answer": "3.10"}, {"answer": ["1e3", 2, 2.5]}]
    with pytest.raises(rollmill.ConfigError, match="this is one file"):
        read(tmp_path / "a.csv", split="test")


def test_a_hugging_face_folder_or_name(tmp_path):
    import datasets

    splits = {name: datasets.Dataset.from_list(rows) for name, rows in (("train", ROWS[:1]), ("test", ROWS))}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    assert read(tmp_path / "saved", split="test") == ROWS
    with pytest.raises(rollmill.ConfigError, match="Known: test, train"):
        read(tmp_path / "saved")
    (tmp_path / "repository").mkdir()
    (tmp_path / "repository" / "train.jsonl").write_text(LINES)
    assert read(None, dataset=str(tmp_path / "repository")) == ROWS  # by `load_dataset`, as a hub's name is


CELLS = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\r\ufeff")).filter(str.strip)


@given(
    st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=5),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-16"]),
)
def test_any_table_comes_back_cell_for_cell(tmp_path_factory, cells, separator, encoding):
    csv.writer(file := io.StringIO(), delimiter=separator).writerows([("prompt", "answer"), *cells])
    rows = read(tmp_path_factory.getbasetemp() / "any.csv", file.getvalue().encode(encoding))
    assert rows == [
        {"prompt": prompt, "answer": answer} for prompt, answer in cells if (prompt, answer) != ("prompt", "answer")
    ]


@given(
    st.lists(st.fixed_dictionaries({"a": st.text() | st.integers() | st.lists(st.booleans())}), min_size=1),
    st.integers(1, 9),
)
def test_a_json_list_reads_the_same_wherever_its_chunks_end(tmp_path_factory, rows, chunk):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_files, "_CHUNK_CHARACTERS", chunk)
        assert read(tmp_path_factory.getbasetemp() / "any.json", json.dumps(rows, indent=chunk % 2 or None)) == rows


def test_a_bare_no_is_read_by_its_settings_type_or_refused(tmp_path):
    def bound(environment):
        (path := tmp_path / "run.yaml").write_text(f"policy: random\nenvironment: {environment}\noutput: no\n")
        spec = load_config(path).environment.spec(rollmill.ENVIRONMENTS, tmp_path)
        return spec.bind(spec.load())

    assert bound("{type: cli, safe_mode: no, max_output: 1e3}") == {"safe_mode": False, "max_output": 1000}
    assert bound("{type: gymnasium, id: no, a: 007, b: 1:30}") == {"id": "no", "a": "007", "b": "1:30"}
    with pytest.raises(rollmill.ConfigError, match=r'run.yaml, line 2: no could be a word or a switch; write "no"'):
        bound("{type: gymnasium, id: FrozenLake-v1, is_slippery: no}")
    with pytest.raises(rollmill.ConfigError, match="nested more than 100"):
        bound("[" * 500 + "]" * 500)


def test_an_observation_that_is_nested_too_deep_is_refused():
    assert Strings().encode(json.loads("[" * 100 + "]" * 100), set())[0] == "json"
    with pytest.raises(Unstorable, match="nested more than 100"):
        Strings().encode(json.loads("[" * 101 + "]" * 101), set())
