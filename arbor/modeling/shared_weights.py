"""One copy of a model's weights for all processes on a device.

The owner keeps its tensors in one block of memory, which others map: through CUDA's IPC handles on a GPU,
and through an anonymous file on a CPU, which unlike /dev/shm has no quota and is never left behind.
"""

import ctypes
import math
import os
import weakref
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor, nn

from arbor.modeling.nf4 import Nf4Linear
from arbor.protocol.loans import Loan, Place

# Kernels are fastest on tensors that begin at a multiple of this many bytes.
_ALIGNMENT = 256


class SharedWeights:
    def __init__(self, module: nn.Module, device: torch.device) -> None:
        """Moves a module's tensors into a block of memory on the device."""
        tensors, places, size = _tensors_of(module), dict[Tensor, Place](), 0
        for tensor in dict.fromkeys(tensors.values()):
            places[tensor] = Place(size, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))
            size += math.ceil(tensor.nbytes / _ALIGNMENT) * _ALIGNMENT
        self._places = {name: places[tensor] for name, tensor in tensors.items()}
        self._file: str | None = None
        if device.type == "cuda":
            self._block = torch.empty(size, dtype=torch.uint8, device=device)
            for tensor, place in places.items():
                tensor.data = _view(self._block, place).copy_(tensor.detach())
            _return_free_memory()
        else:
            self._file = self._anonymous_file()
            self._block = torch.from_file(self._file, shared=True, size=size, dtype=torch.uint8)
            # Writing to the file is much faster than copying to its mapping, which faults on every page.
            with Path(self._file).open("r+b") as file:
                for tensor, place in places.items():
                    file.seek(place.offset)
                    file.write(tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data)
                    tensor.data = _view(self._block, place)
                    _return_free_memory()

    def loan(self, proven: tuple[bool, bool]) -> Loan:
        """What one other process needs to map the weights. They are valid only while this process lives."""
        handle = self._file or self._block.untyped_storage()._share_cuda_()
        return Loan(handle, len(self._block), self._places, proven)

    def _anonymous_file(self) -> str:
        # Many builds of Python lack `os.memfd_create`.
        descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"arbor-weights", 0)
        if descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        weakref.finalize(self, os.close, descriptor)
        return f"/proc/{os.getpid()}/fd/{descriptor}"


def borrow(skeleton: nn.Module, loan: Loan, dtype: torch.dtype, device: torch.device) -> None:
    """Give a module on the meta device the tensors of another process."""
    if isinstance(loan.handle, str):
        block = torch.from_file(loan.handle, shared=False, size=loan.size, dtype=torch.uint8)
    else:
        torch.cuda.init()
        _, *handle = loan.handle  # The owner may know the GPU under another index.
        storage = torch.UntypedStorage._new_shared_cuda(device.index or torch.cuda.current_device(), *handle)
        block = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    for layer in [name.removesuffix(".absmax") for name in loan.places if name.endswith(".absmax")]:
        skeleton.set_submodule(layer, Nf4Linear(skeleton.get_submodule(layer), dtype))
    for name, empty in _tensors_of(skeleton).items():
        parent, _, own = name.rpartition(".")
        tensor = _view(block, loan.places[name])
        is_parameter = isinstance(empty, nn.Parameter)
        setattr(skeleton.get_submodule(parent), own, nn.Parameter(tensor, False) if is_parameter else tensor)


def _return_free_memory() -> None:
    """The heap would keep the memory that the tensors were read into."""
    ctypes.CDLL(None).malloc_trim(0)


def _tensors_of(module: nn.Module) -> dict[str, Tensor]:
    return dict(
        chain(module.named_parameters(remove_duplicate=False), module.named_buffers(remove_duplicate=False))
    )


def _view(block: Tensor, place: Place) -> Tensor:
    dtype: torch.dtype = getattr(torch, place.dtype)
    size = math.prod(place.shape) * dtype.itemsize
    return block[place.offset : place.offset + size].view(dtype).view(place.shape)
