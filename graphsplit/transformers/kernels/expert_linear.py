"""A grouped matrix product for a mixture of experts, which gathers and scatters its own rows.

Its launch size comes from shapes alone, and it copies no weights. A *pair* is a token and one of
its choices. Pairs are sorted by expert, and a program multiplies a tile of one expert's pairs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

# Up to this many pairs, sorting takes longer than reading an expert twice.
_UNSORTED_PAIRS = 16
# By the most pairs for each expert, these are a tile's rows, columns and depth, then its warps and
# stages.
_TILES = {
    8: (16, 64, 128, 4, 4),
    24: (32, 128, 128, 4, 3),
    128: (64, 256, 64, 8, 2),
    torch.inf: (128, 128, 64, 8, 3),
}
_UNSORTED_TILE = (16, 32, 256, 4, 3)
_FLOAT32_TILE = (32, 32, 32, 4, 2)


@triton.jit(do_not_specialize=["pairs"])  # type: ignore[untyped-decorator]
def _expert_linear(
    x: tl.tensor,
    x_strides: tl.tuple,
    weight: tl.tensor,
    weight_strides: tl.tuple,
    choices: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    result: tl.tensor,
    pairs: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TILE_EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    # Neighbouring programs share their rows of `x`, which then come from L2.
    tile = tl.program_id(0) // tl.cdiv(OUTPUTS, COLUMNS)
    columns = tl.program_id(0) % tl.cdiv(OUTPUTS, COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)
    rows = tl.arange(0, ROWS)
    if order is None:
        expert = tl.load(choices + tile)
        is_row, own = rows < 1, (tile + rows * 0).to(tl.int64)
    else:
        experts = tl.arange(0, TILE_EXPERTS)
        starts = tl.load(bounds + experts, experts < EXPERTS, pairs)
        ends = tl.load(bounds + experts + 1, experts < EXPERTS, pairs)
        tiles = tl.cdiv(ends - starts, ROWS)
        is_before = tl.cumsum(tiles, 0) <= tile
        expert = tl.sum(is_before.to(tl.int32))
        if expert >= EXPERTS:
            return
        rows += tl.load(bounds + expert) + (tile - tl.sum(tl.where(is_before, tiles, 0))) * ROWS
        is_row = rows < tl.load(bounds + expert + 1)
        own = tl.load(order + rows, is_row, 0)

    depths = tl.arange(0, DEPTH)
    x += (own // TOP_K * x_strides[0] + own % TOP_K * x_strides[1])[:, None] + depths * x_strides[2]
    weight += expert.to(tl.int64) * weight_strides[0]
    # Columns past the end read the first ones again, and are not stored.
    weight += depths[:, None] * weight_strides[2] + columns % OUTPUTS * weight_strides[1]
    product = tl.zeros([ROWS, COLUMNS], tl.float32)
    for done in range(0, INPUTS, DEPTH):
        if INPUTS % DEPTH == 0:
            x_tile, weight_tile = tl.load(x), tl.load(weight)
        else:
            is_input = depths < INPUTS - done
            x_tile = tl.load(x, is_input[None, :], 0.0)
            weight_tile = tl.load(weight, is_input[:, None], 0.0)
        product = tl.dot(x_tile, weight_tile, product, input_precision="ieee")
        x += DEPTH * x_strides[2]
        weight += DEPTH * weight_strides[2]
    result += own[:, None] * OUTPUTS + columns
    tl.store(result, product.to(result.dtype.element_ty), is_row[:, None] & (columns < OUTPUTS))


def expert_linear(x: Tensor, weight: Tensor, choices: Tensor) -> Tensor:
    (experts, outputs, inputs), pairs = weight.shape, choices.numel()
    result = x.new_empty(*choices.shape, outputs)
    flat, order, bounds = choices.contiguous().view(-1), None, None
    is_sorted = pairs > min(_UNSORTED_PAIRS, experts // 4)
    tile = next(t for most, t in _TILES.items() if pairs / experts <= most)
    rows, columns, depth, warps, stages = (
        _FLOAT32_TILE if x.itemsize > 2 else tile if is_sorted else _UNSORTED_TILE
    )
    if is_sorted:
        # A radix sort makes a pass for each byte of its keys.
        by_expert, order = flat.to(torch.int16 if experts < 2**15 else torch.int32).sort()
        numbers = torch.arange(experts + 1, dtype=by_expert.dtype, device=x.device)
        bounds = torch.searchsorted(by_expert, numbers, out_int32=True)
    tiles = pairs // rows + min(experts, pairs) if is_sorted else pairs
    _expert_linear[(tiles * triton.cdiv(outputs, columns),)](
        *(x, x.stride(), weight, weight.stride(), flat, order, bounds, result, pairs),
        EXPERTS=experts,
        TOP_K=choices.shape[1],
        INPUTS=inputs,
        OUTPUTS=outputs,
        TILE_EXPERTS=triton.next_power_of_2(experts),
        ROWS=rows,
        COLUMNS=columns,
        DEPTH=depth,
        num_warps=warps,
        num_stages=stages,
    )
    return result
