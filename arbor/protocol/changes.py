"""The turns in a run's course: other options, a rollback, or a chosen rate. And how the run ended up."""

import json
from collections.abc import Mapping
from typing import Any, Literal

from msgspec import Struct

Cause = Literal["request", "collapse", "trial"]
# For each option that differs, its old and its new value.
Differences = dict[str, tuple[Any, Any]]
Comparison = Literal["better", "worse", "unclear"]

_SHOWN_CHARACTERS = 60


class Change(Struct, frozen=True):
    """The steps after `step` train under other options. It is stored by field name."""

    step: int
    at: float
    cause: Cause
    text: str
    options: Differences
    # If the step trained nothing but replaced the weights, the earlier step that they were rebuilt from.
    restored_step: int | None = None


class Verdict(Struct, frozen=True):
    """A client's closing word on a run. `verdict` is None if the run was not validated."""

    verdict: Comparison | None
    text: str


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> Differences:
    return {name: (old.get(name), new.get(name)) for name in {**old, **new} if old.get(name) != new.get(name)}


def in_words(options: Differences) -> str:
    def shown(value: object) -> str:
        return (f"{value:g}" if isinstance(value, float) else json.dumps(value))[:_SHOWN_CHARACTERS]

    return ", ".join(f"{name} from {shown(old)} to {shown(new)}" for name, (old, new) in options.items())
