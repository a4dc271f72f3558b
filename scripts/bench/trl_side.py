"""Stock `trl.GRPOTrainer` in a process of its own, which pauses before each step until it is asked."""

import multiprocessing
import os
import sys
import tempfile
import time
from functools import partial
from multiprocessing.connection import Connection
from typing import Any
from unittest.mock import patch

import psutil

from arbor.processes.sites import ALLOCATOR_SETTINGS
from scripts.bench.workloads import GROUP_SIZE, LEARNING_RATE, LORA, Group, Messages, Workload

# Rows in one forward and backward pass. On a CPU, 4 was faster than 1, 2 and 8.
MICRO_BATCH = {"cpu": 4, "cuda": 32}
_RESULT = "\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"


class TrlSide:
    name = "TRL"

    def __init__(self, workload: Workload, thrifty: bool = False) -> None:
        """It is set for speed or, if `thrifty`, for the least memory."""
        self._pipe, theirs = multiprocessing.Pipe()
        self._child = multiprocessing.get_context("spawn").Process(
            target=_train, args=(workload, thrifty, theirs), daemon=True
        )
        # Arbor gives its worker and its trainer these allocator settings, so TRL gets them too.
        with patch.dict(os.environ, ALLOCATOR_SETTINGS):
            self._child.start()
        theirs.close()
        self._pipe.recv()

    def step(self) -> dict[str, float]:
        self._pipe.send(None)
        return self._pipe.recv()

    def answer(self, prompts: list[Messages], max_tokens: int) -> list[str]:
        self._pipe.send((prompts, max_tokens))
        return self._pipe.recv()

    def processes(self) -> list[psutil.Process]:
        return [psutil.Process(self._child.pid)]

    def close(self) -> None:
        self._child.kill()
        self._child.join()


def checkpointing_option() -> str:
    """transformers has renamed it."""
    import trl

    return (
        "activation_checkpointing"
        if hasattr(trl.GRPOConfig, "activation_checkpointing")
        else "gradient_checkpointing"
    )


def _train(workload: Workload, thrifty: bool, pipe: Connection) -> None:
    import datasets
    import peft
    import torch
    import transformers
    import trl

    sys.stdout = sys.stderr
    transformers.logging.disable_progress_bar()
    first, marks, converses = workload.steps[0], {}, workload.steps[-1][0].turns > 1
    model = transformers.AutoModelForCausalLM.from_pretrained(workload.model, dtype=workload.dtype)
    tokenizer = transformers.AutoTokenizer.from_pretrained(workload.model, padding_side="left")

    def current() -> list[tuple[Group, int]]:
        return [(group, i) for group in workload.steps[trainer.state.global_step] for i in range(GROUP_SIZE)]

    def lengths() -> list[int]:
        return [group.lengths[index] for group, index in current()]

    def now() -> float:
        if workload.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def reward(completions: list[Messages], completion_ids: list[list[int]], **_: Any) -> list[float]:
        marks["sampled"] = now()
        assert first[0].trip or converses or list(map(len, completion_ids)) == lengths()
        pairs = zip(current(), completions, strict=True)
        return [group.reward(index, reply["content"]) for (group, index), (reply,) in pairs]

    def end_on_time(tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        made = tokens.shape[1] - marks.setdefault("prompt", tokens.shape[1]) + 1
        ending = torch.tensor(lengths(), device=scores.device) == made
        scores[:, trainer.eos_token_ids] = -torch.inf
        scores[:, tokenizer.eos_token_id] = torch.where(ending, 1e4, -torch.inf)
        return scores

    def written(prompts: list[Messages], _: object) -> dict[str, Any]:
        texts = [group.written[index] + tokenizer.eos_token for group, index in current()]
        return {
            "prompt_ids": tokenizer.apply_chat_template(prompts, add_generation_prompt=True)["input_ids"],
            "completion_ids": tokenizer(texts, add_special_tokens=False)["input_ids"],
            "logprobs": None,
        }

    def converse(prompts: list[Messages], _: object) -> dict[str, Any]:
        """As TRL's own loop for tools does: each turn reads its whole prompt, and an episode is one row."""
        starts = tokenizer.apply_chat_template(prompts, add_generation_prompt=True)["input_ids"]
        rows, masks = [list(start) for start in starts], [[] for _ in starts]
        for results in zip(*([*group.results[index], ""] for group, index in current()), strict=True):
            inputs = tokenizer.pad({"input_ids": rows}, return_tensors="pt").to(model.device)
            marks.pop("prompt", None)
            made = model.generate(**inputs, generation_config=trainer.generation_config)
            replies = made[:, inputs["input_ids"].shape[1] :].tolist()
            for row, mask, reply, length, result in zip(
                rows, masks, replies, lengths(), results, strict=True
            ):
                told = tokenizer.encode(result and _RESULT.format(result), add_special_tokens=False)
                row += reply[:length] + told
                mask += [1] * length + [0] * len(told)
        completions = [row[len(start) :] for row, start in zip(rows, starts, strict=True)]
        return {"prompt_ids": starts, "completion_ids": completions, "logprobs": None, "env_mask": masks}

    def answer(prompts: list[Messages], max_tokens: int) -> list[str]:
        inputs = tokenizer.apply_chat_template(
            prompts, add_generation_prompt=True, padding=True, return_tensors="pt"
        ).to(model.device)
        rows = model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False)
        return tokenizer.batch_decode(rows[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)

    class TakeTurns(transformers.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            pipe.send(None)

        def on_step_begin(self, *_: Any, **__: Any) -> None:
            while request := pipe.recv():
                pipe.send(answer(*request))
            marks.clear()
            marks["started"] = now()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            started, sampled, ended = marks["started"], marks["sampled"], now()
            pipe.send({"step": ended - started, "sample": sampled - started, "train": ended - sampled})

    if not first[0].trip:
        model.generate = partial(model.generate, logits_processor=[end_on_time])
    rows = 1 if thrifty else min(MICRO_BATCH[workload.device], GROUP_SIZE * len(first))
    settings = trl.GRPOConfig(
        output_dir=tempfile.gettempdir(),
        use_cpu=workload.device == "cpu",
        bf16=workload.dtype == "bfloat16",
        **{checkpointing_option(): thrifty},
        pad_to_multiple_of=None,
        per_device_train_batch_size=rows,
        gradient_accumulation_steps=GROUP_SIZE * len(first) // rows,
        num_generations=GROUP_SIZE,
        max_completion_length=max(max(group.lengths) for groups in workload.steps for group in groups),
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        max_steps=len(workload.steps),
        seed=workload.seed,
        shuffle_dataset=False,
        logging_strategy="no",
        save_strategy="no",
        disable_tqdm=True,
        report_to="none",
    )
    prompts = [{"prompt": group.messages} for groups in workload.steps for group in groups]
    trainer = trl.GRPOTrainer(
        model,
        reward,
        settings,
        datasets.Dataset.from_list(prompts),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(**LORA, task_type="CAUSAL_LM"),
        rollout_func=written if first[0].written else converse if converses else None,
        callbacks=[TakeTurns()],
    )
    trainer.train()
