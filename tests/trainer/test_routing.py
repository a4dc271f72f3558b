"""A mixture's load-balancing term, against transformers' own over plain padded rows."""

import pytest
import torch

from arbor.config.run import RunOptions
from tests import tiny
from tests.training import make_rank, random_groups, relative_error, run_step

WEIGHT = 0.5


def by_transformers(folder, weights, groups):
    model = tiny.load(folder)
    model.load_state_dict(weights)
    rows = [torch.tensor(each.samples[0].turn.tokens.array()) for group in groups for each in group.rollouts]
    tokens, mask = (
        torch.nn.utils.rnn.pad_sequence(parts, batch_first=True).long()
        for parts in (rows, list(map(torch.ones_like, rows)))
    )
    term = model(input_ids=tokens, attention_mask=mask, output_router_logits=True).aux_loss
    (WEIGHT * term).backward()
    return term.item(), {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


@pytest.mark.parametrize("takes_trees", [True, False], ids=["trees", "rows"])
@pytest.mark.parametrize(("budget", "checkpointing"), [(2048, False), (30, False), (30, True)])
def test_the_term_and_its_gradient_do_not_depend_on_trees_or_micro_batches(
    tiny_model, monkeypatch, takes_trees, budget, checkpointing
):
    def step(weight):
        rank = make_rank(folder, budget=budget, checkpointing=checkpointing)
        result, ((weights, gradient),) = run_step(rank, groups, RunOptions(router_aux_loss_coef=weight))
        return result.metrics, weights, gradient

    if not takes_trees:
        monkeypatch.setattr("arbor.modeling.model.switch_to_trees", lambda *_: (False, False))
    folder, groups = tiny_model("qwen2_moe"), random_groups([3, 4])
    (metrics, weights, gradient), (plain_metrics, _, plain_gradient) = step(WEIGHT), step(0)
    term, expected = by_transformers(folder, weights, groups)
    assert metrics["aux_loss"] == pytest.approx(term, rel=1e-5)
    assert metrics["loss"] == pytest.approx(plain_metrics["loss"] + WEIGHT * term, rel=1e-5)
    assert relative_error({name: gradient[name] - plain_gradient[name] for name in expected}, expected) < 1e-3
