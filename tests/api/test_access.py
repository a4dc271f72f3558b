"""A server with keys, a list of models and low limits."""

import json
import os
import pickle
import re
import shutil
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import httpx
import hypothesis
import pytest
import schemathesis

import arbor
from tests.api.test_arbor_ai import DSPY_2_6
from tests.jobs import demonstrations, finished, submit
from tests.servers import HELLO, Server, eventually, frozen, ok, post_fixed, post_group, refusal, text_item

ALICE, BOB = "key-of-alice", "key:of/bob"
LIMITS = {"body_bytes": 2**22, "waiting_requests": 64, "queued_groups": 3, "stored_samples": 100, "models": 1}
LENGTH_LIMITS = {"/v1/chat/completions": "max_tokens", "/v1/responses": "max_output_tokens"}


@pytest.fixture(scope="module")
def shelf(tmp_path_factory):
    """A folder of allowed models."""
    return tmp_path_factory.mktemp("shelf")


@pytest.fixture(scope="module")
def keyed(tmp_path_factory, llama, shelf):
    """Its clients are Alice's."""
    config = {"api_keys": {"alice": ALICE, "bob": BOB}, "models": [llama, str(shelf)], "limits": LIMITS}
    with Server(tmp_path_factory.mktemp("keyed"), config, ALICE) as server:
        post_group(server.client.start_run(llama, lora=True, groups_per_step=1))
        yield server


@pytest.fixture
def run(keyed, llama):
    run = keyed.client.start_run(llama, lora=True, groups_per_step=1)
    yield run
    run.cancel()


@pytest.fixture
def bob(keyed):
    with httpx.Client(base_url=keyed.url, headers={"Authorization": f"Bearer {BOB}"}, timeout=300) as http:
        yield http


def chat(http, model):
    return http.post("chat/completions", json={"model": str(model), "messages": HELLO, "max_tokens": 2})


def test_every_route_but_health_needs_a_key(keyed):
    root = keyed.url.removesuffix("/v1/")
    paths = ok(keyed.http.get(f"{root}/openapi.json"))["paths"] | {
        "/openapi.json": ["get"],
        "/other": ["get"],
    }
    for headers in (
        {},
        {"Authorization": "Bearer alice"},
        {"Authorization": "Basic %"},
        {"X-API-Key": b"\xff"},
    ):
        with httpx.Client(base_url=root, headers=headers) as stranger:
            answers = {
                path: stranger.request(method, re.sub(r"\{.*?\}", "x", path)).status_code
                for path, methods in paths.items()
                for method in methods
            }
        assert answers == dict.fromkeys(paths, 401) | {"/health": 200}


def test_a_key_works_in_each_of_its_places(keyed, run, monkeypatch):
    placeholder = {"Authorization": "Bearer none"}
    for url, headers in [
        (keyed.url, {"Authorization": f"bearer {ALICE}"}),
        (keyed.url, placeholder | {"X-API-Key": ALICE}),
        (keyed.url.replace("//", f"//anyone:{ALICE}@"), placeholder),
        (keyed.url.replace("//", f"//{ALICE}@"), {}),
    ]:
        assert ok(httpx.get(f"{url}runs", headers=headers))["data"][0]["job_id"] == run.job_id
    assert ok(httpx.get(f"{keyed.url}runs", auth=("bob", BOB))) == ok(
        httpx.get(f"{keyed.url}runs", headers={"X-API-Key": BOB})
    )
    assert arbor.Client(keyed.url.replace("//", f"//alice:{ALICE}@")).list_runs()
    monkeypatch.setenv("ARBOR_API_KEY", f"{ALICE}\n")
    assert arbor.Client(keyed.url).list_runs()


def test_a_user_reaches_nothing_of_another(keyed, run, bob, llama, shelf):
    samples = run.sample("hello", n=2, max_tokens=2, episode="e")
    plain = ok(keyed.grpo("initialize", model=llama, lora=True))["job_id"]
    folder = Path(run.checkpoint("best"))
    (shelf / "link").symlink_to(folder)
    job = {"job_id": run.job_id}
    bodies = {"step": {"batch": [text_item("a", 1)]}, "checkpoint": {"checkpoint_name": "best"}}
    for route in ("step", "status", "update_model", "checkpoint", "terminate", "cancel"):
        body = bodies.get(route, {})
        assert "there is no run" in refusal(bob.post(f"fine_tuning/grpo/{route}", json=job | body), 404)
        assert "job_id" in refusal(bob.post(f"fine_tuning/grpo/{route}", json=body), 400)
    for path in (f"runs/{run.job_id}", f"runs/{run.job_id}/steps", f"models/{run.job_id}"):
        refusal(bob.get(path), 404)
    assert ok(bob.get("runs"))["data"] == []
    assert [model["id"] for model in ok(bob.get("models"))["data"]] == [llama, str(shelf)]

    ok(keyed.chat(folder))
    for name in (
        run.model,
        folder,
        f"{shelf}/..{'/..' * 20}{folder}",
        shelf / "link",
        folder.with_name("none"),
    ):
        assert "not one of this server's" in refusal(chat(bob, name), 403)
        refusal(bob.post("fine_tuning/grpo/initialize", json={"model": str(name)}), 403)

    ok(keyed.chat(llama))
    foreign, usage = map(ok(chat(bob, llama)).get, ("id", "usage"))
    assert usage["prompt_tokens_details"]["cached_tokens"] == 0
    refusal(keyed.grpo("step", **job, batch=[{"sample_ids": [foreign], "reward": 1}]), 404)
    his = ok(bob.post("fine_tuning/grpo/initialize", json={"model": llama, "lora": True}))["job_id"]
    for source in ({"sample_ids": [samples[0].id]}, {"episode": "e"}):
        refusal(bob.post("fine_tuning/grpo/step", json={"batch": [source | {"reward": 1}]}), 404)
    ok(bob.post("fine_tuning/grpo/cancel"))
    assert his not in [state.job_id for state in keyed.client.list_runs()]
    assert run.status().state == keyed.client.get_run(plain).status().state == "running"
    ok(keyed.grpo("cancel"))


def test_files_jobs_groups_and_logs_are_their_users_own(keyed, run, bob, llama):
    job = finished(keyed, submit(keyed, llama, demonstrations(1), n_epochs=1))
    post_group(run)
    routes = [f"files/{job.training_file}{part}" for part in ("", "/content")]
    routes += [f"fine_tuning/jobs/{job.id}{part}" for part in ("", "/events", "/checkpoints")]
    routes += [f"runs/{run.job_id}/{part}" for part in ("groups?step=1", "groups/1", "checkpoints")]
    for route in [*routes, f"processes?job_id={run.job_id}"]:
        assert (keyed.http.get(route).status_code, bob.get(route).status_code) == (200, 404)
    refusal(bob.delete(routes[0]), 404)
    refusal(bob.post(f"fine_tuning/jobs/{job.id}/cancel"), 404)
    refusal(bob.post("fine_tuning/jobs", json={"model": llama, "training_file": job.training_file}), 404)
    assert ok(bob.get("files"))["data"] == ok(bob.get("fine_tuning/jobs"))["data"] == []
    assert run.job_id not in bob.get(keyed.url.replace("v1/", "metrics")).text

    his = ok(bob.post("fine_tuning/grpo/initialize", json={"model": llama, "lora": True}))["job_id"]
    shared = ok(bob.get("processes", params={"job_id": his}))["data"]
    assert [(each["last_lines"], run.job_id in each["job_ids"]) for each in shared] == [(None, False)] * 2
    ok(bob.post("fine_tuning/grpo/cancel"))


def test_without_a_list_of_models_anothers_checkpoint_looks_like_none(server_type, tmp_path, llama):
    with server_type(tmp_path, {"api_keys": {"alice": ALICE, "bob": BOB}}, ALICE) as server:
        folder = shutil.copytree(llama, server.storage / "runs" / "grpo-x" / "checkpoints" / "best")
        for spell in (str, lambda path: f"tests/../{os.path.relpath(path)}"):
            there, missing = (refusal(server.chat(spell(p)), 404) for p in (folder, folder.with_name("none")))
            assert there.replace("best", "none") == missing


def test_only_allowed_models_are_read_and_an_adapter_is_no_way_round(keyed, run, shelf, tiny_model):
    other = str(tiny_model("qwen3"))
    config = shutil.copytree(run.checkpoint("best"), shelf / "adapter") / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": other}))
    for name in (other, "some/model", "/no/such/folder", config.parent):
        assert "not one of this server's" in refusal(keyed.chat(name), 403)


class Trap:
    def __init__(self, sign):
        self.sign = sign

    def __reduce__(self):
        return Path.touch, (self.sign,)


@pytest.mark.parametrize(
    ("config", "index", "cause"),
    [
        ({"model_type": "mine", "auto_map": {"AutoConfig": "code.Mine"}}, None, "custom code"),
        ({"transformers_weights": "adapter_model.bin"}, None, "not a safetensors file"),
        ({}, "adapter_model.bin", "not a safetensors file"),
        ({}, "../other/model.safetensors", "not a safetensors file in it"),
        ({"attn_implementation": "someone/kernel"}, None, "kernel from the hub"),
        ({"_attn_implementation": {"": "someone/kernel"}}, None, "kernel from the hub"),
    ],
)
def test_a_models_own_code_and_pickles_are_never_run(keyed, llama, shelf, tmp_path, config, index, cause):
    folder, sign = shutil.copytree(llama, shelf / tmp_path.name), tmp_path / "ran"
    (folder / "code.py").write_text(f"open({str(sign)!r}, 'w')")
    (folder / "adapter_model.bin").write_bytes(pickle.dumps(Trap(sign)))
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    if index:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"weight": index}}))
    assert cause in refusal(keyed.chat(folder), 400)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "safetensors" in refusal(keyed.chat(folder), 404)
    assert not sign.exists()


def test_a_page_of_another_origin_cannot_drive_a_keyless_server(server, start_run):
    run, here = start_run(), f"127.0.0.1:{server.port}"
    rebound = {"Host": f"site.example:{server.port}"}
    for headers in (
        {"Origin": "https://site.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        rebound,
    ):
        refusal(server.http.post("fine_tuning/grpo/cancel", headers=headers), 403)
    for headers in ({"Origin": f"http://{here}"}, {"Host": "localhost:80"}, {"Host": "[::1]:80"}):
        assert ok(server.http.get(f"runs/{run.job_id}", headers=headers))["state"] == "running"


def test_a_body_past_the_limit_is_refused_with_or_without_a_length(keyed):
    body = bytes(LIMITS["body_bytes"] + 1)
    for content in (body, iter([body])):
        assert "limits.body_bytes" in refusal(keyed.http.post("chat/completions", content=content), 413)


def test_counts_past_their_limits_are_refused(keyed, run):
    (sample,) = run.sample("hello", max_tokens=1)
    item = {"sample_ids": [sample.id], "reward": 1}
    assert "n: " in refusal(keyed.chat(run.model, n=1025), 400)
    assert "at most 4096" in refusal(keyed.grpo("step", batch=[item] * 4097), 400)
    assert "1024 calls" in refusal(
        keyed.grpo("step", job_id=run.job_id, batch=[item | {"sample_ids": [sample.id] * 1025}]), 400
    )
    essay = [{"role": "user", "content": "word " * 500_000}]
    assert "more than twice" in refusal(keyed.chat(run.model, messages=essay), 400)
    for _ in range(2):
        run.sample("hello", n=50, max_tokens=1)
    assert "expired" in refusal(keyed.grpo("step", job_id=run.job_id, batch=[item]), 404)


def test_too_many_waiting_requests_are_refused_until_some_leave(keyed, run):
    with ThreadPoolExecutor() as threads:
        both = [threads.submit(keyed.chat, run.model, {"X-Min-Policy-Version": "1"}, n=40) for _ in range(2)]
        assert "limits.waiting_requests" in refusal(next(as_completed(both)).result(), 429)
        post_group(run)
    assert sorted(request.result().status_code for request in both) == [200, 429]
    ok(keyed.chat(run.model, n=64))
    assert "limits.waiting_requests" in refusal(keyed.chat(run.model, n=65), 413)


def test_a_full_queue_refuses_our_clients_and_holds_dspys(keyed, run, llama):
    options = DSPY_2_6 | {"lora": True, "per_device_train_batch_size": 4}
    old = keyed.client.get_run(ok(keyed.grpo("initialize", model=llama, **options))["job_id"])
    with ThreadPoolExecutor() as threads:
        with frozen(*keyed.children("arbor.trainer")):
            for number in range(3):
                ok(post_fixed(keyed, run, number))
                ok(post_fixed(keyed, old, number))
            held = threads.submit(post_fixed, keyed, old, 3)
            assert "limits.queued_groups" in refusal(post_fixed(keyed, run, 3), 429)
            assert ok(post_fixed(keyed, run, 2))["receipt"]["outcome"] == "duplicate"
            assert old.status().groups["accepted"] == 3
        ok(held.result())
    assert (run.terminate().groups["trained"], old.terminate().groups["trained"]) == (3, 4)


@pytest.mark.parametrize("examples", [5, pytest.param(40, marks=pytest.mark.long)])
def test_no_request_that_the_schema_suggests_gets_a_5xx(keyed, llama, examples):
    schema = schemathesis.openapi.from_dict(
        ok(keyed.http.get(keyed.url.removesuffix("v1/") + "openapi.json"))
    )
    statuses = set()
    for operation in (result.ok() for result in schema.get_all_operations()):
        run = keyed.client.get_run(
            ok(keyed.grpo("initialize", model=llama, lora=True, groups_per_step=1))["job_id"]
        )
        post_group(run)
        strategies = [operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode]

        @hypothesis.seed(0)
        @hypothesis.settings(
            max_examples=examples,
            deadline=None,
            database=None,
            suppress_health_check=list(hypothesis.HealthCheck),
            phases=["generate"],
        )
        @hypothesis.given(hypothesis.strategies.one_of(strategies))
        def send(case):
            # Random names would all stop at the first check.
            if isinstance(case.body, dict):
                case.body.pop("job_id", None)
                case.body |= {"model": llama} if "model" in case.body else {}
                case.body |= {"lora": True} if case.path.endswith("initialize") else {}
                case.body |= {"n": 2} if isinstance(case.body.get("n"), int) and case.body["n"] > 2 else {}
                # A random model writes on to the end of its context.
                if limit := LENGTH_LIMITS.get(case.path):
                    case.body.setdefault(limit, 8)
            if "Min-Policy" in str(case.headers).title():
                case.headers = {}
            response = case.call(
                base_url=keyed.url.removesuffix("/v1/"), headers={"X-API-Key": ALICE}, timeout=120
            )
            assert response.status_code < 500, response.text
            statuses.add(response.status_code)
            if case.path.endswith("initialize") and response.status_code == 200:
                ok(keyed.grpo("cancel"))

        send()
        assert run.cancel().state != "failed"
    assert {200, 400, 404} <= statuses


def test_a_job_waits_for_devices_instead_of_taking_them_from_a_script(keyed, run, llama):
    job = submit(keyed, llama, demonstrations(1), options={"lora": False})
    events = keyed.openai.fine_tuning.jobs.list_events
    eventually(lambda: "The job waits" in events(job.id).data[0].message)
    assert len(list(events(job.id, limit=1))) == 2
    assert run.status().state == "running"
    assert keyed.openai.fine_tuning.jobs.cancel(job.id).status == "cancelled"


def test_a_new_run_parks_its_users_idle_runs_and_nobody_elses(keyed, run, bob, llama, shelf):
    other = str(shutil.copytree(llama, shelf / "other"))
    message = refusal(bob.post("fine_tuning/grpo/initialize", json={"model": other, "lora": True}), 409)
    assert "limits.models" in message
    assert run.job_id not in message
    newer = keyed.client.start_run(other, lora=True)
    assert (run.status().state, newer.status().state, len(keyed.workers())) == ("parked", "running", 1)
    assert "limits.models" in refusal(keyed.chat(run.model), 409)
    assert run.status().state == "parked"


def test_keys_reach_no_log_and_no_stored_file(keyed):
    httpx.get(f"{keyed.url}runs?key={BOB}", headers={"Authorization": f"Bearer {BOB}x"})
    files = [keyed.guard.log, *(file for file in keyed.storage.rglob("*") if file.is_file())]
    assert [file for file in files if re.search(f"{ALICE}|{BOB}".encode(), file.read_bytes())] == []
