"""`arbor.evaluate` and `arbor eval`."""

import json
import subprocess
import sys

import openai
import pytest

import arbor
from tests import tiny
from tests.servers import ok, refusal

ROWS = [
    {"prompt": f"question {number}", "answer": answer, "topic": topic}
    for number, (answer, topic) in enumerate([("yes", "maths")] * 12 + [("no", "law")] * 2)
]


@pytest.fixture(scope="module")
def server(light_server):
    return light_server


@pytest.fixture(scope="module")
def says(tmp_path_factory):
    """Models that always say no, always say yes, and say either."""
    replies = {"no": ["no"], "yes": ["yes"], "either": ["yes", "no"]}
    return {
        name: tiny.make_scripted_model(tmp_path_factory.mktemp(name), [each])
        for name, each in replies.items()
    }


@pytest.fixture
def evaluate(server):
    return lambda *arguments, **options: arbor.evaluate(*arguments, client=server.client, **options)


def right(completions, answer, **_):
    return [float(reply == each) for reply, each in zip(completions, answer, strict=True)]


def short(completions, **_):
    return [0.25] * len(completions)


def test_two_models_are_compared_task_by_task(evaluate, says, capsys):
    report = evaluate([says["no"], says["yes"]], ROWS, reward=[right, short], by="topic")
    first, second = report.models
    assert (first.model, first.rewards) == (says["no"], {"right": pytest.approx(2 / 14), "short": 0.25})
    assert second.score == pytest.approx(0.25 + 12 / 14)
    assert second.interval[0] < second.score < second.interval[1]
    assert {name: (part.tasks, part.score) for name, part in second.by.items()} == {
        "law": (2, 0.25),
        "maths": (12, 1.25),
    }
    (difference,) = report.differences
    assert (difference.difference, difference.verdict) == (pytest.approx(10 / 14), "better")
    assert (len(difference.better_tasks), len(difference.worse_tasks)) == (12, 2)
    assert "question 12" in difference.worse_tasks[0]
    assert {name: gain.verdict for name, gain in difference.rewards.items()} == {
        "right": "better",
        "short": "unclear",
    }
    assert "model 2 against model 1: better, +0.714" in str(report)
    assert "14/14" in capsys.readouterr().err
    assert evaluate([says["yes"], says["no"]], ROWS, reward=right).differences[0].verdict == "worse"


def test_several_samples_tell_whether_training_can_work(evaluate, says):
    report = evaluate([says["yes"], says["either"]], ROWS, reward=right, samples=16)
    assert [each.tasks for each in report.models] == [
        {"always": 12, "never": 2, "mixed": 0},
        {"always": 0, "never": 0, "mixed": 14},
    ]
    assert 0.35 < report.models[1].pass_at[1] < 0.65 < report.models[1].pass_at[16] == 1
    assert "model 2 has 14 of those" in str(report)
    assert "the tasks are too hard" in str(evaluate(says["no"], ROWS[:12], reward=right, samples=2))
    assert "the tasks are too easy" in str(evaluate(says["yes"], ROWS[:12], reward=right, samples=2))


def length(completions, **_):
    return [len(each) for each in completions]


def agent(task, episode):
    with openai.OpenAI(base_url=episode.base_url, api_key=episode.api_key) as sdk:
        messages = [{"role": "user", "content": task["prompt"]}]
        replies = [sdk.chat.completions.create(model="any", messages=messages) for _ in range(2)]
    return {str(turn): len(each.choices[0].message.content or "") for turn, each in enumerate(replies)}


@pytest.mark.parametrize("scoring", [{"reward": length}, {"rollout": agent}], ids=["reward", "agent"])
def test_the_same_weights_get_the_same_score_in_evaluation_and_validation(server, evaluate, llama, scoring):
    options = scoring | {"max_completion_length": 6}
    report = evaluate([llama, llama], ROWS, **options)
    first, second = report.models
    assert first.task_scores == second.task_scores
    assert len(set(first.task_scores)) > 3
    assert len(set(first.rewards.values())) == len(first.rewards)
    assert report.differences[0].verdict == "unclear"
    small = {"steps": 1, "group_size": 2, "groups_per_step": 1, "learning_rate": 1e-2}
    result = arbor.train(llama, ROWS, validation=ROWS, client=server.client, **options | small)
    final = server.client.get_run(result.job_id).status().checkpoints["final"]
    assert result.scores == {0: first.score, 1: evaluate(final, ROWS, **options).models[0].score}
    for run in (result.name, result.job_id):
        assert evaluate(run, ROWS, **options).models[0].score == max(result.scores.values())


def test_a_failed_rollout_counts_and_cannot_raise_a_score(evaluate, says):
    def rollout(task, episode):
        episode.sample("hi")
        return [1, 1][task]

    (model,) = evaluate(says["yes"], range(4), rollout).models
    assert (model.score, model.failed) == (0.5, 2)
    assert evaluate(says["yes"], range(4), rollout, failure_score=-1).models[0].score == 0
    with pytest.raises(IndexError):
        evaluate(says["yes"], [2, 3], rollout)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"models": []}, "models is a model's name"),
        ({"samples": 0}, "samples"),
        ({"samples": 2, "temperature": 0}, "greedy sampling"),
        ({"by": "subject"}, "no column 'subject'; the first has 'prompt', 'answer', 'topic'"),
        ({"reward": None}, "give tasks with a rollout or a reward"),
        ({"learning_rate": 1}, "an evaluation's options are"),
        ({"tasks": []}, "no tasks"),
    ],
)
def test_mistakes_are_refused(evaluate, llama, options, message):
    with pytest.raises(arbor.ArborError, match=message):
        evaluate(**{"models": llama, "tasks": ROWS, "reward": right} | options)


def test_a_misspelt_model_is_refused_before_any_is_evaluated(evaluate, llama, tmp_path):
    calls = []
    with pytest.raises(arbor.ArborError, match="missing"):
        evaluate([llama, tmp_path / "missing"], [0], lambda *arguments: calls.append(arguments))
    assert not calls


def test_a_session_serves_until_it_is_closed_and_leaves_no_files(server, llama):
    before = set(server.storage.rglob("samples.db"))
    session = ok(server.http.post("sessions", json={"model": llama}))["id"]
    ok(server.chat(session))
    assert set(server.storage.rglob("samples.db")) > before
    ok(server.http.delete(f"sessions/{session}"))
    assert "the evaluation has ended" in refusal(server.chat(session), 404)
    assert set(server.storage.rglob("samples.db")) <= before


def test_the_command_prints_only_json_and_starts_no_trainer(server_type, says, tmp_path):
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    (tmp_path / "score.py").write_text(
        "def right(completions, answer, **_):\n"
        "    print('scoring')\n"
        "    return [reply == each for reply, each in zip(completions, answer)]\n"
    )
    command = [sys.executable, "-m", "arbor.cli", "eval", says["no"], says["yes"], "--json", "--samples", "2"]
    with server_type(tmp_path / "server") as server:
        command += [
            "--data",
            "rows.jsonl",
            "--reward",
            "score.py:right",
            "--by",
            "topic",
            "--url",
            server.url,
        ]
        report = json.loads(subprocess.check_output(command, cwd=tmp_path))
        assert not server.children("arbor.trainer")
        assert not server.client.list_runs()
    assert report["models"][1]["tasks"] == {"always": 12, "never": 2, "mixed": 0}
    assert report["models"][1].keys() >= {"model", "score", "interval", "rewards", "failed"}
    (difference,) = report["differences"]
    assert (difference["verdict"], len(difference["interval"])) == ("better", 2)
