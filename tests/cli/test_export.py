"""`arbor runs` and `arbor export`."""

from pathlib import Path

import peft
import pytest
import torch
import transformers
from typer.testing import CliRunner

from arbor.cli import app
from tests import tiny
from tests.servers import post_group

TOKENS = list(range(10, 20)), list(range(30, 40))


@pytest.fixture(scope="module")
def run(server, llama):
    """Its adapter covers a head that is tied to the embeddings."""
    adapter = {"r": 4, "target_modules": ["all-attention", "all-mlp", "lm_head"]}
    with server.client.start_run(llama, lora_config=adapter, learning_rate=1e-2, groups_per_step=1) as run:
        post_group(run)
        run.checkpoint("early")
        post_group(run)
    return run


@pytest.fixture
def arbor(server):
    return lambda *words: CliRunner().invoke(app, [*map(str, words), "--storage", str(server.storage)])


def test_runs_are_listed_and_shown_beside_a_running_server(arbor, run, llama):
    (row,) = (line.split() for line in arbor("runs").stdout.splitlines() if run.job_id in line)
    assert (row[:5], row[-1]) == ([run.job_id, "grpo", "succeeded", "2", "1.5"], llama)
    shown = arbor("runs", run.job_id[-8:]).stdout
    assert f"early, step 1: {run.status().checkpoints['early']}" in shown
    assert "reward 1.5" in shown
    assert "is in the ids of" in arbor("runs", "grpo").stderr
    assert "no server has used" in CliRunner().invoke(app, ["runs", "--storage", "/no/storage"]).stderr


@pytest.mark.filterwarnings("ignore:.*tie")
def test_an_adapter_and_a_merged_model_load_without_arbor_and_agree(arbor, run, llama, tmp_path):
    assert arbor("export", run.job_id, tmp_path / "adapter").exit_code == 0
    assert not (tmp_path / "adapter" / "training").exists()
    assert (
        arbor("export", run.status().checkpoints["final"], tmp_path / "new" / "merged", "--merge").exit_code
        == 0
    )
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "new" / "merged")
    expected = tiny.logprobs(adapted, *TOKENS)
    assert torch.allclose(tiny.logprobs(merged, *TOKENS), expected, atol=1e-4)
    assert not torch.allclose(tiny.logprobs(tiny.load(llama), *TOKENS), expected, atol=0.1)
    for folder in ("adapter", "new/merged"):
        assert transformers.AutoTokenizer.from_pretrained(tmp_path / folder).chat_template == tiny.CHATML


def test_an_export_that_cannot_be_made_says_why_and_leaves_nothing(arbor, run, tmp_path):
    (tmp_path / "taken").write_text("mine")
    assert "exists already" in arbor("export", run.job_id, tmp_path / "taken").stderr
    assert "are: early, final" in arbor("export", run.job_id, tmp_path / "a", "--checkpoint", "best").stderr
    assert "add --merge" in arbor("export", run.job_id, tmp_path / "a", "--dtype", "bfloat16").stderr
    assert "not a checkpoint's folder" in arbor("export", tmp_path, tmp_path / "a").stderr
    assert [Path(path).read_text() for path in tmp_path.iterdir()] == ["mine"]
