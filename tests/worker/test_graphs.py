"""The worker's fast paths, with a tape of operations in the place of a CUDA graph."""

import pytest
import torch
import transformers

from arbor.modeling import compiling
from arbor.worker import attention_kernel, forward_passes, proof
from arbor.worker.forward_passes import GRAPHS
from arbor.worker.row import KERNEL
from tests import fast, tiny
from tests.runs.test_families import FAMILIES
from tests.worker.test_scheduler import PREAMBLE, Stepper, assert_greedy

pytestmark = pytest.mark.usefixtures("fast_paths")

KINDS = {kind: changes for kind, _, _, changes in FAMILIES} | tiny.TREE_MODELS


ATTEND = attention_kernel.attend
# Triton's interpreter takes ten seconds for a model. These have windows, caps, sinks and two sizes of head.
ALWAYS_INTERPRETED = ["gemma2", "gpt_oss", "deepseek_v3"]


@pytest.fixture(autouse=True)
def small_sizes(monkeypatch):
    for module in (compiling, proof):
        monkeypatch.setattr(module, "PROBE_TOKENS", 72)
    monkeypatch.setattr(forward_passes, "STEP_SIZES", (4, 16))
    monkeypatch.setattr(attention_kernel, "_MOST_SPLITS", 2)
    monkeypatch.setattr(attention_kernel, "attend", fast.dense_attend)


def recorded(stepper):
    return stepper.scheduler._runner._passes._recorder.recorded


@pytest.mark.parametrize(
    ("kind", "interpreted"),
    [(kind, kind in ALWAYS_INTERPRETED) for kind in KINDS]
    + [pytest.param(kind, True, marks=pytest.mark.long) for kind in KINDS if kind not in ALWAYS_INTERPRETED],
)
def test_replayed_steps_give_transformers_logprobs_whatever_the_lengths_and_the_version(
    tmp_path, monkeypatch, kind, interpreted
):
    monkeypatch.setattr(attention_kernel, "attend", ATTEND if interpreted else fast.dense_attend)
    config = transformers.AutoConfig.for_model(kind, **tiny.SHAPE | KINDS[kind])
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(base := tmp_path / "base")
    stepper, outlines = Stepper(base, 256), []
    assert (stepper.scheduler.warnings, GRAPHS in stepper.model.fast_paths.proven) == ([], True)
    layers = ["c_attn"] if kind == "gpt2" else ["o_proj"] if kind == "deepseek_v3" else ["q_proj", "v_proj"]
    layers += ["experts"] if kind in ("qwen2_moe", "gpt_oss") else []
    for version, prompts in enumerate([[PREAMBLE * 2, [*PREAMBLE, 5], [4]], [PREAMBLE[::-1], [9, 9]]]):
        expected = tiny.make_adapter(tmp_path / str(version), base, version, layers)
        stepper.finish(stepper.scheduler.load_adapter("a", tmp_path / str(version)))
        replies = [stepper.submit(prompt, "a", max_new_tokens=3) for prompt in prompts]
        for prompt, reply in zip(prompts, stepper.finish(*replies), strict=True):
            assert_greedy(reply, expected, prompt)
        (step,) = recorded(stepper)
        # The step itself, on what its buffers hold by now. The tape refuses whatever reads back.
        with (
            torch.inference_mode(),
            forward_passes.experts_that_never_wait(stepper.model),
            fast.Tape() as tape,
        ):
            step()
        outlines.append(list(tape.outline()))
        stepper.finish(stepper.scheduler.unload_adapter("a"))
    assert outlines[0] == outlines[1]
    assert len(outlines[0]) > 50


@pytest.mark.parametrize("kind", ["qwen3", "qwen3_5_text", "qwen2_moe"])
def test_one_graph_serves_several_adapters_and_the_base_model(tiny_model, tmp_path, kind):
    stepper, models = Stepper(tiny_model(kind), 256), {None: tiny.load(tiny_model(kind))}
    mlp = "experts" if kind == "qwen2_moe" else "up_proj"
    for seed, layers in enumerate([["q_proj", mlp], ["v_proj", mlp, "lm_head"]]):
        name = str(seed)
        models[name] = tiny.make_adapter(tmp_path / name, tiny_model(kind), seed, layers)
        stepper.finish(stepper.scheduler.load_adapter(name, tmp_path / name))
    for names in (["0", None, "1"], ["1", "0", None]):
        replies = stepper.finish(*(stepper.submit(PREAMBLE, name, max_new_tokens=3) for name in names))
        for name, reply in zip(names, replies, strict=True):
            assert_greedy(reply, models[name], PREAMBLE)
    assert len(recorded(stepper)) == 1


def test_a_few_more_tokens_after_a_cached_prompt_take_a_graph_too(tiny_model):
    stepper = Stepper(tiny_model("mistral"), 256)
    stepper.finish(stepper.submit(PREAMBLE * 2, max_new_tokens=2))
    stepper.passes.clear()
    prompts = [PREAMBLE * 2, PREAMBLE * 2, [*PREAMBLE * 2, 3, 4]]
    for prompt, reply in zip(
        prompts, stepper.finish(*(stepper.submit(each, max_new_tokens=2) for each in prompts)), strict=True
    ):
        assert_greedy(reply, tiny.load(tiny_model("mistral")), prompt)
    assert stepper.passes == []  # No Python of the model's has run.


def test_graphs_follow_new_full_weights(tmp_path):
    old, new = (tiny.make_model(tmp_path / str(seed), "qwen3", seed) for seed in range(2))
    stepper = Stepper(old, 256)
    stepper.finish(stepper.submit([5], max_new_tokens=2), stepper.scheduler.update_weights(new, "new"))
    assert_greedy(*stepper.finish(stepper.submit([5], max_new_tokens=3)), tiny.load(new), [5])
    assert len(recorded(stepper)) == 1


def test_float16_stays_close_to_fp32(tiny_model):
    stepper = Stepper(tiny_model("gpt_oss"), 256, dtype=torch.float16)
    (reply,) = stepper.finish(stepper.submit(PREAMBLE * 2, max_new_tokens=3))
    assert (stepper.scheduler.warnings, len(recorded(stepper))) == ([], 1)
    exact = tiny.logprobs(tiny.load(tiny_model("gpt_oss")), PREAMBLE * 2, reply["output_ids"]).tolist()
    assert [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]] == pytest.approx(
        exact, abs=0.02
    )


def _forgetful(recorder, compute):
    result = compute()
    return lambda: result


@pytest.mark.parametrize(
    ("owner", "name", "broken", "warning"),
    [
        (attention_kernel, "attend", lambda query, *_: query, f"without {KERNEL}: its results are off by"),
        (attention_kernel, "attend", lambda *_: 1 / 0, f"without {KERNEL}: division by zero"),
        (fast.GraphRecorder, "record", _forgetful, f"without {GRAPHS}: its results are off by"),
        (fast.GraphRecorder, "record", lambda *_: 1 / 0, f"without {GRAPHS}: division by zero"),
    ],
)
def test_a_path_that_is_wrong_or_fails_gives_way_to_the_plain_one(
    tiny_model, monkeypatch, owner, name, broken, warning
):
    monkeypatch.setattr(owner, name, broken)
    stepper = Stepper(tiny_model("llama"), 256)
    assert [warning in each for each in stepper.scheduler.warnings] == [True]
    assert_greedy(
        *stepper.finish(stepper.submit(PREAMBLE, max_new_tokens=3)), tiny.load(tiny_model("llama")), PREAMBLE
    )


def test_a_model_that_reads_from_its_device_does_without_graphs(tmp_path):
    tiny.make_model(tmp_path, rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    stepper = Stepper(tmp_path, 256)
    assert [*stepper.model.fast_paths.faults] == [GRAPHS]
    assert_greedy(*stepper.finish(stepper.submit(PREAMBLE, max_new_tokens=3)), tiny.load(tmp_path), PREAMBLE)


def test_buffers_grow_to_what_was_needed_and_no_graph_outlives_that(tiny_model, tmp_path):
    stepper, models = Stepper(tiny_model("qwen3"), 256), {}
    runner = stepper.scheduler._runner
    for name, layers in {"a": ["q_proj"], "b": ["up_proj"], "c": ["q_proj"]}.items():
        models[name] = tiny.make_adapter(tmp_path / name, tiny_model("qwen3"), ord(name), layers)
        stepper.finish(stepper.scheduler.load_adapter(name, tmp_path / name))
    graphs = []
    for names in ("a", "ab", "c", "b", "a", "abc", "bc"):
        replies = stepper.finish(*(stepper.submit([5], name, max_new_tokens=2) for name in names))
        for name, reply in zip(names, replies, strict=True):
            assert_greedy(reply, models[name], [5])
        graphs.append(len(runner._passes._graphs))
    assert graphs == [1, 2, 2, 1, 1, 1, 1]
    assert sorted(each.adapter.rank for each in runner._adapters._buffers.values()) == [8, 16]


def test_a_capture_that_runs_out_of_memory_is_tried_again(tiny_model, monkeypatch):
    stepper, record = Stepper(tiny_model("llama"), 256), fast.GraphRecorder.record

    def fail_once(*_):
        monkeypatch.setattr(fast.GraphRecorder, "record", record)
        raise torch.OutOfMemoryError

    monkeypatch.setattr(fast.GraphRecorder, "record", fail_once)
    assert_greedy(*stepper.finish(stepper.submit([5], max_new_tokens=3)), tiny.load(tiny_model("llama")), [5])
    assert (stepper.scheduler.warnings, len(recorded(stepper))) == ([], 1)
