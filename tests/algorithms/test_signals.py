"""Rewards for turns, posted advantages and the running baseline, against values worked by hand."""

import pytest

from arbor.algorithms.advantages import estimator_for
from arbor.algorithms.rollouts import Group, Hint, Rollout, SampledTurn
from arbor.config.run import RunOptions
from arbor.protocol.messages import Turn


def rollout(reward=None, turn_rewards=None, turns=1, length=1, **more):
    samples = [SampledTurn(Turn.of([1], [1] * length), "stop")] * len(turn_rewards or range(turns))
    return Rollout(samples, reward, turn_rewards=turn_rewards, **more)


def advantages(*groups, **options):
    """Of the first group."""
    estimator = estimator_for(RunOptions(**{"scale_rewards": "none"} | options))
    return [
        pytest.approx(each.tolist(), abs=1e-6) for each in estimator.advantages(list(map(Group, groups)))[0]
    ]


def why_no_signal(*rollouts, **options):
    return estimator_for(RunOptions(**options)).why_no_signal(list(rollouts))


@pytest.mark.parametrize(
    ("discount", "expected"),
    [
        (0, [[0.5, -0.5, 1], [-0.5, 0.5, -1]]),
        # The returns are [1.5, 1, 2] and [0.5, 1, 0].
        (0.5, [[0.5, 0, 1], [-0.5, 0, -1]]),
        # And here [3, 2, 2] and [1, 1, 0].
        (1, [[1, 0.5, 1], [-1, -0.5, -1]]),
    ],
)
def test_a_turn_has_its_discounted_return_less_the_mean_at_its_place(discount, expected):
    assert advantages([rollout(None, [1, 0, 2]), rollout(None, [0, 1, 0])], discount=discount) == expected


def test_the_rollouts_own_reward_reaches_every_turn_undiscounted_and_every_token_has_its_turns():
    group = [rollout(4, [1, 0], length=2), rollout(0, turns=2)]
    assert advantages(group, discount=0) == [[2.5, 2.5, 2, 2], [-2.5, -2]]


def test_a_turn_that_no_other_rollout_reached_is_compared_with_all_turns():
    # The first place has the mean 0.5, the second is the mean of 0 and 4, and all six have the mean 2.
    group = [rollout(None, [1.5]), rollout(None, [0, 0]), rollout(None, [0, 4, 6.5])]
    assert advantages(group, discount=0) == [[1], [-0.5, -2], [-0.5, 2, 4.5]]
    # The last two returns are -3 and -2, and two turns of the mean reward, -1.5, would give -2.25 and -1.5.
    group = [rollout(None, [0]), rollout(None, [-2, -2, -2])]
    assert advantages(group, discount=0.5) == [[1.75], [-1.75, -0.75, -0.5]]


@pytest.mark.parametrize("reward", [-1, 0.1])
def test_the_end_of_a_long_rollout_earns_nothing_for_being_the_end(reward):
    short, long = rollout(None, [reward] * 2), rollout(None, [reward] * 5)
    assert estimator_for(RunOptions()).turn_advantages([Group([short, long])])[0][1][2:].tolist() == [0] * 3


def test_turns_are_scaled_by_one_spread_even_where_the_sums_are_equal():
    group, other = [rollout(None, [3, 0]), rollout(None, [1, 2])], [rollout(None, [2, 1])] * 2
    # Centred, each rollout has the mean square 1. Their sum is divided by 1, or in the whole step by 3.
    assert advantages(group, discount=0, scale_rewards="group")[0] == [0.707057, -0.707057]
    assert advantages(group, other, discount=0, scale_rewards="batch")[0] == [1.224595, -1.224595]
    assert why_no_signal(*group) is None
    assert why_no_signal(*other) == why_no_signal(*[rollout(None, [0.1, 0.7])] * 7) == "all rewards are equal"


def test_the_length_penalty_fades_a_turns_reward_by_its_own_length():
    long, short = rollout(None, [1], length=3), rollout(None, [1])
    both = Rollout(long.samples + short.samples, None, turn_rewards=[1, 1])
    limits = {"soft_completion_penalty_length": 2, "max_completion_length": 4}
    assert advantages([both, rollout(None, [0, 0])], discount=0, **limits)[0] == [0.25] * 3 + [0.5]


@pytest.mark.parametrize("baseline", ["group", "running"])
def test_a_posted_advantage_is_used_as_it_is(baseline):
    group = [rollout(9, turns=2, turn_advantages=[7, -1]), rollout(turn_advantages=[0.25])]
    assert advantages(group, baseline=baseline, scale_rewards="group") == [[7, -1], [0.25]]
    assert why_no_signal(group[1], baseline=baseline) is None
    assert why_no_signal(rollout(9, turn_advantages=[0]), baseline=baseline) == "all advantages are zero"


def test_a_rollout_without_a_reward_is_in_no_baseline():
    assert advantages([rollout(), rollout(3), rollout(1)], teacher="t") == [[0], [1], [-1]]


def test_a_teacher_or_a_hint_gives_a_signal_where_rewards_give_none():
    hinted = rollout(0, hint=Hint("text", []))
    assert why_no_signal(rollout(), teacher="t") is why_no_signal(hinted, rollout(0)) is None
    assert why_no_signal(hinted, rollout(0), teacher_weight=0) == "all rewards are equal"


def test_the_running_baseline_is_the_mean_so_far_and_then_a_moving_one():
    estimator, state, found = estimator_for(RunOptions(baseline="running")), {}, []
    for reward in [1, 0, 2, 1, *[0.8] * 15, 2.8, 0]:
        group = Group([rollout(reward)], estimator_state=state)
        assert estimator.why_no_signal(group.rollouts) is None
        found += estimator.advantages([group])[0][0].tolist()
        state = estimator.state_after(state, group.rollouts)
    # It begins with one reward of 0, so the means are 0, 1/2, 1/3, 3/4 and 4/5. The 21st reward counts 5%.
    assert found == pytest.approx([1, -0.5, 5 / 3, 0.25, *[0] * 15, 2, -0.9])
