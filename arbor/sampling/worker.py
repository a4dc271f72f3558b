"""Driving one worker process through SGLang's HTTP protocol."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec

from arbor.errors import ArborError
from arbor.sampling.service import Service


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int
    temperature: float
    top_p: float = 1.0
    top_k: int = -1
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    seed: int | None = None
    top_logprobs: int = 0


def scoring_temperature(temperature: float, top_k: int = -1) -> float:
    """Workers leave the logprobs of greedy samples unscaled."""
    return 1.0 if temperature < 1e-6 or top_k == 1 else temperature


class FinishReason(msgspec.Struct):
    type: Literal["stop", "length", "abort"]
    message: str | None = None


class MetaInfo(msgspec.Struct):
    finish_reason: FinishReason
    weight_version: str
    cached_tokens: int = 0
    output_token_logprobs: list[tuple[float, int, str | None]] = msgspec.field(default_factory=list)
    output_top_logprobs: list[list[tuple[float, int, str | None]]] | None = None


class Generation(msgspec.Struct):
    text: str
    output_ids: list[int]
    meta_info: MetaInfo


def generate_body(prompt: list[int], decoding: Decoding, adapter: str | None) -> dict[str, Any]:
    params = {
        "max_new_tokens": decoding.max_new_tokens,
        "temperature": decoding.temperature,
        "top_p": decoding.top_p,
        "top_k": decoding.top_k,
        "stop": decoding.stop,
        "stop_token_ids": decoding.stop_token_ids,
    }
    return {
        "input_ids": prompt,
        "sampling_params": params if decoding.seed is None else params | {"sampling_seed": decoding.seed},
        "return_logprob": True,
        "top_logprobs_num": decoding.top_logprobs,
        "lora_path": adapter,
    }


class Worker(Service):
    async def capacity(self) -> int:
        """The most tokens that one sequence can have."""
        return int(msgspec.json.decode(await self.request("GET", "server_info"))["max_total_num_tokens"])

    async def load_adapter(self, name: str, folder: Path) -> None:
        await self._control("load_lora_adapter", lora_name=name, lora_path=str(folder))

    async def unload_adapter(self, name: str) -> None:
        await self._control("unload_lora_adapter", lora_name=name)

    async def update_weights(self, folder: Path, version: str) -> None:
        await self._control("update_weights_from_disk", model_path=str(folder), weight_version=version)

    async def release_cache(self) -> None:
        # Releasing kills a worker that is not quite idle, and the flush waits until it is.
        await self.request("POST", "flush_cache?timeout=60")
        await self.request("POST", "release_memory_occupation", {"tags": ["kv_cache"]})

    async def resume_cache(self) -> None:
        await self.request("POST", "resume_memory_occupation", {"tags": ["kv_cache"]})

    async def _control(self, route: str, **body: str) -> None:
        reply = msgspec.json.decode(await self.request("POST", route, body))
        if not reply["success"]:
            raise ArborError(f"the worker refused {route}: {reply}")
