"""Sampling from a server, and training on it."""

import json
import os
import string
import time
import uuid
import warnings
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import TracebackType
from typing import Any, Self
from urllib.parse import quote

import httpx
import msgspec

from arbor.client.types import Receipt, RunState, Sample
from arbor.config.server import DEFAULT_PORT
from arbor.errors import ArborError

Prompt = str | Sequence[Mapping[str, Any]]

_CONCURRENT_REQUESTS = 128
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 2.0
# From a proxy in front of the server, and from the server as it stops.
_RESTARTING = (502, 503)


class Client:
    """A connection to an Arbor server. It can be shared between threads."""

    def __init__(
        self,
        base_url: str = f"http://127.0.0.1:{DEFAULT_PORT}/v1/",
        api_key: str | None = None,
        *,
        retry_seconds: float = 300,
    ) -> None:
        """Once the server has answered, a request waits up to `retry_seconds` for it to come back."""
        self._retry_seconds, self._has_answered = retry_seconds, False
        key = (api_key or os.getenv("ARBOR_API_KEY", "")).strip()
        url = httpx.URL(base_url.rstrip("/").removesuffix("/v1") + "/v1/")
        self._http = httpx.Client(
            # httpx logs the URL of each request, so the key must not stay in it.
            base_url=url.copy_with(userinfo=b""),
            auth=(url.username, url.password) if url.userinfo else None,
            headers={"Content-Type": "application/json"} | ({"X-API-Key": key} if key else {}),
            # The server puts a deadline on all that it waits for.
            timeout=httpx.Timeout(None, connect=30),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=_CONCURRENT_REQUESTS),
        )

    def sample(
        self, model: str, prompt: Prompt, *, episode: str | None = None, **params: Any
    ) -> list[Sample]:
        """Complete a user's message, or a list of messages. `params` are OpenAI's, such as `n`."""
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        headers = {} if episode is None else {"X-Arbor-Episode": _episode(episode)}
        reply = self._request(
            "POST", "chat/completions", {"model": model, "messages": messages, **params}, headers
        )
        return [
            Sample(
                id=f"{reply['id']}:{choice['index']}",
                text=choice["message"]["content"] or "",
                finish_reason=choice["finish_reason"],
                policy_version=reply["policy_version"],
            )
            for choice in reply["choices"]
        ]

    def sample_many(self, model: str, prompts: Iterable[Prompt], **params: Any) -> list[list[Sample]]:
        """`sample` for each prompt, all at once, so that the server can batch them."""
        with ThreadPoolExecutor(_CONCURRENT_REQUESTS) as threads:
            return list(threads.map(lambda prompt: self.sample(model, prompt, **params), prompts))

    def start_run(self, model: str, **options: Any) -> "Run":
        """Start a GRPO run, and wait until it can sample."""
        state = _state(self._request("POST", "fine_tuning/grpo/initialize", {"model": model, **options}))
        for warning in state.warnings:
            warnings.warn(warning, stacklevel=2)
        return Run(self, state)

    def get_run(self, job_id: str) -> "Run":
        return Run(self, _state(self._request("GET", f"runs/{quote(job_id, safe='')}")))

    def list_runs(self) -> list[RunState]:
        """Newest first."""
        return [_state(run) for run in self._request("GET", "runs")["data"]]

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _upload(self, name: str, content: bytes) -> str:
        form = httpx.Request("POST", "/", files={"file": (name, content)})
        return str(
            self._request("POST", "files", form.read(), {"Content-Type": form.headers["Content-Type"]})["id"]
        )

    def _request(
        self, method: str, route: str, body: object = None, headers: dict[str, str] | None = None
    ) -> Any:
        # Unlike httpx's own encoding this lets NaN through, for the server to say where it is.
        content = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        # The key makes it safe to repeat a request that starts a run, samples or posts a group.
        response = self._send(
            method, route, content, {"Idempotency-Key": uuid.uuid4().hex, **(headers or {})}
        )
        if response.is_success:
            return response.json()
        try:
            problem = response.json()["error"]
        except (ValueError, KeyError):
            problem = {"message": response.text, "code": ArborError.code}
        refusal = ArborError(problem["message"])
        refusal.status, refusal.code = response.status_code, problem["code"]
        raise refusal

    def _send(
        self, method: str, route: str, content: bytes | None, headers: dict[str, str]
    ) -> httpx.Response:
        pause, waited = _FIRST_PAUSE_SECONDS, 0.0
        while True:
            last_try = not self._has_answered or waited >= self._retry_seconds
            try:
                response = self._http.request(method, route, content=content, headers=headers)
                if last_try or response.status_code not in _RESTARTING:
                    self._has_answered = True
                    return response
            except httpx.TransportError as error:
                if last_try:
                    raise ArborError(
                        f"no answer from an Arbor server at {self._http.base_url}: {error}"
                    ) from error
            time.sleep(pause)
            pause, waited = min(2 * pause, _LONGEST_PAUSE_SECONDS), waited + pause


class Run:
    """A GRPO run, from `Client.start_run` or `Client.get_run`. Leaving a `with` block terminates it."""

    def __init__(self, client: Client, state: RunState) -> None:
        self._client = client
        self.job_id = state.job_id
        self.model = state.current_model

    def sample(self, prompt: Prompt, *, episode: str | None = None, **params: Any) -> list[Sample]:
        return self._client.sample(self.model, prompt, episode=episode, **params)

    def sample_many(self, prompts: Iterable[Prompt], **params: Any) -> list[list[Sample]]:
        return self._client.sample_many(self.model, prompts, **params)

    def step(
        self,
        rollouts: Sequence[Sample | Sequence[Sample] | str],
        rewards: Sequence[float],
        *,
        metrics: Mapping[str, float | None] | None = None,
    ) -> Receipt:
        """Post one group. A rollout is a sample, several samples rewarded together, or an episode's name."""
        if len(rollouts) != len(rewards):
            raise ValueError(f"there are {len(rollouts)} rollouts but {len(rewards)} rewards")
        batch = [
            _source(rollout) | {"reward": float(reward)}
            for rollout, reward in zip(rollouts, rewards, strict=True)
        ]
        posted = {name: float(value) for name, value in (metrics or {}).items() if value is not None}
        reply = self._post("step", {"batch": batch, "metrics": posted})
        return msgspec.convert(reply["receipt"], Receipt)

    def status(self) -> RunState:
        return _state(self._client._request("GET", f"runs/{self.job_id}"))

    def update_model(self) -> RunState:
        """Wait until every group posted so far is trained and served."""
        return _state(self._post("update_model"))

    def checkpoint(self, name: str) -> str:
        """Save the weights after the steps closed so far, and return their folder on the server."""
        return _state(self._post("checkpoint", {"checkpoint_name": name})).checkpoints[name]

    def terminate(self) -> RunState:
        """Train what is left, save the checkpoint `final` and free the trainer. Sampling goes on working."""
        return _state(self._post("terminate"))

    def cancel(self) -> RunState:
        """End the run at once, without a checkpoint."""
        return _state(self._post("cancel"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            # Even after an error or Ctrl-C, what was learned is worth saving.
            if self.status().state != "cancelled":
                self.terminate()
        except ArborError:
            if error is None:
                raise

    def _post(self, route: str, body: dict[str, Any] | None = None) -> Any:
        return self._client._request(
            "POST", f"fine_tuning/grpo/{route}", {"job_id": self.job_id, **(body or {})}
        )


def _episode(name: str) -> str:
    return quote(name, safe=string.punctuation)


def _source(rollout: Sample | Sequence[Sample] | str) -> dict[str, Any]:
    if isinstance(rollout, str):
        return {"episode": _episode(rollout)}
    return {"sample_ids": [sample.id for sample in ([rollout] if isinstance(rollout, Sample) else rollout)]}


def _state(reply: dict[str, Any]) -> RunState:
    # A run that arbor-ai's client started describes each checkpoint with an object.
    folders = {
        name: entry if isinstance(entry, str) else entry["checkpoint_dir"]
        for name, entry in reply["checkpoints"].items()
    }
    return msgspec.convert(reply | {"checkpoints": folders}, RunState)
