"""GRPO for DSPy programs, on exactly the tokens that they sampled."""

import contextvars
import itertools
import logging
import math
import random
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean
from typing import Any, Literal

import dspy
from dspy.teleprompt.teleprompt import Teleprompter
from tqdm.auto import tqdm

from arbor.client.dspy.provider import WHOLE_ROUNDS, ArborProvider, ArborReinforceJob, point_at
from arbor.client.dspy.rollouts import Rollout, RolloutRunner, without_json_fallback
from arbor.errors import InvalidInput

log = logging.getLogger(__name__)

_FAILED_ROUNDS_TO_STOP = 3


class ArborGRPO(Teleprompter):  # type: ignore[misc]
    """Each round rolls the program out on a few examples, and makes one step.

    A rollout's calls are trained together, however many it makes, so the two `variably_invoked_`
    arguments have nothing to decide. Nor has `exclude_demos`: prompts are trained as they were sent.
    """

    def __init__(
        self,
        metric: Callable[..., Any] | None = None,
        train_kwargs: dict[Any, Any] | None = None,
        adapter: dspy.Adapter | dict[dspy.LM, dspy.Adapter] | None = None,
        exclude_demos: bool = False,
        num_threads: int = 6,
        num_train_steps: int = 500,
        seed: int = 0,
        num_dspy_examples_per_grpo_step: int = 1,
        num_rollouts_per_grpo_step: int = 4,
        use_train_as_val: bool = False,
        num_steps_for_val: int = 5,
        report_train_scores: bool = False,
        failure_score: float = 0,
        format_failure_score: float = -1,
        variably_invoked_predictor_grouping_mode: str = "truncate",
        variably_invoked_predictor_fill_strategy: str | None = None,
        checkpoint: Literal["single-best", "improvements", "none"] = "single-best",
    ) -> None:
        super().__init__()
        if metric is None:
            raise InvalidInput("ArborGRPO needs a metric")
        if checkpoint not in ("single-best", "improvements", "none"):
            raise InvalidInput(f"checkpoint is {checkpoint!r}, not single-best, improvements or none")
        if num_rollouts_per_grpo_step < 2 or min(num_dspy_examples_per_grpo_step, num_steps_for_val) < 1:
            raise InvalidInput(
                "num_rollouts_per_grpo_step must be at least 2, "
                "and num_dspy_examples_per_grpo_step and num_steps_for_val at least 1"
            )
        self._runner = RolloutRunner(metric, failure_score, format_failure_score)
        self._train_kwargs, self._adapter = train_kwargs or {}, adapter
        self._threads, self._rounds, self._seed = num_threads, num_train_steps, seed
        self._examples, self._rollouts = num_dspy_examples_per_grpo_step, num_rollouts_per_grpo_step
        self._validate_on_train, self._report_train = use_train_as_val, report_train_scores
        self._validate_every, self._checkpoint = num_steps_for_val, checkpoint
        # The validation score of each policy version that was validated.
        self.validation_scores: dict[int, float] = {}
        self._failures = 0

    def compile(
        self,
        student: dspy.Module,
        trainset: list[dspy.Example],
        teacher: dspy.Module | list[dspy.Module] | None = None,
        valset: list[dspy.Example] | None = None,
        **_: Any,
    ) -> dspy.Module:
        """Train the student's LM, and return the student with that LM pointed at the best weights."""
        programs = (teacher if isinstance(teacher, list) else [teacher]) if teacher else [student]
        lm = _only_lm([student, *programs])
        if not trainset:
            raise InvalidInput("trainset is empty")
        valset = trainset if self._validate_on_train else valset
        adapter = self._adapter.get(lm) if isinstance(self._adapter, dict) else self._adapter
        adapter = adapter or dspy.settings.adapter or dspy.XMLAdapter(use_native_function_calling=True)
        options = self._train_kwargs.get(lm, self._train_kwargs)

        before = lm.model, lm.kwargs.copy()
        cached, lm.cache = lm.cache, False
        self.validation_scores, self._failures = {}, 0
        try:
            job: ArborReinforceJob = lm.reinforce({"seed": self._seed, **options, **WHOLE_ROUNDS})
            with job.run, dspy.context(adapter=without_json_fallback(adapter)):
                self._train(job, student, programs, trainset, valset)
        except BaseException:
            lm.model, lm.kwargs = before  # So that the script can be mended and compiled again.
            raise
        finally:
            lm.cache = cached
        if job.last_checkpoint:
            point_at(lm, job.checkpoints[job.last_checkpoint]["model_path"])
        student._compiled = True
        return student

    def _train(
        self,
        job: ArborReinforceJob,
        student: dspy.Module,
        programs: list[dspy.Module],
        trainset: list[dspy.Example],
        valset: list[dspy.Example] | None,
    ) -> None:
        batches = _batches(trainset, self._examples, random.Random(self._seed))
        self._validate(job, student, trainset, valset)
        with tqdm(range(1, self._rounds + 1), desc="GRPO", unit="step") as rounds:
            for done in rounds:
                rounds.set_postfix(self._train_round(job, programs, next(batches)), refresh=False)
                if done % self._validate_every == 0 or done == self._rounds:
                    self._validate(job, student, trainset, valset)

    def _train_round(
        self, job: ArborReinforceJob, programs: list[dspy.Module], examples: list[dspy.Example]
    ) -> dict[str, str]:
        turns = list(itertools.islice(itertools.cycle(programs), self._rollouts))
        rollouts = self._roll_out([(program, example) for example in examples for program in turns], job.lm)
        if not any(rollout.sample_ids or rollout.error for rollout in rollouts):
            raise InvalidInput("the program never called the LM that is being trained")
        metrics = {"unparsed": fmean(rollout.unparsed for rollout in rollouts)}
        if (score := self.validation_scores.get(job.status().policy_version)) is not None:
            metrics["validation_score"] = score
        for start in range(0, len(rollouts), self._rollouts):
            group = [rollout for rollout in rollouts[start : start + self._rollouts] if rollout.sample_ids]
            if group:
                batch = [{"sample_ids": rollout.sample_ids, "reward": rollout.reward} for rollout in group]
                job.run._post("step", {"batch": batch, "metrics": metrics})
        job.finish_round()
        return {
            "reward": f"{fmean(rollout.reward for rollout in rollouts):.3f}",
            "unparsed": f"{metrics['unparsed']:.0%}",
        }

    def _validate(
        self,
        job: ArborReinforceJob,
        student: dspy.Module,
        trainset: list[dspy.Example],
        valset: list[dspy.Example] | None,
    ) -> None:
        """No step is in flight between rounds, so scores and checkpoint are of one version."""
        version = job.status().policy_version
        if self._report_train and valset is not trainset:
            tqdm.write(f"Version {version}: training score {self._score(student, trainset, job.lm):.3f}")
        if not valset:
            return
        score = self._score(student, valset, job.lm)
        improved = score > max(self.validation_scores.values(), default=-math.inf)
        self.validation_scores[version] = score
        tqdm.write(
            f"Version {version}: validation score {score:.3f}" + (", the best so far" if improved else "")
        )
        if improved and self._checkpoint != "none":
            name = "best" if self._checkpoint == "single-best" else f"step_{version}"
            job.save_checkpoint(f"model_checkpoint_{name}", score)

    def _score(self, program: dspy.Module, examples: list[dspy.Example], lm: dspy.LM) -> float:
        rollouts = self._roll_out([(program, example) for example in examples], lm)
        return fmean(
            self._runner.failure_score if rollout.unparsed else rollout.reward for rollout in rollouts
        )

    def _roll_out(self, jobs: list[tuple[dspy.Module, dspy.Example]], lm: dspy.LM) -> list[Rollout]:
        context = contextvars.copy_context()  # It holds DSPy's settings.
        threads = ThreadPoolExecutor(self._threads)
        try:
            rollouts = list(
                threads.map(lambda job: context.copy().run(self._runner.roll_out, job[0], job[1], lm), jobs)
            )
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
        errors = [rollout.error for rollout in rollouts if rollout.error]
        # The program may fail on a hard example, but a broken metric or server must not go on for hours.
        if any(not rollout.error and not rollout.unparsed for rollout in rollouts):
            self._failures = 0
        elif errors:
            self._failures += 1
            if self._failures >= min(_FAILED_ROUNDS_TO_STOP, self._rounds):
                raise errors[0]
        if errors:
            log.warning("%d of %d rollouts failed, the first with %r", len(errors), len(rollouts), errors[0])
        return rollouts


def _only_lm(programs: list[dspy.Module]) -> dspy.LM:
    """Predictors with an LM of another provider are left as they are."""
    lms = {
        id(lm): lm for program in programs for p in program.predictors() if (lm := p.lm or dspy.settings.lm)
    }
    ours = [lm for lm in lms.values() if isinstance(getattr(lm, "provider", None), ArborProvider)]
    if len(ours) != 1:
        raise InvalidInput(
            f"the program has {len(ours)} LMs with an ArborProvider, and needs one: call set_lm(lm) on it"
        )
    return ours[0]


def _batches(examples: list[dspy.Example], size: int, source: random.Random) -> Iterator[list[dspy.Example]]:
    endless = itertools.chain.from_iterable(source.sample(examples, len(examples)) for _ in itertools.count())
    while True:
        yield list(itertools.islice(endless, size))
