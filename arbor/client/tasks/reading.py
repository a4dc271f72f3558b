"""Reading the user's tasks from a collection, a table or a file."""

import csv
import io
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from arbor.client.tasks.tables import rows_of_dataset, rows_of_frame, rows_of_parquet
from arbor.errors import InvalidInput
from arbor.protocol.padding import remove_padding
from arbor.protocol.user_files import decode_text, json_values

_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_WRAPPER_KEYS = {"data", "tasks", "examples", "rows", "records", "items"}
_DELIMITERS = "\t;,|"
# Advice for the classes whose iteration gives keys, columns or an endless stream instead of tasks.
_ADVICE = {
    "datasets.DatasetDict": 'pass one split, such as dataset["train"]',
    "datasets.IterableDataset": "load it without streaming=True, or pass list(dataset.take(1000))",
    "polars.DataFrame": "pass frame.to_dicts()",
    "pyarrow.Table": "pass table.to_pylist()",
}


def read_tasks(source: Any) -> Sequence[Any]:
    """Read tasks from a finite iterable, a `datasets.Dataset`, a pandas DataFrame or the path of a file.

    A file is JSONL, JSON, CSV, TSV or Parquet. CSV and TSV cells stay text, so that 007 does not become 7.
    """
    # The source's classes are compared by name, so that their libraries need not be imported.
    classes = [f"{cls.__module__.partition('.')[0]}.{cls.__name__}" for cls in type(source).__mro__]
    name = f"the {type(source).__name__}"
    for cls in classes:
        if cls in _ADVICE:
            raise InvalidInput(f"tasks cannot be read from {name}; {_ADVICE[cls]}")
    tasks: Sequence[Any]
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        tasks = _read_file(Path(source).expanduser())
    elif "datasets.Dataset" in classes:
        tasks = rows_of_dataset(source)
    elif "pandas.DataFrame" in classes:
        _check_unique(name, list(source.columns))
        tasks = rows_of_frame(source)
    elif isinstance(source, Iterable) and not isinstance(source, Mapping | bytes):
        tasks = list(source)
    else:
        raise InvalidInput(f"tasks cannot be read from {name}; pass a list of tasks or the path of a file")
    if not tasks:
        raise InvalidInput(f"{name} has no tasks")
    return tasks


def _read_file(path: Path) -> list[Any]:
    if (suffix := path.suffix.lower()) not in _SUFFIXES:
        raise InvalidInput(f"{path}: the name of a file of tasks must end in one of {', '.join(_SUFFIXES)}")
    try:
        if suffix == ".parquet":
            return rows_of_parquet(path)
        text = decode_text(str(path), path.read_bytes())
    except OSError as error:
        raise InvalidInput(f"{path}: it cannot be read ({error.strerror or error})") from None
    if suffix in (".csv", ".tsv"):
        return _read_csv(path, text)
    tasks = _read_json(path, text)
    remove_padding(tasks)
    return tasks


def _read_json(path: Path, text: str) -> list[Any]:
    values = [value for _, value in json_values(str(path), text)]
    json_lines = path.suffix.lower() != ".json"
    match values:
        case [list(tasks)]:
            return tasks
        case [dict(fields)]:
            return _tasks_in_object(path, fields, json_lines)
        case [list(), *_] if not json_lines:
            raise InvalidInput(f"{path}: more follows its array; make one array, or name the file .jsonl")
    return values


def _tasks_in_object(path: Path, fields: dict[str, Any], json_lines: bool) -> list[Any]:
    """The tasks in a file's only JSON object, which is a wrapper, a table by columns or a single task."""
    values = list(fields.values())
    wrapped = [value for key, value in fields.items() if key in _WRAPPER_KEYS and isinstance(value, list)]
    if wrapped and len(fields) == 1:
        return wrapped[0]
    same_keys = all(isinstance(value, dict) and value.keys() == values[0].keys() for value in values)
    # By default, pandas' to_json writes each column as an object whose keys are row numbers.
    if values and same_keys and all(row.isdigit() for row in values[0]):
        return [{name: column[row] for name, column in fields.items()} for row in values[0]]
    if json_lines and not wrapped and not same_keys:
        return [fields]
    raise InvalidInput(
        f"{path}: it holds one object, with the keys {list(fields)[:10]}, which may be one task or many; "
        'save the tasks as an array, [{...}, {...}] (in pandas, orient="records")'
    )


def _read_csv(path: Path, text: str) -> list[Any]:
    # Excel names the delimiter in a first line such as `sep=;`.
    if declared := re.match(r'"?sep=(.)"?\1*\n', text, re.I):
        text = text[declared.end() - 1 :]
    header = re.sub(r'"[^"]*"', "name", text.lstrip(" \n")).partition("\n")[0]
    default = "\t" if path.suffix.lower() == ".tsv" else ","
    delimiter = declared[1] if declared else max(default + _DELIMITERS, key=header.count)
    # Spaces that start a cell may be indentation, so they are dropped only if the header has such spaces too.
    rows = list(_csv_rows(path, text, delimiter, padded=f"{delimiter} " in header))
    return _tasks_in_rows(path, rows, delimiter) if rows else []


def _tasks_in_rows(path: Path, rows: list[tuple[int, list[str]]], delimiter: str) -> list[Any]:
    (first, cells), *body = rows
    names = [cell.strip() for cell in cells]
    columns = {name: index for index, name in enumerate(names) if name}
    _check_unique(f"{path}, line {first}", [name for name in names if name])
    fix = f"Line {first} must name every column, with no title above the names"
    if _header_is_missing(rows):
        raise InvalidInput(f"{path}, line {first}: it looks like a title or a task, not a header. {fix}")
    tasks = []
    for line, row in body:
        # A file that was joined from several repeats its header.
        if len(columns) > 1 and [cell.strip() for cell in row] == names:
            continue
        filled = {index for index, cell in enumerate(row) if cell.strip()}
        if not names[0] and row[0].isdigit():  # pandas and R write row numbers in an unnamed first column.
            filled.remove(0)
        if unnamed := filled - set(columns.values()):
            raise InvalidInput(
                f"{path}, line {line}: the cell {row[min(unnamed)][:40]!r} has no column name. "
                f"{fix}, and text that holds {delimiter!r} must be in double quotes"
            )
        if missing := [name for name, index in columns.items() if index >= len(row)]:
            raise InvalidInput(f"{path}, line {line}: it has no cell for the column {missing[0]!r}")
        tasks.append({name: row[index] for name, index in columns.items()})
    return tasks


def _header_is_missing(rows: list[tuple[int, list[str]]]) -> bool:
    """Whether the first row looks like a title or a task, which would otherwise pass for the header."""
    (first, names), *body = rows
    if names[0].startswith(("# ", "```")) or any(re.fullmatch(r"-?[\d.]+", name.strip()) for name in names):
        return True
    if len(body) < 2 or any(name.strip() for name in names[1:]):
        return False
    # In a one-column file, the first row is a title if a blank line or a delimited header row follows it.
    set_apart = body[0][0] > first + 1 and body[1][0] == body[0][0] + 1
    return set_apart or bool(re.fullmatch(r"[\w ]+([\t;|][\w ]+)+", body[0][1][0]))


def _csv_rows(path: Path, text: str, delimiter: str, padded: bool) -> Iterator[tuple[int, list[str]]]:
    """Yield each row that is not blank, with the number of the line on which it starts."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=padded, strict=True)
    line = 1
    try:
        for row in reader:
            if any(cell.strip() for cell in row):
                yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise InvalidInput(
            f'{path}, line {line}: its quotes do not pair up ({error}); within a quoted cell, write " as ""'
        ) from None


def _check_unique(place: str, names: list[Any]) -> None:
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InvalidInput(f"{place}: more than one column is named {repeated[0]!r}")
