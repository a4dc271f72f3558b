"""The same rows train the same, whatever a table's types have added to them."""

import json

import datasets
import pandas as pd
import pytest

from arbor.api.fine_tuning.lines import read_lines
from arbor.client.rollouts.prompts import with_prompts
from arbor.client.tasks.reading import read_tasks
from arbor.errors import InvalidInput


def tool(name, argument):
    parameters = {"type": "object", "properties": {argument: {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def calling(name, **arguments):
    call = {"id": "1", "type": "function", "function": {"name": name, "arguments": arguments}}
    return [
        {"role": "user", "content": "Go."},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "Done.", "tool_call_id": "1"},
    ]


ROWS = [
    {"prompt": calling("find", city="Oslo"), "tools": [tool("find", "city")], "answer": 4, "cases": [1, 2]},
    {"prompt": calling("add", sum="1+1"), "tools": [tool("add", "sum")], "cases": [3]},
]


def saved(save, path):
    save(path)
    return path


def as_dataset(rows):
    return datasets.Dataset.from_list(rows)


FORMS = {
    "dataset": lambda rows, folder: as_dataset(rows),
    "numpy dataset": lambda rows, folder: as_dataset(rows).with_format("numpy"),
    "frame": lambda rows, folder: pd.DataFrame(rows),
    "a dataset's frame": lambda rows, folder: as_dataset(rows).to_pandas(),
    "a dataset's lines": lambda rows, folder: saved(as_dataset(rows).to_json, folder / "rows.jsonl"),
    "a dataset's Parquet": lambda rows, folder: saved(as_dataset(rows).to_parquet, folder / "rows.parquet"),
    "a filtered frame's Parquet": lambda rows, folder: saved(
        pd.DataFrame(rows, index=[7, 3], dtype=object).to_parquet, folder / "rows.parquet"
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_rows_with_the_same_types(tmp_path, form):
    found = with_prompts(read_tasks(FORMS[form](ROWS, tmp_path)))
    assert json.dumps(found, sort_keys=True) == json.dumps(with_prompts(ROWS), sort_keys=True)


@pytest.mark.parametrize("write", [repr, json.dumps])
def test_messages_that_a_csv_file_holds_as_text_are_messages(tmp_path, write):
    pd.DataFrame({"prompt": [write(calling("find", city="O'slo"))]}).to_csv(
        file := tmp_path / "t.csv", index=False
    )
    assert with_prompts(read_tasks(file)) == [{"prompt": calling("find", city="O'slo")}]


def test_a_null_that_may_be_padding_or_meant_is_refused_by_its_path():
    rows = [{"prompt": "a", "answer": {"x": 1}}, {"prompt": "b", "answer": {"y": 2}}]
    with pytest.raises(InvalidInput, match=r"answer\.x is null in some rows.*dataset\.to_list\(\)"):
        read_tasks(as_dataset(rows))
    assert read_tasks(pd.DataFrame(rows)) == rows


def test_a_default_of_null_stays_in_a_tools_schema(tmp_path):
    (rows := json.loads(json.dumps(ROWS)))[0]["tools"][0]["function"]["parameters"]["properties"]["city"][
        "default"
    ] = None
    (file := tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert read_tasks(file) == rows


@pytest.mark.skipif(not hasattr(datasets, "Json"), reason="older releases refuse such a file themselves")
def test_text_that_a_dataset_may_have_made_a_number_of_is_refused(tmp_path):
    (file := tmp_path / "t.jsonl").write_text('{"answer": "007"}\n{"answer": 5}\n')
    with pytest.raises(InvalidInput, match="'answer' mixes types"):
        read_tasks(datasets.Dataset.from_json(str(file), cache_dir=str(tmp_path)))


def test_dates_that_a_dataset_has_made_of_text_are_refused(tmp_path):
    (file := tmp_path / "t.jsonl").write_text('{"prompt": "When?", "answer": "2024-01-31"}\n')
    with pytest.raises(InvalidInput, match="'answer' has timestamps"):
        read_tasks(datasets.Dataset.from_json(str(file), cache_dir=str(tmp_path)))


def test_a_fine_tuning_file_that_a_dataset_wrote_has_the_same_examples(tmp_path):
    done = {"role": "assistant", "content": "There."}
    rows = [{"messages": [*row["prompt"], done], "tools": row["tools"]} for row in ROWS]
    padded = saved(as_dataset(rows).to_json, tmp_path / "rows.jsonl").read_bytes()
    assert b"null" in padded
    assert list(read_lines("f", padded)) == list(read_lines("f", "\n".join(map(json.dumps, rows)).encode()))
