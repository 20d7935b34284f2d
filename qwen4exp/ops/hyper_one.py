"""A hyper-connection for one token, in one launch. `hyper` has the op and its reference."""

import torch
from torch import Tensor

from graphsplit_passes.kernels.gemm import accumulate, k_offsets, preload_tiles, zero_acc
from graphsplit_passes.kernels.launch import Kernel, Tiles, ceil_div, device_function, tl
from graphsplit_passes.kernels.tiles import (
    at,
    cast_like,
    fused_multiply_add,
    in_bounds,
    padded,
    pdl_wait,
    read,
    sigmoid,
    silu,
    span,
    write,
)
from qwen4exp.ops.mailbox import signal, wait_for_signals

_TILES = Tiles(2, 16, 256, 4)
"""A program has `rows` outputs of the down projection, or `cols` columns of the block's input."""


@device_function
def written_back(
    streams: tl.tuple,
    result: tl.tuple,
    inject: tl.tuple,
    rows: tl.tensor,
    stream: tl.tensor,
    cols: tl.tensor,
    is_row: tl.tensor,
    is_col: tl.tensor,
) -> tl.tensor:
    """Load a tile of the streams, with the residual add applied."""
    x = read(at(streams, rows, stream, cols), is_row & is_col)
    if result is not None:
        share = read(at(inject, rows, stream), is_row)
        x = fused_multiply_add(share, read(at(result, rows, cols), is_row & is_col), x)
    return x


@device_function
def _project_down(
    given: tl.tuple,
    norm_weight: tl.tuple,
    down: tl.tuple,
    low: tl.tuple,
    new_inject: tl.tuple,
    first: tl.tensor,
    COUNT: tl.constexpr,
    HIDDEN: tl.constexpr,
    RANK: tl.constexpr,
    EPS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Compute `ROWS` activated outputs. `low` gets those, and after them the norm's scales."""
    each = span(COUNT)
    stream, is_stream = each[:, None], each[:, None] < COUNT
    tiles: tl.tuple = ()
    for start in tl.static_range(0, HIDDEN, DEPTH):
        inner = start + k_offsets(DEPTH)
        flat, mask = stream * HIDDEN + inner, is_stream & in_bounds(inner, HIDDEN, DEPTH)
        factors = read(at(norm_weight, flat), mask)
        for row in tl.static_range(ROWS):
            weights = read(at(down, tl.minimum(first + row, RANK + COUNT - 1), flat), mask)
            tiles += (fused_multiply_add(weights, factors, weights),)
    pdl_wait()
    inputs: tl.tuple = ()
    squares = zero_acc(1, padded(COUNT), DEPTH)
    for start in tl.static_range(0, HIDDEN, DEPTH):
        inner = tl.broadcast_to(start + k_offsets(DEPTH), squares.shape)
        is_inner = in_bounds(inner, HIDDEN, DEPTH)
        x = written_back(given[0], given[1], given[2], 0, stream, inner, is_stream, is_inner)
        inputs += (x.to(tl.float32),)
        squares += x.to(tl.float32) * x.to(tl.float32)
    scales = tl.rsqrt(tl.sum(squares, 1) / HIDDEN + EPS)
    write(at(low, RANK + each), scales, (each < COUNT) & (first == 0))
    for row in tl.static_range(ROWS):
        acc = zero_acc(1, padded(COUNT), DEPTH)
        for step in tl.static_range(len(inputs)):
            acc += inputs[step] * tiles[step * ROWS + row]
        total, output = tl.sum(tl.sum(acc, 1) * scales) * (1 / COUNT), first + row
        write(at(low, output), silu(total), output < RANK)
        share, is_share = 2 * sigmoid(total), (output >= RANK) & (output < RANK + COUNT)
        write(at(new_inject, 0, output - RANK), cast_like(share, new_inject), is_share)


@Kernel
def _hyper_one(
    streams: tl.tuple,
    result: tl.tuple,
    inject: tl.tuple,
    norm_weight: tl.tuple,
    down: tl.tuple,
    up: tl.tuple,
    mailbox: tl.tuple,
    low: tl.tuple,
    new_streams: tl.tuple,
    out: tl.tuple,
    new_inject: tl.tuple,
    COUNT: tl.constexpr,
    HIDDEN: tl.constexpr,
    RANK: tl.constexpr,
    EPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Run both projections as GEMVs, in two stages that preload all their weights under PDL.

    The norm's weight is folded into `down`, because an unscaled stream times that weight could
    overflow. The operation is a variant of Zhu et al., "Hyper-Connections" (2024,
    arXiv:2409.19606).
    """
    DOWNS: tl.constexpr = (RANK + COUNT + ROWS - 1) // ROWS
    block = tl.program_id(0) - DOWNS
    if block < 0:
        _project_down(
            (streams, result, inject), norm_weight, down, low, new_inject, tl.program_id(0) * ROWS,
            COUNT, HIDDEN, RANK, EPS, ROWS, DEPTH,
        )  # fmt: skip
        signal(mailbox)
        return
    STEP: tl.constexpr = 64
    lanes = tl.arange(0, COLS * padded(COUNT))
    stream, cols = lanes % padded(COUNT), block * COLS + lanes // padded(COUNT)
    is_lane = (stream < COUNT) & in_bounds(cols, HIDDEN, COLS)
    weights = preload_tiles(up, stream * HIDDEN + cols, is_lane, 0, RANK, STEP, 1, RANK)
    factors = read(at(norm_weight, stream * HIDDEN + cols), is_lane)
    pdl_wait()
    x = written_back(streams, result, inject, 0, stream, cols, is_lane, is_lane)
    write(at(new_streams, 0, stream, cols), x, is_lane)
    wait_for_signals(mailbox, block, DOWNS, (HIDDEN + COLS - 1) // COLS)

    normed = x * (1 + factors.to(tl.float32)) * read(at(low, RANK + stream), is_lane)
    acc = zero_acc(1, COLS * padded(COUNT), STEP)
    for step in tl.static_range(len(weights)):
        inner = step * STEP + k_offsets(STEP)
        active = read(at(low, inner), in_bounds(inner, RANK, STEP))
        acc = accumulate(acc, active, weights[step])
    gated = (sigmoid(tl.sum(acc, 1)) * normed).reshape(COLS, padded(COUNT))
    own = block * COLS + tl.arange(0, COLS)
    write(at(out, 0, own), cast_like(tl.sum(gated, 1) * (1 / COUNT), out), own < HIDDEN)


def hyper_one(
    given: tuple[Tensor, Tensor | None, Tensor | None],
    weights: tuple[Tensor, Tensor, Tensor],
    mailbox: Tensor,
    results: tuple[Tensor, Tensor, Tensor],
    eps: float,
) -> None:
    """Take the arguments of the `hyper` op in groups, and fill its results."""
    (_, count, hidden), rank = given[0].shape, weights[2].shape[1]
    low = given[0].new_empty(rank + count, dtype=torch.float32)
    _hyper_one.launch(
        (ceil_div(rank + count, _TILES.rows) + ceil_div(hidden, _TILES.cols),), _TILES,
        *given, *weights, mailbox, low, *results, COUNT=count, HIDDEN=hidden, RANK=rank, EPS=eps,
    )  # fmt: skip
