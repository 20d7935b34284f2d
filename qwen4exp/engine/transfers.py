"""Move small values to and from the device without waiting for the work that it has queued."""

from array import array
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

# This counts int32s. Triton recompiles for an address that is not a multiple of 16 bytes.
_ALIGNMENT = 4
_DTYPES = {"i": torch.int32, "d": torch.float64}


def integers(values: Iterable[int] = ()) -> "array[int]":
    """Return an int32 array for `upload`. torch reads a list item by item, but an array at once."""
    return array("i", values)


def upload(values: "array[Any]", device: torch.device) -> Tensor:
    """Copy an array, which must not be empty, to the device without blocking."""
    given = torch.frombuffer(values, dtype=_DTYPES[values.typecode])
    host = torch.empty_like(given, pin_memory=device.type == "cuda").copy_(given)
    return host.to(device, non_blocking=True)


def upload_together(parts: Sequence["array[int]"], device: torch.device) -> Sequence[Tensor]:
    whole = integers()
    lengths: list[int] = []
    for part in parts:
        gap = -len(part) % _ALIGNMENT
        whole += part
        whole.extend([0] * gap)
        lengths += len(part), gap
    return upload(whole, device).split_with_sizes(lengths)[::2]


class Download:
    def __init__(self, *tensors: Tensor) -> None:
        self._copies = [tensor.to("cpu", non_blocking=True, copy=True) for tensor in tensors]
        device = tensors[0].device
        self._done = (
            torch.cuda.current_stream(device).record_event() if tensors[0].is_cuda else None
        )

    def wait(self) -> list[Any]:
        """Wait for the copies alone, not for work queued later, and return them as lists."""
        if self._done is not None:
            self._done.synchronize()
        return [copy.tolist() for copy in self._copies]
