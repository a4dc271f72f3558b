"""Children that cannot start, and chores that fail."""

import itertools
import shutil
import sqlite3
from contextlib import closing

import pytest
from safetensors.torch import load_file, save_file

from tests.servers import Server, eventually, ok, refusal


@pytest.fixture(scope="module")
def own_server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("failures")) as server:
        yield server


def test_a_child_that_cannot_start_fails_the_run_with_the_real_cause(own_server, llama, tmp_path):
    broken = shutil.copytree(llama, tmp_path / "broken")
    weights = load_file(broken / "model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, broken / "model.safetensors")
    assert "model.norm.weight" in refusal(own_server.grpo("initialize", model=str(broken), lora=True), 400)
    newest = own_server.client.list_runs()[0]
    assert newest.state == "failed"
    assert "model.norm.weight" in newest.error
    eventually(lambda: not own_server.has_children())


def test_children_that_cannot_even_be_spawned_hang_nobody(own_server, tiny_model):
    logs = own_server.storage / "logs"
    shutil.rmtree(logs, ignore_errors=True)
    logs.touch()
    try:
        assert "logs" in refusal(own_server.chat(tiny_model("qwen3")), 500)
        assert "logs" in refusal(own_server.grpo("initialize", model=str(tiny_model("qwen3"))), 500)
    finally:
        logs.unlink()
    assert not any(run.state == "starting" for run in own_server.client.list_runs())


def test_a_worker_that_cannot_start_is_tried_on_three_ports_and_its_last_words_are_reported(tmp_path, llama):
    script = f'echo "$@" >> {tmp_path}/tries; echo "CUDA error: no kernel image"; exit 3'
    inference = {"engine": "sglang", "command": ["sh", "-c", script, "sh"], "args": ["--page-size", 4]}
    with Server(tmp_path, {"inference": inference}) as server:
        message = refusal(server.grpo("initialize", model=llama, lora=True), 500)
        assert message.startswith("the worker exited with status 3")
        assert message.endswith("CUDA error: no kernel image")
        assert server.client.list_runs()[0].error == message
    tries = [dict(itertools.pairwise(line.split())) for line in (tmp_path / "tries").read_text().splitlines()]
    assert len({flags["--port"] for flags in tries}) == 3
    assert {flags["--page-size"] for flags in tries} == {"4"}


def test_a_trainer_that_cannot_be_set_up_leaves_no_workers_behind(tmp_path, llama):
    # Its sockets lie in this folder, and a socket's path cannot be so long.
    (folder := tmp_path / ("x" * 120)).mkdir()
    with Server(tmp_path, wrapper=["env", f"TMPDIR={folder}"]) as server:
        ok(server.chat(llama))
        assert "ipc" in refusal(server.grpo("initialize", model=llama, lora=True), 500)
        ok(server.http.post("chat/kill"))
        eventually(lambda: not server.has_children(), seconds=30)


def test_housekeeping_goes_on_after_an_error(tmp_path, llama):
    with Server(tmp_path, {"timeouts": {"idle": 1}}) as server:
        with closing(sqlite3.connect(server.storage / "arbor.db", isolation_level=None)) as sql:
            sql.execute("INSERT INTO runs (id, record) VALUES ('damaged', x'00')")
            eventually(lambda: "Housekeeping failed" in server.guard.log.read_text(), seconds=30)
            sql.execute("DELETE FROM runs")
        ok(server.chat(llama))
        eventually(lambda: not server.has_children(), seconds=30)
