import pytest
import torch
from msgspec.structs import replace
from peft import PeftModel

from arbor.algorithms.rollouts import Group
from arbor.config.run import RunOptions
from arbor.protocol.messages import Lora, Publish
from arbor.protocol.tokens import floats
from tests import tiny
from tests.training import NAME, make_rank, random_groups, relative_error, run_step


@pytest.mark.parametrize("lora", [Lora(4, 8), None], ids=["adapter", "full"])
def test_a_bad_rollout_fades_with_its_probability_and_a_good_one_never(tiny_model, tmp_path, lora):
    rank, start = make_rank(base := tiny_model("llama"), lora, budget=40), tiny.load(base)
    rank.perform(Publish(NAME, str(tmp_path)), [])
    policy = (
        PeftModel.from_pretrained(tiny.load(base), tmp_path, is_trainable=True)
        if lora
        else tiny.load(tmp_path)
    )
    rollouts, losses, bad_weights = [], [], []
    for place, rollout in enumerate(random_groups([30])[0].rollouts):
        (sample,), advantage, was_sampled = rollout.samples, [-1.0, -0.5, 2.0][place % 3], place % 2
        now, source = (
            tiny.logprobs(model, sample.turn.prompt, sample.turn.completion) for model in (policy, start)
        )
        source = source.detach() + 0.1 * was_sampled
        sample = replace(sample, logprobs=floats(source.tolist()) if was_sampled else None)
        rollouts.append(replace(rollout, samples=[sample], turn_advantages=[advantage]))
        ratio = min(1, float((now.detach() - source).sum().exp()))
        bad_weights += [ratio] if advantage < 0 and not was_sampled else []
        losses.append(-advantage * (ratio if advantage < 0 else 1) * now)
    torch.cat(losses).mean().backward()
    trained = {name: each for name, each in policy.named_parameters() if each.requires_grad}
    _, [(_, gradient)] = run_step(rank, [Group(rollouts)], RunOptions(off_policy=True))
    assert min(bad_weights) < 0.99
    assert (
        relative_error(gradient, {name.replace(".default", ""): each.grad for name, each in trained.items()})
        < 1e-4
    )
