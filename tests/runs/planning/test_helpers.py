"""The planner makes room for helpers' workers, or says that there is none."""

import functools
from pathlib import Path

import pytest

from arbor.cli.forecast import recent_gpus
from arbor.config.run import RunOptions
from arbor.config.server import ServerConfig
from arbor.errors import InvalidInput
from arbor.processes.devices import plan_layout
from arbor.runs.planning.planner import Planner
from arbor.sampling.helpers import Helpers
from arbor.sampling.models.model import Folder, Model, Weights
from arbor.sampling.workers.engines import engines_for
from scripts.plans import outline
from tests.runs.planning.test_planner import command, fullest


@functools.cache
def model(name):
    size = outline(name).size
    return Model(name, Folder(Path(name), frozenset()), None, size.context_length, {}, size, "")


def plan(machine, engine, *helpers):
    config = ServerConfig.parse({"inference": {"command": ["sh"], "engine": engine}})
    layout, options, base = (
        plan_layout(config, recent_gpus(machine)),
        RunOptions(lora=True),
        model("Qwen3-8B"),
    )
    planner = Planner(layout, engines_for(config.inference, layout), None)
    return planner.beside(Helpers(dict(enumerate(helpers)), base), options).plan(base.size, options)


@pytest.mark.parametrize("engine", ["builtin", "sglang"])
@pytest.mark.parametrize("machine", ["1x80", "2x48"])
def test_another_model_fits_beside_the_policy(machine, engine, tmp_path):
    alone, helped = plan(machine, engine), plan(machine, engine, Weights(model("Qwen3-4B")))
    (helper,) = helped.helpers.pools
    assert helped.workers.setup.helper_bytes == helper.plan.bytes_between_steps > 8e9
    assert helped.workers.setup.fixed_bytes > alone.workers.setup.fixed_bytes + 8e9
    assert fullest(helped) <= helped.trainer.layout.worker_memory
    # Without a limit on its cache, SGLang would take all that is free.
    assert "--max-total-tokens" in command(helped, tmp_path)
    assert (helper.plan.shares_the_device, helper.plan.setup.lent_bytes) == (True, 0)
    pools = [each.pool_for(model("Qwen3-8B")) for each in (alone, helped)]
    assert (pools[0].suits(pools[1]), pools[1].suits(pools[1])) == (False, True)


def test_the_base_costs_nothing_and_its_adapters_only_their_rank():
    base = model("Qwen3-8B")
    assert (
        plan("1x80", "sglang", Weights(base)).workers.cache_tokens
        == plan("1x80", "sglang").workers.cache_tokens
    )
    tuned = plan("1x80", "sglang", Weights(base, base.folder, rank=256, layers=frozenset(["q_proj"])))
    assert (tuned.helpers.pools, tuned.workers.setup.serves.adapter_rank) == ((), 256)


@pytest.mark.parametrize("machine", ["1x32", "2x24"])
def test_a_helper_without_room_is_refused_by_name(machine):
    plan(machine, "auto")
    with pytest.raises(InvalidInput, match=r"\d for helpers.*use a smaller helper"):
        plan(machine, "auto", Weights(model("Qwen3-4B")))
