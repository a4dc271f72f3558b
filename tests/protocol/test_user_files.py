"""The client's tasks and the server's training files are decoded alike."""

import json

import pytest

from arbor.api.fine_tuning.lines import read_lines
from arbor.client.tasks.reading import read_tasks
from arbor.errors import InvalidInput

LINE = json.dumps({"text": "café"}, ensure_ascii=False)
INDENTED = json.dumps({"text": "café"}, indent=2)


@pytest.mark.parametrize(
    "content",
    [f"{INDENTED}\n{INDENTED}", LINE + LINE, f"{LINE}\xa0\r{LINE}", f"[{LINE},\n\ufeff{LINE}]"],
    ids=["indented", "no-line-break", "odd-spaces", "array"],
)
def test_both_readers_take_the_same_files(tmp_path, content):
    (file := tmp_path / "t.jsonl").write_bytes(content.encode())
    assert read_tasks(file) == [{"text": "café"}] * 2
    assert [line.turns for line in read_lines(file.name, content.encode())] == [[("", "café")]] * 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"{LINE}\n".encode("cp1252"), "line 1: it is not utf-8 text"),
        (f"{INDENTED}\n\n{LINE},\n".encode(), r"line 5: it is not valid JSON \(Extra data at column 17\)"),
        (f"{LINE}\n{LINE[:-1]}\n{LINE}".encode(), "line 2: it is not valid JSON .* at line 3, column 1"),
        (f"[\n{LINE}\n{LINE}]".encode(), "line 3: it is not valid JSON .* at column 1"),
        (f"{LINE}\n{'[' * 100_000}".encode(), "line 2: it cannot be read"),
        (f"{LINE}\n{'1' * 5000}".encode(), "line 2: it cannot be read"),
    ],
    ids=["encoding", "comma", "cut-off", "array", "deep", "long-number"],
)
def test_both_readers_refuse_a_file_in_the_same_words(tmp_path, content, message):
    (file := tmp_path / "t.jsonl").write_bytes(content)
    with pytest.raises(InvalidInput, match=message) as of_tasks:
        read_tasks(file)
    with pytest.raises(InvalidInput) as of_training:
        list(read_lines(str(file), content))
    assert str(of_tasks.value) == str(of_training.value)
