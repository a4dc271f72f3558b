"""The process that logs one run to Weights & Biases, so that a slow upload never holds training up."""

import json
import os
import sys

import wandb

from arbor.protocol.tracking import COLUMNS, TrackerEnd


def main(address: str) -> None:
    settings = wandb.Settings(console="off", disable_git=True, disable_code=True)
    server = TrackerEnd(address)
    with wandb.init(
        **json.loads(os.environ["ARBOR_WANDB_ARGUMENTS"]), resume="allow", settings=settings
    ) as run:
        # wandb's `step` is the next step to log, so the last logged step is one less.
        last = max(0, run.step - 1)
        while entry := server.entry_after(last):
            table = {"completions": wandb.Table([*COLUMNS], entry.completions)} if entry.completions else {}
            run.log(entry.metrics | table, step=entry.step, commit=True)
            last = entry.step


if __name__ == "__main__":
    main(*sys.argv[1:])
