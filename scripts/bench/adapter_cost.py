"""The built-in worker's time with an adapter and without, in turns, and with no HTTP in between."""

import random
import time
from pathlib import Path

import torch
import transformers

from arbor.modeling.model import DTYPES, LanguageModel
from arbor.protocol.messages import Create, Lora, Publish
from arbor.trainer.operations import Rank
from arbor.trainer.policies import Base
from arbor.worker.scheduler import Scheduler
from arbor.worker.sequence import GenerateRequest
from scripts.bench.workloads import LORA

# Sequences, their prompts' tokens, and their new tokens.
_CASES = {
    "Prefill of 512 tokens": (1, 512, 1),
    "Decoding 32 sequences after 100 tokens": (32, 100, 12),
    "Decoding 4 sequences after 100 tokens": (4, 100, 12),
}


def ratios(model: str, device: str, dtype: str, scratch: Path, rounds: int) -> dict[str, list[float]]:
    place = Path(model), DTYPES[dtype], torch.device(device)
    (folder := scratch / "adapter").mkdir()
    rank = Rank(Base(model, *place))
    for operation in (Create("", Lora(LORA["r"], LORA["lora_alpha"]), 0, 1), Publish("", str(folder))):
        rank.perform(operation, [])
    scheduler = Scheduler(LanguageModel(*place), transformers.AutoTokenizer.from_pretrained(model), 8192)
    scheduler.load_adapter("adapter", folder)

    def seconds(adapter: str | None, sequences: int, prompt: int, new: int) -> float:
        tokens, settings = random.choices(range(300), k=prompt), {"max_new_tokens": new, "ignore_eos": True}
        request = GenerateRequest(input_ids=tokens, sampling_params=settings, lora_path=adapter)
        replies = [scheduler.generate(request) for _ in range(sequences)]
        if new > 1:
            scheduler.iterate()  # The prefill.
        started = time.perf_counter()
        while not all(reply.done() for reply in replies):
            scheduler.iterate()
        return time.perf_counter() - started

    seconds("adapter", 1, 8, 2)
    return {
        name: [seconds("adapter", *case) / seconds(None, *case) for _ in range(rounds)]
        for name, case in _CASES.items()
    }
