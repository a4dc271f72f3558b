"""Running a DSPy program once, and noting which samples it drew."""

import asyncio
import copy
import itertools
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import dspy
from dspy.utils.callback import BaseCallback
from dspy.utils.exceptions import AdapterParseError, LMError

from arbor.client.dspy.provider import ArborReinforceJob
from arbor.client.training.outcomes import Attempt, Failed, Outcome, Scored
from arbor.client.types import Feedback
from arbor.errors import InvalidInput

log = logging.getLogger(__name__)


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
class Scoring:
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


@dataclass
class ProgramRollouts:
    """A rollout that fails is trained with a score for failure, where `arbor.train` would leave it out."""

    student: dspy.Module
    # They take the training rollouts in turn.
    programs: list[dspy.Module]
    job: ArborReinforceJob
    scoring: Scoring
    # So many rollouts in a row without a good one end the training, if any of them raised.
    patience: int
    validation_scores: dict[int, float]
    _since_a_good_one: list[Exception | None] = field(default_factory=list)
    _logged: set[type] = field(default_factory=set)

    def attempts(self, task: dspy.Example, count: int, is_validation: bool) -> list[Attempt]:
        programs = itertools.cycle([self.student] if is_validation else self.programs)
        return [self._attempt(next(programs), task, is_validation) for _ in range(count)]

    async def _attempt(
        self, program: dspy.Module, example: dspy.Example, is_validation: bool
    ) -> list[Outcome]:
        rollout = await asyncio.to_thread(lambda: self.scoring.roll_out(program, example, self.job.lm))
        self._note(rollout)
        metrics = {"unparsed": float(rollout.unparsed)}
        if is_validation:
            reward = self.scoring.failure_score if rollout.unparsed else rollout.reward
            return [Scored(rollout.sample_ids, Feedback(reward), metrics)]
        if not rollout.sample_ids:
            never_called = InvalidInput("the program never called the LM that is being trained")
            return [
                Failed("raised", rollout.error) if rollout.error else Failed("made_no_call", never_called)
            ]
        if self.validation_scores:
            version = (await asyncio.to_thread(self.job.status)).policy_version
            if version in self.validation_scores:
                metrics["validation_score"] = self.validation_scores[version]
        return [Scored(rollout.sample_ids, Feedback(rollout.reward), metrics)]

    def _note(self, rollout: Rollout) -> None:
        """The program may fail on a hard example, but a broken metric must not go on for hours."""
        if rollout.error and type(rollout.error) not in self._logged:
            self._logged.add(type(rollout.error))
            log.warning("A rollout failed with %r, and others like it are not reported", rollout.error)
        is_good = not rollout.error and not rollout.unparsed
        self._since_a_good_one = [] if is_good else [*self._since_a_good_one, rollout.error][-self.patience :]
        if len(self._since_a_good_one) == self.patience and any(self._since_a_good_one):
            raise next(filter(None, self._since_a_good_one))
