"""Calling the code that scores a reply, which the reply may keep busy for ever."""

import asyncio
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from arbor.client.threads import Foreground
from arbor.client.users_loop import on_users_loop


@dataclass(frozen=True)
class BoundedCaller:
    """As in TRL, it calls a function in the user's own thread, so that may use signals and needs no locks."""

    foreground: Foreground
    # Waiting for a function's turn does not count.
    timeout: float | None

    async def call(self, name: str, function: Callable[[], Any]) -> Any:
        try:
            result = await self.foreground.call(function, self.timeout)
            return await on_users_loop(result, self.timeout) if inspect.isawaitable(result) else result
        except SystemExit as error:  # A model's code may call `exit`, which must not end the training.
            raise RuntimeError(f"{name} raised {error!r}").with_traceback(error.__traceback__) from None
        except TimeoutError as error:
            if error.args:  # It is the function's own.
                raise
            raise TimeoutError(f"{name} took longer than reward_timeout, {self.timeout} s") from None

    def serve_this_rollout(self) -> None:
        """`call_from_rollout` then goes through this caller, in the current task's threads."""
        _of_rollout.set((self, asyncio.get_running_loop()))


_of_rollout = ContextVar[tuple[BoundedCaller, asyncio.AbstractEventLoop] | None]("caller", default=None)


def call_from_rollout(function: Callable[[], Any], timeout: float) -> Any:
    """For an environment's scorer. Outside `arbor.train` it is just called."""
    if not (found := _of_rollout.get()):
        return function()
    caller, loop = found
    caller = replace(caller, timeout=min(timeout, caller.timeout or timeout))
    return asyncio.run_coroutine_threadsafe(caller.call("the scorer", function), loop).result()
