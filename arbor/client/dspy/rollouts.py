"""Running a DSPy program once, and noting which samples it drew."""

import asyncio
import copy
import itertools
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import dspy
from dspy.utils.callback import BaseCallback
from dspy.utils.exceptions import AdapterParseError, ContextWindowExceededError, LMError

from arbor.client.rollouts.outcomes import Attempt, Failed, Outcome, Scored, timed_out
from arbor.errors import EpisodeClosed, InvalidInput
from arbor.protocol.episodes import EpisodeName
from arbor.protocol.feedback import Feedback

_NO_CALL = Failed("made_no_call", InvalidInput("the program never called the LM that is being trained"))


class _Recorder(BaseCallback):  # type: ignore[misc]
    """Collects the response ids of the LM that is trained, and ignores other LMs such as a judge's."""

    def __init__(self, lm: dspy.LM, episode: EpisodeName) -> None:
        self.ids: list[str] = []
        self.episode, self.is_closed = episode, False
        self._model = lm.model
        self._under_way: dict[str, dspy.LM] = {}
        self._last_call_at = time.monotonic()

    @property
    def idle_seconds(self) -> float:
        return 0 if self._under_way else time.monotonic() - self._last_call_at

    def on_lm_start(self, call_id: str, instance: dspy.LM, inputs: dict[str, Any]) -> None:
        if instance.model == self._model:
            self._under_way[call_id] = instance

    def on_lm_end(self, call_id: str, outputs: Any, exception: Exception | None = None) -> None:
        if (lm := self._under_way.pop(call_id, None)) is None:
            return
        self._last_call_at = time.monotonic()
        # Calling a DSPy LM directly returns bare texts, so the responses' ids must come from its history.
        if isinstance(outputs, list):
            calls = reversed(lm.history.copy())
            outputs = next((call["response"] for call in calls if call["outputs"] is outputs), None)
        if outputs is not None:
            self.ids += [response.id for response in (outputs if isinstance(outputs, tuple) else [outputs])]


def without_json_fallback(adapter: dspy.Adapter) -> dspy.Adapter:
    """DSPy retries an unparsable reply as JSON, which would reward the bad reply for the retry's success."""
    adapter = copy.copy(adapter)
    adapter.use_json_adapter_fallback = False
    return adapter


@contextmanager
def calling_episodes(lm: dspy.LM, job_id: str) -> Iterator[None]:
    """Sends the LM's calls to their rollout's episode. It swaps the LM's class, since DSPy has no hook."""
    plain, model = type(lm), lm.model

    def addressed(instance: dspy.LM, options: dict[str, Any]) -> dict[str, Any]:
        recorder: _Recorder | None = dspy.settings.get("arbor_recorder")
        if not recorder or instance.model != model:
            return options
        if recorder.is_closed:
            raise EpisodeClosed("the rollout has timed out")
        key = "api_base" if instance.kwargs.get("api_base") else "base_url"
        server = instance.kwargs[key].rstrip("/").removesuffix("/v1")
        # DSPy keeps an HTTP client for every URL, so the URL has an episode name that later groups reuse.
        return {key: f"{server}/runs/{job_id}/episodes/{recorder.episode.shared}/v1"} | options

    class InEpisodes(plain):  # type: ignore[misc, valid-type]
        def __call__(self, *arguments: Any, **options: Any) -> Any:
            return super().__call__(*arguments, **addressed(self, options))

        async def acall(self, *arguments: Any, **options: Any) -> Any:
            return await super().acall(*arguments, **addressed(self, options))

    lm.__class__ = InEpisodes
    try:
        yield
    finally:
        lm.__class__ = plain


@dataclass
class ProgramRollouts:
    """Rolls a DSPy program out. Unlike in `arbor.train`, a rollout that raises is scored as a failure."""

    student: dspy.Module
    # The programs that make the training rollouts, in turn.
    programs: list[dspy.Module]
    lm: dspy.LM
    metric: Callable[..., Any]
    format_failure_score: float
    timeout: float | None
    # Training stops after this many failed rollouts in a row, if any of them raised.
    patience: int
    _since_a_good_one: list[Failed] = field(default_factory=list)

    def attempts(self, task: dspy.Example, episodes: list[EpisodeName]) -> list[Attempt]:
        programs = itertools.cycle(self.programs if episodes[0].is_for_training else [self.student])
        return [self._attempt(next(programs), task, _Recorder(self.lm, episode)) for episode in episodes]

    async def _attempt(
        self, program: dspy.Module, example: dspy.Example, recorder: _Recorder
    ) -> list[Outcome]:
        try:
            async with asyncio.timeout(self.timeout):
                outcome = await asyncio.to_thread(self._roll_out, program, example, recorder)
        except TimeoutError:
            outcome = timed_out(self.timeout, recorder.ids.copy(), recorder.idle_seconds)
        except SystemExit as error:  # A model's code may call `exit`, which must not end the training.
            outcome = Failed("raised", RuntimeError(f"the rollout raised {error!r}"), recorder.ids)
        finally:
            recorder.is_closed = True
        self._raise_if_broken(outcome)
        if isinstance(outcome, Scored) and not outcome.rollout and recorder.episode.is_for_training:
            return [_NO_CALL]
        is_unparsed = isinstance(outcome, Failed) and outcome.why == "unparsed"
        return [replace(outcome, metrics={"unparsed": float(is_unparsed)})]

    def _roll_out(self, program: dspy.Module, example: dspy.Example, recorder: _Recorder) -> Outcome:
        trace, callbacks = list[Any](), [*dspy.settings.callbacks, recorder]
        try:
            with dspy.context(callbacks=callbacks, trace=trace, arbor_recorder=recorder):
                prediction = program(**example.inputs())
        except AdapterParseError as error:
            return Failed("unparsed", error, recorder.ids, self.format_failure_score)
        except ContextWindowExceededError as error:
            return Failed("overflowed" if recorder.ids else "raised", error, recorder.ids)
        except Exception as error:
            # An LMError is the server's fault and not the policy's, so None keeps it out of training.
            return Failed("raised", error, None if isinstance(error, LMError) else recorder.ids)
        try:
            reward = float(self.metric(example, prediction, trace))
            if not math.isfinite(reward):
                raise ValueError(f"the metric gave {reward}")
            return Scored(recorder.ids, Feedback(reward))
        except Exception as error:
            return Failed("raised", error, recorder.ids)

    def _raise_if_broken(self, outcome: Outcome) -> None:
        """The program may fail on a hard example, but a broken metric must not go on for hours."""
        failures = [*self._since_a_good_one, outcome][-self.patience :] if isinstance(outcome, Failed) else []
        self._since_a_good_one = failures
        if len(failures) == self.patience and (raised := [each for each in failures if each.why == "raised"]):
            raise raised[0].error
