"""Hand results from one stage of a launch to the next, which saves a launch between them.

The earlier stage has the lower program ids. A GPU starts programs in the order of their ids, so a
program that waits never keeps out one that it waits for. Single-pass scans rely on the same: see
Merrill and Garland, "Single-pass Parallel Prefix Scan with Decoupled Look-back" (2016, NVIDIA
NVR-2016-002).

A *mailbox* is an int32 tensor that holds only zeros before and after each launch. So the launches
of one model share one, and no op counts as writing to it. Its first cache line has a counter.
"""

import torch
from torch import Tensor

from graphsplit_passes.kernels.launch import device_function, tl
from graphsplit_passes.kernels.tiles import as_mask, at, span, write

_CACHE_LINE = 32
_FIRST_VALUE = tl.constexpr(_CACHE_LINE)


def new_mailbox(values: int) -> Tensor:
    return torch.zeros(_CACHE_LINE + values, dtype=torch.int32, device="cpu")


@device_function
def signal(mailbox: tl.tuple) -> None:
    """Count this program of the earlier stage as done, with all that it has written."""
    tl.debug_barrier()
    tl.atomic_add(mailbox[0], 1, sem="release")


@device_function
def wait_for_signals(
    mailbox: tl.tuple, waiter: tl.tensor, SIGNALS: tl.constexpr, WAITERS: tl.constexpr
) -> None:
    """Wait until `SIGNALS` programs are done. Each of the `WAITERS` gives its own number."""
    while tl.atomic_add(mailbox[0], 0, sem="acquire").to(tl.uint32, bitcast=True) < SIGNALS:
        pass
    # The waiters' shares wrap the counter around to 0 with the last, so none must find out who is.
    rest = tl.cast(2**32 - SIGNALS, tl.int64)
    share = rest // WAITERS + tl.where(waiter == 0, rest % WAITERS, 0)
    tl.atomic_add(mailbox[0], share.to(tl.int32), sem="relaxed")


@device_function
def post(mailbox: tl.tuple, places: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Send float32s to a single program. Each is its own signal, so 0 is sent as minus 0."""
    bits = values.to(tl.int32, bitcast=True)
    write(at(mailbox, places + _FIRST_VALUE), tl.where(bits == 0, -(2**31), bits), mask)


@device_function
def collect(mailbox: tl.tuple, COUNT: tl.constexpr) -> tl.tensor:
    """Wait for `COUNT` values, and take them out. The program must have one warp."""
    places, is_value = at(mailbox, span(COUNT, 32) + _FIRST_VALUE), span(COUNT, 32) < COUNT
    bits = tl.load(places, as_mask(is_value, places), 1, volatile=True)
    while tl.max((bits == 0).to(tl.int32)) > 0:
        bits = tl.load(places, as_mask(is_value, places), 1, volatile=True)
    write(places, tl.zeros_like(bits), is_value)
    return bits.to(tl.float32, bitcast=True)
