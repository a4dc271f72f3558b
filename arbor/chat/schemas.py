"""Rewriting a JSON schema, as Pydantic, Zod or a person wrote it, in the keywords that llguidance enforces.

The result has no annotations, its references all point into `$defs`, and each keyword has one form.
"""

from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from arbor.chat.branches import KEYWORDS_OF, MAX_ALTERNATIVES, NOTHING, Schema, all_of, branches
from arbor.chat.conversation import Tool
from arbor.chat.formats import FORMATS, FREE_FORMATS, ZODS_LOOKAHEADS
from arbor.chat.lark import problem_with_schema
from arbor.errors import InvalidInput

_SCHEMA: tuple[type, ...] = (dict, bool)
_COUNTS = tuple(end + measure for end in ("min", "max") for measure in ("Length", "Items", "Properties"))
# The keywords that constrain a value, each with the type that it must have. Any other is an annotation.
_FORMS: dict[str, Any] = {
    **dict.fromkeys(["$ref", "pattern", "format", "contentEncoding"], str),
    **dict.fromkeys(["enum", "required", "prefixItems", "allOf", "anyOf", "oneOf"], list),
    **dict.fromkeys(["properties", "patternProperties"], dict),
    **dict.fromkeys(["additionalProperties", "additionalItems", "propertyNames", "not"], _SCHEMA),
    **dict.fromkeys(KEYWORDS_OF["number"], int | float),
    **dict.fromkeys(_COUNTS, int),
    **{"type": str | list, "items": (*_SCHEMA, list), "nullable": bool, "const": object},
}
_UNSUPPORTED = (
    *("uniqueItems", "contains", "if", "dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"),
)


def parameters_of(tool: Tool) -> Schema:
    """A tool's schema. A tool without one takes no arguments."""
    return dict(tool["function"].get("parameters") or {"properties": {}})


def normalised(schema: Schema, *, lenient: bool, sort_keys: bool = False) -> Schema:
    """Raises InvalidInput for a keyword that cannot be enforced or, if `lenient`, leaves it out."""
    return _Normaliser(schema, lenient, sort_keys).whole()


class _Normaliser:
    def __init__(self, root: Schema, lenient: bool, sort_keys: bool) -> None:
        self._root, self._lenient, self._sort_keys = root, lenient, sort_keys
        # The references in the order in which they were met. A reference's number is its name in `$defs`.
        self._references: dict[str, int] = {}
        self._unvisited: list[Any] = []
        self._unions: list[Schema] = []

    def whole(self) -> Schema:
        top, definitions = self._part(self._root), dict[str, Schema]()
        while self._unvisited:
            definitions[str(len(definitions))] = self._part(self._unvisited.pop(0))
        for union in self._unions:
            if _require_tag(union["oneOf"], {"$defs": definitions}) or self._lenient:
                union["anyOf"] = union.pop("oneOf")
        return top | {"$defs": definitions}

    def _refuse(self, keyword: str, why: str) -> None:
        if not self._lenient:
            raise InvalidInput(f"the JSON schema cannot be enforced: {keyword} {why}")

    def _part(self, schema: Any) -> Schema:
        if not isinstance(schema, dict):
            if not isinstance(schema, bool):
                self._refuse(f"{schema!r:.50}", "stands where a schema belongs")
            return NOTHING if schema is False else {}
        given = self._well_formed(schema)
        if given.get("not") in ({}, True):
            return NOTHING
        if given.get("not"):
            self._refuse("not", "is not supported")
        own = {key: given[key] for key in (*KEYWORDS_OF["number"], *_COUNTS, "enum") if key in given}
        own |= {"enum": [given["const"]]} if "const" in given else {}
        own |= self._type(given) | self._string(given) | self._array(given) | self._object(given)
        whole = all_of([own, *self._combined(given)])
        return {"anyOf": [whole, {"type": ["null"]}]} if given.get("nullable") else whole

    def _well_formed(self, schema: Schema) -> Schema:
        kept = {}
        for keyword, value in schema.items():
            if keyword in _FORMS and isinstance(value, _FORMS[keyword]):
                kept[keyword] = value
            elif keyword in _FORMS and value is not None:
                self._refuse(keyword, f"cannot be {value!r:.50}")
            elif keyword in _UNSUPPORTED and (value or keyword.startswith("unevaluated")):
                self._refuse(keyword, "is not supported")
        return kept

    def _combined(self, given: Schema) -> list[Schema]:
        """The other schemas that a value must fit."""
        others = list(map(self._part, given.get("allOf", [])))
        for keyword in (each for each in ("anyOf", "oneOf") if each in given):
            options = list(map(self._part, given[keyword]))
            if all("enum" in each and each.keys() <= {"enum", "type"} for each in options):
                others.append({"enum": [value for each in options for value in each["enum"]]})
            elif len(options) > MAX_ALTERNATIVES:
                self._refuse(keyword, f"may have {MAX_ALTERNATIVES} alternatives")
            else:
                others.append({keyword: options})
                self._unions += others[-1:] if keyword == "oneOf" else []
        return [*others, self._reference(given["$ref"])] if "$ref" in given else others

    def _reference(self, path: str) -> Schema:
        if path not in self._references:
            if (target := _follow(path, self._root)) is None:
                self._refuse("$ref", f"{path!r:.100} points at no part of the schema")
                return {}
            self._references[path] = len(self._references)
            self._unvisited.append(target)
        return {"$ref": f"#/$defs/{self._references[path]}"}

    def _type(self, given: Schema) -> Schema:
        types = _types_of(given)
        if unknown := [each for each in types if each not in (*KEYWORDS_OF, "integer")]:
            self._refuse("type", f"cannot be {unknown[0]!r:.50}")
        return {"type": types} if types and not unknown else {}

    def _string(self, given: Schema) -> Schema:
        name, pattern = given.get("format", given.get("contentEncoding")), given.get("pattern", "")
        if pattern and not (name in FORMATS and pattern.startswith(ZODS_LOOKAHEADS)):
            # Zod writes its exact rule as a pattern beside the format, so the pattern decides alone.
            return {"pattern": pattern} if self._is_enforceable("pattern", pattern) else {}
        if name in FORMATS:
            return {"pattern": f"^({FORMATS[name]})$"}
        is_for_strings = "string" in (_types_of(given) or ["string"])
        if name and name not in FREE_FORMATS and is_for_strings and "allOf" not in given:
            self._refuse("format", f"{name!r:.50} is not known")
        return {}

    def _is_enforceable(self, keyword: str, pattern: str) -> bool:
        if problem := problem_with_schema({"type": "string", "pattern": pattern}):
            self._refuse(keyword, f"is not supported in this form: {problem}")
        return not problem

    def _array(self, given: Schema) -> Schema:
        first, rest = given.get("prefixItems"), given.get("items")
        if isinstance(rest, list):  # Tuples had this form before the draft of 2020.
            first, rest = rest, given.get("additionalItems")
        own: Schema = {"prefixItems": list(map(self._part, first))} if first else {}
        return own if rest is None else own | {"items": self._part(rest)}

    def _object(self, given: Schema) -> Schema:
        if given.get("propertyNames", True) not in (True, {}, {"type": "string"}):
            given = given | self._allowed_keys(given)
        own: Schema = {}
        if required := [key for key in given.get("required", []) if isinstance(key, str)]:
            own["required"] = required
        if len(given.get("properties", {}).keys() - set(required)) > MAX_ALTERNATIVES:
            self._refuse("properties", f"may have {MAX_ALTERNATIVES} that are not required")
            return {}
        if "properties" in given:
            keys = sorted(given["properties"], key=str.lower) if self._sort_keys else given["properties"]
            own["properties"] = {key: self._part(given["properties"][key]) for key in keys}
        if patterns := given.get("patternProperties"):
            if not all(self._is_enforceable("patternProperties", pattern) for pattern in patterns):
                return own
            own["patternProperties"] = {pattern: self._part(each) for pattern, each in patterns.items()}
        # Pydantic writes a dict's pattern of keys as `patternProperties` alone, and then refuses other keys.
        if patterns or "additionalProperties" in given:
            own["additionalProperties"] = self._part(given.get("additionalProperties", False))
        return own

    def _allowed_keys(self, given: Schema) -> Schema:
        """The keywords that say the same as `propertyNames` does of a dict."""
        names, value = given["propertyNames"], given.get("additionalProperties", True)
        if isinstance(names, dict) and isinstance(names.get("$ref"), str):
            names = _follow(names["$ref"], self._root)
        rules = {key: rule for key, rule in self._part(names).items() if key != "type"}
        if "properties" not in given and "patternProperties" not in given:
            if "enum" in rules:
                return {
                    "properties": dict.fromkeys(map(str, rules["enum"]), value),
                    "additionalProperties": False,
                }
            if rules.keys() <= {"minLength", "maxLength"}:
                rules = {"pattern": rf"^[\s\S]{{{rules.get('minLength', 0)},{rules.get('maxLength', '')}}}$"}
            if rules.keys() == {"pattern"}:
                return {"patternProperties": {rules["pattern"]: value}, "additionalProperties": False}
        self._refuse("propertyNames", "may have an enum, a pattern, a format or lengths, on a plain dict")
        return {}


def _types_of(schema: Schema) -> list[Any]:
    return [types] if isinstance(types := schema.get("type", []), str) else types


def _follow(path: str, root: Schema) -> Any:
    """The part of `root` that a reference names, or None."""
    start, *steps = unquote(path).split("/")
    with suppress(LookupError, TypeError, ValueError):
        part: Any = {"#": root}[start]
        for step in steps:
            part = part[int(step) if isinstance(part, list) else step.replace("~1", "/").replace("~0", "~")]
        return part
    return None


def _require_tag(options: list[Schema], root: Schema) -> bool:
    """Whether a key's value tells the options of a `oneOf` apart. That key is made required.

    llguidance cannot prove this of a recursive union, and Pydantic needs the key even if it has a default.
    """
    objects = [branches(option, root) for option in options]
    every = [branch for own in objects for branch in own]
    if not every or any(branch.type != "object" for branch in every):
        return False
    for key in every[0].keys:
        tags = [[tag for branch in own for tag in branches(branch.member(key), root)] for own in objects]
        values = [{repr(value) for tag in own for value in tag.choices or []} for own in tags]
        are_listed = all(tag.choices for own in tags for tag in own)
        if are_listed and sum(map(len, values)) == len(set().union(*values)):
            for part in (part for each in every for part in each.parts if key in part.get("properties", {})):
                part["required"] = list(dict.fromkeys([*part.get("required", []), key]))
            return True
    return False
