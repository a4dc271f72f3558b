"""The routes of the Loops SDK's sampling client. Each request names its model, so no client state is kept."""

import asyncio
import uuid
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import Field

from arbor.api.loops.results import done
from arbor.api.messages import Name
from arbor.api.openai.requests import Count
from arbor.api.parsing import LargeBodyRoute
from arbor.api.services import Server, User
from arbor.api.training_sdks.bodies import Body, Candidates, SamplingSettings, Token
from arbor.api.training_sdks.runs import use_checkpoint
from arbor.errors import InvalidInput, NotFound
from arbor.protocol.disconnects import while_connected
from arbor.sampling.requests import ChoiceDelta, SampleRequest
from arbor.sampling.workers.generation import Generation
from arbor.store.tinker_paths import SCHEMES, TinkerPath

router = APIRouter(route_class=LargeBodyRoute)

Json = dict[str, Any]

# Close each connection, since the SDK scans all its idle ones for each request, and hundreds take seconds.
_CLOSE = {"Connection": "close"}


class SamplerBody(Body):
    base_model: Name | None = None
    model_path: Name | None = None


class LoopsSampleBody(SamplingSettings):
    model: Name
    lora: Name | None = None
    prompt: list[int]
    n: Count = 1
    stop_token_ids: Annotated[list[Token], Field(max_length=1024)] = Field(default_factory=list)
    prompt_logprobs: Candidates | None = None
    structured_outputs: Any = None
    model_input_chunks: Any = None
    include_routed_experts: bool | None = None

    def decoding(self) -> dict[str, Any]:
        fields = super().decoding() | {"ignore_eos": False}
        if self.stop_token_ids:
            fields["stop_token_ids"] = tuple(self.stop_token_ids)
        if self.prompt_logprobs is not None:
            fields |= {"top_logprobs": self.prompt_logprobs, "scored_prompt_tokens": len(self.prompt) - 1}
        return fields


@router.post("/samplers")
async def create_sampler(body: SamplerBody, request: Request, server: Server, user: User) -> Json:
    if name := body.model_path or body.base_model:
        await server.catalog.find(name, user)
    return {"sampler": {"id": "sampler", "base_url": str(request.url_for("create_sampler"))}}


@router.post("/samplers/sample", status_code=202)
async def sample(body: LoopsSampleBody, request: Request, server: Server, user: User) -> Response:
    """Sample before answering: the SDK retries this request after a server restart, but not its polls."""
    if body.structured_outputs or body.model_input_chunks or body.include_routed_experts:
        raise InvalidInput("structured_outputs, images and include_routed_experts are not supported")
    if (name := body.lora or body.model).startswith(SCHEMES):
        use_checkpoint(TinkerPath.parse(name), server, user)
    asked = SampleRequest(
        uuid.uuid4().hex,
        name,
        [body.prompt],
        body.n,
        body.max_tokens,
        body.seed,
        body.decoding(),
        user=user,
        quantization=server.config.training.defaults.quantization,
    )
    choices = (await while_connected(request, server.sampler.sample(asked))).choices

    def store() -> str:
        described = list(map(_choice, choices))
        if body.prompt_logprobs is not None:
            described[0]["prompt_logprobs"] = _prompt_logprobs(choices[0].generation)
        return server.mailbox.put(user, done({"choices": described}))

    return JSONResponse({"operation_id": await asyncio.to_thread(store)}, 202, _CLOSE)


@router.get("/samplers/operations/{ticket}")
async def fetch(ticket: str, server: Server, user: User) -> Response:
    if not (reply := await asyncio.to_thread(server.mailbox.get, user, ticket)):
        raise NotFound("there is no such operation, or its result has expired")
    return Response(reply, headers=_CLOSE, media_type="application/json")


@router.post("/samplers/operations/{ticket}/cancel")
async def cancel(ticket: str) -> Json:
    """Do nothing: the client learns a sample's id (`ticket`) only after sampling has finished."""
    return {}


def _choice(choice: ChoiceDelta) -> Json:
    generation = choice.generation
    # The SDK strips the prompt from a reply that starts with it, so give such a reply an extra copy in front.
    echo = generation.prompt if generation.tokens[: len(generation.prompt)] == generation.prompt else []
    return {
        "token_ids": echo + generation.tokens,
        "logprobs": {"token_logprobs": [0.0] * len(echo) + generation.logprobs},
        "finish_reason": generation.finish_reason,
        "text": choice.reply.content,
    }


def _prompt_logprobs(generation: Generation) -> list[Json | None]:
    """For each position of the prompt, the logprobs of its own token and of the likeliest tokens."""
    tops = generation.prompt_top_logprobs or [[]] * len(generation.prompt_logprobs)
    rows = zip(generation.prompt[1:], generation.prompt_logprobs, tops, strict=True)
    return [None] + [
        {str(token): {"logprob": logprob} for logprob, token, _ in [*top, (own_logprob, own, None)]}
        for own, own_logprob, top in rows
    ]
