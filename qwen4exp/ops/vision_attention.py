"""The vision tower's attention: RoPE, and then full attention within each image of a call."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

import graphsplit
from graphsplit_passes.kernels.gemm import dot
from graphsplit_passes.kernels.launch import Kernel, Tiles, ceil_div, device_function, tiles_for, tl
from graphsplit_passes.kernels.tiles import (
    at,
    cast_like,
    padded,
    pdl_wait,
    read,
    read_float,
    span,
    write,
)
from qwen4exp.ops.batch import count_of_real_rows
from qwen4exp.ops.bodies import reference_or_triton

_ROTATE = Tiles(warps=4)
FEW_PATCHES = 1024
"""Up to so many patches, no multiprocessor has a second program, so each takes more warps."""
_ATTEND = {
    FEW_PATCHES: Tiles(128, 64, warps=8, stages=3),
    torch.inf: Tiles(128, 64, warps=4, stages=3),
}


def vision_attention_reference(qkv: Tensor, cos_sin: Tensor, bounds: Tensor) -> Tensor:
    """Map [tokens, patches, 3, heads, dim] to [tokens, patches, heads, dim].

    `cos_sin` is float32 [tokens, patches, dim]. `bounds` is [tokens, 2]: the first token of each
    token's image, and the end of that image.
    """
    cos, sin = cos_sin[:, :, None, None].chunk(2, -1)
    a, b = qkv[:, :, :2].float().chunk(2, -1)
    q, k = torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(qkv.dtype).unbind(2)
    out = q.new_empty(q.shape)
    for first, end in dict(bounds.tolist()).items():
        own_q, own_k, own_v, own_out = (
            x[first:end].flatten(0, 1).transpose(0, 1)[None] for x in (q, k, qkv[:, :, 2], out)
        )
        own_out.copy_(F.scaled_dot_product_attention(own_q, own_k, own_v))
    return out


@Kernel
def _vision_rotate(
    qkv: tl.tuple, cos_sin: tl.tuple, out: tl.tuple, HEADS: tl.constexpr, PAIRS: tl.constexpr
) -> None:
    """Rotate one patch's queries and keys, as a plain elementwise fusion."""
    pdl_wait()
    patch, lanes = tl.program_id(0), span(2 * HEADS)[:, None]
    kinds, heads, pairs = lanes // HEADS, lanes % HEADS, span(PAIRS)[None, :]
    mask = (lanes < 2 * HEADS) & (pairs < PAIRS)
    cos = read(at(cos_sin, patch, pairs), pairs < PAIRS)
    sin = read(at(cos_sin, patch, PAIRS + pairs), pairs < PAIRS)
    a = read_float(at(qkv, patch, kinds, heads, pairs), mask)
    b = read_float(at(qkv, patch, kinds, heads, PAIRS + pairs), mask)
    write(at(out, patch, kinds, heads, pairs), cast_like(a * cos - b * sin, out), mask)
    write(at(out, patch, kinds, heads, PAIRS + pairs), cast_like(b * cos + a * sin, out), mask)


@device_function
def _dims(DIM: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return a head's dims as two tiles: 72 takes 64 and 16, where one tile would take 128."""
    LOW: tl.constexpr = padded(DIM, 32) // 2
    return tl.arange(0, LOW)[None, :], LOW + span(max(DIM - LOW, 1), 16)[None, :]


@device_function
def _head(
    x: tl.tuple,
    rows: tl.tensor,
    kind: tl.constexpr,
    head: tl.tensor,
    is_row: tl.tensor,
    DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    low, high = _dims(DIM)
    return (
        read(at(x, rows, kind, head, low), is_row & (low < DIM)),
        read(at(x, rows, kind, head, high), is_row & (high < DIM)),
    )


@device_function
def _sweep(
    state: tl.tuple,
    q: tl.tuple,
    qk: tl.tuple,
    qkv: tl.tuple,
    head: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    own: tl.tuple,
    DIM: tl.constexpr,
    SCALE: tl.constexpr,
    COLS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Add the keys from `start` up to `stop` to an online softmax.

    `own` has the bounds of each query's keys. If it is None, all are visible and fill their tiles.
    """
    row_max, row_sum, low, high = state
    for first in range(start, stop, COLS):
        keys = first + tl.arange(0, COLS)
        is_key = tl.full((COLS, 1), 1, tl.int1) if own is None else keys[:, None] < stop
        k_low, k_high = _head(qk, keys[:, None], 1, head, is_key, DIM)
        scores = dot(q[1], tl.trans(k_high), dot(q[0], tl.trans(k_low)))
        if own is not None:
            is_visible = (keys[None, :] >= own[0]) & (keys[None, :] < own[1])
            scores = tl.where(is_visible, scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1) * SCALE)
        weights, decay = tl.exp2(scores * SCALE - new_max[:, None]), tl.exp2(row_max - new_max)
        row_max, row_sum = new_max, row_sum * decay + tl.sum(weights, 1)
        v_low, v_high = _head(qkv, keys[:, None], 2, head, is_key, DIM)
        low = dot(cast_like(weights, qkv), v_low, low * decay[:, None])
        high = dot(cast_like(weights, qkv), v_high, high * decay[:, None])
    return row_max, row_sum, low, high


@Kernel
def _vision_attend(
    qk: tl.tuple,
    qkv: tl.tuple,
    bounds: tl.tuple,
    out: tl.tuple,
    real_tokens: tl.tuple,
    is_padded: tl.int32,
    tokens: tl.int32,
    PATCHES: tl.constexpr,
    DIM: tl.constexpr,
    SCALE: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """Compute flash attention for a tile of one head's queries, which may span several images.

    Dao, "FlashAttention-2: Faster Attention with Better Parallelism and Work Partitioning" (2023,
    arXiv:2307.08691).
    """
    pdl_wait()
    if is_padded:
        tokens = tl.load(real_tokens[0])
    first, head, end = tl.program_id(0) * ROWS, tl.program_id(1), tokens * PATCHES
    if first >= end:
        return
    rows = first + tl.arange(0, ROWS)[:, None]
    owners = tl.minimum(rows, end - 1) // PATCHES
    own = tl.load(at(bounds, owners, 0)) * PATCHES, tl.load(at(bounds, owners, 1)) * PATCHES
    start, stop = tl.min(own[0]), tl.max(own[1])
    # Only a tile that lies in one image can skip the masks.
    whole = tl.where(start == tl.max(own[0]), stop - (stop - start) % COLS, start)

    q = _head(qk, rows, 0, head, rows < end, DIM)
    # The maximum starts finite, since a tile of keys may hold none of a query's own.
    state = (
        tl.full((ROWS,), -1e30, tl.float32),
        tl.zeros((ROWS,), tl.float32),
        tl.zeros(q[0].shape, tl.float32),
        tl.zeros(q[1].shape, tl.float32),
    )
    state = _sweep(state, q, qk, qkv, head, start, whole, None, DIM, SCALE, COLS)
    _, row_sum, low, high = _sweep(state, q, qk, qkv, head, whole, stop, own, DIM, SCALE, COLS)
    low_dims, high_dims = _dims(DIM)
    factor, is_row = 1 / row_sum[:, None], rows < end
    write(at(out, rows, head, low_dims), cast_like(low * factor, out), is_row & (low_dims < DIM))
    write(at(out, rows, head, high_dims), cast_like(high * factor, out), is_row & (high_dims < DIM))


def vision_attention_triton(qkv: Tensor, cos_sin: Tensor, bounds: Tensor) -> Tensor:
    (tokens, patches, _, heads, dim), out = qkv.shape, _fake(qkv)
    qkv, tiles = qkv.flatten(0, 1), tiles_for(_ATTEND, tokens * patches, qkv)
    qk = qkv.new_empty(len(qkv), 2, heads, dim)
    _vision_rotate.launch(
        (len(qkv),), _ROTATE, qkv, cos_sin.flatten(0, 1), qk, HEADS=heads, PAIRS=dim // 2
    )
    _vision_attend.launch(
        (ceil_div(len(qkv), tiles.rows), heads), tiles,
        qk, qkv, bounds, out.flatten(0, 1), *count_of_real_rows(qkv), tokens,
        PATCHES=patches, DIM=dim, SCALE=math.log2(math.e) / math.sqrt(dim),
    )  # fmt: skip
    return out


def _fake(qkv: Tensor, *_: Tensor) -> Tensor:
    return qkv.new_empty(*qkv.shape[:2], *qkv.shape[3:])


vision_attention = graphsplit.split_op("qwen4exp::vision_attention", mutates_args=())(
    reference_or_triton(vision_attention_reference, vision_attention_triton)
)
vision_attention.register_fake(_fake)
graphsplit.allow_padding(vision_attention)
