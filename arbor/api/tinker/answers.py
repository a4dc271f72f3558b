"""The answers to instructions, in the forms that the SDK reads."""

from typing import Any

import numpy as np

from arbor.api.tinker import wire
from arbor.api.tinker.samplers import SamplerId
from arbor.store.addresses import Address
from arbor.store.instructions import Answer, Failed, Kept, Restored, Scored, Stepped

# JSON, or a protobuf message.
Result = dict[str, Any] | bytes


def result_of(answer: Answer, model_id: str) -> Result:
    match answer:
        case Scored():
            return _output(answer)
        case Stepped():
            return {"metrics": answer.metrics}
        case Kept(name, checkpoint):
            path = str(Address.of(model_id, name))
            if checkpoint.snapshot:
                return {"sampling_session_id": str(SamplerId("", path, checkpoint.created_at))}
            return {"path": path}
        case Restored():
            return {"path": answer.source, "model_id": model_id}
        case Failed():
            return {"error": answer.message, "category": "user" if answer.callers_fault else "server"}


def _output(scored: Scored) -> bytes:
    records = []
    for logprobs, columns in zip(scored.logprobs, scored.columns, strict=True):
        data = np.array(logprobs, "<f4").tobytes()
        tensor = wire.BatchedTensor(
            data=data,
            offsets=np.array([0, len(data)], "<i8").tobytes(),
            dtype=wire.FLOAT32,
            trailing_shape=[columns] if columns else [],
        )
        records.append(wire.ArrayRecord(fields={"logprobs": tensor}, num_datums=1))
    output = wire.ForwardBackwardOutput(
        loss_fn_output_type="ArrayRecord", loss_fn_outputs=records, metrics={"loss:sum": scored.loss}
    )
    return bytes(wire.ForwardBackwardOutput.serialize(output))
