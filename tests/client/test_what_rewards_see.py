"""A reward function gets what was sent and what was sampled, and nothing that was made up afterwards."""

import asyncio
import json
import re
import uuid

import httpx
import hypothesis
import openai
import pytest
from hypothesis import strategies as st
from trl.rewards import think_format_reward

import arbor
from arbor.chat.chat import Chat
from arbor.chat.conversation import Conversation, make_message
from arbor.chat.writing import reply_tokens
from arbor.client.rollouts.bounded_calls import BoundedCaller
from arbor.client.rollouts.conversations import score_episodes
from arbor.client.rollouts.outcomes import Scored
from arbor.client.rollouts.prompts import PromptRollouts
from arbor.client.rollouts.reward_functions import RewardFunctions
from arbor.client.threads import Foreground
from arbor.errors import InvalidInput
from arbor.sampling.workers.pool import Pool
from tests import tiny
from tests.chat.test_templates import TOOLS
from tests.light_server import LightServer
from tests.servers import HELLO, groups_of, ok

ONE_STEP = {"steps": 1, "group_size": 2, "groups_per_step": 1}
# Most are later releases of a template, or its variant for training.
TEMPLATES = [
    pytest.param(name, marks=[pytest.mark.long] if re.search(r"_v\d|_training", name) else [])
    for name in tiny.trl_template_names()
]
TEXTS = st.lists(st.sampled_from([*'ab7 \n\t"\\é你', "75011", "true", "\n\n", "{}"]), max_size=6).map("".join)
ARGUMENTS = st.fixed_dictionaries(
    {"code": st.sampled_from(["75011", "007", "a b"]), "days": st.integers(0, 9)}
)
TURNS = st.fixed_dictionaries(
    {
        "said": TEXTS,
        "reasoning": TEXTS,
        "content": TEXTS,
        "calls": st.lists(ARGUMENTS, max_size=2),
        # The share of the reply's tokens that is sampled.
        "share": st.just(1) | st.floats(0, 1),
    }
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with LightServer(tmp_path_factory.mktemp("rewards"), {"limits": {"models": 2}}) as server:
        yield server


@pytest.fixture
def script(monkeypatch):
    """The tokens of the next replies, since no real model writes a given reply on demand."""

    async def generate(self, generation, adapter, caller):
        # A new worker is warmed up with a sample that nobody reads.
        generation.tokens, generation.finish_reason = replies.pop(0) if replies else ([3], "length")
        generation.logprobs = [-1.0] * len(generation.tokens)

    replies = []
    monkeypatch.setattr(Pool, "generate", generate)
    return replies


def sampled(chat, tools, turn):
    """The template's own tokens for the turn's reply, or for as much of it as the template can write."""
    calls = [
        {"id": "abcdefghi", "function": {"name": "forecast", "arguments": each}} for each in turn["calls"]
    ]
    for parts in ({"reasoning_content": turn["reasoning"], "tool_calls": tools and calls}, {}):
        try:
            tokens = reply_tokens(
                chat, Conversation(HELLO, tools), make_message("assistant", turn["content"], **parts)
            )
        except InvalidInput:
            continue
        length = max(1, round(turn["share"] * len(tokens)))
        return tokens[:length], "stop" if length == len(tokens) else "length"
    raise AssertionError("every template writes plain content")


def in_trls_form(reply):
    calls = [
        call | {"function": call["function"] | {"arguments": json.loads(call["function"]["arguments"])}}
        for call in reply.get("tool_calls") or []
    ]
    parts = {"reasoning_content": reply.get("reasoning_content"), "tool_calls": calls}
    return make_message("assistant", reply["content"] or "", **parts)


def given_to_a_reward(server, job_id, score):
    """`score` takes the run and its reward functions."""
    seen = {}

    def spy(**arguments):
        seen.update(arguments)
        return [1]

    async def main():
        async with arbor.AsyncClient(server.url) as client:
            rewards = RewardFunctions({"spy": spy}, 1, BoundedCaller(Foreground(), None))
            (outcome,) = await score(await client.get_run(job_id), rewards)
            assert isinstance(outcome, Scored), outcome

    asyncio.run(main())
    return seen


@pytest.mark.parametrize("template", TEMPLATES)
def test_random_conversations_whole_or_cut_off_reach_a_reward_as_they_were(
    server, script, tmp_path, template
):
    tokenizer = tiny.tokenizer_for(template)
    model = tiny.make_scripted_model(tmp_path, [["a"]], tokenizer=tokenizer)
    run, chat = server.client.start_run(model, lora=True), Chat(tokenizer, 2**16)
    tools = TOOLS if chat.layout.calls else []

    @hypothesis.settings(max_examples=8, deadline=None, database=None, derandomize=True)
    @hypothesis.given(st.lists(TURNS, min_size=1, max_size=3))
    def check(turns):
        episode, sent, expected, calls = uuid.uuid4().hex, [], [], []
        for turn in turns:
            new = [
                make_message("tool", turn["said"], tool_call_id=call["id"], name="forecast") for call in calls
            ]
            new = new or [make_message("user", f"{turn['said']}?")]
            script[:] = [drawn := sampled(chat, tools, turn)]
            headers = {"X-Arbor-Episode": episode}
            response = server.chat(run.model, headers, messages=sent + new, tools=tools, max_tokens=None)
            if sent and response.status_code == 400 and "chat template" in response.text:
                break
            reply = ok(response)["choices"][0]["message"]
            sent, expected = [*sent, *new, reply], [*expected, *new, in_trls_form(reply)]
            calls, text = reply.get("tool_calls") or [], tokenizer.decode(drawn[0])
            assert (reply.get("reasoning_content") or "") in text
            assert set(reply["content"] or "") <= set(text)
        group = [Scored(episode, arbor.Feedback())]
        seen = given_to_a_reward(server, run.job_id, lambda *both: score_episodes(*both, 0, group))
        assert (seen["prompts"], seen["completions"]) == ([expected[:1]], [expected[1:]])

        script[:] = [drawn := sampled(chat, [], turns[0])]
        row = {"prompt": expected[:1]}
        seen = given_to_a_reward(
            server, run.job_id, lambda *both: PromptRollouts(*both, {})._attempt(row, 1, None)
        )
        text = tokenizer.decode(drawn[0], skip_special_tokens=True)  # As TRL's GRPOTrainer does.
        assert (seen["prompts"], seen["completion_ids"]) == ([row["prompt"]], [drawn[0]])
        assert seen["completions"] == [[{"role": "assistant", "content": text}]]

    try:
        check()
    finally:
        run.cancel()


def thinker(folder, *stages, template="qwen3"):
    """It says one phrase of each stage. Its tags are no special tokens, as Qwen's are not."""
    tokenizer = tiny.make_tokenizer(tiny.trl_template(template))
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    return tiny.make_scripted_model(
        folder, [[each] if isinstance(each, str) else each for each in stages], tokenizer=tokenizer
    )


def seen_in_training(server, model, tasks, rollout=None, **options):
    seen = []

    def spy(prompts, completions, **_):
        seen.extend(zip(prompts, completions, strict=True))
        return range(len(completions))

    result = arbor.train(model, tasks, rollout, reward=spy, client=server.client, **ONE_STEP | options)
    return seen, groups_of(server, result.job_id)[0]["items"]


def test_a_reply_that_is_cut_off_in_its_reasoning_earns_no_format_reward(server, tmp_path):
    model = thinker(tmp_path, "<think>", "\nHm.\n", "</think>", "\n\nYes.\n")
    for length, text, reward in [(2, "<think>\nHm.\n", 0), (9, "<think>\nHm.\n</think>\n\nYes.\n", 1)]:
        seen, _ = seen_in_training(server, model, [{"prompt": HELLO}], max_completion_length=length)
        assert seen[0][1] == [{"role": "assistant", "content": text}]
        assert think_format_reward([seen[0][1]]) == [reward]


def test_a_string_argument_stays_a_string_and_a_result_keeps_its_spaces_and_its_name(server, tmp_path):
    call = "\n<function=forecast>\n<parameter=code>\n75011\n</parameter>\n</function>\n"
    model = thinker(tmp_path, "<tool_call>", call, "</tool_call>", template="qwen3_5_nothink")

    def rollout(task, episode):
        first = episode.sample(HELLO, tools=TOOLS)
        result = make_message("tool", "  wet\n", tool_call_id=first.tool_calls[0].id, name="forecast")
        episode.sample([*HELLO, first.message, result], tools=TOOLS)

    ((prompt, (reply, result, _)), _), _ = seen_in_training(server, model, [0], rollout)
    assert (prompt, reply["tool_calls"][0]["function"]["arguments"]) == (HELLO, {"code": "75011"})
    assert result == make_message(
        "tool", "  wet\n", tool_call_id=reply["tool_calls"][0]["id"], name="forecast"
    )


class LosesTheFirstReply(httpx.HTTPTransport):
    def handle_request(self, request):
        response = super().handle_request(request)
        if request.headers["x-stainless-retry-count"] == "0":
            response.read()
            raise httpx.ReadError("connection reset")
        return response


def by_chat(episode, http):
    sdk = openai.OpenAI(base_url=episode.base_url, api_key="none", http_client=http)
    return sdk.chat.completions.create(model="any", messages=HELLO).choices[0].message.content


def by_stream(episode, http):
    sdk = openai.OpenAI(base_url=episode.base_url, api_key="none", http_client=http)
    chunks = sdk.chat.completions.create(model="any", messages=HELLO, stream=True)
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def by_responses(episode, http):
    sdk = openai.OpenAI(base_url=episode.base_url, api_key="none", http_client=http)
    return sdk.responses.create(model="any", input="hello").output_text


def by_anthropic(episode, http):
    """Anthropic's SDK retries with the same code and headers."""
    sdk = openai.OpenAI(base_url=episode.base_url, api_key="none", http_client=http)
    body = {"model": "any", "messages": HELLO, "max_tokens": 9}
    return sdk.post("messages", body=body, cast_to=object)["content"][0]["text"]


@pytest.mark.parametrize("ask", [by_chat, by_stream, by_responses, by_anthropic])
def test_an_sdks_retry_is_the_same_call_and_an_agents_own_repeat_is_another(server, tmp_path, ask):
    model, got = thinker(tmp_path, [f"guess {number}!" for number in range(40)]), []

    def rollout(task, episode):
        with httpx.Client(transport=LosesTheFirstReply()) as http:
            got.append([ask(episode, http), ask(episode, http)])

    seen, items = seen_in_training(server, model, [0], rollout)
    assert sorted([each["content"] for each in completion] for _, completion in seen) == sorted(got)
    assert [len(item["calls"]) for item in items] == [2, 2]


@pytest.mark.parametrize("template", ["qwen2_5", "llama3_1", "gemma3"])
def test_a_prompt_that_has_the_template_applied_is_sampled_as_it_is(server, tmp_path, template):
    tokenizer = tiny.tokenizer_for(template)
    model = tiny.make_scripted_model(tmp_path, [["yes", "no"]], tokenizer=tokenizer)
    text = tokenizer.apply_chat_template(HELLO, tokenize=False, add_generation_prompt=True)
    for prompt, expected in [(text, text), (f"{text}Well, ", f"{text}Well, "), ("hello", text)]:
        _, items = seen_in_training(server, model, [{"prompt": prompt}])
        assert items[0]["calls"][0]["prompt"] == expected


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stop", ["\n", "Observation:"])
def test_a_stop_string_ends_the_answer_and_not_the_reasoning(server, tmp_path, stream, stop):
    thought = "First\nObservation: none"
    model = thinker(tmp_path, "<think>", f"\n{thought}\n", "</think>", "\n\nAct", f"{stop} made up", "more")
    reply = server.openai.chat.completions.create(model=model, messages=HELLO, stop=stop, stream=stream)
    parts = [chunk.choices[0].delta for chunk in reply] if stream else [reply.choices[0].message]
    texts = [
        "".join(getattr(part, key, None) or "" for part in parts) for key in ("reasoning_content", "content")
    ]
    assert texts == [thought, "Act"]
    assert stream or (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("stop", 5)
