import sys

import psutil
import pytest

from arbor.config.server import ServerConfig
from arbor.errors import InvalidInput
from arbor.processes.devices import Gpu, Hardware, plan_layout
from arbor.processes.process import Process
from tests.servers import eventually, is_gone

LEAVE_AN_ORPHAN = """
import signal, subprocess, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
print(subprocess.Popen(["sleep", "120"], start_new_session=True).pid, flush=True)
time.sleep(float(sys.argv[1]))
sys.exit("the real cause")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets the guard adopt orphans")
def test_descendants_of_a_child_that_exits_are_ended_and_its_last_words_kept(tmp_path):
    process = Process("child", [sys.executable, "-c", LEAVE_AN_ORPHAN, "0"], tmp_path)
    error = str(process.ended.result(timeout=60))
    assert error.startswith("the child exited with status 1")
    assert error.endswith("the real cause")
    assert not psutil.pid_exists(int(process.log.read_text().split()[0]))


def test_a_child_that_ignores_sigterm_is_killed_with_its_descendants(tmp_path):
    process = Process("child", [sys.executable, "-c", LEAVE_AN_ORPHAN, "120"], tmp_path, grace=0.1)
    orphan = psutil.Process(int(eventually(process.log.read_text)))
    process.terminate()
    assert "SIGKILL" in str(process.ended.result(timeout=60))
    assert is_gone(orphan)


def test_a_command_that_does_not_exist_is_named(tmp_path):
    assert "no-such-program" in str(Process("child", ["no-such-program"], tmp_path).ended.result(timeout=60))


def hardware(gpus=0, cpu_has_bf16=False):
    return Hardware("cuda" if gpus else "cpu", [Gpu("GPU", 80 * 2**30)] * gpus, bool(gpus), cpu_has_bf16, 8)


@pytest.mark.parametrize(
    ("gpus", "config", "inference", "training"),
    [
        (0, {"inference": {"gpu_ids": "0"}}, [], []),
        (1, {}, [0], [0]),
        (2, {}, [0], [1]),
        (8, {}, [0, 1, 2, 3], [4, 5, 6, 7]),
        (3, {"training": {"gpu_ids": 0}}, [1, 2], [0]),
        (2, {"inference": {"gpu_ids": "0, 1"}}, [0, 1], [0, 1]),
        (2, {"device": "cpu"}, [], []),
    ],
)
def test_gpus_are_split_evenly_around_those_configured(gpus, config, inference, training):
    layout = plan_layout(ServerConfig.parse(config), hardware(gpus))
    assert (layout.inference_gpus, layout.training_gpus) == (inference, training)
    assert layout.shares_devices == (inference == training)


def test_gpu_ids_count_among_the_gpus_that_the_server_sees(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,GPU-abc")
    assert plan_layout(ServerConfig(), hardware(2)).environment([1])["CUDA_VISIBLE_DEVICES"] == "GPU-abc"
    with pytest.raises(InvalidInput, match=r"training\.gpu_ids names GPU 4"):
        plan_layout(ServerConfig.parse({"training": {"gpu_ids": 4}}), hardware(2))


def test_bf16_is_chosen_only_where_the_hardware_has_it():
    def dtype(machine, **config):
        return plan_layout(ServerConfig.parse(config), machine).dtype

    assert (
        dtype(hardware())
        == dtype(hardware(1), device="cpu")
        == dtype(hardware(1), dtype="float32")
        == "float32"
    )
    assert dtype(hardware(1)) == dtype(hardware(cpu_has_bf16=True)) == "bfloat16"
