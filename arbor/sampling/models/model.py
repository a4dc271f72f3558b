"""What the server knows of a model, which it never loads itself."""

from dataclasses import dataclass, field
from pathlib import Path

from arbor.errors import ModelNotFound
from arbor.processes.memory import ModelSize
from arbor.sampling.models.chat import Chat
from arbor.store.weights import Shapes, fingerprint


@dataclass(frozen=True)
class Folder:
    """A folder at one moment. A checkpoint saved again under the same path is another Folder."""

    path: Path
    stamp: tuple[int, int]

    @classmethod
    def at(cls, path: Path) -> "Folder":
        status = path.stat()
        return cls(path, (status.st_ino, status.st_mtime_ns))


@dataclass(frozen=True)
class Model:
    """Full weights that workers and trainers can start from."""

    name: str = field(compare=False)
    folder: Folder
    chat: Chat = field(compare=False)
    context_length: int = field(compare=False)
    vocabulary: int = field(compare=False)
    shapes: Shapes = field(compare=False)
    size: ModelSize = field(compare=False)

    def revision(self) -> str:
        """The commit of a model from the hub, which names its folder. Otherwise its files' fingerprint."""
        return fingerprint(self.folder.path) if Path(self.name).is_absolute() else self.folder.path.name

    def require_revision(self, revision: str | None) -> None:
        if self.revision() != revision:
            raise ModelNotFound(f"the weights in {self.name} are not those that the run began with")


@dataclass(frozen=True)
class Weights:
    """Something to sample from: a model, and perhaps an adapter on top."""

    model: Model
    adapter: Folder | None = None
    rank: int = field(default=0, compare=False)
    # The training step that produced it.
    step: int = field(default=0, compare=False)
