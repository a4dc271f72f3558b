"""A run's teacher model: whether it suits the student, and keeping its weights as they were at the start.

A teacher's adapter, and a teacher model that lies in Arbor's storage, are copied into the run's folder, so
that the run that produced them can train on or be deleted. Any other model is pinned by its revision.
"""

import asyncio
import math
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from arbor.config.basics import TRAINABLE_QUANT_METHODS, Quantization
from arbor.config.run import RunOptions
from arbor.errors import ArborError, InvalidInput, TeacherGone
from arbor.protocol.filenames import ADAPTER_WEIGHTS
from arbor.protocol.messages import TeacherFolders
from arbor.sampling.models.catalog import Catalog
from arbor.sampling.models.model import MODEL_FILE_SUFFIXES, Folder, Model, Weights
from arbor.store.folders import Folders
from arbor.store.records import RunRecord, Teacher
from arbor.store.weights import shapes_in

_TRIES = 3


@dataclass(frozen=True)
class _FoundTeacher:
    teacher: Teacher
    # The teacher's folders that the run must copy, under the keys "model" and "adapter".
    to_copy: dict[str, Folder]


@dataclass(frozen=True)
class Teachers:
    catalog: Catalog
    folders: Folders

    async def describe(self, student: Model, options: RunOptions, user: str | None) -> Teacher | None:
        """Describe the teacher that a new run's options name, if any. Raises if that teacher is unsuited."""
        return (await self._find(student, options, user)).teacher if options.has_teacher else None

    async def keep(self, run_id: str, student: Model, options: RunOptions, user: str | None) -> Teacher:
        """Copy the teacher into the run's folder. Retry if its weights change meanwhile, as a run's can."""
        for _ in range(_TRIES):
            found = await self._find(student, options, user)
            with suppress(FileNotFoundError):
                await self._copy_into_run(run_id, {part: each.path for part, each in found.to_copy.items()})
                if all(folder.is_current for folder in found.to_copy.values()):
                    return found.teacher
        raise InvalidInput(f"teacher: {options.teacher} kept changing while it was read; name a checkpoint")

    async def keep_checkpoint(self, run_id: str) -> None:
        """Copy the checkpoint that a run resumes, to serve as the teacher that scores its hinted prompts."""
        state = self.folders.state(run_id, 0)
        part = "adapter" if (state / ADAPTER_WEIGHTS).exists() else "model"
        await self._copy_into_run(run_id, {part: state})

    async def folders_of(self, run: RunRecord) -> TeacherFolders | None:
        """The folders that the trainer loads the run's teacher from. Raises if any is gone or changed."""
        if not (teacher := run.teacher):
            kept = {folder.name: folder for folder in self.folders.teacher(run.id).glob("*")}
            return _teacher_folders(kept, on_demand=True) if kept else None
        parts = {part: self.folders.teacher(run.id) / part for part in teacher.copies}
        gone = f"the teacher {run.options['teacher']} was deleted or changed"
        if missing := [folder for folder in parts.values() if not any(folder.glob("*.safetensors"))]:
            raise TeacherGone(f"{gone}: put the run's copy of it back in {missing[0]}")
        if teacher.model:
            try:
                weights = await self.catalog.stored(teacher.model, run.owner, teacher.revision)
            except ArborError as error:
                raise TeacherGone(f"{gone}: {error}") from None
            parts["model"] = weights.model.folder.path
        return _teacher_folders(parts, quantization=teacher.quantization)

    async def _find(self, student: Model, options: RunOptions, user: str | None) -> _FoundTeacher:
        name = str(options.teacher)
        try:
            run = self.catalog.run_as_model(name, user)
            weights = await (self.catalog.last_weights(run) if run else self.catalog.find(name, user))
            await asyncio.to_thread(_require_suitable, weights.model, student, options)
        except ArborError as error:
            raise type(error)(f"teacher: {error}") from None
        model = weights.model
        is_own = model == student
        to_copy = {"adapter": weights.adapter} if weights.adapter else {}
        if not is_own and self.folders.run_holding(model.folder.path) is not None:
            to_copy["model"] = model.folder
        is_pinned = not is_own and "model" not in to_copy
        teacher = Teacher(
            context_length=model.context_length,
            embeddings=model.chat.vocabulary.size,
            adapter_parameters=await asyncio.to_thread(_adapter_parameters, weights),
            parameters=0 if is_own else round(model.size.weight_bytes("bfloat16") / 2),
            layer_activations=model.size.layer_activations,
            copies=list(to_copy),
            model=model.name if is_pinned else None,
            revision=model.revision if is_pinned else None,
            quantization=model.quantization,
        )
        return _FoundTeacher(teacher, to_copy)

    async def _copy_into_run(self, run_id: str, parts: dict[str, Path]) -> None:
        async with self.folders.writing(self.folders.teacher(run_id), sync=True) as staging:
            for part, source in parts.items():
                await asyncio.to_thread(copy_model_files, source, staging / part, self.folders)


def copy_model_files(source: Path, destination: Path, folders: Folders) -> None:
    as_it_was = Folder.at(source)
    files = [file for file in source.iterdir() if file.suffix in MODEL_FILE_SUFFIXES]
    folders.require_room(sum(file.stat().st_size for file in files))
    destination.mkdir(exist_ok=True)
    for file in files:
        shutil.copyfile(file, destination / file.name)
    as_it_was.require_current()  # A live run overwrites the memory of a version that it has deleted.


def _teacher_folders(
    parts: dict[str, Path], on_demand: bool = False, quantization: Quantization | None = None
) -> TeacherFolders:
    paths = {part: str(folder) for part, folder in parts.items()}
    return TeacherFolders(paths.get("model"), paths.get("adapter"), on_demand, quantization)


def _adapter_parameters(weights: Weights) -> int:
    shapes = shapes_in(weights.adapter.path / ADAPTER_WEIGHTS) if weights.adapter else {}
    return sum(map(math.prod, shapes.values()))


def _require_suitable(teacher: Model, student: Model, options: RunOptions) -> None:
    if teacher == student:
        return
    ours, theirs = (model.chat.tokenizer.get_vocab() for model in (student, teacher))
    # Only the student's tokens must match. The teacher may have extra tokens, which it never has to score.
    if differing := [token for token, number in ours.items() if theirs.get(token) != number]:
        raise InvalidInput(
            f"{teacher.name} has another tokenizer than {student.name}, so it cannot score that model's "
            f"tokens: {len(differing):,} differ, such as {min(differing, key=ours.__getitem__)!r}"
        )
    if teacher.quant_method not in (None, *TRAINABLE_QUANT_METHODS):
        raise InvalidInput(
            f"{teacher.name} is quantised with {teacher.quant_method}, which the trainer cannot load; "
            "use the model that it was made from"
        )
    if teacher.context_length < options.context_within(student.context_length):
        raise InvalidInput(
            f"{teacher.name} reads only {teacher.context_length} tokens; "
            "set max_context_length to that or less"
        )
