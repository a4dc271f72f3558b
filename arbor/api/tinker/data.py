"""Reading a forward or forward/backward request from its protobuf message."""

import math
from functools import partial
from typing import Any, cast

import numpy as np

from arbor.api.tinker.wire import NUMPY_TYPES
from arbor.api.training_sdks.checks import (
    Array,
    DataChecks,
    columns_of,
    loss_settings,
    require_finite,
    require_names,
)
from arbor.errors import InvalidInput
from arbor.protocol.tokens import floats
from arbor.store.tinker_calls import Datum, ForwardBackwardCall, TinkerLoss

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


def read_forward_backward(request: Any, checks: DataChecks) -> ForwardBackwardCall:
    """`request` is a plain protobuf `ForwardBackwardRequest`."""
    if (loss := request.loss_fn) == "stable_reinforce":
        raise InvalidInput(
            "the definition of stable_reinforce is not public; use loss_fn=importance_sampling"
        )
    if loss not in _LOSSES:
        raise InvalidInput(f"there is no loss {loss!r}; use one of {', '.join(_LOSSES)}")
    asked = dict(request.loss_fn_config)
    for name, value in request.loss_fn_config_v2.items():
        asked[name] = value.number if value.HasField("number") else math.nan
    settings = loss_settings(loss, _LOSSES[loss][1], asked)
    data = checks.read_all(request.data, partial(_datum, loss, checks))
    return ForwardBackwardCall(data, cast(TinkerLoss, loss), not request.forward_only, **settings)


def _datum(loss: str, checks: DataChecks, message: Any) -> Datum:
    if not all(chunk.HasField("encoded_text") for chunk in message.model_input):
        raise InvalidInput("only text is supported")
    tokens = np.frombuffer(b"".join(chunk.encoded_text.tokens for chunk in message.model_input), "<i4")
    checks.require_input(tokens)
    require_names(loss, message.loss_fn_inputs, names := _LOSSES[loss][0])
    inputs = {name: _array(message.loss_fn_inputs[name], checks) for name in names}
    columns = columns_of(loss, tokens, inputs)
    checks.require_ids("target_tokens", targets := inputs.pop("target_tokens"))
    for name, values in inputs.items():
        require_finite(name, values)
    if "sequence_ratio_mask" in inputs:
        inputs["sequence_ratio_mask"] = inputs["sequence_ratio_mask"] != 0
    flat = {name: floats(values.ravel()) for name, values in inputs.items()}
    return Datum(
        tokens.astype(np.int32),
        targets.ravel().astype(np.int32),
        columns,
        advantages=flat["weights" if "weights" in flat else "advantages"],
        logprobs=flat.get("logprobs"),
        ratio_mask=flat.get("sequence_ratio_mask"),
    )


def _array(tensor: Any, checks: DataChecks) -> Array:
    if tensor.dtype not in NUMPY_TYPES:
        raise InvalidInput("tensors must be of float32 or int64")
    dtype, shape = NUMPY_TYPES[tensor.dtype], tuple(tensor.shape)
    checks.require_room(shape)
    if not tensor.HasField("sparse_csr"):
        return np.frombuffer(tensor.dense, dtype).reshape(shape or -1)
    sparse, array = tensor.sparse_csr, np.zeros(shape, dtype)
    columns = np.frombuffer(sparse.col_indices, "<i8")
    rows = np.frombuffer(sparse.crow_indices, "<i8").searchsorted(np.arange(len(columns)), "right") - 1
    array[rows, columns] = np.frombuffer(sparse.values, dtype)
    return array
