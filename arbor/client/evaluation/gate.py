"""Promoting a model only if an evaluation allows it."""

import os
import sys
from typing import Any, get_args

from arbor.client.client import Client
from arbor.client.evaluation.evaluate import evaluate
from arbor.client.evaluation.intervals import difference_interval, verdict_of
from arbor.config.basics import Requirement
from arbor.errors import ArborError, InvalidInput, NotFound
from arbor.protocol.aliases import AliasState, Gate, version_name


def promote_if_passed(
    client: Client, name: str, model: str | os.PathLike[str], require: Requirement, evaluation: dict[str, Any]
) -> AliasState:
    """Both sides are fixed versions of the alias, so exactly what was evaluated is what gets served."""
    if require not in get_args(Requirement):
        raise InvalidInput(f"require is {' or '.join(get_args(Requirement))}, not {require!r}")
    if evaluation.get("tasks") is None and not evaluation.get("env"):
        raise InvalidInput("a promotion that depends on an evaluation needs tasks, or an env")
    try:
        served = client.get_alias(name).version
    except ArborError as error:
        if error.code != NotFound.code:
            raise
        raise NotFound(f"{error} to compare with; first promote the present model, without tasks") from None
    candidate = client._stage(name, model)
    report = evaluate([version_name(name, served), candidate], client=client, **evaluation)
    print(report, file=sys.stderr)
    (found,), tasks = report.differences, len(report.models[0].task_scores)
    if require == "not_worse" and verdict_of(difference_interval([-1] * tasks)) != "worse":
        raise InvalidInput(
            f"on {tasks} task(s) no model can be found worse, so nothing was promoted; give more"
        )
    low, high = found.interval
    return client._promote(
        name, candidate, Gate(require, served, found.verdict, found.difference, (low, high), tasks)
    )
