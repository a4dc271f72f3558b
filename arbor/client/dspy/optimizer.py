"""GRPO for DSPy programs, on exactly the tokens that they sampled."""

from collections.abc import Callable
from typing import Any, Literal

import dspy
from dspy.teleprompt.teleprompt import Teleprompter

from arbor.client.dspy.provider import ArborProvider, ArborReinforceJob, point_at
from arbor.client.dspy.rollouts import ProgramRollouts, calling_episodes, without_json_fallback
from arbor.client.rollouts.runner import RolloutRunner
from arbor.client.rollouts.scores import GroupScorer
from arbor.client.threads import Foreground
from arbor.client.training.loop import Loop, LoopPlan
from arbor.client.training.validation import ValidationPlan, Validator
from arbor.errors import InvalidInput

_FAILED_ROUNDS_TO_STOP = 3


class ArborGRPO(Teleprompter):  # type: ignore[misc]
    """A DSPy optimizer that trains a program's LM with GRPO, on a few examples' rollouts in each step.

    `exclude_demos` and the two `variably_invoked_*` arguments have no effect: all of a rollout's LM calls are
    trained together, however many there are, and with their prompts as they were sent.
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
        failure_score: float | None = None,
        format_failure_score: float = -1,
        variably_invoked_predictor_grouping_mode: str = "truncate",
        variably_invoked_predictor_fill_strategy: str | None = None,
        checkpoint: Literal["single-best", "improvements", "none"] = "single-best",
        rollout_timeout: float | None = 1800,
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
        self._metric, self._timeout = metric, rollout_timeout
        self._failure_score, self._format_failure_score = failure_score, format_failure_score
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
            defaults = {"seed": self._seed, "max_staleness": 0}
            job: ArborReinforceJob = lm.reinforce(defaults | options | {"groups_per_step": self._examples})
            patience = min(_FAILED_ROUNDS_TO_STOP, self._rounds) * self._examples * self._rollouts
            rollouts = ProgramRollouts(
                student, programs, lm, self._metric, self._format_failure_score, self._timeout, patience
            )
            with (
                job.run,
                calling_episodes(lm, job.run.job_id),
                dspy.context(adapter=without_json_fallback(adapter)),
            ):
                best = Foreground().run_users_code(self._train(job, rollouts, trainset, valset or []))
        except BaseException:
            # If training fails, point the LM back at its original model, so that `compile` can be retried.
            lm.model, lm.kwargs = before
            raise
        finally:
            lm.cache = cached
        if best:
            point_at(lm, best)
        student._compiled = True
        return student

    async def _train(
        self,
        job: ArborReinforceJob,
        rollouts: ProgramRollouts,
        trainset: list[dspy.Example],
        valset: list[dspy.Example],
    ) -> str | None:
        """Returns the folder of the best checkpoint, if one was saved."""
        runner = RolloutRunner(rollouts, GroupScorer(fixed_failure_score=self._failure_score), self._threads)
        reported = trainset if self._report_train and valset is not trainset else []
        validation = ValidationPlan(valset, self._validate_every, "", self._name_for_best, reported)
        plan = LoopPlan(self._rounds, self._rollouts, self._seed, replaces_slow_groups=False)
        async with job.run._client._for_asyncio() as client:
            run = await client.get_run(job.run.job_id)
            state = await run.status()
            validator = Validator(run, runner, validation, state.options["lora"])
            self.validation_scores = validator.scores
            await Loop(run, state, trainset, runner, plan, validator if valset or reported else None).train()
            return (await run.status()).checkpoints[validator.best] if validator.best else None

    def _name_for_best(self, version: int) -> str | None:
        names = {"single-best": "model_checkpoint_best", "improvements": f"model_checkpoint_step_{version}"}
        return names.get(self._checkpoint)


def _only_lm(programs: list[dspy.Module]) -> dspy.LM:
    """The programs' one LM that has an `ArborProvider`. LMs of other providers are not trained."""
    lms = {
        id(lm): lm for program in programs for p in program.predictors() if (lm := p.lm or dspy.settings.lm)
    }
    ours = [lm for lm in lms.values() if isinstance(getattr(lm, "provider", None), ArborProvider)]
    if len(ours) != 1:
        raise InvalidInput(
            f"the program has {len(ours)} LMs with an ArborProvider, and needs one: call set_lm(lm) on it"
        )
    return ours[0]
