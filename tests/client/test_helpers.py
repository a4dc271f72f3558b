"""An episode's helpers answer from frozen weights, and are not trained on."""

import json
import shlex
import sys
from pathlib import Path

import httpx
import openai
import pytest

import arbor
from tests import tiny
from tests.jobs import steps_of
from tests.servers import (
    HELLO,
    SGLANG_VERSIONS,
    Server,
    eventually,
    groups_of,
    ok,
    post_group,
    refusal,
    sglang_command,
)

GREEDY = {"temperature": 0, "max_tokens": 8}
ONE_STEP = {"steps": 1, "group_size": 2, "groups_per_step": 1}
CUSTOMER, CLERK = "I want a refund.", "Your order has shipped."


@pytest.fixture(scope="module")
def server(server_type, tmp_path_factory):
    """With room for one model, as on a GPU."""
    with server_type(tmp_path_factory.mktemp("helpers"), {"limits": {"models": 1}}) as server:
        yield server


@pytest.fixture(scope="module")
def customer(tmp_path_factory):
    return tiny.make_scripted_model(tmp_path_factory.mktemp("all") / "customer", [[CUSTOMER]], context=512)


@pytest.fixture(scope="module")
def clerk(tmp_path_factory):
    return tiny.make_scripted_model(tmp_path_factory.mktemp("all") / "clerk", [[CLERK]])


def ask(server, run, model="any", role="helpers", **fields):
    url = server.url.replace("v1/", f"runs/{run.job_id}/{role}/e/v1/chat/completions")
    return httpx.post(url, json={"model": model, "messages": HELLO} | GREEDY | fields, timeout=120)


def said(response):
    return ok(response)["choices"][0]["message"]["content"]


def test_the_default_helper_is_the_base_on_the_runs_own_workers(server, llama):
    base = said(server.chat(llama, **GREEDY))
    with server.client.start_run(llama, lora=True, learning_rate=0.3, groups_per_step=1) as run:
        post_group(run)
        run.update_model()
        assert run.sample(HELLO, **GREEDY)[0].text != base
        assert said(ask(server, run)) == said(ask(server, run, "arbor-helper", "episodes")) == base
        assert run.episode("e") == []
        eventually(lambda: len(server.children("arbor.worker")) == 1)


def test_a_simulated_user_on_another_model_is_not_trained(server, llama, customer):
    heard, folders = [], []

    def rollout(task, episode):
        helper = episode.helper
        sdk = openai.OpenAI(base_url=helper.base_url, api_key=helper.api_key)
        first = sdk.responses.create(model="gpt-4o", input=task)
        second = sdk.responses.create(model="gpt-4o", input=task, previous_response_id=first.id)
        heard.extend([first.output_text, second.output_text, helper.sample(task).text])
        assert helper.env["OPENAI_BASE_URL"] == episode.env["ARBOR_HELPER_BASE_URL"] == helper.base_url
        folders.append(Path(helper.env["CODEX_HOME"]))
        assert "model_context_window = 512" in (folders[-1] / "config.toml").read_text()
        (folders[-1] / "config.toml").write_text("# The rollout's own")
        assert Path(helper.env["CODEX_HOME"], "config.toml").read_text() == "# The rollout's own"
        assert (list(episode.folder.iterdir()), episode.env["ARBOR_EPISODE_FOLDER"]) == (
            [],
            str(episode.folder),
        )
        return sum(map(ord, episode.sample(heard[-1], max_tokens=4).text))

    result = arbor.train(
        llama, ["hi"], rollout, validation=["ho"], helpers=Path(customer), client=server.client, **ONE_STEP
    )
    assert (result.left_out, set(heard)) == ({}, {CUSTOMER})
    assert {len(item["calls"]) for group in groups_of(server, result.job_id) for item in group["items"]} == {
        1
    }
    assert steps_of(server, result.job_id)[0]["logprob_gap"] < 1e-4
    assert not any(folder.parent.parent.exists() for folder in folders)


def test_a_command_finds_its_helper_in_its_environment(server, llama, customer):
    script = f"""
import os, httpx
url, key, model = (os.environ["ARBOR_HELPER_" + name] for name in ("BASE_URL", "API_KEY", "MODEL"))
body = {{"model": model, "messages": {json.dumps(HELLO)}, "max_tokens": 4}}
post = lambda url: httpx.post(url + "/chat/completions", json=body, headers={{"X-API-Key": key}})
reply = post(url).json()["choices"][0]["message"]["content"]
assert post(url.replace("~", "~other", 1)).status_code == 401
print(int(reply == {CUSTOMER!r}))
"""
    command = shlex.join([sys.executable, "-c", script])
    report = arbor.evaluate(llama, ["hi"], command, helpers=[customer], client=server.client)
    assert report.models[0].score == 1


def test_several_helpers_are_told_apart_by_name(server, llama, customer, clerk, tmp_path):
    tiny.make_adapter(adapter := tmp_path / "tuned", llama)
    expected = said(server.chat(adapter, **GREEDY))
    with server.client.start_run(llama, lora=True, helpers=[customer, clerk, adapter]) as run:
        names = ["arbor-helper", customer, "./clerk", "tuned"]
        assert [said(ask(server, run, name)) for name in names] == [CUSTOMER, CUSTOMER, CLERK, expected]
        assert "not one of the helpers" in refusal(ask(server, run, "gpt-4o"), 404)
        eventually(lambda: len(server.children("arbor.worker")) == 3)
    with server.client.start_run(run.status().checkpoints["final"]) as later:
        assert later.status().options["helpers"] is None


@pytest.mark.sglang
@pytest.mark.long
def test_sglang_serves_a_helper_beside_the_policy_and_one_on_its_own(tmp_path, llama, customer):
    tiny.make_adapter(adapter := tmp_path / "tuned", llama)
    inference = {"engine": "sglang", "command": sglang_command(SGLANG_VERSIONS[0])}
    with Server(tmp_path / "server", {"inference": inference, "limits": {"models": 1}}) as server:
        run = server.client.start_run(llama, lora=True, helpers=[customer, adapter, llama], groups_per_step=1)
        post_group(run)
        run.update_model()
        assert said(ask(server, run, "customer")) == CUSTOMER
        assert said(ask(server, run, "tuned")) != said(ask(server, run, llama))
        assert len(server.workers()) == 2


def test_a_run_of_full_weights_has_only_the_helpers_that_it_names(server, llama):
    base, options = said(server.chat(llama, **GREEDY)), {"learning_rate": 0.1, "groups_per_step": 1}
    with server.client.start_run(llama, lora=False, **options) as run:
        assert "option `helpers`" in refusal(ask(server, run), 400)
    with server.client.start_run(llama, lora=False, helpers=llama, **options) as run:
        post_group(run)
        run.update_model()
        assert said(ask(server, run)) == base != run.sample(HELLO, **GREEDY)[0].text


def test_helpers_outlast_a_restart_and_their_workers_death(server_type, tmp_path, llama, customer):
    with server_type(tmp_path) as server:
        run = server.client.start_run(llama, lora=True, helpers=customer)
        for worker in server.children("arbor.worker"):
            worker.kill()
        assert said(ask(server, run)) == CUSTOMER
        assert not server.kill(15)
        server.start()
        assert said(ask(server, run)) == CUSTOMER


@pytest.mark.parametrize("lora", [True, False])
def test_a_checkpoint_stays_a_helper_after_its_run_is_deleted(server_type, tmp_path, llama, lora):
    with server_type(tmp_path) as server:
        with server.client.start_run(llama, lora=lora, learning_rate=0.1, groups_per_step=1) as first:
            post_group(first)
        final = first.status().checkpoints["final"]
        expected = said(server.chat(final, **GREEDY))
        assert expected != said(server.chat(llama, **GREEDY))
        with pytest.raises(arbor.ArborError, match="name a checkpoint"):
            server.client.start_run(llama, helpers=first.job_id)
        assert server.client._open_session(final, {}, only_check=True)["helpers"] == ([llama] if lora else [])
        run = server.client.start_run(llama, lora=True, helpers=final)
        ok(server.http.delete(f"runs/{first.job_id}"))
        server.kill(15)
        server.start()
        assert said(ask(server, run)) == expected
        run.cancel()
        assert not list(server.storage.glob("runs/*/helpers"))


@pytest.mark.parametrize("has_ended", [True, False])
def test_a_run_whose_helper_has_changed_waits_for_another(server_type, tmp_path, llama, clerk, has_ended):
    changing = tiny.make_scripted_model(tmp_path / "changing", [[CUSTOMER]])
    options = {"name": "helped", "lora": True, "groups_per_step": 1}
    with server_type(tmp_path / "server") as server:
        post_group(run := server.client.start_run(llama, helpers=changing, **options))
        run.terminate() if has_ended else run.update_model()
        server.kill(15)
        tiny.make_scripted_model(changing, [["Something else."]])
        server.start()
        with pytest.raises(arbor.ArborError, match=r"the helper .*changing was deleted or changed"):
            server.client.start_run(llama, helpers=changing, **options)
        assert said(ask(server, server.client.start_run(llama, helpers=clerk, **options))) == CLERK


def test_a_helper_that_cannot_be_had_is_refused_at_the_start(server, llama, tmp_path):
    for start in (server.client.start_run, lambda model, **more: server.client._open_session(model, more)):
        with pytest.raises(arbor.ArborError, match="helpers: there is no model in the folder"):
            start(llama, helpers=str(tmp_path / "missing"))


def test_models_are_compared_only_against_one_helper_which_repeats_itself(server, llama, clerk, tmp_path):
    heard = []

    def rollout(task, episode):
        heard.append(episode.helper.sample(task, max_tokens=12).text)
        return len(episode.sample(task, max_tokens=2).text)

    tiny.make_adapter(tmp_path, llama)
    arbor.evaluate([llama, tmp_path], ["hi", "hi"], rollout, concurrency=1, client=server.client)
    assert heard[:2] == heard[2:]
    assert heard[0] != heard[1]
    with pytest.raises(arbor.ArborError, match="comparison of different base models"):
        arbor.evaluate([llama, clerk], ["hi"], rollout, client=server.client)
