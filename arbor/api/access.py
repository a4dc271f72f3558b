"""What every request passes before a route sees it: who sent it, from where, and how large it is."""

import asyncio
import base64
import contextlib
import hashlib
import ipaddress
import re
from collections import deque

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from arbor.api.failures import report
from arbor.config.server import ServerConfig
from arbor.errors import ArborError, Forbidden, ServerStopping, TooLarge, Unauthenticated


class AccessMiddleware:
    """Puts the sender's name in the scope as `user`: None on a server without keys."""

    def __init__(self, app: ASGIApp, config: ServerConfig, host: str, keyless: str) -> None:
        """Paths that begin with `keyless` hold a secret of their own, and get no `user`."""
        self._app, self._config, self._host, self._keyless = app, config, host.lower(), keyless
        # Looking up a digest takes a time that tells nothing of the key.
        self._users = {_digest(key.get_secret_value()): user for user, key in config.api_keys.items()}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] == "/health":
            return await self._app(scope, receive, send)
        request, answering = Request(scope, receive), False

        async def receive_again() -> Message:
            if len(unread) > 1:
                await asyncio.sleep(0)  # An upload is parsed piece by piece, and must let others go on.
            return unread.popleft() if unread else await receive()

        async def answer(message: Message) -> None:
            nonlocal answering
            answering = True
            await send(message)

        try:
            self._check_origin(request.headers)
            if not scope["path"].startswith(self._keyless):
                scope["user"] = self._identify(request.headers)
            unread = await self._read_body(request)
            await self._app(scope, receive_again, answer)
        except ClientDisconnect:
            pass
        except (ArborError, asyncio.CancelledError) as error:
            if answering:
                raise
            # uvicorn cancels the requests that outlast its shutdown, and would answer them with a 500.
            cause = error if isinstance(error, ArborError) else ServerStopping("the server is stopping")
            await (await report(request, cause))(scope, receive, send)
        return None

    def _check_origin(self, headers: Headers) -> None:
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if origin is not None and origin.lower().partition("://")[2] != host:
            raise Forbidden(f"requests from web pages of another origin ({origin}) are refused")
        # DNS rebinding: a web page can point its own host name at this machine, and so pass as same-origin.
        if not (self._users or self._config.allow_unauthenticated or self._is_local(host)):
            raise Forbidden(
                f"a server without keys answers to localhost and IP addresses, not to {host}; "
                "set api_keys, or allow_unauthenticated: true"
            )

    def _is_local(self, host: str) -> bool:
        name = re.sub(r":\d*$", "", host).strip("[]")
        with contextlib.suppress(ValueError):
            return bool(ipaddress.ip_address(name))
        return name in ("", "localhost", self._host) or name.endswith(".localhost")

    def _identify(self, headers: Headers) -> str | None:
        if not self._users:
            return None
        scheme, _, token = headers.get("authorization", "").partition(" ")
        # Tinker's SDK refuses a key without its prefix.
        offered = [key := headers.get("x-api-key", ""), key.removeprefix("tml-"), token.strip()]
        if scheme.lower() == "basic":
            with contextlib.suppress(ValueError):
                offered += base64.b64decode(token).decode().split(":", 1)
        # Any one will do, since SDKs insist on sending a placeholder.
        for key in offered:
            if user := self._users.get(_digest(key)):
                return user
        raise Unauthenticated(
            "this server needs a valid API key: as a Bearer token, in X-API-Key, or in the base URL "
            "as http://user:KEY@host:port/v1/"
        )

    async def _read_body(self, request: Request) -> deque[Message]:
        limit, size, pieces = self._config.limits.body_bytes, 0, deque[Message]()
        too_large = TooLarge(f"a request's body may have {limit} bytes (limits.body_bytes)")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        async for chunk in request.stream():
            if (size := size + len(chunk)) > limit:
                raise too_large
            if chunk:
                pieces.append({"type": "http.request", "body": chunk, "more_body": True})
        last = pieces.pop()["body"] if pieces else b""
        pieces.append({"type": "http.request", "body": last})
        return pieces


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
