"""Encoding the results of training calls (forward/backward, optimizer step, save, load) for the Loops SDK."""

import math
from typing import Any

import msgspec

from arbor.api.loops.data import SUMMED
from arbor.store.tinker_calls import (
    CallFailure,
    ForwardBackwardResult,
    LoadResult,
    OptimStepResult,
    SaveResult,
    TinkerResult,
)
from arbor.store.tinker_paths import LOOPS, TinkerPath


def done(result: dict[str, Any]) -> bytes:
    """Encode a finished operation. NaN becomes null, which is how the Loops SDK expects it."""
    return msgspec.json.encode({"status": "done", "result": result})


def failed(failure: CallFailure) -> bytes:
    kind = "ValueError" if failure.callers_fault else "RuntimeError"
    return msgspec.json.encode({"status": "error", "error": failure.message, "error_class": kind})


def outcome_of(result: TinkerResult, run_id: str) -> bytes:
    match result:
        case ForwardBackwardResult():
            return _output(result)
        case OptimStepResult(metrics, steps):
            count = {"num_loss_tokens": metrics["normaliser"]} if "normaliser" in metrics else {}
            return done({"metrics": metrics | count | {"step": steps}})
        case SaveResult(name, checkpoint):
            # The SDK takes version 0 for the base model, so weights from `load_state` must report 1 or more.
            version = checkpoint.optimizer_steps or min(checkpoint.step, 1)
            return done({"path": str(TinkerPath.of(run_id, name, LOOPS)), "version": version})
        case LoadResult():
            return done({"step": result.optimizer_steps})
        case CallFailure():
            return failed(result)


def _output(result: ForwardBackwardResult) -> bytes:
    loss = result.loss / max(1, result.units) if result.averaged else result.loss
    # JSON has no NaN, and the SDK refuses a null loss, so a loss that is not finite is sent as text.
    shown = loss if math.isfinite(loss) else str(loss)
    outputs = []
    for logprobs, columns in zip(result.logprobs, result.columns, strict=True):
        shape = [len(logprobs) // columns, columns] if columns else [len(logprobs)]
        outputs.append({"logprobs": {"data": logprobs.tolist(), "dtype": "float32", "shape": shape}})
    metrics = {"loss": shown, SUMMED: float(not result.averaged)}
    return done(
        {"loss": shown, "loss_fn_output_type": "ArrayRecord", "loss_fn_outputs": outputs, "metrics": metrics}
    )
