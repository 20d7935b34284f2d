"""Hyper-connections: write a block's result back to the streams, and read the next block's input.

One token takes two launches. The first writes back and projects down, one stream to a program, and
applies the norm's scale to its products. The second projects up, gates and averages. More tokens
have the norm as a launch of its own, and many leave both products to cuBLAS.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

import graphsplit
from qwen4exp.ops.launching import Kernel, Tiles, ceil_div, either, inline, tiles_for, tl
from qwen4exp.ops.linear import partial_products
from qwen4exp.ops.norm import norm
from qwen4exp.ops.tiles import (
    add_products,
    at,
    below,
    no_products,
    padded,
    prefetch,
    read,
    read_float,
    rounded,
    silu,
    span,
    summed,
    take_turn,
)

_FUSED_DOWN = Tiles(cols=4, warps=8)
_NORM = Tiles(warps=4)
_DOWN = Tiles(16, 16, 512, 4, 5)
# By tokens.
_MIX = {
    1: Tiles(1, 8, 64, 4, unroll=5, prefetches=True),
    16: Tiles(16, 32, 64, 4, 5, prefetches=True),
    256: Tiles(64, 16, 64, 4, 3),
}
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
    row: tl.tensor,
    stream: tl.tensor,
    cols: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    x = read(at(streams, row, stream, cols), mask)
    if result is not None:
        share = tl.load(at(inject, row, stream)).to(tl.float32)
        x = rounded(x + share * read_float(at(result, row, cols), mask), streams)
    return x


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
    HIDDEN: tl.constexpr,
    OUTPUTS: tl.constexpr,
    EPS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """For one token."""
    stream, is_first = tl.program_id(1), tl.program_id(0) == 0
    cols, inner = tl.program_id(0) * COLS + tl.arange(0, COLS), span(HIDDEN)[None, :]
    flat, is_col, is_inner = stream * HIDDEN + inner, below(cols, OUTPUTS, COLS), inner < HIDDEN
    prefetch(at(down, cols[:, None], stream * HIDDEN), is_col[:, None], HIDDEN)
    take_turn()
    weights = read(at(down, cols[:, None], flat), is_col[:, None] & is_inner)
    factors = read(at(norm_weight, flat), is_inner)
    x = _written_back(streams, result, inject, 0, stream, inner, is_inner)
    tl.store(at(new_streams, 0, stream, inner), x, is_inner & is_first)
    x = x.to(tl.float32)
    products = tl.sum(x * (1 + factors.to(tl.float32)) * weights, 1)
    scale = tl.rsqrt(tl.sum(x * x) / HIDDEN + EPS)
    tl.store(at(scales, 0, stream), scale, is_first)
    tl.store(at(low, 0, stream, cols), products * scale, is_col)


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
    row, stream, cols = tl.program_id(0) // COUNT, tl.program_id(0) % COUNT, span(HIDDEN)
    mask = cols < HIDDEN
    x = _written_back(streams, result, inject, row, stream, cols, mask)
    tl.store(at(new_streams, row, stream, cols), x, mask)
    x = x.to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x) / HIDDEN + EPS)
    tl.store(at(scales, row, stream), scale)
    n = x * scale * (1 + read_float(at(norm_weight, stream * HIDDEN + cols), mask))
    tl.store(at(normed, row, stream, cols), rounded(n, normed), mask)


@inline
def _projected(
    low: tl.tuple, rows: tl.tensor, cols: tl.tensor, mask: tl.tensor, PARTS: tl.constexpr
) -> tl.tensor:
    """`low` is [tokens, parts, rank + streams], and its parts add up to the projection down."""
    total = read_float(at(low, rows, 0, cols), mask)
    for part in tl.static_range(1, PARTS):
        total += read_float(at(low, rows, part, cols), mask)
    return total


@inline
def _store_inject(
    low: tl.tuple,
    inject: tl.tuple,
    rows: tl.tensor,
    is_row: tl.tensor,
    COUNT: tl.constexpr,
    RANK: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    each = span(COUNT)[None, :]
    mask = is_row & (each < COUNT)
    logits = _projected(low, rows, RANK + each, mask, PARTS) * (1 / COUNT)
    tl.store(at(inject, rows, each), rounded(2 * tl.sigmoid(logits), inject), mask)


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
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
    UNROLL: tl.constexpr,
    PREFETCHES: tl.constexpr,
) -> None:
    """A program has the same `COLS` columns of every stream. One more has `inject`."""
    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    lanes, first = tl.arange(0, padded(COUNT) * COLS), tl.program_id(0) * COLS
    stream, cols = lanes // COLS, first + lanes % COLS
    flat, is_lane = stream * HIDDEN + cols, (stream < COUNT) & (cols < HIDDEN)
    is_row = rows < tokens
    if PREFETCHES:
        prefetch(at(up, flat[:, None]), is_lane[:, None], RANK)
    take_turn()
    if first >= HIDDEN:
        _store_inject(low, inject, rows, is_row, COUNT, RANK, PARTS)
        return
    factors = read(at(norm_weight, flat), is_lane)
    x = read(at(streams, rows, stream[None, :], cols[None, :]), is_row & is_lane[None, :])
    each = span(COUNT)[None, :]
    scale = read(at(scales, rows, each), is_row & (each < COUNT))
    total = no_products(ROWS, padded(COUNT) * COLS, DEPTH)
    for start in tl.range(0, RANK, DEPTH, loop_unroll_factor=UNROLL):
        inner = start + tl.arange(0, DEPTH)[None, :]
        is_inner = below(inner, RANK, DEPTH)
        weights = read(at(up, flat[:, None], inner), is_lane[:, None] & is_inner)
        inputs = silu(_projected(low, rows, inner, is_row & is_inner, PARTS) * (1 / COUNT))
        total = add_products(total, inputs, weights)

    gated = tl.sigmoid(summed(total, ROWS)) * x * (1 + factors.to(tl.float32))[None, :]
    mean = tl.sum(gated.reshape(ROWS, padded(COUNT), COLS) * scale[:, :, None], 1) * (1 / COUNT)
    own = first + tl.arange(0, COLS)[None, :]
    tl.store(at(out, rows, own), rounded(mean, out), is_row & (own < HIDDEN))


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
    tl.store(at(out, row, cols), rounded(total * (1 / COUNT), out), cols < HIDDEN)
    _store_inject(low, inject, row, first == 0, COUNT, RANK, 1)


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
    if tokens <= _DOWN.rows:
        low = scales.new_empty(tokens, count, len(down))
    if tokens == 1:
        grid: tuple[int, ...] = ceil_div(rank + count, _FUSED_DOWN.cols), count
        tensors: tuple[Tensor, ...] = down, new_streams, scales, low
        _hyper_down(grid, _FUSED_DOWN, *given, *tensors, hidden, rank + count, eps)
    else:
        normed = torch.empty_like(new_streams)
        _hyper_norm(
            (tokens * count,), _NORM, *given, new_streams, scales, normed, count, hidden, eps
        )
        if tokens <= _DOWN.rows:
            partial_products(normed.flatten(1), down, low, _DOWN.fitted(streams))
        else:
            low = F.linear(normed.flatten(1), down)[:, None]

    out, new_inject = streams.new_empty(tokens, hidden), streams.new_empty(tokens, count)
    if tokens <= max(_MIX):
        tiles = tiles_for(_MIX, tokens, streams)
        grid = ceil_div(hidden, tiles.cols) + 1, ceil_div(tokens, tiles.rows)
        tensors = new_streams, scales, low, norm_weight, up, out, new_inject
        _hyper_mix(grid, tiles, *tensors, tokens, count, hidden, rank, low.shape[1])
    else:
        gates = F.linear(F.silu(low[:, 0, :rank] / count), up).view(normed.shape)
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
