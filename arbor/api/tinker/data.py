"""Reading and checking a forward or forward/backward request, so that no bad datum reaches the trainer."""

import math
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from arbor.api.tinker.wire import NUMPY_TYPES
from arbor.errors import InvalidInput, TooLarge
from arbor.protocol.tokens import floats
from arbor.store.tinker_calls import Datum, ForwardBackwardCall, TinkerLoss

# A sparse tensor can stand for far more than its bytes.
MAX_TARGETS = 2**23

_RL_INPUTS = ("target_tokens", "logprobs", "advantages")
# Each loss's inputs, and its settings with their defaults.
_LOSSES: dict[str, tuple[tuple[str, ...], dict[str, float]]] = {
    "cross_entropy": (("target_tokens", "weights"), {}),
    "importance_sampling": (_RL_INPUTS, {}),
    "ppo": (_RL_INPUTS, {"clip_low_threshold": 0.8, "clip_high_threshold": 1.2}),
    "cispo": (_RL_INPUTS, {"clip_low_threshold": 0.0, "clip_high_threshold": 4.0}),
    "dro": (_RL_INPUTS, {"beta": 0.05}),
    "gspo": (
        (*_RL_INPUTS, "sequence_ratio_mask"),
        {"clip_low_threshold": 0.9997, "clip_high_threshold": 1.0004},
    ),
}


def read_forward_backward(request: Any, vocabulary: int, context: int) -> ForwardBackwardCall:
    """`request` is a plain protobuf `ForwardBackwardRequest`."""
    if (loss := request.loss_fn) == "stable_reinforce":
        raise InvalidInput(
            "the definition of stable_reinforce is not public; use loss_fn=importance_sampling"
        )
    if loss not in _LOSSES:
        raise InvalidInput(f"there is no loss {loss!r}; use one of {', '.join(_LOSSES)}")
    if not request.data:
        raise InvalidInput("the request has no data")
    settings, data, room = _settings(request), [], MAX_TARGETS
    for index, message in enumerate(request.data):
        try:
            data.append(_datum(message, loss, vocabulary, context, room))
        except (ValueError, IndexError) as error:  # Ours, or numpy's for data that does not fit its shape.
            raise InvalidInput(f"datum {index}: {error}") from None
        room -= len(data[-1].targets)
    settings["dro_beta"] = settings.pop("beta", 0.0)
    return ForwardBackwardCall(data, cast(TinkerLoss, loss), not request.forward_only, **settings)


def _settings(request: Any) -> dict[str, float]:
    settings, asked = dict(_LOSSES[request.loss_fn][1]), dict(request.loss_fn_config)
    for name, value in request.loss_fn_config_v2.items():
        asked[name] = value.number if value.HasField("number") else math.nan
    for name, value in asked.items():
        if name not in settings:
            known = ", ".join(settings) or "none"
            raise InvalidInput(f"loss_fn_config: {request.loss_fn} has no setting {name!r}; it has {known}")
        if not value >= 0 or (value == math.inf and name != "clip_high_threshold"):
            raise InvalidInput(f"loss_fn_config: {name} must be a number, and not negative")
    settings |= asked
    if settings.get("clip_low_threshold", 0) > settings.get("clip_high_threshold", 0):
        raise InvalidInput("loss_fn_config: clip_low_threshold is above clip_high_threshold")
    return settings


def _datum(message: Any, loss: str, vocabulary: int, context: int, room: int) -> Datum:
    if not all(chunk.HasField("encoded_text") for chunk in message.model_input):
        raise InvalidInput("only text is supported")
    tokens = np.frombuffer(b"".join(chunk.encoded_text.tokens for chunk in message.model_input), "<i4")
    if not 0 < len(tokens) <= context:
        raise InvalidInput(f"it has {len(tokens)} tokens, and the model takes 1 to {context}")
    names = _LOSSES[loss][0]
    if odd := sorted(set(message.loss_fn_inputs) ^ set(names)):
        faults = (f"{name} is {'missing' if name in names else 'not one of them'}" for name in odd)
        raise InvalidInput(f"{loss} takes {', '.join(names)}, but {' and '.join(faults)}")

    inputs = {name: _array(message.loss_fn_inputs[name], room) for name in names}
    targets = inputs.pop("target_tokens")
    columns = targets.shape[1] if targets.ndim == 2 and loss == "cross_entropy" else None
    shape = (len(tokens), columns) if columns else (len(tokens),)
    for name, values in (inputs | {"target_tokens": targets}).items():
        if values.shape != shape:
            raise InvalidInput(f"{name} has the shape {list(values.shape)}, not {list(shape)}")
        if not np.isfinite(values).all():
            raise InvalidInput(f"{name} holds a value that is not finite")
    for name, ids in (("model_input", tokens), ("target_tokens", targets)):
        if ids.dtype.kind != "i" or ids.min() < 0 or ids.max() >= vocabulary:
            raise InvalidInput(f"{name} must hold token ids from 0 to {vocabulary - 1}")

    flat = {name: floats(values.ravel()) for name, values in inputs.items()}
    return Datum(
        tokens.astype(np.int32),
        targets.ravel().astype(np.int32),
        columns,
        advantages=flat["weights" if "weights" in flat else "advantages"],
        logprobs=flat.get("logprobs"),
        ratio_mask=flat.get("sequence_ratio_mask"),
    )


def _array(tensor: Any, room: int) -> NDArray[Any]:
    if tensor.dtype not in NUMPY_TYPES:
        raise InvalidInput("tensors must be of float32 or int64")
    dtype, shape = NUMPY_TYPES[tensor.dtype], tuple(tensor.shape)
    if math.prod(shape) > room:
        raise TooLarge(f"a request may have {MAX_TARGETS} targets; send the data in several calls")
    if not tensor.HasField("sparse_csr"):
        return np.frombuffer(tensor.dense, dtype).reshape(shape or -1)
    sparse, array = tensor.sparse_csr, np.zeros(shape, dtype)
    columns = np.frombuffer(sparse.col_indices, "<i8")
    rows = np.frombuffer(sparse.crow_indices, "<i8").searchsorted(np.arange(len(columns)), "right") - 1
    array[rows, columns] = np.frombuffer(sparse.values, dtype)
    return array
