"""A run that resumes a checkpoint takes its options."""

import json
import shutil
from pathlib import Path

import pytest

import arbor
from tests.servers import ok, post_fixed, same_weights
from tests.tinkering import connect, create, saved, train

OPTIONS = {"learning_rate": 2e-4, "beta": 0.05, "groups_per_step": 1, "loss_type": "grpo", "warmup_steps": 1}


@pytest.fixture(scope="module")
def server(server_type, tmp_path_factory):
    defaults = {"learning_rate": 3e-3, "lora_config": {"r": 2}, "max_grad_norm": 7, "save_steps": 50}
    config = {"training": {"defaults": defaults}, "limits": {"models": 16}}
    with server_type(tmp_path_factory.mktemp("resuming"), config) as server:
        yield server


def trained(server, model, groups, **options):
    run = server.client.start_run(str(model), **options)
    for number in groups:
        ok(post_fixed(server, run, number))
    return run.terminate()


@pytest.fixture(scope="module")
def old(server, llama):
    return trained(server, llama, [0, 1], **OPTIONS, lora_config={"r": 4}, suffix="old")


@pytest.mark.parametrize("what", [{"lora_config": {"r": 4}}, {"lora": False}], ids=["adapter", "full"])
def test_with_no_options_it_goes_on_as_the_old_run_would_have(server, llama, what):
    first, unbroken = (trained(server, llama, range(count), **OPTIONS, **what) for count in (2, 4))
    heir = trained(server, first.job_id, [2, 3])
    assert (heir.options, heir.warnings) == (first.options, first.warnings)
    assert same_weights(heir.checkpoints["final"], unbroken.checkpoints["final"])
    assert heir.started_from == first.job_id
    assert heir.parent == {"job_id": first.job_id, "checkpoint": "final", "step": 2}


def test_what_is_asked_overrides_them_and_without_resume_none_is_taken(server, old):
    heir = trained(server, old.checkpoints["final"], [], beta=0, max_seq_len=99)
    assert heir.options == old.options | {"beta": 0, "max_context_length": 99, "suffix": ""}
    fresh = trained(server, old.job_id, [], resume=False)
    assert (fresh.options["learning_rate"], fresh.options["beta"]) == (3e-3, 0)


def test_they_travel_with_the_folder_and_outrank_another_servers_defaults(
    server, light_server, llama, tmp_path
):
    elsewhere = trained(light_server, llama, [0], lora=True, groups_per_step=1)
    heir = trained(server, shutil.copytree(elsewhere.checkpoints["final"], tmp_path / "copy"), [])
    assert (heir.options, heir.parent) == (elsewhere.options, None)


def test_a_checkpoint_without_options_gets_the_defaults(server, old, tmp_path):
    folder = shutil.copytree(old.checkpoints["final"], tmp_path / "copy")
    manifest = json.loads((file := Path(folder, "arbor.json")).read_text())
    del manifest["options"]
    file.write_text(json.dumps(manifest))
    state = trained(server, folder, [])
    assert (state.options["learning_rate"], state.option_sources["learning_rate"]) == (3e-3, "server")


def test_a_tinker_checkpoint_has_no_rate_to_take(server, llama):
    with connect(server.url) as service:
        train(client := create(service, llama), 0)
        folder = saved(server, client)
    assert trained(server, folder, []).option_sources["learning_rate"] == "server"


def test_the_loops_own_defaults_give_way_too(server, old):
    result = arbor.train(old.job_id, [{"prompt": "hello"}], reward=len, steps=0, client=server.client)
    options = server.client.get_run(result.job_id).status().options
    assert (options["learning_rate"], options["beta"]) == (2e-4, 0.05)


def test_a_named_run_goes_on_with_what_it_took_from_a_checkpoint_but_not_from_an_earlier_call(
    server, old, llama
):
    def train(model, name, **options):
        arguments = {"reward": len, "steps": 0, "client": server.client, "name": name}
        return arbor.train(model, [{"prompt": "hello"}], **arguments | options).job_id

    first = trained(
        server, old.job_id, [0], name="heir", defaults={"learning_rate": 1e-4, "max_replaced_groups": 8}
    )
    assert train(old.job_id, "heir") == first.job_id
    trained(server, llama, [0], name="own", lora=True, learning_rate=1e-3)
    options = server.client.get_run(train(llama, "own")).status().options
    assert (options["learning_rate"], options["groups_per_step"]) == (3e-3, 4)
    assert server.client.get_run(first.job_id).status().changes == []
