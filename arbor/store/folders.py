"""Where weights and logs live, and how a folder of weights appears whole or not at all."""

import asyncio
import os
import re
import shutil
import uuid
from collections.abc import AsyncIterator, Iterable
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path

from arbor.config.basics import GIB
from arbor.errors import InvalidInput, StorageFull
from arbor.store.records import RunRecord

# Work is refused before it takes the last of the disk, which logs and the database need.
_MIN_FREE_BYTES = 2**20


def relocated(model: str, root: Path) -> str:
    """A base model's stored path, rewritten to lie under `root` if it names a run's checkpoint or weights.

    Records and checkpoints hold the path that such a model had, and the storage may have moved since.
    """
    parts = Path(model).parts[-4:]
    of_a_run = Path(model).is_absolute() and parts[::2] in (("runs", "checkpoints"), ("runs", "versions"))
    return str(moved.resolve()) if of_a_run and (moved := root.joinpath(*parts)).is_dir() else model


def base_model_of(checkpoint: Path, stored_name: str) -> str:
    """What a checkpoint's files call its base model, relocated to the storage that the checkpoint is in."""
    return relocated(stored_name, checkpoint.parent.parent.parent.parent)


def require_disk_space(folder: Path, size: int) -> None:
    """Raises unless the folder's disk has room for `size` bytes. The folder need not exist yet."""
    free = shutil.disk_usage(next(filter(Path.exists, [folder, *folder.parents]))).free
    if free < (needed := size + _MIN_FREE_BYTES):
        raise StorageFull(
            f"the disk is full under {folder}: this needs {needed / GIB:.1f} GiB, and "
            f"{free / GIB:.1f} GiB is free; free some space and try again"
        )


def size_on_disk(folder: Path | str) -> int:
    """The bytes in a folder. Files that vanish while it is read are skipped."""
    size = 0
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            with suppress(OSError):
                size += (
                    size_on_disk(entry.path) if entry.is_dir(follow_symlinks=False) else entry.stat().st_size
                )
    return size


class Folders:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.logs, self.compiled = root / "logs", root / "compiled"
        self._runs, self._staging = root / "runs", root / "staging"

    def tidy(self) -> None:
        """Undo what the last server left half done. The caller must hold the storage's lock."""
        self._staging.mkdir(mode=0o700, exist_ok=True)
        for old in self._runs.glob("*/*/.*.replaced"):
            _settle(old.with_name(old.stem[1:]), trash=self.scratch())
        shutil.rmtree(self._staging, ignore_errors=True)
        self._staging.mkdir(mode=0o700, exist_ok=True)

    def settle_deletions(self, runs: list[RunRecord], alias_ids: Iterable[str]) -> None:
        """Settle folders that a crash left renamed to `.NAME.deleted`: restore those that are recorded."""
        # Only folders marked `.deleted` are removed. Otherwise a lost database would delete all weights.
        stored = {*(self.run(run.id) for run in runs), *map(self.run, alias_ids)}
        stored |= {self.checkpoint(run.id, name) for run in runs for name in run.checkpoints}
        for pattern in (".*.deleted", "*/checkpoints/.*.deleted"):
            for hidden in list(self._runs.glob(pattern)):
                folder = hidden.with_name(hidden.stem[1:])
                hidden.rename(folder) if folder in stored and not folder.exists() else shutil.rmtree(hidden)

    def run(self, run_id: str) -> Path:
        return self._runs / run_id

    def tokenizer(self, run_id: str) -> Path:
        return self._runs / run_id / "tokenizer"

    def helpers(self, run_id: str) -> Path:
        return self.run(run_id) / "helpers"

    def teacher(self, run_id: str) -> Path:
        return self._runs / run_id / "teacher"

    def run_holding(self, path: Path) -> str | None:
        """The id of the run or alias that has this resolved path; "" in the scratch area, else None."""
        if path.is_relative_to(runs := self._runs.resolve()):
            return "".join(path.relative_to(runs).parts[:1])
        return "" if path.is_relative_to(self._staging.resolve()) else None

    def version(self, run_id: str, number: int) -> Path:
        return self._runs / run_id / "versions" / str(number)

    def has_last_version(self, run: RunRecord) -> bool:
        """Whether the run's last published weights exist. A reboot or a user may have removed their files."""
        if run.weights_version is None:
            return True
        files = list(self.version(run.id, run.weights_version).glob("*"))
        return bool(files) and all(map(Path.exists, files))

    def all_versions(self) -> list[Path]:
        return list(self._runs.glob("*/versions/*"))

    def state(self, run_id: str, step: int) -> Path:
        """The folder of a run's saved state: a checkpoint that only crash recovery reads."""
        return self._runs / run_id / "state" / str(step)

    def saved_state(self, run: RunRecord) -> Path | None:
        return None if run.saved_step is None else self.state(run.id, run.saved_step)

    def oldest_state(self, run: RunRecord) -> Path | None:
        """The saved state that a rollback replays from, or None for the untrained policy."""
        folder = self.state(run.id, run.oldest_saved_step)
        return folder if run.oldest_saved_step or folder.exists() else None

    def unused_states(self, run: RunRecord) -> list[Path]:
        # A failed run's state stays, since it may be all that is left of its optimizer.
        after_failure = [run.saved_step] if run.error and run.started else []
        wanted = list(map(str, [run.saved_step, run.fallback_step] if run.live else after_failure))
        return [path for path in (self._runs / run.id / "state").glob("*") if path.name not in wanted]

    def profile(self, run_id: str, step: int) -> Path:
        return self._runs / run_id / "profiles" / f"step-{step}"

    def dataset(self, run_id: str) -> Path:
        return self._runs / run_id / "data" / "examples"

    def samples(self, run_id: str) -> Path:
        return self._runs / run_id / "data" / "samples" / "samples.db"

    def payloads(self, run_id: str) -> Path:
        return self._runs / run_id / "payloads"

    def leftovers(self, run: RunRecord) -> list[Path]:
        """The run's folders that can be deleted: weights, saved states and data that it no longer needs."""
        served = str(run.weights_version) if run.keeps_weights else None
        unused = [path for path in self.run(run.id).glob("versions/*") if path.name != served]
        if not run.live:
            unused += self.run(run.id).glob("data/*")
        if not (run.started or run.live):
            unused.append(self.tokenizer(run.id))
        can_go_on = run.live or (run.name and run.state == "succeeded")
        if (run.teacher or run.earlier_steps) and not can_go_on:
            unused.append(self.teacher(run.id))
        if run.options.get("helpers") and not can_go_on:
            unused.append(self.helpers(run.id))
        return unused + self.unused_states(run)

    def require_room(self, size: int = 0) -> None:
        require_disk_space(self.root, size)

    def write_synced(self, file: Path, content: bytes) -> None:
        """A new file that survives a power cut, along with any folders that it needs."""
        is_first = not file.parent.exists()
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
        _sync(file, *file.parents[: len(file.relative_to(self.root).parts) if is_first else 1])

    def checkpoint(self, run_id: str, name: str) -> Path:
        if not re.fullmatch(r"\w[\w.=+@ -]*", name) or len(name.encode()) > 200:
            raise InvalidInput(
                f"checkpoint_name {name!r} must be a plain name, not a path: up to 200 bytes of letters, "
                "digits, spaces and _.=+@-, starting with a letter or digit"
            )
        return self._runs / run_id / "checkpoints" / name

    def size(self, run_id: str, name: str) -> int:
        """A checkpoint's size in bytes."""
        return size_on_disk(self.checkpoint(run_id, name))

    def scratch(self) -> Path:
        """An unused path in the storage. What is left there is deleted when the server next starts."""
        return self._staging / uuid.uuid4().hex

    async def remove(self, folders: Iterable[Path]) -> None:
        """Delete folders. Each is renamed first, so its name is free at once and it is never half there."""
        await discard(*[folder.rename(self.scratch()) for folder in folders if folder.exists()])

    @asynccontextmanager
    async def deleting(self, folders: Iterable[Path]) -> AsyncIterator[None]:
        """Deletes folders around a block that removes their records. The block must not await.

        Each folder is hidden first, so that a crash leaves it whole and recorded, or neither.
        """
        with ExitStack() as undo:
            hidden = []
            for folder in filter(Path.exists, folders):
                hidden.append(folder.rename(folder.with_name(f".{folder.name}.deleted")))
                undo.callback(hidden[-1].rename, folder)
            _sync(*{each.parent for each in hidden})
            yield
            undo.pop_all()
        await self.remove(hidden)

    @asynccontextmanager
    async def writing(self, target: Path, sync: bool) -> AsyncIterator[Path]:
        """An empty folder that takes the place of `target` if the block succeeds."""
        new = self.scratch()
        new.mkdir()
        try:
            yield new
            if sync:
                await asyncio.to_thread(_sync, *new.rglob("*"), new)
            target.parent.mkdir(parents=True, exist_ok=True)
            if target.exists():
                target.rename(_aside(target))
            try:
                new.rename(target)
            finally:
                _settle(target, trash=new)
            if sync:
                await asyncio.to_thread(_sync, *target.parents[: len(target.relative_to(self.root).parts)])
        finally:
            await discard(new)


def _aside(target: Path) -> Path:
    return target.with_name(f".{target.name}.replaced")


def _settle(target: Path, trash: Path) -> None:
    """A folder is replaced by two renames. Put the old one back if the second did not happen."""
    if _aside(target).exists():
        _aside(target).rename(trash if target.exists() else target)


async def discard(*folders: Path) -> None:
    for folder in folders:
        await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)


def _sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
