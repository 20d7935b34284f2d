"""Projections. A few tokens get a kernel that streams the weights, and more go to cuBLAS."""

import torch
import torch.nn.functional as F
from torch import Tensor

import graphsplit
from qwen4exp.ops.launching import Kernel, Tiles, ceil_div, either, inline, tiles_for, tl
from qwen4exp.ops.tiles import (
    add_products,
    at,
    below,
    no_products,
    prefetch,
    read,
    rounded,
    silu,
    summed,
    take_turn,
)

# By tokens, then by the elements of the weight.
_TILES = {
    1: {
        2**21: Tiles(1, 4, 1024, 4, prefetches=True),
        2**22: Tiles(1, 1, 512, 2, prefetches=True),
        2**24: Tiles(1, 2, 2048, 8, unroll=3),
        torch.inf: Tiles(1, 2, 512, 2),
    },
    16: {
        2**21: Tiles(16, 16, 128, 2, 4, prefetches=True),
        2**22: Tiles(16, 16, 256, 2, 4, prefetches=True),
        2**24: Tiles(16, 16, 512, 2, 4),
        torch.inf: Tiles(16, 64, 128, 4, 4),
    },
}
STREAMED_TOKENS = max(_TILES)


def linear_reference(x: Tensor, weight: Tensor, gated: bool) -> Tensor:
    """[tokens, inputs] and [outputs, inputs] -> [tokens, outputs].

    If `gated`, `x` is twice as wide, and the SiLU of its first half multiplies its second.
    """
    if gated:
        gate, up = x.chunk(2, 1)
        x = F.silu(gate) * up
    return F.linear(x, weight)


@inline
def inputs_of(
    x: tl.tuple,
    rows: tl.tensor,
    cols: tl.tensor,
    mask: tl.tensor,
    INPUTS: tl.constexpr,
    GATED: tl.constexpr,
) -> tl.tensor:
    inputs = read(at(x, rows, cols), mask)
    if GATED:
        inputs = silu(inputs.to(tl.float32)) * read(at(x, rows, INPUTS + cols), mask)
    return inputs


@inline
def products(
    x: tl.tuple,
    weight: tl.tuple,
    rows: tl.tensor,
    cols: tl.tensor,
    is_row: tl.tensor,
    is_col: tl.tensor,
    first: tl.tensor,
    INPUTS: tl.constexpr,
    GATED: tl.constexpr,
    DEPTH: tl.constexpr,
    UNROLL: tl.constexpr,
) -> tl.tensor:
    """For [ROWS, 1] rows and [COLS] columns, over the `INPUTS` inputs from `first` on."""
    ROWS: tl.constexpr = rows.shape[0]
    total = no_products(ROWS, cols.shape[0], DEPTH)
    for start in tl.range(0, INPUTS, DEPTH, loop_unroll_factor=UNROLL):
        inner = start + tl.arange(0, DEPTH)[None, :]
        is_inner = below(inner, INPUTS, DEPTH)
        weights = read(at(weight, cols[:, None], first + inner), is_col[:, None] & is_inner)
        inputs = inputs_of(x, rows, first + inner, is_row & is_inner, INPUTS, GATED)
        total = add_products(total, inputs, weights)
    return summed(total, ROWS)


@Kernel
def _linear(
    x: tl.tuple,
    weight: tl.tuple,
    out: tl.tuple,
    tokens: tl.int32,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
    UNROLL: tl.constexpr,
    PREFETCHES: tl.constexpr,
) -> None:
    """`out` is [tokens, parts, outputs]. Each part of a row of `x` has `INPUTS` elements."""
    rows = tl.arange(0, ROWS)[:, None]
    cols = tl.program_id(0) * COLS + tl.arange(0, COLS)
    is_row, is_col = rows < tokens, below(cols, OUTPUTS, COLS)
    first = tl.program_id(1) * INPUTS
    if PREFETCHES:
        prefetch(at(weight, cols[:, None], first), is_col[:, None], INPUTS)
    take_turn()
    total = products(x, weight, rows, cols, is_row, is_col, first, INPUTS, GATED, DEPTH, UNROLL)
    result = rounded(total, out)
    tl.store(at(out, rows, tl.program_id(1), cols[None, :]), result, is_row & is_col[None, :])


def partial_products(
    x: Tensor, weight: Tensor, out: Tensor, tiles: Tiles, gated: bool = False
) -> None:
    """For at most `tiles.rows` tokens. `out` is [tokens, parts, outputs], and its parts add up."""
    tokens, parts, outputs = out.shape
    grid = ceil_div(outputs, tiles.cols), parts
    _linear(grid, tiles, x, weight, out, tokens, outputs, weight.shape[1] // parts, gated)


def linear_triton(x: Tensor, weight: Tensor, gated: bool) -> Tensor:
    table = next((table for most, table in _TILES.items() if len(x) <= most), None)
    if table is None:
        return linear_reference(x, weight, gated)
    out = x.new_empty(len(x), len(weight))
    partial_products(x, weight, out[:, None], tiles_for(table, weight.numel(), x), gated)
    return out


linear = torch.library.custom_op(
    "qwen4exp::linear", either(linear_reference, linear_triton), mutates_args=()
)
linear.register_fake(lambda x, weight, _: x.new_empty(x.shape[0], weight.shape[0]))
graphsplit.allow_padding(linear)
