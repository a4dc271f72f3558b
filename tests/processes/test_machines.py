"""On a machine that is not as Arbor expects, a process gets its planned device or stops with the cause."""

import argparse
import asyncio
import functools
import sys
from importlib.metadata import version
from types import SimpleNamespace

import msgspec
import pytest
import ray
import torch

from arbor.cli import diagnosis
from arbor.config.server import ServerConfig
from arbor.errors import InvalidInput
from arbor.modeling import hardware as probe
from arbor.modeling.mixers import wrap_kernels
from arbor.processes import cluster, node
from arbor.processes.devices import Hardware
from arbor.processes.process import Process
from arbor.trainer import __main__ as trainer
from tests.processes.test_layout import layout
from tests.servers import Server, hardware

OLD_DRIVER = "The NVIDIA driver on your system is too old"


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Describes a machine whose devices and programs are in `tmp_path`, and whose GPUs torch counts."""
    monkeypatch.setattr(probe, "_DEVICE_FILES", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)

    def describe(gpus=0, fault=None):
        def properties(_=None):
            if fault:
                raise RuntimeError(f"{fault}\nMore advice")
            return SimpleNamespace(name="GPU", major=8, total_memory=2**36)

        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
        monkeypatch.setattr(torch.cuda, "init", properties)
        return msgspec.convert(probe.describe(), Hardware)

    return describe


@pytest.mark.parametrize("shown_by", ["torch", "nvidia0", "nvidia-smi"])
def test_gpus_that_torch_cannot_use_are_refused_unless_the_cpu_is_asked_for(
    machine, tmp_path, monkeypatch, shown_by
):
    (tmp_path / shown_by).write_text("#!/bin/sh\necho 'GPU 0: Tesla T4'")
    (tmp_path / shown_by).chmod(0o755)
    found = machine(int(shown_by == "torch"), OLD_DRIVER)
    for device in ("auto", "cuda"):
        with pytest.raises(InvalidInput, match=f"{OLD_DRIVER}.*`device: cpu`"):
            layout(found, device=device)
    monkeypatch.setattr(diagnosis, "detect_hardware", lambda: found)
    report = "\n".join(diagnosis.diagnose(ServerConfig(device="cpu")))
    assert OLD_DRIVER in report
    assert "Trainer: 1 rank(s), CPU" in report


@pytest.mark.parametrize("hidden", [None, "", "-1"])
def test_without_gpus_to_see_only_a_demand_for_them_is_refused(machine, tmp_path, monkeypatch, hidden):
    if hidden is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hidden)
        (tmp_path / "nvidia0").touch()
    found = machine(fault="Found no NVIDIA driver")
    assert layout(found).device == "cpu"
    with pytest.raises(InvalidInput, match="no NVIDIA driver" if hidden is None else "hides every GPU"):
        layout(found, device="cuda")


def test_gpus_that_nccl_would_join_need_more_shared_memory_than_dockers(machine, tmp_path, monkeypatch):
    (tmp_path / "shm").mkdir()
    monkeypatch.delenv("NCCL_SHM_DISABLE", raising=False)
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(total=size))
    size = 64 * 2**20
    assert layout(machine(2)).ranks == 1
    for config in ({"training": {"processes": 2}}, {"inference": {"tensor_parallel": 2}}):
        with pytest.raises(InvalidInput, match="--shm-size"):
            layout(machine(3), **config)
    with monkeypatch.context() as patch:
        patch.setenv("NCCL_SHM_DISABLE", "1")
        assert layout(machine(4)).ranks == 2
    size = 2**30
    assert layout(machine(4)).ranks == 2


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_a_rank_stops_without_its_device(device):
    if torch.get_device_module(device).is_available():
        pytest.skip("the device is here")
    with pytest.raises(RuntimeError, match=f"this rank cannot compute on {device}.*: ."):
        trainer._join_ranks(argparse.Namespace(device=device, first_rank=0, ranks=1))


def inherited(site, logs):
    child = Process("child", ["printenv"], logs, site=site)
    child.ended.result(timeout=60)
    return dict(line.partition("=")[::2] for line in child.log.read_text().splitlines())


@pytest.mark.parametrize(
    ("visible", "variable", "expected"),
    [
        ({"HIP_VISIBLE_DEVICES": "2,3"}, "HIP_VISIBLE_DEVICES", ["2", "3"]),
        ({"ROCR_VISIBLE_DEVICES": "4,5"}, "HIP_VISIBLE_DEVICES", ["0", "1"]),
        ({"CUDA_VISIBLE_DEVICES": "4,5"}, "HIP_VISIBLE_DEVICES", ["4", "5"]),
        ({"HIP_VISIBLE_DEVICES": "7"}, "CUDA_VISIBLE_DEVICES", ["0", "1"]),
    ],
)
def test_worker_and_trainer_get_their_own_gpu_of_either_vendor(monkeypatch, visible, variable, expected):
    monkeypatch.setattr("os.environ", visible)
    sites = layout(hardware(2)).local_sites()
    assert [site.environment[variable] for site in sites.workers + sites.trainer] == expected


@pytest.fixture
def actor(monkeypatch):
    """Makes an actor to which Ray has assigned some GPUs, and has left all of the node's visible."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3")
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "127.0.0.1")

    def make(gpus, is_worker=False):
        monkeypatch.setattr(ray, "get_gpu_ids", lambda: gpus)
        return node.NodeActor(1, False, is_worker)

    return make


@pytest.mark.parametrize("on_ray", [False, True])
def test_children_inherit_no_other_job_and_workers_no_expandable_segments(
    actor, monkeypatch, tmp_path, on_ray
):
    of_a_job = ["WORLD_SIZE", "RANK", "LOCAL_RANK", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE"]
    of_a_job += ["MASTER_PORT", "TORCHELASTIC_USE_AGENT_STORE", "PET_NNODES", "ACCELERATE_TORCH_DEVICE"]
    kept = {
        "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
        "PYTORCH_ALLOC_CONF": "roundup_power2_divisions:[8:1,>:2], expandable_segments: True,backend:native",
        "NCCL_DEBUG": "WARN",
    }
    for name, value in (dict.fromkeys(of_a_job, "2") | kept).items():
        monkeypatch.setenv(name, value)
    local = layout(hardware()).local_sites()
    sites = [actor([], each)._here for each in (True, False)] if on_ray else local.workers + local.trainer
    of_worker, of_trainer = (inherited(site, tmp_path) for site in sites)
    assert not {*of_a_job} & {*of_worker, *of_trainer}
    assert kept.items() <= of_trainer.items()
    assert [of_worker.get(name) for name in kept] == [
        None,
        "roundup_power2_divisions:[8:1,>:2],backend:native",
        "WARN",
    ]


@pytest.mark.parametrize(("gpus", "visible"), [([], ""), ([3, 2], "2,3"), (["GPU-abc"], "GPU-abc")])
def test_an_actors_children_and_its_probe_see_only_the_gpus_that_ray_assigned(
    actor, monkeypatch, tmp_path, gpus, visible
):
    probed, assigned = [], actor(gpus)
    broken = msgspec.structs.replace(hardware(), why_no_gpus=OLD_DRIVER)
    monkeypatch.setattr(node, "detect_hardware", lambda variables: probed.append(variables) or broken)
    (file := tmp_path / "probe").touch()
    found = asyncio.run(assigned.inspect(file, sys.executable, version("arbor-rl")))
    assert OLD_DRIVER in found if gpus else found == broken
    for variables in (*probed, inherited(assigned._here, tmp_path)):
        assert variables["CUDA_VISIBLE_DEVICES"] == variables["HIP_VISIBLE_DEVICES"] == visible


def test_a_cluster_that_scales_up_from_no_gpus_needs_a_demand_for_them(monkeypatch, tmp_path):
    resources = {"CPU": 1}
    monkeypatch.setattr(ray, "init", lambda *_, **__: None)
    monkeypatch.setattr(ray, "cluster_resources", lambda: resources)
    scales_up = SimpleNamespace(wait=lambda _: resources.setdefault("GPU", 8))
    monkeypatch.setattr(cluster, "placement_group", lambda *_, **__: scales_up)
    on_ray = {"ray": {"address": "auto"}}
    assert cluster.connect(ServerConfig.parse(on_ray | {"device": "cuda"})) == ([{"CPU": 1, "GPU": 1}],) * 2
    with pytest.raises(InvalidInput, match="`device: cuda`"):
        cluster.reserve(ServerConfig.parse(on_ray), tmp_path / "probe")


def test_a_sharded_hybrids_proof_on_the_cpu_reaches_no_fused_kernel(monkeypatch):
    """transformers 5.17 to 5.19 call fla's kernels whenever it is installed, whatever the device."""
    names = ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule")
    hybrid = SimpleNamespace(**{name: functools.wraps(lambda: "plain")(lambda: "fused") for name in names})
    monkeypatch.setitem(sys.modules, "hybrid", hybrid)
    monkeypatch.setitem(sys.modules, "fla", SimpleNamespace())
    assert wrap_kernels("hybrid")
    assert [getattr(hybrid, name)() for name in names] == ["plain", "plain"]


def test_the_processes_that_load_a_model_cannot_download_kernels(tmp_path, llama, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", "http://127.0.0.1:1")
    monkeypatch.delenv("HF_HUB_OFFLINE")
    with Server(tmp_path) as server:
        server.client.start_run(llama, lora=True)
        children = [*server.workers(), *server.children("arbor.trainer")]
        assert [each.environ().get("HF_HUB_OFFLINE") for each in children] == ["1", "1"]
