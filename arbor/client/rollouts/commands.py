"""An agent in any language: a shell command that reads a task and prints a score."""

import asyncio
import json
import os
import signal
import tempfile
from contextlib import suppress
from typing import IO, Any

from arbor.client.rollouts.episodes import Episode, RolloutFunction
from arbor.client.types import Feedback
from arbor.errors import ProcessFailed

_TAIL_BYTES = 4000


def command_rollout(command: str) -> RolloutFunction:
    async def rollout(task: Any, episode: Episode) -> Any:
        # Files, since a pipe stays open for as long as any child that the command leaves behind.
        with (
            tempfile.TemporaryFile() as given,
            tempfile.TemporaryFile() as out,
            tempfile.TemporaryFile() as err,
        ):
            given.write(json.dumps(task, default=str).encode() + b"\n")
            given.seek(0)
            process = await asyncio.create_subprocess_shell(
                command, given, out, err, env=os.environ | episode.env, start_new_session=True
            )
            try:
                status = await process.wait()
            finally:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
            if status:
                raise ProcessFailed(f"`{command}` ended with status {status}:\n{_tail(err)}")
            return _score(command, _tail(out).rpartition("\n")[2].strip())

    return rollout


def _score(command: str, line: str) -> Any:
    """JSON, or a number or constant as Python or `bc` prints it."""
    with suppress(ValueError):
        return float(line)
    try:
        score = json.loads({"None": "null", "True": "true", "False": "false"}.get(line, line))
    except ValueError:
        raise ProcessFailed(
            f"the last line that `{command}` prints must be a number, a JSON object of numbers or null, "
            f"not {line!r:.200}"
        ) from None
    # Named numbers have no list, text or object among them.
    is_feedback = isinstance(score, dict) and any(
        isinstance(score.get(key), list | str | dict) for key in vars(Feedback())
    )
    return Feedback(**score) if is_feedback else score


def _tail(file: IO[bytes]) -> str:
    file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
    return file.read().decode(errors="replace").strip()
