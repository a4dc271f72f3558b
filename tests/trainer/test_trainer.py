"""However a batch is packed and cut, the gradient is that of plain rows through transformers."""

import math

import peft
import pytest
import torch
import transformers
from msgspec.structs import replace
from torch.utils._python_dispatch import TorchDispatchMode

from arbor.algorithms.grpo import plan_batches
from arbor.algorithms.rollouts import Group, Rollout
from arbor.config.run import RunOptions
from arbor.errors import InvalidInput
from arbor.modeling.adapters import Adapter
from arbor.protocol import pass_costs
from arbor.protocol.encoding import pack
from arbor.protocol.messages import (
    Adam,
    Continue,
    Create,
    Drop,
    Forward,
    ForwardBackward,
    Load,
    Lora,
    Loss,
    OptimizerStep,
    Publish,
    Save,
    TrainingSequence,
    Turn,
)
from arbor.store.weights import join_parts
from arbor.trainer import policies, sharding
from arbor.trainer.packing import Packer
from arbor.trainer.policies import Base
from tests import tiny
from tests.training import NAME, gradient, make_rank, random_groups, relative_error, run_step, weights
from tests.watch import Watch

PPO = Loss("ppo", {"clip_low": 0.8, "clip_high": 1.2})
LORA = Lora(4, 8)


def irregular_sequences():
    (sequences,) = plan_batches(random_groups([2, 3, 7]), RunOptions(), ranks=1)
    long_prompt = list(range(3, 303)) * 2  # Longer than a block of attention.
    turn = Turn.of([5, 6, 7], [8, 9], 0.6)
    return [
        *sequences,
        sequences[0],
        TrainingSequence([Turn.of(long_prompt, [4, 5, 6])], 1.0, 0.02),
        TrainingSequence([Turn.of(long_prompt, [4, 9])], -0.5, 0.02),
        TrainingSequence([Turn.of([7], [2])], 1.0, 0.02),
        TrainingSequence([turn, Turn.of([*turn.prompt, *turn.completion, 10], [11, 12], 1.3)], -1.0, 0.02),
    ]


def plain_gradient(folder, parameters, sequences):
    model = tiny.load(folder)
    for name, parameter in model.named_parameters():
        parameter.data.copy_(parameters[name])
    return gradient_of_rows(model, sequences)


def adapters_gradient(rank, folder, sequences, scratch):
    rank.perform(Publish(NAME, str(scratch)), [])
    model = peft.PeftModel.from_pretrained(tiny.load(folder), scratch, is_trainable=True).eval()
    return {name.replace(".default", ""): each for name, each in gradient_of_rows(model, sequences).items()}


def gradient_of_rows(model, sequences):
    for sequence in sequences:
        logprobs = [
            tiny.logprobs(model, turn.prompt, turn.completion, turn.temperature) for turn in sequence.turns
        ]
        (-torch.tensor(sequence.advantages) * sequence.weight * torch.cat(logprobs)).sum().backward()
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}


@pytest.mark.parametrize(("budget", "checkpointing"), [(2048, False), (2048, True), (1, False), (30, True)])
@pytest.mark.parametrize("kind", [*tiny.TREE_MODELS, *tiny.ROW_MODELS])
def test_packed_gradient_equals_unpacked(tiny_model, kind, budget, checkpointing):
    rank, sequences = make_rank(tiny_model(kind), None, budget, checkpointing), irregular_sequences()
    assert rank.policies[NAME].current().takes_trees == (kind in tiny.TREE_MODELS)
    rank.perform(ForwardBackward(NAME, PPO), sequences)
    assert relative_error(gradient(rank), plain_gradient(tiny_model(kind), weights(rank), sequences)) < 1e-4


@pytest.mark.parametrize("loss_type", ["grpo", "dapo", "dr_grpo", "bnpo", "cispo"])
def test_one_two_and_five_micro_batches_give_one_gradient(tiny_model, loss_type):
    groups = random_groups([2, 3, 7, 13])
    options = RunOptions(loss_type=loss_type, beta=0.1, importance_sampling_level="sequence")
    (sequences,) = plan_batches(groups, options, ranks=1)
    budgets = {len(Packer(sequences).pack(budget).micro_batches): budget for budget in range(20, 400)}
    one, two, five = (
        run_step(make_rank(tiny_model("llama"), LORA, budgets[count]), groups, options)[1][0][1]
        for count in (1, 2, 5)
    )
    assert relative_error(two, one) < 1e-5
    assert relative_error(five, one) < 1e-5


def test_shared_prefixes_are_computed_once_and_logits_only_where_scored(tiny_model, monkeypatch):
    monkeypatch.setattr(pass_costs, "_LEAST_LOGITS", 5 * tiny.VOCABULARY)
    rank = make_rank(tiny_model("qwen3"))
    module, embedded, projected = rank.policies[NAME].current().module, [], []
    module.get_input_embeddings().register_forward_pre_hook(lambda _, x: embedded.append(x[0].numel()))
    module.get_output_embeddings().register_forward_pre_hook(lambda _, x: projected.append(len(x[0])))
    sequences = [
        TrainingSequence([Turn.of(list(range(3, 103)), [200 + index, 5, 6])], index - 3.5)
        for index in range(8)
    ]

    rank.perform(Forward(NAME), sequences)
    assert embedded == [100 + 8 * 2]
    assert projected == [2, 5, 5, 5]  # The eight first tokens share a row.
    rank.perform(ForwardBackward(NAME, PPO), sequences)
    assert (
        relative_error(gradient(rank), plain_gradient(tiny_model("qwen3"), weights(rank), sequences)) < 1e-4
    )


def test_gradient_checkpointing_keeps_fewer_activations(tiny_model):
    def kept(checkpointing):
        rank, sizes = make_rank(tiny_model("llama"), LORA, checkpointing=checkpointing), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
            rank.perform(ForwardBackward(NAME, PPO), irregular_sequences())
        return sum(sizes)

    assert kept(True) < kept(False) / 4


def test_a_rollout_of_several_turns_is_one_sequence(tiny_model):
    whole = random_groups([5])[0]

    def in_two_turns(rollout):
        (sample,) = rollout.samples
        turn = sample.turn
        head, tail = turn.completion[:1], turn.completion[1:]
        second = [replace(sample, turn=Turn.of([*turn.prompt, *head], tail))] if len(tail) else []
        return Rollout([replace(sample, turn=Turn.of(turn.prompt, head)), *second], rollout.reward)

    options = RunOptions(
        loss_type="grpo", importance_sampling_level="sequence", num_iterations=2, learning_rate=1e-3
    )
    expected, actual = (
        run_step(make_rank(tiny_model("llama"), LORA), [group], options)[1][1][1]
        for group in (whole, Group(list(map(in_two_turns, whole.rollouts))))
    )
    assert relative_error(actual, expected) < 1e-4


def test_generation_batch_size_makes_several_updates_against_one_old_policy(tiny_model):
    options = RunOptions(generation_batch_size=16, per_device_train_batch_size=8, learning_rate=2e-3)
    groups = random_groups([4, 4, 4, 4])
    outcome, updates = run_step(make_rank(tiny_model("llama")), groups, options)
    assert [len(batch) for batch in plan_batches(groups, options, ranks=1)] == [8, 8]
    assert len(updates) == 2
    assert outcome.metrics["clip_fraction"] > 0


def test_update_is_adamw_on_the_clipped_gradient(tiny_model):
    rank = make_rank(tiny_model("llama"), LORA)
    expected = {name: torch.nn.Parameter(tensor) for name, tensor in weights(rank).items()}
    optimizer = torch.optim.AdamW(expected.values(), 1e-2, betas=(0.8, 0.9), eps=1e-3, weight_decay=0.3)
    options = RunOptions(
        learning_rate=1e-2,
        adam_beta1=0.8,
        adam_beta2=0.9,
        adam_epsilon=1e-3,
        weight_decay=0.3,
        max_grad_norm=0.05,
    )
    for step in (1, 2):
        outcome, [(_, gradients)] = run_step(rank, random_groups([4], seed=step), options, step)
        for name, parameter in expected.items():
            parameter.grad = gradients[name]
        norm = float(torch.nn.utils.clip_grad_norm_(expected.values(), 0.05))
        optimizer.step()
        assert outcome.metrics["grad_norm"] == pytest.approx(norm)
        assert norm > 0.05
    assert relative_error(weights(rank), {name: p.detach() for name, p in expected.items()}) < 1e-6


def test_a_gradient_that_is_not_finite_changes_nothing(tiny_model):
    rank = make_rank(tiny_model("llama"), LORA)
    before = weights(rank)
    outcome, _ = run_step(rank, random_groups([4], temperature=math.nan), RunOptions(learning_rate=1))
    assert not outcome.changed_weights
    assert "not finite" in outcome.warnings[0]
    assert relative_error(weights(rank), before) == 0
    assert run_step(rank, random_groups([4]), RunOptions())[0].changed_weights


@pytest.mark.parametrize("lora", [None, LORA], ids=["full", "lora"])
@pytest.mark.parametrize("kind", ["llama", "qwen2_moe"])
def test_a_checkpoint_resumes_training_exactly(tiny_model, tmp_path, kind, lora):
    options = RunOptions(learning_rate=1e-3, beta=0.1)
    unbroken, resumed = make_rank(tiny_model(kind), lora), make_rank(tiny_model(kind), lora)
    run_step(unbroken, random_groups([4]), options)
    unbroken.perform(Save(NAME, str(tmp_path)), [])
    resumed.perform(Load(NAME, str(tmp_path)), [])
    for rank in (unbroken, resumed):
        run_step(rank, random_groups([4], seed=1), options, step=2)
    assert relative_error(weights(resumed), weights(unbroken)) == 0


def test_adapters_that_share_a_trainer_do_not_affect_each_other(tiny_model):
    alone, shared = make_rank(tiny_model("llama"), LORA), make_rank(tiny_model("llama"), LORA)
    sequences = irregular_sequences()
    for rank in (alone, shared):
        rank.perform(ForwardBackward(NAME, PPO), sequences[:5])
    shared.perform(Create("other", Lora(8, 8, ["q_proj"]), 1, 2048), [])
    shared.perform(ForwardBackward("other", PPO), sequences)
    shared.perform(Drop("other"), [])
    for rank in (alone, shared):
        rank.perform(ForwardBackward(NAME, PPO), sequences[5:])
    assert relative_error(gradient(shared), gradient(alone)) == 0
    assert not any("other" in name for name, _ in shared.policies[NAME].current().module.named_parameters())


@pytest.mark.parametrize("lora", [None, LORA], ids=["full", "lora"])
def test_bf16_computes_nearly_the_same_gradient_into_fp32_weights(tiny_model, lora):
    exact, fast = (
        make_rank(tiny_model("qwen3"), lora, dtype=dtype) for dtype in (torch.float32, torch.bfloat16)
    )
    for rank in (exact, fast):
        rank.perform(ForwardBackward(NAME, PPO), irregular_sequences())
    assert {tensor.dtype for tensor in weights(fast).values()} == {torch.float32}
    assert 1e-4 < relative_error(gradient(fast), gradient(exact)) < 0.1


@pytest.mark.parametrize("kind", ["llama", "granite"])
@pytest.mark.parametrize(("trained", "adapted"), [(False, False), (True, False), (False, True)])
def test_an_fp32_head_gives_the_logits_that_fp32_would_of_the_same_states(tiny_model, kind, trained, adapted):
    model = (base := Base("", tiny_model(kind), torch.bfloat16, torch.device("cpu"))).load(trained)
    states, head = torch.randn(5, 64).bfloat16().requires_grad_(), model.module.get_output_embeddings()
    exact = states.float() @ head.weight.bfloat16().float().T / getattr(model.config, "logits_scaling", 1)
    if adapted:  # As for the tokens of other adapters, where a worker mixes one on the head with them.
        model.adapter = Adapter({head: (torch.zeros(8, 64), torch.zeros(tiny.VOCABULARY, 8))})
    errors, gradients = [], []
    for model.fp32_head in (False, True):
        with base.autocast():
            logits = model.logits(states)
        errors.append((logits - exact).abs().max())
        gradients += torch.autograd.grad(logits.sum(), states)
    assert errors[1] < errors[0] / 100
    assert gradients[0].equal(gradients[1])


def test_an_unknown_target_module_is_named(tiny_model):
    with pytest.raises(
        InvalidInput, match=r"embed_tokens is not one of the linear layers: down_proj, gate_proj"
    ):
        make_rank(tiny_model("llama"), Lora(4, 8, ["q_proj", "embed_tokens"]))


def test_a_part_of_the_model_is_targeted_though_its_layers_share_a_name(tiny_model):
    names = weights(make_rank(tiny_model("gpt2"), Lora(4, 8, ["all-mlp"])))
    assert {".".join(name.split(".")[-4:-2]) for name in names} == {"mlp.c_fc", "mlp.c_proj"}


def test_passes_that_take_turns_give_the_gradients_of_unbroken_ones(tiny_model):
    unbroken, shared = (make_rank(tiny_model("llama"), LORA, budget=8, checkpointing=True) for _ in range(2))
    (sequences,) = plan_batches(random_groups([2, 3, 7]), RunOptions(), ranks=1)
    expected = unbroken.perform(ForwardBackward(NAME, PPO), sequences)
    shared._time_slice_seconds = 0
    shared.perform(Create("other", Lora(8, 8), 1, 2048), [])
    turns = [shared.perform(ForwardBackward(NAME, PPO), sequences)]
    while turns[-1].unfinished:
        shared.perform(ForwardBackward("other", PPO), irregular_sequences())
        turns.append(shared.perform(Continue(NAME), []))
    assert (len(turns) > 1, pack(turns[-1])) == (True, pack(expected))
    assert relative_error(gradient(shared), gradient(unbroken)) == 0


def test_weight_decay_spares_what_transformers_spares(tiny_model):
    rank = make_rank(tiny_model("gpt2"))
    before = weights(rank)
    rank.perform(OptimizerStep(NAME, Adam(learning_rate=1, weight_decay=0.5)), [])
    decayed = {name for name, weight in weights(rank).items() if not weight.equal(before[name])}
    module = rank.policies[NAME].current().module
    assert decayed == set(transformers.Trainer.get_decay_parameter_names(None, module)) & before.keys()


@pytest.mark.parametrize("trains_head", [False, True])
def test_logit_memory_is_bounded_by_the_chunk_with_a_large_vocabulary(tmp_path, trains_head):
    vocabulary, length = 151_936, 512
    lora = Lora(4, 8, ["q_proj", "lm_head"]) if trains_head else LORA
    rank = make_rank(tiny.make_model(tmp_path, vocab_size=vocabulary), lora)
    sequences = [TrainingSequence([Turn.of([5, index], list(range(length)))], 1.0) for index in range(2)]

    with Watch() as watch:
        rank.perform(ForwardBackward(NAME, PPO), sequences)
    chunk = pass_costs.logits_per_chunk("cpu", 2048)
    assert 4 * chunk < watch.peak < 4 * 4.5 * chunk < 4 * 2 * length * vocabulary / 2


@pytest.mark.parametrize(("targets", "products"), [(["q_proj"], 2), (["q_proj", "lm_head"], 3)])
def test_a_frozen_head_takes_two_products_and_gives_the_same_gradient(
    tiny_model, tmp_path, monkeypatch, targets, products
):
    monkeypatch.setattr(pass_costs, "_LEAST_LOGITS", tiny.VOCABULARY)
    rank, sequences = make_rank(tiny_model("gemma2"), Lora(4, 8, targets)), irregular_sequences()
    head, calls = rank.policies[NAME].current().head.weight, []

    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            if operation is torch.ops.aten.mm.default and arguments[1].data_ptr() == head.data_ptr():
                calls.append(len(arguments[0]))
            return operation(*arguments, **options or {})

    rank.perform(ForwardBackward(NAME, PPO), sequences)
    expected = adapters_gradient(rank, tiny_model("gemma2"), sequences, tmp_path)
    assert relative_error(gradient(rank), expected) < 1e-4
    with Products():
        rank.perform(ForwardBackward(NAME, PPO), [TrainingSequence([Turn.of([5], range(100))], 1.0)])
    assert sum(calls) / 100 == pytest.approx(products, abs=0.02)


def test_the_default_adapter_leaves_a_router_alone(tmp_path, llama):
    config = transformers.AutoConfig.for_model("phimoe", **tiny.SHAPE, num_local_experts=4)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(llama).save_pretrained(tmp_path)
    rank = make_rank(tmp_path, LORA)
    rank.perform(ForwardBackward(NAME, PPO), irregular_sequences()[:3])
    assert {name.split(".")[-3] for name in gradient(rank)} == {"q_proj", "k_proj", "v_proj", "o_proj"}


def test_ranks_that_publish_side_by_side_keep_tensors_that_layers_share_together(tmp_path, monkeypatch):
    config = transformers.AutoConfig.for_model("zamba2", **tiny.SHAPE, layers_block_type=["hybrid"] * 2)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(base := tmp_path / "base")
    tiny.make_tokenizer().save_pretrained(base)
    rank = make_rank(base)
    for number in range(2):
        for module in (policies, sharding):
            monkeypatch.setattr(module, "rank_and_ranks", lambda number=number: (number, 2))
        rank.perform(Publish(NAME, str(tmp_path / "published")), [])
    join_parts(tmp_path / "published")
    assert (
        relative_error(
            dict(tiny.load(tmp_path / "published").requires_grad_(False).named_parameters()), weights(rank)
        )
        == 0
    )
