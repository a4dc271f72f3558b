"""Runs on a base in 4 bits, and runs that adapt experts, from their start to their export."""

import peft
import pytest
from typer.testing import CliRunner

import arbor
from arbor.cli import app
from tests import tinkering, tiny
from tests.light_server import LightServer
from tests.modeling.test_nf4 import in_4_bits, publish_in_4_bits
from tests.runs.checkpoints.test_foreign_adapters import PROMPT, check_equals_peft, sample
from tests.servers import ok, post_group, refusal, same_weights, weights_in


@pytest.fixture(scope="module")
def server(light_server):
    return light_server


def trained(server, model, **options):
    """The last checkpoint of a run of two steps, whose sampler and trainer agree."""
    run = server.client.start_run(str(model), learning_rate=1e-2, groups_per_step=1, **options)
    for _ in range(2):
        post_group(run)
        assert run.update_model().metrics["logprob_gap"] < 1e-4
    return run.terminate().checkpoints["final"]


def exported(server, checkpoint, folder, *flags):
    words = ["export", checkpoint, str(folder), *flags, "--storage", str(server.storage)]
    assert (result := CliRunner().invoke(app, words)).exit_code == 0, result.output
    return folder


@pytest.mark.parametrize("is_published", [False, True])
def test_a_checkpoint_of_a_run_in_4_bits_is_sampled_resumed_and_merged_on_those_weights(
    server, llama, tmp_path, is_published
):
    base, options = (tmp_path / "base", {}) if is_published else (llama, {"quantization": "nf4"})
    reference = publish_in_4_bits(llama, base) if is_published else in_4_bits(llama)
    final = trained(server, base, lora=True, **options)
    served = check_equals_peft(server, final, reference)

    merged = exported(server, final, tmp_path / "merged", "--merge", "--dtype", "float32")
    assert tiny.greedy(tiny.load(merged), PROMPT, 3)[1] == pytest.approx(served, abs=1e-4)
    with server.client.start_run(final) as resumed:
        assert resumed.status().options["quantization"] == "nf4"
        assert ok(sample(server, resumed.model))["choices"][0]["logprobs"]["token_logprobs"] == pytest.approx(
            served, abs=1e-4
        )


def evaluation(server, models, **options):
    """Scored by the replies' letters, so that other replies get another score."""
    tasks = [{"prompt": f"question {number}"} for number in range(4)]
    options |= {"max_completion_length": 16, "temperature": 0, "client": server.client}
    return arbor.evaluate(
        models, tasks, reward=lambda completions, **_: [sum(each.encode()) for each in completions], **options
    )


def test_an_evaluation_says_when_it_compares_4_bits_with_more(server, llama):
    untrained = server.client.start_run(llama, lora=True, quantization="nf4")
    models = [llama, untrained.checkpoint("start")]
    untrained.cancel()
    mixed, alike = evaluation(server, models), evaluation(server, models, quantization="nf4")
    assert [each.quantization for each in mixed.models + alike.models] == [None, "nf4", "nf4", "nf4"]
    assert mixed.differences[0].difference != 0 == alike.differences[0].difference
    assert ["Only one of the two is in 4 bits" in str(each) for each in (mixed, alike)] == [True, False]


def test_a_servers_default_is_for_new_adapters_and_what_they_are_compared_with(server_type, tmp_path, llama):
    config = {"training": {"defaults": {"quantization": "nf4"}}}
    with server_type(tmp_path, config) as server, tinkering.connect(server.url) as service:
        trainer = tinkering.create(service, llama)
        saved = trainer.save_weights_for_sampler("start").result().path
        for sampler in ({"base_model": llama}, {"model_path": saved}):
            sampled = tinkering.prompt_logprobs(service.create_sampling_client(**sampler).result())
            assert sampled == pytest.approx(tinkering.trainer_logprobs(trainer), abs=1e-4)

        plain = trained(server, llama, lora=True, quantization="none")
        for model, options in [(plain, {}), (plain, {"resume": False}), (llama, {"lora": False})]:
            with server.client.start_run(model, **options) as run:
                assert run.status().options["quantization"] is None


def test_a_named_run_on_a_published_model_goes_on_with_or_without_the_option(server, llama, tmp_path):
    publish_in_4_bits(llama, tmp_path)
    for options in ({}, {"quantization": "nf4"}, {}):
        with server.client.start_run(str(tmp_path), lora=True, name="published", **options) as run:
            assert run.status().options["quantization"] == "nf4"


def test_4_bits_need_an_adapter_and_the_format_nf4(server, llama, tmp_path):
    assert "set lora" in refusal(server.grpo("initialize", model=llama, quantization="nf4"), 400)
    assert "nf4" in refusal(server.grpo("initialize", model=llama, lora=True, quantization="int8"), 400)
    publish_in_4_bits(llama, tmp_path, bnb_4bit_quant_type="fp4")
    assert "quantised with fp4" in refusal(server.grpo("initialize", model=str(tmp_path), lora=True), 400)


def test_the_default_adapter_trains_the_experts_and_exports_them(server, tiny_model, tmp_path):
    base = tiny_model("qwen2_moe")
    final = trained(server, base, lora=True)
    ups = [each for name, each in weights_in(final).items() if ".experts." in name and "lora_B" in name]
    assert [bool(each.any()) for each in ups] == [True] * 2 * tiny.SHAPE["num_hidden_layers"]
    served = check_equals_peft(server, final, tiny.load(base))
    adapter = peft.AutoPeftModelForCausalLM.from_pretrained(exported(server, final, tmp_path / "adapter"))
    merged = tiny.load(exported(server, final, tmp_path / "merged", "--merge", "--dtype", "float32"))
    for model in (adapter, merged):
        assert tiny.greedy(model, PROMPT, 3)[1] == pytest.approx(served, abs=1e-4)
    assert weights_in(trained(server, final)).keys() == weights_in(final).keys()


def test_a_tinker_run_goes_on_from_a_checkpoint_that_left_the_experts_out(tmp_path, tiny_model, monkeypatch):
    base = str(tiny_model("qwen2_moe"))
    with LightServer(tmp_path) as server, tinkering.connect(server.url) as service:
        with monkeypatch.context() as patch:
            patch.setattr("arbor.runs.planning.planner.wants_experts", lambda _: False)
            tinkering.train(old := tinkering.create(service, base), 0)
        path = old.save_state("old").result().path
        resumed = service.create_training_client_from_state_with_optimizer(path).result()
        for client in (old, resumed):
            tinkering.train(client, 1)
        assert same_weights(tinkering.saved(server, resumed), tinkering.saved(server, old))
        sampled = tinkering.prompt_logprobs(resumed.save_weights_and_get_sampling_client().result())
        assert sampled == pytest.approx(tinkering.trainer_logprobs(old), abs=1e-4)
        new = tinkering.saved(server, tinkering.create(service, base))
        assert any(".experts." in name for name in weights_in(new))
