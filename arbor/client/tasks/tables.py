"""The rows of a dataset, a frame or a Parquet file, as they were before the table's types changed them."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from arbor.errors import InvalidInput
from arbor.protocol.padding import remove_padding

TableRow = dict[str, Any]
# Matches the names of the columns in which pandas saves its row numbers.
_ROW_NUMBERS = re.compile(r"__index_level_\d+__|Unnamed: 0")


def rows_of_dataset(dataset: Any) -> list[TableRow]:
    for name, feature in dataset.features.items():
        if "timestamp[s]" in repr(feature):
            raise InvalidInput(
                f"the dataset's column {name!r} has timestamps, into which `datasets` turns text such as "
                "2024-01-31 when it reads JSON; pass the file's path instead, or cast or remove the column"
            )
    if dataset.format["type"] not in (None, "custom"):
        dataset = dataset.with_format(None, columns=dataset.format["columns"])
    # Arrow adds no nulls to a column of the type Json, so every null in such a column is meant.
    unpadded = {name for name, feature in dataset.features.items() if "Json" in repr(feature)}
    columns = dataset[:]
    for name in unpadded & columns.keys():
        if any(isinstance(cell, int | float) for cell in columns[name]):
            raise InvalidInput(
                f'the dataset\'s column {name!r} mixes types, and `datasets` then reads text such as "007" '
                "as a number; pass the file's path instead"
            )
    return _rows("the dataset", columns, "dataset.to_list()", unpadded)


def rows_of_frame(frame: Any) -> list[TableRow]:
    if named := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(named)
    columns = {name: _cells_of(frame[name]) for name in frame.columns}
    return _rows("the frame", columns, 'frame.to_dict("records")')


def rows_of_parquet(path: Path) -> list[TableRow]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise InvalidInput(f"{path}: reading Parquet needs pyarrow; run `pip install pyarrow`") from None
    try:
        with path.open("rb") as file:
            table = pyarrow.parquet.ParquetFile(file).read()
    except pyarrow.ArrowException as error:
        raise InvalidInput(f"{path}: it is not a valid Parquet file ({error})") from None
    return _rows(
        str(path), table.to_pydict(maps_as_pydicts="strict"), "pyarrow.parquet.read_table(path).to_pylist()"
    )


def _cells_of(column: Any) -> list[Any]:
    """A column's cells, undoing pandas' NaN for a missing cell and its floats for integers beside a NaN."""
    is_missing = column.isna().tolist()
    cells = [
        None if missing else _without_numpy(cell)
        for cell, missing in zip(column.tolist(), is_missing, strict=True)
    ]
    if any(is_missing) and all(
        cell is None or (isinstance(cell, float) and cell.is_integer()) for cell in cells
    ):
        return [None if cell is None else int(cell) for cell in cells]
    return cells


def _without_numpy(value: Any) -> Any:
    """Copy a value, with Python's lists and numbers in place of numpy's."""
    if type(value).__module__ == "numpy":
        value = value.tolist()
    if type(value) is dict:
        return {key: _without_numpy(each) for key, each in value.items()}
    return list(map(_without_numpy, value)) if type(value) is list else value


def _rows(
    source: str, columns: dict[str, list[Any]], way_out: str, unpadded: Collection[str] = ()
) -> list[TableRow]:
    """Turn columns into rows. Ambiguous nulls outside `unpadded` columns raise, suggesting `way_out`."""
    columns = {name: cells for name, cells in columns.items() if not _ROW_NUMBERS.fullmatch(str(name))}
    for name, cells in columns.items():
        remove_padding(cells)
        if name not in unpadded and (path := next(_doubtful_nulls(cells, str(name)), None)):
            raise InvalidInput(
                f"{source}: {path} is null in some rows, and a table cannot say whether those had a null "
                "or lacked that key. Read the rows from a JSON Lines file, or keep the nulls by passing "
                f"{way_out}"
            )
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def _doubtful_nulls(values: list[Any], path: str) -> Iterator[str]:
    """Yield the path of each nested key that is null in only some rows, which may just have lacked it."""
    if items := [item for value in values if isinstance(value, list) for item in value]:
        yield from _doubtful_nulls(items, path)
    objects = [value for value in values if isinstance(value, dict)]
    by_key = defaultdict[str, list[Any]](list)
    for each in objects:
        for key, value in each.items():
            by_key[key].append(value)
    for key, found in by_key.items():
        nulls = sum(value is None for value in found)
        # A message's content means the same whether it is null or missing.
        if 0 < nulls < len(found) and not (key == "content" and "role" in by_key):
            yield f"{path}.{key}"
        yield from _doubtful_nulls(found, f"{path}.{key}")
