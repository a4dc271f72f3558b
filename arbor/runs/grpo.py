"""One GRPO step, as a short loop over the trainer's operations."""

import math
from collections import Counter
from statistics import fmean

from arbor.config.run import RunOptions
from arbor.protocol.messages import Call, Forward, Item, Loss
from arbor.runs.advantages import advantages, is_masked, spread
from arbor.runs.metrics import finite, means
from arbor.runs.schedule import items_per_update, learning_rate
from arbor.runs.updates import NOT_FINITE, CallTrainer, Outcome, update
from arbor.store.records import Group, Rollout

# TRL's default max_completion_length, which dr_grpo divides by.
_DR_GRPO_LENGTH = 512
# The ScaleRL paper's, as TRL recommends.
_CISPO_CAP = 5.0


async def train_step(
    call: CallTrainer, policy: str, groups: list[Group], step: int, options: RunOptions, ranks: int
) -> Outcome:
    rate = learning_rate(step, options)
    outcome = Outcome(describe_groups(groups) | {"learning_rate": rate})
    if options.learning_rate and not rate and step > options.warmup_steps:
        outcome.warnings.append(
            "the learning rate has decayed to zero at max_steps, so steps no longer learn"
        )
    batches = plan_batches(groups, options, ranks)
    items = [item for batch in batches for item in batch]
    if not items:
        return outcome

    if options.beta:
        for index, logprobs in (await call(Forward(policy, reference=True), items)).logprobs.items():
            items[index].reference_logprobs = logprobs
    updates = batches * options.num_iterations
    if len(updates) > 1:
        for index, logprobs in (await call(Forward(policy), items)).logprobs.items():
            items[index].old_logprobs = logprobs

    sums: Counter[str] = Counter()
    for batch in updates:
        if done := await update(call, policy, loss_of(options), batch, rate, options):
            sums.update(done | {"updates": 1})
        else:
            outcome.warnings.append(NOT_FINITE)
    if sums:
        outcome.changed_weights = True
        outcome.metrics |= _describe_training(sums)
    return outcome


def loss_of(options: RunOptions) -> Loss:
    level, high = options.importance_sampling_level, options.epsilon_high
    if options.loss_type == "cispo":
        return Loss("cispo", 0, _CISPO_CAP if high is None else high, level, options.beta)
    return Loss(
        "ppo", 1 - options.epsilon, 1 + (options.epsilon if high is None else high), level, options.beta
    )


def plan_batches(groups: list[Group], options: RunOptions, ranks: int) -> list[list[Item]]:
    """The items of each optimizer update, weighted so that the trainer only has to sum.

    There is one update, unless `generation_batch_size` makes a step hold several.
    """
    size = items_per_update(options, ranks) if options.generation_batch_size else math.inf
    parts: list[list[tuple[Rollout, float]]] = []
    filled = size
    for group, group_advantages in zip(groups, advantages(groups, options), strict=True):
        if filled >= size:
            parts.append([])
            filled = 0
        filled += len(group.rollouts)
        if not group.skipped:
            pairs = zip(group.rollouts, group_advantages, strict=True)
            parts[-1] += [pair for pair in pairs if not is_masked(pair[0], options)]

    # Normalisers span the step, skipped groups included, and each update has an equal share.
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    sequences = len(rollouts) / len(parts)
    tokens = sum(rollout.length for rollout in rollouts if not is_masked(rollout, options)) / len(parts)

    def weight(rollout: Rollout) -> float:
        match options.loss_type:
            case "grpo":
                return 1 / (sequences * rollout.length)
            case "dr_grpo":
                return 1 / (sequences * (options.max_completion_length or _DR_GRPO_LENGTH))
            case "dapo" | "bnpo" | "cispo":
                return 1 / tokens

    return [
        [_item(rollout, advantage, weight(rollout)) for rollout, advantage in part] for part in parts if part
    ]


def _item(rollout: Rollout, advantage: float, weight: float) -> Item:
    calls = [Call(sample.prompt, sample.completion, sample.temperature) for sample in rollout.samples]
    logprobs = [
        x for sample in rollout.samples for x in sample.logprobs or [math.nan] * len(sample.completion)
    ]
    return Item(calls, advantage, weight, logprobs)


def describe_groups(groups: list[Group]) -> dict[str, float]:
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    lengths = [rollout.length for rollout in rollouts]
    posted = {f"client/{name}": value for name, value in means(group.metrics for group in groups).items()}
    return posted | {
        "groups": len(groups),
        "skipped_groups": sum(group.skipped is not None for group in groups),
        "items": len(rollouts),
        "reward": fmean(rollout.reward for rollout in rollouts),
        "reward_std": fmean(spread([rollout.reward for rollout in group.rollouts]) for group in groups),
        "completion_length": fmean(lengths),
        "max_completion_length": max(lengths),
        "truncated_fraction": fmean(rollout.truncated for rollout in rollouts),
        "prompt_tokens": sum(len(sample.prompt) for rollout in rollouts for sample in rollout.samples),
        "completion_tokens": sum(lengths),
    }


def _describe_training(sums: Counter[str]) -> dict[str, float]:
    ratios = {
        "loss": ("loss", "updates"),
        "grad_norm": ("grad_norm", "updates"),
        "kl": ("kl", "tokens"),
        "clip_fraction": ("clipped", "tokens"),
        "entropy": ("entropy", "tokens"),
        "logprob_gap": ("gap", "sampled_tokens"),
    }
    metrics = {
        name: sums[total] / sums[count]
        for name, (total, count) in ratios.items()
        if total in sums and sums[count]
    }
    return finite(metrics)
