"""Regular expressions for a template's marks, such as <tool_call>, that allow for how models vary them."""

import re

import regex

from arbor.chat.features import CALL_ID, NAME
from arbor.chat.layout import TAG, CallLayout

# Optional whitespace. It is bounded and possessive, so that a reply of endless spaces is read in linear time.
GAP = r"\s{0,32}+"
NEVER = "(?!)"
_WORD = r"""[^\s<>"'(){}\[\]]{1,256}"""
_NAME = f"(?P<name>{_WORD})"

# gpt-oss's format, Harmony, allows several ways to begin a call or content, and its template shows only one.
_CHANNEL, _RECIPIENT = rf"<\|channel\|>\w{{1,32}}+{GAP}", rf"to=functions\.{_NAME}{GAP}"
_FORMAT = rf"(?:<\|constrain\|>{GAP})?\w{{0,32}}+{GAP}<\|message\|>"
HARMONY_CALL = f"(?:{_CHANNEL}{_RECIPIENT}|{_RECIPIENT}{_CHANNEL}){_FORMAT}"
HARMONY_CONTENT = rf"<\|channel\|>(?:final|commentary){GAP}{_FORMAT}"
# Llama 3 may write this tag before a tool call, though its template does not show the tag.
PYTHON_TAG = r"(?:<\|python_tag\|>)?"


def is_harmony(calls: CallLayout) -> bool:
    return calls.opening == " to=functions."


def loose_pattern(text: str) -> str:
    """A pattern that matches `text` with any spacing between its words, and no spacing around it."""
    return GAP.join(map(_atom, re.findall(rf"(?:{TAG}){CALL_ID}|{TAG}|{NAME}|\w+|\S", text)))


def _atom(text: str) -> str:
    # A tool call's id and the tag before it are matched as optional, since models often leave them out.
    if text.endswith(CALL_ID):
        return f"(?:{regex.escape(text.removesuffix(CALL_ID))}{_WORD})?"
    return _NAME if text == NAME else regex.escape(text)


def opening_pattern(mark: str) -> str:
    """A regex for an opening delimiter. It consumes a line break after it only if `mark` ends with one."""
    return loose_pattern(mark) + (r"\n?" if mark.endswith("\n") else "")


def closing_pattern(mark: str) -> str:
    """A regex for a closing delimiter. It consumes a line break before it only if `mark` starts with one."""
    return (r"\n?" if mark.startswith("\n") else "") + loose_pattern(mark)
