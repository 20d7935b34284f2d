"""The end of an MoE block, as an epilogue of the shared expert's last projection.

For a few tokens, that product's kernel adds up the routed experts' outputs too. For more, one
kernel does so and prepares the product's gated input, and cuBLAS adds the product to its result.
"""

import torch
from torch import Tensor

import graphsplit
from qwen4exp.ops.launching import (
    Kernel,
    Tiles,
    ceil_div,
    either,
    followed_by,
    inline,
    tiles_for,
    tl,
)
from qwen4exp.ops.linear import STREAMED_TOKENS, inputs_of, linear, linear_reference, products
from qwen4exp.ops.products import computed_once, depths, early_tiles, prefetch_tiles
from qwen4exp.ops.tiles import at, below, read_float, rounded, take_turn

# By tokens.
_TILES = {
    1: Tiles(1, 8, 128, 1, early=5),
    STREAMED_TOKENS: Tiles(16, 32, 128, 8, early=5, prefetches=5),
}
_SUM = Tiles(cols=256, warps=1)


def mixture(shared: Tensor, weights: Tensor, routed: Tensor, gate: Tensor) -> Tensor:
    """`routed` is [tokens, top_k, hidden], `weights` [tokens, top_k] and `gate` [tokens, 1]."""
    return (weights[..., None] * routed).sum(1).addcmul(gate.sigmoid().expand_as(shared), shared)


moe_tail_reference = followed_by(linear_reference, mixture)


@inline
def _routed_sum(
    weights: tl.tuple,
    routed: tl.tuple,
    rows: tl.tensor,
    cols: tl.tensor,
    is_row: tl.tensor,
    is_col: tl.tensor,
    TOP_K: tl.constexpr,
) -> tl.tensor:
    total = 0.0
    for rank in tl.static_range(TOP_K):
        outputs = read_float(at(routed, rows, rank, cols), is_row & is_col)
        total += outputs * read_float(at(weights, rows, rank), is_row)
    return computed_once(total)


@Kernel
def _moe_tail(
    x: tl.tuple,
    weight: tl.tuple,
    weights: tl.tuple,
    routed: tl.tuple,
    gate: tl.tuple,
    out: tl.tuple,
    tokens: tl.int32,
    TOP_K: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GATED: tl.constexpr,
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
    mask = is_row & is_col[None, :]
    total = _routed_sum(weights, routed, rows, cols[None, :], is_row, is_col[None, :], TOP_K)
    share = tl.sigmoid(read_float(at(gate, rows, 0), is_row))
    total += share * products(
        x, weight, early, rows, cols, is_row, is_col, INPUTS, GATED, DEPTH, UNROLL, SPLITS
    )
    tl.store(at(out, rows, cols[None, :]), rounded(total, out), mask)


@Kernel
def _moe_sum(
    x: tl.tuple,
    weights: tl.tuple,
    routed: tl.tuple,
    gate: tl.tuple,
    inputs: tl.tuple,
    out: tl.tuple,
    TOP_K: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GATED: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """The shared expert's gate scales its `inputs`, since the product is linear in them."""
    take_turn()
    BLOCKS: tl.constexpr = (max(OUTPUTS, INPUTS) + COLS - 1) // COLS
    row, cols = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS * COLS + depths(COLS)
    total = _routed_sum(weights, routed, row, cols, row >= 0, cols < OUTPUTS, TOP_K)
    share = tl.sigmoid(tl.load(at(gate, row, 0)).to(tl.float32))
    scaled = share * inputs_of(x, row, cols, cols < INPUTS, INPUTS, GATED)
    tl.store(at(out, row, cols), rounded(total, out), cols < OUTPUTS)
    tl.store(at(inputs, row, cols), rounded(scaled, inputs), cols < INPUTS)


def moe_tail_triton(
    x: Tensor, weight: Tensor, gated: bool, weights: Tensor, routed: Tensor, gate: Tensor
) -> Tensor:
    (tokens, top_k), (hidden, width) = weights.shape, weight.shape
    out, tail = x.new_empty(tokens, hidden), (weights, routed, gate)
    sizes = top_k, hidden, width, gated
    if tokens <= STREAMED_TOKENS:
        tiles = tiles_for(_TILES, tokens, x)
        _moe_tail((ceil_div(hidden, tiles.cols),), tiles, x, weight, *tail, out, tokens, *sizes)
        return out
    inputs, grid = x.new_empty(tokens, width), (tokens * ceil_div(max(hidden, width), _SUM.cols),)
    _moe_sum(grid, _SUM, x, *tail, inputs, out, *sizes)
    return out.addmm_(inputs, weight.T)


def _fake(
    x: Tensor, weight: Tensor, _: bool, weights: Tensor, routed: Tensor, gate: Tensor
) -> Tensor:
    if gate.shape != (x.shape[0], 1):
        raise ValueError("the kernel takes one gate for each token")
    return x.new_empty(x.shape[0], weight.shape[0])


moe_tail = torch.library.custom_op(
    "qwen4exp::moe_tail", either(moe_tail_reference, moe_tail_triton), mutates_args=()
)
moe_tail.register_fake(_fake)
graphsplit.allow_padding(moe_tail)
graphsplit.epilogue(linear, fused=moe_tail)(mixture)
