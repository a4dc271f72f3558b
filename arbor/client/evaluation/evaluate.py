"""`arbor.evaluate`: scores models on the tasks that `arbor.train` takes, without a trainer."""

import asyncio
import os
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tqdm.auto import tqdm

from arbor.client.arguments import require_at_least, require_numbers, with_template_read
from arbor.client.client import AsyncClient, Client
from arbor.client.evaluation.measurement import measure
from arbor.client.evaluation.report import Report, Reporter
from arbor.client.own_server import connected
from arbor.client.rollouts.episodes import RolloutFunction
from arbor.client.rollouts.reward_functions import RewardFunction
from arbor.client.rollouts.scores import RewardWeights
from arbor.client.rollouts.setup import RolloutSetup, Tasks, require_variety
from arbor.client.run import AsyncRun, Run
from arbor.client.tasks.labels import label_of
from arbor.errors import InvalidInput
from arbor.protocol.evaluations import TaskScores
from arbor.protocol.solving import one_line

ModelName = str | os.PathLike[str]

_MOST_SAMPLES = 1024


def evaluate(
    models: ModelName | Sequence[ModelName],
    tasks: Tasks | None = None,
    rollout: RolloutFunction | str | None = None,
    *,
    reward: RewardFunction | Sequence[RewardFunction] | None = None,
    env: str | None = None,
    samples: int = 1,
    by: str | None = None,
    pass_score: float | None = None,
    rollout_timeout: float | None = 1800,
    reward_timeout: float | None = 300,
    failure_score: float | None = None,
    concurrency: int = 256,
    reward_weights: RewardWeights | Sequence[float] | None = None,
    generation_kwargs: Mapping[str, Any] | None = None,
    client: Client | None = None,
    storage_path: str | os.PathLike[str] | None = None,
    config_path: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Report:
    """Score each model, and compare each with the first. docs/reference.md has the arguments."""
    given = [models] if isinstance(models, str | os.PathLike) else models
    if not (
        isinstance(given, Sequence) and given and all(isinstance(each, str | os.PathLike) for each in given)
    ):
        raise InvalidInput(f"models is a model's name or folder, or a list of those, not {models!r:.100}")
    require_at_least(1, samples=samples)
    require_numbers(pass_score=pass_score)
    if samples > _MOST_SAMPLES:
        raise InvalidInput(f"samples may be {_MOST_SAMPLES} at most, not {samples}")
    if (tasks is None) == (env is None) or (env and rollout) or not (rollout or reward or env):
        raise InvalidInput("give tasks with a rollout or a reward, or give only env")
    if samples > 1:
        require_variety(options | dict(generation_kwargs or {}))
    setup = RolloutSetup(
        rollout=rollout,
        reward=reward,
        env=env,
        reward_weights=reward_weights,
        generation_kwargs=generation_kwargs,
        rollout_timeout=rollout_timeout,
        reward_timeout=reward_timeout,
        failure_score=failure_score,
        concurrency=concurrency,
    )
    rows = setup.read(setup.environment.tasks_to_evaluate if setup.environment else tasks)
    reporter = Reporter(
        labels=[label_of(index, row) for index, row in enumerate(rows)],
        weights=setup.weights,
        failure_score=failure_score,
        pass_score=pass_score,
        by=by,
        parts=[] if by is None else _column(rows, by),
    )
    options, names = with_template_read(options), [os.fspath(each) for each in given]

    async def measure_all(client: Client) -> list[tuple[str, TaskScores]]:
        async with client._for_asyncio() as server:
            return [
                (name, await measure_model(client, server, name, options, setup, rows, samples))
                for name in names
            ]

    with connected(client, storage_path, config_path) as own:
        # A misspelt name is refused before the first model is evaluated, which may take long.
        checked = {name: own._open_session(name, options, only_check=True) for name in names}
        # By default each model's helper is its own base, and models that meet different ones do not compare.
        if len({tuple(each["helpers"]) for each in checked.values()}) > 1:
            options["helpers"] = []
        quantizations = {name: each["quantization"] for name, each in checked.items()}
        return replace(reporter, quantizations=quantizations).report(setup.run(measure_all(own)))


async def measure_model(
    client: Client,
    server: AsyncClient,
    model: str,
    options: dict[str, Any],
    setup: RolloutSetup,
    tasks: Sequence[Any],
    samples: int = 1,
) -> TaskScores:
    """Measure fixed weights in a session, as a run's validation would. `options` are for sampling."""
    session = AsyncRun(server, (await server._open_session(model, options))["id"], holder=uuid.uuid4().hex)
    assert session._hold
    try:
        runner = setup.runner(session, Run(client, session.job_id), setup.scorer())
        with tqdm(total=len(tasks), desc=f"Evaluating {one_line(model[-40:])}", unit="task") as bar:
            measured = await measure(runner, tasks, 0, samples, bar.update)
        # A server that has lost the session refuses this. Its rollouts failed through no fault of the model.
        await server._request("DELETE", f"sessions/{session.job_id}")
    finally:
        await asyncio.to_thread(session._hold.release, None)
    return measured.tasks


def _column(tasks: Sequence[Any], name: str) -> list[str]:
    rows = [task if isinstance(task, Mapping) else getattr(task, "__dict__", {}) for task in tasks]
    if not (isinstance(name, str) and any(name in row for row in rows)):
        columns = ", ".join(map(repr, rows[0])) or "none"
        raise InvalidInput(f"by: the tasks have no column {name!r}; the first has {columns}")
    return [str(row.get(name)) for row in rows]
