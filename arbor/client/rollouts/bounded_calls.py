"""Calling users' scoring code with a timeout, since a model's reply can keep it busy for ever."""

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
    """Calls users' functions in the main thread, as TRL does, so they may use signals and need no locks."""

    foreground: Foreground
    # The seconds that one call may take, not counting its wait for earlier calls.
    timeout: float | None

    async def call(self, name: str, function: Callable[[], Any]) -> Any:
        try:
            result = await self.foreground.call(function, self.timeout)
            return await on_users_loop(result, self.timeout) if inspect.isawaitable(result) else result
        except SystemExit as error:  # A model's code may call `exit`, which must not end the training.
            raise RuntimeError(f"{name} raised {error!r}").with_traceback(error.__traceback__) from None
        except TimeoutError as error:
            if error.args:  # A TimeoutError with a message was raised by the function itself.
                raise
            raise TimeoutError(f"{name} took longer than reward_timeout, {self.timeout} s") from None

    def serve_this_rollout(self) -> None:
        """Make `call_from_rollout` use this caller, within the current task and its threads."""
        _of_rollout.set((self, asyncio.get_running_loop()))


_of_rollout = ContextVar[tuple[BoundedCaller, asyncio.AbstractEventLoop] | None]("caller", default=None)


def call_from_rollout(function: Callable[[], Any], timeout: float) -> Any:
    """Call an environment's scorer with a timeout. Outside `arbor.train`, there is no timeout."""
    if not (found := _of_rollout.get()):
        return function()
    caller, loop = found
    caller = replace(caller, timeout=min(timeout, caller.timeout or timeout))
    return asyncio.run_coroutine_threadsafe(caller.call("the scorer", function), loop).result()
