"""Holding a run: the heartbeats by which a server knows that the run's script is alive."""

import os
import sys
import threading
import uuid
import weakref
from contextlib import suppress
from urllib.parse import quote

import httpx

from arbor.client.connection import Connection

_BEAT_SECONDS, _REQUEST_SECONDS, _RELEASE_SECONDS = 1, 10, 0.5
# The statuses that stop the heartbeats: the run has ended, is deleted, or is held by another client.
_OVER = (404, 409)
_PROCESS = uuid.uuid4().hex


def id_of_this_process() -> str:
    return f"{_PROCESS}-{os.getpid()}"


def what_stopped(error: BaseException | None) -> str | None:
    """The exception that stopped a script, in words, or None if the script did not fail."""
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return None
    return f"{type(error).__name__}: {error}".removesuffix(": ")[:500].encode(errors="replace").decode()


class Hold:
    def __init__(self, connection: Connection, job_id: str, holder: str, user: object) -> None:
        """Send heartbeats for a run until `release` is called, or the object `user` is garbage-collected."""
        self._route = f"runs/{quote(job_id, safe='')}/holder/{holder}"
        self._released = threading.Event()
        self._cause: str | None = None
        self._thread = threading.Thread(target=self._beat, args=[connection], daemon=True)
        self._thread.start()
        weakref.finalize(user, self._let_go)

    def release(self, error: BaseException | None) -> None:
        """Stop the heartbeats. With an `error`, the server shows the run as interrupted."""
        if not self._released.is_set():
            self._cause = what_stopped(error)
            self._released.set()
            if threading.current_thread() is not self._thread:
                self._thread.join(_RELEASE_SECONDS)

    def _let_go(self) -> None:
        """Stop the heartbeats. At Python's exit, also report the exception, if any, that ended the script."""
        self.release(None if threading.main_thread().is_alive() else getattr(sys, "last_value", None))

    def _beat(self, connection: Connection) -> None:
        with httpx.Client(**connection.http_settings()) as http:
            http.timeout = httpx.Timeout(_REQUEST_SECONDS)
            while not self._released.wait(_BEAT_SECONDS):
                with suppress(httpx.HTTPError):
                    if http.put(self._route).status_code in _OVER:
                        return
            with suppress(httpx.HTTPError):
                http.delete(self._route, params={"client_error": self._cause} if self._cause else {})
