"""Runs a launcher of ranks, and ends as the rank has ended that caused their failure.

By itself, `accelerate launch` answers any rank's death with a traceback of its own and status 1.
"""

import runpy
import signal
import sys

from torch.distributed.elastic.multiprocessing.errors import ChildFailedError, ProcessFailure

# Long before the launcher itself would kill a rank that ignores SIGTERM.
_SAME_MOMENT_SECONDS = 5


def _root_cause(failures: list[ProcessFailure]) -> ProcessFailure:
    """A rank that loses its peer may fail before the peer's death is seen. The launcher ends the rest."""
    began = min(each.timestamp for each in failures)
    early = [each for each in failures if each.timestamp <= began + _SAME_MOMENT_SECONDS]
    return min(early, key=lambda each: (each.exitcode == -signal.SIGTERM, each.exitcode > 0, each.timestamp))


if __name__ == "__main__":
    del sys.argv[0]
    try:
        runpy.run_module(sys.argv[0], run_name="__main__")
    except ChildFailedError as error:
        cause = _root_cause(list(error.failures.values()))
        # `record`, around the rank's main function, leaves any exception here.
        report = cause.message["message"] if isinstance(cause.message, dict) else cause.message
        print(f"Rank {cause.local_rank} of this machine failed: {report}", file=sys.stderr)
        sys.exit(cause.exitcode if cause.exitcode > 0 else 128 - cause.exitcode)
