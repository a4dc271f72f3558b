"""Cutting a batch into shares and micro-batches, and laying each out with shared prefixes stored once."""

from collections import deque
from collections.abc import Iterable

import numpy as np

from arbor.modeling.blocks import Branch, Indices
from arbor.protocol.messages import TrainingSequence, Turn
from arbor.protocol.tokens import TOKEN_TYPE, Ints, common_prefix

_TURNS_COMPARED = 8


def input_tokens(turn: Turn) -> Ints:
    """All but the last token, which is predicted and never read."""
    return turn.tokens.array()[:-1]


def _sort_key(turn: Turn) -> list[bytes]:
    """Orders turns as their input tokens would, without a copy of those."""
    *chunks, last = turn.tokens.chunks()
    return [*chunks, rest] if (rest := last[: -TOKEN_TYPE.itemsize]) else chunks


class Tree:
    """Turns merged into a trie and laid out in one row, depth first."""

    def __init__(self, turns: Iterable[Turn]) -> None:
        turns = list(turns)
        self.tokens: list[int] = []
        self.branches: list[Branch] = []
        scored: dict[int, Indices] = {}
        previous, path = np.zeros(0, np.int32), np.arange(0)
        # In sorted order, no earlier turn shares more with a turn than the one just before it.
        for index in sorted(range(len(turns)), key=lambda index: _sort_key(turns[index])):
            shared = common_prefix(previous, row := input_tokens(turns[index]))
            previous, fresh = row, row[shared:].tolist()
            path = np.concatenate([path[:shared], len(self.tokens) + np.arange(len(fresh))])
            if fresh:
                self.tokens += fresh
                self.branches.append(Branch(path, len(fresh)))
            scored[index] = path[turns[index].prompt_length - 1 :]
        # For each completion token, in order, the place in the row that predicts it.
        self.scored = np.concatenate([scored[index] for index in range(len(turns))])


def micro_batches(
    sequences: list[TrainingSequence],
    budget: int,
    rank: int = 0,
    ranks: int = 1,
    shares_prefixes: bool = True,
) -> list[list[int]]:
    """Indices of the sequences that `rank` computes, in micro-batches of about `budget` computed tokens."""
    added_tokens = _added_to_a_tree if shares_prefixes else _added_as_rows
    # Sorted, the sequences that share the most are neighbours.
    order = sorted(
        range(len(sequences)), key=lambda index: [_sort_key(turn) for turn in sequences[index].turns]
    )
    neighbours = [None, *(sequences[index] for index in order)]
    costs = [added_tokens(sequences[index], before) for index, before in zip(order, neighbours, strict=False)]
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
            size = added_tokens(sequences[index], None)
            # A sequence is never split. One that fills the budget still takes in a few close
            # neighbours, or a long prompt would be computed again for each of its completions.
            room = max(budget - size, size // 4 if shares_prefixes else 0)
    return batches


def _added_as_rows(sequence: TrainingSequence, neighbour: TrainingSequence | None) -> int:
    return sum(turn.prompt_length + turn.completion_length - 1 for turn in sequence.turns)


def _added_to_a_tree(sequence: TrainingSequence, neighbour: TrainingSequence | None) -> int:
    """At most how many tokens the sequence adds to a tree that already holds its neighbour."""
    beside = neighbour.turns if neighbour else []
    # Comparing with every other turn would be quadratic, and these few share the most.
    added, earlier = 0, deque[Ints](maxlen=_TURNS_COMPARED)
    for index, turn in enumerate(sequence.turns):
        tokens = input_tokens(turn)
        known = [*map(input_tokens, beside[index : index + 1]), *earlier]
        added += len(tokens) - max((common_prefix(tokens, other) for other in known), default=0)
        earlier.append(tokens)
    return added
