"""Where weights and logs live, and how a folder of weights appears whole or not at all."""

import asyncio
import os
import re
import shutil
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import msgspec

from arbor.errors import InvalidInput

CHECKPOINT_FORMAT = 1
MANIFEST_FILE = "arbor.json"


class Manifest(msgspec.Struct):
    """What a checkpoint folder says of itself."""

    format: int
    job_id: str
    base_model: str
    step: int


def write_manifest(folder: Path, job_id: str, base_model: str, step: int) -> None:
    (folder / MANIFEST_FILE).write_bytes(
        msgspec.json.encode(Manifest(CHECKPOINT_FORMAT, job_id, base_model, step))
    )


def read_manifest(folder: Path) -> Manifest | None:
    if not (folder / MANIFEST_FILE).is_file():
        return None
    manifest = msgspec.json.decode((folder / MANIFEST_FILE).read_bytes(), type=Manifest)
    if manifest.format > CHECKPOINT_FORMAT:
        raise InvalidInput(f"{folder} has checkpoint format {manifest.format}, from a newer Arbor")
    return manifest


class Folders:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.logs = root / "logs"
        self._staging = root / "staging"
        shutil.rmtree(self._staging, ignore_errors=True)
        self._staging.mkdir()

    def version(self, run_id: str, number: int) -> Path:
        return self.root / "runs" / run_id / "versions" / str(number)

    def checkpoint(self, run_id: str, name: str) -> Path:
        if not re.fullmatch(r"\w[\w.=+@ -]*", name) or len(name.encode()) > 200:
            raise InvalidInput(
                f"checkpoint_name {name!r} must be a plain name, not a path: up to 200 bytes of letters, "
                "digits, spaces and _.=+@-, starting with a letter or digit"
            )
        return self.root / "runs" / run_id / "checkpoints" / name

    def scratch(self) -> Path:
        """A path that nothing else has. Whatever is left there goes when the server next starts."""
        return self._staging / uuid.uuid4().hex

    @asynccontextmanager
    async def writing(self, target: Path, sync: bool) -> AsyncIterator[Path]:
        """An empty folder that takes the place of `target` if the block succeeds."""
        work = self.scratch()
        new = work / "new"
        new.mkdir(parents=True)
        try:
            yield new
            if sync:
                await asyncio.to_thread(_sync, *new.rglob("*"), new)
            target.parent.mkdir(parents=True, exist_ok=True)
            if target.exists():
                target.rename(work / "old")
            new.rename(target)
            if sync:
                await asyncio.to_thread(_sync, target.parent)
        finally:
            await discard(work)


async def discard(folder: Path) -> None:
    await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)


def _sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
