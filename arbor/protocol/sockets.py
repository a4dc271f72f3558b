"""The server's and a trainer rank's ends of the ZMQ sockets for commands, batches and statuses."""

import asyncio
import shutil
import tempfile
import uuid

import msgspec
import zmq
import zmq.asyncio
from zmq.auth.asyncio import AsyncioAuthenticator

from arbor.protocol.encoding import pack, unpack
from arbor.protocol.messages import READY, Command, Result, Status, TrainingSequence

# The sockets' addresses and keys go in this variable, since other users can read a command line.
ENDPOINTS_VARIABLE = "ARBOR_ENDPOINTS"


class _Keys(msgspec.Struct):
    """CURVE keys: the server's public key, and the one pair that all ranks share."""

    server: bytes
    public: bytes
    secret: bytes

    def callback(self, domain: str, key: bytes) -> bool:
        """pyzmq calls this method to ask whether the peer with this public key may connect."""
        return key == self.public


class _Endpoints(msgspec.Struct):
    commands: list[str]
    data: list[str]
    status: str
    keys: _Keys | None


class ServerEnd:
    """Binds a command and a data socket for each rank, and one status socket for them all."""

    def __init__(self, ranks: int, host: str | None = None) -> None:
        """With a `host`, the sockets use TCP, encrypted and open to the ranks alone. Otherwise, IPC."""
        self._context, self._host = zmq.asyncio.Context(), host
        keys = None
        # A new folder that only this user can enter keeps local sockets private and unique.
        self.folder = "" if host else tempfile.mkdtemp(prefix="arbor-")
        if host:
            public, self._secret = zmq.curve_keypair()
            keys = _Keys(public, *zmq.curve_keypair())
            self._authenticator = AsyncioAuthenticator(self._context)
            self._authenticator.configure_curve_callback(credentials_provider=keys)
            self._authenticator.start()
        self._commands = [self._bind(zmq.PUSH) for _ in range(ranks)]
        self._data = [self._bind(zmq.PUSH) for _ in range(ranks)]
        self._status = self._bind(zmq.PULL)
        commands = [socket.getsockopt_string(zmq.LAST_ENDPOINT) for socket in self._commands]
        data = [socket.getsockopt_string(zmq.LAST_ENDPOINT) for socket in self._data]
        status = self._status.getsockopt_string(zmq.LAST_ENDPOINT)
        self.endpoints = msgspec.json.encode(_Endpoints(commands, data, status, keys)).decode()

    def _bind(self, kind: int) -> zmq.asyncio.Socket:
        socket = self._context.socket(kind)
        if self._host:
            socket.curve_server, socket.curve_secretkey = True, self._secret
        socket.bind(f"tcp://{self._host}:*" if self._host else f"ipc://{self.folder}/{uuid.uuid4().hex[:8]}")
        return socket

    def send(self, command: Command, packed_batch: bytes | None) -> None:
        """Queue a command for every rank. It is not async, so cancellation cannot leave some ranks out."""
        for sockets, payload in ((self._commands, pack(command)), (self._data, packed_batch)):
            if payload is not None:
                for socket in sockets:
                    socket.send(payload, copy=False)

    async def receive(self) -> Status:
        return await asyncio.to_thread(unpack, await self._status.recv(), Status)

    def close(self) -> None:
        if self._host:
            self._authenticator.stop()
        else:
            shutil.rmtree(self.folder, ignore_errors=True)
        self._context.destroy(linger=0)


class RankEnd:
    def __init__(self, endpoints: str, rank: int) -> None:
        self._context, known = zmq.Context(), msgspec.json.decode(endpoints, type=_Endpoints)
        self._commands = self._connect(zmq.PULL, known.commands[rank], known.keys)
        self._data = self._connect(zmq.PULL, known.data[rank], known.keys)
        self._status = self._connect(zmq.PUSH, known.status, known.keys)

    def _connect(self, kind: int, address: str, keys: _Keys | None) -> zmq.SyncSocket:
        socket = self._context.socket(kind)
        if keys:
            socket.curve_serverkey, socket.curve_publickey = keys.server, keys.public
            socket.curve_secretkey = keys.secret
            # Keepalives stop a firewall from dropping a connection that is quiet while a run samples.
            socket.tcp_keepalive, socket.tcp_keepalive_idle = 1, 60
        socket.connect(address)
        return socket

    def report_ready(self) -> None:
        self.send(Status(READY, Result()))

    def receive_command(self) -> Command:
        return unpack(self._commands.recv(), Command)

    def receive_batch(self) -> list[TrainingSequence]:
        return unpack(self._data.recv(), list[TrainingSequence])

    def send(self, status: Status) -> None:
        self._status.send(pack(status))
