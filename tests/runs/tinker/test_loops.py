"""The real Loops SDK, against formulas worked out with transformers and PEFT."""

import os
import subprocess

import httpx
import peft
import pytest
import torch
from safetensors.torch import load_file

from tests import tiny
from tests.loops_sdk import PYTHON, ROOT, SdkError, environment, shell
from tests.servers import eventually, frozen, greedy_reply, ok, refusal, same_weights
from tests.tinkering import PROMPT, folder_of
from tests.training import relative_error

pytestmark = pytest.mark.clients

KEYS = {"alice": "alices-key", "bob": "bobs-key"}
CONFIG = {"api_keys": KEYS, "limits": {"queued_groups": 6, "snapshots": 3}}


@pytest.fixture(scope="module")
def server(server_type, tmp_path_factory):
    with server_type(tmp_path_factory.mktemp("loops"), CONFIG, KEYS["alice"]) as server:
        yield server


@pytest.fixture(scope="module")
def sdk(server, llama):
    with shell(server.url, KEYS["alice"], llama) as run:
        yield run


def folder(server, path):
    return folder_of(server, path.replace("bt://loops:", "tinker://"))


def saved(sdk, server, client="client", name="state"):
    return folder(server, sdk(f"{client}.save_state(name).result().path", name=name))


@pytest.fixture
def warm(sdk, server, llama):
    """In PEFT, the adapter of a new `client`. It has moved, so that no gradient is zero by accident."""
    sdk("train(client := create(service, model), 0)")
    return peft.PeftModel.from_pretrained(tiny.load(llama), saved(sdk, server), is_trainable=True)


def require_gradient(sdk, server, model, loss):
    """With no momentum, AdamW's first moment is the gradient."""
    metrics = sdk(
        "client.optim_step(loops.AdamParams(learning_rate=0, beta1=0, grad_clip_norm=0)).result().metrics"
    )
    state = load_file(saved(sdk, server) / "training" / "optimizer.safetensors")
    gradient = {key.removesuffix(":exp_avg"): state[key] for key in state if key.endswith(":exp_avg")}
    loss.backward()
    expected = {
        name.replace(".default", ""): p.grad for name, p in model.named_parameters() if p.requires_grad
    }
    assert relative_error(gradient, expected) < 1e-4
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-4)
    return metrics


def ppo(p, q, a, low, high):
    return -torch.minimum((p - q).exp() * a, (p - q).exp().clamp(low, high) * a)


def dppo(p, q, a, low, high, adv_tau, kl_tau):
    rise = p.exp() - q.exp()
    kept = ~(((a > 0) & (rise > high)) | ((a < 0) & (rise < -low)))
    return kl_tau * (p - q) ** 2 - kept * adv_tau * a * (p - q).exp()


DPPO = {"dppo_mask_low": 0.002, "dppo_mask_high": 0.0005, "adv_tau": 0.5, "kl_tau": 0.3}
SUMMED = {"skip_token_normalization": True}
FORMULAS = [
    ("cross_entropy", {}, lambda p, q, a: -a * p),
    ("cross_entropy", SUMMED, lambda p, q, a: -a * p),
    ("importance_sampling", {}, lambda p, q, a: -(p - q).exp() * a),
    ("ppo", {}, lambda p, q, a: ppo(p, q, a, 0.8, 1.2)),
    ("ppo", SUMMED | {"clip_high_threshold": 1.5}, lambda p, q, a: ppo(p, q, a, 0.8, 1.5)),
    ("cispo", {}, lambda p, q, a: -(p - q).exp().clamp(0.8, 1.2).detach() * p * a),
    ("dro", {}, lambda p, q, a: 0.05 * (p - q) ** 2 / 2 - p * a),
    ("dppo", {}, lambda p, q, a: dppo(p, q, a, 0.2, 0.2, 1, 1e-3)),
    ("dppo", DPPO, lambda p, q, a: dppo(p, q, a, *DPPO.values())),
]


@pytest.mark.parametrize(("loss", "config", "formula"), FORMULAS)
def test_a_loss_and_its_gradient_over_two_calls_equal_the_formula(sdk, server, warm, loss, config, formula):
    chance, rows, logprobs, sums, counts = torch.Generator().manual_seed(0), [], [], [], []
    for row in range(6):
        tokens = PROMPT[:6] + torch.randint(3, 300, (5 + row,), generator=chance).tolist()
        p = tiny.logprobs(warm, tokens[:1], tokens[1:])
        q, a = p.detach() + torch.randn(len(p), generator=chance), torch.randn(len(p), generator=chance)
        # The prompt and a tool's result have no targets, and one token has no advantage.
        targets = torch.tensor(tokens[1:]).index_fill(0, torch.tensor([*range(row), 7]), -100)
        a[8] = 0
        inputs = {"weights": a} if loss == "cross_entropy" else {"logprobs": q, "advantages": a}
        rows.append(
            {"tokens": tokens[:-1], "target_tokens": targets.tolist()}
            | {k: v.tolist() for k, v in inputs.items()}
        )
        logprobs.append(
            [
                None if target < 0 else pytest.approx(x, abs=1e-4)
                for x, target in zip(p.tolist(), targets, strict=True)
            ]
        )
        sums.append(formula(p, q, a)[active := (targets >= 0) & (a != 0)].sum())
        counts.append(int(active.sum()))
    summed = "skip_token_normalization" in config

    for method in ("forward", "forward_backward"):
        for part in (slice(2), slice(2, 6)):
            code = f"client.{method}([datum(**row) for row in rows], loss, config).result()"
            output = sdk(code, rows=rows[part], loss=loss, config=config)
            assert output["loss"] == pytest.approx(
                sum(sums[part]).item() / (summed or sum(counts[part])), rel=1e-4
            )
            assert output["metrics"]["skip_token_normalization"] == summed
            assert [each["logprobs"]["data"] for each in output["loss_fn_outputs"]] == logprobs[part]
    metrics = require_gradient(sdk, server, warm, sum(sums) / (summed or sum(counts)))
    assert (metrics["step"], metrics.get("num_loss_tokens")) == (2, None if summed else sum(counts))


@pytest.mark.parametrize("config", [{}, {"beta": 0.5, "label_smoothing": 0.2}])
def test_dpo_with_the_sdks_own_reference_logprobs_equals_the_formula(sdk, server, warm, llama, config):
    rows, base = [PROMPT[:6] + list(range(40 + 9 * row, 44 + 10 * row)) for row in range(4)], tiny.load(llama)
    gains = torch.stack(
        [(tiny.logprobs(warm, r[:6], r[6:]) - tiny.logprobs(base, r[:6], r[6:]).detach()).sum() for r in rows]
    )
    margins, smoothing = (
        config.get("beta", 0.1) * (gains[::2] - gains[1::2]),
        config.get("label_smoothing", 0),
    )
    loss = -((1 - smoothing) * margins.sigmoid().log() + smoothing * (-margins).sigmoid().log()).mean()
    code = """
        from baseten.loops.helpers.datum import attach_reference_logprobs
        data = [datum(row, weights=[0] * 5 + [1] * len(row[6:]) + [0]) for row in rows]
        data = attach_reference_logprobs(data, service.create_sampling_client(base_model=model))
        client.forward_backward(data, "dpo", config).result()
    """
    output = sdk(code, rows=rows, config=config)
    assert output["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert [each["logprobs"]["shape"] for each in output["loss_fn_outputs"]] == [[len(row)] for row in rows]
    require_gradient(sdk, server, warm, loss)


def test_several_targets_at_a_position_count_as_one_token(sdk, server, warm):
    targets, weights = [[-100, -100], [5, 6], [7, -100]], [[1, 1], [0.25, 0.75], [2, 3]]
    p = warm(torch.tensor([PROMPT[:3]])).logits[0].log_softmax(-1)
    code = "client.forward_backward([datum(PROMPT[:3], target_tokens=targets, weights=weights)]).result()"
    assert sdk(code, targets=targets, weights=weights)["loss_fn_outputs"][0]["logprobs"]["shape"] == [3, 2]
    require_gradient(sdk, server, warm, -(0.25 * p[1, 5] + 0.75 * p[1, 6] + 2 * p[2, 7]) / 2)


def test_a_call_that_the_sdk_splits_and_sends_in_any_order_counts_whole(sdk, server, warm):
    """There are more parts than the queue takes, so some are also refused at first."""
    rows = [PROMPT[: 10 + row] for row in range(10)]
    code = """
        from unittest import mock
        with mock.patch("baseten.loops.training_client._MAX_REQUEST_BYTES", 400):
            future = client.forward_backward([datum(row) for row in rows])
        len(future._inner_futures), len(future.result().loss_fn_outputs)
    """
    assert sdk(code, rows=rows) == [10, 10]
    loss = -torch.cat([tiny.logprobs(warm, row[:1], row[1:]) for row in rows]).mean()
    require_gradient(sdk, server, warm, loss)


def test_a_repeated_request_takes_effect_once_whatever_its_number(sdk, server):
    path = f"loops/trainers/{sdk('create(service, model).run_id')}/optim_step"

    def post(key, number):
        body = {"adam_params": {}, "seq_id": number}
        return server.http.post(path, json=body, headers={"Idempotency-Key": key}).json()["operation_id"]

    assert [post("b", 3), post("a", 2), post("b", 3), post("a", 2)] == ["1", "2", "1", "2"]


def test_samples_follow_the_saved_weights(sdk, server, warm, llama):
    sdk("sampler = client.save_weights_and_get_sampling_client(); train(client, 1)")
    (choice,) = sdk("sample(sampler).sequences")
    tokens, logprobs = tiny.greedy(warm, PROMPT, 6)
    assert (choice["tokens"], choice["stop_reason"]) == (tokens, "length")
    assert choice["logprobs"] == pytest.approx(logprobs, abs=1e-4)
    assert choice["text"] == sdk("sampler.get_tokenizer().decode(tokens)", tokens=choice["tokens"])
    (stopped,) = sdk("sample(sampler, stop=tokens[:1]).sequences")
    assert (stopped["tokens"], stopped["stop_reason"]) == (choice["tokens"][:1], "stop")
    first, second = (sdk("sample(sampler, 3, temperature=1, seed=5).sequences") for _ in range(2))
    assert len({tuple(each["tokens"]) for each in first + second}) == 3

    scored = sdk("sample(sampler, options={'include_prompt_logprobs': True, 'topk_prompt_logprobs': 2})")
    p = warm(torch.tensor([PROMPT])).logits[0].log_softmax(-1)
    assert scored["prompt_logprobs"][1:] == pytest.approx(p[range(19), PROMPT[1:]].tolist(), abs=1e-4)
    assert [[token for token, _ in top[:2]] for top in scored["topk_prompt_logprobs"][1:]] == p[:-1].topk(
        2
    ).indices.tolist()
    base = tiny.logprobs(tiny.load(llama), PROMPT[:1], PROMPT[1:]).tolist()
    assert sdk("prompt_logprobs(service.create_sampling_client(base_model=model))") == pytest.approx(
        base, abs=1e-4
    )


def test_sampling_clients_keep_only_the_latest_used_weights_and_named_saves_stay(sdk, server, warm):
    sdk("client.save_weights_for_sampler('named').result()")
    sdk("samplers = [client.save_weights_and_get_sampling_client() for _ in range(3)]; sample(samplers[0])")
    sdk("samplers += [client.save_weights_and_get_sampling_client() for _ in range(2)]")
    folders = (server.storage / "runs" / sdk("client.run_id") / "checkpoints").glob(
        "sampler_weights-default-*"
    )
    assert len(list(folders)) == 3
    assert sdk("len(sample(samplers[0]).sequences)") == 1
    with pytest.raises(SdkError, match="Save them under a name"):
        sdk("sample(samplers[1])")
    assert "named" in sdk("[each.checkpoint_id for each in client.list_checkpoints()]")


def test_a_reply_that_repeats_its_prompt_keeps_its_tokens(sdk):
    code = """
        client = create(service, model)
        for _ in range(12):
            client.forward_backward([datum([7] * 5)]).result(), client.optim_step(ADAM).result()
        sample(client.save_weights_and_get_sampling_client(), prompt=[7], max_tokens=3).sequences[0]
    """
    choice = sdk(code)
    assert (choice["tokens"], len(choice["logprobs"])) == ([7, 7, 7], 3)


def test_a_state_goes_on_exactly_in_a_new_client_or_in_place(sdk, server, warm):
    code = """
        path = client.save_state("middle").result().path
        resumed = service.create_training_client_from_state_with_optimizer(path)
        train(in_place := create(service, model, seed=1), 7, 8, 9)
        loaded = in_place.load_state_with_optimizer(path).result().step
        loaded, [train(each, 1)[1].metrics["step"] for each in (client, resumed, in_place)]
    """
    assert sdk(code) == [1, [2, 2, 2]]
    unbroken = saved(sdk, server)
    assert all(same_weights(unbroken, saved(sdk, server, name)) for name in ("resumed", "in_place"))
    mismatch = {"lora_rank": 4, "base_model": "another/model", "path": sdk("path")}
    assert "not on another/model" in refusal(server.http.post("loops/trainers", json=mismatch), 400)
    # Its step count is 0, at which the SDK would sample the base model.
    sdk("weights_only = service.create_training_client_from_state(path)")
    code = "prompt_logprobs(weights_only.save_weights_and_get_sampling_client())"
    assert sdk(code) == pytest.approx(tiny.logprobs(warm, PROMPT[:1], PROMPT[1:]).tolist(), abs=1e-4)


def test_checkpoints_are_listed_replaced_downloaded_and_served(sdk, server, warm, tmp_path):
    path = sdk("client.save_weights_for_sampler('my best').result().path")
    before = sdk("prompt_logprobs(service.create_sampling_client(model_path=path))", path=path)
    sdk("train(client, 1); client.save_weights_for_sampler('my best').result()")
    after = sdk("prompt_logprobs(client.create_sampling_client(path))")
    assert before != after == pytest.approx(sdk("trainer_logprobs(client)"), abs=1e-4)
    listed = sdk(
        "[(c.checkpoint_id, c.target, c.lora_adapter_config.rank) for c in client.list_checkpoints()]"
    )
    assert listed == [["state", "trainer", 4], ["my best", "sampler", 4]]
    sdk("client.download_checkpoint(name='my best', dest_dir=to)", to=str(tmp_path))
    assert same_weights(tmp_path, folder(server, path))
    assert sdk("client.get_checkpoint_archive_url(name='state', page_size=2).next_page_token") == 2
    by_path, by_folder = (greedy_reply(server, name)[1] for name in (path, folder(server, path)))
    assert by_path == pytest.approx(by_folder, abs=1e-4)


RL = "logprobs=[0, 0, 0], advantages"
BAD_CALLS = [
    ("client.forward_backward([datum([1, 2, 10**6])])", "datum 0: model_input must hold token ids"),
    ("client.forward_backward([datum([1, 2], target_tokens=[2, -1])])", "must hold token ids"),
    ("client.forward_backward([datum([1, 2], target_tokens=[2, None])])", "must hold token ids"),
    ("client.forward_backward([datum([1, 2], target_tokens=[2])])", r"has the shape \[1\], not \[2\]"),
    ("client.forward_backward([datum([1, 2], weigths=[1, 0])])", "weigths is not one of them"),
    ("client.forward_backward([datum([1, 2], weights=[None, 0])])", "weights holds a value that is not"),
    ("client.forward_backward([datum([1, 2, 3])], 'ppo')", "advantages is missing"),
    (f"client.forward_backward([datum([1, 2, 3], {RL}=[0, 1, 1])], 'ppo')", "shift the inputs"),
    (f"client.forward_backward([datum([1, 2, 3], {RL}=[1], mask=[0, 1, 1])], 'ppo')", "shift the inputs"),
    ("client.forward_backward(lesson(0), 'gspo')", "loss_fn"),
    ("client.forward_backward(lesson(0)[:2], 'dpo')", "ref_logprobs is missing"),
    ("client.forward_backward(lesson(0), loss_fn_config={'beta': 1})", "has no setting 'beta'"),
    ("client.forward_backward(lesson(0), top_k_logprobs=2)", "not supported"),
    ("client.forward_backward([])", "no data"),
    (
        "client.forward_backward(lesson(0), loss_fn_config={'skip_token_normalization': True}).result()",
        "is a sum, and the step so far is a mean over tokens",
    ),
    ("client.optim_step(loops.AdamParams(learning_rate=-1))", "learning_rate"),
    ("client.save_state('../up')", "must be a plain name"),
    ("client.load_state('s3://bucket/state')", "such as bt://loops:RUN"),
    ("client.load_state(f'bt://loops:{client.run_id}/weights/none')", "there is no checkpoint"),
    ("client.init_trainer_server(4)", "cannot be reset"),
    ("create(service, '/no/such/model')", "there is no model"),
    ("create(service, model, base_checkpoint='hf://a/b')", "not supported"),
    ("service.create_sampling_client(base_model='/no/such/model')", "there is no model"),
    ("sample(service.create_sampling_client(base_model=model), prompt=[1] * 10**5)", "context"),
    (
        "sample(service.create_sampling_client(base_model=model), structured_outputs={'regex': 'a'})",
        "not supported",
    ),
    ("loops.ServiceClient(api_key='wrong')", "valid API key"),
    ("loops.ServiceClient(api_key='bobs-key').list_checkpoints(client.run_id)", "there is no run"),
]


def test_bad_calls_raise_at_once_and_leave_the_gradient_alone(sdk, server, warm):
    sdk("client.forward_backward([datum(PROMPT)]).result()")
    for code, message in BAD_CALLS:
        with pytest.raises(SdkError, match=message):
            sdk(code)
    require_gradient(sdk, server, warm, -tiny.logprobs(warm, PROMPT[:1], PROMPT[1:]).mean())
    server.client.get_run(sdk("client.run_id")).cancel()
    with pytest.raises(SdkError, match="was cancelled"):
        sdk("client.optim_step(ADAM)")


def test_a_sample_is_kept_for_its_user_alone_and_through_a_restart(server, llama):
    accepted = server.http.post(
        "loops/samplers/sample", json={"model": llama, "prompt": PROMPT, "max_tokens": 2}
    )
    path = f"loops/samplers/operations/{accepted.json()['operation_id']}"
    assert not server.kill()
    server.start()
    assert httpx.get(server.url + path, headers={"X-API-Key": KEYS["bob"]}).status_code == 404
    assert len(ok(server.http.get(path))["result"]["choices"][0]["token_ids"]) == 2
    for file in (server.storage / "mailbox").iterdir():
        os.utime(file, (0, 0))
    eventually(lambda: not any((server.storage / "mailbox").iterdir()))
    assert server.http.get(path).status_code == 404


def test_a_restart_in_mid_step_loses_no_gradient_call_or_sample(sdk, server):
    code = """
        unbroken, client = create(service, model), create(service, model)
        for each in (unbroken, client):
            train(each, 0), each.forward_backward(lesson(1)).result()
        train(unbroken, 2)
        sample(sampler := client.save_weights_and_get_sampling_client()).sequences[0].tokens
    """
    expected = sdk(code)
    with frozen(*server.children("arbor.trainer"), *server.children("arbor.worker")):
        code = """
            from concurrent.futures import ThreadPoolExecutor
            threads = ThreadPoolExecutor()
            sampling = threads.submit(sample, sampler)
            futures = [client.forward_backward(lesson(2)), client.optim_step(ADAM)]
            stepping = threads.submit(futures[1].result)
        """
        sdk(code)
        assert not server.kill()
    server.start()
    assert sdk("sampling.result().sequences[0].tokens, stepping.result().metrics['step']") == [expected, 2]
    assert same_weights(saved(sdk, server), saved(sdk, server, "unbroken"))


def test_the_example_learns(server, tmp_path):
    model = tiny.make_scripted_model(tmp_path / "model", [["no", "twenty characters ok", "yes", "maybe"]])
    example = (
        (ROOT / "examples" / "loops_loop.py")
        .read_text()
        .replace("HuggingFaceTB/SmolLM2-135M-Instruct", model)
    )
    done = subprocess.run(
        [PYTHON, "-c", example],
        env=environment(server.url, KEYS["alice"]),
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    *steps, path = done.stdout.splitlines()
    rewards = [float(line.split()[1]) for line in steps]
    assert rewards[0] < -8 < -4 < rewards[-1]
    assert (folder(server, path) / "adapter_config.json").is_file()
