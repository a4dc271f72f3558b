"""Files and fine-tuning jobs, through the unchanged openai SDK."""

import math
from pathlib import Path

import openai
import pytest

from tests.jobs import chat, demonstrations, final_of, finished, jsonl, preferences, steps_of, submit, upload
from tests.servers import eventually, frozen, greedy_reply, ok, post_group, refusal, text_item

FAST = {"learning_rate": 3e-3}


@pytest.fixture(scope="module")
def taught(server, llama):
    lines = [*demonstrations(9), {"messages": chat("hello", "the lazy dog")}]
    job = submit(server, llama, lines, validation=demonstrations(3), options=FAST, n_epochs=12, batch_size=4)
    assert (job.status, job.fine_tuned_model) == ("queued", None)
    return finished(server, job)


def test_files_are_kept_as_they_came_listed_and_deleted(server):
    files, content = server.openai.files, jsonl(demonstrations(2)).replace("\n", "\r\n").encode("utf-8-sig")
    first = files.create(file=("../données.jsonl", content), purpose="fine-tune")
    second = upload(server, preferences(1))
    assert (first.filename, first.bytes) == ("../données.jsonl", len(content))
    assert files.wait_for_processing(first.id) == first
    assert files.content(first.id).content == content
    assert [file.id for file in files.list(limit=1)][:2] == [second, first.id]
    assert [file.id for file in files.list(order="asc")][-2:] == [first.id, second]
    assert files.delete(first.id).deleted
    assert not (server.storage / "files" / first.id).exists()
    with pytest.raises(openai.NotFoundError):
        files.retrieve(first.id)

    with pytest.raises(openai.BadRequestError, match=r"data\.jsonl, line 3: it is not valid JSON"):
        upload(server, content + b"{")
    with pytest.raises(openai.BadRequestError, match="purpose"):
        files.create(file=("data.jsonl", content), purpose="batch")
    assert "file" in refusal(server.http.post("files", json={"file": "text"}), 400)
    assert files.list().data[0].id == second
    upload(server, content)
    for file in files.list(limit=1):
        files.delete(file.id)
    assert files.list().data == []


def test_the_result_is_sampled_at_once_and_starts_a_grpo_run(server, llama, taught, start_run):
    assert greedy_reply(server, llama)[0] != "the lazy dog"
    reply = greedy_reply(server, taught.fine_tuned_model)
    assert reply[0] == "the lazy dog"
    assert taught.fine_tuned_model in [model.id for model in server.openai.models.list()]

    run = start_run(model=taught.fine_tuned_model, warmup_steps=4, beta=0.1)
    assert greedy_reply(server, run.model) == (reply[0], pytest.approx(reply[1], abs=1e-5))
    post_group(run)
    # The schedule is the new run's own, and the penalty is towards what the job taught.
    metrics = run.update_model().metrics
    assert (metrics["learning_rate"], metrics["kl"]) == (0, pytest.approx(0, abs=1e-8))


def test_hyperparameters_decide_the_steps(server, taught):
    steps = steps_of(server, taught.id)
    assert [step["items"] for step in steps] == [4, 4, 2] * 12
    assert [step["learning_rate"] for step in steps] == pytest.approx(
        [3e-3 * (1 - n / 36) for n in range(36)]
    )
    assert ["validation_loss" in step for step in steps] == [False, False, True] * 12
    assert taught.trained_tokens == sum(step["completion_tokens"] for step in steps)
    assert taught.method.supervised.hyperparameters.batch_size == taught.hyperparameters.batch_size == 4
    assert taught.finished_at >= taught.created_at
    assert not list((server.storage / "runs" / taught.id / "data").iterdir())
    processes = ok(server.http.get("processes", params={"job_id": taught.id}))["data"]
    assert "Save failed" not in str(processes)


def test_events_and_checkpoints_come_newest_first_a_page_at_a_time(server, taught):
    jobs = server.openai.fine_tuning.jobs
    end, *steps, created = jobs.list_events(taught.id, limit=5)
    assert "succeeded" in end.message
    assert "10 examples, 36 steps" in created.message
    assert [event.data["step"] for event in steps] == list(range(36, 0, -1))
    checkpoints = list(jobs.checkpoints.list(taught.id, limit=3))
    assert [each.step_number for each in checkpoints] == [36, 33, 30, 27]
    assert checkpoints[1].metrics.full_valid_loss == steps[3].data["validation_loss"]
    assert greedy_reply(server, checkpoints[1].fine_tuned_model_checkpoint)[0] == "the lazy dog"
    assert "not in this list" in refusal(server.http.get(f"fine_tuning/jobs/{taught.id}/events?after=x"), 400)


def test_the_older_body_metadata_and_paging(server, llama, taught):
    jobs, file = server.openai.fine_tuning.jobs, upload(server, demonstrations(2))
    job = jobs.create(
        model=llama,
        training_file=file,
        hyperparameters={"n_epochs": 1, "batch_size": "auto", "learning_rate_multiplier": 2},
        suffix="my tag",
        seed=7,
        metadata={"team": "a"},
        extra_body={"lora": True},
    )
    server.openai.files.delete(file)
    assert (finished(server, job).seed, job.hyperparameters.batch_size) == (7, 8)
    assert job.id.startswith("ftjob-my-tag-")
    assert [step["learning_rate"] for step in steps_of(server, job.id)] == [pytest.approx(2 * 1.5e-3)]
    listed = [each.id for each in jobs.list(limit=1)]
    assert (listed[0], listed.count(taught.id)) == (job.id, 1)
    assert [each.id for each in jobs.list(metadata={"team": "a"})] == [job.id]


def test_dpo_after_a_job_has_that_job_as_its_reference(server, taught):
    job = finished(
        server, submit(server, taught.id, preferences(4), "dpo", preferences(6), {"learning_rate": 1e-3})
    )
    first, *_, last = steps_of(server, job.id)
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert (last["validation_accuracy"], job.method.dpo.hyperparameters.beta) == (1, 0.1)
    assert {"adapter_model.safetensors", "tokenizer.json"} <= {
        f.name for f in Path(final_of(server, job)).iterdir()
    }


def test_a_job_that_diverges_fails(server, llama):
    job = submit(server, llama, demonstrations(2), options={"learning_rate": 1e30}, n_epochs=9)
    assert "lower the learning rate" in finished(server, job, "failed").error.message
    end, step = server.openai.fine_tuning.jobs.list_events(job.id, limit=2).data
    assert (end.level, "its update was skipped" in step.message) == ("error", True)


def test_a_job_can_only_be_watched_or_cancelled(server, llama, taught):
    job = submit(server, llama, demonstrations(2), options={"save_steps": 10_000}, n_epochs=5000)
    eventually(lambda: steps_of(server, job.id))
    with frozen(*server.children("arbor.trainer")):
        assert server.openai.fine_tuning.jobs.retrieve(job.id).status == "running"
        assert "has not succeeded" in refusal(server.chat(job.id), 404)
        assert "fine-tuning job" in refusal(server.grpo("terminate", job_id=job.id), 400)
        assert "fine-tuning job" in refusal(
            server.grpo("step", job_id=job.id, batch=[text_item("a", 1)]), 400
        )
        assert job.id not in server.grpo("status").text
    for _ in range(2):
        assert server.openai.fine_tuning.jobs.cancel(job.id).status == "cancelled"
    assert "has not succeeded" in refusal(server.chat(job.id), 404)
    with pytest.raises(openai.ConflictError, match="succeeded"):
        server.openai.fine_tuning.jobs.cancel(taught.id)


@pytest.mark.parametrize(
    ("changes", "status", "cause"),
    [
        ({"method": {"type": "dpo"}}, 400, "line 1: it is an example for the method supervised"),
        ({"method": {"type": "reinforcement"}}, 400, "method.type"),
        ({"method": {"type": "supervised", "dpo": {}}}, 400, "but dpo is given"),
        ({"hyperparameters": {"n_epochs": 0}}, 400, "hyperparameters.n_epochs"),
        ({"hyperparameters": {"beta": 0.1}}, 400, "hyperparameters.beta: unknown key"),
        ({"hyperparameters": {"n_epochs": 10**8}}, 400, "may take 10,000,000"),
        ({"epsilon": 0.1}, 400, "epsilon: not an option of a fine-tuning job"),
        ({"max_context_length": 64}, 400, "data.jsonl, line 2: a reply has"),
        ({"validation_file": "file-0"}, 404, "there is no file"),
        ({"model": "/no/model"}, 404, "/no/model"),
    ],
)
def test_a_bad_job_is_refused_and_leaves_nothing(server, llama, changes, status, cause):
    file = upload(server, [*demonstrations(1), *demonstrations(1, "fox " * 100)])
    newest = server.client.list_runs()[0].job_id
    body = {"model": llama, "training_file": file, "lora": True} | changes
    assert cause in refusal(server.http.post("fine_tuning/jobs", json=body), status)
    assert server.client.list_runs()[0].job_id == newest
