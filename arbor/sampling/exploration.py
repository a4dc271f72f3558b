"""Overriding an agent's near-greedy sampling settings, which would make all rollouts of a task alike."""

import hashlib
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from arbor.chat.conversation import prompt_key
from arbor.sampling.requests import SampleRequest

# For each sampling setting, a test for the values that would leave a group's rollouts too little variety.
_IS_TOO_NARROW: dict[str, Callable[[Any], bool]] = {
    "temperature": lambda value: value < 0.5,
    "top_p": lambda value: value < 0.5,
    "top_k": lambda value: 0 < value < 10,
    "min_p": lambda value: value > 0.2,
}


def exploring(request: SampleRequest, set_by_run: Collection[str]) -> SampleRequest:
    """Vary the seed of an agent's request by episode, and drop settings such as a temperature near 0.

    The run's options apply instead. Those that the run's user set, named in `set_by_run`, always do.
    """
    episode = request.episode
    if not episode or episode.validated_version is not None:
        return request
    if request.seed is not None:
        # The new seed depends on the prompt, so that an episode's turns draw different random numbers.
        parts = f"{request.seed} {episode.label}".encode() + prompt_key(request.prompts[0])
        request = replace(request, seed=int.from_bytes(hashlib.blake2b(parts, digest_size=8).digest()))
    if not (request.at_address or episode.is_for_training):
        return request
    dropped = {
        name
        for name, is_too_narrow in _IS_TOO_NARROW.items()
        if name in request.decoding and (name in set_by_run or is_too_narrow(request.decoding[name]))
    }
    kept = {name: value for name, value in request.decoding.items() if name not in dropped}
    return replace(request, decoding=kept)
