import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from arbor.modeling.attention import TreeAttention
from arbor.protocol.messages import Forward, TrainingSequence, Turn
from arbor.trainer.packing import Tree, input_tokens, micro_batches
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
        for branch in tree.branches
        for position in branch.positions
    ]
    prefixes = [
        tuple(input_tokens(turn)[:end]) for turn in batch for end in range(1, len(input_tokens(turn)) + 1)
    ]
    assert sorted(contexts) == sorted(set(prefixes))
    assert [contexts[place] for place in tree.scored] == [
        (*turn.prompt, *turn.completion[:done]) for turn in batch for done in range(len(turn.completion))
    ]


@repeatable
@given(st.lists(turns, min_size=1, max_size=12), st.none() | st.integers(1, 6))
def test_each_token_attends_to_exactly_its_ancestors_within_the_window(batch, window):
    tree = Tree(batch)
    size = len(tree.tokens)
    # With equal scores and one-hot values, the output shows which slots were seen.
    zeros, one_hot = torch.zeros(size, 1, size), torch.eye(size)[:, None]
    seen = TreeAttention(tree.branches)(zeros, zeros, one_hot, None, window)[:, 0]
    expected = [
        sorted(branch.path[: position + 1][-(window or size) :])
        for branch in tree.branches
        for position in branch.positions
    ]
    assert [np.flatnonzero(row).tolist() for row in seen.numpy()] == expected


@repeatable
@given(sequences, st.integers(1, 60), st.integers(1, 4))
def test_every_sequence_is_computed_once_and_micro_batches_keep_to_their_budget(batch, budget, ranks):
    cuts = [cut for rank in range(ranks) for cut in micro_batches(batch, budget, rank, ranks)]
    assert sorted(index for cut in cuts for index in cut) == list(range(len(batch)))
    for cut in cuts:
        first = len(Tree(batch[cut[0]].turns).tokens)
        assert len(Tree(turn for index in cut for turn in batch[index].turns).tokens) <= max(
            budget, 1.25 * first
        )


def test_a_prompt_longer_than_the_budget_is_still_shared():
    batch = [TrainingSequence([Turn.of([1] * 1000, [index, 0, 0])]) for index in range(8)]
    assert len(micro_batches(batch, budget=500)) == 1


def test_a_model_that_takes_plain_rows_is_budgeted_by_them(tiny_model):
    rank, rows = make_rank(tiny_model("lfm2"), budget=500), []
    model = rank.policies[NAME].current()
    model.module.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: rows.append(inputs[0].numel())
    )
    run, held = model.run, []
    model.run = lambda compute: (rows.clear(), run(compute), held.append(sum(rows)))[1]
    rank.perform(Forward(NAME), [TrainingSequence([Turn.of([1] * 200, [own, 0, 0])]) for own in range(7)])
    assert held == [404, 404, 404, 202]
