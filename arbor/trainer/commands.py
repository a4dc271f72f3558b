"""Answering the server's commands, failures included."""

import logging
import time

import torch

from arbor.errors import InvalidInput
from arbor.protocol.messages import Failure, Forward, ForwardBackward, Result, Status
from arbor.protocol.sockets import RankEnd
from arbor.trainer.operations import Rank


def answer_next_command(server: RankEnd, rank: Rank) -> None:
    """Perform one command and send its status. Raises only if the rank cannot go on after a failure."""
    command = server.receive_command()
    batch = server.receive_batch() if isinstance(command.operation, Forward | ForwardBackward) else []
    began = time.time()
    result, failure = Result(), None
    try:
        result = rank.perform(command.operation, batch)
    except InvalidInput as error:
        failure = Failure(str(error), callers_fault=True)
    except Exception as error:
        if rank.is_collective(command.operation):
            raise  # The other ranks would wait for ever in the collective, so this rank must exit.
        if isinstance(error, torch.AcceleratorError):
            raise  # A CUDA error leaves the device unusable until this process exits.
        logging.exception("%s failed", type(command.operation).__name__)
        failure = Failure(f"{type(error).__name__}: {error}", callers_fault=False)
    server.send(Status(command.id, result, failure, rank.number, began, time.time()))
