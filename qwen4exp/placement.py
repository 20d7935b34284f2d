"""Which rank this process is, and which device it has."""

import os
from typing import Any, NamedTuple

import torch

from qwen4exp.errors import Qwen4ExpError, integer, one_of


class Placement(NamedTuple):
    device: torch.device
    rank: int
    size: int
    local_size: int
    """The ranks on this machine."""
    is_under_torchrun: bool


def placement(device: Any, size: Any) -> Placement:
    """From the options `device` and `tensor_parallel_size`, and from torchrun's variables."""
    rank, world, local_rank, local_size = _torchrun() or (0, 1, None, 1)
    size = world if size is None else integer("tensor_parallel_size", size)
    if world == 1 or size == 1:
        return Placement(_device(device, local_rank, size), 0, size, size, False)
    if size != world:
        raise Qwen4ExpError(
            f"tensor_parallel_size is {size}, but torchrun started {world} processes. "
            "Make them equal, or leave it out."
        )
    return Placement(_device(device, local_rank, 1), rank, size, max(1, local_size), True)


def _torchrun() -> tuple[int, int, int, int] | None:
    if not os.environ.keys() >= {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}:
        return None
    names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
    given = [os.environ.get(name, "0") for name in names]
    if not all(map(str.isdecimal, given)):
        raise Qwen4ExpError(f"the variables {', '.join(names)} must be counts, not {given}.")
    rank, world, local_rank, local_size = map(int, given)
    return rank, world, local_rank, local_size


def _device(given: Any, local_rank: int | None, needed: int) -> torch.device:
    """The first of so many."""
    try:
        device = torch.device(given)
    except (RuntimeError, TypeError):
        raise Qwen4ExpError(f"device must be like 'cpu' or 'cuda:0', not {given!r}.") from None
    if one_of("the device's type", device.type, ("cpu", "cuda")) == "cpu":
        return torch.device("cpu")
    index = local_rank if device.index is None else device.index
    if (index or 0) >= (count := torch.cuda.device_count()):
        name = f"cuda:{index}" if index else device
        raise Qwen4ExpError(f"there is no device {name}: torch sees {count} GPUs. Use 'cpu'.")
    if index is None:
        index = torch.cuda.current_device() if needed == 1 else 0
    if index + needed > count:
        raise Qwen4ExpError(
            f"tensor_parallel_size is {needed}, but from cuda:{index} on, torch sees "
            f"{count - index} GPUs. Lower it, or use torchrun on several machines."
        )
    return torch.device("cuda", index)
