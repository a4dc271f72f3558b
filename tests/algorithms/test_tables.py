"""A new loss or estimator is two edits: its table, and the option that names it. Neither may be forgotten."""

from typing import get_args

import pytest
import torch

from arbor.algorithms import advantages
from arbor.algorithms.grpo import plan_batches
from arbor.algorithms.losses import LOSS_TYPES, LOSSES, TokenLosses, compute_loss
from arbor.config.run import EstimatorName, LossTypeName, RunOptions
from arbor.protocol.messages import Loss
from arbor.trainer.loss_inputs import tokens_of
from tests.training import make_rank, random_groups, run_step


def test_each_value_of_an_option_has_its_row_and_each_row_its_value():
    assert set(get_args(EstimatorName)) == advantages.ESTIMATORS.keys()
    assert set(get_args(LossTypeName)) == LOSS_TYPES.keys()
    assert {row.loss for row in LOSS_TYPES.values()} <= LOSSES.keys()


@pytest.mark.parametrize("baseline", advantages.ESTIMATORS)
@pytest.mark.parametrize("loss_type", LOSS_TYPES)
def test_each_loss_type_takes_its_settings_and_gives_a_gradient_with_each_estimator(loss_type, baseline):
    options, row = RunOptions(loss_type=loss_type, baseline=baseline), LOSS_TYPES[loss_type]
    (batch,) = plan_batches(random_groups([3, 4]), options, ranks=1)
    for sequence in batch:
        sequence.reference_logprobs = [-1.5] * sequence.length
    logprobs = torch.full([sum(sequence.length for sequence in batch)], -1.0, requires_grad=True)
    compute_loss(tokens_of(batch, logprobs), Loss(row.loss, row.settings(options)))[0].backward()
    assert 0 < logprobs.grad.norm() < torch.inf


def test_the_statistics_of_a_loss_become_metrics(tiny_model, monkeypatch):
    def halves(tokens, **_):
        return TokenLosses(
            -tokens.advantages * tokens.logprobs, {"half": torch.full_like(tokens.logprobs, 0.5)}
        )

    monkeypatch.setitem(LOSSES, "ppo", halves)
    result, _ = run_step(make_rank(tiny_model("llama")), random_groups([3]), RunOptions(num_iterations=2))
    assert result.metrics["half"] == 0.5


class ByPosition(advantages.GroupBaseline):
    missing = 0

    def advantages(self, groups):
        return [[list(range(self.missing, each.length)) for each in group.rollouts] for group in groups]


def test_an_estimator_can_give_each_token_its_own_advantage_and_must_miss_none(monkeypatch):
    monkeypatch.setitem(advantages.ESTIMATORS, "group", ByPosition)
    (batch,) = plan_batches(groups := random_groups([3]), RunOptions(), ranks=1)
    tokens = tokens_of(batch, torch.zeros(sum(sequence.length for sequence in batch)))
    assert tokens.advantages.tolist() == [n for rollout in groups[0].rollouts for n in range(rollout.length)]
    monkeypatch.setattr(ByPosition, "missing", 1)
    with pytest.raises(ValueError, match=r"the estimator gave \d+ advantages"):
        plan_batches(groups, RunOptions(), ranks=1)
