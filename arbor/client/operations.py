"""Writing a method once for both the blocking and the asyncio client."""

from collections.abc import Callable, Coroutine
from functools import wraps
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, overload

from arbor.client.connection import ApiRequest

P = ParamSpec("P")
T = TypeVar("T")


class Blocking:
    """Marks a client class whose `@operation` methods block, and return the server's answer."""


class Asynchronous:
    """Marks a client class whose `@operation` methods must be awaited."""


class operation(Generic[P, T]):
    """Decorates a method that builds a request. Calling the method sends it with the object's `_send`."""

    def __init__(self, build: Callable[Concatenate[Any, P], ApiRequest[T]]) -> None:
        @wraps(build)
        def blocking(sender: Any, /, *args: P.args, **kwargs: P.kwargs) -> Any:
            return sender._send(build(sender, *args, **kwargs))

        @wraps(build)
        async def awaitable(sender: Any, /, *args: P.args, **kwargs: P.kwargs) -> Any:
            return await blocking(sender, *args, **kwargs)

        self._blocking, self._awaitable = blocking, awaitable

    @overload
    def __get__(self, sender: Blocking, owner: type) -> Callable[P, T]: ...
    @overload
    def __get__(self, sender: Asynchronous, owner: type) -> Callable[P, Coroutine[Any, Any, T]]: ...
    def __get__(self, sender: object, owner: type) -> Any:
        method = self._awaitable if issubclass(owner, Asynchronous) else self._blocking
        return method.__get__(sender, owner)
