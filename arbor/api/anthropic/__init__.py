"""Anthropic's Messages API. A request is translated into a chat completion request, and sampled as such."""

import asyncio
from functools import partial

from fastapi import Request, Response
from fastapi.responses import JSONResponse

from arbor.api.anthropic.events import MessageWriter
from arbor.api.anthropic.requests import CountBody, MessagesBody
from arbor.api.openai.delivery import deliver
from arbor.api.openai.requests import ArborHeaders
from arbor.api.services import Server
from arbor.protocol.gathering import in_thread_unless


async def messages(
    body: MessagesBody, server: Server, headers: ArborHeaders, connection: Request
) -> Response:
    request = await in_thread_unless(
        headers.is_brief, lambda: body.as_chat().sample_request(headers, "msg_", "toolu")
    )
    return await deliver(
        connection, server.sampler, request, partial(MessageWriter, model=body.model), body.stream
    )


async def count_tokens(
    body: CountBody, server: Server, headers: ArborHeaders, connection: Request
) -> Response:
    request = await asyncio.to_thread(lambda: body.as_chat().sample_request(headers))
    served = await server.model_names.of_request(request)
    tokens = await asyncio.to_thread(served.model.chat.prompt, request.prompts[0])
    return JSONResponse({"input_tokens": len(tokens)})
