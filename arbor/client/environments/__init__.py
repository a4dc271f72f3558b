"""Other libraries' environments by name, such as `reasoning-gym:chain_sum?max_terms=2`."""

import difflib
import importlib
import importlib.util
import json
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl

from arbor.errors import InvalidInput

if TYPE_CHECKING:
    from arbor.client.rollouts.episodes import Episode

Score = float | dict[str, float] | None

VALIDATION_TASKS = 64
# The LIBRARY in `LIBRARY:TASK` -> its import name, which is also the name of its module in this package.
_MODULES = {"reasoning-gym": "reasoning_gym", "textarena": "textarena", "verifiers": "verifiers"}
_MOST_CHOICES_SHOWN = 120


@dataclass(frozen=True, kw_only=True)
class Environment:
    """The tasks, validation set and rollout function that an environment gives to `arbor.train`."""

    tasks: Sequence[Any]
    validation: Sequence[Any] | None
    rollout: Callable[[Any, "Episode"], Score | Awaitable[Score]]

    @property
    def tasks_to_evaluate(self) -> Sequence[Any]:
        return self.validation or self.tasks[:VALIDATION_TASKS]


def load_environment(name: str) -> Environment:
    """`name` is `LIBRARY:TASK`, and may end with settings as a query string."""
    address, _, query = name.partition("?")
    prefix, _, task = address.partition(":")
    refuse_unknown("environment library", [prefix], _MODULES)
    if not task:
        raise InvalidInput(f"{name!r} names no environment; write {prefix}:NAME")
    settings = _settings(query)
    if importlib.util.find_spec(_MODULES[prefix]) is None:
        raise InvalidInput(f"{address} needs a library that is missing: install Arbor's extra `{prefix}`")
    environment: Environment = importlib.import_module(f"{__name__}.{_MODULES[prefix]}").load(task, settings)
    return environment


def refuse_unknown(what: str, names: Iterable[str], choices: Collection[str]) -> None:
    for name in names:
        if name in choices:
            continue
        if len(choices) <= _MOST_CHOICES_SHOWN:
            raise InvalidInput(f"unknown {what} {name!r}; the choices are {', '.join(sorted(choices))}")
        closest = ", ".join(difflib.get_close_matches(name, choices, n=10, cutoff=0))
        raise InvalidInput(f"unknown {what} {name!r}; the closest of {len(choices)} choices are {closest}")


def sampling_params(episode: "Episode") -> dict[str, Any]:
    """Validation is greedy, so that its score changes only when the policy does."""
    return {"temperature": 0} if episode.is_validation else {}


def _settings(query: str) -> dict[str, Any]:
    try:
        pairs = parse_qsl(query, keep_blank_values=True, strict_parsing=True)
    except ValueError:
        raise InvalidInput(f"cannot read the settings {query!r}; write NAME=VALUE&NAME=VALUE") from None
    return {name: _json_or_text(value) for name, value in pairs}


def _json_or_text(value: str) -> Any:
    try:
        return json.loads(value)
    except ValueError:
        return value
