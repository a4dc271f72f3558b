"""For `check_gpu`: the built-in worker on a device, against transformers and PEFT in fp32 on the CPU."""

from pathlib import Path

import torch

from arbor.modeling.model import LanguageModel
from arbor.worker.scheduler import Scheduler
from arbor.worker.sequence import GenerateRequest
from tests import tiny

_NEW_TOKENS = 6
# Each leaves a token's logprob as it is, apart from the temperature.
_OPTIONS = [{}, {"temperature": 0}, {"top_p": 0.8}, {"top_k": 5}, {"min_p": 0.1}, {"temperature": 0.7}]


class CheckedWorker:
    def __init__(self, folder: Path, dtype: torch.dtype, device: torch.device) -> None:
        self._folder, self.model = folder, LanguageModel(folder, dtype, device)
        self._scheduler = Scheduler(self.model, tiny.make_tokenizer(), 2**14)
        self._expected = {None: tiny.load(folder)}

    @property
    def graphs(self) -> int:
        return len(self._scheduler._runner._passes._graphs)

    def load_adapter(self, name: str, seed: int) -> None:
        folder = self._folder.with_name(f"{self._folder.name}-{seed}")
        self._expected[name] = tiny.make_adapter(folder, self._folder, seed, ["q_proj", "v_proj", "o_proj"])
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
