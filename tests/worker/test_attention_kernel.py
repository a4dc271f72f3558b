"""The Triton kernel: in the interpreter against a dense mask, and through the compiler for real GPUs."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from arbor.modeling.attention import ScoreSettings
from arbor.worker.attention_kernel import Tiles, attend, tokens_per_tile

SLOTS = 700
# Query heads, key heads, and the sizes of a key and a value.
SHAPES = [(4, 2, 16, 16), (6, 2, 24, 40), (3, 3, 192, 128), (20, 1, 8, 8)]
SCORINGS = [{}, {"window": 1}, {"window": 70, "cap": 1.5}, {"sinks": True}, {"window": 5, "sinks": True}]


def dense(query, keys, values, scoring, paths):
    outputs = []
    for own, path in zip(query.double(), paths, strict=True):
        path, group = path[-(scoring.window or len(path)) :], len(own) // keys.shape[1]
        key, value = (each[path].double().repeat_interleave(group, 1) for each in (keys, values))
        scores = scoring.capped(torch.einsum("hd,khd->hk", own, key) * scoring.scale)
        totals = (
            scores.logsumexp(-1) if scoring.sinks is None else scores.logsumexp(-1).logaddexp(scoring.sinks)
        )
        outputs.append(torch.einsum("hk,khd->hd", (scores - totals[:, None]).exp(), value))
    return torch.stack(outputs)


@pytest.mark.parametrize("decoding", [False, True], ids=["prefill", "decoding"])
@pytest.mark.parametrize(
    ("shape", "options", "dtype"),
    [(SHAPES[0], options, torch.float32) for options in SCORINGS]
    + [(shape, SCORINGS[2] | SCORINGS[3], torch.float32) for shape in SHAPES[1:]]
    + [(SHAPES[1], SCORINGS[3], torch.float16)],
)
def test_it_equals_plain_attention(shape, options, dtype, decoding):
    torch.manual_seed(0)
    heads, key_heads, key_size, value_size = shape
    # A lane, its length, and how many of its tokens are fresh.
    branches = [(2, 200, 1 if decoding else 75), (0, 1, 1), (1, 65, 1 if decoding else 65)]
    table = torch.randperm(SLOTS)[:600].view(3, 200).int()
    table[1, :30] = table[2, :30]
    lanes, positions = torch.tensor([(lane, at) for lane, end, n in branches for at in range(end - n, end)]).T
    paths = [table[lane, : at + 1] for lane, at in zip(lanes, positions, strict=True)]

    query = torch.randn(heads, len(lanes), key_size).to(dtype).transpose(0, 1)
    keys, values = (
        torch.full((SLOTS, key_heads, size), torch.nan, dtype=dtype) for size in (key_size, value_size)
    )
    for cache in (keys, values):
        written = torch.cat(paths).unique()
        cache[written] = torch.randn_like(cache[written])
    sinks = torch.randn(heads).to(dtype) if options.get("sinks") else None
    scoring = ScoreSettings(key_size**-0.5, options.get("window"), options.get("cap"), sinks)

    tokens, ends = 1 if decoding else tokens_per_tile(query, keys), np.cumsum([n for *_, n in branches])
    starts = [at for end, (*_, n) in zip(ends, branches, strict=True) for at in range(end - n, end, tokens)]
    tiles = Tiles(
        table, lanes.contiguous(), positions.contiguous(), torch.tensor([*starts, ends[-1]]), tokens
    )
    error = attend(query, keys, values, scoring, tiles) - dense(query, keys, values, scoring, paths)
    assert error.abs().max() < (1e-5 if dtype == torch.float32 else 3e-3)


@pytest.mark.parametrize("cases", ["usual", pytest.param("all", marks=pytest.mark.long)])
def test_it_compiles_for_each_generation_of_gpu_and_fits_its_shared_memory(tmp_path, cases):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "scripts.compile_kernel", cases]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert {line.split()[0] for line in done.stdout.splitlines()} == {
        f"sm_{n}" for n in (75, 80, 89, 90, 120)
    }
