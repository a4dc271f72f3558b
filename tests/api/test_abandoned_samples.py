"""A sample that nobody waits for stops in the worker, on every route."""

import asyncio
import contextlib
import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx
import pytest
import tinker
from prometheus_client.parser import text_string_to_metric_families

from arbor.api.training_sdks import futures
from tests import tiny
from tests.servers import HELLO, SGLANG_RELEASES, Server, eventually, frozen, ok, refusal, sglang_command
from tests.tinkering import PROMPT, connect, create

LENGTH = 30_000
BODIES = {
    "chat/completions": {"messages": HELLO, "max_tokens": LENGTH, "n": 3},
    "completions": {"prompt": [PROMPT, PROMPT[1:]], "max_tokens": LENGTH},
    "responses": {"input": HELLO, "max_output_tokens": LENGTH},
    "messages": {"messages": HELLO, "max_tokens": LENGTH},
    "loops/samplers/sample": {"prompt": PROMPT, "max_tokens": LENGTH},
}
# Each route, and whether its reply is streamed.
REQUESTS = [
    *((route, False) for route in [*BODIES, "tinker"]),
    *((route, True) for route in BODIES if not route.startswith("loops")),
]


@pytest.fixture(scope="module")
def server(light_server):
    return light_server


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    """A model whose greedy replies never end, so that they take minutes."""
    return str(tiny.make_model(tmp_path_factory.mktemp("endless"), max_position_embeddings=2**15))


async def ask(route, stream, server, model, began):
    """Wait for the whole reply. A stream sets `began` with its first event."""
    body = BODIES[route] | {"model": model, "temperature": 0, "stream": stream}
    async with (
        httpx.AsyncClient(timeout=300) as http,
        http.stream("POST", server.url + route, json=body) as reply,
    ):
        async for _ in reply.raise_for_status().aiter_lines():
            began.set()


def sample_endlessly(sampler):
    params = tinker.SamplingParams(max_tokens=LENGTH, temperature=0, stop=[])
    return sampler.sample(tinker.ModelInput.from_ints(PROMPT), 2, params)


async def ask_tinker(server, model):
    await sample_endlessly(await connect(server.url).create_sampling_client(base_model=model))


def figure(server, name):
    families = text_string_to_metric_families(server.http.get(server.url.replace("v1/", "metrics")).text)
    return sum(each.value for family in families for each in family.samples if each.name == name)


def running(server):
    return sum(
        ok(each.get("/v1/loads"))["loads"][0]["num_running_reqs"] for each in server.workers().values()
    )


@contextlib.contextmanager
def leaving_no_work(server, model):
    """The samples that begin in the block must stop after it, and none of them by reaching its end."""
    ok(server.chat(model))
    finished = figure(server, "arbor_sampled_choices_total")
    yield
    eventually(lambda: not figure(server, "arbor_waiting_choices"))
    assert figure(server, "arbor_sampled_choices_total") == finished > 0
    # This comes after any request that was still on its way to a worker.
    ok(server.chat(model))
    eventually(lambda: not running(server), seconds=20)


async def leave(server, model, route, stream, before_first_token):
    wait, began = partial(asyncio.to_thread, eventually), asyncio.Event()
    with frozen(*server.workers() if before_first_token else ()):
        asking = asyncio.create_task(
            ask_tinker(server, model) if route == "tinker" else ask(route, stream, server, model, began)
        )
        await wait(lambda: asking.done() or figure(server, "arbor_waiting_choices"))
        if not before_first_token:
            await wait(lambda: asking.done() or (running(server) and (began.is_set() or not stream)))
        asking.cancel()
        with pytest.raises(asyncio.CancelledError):
            await asking
        await wait(lambda: not figure(server, "arbor_waiting_choices"))


def check_leaving_stops_the_worker(server, model, route, stream, before_first_token):
    with leaving_no_work(server, model):
        asyncio.run(leave(server, model, route, stream, before_first_token))


@pytest.mark.parametrize("before_first_token", [True, False])
@pytest.mark.parametrize(("route", "stream"), REQUESTS)
def test_a_client_that_leaves_stops_its_sample(server, endless, route, stream, before_first_token):
    check_leaving_stops_the_worker(server, endless, route, stream, before_first_token)


@pytest.mark.parametrize("release", SGLANG_RELEASES)
def test_a_client_that_leaves_stops_its_sample_in_sglang(tmp_path, endless, release):
    with Server(tmp_path, {"inference": {"engine": "sglang", "command": sglang_command(release)}}) as server:
        for (route, stream), before_first_token in itertools.product(REQUESTS, [False, True]):
            print(route, stream, before_first_token)
            check_leaving_stops_the_worker(server, endless, route, stream, before_first_token)


@pytest.mark.parametrize("role", ["episodes", "helpers"])
def test_closing_an_episode_stops_its_calls(server, endless, role):
    with server.client.start_run(endless, lora=True) as run, leaving_no_work(server, endless):
        url = server.url.replace("v1/", f"runs/{run.job_id}/{role}/validation-0~e/v1/chat/completions")
        body = BODIES["chat/completions"] | {"model": "any", "temperature": 0}
        with ThreadPoolExecutor() as threads:
            asking = threads.submit(httpx.post, url, json=body, timeout=60)
            eventually(lambda: running(server) == 3)
            (closed,) = run.close_episodes(["validation-0~e"])
            assert "was closed" in refusal(asking.result(), 400)
        # Only the policy's call counts as one that the rollout was waiting for.
        assert (closed.idle_seconds == 0) == (role == "episodes")


def test_tinker_stops_only_a_cancelled_sample_or_those_of_a_finished_session(server, endless, monkeypatch):
    monkeypatch.setattr(futures, "_ABANDONED_SECONDS", 3600)
    with leaving_no_work(server, endless), connect(server.url) as other:
        kept = sample_endlessly(other.create_sampling_client(base_model=endless).result())
        with connect(server.url) as service:
            sample_endlessly(service.create_sampling_client(base_model=endless).result())
            sample_endlessly(create(service, endless).save_weights_and_get_sampling_client().result())
            eventually(lambda: running(server) == 6)
        eventually(lambda: running(server) == 2)
        assert kept.future().cancel()
        eventually(lambda: not running(server))


def test_the_samples_of_a_tinker_client_stop_when_it_dies_and_not_before(server, endless, monkeypatch):
    monkeypatch.setattr(futures, "_ABANDONED_SECONDS", 1)

    def post(route, body):
        return server.http.post(server.url.replace("v1/", f"api/v1/{route}"), json=body)

    script = f"""
import tinker
from tests.tinkering import PROMPT, connect

sampler = connect({server.url!r}).create_sampling_client(base_model={endless!r}).result()
params = tinker.SamplingParams(max_tokens={LENGTH}, stop=[])
sampler.sample(tinker.ModelInput.from_ints(PROMPT), 1, params).result()
"""
    with leaving_no_work(server, endless), subprocess.Popen([sys.executable, "-c", script]) as client:
        try:
            eventually(lambda: running(server) == 1)
            # Nobody polls for this later sample, so once it has stopped, the client's has outlived the limit.
            session = {"session_id": "other", "sampling_session_seq_id": 0, "base_model": endless}
            body = ok(post("create_sampling_session", session)) | {"seq_id": 0, "num_samples": 2}
            body |= {"prompt": {"chunks": [{"tokens": PROMPT}]}, "sampling_params": {"stop": []}}
            unpolled = ok(post("asample", body))
            eventually(lambda: figure(server, "arbor_waiting_choices") == 1)
            # A client that comes back sends its request again on this answer.
            assert post("retrieve_future", unpolled).status_code == 410
        finally:
            client.kill()
