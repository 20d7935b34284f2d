"""Projections. A few tokens get a kernel that streams the weights, and more go to cuBLAS."""

import torch
import torch.nn.functional as F
from torch import Tensor

import graphsplit
from qwen4exp.ops.gemm import (
    accumulate,
    k_offsets,
    prefetch_tiles,
    preload_tiles,
    reduce_acc,
    weight_tile,
    zero_acc,
)
from qwen4exp.ops.kernel import Kernel, Tiles, ceil_div, reference_or_triton, tiles_for, tl
from qwen4exp.ops.tiles import at, cast_like, in_bounds, pdl_wait, read, write

# The keys are the most tokens, and then the most elements of the weight.
_TILES = {
    1: {
        2**23: Tiles(1, 2, 512, 2, early=5),
        2**24: Tiles(1, 2, 2048, 8, unroll=3),
        2**26: Tiles(1, 2, 512, 2, early=3),
        torch.inf: Tiles(1, 2, 512, 2),
    },
    16: {
        2**23: Tiles(16, 16, 512, 4, 4, splits=4, prefetches=5),
        2**24: Tiles(16, 16, 512, 2, 4, prefetches=4),
        2**26: Tiles(16, 128, 128, 8, 5),
        torch.inf: Tiles(16, 64, 128, 4, 4),
    },
}


def linear_reference(x: Tensor, weight: Tensor) -> Tensor:
    """Map x, [tokens, inputs], by a weight, [outputs, inputs], to [tokens, outputs]."""
    return F.linear(x, weight)


@Kernel
def _linear(
    x: tl.tuple,
    weight: tl.tuple,
    out: tl.tuple,
    tokens: tl.int32,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
    UNROLL: tl.constexpr,
    SPLITS: tl.constexpr,
    EARLY: tl.constexpr,
    PREFETCHES: tl.constexpr,
) -> None:
    """Multiply a few tokens by a weight: a GEMV for one, and a skinny GEMM for up to 16.

    Each program streams the weights of `COLS` outputs, and under PDL loads or prefetches the first
    of them early. With `SPLITS`, its warps share the reduction: see sliced-K in NVIDIA's CUTLASS
    guide, "Efficient GEMM in CUDA".
    """
    rows, cols = tl.arange(0, ROWS)[:, None], tl.program_id(0) * COLS + tl.arange(0, COLS)
    is_row, is_col = rows < tokens, in_bounds(cols, OUTPUTS, COLS)
    prefetch_tiles(
        weight, tl.program_id(0) * COLS, 0, OUTPUTS, min(PREFETCHES * DEPTH, INPUTS), COLS
    )
    early = preload_tiles(weight, cols, is_col, 0, INPUTS, DEPTH, SPLITS, EARLY)
    pdl_wait()
    acc = zero_acc(ROWS, COLS, DEPTH, SPLITS)
    firsts: tl.tuple = ()
    for step in tl.static_range(len(early)):
        inner = step * DEPTH + k_offsets(DEPTH, SPLITS)
        firsts += (read(at(x, rows, inner), is_row & in_bounds(inner, INPUTS, DEPTH)),)
    for step in tl.static_range(len(early)):
        acc = accumulate(acc, firsts[step], early[step])
    for start in tl.range(len(early) * DEPTH, INPUTS, DEPTH, loop_unroll_factor=UNROLL):
        inner = start + k_offsets(DEPTH, SPLITS)
        weights = weight_tile(weight, cols, is_col, 0, inner, INPUTS, DEPTH)
        inputs = read(at(x, rows, inner), is_row & in_bounds(inner, INPUTS, DEPTH))
        acc = accumulate(acc, inputs, weights)
    write(
        at(out, rows, cols[None, :]),
        cast_like(reduce_acc(acc, ROWS), out),
        is_row & is_col[None, :],
    )


def linear_triton(x: Tensor, weight: Tensor) -> Tensor:
    tokens, (outputs, inputs) = x.shape[0], weight.shape
    table = next((table for most, table in _TILES.items() if tokens <= most), None)
    if table is None:
        return linear_reference(x, weight)
    out, tiles = x.new_empty(tokens, outputs), tiles_for(table, outputs * inputs, x)
    grid = (ceil_div(outputs, tiles.cols),)
    _linear.launch(grid, tiles, x, weight, out, tokens, OUTPUTS=outputs, INPUTS=inputs)
    return out


project = reference_or_triton(linear_reference, linear_triton)
"""The op's body, for calls outside graphs, which would pay for the dispatcher at every step."""
linear = torch.library.custom_op("qwen4exp::linear", project, mutates_args=())
linear.register_fake(lambda x, weight: x.new_empty(x.shape[0], weight.shape[0]))
graphsplit.allow_padding(linear)
