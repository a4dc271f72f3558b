"""What Arbor relies on a worker to do, checked over HTTP against transformers."""

import asyncio
import contextlib
import json
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import httpx
import pytest
import torch

from arbor.processes.sites import HERE
from arbor.processes.supervisor import Assignment
from tests import tiny
from tests.servers import SGLANG_RELEASES, launcher_and_spec, sglang_command

CAPACITY = 900
PREAMBLE = list(range(10, 70))
PROMPTS = [[5], PREAMBLE, [*PREAMBLE, 7, 8], [*PREAMBLE, 7, 9, 9], [*PREAMBLE, 7, 8], list(range(3, 303))]


class Worker:
    """A worker started just as the server starts one."""

    def __init__(self, engine, model, folder):
        inference = {"max_total_tokens": CAPACITY}
        if engine != "builtin":
            inference |= {"engine": "sglang", "command": sglang_command(engine)}

        async def start():
            launcher, spec = await launcher_and_spec(folder, model, inference, lora_config={"r": 4})
            worker = launcher.worker(
                spec, *launcher.worker_sites, Assignment("tiny"), await HERE.free_address()
            )
            await worker.wait_until_ready()
            await launcher.close()
            return worker

        started = asyncio.run(start())
        self.process = started.process
        self.http = httpx.Client(base_url=started.url, timeout=300, headers=dict(started.http.headers))

    def admin(self, route, **body):
        body = {key: str(value) for key, value in body.items()}
        return self.http.post(route, json=body)

    def update(self, folder, version):
        """As Arbor does it. Without the flush, SGLang at times takes the weights and answers 400."""
        self.admin("/flush_cache?timeout=60").raise_for_status()
        reply = self.admin("/update_weights_from_disk", model_path=folder, weight_version=version)
        assert reply.json()["success"], reply.text

    def request(self, *args, **params):
        return self.http.post("/generate", json=generation(*args, **params))

    def generate(self, *args, **params):
        return self.request(*args, **params).raise_for_status().json()

    @contextlib.contextmanager
    def running(self, *args, **params):
        """Enters once the worker has begun the sample, and gives its events."""
        with self.http.stream(
            "POST", "/generate", json=generation(*args, **params) | {"stream": True}
        ) as reply:
            lines = (line.removeprefix("data: ") for line in reply.iter_lines() if line.startswith("data: {"))
            yield map(json.loads, chain([next(lines)], lines))


def generation(prompt, adapter=None, top_logprobs=0, **params):
    params = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True} | params
    body = {"input_ids": prompt, "sampling_params": params, "lora_path": adapter, "return_logprob": True}
    return body | {"top_logprobs_num": top_logprobs}


@pytest.fixture(scope="module", params=["builtin", *SGLANG_RELEASES])
def worker(request, llama, tmp_path_factory):
    worker = Worker(request.param, llama, tmp_path_factory.mktemp("worker"))
    yield worker
    worker.process.terminate()
    worker.process.ended.result(timeout=60)


@pytest.fixture(scope="module")
def base(llama):
    return tiny.load(llama)


@pytest.fixture
def updated(worker, llama, tmp_path):
    """Other weights. The worker has its own again afterwards, however the test ends."""
    yield tiny.make_model(tmp_path, seed=1)
    worker.update(llama, "old")


def logprobs_of(reply):
    return [logprob for logprob, _, _ in reply["meta_info"]["output_token_logprobs"]]


def assert_greedy(reply, model, prompt, count=8):
    tokens, logprobs = tiny.greedy(model, prompt, count)
    assert reply["output_ids"] == tokens
    assert logprobs_of(reply) == pytest.approx(logprobs, abs=1e-4)


def check_alone_and_in_a_mixed_batch(worker, models):
    """`models` maps adapter names to what they should compute."""
    cases = [(name, prompt, 6 + 3 * index) for index, prompt in enumerate(PROMPTS) for name in models]

    def generate(case):
        return worker.generate(case[1], case[0], max_new_tokens=case[2])

    with ThreadPoolExecutor(len(cases) + 1) as threads:
        threads.submit(worker.generate, PREAMBLE, temperature=1.5, top_p=0.7, max_new_tokens=40)
        together = list(threads.map(generate, cases))
    for case, batched in zip(cases, together, strict=True):
        for reply in (batched, generate(case)):
            assert_greedy(reply, models[case[0]], *case[1:])


def test_greedy_equals_transformers_before_and_after_an_update(worker, base, updated):
    check_alone_and_in_a_mixed_batch(worker, {None: base})
    assert worker.generate(PREAMBLE)["meta_info"]["cached_tokens"] >= len(PREAMBLE) - 1
    worker.update(updated, 7)
    first = worker.generate(PREAMBLE)["meta_info"]
    assert (first["cached_tokens"], first["weight_version"]) == (0, "7")
    check_alone_and_in_a_mixed_batch(worker, {None: tiny.load(updated)})


def test_a_flush_just_after_a_reply_empties_the_cache(worker):
    worker.generate(PREAMBLE)
    worker.admin("/flush_cache?timeout=60").raise_for_status()
    assert worker.generate(PREAMBLE)["meta_info"]["cached_tokens"] == 0


def test_adapters_equal_peft_and_never_share_cached_state(worker, base, llama, tmp_path):
    models = {name: tiny.make_adapter(tmp_path / name, llama, seed) for seed, name in enumerate(["a", "b"])}
    for name in models:
        assert worker.admin("/load_lora_adapter", lora_name=name, lora_path=tmp_path / name).json()["success"]
    assert worker.admin("/load_lora_adapter", lora_name="a", lora_path=tmp_path / "b").status_code == 400
    check_alone_and_in_a_mixed_batch(worker, models | {None: base})
    for name in models:
        assert name not in worker.admin("/unload_lora_adapter", lora_name=name).json()["loaded_adapters"]
    assert_greedy(worker.generate(PREAMBLE), base, PREAMBLE)


def test_requests_that_overflow_the_cache_together_all_finish_correctly(worker, base):
    prompts = [[index, *range(3, 203)] for index in range(10)]
    assert sum(map(len, prompts)) > 2 * CAPACITY
    with ThreadPoolExecutor(len(prompts)) as threads:
        replies = list(threads.map(lambda prompt: worker.generate(prompt, max_new_tokens=40), prompts))
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_greedy(reply, base, prompt, 40)


def test_running_requests_finish_on_the_old_weights(worker, base, updated):
    with contextlib.ExitStack() as stack:
        streams = [stack.enter_context(worker.running(PREAMBLE, max_new_tokens=120)) for _ in range(4)]
        worker.update(updated, "new")
        samples = [list(events) for events in streams]
    expected = tiny.greedy(base, PREAMBLE, 120)[0]
    for events in samples:
        assert [token for event in events for token in event["output_ids"]] == expected
        assert "new" not in [event["meta_info"]["weight_version"] for event in events]
    assert_greedy(worker.generate(PREAMBLE), tiny.load(updated), PREAMBLE)


# Arbor sends no request during an update, since SGLang may then refuse it.
@pytest.mark.parametrize("worker", ["builtin"], indirect=True)
def test_no_request_spans_an_update(worker, base, updated):
    with ThreadPoolExecutor(8) as threads:
        replies = [threads.submit(worker.generate, PREAMBLE, max_new_tokens=60) for _ in range(24)]
        replies[0].result()
        worker.admin("/update_weights_from_disk", model_path=updated, weight_version="new").raise_for_status()
    expected = {
        False: tiny.greedy(base, PREAMBLE, 60)[0],
        True: tiny.greedy(tiny.load(updated), PREAMBLE, 60)[0],
    }
    is_new = [reply.result()["meta_info"]["weight_version"] == "new" for reply in replies]
    assert [reply.result()["output_ids"] for reply in replies] == [expected[new] for new in is_new]
    assert set(is_new) == {False, True}


@torch.no_grad()
def test_logprobs_come_after_temperature_and_before_top_p_and_top_k(worker, base):
    reply = worker.generate(PREAMBLE, temperature=0.6, top_p=0.8, top_k=20, top_logprobs=3)
    expected = tiny.logprobs(base, PREAMBLE, reply["output_ids"], 0.6)
    assert logprobs_of(reply) == pytest.approx(expected.tolist(), abs=1e-4)
    top = (base(torch.tensor([PREAMBLE])).logits[0, -1] / 0.6).log_softmax(-1).topk(3)
    logprobs, tokens, _ = zip(*reply["meta_info"]["output_top_logprobs"][0], strict=True)
    assert list(tokens) == top.indices.tolist()
    assert logprobs == pytest.approx(top.values.tolist(), abs=1e-4)


def test_ids_include_what_stopped_the_sample(worker):
    whole = worker.generate(PREAMBLE, max_new_tokens=30)
    assert whole["meta_info"]["finish_reason"]["type"] == "length"
    ids, decode = whole["output_ids"], tiny.make_tokenizer().decode
    end = next(i for i in range(2, 30) if decode(ids[i]).isascii() and decode(ids[i]) not in decode(ids[:i]))
    for stop in ({"stop": [decode(ids[end])]}, {"stop_token_ids": [ids[end]]}):
        reply = worker.generate(PREAMBLE, max_new_tokens=30, ignore_eos=False, **stop)
        assert reply["meta_info"]["finish_reason"]["type"] == "stop"
        assert reply["output_ids"] == ids[: end + 1]


@torch.no_grad()
def check_penalties(worker, base, frequency=0, presence=0, repetition=1):
    tokens = list(PREAMBLE)
    for _ in range(12):
        logits = base(torch.tensor([tokens])).logits[0, -1]
        for token, count in Counter(tokens[len(PREAMBLE) :]).items():
            logit = logits[token] - frequency * count - presence
            logits[token] = logit / repetition if logit > 0 else logit * repetition
        tokens.append(int(logits.argmax()))
    penalties = {
        "frequency_penalty": frequency,
        "presence_penalty": presence,
        "repetition_penalty": repetition,
    }
    reply = worker.generate(PREAMBLE, max_new_tokens=12, **penalties)
    assert reply["output_ids"] == tokens[len(PREAMBLE) :] != tiny.greedy(base, PREAMBLE, 12)[0]
    assert logprobs_of(reply)[-1] == pytest.approx(float(logits.log_softmax(-1).max()), abs=1e-4)


def test_penalties_count_generated_tokens_only(worker, base):
    check_penalties(worker, base, frequency=-1.5, presence=0.4)
    check_penalties(worker, base, repetition=0.3)


# SGLang 0.5.23 keeps its penalties in a set, so their order differs from one request to the next.
@pytest.mark.parametrize("worker", ["builtin"], indirect=True)
def test_the_repetition_penalty_is_applied_last(worker, base):
    check_penalties(worker, base, frequency=-1.5, presence=0.4, repetition=1.3)


def test_bad_requests_are_refused_and_the_worker_lives(worker, base, tmp_path):
    assert worker.request(PREAMBLE, "never-loaded").status_code == 400
    assert worker.request(PREAMBLE, max_new_tokens=tiny.CONTEXT).status_code == 400
    assert worker.request(PREAMBLE, unheard_of=1).status_code == 400
    assert worker.admin("/unload_lora_adapter", lora_name="never-loaded").status_code == 400
    assert worker.admin("/update_weights_from_disk", model_path=tmp_path).status_code == 400
    stranger = {"Authorization": "Bearer other"}
    assert (
        worker.http.post("/unload_lora_adapter", json={"lora_name": "a"}, headers=stranger).status_code == 401
    )
    assert worker.http.get("/server_info", headers=stranger).status_code == 401
    assert CAPACITY - 10 < worker.http.get("/server_info").json()["max_req_input_len"] <= CAPACITY
    assert_greedy(worker.generate(PREAMBLE), base, PREAMBLE)


@pytest.mark.parametrize("worker", ["builtin"], indirect=True)
def test_the_builtin_worker_refuses_damaged_weights_whole(worker, base, llama, tmp_path):
    truncated = shutil.copytree(llama, tmp_path / "truncated") / "model.safetensors"
    truncated.write_bytes(truncated.read_bytes()[:-1000])
    wrong_shape = tiny.make_model(tmp_path / "wrong", intermediate_size=64)
    for folder in (truncated.parent, wrong_shape):
        assert worker.admin("/update_weights_from_disk", model_path=folder).status_code == 400
    tiny.make_adapter(tmp_path / "adapter", wrong_shape)
    assert (
        worker.admin("/load_lora_adapter", lora_name="x", lora_path=tmp_path / "adapter").status_code == 400
    )
    assert worker.request([tiny.VOCABULARY]).status_code == 400
    assert_greedy(worker.generate(PREAMBLE), base, PREAMBLE)
