"""Watching the tensors that torch's operations make."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def _tensors(value):
    return [each for each in tree_leaves(value) if isinstance(each, torch.Tensor) and not each.is_mkldnn]


class Watch(TorchDispatchMode):
    """`shapes` has each operation with its inputs' shapes, and `peak` the most new bytes held at once."""

    def __init__(self):
        super().__init__()
        self.shapes, self.peak, self._held = set(), 0, 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        inputs, result = _tensors((arguments, options)), operation(*arguments, **options or {})
        if not operation.is_view:
            self.shapes.add((operation, *(each.shape for each in inputs)))
        known = {each.untyped_storage()._cdata for each in inputs}
        for storage in (each.untyped_storage() for each in _tensors(result)):
            if storage._cdata not in known:
                known.add(storage._cdata)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size):
        self._held += size
        self.peak = max(self.peak, self._held)
