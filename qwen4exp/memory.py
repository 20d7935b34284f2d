"""Measure free memory, allocate pinned host memory for a GPU, and bound workspaces."""

import math
import os
import re
import weakref
from pathlib import Path

import torch
from torch import Tensor

from qwen4exp.errors import Qwen4ExpError

_PORTABLE_AND_MAPPED = 3
ELEMENTS = 2**26
"""The most elements that work on a large tensor should take at a time."""


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    meminfo = Path("/proc/meminfo")
    if meminfo.exists() and (found := re.search(r"MemAvailable: *(\d+)", meminfo.read_text())):
        return int(found[1]) * 1024
    # Other systems do not say how much of their file cache they would give up.
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2


def empty_on_host(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return a tensor on `device` that is backed by pinned host memory.

    Kernels fetch the rows that they index over the bus. So a gather needs no work on the CPU and no
    sync, and can be captured.
    """
    with torch.cuda.device(device):
        pinned = _Pinned(math.prod(shape) * dtype.itemsize)
        return torch.as_tensor(pinned, device=device).view(dtype).view(shape)


class _Pinned:
    """A pinned allocation, which stays alive as long as the tensor that is made from it."""

    def __init__(self, size: int) -> None:
        # `pin_memory=True` would round the size up to a power of two: 137 GB for a 102 GB table.
        host = torch.empty(size, dtype=torch.uint8, device="cpu")
        runtime = torch.cuda.cudart()
        if status := int(runtime.cudaHostRegister(host.data_ptr(), size, _PORTABLE_AND_MAPPED)):
            raise Qwen4ExpError(
                f"cannot pin {size:,} bytes of host memory (CUDA error {status}). "
                "Free some, or leave ple_on_host off."
            )
        weakref.finalize(self, _unpin, host, torch.cuda.current_device()).atexit = False
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (host.data_ptr(), False),
            "version": 2,
        }


def _unpin(host: Tensor, device: int) -> None:
    torch.cuda.synchronize(device)
    torch.cuda.cudart().cudaHostUnregister(host.data_ptr())


def slices(rows: int, elements_per_row: int, first: int = 0) -> list[slice]:
    """Split the rows from `first` up to `rows` into slices of at most about `ELEMENTS` elements."""
    step = max(1, ELEMENTS // max(1, elements_per_row))
    return [slice(start, min(start + step, rows)) for start in range(first, rows, step)]
