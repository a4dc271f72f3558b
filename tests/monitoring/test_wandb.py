"""What reaches Weights & Biases through the real wandb library: offline, or at a stand-in on loopback."""

import asyncio
import gzip
import json
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from statistics import fmean

import pytest
from msgspec.structs import replace
from wandb.proto.wandb_internal_pb2 import Record

from arbor.config.run import RunOptions
from arbor.config.server import Limits, Timeouts
from arbor.monitoring import wandb_feed
from arbor.processes.sites import HERE, Sites
from arbor.processes.supervisor import Supervisor
from arbor.protocol.changes import Change, Verdict
from arbor.runs.grpo.record import GrpoRecord
from arbor.runs.journal import Journal, PublishedStep
from arbor.runs.kinds import decode_record
from arbor.runs.phases import Event, Lifecycle
from arbor.store.storage import Storage
from tests.jobs import demonstrations, finished, steps_of, upload
from tests.servers import Server, eventually, frozen, ok, text_item
from tests.tinkering import connect, create, train


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


class Logged:
    """Reads wandb's offline file: LevelDB's log format after a header, with a protobuf in each record."""

    def __init__(self, storage, wandb_id):
        (file,) = storage.glob(f"wandb/offline-run-*-{wandb_id}/*.wandb")
        data, place, pieces, self._records = file.read_bytes(), 7, b"", []
        while place + 7 <= len(data):
            size, kind = int.from_bytes(data[place + 4 : place + 6], "little"), data[place + 6]
            pieces, place = pieces + data[place + 7 : place + 7 + size], place + 7 + size
            if kind in (1, 4):  # A whole record, or its last piece.
                self._records.append(Record.FromString(pieces))
                pieces = b""
            place += left if (left := -place % 32768) < 7 else 0
        self.run, self.files = self.all("run")[0], file.parent / "files"
        self.rows = [values(each.item) for each in self.all("history")]
        self.config = values(item for each in self.all("config") for item in each.update)
        self.summary = values(item for each in self.all("summary") for item in each.update)

    def all(self, kind):
        return [getattr(record, kind) for record in self._records if record.HasField(kind)]


def logged_by(server, job_id):
    def trackers():
        processes = ok(server.http.get("processes", params={"job_id": job_id}))["data"]
        return [each["state"] for each in processes if each["name"] == "tracker"]

    eventually(lambda: trackers() == ["stopped"])
    return Logged(server.storage, job_id.replace(":", "-"))


def curve(rows, metric):
    return [(row["policy_version"], row[metric]) for row in rows if metric in row]


def test_wandb_gets_metrics_and_completions_and_never_holds_training_up(server, start_run):
    run = start_run(report_to=["wandb"], logging_steps=2, log_completions=True, name="watched: 1/2")
    with frozen(*eventually(lambda: server.children("arbor.monitoring.wandb_tracker"))):
        for step in range(1, 6):
            batch = [text_item("good <b>", step), text_item("bad", 0)]
            ok(server.grpo("step", job_id=run.job_id, batch=batch, metrics={"length": 10 * step}))
        run.add_evaluation(0, {"score": 0.5})
        assert not any("wandb" in warning for warning in run.terminate().warnings)

    logged = logged_by(server, run.job_id)
    assert (logged.run.run_id, logged.run.project) == (run.job_id, "arbor")
    assert (logged.run.display_name, logged.config["learning_rate"]) == ("watched: 1/2", 0.001)
    assert ("*", "policy_version") in [(each.glob_name, each.step_metric) for each in logged.all("metric")]
    assert curve(logged.rows, "reward") == [(2, 0.75), (4, 1.75), (5, 2.5)]
    assert curve(logged.rows, "client/length") == [(2, 15), (4, 35), (5, 50)]
    assert curve(logged.rows, "validation/score") == [(0, 0.5)]
    entropies = [step["entropy"] for step in steps_of(server, run.job_id)]
    assert dict(curve(logged.rows, "entropy"))[2] == pytest.approx(fmean(entropies[:2]))
    table = json.loads((logged.files / dict(curve(logged.rows, "completions.path"))[4]).read_bytes())
    good = dict(zip(table["columns"], table["data"][0], strict=True))
    assert (good["step"], good["completion"], good["reward"]) == (4, "good <b><|im_end|>", 4)
    assert good["advantage"] == pytest.approx(0.707, abs=1e-3)


def test_a_job_reports_to_the_project_of_its_integration_in_words_that_wandb_accepts(server, llama):
    asked = {"project": "a/b:" + "c" * 200, "name": "first", "tags": ["a", "b" * 100]}
    job = server.openai.fine_tuning.jobs.create(
        model=llama,
        training_file=upload(server, demonstrations(2)),
        integrations=[{"type": "wandb", "wandb": asked}],
        extra_body={"lora": True},
    )
    logged = logged_by(server, finished(server, job).id)
    assert (logged.run.project, logged.run.display_name) == ("a-b-" + "c" * 124, "first")
    assert logged.run.tags == ["a", "b" * 64]
    assert [row["loss"] for row in logged.rows] == [step["loss"] for step in steps_of(server, job.id)]


def test_a_tinker_run_logs_under_its_id_without_colons(tmp_path, llama):
    with Server(tmp_path, {"training": {"defaults": {"report_to": "wandb"}}}) as server:
        with connect(server.url) as service:
            train(client := create(service, llama), 1, 2)
        logged = logged_by(server, client.model_id)
    assert (logged.run.run_id, logged.run.display_name) == (
        client.model_id.replace(":", "-"),
        client.model_id,
    )
    assert [row["policy_version"] for row in logged.rows] == [1, 2]


class Bench:
    """Real trackers that follow a run without a model, whose journal and phase the test drives."""

    def __init__(self, storage):
        self.root, self.database = storage.folders.root, storage.database
        self.supervisor = Supervisor(storage.folders.logs, storage.folders.compiled, Sites([HERE], [HERE]))
        self.trackers = wandb_feed.Trackers(self.database, self.root, self.supervisor, Timeouts())

    def start(self, **options):
        options |= {"report_to": ["wandb"]}
        self.resume(GrpoRecord(id="run", model="m", options=options, created_at=0, client_kind="http"))

    def resume(self, record):
        self.database.save_run(record)
        self.journal = Journal(record, self.database)
        self.lifecycle = Lifecycle(self.journal.changes)
        self.wake()

    def wake(self):
        self.on(Event.NEEDED, Event.GOT_DEVICES)
        self.trackers.follow(
            self.journal, self.lifecycle, RunOptions.parse(self.journal.record.options), None
        )

    def on(self, *events):
        for event in events:
            self.lifecycle.on(event)

    def train(self, *steps):
        for step in steps:
            self.journal.add_step(PublishedStep(step, True, {"reward": step}))

    def amend(self, **fields):
        self.journal._commit(replace(self.journal.record, **fields))

    def evaluate(self, version, series=None, **metrics):
        self.journal.add_evaluation(version, metrics, series)

    async def trackers_are(self, *states):
        async with asyncio.timeout(60):
            while tuple(now := [process.state for process in self.supervisor.children]) != states:
                assert now.count("starting") + now.count("running") <= 1
                await asyncio.sleep(0.02)

    async def sent(self):
        """Wait until the tracker has logged all that is due."""
        async with asyncio.timeout(60):
            while any(feed._unsent() for feed in self.trackers._tasks.values()):
                await asyncio.sleep(0.02)

    async def end(self):
        self.journal.end("succeeded")
        await asyncio.wait_for(asyncio.gather(*self.trackers._tasks), 60)


@pytest.fixture
def bench(tmp_path):
    # The path is too long for the Unix socket that wandb would like to put in its temporary folder.
    with closing(Storage(tmp_path / ("storage" * 16), Limits(), decode_record)) as storage:
        yield Bench(storage)


def test_every_evaluation_arrives_at_its_version_whenever_it_is_stored(bench):
    async def scenario():
        bench.start(logging_steps=2)
        bench.evaluate(0, score=0.1)
        bench.train(1, 2, 3, 4, 5)
        for version, series, metrics in [
            (1, "old", {"score": 0.9}),
            (1, "new", {"score": 0.7}),
            (0, None, {"length": 3}),
        ]:
            await bench.sent()
            bench.evaluate(version, series, **metrics)
        await bench.sent()
        bench.evaluate(5, "new", score=0.6)
        await bench.end()

    asyncio.run(scenario())
    logged = Logged(bench.root, "run")
    assert curve(logged.rows, "reward") == [(2, 1.5), (4, 3.5), (5, 5)]
    assert curve(logged.rows, "validation/score") == [(0, 0.1), (1, 0.9), (1, 0.7), (0, 0.1), (5, 0.6)]
    assert curve(logged.rows, "validation/length") == [(0, 3)]
    assert logged.summary["best_evaluation"] == {"policy_version": 1, "metric": "score", "value": 0.7}


@pytest.mark.parametrize("chosen", [[], ["WANDB_DATA_DIR"]])
def test_tables_stay_in_the_storage_unless_a_variable_names_another_folder(
    bench, tmp_path, monkeypatch, chosen
):
    def holders():
        files = filter(Path.is_file, tmp_path.rglob("*"))
        return [file for file in files if b"a private prompt" in file.read_bytes()]

    async def scenario():
        bench.start(log_completions=True)
        bench.train(1)
        await bench.sent()
        found = holders()  # wandb removes its temporary files when it exits.
        await bench.end()
        return found

    monkeypatch.setattr(wandb_feed, "_table_rows", lambda *_: [[1, 0, "a private prompt", "", 0, 0]])
    for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR", "XDG_DATA_HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    for name in ("HOME", "TMPDIR", *chosen):
        (tmp_path / name).mkdir()
        monkeypatch.setenv(name, str(tmp_path / name))
    folders = {file.relative_to(tmp_path).parts[0] for file in asyncio.run(scenario())}
    assert folders == {bench.root.name, *chosen}
    assert not list((tmp_path / "HOME").rglob("*.log"))


def test_an_old_steps_table_is_made_with_the_options_that_it_was_trained_under(bench, monkeypatch):
    async def scenario():
        bench.start(log_completions=True, beta=0.2)
        bench.amend(changes=[Change(1, 0, "request", "", {"beta": (0.1, 0.2)})])
        bench.train(1, 2)
        await bench.end()

    def table_rows(step, groups, options, model):
        betas.append(options.beta)
        return []

    betas = []
    monkeypatch.setattr(wandb_feed, "_table_rows", table_rows)
    asyncio.run(scenario())
    assert betas == [0.1, 0.2]


class StandIn(BaseHTTPRequestHandler):
    """As much of W&B's service as wandb needs to resume a run, which it cannot do offline."""

    def do_POST(self):
        body, run = self.rfile.read(int(self.headers["Content-Length"])), self.server
        request = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] else body)
        files = request.get("files", {})
        run.rows += map(json.loads, files.get("wandb-history.jsonl", {}).get("content", []))
        for summary in files.get("wandb-summary.json", {}).get("content", []):
            run.summary = json.loads(summary)
        run.config = json.loads((request.get("variables") or {}).get("config") or "{}") or run.config
        bucket = {
            "id": "id",
            "name": "run",
            "project": {"name": "arbor", "entity": {"name": "team"}},
            "config": json.dumps(run.config),
            "summaryMetrics": json.dumps(run.summary),
            "historyLineCount": len(run.rows),
            "historyTail": json.dumps([json.dumps(row) for row in run.rows[-1:]]),
            "eventsTail": "[]",
            "eventsLineCount": 0,
            "logLineCount": 0,
            "wandbConfig": '{"t": 1}',
        }
        data = {
            "viewer": {"id": "id", "entity": "team", "flags": "{}"},
            "createRunFiles": {"runID": "id", "uploadHeaders": [], "files": []},
            "upsertBucket": {"bucket": bucket},
            "model": {"bucket": bucket if run.rows else None},
        }
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"data": data}).encode())


@pytest.fixture
def online(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as service:
        service.rows, service.summary, service.config = [], {}, {}
        threading.Thread(target=service.serve_forever, daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{service.server_port}")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        monkeypatch.setenv("WANDB_MODE", "online")
        yield service
        service.shutdown()


def test_a_run_that_is_parked_and_resumed_with_other_options_loses_and_repeats_nothing(bench, online):
    change = Change(4, 0, "request", "beta from 0.1 to 0.2", {"beta": (0.1, 0.2)})

    async def scenario():
        bench.start(logging_steps=2, beta=0.1)
        bench.train(1, 2, 3)
        bench.on(Event.DONE, Event.RELEASED)
        await bench.trackers_are("stopped")
        bench.evaluate(3, score=0.3)
        await bench.trackers_are("stopped", "stopped")
        assert curve(online.rows, "validation/score") == [(3, 0.3)]
        bench.wake()
        bench.train(4)
        await bench.sent()
        bench.on(Event.SERVER_STOPS)
        record = bench.journal.record
        options = record.options | {"beta": 0.2}
        bench.resume(replace(record, options=options, changes=[change], loop_options={"group_size": 8}))
        bench.train(5, 6)
        await bench.trackers_are("stopped", "stopped", "stopped", "running")
        await bench.sent()
        bench.amend(verdict=Verdict("better", "It rose."))
        await bench.end()

    asyncio.run(scenario())
    assert curve(online.rows, "reward") == [(2, 1.5), (3, 3), (4, 4), (6, 5.5)]
    assert (curve(online.rows, "validation/score"), curve(online.rows, "change")) == ([(3, 0.3)], [(4, 1)])
    assert (online.config["beta"], online.config["group_size"]) == ({"value": 0.2}, {"value": 8})
    assert online.summary["changes"] == ["step 4: beta from 0.1 to 0.2"]
    assert online.summary["verdict"] == {"verdict": "better", "text": "It rose."}


def test_a_tracker_that_dies_after_its_run_was_resumed_leaves_the_newer_record_alone(bench):
    async def scenario():
        bench.start()
        await bench.trackers_are("starting")
        (old,) = bench.supervisor.children
        bench.on(Event.SERVER_STOPS)
        bench.resume(bench.journal.record)
        bench.train(1)
        await old.stop("the test says so")
        await bench.trackers_are("failed", "running")
        assert bench.database.run("run").policy_version == 1
        await bench.end()

    asyncio.run(scenario())
