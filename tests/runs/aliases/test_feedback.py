import json
import re
from pathlib import Path

import httpx
import openai
import pytest

import arbor
from arbor import ArborError
from tests import tiny
from tests.servers import HELLO, eventually, greedy_reply, groups_of, ok, refusal

KEYS = {"alice": "key-of-alice", "bob": "key-of-bob"}


@pytest.fixture(scope="module")
def server(server_type, tmp_path_factory):
    with server_type(tmp_path_factory.mktemp("feedback"), {"api_keys": KEYS}, KEYS["alice"]) as server:
        yield server


@pytest.fixture
def alias(server, adapters, name):
    server.client.promote(name, adapters[0])
    server.client.configure_alias(name, keep_replies_hours=1)
    return name


def is_on_disk(server, text):
    return any(text.encode() in file.read_bytes() for file in server.storage.rglob("*") if file.is_file())


def rated(server, alias, rewards):
    replies = server.client.sample(alias, "hello", n=len(rewards), max_tokens=6, return_token_ids=True)
    for reply, reward in zip(replies, rewards, strict=True):
        assert server.client.feedback(alias, reply, reward) == "stored"
    return replies


def test_feedback_from_before_and_after_its_start_trains_a_candidate_once_on_the_exact_tokens(server, alias):
    client, served = server.client, greedy_reply(server, alias)
    replies = rated(server, alias, [True, False])
    candidate = client.start_candidate(alias, groups_per_step=4, learning_rate=1e-2)
    with pytest.raises(ArborError, match=f"{candidate.job_id} is the candidate"):
        client.start_candidate(alias)
    replies += rated(server, alias, [0.5, 1])
    assert client.feedback(alias, replies[0].id.removesuffix(":0"), 1) == "duplicate"
    state = candidate.update_model()
    assert (state.groups["trained"], state.warnings, client.get_alias(alias).candidate) == (
        4,
        [],
        candidate.job_id,
    )
    assert state.metrics["logprob_gap"] < 1e-4 < state.metrics["grad_norm"]
    items = [group["items"][0] for group in groups_of(server, candidate.job_id)]
    assert [item["reward"] for item in items] == [1, 0, 0.5, 1]
    assert [item["calls"][0]["completion_tokens"] for item in items] == [
        len(each.token_ids) for each in replies
    ]
    assert greedy_reply(server, alias)[1] == pytest.approx(served[1], abs=1e-4)
    assert greedy_reply(server, candidate.model)[1] != pytest.approx(served[1], abs=1e-4)

    candidate.terminate()
    assert client.feedback(alias, replies[0], False) == "changed"
    with client.start_candidate(alias) as second:
        assert [group["rewards"] for group in groups_of(server, second.job_id)] == [[0], [0.5], [1], [0]]
    (counts,) = ok(server.http.get(f"aliases/{alias}/traffic"))["versions"]
    assert (counts["feedback"], counts["reward_sum"]) == (4, 1.5)


def test_a_candidate_leaves_out_the_tokens_of_another_tokenizer(server, alias, tmp_path):
    with server.client.start_candidate(alias) as candidate:
        server.client.promote(alias, tiny.make_scripted_model(tmp_path, [["Yes", "No"]]))
        rated(server, alias, [1])
        server.client.roll_back(alias)
        rated(server, alias, [1])
    state = candidate.status()
    assert (state.groups["accepted"], ["another tokenizer" in each for each in state.warnings]) == (1, [True])


def test_a_named_candidate_goes_on_with_the_feedback_of_a_new_alias(server, adapters, name):
    for total in (2, 4):
        server.client.promote(name, adapters[0])
        server.client.configure_alias(name, keep_replies_hours=1)
        first, second = server.client.sample(name, "hello", n=2, max_tokens=2)
        outcomes = [
            server.client.feedback(name, each, 1) for each in (first, [first, second], [second, first])
        ]
        assert outcomes == ["stored", "stored", "duplicate"]
        with pytest.raises(ArborError, match="baseline"):
            server.client.start_candidate(name, baseline="group")
        assert server.client.start_candidate(name, name=f"{name}-run").terminate().groups["accepted"] == total
        server.client.delete_alias(name)


def test_feedback_stays_within_its_limit_and_leaves_room_for_new_replies(server_type, llama, tmp_path):
    with server_type(tmp_path, {"limits": {"sample_bytes": 400_000}}) as server:
        client = server.client
        client.promote("app", llama)
        client.configure_alias("app", keep_replies_hours=1)
        for round in range(12):
            for reply in client.sample("app", f"{round} " + "long " * 200, n=8, max_tokens=2):
                client.feedback("app", reply, 1)
        assert 8 < client.export_feedback("app", tmp_path / "kept") < 96
    assert next(server.storage.glob("runs/alias-*/data/samples/samples.db")).stat().st_size < 500_000


def test_a_retry_after_a_promotion_gets_its_reply_with_the_version_that_gave_it(server, alias, adapters):
    first = ok(server.chat(alias, {"Idempotency-Key": "once"}))
    server.client.promote(alias, adapters[1])
    again = ok(server.chat(alias, {"Idempotency-Key": "once"}))
    assert (again["choices"], again["alias_version"]) == (first["choices"], 1)


def test_replies_are_kept_only_when_asked_for_and_only_for_their_time(server, adapters, name, tmp_path):
    client, secret = server.client, f"secret of {name}"
    client.promote(name, adapters[0])
    (early,) = client.sample(name, secret, max_tokens=2)
    for attempt in (lambda: client.feedback(name, early, 1), lambda: client.start_candidate(name)):
        with pytest.raises(ArborError, match="keeps no replies"):
            attempt()
    client.configure_alias(name, keep_replies_hours=1)
    (private,) = client.sample(name, secret, max_tokens=2, store=False)
    assert not is_on_disk(server, secret)
    liked, unrated = client.sample(name, secret, max_tokens=2, n=2)
    client.feedback(name, liked, 1)
    assert (is_on_disk(server, secret), client.export_feedback(name, tmp_path / "kept")) == (True, 1)
    assert json.loads((tmp_path / "kept").read_text())["messages"][0]["content"] == secret

    assert client.configure_alias(name, keep_versions=5).keep_replies_hours == 1
    client.configure_alias(name, keep_replies_hours=1 / 3600)
    eventually(lambda: not is_on_disk(server, secret))
    for reply in (early, private, liked, unrated):
        with pytest.raises(ArborError, match="has no reply"):
            client.feedback(name, reply, 0)
    assert client.export_feedback(name, tmp_path / "later") == 0
    client.configure_alias(name, keep_replies_hours=1)
    rated(server, name, [1])


def test_bad_feedback_is_refused(server, alias):
    reply = ok(server.chat(alias))["id"]
    for body, problem in [
        ({}, "either a reward or a label"),
        ({"reward": 1, "label": True}, "either a reward or a label"),
        ({"label": "no"}, "label"),
        ({"reward": 1e300}, "reward"),
        ({"reward": 1, "response_id": [reply, f"{reply}:0"]}, "twice"),
    ]:
        assert problem in refusal(
            server.http.post(f"aliases/{alias}/feedback", json={"response_id": reply} | body), 400
        )


def test_an_applications_key_only_samples_its_alias_and_sends_feedback(server, alias, llama):
    server.client.promote(other := f"{alias}-other", llama)
    key = server.client.create_key(alias=alias, label="phone")
    assert not is_on_disk(server, key.removeprefix("arbor-alias-"))
    with openai.OpenAI(base_url=server.url, api_key=key) as sdk, arbor.Client(server.url, key) as application:
        first = sdk.responses.create(model=alias, input="hello", max_output_tokens=2)
        second = sdk.responses.create(
            model=alias, input="more", previous_response_id=first.id, max_output_tokens=2
        )
        owners = server.openai.responses.create(model=other, input="secret", max_output_tokens=2)
        with pytest.raises(openai.NotFoundError):
            sdk.responses.create(model=alias, input="more", previous_response_id=owners.id)
        assert application.feedback(alias, [first.id, second.id], True) == "stored"

    root = server.url.removesuffix("/v1/")
    paths = ok(server.http.get(f"{root}/openapi.json"))["paths"]
    paths |= {
        path: ["get", "post"] for path in ("/", "/openapi.json", "/runs/x/episodes/y/v1/chat/completions")
    }
    paths[f"/v1/aliases/{other}/feedback"] = ["post"]
    bodies = {
        "chat/completions": {"messages": HELLO},
        "completions": {"prompt": "a"},
        "responses": {"input": "a"},
    }
    bodies["messages"] = {"messages": HELLO, "max_tokens": 1}
    with httpx.Client(base_url=root, headers={"X-API-Key": key}) as http:
        not_refused = {
            (method, path)
            for path, methods in paths.items()
            for method in methods
            if http.request(method, re.sub(r"\{.*?\}", alias, path)).status_code != 403
            and "/downloads/" not in path
        }
        allowed = [*bodies, "aliases/{name}/feedback"]
        assert not_refused == {("get", "/health"), *(("post", f"/v1/{route}") for route in allowed)}
        for route, body in bodies.items():
            for model in (other, llama, f"{alias}@1"):
                assert http.post(f"/v1/{route}", json=body | {"model": model}).status_code == 403

        (listed,) = server.client.get_alias(alias).keys
        assert (listed["label"], listed.keys()) == ("phone", {"id", "label", "created_at"})
        server.client.revoke_key(key)
        assert "revoked" in refusal(
            http.post("/v1/chat/completions", json={"model": alias, "messages": HELLO}), 401
        )


def test_another_users_alias_is_invisible_and_leaves_its_name_free(server, alias, llama):
    server.client.create_key(alias)
    (key,) = server.client.get_alias(alias).keys
    weights = server.client.get_alias(alias).versions[0]["path"]
    assert Path(weights).is_dir()
    paths = ok(server.http.get(server.url.replace("v1/", "openapi.json")))["paths"]
    bodies = {"feedback": {"response_id": "a", "reward": 1}, "versions": {"model": llama}}
    with httpx.Client(base_url=server.url, headers={"X-API-Key": KEYS["bob"]}, timeout=60) as bob:
        assert ok(bob.get("aliases"))["data"] == []
        assert alias not in bob.get("models").text
        for path in (path for path in paths if path.startswith(("/v1/aliases/", "/v1/keys/"))):
            route = path.removeprefix("/v1/").format(name=alias, revoked_id=key["id"])
            for method in paths[path].keys() - {"put"}:
                refusal(bob.request(method, route, json=bodies.get(path.rpartition("/")[2], {})), 404)
        for model in (alias, f"{alias}@1", weights):
            refusal(bob.post("chat/completions", json={"model": model, "messages": HELLO}), 404)
        assert ok(bob.put(f"aliases/{alias}", json={"model": llama}))["version"] == 1
    assert server.client.get_alias(alias).model != llama


def test_keys_feedback_and_traffic_outlast_a_restart_but_a_key_not_its_user(server_type, llama, tmp_path):
    with server_type(tmp_path, {"api_keys": KEYS}, KEYS["alice"]) as server:
        server.client.promote("app", llama)
        server.client.configure_alias("app", keep_replies_hours=1)
        application = arbor.Client(server.url, server.client.create_key("app"), retry_seconds=0)
        candidate = server.client.start_candidate("app")
        first, second = application.sample("app", "hello", n=2, max_tokens=4)
        application.feedback("app", first, 1)
        server.__exit__()
        server.start()
        application.close()
        application = arbor.Client(server.url, application._connection.key)
        application.feedback("app", second, 0)
        assert candidate.terminate().groups["trained"] == 2
        assert ok(server.http.get("aliases/app/traffic"))["versions"][0]["replies"] == 2
        server.__exit__()
        server.start({"api_keys": {"bob": KEYS["bob"]}})
        with pytest.raises(ArborError, match="revoked"):
            arbor.Client(server.url, application._connection.key).sample("app", "hello")
