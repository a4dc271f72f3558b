"""The entry point of a trainer process, which connects to the server and answers its commands in order."""

import argparse
import os
from datetime import timedelta
from pathlib import Path

import torch
from accelerate import PartialState
from torch.distributed.elastic.multiprocessing.errors import record

from arbor.modeling.model import DTYPES
from arbor.processes.garbage import end_imports
from arbor.protocol.sockets import ENDPOINTS_VARIABLE, RankEnd
from arbor.trainer.commands import answer_next_command
from arbor.trainer.operations import Rank
from arbor.trainer.policies import Base

# After this many seconds, work on a batch pauses between micro-batches so that other runs get a turn.
TIME_SLICE_SECONDS = 1


def _require(device: str) -> None:
    """Stop unless torch computes on `device`, since accelerate would take the CPU in its place."""
    try:
        torch.ones(1, device=device).item()
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise RuntimeError(f"this rank cannot compute on {device}: {cause}") from None


def _join_ranks(arguments: argparse.Namespace) -> PartialState:
    """Join the process group. Each machine numbers its ranks from 0, so its offset is added here."""
    local = int(os.getenv("LOCAL_RANK", "0"))
    rank, ranks = arguments.first_rank + local, arguments.ranks
    _require(f"cuda:{local}" if arguments.device == "cuda" else arguments.device)
    if ranks > 1:
        # accelerate needs MASTER_ADDR to be set, though the ranks meet through a file.
        os.environ.update(
            RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_RANK=str(local), MASTER_ADDR="127.0.0.1"
        )
    group = {"init_method": arguments.rendezvous, "timeout": timedelta(seconds=arguments.timeout)}
    state = PartialState(cpu=arguments.device == "cpu", rank=rank, world_size=ranks, **group)
    if state.device.type != arguments.device:
        raise RuntimeError(f"this rank cannot compute on {arguments.device}: accelerate took {state.device}")
    if ranks > 1:
        # NCCL connects the ranks at their first collective, so a fault would otherwise wait for a step.
        torch.distributed.all_reduce(torch.ones(1, device=state.device))
    return state


@record  # `record` saves a rank's exception, so that `launcher.py` can print it at the end of the log.
def main() -> None:
    parser = argparse.ArgumentParser()
    for flag in ("--rendezvous", "--model-name", "--model-path", "--dtype", "--device"):
        parser.add_argument(flag, required=True)
    for flag in ("--first-rank", "--ranks", "--timeout"):
        parser.add_argument(flag, type=int, required=True)
    parser.add_argument("--sharded", action="store_true")
    arguments = parser.parse_args()

    end_imports()
    state = _join_ranks(arguments)
    dtype = DTYPES[arguments.dtype]
    base = Base(arguments.model_name, Path(arguments.model_path), dtype, state.device, arguments.sharded)
    rank = Rank(base, state.process_index, state.num_processes, TIME_SLICE_SECONDS)
    server = RankEnd(os.environ[ENDPOINTS_VARIABLE], state.process_index)
    server.report_ready()
    _ = base.grammars  # The tokenizer is read now, while the workers load, since every policy needs it.
    while True:
        answer_next_command(server, rank)


if __name__ == "__main__":
    main()
