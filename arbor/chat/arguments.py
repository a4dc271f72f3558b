"""The grammar that makes a tool call's arguments fit their schema, as the chat template writes them.

llguidance compiles every value that is plain JSON. This module spells out the rest: the template's own
syntax, and the containers around references, since each piece of JSON would need a copy of their targets.
"""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from arbor.chat.branches import NOTHING, Branch, Schema, branches
from arbor.chat.calls import can_read_key
from arbor.chat.lark import Lark, either, lacking, one_of, problem_with_schema, regex_terminal, searching
from arbor.chat.layout import CallLayout, KeyedArguments, common_part
from arbor.chat.schemas import normalised
from arbor.errors import InvalidInput

_ANY_OBJECT: Schema = {"type": ["object"]}
_BARE_KEY = r"""[^\s:,=<>"'(){}\[\]]+"""
_OPENINGS = {"array": "[", "object": "{"}


def arguments_grammar(lark: Lark, parameters: Schema, layout: CallLayout, lenient: bool) -> str:
    """A Lark expression for a tool call's arguments. `lenient` skips rules that cannot be enforced."""
    root = normalised(parameters, lenient=lenient, sort_keys=layout.sorts_keys)
    if not root.keys() & {"$ref", "allOf", "anyOf", "oneOf"}:
        # A function takes only the arguments that it declares, though its schema may not forbid others.
        root = _ANY_OBJECT | ({"additionalProperties": NOTHING} if "properties" in root else {}) | root
    if problem := problem_with_schema(root):
        if not lenient:
            raise InvalidInput(f"the JSON schema cannot be enforced: {problem}")
        root = _ANY_OBJECT
    if not layout.keyed:
        return lark.json(root, layout.space)
    return _KeyedGrammar(lark, root, layout.keyed, layout.space, lenient).arguments()


@dataclass(frozen=True)
class _Members:
    """How the members of an object are written, either as arguments or inside a value."""

    before_first: str
    between: str
    # These give an expression for a named key, or for any key that fits some terminals, and its value.
    named: Callable[[str, Schema], str]
    free: Callable[[list[str], Schema], str]


class _KeyedGrammar:
    def __init__(self, lark: Lark, root: Schema, layout: KeyedArguments, space: str, lenient: bool) -> None:
        self._lark, self._root, self._layout, self._space, self._lenient = lark, root, layout, space, lenient
        # The text that opens both strings and other values is made part of the key's literal, because
        # llguidance takes the longest literal that matches and never backtracks.
        self._after_key = common_part(layout.around_string[0], layout.around_other[0])

    def arguments(self) -> str:
        members = _Members(self._layout.before_first, self._layout.between, self._named, self._free)
        objects = [branch for branch in branches(self._root, self._root) if branch.type == "object"]
        return either(self._members(branch, members) for branch in objects)

    def _named(self, key: str, schema: Schema) -> str:
        if not can_read_key(key, self._layout):
            raise InvalidInput(f"properties: this model's tool calls cannot have an argument {key!r:.100}")
        return f"{self._lark.literal(key + self._after_key)} {self._argument(schema)}"

    def _free(self, rules: list[str], schema: Schema) -> str:
        key = self._lark.text_until(self._after_key, [regex_terminal(_BARE_KEY), *rules])
        return f"{key} {self._argument(schema)}"

    def _argument(self, schema: Schema) -> str:
        lark, layout = self._lark, self._layout
        before_string, after_string = layout.around_string
        before_other, after_other = layout.around_other
        before_string, before_other = (
            each.removeprefix(self._after_key) for each in (before_string, before_other)
        )
        options, forms = branches(schema, self._root), []
        for branch in options:
            if branch.type != "string":
                forms.append(f"{lark.literal(before_other)} {self._other(branch, after_other)}")
            elif layout.quotes_strings:
                forms.append(self._string(branch, before_string, after_string, layout.escapes))
            else:
                rules = [*_rules_of(branch), *_unlike({each.type for each in options}, after_string)]
                forms.append(f"{lark.literal(before_string)} {lark.text_until(after_string, rules)}")
        return lark.rule(either(forms))

    def _value(self, schema: Schema) -> str:
        """An expression for a value inside a list or an object."""
        quote = self._layout.inner_quote

        def forms() -> str:
            return either(
                self._string(each, quote, quote, escapes=len(quote) == 1)
                if each.type == "string"
                else self._other(each)
                for each in branches(schema, self._root)
            )

        return self._lark.recursive_rule((self, json.dumps(schema)), forms)

    def _string(self, branch: Branch, opening: str, closing: str, escapes: bool) -> str:
        lark, rules = self._lark, _rules_of(branch)
        if not escapes:
            return f"{lark.literal(opening)} {lark.text_until(closing, rules)}"
        as_json = lark.json(branch.schema, self._space)
        if closing == '"':
            return as_json
        # Rules hold for a string's value and not for its escapes, so a pattern leaves those to JSON's form.
        if branch.choices or branch.values_of("pattern"):
            rules.append(regex_terminal(r"[^\\'\n]*"))
        else:
            rules = [regex_terminal(rf"([^\\'\n]|\\[\\'nrt]){_times(*branch.bounds('Length'))}")]
        return either([as_json, lark.terminal(_in_quotes(closing, rules))])

    def _other(self, branch: Branch, closing: str = "") -> str:
        """An expression for a value that is no string, and the text that follows it."""
        lark = self._lark
        if branch.type in ("boolean", "null"):
            values = branch.choices or ([True, False] if branch.type == "boolean" else [None])
            # Some templates write Python's words. A word and `closing` are one literal, as a string's are.
            words = [*map(json.dumps, values), *map(str, values)]
            return either(lark.literal(word + closing) for word in words)
        is_json = self._layout.inner_quote == '"' and '"$ref"' not in json.dumps(branch.schema)
        if is_json or branch.type == "number" or branch.choices:
            value = lark.json(branch.schema, self._space)
        elif branch.type == "array":
            value = f'"[" {self._items(branch)} "]"'
        else:
            members = _Members("", f",{self._space}", self._named_within, self._free_within)
            value = f'"{{" {self._members(branch, members)} "}}"'
        return f"{value} {lark.literal(closing)}"

    def _named_within(self, key: str, schema: Schema) -> str:
        quote = self._layout.inner_quote
        if len(quote) > 1 and re.fullmatch(_BARE_KEY, key):
            written = [key]
        else:
            written = [json.dumps(key, ensure_ascii=False), *([repr(key)] if quote == "'" else [])]
        return self._member_within(one_of(written), schema)

    def _free_within(self, rules: list[str], schema: Schema) -> str:
        quote = self._layout.inner_quote
        if len(quote) > 1:
            forms = [f"({' & '.join([regex_terminal(_BARE_KEY), *rules])})"]
        else:
            forms = [
                _in_quotes(each, [regex_terminal(rf"[^\\{each}\x00-\x1f]*"), *rules])
                for each in dict.fromkeys(['"', quote])
            ]
        return self._member_within(either(forms), schema)

    def _member_within(self, key: str, schema: Schema) -> str:
        # Key and colon are two terminals, as in llguidance's JSON, which a longer terminal would shut out.
        colon = self._lark.literal(f":{self._space}")
        return f"{self._lark.terminal(key)} {colon} {self._value(schema)}"

    def _items(self, branch: Branch) -> str:
        lark, comma = self._lark, self._lark.literal(f",{self._space}")
        least, most = branch.bounds("Items")
        # From this index on, all items have one schema.
        uniform = max(map(len, branch.values_of("prefixItems")), default=0)
        for index in range(uniform + 1):
            if not branches(branch.item(index), self._root):
                most = min(index, index if most is None else most)
        following = '""'
        if most is None or most > uniform:
            counts = least - uniform, most and most - uniform
            following = _repeated(
                self._value(branch.item(uniform)), comma if uniform else '""', comma, *counts
            )
        for index in reversed(range(uniform if most is None else min(uniform, most))):
            item = f"{comma if index else ''} {self._value(branch.item(index))} {following}"
            following = lark.rule(item if index < least else f"({item})?")
        return following

    def _members(self, branch: Branch, members: _Members) -> str:
        """An expression for an object's members in the schema's order. If it names any, it has no others."""
        lark = self._lark
        before_first, between = lark.literal(members.before_first), lark.literal(members.between)
        patterns = [each for own in branch.values_of("patternProperties") for each in own.items()]
        if not (branch.keys or branch.values_of("properties")):
            kinds = [([searching(key)], value) for key, value in patterns] or [([], branch.member(""))]
            forms = [members.free(rules, value) for rules, value in kinds if branches(value, self._root)]
            counts = branch.bounds("Properties")
            return _repeated(lark.rule(either(forms)), before_first, between, *counts) if forms else '""'
        for keyword in ("patternProperties", "minProperties", "maxProperties"):
            if branch.values_of(keyword) and not self._lenient:
                raise InvalidInput(f"{keyword} beside properties cannot be enforced for this model")
        # Rules are built from the last member back, each matching one member and all after it.
        # `as_first` applies when no member has been written yet, and `as_later` when one has.
        as_first = as_later = '""'
        for key in reversed(branch.keys):
            if not branches(schema := branch.member(key), self._root):
                continue
            member = lark.rule(members.named(key, schema))
            first, later = f"{before_first} {member} {as_later}", f"{between} {member}"
            if key not in branch.required:
                first, later = either([first, as_first]), f"({later})?"
            as_first, as_later = lark.rule(first), lark.rule(f"{later} {as_later}")
        return as_first


def _rules_of(string: Branch) -> list[str]:
    """The Lark terminals that a string must all match."""
    rules = list(map(searching, string.values_of("pattern")))
    if (lengths := string.bounds("Length")) != (0, None):
        rules.append(regex_terminal(f"(?s:.{_times(*lengths)})"))
    return [*rules, one_of(string.choices)] if string.choices else rules


def _unlike(types: set[str], closing: str) -> Iterator[str]:
    """Terminals that keep an unquoted string from beginning as a value of the other `types` goes on.

    llguidance would go on with the string, and the other value would escape its schema or be shut out.
    """
    for opening in (_OPENINGS[each] for each in sorted(types & _OPENINGS.keys())):
        yield lacking(regex_terminal(rf"\s*\{opening}"), anywhere=False)
    if "number" in types:
        yield lacking(f"{regex_terminal('-?[0-9][0-9.eE+-]*')} {one_of(closing[:1])}", anywhere=False)


def _in_quotes(quote: str, rules: list[str]) -> str:
    return f"{one_of([quote])} ({' & '.join(rules)}) {one_of([quote])}"


def _repeated(item: str, before_first: str, between: str, least: int, most: int | None) -> str:
    if most == 0:
        return '""'
    more = "" if most == 1 else f"({between} {item}){_times(max(least - 1, 0), most and most - 1)}"
    return f"({before_first} {item} {more})" + ("" if least > 0 else "?")


def _times(least: int, most: int | None) -> str:
    return f"{{{least},{'' if most is None else most}}}"
