"""Which devices each process gets."""

import pytest

from arbor.config.server import ServerConfig
from arbor.errors import InvalidInput
from arbor.processes.devices import plan_layout
from arbor.sampling.workers.engines import engines_for
from tests.servers import hardware

SGLANG = {"command": ["sh"]}


def layout(machine, **config):
    return plan_layout(ServerConfig.parse(config), machine)


def engine(machine, **config):
    return engines_for(ServerConfig.parse(config).inference, layout(machine, **config))[0]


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
