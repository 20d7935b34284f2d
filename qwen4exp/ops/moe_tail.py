"""The end of an MoE block, fused as an epilogue of the routed experts.

For a few tokens, the kernel of the shared expert's down projection also sums the routed experts'
outputs. For more tokens, one kernel sums the outputs and prepares the shared expert's activation,
and cuBLAS adds its down projection. `moe_one` has the kernels for one token.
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
    zero_acc,
)
from graphsplit_passes.kernels.launch import Kernel, Tiles, ceil_div, device_function, tl
from graphsplit_passes.kernels.tiles import (
    at,
    cast_like,
    in_bounds,
    pdl_wait,
    read_float,
    write,
)
from qwen4exp.ops.bodies import reference_or_triton, with_epilogue
from qwen4exp.ops.experts import experts, experts_reference, experts_triton
from qwen4exp.ops.moe_one import moe_one, shared_inputs

_FEW = Tiles(16, 32, 128, 8, prefetches=5)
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


@Kernel
def _moe_tail(
    routed: tl.tuple,
    weights: tl.tuple,
    gate: tl.tuple,
    up: tl.tuple,
    shared_gate: tl.tuple,
    weight: tl.tuple,
    out: tl.tuple,
    tokens: tl.int32,
    TOP_K: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
    PREFETCHES: tl.constexpr,
) -> None:
    """Run the shared expert's down projection as a skinny GEMM, with the routed sum fused in.

    The weights are preloaded under PDL. Shared experts: Dai et al., "DeepSeekMoE: Towards Ultimate
    Expert Specialization in Mixture-of-Experts Language Models" (2024, arXiv:2401.06066).
    """
    first = tl.program_id(0) * COLS
    rows, cols = tl.arange(0, ROWS)[:, None], first + tl.arange(0, COLS)
    is_row, is_col = rows < tokens, in_bounds(cols, OUTPUTS, COLS)
    prefetch_tiles(weight, first, 0, OUTPUTS, min(PREFETCHES * DEPTH, INPUTS), COLS)
    tiles = preload_tiles(weight, cols, is_col, 0, INPUTS, DEPTH, 1, INPUTS)
    pdl_wait()
    added = _routed_sum(weights, routed, rows, cols[None, :], is_row, is_col[None, :], TOP_K)
    inputs: tl.tuple = ()
    for step in tl.static_range(len(tiles)):
        inner = step * DEPTH + k_offsets(DEPTH)
        x = shared_inputs(
            gate, up, shared_gate, rows, inner, is_row, in_bounds(inner, INPUTS, DEPTH)
        )
        inputs += (materialize(x),)
    acc = zero_acc(ROWS, COLS, DEPTH)
    for step in tl.static_range(len(tiles)):
        acc = accumulate(acc, inputs[step], tiles[step])
    write(at(out, rows, cols[None, :]), cast_like(acc + added, out), is_row & is_col[None, :])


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
    x = shared_inputs(gate, up, shared_gate, row, cols, row >= 0, cols < INPUTS)
    write(at(out, row, cols), cast_like(acc, out), cols < OUTPUTS)
    write(at(inputs, row, cols), cast_like(x, inputs), cols < INPUTS)


def moe_tail_triton(*args: Any) -> Tensor:
    """Take the arguments of `experts`, and then those of `mixture`."""
    *own, weights, gate, up, weight, shared_gate = args
    x, topk_ids, *routed_weights, _ = own
    (tokens, top_k), (hidden, width) = topk_ids.shape, weight.shape
    if tokens == 1:
        return moe_one(x, topk_ids, routed_weights, weights, (gate, up, shared_gate, weight))
    routed, out = experts_triton(*own), x.new_empty(tokens, hidden)
    if tokens <= _FEW.rows:
        _moe_tail.launch(
            (ceil_div(hidden, _FEW.cols),), _FEW,
            routed, weights, gate, up, shared_gate, weight, out, tokens,
            TOP_K=top_k, OUTPUTS=hidden, INPUTS=width,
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
