"""One request to a server, and the retries that carry it over a restart."""

import asyncio
import json
import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Generic, TypeVar

import httpx

from arbor.errors import ArborError

T = TypeVar("T")

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 2.0
# The statuses that a restarting server gives, or a proxy in front of it.
_RESTARTING = (502, 503)
# The TLS context is made once, since making it takes longer than most requests.
_tls_settings = cache(httpx.create_ssl_context)


@dataclass(frozen=True)
class ApiRequest(Generic[T]):
    """An HTTP request and a function that parses its answer. `Client` and `AsyncClient` can both send it."""

    method: str
    route: str
    read: Callable[[Any], T]
    body: object = None
    headers: dict[str, str] = field(default_factory=dict)
    # Whether `read` takes the answer's bytes, and not its JSON.
    reads_bytes: bool = False

    def arguments(self) -> dict[str, Any]:
        # `json.dumps` lets NaN through, unlike httpx's encoder, so that the server can name the field.
        as_is = self.body is None or isinstance(self.body, bytes)
        return {
            "method": self.method,
            "url": self.route,
            "content": self.body if as_is else json.dumps(self.body).encode(),
            # The key makes it safe to repeat a request that starts a run, samples or posts a group.
            "headers": {"Idempotency-Key": uuid.uuid4().hex, **self.headers},
        }

    def answer(self, response: httpx.Response) -> T:
        if response.is_success:
            return self.read(response.content if self.reads_bytes else response.json())
        try:
            problem = response.json()["error"]
        except (ValueError, KeyError):
            problem = {"message": response.text, "code": ArborError.code}
        refusal = ArborError(problem["message"])
        refusal.status, refusal.code = response.status_code, problem["code"]
        raise refusal


class HttpClients(Generic[T]):
    """Lends each request an httpx client of its own, and keeps it for the next.

    One client's pool scans all its connections for each request, at a cost that grows with their square.
    """

    def __init__(self, make: Callable[[], T]) -> None:
        self._make, self._idle = make, list[T]()
        self.all: list[T] = []

    @contextmanager
    def borrowed(self) -> Iterator[T]:
        try:
            http = self._idle.pop()
        except IndexError:
            self.all.append(http := self._make())
        try:
            yield http
        finally:
            self._idle.append(http)


class Connection:
    """A server's URL, credentials and retry policy. A `Client` and an `AsyncClient` can share one."""

    def __init__(self, base_url: str, api_key: str | None, retry_seconds: float) -> None:
        url = httpx.URL(base_url.rstrip("/").removesuffix("/v1") + "/v1/")
        # httpx logs the URL of each request, so the key must not stay in it.
        self.url = url.copy_with(userinfo=b"")
        self._auth = (url.username, url.password) if url.userinfo else None
        self._key = (api_key or os.getenv("ARBOR_API_KEY", "")).strip()
        self._retry_seconds, self._has_answered = retry_seconds, False

    @property
    def key(self) -> str:
        """The user's key, wherever it was given. Empty without one."""
        user, password = self._auth or ("", "")
        return password or user or self._key

    def http_settings(self) -> dict[str, Any]:
        return {
            "base_url": self.url,
            "auth": self._auth,
            "headers": {"Content-Type": "application/json"} | ({"X-API-Key": self._key} if self._key else {}),
            "verify": _tls_settings(),
            # Requests have no read timeout, since the server puts a deadline on all that it waits for.
            "timeout": httpx.Timeout(None, connect=30),
        }

    def send(self, http: httpx.Client, request: ApiRequest[T]) -> T:
        arguments, waited = request.arguments(), 0.0
        while True:
            try:
                if self._is_final(response := http.request(**arguments), waited):
                    return request.answer(response)
            except httpx.TransportError as error:
                self._raise_if_final(error, waited)
            time.sleep(pause := _pause_after(waited))
            waited += pause

    async def send_async(self, http: httpx.AsyncClient, request: ApiRequest[T]) -> T:
        arguments, waited = request.arguments(), 0.0
        while True:
            try:
                if self._is_final(response := await http.request(**arguments), waited):
                    return request.answer(response)
            except httpx.TransportError as error:
                self._raise_if_final(error, waited)
            await asyncio.sleep(pause := _pause_after(waited))
            waited += pause

    def _may_retry(self, waited: float) -> bool:
        """A server that has never answered is more likely a wrong address than a restart."""
        return self._has_answered and waited < self._retry_seconds

    def _is_final(self, response: httpx.Response, waited: float) -> bool:
        final = response.status_code not in _RESTARTING or not self._may_retry(waited)
        self._has_answered = True
        return final

    def _raise_if_final(self, error: httpx.TransportError, waited: float) -> None:
        if not self._may_retry(waited):
            raise ArborError(f"no answer from an Arbor server at {self.url}: {error}") from error


def _pause_after(waited: float) -> float:
    return min(_FIRST_PAUSE_SECONDS + waited, _LONGEST_PAUSE_SECONDS)
