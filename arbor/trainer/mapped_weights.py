"""Overwriting published weights in place, in one pass from the device."""

import json
import logging
import weakref
from contextlib import suppress
from pathlib import Path
from typing import cast

import torch
from safetensors.torch import _TYPES
from torch import Tensor

log = logging.getLogger(__name__)

# A safetensors file has the length of its JSON header in this many bytes, then the header, then the tensors.
_LENGTH_BYTES = 8


class MappedWeights:
    """The tensors of safetensors files in shared memory, as views through which they can be changed."""

    def __init__(self, files: list[Path], device: torch.device) -> None:
        self.tensors: dict[str, Tensor] = {}
        for file in files:
            content = torch.from_file(str(file), shared=True, size=file.stat().st_size, dtype=torch.uint8)
            start = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES].numpy(), "little")
            header = json.loads(content[_LENGTH_BYTES:start].numpy().tobytes())
            header.pop("__metadata__", None)
            for name, entry in header.items():
                data = content[start:][slice(*entry["data_offsets"])]
                self.tensors[name] = data.view(cast(torch.dtype, _TYPES[entry["dtype"]])).view(entry["shape"])
            if device.type == "cuda" and _pin(content, device):
                weakref.finalize(self, _unpin, content)


def _pin(memory: Tensor, device: torch.device) -> bool:
    """Let the GPU write straight to this memory. Otherwise the driver copies it through a buffer."""
    if error := int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, 0)):
        log.warning("Publishing will be slower, since CUDA cannot pin shared memory (error %d)", error)
        with suppress(RuntimeError):  # CUDA reports the error once more, for the next kernel.
            torch.ones(1, device=device)
    return not error


def _unpin(memory: Tensor) -> None:
    torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())
