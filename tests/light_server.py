"""A whole server within the test's process, which starts in a moment because torch is already imported.

Its trainers and workers are Arbor's own code over real sockets, each in a thread instead of a process.
`pytest --real-processes` gives the same tests a real server instead, as `make test-long` does.
"""

import asyncio
import contextlib
import itertools
import signal
import socket
import threading
import traceback
from pathlib import Path

import psutil
import torch
import transformers
import uvicorn
import uvloop

from arbor.api.app import http_server
from arbor.cli.assembly import assembled
from arbor.config.basics import WORKER_KEY_VARIABLE
from arbor.config.loading import load_config
from arbor.modeling import model as modeling, reading
from arbor.processes.devices import plan_layout
from arbor.processes.sites import KILLED, LOOPBACK, Here, Sites
from arbor.protocol.sockets import ENDPOINTS_VARIABLE, RankEnd
from arbor.runs.kinds import decode_record
from arbor.sampling.workers.engines import engines_for
from arbor.store.storage import Storage
from arbor.trainer.commands import answer_next_command
from arbor.trainer.operations import Rank
from arbor.trainer.policies import Base
from arbor.worker.routes import create_app as create_worker_app
from arbor.worker.scheduler import Scheduler
from tests.servers import Server, hardware

CPU = torch.device("cpu")
TIME_SLICE_SECONDS = 0.05

# transformers changes settings of the whole process while it makes a model, for a child or for a test.
_loading = threading.RLock()


def _one_at_a_time(load):
    def locked(*arguments, **options):
        with _loading:
            return load(*arguments, **options)

    return locked


reading.read_module = _one_at_a_time(reading.read_module)
for name in ("from_pretrained", "_from_config"):
    method = getattr(transformers.PreTrainedModel, name).__func__
    setattr(transformers.PreTrainedModel, name, classmethod(_one_at_a_time(method)))


class Child:
    """A trainer or a worker. To a test it looks like a `psutil.Process`."""

    def __init__(self, launch, ended):
        self.module, self.flags = (
            launch.command[2],
            dict(itertools.pairwise(launch.command)) | launch.environment,
        )
        self._launch, self._ended = launch, ended
        self._alive, self._ending, self._thawed = True, threading.Lock(), threading.Event()
        self._thawed.set()
        self._interrupt = lambda: None
        launch.log.parent.mkdir(exist_ok=True)
        launch.log.touch()
        threading.Thread(target=self._live, daemon=True).start()

    def suspend(self):
        self._thawed.clear()

    def resume(self):
        self._thawed.set()

    def kill(self, how=KILLED):
        with self._ending:
            was_alive, self._alive = self._alive, False
        if was_alive:
            self._ended(how)
            self._interrupt()
            self.resume()

    def terminate(self):
        self.kill("was killed (SIGTERM)")

    def is_running(self):
        return self._alive

    def status(self):
        return psutil.STATUS_RUNNING

    def _may_go_on(self):
        return self._thawed.wait() and self._alive

    def _live(self):
        folder, dtype = Path(self.flags["--model-path"]), modeling.DTYPES[self.flags["--dtype"]]
        try:
            {"arbor.trainer": self._train, "arbor.worker": self._sample}[self.module](folder, dtype)
        except Exception:
            self._launch.log.write_text(traceback.format_exc())
            self.kill("exited with status 1")

    def _train(self, folder, dtype):
        rank = Rank(
            Base(self.flags["--model-name"], folder, dtype, CPU), time_slice_seconds=TIME_SLICE_SECONDS
        )
        server = RankEnd(self._launch.environment[ENDPOINTS_VARIABLE], 0)
        try:
            server.report_ready()
            while self._may_go_on():
                if server._commands.poll(100) and self._may_go_on():
                    answer_next_command(server, rank)
        finally:
            server._context.destroy(linger=0)

    def _sample(self, folder, dtype):
        with _loading:
            model = modeling.LanguageModel(
                folder, dtype, CPU, self.flags.get("--quantization"), lends="--lend-weights" in self.flags
            )
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        model.fp32_head = "--enable-fp32-lm-head" in self.flags
        scheduler = Scheduler(model, tokenizer, int(self.flags["--max-total-tokens"]))
        self._interrupt = scheduler.flush_cache
        listener = socket.create_server((LOOPBACK, int(self.flags["--port"])))
        http = _http_server(create_worker_app(scheduler, self.flags[WORKER_KEY_VARIABLE]))
        threading.Thread(target=http.run, args=([listener],), daemon=True).start()
        try:
            while self._may_go_on():
                scheduler.iterate()
        finally:
            http.should_exit = http.force_exit = True


class ThreadSite(Here):
    def __init__(self):
        super().__init__()
        vars(self)["children"] = []

    def run(self, launch, ended):
        self.children.append(child := Child(launch, ended))
        return child.terminate


def _http_server(app):
    timeouts = {"timeout_keep_alive": 600, "timeout_graceful_shutdown": 2}
    return uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off", **timeouts))


class LightServer(Server):
    """For one trainer rank and one built-in worker. `services` lets a test look inside."""

    def _serve(self, file):
        listener, self._site = socket.create_server((LOOPBACK, self.port), backlog=2048), ThreadSite()
        self.port = listener.getsockname()[1]
        self.url = f"http://{LOOPBACK}:{self.port}/v1/"
        ready = threading.Event()
        serving = self._serving(load_config(file, self.storage), listener, ready)
        self._thread = threading.Thread(target=uvloop.run, args=(serving,), daemon=True)
        self._thread.start()
        assert ready.wait(60)

    async def _serving(self, config, listener, ready):
        layout, self._loop = plan_layout(config, hardware()), asyncio.get_running_loop()
        engines, sites = (
            engines_for(config.inference, layout),
            Sites([self._site] * len(layout.workers), [self._site]),
        )
        with contextlib.closing(Storage(config.storage_path, config.limits, decode_record)) as storage:
            async with assembled(config, layout, engines, sites, storage) as self.services:
                self._http = http_server(self.services, LOOPBACK)
                storage.announce(self.url)
                ready.set()
                await self._http.serve([listener])
                if self._http.force_exit:  # As in a crash, no client gets a last answer.
                    for connection in list(self._http.server_state.connections):
                        connection.transport.abort()

    def call(self, function, *arguments):
        """Call a plain function on the server's event loop."""

        async def call():
            return function(*arguments)

        return asyncio.run_coroutine_threadsafe(call(), self._loop).result(60)

    def kill(self, signal_number=signal.SIGKILL):
        self._http.force_exit, self._http.should_exit = signal_number == signal.SIGKILL, True
        self._thread.join(60)
        assert not self._thread.is_alive()
        return self._children()

    def __exit__(self, *_):
        self.kill()

    def _children(self):
        return [child for child in self._site.children if child.is_running()]

    def has_children(self):
        return bool(self._children())

    def children(self, module):
        return [child for child in self._children() if child.module == module]

    def supervised(self, flag):
        return {child: child.flags for child in self._children() if flag in child.flags}
