"""Decoding users' files: files of tasks, logs and training files are read alike."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from arbor.errors import InvalidInput
from arbor.protocol.padding import remove_padding

_NOT_SPACE = re.compile(r"\S")
# A JSON value must end its line or precede an object or array. Otherwise 007 would be read as three numbers.
_AFTER_VALUE = re.compile(r"[^\S\n]*(?:$|[{\[])", re.MULTILINE)


def decode_text(name: str, content: bytes) -> str:
    """Decode a UTF-8 or UTF-16 file, with every line ending as a line feed. Errors call the file `name`."""
    try:
        text = io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).read()
    except UnicodeDecodeError as error:
        line = len((error.object[: error.start] + b".").splitlines())
        raise InvalidInput(
            f"{name}, line {line}: it is not {error.encoding} text; save it as UTF-8"
        ) from None
    # A file that was joined from several has a byte order mark where each of them began.
    return text.replace("\n\ufeff", "\n")


def json_objects(name: str, content: bytes) -> Iterable[tuple[str, dict[str, Any]]]:
    """The objects in a file of JSON lines or of one array, each with its place for error messages.

    They lack the nulls that an Arrow export writes for missing keys. Telling those from intended nulls needs
    all objects in memory, so only a file with no null is read lazily.
    """
    if "null" not in (text := decode_text(name, content)):
        return _placed_objects(name, text)
    objects = list(_placed_objects(name, text))
    # Removing padding overflows on a line that nests too deeply. That line is refused later, by its number.
    with suppress(RecursionError):
        remove_padding([fields for _, fields in objects])
    return objects


def _placed_objects(name: str, text: str) -> Iterator[tuple[str, dict[str, Any]]]:
    unit = "line"
    values: Iterable[tuple[int, Any]] = json_values(name, text)
    if re.match(r"\s*\[", text):
        values = list(values)
        if len(values) == 1:
            unit, values = "item", enumerate(values[0][1], start=1)
    for number, value in values:
        place = f"{name}, {unit} {number}"
        if not isinstance(value, dict):
            raise InvalidInput(
                f"{place}: it is not a JSON object. "
                "Each line must be one whole object, or the file one array of objects"
            )
        yield place, value


def json_values(name: str, text: str) -> Iterator[tuple[int, Any]]:
    """Yield each top-level JSON value with the number of its first line. A value may span several lines."""
    decoder = json.JSONDecoder()
    line, start, end = 1, 0, 0
    while found := _NOT_SPACE.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = decoder.raw_decode(text, start)
            if not _AFTER_VALUE.match(text, end):
                raise json.JSONDecodeError("Extra data", text, end)
        except json.JSONDecodeError as error:
            # Report the value's first line, which may be cut off, but the exact line for a (long) array.
            raise _syntax_error(name, error.lineno if found[0] == "[" else line, error) from None
        except (ValueError, RecursionError) as error:
            raise InvalidInput(f"{name}, line {line}: it cannot be read ({error})") from None
        yield line, value


def _syntax_error(name: str, line: int, error: json.JSONDecodeError) -> InvalidInput:
    position = (
        f"column {error.colno}" if error.lineno == line else f"line {error.lineno}, column {error.colno}"
    )
    return InvalidInput(
        f"{name}, line {line}: it is not valid JSON ({error.msg.removesuffix(' at')} at {position}). "
        "Write one whole value on each line, or one array of all the values"
    )
