import asyncio
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

import arbor
from arbor import ArborError
from tests import tiny
from tests.jobs import demonstrations, submit
from tests.servers import (
    HELLO,
    SGLANG_VERSIONS,
    Server,
    eventually,
    frozen,
    greedy_reply,
    ok,
    post_fixed,
    post_group,
    refusal,
    same_weights,
    seen_from,
    sglang_command,
    small_disk,
)


def same_reply(server, model, other):
    (text, logprobs), (other_text, other_logprobs) = greedy_reply(server, model), greedy_reply(server, other)
    return text == other_text and logprobs == pytest.approx(other_logprobs, abs=1e-4)


def actions(alias):
    return [(event["action"], event["version"]) for event in alias.history]


def version_folders(server):
    return set(server.storage.glob("runs/alias-*/versions/*"))


@contextmanager
def traffic(server, name, clients=6):
    """Gives, for each version, the distinct replies that it gave during the block. None may fail."""
    done, replies = threading.Event(), {}

    def keep_sampling():
        while not done.is_set():
            (sample,) = server.client.sample(name, HELLO, temperature=0, max_tokens=8)
            replies.setdefault(sample.alias_version, []).append(sample.logprobs)

    with ThreadPoolExecutor(clients) as threads:
        samplers = [threads.submit(keep_sampling) for _ in range(clients)]
        try:
            eventually(lambda: replies)
            yield replies
        finally:
            done.set()
    for sampler in samplers:
        sampler.result()


def test_rollbacks_undo_promotions_one_by_one_and_all_is_recorded(server, llama, adapters, name):
    client, models = server.client, [llama, *adapters[:2]]
    for number, model in enumerate(models, start=1):
        assert client.promote(name, model).version == number
        assert same_reply(server, name, model)
    assert not same_reply(server, name, adapters[0])
    for number in (2, 1):
        assert client.roll_back(name).model == models[number - 1]
        assert same_reply(server, name, models[number - 1])
    with pytest.raises(ArborError, match="no earlier version"):
        client.roll_back(name)
    # Equal weights are one version, whatever their name, and promoting the served one adds no step back.
    for model in (f"{name}@3", adapters[1]):
        alias = client.promote(name, model)
    assert (alias.version, alias.previous_version, len(alias.versions)) == (3, 1, 3)
    assert actions(alias) == [
        ("promoted", 1),
        ("promoted", 2),
        ("promoted", 3),
        ("rolled_back", 2),
        ("rolled_back", 1),
        ("promoted", 3),
        ("promoted", 3),
    ]
    assert alias in client.list_aliases()
    assert same_reply(server, f"{name}@2", adapters[0])


def test_a_retried_request_takes_effect_once(server, adapters, name):
    for number, adapter in enumerate(adapters):
        ok(
            server.http.put(
                f"aliases/{name}", json={"model": adapter}, headers={"Idempotency-Key": str(number)}
            )
        )
    for _ in range(2):
        assert (
            ok(server.http.post(f"aliases/{name}/rollback", headers={"Idempotency-Key": "back"}))["version"]
            == 2
        )
    again = server.http.put(f"aliases/{name}", json={"model": adapters[2]}, headers={"Idempotency-Key": "2"})
    assert ok(again)["version"] == 2


def test_every_route_takes_the_name_and_says_which_version_answered(server, adapters, name, service):
    for adapter in adapters[:2]:
        server.client.promote(name, adapter)
    bodies = {
        "chat/completions": {"messages": HELLO, "max_tokens": 2},
        "completions": {"prompt": "hello", "max_tokens": 2},
        "responses": {"input": "hello", "max_output_tokens": 2},
        "messages": {"messages": HELLO, "max_tokens": 2},
    }
    for route, body in bodies.items():
        assert ok(server.http.post(route, json=body | {"model": name}))["alias_version"] == 2
        assert (
            '"alias_version": 2' in server.http.post(route, json=body | {"model": name, "stream": True}).text
        )
    assert ok(server.http.post("messages/count_tokens", json={"model": name, "messages": HELLO}))[
        "input_tokens"
    ]
    assert "alias_version" not in ok(server.chat(adapters[0]))
    assert server.openai.models.retrieve(name).max_model_len > 0
    assert service.create_sampling_client(base_model=name).result().get_base_model()
    with server.client.start_run(name, teacher=name, helpers=[name]) as run:
        assert same_reply(server, run.model, name)
    counts = ok(server.http.get(f"aliases/{name}/traffic"))
    assert [(each["version"], each["replies"]) for each in counts["versions"]] == [(2, 9)]
    assert sum(hour["completion_tokens"] for hour in counts["hours"]) >= 9


def test_an_alias_stays_as_it_is_while_its_run_goes_on_and_is_deleted(server, llama, name):
    def train():
        with server.client.start_run(llama, name=f"{name}-run", lora=True, learning_rate=1e-2) as run:
            post_group(run)
        return run

    run = train()
    alias = server.client.promote(name, f"{name}-run")
    served = greedy_reply(server, name)
    assert same_reply(server, name, f"{name}-run")
    assert {name, run.status().checkpoints["final"]} <= {model.id for model in server.openai.models.list()}
    assert server.openai.models.retrieve(f"{name}-run").id == f"{name}-run"
    train()
    assert not same_reply(server, name, f"{name}-run")
    server.client.promote(name, run.job_id)
    run.delete()
    ok(server.http.post("chat/kill"))
    server.client.roll_back(name)
    assert greedy_reply(server, name)[1] == pytest.approx(served[1], abs=1e-4)
    assert (alias.versions[0]["step"], ok(server.chat(name))["policy_version"]) == (1, 1)


def test_a_live_run_is_promoted_as_it_is_now_and_answers_to_its_name(server, start_run, name):
    post_group(run := start_run(name=f"{name}-run", learning_rate=1e-2))
    run.update_model()
    server.client.promote(name, run.model)
    assert same_reply(server, name, run.model)
    assert run.step(server.client.sample(f"{name}-run", "hello", n=4, max_tokens=6), range(4)).exact == 4
    run.update_model()
    assert not same_reply(server, name, run.model)


def test_names_that_would_be_ambiguous_are_refused_or_leave_the_model_alone(
    server, llama, start_run, adapters, name, tmp_path, monkeypatch
):
    start_run(name=f"{name}-run")
    with pytest.raises(ArborError, match="is a run's"):
        server.client.promote(f"{name}-run", llama)
    for bad in ("a b", "a@1", "-a", "é", "a" * 65, "org/model", ".."):
        with pytest.raises(ArborError, match="alias"):
            server.client.promote(bad, llama)
    server.client.promote(name, adapters[0])
    with pytest.raises(ArborError, match="is an alias's"):
        start_run(name=name)
    with pytest.raises(ArborError, match="keeps only the versions 1"):
        server.client.promote(name, f"{name}@2")
    monkeypatch.chdir(tmp_path)
    Path(name).mkdir()
    assert server.client.sample(name, "hello", max_tokens=1)[0].alias_version == 1
    shutil.copytree(adapters[1], f"{name}-run")
    with pytest.raises(ArborError, match="is a folder here, and also a run"):
        server.client.promote(name, f"{name}-run")
    assert server.client.promote(name, f"./{name}-run").version == 2
    post_group(run := start_run(name=llama, learning_rate=1e-2))
    run.update_model()
    assert not same_reply(server, llama, run.model)


def test_a_model_that_does_not_load_changes_nothing(server, adapters, name, tmp_path):
    broken = shutil.copytree(adapters[0], tmp_path / "broken")
    (broken / "adapter_model.safetensors").write_bytes(b"cut")
    for model in (broken, tmp_path / "missing"):
        with pytest.raises(ArborError):
            server.client.promote(name, model)
    assert name not in [alias.name for alias in server.client.list_aliases()]
    before = server.client.promote(name, adapters[0])
    with pytest.raises(ArborError, match="damaged"):
        server.client.promote(name, broken)
    assert server.client.get_alias(name) == before


def test_versions_beyond_the_limit_and_deleted_aliases_free_their_weights(server, adapters, name):
    others = version_folders(server)
    for adapter in adapters:
        server.client.promote(name, adapter)
    alias = server.client.configure_alias(name, keep_versions=2)
    assert [each["kept"] for each in alias.versions] == [False, True, True]
    eventually(lambda: {folder.name for folder in version_folders(server) - others} == {"2", "3"})
    assert server.client.roll_back(name).previous_version is None
    server.client.delete_alias(name)
    assert version_folders(server) <= others
    assert "no alias" in refusal(server.chat(name), 404)


def test_a_users_folder_may_be_overwritten_and_a_base_in_the_storage_stays(
    light_server, llama, name, tmp_path
):
    server, client, folder = light_server, light_server.client, tiny.make_model(tmp_path / "model", seed=1)
    client.promote(name, folder)
    first = greedy_reply(server, name)
    shutil.rmtree(folder)
    client.promote(name, tiny.make_model(folder, seed=2))
    assert greedy_reply(server, name) != first
    client.roll_back(name)
    assert greedy_reply(server, name)[1] == pytest.approx(first[1], abs=1e-4)

    with client.start_run(llama, name=f"{name}-full", groups_per_step=1) as full:
        ok(post_fixed(server, full, 0))
    with client.start_run(full.job_id, lora=True, groups_per_step=1) as adapted:
        ok(post_fixed(server, adapted, 0))
    client.promote(name, adapted.job_id)
    adapted.delete()
    client.promote(name, full.job_id)
    for attempt in (
        full.delete,
        lambda: full.delete_checkpoint("final"),
        lambda: client.start_run(llama, name=f"{name}-full"),
    ):
        with pytest.raises(ArborError, match=f"the alias {name} (has|is built)"):
            attempt()
    with (
        client.start_run(name, lora=True) as on_the_alias,
        pytest.raises(ArborError, match=on_the_alias.job_id),
    ):
        client.delete_alias(name)
    on_the_alias.delete()
    client.delete_alias(name)
    full.delete()


def test_with_room_for_one_model_no_request_fails_and_no_run_takes_the_workers(
    server_type, llama, adapters, name, tmp_path
):
    other = str(tiny.make_model(tmp_path / "other", seed=1))
    with server_type(tmp_path, {"limits": {"models": 1}, "inference": {"max_total_tokens": 4096}}) as server:
        client, models = server.client, [llama, other, adapters[0]]
        expected = [greedy_reply(server, model)[1] for model in models]
        client.promote(name, llama)
        with traffic(server, name) as replies:
            for model in [*models[1:], *models[1:]]:
                replies_before = len(replies.get(version := client.promote(name, model).version, []))
                eventually(lambda: len(replies.get(version, [])) > replies_before)  # noqa: B023
            client.roll_back(name)
            client.roll_back(name)
            post_group(run := client.start_run(name))
            run.terminate()
        for version, logprobs in enumerate(expected, start=1):
            assert all(each == pytest.approx(logprobs, abs=1e-4) for each in replies[version])
        with pytest.raises(ArborError, match="held by an alias"):
            client.start_run(other, lora=True)


def test_neither_a_busy_candidate_nor_a_restart_keeps_an_alias_from_its_place(
    server_type, llama, name, tmp_path
):
    def rate(count):
        for number, reply in enumerate(client.sample(name, HELLO, n=count, max_tokens=4)):
            client.feedback(name, reply, number % 2)

    with server_type(tmp_path, {"limits": {"models": 1}}) as server:
        client = server.client
        for model in (llama, tiny.make_model(tmp_path / "other", seed=1)):
            client.promote(name, model)
        client.configure_alias(name, keep_replies_hours=1)
        candidate = client.start_candidate(name, groups_per_step=2)
        with traffic(server, name, clients=2):
            with frozen(*server.children("arbor.trainer")):
                rate(4)
                assert client.roll_back(name).version == 1
            eventually(lambda: candidate.status().state == "queued")
        job = submit(server, tiny.make_model(tmp_path / "third", seed=2), demonstrations(4), n_epochs=1000)
        server.__exit__()
        server.start()
        eventually(lambda: "an alias" in (client.get_run(job.id).status().waiting_for or ""))
        rate(2)
        server.openai.fine_tuning.jobs.cancel(job.id)
        client.promote(name, f"{name}@2")
        assert candidate.terminate().groups["trained"] == 6


@pytest.mark.parametrize(
    "engine", ["builtin", pytest.param("sglang", marks=[pytest.mark.sglang, pytest.mark.long])]
)
def test_a_candidate_that_needs_other_workers_gets_them_and_shares_them(
    server_type, tiny_model, engine, name, tmp_path
):
    """Workers that only sample have no room for adapters: SGLang's for any, and the built-in for experts'."""
    config = {"limits": {"models": 1}, "inference": {"engine": engine}}
    if engine == "sglang":
        config["inference"]["command"], server_type = sglang_command(SGLANG_VERSIONS[0]), Server
    with server_type(tmp_path, config) as server:
        client = server.client
        client.promote(name, tiny_model("qwen2_moe" if engine == "builtin" else "llama"))
        client.configure_alias(name, keep_replies_hours=1)
        (first_worker,) = server.workers()
        with traffic(server, name, clients=3) as replies:
            candidate = client.start_candidate(name, learning_rate=1e-2)
            for reward, reply in enumerate(client.sample(name, HELLO, n=2, max_tokens=4)):
                client.feedback(name, reply, reward)
            candidate.update_model()
            client.promote(name, candidate.model, TASKS, reward=says_yes, max_completion_length=2)
            eventually(lambda: 2 in replies)
        (worker,) = server.workers()
        assert (worker != first_worker, candidate.status().state) == (True, "running")
        assert same_reply(server, name, candidate.model)


@pytest.fixture(scope="module")
def yes_and_no(tmp_path_factory):
    return [tiny.make_scripted_model(tmp_path_factory.mktemp(word), [[word]]) for word in ("Yes", "No")]


TASKS = [{"prompt": f"question {number}"} for number in range(12)]


def says_yes(completions, **_):
    return [text == "Yes" for text in completions]


def test_a_gate_lets_through_only_what_the_evaluation_allows(light_server, yes_and_no, name):
    client, (yes, no) = light_server.client, yes_and_no
    with pytest.raises(ArborError, match="first promote"):
        client.promote(name, yes, TASKS, reward=says_yes)
    client.promote(name, no)
    for arguments, problem in [({"require": "better"}, "needs tasks"), ({"require": "best"}, "require is")]:
        with pytest.raises(ArborError, match=problem):
            client.promote(name, yes, **arguments)
    with pytest.raises(ArborError, match="verdict is unclear"):
        client.promote(name, no, TASKS, reward=says_yes, require="better")

    async def promote():
        async with arbor.AsyncClient(light_server.url) as other:
            return await other.promote(name, yes, TASKS, reward=says_yes, require="better")

    assert asyncio.run(promote()).history[-1]["gate"]["difference"] == 1
    with pytest.raises(ArborError, match="verdict is worse") as refused:
        client.promote(name, no, TASKS, reward=says_yes)
    assert refused.value.code == "promotion_refused"
    alias = client.get_alias(name)
    assert actions(alias) == [("promoted", 1), ("refused", 1), ("promoted", 2), ("refused", 1)]
    assert client.roll_back(name).version == 1

    with pytest.raises(ArborError, match="no model can be found worse"):
        client.promote(name, yes, TASKS[:3], reward=says_yes)

    def while_it_moves(completions, **_):
        client.promote(name, yes)
        return [1] * len(completions)

    with pytest.raises(ArborError, match="moved on from version 1"):
        client.promote(name, no, TASKS, reward=while_it_moves)


@pytest.mark.faults
def test_on_a_full_disk_an_alias_answers_rolls_back_and_revokes_but_takes_nothing_new(
    tmp_path, adapters, name
):
    with Server(tmp_path, wrapper=small_disk(tmp_path / "storage")) as server:
        client, filler = server.client, Path(seen_from(server, server.storage), "filler")
        for adapter in adapters[:2]:
            client.promote(name, adapter)
        client.configure_alias(name, keep_replies_hours=1)
        key = client.create_key(alias=name)
        with pytest.raises(OSError, match="No space"):
            filler.write_bytes(bytes(2**24))

        assert same_reply(server, name, adapters[1])
        ok(server.http.get(f"aliases/{name}/traffic"))
        with pytest.raises(ArborError) as refused:
            client.promote(name, adapters[2])
        assert refused.value.code == "storage_full"
        assert client.roll_back(name).version == 1
        client.revoke_key(key)
        assert same_reply(server, name, adapters[0])

        filler.unlink()
        alias = client.promote(name, adapters[2])
        assert (alias.previous_version, alias.keys) == (1, [])
        assert same_reply(server, name, adapters[2])
        versions = ok(server.http.get(f"aliases/{name}/traffic"))["versions"]
        assert [each["replies"] for each in versions] == [1, 1, 1]


def test_the_commands_find_the_storages_server(server, adapters, name, tmp_path):
    (tmp_path / "tasks.jsonl").write_text('{"prompt": "hello"}\n' * 4)
    (tmp_path / "reward.py").write_text("def one(completions, **_):\n    return [1] * len(completions)\n")

    def command(*words):
        words = [sys.executable, "-m", "arbor.cli", *words, "--storage", str(server.storage)]
        return subprocess.run(words, capture_output=True, text=True, cwd=tmp_path, timeout=120)

    gate = ["--data", "tasks.jsonl", "--reward", "reward.py:one", "-o", "max_completion_length=2"]
    assert f"{name} serves version 1" in command("promote", name, adapters[0]).stdout
    refused = command("promote", name, adapters[1], *gate, "--require", "better")
    assert (refused.returncode, f"{name} stays as it is" in refused.stderr) == (1, True)
    assert "A rollback would serve version 1" in command("promote", name, adapters[1], *gate).stdout
    assert "serves version 1" in command("rollback", name).stdout
    command("export", server.client.get_alias(name).versions[0]["path"], "exported")
    assert same_weights(tmp_path / "exported", adapters[0])
