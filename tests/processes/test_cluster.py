"""A Ray cluster of two nodes, in a network namespace that has only loopback."""

import asyncio
import contextlib
import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import psutil
import pytest
import ray
import yaml
from ray.util.placement_group import placement_group, remove_placement_group

from arbor.processes.cluster import RaySite
from arbor.processes.process import Process
from arbor.processes.sites import Launch
from tests.cli.test_cli import arbor_command
from tests.light_server import LightServer
from tests.servers import (
    Server,
    command_of,
    constant_load,
    eventually,
    frozen,
    greedy_reply,
    guard_of,
    is_gone,
    ok,
    post_fixed,
    running,
    weights_in,
)
from tests.training import relative_error

pytestmark = pytest.mark.cluster

HEAD, OTHER = "127.0.0.2", "127.0.0.3"
ADDRESS = f"{HEAD}:6379"


class Node:
    def __init__(self, host, logs, *flags, wrapper=(), **resources):
        command = [
            *wrapper,
            str(Path(sys.executable).with_name("ray")),
            "start",
            "--block",
            "--disable-usage-stats",
        ]
        command += ["--node-ip-address", host, "--num-cpus", "3", "--object-store-memory", "100000000"]
        command += ["--resources", json.dumps(resources), *flags]
        self.guard = Process("node", command, logs, grace=5)
        eventually(lambda: "will now block" in self.guard.tail() or self.guard.ended.done(), seconds=120)
        assert not self.guard.ended.done(), self.guard.tail()
        self.process = guard_of(command)

    def processes(self):
        return self.process.children(recursive=True)

    def running(self, module):
        return running(module, self.processes())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.guard.terminate()
        self.guard.ended.result(timeout=60)


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    assert [name for name, link in psutil.net_if_stats().items() if link.isup] == ["lo"], (
        "use make test-cluster"
    )
    for host in (HEAD, OTHER):
        subprocess.run(["ip", "address", "add", host, "dev", "lo"], check=True)
    os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(16)
    # The paths of Ray's sockets must be short.
    with tempfile.TemporaryDirectory(prefix="ray-") as folder:
        flags = ["--head", "--include-dashboard", "false", "--temp-dir", folder]
        with Node(HEAD, tmp_path_factory.mktemp("head"), *flags, sampling=1, training=2) as node:
            ray.init(ADDRESS, log_to_driver=False)
            yield node
            ray.shutdown()


def config_for(folder, **changes):
    resources = {"worker_resources": {"sampling": 1}, "trainer_resources": {"training": 1}}
    return {
        "ray": {"address": ADDRESS} | resources,
        "database_path": str(folder / "own" / "arbor.db"),
    } | changes


def test_a_run_on_two_nodes_survives_the_loss_of_one_and_leaves_nothing_behind(head, llama, tmp_path):
    options = {"groups_per_step": 1, "learning_rate": 0.3, "adam_epsilon": 1.0}
    # Someone else has most of the head, so the worker and one rank go to the other node.
    (neighbour := placement_group([{"sampling": 1, "training": 1}])).wait(30)
    config = config_for(tmp_path, training={"processes": 2, "machines": 2, "fsdp": True, "save_seconds": 0})
    with (
        Node(OTHER, tmp_path, "--address", ADDRESS, sampling=1, training=1) as other,
        Server(tmp_path / "cluster", config) as server,
    ):
        remove_placement_group(neighbour)
        run = server.client.start_run(llama, **options)
        for number in (0, 1):
            ok(post_fixed(server, run, number))
        assert run.update_model().policy_version == 2
        (worker,) = other.running("arbor.worker")
        assert [len(node.running("arbor.trainer")) for node in (head, other)] == [1, 1]
        assert other.running("arbor.trainer")[0].environ()["GLOO_SOCKET_IFNAME"] == "lo"
        (address,) = (c.laddr for c in worker.net_connections() if c.status == psutil.CONN_LISTEN)
        assert httpx.post(f"http://{OTHER}:{address.port}/generate", json={}).status_code == 401
        assert (server.storage / "arbor.db").readlink() == tmp_path / "own" / "arbor.db"
        assert [file.name for file in server.storage.glob("arbor.db*")] == ["arbor.db"]

        before = greedy_reply(server, run.model)
        with constant_load(run, clients=2):
            # All stop before any dies, as on a lost machine. Otherwise Ray could report a child's death.
            processes = other.processes()
            for end in (psutil.Process.suspend, psutil.Process.kill):
                for process in reversed(processes):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        end(process)
            assert greedy_reply(server, run.model) == (before[0], pytest.approx(before[1], abs=1e-5))
            for number in (2, 3):
                ok(post_fixed(server, run, number))
            final = run.checkpoint("last")
        assert "lost with its machine" in server.guard.log.read_text()
        children = head.running("arbor.worker") + head.running("arbor.trainer")
        assert len(children) == 3
        assert server.kill(signal.SIGKILL) == []

    eventually(lambda: all(map(is_gone, children)) and not head.running("arbor.processes.guard"))
    eventually(lambda: ray.available_resources() == ray.cluster_resources())
    assert not [each for each in head.processes() if "ray::Node" in " ".join(command_of(each))]

    with LightServer(tmp_path / "alone") as alone:
        twin = alone.client.start_run(llama, **options)
        for number in range(4):
            ok(post_fixed(alone, twin, number))
        start = weights_in(llama)
        ours, theirs = (
            {k: v - start[k] for k, v in weights_in(f).items()} for f in (final, twin.checkpoint("last"))
        )
    assert relative_error(ours, theirs) < 1e-4


@pytest.mark.long
def test_a_node_that_falls_silent_holds_up_no_sample_and_its_worker_ends(head, llama, tmp_path):
    with (
        Node(OTHER, tmp_path, "--address", ADDRESS, sampling=1) as other,
        Server(tmp_path / "cluster", config_for(tmp_path, inference={"workers": 2})) as server,
    ):
        expected, (worker,) = greedy_reply(server, llama)[0], other.running("arbor.worker")
        with frozen(*other.processes()):
            reply = ok(server.chat(llama, n=4, temperature=0, max_tokens=8))
        assert [choice["message"]["content"] for choice in reply["choices"]] == [expected] * 4
        eventually(lambda: is_gone(worker))
        survivors = head.running("arbor.worker")
        assert server.kill(signal.SIGTERM) == []
        assert all(map(is_gone, survivors))


@pytest.mark.long
def test_children_see_only_the_gpus_that_ray_assigned(head, tmp_path):
    async def visible(site, name):
        await site.actor.run.remote(Launch(["printenv", "CUDA_VISIBLE_DEVICES"], tmp_path / name, {}, 1, ""))
        return (tmp_path / name).read_text().strip()

    unmasked = ["env", "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES=1", "CUDA_VISIBLE_DEVICES=4,6"]
    with Node(OTHER, tmp_path, "--address", ADDRESS, "--num-gpus", "2", wrapper=unmasked, apart=1):
        (group := placement_group([{"apart": 1}, {"GPU": 1}, {"GPU": 1}])).wait(30)
        sites = [RaySite(group, index, is_worker=True) for index in range(3)]
        none, *others = (asyncio.run(visible(site, str(index))) for index, site in enumerate(sites))
        remove_placement_group(group)
    assert (none, sorted(others)) == ("", ["4", "6"])


def serve(folder, config):
    (folder / "arbor.yaml").write_text(yaml.safe_dump(config))
    return arbor_command(
        "serve", "--port", 0, "--arbor-config", folder / "arbor.yaml", "--storage", folder / "storage"
    )


@pytest.mark.long
def test_a_storage_that_a_node_does_not_share_is_refused_at_the_start(head, tmp_path):
    (storage := tmp_path / "storage").mkdir()
    own_disk = ["unshare", "--mount", "sh", "-c", f'mount -t tmpfs none {storage} && exec "$@"', "sh"]
    with Node(OTHER, tmp_path, "--address", ADDRESS, wrapper=own_disk, apart=1):
        result = serve(
            tmp_path, config_for(tmp_path, ray={"address": ADDRESS, "worker_resources": {"apart": 1}})
        )
    assert result.returncode == 1
    assert f"every machine shares and can lock files in, but on {OTHER}" in result.stderr


def test_an_address_where_no_cluster_is_is_refused(tmp_path):
    result = serve(tmp_path, config_for(tmp_path, ray={"address": f"{HEAD}:1"}))
    assert f"ray.address: cannot join the cluster at {HEAD}:1" in result.stderr


@pytest.mark.long
def test_a_cluster_without_room_says_what_is_wanted_and_what_is_free(head, tmp_path):
    config = config_for(tmp_path, inference={"workers": 2}, timeouts={"start": 2})
    assert "Ray has no room for [{'CPU': 1, 'sampling': 1.0}, " in serve(tmp_path, config).stderr
    assert (
        "2 worker(s), each with" in arbor_command("doctor", "--arbor-config", tmp_path / "arbor.yaml").stdout
    )
