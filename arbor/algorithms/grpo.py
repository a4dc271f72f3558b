"""One GRPO step: from its groups to one or more updates of the policy."""

import math
from collections import Counter
from statistics import fmean

import numpy as np

from arbor.algorithms.advantages import TokenAdvantages, estimator_for, rewarded
from arbor.algorithms.distillation import add_teacher_logprobs
from arbor.algorithms.losses import LOSS_TYPES
from arbor.algorithms.metrics import Metrics, finite, means
from arbor.algorithms.normalisers import UpdateSize
from arbor.algorithms.rewards import is_masked, reward_std, total_rewards
from arbor.algorithms.rollouts import Group, Rollout, SampledTurn
from arbor.algorithms.schedules import learning_rate, rollouts_per_update
from arbor.algorithms.updates import NOT_FINITE, StepResult, TrainablePolicy, token_counts, update
from arbor.config.run import RunOptions
from arbor.protocol.messages import Loss, TrainingSequence
from arbor.protocol.tokens import Floats, floats


async def train_step(
    policy: TrainablePolicy,
    groups: list[Group],
    step: int,
    options: RunOptions,
    ranks: int,
    earlier_steps: int = 0,
) -> StepResult:
    """Train on a step's groups. A resumed run's `earlier_steps` count in the learning rate's schedule."""
    rate = learning_rate(earlier_steps + step, options)
    result = StepResult(_group_metrics(groups, step) | {"learning_rate": rate})
    groups = [group for group in groups if group.rollouts]
    if not groups:
        return result
    result.metrics |= _rollout_metrics(groups)
    if options.learning_rate and not rate and earlier_steps + step > options.warmup_steps:
        result.warnings.append("the learning rate has decayed to zero at max_steps, so steps no longer learn")
    batches = plan_batches(groups, options, ranks)
    sequences = [sequence for batch in batches for sequence in batch]
    if not sequences:
        return result

    trained = [
        rollout for group in groups for rollout in group.rollouts if _is_trained(rollout, group, options)
    ]
    await add_teacher_logprobs(policy, list(zip(trained, sequences, strict=True)), options)
    if compared := [each for each in sequences if _needs_reference(each, options)]:
        for sequence, logprobs in zip(compared, await policy.logprobs(compared, "reference"), strict=True):
            sequence.reference_logprobs = logprobs
    updates = batches * options.num_iterations
    # With one update in a step, the old logprobs equal the current ones and need no pass of their own.
    if len(updates) > 1:
        for sequence, logprobs in zip(sequences, await policy.logprobs(sequences), strict=True):
            sequence.old_logprobs = logprobs

    loss_type = LOSS_TYPES[options.loss_type]
    settings = loss_type.settings(options)
    loss = Loss(loss_type.loss, settings, options.beta, options.teacher_weight, options.off_policy)
    sums = Counter[str]()
    for batch in updates:
        if applied := await update(policy, batch, loss, rate, options):
            sums.update(applied | {"updates": 1})
        else:
            result.warnings.append(NOT_FINITE)
    if sums:
        result.changed_weights = True
        result.metrics |= _training_metrics(sums)
    return result


def plan_batches(groups: list[Group], options: RunOptions, ranks: int) -> list[list[TrainingSequence]]:
    """The training sequences of each optimizer update, with their advantages and weights.

    There is one update, unless `generation_batch_size` makes a step hold several.
    """
    capacity = rollouts_per_update(options, ranks) if options.generation_batch_size else math.inf
    updates: list[list[tuple[Rollout, TokenAdvantages]]] = []
    filled = capacity
    for group, advantages in zip(groups, estimator_for(options).advantages(groups), strict=True):
        if filled >= capacity:
            updates.append([])
            filled = 0
        filled += len(group.rollouts)
        pairs = zip(group.rollouts, advantages, strict=True)
        updates[-1] += [(rollout, each) for rollout, each in pairs if _is_trained(rollout, group, options)]

    rollouts = [rollout for group in groups for rollout in group.rollouts]
    tokens = sum(rollout.length for rollout in rollouts if not is_masked(rollout, options))
    size = UpdateSize(len(rollouts) / len(updates), tokens / len(updates))
    normaliser = LOSS_TYPES[options.loss_type].normaliser
    return [
        [_sequence(rollout, advantages, normaliser(rollout, size, options)) for rollout, advantages in pairs]
        for pairs in updates
        if pairs
    ]


def _is_trained(rollout: Rollout, group: Group, options: RunOptions) -> bool:
    return not (group.skipped or is_masked(rollout, options))


def _needs_reference(sequence: TrainingSequence, options: RunOptions) -> bool:
    assert sequence.sampler_logprobs is not None and sequence.advantages is not None  # noqa: PT018
    if options.beta or not options.off_policy:
        return bool(options.beta)
    # Without a KL penalty, only a bad reply that Arbor did not sample is weighed against the reference.
    return bool(np.isnan(sequence.sampler_logprobs).any() and np.any(sequence.advantages < 0))


def _sequence(rollout: Rollout, advantages: TokenAdvantages, weight: float) -> TrainingSequence:
    if len(advantages) != rollout.length:
        raise ValueError(f"the estimator gave {len(advantages)} advantages for {rollout.length} tokens")
    logprobs = np.concatenate([_sampler_logprobs(sample) for sample in rollout.samples])
    return TrainingSequence([sample.turn for sample in rollout.samples], floats(advantages), weight, logprobs)


def _sampler_logprobs(sample: SampledTurn) -> Floats:
    if sample.logprobs is None:
        return np.full(sample.turn.completion_length, math.nan, np.float32)
    return sample.logprobs


def _group_metrics(groups: list[Group], step: int) -> Metrics:
    """Counts and ages of a training step's groups, which exist even if every rollout was too old to use."""
    ages = [rollout.age_at(step) for group in groups for rollout in group.rollouts]
    posted = {f"client/{name}": value for name, value in means(group.metrics for group in groups).items()}
    return posted | {
        "groups": len(groups),
        "skipped_groups": sum(group.skipped is not None for group in groups),
        "items": len(ages),
        "stale_items": sum(group.stale for group in groups),
        "sample_age": fmean(ages or [0]),
    }


def _rollout_metrics(groups: list[Group]) -> Metrics:
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    lengths = [rollout.length for rollout in rollouts]
    return _reward_metrics(groups) | {
        "completion_length": fmean(lengths),
        "max_completion_length": max(lengths),
        "truncated_fraction": fmean(rollout.truncated for rollout in rollouts),
        "prompt_tokens": sum(sample.turn.prompt_length for rollout in rollouts for sample in rollout.samples),
        "completion_tokens": sum(lengths),
    }


def _reward_metrics(groups: list[Group]) -> Metrics:
    rewards = [total_rewards(group.rollouts) for group in groups if rewarded(group.rollouts)]
    if not rewards:
        return {}
    named = means(rollout.named_rewards for group in groups for rollout in group.rollouts)
    return {
        "reward": fmean(reward for group in rewards for reward in group),
        "reward_std": fmean(map(reward_std, rewards)),
    } | {f"client/reward/{name}": value for name, value in named.items()}


def _training_metrics(sums: Counter[str]) -> Metrics:
    """Turn the trainer's sums into means. Most are means over tokens, and the losses over updates."""
    counts = {"loss": "updates", "aux_loss": "updates", "grad_norm": "updates"}
    counts |= {"logprob_gap": "sampled_tokens", "teacher_kl": "taught_tokens"}
    metrics = {
        name: total / count
        for name, total in sums.items()
        if name not in ("tokens", *counts.values()) and (count := sums[counts.get(name, "tokens")])
    }
    return finite(metrics | token_counts(sums))
