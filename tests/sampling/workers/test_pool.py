"""A pool and its router, without a server around them."""

import asyncio
import shutil

import pytest
from aiohttp import web

from arbor.errors import InvalidInput
from arbor.processes.sites import HERE, free_port
from arbor.processes.supervisor import Assignment
from arbor.sampling.workers.engines import wire
from arbor.sampling.workers.fair_queue import Caller
from arbor.sampling.workers.generation import Decoding, Generation
from arbor.sampling.workers.pool import Pool
from tests import tiny
from tests.servers import SGLANG_VERSIONS, launcher_and_spec, sglang_command
from tests.store.test_weights import DAMAGE


def test_every_field_that_arbor_sends_passes_through_the_router(tmp_path, llama):
    received = []

    async def record(request):
        if request.path == "/generate":
            received.append(await request.json())
        return web.json_response({}, status=200 if request.path in ("/health", "/generate") else 404)

    async def send(body):
        recorder, port = web.ServerRunner(web.Server(record)), free_port()
        await recorder.setup()
        await web.TCPSite(recorder, "127.0.0.1", port).start()
        launcher, _ = await launcher_and_spec(tmp_path, llama, {})
        router = launcher.router(Assignment("tiny"), await HERE.free_address())
        try:
            await router.wait_until_ready()
            await router.follow(lambda: {f"http://127.0.0.1:{port}"})
            await router.request("POST", "generate", body)
        finally:
            await asyncio.gather(router.process.stop(), launcher.close(), recorder.cleanup())

    decoding = Decoding(
        9, 0.5, 0.75, 7, 0.0625, 0.25, 0.125, 1.5, ["x"], [2], grammar="start:", top_logprobs=3
    )
    sent = wire.request(Generation([5, 6, 7], decoding), "adapter", seed=11, priority=1 - 2**31)
    asyncio.run(send(sent))
    (arrived,) = received
    arrived["sampling_params"] = {key: arrived["sampling_params"].get(key) for key in sent["sampling_params"]}
    assert {key: arrived.get(key) for key in sent} == sent


@pytest.mark.sglang
@pytest.mark.long
def test_damaged_full_weights_are_refused_and_the_old_version_still_serves(tmp_path, llama):
    good = tiny.make_model(tmp_path / "good", seed=1)
    inference = {"engine": "sglang", "command": sglang_command(SGLANG_VERSIONS[0])}

    async def offer_damage():
        launcher, spec = await launcher_and_spec(tmp_path, llama, inference)
        pool = Pool(spec, launcher, may_start=lambda: asyncio.sleep(0))
        try:
            await pool.ready()
            await pool.update_weights(good, "1")
            workers = list(pool.workers)
            for name, damage in DAMAGE.items():
                damage(shutil.copytree(llama, tmp_path / name) / "model.safetensors")
                with pytest.raises(InvalidInput, match=name):
                    await pool.update_weights(tmp_path / name, "2")
            await pool.generate(generation := Generation([5, 6, 7], Decoding(4, 0)), None, Caller(None, ""))
            assert pool.workers == workers
            return generation
        finally:
            await pool.stop()
            await launcher.close()

    generation = asyncio.run(offer_damage())
    assert generation.tokens == tiny.greedy(tiny.load(good), [5, 6, 7], 4)[0]
