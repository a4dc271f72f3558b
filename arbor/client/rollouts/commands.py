"""An agent in any language: a shell command that reads a task and prints a score."""

import asyncio
import json
import os
import signal
import sys
import tempfile
from contextlib import suppress
from typing import IO, Any

from arbor.client.rollouts.episodes import Episode, RolloutFunction
from arbor.errors import ProcessFailed
from arbor.processes.guard import STOP
from arbor.protocol.feedback import Feedback

_ERROR_BYTES, _SCORE_BYTES = 4000, 2**20
# A key this long does not occur inside other text by chance.
_DISTINCTIVE_KEY_LENGTH = 8
# A wrapper process that kills the agent and its children when its stdin closes, as it does if we die.
_GUARD = [sys.executable, "-P", "-m", "arbor.processes.guard", "0"]


def command_rollout(command: str) -> RolloutFunction:
    async def rollout(task: Any, episode: Episode) -> Any:
        folder = episode._scratch_folder()
        environment = await asyncio.to_thread(_environment_for, episode)
        with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
            task_file = folder / "task.json"
            task_file.write_text(json.dumps(task, default=str) + "\n")
            shell = ["sh", "-c", 'exec sh -c "$1" < "$0"', str(task_file), command]
            guard = await asyncio.create_subprocess_exec(
                *[*_GUARD, str(folder), *shell],
                stdin=asyncio.subprocess.PIPE,
                stdout=out,
                stderr=err,
                env=environment,
                start_new_session=True,
            )
            try:
                status = await guard.wait()
            finally:
                await _end(guard)
            if status:
                raise ProcessFailed(f"`{command}` ended with status {status}:\n{_tail(err, _ERROR_BYTES)}")
            return _score(command, _tail(out, _SCORE_BYTES).rpartition("\n")[2].strip())

    return rollout


def _environment_for(episode: Episode) -> dict[str, str]:
    """The script's environment with the episode's settings, less any variable that has the user's key."""
    own_key = episode._run._client._connection.key

    def holds_key(value: str) -> bool:
        if len(own_key) >= _DISTINCTIVE_KEY_LENGTH:
            return own_key in value
        is_the_key = value.strip().removeprefix("tml-") == own_key or f":{own_key}@" in value
        return is_the_key and own_key not in ("", "none")

    return {name: value for name, value in os.environ.items() if not holds_key(value)} | episode.env


async def _end(guard: asyncio.subprocess.Process) -> None:
    assert guard.stdin
    with suppress(ProcessLookupError):
        guard.send_signal(STOP)
    await guard.wait()
    guard.stdin.close()
    # Kill what is left: the agent may have killed its wrapper `guard`, which on macOS also misses orphans.
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(guard.pid, signal.SIGKILL)


def _score(command: str, line: str) -> Any:
    """Parse the last line that an agent printed: JSON, or a number or constant as Python prints it."""
    with suppress(ValueError):
        return float(line)
    try:
        score = json.loads({"None": "null", "True": "true", "False": "false"}.get(line, line))
    except ValueError:
        raise ProcessFailed(
            f"the last line that `{command}` prints must be a number, a JSON object of numbers or null, "
            f"not {line!r:.200}"
        ) from None
    # An object is `Feedback` if one of its fields is no number. Otherwise it holds named rewards.
    is_feedback = isinstance(score, dict) and any(
        isinstance(score.get(key), list | str | dict) for key in vars(Feedback())
    )
    return Feedback(**score) if is_feedback else score


def _tail(file: IO[bytes], size: int) -> str:
    file.seek(max(0, file.seek(0, os.SEEK_END) - size))
    return file.read().decode(errors="replace").strip()
