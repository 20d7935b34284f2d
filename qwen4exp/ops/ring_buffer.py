"""Ring buffers of each request's last few rows, for causal convs, n-grams and key pooling.

A row is stored at its token index modulo the ring's length. So nothing is shifted, and a reused
slot needs no clearing: rows before index 0 are never read from the ring.

A kernel's programs run in any order. So a ring has a spare row for each row of a decode, which lets
the kernel that reads the ring also store those rows. Rejected drafts then overwrite nothing that is
needed again. A prefill's rows would overwrite what other programs read, so a later launch stores
them.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from graphsplit_passes.kernels.launch import Kernel, Tiles, ceil_div, device_function, tl
from graphsplit_passes.kernels.tiles import at, cast_like, pdl_wait, read, read_spread, silu, write
from qwen4exp.ops.batch import (
    SCRATCH,
    Batch,
    final_slot,
    prefill_start,
    request_end,
    slot_and_index,
)

_TILES = Tiles()
_JOB_COLS = tl.constexpr(1024)


def ring_window(
    x: Tensor, ring: Tensor, batch: Batch, taps: int, dilation: int = 1, before_start: int = 0
) -> Tensor:
    """Return each row's window of `x`, [tokens, taps, width], oldest first and ending in itself.

    `x` is [tokens, width]. `ring` is [slots, at least (taps - 1) * dilation, width], and is
    updated.
    """
    slots, indices, length = batch.slots, batch.indices, ring.shape[1]
    rows = torch.arange(len(x), device=x.device)
    lags = torch.arange(taps - 1, -1, -1, device=x.device) * dilation

    earlier_rows, earlier_indices = rows[:, None] - lags, indices[:, None] - lags
    nearest = earlier_rows.clamp(min=0)
    is_in_batch = (earlier_rows >= 0) & (slots[nearest] == slots[:, None])
    window = x[nearest].where(
        is_in_batch[..., None], ring[slots[:, None], earlier_indices % length]
    )

    for first, prefill, snapshot in batch.prefills_on_host():
        if snapshot:
            last_rows = slice(max(first, prefill.stop - length), prefill.stop)
            ring[snapshot] = ring[slots[first]]
            ring[snapshot, indices[last_rows] % length] = x[last_rows]

    later_rows = rows + length
    is_overwritten = (later_rows < len(x)) & (slots[later_rows.clamp(max=len(x) - 1)] == slots)
    ring[slots.masked_fill(is_overwritten, SCRATCH), indices % length] = x
    return window.masked_fill((earlier_indices < 0)[..., None], before_start)


def causal_conv(x: Tensor, weight: Tensor, ring: Tensor, batch: Batch, dilation: int = 1) -> Tensor:
    """Apply a depthwise causal conv and SiLU, in float32.

    `x` is [tokens, width], and `weight` is [width, 1, taps].
    """
    window = ring_window(x, ring, batch, weight.shape[-1], dilation)
    return F.silu((window * weight[:, 0].T.float()).sum(1))


@device_function
def load_lagged(
    x: tl.tuple,
    ring: tl.tuple,
    batch: tl.tuple,
    rows: tl.tensor,
    cols: tl.tensor,
    is_row: tl.tensor,
    is_col: tl.tensor,
    LAG: tl.constexpr,
    LENGTH: tl.constexpr,
    BEFORE: tl.constexpr = -1,
) -> tl.tensor:
    """Load what `x` held `LAG` tokens before these rows, or 0 before a request's start.

    `BEFORE` is how many of their request's rows precede them in the batch, where that is known.
    """
    if max(BEFORE, 0) >= LAG:
        return read(at(x, rows - LAG, cols), is_row & is_col)
    else:
        slots = read(at(batch.slots, rows), is_row)
        indices = read(at(batch.indices, rows), is_row) - LAG
        exists = is_row & (indices >= 0)
        in_ring = at(ring, slots, tl.maximum(indices, 0) % LENGTH, cols)
        if BEFORE >= 0:
            return read(in_ring, exists & is_col)
        else:
            is_in_batch = read(at(batch.slots, rows - LAG), is_row & (rows >= LAG), -1) == slots
            in_batch = read(at(x, rows - LAG, cols), exists & is_in_batch & is_col)
            return tl.where(is_in_batch, in_batch, read(in_ring, exists & ~is_in_batch & is_col))


@device_function
def causal_conv_tile(
    x: tl.tuple,
    weight: tl.tuple,
    ring: tl.tuple,
    batch: tl.tuple,
    rows: tl.tensor,
    cols: tl.tensor,
    is_row: tl.tensor,
    is_col: tl.tensor,
    TAPS: tl.constexpr,
    DILATION: tl.constexpr,
    LENGTH: tl.constexpr,
    BEFORE: tl.constexpr = -1,
) -> tl.tensor:
    """Compute one tile of `causal_conv`."""
    total = 0.0
    for tap in tl.static_range(TAPS):
        values = load_lagged(
            x, ring, batch, rows, cols, is_row, is_col, (TAPS - 1 - tap) * DILATION, LENGTH, BEFORE
        )
        total += values.to(tl.float32) * read_spread(at(weight, cols, 0, tap), is_col, values)
    return silu(total)


@device_function
def ring_store(
    x: tl.tuple,
    ring: tl.tuple,
    batch: tl.tuple,
    row: tl.tensor,
    cols: tl.tensor,
    mask: tl.tensor,
    LENGTH: tl.constexpr,
) -> None:
    slot, index = slot_and_index(batch, row)
    write(at(ring, slot, index % LENGTH, cols), cast_like(read(at(x, row, cols), mask), ring), mask)


@device_function
def ring_store_last_rows(
    x: tl.tuple,
    ring: tl.tuple,
    batch: tl.tuple,
    snapshot_slots: tl.tuple,
    prefills: tl.tensor,
    job: tl.tensor,
    WIDTH: tl.constexpr,
    LENGTH: tl.constexpr,
) -> None:
    """Do one of the `ring_store_jobs`. They must run after every kernel that reads the ring.

    A job fills one place of a request's ring, and first that of its snapshots, which may need the
    row that was there before.
    """
    BLOCKS: tl.constexpr = (WIDTH + _JOB_COLS - 1) // _JOB_COLS
    prefill, cols = job // (BLOCKS * LENGTH), job % BLOCKS * _JOB_COLS + tl.arange(0, _JOB_COLS)
    place, is_col = job // BLOCKS % LENGTH, cols < WIDTH
    if prefill < prefills:
        first = prefill_start(batch, prefill)
        slot, index = slot_and_index(batch, first)
        values = read(at(ring, slot, place, cols), is_col)
        for each in range(prefill, request_end(snapshot_slots, prefill)):
            last = prefill_start(batch, each + 1) - 1
            row = last - (index + last - first + LENGTH - place) % LENGTH
            newer = cast_like(read(at(x, row, cols), is_col & (row >= first)), ring)
            values = tl.where(row >= first, newer, values)
            write(at(ring, final_slot(snapshot_slots, each, slot), place, cols), values, is_col)


def ring_store_jobs(ring: Tensor, batch: Batch) -> int:
    _, length, width = ring.shape
    return batch.prefills * length * ceil_div(width, _JOB_COLS.value)


@Kernel
def _ring_store_prefills(
    x: tl.tuple,
    x_ring: tl.tuple,
    y: tl.tuple,
    y_ring: tl.tuple,
    batch: tl.tuple,
    snapshot_slots: tl.tuple,
    prefills: tl.int32,
    X_LENGTH: tl.constexpr,
    X_WIDTH: tl.constexpr,
    Y_LENGTH: tl.constexpr,
    Y_WIDTH: tl.constexpr,
) -> None:
    """Copy each prefill's last rows into two ring buffers. This is a plain copy."""
    pdl_wait()
    job = tl.program_id(0)
    ring_store_last_rows(x, x_ring, batch, snapshot_slots, prefills, job, X_WIDTH, X_LENGTH)
    ring_store_last_rows(y, y_ring, batch, snapshot_slots, prefills, job, Y_WIDTH, Y_LENGTH)


def ring_store_prefills(x: Tensor, x_ring: Tensor, y: Tensor, y_ring: Tensor, batch: Batch) -> None:
    """Store the last rows of each prefill, in two rings."""
    grid = (max(ring_store_jobs(x_ring, batch), ring_store_jobs(y_ring, batch)),)
    (_, x_length, x_width), (_, y_length, y_width) = x_ring.shape, y_ring.shape
    _ring_store_prefills.launch(
        grid, _TILES, x, x_ring, y, y_ring, batch.views, batch.snapshot_slots, batch.prefills,
        X_LENGTH=x_length, X_WIDTH=x_width, Y_LENGTH=y_length, Y_WIDTH=y_width,
    )  # fmt: skip
