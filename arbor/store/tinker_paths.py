"""The `tinker://` and `bt://loops:` forms of a checkpoint's name."""

from dataclasses import dataclass
from typing import Self

from arbor.errors import InvalidInput

TINKER, LOOPS = SCHEMES = "tinker://", "bt://loops:"
# A stored checkpoint's name begins with its kind. Without such a prefix, its kind is `weights`.
_PREFIXES = ("sampler_weights-", "external_weights-", "snapshots-")


@dataclass(frozen=True)
class TinkerPath:
    run_id: str
    kind: str
    label: str
    # How the path is spelt. Tinker's and Loops' schemes name the same checkpoints.
    scheme: str = TINKER

    def __post_init__(self) -> None:
        if self.kind != "weights" and f"{self.kind}-" not in _PREFIXES:
            raise InvalidInput(f"there is no kind of checkpoint {self.kind!r}")
        if self.kind == "weights" and self.label.startswith(_PREFIXES):
            raise InvalidInput(f"the name of a state cannot begin with {' or '.join(_PREFIXES)}")

    @classmethod
    def parse(cls, text: str, expected: str = TINKER) -> Self:
        scheme = next(filter(text.startswith, SCHEMES), expected)
        parts = text.removeprefix(scheme).split("/")
        if not text.startswith(scheme) or len(parts) != 3:
            raise InvalidInput(f"{text!r} is not a path such as {scheme}RUN/weights/NAME")
        return cls(parts[0], parts[1], parts[2], scheme)

    @classmethod
    def of(cls, run_id: str, name: str, scheme: str = TINKER) -> Self:
        kind, label = name.split("-", 1) if name.startswith(_PREFIXES) else ("weights", name)
        return cls(run_id, kind, label, scheme)

    @property
    def name(self) -> str:
        """The name under which the run's record lists the checkpoint."""
        return self.label if self.kind == "weights" else f"{self.kind}-{self.label}"

    def __str__(self) -> str:
        return f"{self.scheme}{self.run_id}/{self.kind}/{self.label}"
