"""`arbor doctor`: what a machine lacks, and whether a model would fit."""

import json
import platform
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from arbor.cli import app, diagnosis
from arbor.config.server import ServerConfig
from arbor.sampling.models import outline
from arbor.sampling.models.outline import outline_of
from scripts import plans
from scripts.published import write_config
from tests import tiny
from tests.cli.test_cli import arbor_command
from tests.servers import hardware


def test_a_config_alone_gives_a_plan_whose_options_a_server_takes(tmp_path, server, llama):
    result = arbor_command(
        "doctor", "--model", write_config("Qwen3-4B", tmp_path), "--gpus", "1x24", "--lora", "--json"
    )
    answer = json.loads(result.stdout)
    assert (answer["fits"], answer["options"]["gradient_checkpointing"], answer["config"]) == (True, True, {})
    assert {"sglang.launch_server", "--mem-fraction-static", "--enable-memory-saver"} < {
        *answer["worker_command"]
    }
    server.client.start_run(llama, **answer["options"]).cancel()


@pytest.mark.parametrize("kind", ["qwen2_moe", "qwen3_5"])
def test_a_config_gives_the_size_that_the_weights_do(tmp_path, kind, monkeypatch):
    (tiny.make_multimodal_model if kind == "qwen3_5" else tiny.make_model)(tmp_path, kind)
    by_weights = outline_of(str(tmp_path))
    (tmp_path / "model.safetensors").unlink()
    assert outline_of(str(tmp_path)) == by_weights


def test_of_a_hub_model_it_fetches_only_the_config(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda name, **how: asked.append(how) or tmp_path
    )
    monkeypatch.setattr(outline, "_shapes_by_config", lambda _: {})
    outline_of("someone/" + tiny.make_model(tmp_path).name)
    assert [how["allow_patterns"] for how in asked] == [["config.json"]]


@pytest.fixture
def doctor(monkeypatch):
    monkeypatch.setattr("arbor.cli.forecast.outline_of", plans.outline)
    return lambda *words: CliRunner().invoke(app, ["doctor", *map(str, words)])


def test_it_says_how_to_divide_the_gpus_unless_the_config_does(doctor, tmp_path):
    asked = "--model", "Llama-3.3-70B", "--gpus", "8 x 80GB", "--lora"
    assert "  inference:\n    tensor_parallel: 2\n  training:\n    fsdp: true" in doctor(*asked).stdout
    (file := tmp_path / "arbor.yaml").write_text("inference: {tensor_parallel: 4}")
    answer = json.loads(doctor(*asked, "--arbor-config", file, "--json").stdout)
    assert (answer["fits"], answer["worker_command"]) == (False, [])
    assert "training.fsdp" in answer["reason"]


def test_it_answers_for_a_length_and_for_4_bits(doctor):
    def answer(gpus, *words):
        return json.loads(doctor("--model", "Qwen3-8B", "--gpus", gpus, "--json", *words).stdout)

    long = answer("1x80", "--lora", "--context", 100_000)
    assert (long["fits"], long["cache_tokens"] > 100_000) == (True, True)
    assert "must first allow more than 40,960 tokens" in long["reason"]
    assert "It would fit in 4 bits" in answer("1x24", "--lora", "--context", 32_000)["reason"]
    small = answer("1x24", "--quantization", "nf4", "--context", 32_000)
    assert (small["fits"], small["engine"], small["options"]["quantization"]) == (True, "builtin", "nf4")


def test_on_this_machine_it_counts_the_disk(doctor, monkeypatch):
    monkeypatch.setattr("arbor.cli.forecast.detect_hardware", lambda: hardware(2))
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=50 * 2**30))
    assert "would train" in doctor("--model", "Qwen3-4B", "--lora").stdout
    assert "this needs 104.9 GiB" in doctor("--model", "Qwen3-4B").stdout


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--lora"], "need --model"),
        (["--model", "x", "--gpus", "0x24"], "such as 2x24"),
        (["--model", "x", "--gpus", "H100"], "such as 2x24"),
        (["--model", "./nothing"], "no model in the folder"),
        (["--model", "."], "no config.json"),
    ],
)
def test_a_mistake_is_named(words, cause):
    result = CliRunner().invoke(app, ["doctor", *words])
    assert (result.exit_code, cause in result.output) == (1, True)


def test_an_encoder_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    test_a_mistake_is_named(["--model", str(tmp_path)], "bert is an encoder")


@pytest.mark.parametrize(
    ("driver", "glibc", "nvcc", "lacking"),
    [
        ("580.65.06", "2.39", "13.0", []),
        ("550.54.15", "2.31", "12.4", ["NVIDIA driver 580", "glibc 2.34", "nvcc 13"]),
        ("590.1", "2.34", None, ["nvcc 13"]),
    ],
)
def test_it_checks_what_sglang_needs_of_the_system(tmp_path, monkeypatch, driver, glibc, nvcc, lacking):
    for name, output in {
        "nvidia-smi": driver,
        "nvcc": nvcc and f"Cuda compilation tools, release {nvcc}, V1",
    }.items():
        if output:
            (tmp_path / name).write_text(f"#!/bin/sh\necho '{output}'")
            (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", glibc))
    monkeypatch.setattr(diagnosis, "detect_hardware", lambda: hardware(1))
    lines = diagnosis.diagnose(ServerConfig.parse({"inference": {"command": ["/bin/sh"]}}))
    assert [line.strip().partition(" or later")[0] for line in lines if "or later" in line] == lacking
