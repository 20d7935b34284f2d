"""The routed experts. No shape depends on the routing, so this op is captured with its piece."""

import torch
import torch.nn.functional as F
from torch import Tensor

import graphsplit
from graphsplit_passes.kernels.gemm import accumulate, dot, reduce_acc, zero_acc
from graphsplit_passes.kernels.launch import Kernel, Tiles, ceil_div, device_function, tiles_for, tl
from graphsplit_passes.kernels.tiles import (
    at,
    cast_like,
    in_bounds,
    pdl_wait,
    read,
    silu,
    span,
    write,
)
from qwen4exp.memory import slices
from qwen4exp.ops.bodies import reference_or_triton
from qwen4exp.ops.fp8 import BLOCK, dequantized

# The keys are the most tokens. The down projection uses the `rows` of the gate and up projection.
_GATE_UP = {
    1: Tiles(1, 1, 256, 1, unroll=5),
    4: Tiles(16, 32, 128, 2, 5),
    16: Tiles(16, 32, 128, 2, 3),
    256: Tiles(64, 64, 64, 4, 3),
    torch.inf: Tiles(128, 128, 64, 8, 4),
}
_DOWN = {
    1: Tiles(cols=16, depth=128, warps=4),
    4: Tiles(cols=32, depth=128, warps=2, stages=6),
    16: Tiles(cols=64, depth=128, warps=4, stages=4),
    256: Tiles(cols=128, depth=64, warps=4, stages=3),
    torch.inf: Tiles(cols=256, depth=64, warps=8, stages=4),
}
_FP8_GATE_UP = {
    1: Tiles(1, 4, 512, 1),
    4: Tiles(16, 16, 128, 1, 4),
    16: Tiles(16, 64, 128, 4, 4),
    256: Tiles(64, 64, 128, 4, 3),
    torch.inf: Tiles(128, 128, 128, 8, 3),
}
_FP8_DOWN = {
    1: Tiles(cols=16, depth=128, warps=2),
    16: Tiles(cols=64, depth=128, warps=4, stages=3),
    256: Tiles(cols=128, depth=128, warps=8, stages=3),
    torch.inf: Tiles(cols=128, depth=64, warps=4, stages=3),
}
_SORT = {256: Tiles(cols=2048, warps=8), torch.inf: Tiles(cols=8192, warps=16)}
_UNSORTED_TOKENS = 16


def tile_by_expert(topk_ids: Tensor, expert_count: int, tile_rows: int) -> tuple[Tensor, Tensor]:
    """Pack the assignments, which are (token, expert) pairs, into tiles that each have one expert.

    Return each assignment's row among all tiles, and each tile's expert. There are as many tiles as
    the worst routing would fill, so no token is ever dropped.
    """
    count, device = topk_ids.numel(), topk_ids.device
    in_order, order = topk_ids.flatten().sort(stable=True)
    bounds = torch.searchsorted(in_order, torch.arange(expert_count + 1, device=device))
    tiles = (bounds.diff() + tile_rows - 1) // tile_rows
    ends = tiles.cumsum(0)
    shift = (ends - tiles) * tile_rows - bounds[:-1]
    rows = torch.arange(count, device=device) + shift[in_order]

    most_tiles = (count + min(count, expert_count) * (tile_rows - 1)) // tile_rows
    owners = torch.searchsorted(ends[:-1], torch.arange(most_tiles, device=device), right=True)
    return rows.scatter(0, order, rows).view(topk_ids.shape), owners


def experts_reference(
    x: Tensor,
    topk_ids: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_scales: Tensor | None,
    down_scales: Tensor | None,
    is_partial: bool,
) -> Tensor:
    """Return the output of each token's experts, [tokens, top_k, hidden].

    `x` is [tokens, hidden], and `topk_ids` is [tokens, top_k]. `gate_up` is [experts, 2 * width,
    hidden], and `down` is [experts, hidden, width]. A token's experts are distinct. FP8 weights
    have float32 scales, in which the gate's blocks come first. If `is_partial`, other ranks hold
    some experts: their ids are -1, and their outputs are zero.
    """

    def transposed(weight: Tensor, scales: Tensor | None, owners: Tensor, parts: int) -> Tensor:
        if scales is None:
            return weight[owners].mT
        matrices, scales = (each[owners].unflatten(1, (parts, -1)) for each in (weight, scales))
        return dequantized(matrices, scales, x.dtype).flatten(1, 2).mT

    tile_rows = max(1, ceil_div(topk_ids.numel(), len(down)))
    rows, owners = tile_by_expert(topk_ids.clamp(min=0), len(down), tile_rows)
    tiles = x.new_zeros(len(owners), tile_rows, x.shape[1])
    tiles.flatten(0, 1)[rows] = x[:, None]
    for some in slices(len(owners), gate_up[0].numel()):
        gate, up = (tiles[some] @ transposed(gate_up, gate_up_scales, owners[some], 2)).chunk(2, -1)
        tiles[some] = (F.silu(gate) * up) @ transposed(down, down_scales, owners[some], 1)
    return tiles.flatten(0, 1)[rows].masked_fill(topk_ids[..., None] < 0, 0)


@Kernel
def _sort_by_expert(
    topk_ids: tl.tuple,
    order: tl.tuple,
    items: tl.tuple,
    assignments: tl.int32,
    item_count: tl.int32,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """Sort the assignments by expert with a counting sort, for the grouped GEMM.

    A program lists one expert's assignments in `order`, and cuts that range into work `items`.
    Expert `e` has the items from `assignments before its own // ROWS + e` on, and some are empty.
    No token is dropped, as in Gale et al., "MegaBlocks: Efficient Sparse Training with
    Mixture-of-Experts" (2022, arXiv:2211.15841).
    """
    pdl_wait()
    expert, lanes = tl.program_id(0), tl.arange(0, COLS)
    before = tl.zeros_like(lanes)
    for start in range(0, assignments, COLS):
        flat = start + lanes
        picks = read(at(topk_ids, flat), flat < assignments, -1)
        before += ((picks >= 0) & (picks < expert)).to(tl.int32)
    first = tl.sum(before)
    end = first
    for start in range(0, assignments, COLS):
        flat = start + lanes
        is_own = read(at(topk_ids, flat), flat < assignments, -1) == expert
        write(at(order, end + tl.cumsum(is_own.to(tl.int32)) - 1), flat, is_own)
        end += tl.sum(is_own.to(tl.int32))

    own = first // ROWS + expert
    stop = tl.where(expert == tl.num_programs(0) - 1, item_count, end // ROWS + expert + 1)
    for item in range(own, stop):
        tl.store(at(items, item, 0), expert)
        tl.store(at(items, item, 1), first + (item - own) * ROWS)
        tl.store(at(items, item, 2), end)


@device_function
def _sorted_item(
    order: tl.tuple, items: tl.tuple, item: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return a work item's expert, and [ROWS] of its assignments. -1 stands for none."""
    first, end = tl.load(at(items, item, 1)), tl.load(at(items, item, 2))
    places = first + tl.arange(0, ROWS)
    expert = tl.where(first < end, tl.load(at(items, item, 0)), -1)
    return expert, read(at(order, places), places < end, -1)


@device_function
def _unsorted_item(
    topk_ids: tl.tuple, item: tl.tensor, tokens: tl.tensor, TOP_K: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the same for few tokens, where an expert's first assignment serves all its tokens."""
    expert = tl.load(at(topk_ids, item // TOP_K, item % TOP_K))
    if ROWS == 1:
        return expert, tl.full((1,), item, tl.int32)
    else:
        rows, ranks = tl.arange(0, ROWS)[:, None], span(TOP_K)[None, :]
        picks = read(at(topk_ids, rows, ranks), (rows < tokens) & (ranks < TOP_K), -1)
        assignments = tl.max(tl.where(picks == expert, rows * TOP_K + ranks, -1), 1)
        is_first = tl.min(tl.where(assignments < 0, item, assignments)) == item
        return tl.where(is_first, expert, -1), assignments


@device_function
def add_expert_products(
    acc: tl.tensor,
    inputs: tl.tensor,
    weight: tl.tuple,
    scales: tl.tuple,
    corner: tl.tuple,
    mask: tl.tensor,
    PART: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    SWAPPED: tl.constexpr,
) -> tl.tensor:
    """Accumulate one tile of an expert's GEMM, and dequantize FP8 weights by their block scales.

    `corner` is the tile's expert, first output and first input. `PART` is 1 for the up projection,
    whose rows follow the gate's, and otherwise 0.
    """
    COLS: tl.constexpr = mask.shape[0]
    DEPTH: tl.constexpr = mask.shape[1]
    expert, first, start = corner
    cols, inner = first + tl.arange(0, COLS)[:, None], start + tl.arange(0, DEPTH)[None, :]
    weights = read(at(weight, expert, PART * OUTPUTS + cols, inner), mask)
    if scales is None:
        return accumulate(acc, inputs, weights)
    else:
        tl.static_assert(COLS <= BLOCK)
        block_row = PART * ((OUTPUTS + BLOCK - 1) // BLOCK) + first // BLOCK
        block_col = start // BLOCK if DEPTH <= BLOCK else tl.minimum(inner, INPUTS - 1) // BLOCK
        scale, weights = tl.load(at(scales, expert, block_row, block_col)), weights.to(tl.float32)
        if inputs.shape[0] == 1:
            return accumulate(acc, inputs, weights * scale)
        elif SWAPPED:
            return dot((weights * scale).to(inputs.dtype), tl.trans(inputs), acc)
        else:  # There are fewer products to scale than weights.
            tl.static_assert(DEPTH <= BLOCK)
            return acc + dot(inputs, tl.trans(weights.to(inputs.dtype))) * scale


@Kernel
def _expert_products(
    x: tl.tuple,
    weight: tl.tuple,
    scales: tl.tuple,
    out: tl.tuple,
    topk_ids: tl.tuple,
    order: tl.tuple,
    items: tl.tuple,
    tokens: tl.int32,
    TOP_K: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """Run one projection of all experts as a grouped GEMM, with a fused SwiGLU if `GATED`.

    `out` has a row for each assignment. So has `x`, except in the `GATED` projection, which gathers
    the tokens' rows. Each tile has one expert, and no token is dropped, as in Gale et al.,
    "MegaBlocks: Efficient Sparse Training with Mixture-of-Experts" (2022, arXiv:2211.15841).
    """
    pdl_wait()
    # Neighbouring programs share their rows of `x`, and then their expert.
    BLOCKS: tl.constexpr = (OUTPUTS + COLS - 1) // COLS
    item, first = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS * COLS
    cols = first + tl.arange(0, COLS)
    if order is None:
        expert, assignments = _unsorted_item(topk_ids, item, tokens, TOP_K, ROWS)
    else:
        expert, assignments = _sorted_item(order, items, item, ROWS)
    if expert < 0:
        return
    rows = (assignments // TOP_K if GATED else assignments)[:, None]
    is_row, is_col = assignments[:, None] >= 0, in_bounds(cols, OUTPUTS, COLS)
    acc, up = zero_acc(ROWS, COLS, DEPTH), zero_acc(ROWS, COLS, DEPTH)
    # Hopper's large products take only their left operand from registers, where FP8 is widened.
    SWAPPED: tl.constexpr = scales is not None and ROWS > 16
    if SWAPPED:
        acc, up = tl.trans(acc), tl.trans(up)
    for start in tl.range(0, INPUTS, DEPTH, loop_unroll_factor=UNROLL):
        inner = start + tl.arange(0, DEPTH)[None, :]
        is_inner, corner = in_bounds(inner, INPUTS, DEPTH), (expert, first, start)
        inputs, mask = read(at(x, rows, inner), is_row & is_inner), is_col[:, None] & is_inner
        acc = add_expert_products(
            acc, inputs, weight, scales, corner, mask, 0, OUTPUTS, INPUTS, BLOCK, SWAPPED
        )
        if GATED:
            up = add_expert_products(
                up, inputs, weight, scales, corner, mask, 1, OUTPUTS, INPUTS, BLOCK, SWAPPED
            )
    if SWAPPED:
        acc, up = tl.trans(acc), tl.trans(up)
    result = reduce_acc(acc, ROWS)
    if GATED:
        result = silu(result) * reduce_acc(up, ROWS)
    write(
        at(out, assignments[:, None], cols[None, :]),
        cast_like(result, out),
        is_row & is_col[None, :],
    )


def experts_triton(
    x: Tensor,
    topk_ids: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_scales: Tensor | None,
    down_scales: Tensor | None,
    is_partial: bool,
    skips_down: bool = False,
) -> Tensor:
    """An expert id of -1 is skipped, and its output is left unset unless `is_partial`.

    With `skips_down`, return the inputs of the down projection: [tokens, top_k, width].
    """
    (tokens, top_k), (expert_count, hidden, width) = topk_ids.shape, down.shape
    tables = (_GATE_UP, _DOWN) if down_scales is None else (_FP8_GATE_UP, _FP8_DOWN)
    first, second = (tiles_for(table, tokens, x) for table in tables)
    order = items = None
    item_count = assignments = tokens * top_k
    if tokens > min(_UNSORTED_TOKENS, first.rows):
        item_count = assignments // first.rows + expert_count
        order, items = topk_ids.new_empty(assignments), topk_ids.new_empty(item_count, 3)
        tiles = tiles_for(_SORT, tokens, x)._replace(rows=first.rows)
        _sort_by_expert.launch(
            (expert_count,), tiles, topk_ids.flatten(), order, items, assignments, item_count
        )

    def product(
        x: Tensor, weight: Tensor, scales: Tensor | None, tiles: Tiles, gated: bool
    ) -> Tensor:
        outputs = width if gated else hidden
        allocate = x.new_zeros if is_partial and not gated else x.new_empty
        out, grid = allocate(assignments, outputs), (item_count * ceil_div(outputs, tiles.cols),)
        _expert_products.launch(
            grid, tiles, x, weight, scales, out, topk_ids, order, items, tokens,
            TOP_K=top_k, OUTPUTS=outputs, INPUTS=x.shape[1], GATED=gated, BLOCK=BLOCK,
        )  # fmt: skip
        return out

    inner = product(x, gate_up, gate_up_scales, first, gated=True)
    if skips_down:
        return inner.view(tokens, top_k, width)
    out = product(inner, down, down_scales, second._replace(rows=first.rows), gated=False)
    return out.view(tokens, top_k, hidden)


experts = torch.library.custom_op(
    "qwen4exp::experts", reference_or_triton(experts_reference, experts_triton), mutates_args=()
)
experts.register_fake(lambda x, topk_ids, *_: x.new_empty(*topk_ids.shape, x.shape[1]))
graphsplit.allow_padding(experts)
