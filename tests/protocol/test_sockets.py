"""The trainer's sockets between machines."""

import asyncio
import json
from base64 import b64encode

import pytest
import zmq

from arbor.protocol.messages import Command, Drop, Result, Status
from arbor.protocol.sockets import RankEnd, ServerEnd


@pytest.mark.parametrize("stranger", ["without-keys", "with-other-keys"])
def test_only_a_rank_with_the_keys_is_heard_or_spoken_to(stranger):
    async def exchange():
        server = ServerEnd(1, "127.0.0.1")
        endpoints = json.loads(server.endpoints)
        public, secret = (b64encode(key).decode() for key in zmq.curve_keypair())
        keys = (
            None if stranger == "without-keys" else endpoints["keys"] | {"public": public, "secret": secret}
        )
        other = RankEnd(json.dumps(endpoints | {"keys": keys}), 0)
        other.send(Status(666, Result()))
        server.send(command := Command(1, Drop("policy")), None)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(server.receive(), 0.5)
        assert not other._commands.poll(0)

        rank = RankEnd(server.endpoints, 0)
        assert await asyncio.wait_for(asyncio.to_thread(rank.receive_command), 30) == command
        rank.send(Status(1, Result()))
        assert (await server.receive()).command_id == 1
        for end in (rank, other):
            end._context.destroy(linger=0)
        server.close()

    asyncio.run(exchange())
