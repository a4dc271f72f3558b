"""A rank's life: connect to the server, then answer its commands in order."""

import argparse
import logging
import os
from pathlib import Path

import torch
from accelerate import PartialState

from arbor.errors import InvalidInput
from arbor.modeling.model import DTYPES
from arbor.protocol.messages import READY, Failure, Forward, ForwardBackward, OptimizerStep, Result, Status
from arbor.protocol.sockets import RankEnd
from arbor.trainer.operations import Rank
from arbor.trainer.policies import Base

# After this long, a pass makes way for other policies at the end of its micro-batch.
TURN_SECONDS = 1


def main() -> None:
    parser = argparse.ArgumentParser()
    for flag in ("--address", "--rendezvous", "--model-name", "--model-path", "--dtype", "--device"):
        parser.add_argument(flag, required=True)
    arguments = parser.parse_args()

    rendezvous = {"init_method": arguments.rendezvous}
    rendezvous |= {"rank": int(os.getenv("RANK", "0")), "world_size": int(os.getenv("WORLD_SIZE", "1"))}
    state = PartialState(cpu=arguments.device == "cpu", **rendezvous)
    base = Base(arguments.model_name, Path(arguments.model_path), DTYPES[arguments.dtype], state.device)
    rank = Rank(base, state.process_index, state.num_processes, TURN_SECONDS)
    server = RankEnd(arguments.address, state.process_index)
    server.send(Status(READY, Result()))
    while True:
        command = server.receive_command()
        batch = server.receive_batch() if isinstance(command.operation, Forward | ForwardBackward) else []
        try:
            server.send(Status(command.id, rank.perform(command.operation, batch)))
        except InvalidInput as error:
            server.send(Status(command.id, Result(), Failure(str(error), callers_fault=True)))
        except Exception as error:
            if state.num_processes > 1 and isinstance(command.operation, OptimizerStep):
                raise  # The other ranks would wait for this one in a collective.
            if isinstance(error, torch.AcceleratorError):
                raise  # The device stays unusable for as long as this process lives.
            logging.exception("%s failed", type(command.operation).__name__)
            failure = Failure(f"{type(error).__name__}: {error}", callers_fault=False)
            server.send(Status(command.id, Result(), failure))


if __name__ == "__main__":
    main()
