"""The sampling routes, through the openai SDK where it can say the thing."""

import http.client
import json

import openai
import pytest

from tests import tiny
from tests.servers import HELLO, eventually, ok, refusal


@pytest.fixture
def create(server, llama):
    def create(**params):
        return server.openai.chat.completions.create(
            **{"model": llama, "messages": HELLO, "max_tokens": 8} | params
        )

    return create


def texts(completion):
    return [choice.message.content for choice in completion.choices]


def test_a_greedy_reply_is_transformers_on_the_templated_prompt(create, llama):
    tokenizer = tiny.make_tokenizer()
    prompt = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    tokens, logprobs = tiny.greedy(tiny.load(llama), prompt, 8)
    reply = create(temperature=0, logprobs=True, top_logprobs=2)
    (choice,) = reply.choices
    assert (choice.message.content, choice.finish_reason) == (tokenizer.decode(tokens), "length")
    assert [token.logprob for token in choice.logprobs.content] == pytest.approx(logprobs, abs=1e-4)
    assert all(
        len(t.top_logprobs) == 2 and t.top_logprobs[0].token == t.token for t in choice.logprobs.content
    )
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt), 8)
    assert reply.policy_version == 0


def test_a_seed_repeats_its_choices_which_differ_from_each_other(create):
    first = texts(create(n=12, seed=1))
    assert len(set(first)) == 12
    assert texts(create(n=12, seed=1)) == first
    assert not set(texts(create(n=12, seed=2))) & set(first)
    assert texts(create(n=2)) != texts(create(n=2))


@pytest.mark.parametrize(
    "params", [{"extra_body": {"top_k": 1}}, {"top_p": 1e-6}, {"top_p": 0}, {"temperature": 1e-9}]
)
def test_the_narrowest_sampling_is_greedy(create, params):
    assert texts(create(n=3, **params)) == texts(create(temperature=0)) * 3


def test_both_length_keys_work_and_the_context_is_the_limit(create):
    assert create(temperature=0, max_tokens=3).usage.completion_tokens == 3
    assert create(temperature=0, max_tokens=None, max_completion_tokens=5).usage.completion_tokens == 5
    nearly_full = [{"role": "user", "content": "#" * (tiny.CONTEXT - 20)}]
    for max_tokens in (None, 4000):
        assert (
            create(messages=nearly_full, temperature=0, max_tokens=max_tokens).usage.total_tokens
            == tiny.CONTEXT
        )


def test_the_text_ends_before_a_stop_string(create):
    (whole,) = texts(create(seed=3, max_tokens=60))
    stop = next(whole[i : i + 2] for i in range(3, len(whole)) if whole[i : i + 2].isascii())
    for form in (stop, ["never there", stop]):
        (choice,) = create(seed=3, max_tokens=60, stop=form).choices
        assert (choice.message.content, choice.finish_reason) == (whole.partition(stop)[0], "stop")


def test_old_prefixes_change_nothing_and_text_parts_stay_apart(create, llama):
    expected = texts(create(temperature=0))
    assert texts(create(temperature=0, model=f"openai/arbor:{llama}")) == expected
    parts = [{"type": "text", "text": "hel"}, {"type": "text", "text": "lo"}]
    replies = [
        texts(create(temperature=0, messages=[{"role": "user", "content": content}]))
        for content in (parts, "hel\nlo", [{"type": "text", "text": "hello"}])
    ]
    assert (replies[0], replies[2]) == (replies[1], expected)


def test_models_lists_runs_and_base_models(server, start_run, llama):
    run = start_run()
    assert {run.model, llama} <= {model.id for model in server.openai.models.list()}
    assert server.openai.models.retrieve(run.model).id == run.model


def test_an_overlong_prompt_is_the_error_that_clients_recognise(create):
    with pytest.raises(openai.BadRequestError, match=f"maximum context length is {tiny.CONTEXT}") as caught:
        create(messages=[{"role": "user", "content": "#" * tiny.CONTEXT}])
    assert caught.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    "name", ["nobody/nothing", "/no/such/folder", "grpo-0123456789ab", "~nobody", "a" * 999]
)
def test_an_unknown_model_is_named(server, name):
    assert name in refusal(server.chat(name), 404)


def test_a_folder_that_is_no_usable_model_is_refused_with_the_cause(server, tmp_path):
    assert "config.json" in refusal(server.chat(tmp_path), 404)
    (tiny.make_model(tmp_path) / "chat_template.jinja").unlink()
    assert "no chat template" in refusal(server.chat(tmp_path), 400)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"n": 0}, "n:"),
        ({"n": 10**6}, "n:"),
        ({"temperature": -1}, "temperature"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "wizard", "content": "x"}]}, "messages.0.role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "messages.0.content"),
        ({"stop": ""}, "stop"),
        ({"logit_bias": {"5": 1}}, "logit_bias"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "how this model writes tool calls"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "chat_template cannot be set"),
        ({"chat_template_kwargs": {"tokenize": True}}, "tokenize"),
        ({"response_format": {"type": "json_schema"}}, "needs a schema"),
        ({"max_token": 3}, "max_token: unknown key"),
    ],
)
def test_a_bad_field_is_named(server, llama, change, named):
    body = json.dumps({"model": llama, "messages": HELLO} | change)
    reply = server.http.post("chat/completions", content=body, headers={"Content-Type": "application/json"})
    assert named in refusal(reply, 400)


def test_other_mistakes_have_openais_shape_too(server):
    as_json = {"Content-Type": "application/json"}
    assert "not valid JSON" in refusal(
        server.http.post("chat/completions", content="{", headers=as_json), 400
    )
    assert "Content-Type" in refusal(server.http.post("chat/completions", data={"model": "x"}), 400)
    assert "/v1/nowhere" in refusal(server.http.get("nowhere"), 404)
    assert ok(server.http.get(server.url.replace("v1/", "health"))) == {"status": "ok"}


def test_the_largest_n_works(create):
    assert len(create(n=1024, max_tokens=1).choices) == 1024


def test_a_client_that_disconnects_frees_its_slots(server, llama):
    def running():
        return sum(ok(w.get("/v1/loads"))["loads"][0]["num_running_reqs"] for w in server.workers().values())

    body = json.dumps({"model": llama, "messages": HELLO, "n": 1000, "top_k": 2})
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    connection.request("POST", "/v1/chat/completions", body, {"Content-Type": "application/json"})
    eventually(lambda: running() > 900)
    connection.close()
    # Left alone, they would take several minutes.
    eventually(lambda: running() == 0, seconds=20)


def test_a_dropped_stream_is_no_error_in_the_log(server, llama):
    logged = len(server.guard.log.read_text())
    request = {"model": llama, "messages": HELLO, "max_tokens": 900, "extra_body": {"ignore_eos": True}}
    with server.openai.chat.completions.create(**request, stream=True) as stream:
        next(iter(stream))
    eventually(lambda: "arbor_waiting_choices 0" in server.http.get("../metrics").text)
    ok(server.chat(llama))
    assert "Traceback" not in server.guard.log.read_text()[logged:]


def test_a_retry_may_have_its_keys_in_another_order(server, start_run):
    run, options = start_run(), [{"a": 1, "b": 2}, {"b": 2, "a": 1}]
    ids = {
        ok(server.chat(run.model, {"Idempotency-Key": "k"}, chat_template_kwargs=each))["id"]
        for each in options
    }
    assert len(ids) == 1
