"""Several users and kinds of run on one trainer and one worker."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import tinker

import arbor
from tests.servers import Server, eventually, ok, post_fixed, refusal, same_weights
from tests.tinkering import ADAM, connect, create, folder_of, lesson, prompt_logprobs, sample, saved, train

ALICE, BOB = "key-of-alice", "key-of-bob"
GRPO = {"lora_config": {"r": 2}, "learning_rate": 1e-2, "groups_per_step": 1}


@pytest.fixture(scope="module")
def shared(server_type, tmp_path_factory, llama):
    config = {
        "api_keys": {"alice": ALICE, "bob": BOB},
        "limits": {"models": 1, "snapshots": 3},
        "training": {"defaults": {"micro_batch_tokens": 64}},
    }
    with server_type(tmp_path_factory.mktemp("shared"), config, ALICE) as server:
        arbor.Client(server.url, BOB).start_run(llama, lora=True)
        yield server


@pytest.fixture
def alice(shared):
    with connect(shared.url, ALICE) as service:
        yield service


@pytest.fixture
def bob(shared):
    with connect(shared.url, BOB) as service:
        yield service


def test_interleaved_runs_end_with_the_weights_that_they_get_alone(shared, alice, bob, llama):
    def starts():
        return (
            create(alice, llama, rank=8),
            create(bob, llama, seed=1),
            shared.client.start_run(llama, **GRPO),
        )

    def ends(first, second, grpo):
        return saved(shared, first), saved(shared, second), grpo.terminate().checkpoints["final"]

    first, second, grpo = runs = starts()
    train(first, 0, 1, 2)
    train(second, 5, 6, 7)
    for number in range(3):
        ok(post_fixed(shared, grpo, number))
    alone = ends(*runs)

    first, second, grpo = runs = starts()
    leaver = create(bob, llama, rank=16)
    for number in range(3):
        # Each holds a gradient while the others step.
        for client, offset in ((first, 0), (second, 5), (leaver, 9)):
            client.forward_backward(lesson(number + offset), "cross_entropy").result()
        ok(post_fixed(shared, grpo, number))
        grpo.update_model()
        if number == 2:
            arbor.Client(shared.url, BOB).get_run(leaver.model_id).cancel()
        for client in (second, first):
            client.optim_step(ADAM).result()
    assert (len(shared.children("arbor.trainer")), len(shared.workers())) == (1, 1)
    assert all(map(same_weights, ends(*runs), alone))


def test_a_small_run_steps_while_a_large_pass_is_under_way(server_type, shared, alice, bob, llama):
    # The pass must outlast several time slices, which are far shorter on a light server.
    data = lesson(0, size=1500 if server_type is Server else 300, length=60)
    large, small = create(alice, llama), create(bob, llama)
    alone = large.forward(data[:50], "cross_entropy").result()
    with ThreadPoolExecutor() as threads:
        under_way = threads.submit(large.forward_backward(data, "cross_entropy").result)
        large.optim_step(ADAM)
        eventually(lambda: shared.client.get_run(large.model_id).status().step == 1)
        train(small, 0)
        assert not under_way.done()
    outputs = under_way.result().loss_fn_outputs
    assert len(outputs) == len(data)
    for output, expected in zip(outputs, alone.loss_fn_outputs, strict=False):
        assert output["logprobs"].tolist() == pytest.approx(expected["logprobs"].tolist(), abs=1e-4)


def test_a_user_reaches_nothing_of_another(shared, alice, bob, llama):
    train(client := create(alice, llama), 0)
    path, run_id = client.save_state("mine").result().path, client.model_id
    snapshot, rest = client.save_weights_and_get_sampling_client().result(), bob.create_rest_client()
    for attempt in (
        lambda: bob.create_training_client_from_state(path).result(),
        lambda: sample(bob.create_sampling_client(model_path=path).result()),
        lambda: sample(bob.create_sampling_client(base_model=str(folder_of(shared, path))).result()),
        lambda: rest.get_training_run(run_id).result(),
        lambda: rest.list_checkpoints(run_id).result(),
        lambda: rest.get_weights_info_by_tinker_path(path).result(),
        lambda: rest.publish_checkpoint_from_tinker_path(path).result(),
        lambda: rest.set_checkpoint_ttl_from_tinker_path(path, 1).result(),
        lambda: rest.delete_checkpoint_from_tinker_path(path).result(),
    ):
        with pytest.raises(tinker.NotFoundError):
            attempt()
    assert run_id not in [run.training_run_id for run in rest.list_training_runs().result().training_runs]

    session, prompt = run_id.partition(":")[0], {"chunks": [{"tokens": [5]}]}
    new_model = {"session_id": session, "model_seq_id": 7, "base_model": llama, "lora_config": {"rank": 2}}
    with httpx.Client(base_url=shared.url.replace("/v1/", "/api/v1/"), headers={"X-API-Key": BOB}) as http:
        for route, body in {
            "optim_step": {"model_id": run_id, "seq_id": 99, "adam_params": {}},
            "retrieve_future": {"request_id": f"1@{run_id}"},
            "asample": {"sampling_session_id": snapshot._sampling_session_id, "seq_id": 0, "prompt": prompt},
            "create_model": new_model,
            f"sessions/{session}/finish": {},
        }.items():
            refusal(http.post(route, json=body), 404)
        refusal(http.get(f"training_runs/{run_id}/checkpoints/weights/mine/external_weights_urls"), 404)
    assert train(client, 1)


def test_a_published_checkpoint_can_be_read_by_others_and_not_changed(shared, alice, bob, llama):
    train(client := create(alice, llama), 0)
    path, rest = client.save_state("ours").result().path, alice.create_rest_client()
    rest.publish_checkpoint_from_tinker_path(path).result()
    sampler = bob.create_sampling_client(model_path=path).result()
    assert prompt_logprobs(sampler) == pytest.approx(
        prompt_logprobs(client.save_weights_and_get_sampling_client().result()), abs=1e-5
    )
    assert same_weights(
        saved(shared, bob.create_training_client_from_state(path).result()), folder_of(shared, path)
    )
    with pytest.raises(tinker.NotFoundError):
        bob.create_rest_client().delete_checkpoint_from_tinker_path(path).result()
    rest.unpublish_checkpoint_from_tinker_path(path).result()
    with pytest.raises(Exception, match="no checkpoint"):
        sample(sampler)


def test_the_least_recently_used_snapshots_make_way_and_all_go_with_the_run(shared, alice, llama):
    client = create(alice, llama)
    used, unused = (client.save_weights_and_get_sampling_client().result() for _ in range(2))
    for _ in range(4):
        sample(used)
        client.save_weights_and_get_sampling_client().result()
    folder = shared.storage / "runs" / client.model_id / "checkpoints"
    assert len(list(folder.iterdir())) == 3
    assert sample(used).sequences
    with pytest.raises(Exception, match=r"limits\.snapshots"):
        sample(unused)
    shared.client.get_run(client.model_id).cancel()
    assert not list(folder.iterdir())


def test_a_second_model_is_told_what_holds_the_devices(shared, alice, llama, tmp_path):
    with pytest.raises(Exception, match=r"held by .*a run of bob on a local model"):
        create(alice, str(shutil.copytree(llama, tmp_path / "other")))
