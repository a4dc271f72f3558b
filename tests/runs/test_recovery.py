"""Real damage to real processes: kills, stalls, and a lack of memory or disk."""

import contextlib
import functools
import json
import random
import resource
import shutil
import signal
import socket
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from arbor import ArborError
from arbor.store.manifests import read_manifest
from scripts import chaos
from tests import tiny
from tests.jobs import final_of, finished, preferences, steps_of, submit
from tests.servers import (
    HELLO,
    Server,
    eventually,
    frozen,
    greedy_reply,
    ok,
    post_fixed,
    refusal,
    same_weights,
    seen_from,
    small_disk,
    text_item,
)

pytestmark = pytest.mark.faults

# The KL term and the schedule make the weights depend on everything that a recovery must restore.
OPTIONS = {"learning_rate": 1e-2, "beta": 0.1, "lr_scheduler_type": "linear", "max_steps": 20}
LORA = OPTIONS | {"lora": True, "groups_per_step": 1}
STEP_SECONDS = 25


@pytest.fixture(scope="module")
def victim(tmp_path_factory, llama):
    config = {"timeouts": {"step": STEP_SECONDS, "health": 8}, "training": {"save_seconds": 0}}
    with Server(tmp_path_factory.mktemp("victim"), config) as server:
        server.client.start_run(llama, lora=True)  # It keeps the trainer alive for later runs.
        yield server


@pytest.fixture(scope="module")
def server(light_server):
    return light_server


@pytest.fixture
def unbroken(server, llama):
    """The last checkpoint of a run that gets this many fixed groups and no damage."""

    def train(groups, **options):
        run = server.client.start_run(llama, **options)
        for number in range(groups):
            ok(post_fixed(server, run, number))
        return run.terminate().checkpoints["final"]

    return train


@contextlib.contextmanager
def limited(process, kind, amount):
    before = process.rlimit(kind)
    process.rlimit(kind, (amount, before[1]))
    try:
        yield
    finally:
        process.rlimit(kind, before)


def test_runs_killed_in_every_way_end_with_the_weights_of_unbroken_ones(tmp_path, llama, unbroken):
    kinds = [OPTIONS | {"lora": lora, "groups_per_step": 2} for lora in (True, False)]
    with Server(tmp_path, {"training": {"save_seconds": 0}}) as server, ThreadPoolExecutor() as threads:
        runs = list(threads.map(lambda options: server.client.start_run(llama, **options), kinds))

        def post(*numbers):
            return [ok(post_fixed(server, run, n))["receipt"]["outcome"] for n in numbers for run in runs]

        ended = server.client.start_run(llama, **LORA)
        ok(post_fixed(server, ended, 0))
        state, reply = ended.terminate(), greedy_reply(server, ended.model)
        post(0, 1, 2, 3, 4, 5)
        for run in runs:
            run.update_model()
        with frozen(*(trainers := server.children("arbor.trainer"))):
            post(6, 7)
            saving = [threads.submit(run.checkpoint, "asked of a dead trainer") for run in runs]
            for trainer in trainers:
                trainer.kill()
        assert [read_manifest(Path(folder.result())).step for folder in saving] == [4, 4]

        endpoints = json.loads(server.children("arbor.trainer")[0].environ()["ARBOR_ENDPOINTS"])
        sockets = Path(endpoints["status"].removeprefix("ipc://")).parent
        assert stat.S_IMODE(sockets.stat().st_mode) == 0o700
        with frozen(*server.children("arbor.trainer")):
            post(8, 9, 10)  # One step is under way, and the next is open.
            assert server.kill(signal.SIGKILL) == []
        assert not sockets.exists()

        waiting = threads.submit(runs[0].sample, "hello", max_tokens=1)
        server.start()
        assert set(post(9, 10)) == {"duplicate"}
        assert waiting.result()[0].policy_version == 5
        post(11)
        ends = [run.terminate() for run in runs]
        assert ended.status() == state
        assert greedy_reply(server, ended.model) == (reply[0], pytest.approx(reply[1], abs=1e-5))

    for end, options in zip(ends, kinds, strict=True):
        assert (end.policy_version, end.groups["accepted"], end.groups["trained"]) == (6, 12, 12)
        assert same_weights(end.checkpoints["final"], unbroken(12, **options))
        folder = server.storage / "runs" / end.job_id
        assert [*folder.glob("state/*"), *folder.glob("versions/*")] == [folder / "versions" / "6"]


def test_a_job_goes_on_through_kills_and_the_next_waits_for_its_devices(server_type, tmp_path, server, llama):
    def submit_dpo(server):
        options = {"learning_rate": 1e-3, "save_steps": 1000}
        return submit(
            server, llama, preferences(7), "dpo", preferences(2), options, n_epochs=50, batch_size=2
        )

    with server_type(tmp_path, {"training": {"save_seconds": 0}, "limits": {"models": 1}}) as victim:
        job = submit_dpo(victim)
        victim.kill()
        victim.start()
        before = len(steps_of(victim, job.id))  # A light server may take some steps while it dies.
        eventually(lambda: len(steps_of(victim, job.id)) > before)
        with frozen(*(trainers := victim.children("arbor.trainer"))):
            later = submit(victim, llama, preferences(1), "dpo", options={"lora": False}, n_epochs=1)
            newest = victim.openai.fine_tuning.jobs.list_events
            eventually(lambda: "The job waits, because the devices" in newest(later.id).data[0].message)
            done = len(steps_of(victim, job.id))
            trainers[0].kill()
        eventually(lambda: len(steps_of(victim, job.id)) > done + 1)
        with frozen(*victim.children("arbor.trainer")):
            assert len(steps_of(victim, job.id)) < 200
            victim.kill()
        victim.start()
        assert finished(victim, later).finished_at >= finished(victim, job).finished_at
        expected = finished(server, submit_dpo(server))
        assert same_weights(final_of(victim, job), final_of(server, expected))
        assert (
            steps_of(victim, job.id)[-1]["validation_loss"]
            == steps_of(server, expected.id)[-1]["validation_loss"]
        )


@pytest.mark.filterwarnings("ignore:nothing reaches wandb")
def test_a_tracker_that_is_not_logged_in_or_not_answered_holds_nothing_up(tmp_path, llama):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        settings = ["WANDB_MODE=online", f"WANDB_BASE_URL={url}", "WANDB_API_KEY=", f"NETRC={tmp_path}/netrc"]
        with Server(tmp_path, wrapper=["env", *settings]) as server:
            run = server.client.start_run(llama, **LORA, report_to="wandb")
            eventually(lambda: "nothing reaches wandb" in str(run.status().warnings))
            (tracker,) = (
                each for each in ok(server.http.get("processes"))["data"] if each["name"] == "tracker"
            )
            assert tracker["state"] == "failed"
            assert "API key" in "".join(tracker["last_lines"])

            (tmp_path / "netrc").write_text(
                f"machine {url.removeprefix('http://')} login user password {'0' * 40}"
            )
            waiting = server.client.start_run(llama, **LORA, report_to="wandb")
            silent.settimeout(60)
            with silent.accept()[0]:
                for each in (run, waiting):
                    ok(post_fixed(server, each, 0))
                    assert each.terminate().policy_version == 1
                assert server.children("arbor.monitoring.wandb_tracker")
                assert server.kill(signal.SIGTERM) == []


def test_a_trainer_that_stalls_is_replaced_for_all_its_runs(victim, llama, unbroken):
    runs = [victim.client.start_run(llama, **LORA) for _ in range(2)]
    for run in runs:
        ok(post_fixed(victim, run, 0))
        run.update_model()
    with frozen(*victim.children("arbor.trainer")):
        for run in runs:
            ok(post_fixed(victim, run, 1))
        runs[0].update_model()
        victim.client.start_run(llama, lora=True)  # It keeps the new trainer alive for later runs.
        ends = [run.terminate() for run in runs]
    assert f"took more than {STEP_SECONDS} s (timeouts.step)" in victim.guard.log.read_text()
    for end in ends:
        assert any("(timeouts.step); the run went back" in warning for warning in end.warnings)
        assert same_weights(end.checkpoints["final"], unbroken(2, **LORA))


def test_the_weights_are_held_once_and_a_run_outlives_their_owner_and_their_borrower(victim, llama, unbroken):
    def blocks_after_group(number):
        """The blocks of weights that the worker and the trainer have mapped."""
        ok(victim.chat(run.model))
        ok(post_fixed(victim, run, number))
        run.update_model()
        processes = *victim.workers(), *victim.children("arbor.trainer")
        maps = (Path(f"/proc/{each.pid}/maps").read_text().splitlines() for each in processes)
        return [{line.split()[4] for line in lines if "arbor-weights" in line} for lines in maps]

    run = victim.client.start_run(llama, **LORA)
    seen = [blocks_after_group(0)]
    for number, kills_the_owner in ((1, False), (3, True)):
        (worker,), (trainer,) = victim.workers(), victim.children("arbor.trainer")
        with frozen(trainer):
            ok(post_fixed(victim, run, number))
            (worker if kills_the_owner else trainer).kill()
        trainer.wait(60)
        seen.append(blocks_after_group(number + 1))
    victim.client.start_run(llama, lora=True)  # It keeps the new trainer alive for later runs.
    assert all(len(owned) == 1 and owned == borrowed for owned, borrowed in seen)
    assert seen[0] == seen[1] != seen[2]
    assert same_weights(run.terminate().checkpoints["final"], unbroken(5, **LORA))


def test_a_run_that_keeps_failing_ends_with_the_cause_and_a_checkpoint_to_go_on_from(victim, llama, unbroken):
    run = victim.client.start_run(llama, **LORA)
    ok(post_fixed(victim, run, 0))
    run.update_model()
    eventually((victim.storage / "runs" / run.job_id / "state" / "1").exists)
    (trainer,) = victim.children("arbor.trainer")
    with limited(trainer, resource.RLIMIT_FSIZE, 50_000), ThreadPoolExecutor() as threads:
        with frozen(trainer):
            ok(post_fixed(victim, run, 1))
            waiting = [threads.submit(run.update_model), threads.submit(run.checkpoint, "best")]
        for call in waiting:
            with pytest.raises(ArborError, match=r"failed: the trainer failed: .*File too large"):
                call.result()
    state = run.status()
    assert (state.state, state.policy_version, list(state.checkpoints)) == ("failed", 1, ["saved-1"])
    assert victim.guard.log.read_text().count(f"Run {run.job_id} goes back") == 2
    assert ok(victim.chat(run.model))["policy_version"] == 1

    heir = victim.client.start_run(state.checkpoints["saved-1"], **LORA)
    ok(post_fixed(victim, heir, 1))
    assert same_weights(heir.terminate().checkpoints["final"], unbroken(2, **LORA))


def test_running_out_of_memory_shrinks_the_micro_batch_and_keeps_the_gradient(victim, llama):
    source = random.Random(0)
    batch = [text_item("".join(source.choices("#$%&", k=500)), index % 3) for index in range(48)]

    def train(tokens):
        run = victim.client.start_run(llama, lora=True, micro_batch_tokens=tokens)
        ok(victim.grpo("step", job_id=run.job_id, batch=batch))
        return run.terminate()

    expected = train(1000)
    (trainer,) = victim.children("arbor.trainer")
    with limited(trainer, resource.RLIMIT_AS, trainer.memory_info().vms + 150 * 2**20):
        state = train(100_000)
    assert state.metrics["grad_norm"] == pytest.approx(expected.metrics["grad_norm"], rel=1e-4)
    (warning,) = set(state.warnings) - set(expected.warnings)
    assert "ran out of memory, and goes on with micro_batch_tokens" in warning


def test_terminate_returns_though_a_worker_never_answers_and_its_stream_carries_on(victim, llama):
    run = victim.client.start_run(llama, **LORA)
    request = {"model": run.model, "messages": HELLO, "temperature": 0, "max_tokens": 900, "stream": True}
    with victim.openai.chat.completions.create(**request) as stream:
        next(stream)
        with frozen(*victim.workers()):
            ok(post_fixed(victim, run, 0))
            assert Path(run.terminate().checkpoints["final"], "adapter_model.safetensors").exists()
            assert list(stream)[-1].choices[0].finish_reason
    assert "(timeouts.health)" in victim.guard.log.read_text()


def test_an_idle_run_frees_its_devices_and_wakes_when_called(server_type, tmp_path, llama, unbroken):
    llama = str(shutil.copytree(llama, tmp_path / "model"))
    with server_type(tmp_path, {"timeouts": {"idle": 5}}) as server:
        run = server.client.start_run(llama, **LORA)
        ok(post_fixed(server, run, 0))
        samples, reply = run.sample("hello", n=2, max_tokens=2), greedy_reply(server, run.model)
        ok(server.chat(llama))
        eventually(lambda: run.status().state == "parked" and not server.has_children())
        assert (server.storage / "runs" / run.job_id / "state" / "1").exists()

        tiny.make_model(llama, seed=1)
        assert "not those that the run began with" in refusal(server.chat(run.model), 404)
        tiny.make_model(llama, seed=0)
        assert greedy_reply(server, run.model) == (reply[0], pytest.approx(reply[1], abs=1e-5))
        ok(post_fixed(server, run, 1))
        assert same_weights(run.checkpoint("woken"), unbroken(2, **LORA))

        with frozen(*server.children("arbor.trainer")), ThreadPoolExecutor() as threads:
            assert run.step(samples, [0, 1]).exact == 2
            waiting = threads.submit(server.grpo, "checkpoint", job_id=run.job_id, checkpoint_name="late")
            ok(server.grpo("status", job_id=run.job_id))
            assert server.kill(signal.SIGINT) == []
            assert "stopping" in refusal(waiting.result(), 503)


def test_a_full_disk_is_a_clear_error_that_damages_nothing(tmp_path, llama, unbroken):
    with Server(tmp_path, {"timeouts": {"idle": 100}}, wrapper=small_disk(tmp_path / "storage")) as server:
        inside = functools.partial(seen_from, server)

        def fill():
            with pytest.raises(OSError, match="No space left"):
                inside(server.storage / "filler").write_bytes(bytes(16 << 20))

        run = server.client.start_run(llama, **LORA)
        ok(post_fixed(server, run, 0))
        best = inside(run.checkpoint("best"))
        fill()
        assert "disk is full" in refusal(
            server.grpo("checkpoint", job_id=run.job_id, checkpoint_name="best"), 507
        )
        assert "disk is full" in refusal(post_fixed(server, run, 1), 507)
        assert "disk is full" in refusal(server.chat(run.model), 507)
        assert same_weights(best, unbroken(1, **LORA))

        inside(server.storage / "filler").unlink()
        with frozen(*server.children("arbor.trainer")):
            assert ok(post_fixed(server, run, 1))["receipt"]["outcome"] == "queued"
            fill()
        assert "is full" in refusal(server.grpo("update_model", job_id=run.job_id), 507)
        state = eventually(lambda: (state := run.status()).state == "blocked" and state)
        assert (state.state, state.policy_version, "is full" in state.error) == ("blocked", 1, True)

        inside(server.storage / "filler").unlink()
        eventually(lambda: run.status().policy_version == 2, seconds=200)  # No call wakes it.
        assert same_weights(inside(run.checkpoint("best")), unbroken(2, **LORA))
        assert run.status().error is None

        with frozen(*server.children("arbor.trainer"), *server.workers()):
            ok(post_fixed(server, run, 2))
            assert server.kill(signal.SIGTERM) == []


@pytest.mark.long
def test_a_short_bout_of_chaos_loses_nothing(tmp_path):
    report = chaos.unleash(tmp_path, kills=4, seed=0)
    assert report.kills.keys() == {"server", "trainer", "worker"}
    assert report.faults() == []
