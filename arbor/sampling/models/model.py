"""What the server knows of a model, which it never loads itself."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from arbor.chat.chat import Chat
from arbor.config.basics import Quantization
from arbor.errors import BaseModelChanged, InvalidInput
from arbor.sampling.models.size import ModelSize
from arbor.store.fingerprints import fingerprint
from arbor.store.weights import Shapes

MODEL_FILE_SUFFIXES = (".json", ".safetensors", ".jinja", ".txt", ".model", ".tiktoken")


@dataclass(frozen=True)
class Folder:
    """A model's folder with its files' sizes and times, so that it compares unequal once a file changes."""

    path: Path
    stamp: frozenset[tuple[int, ...]]

    @classmethod
    def at(cls, path: Path) -> "Folder":
        with suppress(OSError), os.scandir(path) as entries:
            files = [
                entry.stat()
                for entry in entries
                if entry.name.endswith(MODEL_FILE_SUFFIXES) and entry.is_file()
            ]
            return cls(path, frozenset((each.st_ino, each.st_size, each.st_ctime_ns) for each in files))
        return cls(path, frozenset())

    @property
    def is_current(self) -> bool:
        return Folder.at(self.path) == self

    def require_current(self) -> None:
        if not self.is_current:
            raise InvalidInput(f"{self.path} was saved again or deleted while it was read; try again")

    @contextmanager
    def reading(self) -> Iterator[None]:
        """If the block fails and the folder has changed meanwhile, report the change as the cause."""
        try:
            yield
        except Exception:
            self.require_current()
            raise


@dataclass(frozen=True)
class Model:
    """Full weights that workers and trainers can start from."""

    name: str = field(compare=False)
    folder: Folder
    chat: Chat = field(compare=False)
    context_length: int = field(compare=False)
    shapes: Shapes = field(compare=False)
    size: ModelSize = field(compare=False)
    # A digest of the model's files, as they were when the server read the folder.
    fingerprint: str = field(compare=False)
    # How the model's files are quantised, if they are.
    quant_method: str | None = field(default=None, compare=False)
    # The model's tokenizer and config files, kept for checkpoints in case its folder is removed.
    side_files: dict[str, bytes] = field(default_factory=dict, compare=False, repr=False)
    # The Jinja text of a chat template that overrides the one in the model's folder, if any.
    other_template: str | None = field(default=None, compare=False)
    # How processes hold the weights. In 4 bits they are another model, which gives other replies.
    quantization: Quantization | None = None

    def quantised(self, quantization: Quantization | None) -> "Model":
        if quantization in (None, self.quantization):
            return self
        require_quantisable(self.name, self.quant_method)
        return replace(self, quantization=quantization, size=self.size.quantised(quantization))

    @property
    def renders_briefly(self) -> bool:
        """Whether a short prompt takes little time: the template has been probed, and is no user's code."""
        return self.chat.is_warm and self.other_template is None

    @property
    def revision(self) -> str:
        """What identifies the weights: a hub model's commit, or a local model's fingerprint."""
        return self.fingerprint if Path(self.name).is_absolute() else self.folder.path.name

    def has_revision(self, revision: str) -> bool:
        return self.revision.startswith(revision)

    def require_revision(self, revision: str) -> None:
        if not self.has_revision(revision):
            raise BaseModelChanged(
                f"the weights, config or tokenizer in {self.name} are not those that the run began with; "
                "put those back"
            )

    async def require_unchanged(self) -> None:
        """Raises if the model's files have changed. Call it before and after another process reads them."""
        if self.folder.is_current:
            return
        with suppress(OSError):
            in_full = Path(self.name).is_absolute()
            if await asyncio.to_thread(fingerprint, self.folder.path, in_full) == self.fingerprint:
                return
        raise BaseModelChanged(
            f"the weights, config or tokenizer in {self.name} were changed or removed, "
            "and are not those that the run began with"
        )


def require_quantisable(name: str, quant_method: str | None) -> None:
    if quant_method not in (None, "nf4"):
        raise InvalidInput(
            f"quantization: {name} is already quantised with {quant_method}; "
            "use the model that it was made from"
        )


@dataclass(frozen=True)
class Weights:
    """Something to sample from: a model, and perhaps an adapter on top."""

    model: Model
    adapter: Folder | None = None
    rank: int = field(default=0, compare=False)
    # The names of the layers that the adapter covers, such as `q_proj`.
    layers: frozenset[str] = field(default=frozenset(), compare=False)
    # The training step that produced these weights.
    step: int = field(default=0, compare=False)

    def quantised(self, quantization: Quantization | None) -> "Weights":
        return replace(self, model=self.model.quantised(quantization))
