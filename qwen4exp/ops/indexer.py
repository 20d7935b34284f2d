"""QSA's indexer: score the complete blocks of a row's context, and keep the best."""

import torch
from torch import Tensor

from qwen4exp.ops.batch import Batch, place_of, start_of, work_item
from qwen4exp.ops.launching import Kernel, Tiles, ceil_div, inline, tl
from qwen4exp.ops.tiles import at, dot, padded, read, span, take_turn

_SCORE_SINGLES = Tiles(1, 64, warps=4, stages=3)
_SCORE_PREFILLS = Tiles(256, 64, warps=4, stages=3)
_SELECT = Tiles(cols=2048, warps=8)
_PROGRAMS = 528
"""Enough to fill a GPU. A launch with fewer rows splits their blocks among programs."""


def select_reference(
    queries: Tensor, cache: Tensor, batch: Batch, rows: slice, ratio: int, kept: int
) -> Tensor:
    """[tokens, heads, dim] -> [rows, kept]: each row's best blocks, in rising order.

    Ties, which are common at 0, go to the earlier block. A row with fewer complete blocks lists
    them all, and the rest of it is undefined.
    """
    keys = cache[batch.page_table[batch.slots[rows]]].flatten(1, 2)
    complete = (batch.indices[rows, None] + 1) // ratio
    # The model also divides by a constant here, which changes no rank.
    scores = (queries[rows].float() @ keys.float().mT).relu().sum(1)
    scores = scores.where(torch.arange(keys.shape[1], device=keys.device) < complete, -torch.inf)
    best = scores.sort(descending=True, stable=True).indices[:, :kept].sort().values
    return torch.nn.functional.pad(best.int(), (0, kept - best.shape[1]))


@Kernel
def _index_scores(
    queries: tl.tuple,
    cache: tl.tuple,
    scores: tl.tuple,
    batch: tl.tuple,
    prefills: tl.int32,
    start: tl.int32,
    stop: tl.int32,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE_BLOCKS: tl.constexpr,
    RATIO: tl.constexpr,
    KEPT: tl.constexpr,
    TOKENS: tl.constexpr,
    SINGLES: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """For the rows from `start` up to `stop`. A row that keeps all its blocks needs no scores."""
    take_turn()
    if SINGLES:
        first = start + tl.program_id(0)
        end = tl.minimum(first + 1, start_of(batch, 0))
    else:
        first, end = work_item(batch, prefills, tl.program_id(0), TOKENS)
        first, end = tl.maximum(first, start), tl.minimum(end, stop)
    if first >= end:
        return
    slot, index = place_of(batch, end - 1)
    complete = (index + 1) // RATIO
    if complete <= KEPT:
        return
    LANES: tl.constexpr = padded(HEADS, (TOKENS + 15) // TOKENS)
    lanes, dims = tl.arange(0, TOKENS * LANES)[:, None], span(DIM, 16)[None, :]
    owners, heads = first + lanes // LANES, lanes % LANES
    q = read(at(queries, owners, heads, dims), (owners < end) & (heads < HEADS) & (dims < DIM))
    rows = first + tl.arange(0, TOKENS)[None, :]
    for block in range(tl.program_id(1) * COLS, complete, tl.num_programs(1) * COLS):
        blocks = block + tl.arange(0, COLS)[:, None]
        is_block = blocks < complete
        pages = read(at(batch.page_table, slot, blocks // PAGE_BLOCKS), is_block)
        keys = read(at(cache, pages, blocks % PAGE_BLOCKS, dims), is_block & (dims < DIM))
        products = tl.maximum(dot(keys, tl.trans(q)), 0).reshape(COLS, TOKENS, LANES)
        tl.store(at(scores, rows - start, blocks), tl.sum(products, 2), is_block & (rows < end))


@inline
def _keys(scores: tl.tuple, row: tl.tensor, blocks: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """No score is negative, so its bits order as it does. -1 where the mask is off."""
    bits = read(at(scores, row, blocks), mask).to(tl.int32, bitcast=True)
    return tl.where(mask, bits & 0x7FFFFFFF, -1)


@inline
def _count_above(
    bound: tl.tensor,
    keys: tl.tensor,
    scores: tl.tuple,
    candidates: tl.tuple,
    row: tl.tensor,
    count: tl.tensor,
) -> tl.tensor:
    """Among `count` candidates, of which `keys` are the first."""
    COLS: tl.constexpr = keys.shape[0]
    found = (keys > bound).to(tl.int32)
    for start in range(COLS, count, COLS):
        places = start + tl.arange(0, COLS)
        blocks = read(at(candidates, row, places), places < count)
        found += (_keys(scores, row, blocks, places < count) > bound).to(tl.int32)
    return tl.sum(found)


@inline
def _cutoff(
    keys: tl.tensor,
    scores: tl.tuple,
    candidates: tl.tuple,
    row: tl.tensor,
    count: tl.tensor,
    KEPT: tl.constexpr,
) -> tl.tensor:
    """A key that `KEPT` candidates reach, and at most `KEPT` exceed. It is found bit by bit."""
    cutoff, bit = count * 0, count * 0 + 2**30
    while bit > 0:
        found = _count_above(cutoff + bit - 1, keys, scores, candidates, row, count)
        cutoff += tl.where(found >= KEPT, bit, 0)
        bit = tl.where(found == KEPT, 0, bit // 2)
    return cutoff


@Kernel
def _index_select(
    scores: tl.tuple,
    candidates: tl.tuple,
    out: tl.tuple,
    batch: tl.tuple,
    prefills: tl.int32,
    start: tl.int32,
    RATIO: tl.constexpr,
    KEPT: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """The maxima of `COLS` lanes give a floor that few scores reach. Only those are searched."""
    take_turn()
    row, lanes = tl.program_id(0), tl.arange(0, COLS)
    complete = (tl.load(at(batch.indices, start + row)) + 1) // RATIO
    if start + row >= start_of(batch, prefills):
        return
    if complete <= KEPT:
        tl.store(at(out, row, span(KEPT)), span(KEPT), span(KEPT) < KEPT)
        return

    maxima = tl.full((COLS,), -1, tl.int32)
    for block in tl.range(0, complete, COLS, loop_unroll_factor=4):
        maxima = tl.maximum(maxima, _keys(scores, row, block + lanes, block + lanes < complete))
    count = complete * 0
    floor = _cutoff(maxima, scores, candidates, row, count, KEPT)
    for block in range(0, complete, COLS):
        passes = (_keys(scores, row, block + lanes, block + lanes < complete) >= floor).to(tl.int32)
        tl.store(at(candidates, row, count + tl.cumsum(passes) - 1), block + lanes, passes > 0)
        count += tl.sum(passes)
    tl.debug_barrier()

    first = _keys(scores, row, read(at(candidates, row, lanes), lanes < count), lanes < count)
    cutoff = _cutoff(first, scores, candidates, row, count, KEPT)
    room_for_ties = KEPT - _count_above(cutoff, first, scores, candidates, row, count)
    higher, ties = count * 0, count * 0
    for place in range(0, count, COLS):
        blocks = read(at(candidates, row, place + lanes), place + lanes < count)
        keys = _keys(scores, row, blocks, place + lanes < count)
        is_higher, is_tie = (keys > cutoff).to(tl.int32), (keys == cutoff).to(tl.int32)
        ties_so_far = ties + tl.cumsum(is_tie)
        rank = higher + tl.cumsum(is_higher) + tl.minimum(ties_so_far, room_for_ties) - 1
        is_kept = (keys > cutoff) | ((keys == cutoff) & (ties_so_far <= room_for_ties))
        tl.store(at(out, row, rank), blocks, is_kept)
        higher, ties = higher + tl.sum(is_higher), ties + tl.sum(is_tie)


def select_triton(
    queries: Tensor, cache: Tensor, batch: Batch, rows: slice, ratio: int, kept: int
) -> Tensor:
    """The rows must all be singles, or all be of prefills."""
    (_, heads, dim), page_blocks = queries.shape, cache.shape[1]
    count, are_singles, views = rows.stop - rows.start, rows.start < batch.singles, batch.views()
    blocks = batch.pages_in_reach(rows, page_blocks * ratio) * page_blocks
    scores = queries.new_empty(count, blocks, dtype=torch.float32)
    tiles = (_SCORE_SINGLES if are_singles else _SCORE_PREFILLS).fitted(queries)
    tokens = max(1, tiles.rows >> (heads - 1).bit_length())
    splits = min(ceil_div(_PROGRAMS * tokens, count), ceil_div(blocks, tiles.cols))
    _index_scores(
        (count if are_singles else batch.work_items(tokens), splits),
        tiles,
        *(queries, cache, scores, views, batch.prefills, rows.start, rows.stop),
        *(heads, dim, page_blocks, ratio, kept, tokens, are_singles),
    )
    candidates, out = batch.slots.new_empty(count, blocks), batch.slots.new_empty(count, kept)
    _index_select(
        (count,), _SELECT, scores, candidates, out, views, batch.prefills, rows.start, ratio, kept
    )
    return out
