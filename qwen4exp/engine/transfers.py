"""Move small values to and from the device without waiting for the work that it has queued."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

# In int32s. Triton compiles anew for an address that is not a multiple of 16 bytes.
_ALIGNMENT = 4


def upload(values: Sequence[Any], device: torch.device, dtype: torch.dtype = torch.int32) -> Tensor:
    host = torch.tensor(values, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
    return host.to(device, non_blocking=True)


def upload_together(lists: Sequence[list[int]], device: torch.device) -> list[Tensor]:
    padded = [values + [0] * (-len(values) % _ALIGNMENT) for values in lists]
    parts = upload([*itertools.chain(*padded)], device).split([*map(len, padded)])
    return [part[: len(values)] for part, values in zip(parts, lists, strict=True)]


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
