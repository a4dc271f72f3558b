import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests import tiny
from tests.servers import HELLO, Server, eventually, greedy_reply

pytestmark = pytest.mark.faults


@pytest.mark.parametrize(
    ("clients", "promotions", "kills"), [(8, 6, 1), pytest.param(64, 50, 20, marks=pytest.mark.long)]
)
def test_only_a_kill_fails_a_request_and_each_reply_is_of_the_version_that_it_names(
    llama, adapters, tmp_path, clients, promotions, kills
):
    """There is room for one model, so some promotions replace the workers."""
    models = [llama, *adapters, str(tiny.make_model(tmp_path / "other", seed=1))]
    body = {"model": "app", "messages": HELLO, "max_tokens": 8, "temperature": 0, "logprobs": True}
    done, replies, failures, outages, chance = threading.Event(), [], [], [], random.Random(0)

    def keep_sampling():
        with httpx.Client(base_url=server.url, timeout=300) as http:
            while not done.is_set():
                began = time.monotonic()
                try:
                    replies.append(http.post("chat/completions", json=body).json())
                except httpx.TransportError:
                    failures.append((began, time.monotonic()))
                    time.sleep(0.5)

    def wait_for_replies():
        so_far = len(replies)
        eventually(lambda: len(replies) > so_far + clients, seconds=120)

    def promote(model):
        version = server.client.promote("app", model).version
        assert server.client.sample("app", HELLO, max_tokens=1)[0].alias_version == version

    with Server(tmp_path, {"limits": {"models": 1}}) as server, ThreadPoolExecutor(clients + 1) as threads:
        expected = [greedy_reply(server, model)[1] for model in models]
        promote(llama)
        samplers = [threads.submit(keep_sampling) for _ in range(clients)]
        killed = set(chance.sample(range(promotions), kills))
        try:
            for number, model in zip(range(promotions), itertools.cycle([*models[1:], llama])):
                wait_for_replies()
                promotion = threads.submit(promote, model)
                if number in killed:
                    time.sleep(chance.uniform(0, 0.3))
                    began = time.monotonic()
                    assert server.kill() == []
                    server.start()
                    outages.append((began, time.monotonic()))
                promotion.result()
            wait_for_replies()
        finally:
            done.set()
        for sampler in samplers:
            sampler.result()
        assert len(server.client.get_alias("app").history) == 1 + promotions

    assert [reply for reply in replies if "error" in reply] == []
    assert all(any(began < up and down < ended for down, up in outages) for began, ended in failures)
    assert {reply["alias_version"] for reply in replies} == {1, 2, 3, 4, 5}
    for reply in replies:
        logprobs = [token["logprob"] for token in reply["choices"][0]["logprobs"]["content"]]
        assert logprobs == pytest.approx(expected[reply["alias_version"] - 1], abs=1e-4)
    print(f"{len(replies)} replies, and {len(failures)} attempts while the server was down")
