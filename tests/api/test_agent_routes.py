"""Episodes' addresses, borrowed templates, named runs and evaluations."""

import subprocess
import sys

import httpx
import openai
import pytest
import transformers

from arbor import ArborError
from tests import tiny
from tests.api.test_openai import TOOLS
from tests.jobs import steps_of
from tests.servers import HELLO, ok, post_fixed, post_group, refusal, same_weights


def address(server, job_id, episode):
    return f"{server.url.removesuffix('v1/')}runs/{job_id}/episodes/{episode}/v1"


def test_an_episodes_address_means_the_run_whatever_the_model(server, start_run):
    run = start_run()
    sdk = openai.OpenAI(base_url=address(server, run.job_id, "game/1"), api_key="none", max_retries=0)
    ids = [
        sdk.chat.completions.create(model="gpt-5", messages=HELLO, max_tokens=3).id,
        sdk.responses.create(
            model="gpt-5", input="hi", max_output_tokens=3, extra_headers={"X-Session-ID": "x"}
        ).id,
        sdk.completions.create(model="nobody/nothing", prompt="hi", max_tokens=3).id,
    ]
    # With the `/v1` that Anthropic's SDK adds, and without the one that Vercel's expects to be there.
    for route in ("messages", "v1/messages", "../messages"):
        ids.append(
            ok(httpx.post(f"{sdk.base_url}{route}", json={"model": "c", "messages": HELLO, "max_tokens": 3}))[
                "id"
            ]
        )
    assert [model.id for model in sdk.models.list()] == [run.model]
    assert sdk.models.retrieve("gpt-5").id == "gpt-5"
    calls = run.episode("game/1")
    assert [call["id"] for call in calls] == [f"{each}:0" for each in ids]
    assert (calls[2]["prompt"], run.episode("x")) == ("hi", [])

    run.sample("hi", episode="other", max_tokens=3)
    assert run.step(["game/1", "other"], [1, 0]).exact == 2
    assert run.update_model().metrics["completion_tokens"] == sum(
        call["completion_tokens"] for call in calls + run.episode("other")
    )
    body = {"model": run.model, "messages": HELLO}
    assert "nope" in refusal(httpx.post(f"{address(server, 'nope', 'e')}/chat/completions", json=body), 404)
    assert "episode" in refusal(
        httpx.post(f"{address(server, run.job_id, 'a b')}/chat/completions", json=body), 400
    )


def test_a_model_is_listed_with_the_context_that_it_really_has(server, start_run, llama):
    short, short_prompts = start_run(max_context_length=300), start_run(max_prompt_length=200)
    listed = {each["id"]: each["max_model_len"] for each in ok(server.http.get("models"))["data"]}
    assert (listed[short.model], listed[llama]) == (300, tiny.CONTEXT)
    for run, context in ((short, 300), (short_prompts, 200)):
        (entry,) = ok(httpx.get(f"{address(server, run.job_id, 'e')}/models"))["data"]
        assert entry["max_model_len"] == context


def test_a_session_names_an_episode_unless_arbors_header_does(server, start_run):
    run = start_run()
    ok(server.chat(run.model, {"X-Session-ID": "a b"}))
    ok(server.chat(run.model, session_id="a b"))
    ok(server.chat(run.model, {"X-Session-ID": "a b", "X-Arbor-Episode": "own"}, session_id="c"))
    assert [len(run.episode(name)) for name in ("a b", "own", "c")] == [2, 1, 0]


def test_harmless_fields_change_nothing_and_echo_is_honoured(server, llama):
    harmless = {
        "verbosity": "low",
        "prompt_cache_retention": "24h",
        "prediction": {"type": "content", "content": "x"},
    }
    replies = [ok(server.chat(llama, temperature=0, **body))["choices"] for body in ({}, harmless)]
    assert replies[0] == replies[1]
    body = {"model": llama, "prompt": "the fox", "temperature": 0, "max_tokens": 3}
    plain, echoed = (ok(server.http.post("completions", json=body | {"echo": on})) for on in (False, True))
    assert echoed["choices"][0]["text"] == "the fox" + plain["choices"][0]["text"]
    assert "echo" in refusal(server.http.post("completions", json=body | {"echo": True, "logprobs": 1}), 400)


@pytest.mark.parametrize("lora", [True, pytest.param(False, marks=pytest.mark.long)])
def test_a_borrowed_template_stays_with_the_run_its_checkpoints_and_exports(
    light_server, llama, tmp_path, lora
):
    server = light_server

    def prompt(model):
        return ok(server.chat(model, tools=TOOLS, return_token_ids=True))["prompt_token_ids"]

    with server.client.start_run(llama, lora=lora, chat_template="qwen2_5", groups_per_step=1) as run:
        expected = prompt(run.model)
        post_group(run)
    assert "chat_template" in refusal(server.chat(llama, tools=TOOLS), 400)
    final = run.status().checkpoints["final"]
    assert prompt(run.model) == prompt(final) == expected
    with server.client.start_run(final) as later:
        assert prompt(later.model) == expected
    export = [sys.executable, "-m", "arbor.cli", "export", final, tmp_path / "out", "--merge"]
    subprocess.run(export, check=True, capture_output=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert (
        tokenizer.apply_chat_template(HELLO, tools=TOOLS, add_generation_prompt=True)["input_ids"] == expected
    )


def test_a_template_gives_chat_to_a_base_model_and_tools_in_a_known_format(light_server, tmp_path):
    base = tiny.make_model(tmp_path)
    (base / "chat_template.jinja").unlink()
    with light_server.client.start_run(
        str(base), lora=True, chat_template="{{ messages[-1].content }}"
    ) as run:
        reply = ok(light_server.chat(run.model, return_token_ids=True))
        assert tiny.make_tokenizer().decode(reply["prompt_token_ids"]) == "hello"
    edited = tiny.trl_template("qwen2_5").replace("You are Qwen", "You are Tiny")
    with light_server.client.start_run(str(base), lora=True, chat_template=edited) as run:
        tools = [{"type": "function", "function": {"name": "ping"}}]
        (sample,) = run.sample("hi", tools=tools, tool_choice="required", parallel_tool_calls=False)
        assert [(call.name, call.arguments) for call in sample.tool_calls] == [("ping", {})]


@pytest.mark.parametrize(
    ("template", "named"),
    [
        ("qwen2.5", "qwen2_5"),
        ("../../etc/passwd", "neither"),
        ("llama3_1", "<|eot_id|>"),
        ("{{ oops", "template"),
    ],
)
def test_a_template_that_cannot_work_is_refused_at_the_start(start_run, template, named):
    with pytest.raises(ArborError) as refused:
        start_run(chat_template=template)
    assert (refused.value.status, named in str(refused.value)) == (400, True)


@pytest.mark.filterwarnings("ignore:no posted prompt")
@pytest.mark.parametrize("lora", [True, False])
def test_a_terminated_run_goes_on_under_its_name_as_if_it_had_never_stopped(light_server, llama, lora):
    server, options = light_server, {"lora": lora, "learning_rate": 1e-2, "groups_per_step": 1, "beta": 0.1}
    with server.client.start_run(llama, **options) as unbroken:
        for number in range(1, 5):
            ok(post_fixed(server, unbroken, number))
    ids = set()
    for numbers in ([1, 2], [2, 3, 4]):
        with server.client.start_run(llama, name=f"twice {lora}", **options) as run:
            ids |= {run.job_id, server.client.start_run(llama, name=f"twice {lora}", **options).job_id}
            run.sample("hello", max_tokens=2)
            for number in numbers:
                ok(post_fixed(server, run, number))
    assert (ids, run.status().step, run.status().name) == ({run.job_id}, 4, f"twice {lora}")
    assert same_weights(*(each.status().checkpoints["final"] for each in (run, unbroken)))
    with pytest.raises(ArborError, match=f"has lora {lora}, not {not lora}"):
        server.client.start_run(llama, name=f"twice {lora}", **options | {"lora": not lora})


@pytest.mark.parametrize("checkpoint", ["best", "final"])
def test_a_run_does_not_go_on_to_replace_anothers_base_model(light_server, llama, checkpoint):
    server = light_server
    with server.client.start_run(llama, name=f"base {checkpoint}", lora=False, groups_per_step=1) as run:
        post_group(run)
        run.checkpoint("best")
    (other := server.client.start_run(run.status().checkpoints[checkpoint], lora=True)).cancel()
    with pytest.raises(ArborError, match=f"{other.job_id} is built on the checkpoint {checkpoint}"):
        server.client.start_run(llama, name=f"base {checkpoint}")
    assert run.status().state == "succeeded"


def test_a_cancelled_run_keeps_its_name_unless_it_never_trained(server, llama):
    (first := server.client.start_run(llama, name="taken", lora=True)).cancel()
    second = server.client.start_run(llama, name="taken", lora=True, groups_per_step=1)
    post_group(second)
    assert second.cancel().job_id != first.job_id
    with pytest.raises(ArborError, match=r"'taken' is taken, and run .* was cancelled"):
        server.client.start_run(llama, name="taken")


def test_skipped_groups_are_replaced_up_to_a_limit(server, start_run):
    run, seen = start_run(groups_per_step=2, max_replaced_groups=2), []
    for rewards in ([0, 0], [0, 1], [0, 0], [0, 0], [1, 1]):
        run.step(run.sample("hi", n=2, max_tokens=2), rewards)
        seen.append(((state := run.status()).step, state.open_groups))
    assert seen == [(0, 0), (0, 1), (0, 1), (1, 0), (1, 0)]
    assert run.update_model().step == 2
    assert [(step["groups"], step["skipped_groups"]) for step in steps_of(server, run.job_id)] == [
        (4, 3),
        (1, 1),
    ]


def test_evaluations_are_kept_by_version_even_after_the_end(server, start_run):
    run = start_run()
    post_group(run)
    run.update_model()
    for version, metrics in [(1, {"score": 0.5}), (0, {"score": 0.1}), (1, {"score": 0.6, "tone": 1})]:
        run.add_evaluation(version, metrics)
    assert list(run.evaluations().items()) == [(0, {"score": 0.1}), (1, {"score": 0.6, "tone": 1})]
    ended = server.client.get_run(server.client.start_run(run.status().base_model, lora=True).cancel().job_id)
    ended.add_evaluation(0, {"score": 1})
    assert ended.evaluations() == {0: {"score": 1}}
    for version, metrics, named in [
        (2, {"score": 1}, "only reached 1"),
        (0, {"score": float("nan")}, "score"),
    ]:
        with pytest.raises(ArborError, match=named):
            run.add_evaluation(version, metrics)
