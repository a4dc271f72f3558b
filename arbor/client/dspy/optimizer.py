"""GRPO for DSPy programs, on exactly the tokens that they sampled."""

import asyncio
import math
from collections.abc import Callable
from typing import Any, Literal

import dspy
from dspy.teleprompt.teleprompt import Teleprompter
from tqdm.auto import tqdm

from arbor.client.async_client import AsyncClient
from arbor.client.dspy.provider import ArborProvider, ArborReinforceJob, point_at
from arbor.client.dspy.rollouts import ProgramRollouts, Scoring, without_json_fallback
from arbor.client.threads import Foreground
from arbor.client.training import scores
from arbor.client.training.loop import Loop, Plan, Validation
from arbor.client.training.runner import Runner
from arbor.client.training.validation import evaluate
from arbor.errors import InvalidInput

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
        self._scoring = Scoring(metric, failure_score, format_failure_score)
        self._train_kwargs, self._adapter = train_kwargs or {}, adapter
        self._threads, self._rounds, self._seed = num_threads, num_train_steps, seed
        self._examples, self._rollouts = num_dspy_examples_per_grpo_step, num_rollouts_per_grpo_step
        self._validate_on_train, self._report_train = use_train_as_val, report_train_scores
        self._validate_every, self._checkpoint = num_steps_for_val, checkpoint
        # The validation score of each policy version that was validated.
        self.validation_scores: dict[int, float] = {}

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
        self.validation_scores = {}
        try:
            options = {"seed": self._seed, "max_staleness": 0, **options, "groups_per_step": self._examples}
            job: ArborReinforceJob = lm.reinforce(options)
            patience = min(_FAILED_ROUNDS_TO_STOP, self._rounds) * self._examples * self._rollouts
            rollouts = ProgramRollouts(
                student, programs, job, self._scoring, patience, self.validation_scores
            )
            with job.run, dspy.context(adapter=without_json_fallback(adapter)):
                Foreground().run(self._train(job, rollouts, trainset, valset))
        except BaseException:
            lm.model, lm.kwargs = before  # So that the script can be mended and compiled again.
            raise
        finally:
            lm.cache = cached
        if job.last_checkpoint:
            point_at(lm, job.checkpoints[job.last_checkpoint]["model_path"])
        student._compiled = True
        return student

    async def _train(
        self,
        job: ArborReinforceJob,
        rollouts: ProgramRollouts,
        trainset: list[dspy.Example],
        valset: list[dspy.Example] | None,
    ) -> None:
        runner = Runner(rollouts, scores.Scoring(), self._threads, timeout=None)

        async def validate(version: int) -> None:
            if self._report_train and valset is not trainset:
                score = (await evaluate(runner, trainset)).metrics["score"]
                await run.add_evaluation(version, {"training_score": score})
                tqdm.write(f"Version {version}: training score {score:.3f}")
            if valset:
                found = await evaluate(runner, valset)
                await run.add_evaluation(version, found.metrics, found.answers)
                await asyncio.to_thread(lambda: self._keep_if_best(job, version, found.metrics["score"]))

        validation = Validation(self._validate_every, validate, self.validation_scores)
        plan = Plan(self._rounds, self._rollouts, self._examples, self._seed, replaces_slow_groups=False)
        async with AsyncClient._over(job.run._client._connection) as client:
            run = await client.get_run(job.run.job_id)
            await Loop(run, await run.status(), trainset, runner, plan, validation).train()

    def _keep_if_best(self, job: ArborReinforceJob, version: int, score: float) -> None:
        improved = score > max(self.validation_scores.values(), default=-math.inf)
        self.validation_scores[version] = score
        tqdm.write(
            f"Version {version}: validation score {score:.3f}" + (", the best so far" if improved else "")
        )
        if improved and self._checkpoint != "none":
            name = "best" if self._checkpoint == "single-best" else f"step_{version}"
            job.save_checkpoint(f"model_checkpoint_{name}", score)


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
