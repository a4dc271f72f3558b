"""The routes with which the Tinker SDK creates a sampling client and draws samples from it."""

import asyncio
import math
import uuid
from collections.abc import Awaitable
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter
from msgspec.structs import replace
from pydantic import Field

from arbor.api.messages import Name
from arbor.api.openai.requests import Count
from arbor.api.parsing import LargeBodyRoute
from arbor.api.services import Server, Services, User
from arbor.api.tinker import wire
from arbor.api.tinker.samplers import SamplerId, is_inflight
from arbor.api.training_sdks.bodies import Body, Candidates, ModelInput, Number, SamplingSettings
from arbor.api.training_sdks.futures import Pending, SdkResult
from arbor.api.training_sdks.runs import use_checkpoint
from arbor.errors import InvalidInput, ModelNotFound
from arbor.sampling.choices import completion_room
from arbor.sampling.requests import Response, SampleRequest
from arbor.sampling.workers.generation import TokenLogprob
from arbor.store.tinker_paths import SCHEMES, TinkerPath

router = APIRouter(route_class=LargeBodyRoute)

_EMPTY_CELL = -99999.0


class SamplingSessionBody(Body):
    session_id: Name
    sampling_session_seq_id: Number
    base_model: Name | None = None
    model_path: Name | None = None


class TinkerSampleBody(Body):
    sampling_session_id: Annotated[str, Field(min_length=1, max_length=8192)]
    seq_id: Number
    prompt: ModelInput
    num_samples: Count = 1
    sampling_params: SamplingSettings = SamplingSettings()
    prompt_logprobs: bool = False
    prompt_logprobs_last_n: Annotated[int, Field(ge=1)] | None = None
    topk_prompt_logprobs: Candidates = 0
    topk_sample_logprobs: Candidates = 0
    target_prompt_logprobs: Any = None
    prompt_alt_tokens_k: int = 0


@router.post("/create_sampling_session")
async def create_sampling_session(body: SamplingSessionBody, server: Server, user: User) -> dict[str, str]:
    if not (name := body.model_path or body.base_model):
        raise InvalidInput("a sampler needs a base_model or a model_path")
    await server.catalog.find(name, user)
    saved_at = (
        server.catalog.checkpoint(TinkerPath.parse(name), user)[1].created_at
        if name.startswith(SCHEMES)
        else None
    )
    client = f"{body.session_id}:{body.sampling_session_seq_id}"
    return {"sampling_session_id": str(SamplerId(client, name, saved_at))}


@router.get("/samplers/{sampler_id}")
async def get_sampler(sampler_id: str, server: Server, user: User) -> dict[str, Any]:
    name = _use(SamplerId.parse(sampler_id), server, user)
    weights = await server.catalog.find(name, user)
    return {
        "sampler_id": sampler_id,
        "base_model": weights.model.name,
        "model_path": name if weights.adapter else None,
    }


def _use(sampler: SamplerId, server: Services, user: str | None) -> str:
    """The model that a sampling client names. Raises if it is a checkpoint that was overwritten since."""
    if sampler.inflight:
        sampler = _newest_inflight(sampler, server, user)
    if sampler.saved_at is not None:
        checkpoint = use_checkpoint(TinkerPath.parse(sampler.model), server, user)
        if checkpoint.created_at != sampler.saved_at:
            raise ModelNotFound(f"{sampler.model} was saved again after this sampling client was made")
    return sampler.model


def _newest_inflight(sampler: SamplerId, server: Services, user: str | None) -> SamplerId:
    """The client with its run's newest inflight weights in place of its own, which may be gone by now."""
    run = server.runs.record(TinkerPath.parse(sampler.model).run_id, user)
    for name, saved in run.checkpoints.items():
        if is_inflight(saved) and saved.created_at > (sampler.saved_at or 0):
            sampler = replace(sampler, model=str(TinkerPath.of(run.id, name)), saved_at=saved.created_at)
    return sampler


@router.post("/asample")
async def asample(body: TinkerSampleBody, server: Server, futures: Pending, user: User) -> dict[str, Any]:
    if body.target_prompt_logprobs or body.prompt_alt_tokens_k:
        raise InvalidInput("target_prompt_logprobs and prompt_alt_tokens_k are not supported; use forward")
    prompt, params = await asyncio.to_thread(body.prompt.tokens), body.sampling_params
    decoding = params.decoding() | {"top_logprobs": max(body.topk_prompt_logprobs, body.topk_sample_logprobs)}
    if body.prompt_logprobs or body.topk_prompt_logprobs:
        decoding["scored_prompt_tokens"] = min(body.prompt_logprobs_last_n or len(prompt), len(prompt) - 1)
    sampler = SamplerId.parse(body.sampling_session_id)
    request = SampleRequest(
        uuid.uuid4().hex,
        _use(sampler, server, user),
        [prompt],
        body.num_samples,
        params.max_tokens,
        params.seed,
        decoding,
        user=user,
        quantization=server.config.training.defaults.quantization,
    )
    # Refuse an overflow here, since clients recognise it by its HTTP status, which a failed future lacks.
    served = await server.model_names.of_request(request)
    completion_room(len(prompt), served.model, served.options)

    async def sample() -> SdkResult:
        return await asyncio.to_thread(_encode, await server.sampler.sample(request), body)

    def start() -> Awaitable[SdkResult]:
        # Refuse now if the sampling queue is full, since an HTTP 429 makes the SDK back off and retry.
        server.sampler.require_room(body.num_samples, user)
        return sample()

    request_id = futures.start(user, f"{body.sampling_session_id}:{body.seq_id}", start, sampler.session)
    return {
        "request_id": request_id,
        "sample_sequence_ids": [f"{request_id}:{i}" for i in range(body.num_samples)],
    }


def _encode(response: Response, body: TinkerSampleBody) -> bytes:
    generations = [choice.generation for choice in response.choices]
    sequences = [
        wire.SampledSequence(
            stop_reason=int(generation.finish_reason == "length"),
            tokens=np.array(generation.tokens, "<i4").tobytes(),
            logprobs=np.array(generation.logprobs, "<f4").tobytes(),
            topk_sampled_logprobs=_topk(generation.top_logprobs, body.topk_sample_logprobs),
        )
        for generation in generations
    ]
    first = generations[0]
    unscored = len(first.prompt) - len(first.prompt_logprobs)
    logprobs = [math.nan] * unscored + first.prompt_logprobs if body.prompt_logprobs else []
    message = wire.SampleResponse(
        sequences=sequences,
        prompt_logprobs=np.array(logprobs, "<f4").tobytes(),
        topk_prompt_logprobs=_topk([[]] * unscored + first.prompt_top_logprobs, body.topk_prompt_logprobs),
        prompt_cache_hit_tokens=response.cached_tokens,
    )
    return bytes(wire.SampleResponse.serialize(message))


def _topk(rows: list[list[TokenLogprob]], k: int) -> wire.Topk | None:
    if not k:
        return None
    tokens, logprobs = np.zeros((len(rows), k), "<i4"), np.full((len(rows), k), _EMPTY_CELL, "<f4")
    for index, row in enumerate(rows):
        for column, (logprob, token, _) in enumerate(row[:k]):
            tokens[index, column], logprobs[index, column] = token, logprob
    return wire.Topk(token_ids=tokens.tobytes(), logprobs=logprobs.tobytes(), k=k, length=len(rows))
