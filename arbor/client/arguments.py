"""Checks of the arguments that `arbor.train` and `arbor.evaluate` share."""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from arbor.errors import ArborError, InvalidInput, suggestion


def require_at_least(least: int, **arguments: int) -> None:
    for name, value in arguments.items():
        if not isinstance(value, int) or value < least:
            raise InvalidInput(f"{name} must be a whole number of at least {least}, not {value!r}")


def require_seconds(**arguments: float | None) -> None:
    for name, value in arguments.items():
        if not (value is None or (isinstance(value, int | float) and 0 < value < math.inf)):
            raise InvalidInput(f"{name} must be a number of seconds or None, not {value!r}")


def require_numbers(**arguments: float | None) -> None:
    for name, value in arguments.items():
        if not (value is None or (isinstance(value, int | float) and math.isfinite(value))):
            raise InvalidInput(f"{name} must be a number or None, not {value!r}")


@contextmanager
def suggesting_arguments(function: Callable[..., Any], options: Iterable[str]) -> Iterator[None]:
    """A misspelt argument of `function` goes to the server as an option, and the server cannot suggest it."""
    try:
        yield
    except ArborError as error:
        for name in options:
            hint = suggestion(name, inspect.signature(function).parameters)
            if hint and f"{name}: unknown key" in str(error):
                raise InvalidInput(f"{name}: unknown key{hint}") from None
        raise


def with_template_read(options: dict[str, Any]) -> dict[str, Any]:
    """The options, with the file that `chat_template` may name replaced by its text."""
    template = options.get("chat_template")
    if not (isinstance(template, Path) or str(template).endswith(".jinja")):
        return options
    try:
        return options | {"chat_template": Path(str(template)).expanduser().read_text("utf-8-sig")}
    except (OSError, UnicodeError) as error:
        raise InvalidInput(f"chat_template: {template} cannot be read: {error}") from None
