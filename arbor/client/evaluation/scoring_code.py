"""What decides a scoring function's results: its code, the user's code that it reaches, and their constants.

What differs between two runs of one script is left out: counters, logs, caches, times and temporary places.
"""

import dis
import re
import shlex
import sys
import sysconfig
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

_SCRIPT_SUFFIXES = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".rb")
# Code under these folders is fingerprinted by name only, so a library upgrade is not a change of reward.
_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parents[2]),
)
_PASSING_PLACES = (tempfile.gettempdir(), "http://127.0.0.1:", "http://localhost:")
_TYPED_DIGITS = 9
_ASSIGNMENTS = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")
_FILLING = {"append", "extend", "add", "update", "setdefault", "pop", "STORE_SUBSCR"}


def facts_of(scorers: Sequence[object]) -> list[str]:
    """The code and constants that decide the scorers' results. Each is a function, a command or None."""
    reader = _Reader()
    for scorer in scorers:
        reader.read("", tuple(_scripts_of(scorer)) if isinstance(scorer, str) else scorer)
    return [fact for name, fact in reader.facts if name not in reader.assigned]


def _scripts_of(command: str) -> Iterator[bytes]:
    yield command.encode()
    with suppress(ValueError):
        for word in shlex.split(command):
            # A word of the command may name a script, or a module as after `python -m`.
            file = word if word.endswith(_SCRIPT_SUFFIXES) else f"{word.replace('.', '/')}.py"
            with suppress(OSError):
                yield Path(file).read_bytes()


class _Reader:
    def __init__(self) -> None:
        # The constants and code found so far, as (the variable or attribute that held it, its text).
        self.facts: list[tuple[str, str]] = []
        # The names that the scoring code assigns to, which therefore are no constants.
        self.assigned: set[str] = set()
        # The objects already read, by id. Keeping them alive stops Python from reusing their ids.
        self._seen: dict[tuple[int, frozenset[str]], object] = {}

    def read(self, name: str, value: Any, attributes: Collection[str] = ()) -> None:
        """Record the constants and code reachable from `value`, following only the attributes named."""
        if isinstance(value, str | bytes | int | float | re.Pattern | None):
            self.facts.append((name, "" if _is_transient(value) else repr(value)))
        elif isinstance(value, tuple | frozenset):
            for each in value if isinstance(value, tuple) else sorted(value, key=repr):
                self.read(name, each, attributes)
        elif (key := (id(value), frozenset(attributes))) not in self._seen:
            self._seen[key] = value
            self._read_object(value, attributes)

    def _read_object(self, value: Any, attributes: Collection[str]) -> None:
        match value:
            case CodeType():
                self.read("", (value.co_code, value.co_names, value.co_consts))
            case FunctionType():
                self._read_function(value)
            case MethodType():
                self.read("", (value.__func__, value.__self__))
            case staticmethod() | classmethod():
                self.read("", value.__func__)
            case property():
                self.read("", value.fget)
            case partial():
                self.read("", (value.func, value.args, *value.keywords.items()))
            case type() if not _is_users(value):
                self.read("", value.__qualname__)
            case type():
                self._read_attributes(value, vars(value), others=value.__bases__)
            case ModuleType():
                self._read_attributes(value, attributes if _is_users(value) else ())
            case _ if callable(value) or _is_users(type(value)):
                self._read_attributes(value, getattr(value, "__dict__", ()), others=(type(value),))
            case _:
                self._read_attributes(value, attributes)

    def _read_attributes(self, owner: object, names: Collection[str], others: tuple[type, ...] = ()) -> None:
        self.read("", others)
        for name, value in list(getattr(owner, "__dict__", {}).items()):
            if name in names and (callable(value) or not name.startswith("__")):
                self.read(name, value, names if isinstance(owner, ModuleType) else ())

    def _read_function(self, function: FunctionType) -> None:
        code, variables = function.__code__, dict[str, Any]()
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # A closure cell that is not yet assigned raises ValueError.
                variables[name] = cell.cell_contents
        if code.co_filename.startswith(_LIBRARIES):
            self.read("", (function.__module__, function.__qualname__, *variables.values()))
            return
        steps = list(_instructions_in(code))
        names = dict.fromkeys(step.argval for step in steps if step.opcode in dis.hasname)
        variables |= {name: function.__globals__[name] for name in names if name in function.__globals__}
        if code.co_name not in ("__init__", "__post_init__"):
            self.assigned |= {step.argval for step in steps if step.opname in _ASSIGNMENTS}
        fills_a_container = _FILLING & {*names, *(step.opname for step in steps)}
        self.read("", (code, function.__defaults__, *(function.__kwdefaults__ or {}).items()))
        for name, value in variables.items():
            self.read(name, _frozen(value) if name.isupper() and not fills_a_container else value, names)


def _instructions_in(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions_in(inner)


def _frozen(value: Any) -> Any:
    """Turn dicts, lists and sets into tuples and frozensets, the only containers that count as constants."""
    if isinstance(value, dict | list):
        return tuple(map(_frozen, value.items() if isinstance(value, dict) else value))
    if isinstance(value, tuple):
        return tuple(map(_frozen, value))
    return frozenset(value) if isinstance(value, set) else value


def _is_transient(value: object) -> bool:
    """Whether a value changes from run to run. A float with very many digits is taken for a timestamp."""
    if isinstance(value, float):
        return value > 1000 and float(f"{value:.{_TYPED_DIGITS}g}") != value
    return isinstance(value, str) and value.startswith(_PASSING_PLACES)


def _is_users(owner: type | ModuleType) -> bool:
    module = owner if isinstance(owner, ModuleType) else sys.modules.get(owner.__module__)
    file = vars(module).get("__file__") if module else None
    return not file.startswith(_LIBRARIES) if file else module is None or module.__name__ == "__main__"
