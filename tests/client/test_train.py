"""`arbor.train` and `arbor train`, on real servers."""

import asyncio
import itertools
import json
import re
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from dataclasses import dataclass, field

import datasets
import openai
import psutil
import pytest
from trl.rewards import get_soft_overlong_punishment, think_format_reward

import arbor
from arbor.client.training.order import TaskOrder
from tests import tiny
from tests.jobs import steps_of
from tests.servers import eventually, frozen, groups_of, is_gone

SMALL = {"steps": 2, "group_size": 4, "groups_per_step": 2, "max_completion_length": 4}


@pytest.fixture(scope="module")
def server(light_server):
    return light_server


@pytest.fixture
def train(server, llama):
    return lambda *arguments, model=llama, **options: arbor.train(
        model, *arguments, client=server.client, **SMALL | options
    )


def noise(task, episode):
    """A reward that differs from rollout to rollout."""
    return episode.sample(f"task {task}").logprobs[0]


def tasks_trained(server, job_id):
    prompts = (group["items"][0]["calls"][0]["prompt"] for group in groups_of(server, job_id))
    return [int(prompt.partition("task ")[2].partition("<")[0]) for prompt in prompts]


def test_an_agent_learns_and_is_validated_on_one_version_at_a_time(server, train, tmp_path, capsys):
    model, versions = tiny.make_scripted_model(tmp_path, [["yes", "no", "maybe", "never"]]), []

    async def rollout(task, episode):
        async with openai.AsyncOpenAI(base_url=episode.base_url, api_key=episode.api_key) as sdk:
            task["messages"].append({"role": "user", "content": "Well?"})
            reply = await sdk.chat.completions.create(model="gpt-5", messages=task["messages"])
        assert len(task["messages"]) == 1
        versions.extend([reply.policy_version] * episode.is_validation)
        return {"right": reply.choices[0].message.content == "yes", "calls": 1}

    tasks = [{"messages": []}] * 40
    options = {"steps": 7, "validate_every": 3, "group_size": 8, "learning_rate": 2e-3, "max_staleness": 1}
    result = train(tasks, rollout, model=model, validation=tasks, reward_weights={"calls": 0}, **options)
    assert versions == [version for version in (0, 3, 6, 7) for _ in tasks]
    assert result.scores[0] < 0.55 < 0.8 < result.scores[7]
    run = server.client.get_run(result.job_id)
    assert {version: each["score"] for version, each in run.evaluations().items()} == result.scores
    assert run.evaluations()[7] == {
        "score": result.scores[7],
        "reward/right": result.scores[7],
        "reward/calls": 1,
        "failed": 0,
    }
    assert (run.status().state, run.status().step, result.left_out) == ("succeeded", 7, {})
    assert server.client.sample(result.model, "Well?", temperature=0)[0].text == "yes"
    assert re.search(r"7/7 .*reward=.*validation=", capsys.readouterr().err)


def test_the_best_checkpoint_is_the_result_even_after_going_on(server, train):
    def best_at_one(task, episode):
        sample = episode.sample("hi")
        return -abs(sample.policy_version - 1) if episode.is_validation else sample.logprobs[0]

    options = {"validation": [0], "validate_every": 1, "name": "best at one"}
    first, second, again = (train([0], best_at_one, steps=steps, **options) for steps in (2, 3, 3))
    assert (first.job_id, first.model, second) == (second.job_id, second.model, again)
    assert second.scores == {0: -1, 1: 0, 2: -1, 3: -2}
    assert server.client.sample(second.model, "hi", max_tokens=1)[0].policy_version == 1


def test_failing_at_validation_does_not_make_a_version_the_best(server, train):
    def rollout(task, episode):
        sample = episode.sample("hi")
        if not episode.is_validation:
            return sample.logprobs[0]
        return task < 3 if sample.policy_version else [1][task]

    result = train([0], rollout, validation=range(4), steps=1, name="survivor")
    assert (result.scores, result.failed) == ({0: 0.25, 1: 0.75}, {"raised": 3})
    assert server.client.sample(result.model, "hi", max_tokens=1)[0].policy_version == 1
    # Scores on other tasks say nothing of these.
    result = train([0], rollout, validation=[3], steps=2, name="survivor")
    assert (result.scores, result.verdict) == ({1: 0, 2: 0}, "unclear")
    assert "step 0 could not be validated: IndexError" in result.summary
    assert server.client.sample(result.model, "hi", max_tokens=1)[0].policy_version == 2
    assert train([0], rollout, validation=[3], steps=3, name="survivor").scores == {1: 0, 2: 0, 3: 0}


@dataclass
class DeclaredTask:
    answer: int
    check: object = field(default_factory=lambda: lambda: None)


class PlainTask:
    def __init__(self, answer):
        self.answer, self.check = answer, object()


@pytest.mark.parametrize("kind", [DeclaredTask, PlainTask])
def test_validation_tasks_that_are_objects_are_told_apart_by_what_they_hold(train, kind):
    def rollout(task, episode):
        return task.answer if episode.is_validation else noise(task, episode)

    tasks = [kind(5), kind(5), kind(3)]
    scores = [
        train([0], rollout, validation=[task], steps=steps, name=kind.__name__).scores
        for steps, task in enumerate(tasks, 1)
    ]
    assert scores == [{0: 5, 1: 5}, {0: 5, 1: 5, 2: 5}, {2: 3, 3: 3}]


def test_waiting_for_a_reward_function_is_no_timeout_and_requests_take_generation_kwargs(train):
    def slow(completion_ids, **kwargs):
        time.sleep(0.05)
        return list(map(len, completion_ids))

    rows, sampling = [{"prompt": "hi"}] * 4, {"max_tokens": 2, "ignore_eos": True}
    result = train(
        rows, reward=slow, validation=rows, steps=0, rollout_timeout=0.01, generation_kwargs=sampling
    )
    assert (result.scores, result.left_out) == ({0: 2}, {})


def test_ctrl_c_does_not_wait_for_an_agents_threads(server, llama):
    script = f"""
import asyncio, os, signal, threading, arbor
def stuck():
    os.kill(os.getpid(), signal.SIGINT)
    threading.Event().wait()
async def rollout(task, episode):
    await asyncio.to_thread(stuck)
arbor.train({llama!r}, [0], rollout, concurrency=1, client=arbor.Client({server.url!r}))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert done.stderr.endswith("KeyboardInterrupt\n")
    assert server.client.get_run(server.client.list_runs()[0].job_id).cancel().step == 0


@pytest.mark.parametrize("staleness", [0, 1])
def test_rollouts_go_on_while_the_trainer_works_within_max_staleness(server, llama, staleness):
    finished, result = [], []

    def rollout(task, episode):
        began.set()
        trainer_is_frozen.wait()
        finished.append(score := noise(task, episode))
        return score

    def train():
        options = SMALL | {"steps": 4, "max_staleness": staleness}
        result.append(arbor.train(llama, range(99), rollout, client=server.client, **options))

    began, trainer_is_frozen = threading.Event(), threading.Event()
    (thread := threading.Thread(target=train, daemon=True)).start()
    began.wait()
    with frozen(*server.children("arbor.trainer")):
        trainer_is_frozen.set()
        eventually(lambda: server.client.list_runs()[0].step == staleness + 1)
        assert len(finished) == 8 * (staleness + 1)
    thread.join()
    ages = [step["sample_age"] for step in steps_of(server, result[0].job_id)]
    assert (len(ages), max(ages)) == (4, staleness)


def test_a_rollout_that_hangs_holds_up_no_step(train):
    first, released = iter([True]), threading.Event()

    def rollout(task, episode):
        if next(first, False):
            released.wait()
        return noise(task, episode)

    try:
        assert train(range(9), rollout, groups_per_step=1, rollout_timeout=None).left_out == {}
    finally:
        released.set()


def test_failed_rollouts_are_left_out_and_counted_and_their_group_trains(server, train, caplog):
    turn = itertools.count()

    async def rollout(task, episode):
        match next(turn):
            case 0:
                raise KeyError("the agent's own bug")
            case 1:
                return None
            case 2:
                await asyncio.Event().wait()
            case 3:
                return 1  # Without a call.
            case 4:
                return "1"
            case 5:
                raise asyncio.CancelledError
        return await asyncio.to_thread(noise, task, episode)

    result = train([0], rollout, steps=1, groups_per_step=1, group_size=9, rollout_timeout=1.9)
    assert result.left_out == {"raised": 3, "unscored": 1, "timed_out": 1, "made_no_call": 1}
    (step,) = steps_of(server, result.job_id)
    assert (step["items"], step["client/left_out"], step["grad_norm"] > 0) == (3, 5, True)
    assert 'raise KeyError("the agent\'s own bug")' in caplog.text


def broken(task, episode):
    return 1 / 0


@pytest.mark.parametrize(
    ("rollout", "validation", "error", "words"),
    [
        (broken, None, ZeroDivisionError, "division"),
        (broken, [0], ZeroDivisionError, "division"),
        (lambda task, episode: next(iter([])), None, RuntimeError, "StopIteration"),
        (lambda task, episode: None, None, ValueError, "`return`"),
        (lambda task, episode: 1, None, arbor.ArborError, "episode.base_url"),
        ("echo my agent failed >&2; exit 3", None, arbor.ArborError, "status 3:\nmy agent failed"),
        ("echo 1; echo done", None, arbor.ArborError, "last line.*'done'"),
    ],
)
def test_if_every_rollout_fails_the_user_gets_their_own_error(
    server, train, rollout, validation, error, words
):
    with pytest.raises(error, match=words) as raised:
        train([0, 1], rollout, validation=validation, name="mended later", steps=1000)
    assert (raised.traceback[-1].name == "broken") == (rollout is broken)
    state = server.client.list_runs()[0]
    assert (state.state, type(raised.value).__name__ in state.end_reason) == ("interrupted", True)


def test_groups_without_signal_are_replaced_up_to_a_cap(server, train):
    result = train(range(12), lambda task, episode: noise(task, episode) * (task % 2), steps=3)
    assert [step["groups"] - step["skipped_groups"] for step in steps_of(server, result.job_id)] == [2, 2, 2]
    result = train(range(12), lambda task, episode: noise(task, episode) * 0)
    assert [step["skipped_groups"] for step in steps_of(server, result.job_id)] == [6, 6]


def test_an_order_goes_on_with_what_was_under_way():
    order = TaskOrder(10, seed=3, progress={})
    positions = [order.take() for _ in range(4)]
    for position in positions[::2]:
        order.finish(position, [0, 1])
    again = TaskOrder(10, seed=3, progress=json.loads(json.dumps(order.progress())))
    tasks = [order.task_at(position) for position in positions[::2]]
    assert sorted(tasks + [again.task_at(again.take()) for _ in range(8)]) == list(range(10))


def test_tasks_that_are_always_solved_or_always_fail_come_up_less_often():
    order, seen = TaskOrder(4, seed=0, progress={}), Counter()
    for _ in range(200):
        task = order.task_at(position := order.take())
        order.finish(position, [[1, 1], [0, 1], [0, 0], []][task])
        seen[task] += 1
    assert 0 < seen[0] < seen[1] / 5
    assert 0 < seen[3] < seen[1] / 5
    assert seen[1] == pytest.approx(seen[2], abs=1)


@pytest.mark.parametrize("conversational", [True, False])
def test_reward_functions_are_called_as_trl_calls_them(server, train, conversational):
    prompt = [{"role": "user", "content": "task 1"}] if conversational else "task 1"
    rows, calls = datasets.Dataset.from_list([{"prompt": prompt, "answer": "007"}]), []

    def uses_signals(prompts, completions, answer, trainer_state, log_metric, **kwargs):
        signal.signal(
            signal.SIGUSR1, signal.getsignal(signal.SIGUSR1)
        )  # As math_verify does, for its timeouts.
        texts = [each[0]["content"] for each in completions] if conversational else completions
        calls.append((prompts, answer, trainer_state.global_step, {type(text) for text in texts}))
        log_metric("seen", len(texts))
        return [None, *range(1, len(texts))]

    async def constant(completion_ids, **kwargs):
        return [1.0] * len(completion_ids)

    functions = [uses_signals, constant, get_soft_overlong_punishment(4, 2)]
    functions += [think_format_reward] * conversational
    result = train(rows, reward=functions, reward_weights=[2, 10, 1, 1][: len(functions)], groups_per_step=1)
    assert calls == [([prompt] * 4, ["007"] * 4, step, {str}) for step in (0, 1)]
    for index, rollout in enumerate(groups_of(server, result.job_id)[0]["items"]):
        overlong = min(0, (2 - rollout["calls"][0]["completion_tokens"]) / 2)
        assert rollout["reward"] == 2 * index + 10 + overlong
    step = steps_of(server, result.job_id)[0]
    assert (step["client/reward/uses_signals"], step["client/seen"]) == (2, 4)


@pytest.mark.parametrize(
    ("arguments", "options", "named"),
    [
        ([[0]], {}, "a rollout, a reward, or a teacher or a hint"),
        ([[{"prompt": "x"}]], {"hint": "y", "teacher_weight": 0}, "whose teacher_weight is not 0"),
        ([None, noise], {"env": "reasoning-gym:chain_sum"}, "or give only env"),
        ([[{"prompt": "x"}]], {"hint": "y", "validation": [{"prompt": "x"}]}, "validation needs a score"),
        ([[0], noise], {"hint": ["y"]}, "hint is a text"),
        ([[], noise], {}, "no tasks|empty"),
        ([[{"question": "x"}]], {"reward": len}, "\"prompt\".*Row 1 has 'question'"),
        ([[0], noise], {"group_size": 1}, "group_size"),
        ([[0], noise], {"rollout_timeout": "60"}, "rollout_timeout"),
        ([[0], noise], {"generation_kwargs": {"n": 1}}, "generation_kwargs"),
        ([[0], noise], {"lerning_rate": 1}, "lerning_rate: .*did you mean learning_rate"),
        ([[0], noise], {"validate_evry": 1}, "validate_evry: .*did you mean validate_every"),
        ([[0], noise], {"lora_config": {"lora_alfa": 1}}, "lora_alfa: .*did you mean lora_alpha"),
        ([[0], noise], {"group_size": 5000}, "group_size may be 4096 at most"),
        ([[0], noise], {"chat_template": "missing.jinja"}, "missing.jinja"),
        ([[0], lambda task: 1], {}, "a task and an episode"),
    ],
)
def test_mistakes_are_named_before_a_run_starts(server, train, arguments, options, named):
    before = len(server.client.list_runs())
    with pytest.raises(arbor.ArborError, match=named):
        train(*arguments, **options)
    assert len(server.client.list_runs()) == before


AGENT = """
import json, os, sys, time, urllib.request
task = json.load(sys.stdin)
body = {"model": "gpt-5", "messages": [{"role": "user", "content": f"task {task['n']}"}], "logprobs": True}
url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
reply = json.load(urllib.request.urlopen(request))
while reply["policy_version"] == 1 and os.path.exists("hold"):
    open(f"waiting-{os.getpid()}", "w").close()
    time.sleep(0.1)
print("a log line")
print(reply["choices"][0]["logprobs"]["content"][0]["logprob"])
"""


@pytest.fixture
def command(llama, tmp_path):
    """`arbor train` with an agent that waits in the second step for as long as the file `hold` exists."""
    (tmp_path / "agent.py").write_text(AGENT)
    (tmp_path / "tasks.csv").write_text("n;note\r\n" + "".join(f"{n};$(exit 1)\r\n" for n in range(99)))
    (tmp_path / "hold").touch()
    words = [
        sys.executable,
        "-m",
        "arbor.cli",
        "train",
        "--model",
        llama,
        "--data",
        "tasks.csv",
        "--steps",
        "3",
    ]
    words += ["--agent", f"{sys.executable} -S agent.py", "--name", tmp_path.name]
    words += [
        f"-o{key}={value}"
        for key, value in (SMALL | {"group_size": 2, "max_replaced_groups": 0}).items()
        if key != "steps"
    ]
    started = []

    def start(*more):
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        started.append(subprocess.Popen([*words, *more], cwd=tmp_path, **output))
        return started[-1]

    yield start
    (tmp_path / "hold").unlink(missing_ok=True)
    for process in started:
        process.kill()


def waiting_agents(folder):
    eventually(lambda: len(list(folder.glob("waiting-*"))) >= 4, seconds=180)
    return [psutil.Process(int(file.name.partition("-")[2])) for file in folder.glob("waiting-*")]


def finish(process):
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 0, output
    return output.partition("Run: ")[2].split()[0]


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_script_goes_on_in_the_same_run_with_each_task_once(server, command, tmp_path, how):
    process = command("--url", server.url)
    agents, job_id = waiting_agents(tmp_path), server.client.list_runs()[0].job_id
    process.send_signal(how)
    output = process.communicate(timeout=30)[0]
    if how != signal.SIGKILL:
        assert f"again with the name {tmp_path.name!r}" in output
        assert "Traceback" not in output
        eventually(lambda: all(map(is_gone, agents)))
    (tmp_path / "hold").unlink()
    assert finish(command("--url", server.url)) == job_id
    assert len(trained := tasks_trained(server, job_id)) == len(set(trained)) == 6


@pytest.mark.faults
def test_the_loop_outlives_a_restart_of_the_server(server_type, command, tmp_path):
    with server_type(tmp_path / "server") as server:
        process = command("--url", server.url)
        waiting_agents(tmp_path)
        server.kill()
        (tmp_path / "hold").unlink()
        server.start()
        trained = tasks_trained(server, finish(process))
        assert len(trained) == len(set(trained)) == 6


@pytest.mark.faults
def test_a_server_of_its_own_ends_with_ctrl_c_and_is_taken_up_at_once(command, tmp_path):
    process = command("--storage", "storage")
    waiting_agents(tmp_path)
    descendants = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal.SIGINT)
    process.wait(30)
    (tmp_path / "hold").unlink()
    job_id = finish(command("--storage", "storage"))
    assert [folder.name for folder in (tmp_path / "storage" / "runs").iterdir()] == [job_id]
    assert all(map(is_gone, descendants))
