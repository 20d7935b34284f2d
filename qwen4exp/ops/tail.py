"""The end of an MoE block, as an epilogue of the shared expert's last projection.

That product has a program for each tile of the block's result, where the routed experts' have one
for each expert. So it can add up their outputs with no launch in between.
"""

import torch
from torch import Tensor

import graphsplit
from qwen4exp.ops.launching import Kernel, Tiles, ceil_div, either, followed_by, tiles_for, tl
from qwen4exp.ops.linear import linear, linear_reference, products
from qwen4exp.ops.tiles import at, below, prefetch, read_float, rounded, take_turn

# By tokens.
_TILES = {
    1: Tiles(1, 4, 1024, 4, prefetches=True),
    16: Tiles(16, 16, 128, 2, 4, prefetches=True),
    256: Tiles(32, 64, 64, 4, 3),
    torch.inf: Tiles(64, 128, 64, 4, 3),
}


def mixture(shared: Tensor, weights: Tensor, routed: Tensor, gate: Tensor) -> Tensor:
    """`routed` is [tokens, top_k, hidden], `weights` [tokens, top_k] and `gate` [tokens, 1]."""
    return (weights[..., None] * routed).sum(1).addcmul(gate.sigmoid().expand_as(shared), shared)


moe_tail_reference = followed_by(linear_reference, mixture)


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
    PREFETCHES: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (OUTPUTS + COLS - 1) // COLS
    rows = tl.program_id(0) // BLOCKS * ROWS + tl.arange(0, ROWS)[:, None]
    cols = tl.program_id(0) % BLOCKS * COLS + tl.arange(0, COLS)
    is_row, is_col = rows < tokens, below(cols, OUTPUTS, COLS)
    if PREFETCHES:
        prefetch(at(weight, cols[:, None]), is_col[:, None], INPUTS)
    take_turn()
    mask, total = is_row & is_col[None, :], tl.zeros((ROWS, COLS), tl.float32)
    for rank in tl.static_range(TOP_K):
        share = read_float(at(weights, rows, rank), is_row)
        total += share * read_float(at(routed, rows, rank, cols[None, :]), mask)
    share = tl.sigmoid(read_float(at(gate, rows, 0), is_row))
    total += share * products(
        x, weight, rows, cols, is_row, is_col, 0, INPUTS, GATED, DEPTH, UNROLL
    )
    tl.store(at(out, rows, cols[None, :]), rounded(total, out), mask)


def moe_tail_triton(
    x: Tensor, weight: Tensor, gated: bool, weights: Tensor, routed: Tensor, gate: Tensor
) -> Tensor:
    (tokens, top_k), tiles = weights.shape, tiles_for(_TILES, len(x), x)
    out = x.new_empty(tokens, len(weight))
    grid = (ceil_div(tokens, tiles.rows) * ceil_div(len(weight), tiles.cols),)
    _moe_tail(
        grid, tiles, x, weight, weights, routed, gate, out, tokens, top_k, *weight.shape, gated
    )
    return out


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
