"""Two trainer ranks, and two built-in workers behind the real router."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.servers import HELLO, Server, constant_load, eventually, greedy_reply, ok, post_group, text_item
from tests.training import relative_error


@pytest.fixture(scope="module")
def parallel(tmp_path_factory, llama):
    folder = tmp_path_factory.mktemp("parallel")
    (folder / "accelerate.yaml").write_text(
        "distributed_type: MULTI_GPU\nnum_processes: 2\nmixed_precision: 'no'\n"
    )
    config = {"inference": {"workers": 2}, "training": {"accelerate_config": str(folder / "accelerate.yaml")}}
    with Server(folder, config) as server:
        post_group(server.client.start_run(llama, lora=True, groups_per_step=1))
        yield server


@pytest.fixture(scope="module")
def server(light_server):
    return light_server


def update_on(server, llama, sizes, **options):
    """How two steps on fixed groups change the weights."""
    # With a large epsilon, Adam's update follows the size of the gradient and not just its sign.
    options |= {
        "learning_rate": 1.0,
        "adam_epsilon": 1.0,
        "max_grad_norm": 0,
        "beta": 0.1,
        "micro_batch_tokens": 60,
    }
    run = server.client.start_run(llama, groups_per_step=len(sizes), **options)
    folders = [run.checkpoint("start")]
    for size in sizes * 2:
        question = [{"role": "user", "content": f"question {size}"}]
        batch = [
            text_item(f"the {index} fox" * (1 + index % 3), index % 4, question) for index in range(size)
        ]
        ok(server.grpo("step", job_id=run.job_id, batch=batch))
    state = run.terminate()
    folders.append(state.checkpoints["final"])
    before, after = (load_file(next(Path(folder).glob("*model.safetensors"))) for folder in folders)
    return {name: after[name] - before[name] for name in after}, state.metrics


@pytest.mark.parametrize("lora", [True, pytest.param(False, marks=pytest.mark.long)], ids=["lora", "full"])
def test_two_ranks_give_the_single_rank_update(server, parallel, llama, lora):
    assert len(parallel.children("arbor.trainer")) == 2
    (single, expected), (double, metrics) = (
        update_on(s, llama, [2, 3, 7, 13], lora=lora) for s in (server, parallel)
    )
    assert relative_error(double, single) < 1e-4
    for name in ("loss", "kl", "entropy", "grad_norm"):
        assert metrics[name] == pytest.approx(expected[name], rel=1e-3)


def test_a_rank_with_nothing_to_do_hangs_nobody(server, parallel, llama):
    def update(server):
        run = server.client.start_run(
            llama, lora=True, mask_truncated_completions=True, max_completion_length=5
        )
        ok(server.grpo("step", job_id=run.job_id, batch=[text_item("a", 1), text_item("masked" * 9, 0)]))
        return run.terminate().metrics["grad_norm"]

    assert update(parallel) == pytest.approx(update(server), rel=1e-4)


def test_a_step_counts_the_items_of_all_ranks_and_checkpoints_finish_at_any_moment(parallel, llama):
    run = parallel.client.start_run(llama, lora=True, per_device_train_batch_size=4)
    run.checkpoint("idle")
    post_group(run, size=4)
    assert run.status().step == 0
    post_group(run, size=4)
    with ThreadPoolExecutor() as threads:
        threads.submit(run.checkpoint, "mid-step").result()
        late = threads.submit(parallel.grpo, "checkpoint", job_id=run.job_id, checkpoint_name="late")
        assert run.terminate().step == 1
    assert late.result().status_code in (200, 409)


def test_everything_listens_on_loopback_only(parallel):
    assert parallel.listening_addresses() == {"127.0.0.1"}


def test_killed_workers_come_back_and_no_request_fails(parallel, llama):
    run = parallel.client.start_run(llama, lora=True, learning_rate=1e-2, groups_per_step=1)
    with constant_load(run, clients=2):
        post_group(run)
        victim, survivor = parallel.workers()
        victim.kill()
        post_group(run)
        run.update_model()
        expected = greedy_reply(parallel, run.model)
        eventually(lambda: len(parallel.workers().keys() - {victim}) == 2)
        survivor.kill()  # Whatever answers from now on has had to catch up.
        assert greedy_reply(parallel, run.model) == (expected[0], pytest.approx(expected[1], abs=1e-4))
    assert run.terminate().policy_version == 2


def test_a_stream_carries_on_when_its_worker_dies(parallel, llama):
    request = {"model": llama, "messages": HELLO, "temperature": 0, "max_tokens": 900}
    (expected,) = parallel.openai.chat.completions.create(**request).choices
    with parallel.openai.chat.completions.create(**request, stream=True) as stream:
        chunks = [next(stream)]
        for process in parallel.workers():
            process.kill()
        chunks += stream
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected.message.content
    assert chunks[-1].choices[0].finish_reason == expected.finish_reason


@pytest.mark.long
@pytest.mark.parametrize("fsdp", [False, True])
def test_two_ranks_balance_a_mixtures_experts_as_one_does(server, tiny_model, tmp_path, fsdp):
    mixture, options = str(tiny_model("qwen2_moe")), {"lora": False, "router_aux_loss_coef": 0.5}
    single, expected = update_on(server, mixture, [2, 3, 7], **options)
    with Server(tmp_path, {"training": {"processes": 2, "fsdp": fsdp}}) as two:
        double, metrics = update_on(two, mixture, [2, 3, 7], **options)
    assert relative_error(double, single) < 1e-4
    assert metrics["aux_loss"] == pytest.approx(expected["aux_loss"], rel=1e-5)
