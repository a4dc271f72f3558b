"""Arbor as its users meet it: a server of its own, and everything through HTTP."""

import copy
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from scripts.bench.workloads import GROUP_SIZE, LEARNING_RATE, LORA, Group, Messages, Workload
from tests.servers import Server, ok, text_item


class ArborSide:
    name = "Arbor"

    def __init__(self, workload: Workload, inference: dict | None = None) -> None:
        self._workload, self._folder = workload, tempfile.TemporaryDirectory()
        config = {"device": "cpu" if workload.device == "cpu" else "auto", "dtype": workload.dtype}
        self._server = Server(
            Path(self._folder.name), config | ({"inference": inference} if inference else {})
        )
        self._start(workload.seed)

    def _start(self, seed: int) -> None:
        self._steps, self._seed = enumerate(self._workload.steps), seed
        self._run = self._server.client.start_run(
            self._workload.model,
            lora_config=LORA,
            learning_rate=LEARNING_RATE,
            groups_per_step=len(self._workload.steps[0]),
            seed=seed,
        )

    def neighbour(self, seed: int) -> "ArborSide":
        """Another run on the same server."""
        (other := copy.copy(self))._start(seed)
        return other

    def step(self) -> dict[str, float]:
        (number, groups), started = next(self._steps), time.perf_counter()
        with ThreadPoolExecutor(len(groups)) as threads:
            batches = list(threads.map(self._roll_out, groups, [number] * len(groups)))
        sampled = time.perf_counter()
        for batch in batches:
            ok(self._server.grpo("step", job_id=self._run.job_id, batch=batch))
        self.metrics = metrics = self._run.update_model().metrics
        step = time.perf_counter() - started
        assert metrics["completion_tokens"] == sum(group.turns * sum(group.lengths) for group in groups)
        assert metrics["grad_norm"] > 0
        assert not metrics["skipped_groups"]
        split = {"sample": sampled - started, "train": metrics["train_seconds"]}
        split["publish"] = metrics["publish_seconds"]
        return {"step": step} | split | {"the rest": step - sum(split.values())}

    def _roll_out(self, group: Group, step: int) -> list[dict[str, object]]:
        if group.written:
            return [text_item(t, group.reward(i, t), group.messages) for i, t in enumerate(group.written)]

        def one(index: int) -> dict[str, object]:
            messages, ids = list(group.messages), []
            for result in [*group.results[index], ""]:
                seed = hash((self._seed, step, index, len(ids)))
                (sample,) = self._run.sample(
                    messages, max_tokens=group.lengths[index], ignore_eos=True, seed=seed
                )
                messages += [
                    {"role": "assistant", "content": sample.text},
                    {"role": "user", "content": result},
                ]
                ids.append(sample.id)
            return {"sample_ids": ids, "reward": group.reward(index, sample.text)}

        with ThreadPoolExecutor(GROUP_SIZE) as threads:
            return list(threads.map(one, range(GROUP_SIZE)))

    def answer(self, prompts: list[Messages], max_tokens: int) -> list[str]:
        return [only.text for (only,) in self._run.sample_many(prompts, temperature=0, max_tokens=max_tokens)]

    def processes(self) -> list[psutil.Process]:
        """The trainer first."""
        (trainer, *_), server = self._server.children("arbor.trainer"), self._server.process
        return [trainer, *{server, *server.children(recursive=True)} - {trainer}]

    def close(self) -> None:
        for warning in self._run.status().warnings:
            print(f"  Arbor warned: {warning}")
        self._server.__exit__()
        self._folder.cleanup()
