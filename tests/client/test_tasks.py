import json
import re
import subprocess
import sys

import datasets
import pandas as pd
import pyarrow as pa
import pytest

from arbor.client.tasks.reading import read_tasks
from arbor.errors import InvalidInput

TASKS = [{"prompt": "café", "answer": "007"}, {"prompt": "b", "answer": "NA"}]
CSV = "prompt,answer\ncafé,007\nb,NA\n"
JSONL = "".join(json.dumps(task, ensure_ascii=False) + "\n" for task in TASKS)
CHAT = {"messages": [{"role": "user", "content": "hi"}]}


@pytest.fixture
def read(tmp_path):
    def save_and_read(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_tasks(tmp_path / name)

    return save_and_read


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", CSV),
        ("T.CSV", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("t.csv", CSV.replace("\n", "\r")),
        ("t.csv", "\n" + CSV.replace("\n", "\n\n")),
        ("t.csv", CSV.replace("\n", ",,\n") + ",,,\n"),
        ("t.csv", CSV.replace(",", ";")),
        ("t.csv", CSV.replace(",", "\t").encode("utf-16")),
        ("t.tsv", CSV.replace(",", "\t")),
        ("t.csv", "sep=:\n" + CSV.replace(",", ":")),
        ("t.csv", ' prompt , answer\ncafé, "007"\nb, NA'),
        ("t.csv", "prompt,answer\ncafé,007\n\ufeffprompt,answer\nb,NA\n"),
        ("t.csv", pd.DataFrame(TASKS).to_csv()),
        ("t.jsonl", JSONL),
        ("t.jsonl", "".join(f"\ufeff{line}\r\n\r\n" for line in JSONL.splitlines())),
        ("t.jsonl", JSONL.encode("utf-16")),
        ("t.jsonl", json.dumps(TASKS)),
        ("t.jsonl", "".join(json.dumps(task, indent=2) for task in TASKS)),
        ("t.json", JSONL),
        ("t.json", json.dumps(TASKS, indent=2)),
        ("t.json", json.dumps({"data": TASKS})),
        ("t.json", pd.DataFrame(TASKS, index=[10, 2]).to_json()),
        ("t.jsonl", pd.DataFrame(TASKS).to_json()),
        ("t.parquet", pd.DataFrame(TASKS, index=["x", "y"]).to_parquet()),
    ],
    ids=lambda value: ascii(value[:24]),
)
def test_a_file_as_people_save_it_gives_the_same_tasks(read, name, content):
    assert read(name, content) == TASKS


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("t.csv", 'q,a\r\n"x\r\n\r\n""y""",  z\r\n', [{"q": 'x\n\n"y"', "a": "  z"}]),
        ("t.csv", 'q\n"a, b"\nc; d\n', [{"q": "a, b"}, {"q": "c; d"}]),
        ("t.csv", "q\nFix: a; b\nFix: c; d\n", [{"q": "Fix: a; b"}, {"q": "Fix: c; d"}]),
        ("t.csv", "q;a\nx, y, z;1,5\n", [{"q": "x, y, z", "a": "1,5"}]),
        ("t.csv", "q,# of steps\na,1\n", [{"q": "a", "# of steps": "1"}]),
        ("t.tsv", "q\na, b\n", [{"q": "a, b"}]),
        ("t.csv", "q\n" + "x" * 200_000, [{"q": "x" * 200_000}]),
        ("t.jsonl", '{"q": "a\u2028b\x85"}\n{"q": 1}', [{"q": "a\u2028b\x85"}, {"q": 1}]),
        ("t.jsonl", json.dumps(CHAT), [CHAT]),
        ("t.jsonl", '"a"\n"b"\n', ["a", "b"]),
        ("t.json", '["a", 7]', ["a", 7]),
        ("t.parquet", pd.DataFrame([CHAT]).to_parquet(), [CHAT]),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_values_are_kept_as_they_were_written(read, name, content, expected):
    assert json.dumps(read(name, content)) == json.dumps(expected)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "", " has no tasks"),
        ("t.csv", "q,a\n", " has no tasks"),
        ("t.json", "[]", " has no tasks"),
        ("t.xlsx", "", ": the name of a file of tasks must end in"),
        ("t.csv", CSV.encode("cp1252"), ", line 2: it is not utf-8 text"),
        ("t.csv", "My tasks\n" + CSV, ", line 2: the cell 'answer' has no column name"),
        ("t.csv", "My tasks,\n" + CSV, ", line 2: the cell 'answer' has no column name"),
        ("t.csv", "My tasks\n" + CSV.replace(",", ";"), ", line 1: it looks like a title"),
        ("t.csv", "My tasks\n\nq\na\n", ", line 1: it looks like a title"),
        ("t.csv", "# Exported today\nq\na\n", ", line 1: it looks like a title"),
        ("t.csv", "2+2,4\n3+3,6\n", ", line 1: it looks like a title or a task"),
        ("t.csv", "q\nfirst, second\n", ", line 2: the cell ' second' has no column name"),
        ("t.csv", 'sep=,\nq,a\n"x\ny",1\nz\n', ", line 5: it has no cell for the column 'a'"),
        ("t.csv", "q,a, q\n1,2,3\n", ", line 1: more than one column is named 'q'"),
        ("t.csv", 'q,a\n"x,1\ny,2\n', ", line 2: its quotes do not pair up"),
        ("t.jsonl", JSONL + "{'q': 1}\n", ", line 3: it is not valid JSON"),
        ("t.jsonl", "007\n", ", line 1: it is not valid JSON"),
        ("t.json", "[1]\n[2]\n", ": more follows its array"),
        ("t.json", json.dumps({"train": TASKS, "test": TASKS}), ": it holds one object"),
        ("t.jsonl", pd.DataFrame(TASKS).to_json(orient="split"), ": it holds one object"),
        ("t.jsonl", pd.DataFrame(TASKS).to_json(orient="index"), ": it holds one object"),
        ("t.parquet", CSV, ": it is not a valid Parquet file"),
    ],
)
def test_a_refusal_names_the_file_the_line_and_the_cause(read, name, content, message):
    with pytest.raises(InvalidInput, match=re.escape(name + message)):
        read(name, content)


def test_a_path_may_start_at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(InvalidInput, match=r"t\.csv: it cannot be read \(No such file"):
        read_tasks("~/t.csv")
    (tmp_path / "t.csv").write_bytes(CSV.encode())
    assert read_tasks("~/t.csv") == TASKS


def test_collections_frames_and_datasets_become_lists():
    assert read_tasks(number for number in range(3)) == [0, 1, 2]
    assert read_tasks(pd.DataFrame(TASKS)) == TASKS
    assert read_tasks(datasets.Dataset.from_list(TASKS)) == TASKS


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([], "the list has no tasks"),
        (pd.DataFrame(columns=["q"]), "the DataFrame has no tasks"),
        (pd.DataFrame([[1, 2]], columns=["q", "q"]), "more than one column is named 'q'"),
        (datasets.Dataset.from_list([]), "the Dataset has no tasks"),
        (datasets.DatasetDict(), "pass one split"),
        (datasets.Dataset.from_list(TASKS).to_iterable_dataset(), "without streaming=True"),
        (pa.Table.from_pylist(TASKS), "to_pylist"),
        ({"q": ["a"]}, "pass a list of tasks"),
        (None, "pass a list of tasks"),
    ],
)
def test_other_sources_are_refused_with_what_to_pass(source, message):
    with pytest.raises(InvalidInput, match=message):
        read_tasks(source)


def test_parquet_without_pyarrow_says_to_install_it(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(InvalidInput, match="pip install pyarrow"):
        read("t.parquet", b"")


def test_importing_the_reader_loads_no_table_library():
    code = "import sys, arbor.client.tasks.reading; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"datasets", "pandas", "pyarrow"} & set(modules)
