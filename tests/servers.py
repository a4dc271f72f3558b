"""Real servers for tests, and the few things that tests keep asking of them."""

import contextlib
import functools
import itertools
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import openai
import psutil
import pytest
import yaml
from safetensors.torch import load_file

import arbor
from arbor.config.basics import WORKER_KEY_VARIABLE
from arbor.config.run import RunOptions
from arbor.config.server import ServerConfig
from arbor.processes.devices import Gpu, Hardware, plan_layout
from arbor.processes.embedded import _wait_until_listening
from arbor.processes.process import Process
from arbor.processes.sites import python
from arbor.processes.supervisor import Supervisor
from arbor.runs.planning.planner import Planner
from arbor.sampling.models.loading import ModelLoader
from arbor.sampling.workers.engines import engines_for
from arbor.sampling.workers.launcher import Launcher
from arbor.store.folders import Folders

# Comparisons with transformers need fp32, whatever this machine is fastest at.
EXACT = {"device": "cpu", "dtype": "float32"}
SGLANG_VERSIONS = ["0.5.23", "1.0.1"]
SGLANG_RELEASES = [
    pytest.param(SGLANG_VERSIONS[0], marks=pytest.mark.sglang),
    pytest.param(SGLANG_VERSIONS[1], marks=[pytest.mark.sglang, pytest.mark.long]),
]
# No name resolves, so a browser reaches nothing but the server's address.
BROWSER_FLAGS = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
HELLO = [{"role": "user", "content": "hello"}]


def sglang_command(version):
    return [str(Path(__file__).parents[1] / ".venv-sglang" / f"sglang-{version}")]


async def launcher_and_spec(folder, model, inference, **options):
    """For tests of workers and pools, which need no server around them. The options are a run's."""
    config = ServerConfig.parse(EXACT | {"inference": inference})
    (folders := Folders(folder)).tidy()
    layout = plan_layout(config, hardware())
    planner = Planner(layout, engines_for(config.inference, layout), config.inference.release_cache)
    found = await ModelLoader().find(str(model), lambda _: None)
    launcher = Launcher(
        layout, config.timeouts, folders, Supervisor(folders.logs, folders.compiled, layout.local_sites())
    )
    return launcher, planner.pool_for(found.model, RunOptions.parse(options))


def hardware(gpus=0, gib=80, cpu_has_bf16=False):
    """A machine to plan for."""
    cards = [Gpu("GPU", int(gib * 2**30))] * gpus
    return Hardware("cuda" if gpus else "cpu", cards, bool(gpus), cpu_has_bf16, threads=1, memory=16 * 2**30)


class Server:
    """`arbor serve` in a process of its own."""

    def __init__(self, folder, config=None, key=None, wrapper=()):
        """`wrapper` is a command that ends by becoming the server."""
        folder.mkdir(exist_ok=True)
        self.storage, self.port = folder / "storage", 0
        self._folder, self._wrapper = folder, wrapper
        self.start(config or {})
        self.http = httpx.Client(base_url=self.url, timeout=300, headers={"X-API-Key": key} if key else {})
        self.client = arbor.Client(self.url, key)
        self.openai = openai.OpenAI(base_url=self.url, api_key=key or "none", max_retries=0)

    def start(self, config=None):
        """After the first time, on the same port and storage."""
        file = self._folder / "arbor.yaml"
        if config is not None:
            file.write_text(yaml.safe_dump(EXACT | config))
        self._serve(file)

    def _serve(self, file):
        flags = ["--port", str(self.port), "--storage", str(self.storage), "--arbor-config", str(file)]
        command = [*self._wrapper, *python("arbor.cli", "serve", *flags)]
        self.guard = Process("server", command, self._folder, grace=15)
        self.url, self.port = _wait_until_listening(self.guard)
        (self.process,) = guard_of(command).children()

    def kill(self, signal_number=signal.SIGKILL):
        """Returns the descendants that outlive the server by 15 s."""
        descendants, guard = self.process.children(recursive=True), self.process.parent()
        # With its own guard frozen, the server's children have only themselves to rely on.
        guard.suspend()
        try:
            self.process.send_signal(signal_number)
            with contextlib.suppress(AssertionError):
                eventually(lambda: all(map(is_gone, [self.process, *descendants])), seconds=15)
            return [process for process in [self.process, *descendants] if not is_gone(process)]
        finally:
            guard.resume()
            self.__exit__()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.guard.terminate()
        self.guard.ended.result(timeout=60)

    def grpo(self, route, **body):
        return self.http.post(f"fine_tuning/grpo/{route}", json=body)

    def chat(self, model, headers=None, **body):
        body = {"model": str(model), "messages": HELLO, "max_tokens": 4} | body
        return self.http.post("chat/completions", json=body, headers=headers)

    def children(self, module):
        """This server's descendants that are running `python -m module`."""
        return running(module, self.process.children(recursive=True))

    def has_children(self):
        return bool(self.guards())

    def guards(self):
        return running("arbor.processes.guard", self.process.children(recursive=True))

    def supervised(self, flag):
        """The children started with this flag, with all their flags. Some rewrite their own command lines."""
        found = {}
        for guard in self.guards():
            with contextlib.suppress(psutil.NoSuchProcess):
                if flag in (flags := dict(itertools.pairwise(guard.cmdline())) | guard.environ()):
                    found |= dict.fromkeys(guard.children()[:1], flags)
        return found

    def workers(self):
        """Each worker's process, and a client for talking to it directly."""
        workers = self.supervised("--model-path").items()
        return {p: _client(flags["--port"], key_among(flags)) for p, flags in workers if "--port" in flags}

    def listening_addresses(self):
        processes = [self.process, *self.process.children(recursive=True)]
        return {c.laddr.ip for p in processes for c in p.net_connections() if c.status == psutil.CONN_LISTEN}


def key_among(flags):
    """A worker's key, from its flags and its environment."""
    return flags.get(WORKER_KEY_VARIABLE) or yaml.safe_load(Path(flags["--config"]).read_text())["api-key"]


def small_disk(folder):
    """A wrapper that gives a server 16 MiB at this folder."""
    folder.mkdir()
    mount = f'mount -t tmpfs -o size=16m none {folder} && exec "$@"'
    wrapper = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if subprocess.run([*wrapper, "true"]).returncode:
        pytest.skip("this machine does not let a user mount a small disk")
    return wrapper


def seen_from(server, path):
    """The path among the server's own mounts."""
    return Path(f"/proc/{server.process.pid}/root{path}")


def command_of(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.cmdline()
    return []


def guard_of(command):
    (guard,) = (child for child in psutil.Process().children() if command_of(child)[5:] == command)
    return guard


def running(module, processes):
    return [each for each in processes if ("-m", module) in itertools.pairwise(command_of(each)[:4])]


@functools.cache
def _client(port, key):
    return httpx.Client(
        base_url=f"http://127.0.0.1:{port}", headers={"Authorization": f"Bearer {key}"}, timeout=300
    )


@contextlib.contextmanager
def constant_load(run, clients, prompt="hello", max_tokens=4):
    """Keeps clients sampling during the block, and fails if a request fails or is cut short."""
    done, versions = threading.Event(), []

    def keep_sampling():
        newest = 0
        while not done.is_set():
            reply = run._client._request("POST", "chat/completions", body)
            (choice,) = reply["choices"]
            tokens = [token["token"] for token in choice["logprobs"]["content"]]
            assert len(tokens) == max_tokens or tokens[-1] == "<|im_end|>"
            assert reply["policy_version"] >= newest
            newest = reply["policy_version"]
            versions.append(newest)

    body = {
        "model": run.model,
        "messages": [{"role": "user", "content": prompt}],
        "max_tokens": max_tokens,
        "logprobs": True,
    }
    with ThreadPoolExecutor(clients) as threads:
        samplers = [threads.submit(keep_sampling) for _ in range(clients)]
        try:
            yield versions
        finally:
            done.set()
    for sampler in samplers:
        sampler.result()


def text_item(text, reward, messages=HELLO):
    return {"messages": messages, "completion": {"role": "assistant", "content": text}, "reward": reward}


def ok(response):
    assert response.status_code == 200, response.text
    return response.json()


def refusal(response, status):
    """The message of an error in OpenAI's shape."""
    assert response.status_code == status, response.text
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    return response.json()["error"]["message"]


def post_group(run, size=4, prompt="hello", **params):
    """Sample a group and post it with rewards that differ."""
    return run.step(run.sample(prompt, **{"n": size, "max_tokens": 6} | params), range(size))


def post_fixed(server, run, number):
    """Post a group that depends on nothing but its number."""
    question = [{"role": "user", "content": f"question {number}"}]
    batch = [text_item(f"the {number * index} fox", (number + index) % 3, question) for index in range(4)]
    return server.grpo("step", job_id=run.job_id, batch=batch, batch_id=number)


def weights_in(folder):
    return load_file(next(Path(folder).glob("*model.safetensors")))


def same_weights(folder, other):
    ours, theirs = weights_in(folder), weights_in(other)
    return ours.keys() == theirs.keys() and all(ours[name].equal(theirs[name]) for name in ours)


@contextlib.contextmanager
def frozen(*processes):
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()


def greedy_reply(server, model):
    """The text and logprobs of a greedy reply to HELLO."""
    (choice,) = ok(server.chat(model, temperature=0, logprobs=True, max_tokens=8))["choices"]
    return choice["message"]["content"], [token["logprob"] for token in choice["logprobs"]["content"]]


def eventually(condition, seconds=60):
    """Wait for something that has no event to wait on, such as a file being deleted."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return result


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def groups_of(server, job_id):
    """Every stored group of a run, with its rollouts."""
    count = server.client.get_run(job_id).status().groups["accepted"]
    return [ok(server.http.get(f"runs/{job_id}/groups/{number}")) for number in range(1, count + 1)]
