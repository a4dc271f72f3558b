"""Turning what users pass to the clients into the bodies of requests."""

import os
import re
import string
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from arbor.client.connection import ApiRequest
from arbor.client.samples import Sample, read_samples
from arbor.errors import InvalidInput
from arbor.protocol.feedback import Feedback

Prompt = str | Sequence[Mapping[str, Any]]
# How a rollout is named: by a sample, a sample's or response's id, several of those, or an episode.
RolloutName = Sample | str | Sequence[Sample | str]
PostedMetrics = Mapping[str, float | None]
# A rollout's score: a number, named numbers or a `Feedback`. None leaves the rollout out.
Score = float | Mapping[str, float | None] | Feedback | None
# An evaluation's answers: for each task's name, a rollout and its reward.
PostedAnswers = Mapping[str, tuple[RolloutName, float]]
Json = dict[str, Any]

_RESPONSE_ID = re.compile(r"(chatcmpl-|cmpl-|resp_|msg_)[0-9a-f]{32}(:\d+)?")


def sampling(model: str, prompt: Prompt, episode: str | None, params: Json) -> ApiRequest[list[Sample]]:
    body = {"model": located(model), "messages": _messages(prompt), "logprobs": True, **params}
    return ApiRequest("POST", "chat/completions", read_samples, body, _in_episode(episode))


def sampling_of_row(model: str, prompt: Prompt, episode: str | None, params: Json) -> ApiRequest[Json]:
    body = {"model": model, "messages": _messages(prompt), "is_text": isinstance(prompt, str), **params}
    return ApiRequest("POST", "rows/completions", dict, body, _in_episode(episode))


def download(route: str, file: str | os.PathLike[str]) -> ApiRequest[int]:
    """A request that writes its answer to a new file, and gives the number of its lines."""
    return ApiRequest("GET", route, partial(write_new_file, file), reads_bytes=True)


def write_new_file(file: str | os.PathLike[str], lines: bytes) -> int:
    try:
        with Path(file).expanduser().open("xb") as stream:
            stream.write(lines)
    except OSError as error:
        raise InvalidInput(f"{file} cannot be written: {error.strerror}") from None
    return lines.count(b"\n")


def path_segment(name: str) -> str:
    # A URL drops a name of only dots, which would leave the address of the whole run.
    if name in ("", ".", ".."):
        raise InvalidInput(f"{name!r} cannot be the name of a checkpoint, an episode or an alias")
    return quote(name, safe="")


def batch(rollouts: Sequence[RolloutName], rewards: Sequence[Score] | None) -> list[Json]:
    rewards = [Feedback()] * len(rollouts) if rewards is None else rewards
    if len(rollouts) != len(rewards):
        raise ValueError(f"there are {len(rollouts)} rollouts but {len(rewards)} rewards")
    pairs = zip(rollouts, rewards, strict=True)
    items = [source(rollout) | item_fields(reward) for rollout, reward in pairs if reward is not None]
    if rewards and not items:
        raise ValueError("every reward is None, which leaves nothing to post")
    return items


def item_fields(score: Score) -> dict[str, Any]:
    """A score as the fields of a posted item, in plain Python numbers even if it held arrays or tensors."""
    feedback = score if isinstance(score, Feedback) else Feedback(score)
    reward = feedback.reward
    try:
        converted = {
            "reward": _floats(reward) if isinstance(reward, Mapping | None) else float(reward),
            "call_rewards": _floats(feedback.call_rewards),
            "advantage": _floats(feedback.advantage),
        }
    except (TypeError, ValueError) as error:
        raise type(error)(
            f"{score!r:.200} is no reward ({error}). A reward is a number or a dict of named numbers, "
            "and call_rewards, an advantage or a hint go in an arbor.Feedback"
        ) from None
    fields = converted | {"hint": feedback.hint, "metadata": feedback.metadata and dict(feedback.metadata)}
    return {name: value for name, value in fields.items() if value is not None}


def _floats(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(name): None if each is None else float(each) for name, each in value.items()}
    if isinstance(value := value.tolist() if hasattr(value, "tolist") else value, list | tuple):
        return list(map(float, value))
    return None if value is None else float(value)


def numbers(metrics: PostedMetrics | None) -> dict[str, float]:
    return {name: float(value) for name, value in (metrics or {}).items() if value is not None}


def located(model: str | os.PathLike[str]) -> str:
    """Make a local folder's path absolute, since the server may have another working directory."""
    name = os.fspath(model)
    # A folder that holds no model, such as `support`, must not hide the alias or the run of its name.
    is_local = os.path.isdir(name) and (os.sep in name or any(Path(name).glob("*config.json")))  # noqa: PTH112
    return os.path.abspath(name) if is_local else name  # noqa: PTH100


def with_models_located(options: Mapping[str, Any]) -> Json:
    """A run's or an evaluation's options, with `located` applied to each model that they name."""

    def locate(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(locate, value))
        return located(value) if isinstance(value, str | os.PathLike) else value

    return {
        name: locate(value) if name in ("teacher", "helpers") else value for name, value in options.items()
    }


def _messages(prompt: Prompt) -> list[Mapping[str, Any]]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)


def _in_episode(name: str | None) -> dict[str, str]:
    return {} if name is None else {"X-Arbor-Episode": episode_name(name)}


def episode_name(name: str) -> str:
    return quote(name, safe=string.punctuation)


def source(rollout: RolloutName) -> dict[str, Any]:
    if isinstance(rollout, str) and not _RESPONSE_ID.fullmatch(rollout):
        return {"episode": episode_name(rollout), "may_be_empty": True}
    samples = [rollout] if isinstance(rollout, Sample | str | Mapping) else rollout
    try:
        return {"sample_ids": [each if isinstance(each, str) else each.id for each in samples]}
    except (AttributeError, TypeError):
        raise ValueError(
            f"{rollout!r:.200} is no rollout. A rollout is a sample, a response's id, a list of those, "
            "or the name of an episode"
        ) from None
