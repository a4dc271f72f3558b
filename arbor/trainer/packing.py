"""Cutting a batch into shares and micro-batches, and laying each out with shared prefixes stored once."""

from collections.abc import Iterable

import numpy as np

from arbor.modeling.blocks import Branch, Indices, common_prefix
from arbor.protocol.messages import TrainingSequence, Turn

_TURNS_COMPARED = 8


def input_tokens(turn: Turn) -> list[int]:
    """All but the last token, which is predicted and never read."""
    return (turn.prompt + turn.completion)[:-1]


class Tree:
    """Turns merged into a trie and laid out in one row, depth first."""

    def __init__(self, turns: Iterable[Turn]) -> None:
        turns = list(turns)
        rows = [input_tokens(turn) for turn in turns]
        self.tokens: list[int] = []
        self.branches: list[Branch] = []
        scored: dict[int, Indices] = {}
        previous = path = np.arange(0)
        # In sorted order, no earlier turn shares more with a turn than the one just before it.
        for index in sorted(range(len(rows)), key=rows.__getitem__):
            shared = common_prefix(previous, previous := np.array(rows[index]))
            fresh = rows[index][shared:]
            path = np.concatenate([path[:shared], len(self.tokens) + np.arange(len(fresh))])
            if fresh:
                self.tokens += fresh
                self.branches.append(Branch(path, len(fresh)))
            scored[index] = path[len(turns[index].prompt) - 1 :]
        # For each completion token, in order, the place in the row that predicts it.
        self.scored = np.concatenate([scored[index] for index in range(len(turns))])


def micro_batches(
    sequences: list[TrainingSequence], budget: int, rank: int = 0, ranks: int = 1
) -> list[list[int]]:
    """Indices of the sequences that `rank` computes, in micro-batches of about `budget` distinct tokens."""
    # Sorted, the sequences that share the most are neighbours.
    order = sorted(
        range(len(sequences)), key=lambda index: [input_tokens(turn) for turn in sequences[index].turns]
    )
    neighbours = [None, *(sequences[index] for index in order)]
    costs = [
        _added_tokens(sequences[index], before) for index, before in zip(order, neighbours, strict=False)
    ]
    total = sum(costs)

    batches: list[list[int]] = []
    done = room = 0
    for index, cost in zip(order, costs, strict=True):
        owner = min(int((done + cost / 2) * ranks / total), ranks - 1)
        done += cost
        if owner != rank:
            continue
        if batches and cost <= room:
            batches[-1].append(index)
            room -= cost
        else:
            batches.append([index])
            size = _added_tokens(sequences[index], None)
            # A sequence is never split. One that fills the budget still takes in a few close
            # neighbours, or a long prompt would be computed again for each of its completions.
            room = max(budget - size, size // 4)
    return batches


def _added_tokens(sequence: TrainingSequence, neighbour: TrainingSequence | None) -> int:
    """At most how many tokens the sequence adds to a tree that already holds its neighbour."""
    beside = [np.array(input_tokens(turn)) for turn in neighbour.turns] if neighbour else []
    added, earlier = 0, list[np.ndarray]()
    for index, turn in enumerate(sequence.turns):
        tokens = np.array(input_tokens(turn))
        # Comparing with every other turn would be quadratic, and these few share the most.
        known = beside[index : index + 1] + earlier[-_TURNS_COMPARED:]
        added += len(tokens) - max((common_prefix(tokens, other) for other in known), default=0)
        earlier.append(tokens)
    return added
