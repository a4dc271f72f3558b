"""In fp32, our gradients are those of TRL's GRPOTrainer.compute_loss."""

import copy

import datasets
import peft
import pytest
import torch
import trl
from msgspec.structs import replace

from arbor.algorithms.advantages import estimator_for
from arbor.algorithms.rollouts import Group, Rollout
from arbor.config.run import RunOptions
from arbor.protocol.messages import Load, Lora, Save
from arbor.protocol.tokens import floats
from scripts.bench.trl_side import checkpointing_option
from tests import tiny
from tests.training import NAME, make_rank, random_groups, relative_error, run_step, weights

LOSS_TYPES = ["grpo", "dapo", "dr_grpo", "bnpo", "cispo"]


class Oracle:
    def __init__(self, model, scratch, settings):
        self.model, self.reference = model, copy.deepcopy(model)
        self.trainer = trl.GRPOTrainer(
            self.model,
            reward_funcs=lambda completions, **_: [0.0] * len(completions),
            args=trl.GRPOConfig(
                str(scratch),
                use_cpu=True,
                bf16=False,
                report_to="none",
                **{checkpointing_option(): False} | settings,
            ),
            train_dataset=datasets.Dataset.from_dict({"prompt": ["unused"] * 8}),
            processing_class=tiny.make_tokenizer(),
        )
        self.trainer.current_gradient_accumulation_steps = 1
        self.parameters = {
            name.replace(".default.", "."): parameter
            for name, parameter in self.model.named_parameters()
            if parameter.requires_grad
        }

    def set_weights(self, weights):
        for name, parameter in self.parameters.items():
            parameter.data.copy_(weights[name])

    def inputs(self, groups, options):
        """What TRL's generation phase would hand over, with the present weights as the old policy."""
        samples = [rollout.samples[0] for group in groups for rollout in group.rollouts]

        def padded(rows, side="right"):
            return torch.nn.utils.rnn.pad_sequence(
                [torch.as_tensor(row) for row in rows], True, padding_side=side
            )

        @torch.no_grad()
        def scored_by(model):
            return padded(
                tiny.logprobs(model, s.turn.prompt, s.turn.completion, s.turn.temperature) for s in samples
            )

        masked = [options.mask_truncated_completions and s.finish_reason == "length" for s in samples]
        mask = padded(
            [int(not hide)] * len(s.turn.completion) for s, hide in zip(samples, masked, strict=True)
        )
        return {
            "prompt_ids": padded((s.turn.prompt.tolist() for s in samples), "left"),
            "prompt_mask": padded(([1] * len(s.turn.prompt) for s in samples), "left"),
            "completion_ids": padded(s.turn.completion.tolist() for s in samples),
            "completion_mask": mask,
            "advantages": torch.tensor(
                [a[0] for group in estimator_for(options).advantages(groups) for a in group]
            ),
            "num_items_in_batch": mask.sum(),
            "old_per_token_logps": scored_by(self.model),
            "ref_per_token_logps": scored_by(self.reference),
            "sampling_per_token_logps": padded(
                [torch.nan] * len(s.turn.completion) if s.logprobs is None else s.logprobs for s in samples
            ),
        }

    def loss_and_gradient(self, inputs):
        self.model.train().zero_grad()
        loss = self.trainer.compute_loss(self.model, inputs)
        loss.backward()
        return loss.item(), {name: parameter.grad for name, parameter in self.parameters.items()}


def compare(folder, scratch, groups, lora=None, prepare=lambda trainer: None, **settings):
    """Check two iterations: one on policy, and one far enough off it for clipping to matter."""
    options = RunOptions.parse(settings | {"num_iterations": 2, "learning_rate": 1e-2 if lora else 2e-3})
    outcome, updates = run_step(make_rank(folder, lora), groups, options)
    model = tiny.load(folder)
    if lora:
        config = peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules="all-linear")
        model = peft.get_peft_model(model, config)
    oracle = Oracle(model, scratch, settings)
    prepare(oracle.trainer)
    oracle.set_weights(updates[0][0])
    inputs = oracle.inputs(groups, options)

    losses = []
    assert len(updates) == 2
    for before, gradient in updates:
        oracle.set_weights(before)
        loss, expected = oracle.loss_and_gradient(inputs)
        assert relative_error(gradient, expected) < 1e-4
        losses.append(loss)
    assert 0 < outcome.metrics["clip_fraction"] < 0.5
    assert outcome.metrics["loss"] == pytest.approx(sum(losses) / 2, rel=1e-3, abs=1e-6)
    return outcome, oracle.trainer._metrics["train"]


@pytest.mark.parametrize("lora", [None, Lora(4, 8)], ids=["full", "lora"])
@pytest.mark.parametrize("beta", [0, 0.1])
@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize("loss_type", LOSS_TYPES)
def test_gradient_equals_trls(tiny_model, tmp_path, loss_type, level, beta, lora):
    outcome, logged = compare(
        tiny_model("llama"),
        tmp_path,
        random_groups([2, 3, 7]),
        lora,
        loss_type=loss_type,
        importance_sampling_level=level,
        beta=beta,
        epsilon=0.3,
        epsilon_high=1.5 if loss_type == "cispo" else 0.6,
    )
    for name in ["entropy", "kl"] if beta else ["entropy"]:
        assert outcome.metrics[name] == pytest.approx(sum(logged[name]) / 2, rel=1e-3)


def test_an_adapter_that_training_began_from_is_the_reference_as_in_trl(tiny_model, tmp_path):
    folder, groups, options = tiny_model("llama"), random_groups([4]), RunOptions(learning_rate=1e-2, beta=1)
    begun, resumed = make_rank(folder, Lora(4, 8)), make_rank(folder, Lora(4, 8))
    start, later = tmp_path / "start", tmp_path / "later"
    for each in (start, later):
        each.mkdir()
    run_step(begun, random_groups([4], seed=1), options)
    begun.perform(Save(NAME, str(start), optimizer=False), [])
    begun.perform(Load(NAME, str(start)), [])
    run_step(begun, random_groups([4], seed=2), options)
    begun.perform(Save(NAME, str(later)), [])
    resumed.perform(Load(NAME, str(later)), [])

    model = peft.PeftModel.from_pretrained(tiny.load(folder), start, is_trainable=True)
    oracle = Oracle(model, tmp_path, {"beta": 1})
    oracle.set_weights(weights(begun))
    _, expected = oracle.loss_and_gradient(oracle.inputs(groups, options))
    for rank in (begun, resumed):
        _, ((_, gradient),) = run_step(rank, groups, options)
        assert relative_error(gradient, expected) < 1e-4


@pytest.mark.parametrize("loss_type", LOSS_TYPES)
def test_masking_temperature_and_skipped_groups_match_trl(tiny_model, tmp_path, loss_type):
    first, *others = random_groups([3, 4, 5], temperature=0.7)
    no_signal = Group([replace(rollout, reward=0.1) for rollout in first.rollouts], skipped="equal rewards")
    compare(
        tiny_model("qwen3"),
        tmp_path,
        [no_signal, *others],
        loss_type=loss_type,
        epsilon_high=1.5 if loss_type == "cispo" else None,
        mask_truncated_completions=True,
        max_completion_length=20,
        temperature=0.7,
    )


def test_sampler_correction_is_trls_token_truncate(tiny_model, tmp_path):
    def with_sampler_logprobs(rollout):
        (sample,) = rollout.samples
        logprobs = floats([-5.0 - (token % 30) / 10 for token in sample.turn.completion])
        return Rollout([replace(sample, logprobs=logprobs)], rollout.reward)

    def correct(trainer):
        trainer.use_vllm = trainer.vllm_importance_sampling_correction = True
        trainer.vllm_importance_sampling_mode = "token_truncate"

    groups = [Group(list(map(with_sampler_logprobs, group.rollouts))) for group in random_groups([4, 4])]
    outcome, logged = compare(tiny_model("llama"), tmp_path, groups, prepare=correct, beta=0.1)
    assert 0 < logged["sampling/frac_modified_importance_sampling_ratio"][0] < 1
    assert outcome.metrics["logprob_gap"] == pytest.approx(
        logged["sampling/sampling_logp_difference/mean"][0], 1e-4
    )
