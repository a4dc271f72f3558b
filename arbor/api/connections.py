"""Which account on this machine is at the other end of a connection."""

import asyncio
import os
import socket
import struct
from contextlib import suppress

import psutil
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

Endpoint = tuple[str, int]

# Linux's sock_diag(7): the netlink protocol, its message type, and the layouts of a request and its answer.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_REQUEST = struct.Struct("=IHH8x BBxxI 2s2s16s16s4x8s")
_ANSWER = struct.Struct("=4xH10x xB2x 48x 12x II")
_ALL_STATES, _NO_COOKIE, _LISTENING = 0xFFFFFFFF, b"\xff" * 8, 10

# The local process that owned the last client socket looked up. It is searched first for the next one.
_likeliest_pid = os.getpid()


class PeerConnection:
    def __init__(self, client: Endpoint, server: Endpoint) -> None:
        self._client, self._server = client, server
        self._is_own = False

    async def is_from_own_account(self) -> bool:
        """Whether the server's account made the connection, or root, which can read the storage anyway."""
        if not self._is_own:
            owner = owner_in_kernel(self._client, self._server)
            if owner is None:
                self._is_own = await asyncio.to_thread(is_held_by_own_process, self._client, self._server)
            else:
                self._is_own = owner in (os.geteuid(), 0)
        return self._is_own


class ConnectionProtocol(HttpToolsProtocol):
    """Gives each request its `PeerConnection`, since X-Forwarded-For can forge ASGI's `client`."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if self.client and self.server and self.server[1]:
            connection = PeerConnection(self.client, (self.server[0], self.server[1]))
            self.app_state = self.app_state | {"connection": connection}


def owner_in_kernel(client: Endpoint, server: Endpoint) -> int | None:
    """The user id of the client's socket. None if it is closed or the kernel cannot say, as on macOS."""
    family = socket.AF_INET6 if ":" in client[0] else socket.AF_INET
    ports = (port.to_bytes(2) for _, port in (client, server))
    hosts = (socket.inet_pton(family, host) for host, _ in (client, server))
    header = _REQUEST.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST
    try:
        request = _REQUEST.pack(*header, family, socket.IPPROTO_TCP, _ALL_STATES, *ports, *hosts, _NO_COOKIE)
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(request)
            kind, state, user_id, inode = _ANSWER.unpack_from(kernel.recv(4096, socket.MSG_DONTWAIT))
    except (AttributeError, OSError, struct.error):
        return None
    # A socket that its process has closed has no inode, and shows root as its owner. If there is no such
    # connection, the kernel answers with any socket that listens on the client's port.
    return int(user_id) if kind == _SOCK_DIAG_BY_FAMILY and inode and state != _LISTENING else None


def is_held_by_own_process(client: Endpoint, server: Endpoint) -> bool:
    """Looks for the client's socket in this account's processes. It is slower than asking the kernel."""
    global _likeliest_pid
    for pid in [_likeliest_pid, *reversed(psutil.pids())]:
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            sockets = process.net_connections("tcp") if process.uids().real == os.getuid() else []
            if any((each.laddr, each.raddr) == (client, server) for each in sockets):
                _likeliest_pid = pid
                return True
    return False
