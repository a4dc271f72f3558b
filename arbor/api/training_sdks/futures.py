"""Results that the Tinker and Loops SDKs poll for. Training calls' results are on disk, others in memory."""

import asyncio
import hashlib
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Annotated, Any

from fastapi import Depends, Request

from arbor.api.services import Services
from arbor.errors import ArborError, Overloaded, ServerStopping, as_arbor_error
from arbor.runs.journal import ended
from arbor.runs.tinker.lookup import awaits_result, live_tinker_run
from arbor.store.tinker_calls import CallFailure, TinkerResult

log = logging.getLogger(__name__)

# How long a poll is held open. Tinker's SDK gives up after 45 s, and that of Loops after 35 s.
POLL_SECONDS = 30
_PAUSED_POLL_SECONDS = 5
# How long a finished request's result is kept in memory: if never polled for, and once it has been read.
_UNREAD_SECONDS = 600
_READ_SECONDS = 60
# How long a sample goes on while nobody polls for it. A live SDK polls without a pause.
_ABANDONED_SECONDS = 30
_STOPPED = CallFailure("the sample was cancelled, or its session has finished", callers_fault=True)

# A request's result: JSON, or an encoded protobuf message.
SdkResult = dict[str, Any] | bytes
# How a request ended. None means that it was lost, and that the client must send it again.
SdkOutcome = SdkResult | CallFailure | None


def future_id(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()[:32]


@dataclass
class _Future:
    task: asyncio.Task[SdkOutcome]
    # The Tinker session of a sample. Other requests have None, and are never stopped.
    session: str | None
    # How many polls are open, and when one last ended.
    polls: int = 0
    polled_at: float = field(default_factory=time.monotonic)


class Futures:
    """Results of slow requests, kept in memory. The SDK sends a request again if a restart loses it."""

    def __init__(self) -> None:
        self._futures: dict[tuple[str | None, str], _Future] = {}

    def start(
        self, user: str | None, key: str, work: Callable[[], Awaitable[SdkResult]], session: str | None = None
    ) -> str:
        """Start `work` and return the id to poll. A repeat of `key` starts nothing and gets the same id.

        With a `session`, the work is a sample, which stops once nobody waits for it.
        """
        if (user, request_id := future_id(key)) not in self._futures:
            future = self._futures[user, request_id] = _Future(asyncio.create_task(_outcome(work())), session)
            future.task.add_done_callback(lambda _: self._forget(user, request_id, _UNREAD_SECONDS))
            if session is not None:
                self._stop_when_abandoned(user, request_id)
        return request_id

    async def result(self, user: str | None, request_id: str) -> SdkOutcome:
        if not (future := self._futures.get((user, request_id))):
            return None
        future.polls += 1
        try:
            await asyncio.wait([future.task])
        finally:
            future.polls, future.polled_at = future.polls - 1, time.monotonic()
        result = _STOPPED if future.task.cancelled() else future.task.result()
        self._forget(user, request_id, _READ_SECONDS if result else 0)
        return result

    def stop_sample(self, user: str | None, request_id: str) -> None:
        if (future := self._futures.get((user, request_id))) and future.session is not None:
            future.task.cancel()

    def stop_samples_of(self, user: str | None, session: str) -> None:
        for (owner, _), future in self._futures.items():
            if (owner, future.session) == (user, session):
                future.task.cancel()

    def _stop_when_abandoned(self, user: str | None, request_id: str) -> None:
        if not (future := self._futures.get((user, request_id))) or future.task.done():
            return
        unpolled_seconds = 0 if future.polls else time.monotonic() - future.polled_at
        if (seconds_left := _ABANDONED_SECONDS - unpolled_seconds) > 0:
            asyncio.get_running_loop().call_later(seconds_left, self._stop_when_abandoned, user, request_id)
        else:
            # Forget the sample too, so that a client that was only cut off sends it again.
            self._futures.pop((user, request_id)).task.cancel()

    def _forget(self, user: str | None, request_id: str, seconds: float) -> None:
        asyncio.get_running_loop().call_later(seconds, self._futures.pop, (user, request_id), None)


async def _outcome(work: Awaitable[SdkResult]) -> SdkOutcome:
    try:
        return await work
    except (Overloaded, ServerStopping):
        return None
    except Exception as error:  # Any error becomes a result, since the SDK would poll a 5xx for ever.
        if not isinstance(error, ArborError):
            log.exception("A Tinker request failed")
        return _failure(as_arbor_error(error))


def _failure(error: ArborError) -> CallFailure:
    return CallFailure(str(error).encode(errors="replace").decode(), error.status < 500)


async def _futures(request: Request) -> Futures:
    futures: Futures = request.app.state.futures
    return futures


Pending = Annotated[Futures, Depends(_futures)]


async def result_of_call(
    server: Services, model_id: str, number: int, user: str | None, queue: dict[str, str]
) -> TinkerResult | None:
    """Wait for a training call's result. If the run cannot proceed, put the reason in the dict `queue`."""
    while awaits_result(server.runs, model_id, number, user):
        if not (record := server.runs.record(model_id, user)).live:
            return _failure(ended(record))
        try:
            await live_tinker_run(server.runs, model_id, user).wait_for_result(number)
        except ServerStopping:
            raise
        except ArborError as cause:
            # A live run will still carry out the stored call later, so report a pause and not a failure.
            if server.runs.record(model_id, user).live:
                queue.update(queue_state="paused_capacity", queue_state_reason=str(cause))
                await asyncio.sleep(_PAUSED_POLL_SECONDS)
                raise TimeoutError from None
    try:
        return await server.database.tinker_calls.result(model_id, number)
    except FileNotFoundError:  # The result expired while it was read.
        return None
