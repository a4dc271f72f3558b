"""Writing a grammar in llguidance's dialect of Lark, which both engines and the trainer read."""

import json
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher

from arbor.chat.features import CALL_ID
from arbor.chat.vocabulary import Vocabulary
from arbor.errors import InvalidInput

_ANY = "(?s:.*)"
# JSON gets fixed spacing, because a weak model can spend all its tokens on whitespace that is left free.
_COMPACT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Splits a grammar's literal text after `{` and after the first key, as llguidance does for a JSON schema. It
# takes the longest literal and never backtracks, so an unsplit tool call would shut out a JSON answer.
_JSON_KEY = re.compile(r'(\{)("\w+")')


def either(alternatives: Iterable[str]) -> str:
    return f"({' | '.join(alternatives)})"


def regex_terminal(pattern: str) -> str:
    """Write a regular expression between Lark's slashes, escaping its slashes and line breaks."""
    escapes = {"/": r"\/", "\n": r"\n", "\r": r"\r"}
    return "/" + re.sub(r"\\.|[/\n\r]", lambda found: escapes.get(found[0], found[0]), pattern) + "/"


def can_enforce(pattern: str) -> bool:
    """Whether llguidance supports a JSON schema's `pattern`. It has no lookahead, for example."""
    return not _problem_with(f"start: %json {json.dumps({'type': 'string', 'pattern': pattern})}")


class Lark:
    """Builds a grammar. The methods return Lark expressions, and collect the definitions that are used."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._names: dict[str, str] = {}

    def grammar(self, start: str) -> str:
        """Return the grammar with this start rule. Raises InvalidInput if llguidance cannot enforce it."""
        definitions = [f"{name}: {body}" for body, name in self._names.items()]
        grammar = "\n".join([f"start: {start}", *definitions])
        if problem := _problem_with(grammar):
            raise InvalidInput(f"the JSON schema cannot be enforced: {problem}")
        return grammar

    def rule(self, body: str) -> str:
        return self._names.setdefault(body, f"rule{len(self._names)}")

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
        return self._terminal(self._text(mark, patterns=()))

    def text_until(self, closing: str, patterns: Iterable[str] = ()) -> str:
        """An expression for text that matches all the `patterns`, followed by `closing`.

        The text and the closing are one terminal, since a terminal for the text alone would consume the
        closing.
        """
        first = next(iter(self._vocabulary.split_at_tags(closing)), "")
        head = first if isinstance(first, str) else ""  # A Lark terminal can't hold a special token id.
        terminal = self._terminal(f"({self._text(closing, patterns)}) {_quoted(head)}")
        return f"{terminal} {self.literal(closing.removeprefix(head))}"

    def json(self, schema: dict[str, Any], lenient: bool = False) -> str:
        """An expression for JSON that fits the schema. With `lenient`, unsupported keywords are ignored."""
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': _COMPACT | {'lenient': lenient}})}")

    def _text(self, without: str, patterns: Iterable[str]) -> str:
        # Bar the delimiter `without` even when spelled in ordinary tokens, since replies are parsed as text.
        markers = re.findall(r"<[^<>\n]*>|[^<\s]+|<", without)[:1]
        barred = [f"~({regex_terminal(_ANY)} {_quoted(marker)} {regex_terminal(_ANY)})" for marker in markers]
        return " & ".join([*map(regex_terminal, [_ANY, *patterns]), *barred])

    def _terminal(self, body: str) -> str:
        return self._names.setdefault(body, f"TEXT{len(self._names)}")


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


@lru_cache(maxsize=256)
def _problem_with(grammar: str) -> str:
    """llguidance's error for a grammar, without the lines that quote the grammar. Empty if it is valid."""
    error = LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(grammar))
    return re.sub(r"^at \d+\(\d+\): ", "", " ".join(re.split(r"\n\s*\d+ \|", error)[0].split()))
