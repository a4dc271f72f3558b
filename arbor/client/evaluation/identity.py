"""Telling whether two calls measure their validation scores in the same way."""

import hashlib
import json
import re
from collections.abc import Sequence
from typing import Any

# What is hashed, in this order, into the fingerprint that says how validation scores were measured.
_PARTS = ("tasks", "settings", "code")


def measure_of(tasks: Sequence[Any], settings: object, facts_of_code: list[str]) -> str:
    """A fingerprint of how scores are measured: digests of the tasks, the settings and the scoring code."""
    return "-".join(map(digest_of, (list(tasks), settings, facts_of_code)))


def digest_of(value: object) -> str:
    text = json.dumps(_ordered(value), default=_words_of)
    return hashlib.blake2b(text.encode(), digest_size=6).hexdigest()


def what_differs(measure: str, earlier: str | None) -> str:
    if not earlier:
        return "the checkpoint best does not say how it was measured"
    pairs = zip(_PARTS, measure.split("-"), earlier.split("-"), strict=False)
    return f"validation has other {' and '.join(part for part, new, old in pairs if new != old)} now"


def text_of(value: object) -> str:
    """The value's `repr` without memory addresses, which differ from process to process."""
    return re.sub(r" at 0x[0-9A-Fa-f]+", "", repr(value))


def _ordered(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _ordered(value[key]) for key in sorted(value, key=str)}
    return list(map(_ordered, value)) if isinstance(value, list | tuple) else value


def _words_of(value: object) -> list[str]:
    """The words in an object's `repr` or attributes, for hashing. Sorted, since a set's order varies."""
    has_text = type(value).__repr__ is not object.__repr__
    return sorted(re.findall(r"\w+", text_of(value if has_text else getattr(value, "__dict__", value))))
