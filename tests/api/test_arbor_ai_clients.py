"""DSPy 2.6's provider and arbor-ai's client, unmodified and each in its own environment."""

import json
import subprocess
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.servers import post_group

pytestmark = pytest.mark.clients

TESTS = Path(__file__).parents[1]
ENVIRONMENTS = TESTS.parent / ".venv-clients"
KEY = "alices-key"


@pytest.fixture(scope="module")
def server(server_type, tmp_path_factory):
    # arbor-ai's client drops the option `lora`.
    config = {"training": {"defaults": {"lora": True}}, "api_keys": {"alice": KEY}}
    with server_type(tmp_path_factory.mktemp("server"), config, KEY) as server:
        yield server


@pytest.fixture(scope="module")
def model(server, dspy_model):
    post_group(server.client.start_run(dspy_model, groups_per_step=1))
    return dspy_model


@pytest.mark.parametrize(
    ("environment", "optimizer", "adapter"),
    [
        ("dspy-2.6.27", "GRPO", "chat"),
        ("arbor-ai-on-dspy-3.4.1", "ArborGRPO", "chat"),
        ("arbor-ai-on-dspy-3.4.1", "GRPO", "unset"),
        pytest.param("arbor-ai-on-dspy-3.5.1", "GRPO", "unset", marks=pytest.mark.long),
    ],
)
def test_the_client_trains_checkpoints_terminates_and_samples(server, model, environment, optimizer, adapter):
    python = ENVIRONMENTS / environment / "bin" / "python"
    provider = "dspy" if environment.startswith("dspy") else "arbor-ai"
    command = [
        python,
        "-P",
        TESTS / "arbor_ai_client.py",
        # Their control calls send no key, so it goes in the URL.
        server.url.replace("//", f"//alice:{KEY}@"),
        model,
        provider,
        optimizer,
        adapter,
    ]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr[-3000:]
    report, run = json.loads(result.stdout.splitlines()[-1]), server.client.list_runs()[0]

    assert (report["model"], run.state) == (f"openai/arbor:{run.current_model}", "succeeded")
    assert report["reply"]
    groups = set(report["posted"])
    # The first predictor gives a group for each of the six examples, none of which comes twice.
    assert {n for n in range(2, 8) for group in groups if f"Trip {n}" in group} == set(range(2, 8))
    assert run.groups["accepted"] == len(groups) == run.groups["trained"] + run.groups["skipped"]
    assert {"last", "final"} <= run.checkpoints.keys()
    weights = load_file(Path(run.checkpoints["final"], "adapter_model.safetensors"))
    assert any(tensor.any() for name, tensor in weights.items() if "lora_B" in name)
    mismatched = environment == "arbor-ai-on-dspy-3.4.1" and adapter == "unset"
    assert any("dspy.configure" in warning for warning in run.warnings) == mismatched
