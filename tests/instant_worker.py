"""Stands in for SGLang and answers at once, so that only the server's own work is left.

It also has the faults that a real worker will not show on demand.
"""

import asyncio
import itertools
import json
import os
import random
import sys
from pathlib import Path

from aiohttp import web

# The tiny tokenizer's digits. They never merge, so their text tokenises back to them.
DIGITS = range(18, 28)
# A request at this temperature kills the worker, and one at the next takes a second.
DEADLY, SLOW = 6.5, 7.5
INFO = {"max_req_input_len": 2**16, "is_generation": True, "model_path": "instant", "success": True}


def config(faults=None):
    """In `faults`, the file `no-start` ends a new worker, and each `refuse-*` fails one adapter's load."""
    flags = ["--faults", str(faults)] if faults else []
    return {"inference": {"engine": "sglang", "command": [sys.executable, __file__, *flags]}}


def faults(pattern):
    return list(Path(FLAGS["--faults"]).glob(pattern)) if "--faults" in FLAGS else []


async def generate(body):
    params = body["sampling_params"]
    if params["temperature"] == DEADLY:
        os._exit(1)
    if params["temperature"] == SLOW:
        await asyncio.sleep(1)
    tokens = [[-1.0, token, None] for token in random.choices(DIGITS, k=params["max_new_tokens"])]
    top = [[-2.0, token, None] for token in range(3, 3 + body["top_logprobs_num"])]
    meta = {"weight_version": "default", "finish_reason": {"type": "length"}, "output_token_logprobs": tokens}
    return {"meta_info": meta | ({"output_top_logprobs": [top] * len(tokens)} if top else {})}


async def stream(request, meta):
    """An event for each token, as a real worker sends them."""
    await (response := web.StreamResponse(headers={"Content-Type": "text/event-stream"})).prepare(request)
    lists = {name: value for name, value in meta.items() if isinstance(value, list)}
    for left in reversed(range(len(meta["output_token_logprobs"]))):
        event = meta | {name: [value[-1 - left]] for name, value in lists.items()}
        event |= {"finish_reason": None} if left else {}
        await response.write(f"data: {json.dumps({'meta_info': event})}\n\n".encode())
        await asyncio.sleep(0)
    await response.write_eof(b"data: [DONE]\n\n")
    return response


async def reply(request):
    if request.path == "/generate":
        answer = await generate(body := await request.json())
        return await stream(request, answer["meta_info"]) if body["stream"] else web.json_response(answer)
    if request.path == "/load_lora_adapter" and (refusals := faults("refuse-*")):
        refusals[0].unlink()
        return web.json_response({"success": False, "error_message": "CUDA out of memory"}, status=400)
    return web.json_response(INFO)


if __name__ == "__main__":
    FLAGS = dict(itertools.pairwise(sys.argv))
    if faults("no-start"):
        sys.exit("the GPU has fallen off the bus")
    app = web.Application(client_max_size=2**26)
    app.router.add_route("*", "/{route:.*}", reply)
    web.run_app(app, host="127.0.0.1", port=int(FLAGS["--port"]), backlog=2048)
