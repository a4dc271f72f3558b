"""What would fail after a step fails at the start."""

import re

import pytest

from arbor.sampling.workers.engines.builtin import Builtin
from arbor.worker.tree_runner import TreeRunner
from tests import tiny
from tests.light_server import LightServer
from tests.servers import (
    SGLANG_RELEASES,
    SGLANG_VERSIONS,
    Server,
    post_group,
    refusal,
    sglang_command,
    small_disk,
)


def test_a_worker_that_loads_the_adapter_and_dies_of_using_it_fails_the_start(tmp_path, llama, monkeypatch):
    """As SGLang does of an adapter on Gemma's head. The built-in worker stands in for it."""
    monkeypatch.setattr(Builtin, "shares_the_trainers_layers", False)
    advance = TreeRunner.advance

    def dying(runner, batch):
        assert not batch[0].adapter.matrices, "no such slot"
        return advance(runner, batch)

    monkeypatch.setattr(TreeRunner, "advance", dying)
    with LightServer(tmp_path) as server:
        assert "no such slot" in refusal(server.grpo("initialize", model=llama, lora=True), 500)


@pytest.mark.sglang
def test_an_adapter_that_sglang_will_not_load_fails_the_start(tmp_path, llama, tiny_model):
    inference = {"engine": "sglang", "command": sglang_command(SGLANG_VERSIONS[0])}
    with Server(tmp_path, {"inference": inference | {"args": "--lora-target-modules o_proj"}}) as server:
        assert "--lora-target-modules" in refusal(server.grpo("initialize", model=llama, lora=True), 400)


@pytest.mark.parametrize("release", SGLANG_RELEASES)
def test_without_max_tokens_a_whole_group_is_sampled_at_once(tmp_path, release):
    """The cache has 8,192 tokens, and each request may take nearly all."""
    model = tiny.make_scripted_model(tmp_path / "model", [[token] for token in range(10, 40)])
    inference = {"engine": "sglang", "command": sglang_command(release)}
    inference["args"] = "--log-level info --decode-log-interval 1"
    with Server(tmp_path, {"inference": inference}) as server:
        server.chat(model, n=24, max_tokens=None).raise_for_status()
        (log,) = server.storage.glob("logs/*worker*")
        assert max(map(int, re.findall(r"#running-req: (\d+)", log.read_text()))) >= 16


@pytest.mark.faults
def test_a_run_whose_saved_states_would_not_fit_on_the_disk_is_refused(tmp_path):
    model = str(tiny.make_model(tmp_path / "model", vocab_size=2**14))
    with Server(tmp_path, wrapper=small_disk(tmp_path / "storage")) as server:
        assert "this needs" in refusal(server.grpo("initialize", model=model), 507)
        post_group(run := server.client.start_run(model, lora=True, groups_per_step=1))
        assert run.update_model().policy_version == 1
