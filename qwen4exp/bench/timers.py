"""Clocks and counters for work on a device."""

import collections
import re
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from graphsplit_passes.kernels.launch import HAS_TRITON, triton

IDLE, CUBLAS = "(idle)", "cuBLAS"
_MATRIX_SIZES = {"cuda": 8192, "cpu": 256}
_BANDWIDTH_BYTES = {"cuda": 2**31, "cpu": 2**26}


def median_ms(
    work: Callable[[], Any], device: torch.device, calls: int = 1, rounds: int = 5
) -> float:
    """Return the median time of one call. The device is idle at both ends of each round."""

    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    def one_round() -> float:
        start = now()
        for _ in range(calls):
            work()
        return (now() - start) * 1e3 / calls

    return statistics.median(one_round() for _ in range(rounds))


def bandwidth(device: torch.device) -> float:
    """Return the bytes per second of a large copy, or of a large sum if that is higher."""
    source = torch.rand(_BANDWIDTH_BYTES[device.type] // 4, device=device)
    target = torch.empty_like(source)
    copying = median_ms(lambda: target.copy_(source), device, calls=10) / 2
    return source.nbytes * 1e3 / min(copying, median_ms(source.sum, device, calls=10))


def arithmetic_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Return the operations per second of a large matrix product."""
    size = _MATRIX_SIZES[device.type]
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    return 2e3 * size**3 / median_ms(lambda: matrix @ matrix.T, device, calls=10)


def kernel_profile(work: Callable[[], Any], calls: int) -> dict[str, tuple[float, float]]:
    """Return each kernel's launches and milliseconds in one call, the slowest first.

    Kernels overlap, so none is charged until the one before it has ended. Copies, fills and the
    gaps between kernels are listed too, with no launches.
    """
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        for _ in range(calls):
            work()
        torch.cuda.synchronize()
    events = [event for event in profiler.events() or () if event.device_type == DeviceType.CUDA]
    events.sort(key=lambda event: event.time_range.end)
    times: dict[str, list[float]] = collections.defaultdict(list)
    reached = events[0].time_range.start
    for event in events:
        start = max(reached, event.time_range.start)
        times[IDLE].append((start - reached) / 1e3)
        reached = event.time_range.end
        is_cublas = re.search("nvjet|gemm|cublas", event.name)
        times[CUBLAS if is_cublas else event.name].append((reached - start) / 1e3)
    ranked = sorted(times.items(), key=lambda item: -sum(item[1]))
    return {
        name: (_is_kernel(name) * len(each) / calls, sum(each) / calls) for name, each in ranked
    }


def _is_kernel(name: str) -> bool:
    return not name.startswith((IDLE, "Memcpy", "Memset"))


@contextmanager
def triton_compilations() -> Iterator[list[str]]:
    """Collect the kernels that Triton compiles in the block, or loads from its cache on disk."""
    names: list[str] = []
    if not HAS_TRITON:
        yield names
        return
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_post_compile_hook = lambda fn, **_: names.append(fn.name)
        yield names
