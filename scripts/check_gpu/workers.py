"""The built-in worker on a device, against transformers and PEFT in fp32 on the CPU."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel

from arbor.config.basics import Quantization
from arbor.modeling.model import DTYPES, LanguageModel
from arbor.worker.forward_passes import GRAPHS
from arbor.worker.row import KERNEL
from arbor.worker.scheduler import Scheduler
from arbor.worker.sequence import GenerateRequest
from scripts.check_gpu.card import Card
from scripts.check_gpu.verdicts import require, require_fast_paths
from tests import tiny

ATTENTION = ("q_proj", "v_proj", "o_proj")
_NEW_TOKENS = 6
# Each leaves a token's logprob as it is, apart from the temperature.
_OPTIONS = [{}, {"temperature": 0}, {"top_p": 0.8}, {"top_k": 5}, {"min_p": 0.1}, {"temperature": 0.7}]


def worker(card: Card) -> None:
    """the built-in worker's kernel and graphs against transformers, with adapters and sampling options"""
    dtype, windowed = card.dtype, {"sliding_window": 200}
    cases = [("llama", "float32", {"head_dim": 96}), ("llama", "float16", {}), ("qwen3", dtype, {})]
    cases += [("gemma2", "float32", windowed), ("gpt_oss", "float32", windowed), ("qwen2_moe", dtype, {})]
    for kind, precision, changes in [*cases, ("qwen3_5_text", dtype, {}), ("nemotron_h", "float32", {})]:
        check_worker(card, card.tiny(kind, **changes), precision)


def check_worker(
    card: Card,
    folder: Path,
    dtype: str,
    layers: Sequence[str] = ATTENTION,
    quantization: Quantization | None = None,
    reference: Callable[[], Any] | None = None,
) -> None:
    """With two adapters on `layers`. `reference` loads the base model as it should compute."""
    # The weights lie in one block, as those of a worker beside a trainer do.
    model = LanguageModel(folder, DTYPES[dtype], torch.device(card.device), quantization, lends=card.lends)
    worker = _Worker(model, folder, reference or partial(tiny.load, folder))
    for seed, name in enumerate(["first", "second"]):
        worker.load_adapter(name, seed, list(layers))
    errors = [worker.mean_error([None, "first", "second"], 20), worker.mean_error(["first"], 3)]
    graphs, bound = worker.graphs, 1e-4 if dtype == "float32" else 0.05
    errors.append(worker.mean_error(["second"], 3))
    require(f"Mean error of a sampled logprob on {folder.name} in {dtype}", max(errors), high=bound)
    assert worker.graphs == graphs, "another version of the adapter was captured anew"
    assert worker.follows_penalties_and_a_grammar()
    require_fast_paths(model, KERNEL, GRAPHS)


class _Worker:
    def __init__(self, model: LanguageModel, folder: Path, reference: Callable[[], Any]) -> None:
        self._folder, self._reference = folder, reference
        self._scheduler = Scheduler(model, tiny.make_tokenizer(), 2**14)
        self._expected: dict[str | None, Any] = {None: reference()}

    @property
    def graphs(self) -> int:
        return len(self._scheduler._runner._passes._graphs)

    def load_adapter(self, name: str, seed: int, layers: list[str]) -> None:
        folder = self._folder.with_name(f"{self._folder.name}-{seed}")
        tiny.make_adapter(folder, self._folder, seed, layers)
        self._expected[name] = PeftModel.from_pretrained(self._reference(), folder, torch_device="cpu")
        self._finish([self._scheduler.load_adapter(name, folder)])

    def mean_error(self, adapters: list[str | None], sequences: int) -> float:
        """Of the logprobs of sequences that share some tokens, and that cover the sampling options."""
        requests = [
            self._request([3 + index * 7 % 300 for index in range(300 + 9 * n)] + [5 + n], adapter, options)
            for n in range(sequences)
            for adapter, options in [(adapters[n % len(adapters)], _OPTIONS[n % len(_OPTIONS)])]
        ]
        errors = []
        for request, reply in zip(
            requests, self._finish(list(map(self._scheduler.generate, requests))), strict=True
        ):
            model, temperature = self._expected[request.lora_path], request.sampling_params.temperature or 1
            with torch.no_grad():
                exact = tiny.logprobs(model, request.input_ids, reply["output_ids"], temperature)
            errors.append(
                torch.tensor([each[0] for each in reply["meta_info"]["output_token_logprobs"]]) - exact
            )
        return float(torch.cat(errors).abs().mean())

    def follows_penalties_and_a_grammar(self) -> bool:
        options = [{"presence_penalty": 1e4}, {"ebnf": "start: /[0-9]{30}/"}]
        replies = self._finish(
            [self._scheduler.generate(self._request([7, 8], None, each)) for each in options]
        )
        penalised, digits = (reply["output_ids"] for reply in replies)
        return len(set(penalised)) == _NEW_TOKENS and tiny.make_tokenizer().decode(digits).isdigit()

    def _request(self, prompt: list[int], adapter: str | None, options: dict) -> GenerateRequest:
        params = {"max_new_tokens": _NEW_TOKENS, "ignore_eos": True, "sampling_seed": len(prompt)} | options
        return GenerateRequest(
            input_ids=prompt, sampling_params=params, lora_path=adapter, top_logprobs_num=2
        )

    def _finish(self, replies: list) -> list[dict]:
        while not all(reply.done() for reply in replies):
            self._scheduler.iterate()
        return [reply.result() for reply in replies]
