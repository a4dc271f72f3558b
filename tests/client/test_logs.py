import json
import subprocess
import sys
from statistics import fmean

import pandas
import pytest

import arbor
from arbor import ArborError
from arbor.api.fine_tuning.logs import logged_line
from arbor.client.tasks.logs import read_logs
from tests import tiny
from tests.jobs import jsonl
from tests.servers import HELLO, groups_of, ok

WEATHER = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}
CALL = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Rome"}'}}


@pytest.fixture(scope="module")
def server(light_server):
    return light_server


def chat(reply, **more):
    return {"messages": [*HELLO, {"role": "assistant", "content": reply}], **more}


def saved(folder, lines, name="log.jsonl"):
    (folder / name).write_text(jsonl(lines))
    return folder / name


def lines_in(file):
    return list(map(json.loads, file.read_text().splitlines()))


def test_thumbs_teach_a_rare_reply_and_validation_says_so(server, tmp_path):
    words = ["Yes", "No", "Maybe", "Later"]
    model = tiny.make_scripted_model(tmp_path / "model", [words])
    logs = [chat(word, label=word == "Yes") for word in words * 12]

    def says_yes(completions, **_):
        return [reply["content"] == "Yes" for (reply,) in completions]

    arguments = {"validation": [{"prompt": HELLO}] * 40, "reward": says_yes, "learning_rate": 3e-3}
    result = arbor.train(model, logs=logs, name="thumbs", client=server.client, **arguments)
    assert (result.verdict, list(result.scores)) == ("better", [0, 6])
    assert fmean(each.text == "Yes" for each in server.client.sample(result.model, HELLO, n=50)) > 0.8
    arbor.train(model, logs=logs, name="thumbs", steps=9, client=server.client, **arguments)
    # Each pass has every conversation once, also across a resumption.
    rewards = [reward for group in groups_of(server, result.job_id) for reward in group["rewards"]]
    assert [sum(rewards[start : start + 48]) for start in (0, 48, 96)] == [12] * 3
    assert server.client.get_run(result.job_id).status().warnings == []


def test_every_reply_of_a_conversation_is_trained_and_exported_as_it_was(server, tmp_path):
    model = tiny.make_scripted_model(tmp_path / "model", [["Hi"]], tokenizer=tiny.tokenizer_for("qwen2_5"))
    greeting = {"role": "assistant", "content": "Welcome!"}
    with_tools = [
        *HELLO,
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": "sunny", "tool_call_id": "c1"},
        {"role": "assistant", "content": "It is sunny."},
    ]
    logs = [
        {"messages": with_tools, "tools": [WEATHER], "reward": 5, "finish_reason": "stop"},
        {"messages": [greeting, *chat("Go aw")["messages"]], "reward": 1, "finish_reason": "length"},
        {"prompt": "2 + 2 =", "completion": " 4", "reward": 3, "finish_reason": "stop"},
        chat("", reward=2, finish_reason="stop"),
    ]
    flags = ["--model", model, "--logs", str(saved(tmp_path, logs)), "--steps", "1", "--url", server.url]
    done = subprocess.run(
        [sys.executable, "-m", "arbor.cli", "train", *flags], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    job_id = done.stdout.split()[1]
    (group,) = groups_of(server, job_id)
    by_reward = {item["reward"]: [call["completion"] for call in item["calls"]] for item in group["items"]}
    assert by_reward == {
        5: [
            '<tool_call>\n{"name": "weather", "arguments": {"city": "Rome"}}\n</tool_call><|im_end|>',
            "It is sunny.<|im_end|>",
        ],
        1: ["Go aw"],
        2: ["<|im_end|>"],
        3: [" 4</s>"],
    }

    run, file = server.client.get_run(job_id), tmp_path / "exported.jsonl"
    assert run.export_rollouts(file) == 4
    greeting["weight"] = 0
    exported = {line["reward"]: line for line in lines_in(file)}
    assert [{key: exported[line["reward"]][key] for key in line} for line in logs] == logs
    with pytest.raises(ArborError, match="File exists"):
        run.export_rollouts(file)


def test_an_agents_separate_conversations_are_exported_as_lines_of_their_own(server_type, llama, tmp_path):
    def export(file):
        flags = ["--rollouts", "agent", str(tmp_path / file), "--storage", str(server.storage)]
        subprocess.run([sys.executable, "-m", "arbor.cli", "export", *flags], check=True)
        return lines_in(tmp_path / file)

    model = tiny.make_scripted_model(tmp_path / "model", [["Yes", "No"]])
    with server_type(tmp_path) as server, server.client.start_run(model, name="agent", lora=True) as run:
        (first,) = run.sample(HELLO, episode="game")
        run.sample("aside", episode="game")
        run.sample([*HELLO, first.message, {"role": "user", "content": "again"}], episode="game")
        run.step(["game", run.sample("alone")], [{"right": 1}, 0])
        lines = export("live.jsonl")
    assert export("stored.jsonl") == lines
    assert [(len(line["messages"]), line["reward"], line["rollout"]) for line in lines] == [
        (2, 1, 0),
        (4, 1, 0),
        (2, 0, 1),
    ]
    assert lines[0]["named_rewards"] == {"right": 1}
    assert "weight" not in str(lines)


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (chat("a"), 'must have a "reward" or a "label"; its keys are messages'),
        (chat("a", label=None, rating=5), "its keys are messages, rating"),
        (chat("a", label="false"), 'label must be true or false, not "false"'),
        (chat("a", label=-1), "label must be true or false"),
        (chat("a", reward="0.5"), "reward must be a number"),
        (chat("a", reward=float("nan")), "reward must be a number"),
        (chat("a", reward=0.5, label=True), "both a reward and a label"),
        ({"messages": HELLO, "label": True}, "no assistant's message"),
        ({"messages": [*HELLO, {"role": "assistant", "content": "a", "thumb": 1}], "label": True}, "thumb"),
        (chat("a", response="b", label=True), '"response" is another'),
        ({"text": "hello there", "label": True}, "which part is the reply"),
        ({"messages": "hello", "label": True}, "list of messages"),
        (chat("a" * 20_000, label=True), "leaves room for"),
    ],
)
def test_a_bad_line_is_refused_by_its_number_before_anything_is_trained(
    server, llama, tmp_path, line, problem
):
    file = saved(tmp_path, [chat("fine", label=number % 2) for number in range(40)] + [line])
    before = {state.job_id for state in server.client.list_runs()}
    with pytest.raises(ArborError, match=f"log.jsonl, line 41: .*{problem}"):
        arbor.train(llama, logs=file, client=server.client)
    assert not any(each.step for each in server.client.list_runs() if each.job_id not in before)


def test_logs_go_with_neither_tasks_nor_an_unused_reward_and_must_differ(llama):
    logs = [chat("a", label=True), chat("b", label=False)]
    for arguments, problem in [
        ({"tasks": ["a"]}, "take the place of"),
        ({"reward": len}, "for validation tasks"),
        ({"learning_rate": "auto"}, "needs tasks"),
        ({"logs": logs[:1] * 2}, "rated alike"),
    ]:
        with pytest.raises(ArborError, match=problem):
            arbor.train(llama, **{"logs": logs} | arguments)


def test_ratings_mean_the_same_on_any_scale_and_in_any_container(tmp_path):
    def advantages(source):
        return [round(each.advantage, 6) for each in read_logs(source)]

    thumbs = [chat("a", label=True), chat("b", label=False), chat("c", label=True)]
    stars = [chat("a", reward=105), chat("b", reward=101), chat("c", reward=105)]
    mixed = [chat("a", reward=5), chat("b", label=False), chat("c", label=True)]
    (tmp_path / "array.json").write_text(json.dumps(thumbs, indent=2), "utf-16")
    pandas.DataFrame(mixed).to_json(tmp_path / "padded.log", orient="records", lines=True)
    frame = pandas.DataFrame(stars).assign(at=pandas.Timestamp(0))
    for source in (stars, mixed, tmp_path / "array.json", tmp_path / "padded.log", frame):
        assert advantages(source) == advantages(thumbs)


def test_a_named_run_goes_on_with_a_new_log_from_its_start(server, llama):
    def train(word, **more):
        logs = [chat(f"{word} {number}", reward=number) for number in range(6)]
        return arbor.train(llama, logs=logs, name="nightly", group_size=4, client=server.client, **more)

    results = [train("first"), train("first"), train("second")]
    assert all("has trained 3 step(s)" in result.summary for result in results)
    rewards = [reward for group in groups_of(server, results[0].job_id)[3:] for reward in group["rewards"]]
    assert sorted(rewards[:6]) == sorted(rewards[6:]) == list(range(6))
    with pytest.raises(ArborError, match="6 steps from other data"):
        train("third", steps=6)


YES, NO = ({"role": "assistant", "content": word} for word in ("Yes", "No"))
SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.mark.parametrize(
    ("line", "replies"),
    [
        ({"messages": [*HELLO, YES, *HELLO], "completion": "No"}, ["Yes", "No"]),
        ({"messages": HELLO, "response": {"choices": [{"message": NO | {"refusal": None}}]}}, ["No"]),
        ({"messages": [*HELLO, NO], "output": "No"}, ["No"]),
        ({"prompt": HELLO, "response": "No"}, ["No"]),
        ({"messages": [SYSTEM, YES, *HELLO, NO | {"id": "m1", "timestamp": 5}]}, ["No"]),
        ({"messages": [SYSTEM, YES]}, ["Yes"]),
    ],
)
def test_the_rating_is_for_the_replies_that_the_model_gave(line, replies):
    assert [reply["content"] for _, reply in logged_line("log", line).turns] == replies


def test_anthropics_tool_calls_are_read_as_openais_are():
    use = {"type": "tool_use", "id": "c1", "name": "weather", "input": {"city": "Rome"}}
    result = {"type": "tool_result", "tool_use_id": "c1", "content": "sunny"}
    theirs = [*HELLO, {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}, YES]
    ours = [
        SYSTEM,
        *HELLO,
        {"role": "assistant", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c1", "content": "sunny"},
        YES,
    ]
    tools = [{"name": "weather", "input_schema": {"type": "object"}}]
    assert logged_line("log", {"system": "Be brief.", "messages": theirs, "tools": tools}) == logged_line(
        "log", {"messages": ours, "tools": [WEATHER]}
    )


def test_a_log_can_be_posted_to_any_run(server, llama):
    with server.client.start_run(llama, lora=True) as run:
        batch = [{"log": chat(text), "reward": reward} for reward, text in enumerate("ab")]
        assert ok(server.grpo("step", job_id=run.job_id, batch=batch))["receipt"]["retokenized"] == 2
