"""All experts for one token, as two GEMVs. `moe_tail` has the op and its reference."""

from collections.abc import Sequence

import torch
from torch import Tensor

from graphsplit_passes.kernels.gemm import accumulate, k_offsets, preload_tiles, zero_acc
from graphsplit_passes.kernels.launch import Kernel, Tiles, ceil_div, device_function, tiles_for, tl
from graphsplit_passes.kernels.tiles import (
    at,
    cast_like,
    in_bounds,
    pdl_wait,
    read,
    read_float,
    sigmoid,
    silu,
    write,
)
from qwen4exp.ops.fp8 import BLOCK

# The keys are the bytes of a routed expert's weight.
_GATE_UP = {1: Tiles(1, 4, 256, 1, unroll=2), torch.inf: Tiles(1, 1, 256, 1, unroll=5)}
_DOWN = {1: Tiles(1, 4, 1024, 4, early=2), torch.inf: Tiles(1, 2, 256, 1)}


@device_function
def shared_inputs(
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
    return x * sigmoid(read_float(at(shared_gate, rows, 0), is_row))


@device_function
def _spread(
    values: tl.tuple, START: tl.constexpr, DEPTH: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Return a [1, DEPTH] tile, from `START` on, of a row that repeats each value `WIDTH` times.

    A gather would get a layout of its own, and pass through shared memory.
    """
    tile = tl.full((1, DEPTH), 0, values[0].dtype) + values[START // WIDTH]
    for index in tl.static_range(START // WIDTH + 1, len(values)):
        if index * WIDTH < START + DEPTH:
            tile = tl.where(k_offsets(DEPTH) < index * WIDTH - START, tile, values[index])
    return tile


@device_function
def _in_eights(DEPTH: tl.constexpr) -> tl.tensor:
    """Return `k_offsets` that give a thread 8 FP8 weights, as it has 8 inputs, and not 16."""
    return tl.max_contiguous(tl.arange(0, DEPTH), 8)[None, :]


@Kernel
def _moe_gate_up(
    x: tl.tuple,
    topk_ids: tl.tuple,
    topk_weights: tl.tuple,
    weight: tl.tuple,
    scales: tl.tuple,
    gate: tl.tuple,
    up: tl.tuple,
    shared_gate: tl.tuple,
    out: tl.tuple,
    shared_out: tl.tuple,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    SHARED: tl.constexpr,
    BLOCK: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """Run the gate and up projections of one token's experts as GEMVs, with a fused SwiGLU.

    The results are scaled by their routing weights. The first program does the shared expert's.
    """
    BLOCKS: tl.constexpr = (OUTPUTS + COLS - 1) // COLS
    rank, first = (tl.program_id(0) - 1) // BLOCKS, (tl.program_id(0) - 1) % BLOCKS * COLS
    cols = first + tl.arange(0, COLS)
    is_col = in_bounds(cols, OUTPUTS, COLS)
    pdl_wait()
    if tl.program_id(0) == 0:
        for offset in range(0, SHARED, DEPTH):
            own = offset + tl.arange(0, DEPTH)
            active = shared_inputs(gate, up, shared_gate, 0, own, rank <= 0, own < SHARED)
            write(at(shared_out, own), cast_like(active, shared_out), own < SHARED)
        return
    expert, factor = tl.load(at(topk_ids, 0, rank)), tl.load(at(topk_weights, 0, rank))
    if expert < 0:
        return
    accs = zero_acc(1, COLS, DEPTH), zero_acc(1, COLS, DEPTH)
    for start in tl.range(0, INPUTS, DEPTH, loop_unroll_factor=UNROLL):
        inner = start + _in_eights(DEPTH)
        is_inner = in_bounds(inner, INPUTS, DEPTH)
        inputs = read_float(at(x, 0, inner), is_inner)
        sums: tl.tuple = ()
        for part in tl.static_range(2):
            place = at(weight, expert, part * OUTPUTS + cols[:, None], inner)
            scaled = inputs
            if scales is not None:
                row = part * ((OUTPUTS + BLOCK - 1) // BLOCK) + first // BLOCK
                factors: tl.tuple = ()
                for offset in tl.static_range(0, DEPTH, BLOCK):
                    block = tl.minimum(start + offset, INPUTS - 1) // BLOCK
                    factors += (tl.load(at(scales, expert, row, block)),)
                scaled *= _spread(factors, 0, DEPTH, BLOCK)
            sums += (accumulate(accs[part], scaled, read(place, is_col[:, None] & is_inner)),)
        accs = sums
    result = silu(tl.sum(accs[0], 1)) * tl.sum(accs[1], 1) * factor
    write(at(out, rank, cols), cast_like(result, out), is_col)


@Kernel
def _moe_down(
    inputs: tl.tuple,
    shared_input: tl.tuple,
    weight: tl.tuple,
    topk_ids: tl.tuple,
    down: tl.tuple,
    scales: tl.tuple,
    out: tl.tuple,
    TOP_K: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Run the down projections of one token's experts, and of the shared one, as a single GEMV.

    The launch before this one made their `inputs`, and so had `topk_ids` already. That lets the
    first weights be preloaded under PDL.
    """
    first = tl.program_id(0) * COLS
    cols = first + tl.arange(0, COLS)
    is_col = in_bounds(cols, OUTPUTS, COLS)
    # Each expert's part is padded to whole blocks, so that the scales repeat evenly.
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    PART: tl.constexpr = WIDTH if scales is None else BLOCKS * BLOCK
    STEPS: tl.constexpr = (TOP_K * PART + DEPTH - 1) // DEPTH
    chosen: tl.tuple = ()
    factors: tl.tuple = ()
    for rank in tl.static_range(TOP_K):
        chosen += (tl.load(at(topk_ids, 0, rank)),)
    shared = preload_tiles(weight, cols, is_col, 0, INPUTS, DEPTH, 1, INPUTS)
    tiles: tl.tuple = ()
    for step in tl.static_range(STEPS):
        if step == min(EARLY, STEPS - 1):
            pdl_wait()
        flat, expert = step * DEPTH + k_offsets(DEPTH), _spread(chosen, step * DEPTH, DEPTH, PART)
        is_held = (expert >= 0) & (flat < TOP_K * PART) & in_bounds(flat % PART, WIDTH, PART)
        place = at(down, expert, cols[:, None], flat % PART)
        tiles += ((read(place, is_col[:, None] & is_held), is_held),)
    for index in tl.static_range(0 if scales is None else TOP_K * BLOCKS):
        held = tl.maximum(chosen[index // BLOCKS], 0)
        factors += (tl.load(at(scales, held, first // BLOCK, index - index // BLOCKS * BLOCKS)),)
    acc = zero_acc(1, COLS, DEPTH)
    for step in tl.static_range(len(shared)):
        inner = step * DEPTH + k_offsets(DEPTH)
        acc = accumulate(acc, read(at(shared_input, inner), inner < INPUTS), shared[step])
    for step in tl.static_range(STEPS):
        flat = step * DEPTH + k_offsets(DEPTH)
        x = read_float(at(inputs, flat // PART, flat % PART), tiles[step][1])
        if scales is not None:
            x *= _spread(factors, step * DEPTH, DEPTH, BLOCK)
        acc = accumulate(acc, x, tiles[step][0])
    write(at(out, 0, cols), cast_like(tl.sum(acc, 1), out), is_col)


def moe_one(
    x: Tensor,
    topk_ids: Tensor,
    routed: Sequence[Tensor],
    weights: Tensor,
    shared: tuple[Tensor, Tensor, Tensor, Tensor],
) -> Tensor:
    """Take the routed experts' weights and scales, and the shared expert's tensors, in groups."""
    gate_up, down, gate_up_scales, down_scales = routed
    (*activations, weight), (_, top_k), (_, hidden, width) = shared, topk_ids.shape, down.shape
    inner, shared_inner = x.new_empty(top_k, width), x.new_empty(weight.shape[1])
    first, second = (tiles_for(table, down.itemsize, x) for table in (_GATE_UP, _DOWN))
    _moe_gate_up.launch(
        (1 + top_k * ceil_div(width, first.cols),), first,
        x, topk_ids, weights, gate_up, gate_up_scales, *activations, inner, shared_inner,
        OUTPUTS=width, INPUTS=hidden, SHARED=len(shared_inner), BLOCK=BLOCK,
    )  # fmt: skip
    out = x.new_empty(1, hidden)
    _moe_down.launch(
        (ceil_div(hidden, second.cols),), second,
        inner, shared_inner, weight, topk_ids, down, down_scales, out,
        TOP_K=top_k, OUTPUTS=hidden, INPUTS=len(shared_inner), WIDTH=width, BLOCK=BLOCK,
    )  # fmt: skip
    return out
