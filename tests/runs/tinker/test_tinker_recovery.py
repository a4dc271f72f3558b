"""Tinker runs through kills, restarts and parking."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import tinker

from tests.servers import eventually, frozen, same_weights
from tests.tinkering import ADAM, connect, create, lesson, prompt_logprobs, saved, train

pytestmark = pytest.mark.faults


@pytest.fixture(scope="module")
def server(light_server):
    return light_server


def step_of(server, client):
    return server.client.get_run(client.model_id).status().step


def test_a_run_keeps_its_gradient_its_futures_and_its_samplers_through_every_loss(
    server_type, tmp_path, llama, tiny_model
):
    with server_type(tmp_path) as server, connect(server.url) as service:
        unbroken, client = create(service, llama), create(service, llama)
        for first in (0, 2, 4, 6):
            unbroken.forward_backward(lesson(first), "cross_entropy")
            train(unbroken, first + 1)
        expected = saved(server, unbroken)

        client.forward_backward(lesson(0), "cross_entropy").result()
        server.children("arbor.trainer")[0].kill()
        train(client, 1)
        sampler = client.save_weights_and_get_sampling_client().result()
        logprobs = prompt_logprobs(sampler)

        client.forward_backward(lesson(2), "cross_entropy").result()
        with frozen(*server.children("arbor.trainer"), *server.workers()):
            waiting = [client.forward_backward(lesson(3), "cross_entropy"), client.optim_step(ADAM)]
            sampling = sampler.compute_logprobs(tinker.ModelInput.from_ints(list(range(10, 30))))
            eventually(lambda: step_of(server, client) == 2)
            server.kill()
        server.start({"timeouts": {"idle": 3}, "limits": {"models": 1}})
        assert waiting[0].result().metrics["loss:sum"] != 0
        assert waiting[1].result().metrics["items"] == 6
        assert sampling.result()[1:] == pytest.approx(logprobs, abs=1e-5)

        brief = saved(server, client, "brief")
        service.create_rest_client().set_checkpoint_ttl_from_tinker_path(
            f"tinker://{client.model_id}/weights/brief", 1
        ).result()
        client.forward_backward(lesson(4), "cross_entropy").result()
        eventually(lambda: not server.children("arbor.trainer") and not brief.exists())
        with ThreadPoolExecutor() as threads:
            threads.submit(server.client.start_run, str(tiny_model("gpt2")), lora=True)
            eventually(lambda: server.children("arbor.trainer"))
            with (
                frozen(*server.children("arbor.trainer")),
                pytest.raises(tinker.BadRequestError, match="held by"),
            ):
                client.forward_backward(lesson(9), "cross_entropy").result()
            server.client.get_run(server.client.list_runs()[0].job_id).cancel()
        train(client, 5)
        client.forward_backward(lesson(6), "cross_entropy")
        train(client, 7)
        assert same_weights(saved(server, client), expected)


def test_a_call_that_keeps_failing_in_the_trainer_fails_alone(llama, server, service):
    unbroken, client = create(service, llama), create(service, llama)
    train(unbroken, 0)
    client.forward_backward(lesson(0), "cross_entropy").result()
    # A file where its folder belongs makes each try fail.
    (obstacle := server.storage / "runs" / client.model_id / "checkpoints").parent.mkdir(exist_ok=True)
    obstacle.touch()
    doomed, step = client.save_state("doomed"), client.optim_step(ADAM)
    with pytest.raises(tinker.RequestFailedError, match="checkpoints"):
        doomed.result()
    step.result()
    obstacle.unlink()
    assert same_weights(saved(server, client), saved(server, unbroken))


def test_a_run_whose_replay_keeps_failing_ends(server, service, llama):
    train(first := create(service, llama), 0)
    client = service.create_training_client_from_state(first.save_state("start").result().path).result()
    folder = server.storage / "runs" / client.model_id
    (folder / "state" / "0" / "adapter_model.safetensors").write_bytes(b"damaged")
    (folder / "checkpoints").touch()
    with pytest.raises(tinker.RequestFailedError):
        client.save_state("doomed").result()
    eventually(lambda: server.client.get_run(client.model_id).status().state == "failed")
    assert train(first, 1)


def test_a_session_that_finishes_early_still_gets_what_it_asked_for(server, llama):
    client = create(service := connect(server.url), llama)
    with frozen(*server.children("arbor.trainer")):
        client.forward_backward(lesson(0), "cross_entropy")
        client.save_state("last")
        client.optim_step(ADAM)
        eventually(lambda: step_of(server, client) == 1)
        service.close("success").result()
    run = server.client.get_run(client.model_id)
    eventually(lambda: run.status().state == "succeeded")
    assert (run.status().policy_version, list(run.status().checkpoints)) == (1, ["last"])
