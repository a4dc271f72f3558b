"""How an episode's calls are sampled: a task's rollouts must differ, and a measurement must repeat."""

import hashlib
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from arbor.chat.conversation import prompt_key
from arbor.sampling.episode_watch import EpisodeActivity
from arbor.sampling.requests import SampleRequest

# For each sampling setting, a test for the values that would leave a group's rollouts too little variety.
_IS_TOO_NARROW: dict[str, Callable[[Any], bool]] = {
    "temperature": lambda value: value < 0.5,
    "top_p": lambda value: value < 0.5,
    "top_k": lambda value: 0 < value < 10,
    "min_p": lambda value: value > 0.2,
}


def in_its_episode(
    request: SampleRequest, activity: EpisodeActivity, set_by_run: Collection[str], follows_seeds: bool
) -> SampleRequest:
    """The request with the seed and the settings that its episode calls for.

    `set_by_run` names the options that the run's user set. `follows_seeds` is whether every engine does.
    """
    episode = request.episode
    assert episode
    is_measured = episode.draw or episode.validated_version is not None
    if episode.draw and (request.seed is None or episode.is_one_of_several):
        # A prompt that the agent repeats gets a new seed, or asking again would never give another reply.
        repeats = activity.count(prompt_key(request.prompts[0]))
        request = _seeded(request, f"{episode.draw} {repeats}")
    elif request.seed is not None and not is_measured:
        request = _seeded(request, episode.label)
    if request.helper:
        return request
    if episode.is_one_of_several or (request.at_address and not is_measured):
        return _exploring(request, set_by_run)
    # Without seeds only a greedy reply repeats, so it stands in for a lone sample at no named temperature.
    if episode.draw and request.n == 1 and not follows_seeds and "temperature" not in set_by_run:
        return replace(request, decoding={"temperature": 0} | request.decoding)
    return request


def _seeded(request: SampleRequest, label: str) -> SampleRequest:
    # The new seed depends on the prompt, so that an episode's turns draw different random numbers.
    parts = f"{request.seed} {label}".encode() + prompt_key(request.prompts[0])
    return replace(request, seed=int.from_bytes(hashlib.blake2b(parts, digest_size=8).digest()))


def _exploring(request: SampleRequest, set_by_run: Collection[str]) -> SampleRequest:
    """Drop an agent's settings such as a temperature near 0, and those that the run's user has set."""
    dropped = {
        name
        for name, is_too_narrow in _IS_TOO_NARROW.items()
        if name in request.decoding and (name in set_by_run or is_too_narrow(request.decoding[name]))
    }
    kept = {name: value for name, value in request.decoding.items() if name not in dropped}
    return replace(request, decoding=kept)
