"""Compiles the worker's attention kernel for each generation of NVIDIA GPU. It needs none.

python -m scripts.compile_kernel [usual|all]
"""

import itertools
import sys
from types import SimpleNamespace

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from arbor.modeling.attention import ScoreSettings
from arbor.worker.attention_kernel import Tiles, attend, tokens_per_tile

# Compute capabilities, and the KiB of shared memory that a program may have there.
SHARED_KIB = {75: 64, 80: 163, 89: 99, 90: 227, 120: 99}
# Query heads, key heads, the sizes of a key and a value, and whether scores have a cap and sinks.
USUAL = {"Qwen3-8B": (32, 8, 128, 128, False)}
OTHERS = {
    "gpt-oss and a cap": (64, 8, 64, 64, True),
    "Phi-3": (32, 32, 96, 96, False),
    "Gemma 2": (16, 8, 256, 256, True),
    "Gemma 4": (32, 4, 512, 512, False),
    "DeepSeek V3": (16, 16, 192, 128, False),
}


def compiled_for(capability: int, dtype: torch.dtype, shape: tuple, decoding: bool) -> list:
    """The kernels that one call of `attend` would launch."""
    heads, key_heads, key_size, value_size, extras = shape
    query, keys, values = (
        torch.empty(4, count, size, dtype=dtype)
        for count, size in ((heads, key_size), (key_heads, key_size), (key_heads, value_size))
    )
    scoring = ScoreSettings(0.1, 128, 30.0, torch.empty(heads, dtype=dtype)) if extras else ScoreSettings(0.1)
    indices, tokens = torch.arange(5), 1 if decoding else tokens_per_tile(query, keys)
    kernels, run = [], JITFunction.run
    driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: capability,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    JITFunction.run = lambda *args, **options: kernels.append(run(*args, **options | {"warmup": True}))
    try:
        attend(query, keys, values, scoring, Tiles(indices[None].int(), indices, indices, indices, tokens))
    finally:
        JITFunction.run = run
    return kernels


def main(cases: str = "usual") -> None:
    fitting = []
    for capability, limit in SHARED_KIB.items():
        narrow = torch.bfloat16 if capability >= 80 else torch.float16
        shapes = [
            (name, shape, narrow) for name, shape in (USUAL | OTHERS if cases == "all" else USUAL).items()
        ]
        shapes += [(name, shape, torch.float32) for name, shape in USUAL.items() if cases == "all"]
        for (name, shape, dtype), decoding in itertools.product(shapes, (True, False)):
            shared = (
                max(each.metadata.shared for each in compiled_for(capability, dtype, shape, decoding)) / 1024
            )
            use = "decoding" if decoding else "prefill"
            print(f"sm_{capability} {name}, {dtype}, {use}: {shared:.0f} of {limit} KiB", flush=True)
            fitting.append(shared <= limit)
    sys.exit(not all(fitting))


if __name__ == "__main__":
    main(*sys.argv[1:])
