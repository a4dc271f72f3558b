"""What a run shows of itself: warnings, groups, processes, Prometheus and the server's log."""

import logging
import re

from prometheus_client.parser import text_string_to_metric_families

from arbor.algorithms.symptoms import WINDOW
from arbor.cli.logs import _OneLine
from tests.servers import ok, post_fixed, post_group, refusal, text_item


def symptoms_of(run):
    return " | ".join(run.update_model().warnings)


def test_warnings_come_with_a_silent_failure_and_go_with_it(server, start_run):
    run = start_run(learning_rate=0)
    for _ in range(WINDOW):
        assert not symptoms_of(run)
        run.step(run.sample("hello", n=2, max_tokens=2, ignore_eos=True), [1, 1])
    assert re.fullmatch(
        r"the tasks are too easy[^|]*\| most completions are truncated[^|]*", symptoms_of(run)
    )
    for number in range(WINDOW // 2):
        ok(post_fixed(server, run, number))
    assert not symptoms_of(run)
    assert server.guard.log.read_text().count(f"{run.job_id}: the tasks are too easy") == 1


def test_stale_samples_and_a_model_that_no_longer_explores_are_pointed_out(start_run):
    stale, frozen_stiff = start_run(learning_rate=1e-2), start_run(learning_rate=0)
    old = stale.sample("hello", n=4 * WINDOW, max_tokens=4)
    for number in range(WINDOW):
        stale.step(old[number::WINDOW], range(4))
        post_group(frozen_stiff, temperature=1e-4)
    assert "the sampler and the trainer disagree" in symptoms_of(stale)
    assert "entropy has collapsed" in symptoms_of(frozen_stiff)
    assert "disagree" not in symptoms_of(frozen_stiff)


def test_groups_are_read_back_as_text_with_their_advantages(server, start_run):
    run = start_run(groups_per_step=2, scale_rewards="none")
    route = f"runs/{run.job_id}/groups"
    ok(server.grpo("step", job_id=run.job_id, batch=[text_item("a", 1), text_item("b", 1)]))
    ok(server.grpo("step", job_id=run.job_id, batch=[text_item(text, len(text)) for text in ("é", "two")]))
    run.terminate()
    groups = ok(server.http.get(route, params={"step": 1}))["data"]
    assert [each.pop("task").partition(" #")[0] for each in groups] == ["hello", "hello"]
    assert groups == [
        {"number": 1, "step": 1, "skipped": "all rewards are equal", "rewards": [1, 1]},
        {"number": 2, "step": 1, "skipped": None, "rewards": [1, 3]},
    ]
    (item,) = ok(server.http.get(f"{route}/2", params={"offset": 1}))["items"]
    assert (item["reward"], item["advantage"], item["calls"][0]["completion"]) == (3, 1, "two<|im_end|>")
    assert item["calls"][0]["prompt"] == "<|im_start|>user\nhello<|im_end|>\n<|im_start|>assistant\n"
    assert "no group 3" in refusal(server.http.get(f"{route}/3"), 404)
    (saved,) = ok(server.http.get(f"runs/{run.job_id}/checkpoints"))["data"]
    assert (saved["step"], saved["path"]) == (1, run.status().checkpoints["final"])


def test_posted_metrics_are_averaged_and_those_that_are_no_numbers_dropped(server, start_run):
    run = start_run(groups_per_step=2)
    run.step(run.sample("hello", n=2, max_tokens=2), [0, 1], metrics={"solved": 1, "score": 5})
    metrics = {"solved": 0, "note": "text", "none": None, "huge": 10**400}
    ok(server.grpo("step", job_id=run.job_id, batch=[text_item("a", 1)], metrics=metrics))
    state = run.update_model()
    assert {k: v for k, v in state.metrics.items() if "/" in k} == {"client/solved": 0.5, "client/score": 5}
    assert "some posted metrics were dropped" in state.warnings[0]
    assert state.metrics["step_seconds"] > state.metrics["train_seconds"] + state.metrics["publish_seconds"]


def scrape(server):
    families = text_string_to_metric_families(server.http.get(server.url.replace("v1/", "metrics")).text)
    return {(s.name, *sorted(s.labels.values())): s.value for family in families for s in family.samples}


def test_prometheus_reads_the_metrics(server, start_run):
    run, before = start_run(), scrape(server)
    post_group(run, ignore_eos=True)
    run.update_model()
    after = scrape(server)
    assert after["arbor_completion_tokens_total",] - before["arbor_completion_tokens_total",] == 24
    assert after["arbor_run_metric", run.job_id, "reward"] == 1.5
    assert (
        after["arbor_run_groups", run.job_id, "trained"] == after["arbor_run_policy_version", run.job_id] == 1
    )
    assert after["arbor_processes", "running", "trainer"] >= 1
    run.cancel()
    assert not any(run.job_id in key for key in scrape(server))


def processes_of(server, job_id):
    return {
        each["name"]: each for each in ok(server.http.get("processes", params={"job_id": job_id}))["data"]
    }


def test_logging_options_that_make_no_sense_only_warn(server, llama):
    options = {"lora": True, "learning_rate": 1e-5, "report_to": False, "logging_steps": "epoch"}
    state = ok(server.grpo("initialize", model=llama, **options))
    assert [warning.split(" has no effect")[0] for warning in state["warnings"]] == [
        "logging_steps",
        "report_to",
    ]
    ok(server.grpo("cancel", job_id=state["job_id"]))


def test_the_servers_log_has_one_line_for_each_event(server, start_run):
    post_group(run := start_run())
    run.terminate()
    lines = server.guard.log.read_text().splitlines()
    assert all(re.match(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d (INFO|WARNING|ERROR) \S", line) for line in lines)
    events = [line.partition(run.job_id)[2].strip(" :") for line in lines if run.job_id in line]
    expected = ["is new", "is ready on", "step 1, reward 1.5, loss", "saved ", "was terminated"]
    assert all(event.startswith(start) for event, start in zip(events, expected, strict=True))

    record = logging.makeLogRecord(
        {"msg": "it died. Its log ends:\nTraceback\n  deep\n\x1b[2JError: why\n====\n"}
    )
    assert _OneLine().format(record) == "it died. Its log ends:  [2JError: why"
