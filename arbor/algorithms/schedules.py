"""When a step has enough rollouts to be trained, and the learning rate that it gets."""

import math

from arbor.config.run import RunOptions


def rollouts_per_update(options: RunOptions, ranks: int) -> int:
    return options.per_device_train_batch_size * options.gradient_accumulation_steps * ranks


def step_is_full(groups: int, rollouts: int, options: RunOptions, ranks: int) -> bool:
    if options.groups_per_step:
        return groups >= options.groups_per_step
    return rollouts >= (options.generation_batch_size or rollouts_per_update(options, ranks))


def learning_rate(step: int, options: RunOptions) -> float:
    """The rate of a step, counted from 1. As in transformers' schedules, a warm-up starts at zero."""
    done, warmup, kind = step - 1, options.warmup_steps, options.lr_scheduler_type
    if kind != "constant" and done < warmup:
        return options.learning_rate * done / warmup
    if not options.decays or options.max_steps is None:
        return options.learning_rate
    progress = 1 if done >= options.max_steps else (done - warmup) / (options.max_steps - warmup)
    share = 1 - progress if kind == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return options.learning_rate * share
