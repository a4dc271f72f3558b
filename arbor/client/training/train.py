"""`arbor.train`: checks its arguments, starts or resumes a run, and drives the training loop to its end."""

import asyncio
import inspect
import logging
import math
import os
import sys
import uuid
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from arbor.client.client import Client
from arbor.client.environments import load_environment
from arbor.client.evaluation.measure import measure_of
from arbor.client.evaluation.scoring_code import facts_of
from arbor.client.rollouts.bounded_calls import BoundedCaller
from arbor.client.rollouts.commands import command_rollout
from arbor.client.rollouts.conversations import score_episodes
from arbor.client.rollouts.episodes import EpisodeRollouts, RolloutFunction, turn_off_agents_sdk_tracing
from arbor.client.rollouts.prompts import PromptRollouts, with_prompts
from arbor.client.rollouts.reward_functions import (
    RewardFunction,
    RewardFunctions,
    named_functions,
)
from arbor.client.rollouts.runner import RolloutRunner
from arbor.client.rollouts.scores import GroupScorer, HintSource, RewardWeights
from arbor.client.run import AsyncRun, Run
from arbor.client.tasks.reading import read_tasks
from arbor.client.threads import Foreground
from arbor.client.training.loop import Loop, LoopPlan
from arbor.client.training.validation import ValidationPlan, Validator
from arbor.errors import ArborError, InvalidInput, needing_the_server
from arbor.protocol.run_state import RunState

log = logging.getLogger("arbor")

Tasks = Iterable[Any] | str | os.PathLike[str]

_GROUPS_PER_STEP, _MOST_GROUPS_PER_STEP = 4, 2**16
# Groups with all-equal rewards teach nothing. A step may replace this many for each group that it needs.
_REPLACEMENTS = 2
_FILES_PER_ROLLOUT = 16


@dataclass(frozen=True, kw_only=True)
class TrainingResult:
    job_id: str
    name: str
    # The folder of the best validated checkpoint or, without validation, of the last weights.
    model: str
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
    validation: Tasks | None = None,
    steps: int = 100,
    group_size: int | None = None,
    groups_per_step: int | None = None,
    validate_every: int = 10,
    rollout_timeout: float | None = 1800,
    reward_timeout: float | None = 300,
    failure_score: float | None = None,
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
    _require_at_least(0, steps=steps)
    _require_at_least(1, validate_every=validate_every, concurrency=concurrency)
    if groups_per_step is not None:
        _require_at_least(1, groups_per_step=groups_per_step)
    is_taught = bool(hint or run_options.get("teacher")) and run_options.get("teacher_weight") != 0
    compares_rollouts = not (is_taught or run_options.get("baseline") == "running")
    if group_size is not None:
        _require_at_least(2 if compares_rollouts else 1, group_size=group_size)
    has_score = not (rollout is None and reward is None and env is None)
    if (tasks is None) == (env is None) or (env and rollout) or not (has_score or is_taught):
        raise InvalidInput(
            "give tasks with a rollout, a reward, or a teacher or a hint whose teacher_weight is not 0, "
            "or give only env"
        )
    if validation is not None and not has_score:
        raise InvalidInput("validation needs a score, so give a reward or a rollout too")
    if not (isinstance(hint, str | None) or callable(hint)):
        raise InvalidInput(f"hint is a text, or a function from a task to one, not {hint!r:.100}")
    if not isinstance(client, Client | None):
        raise InvalidInput(f"client must be an arbor.Client, not {type(client).__name__}")
    _require_seconds(rollout_timeout=rollout_timeout, reward_timeout=reward_timeout)
    if not (
        failure_score is None or (isinstance(failure_score, int | float) and math.isfinite(failure_score))
    ):
        raise InvalidInput(f"failure_score must be a number or None, not {failure_score!r}")
    sampling = dict(generation_kwargs or {})
    if compares_rollouts and _is_greedy(run_options | sampling):
        raise InvalidInput(
            "greedy sampling makes a group's rollouts all alike, which leaves nothing to learn"
        )
    if generation_kwargs and (rollout or env):
        raise InvalidInput("generation_kwargs goes with a reward; an agent sets those in its own calls")
    if env:
        environment = load_environment(env)
        tasks, rollout = environment.tasks, environment.rollout
        validation = environment.validation if validation is None else validation
    training, held_out = read_tasks(tasks), None if validation is None else read_tasks(validation)
    if rollout is None:
        training, held_out = with_prompts(training), held_out and with_prompts(held_out)
    foreground, name = Foreground(), name or f"train-{uuid.uuid4().hex[:6]}"
    functions = {} if reward is None else named_functions(reward)
    function = None if rollout is None else _rollout_function(rollout)
    weights = _weights(reward_weights, list(functions))
    held_out_weights = (
        weights if validation_weights is None else _weights(validation_weights, list(functions))
    )
    options = _options(run_options, groups_per_step) | {"name": name}
    # Fingerprint the scoring code, to notice edits on resuming. For an `env`, its name is enough.
    code = facts_of([None if env else rollout, *functions.values()])
    settings = {"env": env, "sampling": sampling, "failure_score": failure_score}
    plan = LoopPlan(
        steps, group_size, run_options.get("seed"), scale=measure_of([], [settings, weights], code)
    )
    caller = BoundedCaller(foreground, reward_timeout)

    async def hint_for(task: Any) -> str | None:
        return await caller.call("hint", partial(hint, task)) if callable(hint) else hint

    def runner_for(run: AsyncRun, in_effect: dict[str, Any], blocking_run: Run) -> RolloutRunner:
        rewards = RewardFunctions(functions, steps, caller)
        has_teacher = bool(in_effect["teacher"] and in_effect["teacher_weight"])
        rescore = partial(score_episodes, run, rewards) if function and functions else None
        scoring = GroupScorer(
            weights, held_out_weights, has_teacher, hint_for if hint else None, rescore, failure_score
        )
        if not function:
            return RolloutRunner(PromptRollouts(run, rewards, sampling), scoring, concurrency)
        return RolloutRunner(
            EpisodeRollouts(function, blocking_run, run, caller, rollout_timeout), scoring, concurrency
        )

    async def train_in(run: AsyncRun, client: Client) -> TrainingResult:
        state = await run.status()
        _require_trainable_to(steps, state)
        if state.step >= steps > 0:
            log.warning("Arbor: the run %r has %d steps already; ask for more to go on", name, state.step)
        runner, validator = runner_for(run, state.options, Run(client, state)), None
        if held_out:
            measure = measure_of(held_out, [settings, held_out_weights], code)
            validator = Validator(
                run, runner, ValidationPlan(held_out, validate_every, measure), state.options["lora"]
            )
            await validator.take_up()
        await Loop(run, state, training, runner, plan, validator).train()
        folders = (await run.terminate()).checkpoints
        return TrainingResult(
            job_id=run.job_id,
            name=name,
            model=folders[(validator and validator.best) or "final"],
            scores=dict(sorted(validator.scores.items())) if validator else {},
            left_out=dict(runner.left_out),
            failed=dict(runner.failed),
        )

    async def in_a_run(client: Client) -> TrainingResult:
        async with client._for_asyncio() as server:
            # A fresh holder id for each call, so the server refuses even a second thread that uses this run.
            run = await server._start_run(os.fspath(model), options, holder=uuid.uuid4().hex)
            async with _leaving(run):
                return await train_in(run, client)

    if function:
        turn_off_agents_sdk_tracing()
    _allow_open_files(_FILES_PER_ROLLOUT * concurrency)
    own_server = {"storage_path": storage_path, "config_path": config_path}
    with _connected(client, {key: path for key, path in own_server.items() if path}) as connected:
        try:
            return foreground.run_users_code(in_a_run(connected))
        except KeyboardInterrupt:
            print(f"\nInterrupted. To go on, train again with the name {name!r}.", file=sys.stderr)
            raise


def _require_at_least(least: int, **arguments: int) -> None:
    for name, value in arguments.items():
        if not isinstance(value, int) or value < least:
            raise InvalidInput(f"{name} must be a whole number of at least {least}, not {value!r}")


def _require_seconds(**arguments: float | None) -> None:
    for name, value in arguments.items():
        if not (value is None or (isinstance(value, int | float) and 0 < value < math.inf)):
            raise InvalidInput(f"{name} must be a number of seconds or None, not {value!r}")


def _is_greedy(settings: Mapping[str, Any]) -> bool:
    return 0 in (settings.get("temperature"), settings.get("top_p")) or settings.get("top_k") == 1


def _require_trainable_to(steps: int, state: RunState) -> None:
    options = state.options
    if not 0 < (options["groups_per_step"] or 0) <= _MOST_GROUPS_PER_STEP:
        raise InvalidInput(
            "the run's options give no size for a step; give groups_per_step, under a new name"
        )
    last = (options["max_steps"] or 0) - state.earlier_steps
    if options["lr_scheduler_type"] in ("linear", "cosine") and options["max_steps"] and steps > last:
        raise InvalidInput(
            f"the learning rate reaches zero after step {last} (max_steps), so {steps} steps would learn no "
            "more; ask for fewer, or for a larger max_steps in a new run"
        )


def _weights(weights: RewardWeights | Sequence[float] | None, functions: list[str]) -> RewardWeights:
    if isinstance(weights, Mapping):
        return {str(name): float(weight) for name, weight in weights.items()}
    if weights and len(weights) != len(functions):
        raise InvalidInput(
            "reward_weights and validation_weights are dicts, or lists with one weight for each function"
        )
    return dict(zip(functions, map(float, weights or []), strict=False))


def _rollout_function(rollout: Any) -> RolloutFunction:
    function = command_rollout(rollout) if isinstance(rollout, str) else rollout
    try:
        inspect.signature(function).bind("task", "episode")
    except TypeError as error:
        raise InvalidInput(f"rollout is a function of a task and an episode, or a command: {error}") from None
    return function


def _allow_open_files(count: int) -> None:
    """Raise the limit on open files, since each rollout holds several and macOS allows only 256."""
    with suppress(ImportError, ValueError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < count:
            resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))


def _options(asked: dict[str, Any], groups_per_step: int | None) -> dict[str, Any]:
    """The run's options. The loop's own values are sent as `defaults`, which any user's setting outranks."""
    asked = {
        key: value
        for key, value in (asked | {"groups_per_step": groups_per_step}).items()
        if value is not None
    }
    replaced = _REPLACEMENTS * (groups_per_step or _GROUPS_PER_STEP)
    defaults = {"lora": True, "groups_per_step": _GROUPS_PER_STEP, "max_replaced_groups": replaced}
    if isinstance(template := asked.get("chat_template"), Path) or str(template).endswith(".jinja"):
        try:
            asked["chat_template"] = Path(str(template)).expanduser().read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise InvalidInput(f"chat_template: {template} cannot be read: {error}") from None
    return asked | {"defaults": defaults}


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


@contextmanager
def _connected(client: Client | None, server_settings: dict[str, Any]) -> Iterator[Client]:
    """The user's client, or one for an embedded server, which then lives until the script ends."""
    if client and server_settings:
        raise InvalidInput("storage_path and config_path are for a server of train's own, not for a client")
    if client:
        yield client
        return
    with needing_the_server("training without a client"):
        from arbor.processes import embedded
    earlier = embedded.running()
    try:
        server = earlier if earlier and not server_settings else embedded.init(**server_settings)
        with Client(server["base_url"]) as own:
            yield own
    except KeyboardInterrupt:
        if not earlier:
            embedded.begin_shutdown()
        raise
