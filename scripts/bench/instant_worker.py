"""Stands in for SGLang and answers at once, so that only the server's own work is left to measure."""

import itertools
import sys

from aiohttp import web

TOKENS = [[-1.0, token, None] for token in range(100, 124)]
META = {"weight_version": "default", "finish_reason": {"type": "length"}, "output_token_logprobs": TOKENS}
INFO = {"max_req_input_len": 8192, "is_generation": True, "model_path": "instant"}


async def reply(request: web.Request) -> web.Response:
    await request.read()
    return web.json_response({"meta_info": META} if request.path == "/generate" else INFO | {"success": True})


if __name__ == "__main__":
    app = web.Application()
    app.router.add_route("*", "/{route:.*}", reply)
    web.run_app(app, host="127.0.0.1", port=int(dict(itertools.pairwise(sys.argv))["--port"]), backlog=2048)
