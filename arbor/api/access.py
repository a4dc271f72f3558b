"""What every request passes before a route sees it: who sent it, from where, and how large it is."""

import asyncio
import base64
import contextlib
import ipaddress
import re
from collections import deque
from functools import lru_cache

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from arbor.api.episodes import owner_of_episode
from arbor.api.failures import report
from arbor.api.services import Services
from arbor.errors import ArborError, Forbidden, ServerStopping, TooLarge, Unauthenticated
from arbor.protocol.aliases import ALIAS_KEY_PREFIX
from arbor.store.episode_keys import EPISODE_KEY_PREFIX, key_digest

_SAMPLING_PATHS = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")


class AccessMiddleware:
    """Puts the sender's name in the scope as `user`, which is None on a server without keys."""

    def __init__(self, app: ASGIApp, server: Services, host: str, keyless: str) -> None:
        """URL paths that start with `keyless` are download links with a secret, and need no API key."""
        self._app, self._server, self._config = app, server, server.config
        self._host, self._keyless = host.lower(), keyless
        # Keys are looked up by their digests, so that the time of a lookup tells nothing of a key.
        self._users = {
            key_digest(key.get_secret_value()): user for user, key in self._config.api_keys.items()
        }
        self._is_for_one_account = not (self._users or self._config.allow_unauthenticated)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] == "/health":
            return await self._app(scope, receive, send)
        scope["path"] = _with_one_v1(scope["path"])
        request, answering = Request(scope, receive), False

        async def receive_again() -> Message:
            if len(unread) > 1:
                await asyncio.sleep(0)  # Let other requests run between the chunks of a large body.
            return unread.popleft() if unread else await receive()

        async def answer(message: Message) -> None:
            nonlocal answering
            answering = True
            await send(message)

        try:
            self._check_origin(request.headers)
            if not scope["path"].startswith(self._keyless):
                scope["user"] = await self._identify(request)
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
        if self._is_for_one_account and not _is_local(host, self._host):
            raise Forbidden(
                f"a server without keys answers to localhost and IP addresses, not to {host}; "
                "set api_keys, or allow_unauthenticated: true"
            )

    async def _identify(self, request: Request) -> str | None:
        keys = _offered_keys(request.headers)
        if episode_keys := [key for key in keys if key.startswith(EPISODE_KEY_PREFIX)]:
            owner = await owner_of_episode(request.scope["path"], episode_keys[0], self._server)
            return owner if self._users else None
        if alias_keys := [key for key in keys if key.startswith(ALIAS_KEY_PREFIX)]:
            return self._identify_application(request, alias_keys[0])
        if self._is_for_one_account:
            connection = request.scope["state"].get("connection")
            if not (connection and await connection.is_from_own_account()):
                raise Forbidden(
                    "a server without keys answers only the account that started it; "
                    "to share it, set api_keys in its config file"
                )
        if not self._users:
            return None
        # A request may carry several keys, since SDKs insist on sending a placeholder. One must be valid.
        for key in keys:
            if user := self._users.get(key_digest(key)):
                return user
        raise Unauthenticated(
            "this server needs a valid API key: as a Bearer token, in X-API-Key, or in the base URL "
            "as http://user:KEY@host:port/v1/"
        )

    def _identify_application(self, request: Request, key: str) -> str | None:
        """Also puts the key's alias in the scope as `only_model`, to which the sampling routes hold it."""
        alias = self._server.database.aliases.with_key(key_digest(key))
        if not alias or (self._users and alias.owner not in self._config.api_keys):
            raise Unauthenticated("this application's key is unknown, or has been revoked")
        paths = (*_SAMPLING_PATHS, f"/v1/aliases/{alias.name}/feedback")
        if request.method != "POST" or request.scope["path"] not in paths:
            raise Forbidden(f"an application's key can only sample {alias.name}, and send feedback on it")
        request.scope["only_model"] = alias.name
        return alias.owner

    async def _read_body(self, request: Request) -> deque[Message]:
        limit, size, pieces = self._config.limits.body_bytes, 0, deque[Message]()
        if int(request.headers.get("content-length", 0)) > limit:
            raise self._too_large()
        while not pieces or pieces[-1].get("more_body"):
            pieces.append(piece := await request.receive())
            if piece["type"] == "http.disconnect":
                raise ClientDisconnect
            if (size := size + len(piece.get("body", b""))) > limit:
                raise self._too_large()
        return pieces

    def _too_large(self) -> TooLarge:
        return TooLarge(
            f"a request's body may have {self._config.limits.body_bytes} bytes (limits.body_bytes)"
        )


@lru_cache(16)
def _is_local(host: str, own_name: str) -> bool:
    name = re.sub(r":\d*$", "", host).strip("[]")
    with contextlib.suppress(ValueError):
        return bool(ipaddress.ip_address(name))
    return name in ("", "localhost", own_name) or name.endswith(".localhost")


def _with_one_v1(path: str) -> str:
    """Anthropic's SDK adds a `/v1` to its base URL, even to one that has it. Vercel's never adds one."""
    if "/messages" not in path and "/models" not in path:
        return path
    path = re.sub(r"/v1(?=/v1/(messages|models))", "", path)
    return re.sub(r"^(/runs/.+)(?<!/v1)(/messages(/count_tokens)?)$", r"\1/v1\2", path)


def _offered_keys(headers: Headers) -> list[str]:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    header_key = headers.get("x-api-key", "")
    # Tinker's SDK refuses a key that lacks the prefix `tml-`, so its users put that before their key.
    keys = [header_key, header_key.removeprefix("tml-"), token.strip()]
    if scheme.lower() == "basic":
        with contextlib.suppress(ValueError):
            keys += base64.b64decode(token).decode().split(":", 1)
    return keys
