"""Training through the real Tinker SDK, against formulas worked out with transformers and PEFT."""

import json
import math

import peft
import pytest
import tinker
import torch
from safetensors.torch import load_file

from tests import tiny
from tests.servers import ok, refusal, same_weights, text_item, weights_in
from tests.tinkering import ADAM, PROMPT, create, datum, folder_of, lesson, saved, train, trainer_logprobs
from tests.training import relative_error

pytestmark = pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")


def gspo(p, q, a, mask, low, high):
    ratio = (((p - q) * mask).sum() / mask.sum()).exp().detach() * (p - p.detach()).exp()
    return -torch.minimum(ratio * a, ratio.clamp(low, high) * a)


def ppo(p, q, a, low, high):
    return -torch.minimum((p - q).exp() * a, (p - q).exp().clamp(low, high) * a)


BOUNDS = {"clip_low_threshold": 0.9, "clip_high_threshold": 1.05}
FORMULAS = [
    ("cross_entropy", {}, lambda p, q, a, mask: -a * p),
    ("importance_sampling", {}, lambda p, q, a, mask: -(p - q).exp() * a),
    ("ppo", {}, lambda p, q, a, mask: ppo(p, q, a, 0.8, 1.2)),
    ("ppo", BOUNDS, lambda p, q, a, mask: ppo(p, q, a, 0.9, 1.05)),
    ("cispo", {}, lambda p, q, a, mask: -(p - q).exp().clamp(0, 4).detach() * p * a),
    ("cispo", BOUNDS, lambda p, q, a, mask: -(p - q).exp().clamp(0.9, 1.05).detach() * p * a),
    ("dro", {"beta": 0.7}, lambda p, q, a, mask: -(p * a - 0.7 * (p - q) ** 2 / 2)),
    ("gspo", {}, lambda p, q, a, mask: gspo(p, q, a, mask, 1 - 3e-4, 1 + 4e-4)),
    ("gspo", BOUNDS, lambda p, q, a, mask: gspo(p, q, a, mask, 0.9, 1.05)),
]


@pytest.fixture
def warm(service, server, llama):
    """A client whose adapter has moved, so that no gradient is zero by accident, and the same in PEFT."""
    train(client := create(service, llama), 0)
    return client, peft.PeftModel.from_pretrained(tiny.load(llama), saved(server, client), is_trainable=True)


def gradient_of(server, client, name="gradient"):
    """With no momentum, AdamW's first moment is the gradient."""
    client.optim_step(tinker.AdamParams(learning_rate=0, beta1=0))
    state = load_file(saved(server, client, name) / "training" / "optimizer.safetensors")
    return {key.removesuffix(":exp_avg"): state[key] for key in state if key.endswith(":exp_avg")}


def gradient_in(model, loss):
    loss.backward()
    return {name.replace(".default", ""): p.grad for name, p in model.named_parameters() if p.requires_grad}


@pytest.mark.parametrize(("loss", "config", "formula"), FORMULAS)
def test_a_loss_and_its_gradient_equal_the_formula(server, warm, loss, config, formula):
    (client, model), chance, data, logprobs, total = warm, torch.Generator().manual_seed(0), [], [], 0
    for row in range(6):
        tokens = PROMPT[:6] + torch.randint(3, 300, (3 + row,), generator=chance).tolist()
        logprobs.append(p := tiny.logprobs(model, tokens[:1], tokens[1:]))
        q, a = p.detach() + torch.randn(len(p), generator=chance), torch.randn(len(p), generator=chance)
        mask = (torch.arange(len(p)) >= 5).float()
        marks = torch.arange(len(p)) - 5.5  # Any number but 0 marks a position, and none is a weight.
        inputs = {"weights": a} if loss == "cross_entropy" else {"logprobs": q, "advantages": a}
        data.append(
            datum(tokens, **inputs | ({"sequence_ratio_mask": mask * marks} if loss == "gspo" else {}))
        )
        total += formula(p, q, a, mask).sum()

    for call in (client.forward, client.forward_backward):
        output = call(data, loss, config).result()
        assert output.metrics["loss:sum"] == pytest.approx(total.item(), rel=1e-4)
        for got, expected in zip(output.loss_fn_outputs, logprobs, strict=True):
            assert got["logprobs"].tolist() == pytest.approx(expected.tolist(), abs=1e-4)
    assert relative_error(gradient_of(server, client), gradient_in(model, total)) < 1e-4


@pytest.mark.parametrize("sparse", [False, True])
def test_cross_entropy_scores_several_targets_at_each_place(server, warm, sparse):
    (client, model), chance = warm, torch.Generator().manual_seed(0)
    targets, weights = torch.randint(3, 300, (19, 4), generator=chance), torch.rand(19, 4, generator=chance)
    targets[:15], weights[:15] = 0, 0
    wrap = tinker.TensorData.from_torch_sparse if sparse else tinker.TensorData.from_torch
    assert (wrap(weights).sparse_crow_indices is not None) == sparse
    data = [datum(PROMPT, target_tokens=wrap(targets), weights=wrap(weights))]
    (output,) = client.forward_backward(data, "cross_entropy").result().loss_fn_outputs
    expected = model(torch.tensor([PROMPT[:-1]])).logits[0].log_softmax(-1).gather(-1, targets)
    torch.testing.assert_close(output["logprobs"].to_torch(), expected.detach(), atol=1e-4, rtol=0)
    assert relative_error(gradient_of(server, client), gradient_in(model, -(weights * expected).sum())) < 1e-4


def test_a_custom_loss_gets_its_own_gradient(server, warm):
    (client, model), rows = warm, [PROMPT, PROMPT[::-1]]

    def preference(_, logprobs):
        return torch.nn.functional.softplus((logprobs[0].sum() - logprobs[1].sum()) / 10), {"pairs": 1.0}

    assert client.forward_backward_custom(list(map(datum, rows)), preference).result().metrics["pairs"] == 1
    loss, _ = preference(None, [tiny.logprobs(model, row[:1], row[1:]) for row in rows])
    assert relative_error(gradient_of(server, client), gradient_in(model, loss)) < 1e-4


def test_a_gradient_over_several_calls_equals_one_calls(server, warm):
    client, data = warm[0], lesson(1, size=7)
    client.forward_backward(data, "cross_entropy")
    whole = gradient_of(server, client, "whole")
    for part in (data[:1], data[1:5], data[5:]):
        client.forward_backward(part, "cross_entropy")
        client.forward(lesson(2), "cross_entropy")
    assert relative_error(gradient_of(server, client, "parts"), whole) < 1e-5


def test_a_step_is_adamw_with_the_settings_that_come_with_it(server, service, llama):
    client = create(service, llama)
    model = peft.PeftModel.from_pretrained(
        tiny.load(llama), saved(server, client, "start"), is_trainable=True
    )
    parameters = {name.replace(".default", ""): p for name, p in model.named_parameters() if p.requires_grad}
    adamw = torch.optim.AdamW(parameters.values(), betas=(0.8, 0.9), eps=1e-3, weight_decay=0.5)
    for rate in (1e-2, 3e-2):
        client.forward_backward([datum(PROMPT, weights=[1.0] * 19)], "cross_entropy")
        settings = {"beta1": 0.8, "beta2": 0.9, "eps": 1e-3, "weight_decay": 0.5, "grad_clip_norm": 2}
        metrics = client.optim_step(tinker.AdamParams(learning_rate=rate, **settings)).result().metrics
        adamw.zero_grad()
        (-tiny.logprobs(model, PROMPT[:1], PROMPT[1:]).sum()).backward()
        norm = torch.nn.utils.clip_grad_norm_(parameters.values(), 2)
        assert 2 < metrics["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
        adamw.param_groups[0]["lr"] = rate
        adamw.step()
    expected = {name: parameter.detach() for name, parameter in parameters.items()}
    assert relative_error(weights_in(saved(server, client)), expected) < 1e-4


def test_a_resumed_run_equals_an_unbroken_one(server, service, llama):
    train(unbroken := create(service, llama), 0, 1)
    path, logprobs = unbroken.save_state("middle").result().path, trainer_logprobs(unbroken)
    resumed = service.create_training_client_from_state_with_optimizer(path).result()
    fresh = service.create_training_client_from_state(path).result()
    assert trainer_logprobs(fresh) == logprobs
    for client in (unbroken, resumed, fresh):
        train(client, 2, 3)
    end = saved(server, unbroken)
    assert same_weights(saved(server, resumed), end)
    assert not same_weights(saved(server, fresh), end)
    weights_only = unbroken.save_weights_for_sampler("light").result().path
    with pytest.raises(Exception, match="holds no optimizer"):
        service.create_training_client_from_state_with_optimizer(weights_only).result()


BAD_DATA = {
    "token ids from 0 to 319": datum([5, 6, 320], weights=[1.0, 1.0]),
    "model_input must hold token ids": datum([-1, 6], weights=[1.0]),
    r"weights has the shape \[1\], not \[2\]": datum([5, 6, 7], weights=[1.0]),
    "not finite": datum([5, 6], weights=[math.nan]),
    "mask is not one of them and weights is missing": datum([5, 6], mask=tinker.TensorData([1.0], "float32")),
    "the model takes 1 to 1024": datum([5] * 1026, weights=[1.0] * 1025),
    "it has 0 tokens": datum([5], weights=[]),
}


def test_a_bad_call_fails_its_own_future_and_nothing_else(server, service, llama):
    clean, client = create(service, llama), create(service, llama)
    train(clean, 0, 1)
    train(client, 0)
    idle = client.optim_step(ADAM)
    good = client.forward_backward(lesson(1), "cross_entropy")
    bad = {
        f"datum 3: .*{cause}": client.forward_backward([*lesson(2), wrong], "cross_entropy")
        for cause, wrong in BAD_DATA.items()
    }
    bad["use loss_fn=importance_sampling"] = client.forward_backward(lesson(2), "stable_reinforce")
    bad["no setting 'beta'"] = client.forward_backward(lesson(2), "ppo", {"beta": 1})
    bad["learning_rate"] = client.optim_step(tinker.AdamParams(learning_rate=-1))
    bad["must be a plain name"] = client.save_state("../up")
    step = client.optim_step(ADAM)
    for cause, future in bad.items():
        with pytest.raises(Exception, match=cause):
            future.result()
    assert good.result().metrics["loss:sum"] == step.result().metrics["loss"]
    assert "grad_norm" not in idle.result().metrics
    assert same_weights(saved(server, client), saved(server, clean))


def test_a_gradient_that_is_not_finite_is_dropped_with_a_warning(server, service, llama):
    clean, client = create(service, llama), create(service, llama)
    client.forward_backward([datum([5, 6], logprobs=[-1e4], advantages=[1.0])], "importance_sampling")
    assert "grad_norm" not in client.optim_step(ADAM).result().metrics
    assert "not finite" in server.client.get_run(client.model_id).status().warnings[0]
    for each in (clean, client):
        train(each, 0)
    assert same_weights(saved(server, client), saved(server, clean))


def test_a_request_that_is_sent_twice_counts_once(server, service, llama):
    train(client := create(service, llama), 0)
    body = {"model_id": client.model_id, "seq_id": 2, "adam_params": {}}
    promise = ok(server.http.post(server.url.replace("/v1/", "/api/v1/optim_step"), json=body))
    answer = ok(server.http.post(server.url.replace("/v1/", "/api/v1/retrieve_future"), json=promise))
    assert answer["metrics"]["learning_rate"] == ADAM.learning_rate
    assert server.client.get_run(client.model_id).status().step == 1


@pytest.mark.parametrize(
    ("flags", "layers"),
    [
        ({"train_mlp": False, "train_unembed": False}, {"q_proj", "k_proj", "v_proj", "o_proj"}),
        ({"train_attn": False}, {"gate_proj", "up_proj", "down_proj", "lm_head"}),
    ],
)
def test_the_flags_choose_the_layers(server, service, llama, flags, layers):
    path = create(service, llama, **flags).save_weights_for_sampler("now").result().path
    folder = folder_of(server, path)
    assert {name.split(".")[-3] for name in weights_in(folder)} == layers
    assert set(json.loads((folder / "adapter_config.json").read_text())["target_modules"]) == layers
    info = service.create_rest_client().get_weights_info_by_tinker_path(path).result()
    assert {flag: getattr(info, flag) for flag in flags} == flags


def test_what_cannot_be_created_is_named(service, llama):
    with pytest.raises(Exception, match="no model in the folder"):
        create(service, "/no/such/model")
    with pytest.raises(Exception, match="adamw"):
        create(service, llama, optimizer=tinker.types.DimuonOptimizerConfig())
    assert llama in [model.model_name for model in service.get_server_capabilities().supported_models]


def test_the_run_is_one_of_the_servers_and_ends_with_its_session(server, service, start_run, llama):
    client = create(service, llama)
    assert client.get_tokenizer().eos_token == "<|im_end|>"
    losses = [output.metrics["loss:sum"] for output in train(client, 0, 0, 0)[::2]]
    assert losses == sorted(losses, reverse=True)
    state = server.client.list_runs()[0]
    assert (state.job_id, state.kind, state.step, state.policy_version) == (client.model_id, "tinker", 3, 3)
    assert [
        step["metrics"]["loss"] for step in ok(server.http.get(f"runs/{state.job_id}/steps"))["data"]
    ] == losses
    assert "Tinker" in refusal(server.grpo("step", job_id=state.job_id, batch=[text_item("a", 1)]), 400)
    assert state.job_id not in server.grpo("status").text

    service.close("success").result()
    assert server.client.get_run(state.job_id).status().state == "succeeded"
    assert ok(server.chat(state.current_model))["policy_version"] == 3


def test_a_checkpoint_that_arbor_itself_saves_is_the_sdks_too(server, service, llama):
    train(client := create(service, llama), 0)
    with pytest.raises(tinker.BadRequestError, match="cannot begin with"):
        client.save_state("sampler_weights-mine").result()
    final = server.client.get_run(client.model_id).terminate().checkpoints["final"]
    (listed,) = service.create_rest_client().list_checkpoints(client.model_id).result().checkpoints
    resumed = service.create_training_client_from_state_with_optimizer(listed.tinker_path).result()
    assert same_weights(saved(server, resumed), final)

    server.client.get_run(resumed.model_id).cancel()
    assert not list((server.storage / "runs" / resumed.model_id / "versions").iterdir())


def test_a_cancelled_run_refuses_at_once(server, service, llama):
    client = create(service, llama)
    server.client.get_run(client.model_id).cancel()
    with pytest.raises(tinker.BadRequestError, match="was cancelled"):
        train(client, 0)


def test_a_finished_sessions_heartbeat_is_told_to_stop(server):
    def post(route, **body):
        return server.http.post(f"{server.url.removesuffix('/v1/')}/api/v1/{route}", json=body)

    session = post("create_session").json()["session_id"]
    assert post("session_heartbeat", session_id=session).status_code == 200
    post(f"sessions/{session}/finish")
    assert post("session_heartbeat", session_id=session).status_code == 410
