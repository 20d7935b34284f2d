"""QSA's attention: each row attends to the tokens of its selected blocks, and to its tail.

The *tail* is the incomplete last block. A program gathers one row's tokens for the query heads that
share a KV head. Decodes are few, so their tokens are split among programs and then merged. For a
prefill in a short context, it is faster to *sweep*: to read all pages for several rows at once, and
mask out what each row has not selected.
"""

import torch
from torch import Tensor

from graphsplit_passes.kernels.gemm import dot
from graphsplit_passes.kernels.launch import Kernel, Tiles, ceil_div, device_function, tl
from graphsplit_passes.kernels.tiles import (
    as_mask,
    at,
    cast_like,
    pdl_wait,
    read,
    read_float,
    sigmoid,
    span,
    write,
)
from qwen4exp.ops.batch import Batch, prefill_start, slot_and_index, work_item

_GATHER_DECODES = Tiles(cols=32, warps=4, stages=3)
_GATHER_PREFILLS = Tiles(cols=16, warps=1, stages=2)
_SWEEP = Tiles(128, 64, warps=8, stages=2)
_MERGE = Tiles(64, 64)
"""The tiles of the merge, whose `rows` is the largest number of splits."""
_MASKS = Tiles()
_PROGRAMS = 264
SWEPT_TOKENS = 16384
"""The longest context in which a prefill sweeps."""


def attend_reference(
    q: Tensor, cache: Tensor, blocks: Tensor, out: Tensor, batch: Batch, rows: slice, ratio: int
) -> None:
    """Fill these rows of `out`, [tokens, heads, dim] like `q`. `blocks` is [rows, top_k]."""
    indices, page_tokens = batch.indices[rows, None], cache.shape[1]
    complete, within = (indices + 1) // ratio, torch.arange(ratio, device=q.device)
    is_chosen = torch.arange(blocks.shape[1], device=q.device) < complete
    chosen = (blocks[..., None] * ratio + within).where(is_chosen[..., None], -1)
    tail = complete * ratio + within[:-1]
    selected = torch.cat([chosen.flatten(1), tail.where(tail <= indices, -1)], 1)

    # An unused entry rereads the first token: a stale value could be NaN, which no weight cancels.
    tokens = selected.clamp(min=0)
    pages = batch.page_table[batch.slots[rows]].gather(1, tokens // page_tokens)
    k, v = cache[pages, tokens % page_tokens].float().unbind(2)
    groups = q[rows].float().unflatten(1, (k.shape[2], -1))
    scores = torch.einsum("tkgd,tskd->tkgs", groups, k) * q.shape[-1] ** -0.5
    weights = scores.masked_fill(selected[:, None, None] < 0, -torch.inf).softmax(-1)
    out[rows] = torch.einsum("tkgs,tskd->tkgd", weights, v).flatten(1, 2)


@device_function
def _online_softmax_init(q: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the initial running maximum, sum of weights and weighted sum of values."""
    ROWS: tl.constexpr = q.shape[0]
    row_max = tl.full((ROWS,), -1e30, tl.float32)
    return row_max, tl.zeros((ROWS,), tl.float32), tl.zeros(q.shape, tl.float32)


@device_function
def _online_softmax_step(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    is_visible: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    acc: tl.tensor,
    DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Add one tile of keys and values to an online softmax, which uses base-2 exponentials."""
    SCALE: tl.constexpr = DIM**-0.5 * 1.4426950408889634
    scores = tl.where(is_visible, dot(q, tl.trans(k)), float("-inf"))
    new_max = tl.maximum(row_max, tl.max(scores, 1) * SCALE)
    weights, rescale = tl.exp2(scores * SCALE - new_max[:, None]), tl.exp2(row_max - new_max)
    acc = dot(weights.to(v.dtype), v, acc * rescale[:, None])
    return new_max, row_sum * rescale + tl.sum(weights, 1), acc


@device_function
def _store_gated(
    result: tl.tensor,
    gate: tl.tuple,
    out: tl.tuple,
    rows: tl.tensor,
    heads: tl.tensor,
    dims: tl.tensor,
    mask: tl.tensor,
) -> None:
    if gate is not None:
        result *= sigmoid(read_float(at(gate, rows, heads, dims), mask))
    write(at(out, rows, heads, dims), cast_like(result, out), mask)


@Kernel
def _attend_gather(
    q: tl.tuple,
    cache: tl.tuple,
    blocks: tl.tuple,
    gate: tl.tuple,
    out: tl.tuple,
    lse: tl.tuple,
    batch: tl.tuple,
    prefills: tl.int32,
    start: tl.int32,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    RATIO: tl.constexpr,
    TOP_K: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """Compute block-sparse attention over a paged KV cache, with an online softmax.

    Grid axis 2 splits a row's keys (split-K, or flash-decoding). With `lse`, each split writes a
    row of `out` and its log-sum-exp, for `_attend_merge`.

    Online softmax: Milakov and Gimelshein, "Online normalizer calculation for softmax" (2018,
    arXiv:1805.02867). Split-K: Dao et al., "Flash-Decoding for long-context inference" (2023,
    PyTorch blog). Paged KV cache: Kwon et al., "Efficient Memory Management for Large Language
    Model Serving with PagedAttention" (2023, arXiv:2309.06180).
    """
    pdl_wait()
    row, kv_head, split = start + tl.program_id(0), tl.program_id(1), tl.program_id(2)
    slot, index = slot_and_index(batch, row)
    if row >= prefill_start(batch, prefills):
        return
    members, dims = span(GROUP, 16), span(DIM, 16)[None, :]
    heads, is_head = kv_head * GROUP + members, members < GROUP
    mask = is_head[:, None] & (dims < DIM)
    queries = read(at(q, row, heads[:, None], dims), mask)
    complete = (index + 1) // RATIO
    chosen = tl.minimum(complete, TOP_K)
    count = chosen * RATIO + (index + 1) % RATIO
    row_max, row_sum, acc = _online_softmax_init(queries)
    for first in range(split * COLS, count, tl.num_programs(2) * COLS):
        places = first + tl.arange(0, COLS)
        ranks, is_place = places // RATIO, places < count
        block = tl.where(
            ranks < chosen, read(at(blocks, row - start, ranks), ranks < chosen), complete
        )
        tokens = block * RATIO + places % RATIO
        pages = read(at(batch.page_table, slot, tokens // PAGE_TOKENS), is_place)[:, None]
        offsets, is_kv = (tokens % PAGE_TOKENS)[:, None], is_place[:, None] & (dims < DIM)
        k = read(at(cache, pages, offsets, 0, kv_head, dims), is_kv)
        v = read(at(cache, pages, offsets, 1, kv_head, dims), is_kv)
        row_max, row_sum, acc = _online_softmax_step(
            queries, k, v, is_place[None, :], row_max, row_sum, acc, DIM
        )
    result = acc / tl.where(row_sum == 0, 1, row_sum)[:, None]
    if lse is not None:
        row = tl.program_id(0) * tl.num_programs(2) + split
        write(at(lse, row, heads), row_max + tl.log2(row_sum), is_head)
    _store_gated(result, gate, out, row, heads[:, None], dims, mask)


@Kernel
def _attend_merge(
    parts: tl.tuple,
    lse: tl.tuple,
    gate: tl.tuple,
    out: tl.tuple,
    start: tl.int32,
    splits: tl.int32,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """Combine the splits of `_attend_gather`, weighted by their log-sum-exps, and apply the gate.

    This is the reduction step of Dao et al., "Flash-Decoding for long-context inference" (2023,
    PyTorch blog).
    """
    pdl_wait()
    row, head, dims = (
        tl.program_id(0),
        tl.program_id(1),
        tl.program_id(2) * COLS + tl.arange(0, COLS),
    )
    each, is_split = row * splits + tl.arange(0, ROWS), tl.arange(0, ROWS) < splits
    split_lse = read(at(lse, each, head), is_split, float("-inf"))
    values = read(at(parts, each[:, None], head, dims[None, :]), is_split[:, None] & (dims < DIM))
    weights = tl.exp2(split_lse - tl.max(split_lse))
    result = tl.sum(values * weights[:, None], 0) / tl.sum(weights)
    _store_gated(result, gate, out, start + row, head, dims, dims < DIM)


@Kernel
def _attend_masks(
    blocks: tl.tuple,
    masks: tl.tuple,
    batch: tl.tuple,
    start: tl.int32,
    PAGE_BLOCKS: tl.constexpr,
    RATIO: tl.constexpr,
    TOP_K: tl.constexpr,
) -> None:
    """Build the block mask for `_attend_sweep`, by a plain scatter with atomic ORs.

    A row has one word for each page, with a bit set for each selected block and for its tail.
    """
    pdl_wait()
    row, ranks = tl.program_id(0), span(TOP_K)
    length = tl.load(at(batch.indices, start + row)) + 1
    complete = length // RATIO
    is_chosen = ranks < tl.minimum(complete, TOP_K)
    chosen = read(at(blocks, row, ranks), is_chosen)
    words, tail = at(masks, row, chosen // PAGE_BLOCKS), at(masks, row, complete // PAGE_BLOCKS)
    tl.atomic_or(words, 1 << chosen % PAGE_BLOCKS, as_mask(is_chosen, words), sem="relaxed")
    tl.atomic_or(
        tail, 1 << complete % PAGE_BLOCKS, as_mask(length % RATIO > 0, tail), sem="relaxed"
    )


@Kernel
def _attend_sweep(
    q: tl.tuple,
    cache: tl.tuple,
    masks: tl.tuple,
    gate: tl.tuple,
    out: tl.tuple,
    batch: tl.tuple,
    prefills: tl.int32,
    start: tl.int32,
    stop: tl.int32,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    RATIO: tl.constexpr,
    TOKENS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """Compute causal flash attention over all pages of a prefill, under an optional block mask.

    A program owns a tile of queries, and loops over the keys with an online softmax, as in Dao,
    "FlashAttention-2: Faster Attention with Better Parallelism and Work Partitioning" (2023,
    arXiv:2307.08691). Paged KV cache: Kwon et al., "Efficient Memory Management for Large Language
    Model Serving with PagedAttention" (2023, arXiv:2309.06180).
    """
    pdl_wait()
    # A request's last rows have the most pages to sweep, so they go first.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    kv_head = program % KV_HEADS
    first, end = work_item(batch, prefills, program // KV_HEADS, TOKENS)
    first, end = tl.maximum(first, start), tl.minimum(end, stop)
    if first >= end:
        return
    lanes, dims = span(TOKENS * GROUP, 16)[:, None], span(DIM, 16)[None, :]
    rows, heads = first + lanes // GROUP, kv_head * GROUP + lanes % GROUP
    is_row = rows < end
    queries = read(at(q, rows, heads, dims), is_row & (dims < DIM))
    indices = read(at(batch.indices, rows), is_row)
    slot, last = slot_and_index(batch, end - 1)

    PARTS: tl.constexpr = (PAGE_TOKENS + COLS - 1) // COLS
    row_max, row_sum, acc = _online_softmax_init(queries)
    for step in range((last // PAGE_TOKENS + 1) * PARTS):
        ordinal, offsets = step // PARTS, step % PARTS * COLS + tl.arange(0, COLS)
        tokens = ordinal * PAGE_TOKENS + offsets
        page = tl.load(at(batch.page_table, slot, ordinal))
        is_kv = ((offsets < PAGE_TOKENS) & (tokens <= last))[:, None] & (dims < DIM)
        k = read(at(cache, page, offsets[:, None], 0, kv_head, dims), is_kv)
        v = read(at(cache, page, offsets[:, None], 1, kv_head, dims), is_kv)
        bits = tl.where(offsets < PAGE_TOKENS, 1 << offsets // RATIO, 0)
        words = -1 if masks is None else read(at(masks, rows - start, ordinal), is_row)
        is_chosen = words & bits[None, :] != 0
        is_visible = is_chosen & (tokens[None, :] <= indices)
        row_max, row_sum, acc = _online_softmax_step(
            queries, k, v, is_visible, row_max, row_sum, acc, DIM
        )
    _store_gated(acc * (1 / row_sum)[:, None], gate, out, rows, heads, dims, is_row & (dims < DIM))


def is_dense(batch: Batch, rows: slice, most_tokens: int) -> bool:
    """Whether these rows are prefills that attend to every token, and so need no `blocks`."""
    return rows.start >= batch.decode_rows and batch.prefill_context <= min(
        most_tokens, SWEPT_TOKENS
    )


def attend_triton(
    q: Tensor,
    cache: Tensor,
    blocks: Tensor | None,
    out: Tensor,
    batch: Batch,
    rows: slice,
    ratio: int,
    gate: Tensor | None = None,
) -> None:
    """The rows must be all decodes or all prefills. The sigmoid of a `gate` scales `out`."""
    (_, heads, dim), (_, page_tokens, _, kv_heads, _) = q.shape, cache.shape
    count, top_k = (0, 0) if blocks is None else blocks.shape
    group, views, prefills, start = heads // kv_heads, batch.views, batch.prefills, rows.start
    if start < batch.decode_rows:
        tiles = _GATHER_DECODES.fitted(q)
        most = min(_MERGE.rows, ceil_div((top_k + 1) * ratio - 1, tiles.cols))
        splits = min(most, ceil_div(_PROGRAMS, count * kv_heads))
        parts = q.new_empty(count * splits, heads, dim, dtype=torch.float32)
        lse = parts.new_empty(count * splits, heads)
        _attend_gather.launch(
            (count, kv_heads, splits), tiles,
            q, cache, blocks, None, parts, lse, views, prefills, start,
            GROUP=group, DIM=dim, PAGE_TOKENS=page_tokens, RATIO=ratio, TOP_K=top_k,
        )  # fmt: skip
        grid = count, heads, ceil_div(dim, _MERGE.cols)
        _attend_merge.launch(grid, _MERGE, parts, lse, gate, out, start, splits, DIM=dim)
    elif batch.prefill_context > SWEPT_TOKENS:
        _attend_gather.launch(
            (count, kv_heads, 1), _GATHER_PREFILLS.fitted(q),
            q, cache, blocks, gate, out, None, views, prefills, start,
            GROUP=group, DIM=dim, PAGE_TOKENS=page_tokens, RATIO=ratio, TOP_K=top_k,
        )  # fmt: skip
    else:
        masks, tiles = None, _SWEEP.fitted(q)
        if blocks is not None:
            masks = blocks.new_zeros(count, ceil_div(SWEPT_TOKENS, page_tokens))
            _attend_masks.launch(
                (count,), _MASKS, blocks, masks, views, start,
                PAGE_BLOCKS=page_tokens // ratio, RATIO=ratio, TOP_K=top_k,
            )  # fmt: skip
        tokens = max(1, tiles.rows // group)
        _attend_sweep.launch(
            (batch.work_items(tokens) * kv_heads,), tiles,
            q, cache, masks, gate, out, views, prefills, start, rows.stop,
            KV_HEADS=kv_heads, GROUP=group, DIM=dim, PAGE_TOKENS=page_tokens, RATIO=ratio,
            TOKENS=tokens,
        )  # fmt: skip
