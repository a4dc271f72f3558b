"""Building the grammar that makes a tool call's arguments fit their schema and the chat template."""

from collections.abc import Iterator
from typing import Any

from arbor.chat.lark import Lark, can_enforce, either
from arbor.chat.layout import KeyedArguments, common_part
from arbor.chat.schemas import Schema, alternatives, choices_of, standing_alone, with_keyword_changed
from arbor.errors import InvalidInput

_DATE = r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?"
_ZONE = r"(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
# llguidance enforces a schema's `format` only within JSON, so strings outside JSON need these patterns.
_FORMATS = {
    "date": _DATE,
    "time": _TIME + _ZONE,
    "date-time": f"{_DATE}T{_TIME}{_ZONE}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "email": r"[\w.+-]+@[\w-]+(\.[\w-]+)+",
    "uri": r"[a-zA-Z][a-zA-Z0-9+.-]*:\S+",
}


def arguments_grammar(lark: Lark, parameters: Schema, keyed: KeyedArguments | None, lenient: bool) -> str:
    """A Lark expression for a tool call's arguments. `lenient` skips rules that llguidance cannot enforce."""
    if lenient:
        parameters = with_keyword_changed(
            parameters, "pattern", lambda text: text if can_enforce(text) else None
        )
    if keyed:
        grammar = _KeyedGrammar(lark, parameters, keyed, lenient)
        return either(map(grammar.arguments, alternatives(parameters, parameters)))
    if "$ref" in parameters:  # llguidance refuses any keyword beside a recursive reference.
        return lark.json(parameters, lenient)
    # A function takes only the arguments that it declares, though its schema may not forbid others.
    closed = {"additionalProperties": False} if "properties" in parameters or not parameters else {}
    return lark.json({"type": "object"} | closed | parameters, lenient)


class _KeyedGrammar:
    """The grammar of arguments in a template's key-value syntax, such as XML. Non-string values are JSON."""

    def __init__(self, lark: Lark, parameters: Schema, layout: KeyedArguments, lenient: bool) -> None:
        self._lark, self._parameters, self._layout, self._lenient = lark, parameters, layout, lenient

    def arguments(self, schema: Schema) -> str:
        """An expression for the arguments, in the schema's order. Optional arguments may be left out."""
        lark, layout = self._lark, self._layout
        # Grammar rules are built from the last argument back, each matching one argument and all after it.
        # `as_first` applies when no argument has been written yet, and `as_later` when one has.
        as_first = as_later = '""'
        for key, value in reversed(schema.get("properties", {}).items()):
            argument = lark.rule(self._argument(key, value))
            first = f"{lark.literal(layout.before_first)} {argument} {as_later}"
            later = f"{lark.literal(layout.between)} {argument}"
            if key not in schema.get("required", []):
                first, later = either([first, as_first]), f"({later})?"
            as_first, as_later = lark.rule(first), lark.rule(f"{later} {as_later}")
        return as_first

    def _argument(self, key: str, schema: Any) -> str:
        # The text that opens both string and non-string values is made part of the key's literal, because
        # llguidance takes the longest literal that matches and never backtracks.
        shared = common_part(self._layout.around_string[0], self._layout.around_other[0])
        branches = alternatives(schema, self._parameters)
        values = (value for branch in branches for value in self._values(branch, shared))
        return f"{self._lark.literal(key + shared)} {either(values)}"

    def _values(self, schema: Schema, written: str) -> Iterator[str]:
        """Yield a Lark expression for each form of an argument's value, less the prefix already `written`."""
        lark = self._lark
        opening, closing = self._layout.around_string
        opening = opening.removeprefix(written)
        if (choices := choices_of(schema)) is not None:
            yield from (lark.literal(opening + each + closing) for each in choices if isinstance(each, str))
            if others := [each for each in choices if not isinstance(each, str)]:
                yield self._json({"enum": others}, written)
            return
        if schema.get("type", "string") == "string":
            yield f"{lark.literal(opening)} {lark.text_until(closing, self._patterns(schema))}"
        if schema.get("type") != "string":
            yield self._json(schema, written)

    def _json(self, schema: Schema, written: str) -> str:
        lark = self._lark
        opening, closing = self._layout.around_other
        value = lark.json(standing_alone(schema, self._parameters), self._lenient)
        return f"{lark.literal(opening.removeprefix(written))} {value} {lark.literal(closing)}"

    def _patterns(self, schema: Schema) -> Iterator[str]:
        """Yield the regular expressions that a string argument must all match."""
        if self._layout.escapes:
            yield r"([^\\]|\\[\\nrt])*"
        if "minLength" in schema or "maxLength" in schema:
            yield f"(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})"
        if pattern := schema.get("pattern"):
            # In JSON Schema, a pattern without anchors may match anywhere.
            before = "" if pattern.startswith("^") else "(?s:.*)"
            after = "" if pattern.endswith("$") else "(?s:.*)"
            yield f"{before}({pattern.removeprefix('^').removesuffix('$')}){after}"
        if schema.get("format") in _FORMATS:
            yield _FORMATS[schema["format"]].replace(r"\d", "[0-9]")
        elif "format" in schema and not self._lenient:
            raise InvalidInput(f"the JSON schema cannot be enforced: unknown format {schema['format']}")
