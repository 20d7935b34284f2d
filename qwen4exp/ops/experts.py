"""The routed experts. No shape depends on the routing, so this op is captured with its piece."""

import torch
import torch.nn.functional as F
from torch import Tensor

import graphsplit
from qwen4exp.memory import slices
from qwen4exp.ops.fp8 import BLOCK, dequantized
from qwen4exp.ops.gemm import add_products, dot, no_products, summed
from qwen4exp.ops.kernel import Kernel, Tiles, ceil_div, either, inline, tiles_for, tl
from qwen4exp.ops.tiles import at, below, read, rounded, silu, span, take_turn, write

# By tokens. The second product has the rows of the first.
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


def tile_by_expert(chosen: Tensor, expert_count: int, tile_rows: int) -> tuple[Tensor, Tensor]:
    """Pack the choices into tiles that each serve one expert.

    Returns each choice's row among all tiles, and each tile's expert. There are as many tiles as
    the worst routing would fill, so no token is ever dropped.
    """
    count, device = chosen.numel(), chosen.device
    in_order, order = chosen.flatten().sort(stable=True)
    bounds = torch.searchsorted(in_order, torch.arange(expert_count + 1, device=device))
    tiles = (bounds.diff() + tile_rows - 1) // tile_rows
    ends = tiles.cumsum(0)
    shift = (ends - tiles) * tile_rows - bounds[:-1]
    rows = torch.arange(count, device=device) + shift[in_order]

    most_tiles = (count + min(count, expert_count) * (tile_rows - 1)) // tile_rows
    owners = torch.searchsorted(ends[:-1], torch.arange(most_tiles, device=device), right=True)
    return rows.scatter(0, order, rows).view(chosen.shape), owners


def experts_reference(
    x: Tensor,
    chosen: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_scales: Tensor | None,
    down_scales: Tensor | None,
    is_partial: bool,
) -> Tensor:
    """[tokens, hidden] and [tokens, top_k] -> each chosen expert's output: [tokens, top_k, hidden].

    `gate_up` is [experts, 2 * width, hidden], and `down` [experts, hidden, width]. A token's
    experts are distinct. FP8 weights have float32 scales, in which the gate's blocks come first.
    If `is_partial`, other ranks have some experts: those choices are -1, and give zeros.
    """

    def transposed(weight: Tensor, scales: Tensor | None, owners: Tensor, parts: int) -> Tensor:
        if scales is None:
            return weight[owners].mT
        matrices, scales = (each[owners].unflatten(1, (parts, -1)) for each in (weight, scales))
        return dequantized(matrices, scales, x.dtype).flatten(1, 2).mT

    tile_rows = max(1, ceil_div(chosen.numel(), len(down)))
    rows, owners = tile_by_expert(chosen.clamp(min=0), len(down), tile_rows)
    tiles = x.new_zeros(len(owners), tile_rows, x.shape[1])
    tiles.flatten(0, 1)[rows] = x[:, None]
    for some in slices(len(owners), gate_up[0].numel()):
        gate, up = (tiles[some] @ transposed(gate_up, gate_up_scales, owners[some], 2)).chunk(2, -1)
        tiles[some] = (F.silu(gate) * up) @ transposed(down, down_scales, owners[some], 1)
    return tiles.flatten(0, 1)[rows].masked_fill(chosen[..., None] < 0, 0)


@Kernel
def _sort_choices(
    chosen: tl.tuple,
    order: tl.tuple,
    items: tl.tuple,
    choices: tl.int32,
    item_count: tl.int32,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """A program lists one expert's choices in `order`, and cuts that range into `items`.

    Expert `e` has the items from `choices before its own // ROWS + e` on. Some are empty.
    """
    take_turn()
    expert, lanes = tl.program_id(0), tl.arange(0, COLS)
    before = tl.zeros_like(lanes)
    for start in range(0, choices, COLS):
        flat = start + lanes
        picks = read(at(chosen, flat), flat < choices, -1)
        before += ((picks >= 0) & (picks < expert)).to(tl.int32)
    first = tl.sum(before)
    end = first
    for start in range(0, choices, COLS):
        flat = start + lanes
        is_own = read(at(chosen, flat), flat < choices, -1) == expert
        write(at(order, end + tl.cumsum(is_own.to(tl.int32)) - 1), flat, is_own)
        end += tl.sum(is_own.to(tl.int32))

    own = first // ROWS + expert
    stop = tl.where(expert == tl.num_programs(0) - 1, item_count, end // ROWS + expert + 1)
    for item in range(own, stop):
        tl.store(at(items, item, 0), expert)
        tl.store(at(items, item, 1), first + (item - own) * ROWS)
        tl.store(at(items, item, 2), end)


@inline
def _sorted_item(
    order: tl.tuple, items: tl.tuple, item: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """An expert, and [ROWS] of its choices. -1 stands for none."""
    first, end = tl.load(at(items, item, 1)), tl.load(at(items, item, 2))
    places = first + tl.arange(0, ROWS)
    expert = tl.where(first < end, tl.load(at(items, item, 0)), -1)
    return expert, read(at(order, places), places < end, -1)


@inline
def _unsorted_item(
    chosen: tl.tuple, item: tl.tensor, tokens: tl.tensor, TOP_K: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """With few tokens an item is a choice, and the first choice of an expert serves them all."""
    expert = tl.load(at(chosen, item // TOP_K, item % TOP_K))
    if ROWS == 1:
        return expert, tl.full((1,), item, tl.int32)
    else:
        rows, ranks = tl.arange(0, ROWS)[:, None], span(TOP_K)[None, :]
        picks = read(at(chosen, rows, ranks), (rows < tokens) & (ranks < TOP_K), -1)
        choices = tl.max(tl.where(picks == expert, rows * TOP_K + ranks, -1), 1)
        is_first = tl.min(tl.where(choices < 0, item, choices)) == item
        return tl.where(is_first, expert, -1), choices


@inline
def add_expert_products(
    total: tl.tensor,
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
    """`corner` is the tile's expert, first output and first input. `PART` 1 follows the gate."""
    COLS: tl.constexpr = mask.shape[0]
    DEPTH: tl.constexpr = mask.shape[1]
    expert, first, start = corner
    cols, inner = first + tl.arange(0, COLS)[:, None], start + tl.arange(0, DEPTH)[None, :]
    weights = read(at(weight, expert, PART * OUTPUTS + cols, inner), mask)
    if scales is None:
        return add_products(total, inputs, weights)
    else:
        tl.static_assert(COLS <= BLOCK)
        block_row = PART * ((OUTPUTS + BLOCK - 1) // BLOCK) + first // BLOCK
        block_col = start // BLOCK if DEPTH <= BLOCK else tl.minimum(inner, INPUTS - 1) // BLOCK
        scale, weights = tl.load(at(scales, expert, block_row, block_col)), weights.to(tl.float32)
        if inputs.shape[0] == 1:
            return add_products(total, inputs, weights * scale)
        elif SWAPPED:
            return dot((weights * scale).to(inputs.dtype), tl.trans(inputs), total)
        else:  # There are fewer products to scale than weights.
            tl.static_assert(DEPTH <= BLOCK)
            return total + dot(inputs, tl.trans(weights.to(inputs.dtype))) * scale


@Kernel
def _expert_products(
    x: tl.tuple,
    weight: tl.tuple,
    scales: tl.tuple,
    out: tl.tuple,
    chosen: tl.tuple,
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
    """`out` has a row for each choice. So has `x`, except in the first, `GATED`, product."""
    take_turn()
    # Neighbouring programs share their rows of `x`, and then their expert.
    BLOCKS: tl.constexpr = (OUTPUTS + COLS - 1) // COLS
    item, first = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS * COLS
    cols = first + tl.arange(0, COLS)
    if order is None:
        expert, choices = _unsorted_item(chosen, item, tokens, TOP_K, ROWS)
    else:
        expert, choices = _sorted_item(order, items, item, ROWS)
    if expert < 0:
        return
    rows = (choices // TOP_K if GATED else choices)[:, None]
    is_row, is_col = choices[:, None] >= 0, below(cols, OUTPUTS, COLS)
    total, up = no_products(ROWS, COLS, DEPTH), no_products(ROWS, COLS, DEPTH)
    # Hopper's large products take only their left operand from registers, where FP8 is widened.
    SWAPPED: tl.constexpr = scales is not None and ROWS > 16
    if SWAPPED:
        total, up = tl.trans(total), tl.trans(up)
    for start in tl.range(0, INPUTS, DEPTH, loop_unroll_factor=UNROLL):
        inner = start + tl.arange(0, DEPTH)[None, :]
        is_inner, corner = below(inner, INPUTS, DEPTH), (expert, first, start)
        inputs, mask = read(at(x, rows, inner), is_row & is_inner), is_col[:, None] & is_inner
        total = add_expert_products(
            total, inputs, weight, scales, corner, mask, 0, OUTPUTS, INPUTS, BLOCK, SWAPPED
        )
        if GATED:
            up = add_expert_products(
                up, inputs, weight, scales, corner, mask, 1, OUTPUTS, INPUTS, BLOCK, SWAPPED
            )
    if SWAPPED:
        total, up = tl.trans(total), tl.trans(up)
    result = summed(total, ROWS)
    if GATED:
        result = silu(result) * summed(up, ROWS)
    write(at(out, choices[:, None], cols[None, :]), rounded(result, out), is_row & is_col[None, :])


def experts_triton(
    x: Tensor,
    chosen: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_scales: Tensor | None,
    down_scales: Tensor | None,
    is_partial: bool,
    stops_halfway: bool = False,
) -> Tensor:
    """A choice of -1 is skipped, and unless `is_partial`, its output is left unset.

    If it `stops_halfway`, it returns the inputs of `down`: [tokens, top_k, width].
    """
    (tokens, top_k), (expert_count, hidden, width) = chosen.shape, down.shape
    tables = (_GATE_UP, _DOWN) if down_scales is None else (_FP8_GATE_UP, _FP8_DOWN)
    first, second = (tiles_for(table, tokens, x) for table in tables)
    order = items = None
    item_count = choices = tokens * top_k
    if tokens > min(_UNSORTED_TOKENS, first.rows):
        item_count = choices // first.rows + expert_count
        order, items = chosen.new_empty(choices), chosen.new_empty(item_count, 3)
        tiles = tiles_for(_SORT, tokens, x)._replace(rows=first.rows)
        _sort_choices((expert_count,), tiles, chosen.flatten(), order, items, choices, item_count)

    def product(
        x: Tensor, weight: Tensor, scales: Tensor | None, tiles: Tiles, gated: bool
    ) -> Tensor:
        outputs = width if gated else hidden
        allocate = x.new_zeros if is_partial and not gated else x.new_empty
        out, grid = allocate(choices, outputs), (item_count * ceil_div(outputs, tiles.cols),)
        tensors, sizes = (x, weight, scales, out, chosen, order, items), (outputs, x.shape[1])
        _expert_products(grid, tiles, *tensors, tokens, top_k, *sizes, gated, BLOCK)
        return out

    inner = product(x, gate_up, gate_up_scales, first, gated=True)
    if stops_halfway:
        return inner.view(tokens, top_k, width)
    out = product(inner, down, down_scales, second._replace(rows=first.rows), gated=False)
    return out.view(tokens, top_k, hidden)


experts = torch.library.custom_op(
    "qwen4exp::experts", either(experts_reference, experts_triton), mutates_args=()
)
experts.register_fake(lambda x, chosen, *_: x.new_empty(*chosen.shape, x.shape[1]))
graphsplit.allow_padding(experts)
