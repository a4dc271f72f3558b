"""Training on environments of the `verifiers` library. They run locally, never in its default cloud."""

import collections
import json
import os
import shutil
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, get_args

import verifiers.v1 as vf
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.configs.client import BaseClientConfig, EvalClientConfig
from verifiers.v1.runtimes import RuntimeConfig, runtime_is_local
from verifiers.v1.utils import loaders
from verifiers.v1.utils.compile import resolve_runtime_config, validate_pairing

from arbor.client.environments import VALIDATION_TASKS, Environment, refuse_unknown, sampling_params
from arbor.errors import ArborError, InvalidInput

if TYPE_CHECKING:
    from arbor.client.rollouts.episodes import Episode

_TASKS_OF_AN_ENDLESS_SET = 4096
_RUNTIMES = get_args(RuntimeConfig)[0]
_NO_RETRIES = {"retries": {"max_retries": 0, "rules": []}}


def load(name: str, settings: dict[str, Any]) -> Environment:
    # This invalid URL keeps a judge that an environment's own code makes from calling Prime's cloud.
    os.environ.setdefault("PRIME_INFERENCE_URL", "arbor-refuses-the-default-endpoint://")
    try:
        config = _local_config(name, settings)
        environment = loaders.load_environment(config)
        taskset = environment.taskset
        tasks = list((taskset if taskset.bounded else taskset.take(_TASKS_OF_AN_ENDLESS_SET)).shuffle(seed=0))
        if not tasks:
            raise InvalidInput(f"verifiers:{name} has no tasks")
        _refuse_remote_parts(environment, tasks[0], settings)
        _refuse_what_cannot_run(environment, tasks[0], settings)
    except InvalidInput:
        raise
    except Exception as error:
        raise InvalidInput(f"verifiers cannot load {name}: {error}") from error

    async def rollout(task: Any, episode: "Episode") -> dict[str, float] | float:
        # Load the environment anew, since one that rollouts shared would pile up an HTTP client for each.
        own = loaders.load_environment(config)
        async with own.serving():
            return _score(await own.run_slot(own.slots(task)[0], _model_context(episode)))

    held_out = min(VALIDATION_TASKS, len(tasks) // 5)
    return Environment(tasks=tasks[held_out:], validation=tasks[:held_out] or None, rollout=rollout)


def _local_config(name: str, settings: dict[str, Any]) -> Any:
    defaults = loaders.resolve_env_config({"taskset": {"id": name}, "id": settings.get("id", "")})
    if len(roles := agent_config_fields(defaults)) != 1:
        raise InvalidInput(f"verifiers:{name} has the agents {', '.join(roles)}, and Arbor trains only one")
    (role,) = roles
    for key in settings:
        if f"{key}.".startswith((f"{role}.client.", f"{role}.model.", "taskset.id.")) or key in (
            role,
            "taskset",
        ):
            raise InvalidInput(
                f"the setting {key!r} is refused: Arbor chooses the taskset, endpoint and model"
            )
        if f"{key}.".startswith(("retries.", f"{role}.retries.")):
            raise InvalidInput(
                f"the setting {key!r} is refused: the calls of a failed attempt would be trained with the "
                "reward of its retry. Arbor leaves a failed rollout out, or gives it failure_score"
            )
    refuse_unknown(f"{name} setting", _below("", settings), type(defaults).model_fields)
    for section in (role, "taskset"):
        known = type(dict(defaults)[section]).model_fields
        refuse_unknown(f"{name} setting in {section}", _below(f"{section}.", settings), known)

    # An environment's own default may be to retry, as a whole or for its agent.
    raw: dict[str, Any] = {"taskset": {"id": name}, role: {**_NO_RETRIES}, **_NO_RETRIES}
    for key, value in settings.items():
        *sections, last = key.split(".")
        section_of_key = raw
        for section in sections:
            section_of_key = section_of_key.setdefault(section, {})
        section_of_key[last] = value
    # With no client or model in the config, the agent uses those of each rollout's episode.
    agent = raw[role] = raw[role] | {"client": None, "model": None}
    if not runtime_is_local(roles[role].runtime):
        agent["runtime"] = {"type": "subprocess"} | agent.get("runtime", {})
    if roles[role].harness is None:
        # verifiers' default agent harness gives the model a shell, so use "null", which only calls tools.
        fallback = name if loaders.default_harness_id(name) == name else "null"
        agent["harness"] = {"id": fallback} | agent.get("harness", {})
    if agent.get("harness", {}).get("id", "") is None:
        agent["harness"]["id"] = "null"  # A harness is named "null", which JSON parsing turned into None.
    return loaders.resolve_env_config(raw)


def _below(prefix: str, settings: dict[str, Any]) -> list[str]:
    return [key.removeprefix(prefix).partition(".")[0] for key in settings if key.startswith(prefix)]


def _refuse_remote_parts(environment: Any, task: Any, settings: dict[str, Any]) -> None:
    """Refuses tool servers that run in the cloud, and judges whose endpoint the user did not name."""
    servers = [*environment.taskset.toolsets(environment.taskset.config), *task.toolsets(task.config)]
    in_code = {"taskset.task": task.config} | {type(server).__name__: server.config for server in servers}
    for path, part in _parts(dict(environment.config) | in_code):
        if isinstance(part, _RUNTIMES) and not runtime_is_local(part):
            raise InvalidInput(
                f"{path} is the remote runtime {part.type!r}; "
                "the choices of its type are subprocess, docker, podman, apptainer"
            )
        if isinstance(part, BaseClientConfig) and json.dumps(part.base_url) not in json.dumps(settings):
            raise InvalidInput(f"{path} calls another model; say where, with a base_url in the settings")


def _parts(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Everything in a config, at any depth, with its dotted name."""
    yield path, value
    if isinstance(value, vf.BaseConfig | dict | list | tuple):
        for key, part in enumerate(value) if isinstance(value, list | tuple) else dict(value).items():
            yield from _parts(part, f"{path}.{key}".removeprefix("."))


def _refuse_what_cannot_run(environment: Any, task: Any, settings: dict[str, Any]) -> None:
    ((role, agent),) = agent_config_fields(environment.config).items()
    harness = loaders.load_harness(agent.harness)
    validate_pairing(harness, type(task), resolve_runtime_config(agent.runtime, task))
    if agent.runtime.type != "subprocess":
        return
    if harness.EXECUTES_CODE and f"{role}.runtime.type" not in settings:
        raise InvalidInput(
            f"the harness {agent.harness.id!r} lets the model run commands; set {role}.runtime.type to "
            "docker, podman or apptainer, or to subprocess to let it run them on this machine as you"
        )
    # Without uv on the path, verifiers would download an installer and run it.
    if shutil.which("uv") is None:
        raise InvalidInput("verifiers needs the program uv on the PATH: pip install uv")


def _model_context(episode: "Episode") -> Any:
    client = EvalClientConfig(
        base_url=episode.base_url,
        # verifiers overwrites `Authorization` or `X-API-Key` with this unset variable, so we send both.
        api_key_var="ARBOR_UNSET_KEY",
        headers={"Authorization": f"Bearer {episode.api_key}", "X-API-Key": episode.api_key},
    )
    return vf.ModelContext(episode.model, client, vf.Sampling(**sampling_params(episode)))


def _score(outcome: Any) -> dict[str, float] | float:
    """A rollout's weighted rewards by name, averaged over its traces (agent runs; usually there is one)."""
    if not outcome.ok:
        errors = [*outcome.errors, *(error for trace in outcome.traces for error in trace.errors)]
        raise ArborError(f"verifiers failed: {'; '.join(f'{each.type}: {each.message}' for each in errors)}")
    scores = collections.defaultdict[str, float](float)
    for trace in outcome.traces:
        for name, reward in trace.rewards.items():
            if reward is not None:
                scores[name] += reward.value / len(outcome.traces)
    return dict(scores) or 0.0
