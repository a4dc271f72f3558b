"""Reading a normalised schema as alternatives, for the values that a template writes outside JSON."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice, product
from typing import Any

Schema = dict[str, Any]

# The schema that no value fits.
NOTHING: Schema = {"enum": []}
# llguidance gives up in mid-sample if it has to follow more alternatives than about this at once.
MAX_ALTERNATIVES = 400
JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
# The keywords that apply to values of one type.
KEYWORDS_OF = {
    "string": ("pattern", "minLength", "maxLength"),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    "boolean": (),
    "null": (),
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "object": (
        *("properties", "required", "additionalProperties", "patternProperties"),
        *("minProperties", "maxProperties"),
    ),
}


def all_of(schemas: list[Schema]) -> Schema:
    distinct = list({json.dumps(schema): schema for schema in schemas if schema}.values())
    return {"allOf": distinct} if len(distinct) > 1 else next(iter(distinct), {})


@dataclass(frozen=True)
class Branch:
    """One alternative of a schema: values of one type that fit all the `parts`."""

    type: str
    parts: tuple[Schema, ...]

    def values_of(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    def bounds(self, measure: str) -> tuple[int, int | None]:
        """The least and the most of `measure`, which is "Length", "Items" or "Properties"."""
        return (
            max(self.values_of(f"min{measure}"), default=0),
            min(self.values_of(f"max{measure}"), default=None),
        )

    @cached_property
    def choices(self) -> list[Any] | None:
        """The only values that are allowed, or None if no part lists any."""
        if not (enums := self.values_of("enum")):
            return None
        first, *others = ([each for each in enum if JSON_TYPES[type(each)] == self.type] for enum in enums)
        return [each for each in first if all(each in other for other in others)]

    @cached_property
    def schema(self) -> Schema:
        own = ("type", "enum", *KEYWORDS_OF[self.type])
        parts = [{key: value for key, value in part.items() if key in own} for part in self.parts]
        return all_of([{"type": [self.type]}, *parts])

    @cached_property
    def required(self) -> dict[str, None]:
        return dict.fromkeys(chain(*self.values_of("required")))

    @cached_property
    def keys(self) -> dict[str, None]:
        """The keys that an object names, in order."""
        return dict.fromkeys(chain(*self.values_of("properties"), self.required))

    def member(self, key: str) -> Schema:
        """The schema of the value under a key. Patterns of keys are told apart only by the grammar."""

        def in_part(part: Schema) -> Any:
            if key in part.get("properties", {}):
                return part["properties"][key]
            by_pattern = list(part.get("patternProperties", {}).values())
            return {"anyOf": by_pattern} if by_pattern else part.get("additionalProperties", {})

        return all_of(list(map(in_part, self.parts)))

    def item(self, index: int) -> Schema:
        def in_part(part: Schema) -> Any:
            first = part.get("prefixItems", [])
            return first[index] if index < len(first) else part.get("items", {})

        return all_of(list(map(in_part, self.parts)))


def branches(schema: Schema, root: Schema) -> list[Branch]:
    """The alternatives of a part of the normalised schema `root`."""
    found = []
    for parts in _conjunctions(schema, root, frozenset()):
        found += [Branch(kind, parts) for kind in KEYWORDS_OF if all(_allows(each, kind) for each in parts)]
    return [branch for branch in found if branch.choices != []]


def _allows(part: Schema, kind: str) -> bool:
    return kind in (each.replace("integer", "number") for each in part.get("type", [kind]))


def _conjunctions(schema: Schema, root: Schema, followed: frozenset[str]) -> Iterator[tuple[Schema, ...]]:
    """Yield each set of schemas that a value may fit together. `followed` has the references on the way."""
    factors = [_conjunctions(each, root, followed) for each in schema.get("allOf", [])]
    for options in (schema[keyword] for keyword in ("anyOf", "oneOf") if keyword in schema):
        factors.append(chain.from_iterable(_conjunctions(each, root, followed) for each in options))
    if (reference := schema.get("$ref")) in followed:
        return
    if reference:
        factors.append(
            _conjunctions(root["$defs"][reference.rpartition("/")[2]], root, followed | {reference})
        )
    for chosen in islice(product(*factors), MAX_ALTERNATIVES):
        yield (schema, *chain(*chosen))
