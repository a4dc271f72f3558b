"""`arbor doctor --model`: whether a model would train, and how."""

import itertools
import re
import shlex
import shutil
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from arbor.config.basics import GIB
from arbor.config.run import RunOptions
from arbor.config.section import without_nulls
from arbor.config.server import ServerConfig
from arbor.errors import InvalidInput, StorageFull
from arbor.processes.devices import Gpu, Hardware, detect_hardware, plan_layout
from arbor.processes.sites import LOOPBACK, python
from arbor.runs.checkpoints.starting_weights import require_trainable
from arbor.runs.options import resolve
from arbor.runs.planning.planner import Planner, RunPlan
from arbor.runs.planning.targets import unknown_targets
from arbor.sampling.models.outline import Outline, outline_of
from arbor.sampling.workers.engines import engines_for
from arbor.store.folders import require_disk_space

# The share of a GPU's advertised memory that programs can use. The driver keeps the rest.
_USABLE_OF_A_CARD = 0.98
_LAYOUT_KEYS = {"gpu_ids", "workers", "tensor_parallel", "processes", "fsdp"}

# Changes to the config file: for each section, the keys to set and their values.
ConfigChanges = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Forecast:
    """Whether and how a model would train. `arbor doctor --json` prints these fields by name."""

    fits: bool
    reason: str
    config: ConfigChanges = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    engine: str | None = None
    dtype: str | None = None
    cache_tokens: int | None = None
    releases_cache: bool | None = None
    disk_bytes: int | None = None
    worker_command: list[str] = field(default_factory=list)

    def lines(self) -> Iterator[str]:
        yield self.reason
        if not self.fits:
            return
        sections = {"Put in the config file": self.config, "The run's options": self.options}
        for title, values in sections.items():
            if values:
                yield f"\n{title}"
                yield from (f"  {line}" for line in yaml.safe_dump(values, sort_keys=False).splitlines())
        yield f"\nEach worker\n  Engine: {self.engine}, in {self.dtype}"
        released = ", released during steps" if self.releases_cache else ""
        yield f"  Cache: {self.cache_tokens:,} tokens{released}"
        yield f"  Command: {shlex.join(self.worker_command)}"
        yield f"\nDisk space\n  {(self.disk_bytes or 0) / GIB:.1f} GiB, besides the model and checkpoints"


def forecast_for(config: ServerConfig, model: str, gpus: str | None, asked: dict[str, Any]) -> Forecast:
    """`asked` has run options. Its `max_context_length` is a length of rollouts that must fit."""
    defaults = config.training.defaults.model_dump(exclude_unset=True)
    options = resolve({"request": asked, "server": defaults}).options
    context = asked.get("max_context_length", 0)
    if gpus is not None:
        hardware = recent_gpus(gpus)
        return forecast(with_sglang(config), outline_of(model), hardware, options, context)
    if config.ray:
        raise InvalidInput("for a Ray cluster, describe its GPUs with --gpus")
    with ThreadPoolExecutor() as threads:
        hardware_found = threads.submit(detect_hardware)
        result = forecast(config, outline_of(model), hardware_found.result(), options, context)
    try:
        require_disk_space(config.storage_path, result.disk_bytes or 0)
    except StorageFull as error:
        return Forecast(False, f"{model} would not train, because {error}")
    return result


def recent_gpus(description: str) -> Hardware:
    """Made-up hardware for `--gpus`, such as `2x24`: two GPUs of 24 GiB that are recent enough for bf16."""
    found = re.fullmatch(
        r"\s*(?:([1-9]\d{0,3})\s*[x*\u00d7]\s*)?([1-9]\d{0,3}(?:\.\d+)?)\s*(?:gi?b?)?\s*", description.lower()
    )
    if not found:
        raise InvalidInput(f"--gpus is a count and the GiB of each, such as 2x24, not {description!r}")
    cards = [Gpu("GPU", int(_USABLE_OF_A_CARD * float(found[2]) * GIB))] * int(found[1] or 1)
    return Hardware("cuda", cards, device_has_bf16=True, cpu_has_bf16=False, threads=1, memory=0)


def with_sglang(config: ServerConfig) -> ServerConfig:
    """The config changed to assume that SGLang is installed, to forecast for another machine's GPUs."""
    command = config.inference.command
    if not (command and shutil.which(command[0])):
        command = None if config.inference.engine == "builtin" else python("sglang.launch_server")
    return _with_changes(config, {"inference": {"command": command}}).model_copy(update={"device": "auto"})


def forecast(
    config: ServerConfig, model: Outline, hardware: Hardware, options: RunOptions, context: int = 0
) -> Forecast:
    what = f"{'An adapter on' if options.adapter else 'The full weights of'} {model.name}"
    # A mistake in the config is raised here, not reported as a model that does not fit.
    engines_for(config.inference, plan_layout(config, hardware))
    what += f", with rollouts of {context:,} tokens," if context else ""
    notes = []
    if context > (own := model.size.context_length) > 0:
        notes.append(f"its config.json must first allow more than {own:,} tokens, as with YaRN")
        model = replace(model, size=replace(model.size, context_length=context))
    try:
        plan, changes = fitting_plan(config, model, hardware, options, context)
    except InvalidInput as error:
        return Forecast(False, f"{what} would not train, because {error}")
    if waiting := plan.waiting_bytes:
        notes.append(
            "such a rollout is cut into parts, which needs an architecture whose prefixes Arbor shares, "
            f"and {waiting / GIB:.1f} GiB of main memory for each trainer rank"
        )
    how = ", once the config file divides the GPUs as shown" if changes else ""
    return _forecast_of(plan, model, changes, "; ".join([f"{what} would train{how}", *notes, *plan.warnings]))


def fitting_plan(
    config: ServerConfig, model: Outline, hardware: Hardware, options: RunOptions, context: int = 0
) -> tuple[RunPlan, ConfigChanges]:
    """The memory plan for the first split of the GPUs that fits the model. Raises the first error if none."""
    refusals = []
    for changes in _layouts(config, len(hardware.gpus)):
        try:
            return plan_for(_with_changes(config, changes), model, hardware, options, context), changes
        except InvalidInput as error:
            refusals.append(error)
    raise refusals[0]


def plan_for(
    config: ServerConfig, model: Outline, hardware: Hardware, options: RunOptions, context: int = 0
) -> RunPlan:
    """The memory plan, for workers and trainer, that a server on this hardware would make for a new run."""
    require_trainable(model.name, model.quant_method, options)
    layout = plan_layout(config, hardware)
    planner = Planner(layout, engines_for(config.inference, layout), config.inference.release_cache)
    options, warnings = planner.with_served_targets(model.size, options)
    if options.adapter and (unknown := unknown_targets(model.size, options.adapter)):
        raise InvalidInput(f"target_modules: {unknown[0]} is not one of the linear layers")
    plan = planner.plan(model.size, options)
    if plan.workload.context < context:
        raise InvalidInput(plan.shortage + planner.advice_to_quantise(model.size, options, context=context))
    return replace(plan, warnings=warnings + plan.warnings)


def _layouts(config: ServerConfig, gpus: int) -> Iterator[ConfigChanges]:
    """Changes to the config that divide the GPUs in different ways, the simplest first."""
    yield {}
    chosen = config.inference.model_fields_set | config.training.model_fields_set
    if gpus < 2 or config.device == "cpu" or chosen & _LAYOUT_KEYS:
        return
    widths = [width for width in (1, 2, 4, 8) if width <= gpus]
    for workers, fsdp, width in itertools.product((None, 1), (None, True), widths):
        inference = {"tensor_parallel": width if width > 1 else None, "workers": workers}
        sections = {"inference": without_nulls(inference), "training": without_nulls({"fsdp": fsdp})}
        # FSDP is left out where only one GPU remains for training, since there is nothing to shard across.
        if not (fsdp and gpus - width == 1):
            yield {name: keys for name, keys in sections.items() if keys}


def _with_changes(config: ServerConfig, changes: ConfigChanges) -> ServerConfig:
    sections = {name: getattr(config, name).model_copy(update=keys) for name, keys in changes.items()}
    return config.model_copy(update=sections)


def _forecast_of(plan: RunPlan, model: Outline, changes: ConfigChanges, reason: str) -> Forecast:
    workers, batches = plan.workers, plan.micro_batches_beside(plan.workers)
    shown = {"lora", "lora_config", "quantization", "bf16", "max_context_length"}
    options = plan.trainer.options.model_dump(include=shown, exclude_none=True)
    options["micro_batch_tokens"] = batches.tokens
    options["gradient_checkpointing"] = batches.checkpoints_some_layers
    with tempfile.TemporaryDirectory() as scratch:
        command = workers.setup.engine.command(
            Path(model.name), workers, (LOOPBACK, 30000), "KEY", Path(scratch, "x")
        )
    return Forecast(
        fits=True,
        reason=reason,
        config=changes,
        options=options,
        engine=workers.setup.engine.name,
        dtype=plan.workload.dtype,
        cache_tokens=workers.cache_tokens,
        releases_cache=workers.releases_cache,
        disk_bytes=plan.disk_bytes,
        worker_command=command.words,
    )
