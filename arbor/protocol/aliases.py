"""What client and server tell each other of an alias: a stable model name over fixed weights."""

import hashlib
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from arbor.config.basics import Requirement
from arbor.protocol.changes import Comparison

ALIAS_KEY_PREFIX = "arbor-alias-"


class Gate(Struct, frozen=True):
    """The evaluation on which a promotion depends. It is stored by field name."""

    require: Requirement
    # The alias's version that the candidate was compared with.
    against: int
    verdict: Comparison
    difference: float
    interval: tuple[float, float]
    tasks: int

    @property
    def is_passed(self) -> bool:
        return self.verdict == "better" if self.require == "better" else self.verdict != "worse"

    def __str__(self) -> str:
        low, high = self.interval
        return (
            f"against version {self.against} on {self.tasks} task(s), the verdict is {self.verdict}: "
            f"{self.difference:+.3f}, with a 95% interval of {low:+.3f} to {high:+.3f}"
        )


@dataclass(frozen=True, kw_only=True)
class AliasState:
    """docs/reference.md describes the fields."""

    name: str
    version: int
    model: str
    previous_version: int | None
    created_at: float
    versions: list[dict[str, Any]]
    history: list[dict[str, Any]]
    keys: list[dict[str, Any]]
    keep_replies_hours: float
    keep_versions: int
    candidate: str | None

    @property
    def summary(self) -> str:
        before = f" A rollback would serve version {self.previous_version}." if self.previous_version else ""
        return f"{self.name} serves version {self.version}, from {self.model}.{before}"


def version_name(alias: str, number: int) -> str:
    """The model name of one of an alias's versions."""
    return f"{alias}@{number}"


def key_id(key: str) -> str:
    """The public name of an application's key. A client computes it, so that no key is ever in a URL."""
    return f"key-{hashlib.sha256(key.encode()).hexdigest()[:16]}"
