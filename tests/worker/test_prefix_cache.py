"""Whatever comes and goes, no slot is lost, and none holds two things."""

import random

import numpy as np
import pytest

from arbor.worker.prefix_cache import CacheNode, PrefixCache

CAPACITY = 60


@pytest.mark.parametrize("seed", range(5))
def test_a_slot_always_holds_the_token_and_context_that_the_tree_says(seed):
    chance, contents, held = random.Random(seed), {}, []
    cache = PrefixCache(CAPACITY, lambda slots: [contents.pop(slot) for slot in slots.tolist()])
    roots, hits = [CacheNode(), CacheNode()], 0
    for _ in range(600):
        which, tokens = chance.randrange(2), np.array(chance.choices([1, 1, 1, 2], k=chance.randint(1, 20)))
        # A completion is computed without a look at the cache, so parts of it may be there already.
        node = cache.follow(roots[which], tokens[: chance.randint(0, len(tokens))])
        hits += node.depth
        if (missing := len(tokens) - node.depth) <= cache.available:
            slots = cache.allocate(missing)
            assert not contents.keys() & set(slots.tolist())
            contents.update(
                {slot: (which, *tokens[: node.depth + 1 + n]) for n, slot in enumerate(slots.tolist())}
            )
            node = cache.extend(node, tokens[node.depth :], slots)
        held.append((node, which, tokens[: node.depth]))
        while held and chance.random() < 0.5:
            cache.release(held.pop(chance.randrange(len(held)))[0])
        if chance.random() < 0.02:
            cache.forget(roots[which])

        for end, owner, own in held:
            assert [contents[slot] for slot in end.path()] == [
                (owner, *own[: n + 1]) for n in range(len(own))
            ]
        assert cache.available == CAPACITY - len({slot for end, *_ in held for slot in end.path()})
    assert hits > 600


def test_the_end_of_the_least_recently_used_goes_first():
    cache, root = PrefixCache(10, lambda _: None), CacheNode()
    old, recent = np.arange(5), np.arange(5, 10)
    for tokens in (recent, old):
        cache.release(cache.extend(root, tokens, cache.allocate(5)))
    cache.release(cache.follow(root, recent))
    cache.allocate(2)
    assert [cache.follow(root, tokens).depth for tokens in (old, recent)] == [3, 5]
