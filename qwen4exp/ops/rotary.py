"""Fused QK-norm, RoPE and KV-cache write for QSA, in one launch for decodes and prefills."""

import torch
from torch import Tensor

from graphsplit_passes.kernels.launch import Kernel, Tiles, ceil_div, device_function, tiles_for, tl
from graphsplit_passes.kernels.tiles import at, cast_like, pdl_wait, read, read_float, span, write
from qwen4exp.ops.batch import SCRATCH, Batch, prefill_start, slot_and_index
from qwen4exp.ops.fp8 import cast
from qwen4exp.ops.norm import norm
from qwen4exp.ops.ring_buffer import load_lagged, ring_store, ring_store_prefills, ring_window

# The keys are the most tokens.
_TILES = {256: Tiles(rows=4, warps=4), torch.inf: Tiles(rows=8, warps=1)}


def norm_rope(x: Tensor, weight: Tensor, cos_sin: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    """Norm [tokens, heads, dim], and rotate its first dims by `cos_sin`, [tokens, 2 * pairs].

    The result is rounded only once. Where a rotation's terms cancel, earlier rounding would cost
    whole FP8 codes.
    """
    cos, sin = cos_sin[:, None].float().chunk(2, -1)
    a, b, rest = norm(x.float(), weight, eps).tensor_split([cos.shape[-1], cos_sin.shape[-1]], -1)
    return cast(torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1), dtype)


def store_block_keys(
    keys: Tensor,
    cos_sin: Tensor,
    weight: Tensor,
    ring: Tensor,
    cache: Tensor,
    batch: Batch,
    ratio: int,
    eps: float,
) -> None:
    """Store the mean key of each block that a token completes, rotated as its first token is."""
    window = ring_window(torch.cat([keys, cos_sin], 1), ring, batch, ratio)
    window, cos_sin = window.tensor_split([keys.shape[1]], -1)
    mean = window.float().mean(1, keepdim=True).to(keys.dtype)
    blocks, per_page = batch.indices // ratio, cache.shape[1]
    pages = batch.page_table[batch.slots, blocks // per_page]
    pages = pages.where(batch.indices % ratio == ratio - 1, SCRATCH)
    cache[pages, blocks % per_page] = norm_rope(mean, weight, cos_sin[:, 0], eps, cache.dtype)[:, 0]


def prepare_reference(
    projections: tuple[Tensor, ...],
    cos_sin: Tensor,
    norms: tuple[Tensor, ...],
    caches: tuple[Tensor, ...],
    batch: Batch,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """Write the caches, and return the normed, rotated queries of the attention and the indexer.

    It takes the `qsa` op's arguments, in groups. The indexer's queries have its cache's dtype.
    """
    q, k, v, index_q, index_k = projections
    q_norm, k_norm, index_q_norm, index_k_norm = norms
    kv_cache, index_cache, index_ring = caches
    page_tokens = kv_cache.shape[1]
    pages = batch.page_table[batch.slots, batch.indices // page_tokens]
    k = norm_rope(k, k_norm, cos_sin, eps, k.dtype)
    kv_cache[pages, batch.indices % page_tokens] = torch.stack([k, v], 1)
    ratio = page_tokens // index_cache.shape[1]
    store_block_keys(index_k, cos_sin, index_k_norm, index_ring, index_cache, batch, ratio, eps)
    index_q = norm_rope(index_q, index_q_norm, cos_sin, eps, index_cache.dtype)
    return norm_rope(q, q_norm, cos_sin, eps, q.dtype), index_q


@device_function
def _partners(dims: tl.tensor, PAIRS: tl.constexpr) -> tl.tensor:
    return tl.where(dims < PAIRS, dims + PAIRS, dims - PAIRS)


@device_function
def _norm_rope(
    x: tl.tensor,
    partner: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    weight: tl.tuple,
    dims: tl.tensor,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    EPS: tl.constexpr,
) -> tl.tensor:
    """Compute a tile of `norm_rope`. `partner` holds the other element of each rotated pair."""
    is_rotated = dims < 2 * PAIRS
    scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + EPS)
    x *= scale * (1 + read_float(at(weight, dims), dims < DIM))
    partner *= scale * (1 + read_float(at(weight, _partners(dims, PAIRS)), is_rotated))
    return tl.where(is_rotated, x * cos + tl.where(dims < PAIRS, -partner, partner) * sin, x)


@device_function
def _norm_rope_heads(
    source: tl.tuple,
    cos_sin: tl.tuple,
    weight: tl.tuple,
    targets: tl.tensor,
    target_stride: tl.tensor,
    row: tl.tensor,
    heads: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    EPS: tl.constexpr,
) -> None:
    dims = span(DIM)[None, :]
    mask, is_rotated = (heads < HEADS) & (dims < DIM), dims < 2 * PAIRS
    x = read_float(at(source, row, heads, dims), mask)
    partner = read_float(at(source, row, heads, _partners(dims, PAIRS)), mask & is_rotated)
    cos = read_float(at(cos_sin, row, dims % PAIRS), is_rotated)
    sin = read_float(at(cos_sin, row, PAIRS + dims % PAIRS), is_rotated)
    result = _norm_rope(x, partner, cos, sin, weight, dims, DIM, PAIRS, EPS)
    write(at((targets, target_stride), dims), cast_like(result, (targets,)), mask)


@device_function
def _store_block_key(
    keys: tl.tuple,
    cos_sin: tl.tuple,
    weight: tl.tuple,
    key_ring: tl.tuple,
    cos_sin_ring: tl.tuple,
    cache: tl.tuple,
    batch: tl.tuple,
    row: tl.tensor,
    page: tl.tensor,
    offset: tl.tensor,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    RATIO: tl.constexpr,
    LENGTH: tl.constexpr,
    EPS: tl.constexpr,
) -> None:
    dims = span(DIM)[None, :]
    is_dim, is_rotated, is_last = dims < DIM, dims < 2 * PAIRS, offset % RATIO == RATIO - 1
    x, partner = tl.zeros(dims.shape, tl.float32), tl.zeros(dims.shape, tl.float32)
    others = _partners(dims, PAIRS)
    for lag in tl.static_range(RATIO):
        x += load_lagged(keys, key_ring, batch, row, dims, is_last, is_dim, lag, LENGTH)
        partner += load_lagged(keys, key_ring, batch, row, others, is_last, is_rotated, lag, LENGTH)
    x, partner = (
        cast_like(x / RATIO, keys).to(tl.float32),
        cast_like(partner / RATIO, keys).to(tl.float32),
    )
    pairs = dims % PAIRS
    cos = load_lagged(
        cos_sin, cos_sin_ring, batch, row, pairs, is_last, is_rotated, RATIO - 1, LENGTH
    )
    sin = load_lagged(
        cos_sin, cos_sin_ring, batch, row, PAIRS + pairs, is_last, is_rotated, RATIO - 1, LENGTH
    )
    key = _norm_rope(x, partner, cos, sin, weight, dims, DIM, PAIRS, EPS)
    write(at(cache, page, offset // RATIO, dims), cast_like(key, cache), is_last & is_dim)

    is_decode = row < prefill_start(batch, 0)
    ring_store(keys, key_ring, batch, row, dims, is_decode & is_dim, LENGTH)
    ring_store(cos_sin, cos_sin_ring, batch, row, dims, is_decode & is_rotated, LENGTH)


@Kernel
def _qsa_prepare(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    index_q: tl.tuple,
    index_k: tl.tuple,
    cos_sin: tl.tuple,
    q_norm: tl.tuple,
    k_norm: tl.tuple,
    index_q_norm: tl.tuple,
    index_k_norm: tl.tuple,
    kv_cache: tl.tuple,
    index_cache: tl.tuple,
    key_ring: tl.tuple,
    cos_sin_ring: tl.tuple,
    new_q: tl.tuple,
    new_index_q: tl.tuple,
    batch: tl.tuple,
    prefills: tl.int32,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    INDEX_HEADS: tl.constexpr,
    INDEX_DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    RATIO: tl.constexpr,
    LENGTH: tl.constexpr,
    EPS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Apply QK-norm and RoPE, pool the indexer's keys, and write the paged KV cache.

    Grid axis 1 picks a row's job: its block's key, its k and v, the indexer's q, or `ROWS` heads of
    q. This is a plain row-wise fusion.

    RoPE: Su et al., "RoFormer: Enhanced Transformer with Rotary Position Embedding" (2021,
    arXiv:2104.09864). RMS norm: Zhang and Sennrich, "Root Mean Square Layer Normalization" (2019,
    arXiv:1910.07467).
    """
    pdl_wait()
    row, job = tl.program_id(0), tl.program_id(1)
    slot, index = slot_and_index(batch, row)
    if row >= prefill_start(batch, prefills):
        return
    page, offset = tl.load(at(batch.page_table, slot, index // PAGE_TOKENS)), index % PAGE_TOKENS
    kv_heads, index_heads = span(KV_HEADS)[:, None], span(INDEX_HEADS)[:, None]
    heads, dims = (job - 3) * ROWS + tl.arange(0, ROWS)[:, None], span(DIM)[None, :]
    if job == 0:
        _store_block_key(
            index_k, cos_sin, index_k_norm, key_ring, cos_sin_ring, index_cache, batch, row, page,
            offset, INDEX_DIM, PAIRS, RATIO, LENGTH, EPS,
        )  # fmt: skip
    elif job == 1:
        mask = (kv_heads < KV_HEADS) & (dims < DIM)
        values = read(at(v, row, kv_heads, dims), mask)
        keys = at(kv_cache, page, offset, 0, kv_heads)
        _norm_rope_heads(
            k, cos_sin, k_norm, keys, kv_cache[5], row, kv_heads, KV_HEADS, DIM, PAIRS, EPS
        )
        write(at(kv_cache, page, offset, 1, kv_heads, dims), values, mask)
    elif job == 2:
        _norm_rope_heads(
            index_q, cos_sin, index_q_norm, at(new_index_q, row, index_heads), 1, row, index_heads,
            INDEX_HEADS, INDEX_DIM, PAIRS, EPS,
        )  # fmt: skip
    else:
        _norm_rope_heads(
            q, cos_sin, q_norm, at(new_q, row, heads), 1, row, heads, HEADS, DIM, PAIRS, EPS
        )


def prepare_triton(
    projections: tuple[Tensor, ...],
    cos_sin: Tensor,
    norms: tuple[Tensor, ...],
    caches: tuple[Tensor, ...],
    batch: Batch,
    eps: float,
) -> tuple[Tensor, Tensor]:
    (q, k, v, index_q, index_k), (kv_cache, index_cache, ring) = projections, caches
    (tokens, heads, dim), page_tokens = q.shape, kv_cache.shape[1]
    (_, index_heads, index_dim), rotary_dim = index_q.shape, cos_sin.shape[1]
    key_ring, cos_sin_ring = ring.split_with_sizes([index_dim, rotary_dim], 2)
    new_q, new_index_q = q.new_empty(q.shape), index_cache.new_empty(index_q.shape)
    tiles = tiles_for(_TILES, tokens, q)
    _qsa_prepare.launch(
        (tokens, 3 + ceil_div(heads, tiles.rows)), tiles,
        q, k, v, index_q, index_k, cos_sin, *norms, kv_cache, index_cache, key_ring, cos_sin_ring,
        new_q, new_index_q, batch.views, batch.prefills,
        HEADS=heads, KV_HEADS=k.shape[1], DIM=dim, INDEX_HEADS=index_heads, INDEX_DIM=index_dim,
        PAIRS=rotary_dim // 2, PAGE_TOKENS=page_tokens, RATIO=page_tokens // index_cache.shape[1],
        LENGTH=ring.shape[1], EPS=eps,
    )  # fmt: skip
    if not batch.is_decode:
        ring_store_prefills(index_k, key_ring, cos_sin, cos_sin_ring, batch)
    return new_q, new_index_q
