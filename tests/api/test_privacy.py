"""With no setting changed, another account on the machine gets nothing, and an agent only its episode."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import httpx
import psutil
import pytest

import arbor
from arbor.api.connections import is_held_by_own_process, owner_in_kernel
from arbor.config.server import Limits
from arbor.runs.kinds import decode_record
from arbor.store.storage import Storage
from tests.jobs import demonstrations, jsonl
from tests.servers import (
    HELLO,
    SGLANG_RELEASES,
    Server,
    eventually,
    is_gone,
    key_among,
    ok,
    post_group,
    refusal,
    sglang_command,
)

NOBODY = 65534
AS_NOBODY = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
USERS_KEY = "the-key-of-alice"
needs_another_account = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another account")


def as_nobody(script, *arguments, given=""):
    command = [*AS_NOBODY, "bash", "-c", script, "bash", *map(str, arguments)]
    done = subprocess.run(command, input=given, capture_output=True, errors="replace", cwd="/", timeout=60)
    return done.stdout


def request_of(method, path, *headers, body=""):
    lines = [f"{method} {path} HTTP/1.1", "Host: 127.0.0.1", "Connection: close", *headers]
    return "\r\n".join([*lines, "Content-Type: application/json", f"Content-Length: {len(body)}", "", body])


def answer_to_nobody(port, request):
    return as_nobody("exec 3<>/dev/tcp/127.0.0.1/$1; cat >&3; timeout 5 cat <&3", port, given=request)


def routes_of(server, run):
    """Every route but /health and download links, with the run's own id wherever one is named."""
    paths = ok(server.http.get(server.url.replace("v1/", "openapi.json")))["paths"]
    paths |= {path: ["get"] for path in ("/", "/dashboard/main.js", "/openapi.json", "/other")}
    return [
        (method.upper(), re.sub(r"\{.*?\}", "1", re.sub(r"\{(job|run|model)_id\}", run.job_id, path)))
        for path, methods in paths.items()
        for method in methods
        if path != "/health" and "/downloads/" not in path
    ]


@pytest.fixture
def public_folder():
    """pytest's own folders are private, which would hide a leak."""
    folder = Path(tempfile.mkdtemp())
    folder.chmod(0o755)
    yield folder
    shutil.rmtree(folder)


@needs_another_account
def test_every_route_refuses_another_account(server, start_run):
    run = start_run()
    claim = "X-Forwarded-For: 127.0.0.1"
    statuses = {
        (method, path): answer_to_nobody(server.port, request_of(method, path, claim)).split()[1]
        for method, path in routes_of(server, run)
    }
    assert len(statuses) > 70
    assert set(statuses.values()) == {"403"}
    assert "only the account that started it" in answer_to_nobody(server.port, request_of("GET", "/v1/runs"))
    assert run.status().state == "running"


@needs_another_account
def test_another_account_gains_nothing_by_hanging_up_at_once(server, start_run):
    """The kernel shows root as the owner of a closed socket."""
    run = start_run()
    request = request_of("POST", "/v1/fine_tuning/grpo/cancel", body=json.dumps({"job_id": run.job_id}))
    server.process.suspend()
    try:
        as_nobody("cat >/dev/tcp/127.0.0.1/$1", server.port, given=request)
    finally:
        server.process.resume()
    post_group(run)
    assert run.update_model().state == "running"


@needs_another_account
def test_allow_unauthenticated_lets_other_accounts_in(server_type, tmp_path):
    with server_type(tmp_path, {"allow_unauthenticated": True}) as server:
        assert answer_to_nobody(server.port, request_of("GET", "/v1/runs")).split()[1] == "200"


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_both_ways_of_finding_a_connections_owner_agree(host):
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, 0), family=family)
    except OSError:
        pytest.skip("this machine has no such address")
    with listener, socket.create_connection(listener.getsockname()[:2]) as client:
        ends = client.getsockname()[:2], client.getpeername()[:2]
        assert owner_in_kernel(*ends) == (os.geteuid() if sys.platform == "linux" else None)
        assert is_held_by_own_process(*ends)
        # A listening socket on the client's port is not the client's.
        assert owner_in_kernel(ends[1], (host, 1)) is None
        client.close()
        assert (owner_in_kernel(*ends), is_held_by_own_process(*ends)) == (None, False)


@needs_another_account
@pytest.mark.parametrize(
    "inference",
    [
        pytest.param({"workers": 2}, marks=pytest.mark.faults, id="builtin"),
        *(
            pytest.param({"engine": "sglang", "command": sglang_command(*each.values)}, marks=each.marks)
            for each in SGLANG_RELEASES
        ),
    ],
)
def test_no_file_process_or_port_gives_another_account_anything(public_folder, llama, inference):
    (public_folder / "storage").mkdir(mode=0o755)
    with Server(public_folder, {"inference": inference}) as server:
        run = server.client.start_run(llama, lora=True, groups_per_step=1, name="our-secret-plan")
        post_group(run)
        run.checkpoint("saved")
        server.openai.files.create(file=("a.jsonl", jsonl(demonstrations(1)).encode()), purpose="fine-tune")
        assert as_nobody("find $1 -mindepth 1 -readable ! -name '.*.reserve'", server.storage) == ""

        (key,) = {key_among(flags) for flags in server.supervised("--port").values()}
        seen = as_nobody("cat /proc/[0-9]*/cmdline /proc/[0-9]*/environ")
        assert "--model-path" in seen
        assert key not in seen
        assert "our-secret-plan" not in seen

        ports = [int(flags["--port"]) for flags in server.supervised("--port").values()]
        for port in ports:
            for path in (
                "/server_info",
                "/get_server_info",
                "/model_info",
                "/get_model_info",
                "/workers",
                "/v1/models",
            ):
                answer = answer_to_nobody(port, request_of("GET", path))
                assert key not in answer
                assert run.job_id not in answer, path


def test_a_storage_that_others_could_read_is_made_private(tmp_path):
    root, database = tmp_path / "storage", tmp_path / "elsewhere.db"
    Storage(root, Limits(), decode_record, database).close()
    (root / "notes.txt").touch()
    for path in [root, database, *root.iterdir()]:
        path.chmod(0o755)
    Storage(root, Limits(), decode_record, database).close()
    still_open = {path.name for path in [root, database, *root.iterdir()] if path.stat().st_mode & 0o077}
    assert still_open == {"storage", "notes.txt"}


@needs_another_account
def test_a_storage_with_another_accounts_folders_is_refused_at_the_start(public_folder):
    Storage(public_folder, Limits(), decode_record).close()
    for path in [public_folder, *public_folder.iterdir()]:
        os.chown(path, 0 if path.name == "runs" else NOBODY, -1)
    with ProcessPoolExecutor(1, get_context("fork"), os.setuid, (NOBODY,)) as nobody:
        refused = nobody.submit(Storage, public_folder, Limits(), decode_record).exception()
    assert f"cannot write to {public_folder / 'runs'}" in str(refused)


@pytest.fixture(params=[None, USERS_KEY], ids=["keyless", "keyed"])
def own_server(request, server_type, tmp_path):
    config = {"api_keys": {"alice": request.param}} if request.param else {}
    with server_type(tmp_path, config, request.param) as server:
        yield server


def sample_at(url, key):
    body = {"model": "any", "messages": HELLO, "max_tokens": 2}
    return httpx.post(f"{url}/chat/completions", json=body, headers={"Authorization": f"Bearer {key}"})


def test_an_episodes_key_samples_in_its_episode_while_that_lasts_and_does_nothing_else(own_server, llama):
    server, episodes, one_at_a_time = own_server, [], threading.Lock()

    def rollout(task, episode):
        with one_at_a_time:
            episodes.append(episode)
            if len(episodes) == 2:
                first = episodes[0]
                eventually(lambda: sample_at(first.base_url, first.api_key).status_code == 401)
                refusal(sample_at(first.base_url, episode.api_key), 401)
                refusal(sample_at(f"{episode.base_url}/other/v1", episode.api_key), 401)
                try_every_other_route(episode)
            return ok(sample_at(episode.base_url, episode.api_key))["usage"]["total_tokens"] + len(episodes)

    def try_every_other_route(episode):
        routes = routes_of(server, server.client.get_run(episode.model))
        routes += [("GET", f"/v1/runs/{episode.model}/episodes/{episode.name}")]
        for header in ("X-API-Key", "Authorization"):
            value = f"Bearer {episode.api_key}" if header == "Authorization" else episode.api_key
            with httpx.Client(base_url=server.url.removesuffix("/v1/"), headers={header: value}) as agent:
                assert {agent.request(*route).status_code for route in routes} == {403}

    sizes = {"steps": 1, "group_size": 2, "groups_per_step": 1}
    result = arbor.train(llama, [0], rollout, client=server.client, **sizes)
    assert (len(episodes), result.left_out, result.failed) == (2, {}, {})
    assert not any(USERS_KEY in value for value in episodes[0].env.values())
    refusal(sample_at(episodes[1].base_url, episodes[1].api_key), 401)


def test_an_episodes_key_outlasts_a_restart_but_not_its_post_or_its_script(own_server, llama):
    server, options = own_server, {"lora": True, "name": "mine"}
    run = server.client.start_run(llama, **options)
    names = ["posted", "closed", "abandoned"]
    keys = dict(zip(names, run.open_episodes(names), strict=True))

    def statuses():
        address = server.url.replace("v1/", f"runs/{run.job_id}/episodes")
        return [sample_at(f"{address}/{name}/v1", key).status_code for name, key in keys.items()]

    assert statuses() == [200, 200, 200]
    run.step(["posted"], [1])
    assert [len(each.sample_ids) for each in run.close_episodes(["closed", "unused"])] == [1, 0]
    server.kill()
    server.start()
    assert statuses() == [401, 401, 200]
    assert not any(keys["abandoned"].encode() in file.read_bytes() for file in server.storage.rglob("*.db*"))
    run._hold.release(KeyboardInterrupt())
    eventually(lambda: statuses() == [401, 401, 401])
    # Another process, which holds no run, can still open an episode and post it. That revives no key.
    other = server.client.get_run(run.job_id)
    (keys["new"],) = other.open_episodes(["new"])
    assert statuses() == [401, 401, 401, 200]
    other.step(["new"], [1])
    assert statuses() == [401] * 4
    ok(server.grpo("initialize", model=llama, holder="another script", **options))
    assert statuses() == [401] * 4


@needs_another_account
def test_an_agent_that_runs_as_another_account_samples_with_its_episodes_key(server, start_run):
    run = start_run()
    path, body = f"/runs/{run.job_id}/episodes/e/v1/chat/completions", {"model": "any", "messages": HELLO}
    request = request_of(
        "POST", path, f"X-API-Key: {run.open_episodes(['e'])[0]}", body=json.dumps(body | {"max_tokens": 1})
    )
    assert answer_to_nobody(server.port, request).split()[1] == "200"


def test_agents_never_see_the_users_key_and_end_with_a_command_that_is_killed(server_type, tmp_path, llama):
    (tmp_path / "tasks.jsonl").write_text("1\n2\n")
    agent = "env > env-$$; setsid sleep 600 & echo $! $$ > $$.part; mv $$.part pids-$$; sleep 600"
    with server_type(tmp_path, {"api_keys": {"alice": USERS_KEY}}, USERS_KEY) as server:
        flags = ["--model", llama, "--data", "tasks.jsonl", "--agent", agent, "--url", server.url]
        flags += ["-o", "group_size=3", "-o", "groups_per_step=1", "-o", "max_staleness=0"]
        variables = {"ARBOR_API_KEY": USERS_KEY, "TINKER_API_KEY": f"tml-{USERS_KEY}", "MY_TOOL": "stays"}
        command = [sys.executable, "-m", "arbor.cli", "train", *flags]
        with subprocess.Popen(command, cwd=tmp_path, env=os.environ | variables) as script:
            try:
                eventually(lambda: len(list(tmp_path.glob("pids-*"))) == 3)
                pids = [int(pid) for file in tmp_path.glob("pids-*") for pid in file.read_text().split()]
                agents = list(map(psutil.Process, pids))
            finally:
                script.kill()
    eventually(lambda: all(map(is_gone, agents)), seconds=10)
    for file in tmp_path.glob("env-*"):
        assert "MY_TOOL=stays" in file.read_text()
        assert USERS_KEY not in file.read_text()
