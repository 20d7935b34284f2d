"""The clock and the types that every section uses.

A job prepares what it needs, and then measures inside `with alone():`, when every other process
is idle.
"""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

Alone = Callable[[], AbstractContextManager[Any]]
Target = tuple[str, float, str, float]
"""A name, the figure, "at least" or "at most", and the bound."""

# Fused bfloat16 kernels differ from eager by 0.01 to 0.03 here; a stale buffer gives about 1.
MAX_RELATIVE_ERROR = 0.05
DRY_OPTIONS: dict[str, Any] = {"simulate": True, "compiler": "eager"}
"""A dry run takes the same steps on the CPU, with simulated graphs and without Inductor."""


def seconds(work: Callable[[], Any]) -> float:
    synchronize = torch.cuda.synchronize if torch.cuda.is_initialized() else torch.cpu.synchronize
    synchronize()
    start = time.perf_counter()
    work()
    synchronize()
    return time.perf_counter() - start


def relative_error(got: Tensor, wanted: Tensor) -> float:
    return ((got.float() - wanted.float()).norm() / wanted.float().norm()).item()
