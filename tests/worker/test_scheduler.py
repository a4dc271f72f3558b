"""The built-in worker's scheduler, stepped by hand so that batches are known."""

import queue
import random
import sys
import threading
import tracemalloc
from collections import Counter

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from arbor.errors import ArborError
from arbor.modeling import tensors
from arbor.modeling.model import LanguageModel
from arbor.protocol.messages import Lora, Publish
from arbor.worker import prefill, prepacking, scheduler, tree_runner
from arbor.worker.scheduler import Scheduler
from arbor.worker.sequence import GenerateRequest
from tests import tiny
from tests.training import NAME, make_rank
from tests.watch import Watch

PREAMBLE = list(range(10, 50))


class Stepper:
    def __init__(self, folder, capacity=4096, dtype=torch.float32, tokens_per_pass=2048):
        self.model = LanguageModel(folder, dtype, torch.device("cpu"))
        self.scheduler = Scheduler(self.model, tiny.make_tokenizer(), capacity, tokens_per_pass)
        self.passes = []
        self.model.module.get_input_embeddings().register_forward_pre_hook(
            lambda _, inputs: self.passes.append(inputs[0].numel())
        )

    def submit(self, prompt, adapter=None, priority=0, **params):
        params = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True} | params
        return self.scheduler.generate(
            GenerateRequest(input_ids=prompt, sampling_params=params, lora_path=adapter, priority=priority)
        )

    def finish(self, *replies):
        while not all(reply.done() for reply in replies):
            self.scheduler.iterate()
        return [reply.result() for reply in replies]


def assert_greedy(reply, model, prompt):
    tokens, logprobs = tiny.greedy(model, prompt, len(reply["output_ids"]))
    assert reply["output_ids"] == tokens
    assert [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]] == pytest.approx(
        logprobs, abs=1e-4
    )


@pytest.mark.parametrize("kind", [*tiny.TREE_MODELS, *tiny.ROW_MODELS])
def test_every_kind_of_model_equals_transformers_with_little_memory(tiny_model, kind):
    stepper, model = Stepper(tiny_model(kind), capacity=100, tokens_per_pass=25), tiny.load(tiny_model(kind))
    prompts = [PREAMBLE, [*PREAMBLE, 3], PREAMBLE, [4], PREAMBLE[::-1], [*PREAMBLE[:20], *PREAMBLE]]
    replies = stepper.finish(*(stepper.submit(prompt, max_new_tokens=20) for prompt in prompts))
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_greedy(reply, model, prompt)


def test_a_prefix_is_computed_once_and_a_late_request_joins_the_running_batch(tiny_model):
    stepper = Stepper(tiny_model("llama"))
    early = [stepper.submit([*PREAMBLE, own], max_new_tokens=4) for own in range(8)]
    stepper.scheduler.iterate()
    (late,) = stepper.finish(stepper.submit([*PREAMBLE, 100, 101], max_new_tokens=1))
    assert late["meta_info"]["cached_tokens"] == len(PREAMBLE)
    assert not any(reply.done() for reply in early)
    stepper.finish(*early)
    assert stepper.passes == [len(PREAMBLE) + 8, 8 + 2, 8, 8]


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text", "gpt_neo"])
def test_a_higher_priority_takes_the_cache_from_a_lower_which_still_ends_rightly(tiny_model, kind):
    stepper = Stepper(tiny_model(kind), capacity=70)
    early = stepper.submit(PREAMBLE, priority=-2, max_new_tokens=20)
    stepper.scheduler.iterate()
    (late,) = stepper.finish(stepper.submit(PREAMBLE[::-1], priority=-1, max_new_tokens=2))
    assert not early.done()
    assert_greedy(late, tiny.load(tiny_model(kind)), PREAMBLE[::-1])
    assert_greedy(*stepper.finish(early), tiny.load(tiny_model(kind)), PREAMBLE)


@pytest.mark.parametrize(
    ("error", "status"),
    [(torch.OutOfMemoryError(), 500), (OSError(5, "I/O error"), 500), (ValueError(), 400)],
)
def test_only_a_bad_adapter_is_blamed_on_the_caller(tiny_model, monkeypatch, tmp_path, error, status):
    def fail(*_):
        raise error

    monkeypatch.setattr(scheduler, "read_adapter", fail)
    stepper = Stepper(tiny_model("llama"))
    with pytest.raises(ArborError) as raised:
        stepper.finish(stepper.scheduler.load_adapter("name", tmp_path))
    assert raised.value.status == status


def test_an_adapter_name_used_again_starts_with_a_cold_cache(tiny_model, tmp_path):
    stepper = Stepper(tiny_model("llama"))
    for seed in (1, 2):
        expected = tiny.make_adapter(tmp_path, tiny_model("llama"), seed)
        _, reply = stepper.finish(
            stepper.scheduler.load_adapter("a", tmp_path), stepper.submit(PREAMBLE, "a")
        )
        assert_greedy(reply, expected, PREAMBLE)
        stepper.finish(stepper.scheduler.unload_adapter("a"))


@pytest.mark.parametrize(("top_k", "top_p"), [(-1, 1), (3, 1), (-1, 0.6), (6, 0.9)])
def test_tokens_are_drawn_from_the_truncated_distribution(tiny_model, top_k, top_p):
    stepper, draws = Stepper(tiny_model("llama")), 2000
    params = {"temperature": 0.2, "top_k": top_k, "top_p": top_p, "max_new_tokens": 1}
    replies = stepper.finish(*(stepper.submit([7, 8], sampling_seed=seed, **params) for seed in range(draws)))
    counts = Counter(reply["output_ids"][0] for reply in replies)

    logits = tiny.load(tiny_model("llama"))(torch.tensor([[7, 8]])).logits[0, -1].detach()
    kept = {}
    for probability, token in zip(*(logits / 0.2).softmax(-1).sort(descending=True), strict=True):
        if len(kept) == top_k or sum(kept.values()) > top_p:
            break
        kept[int(token)] = float(probability)
    assert len(counts) > 1
    assert counts.keys() <= kept.keys()
    for token, probability in kept.items():
        assert counts[token] / draws == pytest.approx(probability / sum(kept.values()), abs=0.035)


def test_bf16_stays_close_to_fp32(tiny_model, tmp_path):
    expected = tiny.make_adapter(tmp_path, tiny_model("qwen3"))
    stepper = Stepper(tiny_model("qwen3"), dtype=torch.bfloat16)
    _, reply = stepper.finish(stepper.scheduler.load_adapter("a", tmp_path), stepper.submit(PREAMBLE, "a"))
    assert stepper.model.takes_trees
    logprobs = [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]]
    assert logprobs == pytest.approx(tiny.logprobs(expected, PREAMBLE, reply["output_ids"]).tolist(), abs=0.1)


def test_diverged_weights_fail_their_request_with_the_cause(tiny_model, tmp_path):
    stepper, diverged = Stepper(tiny_model("qwen3")), tiny.load(tiny_model("qwen3"))
    diverged.lm_head.weight.data.fill_(torch.nan)
    diverged.save_pretrained(tmp_path)
    stepper.finish(stepper.scheduler.update_weights(tmp_path, "1"))
    with pytest.raises(ArborError, match="diverged"):
        stepper.finish(stepper.submit(PREAMBLE))


@pytest.mark.parametrize("kind", [*tiny.TREE_MODELS, *tiny.ROW_MODELS])
def test_the_trainers_default_adapter_is_served_as_peft_loads_it(tiny_model, kind, tmp_path):
    make_rank(tiny_model(kind), Lora(4, 8)).perform(Publish(NAME, str(tmp_path)), [])
    stepper = Stepper(tiny_model(kind))
    _, reply = stepper.finish(stepper.scheduler.load_adapter("a", tmp_path), stepper.submit(PREAMBLE, "a"))
    assert_greedy(reply, peft.PeftModel.from_pretrained(tiny.load(tiny_model(kind)), tmp_path), PREAMBLE)


def test_requests_that_may_fill_the_context_still_run_side_by_side_as_rows(tiny_model):
    stepper = Stepper(tiny_model("gpt_neo"), capacity=1000)
    for own in range(3):
        stepper.submit([own], max_new_tokens=999)
    stepper.scheduler.iterate()
    assert len(stepper.passes) == 3


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_for_mps_the_shapes_are_few_and_the_results_the_same(tiny_model, kind, monkeypatch):
    def shapes_of_decoding():
        stepper = Stepper(tiny_model(kind))
        prompts = [PREAMBLE[own:] for own in range(5)]
        replies = [stepper.submit(prompt, max_new_tokens=150) for prompt in prompts]
        with Watch() as watch:
            stepper.finish(*replies)
        assert_greedy(replies[-1].result(), tiny.load(tiny_model(kind)), prompts[-1])
        return len({shape for shape in watch.shapes if "attention" in str(shape[0])})

    plain = shapes_of_decoding()
    monkeypatch.setattr(tensors, "FEW_SHAPES", {"cpu"})
    assert shapes_of_decoding() <= min(plain, 12)
    assert plain > 140 or kind == "mistral"  # A window keeps them few by itself.


def test_the_devices_cache_is_emptied_every_so_often(tiny_model, monkeypatch):
    monkeypatch.setattr(scheduler, "empty_cache", (emptied := []).append)
    monkeypatch.setattr(scheduler, "_STEPS_PER_EMPTYING", 4)
    stepper = Stepper(tiny_model("llama"))
    stepper.finish(stepper.submit([5], max_new_tokens=9))
    assert len(emptied) == 2


@pytest.mark.parametrize("kind", tiny.HYBRIDS)
def test_a_hybrid_is_batched_and_goes_on_from_cached_states(tiny_model, kind, monkeypatch):
    monkeypatch.setitem(prefill._STATE_EVERY, "cpu", 16)
    stepper, model = Stepper(tiny_model(kind), capacity=8192), tiny.load(tiny_model(kind))
    first, *_ = stepper.finish(*(stepper.submit([*PREAMBLE, own], max_new_tokens=3) for own in range(8)))
    assert stepper.passes == [len(PREAMBLE) + 8, 8, 8]

    def computed(prompt):
        stepper.passes.clear()
        assert_greedy(*stepper.finish(stepper.submit(prompt, max_new_tokens=2)), model, prompt)
        return stepper.passes[0]

    assert computed([*PREAMBLE, 0]) == 1
    assert computed([*PREAMBLE, 0, *first["output_ids"], 7, 7]) == 3
    # The first to leave a prompt in its middle goes back to the last state, and leaves one for the next.
    assert [computed([*PREAMBLE[:21], own]) for own in (100, 101)] == [22 - 16, 1]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text"])
def test_requests_that_come_at_any_time_to_a_crowded_cache_are_right(tiny_model, kind, seed, monkeypatch):
    monkeypatch.setitem(prefill._STATE_EVERY, "cpu", 8)
    monkeypatch.setattr(tree_runner, "_LEAST_STATES", 6)
    chance, stepper, asked = (
        random.Random(seed),
        Stepper(tiny_model(kind), capacity=90, tokens_per_pass=20),
        [],
    )
    for _ in range(30):
        prompt = PREAMBLE[: chance.choice([1, 9, 17, 40])] + chance.choices([3, 4], k=chance.randint(0, 3))
        asked.append((prompt, stepper.submit(prompt, priority=chance.randint(0, 2), max_new_tokens=4)))
        if chance.random() < 0.5:
            stepper.scheduler.iterate()
            assert len(stepper.scheduler._runner._states._cached) <= 6
    model = tiny.load(tiny_model(kind))
    for prompt, reply in asked:
        assert_greedy(*stepper.finish(reply), model, prompt)


@pytest.mark.parametrize("published_in", [torch.bfloat16, torch.float32])
def test_packed_weights_give_the_logprobs_of_fp32_and_follow_an_update(tmp_path, published_in):
    folders = [tiny.make_model(tmp_path / str(seed), "qwen2_moe", seed) for seed in range(2)]
    tiny.load(folders[0]).to(published_in).save_pretrained(folders[0])
    stepper = Stepper(folders[0])
    layers = [each for name, each in stepper.model.linear_layers.items() if ".experts" not in name]
    in_16_bits = {each.packed.product.result().func is prepacking._from_fp16 for each in layers}
    assert in_16_bits <= {published_in == torch.bfloat16 and torch.backends.quantized.engine == "x86"}
    for old, new in (folders, folders[::-1]):
        assert_greedy(*stepper.finish(stepper.submit(PREAMBLE)), tiny.load(old), PREAMBLE)
        stepper.finish(stepper.scheduler.update_weights(new, "new"))
    assert_greedy(*stepper.finish(stepper.submit(PREAMBLE)), tiny.load(folders[0]), PREAMBLE)


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text", "gpt_neo"])
def test_a_paused_sequence_goes_on_as_if_the_new_weights_had_read_it_all(tmp_path, kind):
    old, new = (tiny.make_model(tmp_path / str(seed), kind, seed) for seed in range(2))
    stepper = Stepper(old)
    reply = stepper.submit(PREAMBLE, max_new_tokens=12, ignore_eos=True)
    for _ in range(5):
        stepper.scheduler.iterate()
    stepper.finish(stepper.scheduler.pause(True), stepper.scheduler.update_weights(new, "new"))
    assert not reply.done()
    _, finished = stepper.finish(stepper.scheduler.pause(False), reply)
    begun = tiny.greedy(tiny.load(old), PREAMBLE, 5)[0]
    assert finished["output_ids"] == begun + tiny.greedy(tiny.load(new), PREAMBLE + begun, 7)[0]


OPTIONS = [
    {"temperature": 0},
    {"temperature": 0.5, "top_k": 4},
    {"temperature": 1, "top_p": 0.3},
    {"temperature": 1, "min_p": 0.5},
    {"temperature": 1, "frequency_penalty": -3, "presence_penalty": 1, "repetition_penalty": 1.5},
    {"temperature": 1, "ebnf": "start: /[0-9]{40}/"},
    {"temperature": 2},
]


def test_a_batch_of_every_option_gives_each_what_it_gets_alone_and_waits_for_none_by_itself(tiny_model):
    def submit(stepper, seed):
        params = OPTIONS[seed] | {"sampling_seed": seed, "max_new_tokens": 12, "ignore_eos": True}
        request = GenerateRequest(input_ids=[7, seed], sampling_params=params, top_logprobs_num=seed % 3)
        return stepper.scheduler.generate(request)

    def outcome(reply):
        tops = reply["meta_info"]["output_top_logprobs"]
        return reply["output_ids"], [[token for _, token, _ in top] for top in tops]

    stepper, seeds = Stepper(tiny_model("qwen3")), range(len(OPTIONS))
    alone = [stepper.finish(submit(stepper, seed))[0] for seed in seeds]
    replies = [submit(stepper, seed) for seed in seeds]
    stepper.scheduler.iterate()
    with Watch() as watch:
        stepper.scheduler.iterate()
    assert not {"item", "_local_scalar_dense", "is_nonzero", "nonzero"} & {
        each[0]._opname for each in watch.shapes
    }
    assert list(map(outcome, stepper.finish(*replies))) == list(map(outcome, alone))
    assert [len(top) for top in outcome(alone[2])[1]] == [2] * 12


@pytest.mark.parametrize("kind", ["qwen3", "qwen3_5_text"])
def test_one_that_loses_its_lane_goes_on_with_its_penalties(tiny_model, kind, monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_BATCH", 2)
    stepper, penalised = Stepper(tiny_model(kind)), {"frequency_penalty": 2, "max_new_tokens": 30}
    (unbroken,) = stepper.finish(stepper.submit([5, 6], **penalised))
    displaced = stepper.submit([5, 6], **penalised)
    for _ in range(15):
        stepper.scheduler.iterate()
    stepper.finish(
        *(stepper.submit([own], priority=1, presence_penalty=1, max_new_tokens=20) for own in (8, 9))
    )
    assert not displaced.done()
    assert stepper.finish(displaced)[0]["output_ids"] == unbroken["output_ids"]


def test_adapters_share_a_pass_and_one_that_has_diverged_spoils_no_other(tiny_model, tmp_path):
    stepper, models = Stepper(tiny_model("llama")), {None: tiny.load(tiny_model("llama"))}
    for seed, name in enumerate(["sound", "down", "up"]):
        models[name] = tiny.make_adapter(tmp_path / name, tiny_model("llama"), seed)
        weights = load_file(file := tmp_path / name / "adapter_model.safetensors")
        for key in weights:
            if {"down": "lora_A", "up": "lora_B"}.get(name, "none") in key:
                weights[key] = torch.full_like(weights[key], torch.inf)
        save_file(weights, file)
        stepper.finish(stepper.scheduler.load_adapter(name, tmp_path / name))
    replies = {name: stepper.submit(PREAMBLE, name, max_new_tokens=3) for name in models}
    for name in (None, "sound"):
        assert_greedy(*stepper.finish(replies[name]), models[name], PREAMBLE)
    assert ["diverged" in str(replies[name].exception()) for name in ("down", "up")] == [True, True]
    assert stepper.passes == [3 * len(PREAMBLE), 2, 2]


def test_a_step_does_no_more_after_a_long_context_even_while_one_waits_for_room(tiny_model):
    def lines_of_a_step(context):
        stepper, lines = Stepper(tiny_model("llama"), 4 * context + 100, tokens_per_pass=2**16), []
        stepper.model.tree_states = lambda tokens, _: torch.ones(len(tokens), 64)
        for own in range(5):
            stepper.submit([own] * context)
        for _ in range(3):
            stepper.scheduler.iterate()

        def trace(*_):
            lines.append(1)
            return trace

        tracemalloc.start()
        sys.settrace(trace)
        stepper.scheduler.iterate()
        sys.settrace(None)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return len(lines), peak

    (short, few_bytes), (long, more_bytes) = map(lines_of_a_step, (1000, 16000))
    assert (long, more_bytes < 1.2 * few_bytes) == (short, True)


def test_an_update_does_not_take_away_the_weights_that_are_being_packed(tmp_path, monkeypatch):
    old, new = (tiny.make_model(tmp_path / str(seed), seed=seed) for seed in range(2))
    updated, were_kept = threading.Event(), queue.Queue()

    def pack_slowly(weight, bias):
        address = weight.data_ptr()
        were_kept.put(None)
        updated.wait(60)
        were_kept.put(weight.data_ptr() == address)

    monkeypatch.setattr(prepacking, "_packed", pack_slowly)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    stepper = Stepper(old)
    were_kept.get(timeout=60)
    stepper.finish(stepper.scheduler.update_weights(new, "new"))
    updated.set()
    assert were_kept.get(timeout=60)
    assert_greedy(*stepper.finish(stepper.submit(PREAMBLE)), tiny.load(new), PREAMBLE)
