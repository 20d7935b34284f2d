"""Triton kernels and their plain torch references, which run wherever Triton does not."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import torch

from graphsplit.transformers.kernels import references


@functools.cache
def run_on(device: torch.device) -> bool:
    """Whether the kernels run on this device. Triton's products need compute capability 8.0."""
    if device.type != "cuda" or importlib.util.find_spec("triton") is None:
        return False
    return torch.cuda.get_device_capability(device) >= (8, 0)


@functools.cache
def for_device(name: str, device: torch.device) -> Callable[..., Any]:
    """Return the launcher of this name, or its reference. Only a launcher imports Triton."""
    if not run_on(device):
        return getattr(references, name)
    launch = getattr(importlib.import_module(f"{__name__}.{name}"), name)

    def launch_there(*args: Any, **kwargs: Any) -> Any:
        with torch.cuda.device(device):  # Triton launches on the current device.
            return launch(*args, **kwargs)

    return launch_there
