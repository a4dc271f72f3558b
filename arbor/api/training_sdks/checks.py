"""Checking the data of a forward or forward/backward call, so that no bad datum reaches the trainer."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from arbor.errors import InvalidInput, TooLarge
from arbor.runs.tinker.run import TinkerRun
from arbor.store.tinker_calls import Datum

T = TypeVar("T")
Array = NDArray[Any]

# The most target tokens in one request. The limit on body size is not enough, since sparse tensors expand.
MAX_TARGETS = 2**23


@dataclass
class DataChecks:
    """Checks the data of one training call against the model's vocabulary and context."""

    vocabulary: int
    context: int
    room: int = MAX_TARGETS

    @classmethod
    async def of(cls, run: TinkerRun) -> Self:
        model = await run.model()
        return cls(model.chat.vocabulary.size, run.options.context_within(model.context_length))

    def read_all(self, messages: Sequence[T], read: Callable[[T], Datum]) -> list[Datum]:
        if not messages:
            raise InvalidInput("the request has no data")
        data = []
        for index, message in enumerate(messages):
            try:
                data.append(read(message))
            # The checks raise ValueError, and numpy raises the others for data that does not fit its shape.
            except (ValueError, IndexError, TypeError, OverflowError) as error:
                raise InvalidInput(f"datum {index}: {error}") from None
            self.room -= len(data[-1].targets)
        return data

    def require_room(self, shape: Sequence[int]) -> None:
        if math.prod(shape) > self.room:
            raise TooLarge(f"a request may have {MAX_TARGETS} targets; send the data in several calls")

    def require_input(self, tokens: Array) -> None:
        if not 0 < len(tokens) <= self.context:
            raise InvalidInput(f"it has {len(tokens)} tokens, and the model takes 1 to {self.context}")
        self.require_ids("model_input", tokens)

    def require_ids(self, name: str, ids: Array) -> None:
        if ids.dtype.kind != "i" or ids.min() < 0 or ids.max() >= self.vocabulary:
            raise InvalidInput(f"{name} must hold token ids from 0 to {self.vocabulary - 1}")


def require_names(
    loss: str, given: Collection[str], needed: Sequence[str], optional: Sequence[str] = ()
) -> None:
    if odd := sorted((set(given) - set(optional)) ^ set(needed)):
        faults = (f"{name} is {'missing' if name in needed else 'not one of them'}" for name in odd)
        raise InvalidInput(f"{loss} takes {', '.join([*needed, *optional])}, but {' and '.join(faults)}")


def columns_of(loss: str, tokens: Array, inputs: Mapping[str, Array]) -> int | None:
    """How many targets each token has if `target_tokens` is 2-D, or else None. Refuses mismatched shapes."""
    targets = inputs["target_tokens"]
    columns = targets.shape[1] if targets.ndim == 2 and loss == "cross_entropy" else None
    shape = (len(tokens), columns) if columns else (len(tokens),)
    for name, values in inputs.items():
        if values.shape != shape:
            raise InvalidInput(f"{name} has the shape {list(values.shape)}, not {list(shape)}")
    return columns


def require_finite(name: str, values: Array) -> None:
    if not (np.abs(values) <= np.finfo(np.float32).max).all():
        raise InvalidInput(f"{name} holds a value that is not finite")


def loss_settings(loss: str, defaults: dict[str, float], asked: dict[str, float]) -> dict[str, Any]:
    """A loss's checked settings over its defaults, as fields for a `ForwardBackwardCall`."""
    for name, value in asked.items():
        if name not in defaults:
            known = ", ".join(defaults) or "none"
            raise InvalidInput(f"loss_fn_config: {loss} has no setting {name!r}; it has {known}")
        if not value >= 0 or (value == math.inf and name != "clip_high_threshold"):
            raise InvalidInput(f"loss_fn_config: {name} must be a number, and not negative")
    settings = defaults | asked
    if settings.get("clip_low_threshold", 0) > settings.get("clip_high_threshold", 0):
        raise InvalidInput("loss_fn_config: clip_low_threshold is above clip_high_threshold")
    if settings.get("label_smoothing", 0) >= 0.5:
        raise InvalidInput("loss_fn_config: label_smoothing must be below 0.5")
    common = ("clip_low_threshold", "clip_high_threshold", "beta")
    return {name: settings.pop(name) for name in common if name in settings} | {"other_settings": settings}
