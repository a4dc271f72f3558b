"""The prefix cache: radix trees that map each token, in its context, to a slot of the key-value cache."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from arbor.modeling.blocks import Indices
from arbor.protocol.tokens import common_prefix


@dataclass(eq=False)
class CacheNode:
    """A node of the KV cache's radix tree: a run of tokens and their cache indices. A root has none."""

    parent: "CacheNode | None" = None
    tokens: Indices = field(default_factory=lambda: np.arange(0))
    slots: Indices = field(default_factory=lambda: np.arange(0))
    # The number of tokens from the root to the end of this node.
    depth: int = 0
    users: int = 0
    # The nodes that continue this one, keyed by their first tokens.
    children: dict[int, "CacheNode"] = field(default_factory=dict)

    def lineage(self) -> Iterator["CacheNode"]:
        """This node and its ancestors, from the leaf up, without the root."""
        node = self
        while node.parent:
            yield node
            node = node.parent

    def path(self) -> Indices:
        return np.concatenate([np.arange(0), *reversed([node.slots for node in self.lineage()])])


class PrefixCache:
    """Allocates the KV cache's entries. Tokens that no sequence uses stay cached until room is needed."""

    def __init__(self, capacity: int, on_free: Callable[[Indices], None]) -> None:
        self._on_free = on_free
        # A stack of the free slots, which gives the lowest first.
        self._free, self._free_count = np.arange(capacity)[::-1].copy(), capacity
        # Evictable nodes, least recently used first. Children come before parents, so the first is a leaf.
        self._unused: OrderedDict[CacheNode, None] = OrderedDict()
        self._unused_count = 0

    @property
    def available(self) -> int:
        return self._free_count + self._unused_count

    def allocate(self, count: int) -> Indices:
        """Take `count` KV cache entries, evicting if needed. The caller owns them until `extend`."""
        while self._free_count < count:
            self._evict(next(iter(self._unused)), count - self._free_count)
        self._free_count -= count
        return self._free[self._free_count : self._free_count + count][::-1].copy()

    def follow(self, node: CacheNode, tokens: Indices) -> CacheNode:
        """Match `tokens` against the cache from `node` on, and pin the match. Returns its last node."""
        while len(tokens) and (child := node.children.get(tokens[0])):
            shared = common_prefix(child.tokens, tokens)
            if not child.users:
                self._unused_count -= shared
            node = child if shared == len(child.tokens) else _split(child, shared)
            tokens = tokens[shared:]
            node.users += 1
            self._unused.pop(node, None)
        return node

    def extend(self, node: CacheNode, tokens: Indices, slots: Indices) -> CacheNode:
        """Insert and pin tokens after `node`. For tokens already cached, the given entries are freed."""
        end = self.follow(node, tokens)
        known = end.depth - node.depth
        self._give_back(slots[:known])
        if known == len(tokens):
            return end
        leaf = CacheNode(end, tokens[known:].copy(), slots[known:].copy(), node.depth + len(tokens), users=1)
        end.children[int(tokens[known])] = leaf
        return leaf

    def release(self, end: CacheNode) -> None:
        """Unpin the cached tokens from the root to `end`, so that they can be evicted once unused."""
        for node in end.lineage():
            node.users -= 1
            if not node.users:
                self._unused[node] = None
                self._unused_count += len(node.slots)

    def forget(self, root: CacheNode) -> None:
        """Evict all cached tokens under `root`, except those that a running sequence uses."""
        nodes = [root]
        for node in nodes:
            nodes.extend(node.children.values())
        for node in nodes:
            if node in self._unused:
                self._evict(node, len(node.slots))

    def _evict(self, node: CacheNode, most: int) -> None:
        """Evict up to `most` tokens from a node's end, since its beginning is likelier to be reused."""
        assert node.parent
        kept = max(0, len(node.slots) - most)
        evicted = node.slots[kept:]
        self._give_back(evicted)
        self._unused_count -= len(evicted)
        if kept:
            node.tokens, node.slots = node.tokens[:kept], node.slots[:kept]
            node.depth -= len(evicted)
        else:
            del self._unused[node], node.parent.children[node.tokens[0]]

    def _give_back(self, slots: Indices) -> None:
        self._free[self._free_count : self._free_count + len(slots)] = slots[::-1]
        self._free_count += len(slots)
        self._on_free(slots)


def _split(node: CacheNode, at: int) -> CacheNode:
    """Move a node's first tokens to a new parent, and return it. The node still ends at the same token."""
    assert node.parent
    depth, children = node.parent.depth + at, {int(node.tokens[at]): node}
    first = CacheNode(
        node.parent, node.tokens[:at].copy(), node.slots[:at].copy(), depth, node.users, children
    )
    node.parent.children[int(first.tokens[0])] = first
    node.parent, node.tokens, node.slots = first, node.tokens[at:], node.slots[at:]
    return first
