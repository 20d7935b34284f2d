"""The KV-cache write and split-K attention of one token for each row, in one launch.

The length is read on the device, so one CUDA graph serves every length. A program serves all the
query heads of a KV head, so each key is read once. The last program of a head to finish merges the
splits (Flash-Decoding: Dao, Haziza, Massa and Sizov, 2023).
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphsplit.transformers.kernels.references import KVSpan

# This is about two programs for each SM of an H100.
_PROGRAMS = 256
_MAX_SPLITS = 32
_TILE_BYTES = 32 * 1024
_LOWEST = tl.constexpr(-1e30)


@triton.jit  # type: ignore[untyped-decorator]
def _at(base: tl.tensor, strides: tl.tuple, row: tl.tensor, head: tl.tensor) -> tl.tensor:
    return base + row.to(tl.int64) * strides[0] + head.to(tl.int64) * strides[1]


@triton.jit(do_not_specialize=["window"])  # type: ignore[untyped-decorator]
def _decode_attention(
    query: tl.tensor,
    query_strides: tl.tuple,
    new_key: tl.tensor,
    new_key_strides: tl.tuple,
    new_value: tl.tensor,
    new_value_strides: tl.tuple,
    keys: tl.tensor,
    key_strides: tl.tuple,
    values: tl.tensor,
    value_strides: tl.tuple,
    is_real: tl.tensor,
    real_strides: tl.tuple,
    bias: tl.tensor,
    bias_strides: tl.tuple,
    sinks: tl.tensor,
    sink_strides: tl.tuple,
    position_at: tl.tensor,
    first_at: tl.tensor,
    counters: tl.tensor,
    partials: tl.tensor,
    result: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    SOFTCAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    TILE_GROUP: tl.constexpr,
    TILE_KEY: tl.constexpr,
    TILE_VALUE: tl.constexpr,
    TILE_SLOTS: tl.constexpr,
) -> None:
    pair, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    row, kv_head = pair // KV_HEADS, pair % KV_HEADS
    first = tl.load(first_at)
    end = tl.load(position_at) - first + 1
    start = tl.maximum(end - window, 0)
    split_length = tl.cdiv(tl.cdiv(end - start, splits), TILE_SLOTS) * TILE_SLOTS
    active_splits = tl.cdiv(end - start, split_length)
    if split >= active_splits:
        return

    members, key_dims, value_dims = (
        tl.arange(0, TILE_GROUP),
        tl.arange(0, TILE_KEY),
        tl.arange(0, TILE_VALUE),
    )
    is_member = members < GROUP
    in_key, in_value = key_dims < KEY_WIDTH, value_dims < VALUE_WIDTH
    heads = kv_head * GROUP + members
    keys = _at(keys, key_strides, row, kv_head) + key_dims * key_strides[3]
    values = _at(values, value_strides, row, kv_head) + value_dims * value_strides[3]
    query = _at(query, query_strides, row, heads)[:, None] + key_dims * query_strides[2]
    queries = tl.load(query, is_member[:, None] & in_key, 0.0)
    if new_key is not None:  # noqa: SIM102, since only this branch is taken at compile time.
        if split == active_splits - 1:
            newest = (end - 1).to(tl.int64)
            key = _at(new_key, new_key_strides, row, kv_head) + key_dims * new_key_strides[2]
            tl.store(keys + newest * key_strides[2], tl.load(key, in_key), in_key)
            value = _at(new_value, new_value_strides, row, kv_head)
            value += value_dims * new_value_strides[2]
            tl.store(values + newest * value_strides[2], tl.load(value, in_value), in_value)
            tl.debug_barrier()

    # Online softmax over this split.
    row_max = tl.full([TILE_GROUP], _LOWEST, tl.float32)
    row_sum = tl.zeros([TILE_GROUP], tl.float32)
    acc = tl.zeros([TILE_GROUP, TILE_VALUE], tl.float32)
    own_start = start + split * split_length
    for offset in range(own_start, tl.minimum(own_start + split_length, end), TILE_SLOTS):
        slots = offset + tl.arange(0, TILE_SLOTS).to(tl.int64)
        is_held = slots < end
        flags = is_real + row.to(tl.int64) * real_strides[0] + (first + slots) * real_strides[1]
        is_visible = tl.load(flags, is_held, 0) != 0
        k = tl.load(keys + slots[:, None] * key_strides[2], is_held[:, None] & in_key, 0.0)
        v = tl.load(values + slots[:, None] * value_strides[2], is_held[:, None] & in_value, 0.0)
        scores = tl.dot(queries, tl.trans(k), input_precision="ieee") * scale
        if SOFTCAP is not None:
            scores = (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1) * SOFTCAP  # That is tanh.
        if bias is not None:
            biases = bias + heads[:, None] * bias_strides[0] + slots * bias_strides[1]
            scores += tl.load(biases, is_member[:, None] & is_held, 0.0).to(tl.float32)
        scores = tl.where(is_visible[None, :], scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_max[:, None]), tl.exp(row_max - new_max)
        row_sum = row_sum * decay + tl.sum(weights, 1)
        acc = tl.dot(
            weights.to(v.dtype),
            v,
            acc * decay[:, None],
            input_precision="ieee",
        )
        row_max = new_max

    # A split's partial result is its weighted sum of values, then its row max and row sum.
    WIDTH: tl.constexpr = TILE_VALUE + 4
    partials += (pair.to(tl.int64) * splits * GROUP + members) * WIDTH
    own = partials + split * GROUP * WIDTH
    tl.store(own[:, None] + value_dims, acc, is_member[:, None] & in_value)
    tl.store(own + TILE_VALUE, row_max, is_member)
    tl.store(own + TILE_VALUE + 1, row_sum, is_member)
    tl.debug_barrier()
    if tl.atomic_add(counters + pair, 1, sem="acq_rel") != active_splits - 1:
        return
    tl.store(counters + pair, 0)

    row_max = tl.full([TILE_GROUP], _LOWEST, tl.float32)
    row_sum = tl.zeros([TILE_GROUP], tl.float32)
    if sinks is not None:
        row_max = tl.load(sinks + heads * sink_strides[0], is_member, 0.0).to(tl.float32)
        row_max = tl.maximum(row_max, _LOWEST)
        row_sum += 1
    acc = tl.zeros([TILE_GROUP, TILE_VALUE], tl.float32)
    for other in tl.range(active_splits, loop_unroll_factor=4):
        partial = partials + other * GROUP * WIDTH
        # Other SMs wrote these, so they must not come from this one's L1 cache.
        split_acc = tl.load(
            partial[:, None] + value_dims, is_member[:, None] & in_value, 0.0, cache_modifier=".cg"
        )
        split_max = tl.load(partial + TILE_VALUE, is_member, 0.0, cache_modifier=".cg")
        split_sum = tl.load(partial + TILE_VALUE + 1, is_member, 0.0, cache_modifier=".cg")
        new_max = tl.maximum(row_max, split_max)
        decay, weight = tl.exp(row_max - new_max), tl.exp(split_max - new_max)
        row_sum = row_sum * decay + split_sum * weight
        acc = acc * decay[:, None] + split_acc * weight[:, None]
        row_max = new_max
    acc /= tl.where(row_sum == 0, 1, row_sum)[:, None]
    result += (pair.to(tl.int64) * GROUP + members)[:, None] * VALUE_WIDTH + value_dims
    tl.store(result, acc.to(result.dtype.element_ty), is_member[:, None] & in_value)


def _tile(size: int) -> int:
    """Round a size up to a tile: a power of two, and at least 16 for a matrix product."""
    return max(16, triton.next_power_of_2(size))


def decode_attention(
    query: Tensor,
    new: tuple[Tensor, Tensor] | None,
    keys: Tensor,
    values: Tensor,
    span: KVSpan,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    (batch, heads, key_width), (_, kv_heads, _, value_width) = query.shape, values.shape
    group, key_tile, value_tile = heads // kv_heads, _tile(key_width), _tile(value_width)
    splits = max(1, min(_MAX_SPLITS, _PROGRAMS // (batch * kv_heads)))
    slots = _TILE_BYTES // (2 * max(key_tile, value_tile) * keys.itemsize)
    partials = query.new_empty(batch * heads * splits, value_tile + 4, dtype=torch.float32)
    result = query.new_empty(batch, heads, value_width)
    strided = query, *(new or (None, None)), keys, values, span.is_real, bias, sinks
    _decode_attention[batch * kv_heads, splits](
        *(part for x in strided for part in (x, None if x is None else x.stride())),
        span.position,
        span.first,
        span.counters,
        partials,
        result,
        scale,
        window or 2**30,
        SOFTCAP=softcap,
        KV_HEADS=kv_heads,
        GROUP=group,
        KEY_WIDTH=key_width,
        VALUE_WIDTH=value_width,
        TILE_GROUP=_tile(group),
        TILE_KEY=key_tile,
        TILE_VALUE=value_tile,
        TILE_SLOTS=max(16, min(128, slots)),
        num_stages=2,
    )
    return result
