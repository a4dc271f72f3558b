"""Patterns for a template's marks, as models really write them."""

import re

import regex

from arbor.chat.features import CALL_ID, NAME
from arbor.chat.layout import TAG, CallLayout

# Bounded and never given back, so that a reply of endless spaces is read in linear time.
GAP = r"\s{0,32}+"
NEVER = "(?!)"
_WORD = r"""[^\s<>"'(){}\[\]]{1,256}"""
_NAME = f"(?P<name>{_WORD})"

# gpt-oss's template has one way to begin a call or content, and the model's format, Harmony, allows several.
_CHANNEL, _RECIPIENT = rf"<\|channel\|>\w{{1,32}}+{GAP}", rf"to=functions\.{_NAME}{GAP}"
_FORMAT = rf"(?:<\|constrain\|>{GAP})?\w{{0,32}}+{GAP}<\|message\|>"
HARMONY_CALL = f"(?:{_CHANNEL}{_RECIPIENT}|{_RECIPIENT}{_CHANNEL}){_FORMAT}"
HARMONY_CONTENT = rf"<\|channel\|>(?:final|commentary){GAP}{_FORMAT}"
# Llama 3 may put this before a call.
PYTHON_TAG = r"(?:<\|python_tag\|>)?"


def is_harmony(calls: CallLayout) -> bool:
    return calls.opening == " to=functions."


def loose_pattern(text: str) -> str:
    """A pattern for this text with any spacing inside it, and none around it."""
    return GAP.join(map(_atom, re.findall(rf"(?:{TAG}){CALL_ID}|{TAG}|{NAME}|\w+|\S", text)))


def _atom(text: str) -> str:
    # Models often leave a call's id out, along with its tag.
    if text.endswith(CALL_ID):
        return f"(?:{regex.escape(text.removesuffix(CALL_ID))}{_WORD})?"
    return _NAME if text == NAME else regex.escape(text)


def opening_pattern(mark: str) -> str:
    """Beside a text, only the template's own line break is no part of it."""
    return loose_pattern(mark) + (r"\n?" if mark.endswith("\n") else "")


def closing_pattern(mark: str) -> str:
    return (r"\n?" if mark.startswith("\n") else "") + loose_pattern(mark)
