"""The trainer's fast paths: proven before they are used, compiled once, and with the plain gradient."""

import asyncio
import itertools
import subprocess
import sys

import pytest
import torch
from msgspec.structs import replace
from torch._dynamo.utils import counters
from transformers.models.qwen3_5 import modeling_qwen3_5

from arbor.modeling import compiling, mixers
from arbor.processes.sites import HERE, Sites
from arbor.processes.supervisor import Assignment, Supervisor
from arbor.protocol import pass_costs
from arbor.protocol.messages import (
    Adam,
    Forward,
    ForwardBackward,
    Lora,
    OptimizerStep,
    TrainingSequence,
    Turn,
)
from arbor.trainer import flex
from arbor.worker import attention_kernel
from tests import fast, tiny
from tests.light_server import LightServer
from tests.servers import post_group
from tests.trainer.test_prefixes import episodes, replies
from tests.trainer.test_trainer import PPO, adapters_gradient, irregular_sequences, plain_gradient
from tests.training import NAME, changing_batch, gradient, make_rank, relative_error, weights

LORA = Lora(4, 8)
FLEX, FLA = "FlexAttention", "fla's fused delta rule"
COMPILED = {"compiled norms", "compiled gates", "the compiled rotary embedding", "compiled logprobs"}


def paths_of(rank):
    return rank.policies[NAME].current().fast_paths


@pytest.fixture
def uncompiled(monkeypatch):
    """For tests that are not about the compiler."""
    fast.turn_on(monkeypatch)
    for module in (compiling, flex):
        monkeypatch.setattr(module, "compiled", lambda function, **_: function)


@pytest.mark.parametrize(
    ("kind", "lora"),
    [("gemma2", LORA), ("qwen3_5_text", None)]
    + [
        pytest.param(kind, None, marks=pytest.mark.long)
        for kind in tiny.TREE_MODELS
        if kind != "qwen3_5_text"
    ],
)
def test_the_gradient_is_that_of_plain_rows(fast_paths, tiny_model, tmp_path, kind, lora):
    rank, batch = make_rank(tiny_model(kind), lora, budget=60), irregular_sequences()
    assert rank.perform(ForwardBackward(NAME, PPO), batch).warnings == []
    assert paths_of(rank).proven >= {FLEX} | (COMPILED if kind in ("gemma2", "qwen3_5_text") else set())
    folder = tiny_model(kind)
    plain = (
        adapters_gradient(rank, folder, batch, tmp_path)
        if lora
        else plain_gradient(folder, weights(rank), batch)
    )
    assert relative_error(gradient(rank), plain) < 1e-4


@pytest.mark.parametrize(
    ("kind", "lora", "dtype", "backend"),
    [
        ("qwen3", Lora(4, 8, ["v_proj", "up_proj"]), torch.bfloat16, "aot_eager"),
        *(
            pytest.param(*case, marks=pytest.mark.long)
            for case in [
                ("qwen3", None, torch.bfloat16, "aot_eager"),
                ("qwen3_5_text", LORA, torch.bfloat16, "aot_eager"),
                ("gpt_oss", LORA, torch.float16, "aot_eager"),
                ("gemma2", LORA, torch.float32, "aot_eager"),
                ("qwen3_5_text", LORA, torch.bfloat16, "inductor"),
            ]
        ),
    ],
)
def test_twenty_steps_of_changing_lengths_compile_nothing_after_the_first(
    monkeypatch, tiny_model, kind, lora, dtype, backend
):
    fast.turn_on(monkeypatch, backend)
    monkeypatch.setattr(pass_costs, "_LEAST_LOGITS", 100 * tiny.VOCABULARY)
    rank, graphs = make_rank(tiny_model(kind), lora, budget=200, dtype=dtype), []
    for step in range(20):
        batch = changing_batch(step)
        for operation in [Forward(NAME), Forward(NAME, "reference")][: (step > 9) * (1 + bool(lora))]:
            rank.perform(operation, batch)
        assert rank.perform(ForwardBackward(NAME, PPO), batch).warnings == []
        rank.perform(OptimizerStep(NAME, Adam(1e-4)), [])
        graphs.append(counters["stats"]["unique_graphs"])
    assert paths_of(rank).proven >= {FLEX, *COMPILED}
    assert graphs == graphs[:1] * 20


@pytest.mark.long
def test_float16_can_go_backward_twice_through_compiled_kernels(monkeypatch, tiny_model):
    plain = make_rank(tiny_model("llama"), LORA, dtype=torch.float16)
    plain.perform(ForwardBackward(NAME, PPO), irregular_sequences()[:4])
    fast.turn_on(monkeypatch)
    monkeypatch.setattr("arbor.trainer.float16._SCALES", (2.0**20, 2.0**5))
    rank = make_rank(tiny_model("llama"), LORA, dtype=torch.float16)
    assert rank.perform(ForwardBackward(NAME, PPO), irregular_sequences()[:4]).warnings == []
    assert relative_error(gradient(rank), gradient(plain)) < 0.02


def without_gradient(query, *arguments, **options):
    return flex.flex_attention(query, *arguments, **options).detach() + 0 * query


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize(
    ("kernel", "fault"),
    [
        (lambda query, *_, **__: query, "its results are off by"),
        (without_gradient, "its results are off by 100%"),
        (lambda *_, **__: 1 / 0, "division by zero"),
    ],
)
def test_a_kernel_that_is_wrong_or_fails_gives_way_to_the_plain_one(
    uncompiled, tiny_model, monkeypatch, kernel, fault
):
    monkeypatch.setattr(flex, "_kernel", lambda: kernel)
    rank, batch = make_rank(tiny_model("llama")), irregular_sequences()
    (warning,) = rank.perform(ForwardBackward(NAME, PPO), batch).warnings
    assert warning.startswith(f"training is slower without {FLEX}: {fault}")
    assert relative_error(gradient(rank), plain_gradient(tiny_model("llama"), weights(rank), batch)) < 1e-4


class FusedDeltaRule:
    """Takes stretches end to end, as fla's kernel does. That one needs a GPU."""

    def __init__(self, plain, refuses):
        self._plain, self._refuses, self.calls = plain, refuses, []

    def __call__(self, *vectors, g, beta, initial_state, cu_seqlens, **options):
        self.calls.append(len(cu_seqlens) - 1)
        results = []
        for number, (start, end) in enumerate(itertools.pairwise(cu_seqlens.tolist())):
            state = None if initial_state is None else initial_state[number, None]
            results.append(
                self._plain(*(x[:, start:end] for x in (*vectors, g, beta)), initial_state=state, **options)
            )
        outputs, finals = zip(*results, strict=True)
        output = torch.cat(outputs, dim=1)
        if self._refuses and output.requires_grad:
            output.register_hook(self._refuse)
        return output, torch.cat(finals)

    def _refuse(self, _):
        raise RuntimeError("Please upgrade Triton")


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("refuses", [False, True])
def test_a_fused_kernel_gets_a_generation_in_one_call_or_else_trees_keep_the_plain_one(
    uncompiled, tiny_model, monkeypatch, refuses
):
    rank, batch = make_rank(folder := tiny_model("qwen3_5_text"), budget=200), episodes()
    wrapped = modeling_qwen3_5.torch_chunk_gated_delta_rule
    over_a_tree, (chunked, stepwise) = wrapped.args
    fused = FusedDeltaRule(chunked.plain, refuses)
    kernels = [mixers._Kernels(chunked.plain, fused), stepwise]
    monkeypatch.setattr(
        modeling_qwen3_5, "torch_chunk_gated_delta_rule", type(wrapped)(wrapped.func, over_a_tree, kernels)
    )

    result = rank.perform(ForwardBackward(NAME, PPO), batch)
    assert result.warnings == [f"training is slower without {FLA}: Please upgrade Triton"][:refuses]
    assert result.sums["computed_tokens"] == result.sums["distinct_tokens"]
    assert relative_error(gradient(rank), plain_gradient(folder, weights(rank), batch)) < 1e-4

    fused.calls.clear()
    lengths = [2, 9, 20, 60]
    rank.perform(Forward(NAME), [TrainingSequence([Turn.of([5] * 20, [n + 10] * n)]) for n in lengths])
    assert fused.calls == ([] if refuses else [1, len(lengths)])


def test_short_prefixes_are_computed_again_where_a_pass_costs_more_than_they_do(tiny_model):
    def passes_and_repeats(prompt, overhead_tokens):
        rank, passes = make_rank(tiny_model("llama"), budget=500), []
        policy, batch = rank.policies[NAME], replies(prompt)
        policy.settings = replace(policy.settings, overhead_tokens=overhead_tokens)
        policy.current().module.get_input_embeddings().register_forward_pre_hook(lambda *_: passes.append(1))
        sums = rank.perform(ForwardBackward(NAME, PPO), batch).sums
        assert (
            relative_error(gradient(rank), plain_gradient(tiny_model("llama"), weights(rank), batch)) < 1e-4
        )
        return len(passes), sums["computed_tokens"] > sums["distinct_tokens"]

    assert [passes_and_repeats(30, 0), passes_and_repeats(30, 200)] == [(3, False), (2, True)]
    assert not passes_and_repeats(600, 200)[1]


@pytest.mark.long
def test_flas_own_kernels_give_the_plain_gradient_and_logprobs(tmp_path):
    subprocess.run([sys.executable, "-m", "tests.trainer.interpreted_fla", tmp_path], check=True)


def test_a_run_says_which_fast_paths_it_does_without(uncompiled, tmp_path, llama, monkeypatch):
    monkeypatch.setattr(flex, "_kernel", lambda: 1 / 0)
    monkeypatch.setattr(attention_kernel, "attend", lambda *_: 1 / 0)
    with LightServer(tmp_path, {"inference": {"max_total_tokens": 4096}}) as server:
        post_group(run := server.client.start_run(llama, lora=True, groups_per_step=1, learning_rate=1e-3))
        assert run.update_model().metrics["logprob_gap"] < 1e-4
        assert run.status().warnings == [
            "sampling is slower without the attention kernel: division by zero",
            "training is slower without FlexAttention: division by zero",
        ]


def test_compiled_code_is_kept_in_the_storage_unless_the_user_names_a_folder(tmp_path, monkeypatch):
    async def folder_of_a_child():
        supervisor = Supervisor(tmp_path, tmp_path / "compiled", Sites([HERE], [HERE]))
        child = supervisor.start("child", ["printenv", "TORCHINDUCTOR_CACHE_DIR"], Assignment("model"))
        await asyncio.wrap_future(child.ended)
        return child.log.read_text().splitlines()[-1]

    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    assert asyncio.run(folder_of_a_child()) == str(tmp_path / "compiled")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "/elsewhere")
    assert asyncio.run(folder_of_a_child()) == "/elsewhere"


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_a_rehearsal_that_runs_out_of_memory_is_made_again(uncompiled, tiny_model, monkeypatch):
    def fail_once():
        monkeypatch.setattr(flex, "_kernel", lambda: flex.flex_attention)
        raise torch.OutOfMemoryError

    monkeypatch.setattr(flex, "_kernel", fail_once)
    rank = make_rank(tiny_model("llama"), LORA)
    (warning,) = rank.perform(ForwardBackward(NAME, PPO), irregular_sequences()).warnings
    assert ("ran out of memory" in warning, FLEX in paths_of(rank).proven) == (True, True)


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize(("works", "checkpointed"), [(True, 0), (False, 2)])
def test_without_a_fast_path_more_layers_are_checkpointed(
    uncompiled, tiny_model, monkeypatch, works, checkpointed
):
    monkeypatch.setattr(flex, "_kernel", lambda: flex.flex_attention if works else None)
    rank = make_rank(tiny_model("llama"), LORA, budget=200)
    policy = rank.policies[NAME]
    policy.settings = replace(policy.settings, memory_of_fast_paths=0.4)
    rank.perform(ForwardBackward(NAME, PPO), replies(170, count=1))
    assert sum("forward" in vars(layer) for layer in policy.current().layers) == checkpointed
