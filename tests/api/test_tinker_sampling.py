"""Sampling and checkpoints through the real Tinker SDK."""

import pickle

import httpx
import peft
import pyrage
import pytest
import tinker
import torch

from tests import tiny
from tests.servers import eventually, greedy_reply, refusal, same_weights
from tests.tinkering import (
    PROMPT,
    connect,
    create,
    folder_of,
    prompt_logprobs,
    sample,
    train,
    trainer_logprobs,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")


@torch.no_grad()
def check_samplers_equal_peft_and_stay_frozen(server, service, model):
    """With the SDK's default adapter, which covers the output layer."""
    base, client = service.create_sampling_client(base_model=model).result(), create(service, model, rank=32)
    train(client, 0)
    older, then = client.save_weights_and_get_sampling_client().result(), trainer_logprobs(client)
    train(client, 1, 2)
    path = client.save_weights_for_sampler("newer").result().path
    newer = service.create_sampling_client(model_path=path).result()
    assert then != pytest.approx(trainer_logprobs(client), abs=1e-2)
    assert prompt_logprobs(older) == pytest.approx(then, abs=1e-3)

    adapted = peft.PeftModel.from_pretrained(tiny.load(model), folder_of(server, path))
    assert adapted.lm_head.lora_B["default"].weight.any()
    for sampler, reference in ((newer, adapted), (base, tiny.load(model))):
        options = {"include_prompt_logprobs": True, "topk_prompt_logprobs": 3, "topk_sample_logprobs": 2}
        response, (tokens, logprobs) = sample(sampler, 2, options), tiny.greedy(reference, PROMPT, 6)
        for sequence in response.sequences:
            assert (sequence.tokens, sequence.stop_reason) == (tokens, "length")
            assert sequence.logprobs == pytest.approx(logprobs, abs=1e-3)
            assert sequence.topk_logprobs_np.token_ids[:, 0].tolist() == tokens
        expected = tiny.logprobs(reference, PROMPT[:1], PROMPT[1:]).tolist()
        assert response.prompt_logprobs == pytest.approx([None, *expected], abs=1e-3)
        top = reference(torch.tensor([PROMPT[:-1]])).logits[0].log_softmax(-1).topk(3)
        first, *rest = response.topk_prompt_logprobs
        assert first is None
        assert [[token for token, _ in row] for row in rest] == top.indices.tolist()
        assert [x for row in rest for _, x in row] == pytest.approx(top.values.flatten().tolist(), abs=1e-3)
        last = sample(sampler, options={"include_prompt_logprobs": True, "prompt_logprobs_last_n": 4})
        assert last.prompt_logprobs == pytest.approx([None] * 16 + expected[-4:], abs=1e-3)


def test_samplers_equal_peft_and_stay_frozen(server, service, llama):
    check_samplers_equal_peft_and_stay_frozen(server, service, llama)


def test_an_inflight_sampler_follows_its_runs_inflight_saves(server_type, tmp_path, llama):
    with server_type(tmp_path, {"limits": {"snapshots": 3}}) as server, connect(server.url) as service:
        client, other = create(service, llama), create(service, llama)
        sampler = client.save_weights_and_get_sampling_client(kind="inflight").result()
        # By the last save, the weights that the sampler began with have been deleted.
        for number in range(3):
            train(client, number)
            client.save_weights_and_get_sampling_client(kind="inflight").result()
            assert prompt_logprobs(sampler) == pytest.approx(newest := trainer_logprobs(client), abs=1e-3)
        train(client, 3)
        snapshot = client.save_weights_and_get_sampling_client().result()
        other.save_weights_and_get_sampling_client(kind="inflight").result()
        server.kill()
        server.start()
        assert prompt_logprobs(sampler) == pytest.approx(newest, abs=1e-3)
        assert prompt_logprobs(snapshot) != pytest.approx(newest, abs=1e-2)


def test_stops_seeds_and_copies(service, llama):
    sampler = service.create_sampling_client(base_model=llama).result()
    tokens = sample(sampler).sequences[0].tokens
    (stopped,) = sample(sampler, stop=[tokens[2]]).sequences
    assert (stopped.tokens, stopped.stop_reason) == (tokens[: tokens.index(tokens[2]) + 1], "stop")

    def draw(client, seed):
        return [tuple(sequence.tokens) for sequence in sample(client, 4, temperature=1, seed=seed).sequences]

    assert draw(sampler, 1) == draw(pickle.loads(pickle.dumps(sampler)), 1) != draw(sampler, 2)
    assert len(set(draw(sampler, 1))) == 4


def test_a_bad_sample_fails_alone(service, llama):
    sampler, params = (
        service.create_sampling_client(base_model=llama).result(),
        tinker.SamplingParams(max_tokens=2),
    )
    with pytest.raises(tinker.BadRequestError, match="maximum context length"):
        sampler.sample(tinker.ModelInput.from_ints([5] * 1024), 1, params).result()
    for prompt, cause in (([10**6], "token id"), ([], "empty")):
        with pytest.raises(Exception, match=cause):
            sampler.sample(tinker.ModelInput.from_ints(prompt), 1, params).result()
    with pytest.raises(Exception, match="prompt_alt_tokens_k are not supported"):
        sample(sampler, options={"prompt_alt_tokens_k": 2})
    assert len(sample(sampler).sequences[0].tokens) == 6


def test_checkpoints_are_listed_sampled_through_openai_and_deleted(server, service, llama):
    client, rest = create(service, llama, user_metadata={"renderer": "plain"}), service.create_rest_client()
    train(client, 0)
    client.save_weights_and_get_sampling_client().result()
    paths = [save("one").result().path for save in (client.save_state, client.save_weights_for_sampler)]
    listed = rest.list_checkpoints(client.model_id).result().checkpoints
    assert [(entry.tinker_path, entry.checkpoint_type) for entry in listed] == [
        *zip(paths, ["training", "sampler"], strict=True)
    ]
    assert listed[0].size_bytes > listed[1].size_bytes > 0
    assert [entry.tinker_path for entry in rest.list_user_checkpoints(limit=2).result().checkpoints] == paths[
        ::-1
    ]
    (run,) = rest.list_training_runs(limit=1).result().training_runs
    assert (run.user_metadata, run.lora_rank, run.last_checkpoint) == ({"renderer": "plain"}, 4, listed[0])
    text, logprobs = greedy_reply(server, client.model_id)
    for path in paths:
        assert greedy_reply(server, path) == (text, pytest.approx(logprobs, abs=1e-5))

    sampler = service.create_sampling_client(model_path=paths[0]).result()
    with pytest.raises(tinker.RequestFailedError, match="already exists"):
        client.save_state("one").result()
    assert sample(sampler).sequences
    client.save_state("one", overwrite=True).result()
    with pytest.raises(Exception, match="saved again"):
        sample(sampler)

    server.client.get_run(client.model_id).cancel()
    rest.delete_checkpoint_from_tinker_path(paths[0]).result()
    assert [folder.name for folder in folder_of(server, paths[0]).parent.iterdir()] == ["sampler_weights-one"]
    assert "no checkpoint" in refusal(server.chat(paths[0]), 404)


def test_a_checkpoint_expires_unless_its_lifetime_is_lifted(server, service, llama):
    client, rest = create(service, llama), service.create_rest_client()
    kept, brief = (client.save_state(name, ttl_seconds=600).result().path for name in ("kept", "brief"))
    rest.set_checkpoint_ttl_from_tinker_path(kept, None).result()
    rest.set_checkpoint_ttl_from_tinker_path(brief, 1).result()
    eventually(lambda: server.chat(brief).status_code == 404)
    listed = rest.list_checkpoints(client.model_id).result().checkpoints
    assert [(entry.tinker_path, entry.expires_at) for entry in listed] == [(kept, None)]


@pytest.mark.parametrize("encrypted", [False, True])
def test_a_download_holds_the_weights(server, service, llama, tmp_path, encrypted):
    train(client := create(service, llama), 0)
    identity = pyrage.x25519.Identity.generate()
    recipients = [str(identity.to_public())] if encrypted else None
    path = client.save_weights_external("out", age_encryption_recipients=recipients).result().path
    rest = service.create_rest_client()
    for name, url in rest.get_external_weights_urls(path).result().urls.items():
        content = httpx.get(url).raise_for_status().content
        assert name.endswith(".age") == encrypted
        (tmp_path / name.removesuffix(".age")).write_bytes(
            pyrage.decrypt(content, [identity]) if encrypted else content
        )
    assert same_weights(tmp_path, folder_of(server, path))
    model = peft.PeftModel.from_pretrained(tiny.load(llama), tmp_path)
    assert tiny.logprobs(model, PROMPT[:1], PROMPT[1:]).tolist() == pytest.approx(
        trainer_logprobs(client), abs=1e-4
    )
    rest.delete_checkpoint_from_tinker_path(path).result()
    assert httpx.get(url).status_code == 404
