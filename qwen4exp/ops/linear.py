"""Projections. A few tokens get a kernel that streams the weights, and more go to cuBLAS."""

import torch
import torch.nn.functional as F
from torch import Tensor

import graphsplit
from qwen4exp.ops.gemm import (
    add_products,
    depths,
    early_tiles,
    no_products,
    prefetch_tiles,
    summed,
    weight_tile,
)
from qwen4exp.ops.kernel import Kernel, Tiles, ceil_div, either, tiles_for, tl
from qwen4exp.ops.tiles import at, below, read, rounded, take_turn, write

# By tokens, then by the elements of the weight.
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
    """[tokens, inputs] and [outputs, inputs] -> [tokens, outputs]."""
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
    rows, cols = tl.arange(0, ROWS)[:, None], tl.program_id(0) * COLS + tl.arange(0, COLS)
    is_row, is_col = rows < tokens, below(cols, OUTPUTS, COLS)
    prefetch_tiles(
        weight, tl.program_id(0) * COLS, 0, OUTPUTS, min(PREFETCHES * DEPTH, INPUTS), COLS
    )
    early = early_tiles(weight, cols, is_col, 0, INPUTS, DEPTH, SPLITS, EARLY)
    take_turn()
    total = no_products(ROWS, COLS, DEPTH, SPLITS)
    firsts: tl.tuple = ()
    for step in tl.static_range(len(early)):
        inner = step * DEPTH + depths(DEPTH, SPLITS)
        firsts += (read(at(x, rows, inner), is_row & below(inner, INPUTS, DEPTH)),)
    for step in tl.static_range(len(early)):
        total = add_products(total, firsts[step], early[step])
    for start in tl.range(len(early) * DEPTH, INPUTS, DEPTH, loop_unroll_factor=UNROLL):
        inner = start + depths(DEPTH, SPLITS)
        weights = weight_tile(weight, cols, is_col, 0, inner, INPUTS, DEPTH)
        inputs = read(at(x, rows, inner), is_row & below(inner, INPUTS, DEPTH))
        total = add_products(total, inputs, weights)
    write(at(out, rows, cols[None, :]), rounded(summed(total, ROWS), out), is_row & is_col[None, :])


def linear_triton(x: Tensor, weight: Tensor) -> Tensor:
    tokens, (outputs, inputs) = x.shape[0], weight.shape
    table = next((table for most, table in _TILES.items() if tokens <= most), None)
    if table is None:
        return linear_reference(x, weight)
    out, tiles = x.new_empty(tokens, outputs), tiles_for(table, outputs * inputs, x)
    _linear((ceil_div(outputs, tiles.cols),), tiles, x, weight, out, tokens, outputs, inputs)
    return out


project = either(linear_reference, linear_triton)
"""For calls outside the model's graphs, which would pay for the dispatcher at every step."""
linear = torch.library.custom_op("qwen4exp::linear", project, mutates_args=())
linear.register_fake(lambda x, weight: x.new_empty(x.shape[0], weight.shape[0]))
graphsplit.allow_padding(linear)
