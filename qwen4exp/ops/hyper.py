"""Hyper-connections: write a block's result back to the streams, and read the next block's input.

A few tokens take two launches. The first writes back and projects down, one stream to a program,
while other programs work out the norm's scales. The second applies those, projects up, gates and
averages. More tokens have the norm as a launch of its own, and cuBLAS projects down, or both ways.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

import graphsplit
from qwen4exp.ops.gemm import (
    add_products,
    computed_once,
    depths,
    early_tiles,
    no_products,
    prefetch,
    prefetch_tiles,
    summed,
    weight_tile,
)
from qwen4exp.ops.kernel import Kernel, Tiles, ceil_div, either, inline, tiles_for, tl
from qwen4exp.ops.norm import norm
from qwen4exp.ops.tiles import (
    at,
    below,
    fused_multiply_add,
    padded,
    read,
    read_float,
    rounded,
    silu,
    span,
    take_turn,
    write,
)

# By tokens.
_DOWN = {
    1: Tiles(1, 4, 1024, 4, early=3),
    16: Tiles(16, 16, 512, 4, 4, splits=4, prefetches=5),
}
_MIX = {
    1: Tiles(1, 4, 64, 1),
    16: Tiles(16, 16, 64, 4, 2, prefetches=5),
    64: Tiles(64, 16, 64, 4, 2),
    256: Tiles(128, 32, 64, 8, 2),
}
MIXED_TOKENS = max(_MIX)
_SCALED_ROWS = 4
"""The most that one program of the first launch works out the scales of."""
_NORM = Tiles(warps=4)
_AVERAGE = Tiles(cols=1024)


def written_back(streams: Tensor, result: Tensor, inject: Tensor) -> Tensor:
    """[tokens, streams, hidden], [tokens, hidden] and [tokens, streams] -> the new streams."""
    return streams.addcmul(inject[..., None], result[:, None])


def hyper_reference(
    streams: Tensor,
    result: Tensor | None,
    inject: Tensor | None,
    norm_weight: Tensor,
    down: Tensor,
    up: Tensor,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the streams with `result` written back, the next input, and the next `inject`.

    `up` is [streams * hidden, rank]. `down` has `rank` rows, and then one for each stream's weight.
    """
    if result is not None and inject is not None:
        streams = written_back(streams, result, inject)
    n, count, rank = norm(streams, norm_weight, eps), streams.shape[1], up.shape[1]
    low = F.linear(n.flatten(1), down) / count
    gates = F.linear(F.silu(low[:, :rank]), up).sigmoid().view(n.shape)
    return (
        streams.clone(memory_format=torch.contiguous_format),
        (gates * n).mean(1).contiguous(),
        2 * low[:, rank : rank + count].sigmoid(),
    )


@inline
def _written_back(
    streams: tl.tuple,
    result: tl.tuple,
    inject: tl.tuple,
    rows: tl.tensor,
    stream: tl.tensor,
    cols: tl.tensor,
    is_row: tl.tensor,
    is_col: tl.tensor,
) -> tl.tensor:
    x = read(at(streams, rows, stream, cols), is_row & is_col)
    if result is not None:
        share = read(at(inject, rows, stream), is_row)
        x = fused_multiply_add(share, read(at(result, rows, cols), is_row & is_col), x)
    return x


@inline
def _store_streams(
    given: tl.tuple,
    new_streams: tl.tuple,
    scales: tl.tuple,
    rows: tl.tensor,
    stream: tl.tensor,
    is_row: tl.tensor,
    HIDDEN: tl.constexpr,
    EPS: tl.constexpr,
) -> tl.tensor:
    """Whole [rows, 1] rows of one stream, and their norm's scales. Returns their product."""
    cols = span(HIDDEN)[None, :]
    x = _written_back(given[0], given[1], given[2], rows, stream, cols, is_row, cols < HIDDEN)
    write(at(new_streams, rows, stream, cols), x, is_row & (cols < HIDDEN))
    x = x.to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / HIDDEN + EPS)
    write(at(scales, rows, stream), scale, is_row)
    return x * scale


@Kernel
def _hyper_down(
    streams: tl.tuple,
    result: tl.tuple,
    inject: tl.tuple,
    norm_weight: tl.tuple,
    down: tl.tuple,
    new_streams: tl.tuple,
    scales: tl.tuple,
    low: tl.tuple,
    tokens: tl.int32,
    HIDDEN: tl.constexpr,
    OUTPUTS: tl.constexpr,
    EPS: tl.constexpr,
    SCALED_ROWS: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
    SPLITS: tl.constexpr,
    EARLY: tl.constexpr,
    PREFETCHES: tl.constexpr,
) -> None:
    """The norm's weight joins `down`: a stream without its scale could overflow by it."""
    stream, top = tl.program_id(0), tl.program_id(2) * ROWS
    block = tl.program_id(1) - ROWS // SCALED_ROWS
    if block < 0:
        take_turn()
        own = top + tl.program_id(1) * SCALED_ROWS + tl.arange(0, SCALED_ROWS)[:, None]
        _store_streams(
            (streams, result, inject), new_streams, scales, own, stream, own < tokens, HIDDEN, EPS
        )
        return
    rows, cols = top + tl.arange(0, ROWS)[:, None], block * COLS + tl.arange(0, COLS)
    first, is_row, is_col = stream * HIDDEN, rows < tokens, below(cols, OUTPUTS, COLS)
    prefetch_tiles(down, block * COLS, first, OUTPUTS, min(PREFETCHES * DEPTH, HIDDEN), COLS)
    prefetch(at(norm_weight, first), 0, 1, HIDDEN if PREFETCHES else 0, norm_weight[1])
    early = early_tiles(down, cols, is_col, first, HIDDEN, DEPTH, SPLITS, EARLY)
    early_factors: tl.tuple = ()
    for step in tl.static_range(len(early)):
        inner = step * DEPTH + depths(DEPTH, SPLITS)
        early_factors += (read(at(norm_weight, first + inner), below(inner, HIDDEN, DEPTH)),)
    take_turn()

    total = no_products(ROWS, COLS, DEPTH, SPLITS)
    for step in tl.static_range(len(early)):
        inner = step * DEPTH + depths(DEPTH, SPLITS)
        is_inner = below(inner, HIDDEN, DEPTH)
        x = _written_back(streams, result, inject, rows, stream, inner, is_row, is_inner)
        weights = fused_multiply_add(early[step], early_factors[step], early[step])
        total = add_products(total, x, weights)
    for start in tl.range(len(early) * DEPTH, HIDDEN, DEPTH, num_stages=STAGES):
        inner = start + depths(DEPTH, SPLITS)
        is_inner = below(inner, HIDDEN, DEPTH)
        weights = weight_tile(down, cols, is_col, first, inner, HIDDEN, DEPTH)
        factors = read(at(norm_weight, first + inner), is_inner)
        x = _written_back(streams, result, inject, rows, stream, inner, is_row, is_inner)
        total = add_products(total, x, fused_multiply_add(weights, factors, weights))
    write(at(low, rows, stream, cols[None, :]), summed(total, ROWS), is_row & is_col[None, :])


@Kernel
def _hyper_norm(
    streams: tl.tuple,
    result: tl.tuple,
    inject: tl.tuple,
    norm_weight: tl.tuple,
    new_streams: tl.tuple,
    scales: tl.tuple,
    normed: tl.tuple,
    COUNT: tl.constexpr,
    HIDDEN: tl.constexpr,
    EPS: tl.constexpr,
) -> None:
    take_turn()
    row, stream = tl.full((1, 1), tl.program_id(0) // COUNT, tl.int32), tl.program_id(0) % COUNT
    given, cols = (streams, result, inject), span(HIDDEN)[None, :]
    n = _store_streams(given, new_streams, scales, row, stream, row >= 0, HIDDEN, EPS)
    n *= 1 + read_float(at(norm_weight, stream * HIDDEN + cols), cols < HIDDEN)
    write(at(normed, row, stream, cols), rounded(n, normed), cols < HIDDEN)


@inline
def _projected(
    low: tl.tuple,
    scales: tl.tuple,
    rows: tl.tensor,
    cols: tl.tensor,
    is_row: tl.tensor,
    is_col: tl.tensor,
    COUNT: tl.constexpr,
) -> tl.tensor:
    """The projection down, over `COUNT`.

    `low` is [tokens, rank + streams], or [tokens, streams, rank + streams] without the `scales`,
    of which each stream has a column.
    """
    DIMS: tl.constexpr = len(low) - 1
    if DIMS == 2:
        total = read_float(at(low, rows, cols), is_row & is_col)
    else:
        total = 0.0
        for stream in tl.static_range(COUNT):
            part = read(at(low, rows, stream, cols), is_row & is_col)
            total += part * scales[stream]
    return total * (1 / COUNT)


@inline
def _store_inject(
    low: tl.tuple,
    scales: tl.tuple,
    inject: tl.tuple,
    rows: tl.tensor,
    is_row: tl.tensor,
    COUNT: tl.constexpr,
    RANK: tl.constexpr,
) -> None:
    each = span(COUNT)[None, :]
    logits = _projected(low, scales, rows, RANK + each, is_row, each < COUNT, COUNT)
    share = rounded(2 * tl.sigmoid(logits), inject)
    write(at(inject, rows, each), share, is_row & (each < COUNT))


@Kernel
def _hyper_mix(
    streams: tl.tuple,
    scales: tl.tuple,
    low: tl.tuple,
    norm_weight: tl.tuple,
    up: tl.tuple,
    out: tl.tuple,
    inject: tl.tuple,
    tokens: tl.int32,
    COUNT: tl.constexpr,
    HIDDEN: tl.constexpr,
    RANK: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
    PREFETCHES: tl.constexpr,
) -> None:
    """A program has the same `COLS` columns of every stream. One more has `inject`."""
    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    lanes, first = tl.arange(0, padded(COUNT) * COLS), tl.program_id(0) * COLS
    stream, cols = lanes // COLS, first + lanes % COLS
    flat, is_lane = stream * HIDDEN + cols, (stream < COUNT) & (cols < HIDDEN)
    is_row = rows < tokens
    for index in tl.static_range(COUNT if PREFETCHES else 0):
        prefetch_tiles(up, index * HIDDEN + first, 0, (index + 1) * HIDDEN, RANK, COLS)
    weights = early_tiles(up, flat, is_lane, 0, RANK, DEPTH, 1, RANK)
    factors = read(at(norm_weight, flat), is_lane)
    take_turn()
    by_stream: tl.tuple = ()
    for index in tl.static_range(COUNT):
        by_stream += (read(at(scales, rows, index), is_row),)
    if first >= HIDDEN:
        _store_inject(low, by_stream, inject, rows, is_row, COUNT, RANK)
        return
    x = read(at(streams, rows, stream[None, :], cols[None, :]), is_row & is_lane[None, :])
    each = span(COUNT)[None, :]
    scale = read(at(scales, rows, each), is_row & (each < COUNT))
    inputs: tl.tuple = ()
    for start in tl.static_range(0, RANK, DEPTH):
        inner = start + depths(DEPTH)
        active = silu(
            _projected(low, by_stream, rows, inner, is_row, below(inner, RANK, DEPTH), COUNT)
        )
        inputs += (active if ROWS == 1 else computed_once(active),)
    total = no_products(ROWS, padded(COUNT) * COLS, DEPTH)
    for step in tl.static_range(len(inputs)):
        total = add_products(total, inputs[step], weights[step])

    gated = tl.sigmoid(summed(total, ROWS)) * x * (1 + factors.to(tl.float32))[None, :]
    mean = tl.sum(gated.reshape(ROWS, padded(COUNT), COLS) * scale[:, :, None], 1) * (1 / COUNT)
    own = first + tl.arange(0, COLS)[None, :]
    write(at(out, rows, own), rounded(mean, out), is_row & (own < HIDDEN))


@Kernel
def _hyper_average(
    normed: tl.tuple,
    gates: tl.tuple,
    low: tl.tuple,
    out: tl.tuple,
    inject: tl.tuple,
    COUNT: tl.constexpr,
    HIDDEN: tl.constexpr,
    RANK: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    take_turn()
    BLOCKS: tl.constexpr = (HIDDEN + COLS - 1) // COLS
    row, first = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS * COLS
    cols, total = first + tl.arange(0, COLS), tl.zeros((COLS,), tl.float32)
    for stream in tl.static_range(COUNT):
        gate = tl.sigmoid(read_float(at(gates, row, stream, cols), cols < HIDDEN))
        total += gate * read_float(at(normed, row, stream, cols), cols < HIDDEN)
    write(at(out, row, cols), rounded(total * (1 / COUNT), out), cols < HIDDEN)
    _store_inject(low, None, inject, row, first == 0, COUNT, RANK)


def hyper_triton(
    streams: Tensor,
    result: Tensor | None,
    inject: Tensor | None,
    norm_weight: Tensor,
    down: Tensor,
    up: Tensor,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    (tokens, count, hidden), rank = streams.shape, up.shape[1]
    new_streams = streams.new_empty(streams.shape)
    scales = streams.new_empty(tokens, count, dtype=torch.float32)
    given = streams, result, inject, norm_weight
    if tokens <= max(_DOWN):
        low, tiles = scales.new_empty(tokens, count, len(down)), tiles_for(_DOWN, tokens, streams)
        scaled_rows = min(tiles.rows, _SCALED_ROWS)
        blocks = tiles.rows // scaled_rows + ceil_div(rank + count, tiles.cols)
        grid: tuple[int, ...] = count, blocks, ceil_div(tokens, tiles.rows)
        tensors: tuple[Tensor, ...] = down, new_streams, scales, low
        _hyper_down(grid, tiles, *given, *tensors, tokens, hidden, rank + count, eps, scaled_rows)
    else:
        normed = torch.empty_like(new_streams)
        _hyper_norm(
            (tokens * count,), _NORM, *given, new_streams, scales, normed, count, hidden, eps
        )
        low = F.linear(normed.flatten(1), down)

    out, new_inject = streams.new_empty(tokens, hidden), streams.new_empty(tokens, count)
    if tokens <= MIXED_TOKENS:
        tiles = tiles_for(_MIX, tokens, streams)
        grid = ceil_div(hidden, tiles.cols) + 1, ceil_div(tokens, tiles.rows)
        tensors = new_streams, scales, low, norm_weight, up, out, new_inject
        _hyper_mix(grid, tiles, *tensors, tokens, count, hidden, rank)
    else:
        gates = F.linear(F.silu(low[:, :rank] / count), up).view(normed.shape)
        grid = (tokens * ceil_div(hidden, _AVERAGE.cols),)
        _hyper_average(grid, _AVERAGE, normed, gates, low, out, new_inject, count, hidden, rank)
    return new_streams, out, new_inject


def _fake(streams: Tensor, *_: object) -> tuple[Tensor, ...]:
    tokens, count, hidden = streams.shape
    return tuple(
        streams.new_empty(tokens, *rest) for rest in ((count, hidden), (hidden,), (count,))
    )


hyper = torch.library.custom_op(
    "qwen4exp::hyper", either(hyper_reference, hyper_triton), mutates_args=()
)
hyper.register_fake(_fake)
graphsplit.allow_padding(hyper)
