"""The least that a feature's work can take, or what it takes without Arbor."""

import asyncio
import os
import random
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import aiohttp
import httpx
import peft
import torch

from scripts.bench.workloads import LORA
from tests import instant_worker, tiny

_MERGE = """
import sys, peft, transformers
peft.AutoPeftModelForCausalLM.from_pretrained(sys.argv[1]).merge_and_unload().save_pretrained(sys.argv[2])
transformers.AutoTokenizer.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[2])
"""


def digits(count: int) -> list[int]:
    return random.choices(instant_worker.DIGITS, k=count)


def post_all(
    url: str, bodies: Iterable[dict[str, Any]], headers: dict[str, str] | None = None
) -> list[bytes]:
    """Post the bodies, up to 256 at once, and return the answers."""

    async def post(http: aiohttp.ClientSession, body: dict[str, Any]) -> bytes:
        async with http.post(url, json=body) as response:
            return await response.read()

    async def crowd() -> list[bytes]:
        connections = aiohttp.TCPConnector(limit=256)
        async with aiohttp.ClientSession(
            connector=connections, headers=headers, raise_for_status=True
        ) as http:
            return await asyncio.gather(*(post(http, body) for body in bodies))

    return asyncio.run(crowd())


def worker_alone(worker: httpx.Client, prompts: int, prompt_tokens: int, new_tokens: int, n: int = 1) -> None:
    """Sample straight from the worker, from token ids."""
    settings = {"sampling_params": {"max_new_tokens": new_tokens}, "return_logprob": True}
    bodies = [{"input_ids": digits(prompt_tokens)} | settings for _ in range(prompts)]
    post_all(f"{worker.base_url}/generate", bodies * n, {"Authorization": worker.headers["Authorization"]})


class PlainTrainer:
    """An adapter trained with transformers and PEFT, in this process."""

    def __init__(self, model: str) -> None:
        self._model = peft.get_peft_model(tiny.load(model), peft.LoraConfig(**LORA))
        self._optimizer = torch.optim.AdamW([each for each in self._model.parameters() if each.requires_grad])

    def step(self, sequences: int, tokens: int) -> None:
        for rows in torch.tensor([digits(tokens) for _ in range(sequences)]).split(16):
            self._model(input_ids=rows, labels=rows).loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()


def copy_synced(source: str, destination: Path) -> None:
    shutil.copytree(source, destination)
    for path in [*destination.iterdir(), destination, destination.parent]:
        os.fsync(descriptor := os.open(path, os.O_RDONLY))
        os.close(descriptor)


def run_python(code: str, *arguments: object) -> None:
    subprocess.run([sys.executable, "-c", code, *map(str, arguments)], check=True, capture_output=True)


def merge_with_peft(adapter: str, destination: Path) -> None:
    run_python(_MERGE, adapter, destination)
