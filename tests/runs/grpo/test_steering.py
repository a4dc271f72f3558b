"""Rolling a run back, trying rates in it, and going on under other options. Weights are compared exactly."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from arbor import ArborError
from tests.servers import frozen, ok, refusal, same_weights, text_item

pytestmark = pytest.mark.filterwarnings("ignore:no posted prompt")

LORA = {"lora": True, "groups_per_step": 1, "learning_rate": 1e-2, "beta": 0.1}
SAVES = {"training": {"save_seconds": 0}}


@pytest.fixture(scope="module")
def server(light_server):
    return light_server


def post(server, run, *numbers, **body):
    """Train a step for each number, on a group that depends on nothing else."""
    for number in numbers:
        question = [{"role": "user", "content": f"question {number}"}]
        batch = [text_item(f"the {number * index} fox", (number + index) % 3, question) for index in range(4)]
        ok(server.grpo("step", job_id=run.job_id, batch=batch, batch_id=number, **body))
        run.update_model()


def final(run):
    return run.terminate().checkpoints["final"]


@pytest.fixture
def trained_on(server, llama, request):
    """The last checkpoint of an undisturbed run, given the numbers that it trains at each rate."""

    def train(*stretches, **options):
        for rate, numbers in stretches:
            name = f"expected {request.node.name}"
            run = server.client.start_run(llama, name=name, **LORA | options | {"learning_rate": rate})
            post(server, run, *numbers)
        return final(run)

    return train


@pytest.mark.parametrize("lora", [True, False])
@pytest.mark.parametrize("config", [{}, SAVES], ids=["unsaved", "saved"])
def test_a_rollback_is_as_if_the_undone_steps_had_never_been(
    server_type, tmp_path, llama, trained_on, config, lora
):
    with server_type(tmp_path, config) as server:
        run = server.client.start_run(llama, **LORA | {"lora": lora})
        post(server, run, 1, 2, good_step=0)
        post(server, run, 3, 4, 5, good_step=2)
        for _ in range(2):  # The second stands for a retry after a lost answer.
            state = ok(server.grpo("roll_back", job_id=run.job_id, learning_rate=1e-3, reason="it fell"))
        (change,) = state["changes"]
        assert (change["step"], change["restored_step"], change["cause"]) == (6, 2, "collapse")
        assert change["text"] == "it fell; went back to step 2 and changed learning_rate from 0.01 to 0.001"
        post(server, run, 6, good_step=6)
        assert len(list(server.storage.glob(f"runs/{run.job_id}/state*/*model.safetensors"))) <= 2
        assert same_weights(final(run), trained_on((1e-2, [1, 2]), (1e-3, [6]), lora=lora))


def test_a_trial_leaves_the_run_alone_until_its_rate_is_adopted(server, llama, trained_on):
    run, other = (server.client.start_run(llama, **LORA) for _ in range(2))
    for each in (run, other):
        post(server, each, 1, 2, good_step=0)
        ok(server.grpo("try_rate", job_id=each.job_id, learning_rate=3e-2, number=1))

    def logprobs(episode):
        sample = run.sample("hello", max_tokens=4, temperature=0, episode=episode)[0]
        return sample.logprobs

    own, tried = logprobs("trial-0~0~a"), logprobs("trial-1~0~b")
    assert own != tried
    ok(server.grpo("adopt_rate", job_id=run.job_id, learning_rate=3e-2))
    assert logprobs("trial-0~0~c") == pytest.approx(tried, abs=1e-5)
    for each in (run, other):
        post(server, each, 3)
    assert same_weights(final(run), trained_on((3e-2, [1, 2, 3])))
    undisturbed = server.client.start_run(llama, **LORA)
    post(server, undisturbed, 1, 2, 3)
    assert same_weights(final(other), final(undisturbed))
    assert list(other.status().checkpoints) == ["final"]


def test_a_run_without_a_good_step_cannot_go_back(server, start_run):
    post(server, run := start_run(), 1)
    assert "no step to go back to" in refusal(server.grpo("roll_back", job_id=run.job_id), 400)


def test_a_named_run_goes_on_under_other_options_but_not_with_another_adapter(server, llama):
    def start(**options):
        return server.client.start_run(llama, name="steered", **LORA | options)

    post(server, run := start(max_completion_length=2), 1)
    changed = {"max_completion_length": 5, "lr_scheduler_type": "linear", "max_steps": 4}
    assert start(**changed).job_id == start(**changed).job_id == run.job_id
    (change,) = run.status().changes
    assert (change["step"], change["cause"], change["options"].keys()) == (1, "request", changed.keys())
    assert max(len(each.logprobs) for each in run.sample("hello", n=8)) == 5
    post(server, run, 2)
    assert run.status().metrics["learning_rate"] == pytest.approx(0.75e-2)
    with pytest.raises(ArborError, match=r"has lora_config .*choose another name"):
        start(lora_config={"r": 2})
    assert len(run.status().changes) == 1


@pytest.mark.faults
@pytest.mark.parametrize("victim", ["server", "trainer"])
def test_kills_during_a_change_a_trial_and_a_rollback_lose_nothing(
    server_type, tmp_path, llama, trained_on, victim
):
    with server_type(tmp_path) as server, ThreadPoolExecutor() as threads:

        def killed_during(request):
            with frozen(*(trainers := server.children("arbor.trainer"))):
                answer = threads.submit(request)
                time.sleep(0.5)
                assert not answer.done()
                if victim == "server":
                    server.kill(signal.SIGKILL)
                    server.start()
                else:
                    trainers[0].kill()
            return answer.result()

        def start(**options):
            return server.client.start_run(llama, name="killed", **LORA | options)

        post(server, run := start(), 1)
        # A change of beta saves the state first. The later change of rate is left to the replay.
        killed_during(lambda: start(beta=0.2))
        post(server, run, 2)
        post(server, run := start(beta=0.2, learning_rate=5e-3), 3)
        post(server, run, 4, 5, good_step=3)
        killed_during(lambda: run._rebuild("try_rate", 2e-2, number=1))
        killed_during(lambda: run._rebuild("adopt_rate", 2e-2))
        post(server, run, 6)
        post(server, run, 7, 8, good_step=7)
        killed_during(lambda: run._rebuild("roll_back", 1e-3))
        post(server, run, 9)
        server.kill(signal.SIGKILL)
        server.start()
        state = run.status()
        assert [each["cause"] for each in state.changes] == ["request", "request", "trial", "collapse"]
        assert state.groups["accepted"] == 9
        ended = final(run)
    later = [(1e-2, [2]), (5e-3, [3]), (2e-2, [4, 5, 6]), (1e-3, [9])]
    trained_on((1e-2, [1]))
    assert same_weights(ended, trained_on(*later, beta=0.2))
