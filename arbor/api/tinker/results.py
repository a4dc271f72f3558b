"""The results of calls, in the forms that the SDK reads."""

from typing import Any

import numpy as np

from arbor.api.tinker import wire
from arbor.api.tinker.samplers import SamplerId
from arbor.store.tinker_calls import (
    CallFailure,
    ForwardBackwardResult,
    LoadResult,
    OptimStepResult,
    SaveResult,
    TinkerResult,
)
from arbor.store.tinker_paths import TinkerPath

# JSON, or a protobuf message.
Result = dict[str, Any] | bytes


def result_of(result: TinkerResult, model_id: str) -> Result:
    match result:
        case ForwardBackwardResult():
            return _output(result)
        case OptimStepResult():
            return {"metrics": result.metrics}
        case SaveResult(name, checkpoint):
            path = str(TinkerPath.of(model_id, name))
            if checkpoint.snapshot:
                return {"sampling_session_id": str(SamplerId("", path, checkpoint.created_at))}
            return {"path": path}
        case LoadResult():
            return {"path": result.source, "model_id": model_id}
        case CallFailure():
            return {"error": result.message, "category": "user" if result.callers_fault else "server"}


def _output(result: ForwardBackwardResult) -> bytes:
    records = []
    for logprobs, columns in zip(result.logprobs, result.columns, strict=True):
        data = np.array(logprobs, "<f4").tobytes()
        tensor = wire.BatchedTensor(
            data=data,
            offsets=np.array([0, len(data)], "<i8").tobytes(),
            dtype=wire.FLOAT32,
            trailing_shape=[columns] if columns else [],
        )
        records.append(wire.ArrayRecord(fields={"logprobs": tensor}, num_datums=1))
    output = wire.ForwardBackwardOutput(
        loss_fn_output_type="ArrayRecord", loss_fn_outputs=records, metrics={"loss:sum": result.loss}
    )
    return bytes(wire.ForwardBackwardOutput.serialize(output))
