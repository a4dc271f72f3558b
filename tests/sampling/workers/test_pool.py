"""A pool, without a server around it."""

import asyncio
import shutil

import pytest

from arbor.errors import InvalidInput
from arbor.sampling.workers.fair_queue import Caller
from arbor.sampling.workers.generation import Decoding, Generation
from arbor.sampling.workers.pool import Pool
from tests import tiny
from tests.servers import SGLANG_VERSIONS, launcher_and_spec, sglang_command
from tests.store.test_weights import DAMAGE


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
