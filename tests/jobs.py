"""Fine-tuning jobs through the openai SDK."""

import json

from tests.servers import eventually, ok


def chat(*texts):
    """Turns that begin with the user's."""
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def demonstrations(count, answer="the lazy dog"):
    return [{"messages": chat(f"question {number}", answer)} for number in range(count)]


def preferences(count):
    return [
        {
            "input": {"messages": chat(f"question {number}")},
            "preferred_output": [{"role": "assistant", "content": f"the quick fox {number % 2}"}],
            "non_preferred_output": [{"role": "assistant", "content": "says hello" + " dog" * number}],
        }
        for number in range(count)
    ]


def jsonl(lines):
    return "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)


def upload(server, content):
    content = content if isinstance(content, bytes) else jsonl(content).encode()
    return server.openai.files.create(file=("data.jsonl", content), purpose="fine-tune").id


def submit(server, model, lines, kind="supervised", validation=None, options=None, **hyperparameters):
    return server.openai.fine_tuning.jobs.create(
        model=str(model),
        training_file=upload(server, lines),
        validation_file=validation and upload(server, validation),
        method={"type": kind, kind: {"hyperparameters": hyperparameters}},
        extra_body={"lora": True} | (options or {}),
    )


def finished(server, job, status="succeeded"):
    retrieve = server.openai.fine_tuning.jobs.retrieve
    eventually(lambda: retrieve(job.id).status not in ("queued", "running"), seconds=240)
    job = retrieve(job.id)
    assert job.status == status, job.error
    return job


def steps_of(server, job_id):
    return [step["metrics"] for step in ok(server.http.get(f"runs/{job_id}/steps"))["data"]]


def final_of(server, job):
    return server.client.get_run(job.id).status().checkpoints["final"]
