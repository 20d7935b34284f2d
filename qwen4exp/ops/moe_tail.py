"""The end of an MoE block, fused as an epilogue of the routed experts.

For a few tokens, the kernel of the shared expert's down projection also sums the routed experts'
outputs. For one token, it runs their down projections too. For more tokens, one kernel sums the
outputs and prepares the shared expert's activation, and cuBLAS adds its down projection.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import graphsplit
from graphsplit_passes.kernels.gemm import (
    accumulate,
    k_offsets,
    materialize,
    prefetch_tiles,
    preload_tiles,
    reduce_acc,
    zero_acc,
)
from graphsplit_passes.kernels.launch import Kernel, Tiles, ceil_div, device_function, tiles_for, tl
from graphsplit_passes.kernels.tiles import (
    at,
    cast_like,
    in_bounds,
    pdl_wait,
    read,
    read_float,
    silu,
    write,
)
from qwen4exp.ops.bodies import reference_or_triton, with_epilogue
from qwen4exp.ops.experts import add_expert_products, experts, experts_reference, experts_triton
from qwen4exp.ops.fp8 import BLOCK

# The keys are the most tokens.
_TILES = {
    1: Tiles(1, 2, 256, 1, unroll=10),
    16: Tiles(16, 32, 128, 8, prefetches=5),
}
_SUM = Tiles(cols=256, warps=1)


def mixture(
    routed: Tensor, weights: Tensor, gate: Tensor, up: Tensor, weight: Tensor, shared_gate: Tensor
) -> Tensor:
    """Return the weighted sum of the routed experts, plus the gated shared expert.

    `routed` is [tokens, top_k, hidden], and `weights` is [tokens, top_k]. The rest belongs to the
    shared expert: `gate` and `up` are [tokens, width], `weight` is [hidden, width], and
    `shared_gate` is [tokens, 1].
    """
    shared = F.linear(F.silu(gate) * up, weight)
    return (
        (weights[..., None] * routed)
        .sum(1)
        .addcmul(shared_gate.sigmoid().expand_as(shared), shared)
    )


moe_tail_reference = with_epilogue(experts_reference, mixture)


@device_function
def _routed_sum(
    weights: tl.tuple,
    routed: tl.tuple,
    rows: tl.tensor,
    cols: tl.tensor,
    is_row: tl.tensor,
    is_col: tl.tensor,
    TOP_K: tl.constexpr,
) -> tl.tensor:
    acc = 0.0
    for rank in tl.static_range(TOP_K):
        outputs = read_float(at(routed, rows, rank, cols), is_row & is_col)
        acc += outputs * read_float(at(weights, rows, rank), is_row)
    return materialize(acc)


@device_function
def _routed_products(
    weights: tl.tuple,
    inputs: tl.tuple,
    topk_ids: tl.tuple,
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
    """Compute `_routed_sum` for one token, from the `inputs` of its experts' down projections."""
    acc = zero_acc(1, is_col.shape[0], DEPTH)
    for rank in tl.range(TOP_K, loop_unroll_factor=UNROLL):
        expert, routing_weight = tl.load(at(topk_ids, 0, rank)), tl.load(at(weights, 0, rank))
        for start in tl.static_range(0, INPUTS, DEPTH):
            inner = start + k_offsets(DEPTH)
            is_inner = in_bounds(inner, INPUTS, DEPTH) & (expert >= 0)
            x = read_float(at(inputs, 0, rank, inner), is_inner) * routing_weight
            corner, mask = (tl.maximum(expert, 0), first, start), is_col[:, None] & is_inner
            acc = add_expert_products(
                acc, x, down, scales, corner, mask, 0, OUTPUTS, INPUTS, BLOCK, False
            )
    return acc


@device_function
def _shared_inputs(
    gate: tl.tuple,
    up: tl.tuple,
    shared_gate: tl.tuple,
    rows: tl.tensor,
    cols: tl.tensor,
    is_row: tl.tensor,
    is_col: tl.tensor,
) -> tl.tensor:
    """Return the shared expert's SwiGLU times its gate, which commutes with the projection."""
    x = silu(read_float(at(gate, rows, cols), is_row & is_col))
    x *= read(at(up, rows, cols), is_row & is_col)
    return x * tl.sigmoid(read_float(at(shared_gate, rows, 0), is_row))


@Kernel
def _moe_tail(
    routed: tl.tuple,
    weights: tl.tuple,
    gate: tl.tuple,
    up: tl.tuple,
    shared_gate: tl.tuple,
    weight: tl.tuple,
    topk_ids: tl.tuple,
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
    """Run the shared expert's down projection as a skinny GEMM, with the routed sum fused in.

    For one token, `routed` has yet to go through `down`. The weights are preloaded under PDL.
    Shared experts: Dai et al., "DeepSeekMoE: Towards Ultimate Expert Specialization in
    Mixture-of-Experts Language Models" (2024, arXiv:2401.06066).
    """
    first = tl.program_id(0) * COLS
    rows, cols = tl.arange(0, ROWS)[:, None], first + tl.arange(0, COLS)
    is_row, is_col = rows < tokens, in_bounds(cols, OUTPUTS, COLS)
    prefetch_tiles(weight, first, 0, OUTPUTS, min(PREFETCHES * DEPTH, INPUTS), COLS)
    tiles = preload_tiles(weight, cols, is_col, 0, INPUTS, DEPTH, 1, INPUTS)
    pdl_wait()
    if ROWS == 1:
        added = _routed_products(
            weights, routed, topk_ids, down, scales, first, is_col,
            TOP_K, OUTPUTS, ROUTED_WIDTH, BLOCK, DEPTH, UNROLL,
        )  # fmt: skip
    else:
        added = _routed_sum(weights, routed, rows, cols[None, :], is_row, is_col[None, :], TOP_K)
    inputs: tl.tuple = ()
    for step in tl.static_range(len(tiles)):
        inner = step * DEPTH + k_offsets(DEPTH)
        x = _shared_inputs(
            gate, up, shared_gate, rows, inner, is_row, in_bounds(inner, INPUTS, DEPTH)
        )
        inputs += (x if ROWS == 1 else materialize(x),)
    acc = zero_acc(ROWS, COLS, DEPTH)
    for step in tl.static_range(len(tiles)):
        acc = accumulate(acc, inputs[step], tiles[step])
    result = cast_like(reduce_acc(acc + added, ROWS), out)
    write(at(out, rows, cols[None, :]), result, is_row & is_col[None, :])


@Kernel
def _moe_sum(
    routed: tl.tuple,
    weights: tl.tuple,
    gate: tl.tuple,
    up: tl.tuple,
    shared_gate: tl.tuple,
    inputs: tl.tuple,
    out: tl.tuple,
    TOP_K: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """Sum the routed outputs, and compute the shared expert's gated SwiGLU.

    This is a plain elementwise fusion.
    """
    pdl_wait()
    BLOCKS: tl.constexpr = (max(OUTPUTS, INPUTS) + COLS - 1) // COLS
    row, cols = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS * COLS + k_offsets(COLS)
    acc = _routed_sum(weights, routed, row, cols, row >= 0, cols < OUTPUTS, TOP_K)
    x = _shared_inputs(gate, up, shared_gate, row, cols, row >= 0, cols < INPUTS)
    write(at(out, row, cols), cast_like(acc, out), cols < OUTPUTS)
    write(at(inputs, row, cols), cast_like(x, inputs), cols < INPUTS)


def moe_tail_triton(*args: Any) -> Tensor:
    """Take the arguments of `experts`, and then those of `mixture`."""
    *own, weights, gate, up, weight, shared_gate = args
    x, topk_ids, _, down, _, scales, _ = own
    (tokens, top_k), (hidden, width) = topk_ids.shape, weight.shape
    routed, out = experts_triton(*own, skips_down=tokens == 1), x.new_empty(tokens, hidden)  # type: ignore[misc]
    if tokens <= max(_TILES):
        tiles = tiles_for(_TILES, tokens, x)
        _moe_tail.launch(
            (ceil_div(hidden, tiles.cols),), tiles,
            routed, weights, gate, up, shared_gate, weight, topk_ids, down, scales, out, tokens,
            TOP_K=top_k, OUTPUTS=hidden, INPUTS=width, ROUTED_WIDTH=down.shape[2], BLOCK=BLOCK,
        )  # fmt: skip
        return out
    inputs = x.new_empty(tokens, width)
    _moe_sum.launch(
        (tokens * ceil_div(max(hidden, width), _SUM.cols),), _SUM,
        routed, weights, gate, up, shared_gate, inputs, out,
        TOP_K=top_k, OUTPUTS=hidden, INPUTS=width,
    )  # fmt: skip
    return out.addmm_(inputs, weight.T)


def _fake(x: Tensor, *others: Any) -> Tensor:
    if others[-1].shape != (x.shape[0], 1):
        raise ValueError("the kernel takes one share for each token")
    return x.new_empty(x.shape)


moe_tail = torch.library.custom_op(
    "qwen4exp::moe_tail", reference_or_triton(moe_tail_reference, moe_tail_triton), mutates_args=()
)
moe_tail.register_fake(_fake)
graphsplit.allow_padding(moe_tail)
graphsplit.epilogue(experts, fused=moe_tail)(mixture)
