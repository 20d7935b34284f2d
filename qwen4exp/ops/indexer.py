"""QSA's indexer: score the complete blocks of a row's context, and select the top-k.

No score is negative, so scores order as their bits do, and are stored as integers. With FP8 keys,
only the upper 16 bits are stored, which adds a tenth of the error that the keys already bring. In a
prefill, the scores take more bandwidth than the keys.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from graphsplit_passes.kernels.gemm import dot
from graphsplit_passes.kernels.launch import (
    Kernel,
    Tiles,
    ceil_div,
    constexpr_function,
    device_function,
    tiles_for,
    tl,
)
from graphsplit_passes.kernels.tiles import at, cast_like, padded, pdl_wait, read, span, write
from qwen4exp.errors import Qwen4ExpError
from qwen4exp.memory import slices
from qwen4exp.ops.batch import Batch, prefill_start, slot_and_index, work_item
from qwen4exp.ops.fp8 import FP8

# These were tuned for each dtype. Only the first differed, and its keys are bytes per element.
_SCORE_DECODES = {1: Tiles(cols=256, warps=4, stages=5), torch.inf: Tiles(cols=128, stages=5)}
_SCORE_PREFILLS = Tiles(128, 64, warps=4, stages=3)
"""The tiles for prefills, whose `rows` counts tokens times heads."""
_SELECT_DECODES = Tiles(cols=2048, warps=8)
_SELECT_PREFILLS = Tiles(cols=1024, warps=4)
_PROGRAMS = 1056
"""The number of programs that fill a GPU. A launch with fewer rows splits their blocks."""
_VECTOR = tl.constexpr(16)
"""The vector width, which divides a page's number of keys and a row's number of scores."""


def _check_dtypes(queries: Tensor, cache: Tensor) -> None:
    if queries.dtype != cache.dtype:
        raise Qwen4ExpError(
            f"the indexer's queries are {queries.dtype}, but its cache is {cache.dtype}. "
            "Both must have the dtype that indexer_dtype names."
        )


def _score_dtype(cache: Tensor) -> torch.dtype:
    return torch.int16 if cache.dtype == FP8 else torch.int32


def select_reference(
    queries: Tensor, cache: Tensor, batch: Batch, rows: slice, ratio: int, top_k: int
) -> Tensor:
    """Return each row's best blocks in rising order, [rows, top_k].

    `queries` is [tokens, heads, dim].

    Ties, which are common at 0, go to the earlier block. A row with fewer complete blocks lists
    them all, and the rest of it is undefined.
    """
    _check_dtypes(queries, cache)
    keys = cache[batch.page_table[batch.slots[rows]]].flatten(1, 2)
    complete = (batch.indices[rows, None] + 1) // ratio
    # The model also divides by a constant here, which changes no rank.
    scores = (queries[rows].float() @ keys.float().mT).relu().sum(1)
    scores = (scores.view(torch.int32) & 0x7FFFFFFF) >> 32 - 8 * _score_dtype(cache).itemsize
    scores = scores.where(torch.arange(keys.shape[1], device=keys.device) < complete, -1)
    best = scores.sort(descending=True, stable=True).indices[:, :top_k].sort().values
    return torch.nn.functional.pad(best.int(), (0, top_k - best.shape[1]))


@device_function
def _in_vectors(blocks: tl.tensor, complete: tl.tensor) -> tl.tensor:
    """Return `blocks < complete`, widened to whole vectors, so that accesses stay vectorized."""
    return blocks < (complete + _VECTOR - 1) // _VECTOR * _VECTOR


@constexpr_function
def _bits_at(pointer: tl.dtype) -> int:
    return pointer.element_ty.primitive_bitwidth


@Kernel
def _index_scores(
    queries: tl.tuple,
    cache: tl.tuple,
    scores: tl.tuple,
    maxima: tl.tuple,
    batch: tl.tuple,
    prefills: tl.int32,
    start: tl.int32,
    stop: tl.int32,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE_BLOCKS: tl.constexpr,
    RATIO: tl.constexpr,
    TOP_K: tl.constexpr,
    TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """Score blocks by a GEMM with the paged keys, with a fused ReLU and sum over the heads.

    It covers the rows from `start` up to `stop`: decodes of `WIDTH` rows, or prefills if that is 0.
    A program reads each key once for all its rows. A row that keeps all its blocks needs no scores.
    Decodes also get the maximum of each vector of scores.

    The score is like that of the lightning indexer in DeepSeek-AI, "DeepSeek-V3.2: Pushing the
    Frontier of Open Large Language Models" (2025, arXiv:2512.02556), but for blocks and without
    weights for the heads.
    """
    pdl_wait()
    if WIDTH > 0:
        first = (start // WIDTH + tl.program_id(0)) * WIDTH
        end = tl.minimum(first + WIDTH, prefill_start(batch, 0))
    else:
        first, end = work_item(batch, prefills, tl.program_id(0), TOKENS)
    first, end = tl.maximum(first, start), tl.minimum(end, stop)
    if first >= end:
        return
    slot, index = slot_and_index(batch, end - 1)
    complete = (index + 1) // RATIO
    if complete <= TOP_K:
        return
    LANES: tl.constexpr = padded(HEADS, (TOKENS + 15) // TOKENS)
    lanes, dims = tl.arange(0, TOKENS * LANES)[:, None], span(DIM, 32)[None, :]
    # In this order a thread holds all heads of a token, and sums them without a shuffle.
    owners, heads = first + lanes % TOKENS, lanes // TOKENS
    q = read(at(queries, owners, heads, dims), (owners < end) & (heads < HEADS) & (dims < DIM))
    rows = first + tl.arange(0, TOKENS)[None, :]
    for block in range(tl.program_id(1) * COLS, complete, tl.num_programs(1) * COLS):
        blocks = block + tl.arange(0, COLS)[:, None]
        is_block = blocks < complete
        pages = read(at(batch.page_table, slot, blocks // PAGE_BLOCKS), is_block)
        keys = read(at(cache, pages, blocks % PAGE_BLOCKS, dims), is_block & (dims < DIM))
        total = tl.sum(tl.maximum(dot(keys, tl.trans(q)), 0).reshape(COLS, LANES, TOKENS), 1)
        bits = (total.to(tl.int32, bitcast=True) & 0x7FFFFFFF) >> 32 - _bits_at(scores[0].dtype)
        mask = _in_vectors(blocks, complete) & (rows < end)
        write(at(scores, rows - start, blocks), cast_like(bits, scores), mask)
        if maxima is not None:
            vectors = block // _VECTOR + tl.arange(0, COLS // _VECTOR)[:, None]
            highest = tl.max(bits.reshape(COLS // _VECTOR, _VECTOR, TOKENS), 1)
            is_whole = (vectors < complete // _VECTOR) & (rows < end)
            write(at(maxima, rows - start, vectors), cast_like(highest, maxima), is_whole)


@device_function
def _keys(scores: tl.tuple, row: tl.tensor, blocks: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return read(at(scores, row, blocks), mask, -1).to(tl.int32)


@device_function
def _contiguous_keys(
    scores: tl.tuple, row: tl.tensor, blocks: tl.tensor, complete: tl.tensor
) -> tl.tensor:
    keys = _keys(scores, row, blocks, _in_vectors(blocks, complete))
    return tl.where(blocks < complete, keys, -1)


@device_function
def _count_above(
    bound: tl.tensor,
    keys: tl.tensor,
    scores: tl.tuple,
    candidates: tl.tuple,
    row: tl.tensor,
    count: tl.tensor,
) -> tl.tensor:
    """Count which of `count` candidates exceed `bound`. `keys` holds the first tile of them."""
    COLS: tl.constexpr = keys.shape[0]
    found = (keys > bound).to(tl.int32)
    for start in range(COLS, count, COLS):
        places = start + tl.arange(0, COLS)
        blocks = read(at(candidates, row, places), places < count)
        found += (_keys(scores, row, blocks, places < count) > bound).to(tl.int32)
    return tl.sum(found)


@device_function
def _radix_select(
    keys: tl.tensor,
    scores: tl.tuple,
    candidates: tl.tuple,
    row: tl.tensor,
    count: tl.tensor,
    TOP_K: tl.constexpr,
) -> tl.tensor:
    """Find, bit by bit, a key that `TOP_K` candidates reach and at most `TOP_K` exceed."""
    cutoff, bit = count * 0, count * 0 + (1 << _bits_at(scores[0].dtype) - 2)
    while bit > 0:
        found = _count_above(cutoff + bit - 1, keys, scores, candidates, row, count)
        cutoff += tl.where(found >= TOP_K, bit, 0)
        bit = tl.where(found == TOP_K, 0, bit // 2)
    return cutoff


@device_function
def _lower_bound(
    scores: tl.tuple,
    candidates: tl.tuple,
    row: tl.tensor,
    length: tl.tensor,
    TOP_K: tl.constexpr,
    COLS: tl.constexpr,
) -> tl.tensor:
    """Return a key that at least `TOP_K` scores reach, and few more, from the maxima of lanes."""
    lanes, highest = tl.arange(0, COLS), tl.full((COLS,), -1, tl.int32)
    for start in tl.range(0, length, COLS, loop_unroll_factor=4):
        highest = tl.maximum(highest, _contiguous_keys(scores, row, start + lanes, length))
    return _radix_select(highest, scores, candidates, row, length * 0, TOP_K)


@device_function
def _append(
    out: tl.tuple, row: tl.tensor, count: tl.tensor, values: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Add the masked values to a list that has `count`, and return its new length."""
    write(at(out, row, count + tl.cumsum(mask.to(tl.int32)) - 1), values, mask)
    return count + tl.sum(mask.to(tl.int32))


@device_function
def _list_candidates(
    scores: tl.tuple,
    candidates: tl.tuple,
    row: tl.tensor,
    complete: tl.tensor,
    TOP_K: tl.constexpr,
    COLS: tl.constexpr,
) -> tl.tensor:
    """List the blocks that reach a lower bound, in rising order, and return their count."""
    floor, count = _lower_bound(scores, candidates, row, complete, TOP_K, COLS), complete * 0
    for start in range(0, complete, COLS):
        blocks = start + tl.arange(0, COLS)
        passes = _contiguous_keys(scores, row, blocks, complete) >= floor
        count = _append(candidates, row, count, blocks, passes)
    return count


@device_function
def _list_by_maxima(
    scores: tl.tuple,
    maxima: tl.tuple,
    vectors: tl.tuple,
    candidates: tl.tuple,
    row: tl.tensor,
    complete: tl.tensor,
    TOP_K: tl.constexpr,
    COLS: tl.constexpr,
) -> tl.tensor:
    """Do the same, but read only the vectors whose maxima reach the bound, and the partial last."""
    lanes, whole, listed, count = tl.arange(0, COLS), complete // _VECTOR, row * 0, row * 0
    floor = _lower_bound(maxima, candidates, row, whole, TOP_K, COLS)
    for start in range(0, whole + 1, COLS):
        passes = _contiguous_keys(maxima, row, start + lanes, whole) >= floor
        listed = _append(vectors, row, listed, start + lanes, passes | (start + lanes == whole))
    tl.debug_barrier()
    for start in range(0, listed * _VECTOR, COLS):
        places = (start + lanes) // _VECTOR
        vector = read(at(vectors, row, places), places < listed, whole + 1)
        blocks = vector * _VECTOR + (start + lanes) % _VECTOR
        passes = _keys(scores, row, blocks, blocks < complete) >= floor
        count = _append(candidates, row, count, blocks, passes)
    return count


@Kernel
def _index_select(
    scores: tl.tuple,
    maxima: tl.tuple,
    vectors: tl.tuple,
    candidates: tl.tuple,
    out: tl.tuple,
    batch: tl.tuple,
    prefills: tl.int32,
    start: tl.int32,
    RATIO: tl.constexpr,
    TOP_K: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """Select a row's exact top-k by radix select with one bit per pass, which is a bisection.

    The maxima of `COLS` lanes first give a lower bound that few scores reach. Only those candidates
    are compacted and searched. A decode has only this one program, so in a long context it goes by
    the maxima of vectors, which are a sixteenth as many. Radix select: Alabi et al., "Fast
    k-selection algorithms for graphics processing units" (2012, doi:10.1145/2133803.2345676).
    """
    pdl_wait()
    row, lanes = tl.program_id(0), tl.arange(0, COLS)
    complete = (tl.load(at(batch.indices, start + row)) + 1) // RATIO
    if start + row >= prefill_start(batch, prefills):
        return
    if complete <= TOP_K:
        write(at(out, row, span(TOP_K)), span(TOP_K), span(TOP_K) < TOP_K)
        return

    if maxima is not None and complete >= _VECTOR * COLS // 2:
        count = _list_by_maxima(scores, maxima, vectors, candidates, row, complete, TOP_K, COLS)
    else:
        count = _list_candidates(scores, candidates, row, complete, TOP_K, COLS)
    tl.debug_barrier()

    first = _keys(scores, row, read(at(candidates, row, lanes), lanes < count), lanes < count)
    cutoff = _radix_select(first, scores, candidates, row, count, TOP_K)
    room_for_ties = TOP_K - _count_above(cutoff, first, scores, candidates, row, count)
    higher, ties = count * 0, count * 0
    for place in range(0, count, COLS):
        blocks = read(at(candidates, row, place + lanes), place + lanes < count)
        keys = _keys(scores, row, blocks, place + lanes < count)
        is_higher, is_tie = (keys > cutoff).to(tl.int32), (keys == cutoff).to(tl.int32)
        ties_so_far = ties + tl.cumsum(is_tie)
        rank = higher + tl.cumsum(is_higher) + tl.minimum(ties_so_far, room_for_ties) - 1
        is_kept = (keys > cutoff) | ((keys == cutoff) & (ties_so_far <= room_for_ties))
        write(at(out, row, rank), blocks, is_kept)
        higher, ties = higher + tl.sum(is_higher), ties + tl.sum(is_tie)


def row_groups(cache: Tensor, batch: Batch, ratio: int) -> Iterator[slice]:
    """Yield groups of rows, all decodes or all prefills, that bound the workspace."""
    for kind in slice(0, batch.decode_rows), slice(batch.decode_rows, len(batch.slots)):
        blocks = cache.shape[1] * batch.pages_in_reach(kind, cache.shape[1] * ratio)
        yield from slices(kind.stop, 2 * blocks, kind.start)  # Scores, and candidates.


def scores_triton(
    queries: Tensor, cache: Tensor, batch: Batch, rows: slice, ratio: int, top_k: int
) -> tuple[Tensor, Tensor | None]:
    """Return [rows, blocks] scores, and for decodes their vectors' maxima.

    Only those that `select_triton` needs are set.
    """
    (_, heads, dim), page_blocks, count = queries.shape, cache.shape[1], rows.stop - rows.start
    blocks = batch.pages_in_reach(rows, page_blocks * ratio) * page_blocks
    assert page_blocks % _VECTOR.value == 0
    scores = queries.new_empty(count, blocks, dtype=_score_dtype(cache))
    width, maxima = batch.width if rows.start < batch.decode_rows else 0, None
    if width:
        maxima = scores.new_empty(count, (blocks // _VECTOR.value**2 + 1) * _VECTOR.value)
        tiles = tiles_for(_SCORE_DECODES, cache.itemsize, cache)
        tokens, items = 1 << (width - 1).bit_length(), ceil_div(rows.stop, width)
        items -= rows.start // width
    else:
        tiles = _SCORE_PREFILLS.fitted(cache)
        tokens = max(1, tiles.rows >> (heads - 1).bit_length())
        items = batch.work_items(tokens)
    splits = min(ceil_div(_PROGRAMS * (width or tokens), count), ceil_div(blocks, tiles.cols))
    _index_scores.launch(
        (items, splits), tiles,
        queries, cache, scores, maxima, batch.views, batch.prefills, rows.start, rows.stop,
        HEADS=heads, DIM=dim, PAGE_BLOCKS=page_blocks, RATIO=ratio, TOP_K=top_k, TOKENS=tokens,
        WIDTH=width,
    )  # fmt: skip
    return scores, maxima


def select_triton(
    queries: Tensor, cache: Tensor, batch: Batch, rows: slice, ratio: int, top_k: int
) -> Tensor:
    """`rows` must be one of the `row_groups`."""
    _check_dtypes(queries, cache)
    scores, maxima = scores_triton(queries, cache, batch, rows, ratio, top_k)
    vectors = None if maxima is None else batch.slots.new_empty(maxima.shape)
    candidates, out = batch.slots.new_empty(scores.shape), batch.slots.new_empty(len(scores), top_k)
    tiles = _SELECT_DECODES if rows.start < batch.decode_rows else _SELECT_PREFILLS
    _index_select.launch(
        (len(scores),), tiles,
        scores, maxima, vectors, candidates, out, batch.views, batch.prefills, rows.start,
        RATIO=ratio, TOP_K=top_k,
    )  # fmt: skip
    return out
