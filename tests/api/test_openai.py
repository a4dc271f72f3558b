"""The whole OpenAI endpoint through the openai SDK, on both engines."""

import json
from typing import Literal

import openai
import pydantic
import pytest
import transformers

from tests import tiny
from tests.servers import HELLO, SGLANG_VERSIONS, Server, eventually, ok, sglang_command

THOUGHT = "<think>\nhmm\n</think>\n\n"
CALLS = "\n".join(
    f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'
    for city in ("Rome", "Oslo")
)
MALFORMED, ANSWER = "<tool_call>\n{oops\n</tool_call>", "It is sunny."
WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": WEATHER}]
ARGUMENTS = ['{"city": "Rome"}', '{"city": "Oslo"}']


class Verdict(pydantic.BaseModel):
    city: Literal["Rome", "Oslo"]
    sunny: bool


@pytest.fixture(scope="module", params=["builtin", pytest.param("sglang", marks=pytest.mark.sglang)])
def endpoint(request, tmp_path_factory):
    if request.param == "builtin":
        yield request.getfixturevalue("server")
        return
    inference = {"engine": "sglang", "command": sglang_command(SGLANG_VERSIONS[0])}
    with Server(tmp_path_factory.mktemp("sglang"), {"inference": inference}) as server:
        yield server


@pytest.fixture(scope="module")
def run(endpoint, tmp_path_factory):
    """A run of a model with Qwen3's template, which thinks and then calls two tools, tries to, or answers."""
    stages = [[THOUGHT], [CALLS, MALFORMED, ANSWER]]
    model = tiny.make_scripted_model(tmp_path_factory.mktemp("qwen"), stages, tiny.trl_template("qwen3"))
    run = endpoint.client.start_run(model, lora=True, groups_per_step=1)
    yield run
    run.cancel()


@pytest.fixture
def sdk(endpoint):
    return endpoint.openai


def until(draw, wanted):
    """The scripted model picks one of three replies at random."""
    return next(filter(wanted, (draw() for _ in range(100))))


def test_ignore_eos_samples_to_the_limit(sdk, run):
    for ignore, ending in [(False, ("stop", 3)), (True, ("length", 9))]:
        reply = sdk.chat.completions.create(
            model=run.model, messages=HELLO, max_tokens=9, extra_body={"ignore_eos": ignore}
        )
        assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ending
    with pytest.raises(openai.BadRequestError, match="ignore_eos"):
        sdk.chat.completions.parse(
            model=run.model, messages=HELLO, response_format=Verdict, extra_body={"ignore_eos": True}
        )


def test_a_stream_adds_up_to_the_whole_reply_with_usage(sdk, llama):
    request = {
        "model": llama,
        "messages": HELLO,
        "temperature": 0,
        "max_tokens": 30,
        "n": 2,
        "logprobs": True,
    }
    request |= {"top_logprobs": 2, "extra_body": {"top_k": -1}}
    whole = sdk.chat.completions.create(**request)
    with sdk.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        streamed = stream.current_completion_snapshot
    assert len(chunks) > 10
    assert (chunks[-1].choices, chunks[-1].usage.total_tokens) == ([], whole.usage.total_tokens)
    for mine, expected in zip(streamed.choices, whole.choices, strict=True):
        assert (mine.message.role, mine.message.content) == ("assistant", expected.message.content)
        assert mine.finish_reason == "length"
        tops = [[top.logprob for t in c.logprobs.content for top in t.top_logprobs] for c in (mine, expected)]
        assert len(tops[0]) == 60
        assert tops[0] == pytest.approx(tops[1], abs=1e-3)


def test_a_stream_that_cannot_start_has_a_proper_status(sdk, llama):
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        sdk.responses.create(model=llama, input="#" * 2000, stream=True)


def test_closing_a_stream_frees_its_slots(endpoint, sdk, llama):
    def running():
        return sum(
            ok(w.get("/v1/loads"))["loads"][0]["num_running_reqs"] for w in endpoint.workers().values()
        )

    # The penalty has each choice repeat its first token, and so never end by itself.
    request = {"model": llama, "messages": HELLO, "n": 200, "frequency_penalty": -2, "max_tokens": 1000}
    with sdk.chat.completions.create(**request, stream=True) as stream:
        next(stream)
        eventually(running)
    eventually(lambda: not running(), seconds=20)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_completions_take_text_or_ids_with_no_template(sdk, llama):
    tokenizer = tiny.make_tokenizer()
    ids = tokenizer.encode("the quick")
    tokens, logprobs = tiny.greedy(tiny.load(llama), ids, 16)
    (choice,) = sdk.completions.create(model=llama, prompt=ids, temperature=0, logprobs=1).choices
    assert choice.text == tokenizer.decode(tokens)
    assert choice.logprobs.token_logprobs == pytest.approx(logprobs, abs=1e-3)
    several = sdk.completions.create(model=llama, prompt=["dog", "the quick"], n=2, temperature=0).choices
    assert [each.text == choice.text for each in several] == [False, False, True, True]
    stream = sdk.completions.create(model=llama, prompt="the quick", temperature=0, stream=True)
    assert "".join(chunk.choices[0].text for chunk in stream) == choice.text
    for bad, cause in [
        ({"prompt": [10**6]}, "token id"),
        ({"prompt": "a", "echo": True, "logprobs": 1}, "echo"),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause):
            sdk.completions.create(model=llama, **bad)


def test_a_response_is_the_chat_completion_of_the_same_conversation(sdk, llama):
    messages = [{"role": "system", "content": "Be brief."}, *HELLO]
    (expected,) = sdk.chat.completions.create(
        model=llama, messages=messages, temperature=0, max_tokens=20
    ).choices
    request = {"model": llama, "instructions": "Be brief.", "temperature": 0, "max_output_tokens": 20}
    parts = [{"role": "user", "content": [{"type": "input_text", "text": "hello"}]}]
    response = sdk.responses.create(**request, input=parts, include=["message.output_text.logprobs"])
    assert response.output_text == expected.message.content
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert response.usage.output_tokens == len(response.output[0].content[0].logprobs) == 20
    events = list(sdk.responses.create(**request, input="hello", stream=True))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == response.output_text
    assert events[-1].response.output_text == response.output_text
    image = [{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}]
    for bad, cause in [
        ({"input": image}, "input_image"),
        ({"input": "a", "conversation": "x"}, "conversation"),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause):
            sdk.responses.create(**request, **bad)


def test_a_random_model_is_held_to_a_json_schema(sdk, llama):
    reply = sdk.chat.completions.parse(
        model=llama, messages=HELLO, response_format=Verdict, n=4, top_logprobs=5, logprobs=True
    )
    assert all(isinstance(choice.message.parsed, Verdict) for choice in reply.choices)
    assert isinstance(
        sdk.responses.parse(model=llama, input="hello", text_format=Verdict).output_parsed, Verdict
    )
    any_object = {"response_format": {"type": "json_object"}, "n": 8, "max_tokens": 40}
    for choice in sdk.chat.completions.create(model=llama, messages=HELLO, **any_object).choices:
        assert choice.message.content.startswith("{")
        assert choice.finish_reason == "length" or isinstance(json.loads(choice.message.content), dict)
    impossible = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "wizard"}}}
    with pytest.raises(openai.BadRequestError, match="wizard"):
        sdk.chat.completions.create(model=llama, messages=HELLO, response_format=impossible)


def test_a_frequency_penalty_reaches_the_worker(sdk, llama):
    def distinct(penalty):
        request = {"temperature": 0, "max_tokens": 30, "logprobs": True, "frequency_penalty": penalty}
        (choice,) = sdk.chat.completions.create(model=llama, messages=HELLO, **request).choices
        return len({token.token for token in choice.logprobs.content})

    assert distinct(-2) < 4 < 10 < distinct(2)


@pytest.mark.parametrize("streamed", [False, True])
def test_reasoning_and_tool_calls_are_parsed_and_malformed_calls_stay_text(sdk, run, streamed):
    request = {"model": run.model, "messages": HELLO, "tools": TOOLS, "n": 40}
    if streamed:
        with sdk.chat.completions.stream(**request) as stream:
            choices = stream.get_final_completion().choices
    else:
        choices = sdk.chat.completions.create(**request).choices
    assert {choice.message.reasoning_content.strip() for choice in choices} == {"hmm"}
    assert {
        (
            c.finish_reason,
            c.message.content or None,
            *(call.function.arguments for call in c.message.tool_calls or []),
        )
        for c in choices
    } == {("tool_calls", None, *ARGUMENTS), ("stop", MALFORMED), ("stop", ANSWER)}


def test_tool_choice_none_and_no_parallel_calls(sdk, run):
    request = {"model": run.model, "messages": HELLO, "tools": TOOLS, "n": 40}
    assert CALLS in {
        c.message.content for c in sdk.chat.completions.create(**request, tool_choice="none").choices
    }
    choices = sdk.chat.completions.create(**request, parallel_tool_calls=False).choices
    assert {len(choice.message.tool_calls or []) for choice in choices} == {0, 1}


def test_template_options_reach_the_template(sdk, run):
    def prompt_tokens(**options):
        return sdk.chat.completions.create(model=run.model, messages=HELLO, **options).usage.prompt_tokens

    without_thinking = prompt_tokens(extra_body={"chat_template_kwargs": {"enable_thinking": False}})
    assert prompt_tokens() < without_thinking == prompt_tokens(reasoning_effort="none")


def test_a_tool_episode_of_three_turns_trains_on_what_each_turn_sampled(endpoint, sdk, run):
    def turn(messages, wanted):
        reply = until(
            lambda: sdk.chat.completions.create(model=run.model, messages=messages, tools=TOOLS), wanted
        )
        messages.append(reply.choices[0].message.model_dump())
        return reply

    messages = list(HELLO)
    first = turn(messages, lambda reply: reply.choices[0].message.tool_calls)
    for call, result in zip(messages[-1]["tool_calls"], ("warm", "cold"), strict=True):
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    second = turn(messages, lambda reply: reply.choices[0].message.content == ANSWER)
    messages.append({"role": "user", "content": "Thanks."})
    third = turn(messages, lambda reply: True)

    # The context is whole, though Qwen3's template drops the reasoning of earlier turns.
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.status().base_model)
    before_second = tokenizer.apply_chat_template(
        HELLO, tools=TOOLS, add_generation_prompt=True, tokenize=False
    )
    before_second += (
        f"{THOUGHT}{CALLS}<|im_end|>\n<|im_start|>user\n<tool_response>\nwarm\n</tool_response>\n"
    )
    before_second += "<tool_response>\ncold\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
    assert second.usage.prompt_tokens == len(tokenizer.encode(before_second))

    by_text = {"messages": HELLO, "completion": messages[1], "reward": 0}
    batch = [{"sample_ids": [first.id, second.id, third.id], "reward": 1}, by_text]
    assert ok(endpoint.grpo("step", job_id=run.job_id, batch=batch))["receipt"]["exact"] == 2
    metrics, replies = run.update_model().metrics, [first, second, third, first]
    assert metrics["prompt_tokens"] == sum(reply.usage.prompt_tokens for reply in replies)
    assert metrics["completion_tokens"] == 3 * len(replies)
    assert metrics["logprob_gap"] < 1e-3


def test_responses_carry_reasoning_and_tool_calls_both_ways_and_can_be_trained(endpoint, sdk, run):
    request = {"model": run.model, "tools": [{"type": "function", **WEATHER}]}

    def streamed():
        with sdk.responses.stream(**request, input="hello") as stream:
            return stream.get_final_response()

    first = until(streamed, lambda response: len(response.output) == 3)
    reasoning, *calls = first.output
    assert (reasoning.content[0].text.strip(), [call.arguments for call in calls]) == ("hmm", ARGUMENTS)
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "warm"} for call in calls]
    second = sdk.responses.create(
        **request, input=[*HELLO, *first.output, *results], extra_headers={"X-Arbor-Episode": "e1"}
    )

    assistant = {"role": "assistant", "reasoning_content": "hmm"}
    assistant["tool_calls"] = [{"function": {"name": "weather", "arguments": text}} for text in ARGUMENTS]
    messages = [*HELLO, assistant, *[{"role": "tool", "content": "warm"}] * 2]
    as_chat = sdk.chat.completions.create(model=run.model, messages=messages, tools=TOOLS)
    assert second.usage.input_tokens == as_chat.usage.prompt_tokens
    batch = [{"sample_ids": [first.id], "reward": 1}, {"episode": "e1", "reward": 0}]
    assert ok(endpoint.grpo("step", job_id=run.job_id, batch=batch))["receipt"]["exact"] == 2


class Lookup(pydantic.BaseModel):
    city: Literal["Rome", "Oslo"]
    days: Literal[1, 2]


@pytest.fixture(scope="module")
def random_run(endpoint, tmp_path_factory):
    """Only a grammar can get a well-formed call out of it."""
    model = str(tiny.make_model(tmp_path_factory.mktemp("random"), max_position_embeddings=4096))
    run = endpoint.client.start_run(model, lora=True, groups_per_step=1, chat_template="qwen2_5")
    yield run
    run.cancel()


def test_forced_calls_and_schemas_are_enforced_and_scored_under_their_grammar(sdk, random_run):
    tools = [openai.pydantic_function_tool(Lookup), openai.pydantic_function_tool(Verdict)]
    request = {"model": random_run.model, "messages": HELLO, "tools": tools, "temperature": 1.3}
    by_name = {"type": "function", "function": {"name": "Lookup"}}
    required, named, either, bare, strict = replies = [
        sdk.chat.completions.parse(**request, tool_choice="required", parallel_tool_calls=False, n=2),
        sdk.chat.completions.parse(**request, tool_choice=by_name, n=2),
        sdk.chat.completions.parse(**request, response_format=Verdict, parallel_tool_calls=False, n=2),
        sdk.chat.completions.parse(**request | {"tools": openai.omit}, response_format=Verdict, n=2),
        sdk.chat.completions.create(**request, max_tokens=20, n=2),
    ]

    def parsed(reply):
        messages = [choice.message for choice in reply.choices]
        return {
            type(m.tool_calls[0].function.parsed_arguments if m.tool_calls else m.parsed) for m in messages
        }

    assert {choice.finish_reason for choice in required.choices + named.choices} == {"tool_calls"}
    assert (parsed(named), parsed(bare)) == ({Lookup}, {Verdict})
    assert parsed(required) | parsed(either) <= {Lookup, Verdict}
    assert not strict.choices[0].message.tool_calls
    flat = [{"type": "function", **tool["function"]} for tool in tools]
    response = sdk.responses.create(
        model=random_run.model, input="hello", tools=flat, tool_choice={"type": "function", "name": "Verdict"}
    )
    Verdict.model_validate_json(response.output[0].arguments)

    ids = [f"{reply.id}:{index}" for reply in replies for index in range(2)] + [response.id]
    assert random_run.step(ids, range(len(ids))).exact == len(ids)
    metrics = random_run.update_model().metrics
    assert metrics["logprob_gap"] < 1e-4
    assert metrics["grad_norm"] > 0
    assert 0 < metrics["entropy"] < 2


def test_min_p_and_token_ids(sdk, run, random_run):
    def tokens(**body):
        reply = sdk.chat.completions.create(
            model=random_run.model,
            messages=HELLO,
            max_tokens=4,
            n=4,
            extra_body={"return_token_ids": True, **body},
        )
        assert len(reply.prompt_token_ids) == reply.usage.prompt_tokens
        return {tuple(choice.token_ids) for choice in reply.choices}

    assert len(tokens()) == 4
    assert tokens(min_p=1.0) == tokens(temperature=0)


def test_a_prefilled_reply_is_continued(sdk, run):
    messages = [*HELLO, {"role": "assistant", "content": "Well,"}]
    body = {"continue_final_message": True, "add_generation_prompt": False, "return_token_ids": True}
    reply = sdk.chat.completions.create(model=run.model, messages=messages, extra_body=body)
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.status().base_model)
    assert tokenizer.decode(reply.prompt_token_ids).endswith("</think>\n\nWell,")
    assert "Well," not in (reply.choices[0].message.content or "")
