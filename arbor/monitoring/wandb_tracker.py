"""The process that logs one run to Weights & Biases, so that a slow upload never holds training up."""

import json
import os
import sys

import msgspec
import wandb

from arbor.protocol.tracking import AXIS, COLUMNS, Entry, Progress, TrackerEnd

_PROGRESS = "arbor_progress"


def main(address: str) -> None:
    settings = wandb.Settings(console="off", disable_git=True, disable_code=True)
    server = TrackerEnd(address)
    with wandb.init(
        **json.loads(os.environ["ARBOR_WANDB_ARGUMENTS"]), resume="allow", settings=settings
    ) as run:
        run.define_metric(AXIS, hidden=True, summary="max")
        run.define_metric("*", step_metric=AXIS)
        # Only W&B knows what an earlier tracker uploaded before it ended, or was killed.
        uploaded = run.summary.get(_PROGRESS, {})  # type: ignore[no-untyped-call]
        last = Entry(msgspec.convert(uploaded, Progress))
        while entry := server.entry_after(last.progress):
            if entry.config != last.config:
                run.config.update(entry.config, allow_val_change=True)  # type: ignore[no-untyped-call]
            for point in entry.points:
                run.log(point)
            if entry.completions:
                table = wandb.Table([*COLUMNS], entry.completions)
                run.log({AXIS: entry.progress.step, "completions": table})
            run.summary.update(entry.summary | {_PROGRESS: msgspec.to_builtins(entry.progress)})
            last = entry


if __name__ == "__main__":
    main(*sys.argv[1:])
