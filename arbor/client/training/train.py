"""`arbor.train`."""

import inspect
import logging
import os
import sys
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from arbor.client import calls
from arbor.client.async_client import AsyncClient, AsyncRun
from arbor.client.client import Client
from arbor.client.environments import load_environment
from arbor.client.threads import Foreground
from arbor.client.training.commands import command_rollout
from arbor.client.training.conversations import score_episodes
from arbor.client.training.episodes import EpisodeRollouts, RolloutFunction
from arbor.client.training.loop import Loop, Plan
from arbor.client.training.prompts import PromptRollouts, require_prompts
from arbor.client.training.reward_functions import RewardFunction, RewardFunctions, named_functions
from arbor.client.training.runner import Runner
from arbor.client.training.scores import Hint, Scoring, Weights
from arbor.client.training.tasks import read_tasks
from arbor.client.training.validation import BEST, keeping_the_best
from arbor.errors import ArborError, InvalidInput, needing_the_server

log = logging.getLogger("arbor")

Tasks = Iterable[Any] | str | os.PathLike[str]

ADAPTER_LEARNING_RATE = 1e-4
# For each group that a step needs, so many without signal are replaced.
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


def train(
    model: str | os.PathLike[str],
    tasks: Tasks | None = None,
    rollout: RolloutFunction | str | None = None,
    *,
    reward: RewardFunction | Sequence[RewardFunction] | None = None,
    hint: Hint | None = None,
    env: str | None = None,
    validation: Tasks | None = None,
    steps: int = 100,
    group_size: int = 8,
    groups_per_step: int = 4,
    validate_every: int = 10,
    rollout_timeout: float | None = 1800,
    concurrency: int = 256,
    reward_weights: Weights | Sequence[float] | None = None,
    validation_weights: Weights | Sequence[float] | None = None,
    generation_kwargs: Mapping[str, Any] | None = None,
    name: str | None = None,
    client: Client | None = None,
    storage_path: str | os.PathLike[str] | None = None,
    config_path: str | os.PathLike[str] | None = None,
    **run_options: Any,
) -> TrainingResult:
    """Train a model with GRPO until its run has `steps` steps. docs/python.md describes the arguments.

    `rollout(task, episode)` runs an agent against `episode.base_url`, and returns its score.
    """
    _require_at_least(0, steps=steps)
    _require_at_least(
        1, groups_per_step=groups_per_step, validate_every=validate_every, concurrency=concurrency
    )
    is_taught = bool(hint or run_options.get("teacher")) and run_options.get("teacher_weight") != 0
    _require_at_least(
        1 if is_taught or run_options.get("baseline") == "running" else 2, group_size=group_size
    )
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
    if not (rollout_timeout is None or (isinstance(rollout_timeout, int | float) and rollout_timeout > 0)):
        raise InvalidInput(f"rollout_timeout must be a number of seconds or None, not {rollout_timeout!r}")
    if generation_kwargs and (rollout or env):
        raise InvalidInput("generation_kwargs goes with a reward; an agent sets those in its own calls")
    if env:
        environment = load_environment(env)
        tasks, rollout = environment.tasks, environment.rollout
        validation = environment.validation if validation is None else validation
    training, held_out = read_tasks(tasks), None if validation is None else read_tasks(validation)
    if rollout is None:
        for rows in filter(None, (training, held_out)):
            require_prompts(rows)
    foreground, name = Foreground(), name or f"train-{uuid.uuid4().hex[:6]}"
    functions = {} if reward is None else named_functions(reward)
    function = None if rollout is None else _rollout_function(rollout)
    weights = _weights(reward_weights, list(functions))
    held_out_weights = (
        weights if validation_weights is None else _weights(validation_weights, list(functions))
    )
    options = _options(run_options, groups_per_step) | {"name": name}
    plan = Plan(steps, group_size, groups_per_step, run_options.get("seed") or 0)

    def runner_for(run: AsyncRun, in_effect: dict[str, Any], client: Client) -> Runner:
        rewards = RewardFunctions(functions, steps, foreground, rollout_timeout)
        has_teacher = bool(in_effect.get("teacher") and in_effect["teacher_weight"])
        rescore = partial(score_episodes, run, rewards) if function and functions else None
        scoring = Scoring(weights, held_out_weights, has_teacher, hint, rescore)
        if function:
            return Runner(
                EpisodeRollouts(function, client, run.job_id), scoring, concurrency, rollout_timeout
            )
        return Runner(PromptRollouts(run, rewards, dict(generation_kwargs or {})), scoring, concurrency, None)

    async def in_a_run(client: Client) -> TrainingResult:
        async with AsyncClient._over(client._connection) as server:
            run = await server.start_run(os.fspath(model), **options)
            state = await run.status()
            if state.step >= steps > 0:
                log.warning("Arbor: the run %r has %d steps already; ask for more to go on", name, state.step)
            runner = runner_for(run, state.options, client)
            validated = await keeping_the_best(run, runner, held_out, validate_every) if held_out else None
            try:
                await Loop(run, state, training, runner, plan, validated).train()
            except Exception as error:
                await _cancel_if_empty(run, error)
                raise
            folders = (await run.terminate()).checkpoints
        return TrainingResult(
            job_id=run.job_id,
            name=name,
            model=folders[BEST if validated and BEST in folders else "final"],
            scores=dict(sorted(validated.scores.items())) if validated else {},
            left_out=dict(runner.left_out),
        )

    _allow_open_files(_FILES_PER_ROLLOUT * concurrency)
    own_server = {"storage_path": storage_path, "config_path": config_path}
    with _connected(client, {key: path for key, path in own_server.items() if path}) as connected:
        try:
            return foreground.run(in_a_run(connected))
        except KeyboardInterrupt:
            print(f"\nInterrupted. To go on, train again with the name {name!r}.", file=sys.stderr)
            raise


def _require_at_least(least: int, **arguments: int) -> None:
    for name, value in arguments.items():
        if not isinstance(value, int) or value < least:
            raise InvalidInput(f"{name} must be a whole number of at least {least}, not {value!r}")


def _weights(weights: Weights | Sequence[float] | None, functions: list[str]) -> Weights:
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
    """Each rollout holds sockets or files, and macOS allows only 256 unless asked."""
    with suppress(ImportError, ValueError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < count:
            resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))


def _options(asked: dict[str, Any], groups_per_step: int) -> dict[str, Any]:
    asked = {key: value for key, value in asked.items() if value is not None}
    defaults: dict[str, Any] = {"max_replaced_groups": _REPLACEMENTS * groups_per_step}
    if asked.get("lora", True):
        defaults |= {"lora": True, "learning_rate": ADAPTER_LEARNING_RATE}
    if "teacher" in asked:
        asked["teacher"] = os.fspath(asked["teacher"])
    if isinstance(template := asked.get("chat_template"), Path) or str(template).endswith(".jinja"):
        try:
            asked["chat_template"] = Path(str(template)).expanduser().read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise InvalidInput(f"chat_template: {template} cannot be read: {error}") from None
    return asked | {"groups_per_step": groups_per_step, "defaults": defaults}


async def _cancel_if_empty(run: AsyncRun, error: Exception) -> None:
    """That frees its name, so the script can be mended and run again, with other options too."""
    with suppress(ArborError):
        if not (await run.status()).groups["accepted"]:
            await run._make(calls.end_after(run.job_id, "cancel", error))


@contextmanager
def _connected(client: Client | None, server_settings: dict[str, Any]) -> Iterator[Client]:
    """A server that is started here stays for the rest of the script, unless that is interrupted."""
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
