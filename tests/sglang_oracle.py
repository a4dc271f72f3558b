"""What SGLang's own code makes of a plan, as if on a GPU. It runs in SGLang's environment: `CASES ANSWERS`.

SGLang checks the flags, builds the model and its adapter slots on torch's `meta` device, loads an adapter,
and sizes its cache. Only the GPU's description, its free memory and the other ranks are made up. A case with
a `folder` has a tiny model, whose slots are real and take the adapter in that folder.
"""

import json
import logging
import multiprocessing
import sys
import tempfile
import traceback
from pathlib import Path
from types import SimpleNamespace

import torch

GIB = 2**30
CUDA_CONTEXT = 0.5 * GIB

torch.Tensor.cpu = lambda tensor: tensor  # A meta tensor cannot be moved.
logging.disable(logging.WARNING)

from sglang.srt import runtime_context, server_args  # noqa: E402
from sglang.srt.configs.load_config import LoadConfig  # noqa: E402
from sglang.srt.configs.model_config import ModelConfig  # noqa: E402
from sglang.srt.lora.layers import FusedMoEWithLoRA  # noqa: E402
from sglang.srt.lora.lora_registry import LoRARef  # noqa: E402
from sglang.srt.lora.utils import get_target_module_name  # noqa: E402
from sglang.srt.model_executor import model_runner  # noqa: E402
from sglang.srt.model_loader.loader import _initialize_model  # noqa: E402
from sglang.srt.models import registry  # noqa: E402, F401 (once, rather than in each case)

# Where it finds no device, SGLang's rotary layers import a kernel from here. None is ever called.
sys.modules["vllm._custom_ops"] = SimpleNamespace(rotary_embedding=None)


def replace_everywhere(name, function):
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("sglang") and name in vars(module):
            setattr(module, name, function)


def checked(flags):
    arguments = server_args.prepare_server_args([*flags, "--device", "cuda"])
    arguments.resolve_once()
    arguments.check_server_args()
    ranks = runtime_context.SpawnRanks(world_rank=0, gpu_id=0, dp_rank=None)
    runtime_context.publish(arguments, role="scheduler", ranks=ranks)
    return arguments


def loaded_runner(arguments, device="meta"):
    parallel = runtime_context.get_parallel()
    first = {"rank": 0, "rank_in_group": 0, "is_first_rank": True, "is_last_rank": True, "cpu_group": None}
    others = [("tp_size", "world_group"), ("moe_tp_size", "moe_tp_group"), ("moe_dp_size", "moe_dp_group")]
    groups = {
        group: SimpleNamespace(world_size=getattr(parallel, size), **first)
        for size, group in [*runtime_context._WIDTH_AND_GROUP, *others]
    }
    parallel.override_permanently(**groups)
    config = ModelConfig.from_server_args(arguments)
    torch.set_default_dtype(config.dtype)
    with torch.device(device):
        model = _initialize_model(config, LoadConfig())
    runner = object.__new__(model_runner.ModelRunner)
    vars(runner).update(
        server_args=arguments,
        model=model,
        model_config=config,
        load_config=LoadConfig(),
        dtype=config.dtype,
        layer_info=model_runner.resolve_layer_indices(
            model=model, model_config=config, is_draft_worker=False, draft_model_idx=None
        ),
    )
    return runner


def bytes_of(runner):
    # Layers share their rotary tables, but not on this device.
    buffers = {(name.rpartition(".")[2], each.shape): each for name, each in runner.model.named_buffers()}
    tensors = [*runner.model.parameters(), *buffers.values()]
    return sum(tensor.nbytes for tensor in tensors) + slot_bytes(runner)


def slot_bytes(runner):
    tensors = []
    if manager := getattr(runner, "lora_manager", None):
        for name, slots in vars(manager.memory_pool).items():
            if name.endswith("_buffer"):
                tensors += [
                    t for each in slots.values() for t in (each if isinstance(each, list) else [each])
                ]
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)


def unapplied_matrices(manager, adapter):
    """Loads the adapter into a slot, and gives the matrices that no layer would use."""
    rank, tensors = adapter["r"], {}
    for layer, (*experts, outputs, inputs) in adapter["layers"].items():
        tensors[f"base_model.model.{layer}.lora_A.weight"] = torch.empty(
            *experts, rank, inputs, device="meta"
        )
        tensors[f"base_model.model.{layer}.lora_B.weight"] = torch.empty(
            *experts, outputs, rank, device="meta"
        )
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": adapter["target_modules"]}
    reference = LoRARef(lora_name="adapter", lora_path=tempfile.gettempdir(), pinned=False)
    result = manager._load_lora_adapter_from_tensors(reference, tensors, config)
    assert result.success, result.error_message
    manager.fetch_new_loras({reference.lora_id})
    loaded, targets = manager.loras[reference.lora_id], manager.memory_pool.target_modules
    unapplied = [name for name in loaded.embedding_layers if manager.lm_head_module is None]
    for layer, modules in zip(loaded.layers, manager.lora_modules, strict=True):
        wrapped = {target_of(name, targets) for name in modules}
        unapplied += [name for name in layer.weights if target_of(name, targets) not in wrapped]
    return unapplied


def target_of(name, targets):
    return "experts" if "experts" in name.split(".") else get_target_module_name(name, targets)


def changes_to_experts(manager, folder):
    """What the adapter's slot adds to each layer's two stacks, as the kernels would read it."""
    reference = LoRARef(lora_name="adapter", lora_path=folder, pinned=False)
    result = manager._load_lora_adapter(reference)
    assert result.success, result.error_message
    manager.fetch_new_loras({reference.lora_id})
    slot, changes = manager.memory_pool.get_buffer_id(reference.lora_id), []
    for module in manager.base_model.modules():
        if isinstance(module, FusedMoEWithLoRA):
            # The gate and the `up` projection each have a half of both matrices.
            downs, ups = module.gate_up_lora_a_weights[slot], module.gate_up_lora_b_weights[slot]
            halves = [up @ down for down, up in zip(downs.chunk(2, 1), ups.chunk(2, 1), strict=True)]
            second = module.down_lora_b_weights[slot] @ module.down_lora_a_weights[slot]
            changes += [torch.cat(halves, 1).tolist(), second.tolist()]
    return changes


def cache_of(runner, free_before, free_after):
    config = runner.model_config
    replace_everywhere("get_available_gpu_memory", lambda *_, **__: free_after / GIB)
    vars(runner).update(
        dict.fromkeys(
            ["forward_stream", "req_to_token_pool", "token_to_kv_pool_allocator", "sampling_params_pool"]
        ),
        device="cuda",
        gpu_id=0,
        pp_group=runtime_context.get_parallel().pp_group,
        kv_cache_dtype=config.dtype,
        kv_cache_dtype_str="auto",
        page_size=runtime_context.get_schedule().page_size,
        sliding_window_size=config.sliding_window_size,
        spec_algorithm=model_runner.SpeculativeAlgorithm.NONE,
        spec_aux_config=model_runner.SpecAuxHiddenStateConfig(),
        is_draft_worker=False,
        is_hybrid_swa=config.is_hybrid_swa,
        is_hybrid_swa_compress=config.is_hybrid_swa_compress,
        use_mla_backend=config.attention_arch.name == "MLA",
        memory_pool_config=None,
        draft_model_idx=None,
    )
    runner.init_kv_cache_configurator()
    found = runner.kv_cache_configurator._resolve_memory_pool_config(free_before / GIB)
    return found[0] if isinstance(found, tuple) else found  # From 1.0 on, it gives more.


def answer(case):
    flags, total = case["flags"], case["gpu_bytes"]
    replace_everywhere("get_device_memory_capacity", lambda *_: total / 2**20)
    major, minor = capability = (9, 0) if total > 60 * GIB else (8, 9)
    hopper = dict.fromkeys(["is_sm90", "is_hopper_with_cuda_12_3"], major == 9)
    runtime_context.get_platform()._install(
        is_cuda=True,
        has_flashinfer=True,
        device_sm=10 * major + minor,
        device_capability=capability,
        **hopper,
    )
    replace_everywhere("cuda_graph_fully_disabled", lambda: True)
    if folder := case.get("folder"):
        runner = loaded_runner(checked(flags), "cpu")
        runner.init_lora_manager()
        return {"changes": changes_to_experts(runner.lora_manager, folder)}
    at = flags.index("--mem-fraction-static")
    checked([*flags[:at], *flags[at + 2 :]])
    own_fraction = runtime_context.get_schedule().mem_fraction_static

    runner, unapplied = loaded_runner(checked(flags)), []
    if adapter := case["adapter"]:
        runner.init_lora_manager()
        unapplied = unapplied_matrices(runner.lora_manager, adapter)
    # At worst, the trainer loads between SGLang's two readings of the free memory.
    free = total - CUDA_CONTEXT
    cache = cache_of(runner, free, free - bytes_of(runner) - case["trainer_bytes"])
    return {
        "tokens": cache.max_total_num_tokens,
        "running": cache.max_running_requests,
        "own_fraction": own_fraction,
        "sees_images": runner.model_config.is_multimodal,
        "unapplied": unapplied,
        "slot_bytes": slot_bytes(runner),
    }


def answer_or_error(case):
    try:
        return answer(case)
    except (Exception, SystemExit):
        return {"error": traceback.format_exc()}


if __name__ == "__main__":
    # SGLang's settings are global, so each case has a process of its own.
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as processes:
        answers = processes.map(answer_or_error, json.loads(Path(sys.argv[1]).read_bytes()), chunksize=1)
    Path(sys.argv[2]).write_text(json.dumps(answers))
