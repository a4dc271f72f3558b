"""Real servers for tests, and the few things that tests keep asking of them."""

import contextlib
import time

import httpx
import openai
import psutil
import yaml

import arbor
from arbor.embedded import _wait_until_listening
from arbor.processes.process import Process, python

# Comparisons with transformers need fp32, whatever this machine is fastest at.
EXACT = {"device": "cpu", "dtype": "float32"}
HELLO = [{"role": "user", "content": "hello"}]


class Server:
    """`arbor serve` in a process of its own."""

    def __init__(self, folder, config=None):
        folder.mkdir(exist_ok=True)
        self.storage = folder / "storage"
        (folder / "arbor.yaml").write_text(yaml.safe_dump(EXACT | (config or {})))
        flags = ["--port", "0", "--storage", str(self.storage), "--arbor-config", str(folder / "arbor.yaml")]
        self.guard = Process("server", python("arbor.cli", "serve", *flags), folder, grace=10)
        self.url, self.port = _wait_until_listening(self.guard)
        (self.process,) = psutil.Process(self.guard._guard.pid).children()
        self.http = httpx.Client(base_url=self.url, timeout=300)
        self.client = arbor.Client(self.url)
        self.openai = openai.OpenAI(base_url=self.url, api_key="none", max_retries=0)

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
        found = []
        for process in self.process.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                command = process.cmdline()
                if "-m" in command and command[command.index("-m") + 1] == module:
                    found.append(process)
        return found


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
