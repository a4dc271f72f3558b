"""Both ends of the command, data and status sockets."""

import shutil
import tempfile

import msgspec
import zmq
import zmq.asyncio

from arbor.protocol.messages import Command, Item, Status


class ServerEnd:
    """Binds a command and a data socket for each rank, and one status socket for them all."""

    def __init__(self, ranks: int) -> None:
        # A new folder that only this user can enter keeps the sockets private and unique.
        self.folder = tempfile.mkdtemp(prefix="arbor-")
        self.address = f"ipc://{self.folder}"
        self._context = zmq.asyncio.Context()
        self._commands = [self._bind(zmq.PUSH, f"command-{rank}") for rank in range(ranks)]
        self._data = [self._bind(zmq.PUSH, f"data-{rank}") for rank in range(ranks)]
        self._status = self._bind(zmq.PULL, "status")

    def _bind(self, kind: int, name: str) -> zmq.asyncio.Socket:
        socket = self._context.socket(kind)
        socket.bind(f"{self.address}/{name}")
        return socket

    def send(self, command: Command, batch: list[Item] | None) -> None:
        """Queue a command for every rank. Nothing is awaited, so a cancelled caller cannot send half."""
        for sockets, message in ((self._commands, command), (self._data, batch)):
            if message is not None:
                payload = msgspec.msgpack.encode(message)
                for socket in sockets:
                    socket.send(payload)

    async def receive(self) -> Status:
        return msgspec.msgpack.decode(await self._status.recv(), type=Status)

    def close(self) -> None:
        self._context.destroy(linger=0)
        shutil.rmtree(self.folder, ignore_errors=True)


class RankEnd:
    def __init__(self, address: str, rank: int) -> None:
        context = zmq.Context()
        self._commands = context.socket(zmq.PULL)
        self._commands.connect(f"{address}/command-{rank}")
        self._data = context.socket(zmq.PULL)
        self._data.connect(f"{address}/data-{rank}")
        self._status = context.socket(zmq.PUSH)
        self._status.connect(f"{address}/status")

    def receive_command(self) -> Command:
        return msgspec.msgpack.decode(self._commands.recv(), type=Command)

    def receive_batch(self) -> list[Item]:
        return msgspec.msgpack.decode(self._data.recv(), type=list[Item])

    def send(self, status: Status) -> None:
        self._status.send(msgspec.msgpack.encode(status))
