"""The routed experts. No shape depends on the routing, so this op is captured with its piece."""

import torch
import torch.nn.functional as F
from torch import Tensor

import graphsplit
from graphsplit_passes.kernels.gemm import dot, k_offsets
from graphsplit_passes.kernels.launch import (
    Kernel,
    Tiles,
    ceil_div,
    constexpr_function,
    device_function,
    tiles_for,
    tl,
)
from graphsplit_passes.kernels.tiles import at, cast_like, in_bounds, pdl_wait, read, silu, write
from qwen4exp.memory import slices
from qwen4exp.ops.bodies import reference_or_triton
from qwen4exp.ops.expert_items import sorted_items, tile_by_expert, unsorted_item
from qwen4exp.ops.fp8 import BLOCK, dequantized, dequantized_pairs

# The keys are the most tokens for each expert, on average. The gate and up projection's `cols`
# count both, and the down projection uses its `rows`.
_GATE_UP = {
    6: Tiles(16, 128, 128, 4, 3),
    24: Tiles(32, 128, 128, 4, 3),
    48: Tiles(64, 128, 64, 4, 4),
    torch.inf: Tiles(192, 256, 64, 8, 4),
}
_DOWN = {
    24: Tiles(cols=128, depth=128, warps=4, stages=3),
    48: Tiles(cols=128, depth=64, warps=4, stages=3),
    torch.inf: Tiles(cols=256, depth=64, warps=8, stages=4),
}
_FP8_GATE_UP = {
    12: Tiles(16, 128, 128, 4, 4),
    48: Tiles(64, 128, 128, 4, 3),
    96: Tiles(128, 256, 128, 8, 3),
    torch.inf: Tiles(192, 128, 64, 4, 3),
}
_FP8_DOWN = {
    48: Tiles(cols=128, depth=128, warps=4, stages=3),
    torch.inf: Tiles(cols=128, depth=64, warps=4, stages=3),
}
FEW_ROWS = 16
"""The rows of the smallest tiles. Up to so many tokens need no sort."""


def experts_reference(
    x: Tensor,
    topk_ids: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_scales: Tensor | None,
    down_scales: Tensor | None,
    all_experts: int,
) -> Tensor:
    """Return the output of each token's experts, [tokens, top_k, hidden].

    `x` is [tokens, hidden], and `topk_ids` is [tokens, top_k]. `gate_up` is [experts, 2 * width,
    hidden], and `down` is [experts, hidden, width]. A token's experts are distinct. FP8 weights
    have float32 scales, in which the gate's blocks come first. Of `all_experts`, other ranks may
    hold some: their ids are -1, and their outputs are zero.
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


@constexpr_function
def _larger_part(rows: int) -> int:
    return 1 << rows.bit_length() - 1


@device_function
def _outputs_of(
    first: tl.tensor,
    COLS: tl.constexpr,
    GATED: tl.constexpr,
    PAIRED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return each column's output, and its part, which is 0 for the gate and 1 for up.

    The order puts both parts of an output in one thread. With `PAIRED`, even outputs come first.
    """
    lanes = tl.arange(0, COLS)
    if not GATED:
        return first + lanes, lanes * 0
    elif PAIRED:
        return first + lanes % (COLS // 4) * 2 + lanes // (COLS // 4) % 2, lanes // (COLS // 2)
    else:
        return first + lanes // 2, lanes % 2


@device_function
def _store_rows(
    acc: tl.tensor,
    out: tl.tuple,
    rows: tl.tensor,
    first: tl.tensor,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    PAIRED: tl.constexpr,
) -> None:
    if PAIRED:
        acc = tl.trans(acc)
    ROWS: tl.constexpr = acc.shape[0]
    COLS: tl.constexpr = acc.shape[1] // (2 if GATED else 1)
    if GATED:
        if PAIRED:
            gate, up = tl.split(tl.trans(acc.reshape(ROWS, 2, COLS), 0, 2, 1))
        else:
            gate, up = tl.split(acc.reshape(ROWS, COLS, 2))
        result = silu(gate) * up
    else:
        result = acc
    lanes = tl.arange(0, COLS)[None, :]
    if GATED and PAIRED:
        cols = first // 2 + lanes % (COLS // 2)
        place = at(out, rows, lanes // (COLS // 2), cols)
        is_col = in_bounds(cols, OUTPUTS // 2, COLS // 2)
    else:
        place, is_col = at(out, rows, first + lanes), in_bounds(first + lanes, OUTPUTS, COLS)
    write(place, cast_like(result, out), (rows >= 0) & is_col)


@device_function
def _multiply(
    x: tl.tuple,
    weight: tl.tuple,
    scales: tl.tuple,
    out: tl.tuple,
    expert: tl.tensor,
    first: tl.tensor,
    assignments: tl.tuple,
    TOP_K: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GATED: tl.constexpr,
    PAIRED: tl.constexpr,
    BLOCK: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Compute `COLS` columns for one or two [rows, 1] tiles of `assignments`."""
    cols, part = _outputs_of(first, COLS, GATED, PAIRED)
    is_col = in_bounds(cols, OUTPUTS, COLS // (2 if GATED else 1))[:, None]
    UP: tl.constexpr = (OUTPUTS + BLOCK - 1) // BLOCK
    STEP: tl.constexpr = DEPTH // 2 if PAIRED else DEPTH
    END: tl.constexpr = INPUTS // 2 if PAIRED else INPUTS
    weights_at = at(weight, expert, (part * OUTPUTS + cols)[:, None], k_offsets(STEP))
    inputs_at: tl.tuple = ()
    accs: tl.tuple = ()
    for tile in tl.static_range(len(assignments)):
        rows = assignments[tile] // TOP_K if GATED else assignments[tile]
        inputs_at += (at(x, rows) + k_offsets(STEP) * x[len(x) - 1],)
        accs += (tl.zeros((COLS, rows.shape[0]) if PAIRED else (rows.shape[0], COLS), tl.float32),)
    for start in range(0, END, STEP):
        is_inner = in_bounds(start + k_offsets(STEP), END, STEP)
        weights = read(weights_at + tl.cast(start, tl.int64) * weight[3], is_col & is_inner)
        if PAIRED:
            blocks = part[:, None] * UP + first // BLOCK
            scale = tl.load(at(scales, expert, blocks, 2 * start // BLOCK))
            even, odd = dequantized_pairs(weights, scale, x[0].dtype.element_ty)
        elif scales is not None:
            scale = tl.load(at(scales, expert, first // BLOCK, start // BLOCK))
            if GATED:
                up_scale = tl.load(at(scales, expert, UP + first // BLOCK, start // BLOCK))
                scale = tl.where(part[None, :] == 0, scale, up_scale)
            widened = weights.to(tl.float32).to(x[0].dtype.element_ty)
        sums: tl.tuple = ()
        for tile in tl.static_range(len(assignments)):
            place = inputs_at[tile] + tl.cast(start, tl.int64) * x[len(x) - 1]
            mask = (assignments[tile] >= 0) & is_inner
            inputs = read(place, mask)
            if PAIRED:
                acc = dot(even, tl.trans(inputs), accs[tile])
                sums += (dot(odd, tl.trans(read(place + x[2], mask)), acc),)
            elif scales is None:
                sums += (dot(inputs, tl.trans(weights), accs[tile]),)
            else:  # There are fewer products to scale than weights.
                sums += (accs[tile] + dot(inputs, tl.trans(widened)) * scale,)
        accs = sums
    for tile in tl.static_range(len(assignments)):
        _store_rows(accs[tile], out, assignments[tile], first, OUTPUTS, GATED, PAIRED)


@device_function
def _listed(order: tl.tuple, start: tl.tensor, size: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """Return an item's assignments as one tile, or as two if `ROWS` is no power of 2."""
    places = tl.arange(0, _larger_part(ROWS))
    tiles: tl.tuple = (read(at(order, start + places), places < size, -1)[:, None],)
    if _larger_part(ROWS) < ROWS:
        rest = tl.arange(_larger_part(ROWS), ROWS)
        tiles += (read(at(order, start + rest), rest < size, -1)[:, None],)
    return tiles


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
    PAIRED: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Run one projection of all experts as a grouped GEMM, with a fused SwiGLU if `GATED`.

    `out` has a row for each assignment. So has `x`, except in the `GATED` projection, which gathers
    the tokens' rows. A program picks the smallest tile that holds its item.

    Hopper's large products take only their left operand from registers, where FP8 is widened. So
    with `PAIRED`, the weights are on the left. They are then read as int16s, which come from shared
    memory far faster than bytes, and `x` is [rows, 2, inputs / 2]: its even and its odd inputs.

    Grouped GEMM: Gale et al., "MegaBlocks: Efficient Sparse Training with Mixture-of-Experts"
    (2022, arXiv:2211.15841).
    """
    pdl_wait()
    tl.static_assert(scales is None or (DEPTH <= BLOCK and BLOCK * (2 if GATED else 1) >= COLS))
    # Neighbouring programs share their rows of `x`, and then their expert.
    EACH: tl.constexpr = COLS // (2 if GATED else 1)
    BLOCKS: tl.constexpr = (OUTPUTS + EACH - 1) // EACH
    item, first = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS * EACH
    if order is None:
        expert, assignments = unsorted_item(topk_ids, item, tokens, TOP_K, ROWS)
        if expert >= 0:
            _multiply(
                x, weight, scales, out, expert, first, (assignments[:, None],),
                TOP_K, OUTPUTS, INPUTS, GATED, PAIRED, BLOCK, COLS, DEPTH,
            )  # fmt: skip
    else:
        expert, start = tl.load(at(items, item, 0)), tl.load(at(items, item, 1))
        size = tl.load(at(items, item, 2))
        STEP: tl.constexpr = min(ROWS, 32 if PAIRED else 64)
        for most in tl.static_range(STEP, ROWS + 1, STEP):
            if (size > most - STEP) & (size <= most):
                _multiply(
                    x, weight, scales, out, expert, first, _listed(order, start, size, most),
                    TOP_K, OUTPUTS, INPUTS, GATED, PAIRED, BLOCK, COLS, DEPTH,
                )  # fmt: skip


def experts_triton(
    x: Tensor,
    topk_ids: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_scales: Tensor | None,
    down_scales: Tensor | None,
    all_experts: int,
) -> Tensor:
    """An expert id of -1 is skipped. Unless other ranks hold experts, its output is left unset."""
    (tokens, top_k), (expert_count, hidden, width) = topk_ids.shape, down.shape
    item_count = assignments = tokens * top_k
    is_fp8, load = down_scales is not None, assignments / all_experts
    if tokens <= FEW_ROWS or (is_fp8 and (hidden % 2 or width % 2)):
        load = 0
    tables = (_FP8_GATE_UP, _FP8_DOWN) if is_fp8 else (_GATE_UP, _DOWN)
    first, second = (tiles_for(table, load, x) for table in tables)
    order = items = None
    if tokens > FEW_ROWS:
        order, items = sorted_items(topk_ids, expert_count, first.rows)
        item_count = len(items)
    inner = x.new_empty(assignments, width)
    out = (x.new_zeros if expert_count < all_experts else x.new_empty)(assignments, hidden)
    if is_paired := is_fp8 and first.rows > FEW_ROWS:
        x, inner = x.unflatten(1, (-1, 2)).mT.contiguous(), inner.unflatten(1, (2, -1))
        gate_up, down = (weight.contiguous().view(torch.int16) for weight in (gate_up, down))

    for tiles, tensors, outputs, inputs, is_gated in (
        (first, (x, gate_up, gate_up_scales, inner), width, hidden, True),
        (second._replace(rows=first.rows), (inner, down, down_scales, out), hidden, width, False),
    ):
        _expert_products.launch(
            (item_count * ceil_div(outputs, tiles.cols // (1 + is_gated)),), tiles,
            *tensors, topk_ids, order, items, tokens,
            TOP_K=top_k, OUTPUTS=outputs, INPUTS=inputs, GATED=is_gated, PAIRED=is_paired,
            BLOCK=BLOCK,
        )  # fmt: skip
    return out.view(tokens, top_k, hidden)


experts = torch.library.custom_op(
    "qwen4exp::experts", reference_or_triton(experts_reference, experts_triton), mutates_args=()
)
experts.register_fake(lambda x, topk_ids, *_: x.new_empty(*topk_ids.shape, x.shape[1]))
graphsplit.allow_padding(experts)
