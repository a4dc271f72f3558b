"""What the machine can do, what a process took of it, and models for machines that have none."""

import math
import os
import re
import time
from pathlib import Path

import psutil
import torch
import transformers
from torch._inductor.runtime.cache_dir_utils import cache_dir

from arbor.chat.templates import template_text
from tests import tiny

# Qwen2.5-1.5B's shape.
LARGE = {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28, "head_dim": 128}
LARGE |= {"num_attention_heads": 12, "num_key_value_heads": 2, "initializer_range": 0.02}
# Qwen3.5's layers in their usual proportions, at 60M parameters.
HYBRID = {"hidden_size": 512, "intermediate_size": 1792, "num_hidden_layers": 8, "head_dim": 256}
HYBRID |= {"num_attention_heads": 4, "num_key_value_heads": 1, "initializer_range": 0.02}
HYBRID |= {"linear_num_key_heads": 8, "linear_num_value_heads": 8, "tie_word_embeddings": True}
HYBRID |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
HYBRID |= {"layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 2}
# Twelve of Llama 3.2 1B's layers, which make 1.04B parameters with the larger vocabulary.
BILLION = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 12, "head_dim": 64}
BILLION |= {"num_attention_heads": 32, "num_key_value_heads": 8, "initializer_range": 0.02}


def first_gpu_only() -> dict[str, str]:
    """TRL refuses to start with several in one process, and the race is on equal hardware."""
    return {"CUDA_VISIBLE_DEVICES": os.getenv("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]}


def one_cache_of_compiled_code() -> dict[str, str]:
    """Otherwise each new server would compile anew, into its own storage."""
    return {"TORCHINDUCTOR_CACHE_DIR": cache_dir()}


def random_model(folder: Path, **shape: float) -> str:
    transformers.logging.disable_progress_bar()
    return str(tiny.make_model(folder, vocab_size=151_936, max_position_embeddings=8192, **shape))


def random_hybrid(folder: Path, like: str) -> str:
    """With the other model's tokenizer, and saved in bf16 as published models are."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(like)
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 8192}
    tiny.load(tiny.make_model(folder, "qwen3_5_text", **HYBRID, **sizes)).bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def tiny_model_like(folder: Path, like: str) -> str:
    """Next to no weights, with the other model's tokenizer and Qwen3's chat template, which has tools."""
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(like)
    tokenizer.chat_template = template_text("qwen3_instruct_2507", only_by_name=True)
    tiny.make_model(folder, vocab_size=len(tokenizer), max_position_embeddings=2**15)
    tokenizer.save_pretrained(folder)
    return str(folder)


def matmul_peak(device: str, dtype: str) -> float:
    """In floating-point operations a second: the best of a few square products."""
    size = 8192 if device == "cuda" else 2048
    matrix, best = torch.randn(size, size, device=device, dtype=getattr(torch, dtype)), math.inf
    for _ in range(20):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        best = min(best, time.perf_counter() - started)
    return 2 * size**3 / best


def least_operations(model: str, prompt_tokens: int, completion_tokens: int) -> float:
    """The base model's matrix products in a step: one to sample, one forward and one backward."""
    with torch.device("meta"):
        module = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(model))
    head, layers = (
        module.get_output_embeddings().weight.numel(),
        module.num_parameters(exclude_embeddings=True),
    )
    return 3 * 2 * (layers * (prompt_tokens + completion_tokens) + head * completion_tokens)


def peak_gib(processes: list[psutil.Process]) -> float:
    """The sum of each one's highest resident memory."""
    statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in processes)
    return sum(int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) for status in statuses) / 2**20


def held_gib(processes: list[psutil.Process]) -> float:
    """What the processes hold together now, with each shared page counted once."""
    return sum(process.memory_full_info().pss for process in processes) / 2**30
