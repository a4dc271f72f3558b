"""The bodies that DSPy's and arbor-ai's clients send."""

import random

import pytest

from arbor.api.arbor_ai.initialization import read_initialization
from arbor.api.arbor_ai.names import bare_model_name
from arbor.api.arbor_ai.rounds import Rounds
from arbor.runs.options import as_given, require_sound, resolve
from tests.servers import eventually, ok, post_group, refusal, text_item

COMMON = {
    "num_generations": 2,
    "temperature": 0.9,
    "beta": 0.04,
    "learning_rate": 1e-6,
    "lr_scheduler_type": "constant_with_warmup",
    "per_device_train_batch_size": 8,
    "gradient_accumulation_steps": 1,
    "gradient_checkpointing": True,
    "scale_rewards": True,
    "log_completions": True,
    "gradient_checkpointing_kwargs": None,
    "max_prompt_length": None,
    "max_completion_length": None,
    "bf16": False,
    "max_grad_norm": 1.0,
    "report_to": "none",
    "logging_steps": 10,
}
GPUS = {"gpu_config": {"type": "multi", "multi": {"num_inference_gpus": 1, "num_training_gpus": 1}}}
DSPY_2_6 = COMMON | {"num_iterations": 1, "lora": False, "max_context_length": None}
DSPY_2_6 |= {"suffix": "dspy", "update_interval": 10}
ARBOR_AI = GPUS | {
    "trainer_config": COMMON
    | {"warmup_steps": 10, "max_steps": 500}
    | {"loss_type": "dapo", "mask_truncated_completions": True, "weight_decay": 0.0, "num_training_gpus": 1}
    | {"max_seq_len": 512, "soft_completion_penalty_length": None, "lora_config": {"r": 4}},
    "inference_config": {"model": "m", "max_seq_len": 512},
    "run_name": "mine",
}


@pytest.mark.parametrize(
    ("body", "client_kind"),
    [
        (DSPY_2_6, "dspy-2.6"),
        (ARBOR_AI, "arbor-ai"),
        ({"trainer_config": {"bf16": False, "loss_type": "grpo"}, "beta": 0.04}, "http"),
    ],
)
def test_each_clients_initialize_is_understood(body, client_kind):
    asked = read_initialization(body, has_holder=False)
    resolved = resolve({"request": as_given(asked.options)})
    require_sound(resolved, None, 2**20, earlier_steps=0)
    options = resolved.options
    assert (asked.client_kind, options.beta) == (client_kind, 0.04)
    assert (options.bf16, options.max_staleness) == ((False, None) if client_kind == "http" else (None, 0))


@pytest.mark.parametrize(
    ("name", "bare"),
    [
        ("openai/arbor:Qwen/Qwen3-8B", "Qwen/Qwen3-8B"),
        ("openai/Qwen/Qwen3-8B", "Qwen/Qwen3-8B"),
        ("arbor:/models/x", "/models/x"),
        ("openai/grpo-0123456789ab", "grpo-0123456789ab"),
        ("openai/gpt-oss-20b", "openai/gpt-oss-20b"),
        ("openai/arbor:openai/gpt-oss-20b", "openai/gpt-oss-20b"),
    ],
)
def test_dspys_prefixes_are_removed_but_publishers_stay(name, bare):
    assert bare_model_name(name) == bare


@pytest.fixture(scope="module")
def server(light_server):
    return light_server


def test_a_polling_client_has_each_group_trained_once_and_is_stopped_when_its_run_ends(server, llama):
    job = {"job_id": ok(server.grpo("initialize", model=llama, **ARBOR_AI))["job_id"]}
    used, queue, shuffle = set(), [], random.Random(0)
    for round_number in range(3):
        groups = [[text_item(f"{round_number} {index}", 1), text_item("no", 0)] for index in range(5)]
        for batch_id in ok(server.grpo("status", **job))["pending_batch_ids"]:
            assert batch_id not in used
            used.add(batch_id)
            if batch_id % 3 == 0:
                ok(server.grpo("status", **job))  # Somebody else is watching.
            queue = queue or shuffle.sample(groups, len(groups))
            state = ok(
                server.grpo("step", **job, model=llama, batch=queue.pop(), batch_id=batch_id, metrics={})
            )
        assert state["groups"]["accepted"] == 5 * (round_number + 1)

    state = ok(server.grpo("checkpoint", **job, checkpoint_name="best", metadata={"score": 1}))
    assert state["checkpoints"][state["last_checkpoint"]]["metadata"] == {"score": 1}
    assert server.client.get_run(job["job_id"]).terminate().groups["trained"] == 15
    assert "terminated" in refusal(server.grpo("status", **job), 409)


def test_calls_without_a_job_id_reach_only_runs_that_plain_http_started(server_type, tmp_path, llama):
    with server_type(tmp_path) as server:
        ours = server.client.start_run(llama, lora=True)
        assert "job_id" in refusal(server.http.post("fine_tuning/grpo/terminate"), 400)
        theirs = ok(server.grpo("initialize", model=llama, lora=True))
        newer = server.client.start_run(llama, lora=True)
        refusal(server.grpo("initialize", model=llama, lora_config={"target_modules": ["w_proj"]}), 400)
        ended = ok(server.http.post("fine_tuning/grpo/terminate"))
        assert (ended["job_id"], ended["status"]) == (theirs["job_id"], "success")
        assert ours.status().state == newer.status().state == "running"
        assert not ok(server.grpo("status", job_id=ours.job_id)).keys() & {"status", "pending_batch_ids"}


def test_dspy_2_6_samples_its_first_round_from_its_run_even_if_that_holds_all_workers(
    server_type, tmp_path, llama
):
    with server_type(tmp_path, {"limits": {"models": 1}}) as server:
        ok(server.grpo("initialize", model=llama, **DSPY_2_6))
        replies = [ok(server.chat(f"arbor:{llama}")) for _ in range(2)]
        refusal(server.chat(llama), 409)
        batch = [{"sample_ids": [reply["id"]], "reward": index} for index, reply in enumerate(replies)]
        assert ok(server.grpo("step", model=llama, batch=batch))["receipt"]["exact"] == 2
        refusal(server.chat(f"arbor:{llama}"), 409)


def test_launch_starts_a_model_and_kill_stops_it_but_no_live_run(server, start_run, tiny_model):
    run, model = start_run(), str(tiny_model("qwen3"))

    def workers():
        return [flags for flags in server.supervised("--port").values() if flags.get("--model-path") == model]

    reply = ok(server.http.post("chat/launch", json={"model": model, "launch_kwargs": {"timeout": 5}}))
    assert "timeout" in reply["warnings"][0]
    assert len(workers()) == 1
    ok(server.http.post("chat/kill"))
    eventually(lambda: not workers())
    assert len(run.sample("hello", max_tokens=1)) == 1


def test_prompts_that_were_never_sampled_are_pointed_out_once(server, start_run):
    def post(run, prompt):
        batch = [text_item(f"rebuilt {i}", i, [{"role": "user", "content": prompt}]) for i in range(4)]
        return [ok(server.grpo("step", job_id=run.job_id, batch=batch)) for _ in range(3)][-1]["warnings"]

    mismatched, matched = start_run(), start_run()
    for run in (mismatched, matched):
        run.sample("[[ ## question ## ]]", max_tokens=2)
    (warning,) = post(mismatched, "<question>")
    assert "dspy.configure(adapter=" in warning
    assert post(matched, "[[ ## question ## ]]") == []


def test_training_at_temperature_zero_is_pointed_out_but_validating_is_not(start_run):
    run = start_run()
    run.sample("hello", temperature=0, max_tokens=2)
    post_group(run)
    assert run.status().warnings == []
    for _ in range(2):
        post_group(run, temperature=0)
    (warning,) = run.status().warnings
    assert "temperature=1.0" in warning


def test_rounds_are_taken_up_after_a_restart():
    before = Rounds()
    keys = [before.retry_key(batch_id, f"group{batch_id % 100}") for batch_id in before.offer()]
    after = Rounds([*keys, "key:another kind"])
    assert len(after.offer()) >= 2 * 100 - 1
    assert min(after.offer()) > 255
    assert after.retry_key(after.offer()[0], "group7") == keys[7]
    assert after.retry_key(after.offer()[0], "new") not in keys
