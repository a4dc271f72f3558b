"""Writing a grammar in llguidance's dialect of Lark, which both engines and the trainer read."""

import json
import re
from collections.abc import Callable, Hashable, Iterable
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher, LLTokenizer, regex_to_lark

from arbor.chat.features import CALL_ID
from arbor.chat.vocabulary import Vocabulary
from arbor.errors import InvalidInput

_ANY_TEXT = "/(?s:.*)/"
# Any bytes, as the negation of nothing. llguidance sees at once that the negation of this is empty. With any
# text in its place, it would search all lengths of a bounded string for a match, and give up in mid-sample.
_ANY_BYTES = '~("a" & "b")'
# Splits a grammar's literal text after `{` and after the first key, as llguidance does for a JSON schema. It
# takes the longest literal and never backtracks, so an unsplit tool call would shut out a JSON answer.
_JSON_KEY = re.compile(r'(\{)("\w+")')


def either(alternatives: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(alternatives))})"


def one_of(texts: Iterable[str]) -> str:
    """A terminal for any of the texts. As rules, thousands of them would overwhelm llguidance's parser."""
    return either(map(_quoted, texts))


def regex_terminal(pattern: str) -> str:
    """A regular expression between Lark's slashes. As in JSON Schema, its digits and letters are ASCII."""
    return f"/{regex_to_lark(pattern, 'dw')}/"


def searching(pattern: str) -> str:
    """A terminal for the texts in which a schema's `pattern` is found. Unanchored, it may match anywhere."""
    symbols = re.sub(r"\\.|\[(?:\\.|[^\]\\])*\]", "", pattern)
    before, after = ("" if anchor in symbols else _ANY_TEXT for anchor in "^$")
    return f"({before} {regex_terminal(pattern)} {after})"


def lacking(terminal: str, anywhere: bool = True) -> str:
    """A terminal for the texts that do not have `terminal`, anywhere or at their start."""
    return f"~({_ANY_BYTES if anywhere else ''} {terminal} {_ANY_BYTES})"


def problem_with_schema(schema: dict[str, Any]) -> str:
    """Why llguidance cannot enforce a JSON schema. Empty if it can."""
    return _problem_with(f"start: {_json(schema)}")


def fits(scalar: object, schema: dict[str, Any]) -> bool:
    """Whether llguidance allows a number, a boolean or None under a schema."""
    grammar = LLMatcher.grammar_from_lark(f"start: {_json(schema)}")
    matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0)
    return matcher.consume_tokens(list(json.dumps(scalar).encode())) and matcher.is_accepting()


class Lark:
    """Builds a grammar. The methods return Lark expressions, and collect the definitions that are used."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        # The name of each rule's or terminal's body.
        self._names: dict[str, str] = {}
        # The names of recursive rules by their keys, and the rules whose bodies are still to be written.
        self._recursive: dict[Hashable, str] = {}
        self._unwritten: list[tuple[str, Callable[[], str]]] = []

    def grammar(self, start: str) -> str:
        """Return the grammar with this start rule. Raises InvalidInput if llguidance cannot enforce it."""
        definitions = []
        while self._unwritten:
            name, body = self._unwritten.pop()
            definitions.append(f"{name}: {body()}")
        definitions += [f"{name}: {body}" for body, name in self._names.items()]
        grammar = "\n".join([f"start: {start}", *definitions])
        if problem := _problem_with(grammar):
            raise InvalidInput(f"the JSON schema cannot be enforced: {problem}")
        return grammar

    def rule(self, body: str) -> str:
        return self._names.setdefault(body, f"rule{len(self._names)}")

    def recursive_rule(self, key: Hashable, body: Callable[[], str]) -> str:
        """The one rule for `key`. `body` is called when the grammar is written, and may ask for this rule."""
        if key not in self._recursive:
            self._recursive[key] = f"value{len(self._recursive)}"
            self._unwritten.append((self._recursive[key], body))
        return self._recursive[key]

    def terminal(self, body: str) -> str:
        return self._names.setdefault(body, f"TEXT{len(self._names)}")

    def literal(self, text: str) -> str:
        """An expression for exactly `text`. Special tokens go by id, as quoted text cannot match them."""
        parts: list[str] = []
        for piece in self._vocabulary.split_at_tags(text):
            if isinstance(piece, int):
                parts.append(f"<[{piece}]>")
            else:
                parts += map(_quoted, filter(None, _JSON_KEY.split(piece)))
        return " ".join(parts) or '""'

    def with_any_id(self, text: str) -> str:
        """A Lark expression for exactly `text`, except that any tool call id may replace the dummy id."""
        any_id = regex_terminal(f"[a-zA-Z0-9]{{{len(CALL_ID)}}}")
        return f" {any_id} ".join(map(self.literal, text.split(CALL_ID)))

    def text_without(self, mark: str) -> str:
        """A Lark expression for any text that lacks the first tag or word of the delimiter `mark`."""
        return self.terminal(_text_without(mark, rules=()))

    def text_until(self, closing: str, rules: Iterable[str] = ()) -> str:
        """An expression for text that matches all the terminals in `rules`, followed by `closing`.

        The text and the closing are one terminal, since a terminal for the text alone would consume the
        closing.
        """
        first = next(iter(self._vocabulary.split_at_tags(closing)), "")
        head = first if isinstance(first, str) else ""  # A Lark terminal can't hold a special token id.
        terminal = self.terminal(f"({_text_without(closing, rules)}) {_quoted(head)}")
        return f"{terminal} {self.literal(closing.removeprefix(head))}"

    def json(self, schema: dict[str, Any], space: str = " ") -> str:
        """An expression for JSON that fits a normalised schema, with `space` after commas and colons."""
        return self.rule(_json(schema, space))


def _json(schema: dict[str, Any], space: str = " ") -> str:
    # JSON gets fixed spacing, because a weak model can spend all its tokens on whitespace that is left free.
    spacing = {"whitespace_flexible": False, "item_separator": f",{space}", "key_separator": f":{space}"}
    return f"%json {json.dumps(schema | {'x-guidance': spacing})}"


def _text_without(mark: str, rules: Iterable[str]) -> str:
    if mark in ("'", '"'):
        # A quote ends an argument only before a comma or a parenthesis, so that a text can have apostrophes.
        barred = [lacking(regex_terminal(rf"{mark}\s*[,)]"))]
    else:
        # The mark is barred even when spelled in ordinary tokens, since replies are parsed as text.
        barred = [lacking(_quoted(each)) for each in re.findall(r"<[^<>\n]*>|[^<\s]+|<", mark)[:1]]
    return " & ".join([_ANY_TEXT, *rules, *barred])


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


@lru_cache(maxsize=256)
def _problem_with(grammar: str) -> str:
    """llguidance's error for a grammar, without the lines that quote the grammar. Empty if it is valid."""
    error = LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(grammar))
    return re.sub(r"^at \d+\(\d+\): ", "", " ".join(re.split(r"\n\s*\d+ \|", error)[0].split()))
