"""Resolving a new run's options, for every entry point, and refusing those that cannot do what they say."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from arbor.config.run import LearningRates, LoraOptions, RunOptions, Source
from arbor.config.section import without_nulls
from arbor.errors import InvalidInput
from arbor.sampling.models.size import ModelSize

Values = Mapping[str, Any]
# The option values given by each source, such as the request, a checkpoint or the server's config.
Layers = dict[Source, Values]

# The sources of options, strongest first: the first source that sets an option decides its value.
_PRECEDENCE: tuple[Source, ...] = ("request", "checkpoint", "server", "client", "default")
# An adapter's default learning rate is given for this alpha and hidden size, and is scaled for others.
# The exponent is from "LoRA Without Regret" (Schulman et al., 2025), which fitted it to Llama models.
_ALPHA, _WIDTH, _WIDTH_EXPONENT = 32, 2000, 0.781
_BATCH_OPTIONS = {"per_device_train_batch_size", "gradient_accumulation_steps"}


@dataclass(frozen=True)
class Resolved:
    options: RunOptions
    # Where each option's value came from. An option that is not listed has Arbor's default.
    sources: dict[str, Source]


def as_given(values: Values) -> dict[str, Any]:
    """A client's options without nulls, and with the alias `max_seq_len` under its real name."""
    given = without_nulls(values)
    if "max_seq_len" in given and "max_context_length" not in given:
        given["max_context_length"] = given.pop("max_seq_len")
    return given


def resolve(layers: Layers, rates: LearningRates | None = None, size: ModelSize | None = None) -> Resolved:
    """Merge the sources' options. With `rates` and `size`, also fill in the model-dependent defaults."""
    ordered = {source: layers[source] for source in _PRECEDENCE if source in layers}
    answers = {source: _asks_for_adapter(layer) for source, layer in ordered.items()}
    decider = next((source for source, answer in answers.items() if answer is not None), None)
    is_adapter = answers[decider] if decider else False
    values, sources = dict[str, Any](), dict[str, Source]()
    for source, layer in ordered.items():
        # If a stronger source chose otherwise on LoRA, this source's learning rate is for the wrong method.
        ignored = [] if answers[source] in (None, is_adapter) else ["lora", "lora_config", "learning_rate"]
        ignored += ["quantization"] if source == "server" and not is_adapter else []
        for name, value in layer.items():
            # A None that a checkpoint stored for an option stands, unless the client's defaults set it.
            is_open = name not in values or (values[name] is None and source == "client")
            if is_open and name not in ignored:
                values[name], sources[name] = value, source
    options = RunOptions.parse(values)
    if rates and size:
        options = RunOptions.parse(_defaults_for_model(options.adapter, rates, size) | without_nulls(values))
    if decider:
        sources["lora"] = decider
    return Resolved(options, sources)


def _asks_for_adapter(layer: Values) -> bool | None:
    """Whether these values ask for an adapter. None if they do not say."""
    if layer.get("lora_config") is not None:
        return True
    return RunOptions.parse({"lora": layer.get("lora")}).lora


def _defaults_for_model(adapter: LoraOptions | None, rates: LearningRates, size: ModelSize) -> dict[str, Any]:
    # The MoE load-balancing loss is on only for full weights, since an adapter leaves routers frozen.
    balancing = {} if adapter else {"router_aux_loss_coef": size.router_aux_loss_coef}
    rate = default_rate(adapter, rates, size)
    return {"learning_rate": rate, "quantization": size.quantization} | balancing


def default_rate(adapter: LoraOptions | None, rates: LearningRates, size: ModelSize) -> float:
    if not adapter:
        return rates.full_weights
    # An adapter's first updates grow with alpha times the learning rate, so the rate shrinks as alpha grows.
    alpha = adapter.lora_alpha * (math.sqrt(adapter.r) if adapter.use_rslora else 1)
    rate = rates.adapter * _ALPHA / alpha * (_WIDTH / size.hidden) ** _WIDTH_EXPONENT
    return float(f"{rate:.2g}")


def require_sound(resolved: Resolved, size: ModelSize, context_length: int, earlier_steps: int) -> None:
    options, sources = resolved.options, resolved.sources
    if options.lora is False and options.lora_config:
        raise InvalidInput("lora is false but lora_config is given; leave one of them out")
    if options.decays and options.max_steps is None:
        raise InvalidInput(f"lr_scheduler_type {options.lr_scheduler_type} needs max_steps, to decay towards")
    if options.decays and earlier_steps >= (options.max_steps or 0):
        raise InvalidInput(
            f"the checkpoint's schedule has reached max_steps, {options.max_steps}, where the rate is zero; "
            "give a larger max_steps, or another lr_scheduler_type"
        )
    if options.loss_type == "cispo" and options.epsilon_high is not None and options.epsilon_high < 1:
        raise InvalidInput(
            "cispo reads epsilon_high as the cap on the ratio itself, so below 1 it would cap every token"
        )
    # Too long a context is an error only if requested. The server's default is just a cap for all models.
    if sources.get("max_context_length") == "request" and (options.max_context_length or 0) > context_length:
        raise InvalidInput(
            f"max_context_length is {options.max_context_length}, but the model has a context of only "
            f"{context_length} tokens"
        )
    if sources.get("router_aux_loss_coef") == "request" and options.router_aux_loss_coef and not size.experts:
        raise InvalidInput("router_aux_loss_coef is for a mixture of experts, and this model has none")


def without_effect(resolved: Resolved) -> list[str]:
    """A warning for each option that was set but has no effect."""
    options = resolved.options
    found = []
    given = {name for name, source in resolved.sources.items() if source not in ("checkpoint", "default")}
    if options.adapter and options.adapter.lora_dropout:
        found.append("lora_dropout is not applied: the trainer must score tokens as the sampler did")
    if options.lr_scheduler_type == "constant" and options.warmup_steps:
        found.append("warmup_steps has no effect with lr_scheduler_type constant; use constant_with_warmup")
    if options.loss_type == "cispo" and options.epsilon != 0.2:
        found.append("epsilon has no effect with cispo, which only caps the ratio at epsilon_high")
    if options.baseline == "running" and "scale_rewards" in given and options.scale_rewards != "none":
        found.append("scale_rewards has no effect with the running baseline, which does not scale")
    if options.groups_per_step and not options.generation_batch_size and given & _BATCH_OPTIONS:
        found.append("groups_per_step sets the size of a step, so the batch size options have no effect")
    if options.save_total_limit and not options.save_steps and "save_total_limit" in given:
        found.append("save_total_limit has no effect without save_steps: named checkpoints always stay")
    if set(options.report_to) - {"wandb", "none"}:
        found.append("report_to has no effect for any tracker but wandb")
    if "wandb" not in options.report_to:
        if options.logging_steps != 1:
            found.append("logging_steps has no effect without report_to: wandb")
        if options.log_completions:
            found.append("log_completions has no effect without report_to: wandb")
    return found
