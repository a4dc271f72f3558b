"""Workers that lend their cache's memory to the trainer.

Only SGLang can release its cache, so here the built-in worker merely says that it has.
"""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from arbor import ArborError
from arbor.protocol.messages import Forward, ForwardBackward, OptimizerStep
from arbor.sampling.workers.engines.builtin import Builtin
from arbor.sampling.workers.worker import Worker
from arbor.trainer import operations, passes
from tests.jobs import finished, preferences, submit
from tests.light_server import LightServer
from tests.servers import eventually, post_fixed
from tests.tinkering import connect, create, train, trainer_logprobs

LORA = {"lora": True, "groups_per_step": 1}


class Device:
    """Who holds the memory that both want, and each time that both did."""

    def __init__(self):
        self.trainer_has_it, self.worker_has_it = False, True
        self.releases, self.resumes, self.computed, self.clashes = 0, 0, 0, []


@pytest.fixture
def device(monkeypatch):
    device, perform = Device(), operations.Rank._perform

    async def release(worker):
        device.worker_has_it = False
        device.releases += 1

    async def resume(worker):
        device.clashes += ["resumed"] * device.trainer_has_it
        device.worker_has_it = True
        device.resumes += 1

    def performing(rank, operation, batch):
        if isinstance(operation, Forward | ForwardBackward | OptimizerStep):
            device.clashes += [type(operation).__name__] * device.worker_has_it
            device.trainer_has_it = True
            device.computed += 1
        return perform(rank, operation, batch)

    # The built-in worker stands in for SGLang, which lends no weights.
    monkeypatch.setattr("arbor.processes.devices.Layout.lenders", [])
    monkeypatch.setattr(Builtin, "can_release_cache", True)
    monkeypatch.setattr(Worker, "release_cache", release)
    monkeypatch.setattr(Worker, "resume_cache", resume)
    monkeypatch.setattr(operations.Rank, "_perform", performing)
    monkeypatch.setattr(operations, "empty_cache", lambda _: setattr(device, "trainer_has_it", False))
    return device


@pytest.fixture
def server(tmp_path, device):
    with LightServer(tmp_path, {"inference": {"release_cache": True}}) as server:
        yield server


def test_every_kind_of_run_computes_only_while_it_has_the_memory_and_then_frees_it(server, device, llama):
    run = server.client.start_run(llama, **LORA, beta=0.1, num_iterations=2)
    post_fixed(server, run, 0)
    run.update_model()
    assert (device.releases, device.computed) == (1, 6)  # Once for the whole step.
    with connect(server.url) as service:
        train(client := create(service, llama), 0)
        trainer_logprobs(client)
    finished(server, submit(server, llama, preferences(1), "dpo", preferences(1), n_epochs=1))
    assert (device.computed, device.clashes) == (6 + 3 + 5, [])


def test_a_cancelled_run_gives_the_memory_back_only_when_its_pass_has_stopped(
    server, device, llama, monkeypatch
):
    compute, began, may_end = passes.Pass._micro_batch, threading.Event(), threading.Event()

    def slow(*arguments):
        began.set()
        may_end.wait(60)
        return compute(*arguments)

    monkeypatch.setattr(passes.Pass, "_micro_batch", slow)
    server.client.start_run(llama, **LORA)  # It keeps the workers and the trainer.
    run = server.client.start_run(llama, **LORA, micro_batch_tokens=1)
    post_fixed(server, run, 0)
    assert began.wait(60)
    with ThreadPoolExecutor() as threads:
        threads.submit(run.cancel)
        eventually(lambda: run.status().state == "cancelled")
        may_end.set()
    eventually(lambda: device.resumes)
    assert device.clashes == []


def test_a_failed_pass_gives_the_memory_back(server, device, llama, monkeypatch):
    monkeypatch.setattr(passes.Pass, "_micro_batch", lambda *_: 1 / 0)
    server.client.start_run(llama, **LORA)
    post_fixed(server, run := server.client.start_run(llama, **LORA), 0)
    with pytest.raises(ArborError, match="ZeroDivisionError"):
        run.update_model()
    assert (device.resumes, device.clashes) == (3, [])


def test_a_replay_waits_for_a_worker_that_is_still_starting(server, device, llama, monkeypatch):
    post_fixed(server, run := server.client.start_run(llama, **LORA), 0)
    run.update_model()
    server.kill()
    ready, created = Worker.wait_until_ready, threading.Event()

    async def late(worker):
        await asyncio.to_thread(created.wait, 60)
        await asyncio.sleep(0.5)
        await ready(worker)

    monkeypatch.setattr(Worker, "wait_until_ready", late)
    create_policy = operations.LoraPolicy
    monkeypatch.setattr(
        operations, "LoraPolicy", lambda *arguments: (create_policy(*arguments), created.set())[0]
    )
    server.start()
    post_fixed(server, run, 1)
    assert run.update_model().policy_version == 2
    assert (device.computed, device.clashes) == (6, [])
