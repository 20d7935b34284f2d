"""Move small values to and from the device without waiting for the work that it has queued."""

from array import array
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

# In int32s. Triton compiles anew for an address that is not a multiple of 16 bytes.
_ALIGNMENT = 4
_DTYPES = {"i": torch.int32, "d": torch.float64}


def integers(values: Iterable[int] = ()) -> "array[int]":
    """For `upload`. torch reads a list item by item, and an array at once."""
    return array("i", values)


def upload(values: "array[Any]", device: torch.device) -> Tensor:
    """It must not be empty."""
    given = torch.frombuffer(values, dtype=_DTYPES[values.typecode])
    host = torch.empty_like(given, pin_memory=device.type == "cuda").copy_(given)
    return host.to(device, non_blocking=True)


def upload_together(parts: Sequence["array[int]"], device: torch.device) -> Sequence[Tensor]:
    whole = integers()
    lengths: list[int] = []
    for part in parts:
        gap = -len(part) % _ALIGNMENT
        whole += part + integers([0] * gap)
        lengths += len(part), gap
    return upload(whole, device).split_with_sizes(lengths)[::2]


class Download:
    def __init__(self, *tensors: Tensor) -> None:
        self._copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        device = tensors[0].device
        self._done = (
            torch.cuda.current_stream(device).record_event() if tensors[0].is_cuda else None
        )

    def wait(self) -> list[Any]:
        """As lists. Work that was queued later goes on."""
        if self._done is not None:
            self._done.synchronize()
        return [copy.tolist() for copy in self._copies]
