"""Running a DSPy program once, and noting which samples it drew."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import dspy
from dspy.utils.callback import BaseCallback
from dspy.utils.exceptions import AdapterParseError, LMError


@dataclass(frozen=True)
class Rollout:
    sample_ids: list[str]
    reward: float
    unparsed: bool = False
    error: Exception | None = None


class _Recorder(BaseCallback):  # type: ignore[misc]
    """Collects the response ids of one LM. Others, such as a judge's, are not the policy."""

    def __init__(self, lm: dspy.LM) -> None:
        self.ids: list[str] = []
        self._model = lm.model
        self._calls: dict[str, dspy.LM] = {}

    def on_lm_start(self, call_id: str, instance: dspy.LM, inputs: dict[str, Any]) -> None:
        if instance.model == self._model:
            self._calls[call_id] = instance

    def on_lm_end(self, call_id: str, outputs: Any, exception: Exception | None = None) -> None:
        if call_id not in self._calls:
            return
        if isinstance(
            outputs, list
        ):  # lm("...") returns bare texts, and leaves its responses in the history.
            calls = reversed(self._calls[call_id].history.copy())
            outputs = next((call["response"] for call in calls if call["outputs"] is outputs), None)
        if outputs is not None:
            self.ids += [response.id for response in (outputs if isinstance(outputs, tuple) else [outputs])]


def without_json_fallback(adapter: dspy.Adapter) -> dspy.Adapter:
    """DSPy retries an unparsable reply as JSON, which would reward the bad reply for the retry's success."""
    adapter = copy.copy(adapter)
    adapter.use_json_adapter_fallback = False
    return adapter


@dataclass(frozen=True)
class RolloutRunner:
    metric: Callable[..., Any]
    failure_score: float
    format_failure_score: float

    def roll_out(self, program: dspy.Module, example: dspy.Example, lm: dspy.LM) -> Rollout:
        recorder, trace = _Recorder(lm), list[Any]()
        try:
            with dspy.context(callbacks=[*dspy.settings.callbacks, recorder], trace=trace):
                prediction = program(**example.inputs())
        except AdapterParseError:
            return Rollout(recorder.ids, self.format_failure_score, unparsed=True)
        except Exception as error:
            # What the server could not answer is not the policy's fault, and is not trained on.
            return Rollout(
                [] if isinstance(error, LMError) else recorder.ids, self.failure_score, error=error
            )
        try:
            reward = float(self.metric(example, prediction, trace))
            if not math.isfinite(reward):
                raise ValueError(f"the metric gave {reward}")
            return Rollout(recorder.ids, reward)
        except Exception as error:
            return Rollout(recorder.ids, self.failure_score, error=error)
