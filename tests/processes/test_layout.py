"""Which devices each process gets, and whether a run fits on them."""

import pytest

from arbor.config.run import RunOptions
from arbor.config.server import ServerConfig
from arbor.errors import InvalidInput
from arbor.processes.devices import plan_layout
from arbor.processes.memory import GIB, CacheBudget, ModelSize, plan_memory, trainer_bytes
from arbor.sampling.workers.engines import choose_engine
from tests.servers import hardware

SGLANG = {"command": ["sh"]}
QWEN3_8B = ModelSize(8_190_735_360, 36, 4096, 12288, cache_per_token=73728, adapter_per_rank=2_727_936)


def layout(machine, **config):
    return plan_layout(ServerConfig.parse(config), machine)


def engine(machine, **config):
    return choose_engine(ServerConfig.parse(config).inference, layout(machine, **config))


@pytest.mark.parametrize(
    ("gpus", "inference", "training", "workers", "trainer"),
    [
        (1, {}, {}, [[0]], [0]),
        (2, {}, {}, [[0]], [1]),
        (3, {}, {}, [[0], [1]], [2]),
        (8, {}, {}, [[0], [1], [2], [3]], [4, 5, 6, 7]),
        (8, {"tensor_parallel": 2}, {}, [[0, 1], [2, 3]], [4, 5, 6, 7]),
        (2, {"tensor_parallel": 2}, {}, [[0, 1]], [0, 1]),
        (4, {"tensor_parallel": 2}, {"gpu_ids": 0}, [[1, 2]], [0]),
        (4, {"workers": 1}, {}, [[0]], [1, 2, 3]),
        (4, {}, {"processes": 1}, [[0], [1], [2]], [3]),
        (2, {}, {"processes": 2}, [[0]], [0, 1]),
        (2, {"gpu_ids": "0, 1"}, {}, [[0], [1]], [0, 1]),
    ],
)
def test_gpus_are_split_evenly_around_what_is_configured(gpus, inference, training, workers, trainer):
    planned = layout(hardware(gpus), inference=SGLANG | inference, training=training)
    assert (planned.workers, planned.training_gpus, planned.ranks) == (workers, trainer, len(trainer))
    assert planned.shares_devices == (workers[0][0] in trainer)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"training": {"gpu_ids": 4}}, "training.gpu_ids names GPU 4"),
        ({"training": {"processes": 5}}, "training.processes is 5"),
        ({"inference": SGLANG | {"gpu_ids": "0,1,2", "tensor_parallel": 2}}, "tensor_parallel"),
        ({"inference": {"engine": "builtin", "tensor_parallel": 2}}, "needs SGLang"),
    ],
)
def test_a_layout_that_cannot_be_is_refused(config, cause):
    with pytest.raises(InvalidInput, match=cause):
        engine(hardware(4), **config)


def test_sglang_is_chosen_when_it_is_there_and_so_is_a_gpu():
    assert engine(hardware(1), inference=SGLANG).name == "sglang"
    assert engine(hardware(0), inference=SGLANG | {"gpu_ids": 0}).name == "builtin"
    assert engine(hardware(1), inference=SGLANG | {"engine": "builtin"}).name == "builtin"


def test_a_child_sees_only_its_gpus_counted_among_the_servers(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,GPU-abc")
    assert layout(hardware(2)).local_sites().trainer[0].environment["CUDA_VISIBLE_DEVICES"] == "GPU-abc"


def test_bf16_is_chosen_only_where_the_hardware_has_it():
    assert layout(hardware()).dtype == layout(hardware(1), device="cpu").dtype == "float32"
    assert layout(hardware(1)).dtype == layout(hardware(cpu_has_bf16=True)).dtype == "bfloat16"
    assert layout(hardware(1), dtype="float32").dtype == "float32"


def cache_budget(machine, release=None, inference=SGLANG, training=None, **options):
    config, options = {"inference": inference, "training": training}, RunOptions(**options)
    worker = engine(machine, **config).memory(options.adapter.r if options.adapter else 0)
    return plan_memory(QWEN3_8B, options, "bfloat16", layout(machine, **config), worker, release)


def test_one_gpu_is_split_and_the_cache_is_released_only_when_needed():
    roomy, tight = cache_budget(hardware(1, gib=80), lora=True), cache_budget(hardware(1, gib=54), lora=True)
    assert (roomy.released_during_steps, tight.released_during_steps) == (False, True)
    resident, activations = trainer_bytes(QWEN3_8B, RunOptions(lora=True), "bfloat16")
    worker, token = 2 * QWEN3_8B.parameters, 2 * QWEN3_8B.cache_per_token
    assert 40 * GIB < resident + activations + worker + roomy.tokens * token < 80 * GIB
    assert resident + worker + tight.tokens * token < 54 * GIB
    assert tight.tokens > cache_budget(hardware(1, gib=54), release=False, lora=True).tokens
    assert not cache_budget(
        hardware(1, gib=54), inference={"engine": "builtin"}, lora=True
    ).released_during_steps
    assert cache_budget(hardware(2), lora=True) == CacheBudget()


@pytest.mark.parametrize(
    ("machine", "options", "advice"),
    [
        (hardware(8), {}, "lora: true"),
        (hardware(1, gib=24), {"lora": True}, "separate GPUs"),
        (hardware(2, gib=24), {"lora": True}, "gradient_checkpointing"),
        (hardware(2, gib=16), {"lora": True}, "tensor_parallel"),
        (hardware(), {"lora": True}, "smaller model"),
    ],
)
def test_a_run_that_cannot_fit_is_refused_with_figures_and_advice(machine, options, advice):
    with pytest.raises(InvalidInput, match=rf"needs about \d+\.\d GiB .* GiB is usable.*{advice}"):
        cache_budget(machine, **options)


def test_fsdp_lets_full_weights_fit_that_one_gpu_cannot_hold():
    def planned(ranks):
        return cache_budget(hardware(8), training={"fsdp": True, "processes": ranks})

    assert planned(4) == CacheBudget()
    for ranks, advice in {1: "more GPUs with training.fsdp", 2: "more GPUs, or"}.items():
        with pytest.raises(InvalidInput, match=advice):
            planned(ranks)


def test_workers_planned_for_one_run_suit_another_only_if_its_steps_fit_beside_them():
    def planned(tokens):
        return cache_budget(hardware(1), release=False, lora=True, micro_batch_tokens=tokens)

    assert planned(1024).suits(planned(2048))
    assert planned(1024).suits(CacheBudget())
    assert not planned(1024).suits(planned(5000))
    assert not CacheBudget().suits(planned(1024))
