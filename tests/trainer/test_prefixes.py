"""A step computes each token once, however it is cut, and keeps to its memory."""

import gc
import random
import weakref

import pytest
import torch

from arbor.modeling.model import LanguageModel
from arbor.protocol.messages import Continue, Create, Forward, ForwardBackward, Lora, TrainingSequence, Turn
from arbor.protocol.tokens import floats
from arbor.runs.planning.trainer_memory import MicroBatches
from arbor.trainer import passes
from arbor.trainer.checkpointing import recompute_layers
from tests import tiny
from tests.runs.planning.test_planner import plan
from tests.runs.planning.test_trainer_memory import HYBRID, SHAPE
from tests.servers import hardware, ok, text_item
from tests.trainer.test_trainer import PPO, plain_gradient
from tests.training import NAME, gradient, make_rank, relative_error, weights
from tests.watch import Watch


def replies(prompt, count=48, length=20):
    chance = random.Random(0)
    start = chance.choices(range(3, 300), k=prompt)
    turns = (Turn.of(start, chance.choices(range(3, 6), k=length)) for _ in range(count))
    return [TrainingSequence([turn], floats(chance.gauss())) for turn in turns]


def episodes():
    """Two groups. Each turn drops the reasoning of the last, and some call a helper with its own prompt."""
    chance, sequences = random.Random(0), []

    def words(count):
        return chance.choices(range(3, 300), k=count)

    system, helper = words(90), words(40)
    for task in (words(20), words(20)):
        for index in range(4):
            history, turns = system + task, []
            for _ in range(4):
                turns.append(Turn.of(history, [index // 2, *words(3), *(reply := words(5))]))
                history = history + reply + words(9)
            turns += [Turn.of(helper + words(2), words(3))] * (index == 1)
            sequences.append(TrainingSequence(turns, floats(chance.gauss())))
    return sequences


def distinct(batch):
    rows = [tuple(turn.tokens.array()) for sequence in batch for turn in sequence.turns]
    return len({row[:end] for row in rows for end in range(1, len(row))})


@pytest.mark.parametrize("batch", [replies(300, count=12), episodes()], ids=["replies", "episodes"])
@pytest.mark.parametrize("kind", ["llama", "gemma2", *tiny.HYBRIDS])
def test_each_token_is_computed_once_though_the_prefix_is_longer_than_the_budget(tiny_model, kind, batch):
    rank, embedded = make_rank(tiny_model(kind), budget=64), []
    embeddings = rank.policies[NAME].current().module.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, inputs: embedded.append(inputs[0].numel()))
    for operation in (Forward(NAME), ForwardBackward(NAME, PPO)):
        embedded.clear()
        sums = rank.perform(operation, batch).sums
        assert sums["computed_tokens"] == sums["distinct_tokens"] == sum(embedded) == distinct(batch)
        assert len(embedded) > 4
    assert relative_error(gradient(rank), plain_gradient(tiny_model(kind), weights(rank), batch)) < 1e-4


def test_a_step_reports_what_it_computed(light_server, tiny_model):
    for kind, repeats in (("qwen3_5_text", False), ("gpt_neo", True)):
        run = light_server.client.start_run(str(tiny_model(kind)), lora=True, micro_batch_tokens=32)
        ok(
            light_server.grpo(
                "step", job_id=run.job_id, batch=[text_item(f"{i} fox" * 3, i) for i in range(8)]
            )
        )
        metrics = run.terminate().metrics
        assert metrics["completion_tokens"] < metrics["distinct_tokens"] <= metrics["computed_tokens"]
        assert (metrics["computed_tokens"] > metrics["distinct_tokens"]) == repeats


@pytest.mark.parametrize(("count", "lora"), [(1, False), (8, True)])
@pytest.mark.parametrize(("kind", "changes"), [("qwen3", {}), ("qwen3_5_text", HYBRID)])
def test_a_prompt_of_five_times_the_budget_keeps_to_the_plan(tmp_path, kind, changes, count, lora):
    deeper = {"num_hidden_layers": 12, "hidden_size": 128, "intermediate_size": 384, "head_dim": 32}
    deeper |= {"layer_types": changes["layer_types"] * 3} if changes else {}
    folder = tiny.make_model(tmp_path, kind, **SHAPE | changes | deeper)
    trainer = plan(folder, hardware(), {"engine": "builtin"}, lora=lora, bf16=False).trainer
    rank = make_rank(folder, Lora(2, 2) if lora else None, budget=256)
    with Watch() as watch:
        rank.perform(ForwardBackward(NAME, PPO), replies(1280, count))
    assert watch.peak < trainer.activation_bytes(MicroBatches(256, False))


@pytest.mark.parametrize("bf16", [False, True])
def test_with_checkpointing_a_prefix_keeps_to_the_plan(tmp_path, bf16):
    """As in Qwen3-0.6B, keys and values are together twice as wide as what passes between layers."""
    folder = tiny.make_model(tmp_path, "qwen3", num_hidden_layers=16, num_key_value_heads=4)
    trainer, batches = (
        plan(folder, hardware(), {"engine": "builtin"}, bf16=bf16).trainer,
        MicroBatches(1024, True),
    )
    rank = make_rank(folder, Lora(2, 2), 1024, True, torch.bfloat16 if bf16 else torch.float32)
    with Watch() as watch:
        rank.perform(ForwardBackward(NAME, PPO), replies(700, 40))
    assert 0.5 < watch.peak / (trainer.activation_bytes(batches) + trainer.prefix_bytes(batches)) < 1.1


def test_a_trainer_without_room_for_a_prefix_computes_it_again(tiny_model, monkeypatch):
    def no_room(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(passes, "Prefix", no_room)
    rank, batch = make_rank(tiny_model("qwen3_5_text"), None, 64, checkpointing=True), replies(100, count=8)
    result = rank.perform(ForwardBackward(NAME, PPO), batch)
    assert "computing shared prefixes again" in result.warnings[0]
    assert result.sums["computed_tokens"] > 2 * result.sums["distinct_tokens"]
    assert (
        relative_error(gradient(rank), plain_gradient(tiny_model("qwen3_5_text"), weights(rank), batch))
        < 1e-4
    )


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text"])
def test_a_paused_pass_leaves_its_activations_to_the_next_and_still_ends_rightly(
    tiny_model, kind, checkpointing
):
    batch, lora = replies(100, count=8), Lora(4, 8)
    unbroken, rank = (make_rank(tiny_model(kind), lora, 64, checkpointing) for _ in range(2))
    unbroken.perform(ForwardBackward(NAME, PPO), batch)
    rank._time_slice_seconds = 0
    rank.perform(Create("other", lora, 1, 2048), [])
    inputs = []
    norm = rank.policies[NAME].current().module.model.norm
    norm.register_forward_pre_hook(lambda _, x: inputs.append(weakref.ref(x[0].untyped_storage())))
    assert rank.perform(ForwardBackward(NAME, PPO), batch).unfinished
    assert inputs[0]() is not None
    rank.perform(Forward("other"), batch[:1])
    gc.collect()
    assert inputs[0]() is None
    while rank.perform(Continue(NAME), []).unfinished:
        pass
    assert relative_error(gradient(rank), gradient(unbroken)) == 0


def test_only_as_many_layers_are_checkpointed_as_is_asked(tmp_path):
    model = LanguageModel(tiny.make_model(tmp_path, num_hidden_layers=4), torch.float32, torch.device("cpu"))
    for share, kept in ((0, 4), (0.4, 2), (1, 0), (0, 4)):
        recompute_layers(model, share)
        assert sum("forward" not in vars(layer) for layer in model.module.model.layers) == kept
