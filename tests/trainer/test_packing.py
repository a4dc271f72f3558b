from itertools import chain

import numpy as np
import torch
from hypothesis import given, settings, strategies as st

from arbor.modeling.attention import ScoreSettings, TreeAttention
from arbor.protocol.messages import Forward, TrainingSequence, Turn
from arbor.trainer.packing import Packer
from arbor.trainer.tree import Tree, input_tokens
from tests.training import NAME, make_rank

# So few different tokens that prefixes are often shared.
tokens = st.lists(st.integers(0, 2), min_size=1, max_size=8)
turns = st.builds(Turn.of, tokens, tokens)
sequences = st.lists(st.builds(TrainingSequence, st.lists(turns, min_size=1, max_size=3)), max_size=20)

repeatable = settings(derandomize=True, deadline=None, database=None)


@repeatable
@given(st.lists(turns, min_size=1, max_size=12))
def test_a_tree_holds_each_distinct_prefix_once_and_scores_the_right_ones(batch):
    tree = Tree(batch)
    contexts = [
        tuple(tree.tokens[slot] for slot in branch.path[: position + 1])
        for branch in tree.branches(np.arange(len(tree.tokens)))
        for position in branch.positions
    ]
    prefixes = [
        tuple(input_tokens(turn)[:end]) for turn in batch for end in range(1, len(input_tokens(turn)) + 1)
    ]
    assert sorted(contexts) == sorted(set(prefixes))
    assert [contexts[place] for place in np.concatenate(tree.predicting)] == [
        (*turn.prompt, *turn.completion[:done]) for turn in batch for done in range(len(turn.completion))
    ]


@repeatable
@given(st.lists(turns, min_size=1, max_size=12), st.none() | st.integers(1, 6))
def test_each_token_attends_to_exactly_its_ancestors_within_the_window(batch, window):
    tree = Tree(batch)
    size = len(tree.tokens)
    # With equal scores and one-hot values, the output shows which slots were seen.
    zeros, one_hot = torch.zeros(size, 1, size), torch.eye(size)[:, None]
    seen = TreeAttention(tree.branches(np.arange(len(tree.tokens))))(
        zeros, zeros, one_hot, ScoreSettings(1, window)
    )[:, 0]
    expected = [
        sorted(branch.path[: position + 1][-(window or size) :])
        for branch in tree.branches(np.arange(len(tree.tokens)))
        for position in branch.positions
    ]
    assert [np.flatnonzero(row).tolist() for row in seen.numpy()] == expected


@repeatable
@given(sequences, st.integers(1, 60), st.integers(1, 4))
def test_a_rank_computes_each_token_once_and_micro_batches_keep_to_their_budget(batch, budget, ranks):
    def size(indices):
        return len(Tree([turn for index in indices for turn in batch[index].turns]).tokens)

    packings = [Packer(batch).pack(budget, rank, ranks) for rank in range(ranks)]
    cuts = [cut for packing in packings for cut in packing.micro_batches]
    assert sorted(index for cut in cuts for index in cut) == list(range(len(batch)))
    for cut in cuts:
        assert size(cut) <= max(budget, size(cut[:1]) + budget // 2)
    for packing in packings:
        slots = [slot for piece in packing.pieces.values() for slot in piece]
        assert len(slots) == len(set(slots)) == size(chain(*packing.micro_batches))


@repeatable
@given(sequences, st.integers(1, 60))
def test_a_piece_is_held_for_as_long_as_any_that_goes_on_from_it(batch, budget):
    packer = Packer(batch)
    spans = {slot: span for span, piece in packer.pack(budget).pieces.items() for slot in piece}
    assert all(
        spans[parent].covers(spans[slot]) for slot, parent in enumerate(packer.tree.parents) if parent >= 0
    )


def test_completions_of_a_prompt_longer_than_the_budget_are_still_computed_together():
    batch = [TrainingSequence([Turn.of([1] * 1000, [index, 0, 0])]) for index in range(8)]
    assert len(Packer(batch).pack(500).micro_batches) == 1


def test_short_prompts_that_micro_batches_share_are_computed_in_one_pass():
    batch = [TrainingSequence([Turn.of([group] * 10, [own] * 100)]) for group in range(4) for own in range(8)]
    shared = [slots for span, slots in Packer(batch).pack(550).pieces.items() if span.first < span.last]
    assert list(map(len, shared)) == [40]


def test_a_model_that_takes_plain_rows_is_budgeted_by_them(tiny_model):
    rank, rows = make_rank(tiny_model("gpt_neo"), budget=500), []
    model = rank.policies[NAME].current()
    model.module.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: rows.append(inputs[0].numel())
    )
    run, held = model.run, []
    model.run = lambda compute: (rows.clear(), run(compute), held.append(sum(rows)))[1]
    rank.perform(Forward(NAME), [TrainingSequence([Turn.of([1] * 200, [own, 0, 0])]) for own in range(7)])
    assert held == [404, 404, 404, 202]
