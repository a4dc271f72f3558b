"""OpenAI's chat completions and model list."""

import time
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Header, Request
from fastapi.responses import JSONResponse
from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveInt

from arbor.api.dialects import bare_model_name
from arbor.api.messages import Episode, Messages, Name
from arbor.api.services import Server
from arbor.config.section import Section
from arbor.disconnects import while_connected
from arbor.sampling.chat import Chat
from arbor.sampling.sampler import Response, SampleRequest
from arbor.sampling.worker import MetaInfo

router = APIRouter()

MAX_CHOICES = 1024


class ChatRequest(Section):
    model: Name
    messages: Messages
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    temperature: Annotated[NonNegativeFloat, Field(le=100)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] = 1
    top_k: Annotated[int, Field(ge=-1, lt=2**30)] = -1
    stop: Annotated[
        list[Name],
        Field(max_length=32),
        BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
    ] = Field(default_factory=list)
    seed: int | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0

    # Accepted only at the values that ask for nothing.
    stream: Literal[False] = False
    frequency_penalty: Annotated[float, Field(ge=0, le=0)] = 0
    presence_penalty: Annotated[float, Field(ge=0, le=0)] = 0
    repetition_penalty: Annotated[float, Field(ge=1, le=1)] = 1
    # These only label a request.
    user: str | None = None
    metadata: dict[str, Any] | None = None


@router.post("/chat/completions")
async def chat_completions(
    body: ChatRequest,
    server: Server,
    connection: Request,
    x_min_policy_version: Annotated[int, Header(ge=0)] = 0,
    x_arbor_episode: Annotated[Episode | None, Header()] = None,
) -> JSONResponse:
    request = SampleRequest(
        model=bare_model_name(body.model),
        messages=[message.plain() for message in body.messages],
        n=body.n,
        max_tokens=body.max_completion_tokens or body.max_tokens,
        temperature=body.temperature,
        top_p=body.top_p or 1,
        top_k=(body.top_k or -1) if body.top_p else 1,
        stop=tuple(body.stop),
        seed=body.seed,
        top_logprobs=body.top_logprobs,
        min_version=x_min_policy_version,
        episode=x_arbor_episode,
    )
    return JSONResponse(_completion(body, await while_connected(connection, server.sampler.sample(request))))


def _completion(body: ChatRequest, response: Response) -> dict[str, Any]:
    generations = response.generations
    completion_tokens = sum(len(generation.output_ids) for generation in generations)
    return {
        "id": response.id,
        "object": "chat.completion",
        "created": int(time.time()),
        "model": body.model,
        "policy_version": response.policy_version,
        "choices": [
            {
                "index": index,
                "message": {"role": "assistant", "content": generation.text},
                "finish_reason": generation.meta_info.finish_reason.type,
                "logprobs": _logprobs(generation.meta_info, response.chat)
                if body.logprobs or body.top_logprobs
                else None,
            }
            for index, generation in enumerate(generations)
        ],
        "usage": {
            "prompt_tokens": len(response.prompt),
            "completion_tokens": completion_tokens,
            "total_tokens": len(response.prompt) + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": min(g.meta_info.cached_tokens for g in generations)},
        },
    }


def _logprobs(meta: MetaInfo, chat: Chat) -> dict[str, Any]:
    def entry(logprob: float, token: int, _: object) -> dict[str, Any]:
        text = chat.token_text(token)
        # A token that holds part of a character decodes to U+FFFD, whose bytes are not the token's.
        return {"token": text, "logprob": logprob, "bytes": None if "\ufffd" in text else list(text.encode())}

    tops = meta.output_top_logprobs or [[] for _ in meta.output_token_logprobs]
    return {
        "content": [
            entry(*chosen) | {"top_logprobs": [entry(*other) for other in top]}
            for chosen, top in zip(meta.output_token_logprobs, tops, strict=True)
        ]
    }


@router.get("/models")
async def models(server: Server) -> dict[str, Any]:
    """Every run's model, newest first, then the base models that have been used."""
    runs = [run for run in server.storage.database.runs() if run.started]
    created = {run.id: int(run.created_at) for run in runs}
    created |= dict.fromkeys(
        [run.model for run in runs] + server.policies.models.base_names(outside=server.storage.folders.root),
        0,
    )
    data = [
        {"id": name, "object": "model", "created": when, "owned_by": "arbor"}
        for name, when in created.items()
    ]
    return {"object": "list", "data": data}
