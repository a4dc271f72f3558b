"""What a run says of itself, in its state and through `arbor runs`."""

import asyncio
import json
import shutil
import sys
import time

import pytest
from rich.cells import cell_len

import arbor
from arbor.config.run import ALL_OPTIONS
from tests import tiny
from tests.cli.test_cli import arbor_command
from tests.jobs import finished, preferences, submit
from tests.servers import HELLO, eventually, ok, post_fixed, refusal
from tests.tinkering import connect, create


@pytest.fixture(scope="module")
def server(light_server):
    return light_server


def test_its_options_are_all_there_with_the_planned_ones_and_start_the_same_run(server, start_run, llama):
    state = start_run(beta=0.05).cancel()
    options = state.options
    assert options.keys() == ALL_OPTIONS
    assert (options["beta"], options["lora_config"]["r"], state.started_from) == (0.05, 16, llama)
    planned = ("micro_batch_tokens", "gradient_checkpointing", "max_staleness", "bf16")
    assert [options[name] for name in planned] == [768, False, 0, False]
    del options["per_device_train_batch_size"], options["gradient_accumulation_steps"]
    assert start_run(**options).status().options.items() >= options.items()


def test_other_kinds_have_only_the_options_that_they_go_by(server, llama):
    job = finished(server, submit(server, llama, preferences(2), "dpo", n_epochs=1, beta=0.3))
    state = server.client.get_run(job.id).status()
    assert (state.options["beta"], state.options["n_epochs"], "loss_type" in state.options) == (0.3, 1, False)
    assert state.end_reason == "all its steps were trained"
    service = connect(server.url)
    run = server.client.get_run(create(service, llama).model_id)
    service.close("errored", "no data").result()
    state = eventually(lambda: (state := run.status()).end_reason and state)
    assert (state.options["lora_config"]["r"], "learning_rate" in state.options) == (4, False)
    assert (state.state, "errored (no data)" in state.end_reason) == ("interrupted", True)


def test_it_says_why_it_ended(server, start_run, llama):
    def left_with(end, name=None):
        with pytest.raises(BaseException), start_run(name=name) as run:  # noqa: B017, PT011, PT012
            ok(post_fixed(server, run, 0))
            end()
        return (state := run.status()).state, state.end_reason

    assert left_with(lambda: 1 / 0, "again") == (
        "interrupted",
        "its client stopped on an error: ZeroDivisionError: division by zero",
    )
    assert left_with(lambda: sys.exit(2)) == ("interrupted", "its client stopped on an error: SystemExit: 2")
    assert left_with(sys.exit) == ("succeeded", "its client finished, and terminated it")
    run = start_run(name="again")
    assert (run.status().state, run.status().end_reason) == ("running", None)
    assert run.cancel().end_reason == "it was cancelled"

    async def interrupted():
        async with arbor.AsyncClient(server.url) as client, await client.start_run(llama, lora=True):
            raise ValueError("\udc80" + "x" * 10_000)

    with pytest.raises(ValueError, match="xxx"):
        asyncio.run(interrupted())
    assert "ValueError: ?xxx" in server.client.list_runs()[0].end_reason


def test_answers_are_kept_by_task_and_the_best_evaluation_is_named(server, start_run):
    run = start_run()
    for version, score in enumerate([0.5, 0.75, 0.25]):
        run.sample(f"question {version}", episode="held-out", max_tokens=3)
        run.add_evaluation(version, {"score": score}, {"first": ("held-out", score), "lost": ("no-calls", 0)})
        run.add_evaluation(version, {}, {"second/?": (run.sample("hello", max_tokens=3)[0], 1)})
        ok(post_fixed(server, run, version))
        run.update_model()
    assert run.terminate().best_evaluation == {"policy_version": 1, "metric": "score", "value": 0.75}
    run.add_evaluation(1, {"score": 0})
    assert run.status().best_evaluation["policy_version"] == 0

    route = f"runs/{run.job_id}/evaluations"
    assert [each["answers"] for each in ok(server.http.get(route))["data"]] == [2, 2, 2]
    posted = ok(server.http.post(route, json={"policy_version": 2, "metrics": {"more": 1}}))
    assert posted == ok(server.http.get(route))["data"][2]
    listed = ok(server.http.get(f"{route}/1/answers"))["data"]
    assert listed == [{"task": "first", "reward": 0.75}, {"task": "second/?", "reward": 1}]
    (call,) = ok(server.http.get(f"{route}/2/answer", params={"task": "first", "as_messages": True}))["calls"]
    assert (call["messages"], call["policy_version"]) == ([{"role": "user", "content": "question 2"}], 2)
    refusal(server.http.get(f"{route}/2/answer", params={"task": "lost"}), 404)
    late = {"policy_version": 0, "answers": [{"task": "t", "episode": "e", "reward": 1}]}
    refusal(server.http.post(route, json=late), 409)


def test_the_oldest_answers_but_the_first_make_way_and_the_rest_outlast_a_restart(
    server_type, tmp_path, llama
):
    with server_type(tmp_path, {"limits": {"group_bytes": 1}}) as server:
        run = server.client.start_run(llama, lora=True, groups_per_step=1)
        for version in range(3):
            run.add_evaluation(version, {"accuracy": version}, {"t": (run.sample(HELLO, max_tokens=2)[0], 1)})
            ok(post_fixed(server, run, version))
            run.update_model()
        server.kill()
        server.start()
        answers = [
            ok(server.http.get(f"runs/{run.job_id}/evaluations/{n}/answers"))["data"] for n in range(3)
        ]
        assert list(map(len, answers)) == [1, 0, 1]
        assert run.status().best_evaluation == {"policy_version": 2, "metric": "accuracy", "value": 2}


def test_groups_are_read_with_the_tokenizer_that_made_them_or_else_without_text(server, llama, tmp_path):
    run = server.client.start_run(str(base := shutil.copytree(llama, tmp_path / "base")), lora=True)
    ok(post_fixed(server, run, 0))
    run.cancel()
    group = ok(server.http.get(route := f"runs/{run.job_id}/groups/1"))
    tiny.sentencepiece_tokenizer().save_pretrained(base)
    assert ok(server.http.get(route)) == group
    # As for a run of an earlier release, which has no copy.
    shutil.rmtree(server.storage / "runs" / run.job_id / "tokenizer")
    shutil.rmtree(base)
    bare = ok(server.http.get(route))
    assert (bare["rewards"], bare["items"][0]["calls"][0]["completion"]) == (group["rewards"], None)


def test_the_command_shows_what_the_route_does(server, start_run):
    one, other = (
        start_run(beta=0.125, name="shown"),
        start_run(loss_type="cispo", lora_config={"lora_dropout": 0.0}),
    )
    one.add_evaluation(0, {"score": 100.25})
    one.terminate()
    state = ok(server.http.get(f"runs/{one.job_id}"))

    def runs(*words):
        return arbor_command("runs", *words, "--storage", server.storage).stdout

    found = json.loads(runs("shown", "--json"))
    assert found in json.loads(runs("--json"))
    assert [each["metrics"] for each in found.pop("evaluations")] == [{"score": 100.25}]
    assert found.items() <= state.items()
    assert found.keys() >= {"options", "started_from", "end_reason", "disk_bytes"}
    lines = {line.split()[0]: line for line in runs().splitlines()}
    assert all(text in lines[one.job_id] for text in ("beta=0.125", "loss_type=dapo", "100.25"))
    assert ("loss_type=cispo" in lines[other.job_id], "lora_dropout" in lines[other.job_id]) == (True, False)
    details = runs(one.job_id)
    assert all(
        text in details for text in ("beta 0.125", "because its client finished", "step 0: score 100.25")
    )


def test_a_name_cannot_steer_the_terminal_or_shift_the_columns(server, start_run):
    runs = [start_run(name=name) for name in ("a\x1b[2Jb\nc", "実験", "plain")]
    table = arbor_command("runs", "--storage", server.storage).stdout
    details = arbor_command("runs", runs[0].job_id, "--storage", server.storage).stdout
    assert all("a\ufffd[2Jb\ufffdc" in text and "\x1b" not in text for text in (table, details))
    lines = [line for line in table.splitlines() if line.split()[0] in {run.job_id for run in runs}]
    assert len({cell_len(line.partition(runs[0].status().base_model)[0]) for line in lines}) == 1
    runs[1].cancel()
    assert runs[1].job_id in arbor_command("runs", "実験", "--storage", server.storage).stdout


def test_a_request_for_the_state_can_wait_for_the_next_version(server, start_run):
    run = start_run(groups_per_step=1)

    def version_after(version):
        return ok(server.http.get(f"runs/{run.job_id}", params={"after_version": version}))["policy_version"]

    began = time.monotonic()
    assert version_after(0) == 0
    assert time.monotonic() - began > 0.9
    run.step(run.sample("hello", n=2, max_tokens=2), [0, 1])
    eventually(lambda: version_after(0) == 1)
    run.terminate()
    assert version_after(7) == 1
