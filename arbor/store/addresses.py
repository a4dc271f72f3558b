"""The `tinker://` form of a checkpoint's name."""

from dataclasses import dataclass
from typing import Self

from arbor.errors import InvalidInput

SCHEME = "tinker://"
KINDS = ("weights", "sampler_weights", "external_weights", "snapshots")


@dataclass(frozen=True)
class Address:
    run_id: str
    kind: str
    label: str

    @classmethod
    def parse(cls, text: str) -> Self:
        parts = text.removeprefix(SCHEME).split("/")
        if not text.startswith(SCHEME) or len(parts) != 3 or parts[1] not in KINDS:
            raise InvalidInput(f"{text!r} is not a path such as {SCHEME}RUN/weights/NAME")
        return cls(*parts)

    @classmethod
    def of(cls, run_id: str, name: str) -> Self:
        kind, _, label = name.partition("-")
        return cls(run_id, kind, label)

    @property
    def name(self) -> str:
        """Among its run's checkpoints."""
        return f"{self.kind}-{self.label}"

    def __str__(self) -> str:
        return f"{SCHEME}{self.run_id}/{self.kind}/{self.label}"
