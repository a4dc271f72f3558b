"""What the model causes counts against it, and nothing that users' code does can hang a run."""

import asyncio
import contextlib
import itertools
import signal
import sqlite3
import subprocess
import sys
import threading
import time

import openai
import psutil
import pytest

import arbor
from arbor.client.users_loop import on_users_loop
from tests import tiny
from tests.servers import HELLO, eventually, groups_of, is_gone

ENDLESS = "WITH RECURSIVE c(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM c) SELECT count(*) FROM c"
HANGS = {
    "sleep": "__import__('time').sleep(1e6)",
    "lock": "__import__('threading').Event().wait()",
    "loop": "next(each for each in iter(int, 1) if each)",
    "query": f"__import__('sqlite3').connect(':memory:').execute({ENDLESS!r}).fetchall()",
    "arithmetic": "9 ** 9 ** 9",
    "pattern": "__import__('re').match('(a+)+$', 'a' * 99 + '!')",
}


@pytest.fixture(scope="module")
def server(light_server):
    return light_server


@pytest.fixture
def train(server, llama):
    small = {"steps": 1, "group_size": 4, "groups_per_step": 1, "max_completion_length": 4}
    return lambda *arguments, model=llama, **options: arbor.train(
        model, *arguments, client=server.client, **small | options
    )


def rewards_of(server, result):
    return [sorted(group["rewards"]) for group in groups_of(server, result.job_id)]


@pytest.mark.parametrize(
    ("scores", "options", "failure"),
    [((3, 5), {}, 0), ((-3, -5), {}, -5), ((3, 5), {"failure_score": -9}, -9)],
)
def test_a_rollout_that_overflows_gets_the_lowest_score(server, train, scores, options, failure):
    turn = itertools.count()

    def rollout(task, episode):
        sdk, number = openai.OpenAI(base_url=episode.base_url, api_key="none"), next(turn)
        sdk.chat.completions.create(model="any", messages=HELLO)
        if number >= 2:
            # Some frameworks swallow the error, and then have no answer to score.
            with contextlib.suppress(openai.BadRequestError) if number == 2 else contextlib.nullcontext():
                sdk.chat.completions.create(model="any", messages=HELLO * 50)
            return None
        return scores[number]

    result = train([0], rollout, max_context_length=100, **options)
    assert rewards_of(server, result) == [sorted([*scores, failure, failure])]
    assert (result.failed, result.left_out) == ({"overflowed": 2}, {})


def test_a_model_learns_not_to_overflow_and_every_task_counts_in_its_score(train, tmp_path):
    def rollout(task, episode):
        if episode.sample("Go on?").text == "more":
            episode.sample("long " * 100)
        return 1

    model = tiny.make_scripted_model(tmp_path, [["more", "done"]])
    options = {"steps": 6, "group_size": 16, "max_context_length": 100, "learning_rate": 3e-3}
    result = train([0], rollout, model=model, validation=range(60), **options)
    assert 0.2 < result.scores[0] < 0.75 < 0.85 < result.scores[6]


def test_a_timeout_counts_against_a_model_that_is_still_called_but_not_for_a_tool_that_hangs(
    server, train, monkeypatch
):
    monkeypatch.setattr("arbor.client.rollouts.runner._SLOW_SECONDS", 60)  # No other group takes its place.
    turn, released, stopped = itertools.count(), threading.Event(), threading.Event()

    def rollout(task, episode):
        number = next(turn)
        episode.sample("hi")
        if number == 0:
            released.wait()
        try:
            while number == 1:
                episode.sample("again")
                time.sleep(0.1)
        except arbor.ArborError:
            stopped.set()
        return number

    result = train([0], rollout, rollout_timeout=8)
    released.set()
    assert rewards_of(server, result) == [[0, 2, 3]]
    assert (result.failed, result.left_out) == ({"timed_out": 1}, {"timed_out": 1})
    assert stopped.wait(30), "the agent's thread went on calling the model"


@pytest.mark.parametrize("hang", HANGS)
def test_a_reward_function_that_hangs_loses_only_its_group(train, caplog, hang):
    turn = itertools.count()

    def reward(completions, **_):
        if not next(turn):
            with contextlib.suppress(Exception):
                eval(HANGS[hang])
            time.sleep(1)  # An interrupted query raises an ordinary error.
        return range(len(completions))

    result = train([{"prompt": "hi"}], reward=reward, reward_timeout=0.5)
    assert sum(result.left_out.values()) == 4
    assert "reward took longer than reward_timeout, 0.5 s" in caplog.text


@pytest.mark.parametrize("hang", ["sleep", "query"])
def test_an_async_reward_function_that_blocks_loses_only_its_own_task(train, hang):
    async def reward(completions, hangs, **_):
        if hangs[0]:
            eval(HANGS[hang])
        return [1]

    rows = [{"prompt": "hi", "hangs": number == 0} for number in range(4)]
    result = train(rows, reward=reward, validation=rows, steps=0, reward_timeout=0.5)
    assert (result.scores, result.failed) == ({0: 0.75}, {"timed_out": 1})


def test_a_coroutine_that_has_returned_is_not_lost_to_the_next_one_which_blocks():
    async def blocks(seconds):
        time.sleep(seconds)
        return seconds

    async def three():
        # While the first one blocks, the other two arrive, so the loop runs them back to back.
        first = asyncio.create_task(on_users_loop(blocks(0.3)))
        await asyncio.sleep(0.1)
        quick, slow = (on_users_loop(blocks(seconds), timeout=2) for seconds in (0, 4))
        return await asyncio.gather(first, quick, slow, return_exceptions=True)

    results = asyncio.run(three())
    assert results[:2] == [0.3, 0]
    assert isinstance(results[2], TimeoutError)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_reward_function_that_exits_loses_only_its_group(train, is_async):
    turn = itertools.count()

    def plain(completions, **_):
        return range(len(completions)) if next(turn) else sys.exit()

    async def coroutine(**arguments):
        return plain(**arguments)

    assert train([{"prompt": "hi"}], reward=coroutine if is_async else plain).left_out == {"raised": 4}


def test_an_overflow_that_the_agent_swallows_earns_nothing_from_reward_functions(server, train):
    turn = itertools.count()

    def rollout(task, episode):
        episode.sample("hi")
        with contextlib.suppress(arbor.ArborError):
            episode.sample("long " * 100 * (next(turn) % 2) + "?")

    result = train(
        [0], rollout, reward=lambda completions, **_: [1] * len(completions), max_context_length=100
    )
    assert (rewards_of(server, result), result.failed) == ([[0, 0, 1, 1]], {"overflowed": 2})


def test_failing_before_any_low_score_is_known_does_not_make_a_version_the_best(server, train):
    def rollout(task, episode):
        version = episode.sample("hi").policy_version
        if episode.is_validation and version == 0:
            episode.sample("long " * 100)
        return -1 if episode.is_validation else -1 - next(turn) % 2

    turn = itertools.count()
    result = train([0], rollout, validation=range(2), max_context_length=100)
    assert result.scores == {0: -1, 1: -1}
    assert server.client.get_run(result.job_id).status().best_evaluation["policy_version"] == 1
    assert server.client.sample(result.model, "hi", max_tokens=1)[0].policy_version == 1


def test_a_reward_function_keeps_its_threads_objects_and_its_own_alarm(train):
    database, handler = sqlite3.connect(":memory:"), signal.getsignal(signal.SIGALRM)

    def reward(completions, **_):
        assert signal.getsignal(signal.SIGALRM) is handler
        return [database.execute("SELECT ?", [number]).fetchone()[0] for number in range(len(completions))]

    assert train([{"prompt": "hi"}], reward=reward).left_out == {}


def test_the_timeout_holds_when_training_runs_in_a_thread(train):
    turn, released, results = itertools.count(), threading.Event(), []

    def reward(completions, **_):
        return range(len(completions)) if next(turn) else released.wait()

    thread = threading.Thread(
        target=lambda: results.append(train([{"prompt": "hi"}], reward=reward, reward_timeout=0.5)),
        daemon=True,
    )
    thread.start()
    thread.join(60)
    released.set()
    assert sum(results[0].left_out.values()) == 4


@pytest.mark.parametrize("hang", [HANGS["query"], "sum(range(10**15))"], ids=["query", "uninterruptible"])
def test_ctrl_c_ends_a_script_whatever_its_reward_function_does(server, llama, hang):
    script = f"""
import arbor
def reward(**_):
    print("scoring", flush=True)
    {hang}
client = arbor.Client({server.url!r})
arbor.train({llama!r}, [{{"prompt": "hi"}}], reward=reward, max_completion_length=2, client=client)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            time.sleep(0.5)
            children = psutil.Process(process.pid).children()
            process.send_signal(signal.SIGINT)
            assert process.wait(20) != 0
            eventually(lambda: all(map(is_gone, children)))
        finally:
            process.kill()
            server.client.get_run(server.client.list_runs()[0].job_id).cancel()


@pytest.mark.parametrize("lora", [True, False])
def test_training_goes_on_beside_a_validation_that_hangs_which_still_scores_its_own_version(
    server, train, monkeypatch, lora
):
    monkeypatch.setattr("arbor.client.training.validation._PATIENCE_SECONDS", 0.3, raising=False)
    has_trained, versions = threading.Event(), []

    def rollout(task, episode):
        sample = episode.sample("hi")
        if not episode.is_validation:
            if sample.policy_version == 2:
                has_trained.set()
            return sample.logprobs[0]
        if task == 0 and sample.policy_version == 1:
            assert has_trained.wait(60), "training stood still"
            versions.append(episode.sample("hi").policy_version)
        return float(sample.policy_version == 1)

    result = train([0], rollout, validation=range(4), steps=3, validate_every=1, lora=lora, max_staleness=0)
    assert (versions, result.scores, result.failed) == ([1], {0: 0, 1: 1, 2: 0, 3: 0}, {})
    assert server.client.sample(result.model, "hi", max_tokens=1)[0].policy_version == 1
    assert server.client.get_run(result.job_id).status().checkpoints.keys() == {"best", "final"}


def test_an_agent_that_hides_a_first_prompt_that_is_too_long_is_not_scored(server, llama):
    def rollout(task, episode):
        with pytest.raises(arbor.ArborError, match="too long"):
            episode.sample("0" * 1500)
        return 0

    for measure in (arbor.evaluate, arbor.train):
        with pytest.raises(arbor.ArborError, match="first prompt is too long"):
            measure(llama, ["hi"], rollout, client=server.client)


def test_a_rollout_that_training_gives_up_on_stops_sampling(train):
    numbers, refusals = itertools.count(), []

    def rollout(task, episode):
        number = next(numbers)
        episode.sample("hello")
        try:
            for _ in range(10_000 if number == 0 else 0):
                episode.sample("hello")
        except arbor.ArborError as error:
            refusals.append(str(error))
        return number % 2

    train(list(range(4)), rollout)
    assert "was closed" in eventually(lambda: refusals, seconds=20)[0]
