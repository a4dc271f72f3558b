"""Bases in 4 bits, adapters on experts and long rollouts, against PEFT in fp32 on the CPU."""

import random
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file

from arbor.modeling.adapters import save_matrices
from arbor.protocol.messages import Create, ForwardBackward, Lora, Loss, Publish, TrainingSequence, Turn
from arbor.protocol.tokens import floats
from arbor.trainer.operations import Rank
from scripts.check_gpu.card import Card
from scripts.check_gpu.gradients import TRAINERS_PATHS, fp32_bound, replies
from scripts.check_gpu.verdicts import require, require_fast_paths, require_no_fallback
from scripts.check_gpu.workers import ATTENTION, check_worker
from tests import tiny
from tests.training import NAME, gradient, relative_error

_PART_TOKENS, _PARTS = 200, 16


def nf4(card: Card) -> None:
    """a base in 4 bits, in the trainer and the worker, against PEFT on the same quantised model"""
    folder, published = card.tiny("qwen3"), card.scratch / "published"
    # Weights that 16 bits hold exactly get the same codes in every precision.
    tiny.load(folder).bfloat16().save_pretrained(folder)
    reference = partial(_in_4_bits, folder, card.device)
    for dtype in card.precisions:
        rank, bound = (
            card.rank(folder, dtype, "nf4"),
            fp32_bound(card, folder) if dtype == "float32" else 0.05,
        )
        _check_trainer(f"in {dtype}", rank, Create(NAME, Lora(8, 16), 0, 400), replies(), reference(), bound)
        check_worker(card, folder, dtype, quantization="nf4", reference=reference)

    model = _in_4_bits(folder, card.device, bnb_4bit_use_double_quant=True)
    for part in (model, tiny.make_tokenizer()):
        part.save_pretrained(published)
    rank, settings = card.rank(published, card.dtype), Create(NAME, Lora(8, 16), 0, 400)
    _check_trainer("from a checkpoint in 4 bits", rank, settings, replies(), model, bound)


def expert_adapters(card: Card) -> None:
    """adapters on the experts of two families, in the trainer and the worker, against PEFT"""
    # With so many experts some get no token, and a grouped matmul must still give those a zero gradient.
    for folder in (card.tiny("qwen2_moe", num_experts=64), card.tiny("gpt_oss", sliding_window=200)):
        for dtype in card.precisions:
            # A grouped matmul needs this rank padded.
            rank, settings = card.rank(folder, dtype), Create(NAME, Lora(3, 8, ["experts"]), 0, 400)
            # Rounding to 16 bits sends some tokens to other experts.
            bound = fp32_bound(card, folder) if dtype == "float32" else 0.3
            _check_trainer(
                f"on {folder.name} in {dtype}", rank, settings, replies(), tiny.load(folder), bound
            )
            check_worker(card, folder, dtype, [*ATTENTION, "experts"])


def long_rollouts(card: Card) -> None:
    """a rollout of 16 micro-batches against a plain row, with its keys on the device and in main memory"""
    batch, length = rollout(_PARTS * _PART_TOKENS), {"max_position_embeddings": 4096}
    dense, hybrid = card.tiny("qwen3", **length), card.tiny("qwen3_5_text", **length)
    for folder, dtype in [*((dense, each) for each in card.precisions), (hybrid, "float32")]:
        bound = fp32_bound(card, folder) if dtype == "float32" else 0.05
        for tokens, where in ((None, "all"), (4 * _PART_TOKENS, "a quarter")):
            settings = Create(NAME, Lora(8, 16), 0, _PART_TOKENS, tokens_on_device=tokens)
            what = f"on {folder.name} in {dtype}, with {where} on the device"
            _check_trainer(what, card.rank(folder, dtype), settings, batch, tiny.load(folder), bound)


def rollout(tokens: int) -> list[TrainingSequence]:
    words = random.Random(0).choices(range(3, 300), k=tokens + 1)
    return [TrainingSequence([Turn.of(words[:8], words[8:])], floats(1))]


def _in_4_bits(folder: Path, device: str, **settings: object) -> Any:
    """Quantised on the device, as Arbor's model is, but computing on the CPU and so with other kernels."""
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **settings)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=config, device_map={"": device}
    )
    for layer in model.modules():
        # The kernel that bitsandbytes has for some CPUs rounds to bf16, and has no gradient.
        vars(layer)["support_avx512bf16_for_cpu"] = False
    return model.to("cpu")


def _check_trainer(
    what: str, rank: Rank, settings: Create, batch: list[TrainingSequence], reference: Any, bound: float
) -> None:
    """Hold an adapter's gradient and logprobs to those of PEFT on the base model `reference`."""
    rank.perform(settings, [])
    policy, noise = rank.policies[NAME], torch.Generator().manual_seed(1)
    # Half of a new adapter's matrices are zero, and so are the other half's gradients.
    for matrix in policy.parameters.values():
        matrix.data += 0.01 * torch.randn(matrix.shape, generator=noise).to(matrix.device)
    result = rank.perform(ForwardBackward(NAME, Loss("cross_entropy")), batch)
    require_no_fallback(result.warnings)
    require_fast_paths(policy.current(), *TRAINERS_PATHS)

    with tempfile.TemporaryDirectory() as scratch:
        rank.perform(Publish(NAME, scratch), [])
        adapted = PeftModel.from_pretrained(reference, scratch, is_trainable=True, torch_device="cpu").eval()
        # The file has the experts' matrices joined, as PEFT has them.
        save_matrices(gradient(rank), file := Path(scratch, "gradient"))
        ours = load_file(file)
    errors = []
    for number, sequence in enumerate(batch):
        (turn,) = sequence.turns
        logprobs = tiny.logprobs(adapted, turn.prompt, turn.completion)
        (-logprobs.sum()).backward()
        errors.append(result.logprobs[number] - logprobs.detach().numpy())
    theirs = {
        name.replace(".default", ""): x.grad for name, x in adapted.named_parameters() if x.requires_grad
    }
    require(f"Relative error of the gradient {what}", relative_error(ours, theirs), high=bound)
    require("Mean error of a logprob", np.abs(np.concatenate(errors)).mean(), high=min(bound, 0.05))
