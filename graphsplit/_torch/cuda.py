"""CUDA's memory pools and streams."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def allocating_in_pool(device: int, pool: Any, *, release: bool = True) -> Iterator[None]:
    """Route this thread's CUDA allocations to a graph pool. Without `release` it is never freed.

    `torch.cuda.use_mem_pool` needs a `MemPool`, whose destructor frees memory at once and can abort
    the process during a capture. A graph pool may be dropped at any time.
    """
    torch._C._cuda_beginAllocateCurrentThreadToPool(device, pool)
    try:
        yield
    finally:
        torch._C._cuda_endAllocateToPool(device, pool)
        if release:
            torch._C._cuda_releasePool(device, pool)


def stop_allocating_in_pool(device: int, pool: Any) -> None:
    torch._C._cuda_endAllocateToPool(device, pool)


def free_blas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


def is_stream_capturing() -> bool:
    """Whether the stream is really capturing. The public function is patched in warm-up runs."""
    return torch._C._cuda_isCurrentStreamCapturing()


def current_stream_id(device: int) -> int:
    return torch._C._cuda_getCurrentStream(device)[0]


def keep_gpu_busy(cycles: int) -> None:
    torch.cuda._sleep(cycles)
