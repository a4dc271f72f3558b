"""Every plan that Arbor accepts, put to SGLang's own checks and arithmetic by `tests/sglang_oracle.py`."""

import functools
import itertools
import json
import os
import subprocess
from pathlib import Path

import pytest
import torch
import transformers

from arbor.cli.forecast import fitting_plan, recent_gpus, with_sglang
from arbor.config.run import RunOptions
from arbor.config.server import ServerConfig
from arbor.errors import InvalidInput
from arbor.protocol.adapter_files import EXPERTS, NOT_FOR_TEXT, bare_name, is_stack
from arbor.runs.planning.targets import adapted_layers
from arbor.sampling.workers.engines.sglang_adapters import ARCHITECTURES, target_modules
from arbor.sampling.workers.engines.sglang_memory import LIMITS, held_bytes
from scripts.plans import outline
from scripts.published import SHAPES, config_of, write_config
from tests.servers import SGLANG_VERSIONS

ROOT = Path(__file__).parents[3]
KINDS = {
    "lora": {"lora": True},
    "tinker": {"lora_config": {"r": 32, "target_modules": ["all-attention", "all-mlp", "lm_head"]}},
    "full": {},
}
GRID = list(itertools.product(SHAPES, [f"{n}x{gib}" for n in (1, 2, 8) for gib in (16, 24, 48, 80)], KINDS))
KINDS["attention"] = {"lora_config": {"target_modules": ["all-attention"]}}
EVERY_ARCHITECTURE = list(itertools.product(ARCHITECTURES, ["2x3000"], ["lora", "tinker"]))
# The faults that reading SGLang's source once found, and one of each other kind of model.
FEW = [
    ("Qwen3-4B", "1x24", "lora"),
    ("Qwen3-4B", "1x22.5", "lora"),
    ("Qwen3-8B", "2x24", "lora"),
    ("Qwen3-8B", "1x80", "tinker"),
    ("Qwen3-32B", "2x80", "lora"),
    ("Qwen3-30B-A3B", "2x80", "lora"),
    ("Qwen3-30B-A3B", "2x80", "attention"),
    ("Llama-3.3-70B", "8x80", "lora"),
    ("Qwen3-1.7B", "1x48", "full"),
    ("Qwen3.5-9B", "1x48", "lora"),
    ("Qwen3.5-35B-A3B", "8x80", "tinker"),
    *((name, "1x80", "lora") for name in ["Qwen1.5-MoE-A2.7B", "LFM2-1.2B", "Gemma-3-4B", "Nemotron-H-8B"]),
    *((name, "2x80", "lora") for name in ["Moonlight-16B-A3B", "gpt-oss-20b", "Phi-4"]),
]


@functools.cache
def model_of(name):
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config_of(name))


def linear_layers(name):
    """As the trainer names them."""
    return {
        layer: list(module.weight.shape)
        for layer, module in model_of(name).named_modules()
        if isinstance(module, torch.nn.Linear) and not NOT_FOR_TEXT.search(layer)
    }


def last_stacks(name):
    """The experts of only one layer, since SGLang loads them slowly, one expert at a time."""
    stacks = [
        (layer, list(each.shape)) for layer, each in model_of(name).named_parameters() if ".experts." in layer
    ]
    return dict(stacks[-2:])


def case_of(name, machine, kind, folder):
    """The plan and what the oracle is told of it, unless Arbor refuses it or gives it the built-in worker."""
    hardware = recent_gpus(machine)
    try:
        plan, _ = fitting_plan(
            with_sglang(ServerConfig()), outline(name), hardware, RunOptions.parse(KINDS[kind])
        )
    except InvalidInput:
        return None
    workers, adapter = plan.workers, plan.trainer.options.adapter
    if workers.setup.engine.name != "sglang":
        return None
    command = workers.setup.engine.command(
        write_config(name, folder), workers, ("127.0.0.1", 1), "k", folder / "x"
    )
    if adapter:
        adapted = adapted_layers(plan.workload.size, adapter)
        layers = {layer: shape for layer, shape in linear_layers(name).items() if bare_name(layer) in adapted}
        assert len(layers) == len(adapted) - sum(map(is_stack, adapted))
        layers |= last_stacks(name) if EXPERTS in plan.workload.adapter_layers else {}
        adapter = {
            "r": adapter.r,
            "layers": layers,
            "target_modules": target_modules(plan.workload.adapter_layers),
        }
    return plan, {
        "flags": command.words[3:],
        "gpu_bytes": hardware.gpus[0].memory,
        "trainer_bytes": plan.trainer.resident_bytes * plan.trainer.layout.shares_devices,
        "adapter": adapter,
    }


def ask_sglang(release, cases, folder):
    (asked := folder / "cases.json").write_text(json.dumps(cases))
    settings = {"PYTHONPATH": str(ROOT / ".venv-sglang" / "releases" / release), "PYTHONSAFEPATH": "1"}
    command = [
        ROOT / ".venv-sglang/bin/python",
        ROOT / "tests/sglang_oracle.py",
        asked,
        folder / "answers.json",
    ]
    subprocess.run(command, env=os.environ | settings, check=True)
    return json.loads((folder / "answers.json").read_bytes())


def faults_in(plan, case, answer):
    if "error" in answer:
        yield answer["error"][-500:]
        return
    flags = dict(itertools.pairwise(case["flags"]))
    # It rounds down to whole pages, and takes a hybrid's states out in whole requests.
    if answer["tokens"] < plan.workers.cache_tokens - 64:
        yield f"{answer['tokens']} tokens for the promised {plan.workers.cache_tokens}"
    if answer["running"] < 2:
        yield f"only {answer['running']} request at a time"
    if answer["unapplied"]:
        yield f"it would not apply {answer['unapplied'][0]}"
    if EXPERTS in (serves := plan.workers.setup.serves).adapter_layers:
        slots, devices = int(flags["--max-loras-per-batch"]), int(flags["--tp-size"])
        if answer["slot_bytes"] > (
            estimate := held_bytes(serves, slots, devices) - held_bytes(serves, 0, devices)
        ):
            yield f"adapter slots of {answer['slot_bytes']} bytes, where {estimate} are estimated"
    # Its own share is lower for images, which Arbor never sends.
    is_last_resort = int(flags["--chunked-prefill-size"]) == LIMITS[-1].prefill_tokens
    if float(flags["--mem-fraction-static"]) > answer["own_fraction"] + 0.002 and not (
        is_last_resort or answer["sees_images"]
    ):
        yield f"a share of {flags['--mem-fraction-static']}, where its own is {answer['own_fraction']}"


@pytest.mark.sglang
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("release", SGLANG_VERSIONS)
@pytest.mark.parametrize(
    "grid",
    [
        pytest.param(FEW, id="few"),
        pytest.param(GRID, id="all", marks=pytest.mark.long),
        pytest.param(EVERY_ARCHITECTURE, id="architectures", marks=pytest.mark.long),
    ],
)
def test_sglang_takes_the_flags_and_the_adapter_and_leaves_the_promised_cache(tmp_path, release, grid):
    accepted = {point: found for point in grid if (found := case_of(*point, tmp_path))}
    assert {point[0] for point in accepted} == {point[0] for point in grid}
    assert grid is not FEW or len(accepted) == len(FEW)
    distinct = {json.dumps(case): case for _, case in accepted.values()}
    answers = dict(zip(distinct, ask_sglang(release, list(distinct.values()), tmp_path), strict=True))
    print(f"{len(accepted)} of {len(grid)} plans accepted on SGLang, {len(distinct)} of them distinct")
    faults = [
        f"{point}: {fault}"
        for point, (plan, case) in accepted.items()
        for fault in faults_in(plan, case, answers[json.dumps(case)])
    ]
    assert not faults, "\n".join(faults)


@pytest.mark.sglang
@pytest.mark.long
def test_the_oracle_finds_the_faults_of_plain_flags(tmp_path):
    plan, case = case_of("Qwen3-8B", "2x24", "lora", tmp_path)
    no_cache = case | {"flags": [*case["flags"], "--max-lora-rank", "512"]}
    hybrid, other = case_of("Qwen3.5-9B", "2x80", "lora", tmp_path)
    layer = "model.layers.0.linear_attn.in_proj_qkv"
    unserved = other | {
        "adapter": {"r": 2, "layers": {layer: [8192, 4096]}, "target_modules": ["in_proj_qkv"]}
    }
    first, second = ask_sglang(SGLANG_VERSIONS[0], [no_cache, unserved], tmp_path)
    assert "no GPU memory for the KV cache" in next(faults_in(plan, no_cache, first))
    assert "incompatible" in next(faults_in(hybrid, unserved, second))
