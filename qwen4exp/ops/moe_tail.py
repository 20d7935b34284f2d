"""The end of an MoE block, as an epilogue of the routed experts.

For a few tokens, the kernel of the shared expert's last product adds up the routed experts' outputs
too, and for one token it also works them out. For more, one kernel adds them up and prepares that
product's input, and cuBLAS adds the product to its result.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import graphsplit
from qwen4exp.ops.experts import add_expert_products, experts, experts_reference, experts_triton
from qwen4exp.ops.fp8 import BLOCK
from qwen4exp.ops.gemm import (
    add_products,
    computed_once,
    depths,
    early_tiles,
    no_products,
    prefetch_tiles,
    summed,
)
from qwen4exp.ops.kernel import Kernel, Tiles, ceil_div, either, followed_by, inline, tiles_for, tl
from qwen4exp.ops.tiles import at, below, read, read_float, rounded, silu, take_turn, write

# By tokens.
_TILES = {
    1: Tiles(1, 2, 256, 1, unroll=10),
    16: Tiles(16, 32, 128, 8, prefetches=5),
}
_SUM = Tiles(cols=256, warps=1)


def mixture(
    routed: Tensor, weights: Tensor, gate: Tensor, up: Tensor, weight: Tensor, share: Tensor
) -> Tensor:
    """`routed` is [tokens, top_k, hidden] and `weights` [tokens, top_k].

    The rest is the shared expert's: twice [tokens, width], [hidden, width] and [tokens, 1].
    """
    shared = F.linear(F.silu(gate) * up, weight)
    return (weights[..., None] * routed).sum(1).addcmul(share.sigmoid().expand_as(shared), shared)


moe_tail_reference = followed_by(experts_reference, mixture)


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


@inline
def _routed_products(
    weights: tl.tuple,
    inputs: tl.tuple,
    chosen: tl.tuple,
    down: tl.tuple,
    scales: tl.tuple,
    first: tl.tensor,
    is_col: tl.tensor,
    TOP_K: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
    UNROLL: tl.constexpr,
) -> tl.tensor:
    """`_routed_sum` for one token, from the `inputs` of its experts' last products."""
    total = no_products(1, is_col.shape[0], DEPTH)
    for rank in tl.range(TOP_K, loop_unroll_factor=UNROLL):
        expert, share = tl.load(at(chosen, 0, rank)), tl.load(at(weights, 0, rank))
        for start in tl.static_range(0, INPUTS, DEPTH):
            inner = start + depths(DEPTH)
            is_inner = below(inner, INPUTS, DEPTH) & (expert >= 0)
            x = read_float(at(inputs, 0, rank, inner), is_inner) * share
            corner, mask = (tl.maximum(expert, 0), first, start), is_col[:, None] & is_inner
            total = add_expert_products(
                total, x, down, scales, corner, mask, 0, OUTPUTS, INPUTS, BLOCK, False
            )
    return total


@inline
def _shared_inputs(
    gate: tl.tuple,
    up: tl.tuple,
    share: tl.tuple,
    rows: tl.tensor,
    cols: tl.tensor,
    is_row: tl.tensor,
    is_col: tl.tensor,
) -> tl.tensor:
    """Its share scales them, since the product is linear in them."""
    x = silu(read_float(at(gate, rows, cols), is_row & is_col))
    x *= read(at(up, rows, cols), is_row & is_col)
    return x * tl.sigmoid(read_float(at(share, rows, 0), is_row))


@Kernel
def _moe_tail(
    routed: tl.tuple,
    weights: tl.tuple,
    gate: tl.tuple,
    up: tl.tuple,
    share: tl.tuple,
    weight: tl.tuple,
    chosen: tl.tuple,
    down: tl.tuple,
    scales: tl.tuple,
    out: tl.tuple,
    tokens: tl.int32,
    TOP_K: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROUTED_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
    UNROLL: tl.constexpr,
    PREFETCHES: tl.constexpr,
) -> None:
    """For one token, `routed` has yet to go through `down`."""
    first = tl.program_id(0) * COLS
    rows, cols = tl.arange(0, ROWS)[:, None], first + tl.arange(0, COLS)
    is_row, is_col = rows < tokens, below(cols, OUTPUTS, COLS)
    prefetch_tiles(weight, first, 0, OUTPUTS, min(PREFETCHES * DEPTH, INPUTS), COLS)
    tiles = early_tiles(weight, cols, is_col, 0, INPUTS, DEPTH, 1, INPUTS)
    take_turn()
    if ROWS == 1:
        added = _routed_products(
            weights, routed, chosen, down, scales, first, is_col,
            TOP_K, OUTPUTS, ROUTED_WIDTH, BLOCK, DEPTH, UNROLL,
        )  # fmt: skip
    else:
        added = _routed_sum(weights, routed, rows, cols[None, :], is_row, is_col[None, :], TOP_K)
    inputs: tl.tuple = ()
    for step in tl.static_range(len(tiles)):
        inner = step * DEPTH + depths(DEPTH)
        x = _shared_inputs(gate, up, share, rows, inner, is_row, below(inner, INPUTS, DEPTH))
        inputs += (x if ROWS == 1 else computed_once(x),)
    total = no_products(ROWS, COLS, DEPTH)
    for step in tl.static_range(len(tiles)):
        total = add_products(total, inputs[step], tiles[step])
    result = rounded(summed(total + added, ROWS), out)
    write(at(out, rows, cols[None, :]), result, is_row & is_col[None, :])


@Kernel
def _moe_sum(
    routed: tl.tuple,
    weights: tl.tuple,
    gate: tl.tuple,
    up: tl.tuple,
    share: tl.tuple,
    inputs: tl.tuple,
    out: tl.tuple,
    TOP_K: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    take_turn()
    BLOCKS: tl.constexpr = (max(OUTPUTS, INPUTS) + COLS - 1) // COLS
    row, cols = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS * COLS + depths(COLS)
    total = _routed_sum(weights, routed, row, cols, row >= 0, cols < OUTPUTS, TOP_K)
    x = _shared_inputs(gate, up, share, row, cols, row >= 0, cols < INPUTS)
    write(at(out, row, cols), rounded(total, out), cols < OUTPUTS)
    write(at(inputs, row, cols), rounded(x, inputs), cols < INPUTS)


def moe_tail_triton(*args: Any) -> Tensor:
    """Takes the arguments of `experts`, and then those of `mixture`."""
    *own, weights, gate, up, weight, share = args
    x, chosen, _, down, _, scales, _ = own
    (tokens, top_k), (hidden, width) = chosen.shape, weight.shape
    routed, out = experts_triton(*own, stops_halfway=tokens == 1), x.new_empty(tokens, hidden)  # type: ignore[misc]
    given, sizes = (routed, weights, gate, up, share), (top_k, hidden, width)
    if tokens <= max(_TILES):
        tiles, tensors = tiles_for(_TILES, tokens, x), (*given, weight, chosen, down, scales, out)
        grid = (ceil_div(hidden, tiles.cols),)
        _moe_tail(grid, tiles, *tensors, tokens, *sizes, down.shape[2], BLOCK)
        return out
    inputs, grid = x.new_empty(tokens, width), (tokens * ceil_div(max(hidden, width), _SUM.cols),)
    _moe_sum(grid, _SUM, *given, inputs, out, *sizes)
    return out.addmm_(inputs, weight.T)


def _fake(x: Tensor, *others: Any) -> Tensor:
    if others[-1].shape != (x.shape[0], 1):
        raise ValueError("the kernel takes one share for each token")
    return x.new_empty(x.shape)


moe_tail = torch.library.custom_op(
    "qwen4exp::moe_tail", either(moe_tail_reference, moe_tail_triton), mutates_args=()
)
moe_tail.register_fake(_fake)
graphsplit.allow_padding(moe_tail)
graphsplit.epilogue(experts, fused=moe_tail)(mixture)
