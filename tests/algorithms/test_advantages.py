import pytest
import torch
import transformers
from hypothesis import given, settings, strategies as st

from arbor.algorithms.advantages import GroupBaseline
from arbor.algorithms.rewards import shaped_reward
from arbor.algorithms.rollouts import Group, Rollout, SampledTurn
from arbor.algorithms.schedules import learning_rate
from arbor.config.run import RunOptions
from arbor.protocol.messages import Turn


def rollout(reward, length=1, finish_reason="stop"):
    return Rollout([SampledTurn(Turn.of([1], [1] * length), finish_reason)], reward)


def groups(*rewards):
    return [Group([rollout(reward) for reward in group]) for group in rewards]


def advantages(groups, options):
    """Of rollouts of one token."""
    return [[only for (only,) in group] for group in GroupBaseline(options).advantages(groups)]


def why_no_signal(rollouts, options):
    return GroupBaseline(options).why_no_signal(rollouts)


def test_every_token_of_every_turn_gets_its_rollouts_advantage():
    two_turns = Rollout(rollout(0, length=2).samples + rollout(0, length=1).samples, reward=3)
    estimator = GroupBaseline(RunOptions(scale_rewards="none"))
    (advantages,) = estimator.advantages([Group([two_turns, rollout(1, length=2)])])
    assert [each.tolist() for each in advantages] == [[1, 1, 1], [-1, -1]]


# The groups are [1, 2, 6] (mean 3, sample variance 7) and [0, 1] (mean 0.5, variance 0.5).
# Together they have mean 2 and variance 22 / 4. Each root has 1e-4 added.
@pytest.mark.parametrize(
    ("scale_rewards", "expected"),
    [
        ("group", [[-0.755900, -0.377950, 1.133851], [-0.707007, 0.707007]]),
        (True, [[-0.755900, -0.377950, 1.133851], [-0.707007, 0.707007]]),
        ("batch", [[-0.852767, -0.426383, 1.279150], [-0.213192, 0.213192]]),
        ("none", [[-2, -1, 3], [-0.5, 0.5]]),
        (False, [[-2, -1, 3], [-0.5, 0.5]]),
    ],
)
def test_advantages_match_values_worked_by_hand(scale_rewards, expected):
    actual = advantages(groups([1, 2, 6], [0, 1]), RunOptions(scale_rewards=scale_rewards))
    assert actual == [pytest.approx(group, abs=1e-6) for group in expected]


def test_equal_rewards_give_exactly_zero():
    assert advantages(groups([0.1] * 7, [5.0]), RunOptions()) == [[0.0] * 7, [0.0]]


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.floats(-1e6, 1e6), min_size=2, max_size=30))
def test_scaled_advantages_are_centred_bounded_and_ordered_as_their_rewards(rewards):
    (values,) = advantages(groups(sorted(rewards)), RunOptions())
    assert sum(values) == pytest.approx(0, abs=1e-3)
    assert values == sorted(values)
    assert max(map(abs, values)) <= len(values) ** 0.5


@pytest.mark.parametrize(
    ("reward", "length", "expected"), [(2, 5, 2), (2, 10, 2), (2, 15, 1.5), (2, 30, 0), (-1, 15, -1)]
)
def test_positive_rewards_fade_between_the_soft_and_the_hard_length(reward, length, expected):
    options = RunOptions(soft_completion_penalty_length=10, max_completion_length=30)
    assert shaped_reward(rollout(reward, length), options) == expected


def test_a_group_without_signal_is_given_its_true_reason():
    options = RunOptions(
        mask_truncated_completions=True, soft_completion_penalty_length=2, max_completion_length=4
    )
    assert "group of one" in why_no_signal([rollout(1)], options)
    assert why_no_signal([rollout(1), rollout(1)], options) == "all rewards are equal"
    assert "length penalty" in why_no_signal([rollout(0), rollout(1, length=4)], options)
    assert "truncated" in why_no_signal([rollout(0, 1, "length"), rollout(1, 1, "length")], options)
    assert why_no_signal([rollout(1), rollout(1, length=3)], options) is None


@pytest.mark.parametrize("kind", ["constant", "constant_with_warmup", "linear", "cosine"])
def test_schedules_equal_those_of_transformers_and_stay_put_after_max_steps(kind):
    options = RunOptions(learning_rate=0.5, lr_scheduler_type=kind, warmup_steps=3, max_steps=10)
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=0.5)
    schedule = transformers.get_scheduler(kind, optimizer, num_warmup_steps=3, num_training_steps=10)
    for step in range(1, 12):
        assert learning_rate(step, options) == pytest.approx(schedule.get_last_lr()[0])
        optimizer.step()
        schedule.step()
    assert learning_rate(15, options) == learning_rate(11, options)
