"""Cut the assignments, which are (token, expert) pairs, into work items that each have one expert.

No token is dropped, as in Gale et al., "MegaBlocks: Efficient Sparse Training with
Mixture-of-Experts" (2022, arXiv:2211.15841).
"""

import torch
from torch import Tensor

from graphsplit_passes.kernels.launch import Kernel, Tiles, ceil_div, device_function, tl
from graphsplit_passes.kernels.tiles import as_mask, at, pdl_wait, read, span, write

_TILES = Tiles(cols=512)
_SECTOR = 8
"""The int32s between two counts. Atomics on one sector of memory take turns."""


def tile_by_expert(topk_ids: Tensor, expert_count: int, tile_rows: int) -> tuple[Tensor, Tensor]:
    """Return each assignment's row among all tiles, and each tile's expert.

    There are as many tiles as the worst routing would fill.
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


@Kernel
def _count_by_expert(
    topk_ids: tl.tuple, counts: tl.tuple, ranks: tl.tuple, assignments: tl.int32, COLS: tl.constexpr
) -> None:
    """Count each expert's assignments with atomics, and number them: a counting sort's first pass.

    The numbers vary from run to run, but a row's product does not depend on its place in a tile.
    """
    pdl_wait()
    flat = tl.program_id(0) * COLS + tl.arange(0, COLS)
    experts = read(at(topk_ids, flat), flat < assignments, -1)
    places = at(counts, experts)
    rank = tl.atomic_add(places, 1, as_mask(experts >= 0, places), sem="relaxed")
    write(at(ranks, flat), rank, experts >= 0)


@Kernel
def _sort_by_expert(
    topk_ids: tl.tuple,
    counts: tl.tuple,
    ranks: tl.tuple,
    order: tl.tuple,
    items: tl.tuple,
    assignments: tl.int32,
    rows: tl.int32,
    EXPERTS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """List the assignments by expert in `order`, and write the `items`: the counting sort's end.

    Expert `e` has the items from `assignments before its own // rows + e` on, so some stay empty.
    """
    pdl_wait()
    flat = tl.program_id(0) * COLS + tl.arange(0, COLS)
    experts = read(at(topk_ids, flat), flat < assignments, -1)
    rank, count = read(at(ranks, flat), experts >= 0), read(at(counts, experts), experts >= 0)
    ends = tl.cumsum(read(at(counts, span(EXPERTS)), span(EXPERTS) < EXPERTS))
    first = tl.gather(ends, tl.maximum(experts, 0), 0) - count
    write(at(order, first + rank), flat, experts >= 0)
    item, opens = first // rows + experts + rank // rows, (experts >= 0) & (rank % rows == 0)
    write(at(items, item, 0), experts, opens)
    write(at(items, item, 1), first + rank, opens)
    write(at(items, item, 2), tl.minimum(count - rank, rows), opens)


def sorted_items(topk_ids: Tensor, expert_count: int, rows: int) -> tuple[Tensor, Tensor]:
    """Return the assignments sorted by expert, and the items of up to `rows` of them.

    An item is its expert, its first place in that order, and its size, which may be 0.
    """
    flat = topk_ids.flatten()
    assignments, item_count = len(flat), len(flat) // rows + expert_count
    zeros = flat.new_zeros(expert_count + item_count, _SECTOR)
    counts, items = zeros[:expert_count, 0], zeros[expert_count:]
    ranks, order = flat.new_empty(assignments), flat.new_empty(assignments)
    grid = (ceil_div(assignments, _TILES.cols),)
    _count_by_expert.launch(grid, _TILES, flat, counts, ranks, assignments)
    _sort_by_expert.launch(
        grid, _TILES, flat, counts, ranks, order, items, assignments, rows, EXPERTS=expert_count
    )
    return order, items


@device_function
def unsorted_item(
    topk_ids: tl.tuple, item: tl.tensor, tokens: tl.tensor, TOP_K: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return an item's expert and [ROWS] assignments, where -1 stands for none.

    This serves up to `ROWS` tokens without a sort. Each assignment is an item, and an expert's
    first takes all its tokens.
    """
    expert = tl.load(at(topk_ids, item // TOP_K, item % TOP_K))
    rows, ranks = tl.arange(0, ROWS)[:, None], span(TOP_K)[None, :]
    picks = read(at(topk_ids, rows, ranks), (rows < tokens) & (ranks < TOP_K), -1)
    assignments = tl.max(tl.where(picks == expert, rows * TOP_K + ranks, -1), 1)
    is_first = tl.min(tl.where(assignments < 0, item, assignments)) == item
    return tl.where(is_first, expert, -1), assignments
