"""The two kinds of policy: a LoRA adapter on a shared base model, and a model's full weights."""

import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion
from transformers.pytorch_utils import Conv1D

from arbor.config.basics import Quantization
from arbor.errors import InvalidInput
from arbor.modeling.adapters import Adapter, load_matrices, matrices_by_layer, read_adapter, save_matrices
from arbor.modeling.experts import Stack
from arbor.modeling.grammars import Grammars
from arbor.modeling.model import LanguageModel
from arbor.modeling.small_operations import compile_small_operations
from arbor.modeling.tensors import same_shapes
from arbor.protocol.adapter_files import (
    bare_name,
    is_stack,
    layer_of,
    matrix_names,
    names_layer,
    rank_and_alpha,
    scale_of,
)
from arbor.protocol.filenames import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    OPTIMIZER_FILE,
    PART_FOLDER,
    REFERENCE_FILE,
)
from arbor.protocol.loans import Loan
from arbor.protocol.messages import Create, Lora, Scorer, TeacherFolders
from arbor.trainer.flex import FlexIfProven
from arbor.trainer.mapped_weights import MappedWeights
from arbor.trainer.optimizer import Optimizer, ShardedOptimizer
from arbor.trainer.sharding import ShardedModel, gathered, is_first_rank, rank_and_ranks, unsharded
from arbor.trainer.targets import target_names


@dataclass
class Base:
    """The model that a trainer's policies start from."""

    name: str
    folder: Path
    dtype: torch.dtype
    device: torch.device
    # Whether the ranks divide the model's weights among them.
    sharded: bool = False
    quantization: Quantization | None = None
    # The weights of a worker on this device, which serve as the frozen model.
    loan: Loan | None = None

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def load(self, trained: bool) -> LanguageModel:
        """Load the model. Weights to be trained are fp32, since bf16 would round most updates away."""
        dtype = torch.float32 if trained else self.dtype
        if self.sharded:
            model: LanguageModel = ShardedModel(self.folder, dtype, self.device, self.dtype, trained)
        else:
            loan = None if trained else self.loan
            model = LanguageModel(self.folder, dtype, self.device, self.quantization, loan=loan)
            model.module.requires_grad_(trained)
        if model.has_fast_paths:
            compile_small_operations(model.module, model.fast_paths)
            model.attention = partial(FlexIfProven, model.fast_paths)
        return model

    @cached_property
    def frozen(self) -> LanguageModel:
        return self.load(trained=False)

    @cached_property
    def tokenizer(self) -> Any:
        return transformers.AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)

    @cached_property
    def grammars(self) -> Grammars:
        config = transformers.AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
        return Grammars(self.tokenizer, config.get_text_config().vocab_size)


class LoadedTeacher:
    """Fixed weights that score a policy's tokens. A teacher without its own model shares the base model."""

    def __init__(self, base: Base, folders: TeacherFolders) -> None:
        if folders.model:
            base = replace(base, folder=Path(folders.model), quantization=folders.quantization, loan=None)
        self._model = base.frozen
        layers = self._model.linear_layers
        self._adapter = read_adapter(Path(folders.adapter), layers) if folders.adapter else Adapter()

    def model(self) -> LanguageModel:
        self._model.adapter = self._adapter
        return self._model


class TrainedPolicy(ABC):
    def __init__(
        self, base: Base, settings: Create, parameters: dict[str, nn.Parameter], sharded: bool = False
    ) -> None:
        self.base = base
        # The tokenizer is read now, since the base model's folder may be gone by the time it is needed.
        self._tokenizer, self.grammars = base.tokenizer, base.grammars
        self.settings = settings
        self.parameters = parameters
        self.optimizer = (ShardedOptimizer if sharded else Optimizer)(parameters)
        self._teacher: LoadedTeacher | None = None
        if settings.teacher and not settings.teacher.on_demand:
            self._teacher = LoadedTeacher(base, settings.teacher)
        # Which of the policy, reference and teacher models have already tested their optimised kernels.
        self.rehearsed: set[Scorer] = set()

    def model_of(self, scorer: Scorer) -> LanguageModel:
        if scorer == "teacher" and self.settings.teacher:
            self._teacher = self._teacher or LoadedTeacher(self.base, self.settings.teacher)
            return self._teacher.model()
        return self.current() if scorer == "policy" else self.reference()

    @abstractmethod
    def current(self) -> LanguageModel:
        """The model, set up to compute with this policy's latest weights."""

    def reference(self) -> LanguageModel:
        """The model, set up to compute with the weights that this policy's training began from."""
        self.base.frozen.adapter = Adapter()
        return self.base.frozen

    @abstractmethod
    def write_weights(self, folder: Path, exact: bool) -> None:
        """Write a folder that transformers or PEFT loads. Every rank must call this method.

        Unless `exact`, the folder need only suit sampling, and may be in 16 bits.
        """

    @abstractmethod
    def read_weights(self, folder: Path) -> None: ...

    def publish(self, folder: Path) -> None:
        """Write the weights for sampling. The folder may hold an earlier version, which is replaced."""
        self.write_weights(folder, exact=False)

    def write_training(self, folder: Path) -> None:
        """Add to a folder of weights what is needed to resume training exactly, such as the optimizer."""
        self.optimizer.save(folder / OPTIMIZER_FILE)

    def read_training(self, folder: Path) -> None:
        if (folder / OPTIMIZER_FILE).exists():
            self.optimizer.load(folder / OPTIMIZER_FILE)


class FullPolicy(TrainedPolicy):
    def __init__(self, base: Base, settings: Create) -> None:
        self._model = base.load(trained=True)
        super().__init__(base, settings, dict(self._model.module.named_parameters()), base.sharded)
        # This rank's files in each folder that has been published to more than once.
        self._mapped: dict[Path, MappedWeights] = {}

    def current(self) -> LanguageModel:
        return self._model

    def write_weights(self, folder: Path, exact: bool) -> None:
        module, dtype = self._model.module, torch.float32 if exact else self.base.dtype
        # Rank 0 writes a checkpoint alone, for a fixed layout. Weights for sampling are split among ranks.
        rank, ranks = rank_and_ranks()
        writers = 1 if exact else ranks
        # Tied weights must stay one tensor, on one rank, for transformers to see the tie.
        owners = {each: _writing_rank(name, writers) for name, each in self.parameters.items()}
        copies = {each: gathered(each, dtype, owner) for each, owner in owners.items()}
        weights = module.state_dict(keep_vars=True).items()
        if own := {name: copies.get(each, each) for name, each in weights if owners.get(each, 0) == rank}:
            vars(module)["should_save_on_this_rank"] = lambda _: True  # transformers saves on rank 0 alone.
            module.save_pretrained(folder / f"{PART_FOLDER}{rank}" if writers > 1 else folder, state_dict=own)
        if rank == 0:
            self._tokenizer.save_pretrained(folder)

    def publish(self, folder: Path) -> None:
        self._mapped = {known: mapped for known, mapped in self._mapped.items() if known.exists()}
        if not any(folder.glob("*.safetensors")):
            self.write_weights(folder, exact=False)
            return
        if folder not in self._mapped:
            rank, ranks = rank_and_ranks()
            own = f"{PART_FOLDER}{rank}-*" if ranks > 1 else "*"
            self._mapped[folder] = MappedWeights(list(folder.glob(f"{own}.safetensors")), self.base.device)
        self._overwrite(self._mapped[folder])

    def _overwrite(self, mapped: MappedWeights) -> None:
        """Go layer by layer, since gathering the weights or converting them for their files takes memory."""
        module, dtype, (rank, ranks) = self._model.module, self.base.dtype, rank_and_ranks()
        stale = dict(mapped.tensors)
        for _, tensors in groupby(module.state_dict(keep_vars=True).items(), lambda each: _layer_of(each[0])):
            layer = dict(tensors)
            whole = {name: _to_publish(each, dtype) for name, each in layer.items()}
            if _writing_rank(next(iter(layer)), ranks) == rank:
                for name, tensor in revert_weight_conversion(module, whole).items():
                    if name in stale:  # Of weights that are tied, the files hold only one.
                        stale.pop(name).copy_(tensor)
        if stale:
            raise RuntimeError(f"the published tensor {min(stale)} is none of the model's")

    def read_weights(self, folder: Path) -> None:
        self._model.assign(self._model.read_weights(folder))


def _to_publish(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A GPU rounds a weight at once, to hold and send fewer bytes. A CPU rounds it while it copies it."""
    whole = unsharded(tensor, dtype)
    return whole.to(dtype) if isinstance(tensor, nn.Parameter) and not whole.is_cpu else whole


def _writing_rank(name: str, writers: int) -> int:
    """The rank that writes a tensor. Layers stay whole, as transformers may join their tensors to save."""
    return _layer_of(name) % writers


def _layer_of(name: str) -> int:
    """The number of a tensor's layer, counted from 1. It is 0 for the embeddings, the head and the like."""
    layer = re.search(r"\.(\d+)\.", name)
    return int(layer[1]) + 1 if layer else 0


class LoraPolicy(TrainedPolicy):
    """A LoRA adapter on the shared base model. Every rank has all of it, even if the model is sharded."""

    def __init__(self, base: Base, settings: Create, lora: Lora) -> None:
        self._config, tensors = (
            _saved_adapter(base, Path(lora.like)) if lora.like else _new_adapter(base, lora, settings.seed)
        )
        self._config["base_model_name_or_path"] = base.name
        self._rank, _ = rank_and_alpha(self._config)
        parameters = {
            name: nn.Parameter(tensor.to(base.device, torch.float32, copy=True))
            for name, tensor in tensors.items()
        }
        self._adapter = self._adapter_of(parameters, base.frozen)
        # The adapter that training began from, if any. It stays on the CPU until a loss needs it.
        self._reference: dict[str, Tensor] = {}
        super().__init__(base, settings, parameters)

    def _adapter_of(self, tensors: Mapping[str, Tensor], model: LanguageModel) -> Adapter:
        return Adapter(matrices_by_layer(tensors, model.linear_layers, self._rank), scale_of(self._config))

    def current(self) -> LanguageModel:
        self.base.frozen.adapter = self._adapter
        return self.base.frozen

    def reference(self) -> LanguageModel:
        model = self.base.frozen
        self._reference = {name: tensor.to(model.device) for name, tensor in self._reference.items()}
        model.adapter = self._adapter_of(self._reference, model)
        return model

    def write_weights(self, folder: Path, exact: bool) -> None:
        if not is_first_rank():
            return
        (folder / ADAPTER_CONFIG).write_text(json.dumps(self._config, indent=2))
        save_matrices(self.parameters, folder / ADAPTER_WEIGHTS)
        if exact:
            self._tokenizer.save_pretrained(folder)

    @torch.no_grad()
    def read_weights(self, folder: Path) -> None:
        weights = load_matrices(folder / ADAPTER_WEIGHTS, self._rank)
        if not same_shapes(weights, self.parameters):
            raise InvalidInput(f"{folder} holds an adapter of another rank or on other layers")
        for name, parameter in self.parameters.items():
            parameter.copy_(weights[name])

    def write_training(self, folder: Path) -> None:
        super().write_training(folder)
        if self._reference and is_first_rank():
            save_matrices(self._reference, folder / REFERENCE_FILE)

    def read_training(self, folder: Path) -> None:
        """Restore the optimizer and KL reference. With no saved optimizer, the adapter is the reference."""
        super().read_training(folder)
        file = folder / (REFERENCE_FILE if (folder / OPTIMIZER_FILE).exists() else ADAPTER_WEIGHTS)
        mapped = load_matrices(file, self._rank) if file.exists() else {}
        # The memory-mapped tensors are copied, since their folder may be deleted.
        self._reference = {name: tensor.to(torch.float32, copy=True) for name, tensor in mapped.items()}


def _saved_adapter(base: Base, folder: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Read a saved adapter's config and tensors. Names are kept, so later checkpoints have the same ones."""
    config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    tensors = load_matrices(folder / ADAPTER_WEIGHTS, rank_and_alpha(config)[0])
    # Tensors are sorted as in a new adapter, since their order decides how the gradient's norm is rounded.
    places = {bare_name(name): place for place, name in enumerate(base.frozen.linear_layers)}
    names = sorted(tensors, key=lambda name: (places.get(bare_name(layer_of(name) or ""), -1), name))
    return config, {name: tensors[name] for name in names}


def _new_adapter(base: Base, lora: Lora, seed: int) -> tuple[dict[str, Any], dict[str, Tensor]]:
    layers, targets = base.frozen.linear_layers, target_names(base.frozen, lora.targets)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if lora.alpha == int(lora.alpha) else lora.alpha,
        "use_rslora": lora.rank_stabilised,
        "target_modules": [target for target in targets if not is_stack(target)],
        "fan_in_fan_out": any(isinstance(layer, Conv1D) for layer in layers.values()),
    }
    chosen = {
        name: layer for name, layer in layers.items() if any(names_layer(each, name) for each in targets)
    }
    if stacks := {layer.name for layer in chosen.values() if isinstance(layer, Stack)}:
        config["target_parameters"] = [
            f"{each}.{name}" for each in filter(is_stack, targets) for name in sorted(stacks)
        ]
    tensors: dict[str, Tensor] = {}
    generator = torch.Generator().manual_seed(seed)
    for name, layer in chosen.items():
        down, up = map(torch.zeros, layer.matrix_shapes(lora.rank))
        # The down matrix is initialised as in PEFT, and the up matrix stays zero.
        nn.init.kaiming_uniform_(down.flatten(0, -2), a=math.sqrt(5), generator=generator)
        tensors.update(zip(matrix_names(name), (down, up), strict=True))
    return config, tensors
