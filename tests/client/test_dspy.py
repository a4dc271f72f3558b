"""Our own provider and optimizer on the current DSPy, and the examples."""

import itertools
import math
import subprocess
import sys
from pathlib import Path

import dspy
import pytest
from dspy.teleprompt.grpo import GRPO

from arbor import ArborError, ArborGRPO, ArborProvider
from tests import tiny
from tests.jobs import steps_of
from tests.servers import groups_of, ok, post_group

EXAMPLES = [dspy.Example(request=f"Trip {number}").with_inputs("request") for number in range(24)]
FAST = {"lora": True, "learning_rate": 1e-3}


@pytest.fixture(scope="module")
def server(light_server):
    return light_server


class TwoSteps(dspy.Module):
    def __init__(self):
        super().__init__()
        self.find = dspy.Predict("request -> label")
        self.judge = dspy.Predict("request, draft -> label")

    def forward(self, request):
        return self.judge(request=request, draft=self.find(request=request).label)


def is_positive(example, prediction, trace=None):
    return prediction.label == "positive"


@pytest.fixture(scope="module")
def model(server, dspy_model):
    run = server.client.start_run(dspy_model, lora=True, groups_per_step=1)
    post_group(run)
    yield dspy_model
    run.cancel()


@pytest.fixture
def program(server, model):
    # As arbor-ai's README has it, with two settings that DSPy cannot send.
    sampling = {"temperature": 1.0, "top_p": 1.0, "top_k": -1, "repetition_penalty": 1.0, "max_tokens": 8}
    program = TwoSteps()
    program.set_lm(
        dspy.LM(
            f"openai/arbor:{model}", provider=ArborProvider(), api_base=server.url, api_key="none", **sampling
        )
    )
    return program


def optimizer(metric=is_positive, **arguments):
    defaults = {"train_kwargs": FAST, "num_dspy_examples_per_grpo_step": 2, "num_rollouts_per_grpo_step": 8}
    return ArborGRPO(metric, **defaults | arguments)


def test_every_call_is_trained_exactly_with_one_step_a_round(server, program):
    lm = program.find.lm
    with pytest.warns(UserWarning, match="no effect"):
        optimizer(
            num_train_steps=2,
            # Two in three rollouts fail, and a step must have one that does not.
            num_rollouts_per_grpo_step=16,
            train_kwargs=FAST | {"gradient_accumulation_steps": 24 / 6, "fp16": True},
        ).compile(program, EXAMPLES)
    run = server.client.list_runs()[0]
    assert (run.state, run.step, run.groups["accepted"], lm.cache) == ("succeeded", 2, 4, True)
    assert lm.model == f"openai/arbor:{run.current_model}"
    steps = steps_of(server, run.job_id)
    # The totals hold the unparsable replies too, and no call was retried as JSON.
    assert any("nonsense" in str(call["outputs"]) for call in lm.history)
    assert not any("with a JSON object" in str(call["messages"]) for call in lm.history)
    for kind in ("prompt_tokens", "completion_tokens"):
        assert sum(step[kind] for step in steps) == sum(call["usage"][kind] for call in lm.history)
    assert all(step["logprob_gap"] < 1e-4 and step["items"] == 32 for step in steps)


def test_the_program_improves(program):
    grpo = optimizer(
        num_train_steps=8, num_dspy_examples_per_grpo_step=4, num_steps_for_val=4, checkpoint="improvements"
    )
    # Even once trained, one sampled answer in thirty is wrong, so a small set would now and then score low.
    trained = grpo.compile(program, EXAMPLES, valset=EXAMPLES * 2)
    assert list(grpo.validation_scores) == [0, 4, 8]
    assert grpo.validation_scores[0] < 0.6 < 0.8 < grpo.validation_scores[8]
    assert trained.find(request="Another trip", config={"temperature": 0}).label == "positive"


def test_the_returned_program_uses_the_best_checkpoint_not_the_last(server, program):
    def best_at_version_one(example, prediction, trace):
        return float(server.client.list_runs()[0].policy_version == 1) + 0.01 * is_positive(
            example, prediction
        )

    trained = optimizer(best_at_version_one, num_train_steps=3, num_steps_for_val=1).compile(
        program, EXAMPLES, valset=EXAMPLES
    )
    run = server.client.list_runs()[0]
    assert trained.judge.lm.model == f"openai/arbor:{run.checkpoints['model_checkpoint_best']}"
    assert (ok(server.chat(trained.judge.lm.model))["policy_version"], run.policy_version) == (1, 3)


@pytest.mark.parametrize("failure", [KeyboardInterrupt, ZeroDivisionError])
def test_the_run_ends_when_the_script_fails_or_is_interrupted(server, program, failure):
    def failing(example, prediction, trace):
        raise failure

    before = program.find.lm.dump_state()
    with pytest.raises(failure):
        optimizer(failing, num_train_steps=20).compile(program, EXAMPLES)
    assert server.client.list_runs()[0].state == "interrupted"
    assert program.find.lm.dump_state() == before


def test_direct_calls_are_trained_and_one_bad_example_does_not_end_the_run(server, program):
    lm = program.find.lm
    program.forward = lambda request: dspy.Prediction(text=str(lm(request, n=2)))
    # Scores of the sampled text could all be equal, and their group would be skipped too.
    scores = itertools.count()

    def metric(example, prediction, trace):
        return math.nan if example.request == "Trip 0" else next(scores)

    optimizer(metric, num_train_steps=3, num_dspy_examples_per_grpo_step=1).compile(program, EXAMPLES[:3])
    run = server.client.list_runs()[0]
    assert (run.groups["trained"], run.groups["skipped"]) == (2, 1)
    assert run.metrics["completion_tokens"] == 8 * 2 * 2


def test_mistakes_are_named_before_a_run_starts():
    with pytest.raises(ArborError, match="set_lm"):
        optimizer().compile(TwoSteps(), EXAMPLES)
    with pytest.raises(ArborError, match="num_rollouts_per_grpo_step"):
        optimizer(num_rollouts_per_grpo_step=1)


def test_the_provider_gives_dspys_own_grpo_one_step_a_round_with_no_repeats(server, model):
    lm = dspy.LM(
        f"openai/arbor:{model}", provider=ArborProvider(), api_base=server.url, api_key="none", max_tokens=8
    )
    program = dspy.Predict("request -> label")
    program.set_lm(lm)
    lm.launch()
    settings = {"num_train_steps": 3, "num_dspy_examples_per_grpo_step": 3, "num_rollouts_per_grpo_step": 4}
    GRPO(is_positive, train_kwargs=dict(FAST), exclude_demos=True, **settings).compile(program, EXAMPLES)
    run = server.client.list_runs()[0]
    assert [step["groups"] for step in steps_of(server, run.job_id)] == [3, 3, 3]
    assert (run.state, run.warnings) == ("succeeded", [])
    lm.kill()
    assert lm("Hello")


def test_bootstrap_finetune_trains_on_the_good_rollouts(server, tmp_path):
    replies = [f"[[ ## label ## ]]\n{label}\n\n[[ ## completed ## ]]\n" for label in ("positive", "negative")]
    model = tiny.make_scripted_model(tmp_path, [replies])
    lm = dspy.LM(
        f"openai/arbor:{model}", provider=ArborProvider(), api_base=server.url, api_key="none", cache=False
    )
    assert "lm.launch()" in str(lm.finetune([], None).result())
    program = dspy.Predict("request -> label")
    program.set_lm(lm)
    settings = FAST | {"n_epochs": 10}
    teaching = dspy.BootstrapFinetune(
        is_positive, train_kwargs=settings, adapter=dspy.ChatAdapter(), num_threads=8
    )
    with dspy.context(adapter=dspy.ChatAdapter()):
        tuned = teaching.compile(program, EXAMPLES)
    job = server.openai.fine_tuning.jobs.list().data[0]
    assert (tuned.lm.model, job.hyperparameters.n_epochs) == (f"openai/arbor:{job.id}", 10)
    first, *_, last = steps_of(server, job.id)
    assert last["loss"] < first["loss"] / 2
    with dspy.context(adapter=dspy.ChatAdapter()):
        assert tuned(request="New", config={"temperature": 0}).label == "positive"
    assert job.training_file not in [file.id for file in server.openai.files.list()]


@pytest.fixture(scope="module")
def json_model(server, tmp_path_factory):
    replies = ['{"label": "positive"}', '{"label": "negative"}', '{"city": "Rome"}']
    folder = tiny.make_scripted_model(tmp_path_factory.mktemp("json"), [replies])
    run = server.client.start_run(folder, lora=True)
    yield folder
    run.cancel()


@pytest.mark.parametrize("example", ["minimal", "dspy_classifier", "dspy_two_modules", "multi_turn"])
def test_the_examples_run(server, json_model, example):
    file = Path(__file__).parents[2] / "examples" / f"{example}.py"
    result = subprocess.run(
        [sys.executable, file, json_model, "2", server.url], capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stderr[-3000:]
    run = server.client.list_runs()[0]
    # The scripted model ignores its prompts, so it may by chance, and rightly, be said to repeat itself.
    warnings = [each for each in run.warnings if not each.startswith("the model gives the same reply")]
    assert (run.state, run.policy_version, warnings) == ("succeeded", 2, [])
    assert run.groups["trained"] > 0


def test_an_lms_production_temperature_does_not_end_exploration(server, program):
    program.find.lm.kwargs["temperature"] = 0.0
    optimizer(num_train_steps=1, num_rollouts_per_grpo_step=16).compile(program, EXAMPLES)
    for group in groups_of(server, server.client.list_runs()[0].job_id):
        assert len({item["calls"][0]["completion"] for item in group["items"]}) > 2


def test_a_metric_that_exits_fails_only_its_rollout(server, program):
    def metric(example, prediction, trace):
        return 1 if is_positive(example, prediction) else sys.exit()

    optimizer(metric, num_train_steps=1, num_rollouts_per_grpo_step=32).compile(program, EXAMPLES)
    run = server.client.list_runs()[0]
    rewards = {reward for group in groups_of(server, run.job_id) for reward in group["rewards"]}
    assert (run.state, rewards) == ("succeeded", {-1, 0, 1})
