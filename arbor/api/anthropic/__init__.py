"""Anthropic's Messages API. A request is translated into a chat completion request, and sampled as such."""

import asyncio
from functools import partial

from fastapi import APIRouter, Request, Response

from arbor.api.anthropic.events import MessageWriter
from arbor.api.anthropic.requests import CountBody, MessagesBody
from arbor.api.openai.delivery import deliver
from arbor.api.openai.requests import ArborHeaders
from arbor.api.parsing import LargeBodyRoute
from arbor.api.services import Server

router = APIRouter(route_class=LargeBodyRoute)


@router.post("/messages")
async def messages(
    body: MessagesBody, server: Server, headers: ArborHeaders, connection: Request
) -> Response:
    request = await asyncio.to_thread(lambda: body.as_chat().sample_request(headers, "msg_", "toolu"))
    return await deliver(
        connection, server.sampler, request, partial(MessageWriter, model=body.model), body.stream
    )


@router.post("/messages/count_tokens")
async def count_tokens(body: CountBody, server: Server, headers: ArborHeaders) -> dict[str, int]:
    request = await asyncio.to_thread(lambda: body.as_chat().sample_request(headers))
    served = await server.model_names.of_request(request)
    return {"input_tokens": len(await asyncio.to_thread(served.model.chat.prompt, request.prompts[0]))}
