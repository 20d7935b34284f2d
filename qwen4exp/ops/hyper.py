"""Hyper-connections: add a block's output to the streams, and read the next block's input.

One token takes one launch, which is in `hyper_one`. A few take two. The first does the residual add
and the down projection, with one stream in a program, while other programs compute the norm's
scales. The second applies those scales, projects up, gates and averages. With more tokens, the norm
and the activation are launches of their own, and cuBLAS runs the down projection.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

import graphsplit
from graphsplit_passes.kernels.gemm import (
    accumulate,
    k_offsets,
    materialize,
    prefetch,
    prefetch_tiles,
    preload_tiles,
    reduce_acc,
    weight_tile,
    zero_acc,
)
from graphsplit_passes.kernels.launch import Kernel, Tiles, ceil_div, device_function, tiles_for, tl
from graphsplit_passes.kernels.tiles import (
    at,
    cast_like,
    fused_multiply_add,
    in_bounds,
    padded,
    pdl_wait,
    read,
    read_float,
    sigmoid,
    silu,
    span,
    write,
)
from qwen4exp.ops.bodies import reference_or_triton
from qwen4exp.ops.hyper_one import hyper_one, written_back
from qwen4exp.ops.norm import norm

_DOWN = Tiles(16, 16, 512, 4, 4, splits=4, prefetches=5)
_MIX = Tiles(16, 16, 64, 4, 2, prefetches=5)
FEW_TOKENS = _DOWN.rows
# The keys are the most tokens.
_UP = {64: Tiles(64, 16, 64, 4, 6), torch.inf: Tiles(128, 32, 64, 8, 3, registers=128)}
_SCALED_ROWS = 4
"""The most rows whose scales one program of the first launch computes."""
_NORM = Tiles(warps=4)
_ACTIVATE = Tiles(warps=1)


def write_back(streams: Tensor, result: Tensor, inject: Tensor) -> Tensor:
    """Return the streams after the residual add, `streams[c] + inject[c] * result`.

    The shapes are [tokens, streams, hidden], [tokens, hidden] and [tokens, streams].
    """
    return streams.addcmul(inject[..., None], result[:, None])


def hyper_reference(
    streams: Tensor,
    result: Tensor | None,
    inject: Tensor | None,
    norm_weight: Tensor,
    down: Tensor,
    up: Tensor,
    mailbox: Tensor,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the streams with `result` added, the next block's input, and its `inject` weights.

    `layers.HyperConnection` has the equations. `up` is [streams * hidden, rank]. `down` has `rank`
    rows, and then one for each stream's `inject` weight.
    """
    if result is not None and inject is not None:
        streams = write_back(streams, result, inject)
    n, count, rank = norm(streams, norm_weight, eps), streams.shape[1], up.shape[1]
    low = F.linear(n.flatten(1), down) / count
    gates = F.linear(F.silu(low[:, :rank]), up).sigmoid().view(n.shape)
    return (
        streams.clone(memory_format=torch.contiguous_format),
        (gates * n).mean(1).contiguous(),
        2 * low[:, rank : rank + count].sigmoid(),
    )


@device_function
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
    """Store these [rows, 1] rows of one stream and their RMS scales, and return their product."""
    cols = span(HIDDEN)[None, :]
    x = written_back(given[0], given[1], given[2], rows, stream, cols, is_row, cols < HIDDEN)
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
    PREFETCHES: tl.constexpr,
) -> None:
    """Do the residual add and the down projection, as a split-K GEMM with one split per stream.

    Other programs compute the RMS scales, which `_hyper_mix` applies when it sums the splits. The
    norm's weight is folded into `down`, because an unscaled stream times that weight could
    overflow. The weights are prefetched under PDL.

    Split-K: NVIDIA's CUTLASS guide, "Efficient GEMM in CUDA". The operation is a variant of Zhu et
    al., "Hyper-Connections" (2024, arXiv:2409.19606).
    """
    stream, block = tl.program_id(0), tl.program_id(1) - ROWS // SCALED_ROWS
    if block < 0:
        pdl_wait()
        own = tl.program_id(1) * SCALED_ROWS + tl.arange(0, SCALED_ROWS)[:, None]
        _store_streams(
            (streams, result, inject), new_streams, scales, own, stream, own < tokens, HIDDEN, EPS
        )
        return
    rows, cols = tl.arange(0, ROWS)[:, None], block * COLS + tl.arange(0, COLS)
    first, is_row, is_col = stream * HIDDEN, rows < tokens, in_bounds(cols, OUTPUTS, COLS)
    prefetch_tiles(down, block * COLS, first, OUTPUTS, min(PREFETCHES * DEPTH, HIDDEN), COLS)
    prefetch(at(norm_weight, first), 0, 1, HIDDEN if PREFETCHES else 0, norm_weight[1])
    pdl_wait()

    acc = zero_acc(ROWS, COLS, DEPTH, SPLITS)
    for start in tl.range(0, HIDDEN, DEPTH, num_stages=STAGES):
        inner = start + k_offsets(DEPTH, SPLITS)
        is_inner = in_bounds(inner, HIDDEN, DEPTH)
        weights = weight_tile(down, cols, is_col, first, inner, HIDDEN, DEPTH)
        factors = read(at(norm_weight, first + inner), is_inner)
        x = written_back(streams, result, inject, rows, stream, inner, is_row, is_inner)
        acc = accumulate(acc, x, fused_multiply_add(weights, factors, weights))
    write(at(low, rows, stream, cols[None, :]), reduce_acc(acc, ROWS), is_row & is_col[None, :])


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
    """Do the residual add and the RMS norm of one stream, as a plain row-wise fusion.

    RMS norm: Zhang and Sennrich, "Root Mean Square Layer Normalization" (2019, arXiv:1910.07467).
    """
    pdl_wait()
    row, stream = tl.full((1, 1), tl.program_id(0) // COUNT, tl.int32), tl.program_id(0) % COUNT
    given, cols = (streams, result, inject), span(HIDDEN)[None, :]
    n = _store_streams(given, new_streams, scales, row, stream, row >= 0, HIDDEN, EPS)
    n *= 1 + read_float(at(norm_weight, stream * HIDDEN + cols), cols < HIDDEN)
    write(at(normed, row, stream, cols), cast_like(n, normed), cols < HIDDEN)


@device_function
def _projected(
    low: tl.tuple,
    scales: tl.tuple,
    rows: tl.tensor,
    cols: tl.tensor,
    is_row: tl.tensor,
    is_col: tl.tensor,
) -> tl.tensor:
    """Return the down projection over the number of streams, from each stream's part and scale."""
    total = 0.0
    for stream in tl.static_range(len(scales)):
        total += read(at(low, rows, stream, cols), is_row & is_col) * scales[stream]
    return total * (1 / len(scales))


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
    """Sum the splits, run the up projection as a GEMM, and fuse the gate and the mean into it.

    A program has the same `COLS` columns of every stream, and one more program writes `inject`. The
    weights are preloaded under PDL. The operation is a variant of Zhu et al., "Hyper-Connections"
    (2024, arXiv:2409.19606).
    """
    rows = tl.arange(0, ROWS)[:, None]
    lanes, first = tl.arange(0, padded(COUNT) * COLS), tl.program_id(0) * COLS
    stream, cols = lanes // COLS, first + lanes % COLS
    flat, is_lane = stream * HIDDEN + cols, (stream < COUNT) & (cols < HIDDEN)
    is_row = rows < tokens
    for index in tl.static_range(COUNT if PREFETCHES else 0):
        prefetch_tiles(up, index * HIDDEN + first, 0, (index + 1) * HIDDEN, RANK, COLS)
    weights = preload_tiles(up, flat, is_lane, 0, RANK, DEPTH, 1, RANK)
    factors = read(at(norm_weight, flat), is_lane)
    pdl_wait()
    by_stream: tl.tuple = ()
    for index in tl.static_range(COUNT):
        by_stream += (read(at(scales, rows, index), is_row),)
    each = span(COUNT)[None, :]
    if first >= HIDDEN:
        share = 2 * sigmoid(_projected(low, by_stream, rows, RANK + each, is_row, each < COUNT))
        write(at(inject, rows, each), cast_like(share, inject), is_row & (each < COUNT))
        return
    x = read(at(streams, rows, stream[None, :], cols[None, :]), is_row & is_lane[None, :])
    scale = read(at(scales, rows, each), is_row & (each < COUNT))
    inputs: tl.tuple = ()
    for start in tl.static_range(0, RANK, DEPTH):
        inner = start + k_offsets(DEPTH)
        total = _projected(low, by_stream, rows, inner, is_row, in_bounds(inner, RANK, DEPTH))
        inputs += (materialize(silu(total)),)
    acc = zero_acc(ROWS, padded(COUNT) * COLS, DEPTH)
    for step in tl.static_range(len(inputs)):
        acc = accumulate(acc, inputs[step], weights[step])

    gated = sigmoid(acc) * x * (1 + factors.to(tl.float32))[None, :]
    mean = tl.sum(gated.reshape(ROWS, padded(COUNT), COLS) * scale[:, :, None], 1) * (1 / COUNT)
    own = first + tl.arange(0, COLS)[None, :]
    write(at(out, rows, own), cast_like(mean, out), is_row & (own < HIDDEN))


@Kernel
def _hyper_activate(
    low: tl.tuple, active: tl.tuple, inject: tl.tuple, COUNT: tl.constexpr, RANK: tl.constexpr
) -> None:
    """Apply SiLU to the down projection, and write `inject`, as a plain elementwise fusion."""
    pdl_wait()
    row, cols = tl.program_id(0), span(RANK + COUNT)
    x = read_float(at(low, row, cols), cols < RANK + COUNT) * (1 / COUNT)
    write(at(active, row, cols), cast_like(silu(x), active), cols < RANK)
    is_share = (cols >= RANK) & (cols < RANK + COUNT)
    write(at(inject, row, cols - RANK), cast_like(2 * sigmoid(x), inject), is_share)


@Kernel
def _hyper_up(
    active: tl.tuple,
    up: tl.tuple,
    normed: tl.tuple,
    out: tl.tuple,
    tokens: tl.int32,
    COUNT: tl.constexpr,
    HIDDEN: tl.constexpr,
    RANK: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Run the up projection of many tokens as a GEMM, with the gate and the mean fused into it.

    A program has the same `COLS` columns of every stream, so the gates never reach memory.
    """
    BLOCKS: tl.constexpr = (HIDDEN + COLS - 1) // COLS
    rows = tl.program_id(0) // BLOCKS * ROWS + tl.arange(0, ROWS)[:, None]
    lanes, first = tl.arange(0, padded(COUNT) * COLS), tl.program_id(0) % BLOCKS * COLS
    stream, cols = lanes // COLS, first + lanes % COLS
    is_row = rows < tokens
    is_lane = (stream < COUNT) & in_bounds(cols, HIDDEN, COLS)
    pdl_wait()
    x = read(at(normed, rows, stream[None, :], cols[None, :]), is_row & is_lane[None, :])
    acc = zero_acc(ROWS, padded(COUNT) * COLS, DEPTH)
    for start in range(0, RANK, DEPTH):
        inner = start + k_offsets(DEPTH)
        inputs = read(at(active, rows, inner), is_row & in_bounds(inner, RANK, DEPTH))
        weights = weight_tile(up, stream * HIDDEN + cols, is_lane, 0, inner, RANK, DEPTH)
        acc = accumulate(acc, inputs, weights)
    mean = tl.sum((sigmoid(acc) * x).reshape(ROWS, padded(COUNT), COLS), 1) * (1 / COUNT)
    own = first + tl.arange(0, COLS)[None, :]
    write(at(out, rows, own), cast_like(mean, out), is_row & in_bounds(own, HIDDEN, COLS))


def hyper_triton(
    streams: Tensor,
    result: Tensor | None,
    inject: Tensor | None,
    norm_weight: Tensor,
    down: Tensor,
    up: Tensor,
    mailbox: Tensor,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    (tokens, count, hidden), rank = streams.shape, up.shape[1]
    new_streams, out, new_inject = results = _fake(streams)
    if tokens == 1:
        hyper_one((streams, result, inject), (norm_weight, down, up), mailbox, results, eps)
        return results
    scales = streams.new_empty(tokens, count, dtype=torch.float32)
    if tokens <= FEW_TOKENS:
        low, tiles = scales.new_empty(tokens, count, len(down)), _DOWN.fitted(streams)
        _hyper_down.launch(
            (count, tiles.rows // _SCALED_ROWS + ceil_div(rank + count, tiles.cols)), tiles,
            streams, result, inject, norm_weight, down, new_streams, scales, low, tokens,
            HIDDEN=hidden, OUTPUTS=rank + count, EPS=eps, SCALED_ROWS=_SCALED_ROWS,
        )  # fmt: skip
        tiles = _MIX.fitted(streams)
        _hyper_mix.launch(
            (ceil_div(hidden, tiles.cols) + 1,), tiles,
            new_streams, scales, low, norm_weight, up, out, new_inject, tokens,
            COUNT=count, HIDDEN=hidden, RANK=rank,
        )  # fmt: skip
        return results

    normed, active = torch.empty_like(new_streams), streams.new_empty(tokens, rank)
    _hyper_norm.launch(
        (tokens * count,), _NORM, streams, result, inject, norm_weight, new_streams, scales, normed,
        COUNT=count, HIDDEN=hidden, EPS=eps,
    )  # fmt: skip
    low, tiles = F.linear(normed.flatten(1), down), tiles_for(_UP, tokens, streams)
    _hyper_activate.launch((tokens,), _ACTIVATE, low, active, new_inject, COUNT=count, RANK=rank)
    _hyper_up.launch(
        (ceil_div(tokens, tiles.rows) * ceil_div(hidden, tiles.cols),), tiles,
        active, up, normed, out, tokens, COUNT=count, HIDDEN=hidden, RANK=rank,
    )  # fmt: skip
    return results


def _fake(streams: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    tokens, count, hidden = streams.shape
    new = streams.new_empty
    return new(tokens, count, hidden), new(tokens, hidden), new(tokens, count)


hyper = torch.library.custom_op(
    "qwen4exp::hyper", reference_or_triton(hyper_reference, hyper_triton), mutates_args=()
)
hyper.register_fake(_fake)
graphsplit.allow_padding(hyper)
