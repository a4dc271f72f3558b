"""The prefix cache: a trie that maps each token, in its context, to a slot of the key-value cache."""

from collections import OrderedDict
from dataclasses import dataclass, field

from arbor.modeling.tree_pass import State


@dataclass(eq=False, slots=True)
class Node:
    """A token in its context. A root has no token and no slot."""

    parent: "Node | None" = None
    token: int = -1
    slot: int = -1
    users: int = 0
    children: dict[int, "Node"] = field(default_factory=dict)


class PrefixCache:
    """Tries of tokens over a fixed number of slots. What no sequence uses stays until its slot is needed."""

    def __init__(self, capacity: int) -> None:
        # A recurrent model can go on only from these nodes. The first is the first to be dropped.
        self.states: OrderedDict[Node, State] = OrderedDict()
        self._free = list(reversed(range(capacity)))
        # Least recently used first. Paths are released from the leaf up, so the first is always a leaf.
        self._unused: OrderedDict[Node, None] = OrderedDict()

    @property
    def available(self) -> int:
        return len(self._free) + len(self._unused)

    def take(self, node: Node, token: int) -> Node:
        """Take hold of the child for `token`. Unless it is cached and in use, a slot must be available."""
        if not (child := node.children.get(token)):
            if not self._free:
                self._evict(next(iter(self._unused)))
            child = node.children[token] = Node(node, token, self._free.pop())
        child.users += 1
        self._unused.pop(child, None)
        return child

    def release(self, node: Node) -> None:
        """Let go of the path from a root to `node`."""
        while node.parent:
            node.users -= 1
            if not node.users:
                self._unused[node] = None
            node = node.parent

    def forget(self, root: Node) -> None:
        """Free all that is unused under a root."""
        nodes = [root]
        for node in nodes:
            nodes.extend(node.children.values())
        for node in nodes:
            if node in self._unused:
                self._evict(node)

    def _evict(self, node: Node) -> None:
        assert node.parent
        del self._unused[node], node.parent.children[node.token]
        self.states.pop(node, None)
        self._free.append(node.slot)
