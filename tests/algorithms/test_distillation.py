"""The distillation gradient, against plain transformers and PEFT."""

import pytest
import torch
from msgspec.structs import replace
from peft import PeftModel

from arbor.algorithms.rollouts import Group, Hint
from arbor.config.run import RunOptions
from arbor.protocol.messages import Lora, Publish, TeacherFolders, Turn
from tests import tiny
from tests.training import NAME, make_rank, random_groups, relative_error, run_step

HINT = [7, 8, 9]


def hinted(rollout):
    turn = rollout.samples[0].turn
    return replace(
        rollout, hint=Hint("", [Turn.of([*turn.prompt, *HINT], turn.completion, turn.temperature)])
    )


def plain_gradient(student, teacher, rollouts, advantages, weight, taught):
    """Also the mean of the student's logprob less the teacher's."""
    losses, divergences = [], []
    for rollout, advantage in zip(rollouts, advantages, strict=True):
        turn = rollout.samples[0].turn
        logprobs = tiny.logprobs(student, turn.prompt, turn.completion, turn.temperature)
        if taught(rollout):
            prompt = [*turn.prompt, *(HINT if rollout.hint else [])]
            divergences.append(
                (logprobs - tiny.logprobs(teacher, prompt, turn.completion, turn.temperature)).detach()
            )
            advantage = advantage - weight * divergences[-1]
        losses.append(-advantage * logprobs)
    torch.cat(losses).mean().backward()
    trained = {name: each for name, each in student.named_parameters() if each.requires_grad}
    gradient = {name.replace(".default", ""): each.grad for name, each in trained.items()}
    return gradient, float(torch.cat(divergences).mean())


@pytest.mark.parametrize("lora", [Lora(4, 8), None], ids=["adapter", "full"])
@pytest.mark.parametrize("with_rewards", [False, True])
@pytest.mark.parametrize("kind", ["adapter", "other model", "adapter of a row model", "base", "hint"])
def test_the_gradient_equals_that_of_plain_transformers(tiny_model, tmp_path, kind, with_rewards, lora):
    base = tiny_model("llama")
    model = {"other model": tiny_model("qwen3"), "adapter of a row model": tiny_model("gpt_neo")}.get(kind)
    adapter = tmp_path / "teacher" if "adapter" in kind else None
    teacher = tiny.make_adapter(adapter, model or base) if adapter else tiny.load(model or base)
    folders = None if kind == "hint" else TeacherFolders(model and str(model), adapter and str(adapter))
    rank = make_rank(base, lora, budget=40, teacher=folders)
    rank.perform(Publish(NAME, str(tmp_path)), [])
    student = (
        PeftModel.from_pretrained(tiny.load(base), tmp_path, is_trainable=True)
        if lora
        else tiny.load(tmp_path)
    )

    (group,) = random_groups([5], temperature=0.7)
    rollouts = [hinted(each) if place % 2 else each for place, each in enumerate(group.rollouts)]
    rewards = torch.tensor([each.reward for each in rollouts]) * with_rewards
    rollouts = [replace(each, reward=each.reward if with_rewards else None) for each in rollouts]
    options = RunOptions(teacher=folders and "teacher", teacher_weight=0.6, scale_rewards="none")
    result, [(_, gradient)] = run_step(rank, [Group(rollouts)], options)

    advantages = rewards - rewards.mean()
    expected, divergence = plain_gradient(
        student, teacher, rollouts, advantages, 0.6, lambda each: folders or each.hint
    )
    assert relative_error(gradient, expected) < 1e-4
    assert result.metrics["teacher_kl"] == pytest.approx(divergence, abs=1e-4)
    assert ("reward" in result.metrics) == with_rewards


def test_a_teacher_that_is_an_adapter_of_the_same_base_has_no_model_of_its_own(tiny_model, tmp_path):
    tiny.make_adapter(tmp_path, base := tiny_model("llama"))
    policy = make_rank(base, Lora(4, 8), teacher=TeacherFolders(None, str(tmp_path))).policies[NAME]
    assert policy.model_of("teacher") is policy.model_of("policy")
