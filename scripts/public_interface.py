"""Lists Arbor's public names, arguments, flags, routes and settings, one on a line.

python -m scripts.public_interface >> tests/public_interface.txt

That prints the lines that the file lacks, for a release. A test fails when a line of the file disappears.
"""

import dataclasses
import inspect
import typing
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pydantic
import typer

import arbor
from arbor.api.app import create_app
from arbor.cli import app
from arbor.config.run import RunOptions
from arbor.config.server import ServerConfig

RELEASED = Path(__file__).parents[1] / "tests" / "public_interface.txt"


def public_interface() -> set[str]:
    settings = [*_settings("option ", RunOptions), *_settings("config ", ServerConfig)]
    return {*_python(), *_commands(), *_routes(), *settings}


def _python() -> Iterator[str]:
    for name in [*arbor.__all__, "ArborGRPO", "ArborProvider"]:
        thing, label = getattr(arbor, name), f"python arbor.{name}"
        yield label
        if dataclasses.is_dataclass(thing):
            yield from (f"{label}.{field.name}" for field in dataclasses.fields(thing))
            continue
        members = vars(thing) if inspect.isclass(thing) else {}
        for member in members:
            if member in ("__init__", "__enter__") or not member.startswith("_"):
                yield f"{label}.{member}"
                yield from _arguments(f"{label}.{member}", getattr(thing, member))
        yield from _arguments(label, thing)


def _arguments(label: str, function: object) -> Iterator[str]:
    if inspect.isfunction(function):
        for position, each in enumerate(inspect.signature(function).parameters.values()):
            yield f"{label}({each.name})"
            if each.kind is each.POSITIONAL_OR_KEYWORD:
                yield f"{label}({each.name}) at {position}"
            if each.default is not each.empty:
                yield f"{label}({each.name}) = {each.default!r}"


def _commands() -> Iterator[str]:
    for name, command in typer.main.get_command(app).commands.items():
        yield f"command {name}"
        yield from (f"command {name} {flag}" for parameter in command.params for flag in parameter.opts)


def _routes() -> Iterator[str]:
    schema = create_app(SimpleNamespace(config=ServerConfig()), "").openapi()

    def fields(node: Any, path: str) -> Iterator[str]:
        if "$ref" in node:
            node = schema["components"]["schemas"][node["$ref"].rpartition("/")[2]]
        for name, child in node.get("properties", {}).items():
            yield f"{path}.{name}"
            yield from fields(child, f"{path}.{name}")
        for child in [*node.get("anyOf", []), *node.get("oneOf", []), *filter(None, [node.get("items")])]:
            yield from fields(child, path)

    for path, operations in schema["paths"].items():
        for method, operation in operations.items():
            yield (label := f"route {method.upper()} {path}")
            yield from (f"{label} {each['in']} {each['name']}" for each in operation.get("parameters", []))
            for content in operation.get("requestBody", {}).get("content", {}).values():
                yield from fields(content["schema"], f"{label} body")


def _settings(label: str, section: type[pydantic.BaseModel]) -> Iterator[str]:
    for name, field in section.model_fields.items():
        yield from (label + alias for alias in getattr(field.validation_alias, "choices", [name]))
        yield from _values(label + name, field.annotation)


def _values(label: str, annotation: Any) -> Iterator[str]:
    if typing.get_origin(annotation) is typing.Literal:
        yield from (f"{label}: {value}" for value in typing.get_args(annotation))
    elif typing.get_origin(annotation):
        for argument in typing.get_args(annotation):
            yield from _values(label, argument)
    elif inspect.isclass(annotation) and issubclass(annotation, pydantic.BaseModel):
        yield from [] if annotation is RunOptions else _settings(f"{label}.", annotation)


if __name__ == "__main__":
    for line in sorted(public_interface() - set(RELEASED.read_text().splitlines())):
        print(line)
