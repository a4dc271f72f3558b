"""Two FSDP2 ranks, on the CPU."""

import os
import sys

import pytest
import torch
from msgspec.structs import replace
from torch import distributed, multiprocessing
from typer.testing import CliRunner

from arbor.cli import app
from arbor.processes.sites import LOOPBACK_INTERFACE
from arbor.protocol.filenames import OPTIMIZER_FILE
from arbor.protocol.messages import (
    Adam,
    Continue,
    Create,
    Forward,
    ForwardBackward,
    Lora,
    OptimizerStep,
    Publish,
    Save,
    TeacherFolders,
)
from arbor.store.weights import check_full_weights, join_parts, read_shapes
from arbor.trainer.operations import Rank
from arbor.trainer.policies import Base
from arbor.trainer.sharding import gathered
from tests import fast, tiny
from tests.servers import HELLO, Server, eventually, frozen, greedy_reply, ok, post_fixed, refusal, weights_in
from tests.trainer.test_trainer import PPO, irregular_sequences
from tests.training import NAME, relative_error

# With a large epsilon, Adam's update follows the size of the gradient and not just its sign.
STEP = OptimizerStep(NAME, Adam(learning_rate=1.0, epsilon=1.0, weight_decay=0.01, max_grad_norm=0.5))


def train(folder, adapter, lora, checkpointing, dtype, rank=0, ranks=1):
    """How the weights change. Ranks get unequal shares, and then one gets none."""
    trainer = Rank(Base(str(folder), folder, dtype, torch.device("cpu"), sharded=ranks > 1), rank, ranks)

    def perform(operation, batch=()):
        result = trainer.perform(operation, list(batch))
        while result.unfinished:
            result = trainer.perform(Continue(NAME), [])
        assert not result.warnings, result.warnings
        return result.logprobs

    def weights():
        return {name: gathered(each).clone() for name, each in trainer.policies[NAME].parameters.items()}

    # The teacher has a model of its own, or else shares the policy's.
    teacher = TeacherFolders(None if lora else str(folder), str(adapter))
    perform(Create(NAME, lora, 0, 40, checkpointing, teacher, fp32_head=True))
    before, sequences = weights(), irregular_sequences()
    for batch in (sequences, sequences[:1]):
        perform(Forward(NAME, "reference"), batch)
        perform(Forward(NAME), batch)
        # A rank trains the sequences that it has scored.
        for index, logprobs in perform(Forward(NAME, "teacher"), batch).items():
            batch[index].teacher_logprobs = logprobs
        for _ in range(2):
            perform(ForwardBackward(NAME, replace(PPO, teacher_weight=0.5)), batch)
        perform(STEP)
    if ranks > 1 and not lora:
        perform(Publish(NAME, str(adapter / "published")))
        perform(Save(NAME, str(adapter / "saved"), False))
    if ranks > 1:
        held = sum(each.to_local().numel() for each in trainer.policies[NAME].current().module.parameters())
        assert held < 0.55 * tiny.load(folder).num_parameters()
    return {name: after - before[name] for name, after in weights().items()}


def train_as_rank(rank, meeting, cases, as_on_a_gpu):
    if as_on_a_gpu:
        sys.modules["fla"] = None  # As in `conftest.py`.
        fast.turn_on(pytest.MonkeyPatch())
    distributed.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=2)
    updates = [train(*case, rank, 2) for case in cases]
    if rank == 0:
        torch.save(updates, meeting.with_name("updates.pt"))
    distributed.barrier()
    # A thread of gloo's that frees a tensor while the interpreter shuts down aborts the process.
    os._exit(0)


# A kind of model, whether it is checkpointed, and the dtype.
COMMON = [
    ("llama", False, torch.float32),
    ("gpt_neo", False, torch.float32),
    ("qwen3_5_text", False, torch.float32),
]
OTHERS = [
    ("qwen2_moe", True, torch.float32),
    ("gpt2", False, torch.float32),
    ("gemma3_text", True, torch.float32),
]
OTHERS += [
    ("nemotron_h", True, torch.float32),
    ("gpt_oss", False, torch.float32),
    ("qwen3", True, torch.bfloat16),
]


@pytest.mark.parametrize(
    ("models", "as_on_a_gpu"),
    [
        pytest.param(COMMON, False, id="common"),
        pytest.param(OTHERS, False, id="others", marks=pytest.mark.long),
        pytest.param([COMMON[2], OTHERS[-1]], True, id="fast paths", marks=pytest.mark.long),
    ],
)
def test_two_ranks_give_the_single_rank_update_on_every_kind_of_model(
    tiny_model, tmp_path, monkeypatch, models, as_on_a_gpu
):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK_INTERFACE)
    for kind, *_ in models:
        tiny.make_adapter(tmp_path / kind, tiny_model(kind), layers=["o_proj", "c_proj"])
    cases = [
        (tiny_model(kind), tmp_path / kind, lora, *settings)
        for kind, *settings in models
        for lora in (Lora(4, 8), None)
    ]
    multiprocessing.spawn(train_as_rank, (tmp_path / "meeting", cases, as_on_a_gpu), nprocs=2)
    for case, update in zip(cases, torch.load(tmp_path / "updates.pt"), strict=True):
        assert relative_error(update, train(*case)) < (1e-4 if case[-1] == torch.float32 else 0.1), case
    for kind, _, dtype in models:
        published, saved = tmp_path / kind / "published", tmp_path / kind / "saved"
        join_parts(published)
        assert len(list(published.glob("*.safetensors"))) == 2
        check_full_weights(published, read_shapes(tiny_model(kind)))
        pairs = zip(*(tiny.load(folder).parameters() for folder in (published, saved)), strict=True)
        assert all(one.to(dtype).equal(other.to(dtype)) for one, other in pairs), kind


@pytest.fixture(scope="module")
def server(light_server):
    return light_server


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    (folder / "accelerate.yaml").write_text(
        "distributed_type: FSDP\nnum_processes: 2\nmixed_precision: 'no'\n"
        "fsdp_config: {fsdp_version: 2, fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP}\n"
    )
    training = {"accelerate_config": str(folder / "accelerate.yaml"), "save_seconds": 0}
    with Server(folder, {"training": training}) as server:
        yield server


@pytest.mark.long
@pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])
def test_a_run_moves_between_one_rank_and_two_survives_a_kill_and_exports_whole(
    server, sharded, llama, tmp_path, lora
):
    options = {"lora": lora, "groups_per_step": 1, "learning_rate": 0.3, "adam_epsilon": 1.0, "beta": 0.1}

    def post(server, run, *numbers):
        for number in numbers:
            ok(post_fixed(server, run, number))
        return run.checkpoint(f"after-{number}")

    # An adapter to begin from is the reference, which must move with the run.
    tiny.make_adapter(adapter := tmp_path / "adapter", llama)
    alone = server.client.start_run(str(adapter) if lora else llama, **options)
    start = post(server, alone, 0)
    run = sharded.client.start_run(start, **options)
    post(sharded, run, 1)
    with frozen(*(ranks := sharded.children("arbor.trainer"))):
        assert [("--sharded" in rank.cmdline()) for rank in ranks] == [True, True]
        ok(post_fixed(sharded, run, 2))
        ranks[1].kill()
    middle = post(sharded, run, 3)
    assert "the trainer was killed (SIGKILL)" in str(run.terminate().warnings)
    back = server.client.start_run(middle, **options)

    def change(folder):
        return {name: tensor - weights_in(start)[name] for name, tensor in weights_in(folder).items()}

    assert relative_error(change(middle), change(post(server, alone, 1, 2, 3))) < 1e-4
    assert relative_error(change(post(server, back, 4)), change(post(server, alone, 4))) < 1e-4
    for each in (alone, back):
        each.cancel()

    command = ["export", run.job_id, str(tmp_path / "whole"), "--merge", "--storage", str(sharded.storage)]
    assert CliRunner().invoke(app, command).exit_code == 0
    prompt = tiny.make_tokenizer().apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    _, served = greedy_reply(sharded, run.model)
    assert tiny.greedy(tiny.load(tmp_path / "whole"), prompt, len(served))[1] == pytest.approx(
        served, abs=1e-4
    )


@pytest.mark.faults
def test_a_ranks_failure_ends_all_and_is_reported_with_its_cause(sharded, llama, tmp_path):
    tiny.make_adapter(tmp_path, llama)
    (tmp_path / OPTIMIZER_FILE).parent.mkdir()
    (tmp_path / OPTIMIZER_FILE).write_bytes(b"cut short")
    assert "SafetensorError" in refusal(sharded.grpo("initialize", model=str(tmp_path)), 500)[-400:]
    eventually(lambda: not sharded.children("arbor.trainer"))
