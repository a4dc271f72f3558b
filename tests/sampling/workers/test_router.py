"""Which worker a sample goes to."""

import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from arbor.sampling.workers import router as routing
from arbor.sampling.workers.generation import Decoding, Generation
from arbor.sampling.workers.router import Router
from tests.light_server import LightServer
from tests.servers import ok


class Worker:
    pass


@pytest.fixture
def workers():
    return [Worker() for _ in range(4)]


def sample(prompt):
    return Generation(prompt, Decoding(8, 1.0), tokens=[7] * 8)


def text(tokens):
    return random.choices(range(100, 10_000), k=tokens)


def finish(router, workers, prompt, weights="v1"):
    with router.route(sample(prompt), weights, workers) as worker:
        return worker


def at_once(router, workers, prompts):
    with ExitStack() as running:
        return [running.enter_context(router.route(sample(each), "v1", workers)) for each in prompts]


@pytest.mark.parametrize("tokens", [3, 3000])
def test_an_episode_stays_with_its_worker_and_episodes_spread(workers, tokens):
    router, prompts = Router(), [text(tokens) for _ in range(8)]
    first = [finish(router, workers, each) for each in prompts]
    assert set(Counter(first).values()) == {2}
    for _ in range(10):
        prompts = [each + [7] * 8 + text(tokens) for each in prompts]
        assert [finish(router, workers, each) for each in reversed(prompts)] == first[::-1]


def test_a_lone_group_uses_every_worker(workers):
    assert set(Counter(at_once(Router(), workers, [text(2000)] * 16)).values()) == {4}


def test_groups_stay_whole_while_every_worker_is_busy(workers):
    router = Router()
    with ExitStack() as running:
        for _ in workers:
            running.enter_context(router.route(sample(text(500)), "v1", workers))
        chosen = at_once(router, workers, [each for each in (text(500) for _ in workers) for _ in range(8)])
    assert [len(set(chosen[start : start + 8])) for start in range(0, 32, 8)] == [1] * 4
    assert set(chosen) == set(workers)


def test_a_crowd_leaves_the_one_worker_that_has_its_prefix(workers):
    router, system = Router(), text(200)
    finish(router, workers, system)
    assert set(at_once(router, workers, [system + text(20) for _ in range(8)])) == set(workers)


def test_other_weights_share_no_prefix(workers):
    router, prompt = Router(), text(100)
    assert finish(router, workers, prompt, "v1") is not finish(router, workers, prompt, "v2")


def test_only_recent_sequences_are_remembered(workers, monkeypatch):
    monkeypatch.setattr(routing, "_REMEMBERED_BYTES", 40_000)
    router = Router()
    for _ in range(1000):
        finish(router, workers, text(100))
    assert all(0 < sum(map(len, load.finished._sorted)) <= 40_000 for load in router._loads.values())


def computed_and_distinct(server, model, agents, turns=10):
    """The prompt tokens that the workers computed for agents with tools of uneven speed, and the least."""

    def play(agent):
        prompt, computed, distinct = [agent + 3, *random.choices(range(3, 200), k=40)], 0, 41
        for _ in range(turns):
            body = {"model": model, "prompt": prompt, "max_tokens": 8, "return_token_ids": True}
            reply = ok(server.http.post("completions", json=body))
            computed += len(prompt) - reply["usage"]["prompt_tokens_details"]["cached_tokens"]
            prompt = [*prompt, *reply["choices"][0]["token_ids"], *random.choices(range(3, 200), k=40)]
            time.sleep(random.expovariate(50))
        return computed, distinct + 41 * (turns - 1)

    with ThreadPoolExecutor(agents) as threads:
        return map(sum, zip(*threads.map(play, range(agents)), strict=True))


@pytest.mark.parametrize("agents", [1, 16])
def test_two_workers_compute_an_agents_prompts_about_once(tmp_path, llama, agents):
    with LightServer(tmp_path, {"inference": {"workers": 2}}) as server:
        computed, distinct = computed_and_distinct(server, str(llama), agents)
    assert computed <= 1.2 * distinct
