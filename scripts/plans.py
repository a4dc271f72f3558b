"""Prints the table in docs/deploying.md: what the planner makes of published models on common GPUs.

python -m scripts.plans
"""

import functools
import tempfile
from pathlib import Path

from arbor.cli.forecast import Forecast, forecast, recent_gpus, with_sglang
from arbor.config.run import RunOptions
from arbor.config.server import ServerConfig
from arbor.modeling.shapes import shapes_of
from arbor.protocol.adapter_files import bare_name
from arbor.sampling.models.loading import read_config
from arbor.sampling.models.outline import Outline
from arbor.sampling.models.size import size_of
from scripts.published import write_config

MACHINES = ["1x16", "1x24", "2x24", "1x48", "1x80", "2x80", "8x80"]
ADAPTERS = ["Qwen3-1.7B", "Qwen3-4B", "Qwen3-8B", "Qwen3.5-9B", "Qwen3-14B", "Qwen3-30B-A3B", "Qwen3-32B"]
ADAPTERS += ["Llama-3.3-70B"]
IN_4_BITS = ["Qwen3-8B", "Qwen3-14B", "Qwen3-32B", "Llama-3.3-70B"]
FULL = ["Qwen3-0.6B", "Qwen3-1.7B", "Qwen3-4B", "Qwen3-14B"]


@functools.cache
def outline(name: str) -> Outline:
    """As `arbor doctor` finds it, but within this process."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_config(name, Path(scratch))
        shapes = {bare_name(tensor): tuple(shape) for tensor, shape in shapes_of(str(folder)).items()}
        return Outline(name, size_of(read_config(folder)[0], shapes))


def _cell(answer: Forecast) -> str:
    if not answer.fits:
        return "no"
    options, inference = answer.options, answer.config.get("inference", {})
    batch = f"{options['micro_batch_tokens'] / 1024:g}" + ("c" if options["gradient_checkpointing"] else "")
    parts = [f"{batch} / {(answer.cache_tokens or 0) // 1024}" + ("r" if answer.releases_cache else "")]
    parts[0] += " b" if answer.engine == "builtin" else ""
    parts += [f"TP {inference['tensor_parallel']}"] if "tensor_parallel" in inference else []
    parts += ["1 worker"] if "workers" in inference else []
    return ", ".join(parts + (["FSDP2"] if "training" in answer.config else []))


def table() -> str:
    config, rows = with_sglang(ServerConfig()), [["GPUs x GiB", *MACHINES], ["---"] * (1 + len(MACHINES))]
    for names, options, label in (
        (ADAPTERS, RunOptions(lora=True), ""),
        (IN_4_BITS, RunOptions(lora=True, quantization="nf4"), ", in 4 bits"),
        (FULL, RunOptions(), ", full weights"),
    ):
        for name in names:
            answers = (forecast(config, outline(name), recent_gpus(each), options) for each in MACHINES)
            rows.append([name + label, *map(_cell, answers)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    print(table())
