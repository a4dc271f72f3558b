"""A run and its checkpoints as users are told of them, by the routes and by `arbor runs`."""

from typing import Any

import msgspec

from arbor.protocol.run_state import RunState
from arbor.store.folders import Folders
from arbor.store.records import RunRecord
from arbor.store.tinker_paths import TinkerPath


def described(run: RunRecord, folders: Folders, disk_bytes: int) -> RunState:
    """A run's state as far as its record tells. A server knows more of a live run."""
    return RunState(
        job_id=run.id,
        name=run.name,
        kind=run.kind,
        owner=run.owner,
        state=run.public_state,
        waiting_for=None,
        error=run.public_error,
        warnings=run.public_warnings,
        created_at=run.created_at,
        ended_at=run.ended_at,
        end_reason=run.end_reason,
        base_model=run.model,
        started_from=run.started_from or run.model,
        parent=msgspec.to_builtins(run.parent),
        current_model=run.id,
        options=run.options_in_effect,
        option_sources=dict(run.option_sources),
        loop_options=run.loop_options,
        default_learning_rate=run.default_learning_rate,
        changes=msgspec.to_builtins(run.changes),
        max_staleness=None,
        earlier_steps=run.earlier_steps,
        step=run.step,
        policy_version=run.policy_version,
        metrics=run.metrics,
        best_evaluation=msgspec.to_builtins(run.best_evaluation),
        verdict=msgspec.to_builtins(run.verdict),
        groups=msgspec.structs.asdict(run.group_counts),
        open_groups=run.groups_in_open_step,
        metadata=run.metadata,
        checkpoints={name: str(folders.checkpoint(run.id, name)) for name in run.listed_checkpoints},
        last_checkpoint=next(reversed(run.listed_checkpoints), None),
        disk_bytes=disk_bytes,
    )


def described_checkpoints(run: RunRecord, folders: Folders) -> list[dict[str, Any]]:
    """A run's checkpoints, newest first. It blocks, since it reads their sizes from disk."""
    return [
        {
            "name": name,
            "step": saved.step,
            "created_at": saved.created_at,
            "path": str(folders.checkpoint(run.id, name)),
            "tinker_path": str(TinkerPath.of(run.id, name)) if run.has_tinker_paths else None,
            "disk_bytes": folders.size(run.id, name),
            "metadata": saved.metadata,
        }
        for name, saved in reversed(run.listed_checkpoints.items())
    ]
