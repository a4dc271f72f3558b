"""Runs `accelerate launch`, and exits with the status and the error of the rank that caused a failure.

By itself, `accelerate launch` answers any rank's death with a traceback of its own and status 1.
"""

import runpy
import signal
import sys

from torch.distributed.elastic.multiprocessing.errors import ChildFailedError, ProcessFailure

# Only ranks that fail this soon after the first can be the cause. Later ones were killed by the launcher.
_SAME_MOMENT_SECONDS = 5


def _root_cause(failures: list[ProcessFailure]) -> ProcessFailure:
    """The rank's failure to blame: one killed by a signal, else one that raised, else one sent SIGTERM."""
    began = min(each.timestamp for each in failures)
    early = [each for each in failures if each.timestamp <= began + _SAME_MOMENT_SECONDS]
    return min(early, key=lambda each: (each.exitcode == -signal.SIGTERM, each.exitcode > 0, each.timestamp))


if __name__ == "__main__":
    del sys.argv[0]
    try:
        runpy.run_module(sys.argv[0], run_name="__main__")
    except ChildFailedError as error:
        cause = _root_cause(list(error.failures.values()))
        # A rank's exception is in `cause.message`, where torch's `record` around its `main` has put it.
        report = cause.message["message"] if isinstance(cause.message, dict) else cause.message
        print(f"Rank {cause.local_rank} of this machine failed: {report}", file=sys.stderr)
        sys.exit(cause.exitcode if cause.exitcode > 0 else 128 - cause.exitcode)
