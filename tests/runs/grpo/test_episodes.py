"""What is trained is the whole of what earned a reward, and nothing else."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import arbor
from arbor.algorithms.symptoms import WINDOW
from tests.servers import HELLO, ok, post_group, refusal

LORA = {"lora": True, "groups_per_step": 1}


def items_of(server, run, receipt):
    return ok(server.http.get(f"runs/{run.job_id}/groups/{receipt.group_id.rpartition(':')[2]}"))["items"]


def turns_of(server, run, receipt):
    """Each rollout's prompts."""
    items = items_of(server, run, receipt)
    return [[call["prompt"].split("\n")[1].partition("<")[0] for call in item["calls"]] for item in items]


def say(run, episode, *texts):
    for text in texts:
        run.sample(text, episode=episode, max_tokens=2)


def warnings_about(run, words):
    return [warning for warning in run.status().warnings if words in warning]


def test_an_episode_that_has_lost_a_call_is_refused_and_its_name_is_then_free(server_type, tmp_path, llama):
    with server_type(tmp_path, {"limits": {"stored_samples": 20}}) as server:
        run = server.client.start_run(llama, **LORA)
        say(run, "long", "1", "2", "3")
        run.sample("other", n=18, max_tokens=1)
        say(run, "long", "4", "5")
        say(run, "short", "6")
        server.kill()
        server.start()
        with pytest.raises(arbor.ArborError, match=r"'long' .* not whole.*limits.stored_samples"):
            run.step(["long", "short"], [1, 0])
        assert run.status().groups["accepted"] == 0

        say(run, "long", "7")
        say(run, "short", "8")
        assert turns_of(server, run, run.step(["long", "short"], [1, 0])) == [["7"], ["8"]]


def test_a_posted_name_begins_afresh_with_its_next_sample(server, start_run):
    run = start_run()
    say(run, "a", "1", "2")
    say(run, "b", "3")
    assert turns_of(server, run, run.step(["a", "b"], [1, 0])) == [["1", "2"], ["3"]]
    say(run, "a", "4")
    say(run, "b", "5", "6")
    assert turns_of(server, run, run.step(["a", "b"], [1, 0])) == [["4"], ["5", "6"]]
    assert run.status().warnings == []

    with pytest.raises(arbor.ArborError, match="an earlier group has trained on"):
        run.step(["a", "b"], [0, 1])


@pytest.mark.parametrize("reward", ["high", None, 1e300])
def test_the_episodes_of_a_refused_group_begin_afresh(server, start_run, reward):
    run = start_run()
    say(run, "a", "1")
    say(run, "b", "2")
    batch = [{"episode": "a", "reward": 1}, {"episode": "b", "reward": reward}]
    refusal(server.grpo("step", job_id=run.job_id, batch=batch), 400)
    say(run, "a", "3")
    assert turns_of(server, run, run.step(["a", "b"], [1, 0])) == [["3"], ["2"]]


def test_a_judge_on_the_base_model_is_not_trained_even_on_a_new_run(server, start_run, llama):
    run = start_run()
    for episode in "ab":
        say(run, episode, "answer")
        server.client.sample(llama, "judge", episode=episode, max_tokens=2)
    assert turns_of(server, run, run.step(["a", "b"], [1, 0])) == [["answer"], ["answer"]]


def test_old_samples_are_named_as_such(server, start_run):
    run = start_run(max_staleness=0)
    for _ in range(2):
        post_group(run)
    samples = run.sample("hello", n=60, max_tokens=6)
    assert samples[0].policy_version == 2
    for number in range(30):
        assert run.step(samples[number::30], [0, 1]).outcome == "queued"
    run.update_model()
    steps = ok(server.http.get(f"runs/{run.job_id}/steps"))["data"]
    assert [step["metrics"]["sample_age"] for step in steps] == [0, 0, *range(30)]
    assert warnings_about(run, "samples are old")
    assert not warnings_about(run, "max_staleness")


def test_rollouts_beyond_max_sample_age_are_left_out_and_the_receipt_says_so(server, start_run):
    run = start_run(max_sample_age=1, max_staleness=0)
    old = run.sample("old", n=5, max_tokens=3)
    say(run, "long-ago", "old")
    post_group(run)
    assert run.step(old[:2], [0, 1]).stale == 0

    say(run, "long-ago", "new")
    mixed = run.step([old[2], "long-ago", *run.sample("new", n=2, max_tokens=3)], [9, 9, 0, 1])
    assert (mixed.outcome, mixed.stale, mixed.exact, "max_sample_age" in mixed.reason) == (
        "queued",
        2,
        2,
        True,
    )
    assert turns_of(server, run, mixed) == [["new"], ["new"]]
    metrics = run.update_model().metrics
    assert (metrics["reward"], metrics["stale_items"], metrics["sample_age"]) == (0.5, 2, 0)

    nothing = run.step(old[3:], [0, 1])
    assert (nothing.outcome, nothing.stale, turns_of(server, run, nothing)) == ("skipped", 2, [])
    assert run.update_model().policy_version == 4


def test_a_sample_is_never_compared_with_itself_or_trained_twice(server, start_run):
    run = start_run()
    reply = ok(server.chat(run.model, n=4))
    bare = [{"sample_ids": [reply["id"]], "reward": number} for number in range(4)]
    assert "ID:INDEX" in refusal(server.grpo("step", job_id=run.job_id, batch=bare), 400)
    first, second = run.sample("hello", n=2, max_tokens=2)
    for group, words in [([first, first], "same rollout"), ([[first, first], second], "names the same")]:
        with pytest.raises(arbor.ArborError, match=words):
            run.step(group, [0, 1])
    assert run.step([first, second], [1, 1]).outcome == "skipped"
    assert run.step([first, second], [0, 1]).outcome == "queued"
    with pytest.raises(arbor.ArborError, match="an earlier group has trained on"):
        run.step([first, second], [0, 1])
    assert run.status().groups["accepted"] == 2


def test_rollouts_that_branch_from_one_turn_get_no_warning(start_run):
    run = start_run()
    (plan,) = run.sample("plan", max_tokens=2)
    for _ in range(2):
        run.step([[plan, each] for each in run.sample("act", n=2, max_tokens=2)], [0, 1])
    assert run.status().warnings == []


@pytest.mark.parametrize("route", ["chat/completions", "responses", "completions"])
def test_a_repeated_request_gets_the_same_reply_and_adds_no_sample(server, start_run, route):
    run = start_run()
    body = {"model": run.model} | {
        "chat/completions": {"messages": HELLO, "max_tokens": 20, "n": 2, "top_logprobs": 2},
        "responses": {"input": "hello", "max_output_tokens": 20},
        "completions": {"prompt": "hello", "n": 2, "logprobs": 2},
    }[route]

    def ask(key, episode="e", **changes):
        headers = {"Idempotency-Key": key, "X-Arbor-Episode": episode}
        reply = ok(server.http.post(route, json=body | changes, headers=headers))
        return {name: reply.get(name) for name in ("id", "choices", "output", "policy_version")}

    with ThreadPoolExecutor(4) as threads:
        first, *repeats = threads.map(ask, ["key"] * 4)
    post_group(run)
    run.update_model()
    assert [*repeats, ask("key")] == [first] * 4
    assert (
        len({first["id"], ask("other", "f")["id"], ask("key", "g")["id"], ask("key", "f", top_k=9)["id"]})
        == 4
    )

    receipt = run.step(["e"], [1])
    assert len(items_of(server, run, receipt)[0]["calls"]) == body.get("n", 1)


def test_a_repeated_stream_gives_the_same_text(server, start_run):
    run = start_run()

    def ask():
        stream = server.openai.chat.completions.create(
            model=run.model,
            messages=HELLO,
            max_tokens=20,
            stream=True,
            extra_headers={"Idempotency-Key": "k"},
        )
        return "".join(chunk.choices[0].delta.content for chunk in stream)

    assert ask() == ask()


def test_a_large_body_is_checked_as_a_small_one_is(server, start_run):
    run = start_run()
    for size in (1, 10**5):
        messages = [{"role": "user", "content": "x" * size}, {"role": "nobody"}]
        assert refusal(server.chat(run.model, messages=messages), 400).startswith(
            "messages.1.role: Input should"
        )
        broken = server.http.post(
            "chat/completions", content="{" + " " * size, headers={"Content-Type": "application/json"}
        )
        assert "not valid JSON" in refusal(broken, 400)
    padded = b'{"job_id": "%s"%s}' % (run.job_id.encode(), b" " * 10**5)
    reply = server.http.post(
        "fine_tuning/grpo/status", content=padded, headers={"Content-Type": "application/json"}
    )
    assert ok(reply)["job_id"] == run.job_id


def test_a_run_whose_rollouts_are_mostly_left_out_says_so(start_run):
    run = start_run(max_sample_age=0)
    samples = run.sample("hello", n=2 * WINDOW, max_tokens=2)
    for pair in zip(samples[::2], samples[1::2], strict=True):
        run.step(pair, [0, 1])
    run.update_model()
    assert warnings_about(run, "most rollouts are older than max_sample_age")
    assert not warnings_about(run, "no signal")


def test_a_key_that_comes_again_after_its_episode_was_posted_is_a_call_of_the_new_one(server, start_run):
    run = start_run()
    for _ in range(2):
        ok(server.chat(run.model, {"Idempotency-Key": "e-1", "X-Arbor-Episode": "e"}))
        say(run, "e", "next")
        assert turns_of(server, run, run.step(["e"], [1])) == [["hello", "next"]]
