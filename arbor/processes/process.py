"""A long-running child process, on this machine or another."""

import asyncio
import concurrent.futures
import itertools
import logging
import time
import uuid
from collections.abc import Awaitable, Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Literal, TypeVar

from arbor.config.basics import REFUSED_STATUS
from arbor.errors import ArborError, DeadlineExceeded, ModelRefused, ProcessFailed, copy_of
from arbor.processes.sites import HERE, KILLED, Launch, Site
from arbor.processes.waiting import Failure, wait_unless_failed

log = logging.getLogger(__name__)

T = TypeVar("T")

_REPORT_SECONDS = 15
_TAIL_BYTES = 3000
_ITS_LOG = "Its log"


def without_log(error: ArborError) -> str:
    """A process's error message without its log's path and excerpt, so that repeated failures are equal."""
    return str(error).partition(f". {_ITS_LOG}")[0]


class Process:
    """A child process and its descendants, which all end when their parent does. Output goes to a log file.

    The future `ended` reports any exit or failure to start, and the temporary folder `owns` is then removed.
    The report quotes the log, unless `is_shared()` says that it could show one user's data to another.
    """

    def __init__(
        self,
        name: str,
        command: list[str],
        logs: Path,
        env: Mapping[str, str] | None = None,
        grace: float = 2,
        owns: str = "",
        site: Site = HERE,
        is_shared: Callable[[], bool] = lambda: False,
    ) -> None:
        self.name, self._is_shared = name, is_shared
        self.log = logs / f"{time.strftime('%Y%m%d-%H%M%S')}-{name}-{uuid.uuid4().hex[:6]}.log"
        self.ended: concurrent.futures.Future[ArborError] = concurrent.futures.Future()
        self.ended.set_running_or_notify_cancel()
        self.started_at = time.time()
        self._ready = self._exit_expected = False
        self._why_stopped: str | None = None
        self._terminate = site.run(Launch(command, self.log, env or {}, grace, owns), self._end)

    def _end(self, how: str) -> None:
        if how == f"exited with status {REFUSED_STATUS}":
            self.ended.set_result(ModelRefused(self.tail().rpartition("\n")[2]))
            return
        how = f"was stopped because {self._why_stopped}" if self._why_stopped else how
        if how == KILLED:
            log_text = f"{_ITS_LOG} is {self.log}"
        elif self._is_shared():
            log_text = f"{_ITS_LOG}, {self.log}, is not quoted, since it has also worked for other users"
        else:
            log_text = self.log_excerpt()
        self.ended.set_result(ProcessFailed(f"the {self.name} {how}. {log_text}"))

    @property
    def state(self) -> Literal["starting", "running", "stopped", "failed"]:
        if self.ended.done():
            return "stopped" if self._exit_expected and not self._why_stopped else "failed"
        return "running" if self._ready else "starting"

    def tail(self) -> str:
        try:
            with self.log.open("rb") as file:
                file.seek(max(0, self.log.stat().st_size - _TAIL_BYTES))
                return file.read().decode(errors="replace").strip()
        except OSError as error:
            return str(error)

    def log_excerpt(self) -> str:
        return f"{_ITS_LOG}, {self.log}, " + (f"ends:\n{tail}" if (tail := self.tail()) else "is empty.")

    @cached_property
    def failure(self) -> Failure:
        """A future for the event loop, which resolves to an error that says how the process ended."""
        return asyncio.wrap_future(self.ended)

    async def starting(self, ready: Awaitable[T], seconds: float) -> T:
        """Await `ready`, logging the process's start-up progress. Stop the process if over `seconds` pass."""

        async def report() -> None:
            for waited in itertools.count(_REPORT_SECONDS, _REPORT_SECONDS):
                await asyncio.sleep(_REPORT_SECONDS)
                last_line = "".join(self.tail().splitlines()[-1:])[:200]
                log.info("The %s is still starting after %d s. %s", self.name, waited, last_line)

        reporting = asyncio.create_task(report())
        try:
            result = await wait_unless_failed(self.failure, ready, seconds, "starting")
        except DeadlineExceeded as error:
            raise await self.stop(f"{error} (timeouts.start)") from None
        finally:
            reporting.cancel()
        self._ready = True
        return result

    def expect_exit(self) -> None:
        """From now on, count the process as stopped rather than failed when it ends."""
        self._exit_expected = True

    def terminate(self) -> None:
        if not self.ended.done():
            self.expect_exit()
            self._terminate()

    async def stop(self, why: str | None = None) -> ArborError:
        """Stop the process and wait for its exit. Returns an error that says how it ended, and `why`."""
        if not self.ended.done():
            self._why_stopped = self._why_stopped or why
        self.terminate()
        return copy_of(await asyncio.shield(self.failure))
