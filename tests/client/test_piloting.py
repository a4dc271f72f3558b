"""`arbor.train` rolls a collapse back, leaves a healthy run alone, and finds its own rate."""

import random

import pytest

import arbor
from arbor.client.training.health import Health, Scale, Tried
from tests import tiny

SMALL = {"group_size": 8, "groups_per_step": 4, "max_staleness": 0}
WORDS = ["yes", "no", "maybe", "never"]


@pytest.fixture(scope="module")
def server(light_server):
    return light_server


@pytest.fixture
def train(server, tmp_path):
    model = tiny.make_scripted_model(tmp_path, [WORDS])

    def train(**options):
        rows = [{"prompt": f"question {number}"} for number in range(30)]
        options = SMALL | {"reward": says_yes, "max_completion_length": 3, "name": tmp_path.name} | options
        result = arbor.train(model, rows[:20], validation=rows[20:], client=server.client, **options)
        return result, server.client.get_run(result.job_id).status()

    return train


def says_yes(completions, **_):
    return [each == "yes" for each in completions]


def test_a_collapse_is_rolled_back_and_the_lower_rate_outlasts_the_script(train, capsys):
    result, state = train(learning_rate=30, steps=14)
    collapses = [each for each in state.changes if each["cause"] == "collapse"]
    assert collapses[0]["restored_step"] == 0
    assert f"At step {collapses[0]['step']}, the policy collapsed" in result.summary
    assert collapses[0]["text"] in capsys.readouterr().err
    assert result.scores[14] >= 0.8
    _, later = train(learning_rate=30, steps=15)
    assert (later.options["learning_rate"], later.changes) == (state.options["learning_rate"], state.changes)


@pytest.mark.parametrize(("right", "wrong"), [(0, -1), (0.5, 0), (100, 0)])
def test_a_solved_task_is_no_collapse_on_any_scale(train, right, wrong):
    def reward(completions, **_):
        return [right if each == "yes" else wrong for each in completions]

    result, state = train(reward=reward, learning_rate=2e-3, steps=10)
    assert (state.changes, result.scores[10]) == ([], right)


def test_harder_tasks_are_no_collapse_and_a_broken_reward_costs_one_rollback_at_most(server, tmp_path):
    model, last_working_step = tiny.make_scripted_model(tmp_path, [WORDS]), 14

    def train(hard, steps):
        def reward(completions, prompts, trainer_state, **_):
            is_broken = trainer_state.global_step > last_working_step
            wanted = "nothing" if is_broken or prompts[0].startswith("hard") else "yes"
            return [each == wanted for each in completions]

        rows = [{"prompt": f"{'hard' if number < hard else 'easy'} {number}"} for number in range(20)]
        options = SMALL | {"name": "harder", "steps": steps, "max_replaced_groups": 0}
        result = arbor.train(model, rows, reward=reward, client=server.client, **options)
        return [each["cause"] for each in server.client.get_run(result.job_id).status().changes]

    assert train(hard=0, steps=7) == train(hard=20, steps=10) == []
    assert train(hard=0, steps=30) == ["collapse"]


def test_auto_goes_on_at_a_better_rate_in_the_same_run(train):
    # So large an epsilon damps AdamW's updates, which makes the default rate too low.
    options = {"learning_rate": "auto", "adam_epsilon": 0.2, "warmup_steps": 1, "max_replaced_groups": 0}
    result, state = train(steps=24, **options)
    (trial,) = state.changes
    assert (trial["cause"], trial["step"], trial["restored_step"]) == ("trial", 5, 0)
    assert state.options["learning_rate"] > state.default_learning_rate
    assert (state.option_sources["learning_rate"], state.step) == ("trial", 24)
    assert result.scores[24] >= 0.8
    assert train(steps=26, **options)[1].changes == [trial]


def test_auto_is_refused_for_full_weights(train):
    with pytest.raises(arbor.ArborError, match="tries rates as adapters"):
        train(learning_rate="auto", lora=False)


def first_rollback(skill_at, seed, steps=150, relative_rate=1):
    """Plays the pilot on tasks of very mixed difficulty. `skill_at` gives a step's odds of solving one."""
    chance, health, scale = random.Random(seed), Health(0), Scale(0, 0.9, relative_rate)
    ease = [chance.lognormvariate(0, 2.5) for _ in range(200)]

    def rewards(task, step):
        odds = ease[task] * skill_at(step)
        return [chance.random() < odds / (1 + odds) for _ in range(8)]

    for step in range(steps):
        for task in chance.sample(range(200), 4):
            health.note(Tried.of(step, task, rewards(task, step)))
        again = (rewards(each.task, step) for each in health.reference)
        if health.is_suspect(scale, may_advance=True) and health.diagnose(list(again), scale):
            return step, health.good_step
    return None


@pytest.mark.parametrize("relative_rate", [1, 3])
@pytest.mark.parametrize("skill_at", [lambda _: 0.05, lambda _: 1, lambda step: 0.1 * 1.05**step])
def test_a_noisy_run_that_is_well_is_not_rolled_back(skill_at, relative_rate):
    assert not any(first_rollback(skill_at, seed, relative_rate=relative_rate) for seed in range(40))


def test_a_late_collapse_goes_back_to_before_it_began():
    for seed in range(40):
        noticed, good_step = first_rollback(lambda step: 2 if step < 60 else 0.001, seed)
        assert 45 <= good_step < 60 <= noticed <= 70
