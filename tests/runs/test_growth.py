"""What an episode costs grows with its tokens, and the event loop's share of it does not grow.

Costs are compared within one run, in bytes or in CPU time, and never with a clock.
"""

import contextlib
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tinker

from tests import instant_worker, tiny
from tests.agents import make_long_model, play, stored_bytes
from tests.jobs import submit
from tests.servers import Server, frozen, ok, post_group, refusal
from tests.tinkering import connect, create

pytestmark = pytest.mark.faults
EPISODES = 8


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_long_model(tmp_path_factory.mktemp("long"))


def start_without_heartbeats(server, model):
    """Heartbeats would add a cost that grows with the trainer's time, and not with the tokens."""
    started = ok(server.grpo("initialize", model=model, lora=True, groups_per_step=1))
    return server.client.get_run(started["job_id"])


@pytest.fixture(scope="module")
def server(tmp_path_factory, model):
    with Server(tmp_path_factory.mktemp("growth"), instant_worker.config()) as server:
        post_group(run := start_without_heartbeats(server, model))
        run.update_model()
        yield server


@contextlib.contextmanager
def cost(server):
    """The CPU seconds of the server's event loop and of all its threads, and the bytes that it reads."""

    def so_far():
        threads = Path(f"/proc/{server.process.pid}/task").iterdir()
        seconds = {int(each.name): int((each / "schedstat").read_text().split()[0]) / 1e9 for each in threads}
        read = server.process.io_counters().read_chars
        return {"loop": seconds[server.process.pid], "all": sum(seconds.values()), "read": read}

    before, spent = so_far(), {}
    yield spent
    spent.update({name: total - before[name] for name, total in so_far().items()})


@pytest.fixture(scope="module")
def short_and_long(server, model):
    def step(turns):
        run, before = start_without_heartbeats(server, model), stored_bytes(server)
        names = [f"episode-{number}" for number in range(EPISODES)]
        with ThreadPoolExecutor(EPISODES) as threads:
            list(threads.map(lambda name: play(server, run.model, name, turns), names))
        with cost(server) as training:
            run.step(names, range(EPISODES))
            assert run.update_model().metrics["grad_norm"] > 0
        with cost(server) as listing:
            ok(server.http.get(f"runs/{run.job_id}/groups?step=1"))
        return {"bytes": stored_bytes(server) - before, "training": training, "listing": listing, "run": run}

    return step(5), step(50)


def test_ten_times_the_turns_take_ten_times_the_bytes(short_and_long):
    short, long = short_and_long
    assert short["bytes"] < long["bytes"] < 12 * short["bytes"]


def test_the_event_loop_does_little_more_for_a_step_of_ten_times_the_turns(short_and_long):
    short, long = short_and_long
    assert long["training"]["loop"] < 6 * short["training"]["loop"]


def test_listing_groups_reads_no_tokens(short_and_long):
    _, long = short_and_long
    assert long["listing"]["read"] < EPISODES * 50 * 240


def test_the_dashboard_reads_each_token_of_a_rollout_once(server, short_and_long):
    route = f"runs/{short_and_long[0]['run'].job_id}/groups/1"
    whole, new = (ok(server.http.get(route + query))["items"][0]["calls"] for query in ("", "?new_only=true"))
    assert (
        "".join(call["prompt"] + call["completion"] for call in new)
        == whole[-1]["prompt"] + whole[-1]["completion"]
    )


def test_a_group_over_the_token_limit_is_refused_beside_the_event_loop(server, model):
    run = server.client.start_run(model, lora=True)
    ids = [sample.id for sample in run.sample("hello", n=200, max_tokens=500, logprobs=False)]
    batch = [{"sample_ids": random.sample(ids, len(ids)), "reward": 0} for _ in range(501)]
    with cost(server) as spent:
        reply = server.grpo("step", job_id=run.job_id, batch=batch)
    assert "50,000,000 tokens" in refusal(reply, 400)
    assert spent["loop"] < spent["all"] / 2


def test_a_users_slow_template_is_rendered_beside_the_event_loop(server, model):
    slow = "{% for _ in range(3000) if slow %}{% for _ in range(3000) %}{% endfor %}{% endfor %}"
    run = server.client.start_run(model, lora=True, chat_template=slow + tiny.CHATML)
    ok(server.chat(run.model))
    with cost(server) as spent:
        ok(server.chat(run.model, chat_template_kwargs={"slow": True}))
    assert spent["loop"] < spent["all"] / 2
    run.cancel()


def test_a_large_reply_is_written_beside_the_event_loop(server, model):
    with cost(server) as spent:
        reply = server.chat(model, n=32, max_tokens=256, top_logprobs=20)
    assert len(ok(reply)["choices"][31]["logprobs"]["content"][255]["top_logprobs"]) == 20
    assert spent["loop"] < spent["all"] / 2


def test_a_large_tinker_call_is_stored_as_arrays(server, model):
    tokens = np.arange(1000) % 300
    inputs = {"target_tokens": tokens, "weights": np.ones(1000, np.float32)}
    data = [
        tinker.Datum(model_input=tinker.ModelInput.from_ints(tokens.tolist()), loss_fn_inputs=inputs)
    ] * 1000
    with connect(server.url) as service:
        client = create(service, model)
        before, run = stored_bytes(server), server.client.get_run(client.model_id)
        with cost(server) as spent:
            assert len(client.forward_backward(data, "cross_entropy").result().loss_fn_outputs) == len(data)
        # A token, its target, its weight and its logprob.
        assert stored_bytes(server) - before < 1.05 * 16 * 1000 * len(data)
        assert spent["loop"] < spent["all"] / 2
        run.cancel()


def test_a_jobs_long_conversations_are_stored_once(server, model):
    def size(turns):
        lines = [{"messages": play(server, model, "any", turns)} for _ in range(2)]
        with frozen(*server.children("arbor.trainer")):
            job = submit(server, model, lines)
            (file,) = (server.storage / "runs" / job.id / "data" / "examples").iterdir()
            size = file.stat().st_size
            server.openai.fine_tuning.jobs.cancel(job.id)
        return size

    assert size(50) < 12 * size(5)
