"""Reading a config file for `accelerate launch`, and what it means for Arbor's own settings.

accelerate's own loader is not used, since importing accelerate imports torch, which the server avoids.
"""

from typing import Any, Literal

from pydantic import ConfigDict, PositiveInt, model_validator

from arbor.config.section import Section
from arbor.config.server import GpuIds, ServerConfig


class FsdpConfig(Section):
    """accelerate's FSDP section. Wrapping, loading and saving settings are ignored: Arbor sets its own."""

    model_config = ConfigDict(extra="ignore")

    fsdp_version: Literal[2]
    fsdp_offload_params: Literal[False] = False
    fsdp_reshard_after_forward: Literal[True] = True
    fsdp_activation_checkpointing: bool = False


class AccelerateConfig(Section):
    """The settings in an `accelerate launch` config file that Arbor itself has to know."""

    model_config = ConfigDict(extra="ignore")

    distributed_type: Literal["NO", "MULTI_GPU", "MULTI_CPU", "FSDP"] = "NO"
    fsdp_config: FsdpConfig | None = None
    num_machines: PositiveInt = 1
    num_processes: PositiveInt | None = None
    gpu_ids: Literal["all"] | GpuIds = "all"
    # False is allowed because YAML reads an unquoted `no` as false.
    mixed_precision: Literal["no", False, "bf16"] | None = None
    use_cpu: bool = False

    @model_validator(mode="before")
    @classmethod
    def _drop_unused_fsdp(cls, values: Any) -> Any:
        if isinstance(values, dict) and (
            values.get("distributed_type") != "FSDP" or not values.get("fsdp_config")
        ):
            return {key: value for key, value in values.items() if key != "fsdp_config"}
        return values


def filled_from(accelerate: AccelerateConfig, config: ServerConfig) -> ServerConfig:
    """Fill in the settings that Arbor's config file leaves unset from accelerate's config file."""
    values = config.model_dump(exclude_unset=True, exclude={"api_keys"})
    if not {"gpu_ids", "processes"} & values["training"].keys():
        values["training"]["processes"] = accelerate.num_processes
        values["training"]["gpu_ids"] = None if accelerate.gpu_ids == "all" else accelerate.gpu_ids
    values["training"].setdefault("machines", accelerate.num_machines)
    if accelerate.distributed_type == "FSDP":
        values["training"].setdefault("fsdp", True)
        if accelerate.fsdp_config and accelerate.fsdp_config.fsdp_activation_checkpointing:
            values["training"].setdefault("defaults", {}).setdefault("gradient_checkpointing", True)
    if accelerate.mixed_precision is not None:
        values.setdefault("dtype", "bfloat16" if accelerate.mixed_precision == "bf16" else "float32")
    if accelerate.use_cpu:
        values.setdefault("device", "cpu")
    return ServerConfig.parse(values).model_copy(update={"api_keys": config.api_keys})
