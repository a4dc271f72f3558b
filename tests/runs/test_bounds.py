"""All that is stored is bounded in bytes, and a full disk can be freed."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from arbor.processes.logs import trim_logs
from tests import instant_worker
from tests.jobs import demonstrations, jsonl, upload
from tests.servers import Server, eventually, frozen, ok, post_fixed, refusal, seen_from, small_disk
from tests.tinkering import ADAM, connect, create, lesson


@pytest.fixture(scope="module")
def server(server_type, tmp_path_factory):
    limits = {
        "queued_bytes": 2000,
        "file_bytes": 1.5 * len(jsonl(demonstrations(10))) // 1,
        "log_bytes": 10**5,
    }
    with server_type(tmp_path_factory.mktemp("bounds"), {"limits": limits}) as server:
        yield server


def test_queued_groups_keep_to_their_bytes(server, start_run):
    run = start_run()
    with frozen(*server.children("arbor.trainer")):
        with ThreadPoolExecutor(12) as threads:
            replies = list(threads.map(lambda number: post_fixed(server, run, number), range(12)))
        sizes = [
            file.stat().st_size for file in (server.storage / "runs" / run.job_id / "payloads").iterdir()
        ]
    assert sum(sizes) - max(sizes) < 2000 <= sum(sizes)
    for reply in sorted(replies, key=lambda reply: reply.status_code)[len(sizes) :]:
        assert "limits.queued_bytes" in refusal(reply, 429)
    run.update_model()
    ok(post_fixed(server, run, 12))


def test_a_tinker_step_keeps_to_its_bytes_and_can_still_be_taken(server, llama):
    with connect(server.url) as service:
        client = create(service, llama)
        client.forward_backward(lesson(0, size=20), "cross_entropy").result()
        with pytest.raises(Exception, match="call optim_step first"):
            client.forward_backward(lesson(1), "cross_entropy").result()
        assert client.optim_step(ADAM).result().metrics["items"] == 20
        client.forward_backward(lesson(1), "cross_entropy").result()


def test_files_keep_to_their_bytes(server):
    first = upload(server, demonstrations(10))
    with pytest.raises(openai.APIStatusError, match=r"limits\.file_bytes"):
        upload(server, demonstrations(10))
    server.openai.files.delete(first)
    upload(server, demonstrations(10))


def log_in(folder, name):
    return folder / f"20260101-120000-{name}-abcdef.log"


def test_the_server_trims_its_logs(server):
    users, old = server.storage / "logs" / "my-own.log", log_in(server.storage / "logs", "old")
    for file in (users, old):
        file.write_bytes(bytes(10**6))
    eventually(lambda: not old.exists())
    assert users.stat().st_size == 10**6


def test_the_oldest_logs_go_first_and_a_log_in_use_keeps_its_end(tmp_path):
    for age, name in enumerate(["older", "newer"]):
        log_in(tmp_path, name).write_bytes(bytes(400))
        os.utime(log_in(tmp_path, name), (age, age))
    with (live := log_in(tmp_path, "live")).open("ab", buffering=0) as output:
        output.write(b"a" * 5000 + b"b" * 500)
        trim_logs(tmp_path, 1000, in_use={live})
        output.write(b"c")
    assert sorted(tmp_path.iterdir()) == [live, log_in(tmp_path, "newer")]
    assert live.read_bytes() == b"b" * 500 + b"c"


@pytest.mark.faults
@pytest.mark.parametrize("to_the_last_byte", [False, True])
def test_cancelling_a_run_frees_the_disk_that_its_samples_filled(tmp_path, llama, to_the_last_byte):
    with Server(tmp_path, instant_worker.config(), wrapper=small_disk(tmp_path / "storage")) as server:
        storage = seen_from(server, server.storage)
        run = server.client.start_run(llama, lora=True)
        while (reply := server.chat(run.model, n=32, max_tokens=900)).status_code == 200:
            pass
        assert "is full" in refusal(reply, 507)
        if to_the_last_byte:
            with pytest.raises(OSError, match="No space left"):
                (storage / "filler").write_bytes(bytes(16 << 20))
        assert run.cancel().state == "cancelled"
        assert shutil.disk_usage(storage).free > 12 << 20
        ok(server.chat(server.client.start_run(llama, lora=True).model))
