"""Runs `arbor serve` with two probes inside it, and keeps their readings in a file.

python probed_server.py FILE PYTHON -m arbor.cli serve ...
"""

import asyncio
import json
import runpy
import sys
import time
from pathlib import Path
from typing import Any

import uvicorn
import zmq.asyncio

_TICK_SECONDS = 0.002
readings = {"zmq_bytes": 0, "longest_hold": 0.0}


async def watch_the_loop(file: Path) -> None:
    """The loop's CPU time between two ticks bounds any one call's. Deleting the file starts afresh."""
    while True:
        if not file.exists():
            readings.update(zmq_bytes=0, longest_hold=0.0)
        file.with_suffix(".new").write_text(json.dumps(readings))
        file.with_suffix(".new").replace(file)
        for _ in range(50):
            before = time.thread_time()
            await asyncio.sleep(_TICK_SECONDS)
            readings["longest_hold"] = max(readings["longest_hold"], time.thread_time() - before)


def main(file: Path, arguments: list[str]) -> None:
    serve, send = uvicorn.Server.serve, zmq.asyncio.Socket.send

    async def watched(*given: Any) -> None:
        watching = asyncio.create_task(watch_the_loop(file))
        await serve(*given)
        watching.cancel()

    def counted(socket: zmq.asyncio.Socket, data: bytes, *given: Any, **options: Any) -> Any:
        readings["zmq_bytes"] += len(data)
        return send(socket, data, *given, **options)

    uvicorn.Server.serve, zmq.asyncio.Socket.send, sys.argv[1:] = watched, counted, arguments
    runpy.run_module("arbor.cli", run_name="__main__")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[5:])
