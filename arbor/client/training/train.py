"""`arbor.train`: checks its arguments, starts or resumes a run, and drives the training loop to its end."""

import asyncio
import logging
import os
import sys
import uuid
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from tqdm.auto import tqdm

from arbor.client.arguments import require_at_least, require_numbers, suggesting_arguments, with_template_read
from arbor.client.client import AsyncClient, Client
from arbor.client.evaluation.identity import digest_of, measure_of
from arbor.client.evaluation.scoring_code import facts_of
from arbor.client.own_server import connected
from arbor.client.rollouts.episodes import RolloutFunction
from arbor.client.rollouts.reward_functions import RewardFunction
from arbor.client.rollouts.scores import HintSource, RewardWeights
from arbor.client.rollouts.setup import RolloutSetup, Tasks, require_variety
from arbor.client.run import AsyncRun, Run
from arbor.client.tasks.logs import Logged, read_logs
from arbor.client.training.closing import Closing
from arbor.client.training.log_loop import LogLoop, check_logs
from arbor.client.training.loop import Loop, LoopPlan
from arbor.client.training.notices import overlap_of
from arbor.client.training.pilot import Pilot
from arbor.client.training.validation import ValidationPlan, Validator
from arbor.config.basics import SAMPLING_OPTIONS
from arbor.errors import ArborError, InvalidInput
from arbor.protocol.changes import Comparison
from arbor.protocol.feedback import MAX_GROUP_SIZE, RATED_REPLIES_PER_STEP, RATED_REPLY_OPTIONS
from arbor.protocol.run_state import RunState

log = logging.getLogger("arbor")

_STEPS, _GROUPS_PER_STEP, _MOST_GROUPS_PER_STEP = 100, 4, 2**16
# Groups with all-equal rewards teach nothing. A step may replace this many for each group that it needs.
_REPLACEMENTS = 2
_VERDICT_CHARACTERS = 16_384
_TRIAL_NEEDS = 'learning_rate="auto" tries rates as adapters and compares their rewards, so it needs both'


@dataclass(frozen=True, kw_only=True)
class TrainingResult:
    job_id: str
    name: str
    # The folder of the best validated checkpoint or, without validation, of the last weights.
    model: str
    # How `model` compares with the starting weights, or None without validation.
    verdict: Comparison | None
    # The closing message, which gives the verdict's grounds.
    summary: str
    # The mean validation score of each policy version that was validated.
    scores: dict[int, float]
    # How many rollouts this call left out, by cause.
    left_out: dict[str, int]
    # How many rollouts this call gave `failure_score`, by cause.
    failed: dict[str, int]


def train(
    model: str | os.PathLike[str],
    tasks: Tasks | None = None,
    rollout: RolloutFunction | str | None = None,
    *,
    reward: RewardFunction | Sequence[RewardFunction] | None = None,
    hint: HintSource | None = None,
    env: str | None = None,
    logs: Tasks | None = None,
    validation: Tasks | None = None,
    steps: int | None = None,
    group_size: int | None = None,
    groups_per_step: int | None = None,
    validate_every: int = 10,
    rollout_timeout: float | None = 1800,
    reward_timeout: float | None = 300,
    failure_score: float | None = None,
    pass_score: float | None = None,
    concurrency: int = 256,
    reward_weights: RewardWeights | Sequence[float] | None = None,
    validation_weights: RewardWeights | Sequence[float] | None = None,
    generation_kwargs: Mapping[str, Any] | None = None,
    name: str | None = None,
    client: Client | None = None,
    storage_path: str | os.PathLike[str] | None = None,
    config_path: str | os.PathLike[str] | None = None,
    **run_options: Any,
) -> TrainingResult:
    """Train a model with GRPO until its run has `steps` steps. docs/reference.md has the arguments.

    `rollout(task, episode)` runs an agent against `episode.base_url`, and returns its score.
    """
    require_at_least(1, validate_every=validate_every)
    require_numbers(pass_score=pass_score)
    if groups_per_step is not None:
        require_at_least(1, groups_per_step=groups_per_step)
    is_taught = bool(hint or run_options.get("teacher")) and run_options.get("teacher_weight") != 0
    compares_rollouts = not (is_taught or logs is not None or run_options.get("baseline") == "running")
    if group_size is not None:
        require_at_least(2 if compares_rollouts else 1, group_size=group_size)
        if group_size > MAX_GROUP_SIZE:
            raise InvalidInput(f"group_size may be {MAX_GROUP_SIZE} at most, not {group_size}")
    has_score = not (rollout is None and reward is None and env is None)
    tries_rates = str(run_options.get("learning_rate")).lower() == "auto"
    logged: list[Logged] = []
    if logs is not None:
        _require_fit_for_logs(tasks, env, hint, has_score and validation is None, tries_rates)
        logged = read_logs(logs)
        group_size = min(group_size or RATED_REPLIES_PER_STEP, len(logged))
    elif (tasks is None) == (env is None) or (env and rollout) or not (has_score or is_taught):
        raise InvalidInput(
            "give tasks with a rollout, a reward, or a teacher or a hint whose teacher_weight is not 0, "
            "or give only env, or logs"
        )
    # Without `steps`, logs take as many as they need, which depends on what the run has had.
    asked_steps, steps = steps, steps if steps is not None else 0 if logged else _STEPS
    require_at_least(0, steps=steps)
    if validation is not None and not has_score:
        raise InvalidInput("validation needs a score, so give a reward or a rollout too")
    if not (isinstance(hint, str | None) or callable(hint)):
        raise InvalidInput(f"hint is a text, or a function from a task to one, not {hint!r:.100}")
    if compares_rollouts:
        require_variety(run_options | dict(generation_kwargs or {}))
    if tries_rates:
        if not has_score or run_options.get("lora") is False:
            raise InvalidInput(_TRIAL_NEEDS)
        del run_options["learning_rate"]
    # This is checked again once the options are resolved, but by then a named run has taken them on.
    _require_rate_until(steps, run_options)
    setup = RolloutSetup(
        rollout=rollout,
        reward=reward,
        env=env,
        reward_weights=reward_weights,
        validation_weights=validation_weights,
        generation_kwargs=generation_kwargs,
        rollout_timeout=rollout_timeout,
        reward_timeout=reward_timeout,
        failure_score=failure_score,
        concurrency=concurrency,
        steps=steps,
    )
    if setup.environment:
        tasks = setup.environment.tasks
        validation = setup.environment.validation if validation is None else validation
    training = [] if logged else setup.read(tasks)
    held_out = [] if validation is None else setup.read(validation)
    name = name or f"train-{uuid.uuid4().hex[:6]}"
    # Fingerprint the scoring code, to notice edits on resuming.
    code = facts_of(setup.scoring_code)
    sampling = {name: run_options[name] for name in SAMPLING_OPTIONS if run_options.get(name) is not None}
    settings = {"env": env, "sampling": sampling | setup.sampling, "failure_score": failure_score}
    plan = LoopPlan(
        steps, group_size, run_options.get("seed"), measure_of([], [settings, setup.weights], code)
    )
    loop_options: dict[str, Any] = {
        "env": env,
        "generation_kwargs": setup.sampling or None,
        "failure_score": failure_score,
        "pass_score": pass_score,
        "reward_weights": setup.weights,
        "validation_weights": None if validation_weights is None else setup.validation_weights,
        "reward_code": digest_of(code),
        "tries_rates": tries_rates,
        "measure": measure_of(held_out, [settings, setup.validation_weights], code) if held_out else None,
    }
    loop_options |= {"group_size": group_size} if group_size else {}
    options = _options(run_options, groups_per_step) | {"name": name, "loop_options": loop_options}
    if logged:
        options["defaults"] = RATED_REPLY_OPTIONS | {"groups_per_step": 1}

    async def hint_for(task: Any) -> str | None:
        return await setup.caller.call("hint", partial(hint, task)) if callable(hint) else hint

    async def train_in(run: AsyncRun, client: Client, server: AsyncClient) -> TrainingResult:
        state = await run.status()
        _require_trainable_to(steps, state)
        await check_logs(run, logged, group_size or 1)
        if state.step >= steps > 0:
            log.warning("Arbor: the run %r has %d steps already; ask for more to go on", name, state.step)
        for change in state.changes:
            if change["step"] == state.step and change["cause"] == "request":
                tqdm.write(f"After step {state.step}: {change['text']}", sys.stderr)
        scorer, validator = setup.scorer(), None
        scorer.has_teacher = bool(state.options["teacher"] and state.options["teacher_weight"])
        scorer.hint_for, scorer.fixed_pass_score = hint_for if hint else None, pass_score
        runner = setup.runner(run, Run(client, run.job_id), scorer)
        if held_out:
            if overlap := overlap_of(training, held_out):
                await run._post("warnings", text=overlap)
            measured = ValidationPlan(held_out, validate_every, state.loop_options["measure"])
            validator = Validator(run, runner, measured, state.options["lora"])
            await validator.take_up()
        closing = Closing(client, server, run, setup, scorer)
        if logged:
            log_loop = LogLoop(run, state, logged, asked_steps, validator)
            await log_loop.train()
        else:
            pilot = Pilot(run, state, runner, training, steps, plan.scale)
            await Loop(run, state, training, runner, plan, validator, pilot).train()
        if validator:
            verdict = await closing.validated(validator, held_out, os.fspath(model))
        else:
            verdict = log_loop.unvalidated() if logged else await closing.unvalidated()
        await run._post("verdict", verdict=verdict.verdict, text=verdict.text[:_VERDICT_CHARACTERS])
        folders = (await run.terminate()).checkpoints
        tqdm.write(verdict.text, sys.stderr)
        return TrainingResult(
            job_id=run.job_id,
            name=name,
            model=folders[(validator and validator.best) or "final"],
            verdict=verdict.verdict,
            summary=verdict.text,
            scores=dict(sorted(validator.scores.items())) if validator else {},
            left_out=dict(runner.left_out),
            failed=dict(runner.failed),
        )

    async def in_a_run(client: Client) -> TrainingResult:
        async with client._for_asyncio() as server:
            # A fresh holder id for each call, so the server refuses even a second thread that uses this run.
            with suggesting_arguments(train, run_options):
                run = await server._start_run(os.fspath(model), options, holder=uuid.uuid4().hex)
            async with _leaving(run):
                return await train_in(run, client, server)

    with connected(client, storage_path, config_path) as own:
        try:
            return setup.run(in_a_run(own))
        except KeyboardInterrupt:
            print(f"\nInterrupted. To go on, train again with the name {name!r}.", file=sys.stderr)
            raise


def _require_fit_for_logs(
    tasks: object, env: object, hint: object, has_unused_score: bool, tries_rates: bool
) -> None:
    if not (tasks is None and env is None and hint is None):
        raise InvalidInput("logs take the place of tasks, env and hint; give one or the other")
    if has_unused_score:
        raise InvalidInput("logs have their own rewards, so a reward or a rollout is for validation tasks")
    if tries_rates:
        raise InvalidInput('learning_rate="auto" needs tasks to roll out, and logs have none')


def _require_trainable_to(steps: int, state: RunState) -> None:
    options = state.options
    if not 0 < (options["groups_per_step"] or 0) <= _MOST_GROUPS_PER_STEP:
        raise InvalidInput("the run's options give no size for a step; give groups_per_step")
    if state.loop_options["tries_rates"] and not options["lora"]:
        raise InvalidInput(_TRIAL_NEEDS)
    _require_rate_until(steps, options, state.earlier_steps)


def _require_rate_until(steps: int, options: Mapping[str, Any], earlier_steps: int = 0) -> None:
    decays, end = options.get("lr_scheduler_type") in ("linear", "cosine"), options.get("max_steps")
    if decays and isinstance(end, int) and steps > (last := end - earlier_steps):
        raise InvalidInput(
            f"the learning rate reaches zero after step {last} (max_steps), so {steps} steps would learn no "
            "more; ask for fewer, or for a larger max_steps"
        )


def _options(asked: dict[str, Any], groups_per_step: int | None) -> dict[str, Any]:
    """The run's options. The loop's own values are sent as `defaults`, which any user's setting outranks."""
    asked = {
        key: value
        for key, value in (asked | {"groups_per_step": groups_per_step}).items()
        if value is not None
    }
    replaced = _REPLACEMENTS * (groups_per_step or _GROUPS_PER_STEP)
    defaults = {"lora": True, "groups_per_step": _GROUPS_PER_STEP, "max_replaced_groups": replaced}
    return with_template_read(asked) | {"defaults": defaults}


@asynccontextmanager
async def _leaving(run: AsyncRun) -> AsyncIterator[None]:
    """After an error in the block, mark the run as interrupted, so that it can go on later.

    A run that has no group yet is cancelled instead. That frees its name for a mended script.
    """
    assert run._hold
    try:
        yield
    except asyncio.CancelledError:
        run._hold.release(KeyboardInterrupt())
        raise
    except Exception as error:
        with suppress(ArborError):
            if not (await run.status()).groups["accepted"]:
                await run._send(run._command("cancel", error))
        run._hold.release(error)
        raise
