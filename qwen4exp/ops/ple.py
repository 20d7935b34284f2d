"""Per-layer embedding: hashed n-grams pick table rows, which are gated into every stream."""

import itertools
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import graphsplit
from graphsplit_passes.kernels.launch import Kernel, Tiles, ceil_div, device_function, tl
from graphsplit_passes.kernels.tiles import at, cast_like, pdl_wait, read, read_float, span, write
from qwen4exp.ops.batch import current_batch, prefill_start
from qwen4exp.ops.bodies import reference_or_triton, with_epilogue
from qwen4exp.ops.collectives import padded_all_reduce, sharded_embedding
from qwen4exp.ops.linear import linear_triton
from qwen4exp.ops.norm import norm
from qwen4exp.ops.ring_buffer import (
    causal_conv,
    causal_conv_tile,
    load_lagged,
    ring_store,
    ring_store_prefills,
    ring_window,
)

_GATHER = Tiles()
_GATE = Tiles(warps=8)
_CONV = Tiles(cols=1024)


def ngram_rows(
    ngrams: Tensor, multipliers: Tensor, sizes: Tensor, offsets: Tensor, eos: int
) -> Tensor:
    """Hash [tokens, n] ids, each token's own first, into [tokens, heads] rows of the table."""
    own, older = ngrams[:, :1], ngrams[:, 1:]
    older = older.masked_fill((older == eos).cumsum(1) > 0, eos)
    terms = torch.cat([own, older], 1) * multipliers
    hashes = torch.stack([*itertools.accumulate(terms.unbind(1), operator.xor)][1:], 1)
    return offsets + hashes.repeat_interleave(len(sizes) // hashes.shape[1], dim=1) % sizes


def ple_reference(
    streams: Tensor,
    ids: Tensor,
    table: Tensor,
    table_scale: Tensor | None,
    multipliers: Tensor,
    sizes: Tensor,
    offsets: Tensor,
    projection: Tensor,
    key_norm: Tensor,
    query_norm: Tensor,
    conv_norm: Tensor,
    conv_weight: Tensor,
    id_ring: Tensor,
    conv_ring: Tensor,
    first_row: int | None,
    eos: int,
    eps: float,
) -> Tensor:
    """Return what PLE adds to the streams. `layers.PLE` has the equations.

    `streams` is [tokens, streams, hidden], and `ids` is [tokens]. `projection` has the rows of the
    keys, and then those of the value. An FP8 `table` has a `table_scale` of one element. With a
    `first_row`, the table is this rank's shard, and the ranks all-reduce their lookups.

    The hash and the conv both need request boundaries. The projection between them is part of this
    op too, so that they make one split point.
    """
    batch, n = current_batch(len(ids)).without_padding(), len(multipliers)
    ngrams = ring_window(ids[:, None].long(), id_ring, batch, n, before_start=eos)[..., 0].flip(1)
    rows = ngram_rows(ngrams, multipliers, sizes, offsets, eos)
    embedding = sharded_embedding(table, rows, first_row or 0).flatten(1)
    if table_scale is not None:
        embedding = (embedding.float() * table_scale).to(streams.dtype)
    if first_row is not None:
        padded_all_reduce(embedding)

    keys, value = _keys_and_value(F.linear(embedding, projection), streams)
    keys = norm(keys, key_norm, eps)
    queries = norm(streams, query_norm, eps)
    score = (keys.float() * queries).sum(-1, keepdim=True) * streams.shape[-1] ** -0.5
    gate = torch.sigmoid(score.sign() * score.abs().clamp(min=1e-6).sqrt())
    gated = (gate * value[:, None]).to(streams.dtype)

    mixed = causal_conv(norm(gated, conv_norm, eps).flatten(1), conv_weight, conv_ring, batch, n)
    return (gated + mixed.view(streams.shape)).to(streams.dtype).contiguous()


def _keys_and_value(projected: Tensor, streams: Tensor) -> tuple[Tensor, Tensor]:
    _, count, hidden = streams.shape
    parts = projected[:, : (count + 1) * hidden].unflatten(1, (count + 1, hidden))
    return parts[:, :count], parts[:, count]


@Kernel
def _ple_gather(
    ids: tl.tuple,
    table: tl.tuple,
    table_scale: tl.tuple,
    multipliers: tl.tuple,
    sizes: tl.tuple,
    offsets: tl.tuple,
    ring: tl.tuple,
    out: tl.tuple,
    batch: tl.tuple,
    prefills: tl.int32,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    N: tl.constexpr,
    LENGTH: tl.constexpr,
    EOS: tl.constexpr,
    FIRST: tl.constexpr,
    HELD: tl.constexpr,
) -> None:
    """Hash a token's n-grams with several heads, and gather their rows of the embedding table.

    The table may be in pinned host memory. The operation is a hashed n-gram embedding, as in Cheng
    et al., "Conditional Memory via Scalable Lookup: A New Axis of Sparsity for Large Language
    Models" (2026, arXiv:2601.07372).
    """
    pdl_wait()
    row, heads, dims = tl.program_id(0), span(HEADS)[:, None], span(DIM)[None, :]
    is_real = row < prefill_start(batch, prefills)
    if not is_real:
        return
    index, is_head = tl.load(at(batch.indices, row)), heads < HEADS
    mixed = tl.load(at(ids, row, 0)).to(tl.int64) * tl.load(at(multipliers, 0))
    hashes, has_ended = tl.zeros(heads.shape, tl.int64), ~is_real
    for lag in tl.static_range(1, N):
        token = load_lagged(ids, ring, batch, row, 0, is_real, is_real, lag, LENGTH)
        has_ended |= (index < lag) | (token == EOS)
        mixed ^= tl.where(has_ended, EOS, token) * tl.load(at(multipliers, lag))
        hashes = tl.where(heads // (HEADS // (N - 1)) == lag - 1, mixed, hashes)
    size = read(at(sizes, heads), is_head, 1)
    remainder = hashes % size  # It has the sign of the hash.
    rows = read(at(offsets, heads), is_head) + tl.where(remainder < 0, remainder + size, remainder)
    mask = is_head & (dims < DIM)
    is_held = (rows >= FIRST) & (rows < FIRST + HELD)
    values = read_float(at(table, rows - FIRST, dims), mask & is_held)
    if table_scale is not None:
        values *= tl.load(at(table_scale, 0))
    write(at(out, row, heads, dims), cast_like(values, out), mask)
    ring_store(ids, ring, batch, row, 0, row < prefill_start(batch, 0), LENGTH)


@device_function
def _normed(
    x: tl.tensor, weight: tl.tuple, flat: tl.tensor, HIDDEN: tl.constexpr, EPS: tl.constexpr
) -> tl.tensor:
    factors = 1 + read_float(at(weight, flat), span(HIDDEN) < HIDDEN)
    return x * tl.rsqrt(tl.sum(x * x) / HIDDEN + EPS) * factors


@Kernel
def _ple_gate(
    streams: tl.tuple,
    keys: tl.tuple,
    value: tl.tuple,
    key_norm: tl.tuple,
    query_norm: tl.tuple,
    conv_norm: tl.tuple,
    gated: tl.tuple,
    normed: tl.tuple,
    HIDDEN: tl.constexpr,
    EPS: tl.constexpr,
) -> None:
    """Compute one stream's gate and its three RMS norms, as a plain row-wise fusion.

    RMS norm: Zhang and Sennrich, "Root Mean Square Layer Normalization" (2019, arXiv:1910.07467).
    """
    pdl_wait()
    row, stream, cols = tl.program_id(0), tl.program_id(1), span(HIDDEN)
    flat, mask = stream * HIDDEN + cols, cols < HIDDEN
    key = _normed(read_float(at(keys, row, stream, cols), mask), key_norm, flat, HIDDEN, EPS)
    query = _normed(read_float(at(streams, row, stream, cols), mask), query_norm, flat, HIDDEN, EPS)
    score = tl.sum(key * query) * HIDDEN**-0.5
    # Written so that a NaN stays one.
    sign = tl.where(score > 0, 1.0, tl.where(score < 0, -1.0, score))
    gate = tl.sigmoid(sign * tl.sqrt(tl.maximum(tl.abs(score), 1e-6)))
    result = gate * read_float(at(value, row, cols), mask)
    write(at(gated, row, flat), cast_like(result, gated), mask)
    result = _normed(result, conv_norm, flat, HIDDEN, EPS)
    write(at(normed, row, flat), cast_like(result, normed), mask)


@Kernel
def _ple_conv(
    normed: tl.tuple,
    weight: tl.tuple,
    ring: tl.tuple,
    residual: tl.tuple,
    gated: tl.tuple,
    batch: tl.tuple,
    prefills: tl.int32,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    DILATION: tl.constexpr,
    LENGTH: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """Apply the dilated depthwise causal conv and SiLU, as a plain elementwise fusion.

    It adds the result, and any `residual`, to `gated` in place.
    """
    pdl_wait()
    row, cols = tl.program_id(0), tl.program_id(1) * COLS + tl.arange(0, COLS)
    is_real, mask = row < prefill_start(batch, prefills), cols < WIDTH
    if not is_real:
        return
    mixed = causal_conv_tile(
        normed, weight, ring, batch, row, cols, is_real, mask, TAPS, DILATION, LENGTH
    )
    if residual is not None:
        mixed += read_float(at(residual, row, cols // HIDDEN, cols % HIDDEN), mask)
    place = at(gated, row, cols)
    write(place, cast_like(read_float(place, mask) + mixed, gated), mask)
    ring_store(normed, ring, batch, row, cols, mask & (row < prefill_start(batch, 0)), LENGTH)


def ple_triton(
    streams: Tensor,
    ids: Tensor,
    table: Tensor,
    table_scale: Tensor | None,
    multipliers: Tensor,
    sizes: Tensor,
    offsets: Tensor,
    projection: Tensor,
    key_norm: Tensor,
    query_norm: Tensor,
    conv_norm: Tensor,
    conv_weight: Tensor,
    id_ring: Tensor,
    conv_ring: Tensor,
    first_row: int | None,
    eos: int,
    eps: float,
    residual: Tensor | None = None,
) -> Tensor:
    batch, (tokens, count, hidden), n = current_batch(len(ids)), streams.shape, len(multipliers)
    ids, views, prefills = ids[:, None], batch.views, batch.prefills
    heads, (held_rows, dim) = len(sizes), table.shape
    embedding = streams.new_empty(tokens, heads, dim)
    _ple_gather.launch(
        (tokens,), _GATHER,
        ids, table, table_scale, multipliers, sizes, offsets, id_ring, embedding, views, prefills,
        HEADS=heads, DIM=dim, N=n, LENGTH=id_ring.shape[1], EOS=eos, FIRST=first_row or 0,
        HELD=held_rows,
    )  # fmt: skip
    if first_row is not None:
        padded_all_reduce(embedding)

    keys, value = _keys_and_value(linear_triton(embedding.flatten(1), projection), streams)
    out, normed = (streams.new_empty(tokens, count * hidden) for _ in range(2))
    _ple_gate.launch(
        (tokens, count), _GATE,
        streams, keys, value, key_norm, query_norm, conv_norm, out, normed,
        HIDDEN=hidden, EPS=eps,
    )  # fmt: skip
    _, length, width = conv_ring.shape
    _ple_conv.launch(
        (tokens, ceil_div(width, _CONV.cols)), _CONV,
        normed, conv_weight, conv_ring, residual, out, views, prefills,
        HIDDEN=hidden, WIDTH=width, TAPS=conv_weight.shape[2], DILATION=n, LENGTH=length,
    )  # fmt: skip
    ring_store_prefills(ids, id_ring, normed, conv_ring, batch)
    return out.view(streams.shape)


def outer_residual(out: Tensor, residual: Tensor) -> Tensor:
    return residual + out


ple_added_reference = with_epilogue(ple_reference, outer_residual)


def _define(name: str, reference: Callable[..., Tensor]) -> Any:
    rings = "id_ring", "conv_ring"
    op = graphsplit.split_op(name, mutates_args=rings)(reference_or_triton(reference, ple_triton))
    op.register_fake(lambda streams, *_: streams.new_empty(streams.shape))
    return graphsplit.allow_padding(op)


ple = _define("qwen4exp::ple", ple_reference)
graphsplit.epilogue(ple, fused=_define("qwen4exp::ple_added", ple_added_reference))(outer_residual)
