"""The GRPO loop on a real server."""

import json
import math
import shutil
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean

import pytest

from arbor import ArborError
from tests import tiny
from tests.servers import HELLO, constant_load, eventually, greedy_reply, ok, post_group, refusal, text_item

PAIR = [text_item("yes", 1), text_item("no", 0)]


def test_a_run_learns_and_records_each_step(server, start_run):
    run = start_run(learning_rate=5e-3, groups_per_step=2, beta=0.001, num_iterations=2)
    for step in range(15):
        for samples in run.sample_many(["hello", "the fox"], n=16, max_tokens=4, seed=step):
            assert {sample.policy_version for sample in samples} == {step}
            receipt = run.step(samples, [sum(c.isalpha() and c.isascii() for c in s.text) for s in samples])
            assert (receipt.exact, receipt.retokenized) == (16, 0)
    state = run.update_model()
    assert (state.step, state.policy_version, state.groups["queued"]) == (15, 15, 0)

    steps = ok(server.http.get(f"runs/{run.job_id}/steps"))["data"]
    assert [step["step"] for step in steps] == list(range(1, 16))
    assert steps[-1]["metrics"] == state.metrics
    rewards = [step["metrics"]["reward"] for step in steps]
    assert fmean(rewards[-3:]) > 3 * rewards[0]
    second = steps[1]["metrics"]
    positive = "reward reward_std kl entropy grad_norm completion_length truncated_fraction prompt_tokens"
    positive += " completion_tokens clip_fraction train_seconds publish_seconds learning_rate"
    assert all(second[name] > 0 for name in positive.split()), second
    assert math.isfinite(second["loss"])
    assert max(step["metrics"].get("logprob_gap", 0) for step in steps) < 1e-4


def test_sampler_and_trainer_agree_whatever_the_sampling_settings(start_run):
    run = start_run()
    settings = [{"temperature": 0.6}, {"top_p": 0.8}, {"temperature": 0}, {"temperature": 0.5, "top_k": 1}]
    run.step([run.sample("hello", max_tokens=8, **params)[0] for params in settings], [0, 1, 2, 3])
    assert run.update_model().metrics["logprob_gap"] < 1e-4


def test_no_request_fails_while_versions_change_and_old_ones_are_removed(server, start_run):
    run = start_run(max_staleness=1)
    with constant_load(run, clients=8, max_tokens=20) as seen:
        for _ in range(10):
            post_group(run)
        run.update_model()
    assert len(set(seen)) > 1
    versions = server.storage / "runs" / run.job_id / "versions"
    eventually(lambda: [folder.name for folder in versions.iterdir()] == ["10"])


def test_items_find_their_tokens_by_id_episode_or_text(server, start_run):
    run = start_run()
    reply = ok(server.chat(run.model, n=3, seed=0))
    for turn in range(2):
        run.sample("hello", episode="e17", max_tokens=4, seed=turn)
    batch = [
        {"sample_ids": [reply["id"]], "reward": 0},
        {"sample_ids": [f"{reply['id']}:1", f"{reply['id']}:2"], "reward": 1},
        {"episode": "e17", "reward": 2},
        text_item(reply["choices"][2]["message"]["content"], 3),
        text_item("##", 4),
        text_item("", 5),
    ]
    receipt = ok(server.grpo("step", job_id=run.job_id, batch=batch))["receipt"]
    assert (receipt["outcome"], receipt["exact"], receipt["retokenized"]) == ("queued", 4, 2)
    metrics = run.update_model().metrics
    assert metrics["completion_tokens"] == 6 * 4 + (2 + 1) + 1
    assert metrics["logprob_gap"] < 1e-4


def test_a_step_closes_on_whole_groups_and_update_model_closes_the_rest(start_run):
    run = start_run(groups_per_step=None, per_device_train_batch_size=4, gradient_accumulation_steps=2.0)
    steps = []
    for size in (2, 3, 7, 13, 2):
        post_group(run, size)
        steps.append(run.status().step)
    assert steps == [0, 0, 1, 2, 2]
    state = run.update_model()
    assert (state.step, state.policy_version, state.metrics["items"]) == (3, 3, 2)
    assert state.groups == {"accepted": 5, "queued": 0, "trained": 5, "skipped": 0}
    assert run.update_model().step == 3


def test_groups_without_signal_advance_the_step_and_leave_the_weights(server, start_run):
    run = start_run(groups_per_step=2, weight_decay=0.5)
    post_group(run)
    run.update_model()
    before = greedy_reply(server, run.model)
    equal = run.step(run.sample("hello", n=7, max_tokens=4), [0.1] * 7)
    single = post_group(run, size=1)
    assert (equal.outcome, equal.reason) == ("skipped", "all rewards are equal")
    assert "group of one" in single.reason
    assert run.sample("hello", max_tokens=1)[0].policy_version == 2
    assert run.status().groups == {"accepted": 3, "queued": 0, "trained": 1, "skipped": 2}
    text, logprobs = greedy_reply(server, run.model)
    assert (text, logprobs) == (before[0], pytest.approx(before[1], abs=1e-5))


def test_a_repeated_key_is_a_duplicate_and_repeated_content_is_not(server, start_run):
    run = start_run(groups_per_step=10)

    def post(headers=None, **body):
        body = {"job_id": run.job_id, "batch": PAIR} | body
        return ok(server.http.post("fine_tuning/grpo/step", json=body, headers=headers))["receipt"]

    first, again = post(batch_id=0), post(batch_id=0)
    assert (again["outcome"], again["group_id"]) == ("duplicate", first["group_id"])
    with ThreadPoolExecutor(8) as threads:
        receipts = threads.map(lambda _: post({"Idempotency-Key": "k"})["outcome"], range(8))
    assert sorted(receipts) == ["duplicate"] * 7 + ["queued"]
    assert [post()["outcome"], post()["outcome"]] == ["queued", "queued"]
    assert run.status().groups["accepted"] == 4


def test_a_request_waits_for_the_version_it_asks_for_unless_that_cannot_come(server, start_run):
    run = start_run()
    with ThreadPoolExecutor(2) as threads:
        soon, never = (threads.submit(server.chat, run.model, {"X-Min-Policy-Version": v}) for v in "29")
        post_group(run)
        run.update_model()
        assert not soon.done()
        post_group(run)
        assert ok(soon.result())["policy_version"] == 2
        run.cancel()
        assert "cancelled" in refusal(never.result(), 400)


def test_the_base_models_name_never_reaches_a_run(server, start_run, llama):
    run = start_run()
    with pytest.raises(ArborError, match="has no sample"):
        run.step(server.client.sample(llama, "hello", n=2, max_tokens=4), [0, 1])


def test_length_options_bound_sampled_and_posted_text(server, start_run):
    run = start_run(
        max_prompt_length=30, max_completion_length=5, max_seq_len=32, mask_truncated_completions=True
    )
    assert ok(server.chat(run.model, temperature=0, max_tokens=100))["usage"]["completion_tokens"] == 5

    def of_length(tokens):
        template = ok(server.chat(run.model, messages=[{"role": "user", "content": ""}]))["usage"][
            "prompt_tokens"
        ]
        return [{"role": "user", "content": "#" * (tokens - template)}]

    assert ok(server.chat(run.model, temperature=0, messages=of_length(30)))["usage"]["total_tokens"] == 32
    assert "max_prompt_length" in refusal(server.chat(run.model, messages=of_length(31)), 400)
    too_long = [text_item("a", 1, of_length(40)), text_item("b", 0)]
    assert "maximum context length is 32" in refusal(
        server.grpo("step", job_id=run.job_id, batch=too_long), 400
    )
    ok(server.grpo("step", job_id=run.job_id, batch=[text_item("#" * 50, 1), text_item("#", 0)]))
    metrics = run.update_model().metrics
    assert (metrics["max_completion_length"], metrics["truncated_fraction"]) == (5, 0.5)


def test_max_steps_only_ends_the_schedule(start_run):
    run = start_run(lr_scheduler_type="linear", max_steps=1, suffix="my run/1")
    assert run.job_id.startswith("grpo-my-run-1-")
    for _ in range(3):
        post_group(run)
    state = run.update_model()
    assert (state.state, state.step, state.metrics["learning_rate"]) == ("running", 3, 0)
    assert [warning for warning in state.warnings if "decayed to zero" in warning] == state.warnings != []


def test_terminate_trains_the_rest_saves_and_keeps_serving(server, start_run):
    run = start_run(groups_per_step=5)
    untrained = greedy_reply(server, run.model)
    post_group(run)
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(lambda _: run.terminate(), range(2))
    assert (first.state, first.step, list(first.checkpoints)) == ("succeeded", 1, ["final"])
    assert first == second == run.terminate() == run.update_model() == run.cancel()
    assert greedy_reply(server, run.model)[1] != pytest.approx(untrained[1], abs=1e-3)
    assert "terminated" in refusal(server.grpo("step", job_id=run.job_id, batch=PAIR), 409)


def test_without_a_job_id_the_newest_run_is_meant(server, llama):
    started = [ok(server.grpo("initialize", model=llama, lora=True)) for _ in range(2)]
    older, newer = (server.client.get_run(state["job_id"]) for state in started)
    assert ok(server.grpo("step", batch=PAIR))["job_id"] == newer.job_id
    no_body = server.http.post("fine_tuning/grpo/cancel", headers={"Content-Type": "application/json"})
    assert ok(no_body)["state"] == "cancelled"
    listed = server.client.list_runs()[:2]
    assert [(run.job_id, run.state) for run in listed] == [
        (newer.job_id, "cancelled"),
        (older.job_id, "running"),
    ]
    older.cancel()


def test_leaving_a_with_block_saves_the_run_even_after_an_error(start_run):
    run = start_run()
    with pytest.raises(KeyError), run:
        raise KeyError
    assert "final" in run.status().checkpoints


def test_bad_groups_are_refused_by_cause_and_the_run_lives(server, start_run):
    run = start_run()
    mine, foreign = run.sample("hello", n=2, max_tokens=2), start_run().sample("hello", max_tokens=2)[0]
    first, good = ({"sample_ids": [each.id], "reward": 1} for each in mine)
    for item, status, cause in [
        ({"sample_ids": [mine[1].id]}, 400, "batch.1.reward: Field required"),
        (good | {"reward": None}, 400, "batch.1.reward"),
        (good | {"reward": "high"}, 400, "batch.1.reward"),
        (good | {"reward": 1e300}, 400, "batch.1.reward"),
        ({"reward": 1}, 400, "needs sample_ids"),
        (good | {"sample_ids": [foreign.id]}, 404, foreign.id),
        ({"episode": "e99", "reward": 1}, 404, "e99"),
    ]:
        assert cause in refusal(server.grpo("step", job_id=run.job_id, batch=[first, item]), status)
    assert "batch: List should have at least 1" in refusal(
        server.grpo("step", job_id=run.job_id, batch=[]), 400
    )
    for reward in (math.nan, math.inf):
        with pytest.raises(ArborError, match=r"batch\.1\.reward: Input should be a finite number"):
            run.step(mine, [0, reward])
    assert run.status().groups["accepted"] == 0
    run.step(mine, [0, 1])
    assert run.update_model().groups["trained"] == 1


@pytest.mark.parametrize("route", ["status", "update_model", "terminate", "cancel"])
def test_an_unknown_run_is_named(server, route):
    assert "nope" in refusal(server.grpo(route, job_id="nope"), 404)


@pytest.mark.parametrize(
    ("options", "status", "cause"),
    [
        ({"model": "nobody/nothing"}, 404, "nobody/nothing"),
        ({"learning_rat": 1}, 400, "learning_rat: unknown key"),
        ({"trainer_config": {"loss_type": "best"}}, 400, "loss_type"),
        ({"micro_batch_tokens": 2**64}, 400, "micro_batch_tokens"),
        ({"micro_batch_tokens": 2**30}, 400, "this does not fit"),
        ({"beta": 1, "trainer_config": {"beta": 2}}, 400, "beta is given twice"),
        ({"soft_completion_penalty_length": 5}, 400, "needs a larger max_completion_length"),
        ({"lora_config": {"target_modules": ["w_proj"]}}, 400, "w_proj"),
    ],
)
def test_a_run_that_cannot_start_says_why(server, llama, options, status, cause):
    assert cause in refusal(server.grpo("initialize", **{"model": llama, "lora": True} | options), status)


@pytest.mark.parametrize("kind", ["t5", "vit"])
def test_an_architecture_that_is_no_causal_model_is_refused_in_a_line(server, llama, tmp_path, kind):
    folder = shutil.copytree(llama, tmp_path / kind)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"model_type": kind}))
    for answer in (server.grpo("initialize", model=str(folder), lora=True), server.chat(folder)):
        assert refusal(answer, 400).endswith(f"transformers has no such model of the type {kind}")


@pytest.mark.parametrize("rollout", [HELLO, HELLO[0], None, [1]])
def test_what_is_no_rollout_is_refused_by_the_client(start_run, rollout):
    with pytest.raises(ValueError, match="is no rollout"):
        start_run().step([rollout], [1])


def test_options_that_are_not_honoured_come_back_as_warnings(server, start_run):
    with pytest.warns(UserWarning, match="lora_dropout"), pytest.warns(UserWarning, match="update_interval"):
        start_run(lora_config={"lora_dropout": 0.05}, update_interval=3)
    assert "lora_dropout" in server.guard.log.read_text()


def test_any_episode_name_works_through_the_client(server, start_run):
    run, names = start_run(), ["é 1 ", "a/b%20"]
    for name in names:
        run.sample("hello", episode=name, max_tokens=2)
    assert run.step(names, [0, 1]).exact == 2
    assert "x-arbor-episode" in refusal(server.chat(run.model, {"X-Arbor-Episode": "a b"}), 400)


def test_a_repeated_initialize_gives_the_same_run(server, llama):
    def initialize(_):
        body, headers = {"model": llama, "lora": True}, {"Idempotency-Key": "mine"}
        return ok(server.http.post("fine_tuning/grpo/initialize", json=body, headers=headers))["job_id"]

    with ThreadPoolExecutor(4) as threads:
        (job_id,) = set(threads.map(initialize, range(4)))
    ok(server.grpo("cancel", job_id=job_id))


def test_cancel_does_not_wait_for_a_busy_trainer(server, start_run):
    run = start_run()
    (trainer,) = server.children("arbor.trainer")
    trainer.suspend()
    try:
        post_group(run)
        assert run.cancel().state == "cancelled"
    finally:
        trainer.resume()


def test_posted_text_trains_on_the_unusual_pieces_that_were_sampled(server, start_run):
    run, tokenizer = start_run(), tiny.make_tokenizer()
    choices = ok(server.chat(run.model, n=64, max_tokens=12, seed=0))["choices"]
    texts = [choice["message"]["content"] for choice in choices if choice["finish_reason"] == "length"]
    unusual = [text for text in texts if len(tokenizer.encode(text)) != 12][:4]
    batch = [text_item(text, index) for index, text in enumerate(unusual)]
    assert ok(server.grpo("step", job_id=run.job_id, batch=batch))["receipt"]["exact"] == 4
    metrics = run.update_model().metrics
    assert metrics["completion_tokens"] == 4 * 12
    assert metrics["logprob_gap"] < 1e-4


def test_either_key_marks_a_repeat_even_after_the_runs_end(server, start_run):
    run = start_run()

    def outcome(batch_id, key):
        body = {"job_id": run.job_id, "batch": [text_item("a", 0), text_item("b", 1)], "batch_id": batch_id}
        headers = {"Idempotency-Key": key} if key else {}
        return ok(server.http.post("fine_tuning/grpo/step", json=body, headers=headers))["receipt"]["outcome"]

    assert outcome(7, "first") == "queued"
    assert {outcome(7, "second"), outcome(7, None), outcome(None, "first")} == {"duplicate"}
    assert run.terminate().groups["trained"] == 1
    assert outcome(7, None) == "duplicate"
