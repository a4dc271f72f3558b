"""Reading the options of an `initialize` request, which arbor-ai's clients nest and fill with defaults."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from arbor.config.run import RunOptions
from arbor.config.section import without_nulls
from arbor.errors import InvalidInput
from arbor.store.records import ClientKind

ARBOR_AI_CLIENTS = ("dspy-2.6", "arbor-ai")

# Options of arbor-ai that Arbor ignores: name -> (the values that need no warning, why it is ignored).
_UNUSED: dict[str, tuple[list[Any], str]] = {
    "gpu_config": ([], "the server's config assigns devices"),
    "num_training_gpus": ([], "the server's config assigns devices"),
    "num_inference_gpus": ([], "the server's config assigns devices"),
    "fp16": ([False], "Arbor computes in bf16 or fp32"),
    "update_interval": ([], "every step is published"),
    "gradient_checkpointing_kwargs": ([{}], "checkpointing is always non-reentrant"),
    "async_generation_timeout": ([], "the server does not wait for groups"),
}
# DSPy 2.6 always sends these options, so a request that has them all is taken to come from DSPy 2.6.
_SENT_BY_DSPY = {"num_generations", "gradient_checkpointing_kwargs", "log_completions", "update_interval"}


@dataclass(frozen=True)
class Initialization:
    client_kind: ClientKind
    options: dict[str, Any]
    warnings: list[str]


def read_initialization(body: Mapping[str, Any], has_holder: bool) -> Initialization:
    client_kind = "arbor" if has_holder else _client_kind(body)
    options = _flattened(body)
    warnings = [
        f"{key} has no effect: {why}"
        for key, (neutral, why) in _UNUSED.items()
        if key in options and options.pop(key) not in neutral
    ]
    # A value for logging that only TRL understands is no reason to refuse a run.
    for key in sorted(options.keys() & {"report_to", "logging_steps", "log_completions"}):
        try:
            RunOptions.parse({key: options[key]})
        except InvalidInput:
            warnings.append(f"{key} has no effect with the value {options.pop(key)!r}")
    if client_kind in ARBOR_AI_CLIENTS:
        # DSPy's optimizers sample and post in turns, and expect each round to come from the newest weights.
        options.setdefault("max_staleness", 0)
        # DSPy and arbor-ai send `bf16: false` by default, so it is dropped as something the user never chose.
        if options.get("bf16") is False:
            del options["bf16"]
    return Initialization(client_kind, options, warnings)


def _client_kind(body: Mapping[str, Any]) -> ClientKind:
    if body.get("gpu_config") and body.get("trainer_config"):
        return "arbor-ai"
    return "dspy-2.6" if body.keys() >= _SENT_BY_DSPY else "http"


def _flattened(body: Mapping[str, Any]) -> dict[str, Any]:
    options = without_nulls(body)
    for section in ("trainer_config", "inference_config"):
        nested = options.pop(section, {})
        if not isinstance(nested, Mapping):
            raise InvalidInput(f"{section} must be an object")
        for key, value in without_nulls(nested).items():
            if key != "model" and options.setdefault(key, value) != value:
                raise InvalidInput(f"{key} is given twice, as {options[key]!r} and {value!r}")
    if "run_name" in options:
        options.setdefault("suffix", options.pop("run_name"))
    return options
