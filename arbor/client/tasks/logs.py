"""Reading logged conversations, each with a reward or a thumb. The server checks their messages."""

import json
import os
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from arbor.client.tasks.reading import read_tasks
from arbor.config.basics import MAX_REWARD
from arbor.errors import InvalidInput, NothingToLearn
from arbor.protocol.user_files import json_objects


@dataclass(frozen=True)
class Logged:
    # The conversation's file and line, for error messages.
    place: str
    fields: dict[str, Any]
    reward: float
    # The reward against all the log's, so that neither the offset nor the scale of ratings matters.
    advantage: float


def read_logs(source: Any) -> list[Logged]:
    """`source` is a file of JSON lines, or anything that `read_tasks` takes."""
    rows = list(_rows(source))
    ratings = [_rating(place, fields) for place, fields in rows]
    # Beside rewards on another scale, a thumb counts as the best or the worst of them.
    scale = [0.0, 1.0, *(each for each in ratings if not isinstance(each, bool))]
    thumbs = {True: max(scale), False: min(scale)}
    rewards = [thumbs[each] if isinstance(each, bool) else each for each in ratings]
    if len(set(rewards)) == 1:
        raise NothingToLearn(
            "all the logged conversations are rated alike, so there is nothing to compare. Add others, or "
            "if all are good, train on them with a fine-tuning job"
        )
    mean, spread = statistics.fmean(rewards), statistics.pstdev(rewards)
    return [
        Logged(place, _conversation_in(fields), reward, (reward - mean) / spread)
        for (place, fields), reward in zip(rows, rewards, strict=True)
    ]


def _conversation_in(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The row as JSON. A table's other columns, such as times, become text, and SDKs' messages dicts."""

    def plain(value: Any) -> Any:
        return value.model_dump() if hasattr(value, "model_dump") else str(value)

    return dict(json.loads(json.dumps(dict(fields), default=plain)))


def _rows(source: Any) -> Iterable[tuple[str, Any]]:
    is_file = isinstance(source, str | os.PathLike)
    if not is_file or Path(source).suffix.lower() == ".parquet":
        name = os.fspath(source) if is_file else "logs"
        return [(f"{name}, row {number}", row) for number, row in enumerate(read_tasks(source), start=1)]
    if Path(source).suffix.lower() in (".csv", ".tsv", ".xlsx"):
        raise InvalidInput(f"{source}: a log must be JSON lines or Parquet, since a conversation is no cell")
    try:
        rows = list(json_objects(os.fspath(source), Path(source).expanduser().read_bytes()))
    except OSError as error:
        raise InvalidInput(f"{source}: it cannot be read ({error.strerror or error})") from None
    if not rows:
        raise InvalidInput(f"{source} has no conversations")
    return rows


def _rating(place: str, fields: Any) -> float | bool:
    if not isinstance(fields, Mapping):
        raise InvalidInput(f"{place}: a logged conversation is a dict, not {type(fields).__name__}")
    reward, label = fields.get("reward"), fields.get("label")
    if reward is None and label is None:
        keys = ", ".join(str(key) for key, value in fields.items() if value is not None)[:200]
        raise InvalidInput(f'{place}: it must have a "reward" or a "label"; its keys are {keys or "none"}')
    if label not in (None, True, False):  # 1 and 0 equal those two.
        raise InvalidInput(
            f"{place}: label must be true or false, not {_shown(label)}. A score goes in reward"
        )
    if not (reward is None or (isinstance(reward, int | float) and abs(reward) <= MAX_REWARD)):
        raise InvalidInput(f"{place}: reward must be a number within ±{MAX_REWARD:g}, not {_shown(reward)}")
    if None not in (reward, label) and reward != label:
        raise InvalidInput(f"{place}: it has both a reward and a label; keep one")
    return bool(label) if reward is None else reward if isinstance(reward, bool) else float(reward)


def _shown(value: object) -> str:
    return json.dumps(value, default=repr)[:60]
