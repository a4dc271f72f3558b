"""Writes the manual's tables of options from their fields' descriptions.

python -m scripts.option_tables
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from arbor.config.run import RunOptions
from arbor.config.server import ServerConfig

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
TABLES = {"run options": RunOptions, "config file": ServerConfig}


def rows(settings: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in settings.model_fields.items():
        kinds = [field.annotation, *get_args(field.annotation)]
        section = next(
            (kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)), None
        )
        if not section or field.description:
            assert field.description, f"{prefix}{name} has no description"
            yield f"| `{prefix}{name}` | {default_of(field)} | {field.description}{choices_of(field)} |"
        if section and section not in TABLES.values():
            yield from rows(section, f"{prefix}{name}.")


def default_of(field: FieldInfo) -> str:
    value: Any = field.default
    if isinstance(value, str | Path):
        return f"`{value}`" if value else ""
    if type(value) is int and value and value % 2**20 == 0:
        return f"{value // 2**30} GiB" if value % 2**30 == 0 else f"{value // 2**20} MiB"
    return json.dumps(value) if isinstance(value, int | float) else ""


def choices_of(field: FieldInfo) -> str:
    if get_origin(field.annotation) is not Literal:
        return ""
    return " One of " + ", ".join(f"`{each}`" for each in get_args(field.annotation)) + "."


def with_tables(page: str) -> str:
    """Each table stands between the comments `<!-- NAME -->` and `<!-- end -->`."""
    for name, settings in TABLES.items():
        table = "\n".join(["| Name | Default | Meaning |", "|---|---|---|", *rows(settings)])
        before, _, after = re.split(f"(<!-- {name} -->.*?<!-- end -->)", page, flags=re.DOTALL)
        page = f"{before}<!-- {name} -->\n{table}\n<!-- end -->{after}"
    return page


if __name__ == "__main__":
    PAGE.write_text(with_tables(PAGE.read_text()))
