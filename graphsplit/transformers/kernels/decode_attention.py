"""The KV-cache write and split-K attention of one token for each row, in one launch.

The length is read on the device, so one CUDA graph serves every length. A program serves all the
query heads of a KV head, so each key is read once. The last program of a head to finish merges the
splits (Flash-Decoding: Dao, Haziza, Massa and Sizov, 2023).

From Hopper on it starts while the kernel before it runs (programmatic dependent launch), and
meanwhile loads its first keys and values, which earlier steps have written.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphsplit.transformers.kernels.references import AttentionPrologue, KVSpan

# This is about two programs for each SM of an H100.
_PROGRAMS = 256
_MAX_SPLITS = 32
_MAX_SLOTS = 64
_MERGED_SPLITS = 8
_TILE_BYTES = 32 * 1024
_LOWEST = tl.constexpr(-1e30)


@triton.jit  # type: ignore[untyped-decorator]
def _at(base: tl.tensor, strides: tl.tuple, row: tl.tensor, head: tl.tensor) -> tl.tensor:
    return base + row.to(tl.int64) * strides[0] + head.to(tl.int64) * strides[1]


@triton.jit  # type: ignore[untyped-decorator]
def _load_heads(
    heads: tl.tensor,
    step: tl.tensor,
    dims: tl.tensor,
    mask: tl.tensor,
    row: tl.tensor,
    extras: tl.tuple,
) -> tl.tensor:
    """Load the `dims` of one row's `heads`, which are [heads, 1] addresses."""
    return tl.load(heads + dims * step, mask, 0.0)


@triton.jit  # type: ignore[untyped-decorator]
def _wait_for_last_kernel(PDL: tl.constexpr) -> None:
    if PDL:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit  # type: ignore[untyped-decorator]
def _attend_to_tile(
    state: tl.tuple,
    queries: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    is_visible: tl.tensor,
    biases: tl.tensor,
    is_biased: tl.tensor,
    scale: tl.tensor,
    SOFTCAP: tl.constexpr,
) -> tl.tuple:
    """Take one step of the online softmax, whose `state` is the row max, row sum and result."""
    row_max, row_sum, acc = state
    scores = tl.dot(queries, tl.trans(k), input_precision="ieee") * scale
    if SOFTCAP is not None:
        scores = (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1) * SOFTCAP  # That is tanh.
    if biases is not None:
        scores += tl.load(biases, is_biased, 0.0).to(tl.float32)
    scores = tl.where(is_visible[None, :], scores, -float("inf"))
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    weights, decay = tl.exp(scores - new_max[:, None]), tl.exp(row_max - new_max)
    acc = tl.dot(weights.to(v.dtype), v, acc * decay[:, None], input_precision="ieee")
    return new_max, row_sum * decay + tl.sum(weights, 1), acc


@triton.jit  # type: ignore[untyped-decorator]
def _merge_splits(
    partials: tl.tensor,
    count: tl.tensor,
    sinks: tl.tensor,
    sink_strides: tl.tuple,
    result: tl.tensor,
    GROUP: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    TILE_GROUP: tl.constexpr,
    TILE_VALUE: tl.constexpr,
    TILE_SPLITS: tl.constexpr,
) -> None:
    """Merge the partial results of one KV head, with the loads of `TILE_SPLITS` in flight."""
    dims = tl.arange(0, TILE_VALUE)[None, :]
    members = tl.arange(0, TILE_GROUP)[:, None]
    is_inside = (members < GROUP) & (dims < VALUE_WIDTH)
    row_max = tl.full([TILE_GROUP, 1], _LOWEST, tl.float32)
    row_sum = tl.zeros([TILE_GROUP, 1], tl.float32)
    if sinks is not None:
        row_max = tl.load(sinks + members * sink_strides[0], members < GROUP, 0.0).to(tl.float32)
        row_max = tl.maximum(row_max, _LOWEST)
        row_sum += 1
    acc = tl.zeros([TILE_GROUP, TILE_VALUE], tl.float32)
    for done in range(0, count, TILE_SPLITS):
        loaded: tl.tuple = ()
        for step in tl.static_range(TILE_SPLITS):
            partial = partials + ((done + step) * GROUP + members) * (TILE_VALUE + 4)
            is_split = (members < GROUP) & (done + step + 0 * members < count)
            # Other SMs wrote these, so they must not come from this one's L1 cache.
            loaded += (
                tl.load(partial + dims, is_split & is_inside, 0.0, cache_modifier=".cg"),
                tl.load(partial + TILE_VALUE, is_split, _LOWEST, cache_modifier=".cg"),
                tl.load(partial + TILE_VALUE + 1, is_split, 0.0, cache_modifier=".cg"),
            )
        for step in tl.static_range(TILE_SPLITS):
            new_max = tl.maximum(row_max, loaded[3 * step + 1])
            decay, weight = tl.exp(row_max - new_max), tl.exp(loaded[3 * step + 1] - new_max)
            row_sum = row_sum * decay + loaded[3 * step + 2] * weight
            acc = acc * decay + loaded[3 * step] * weight
            row_max = new_max
    acc /= tl.where(row_sum == 0, 1, row_sum)
    tl.store(result + members * VALUE_WIDTH + dims, acc.to(result.dtype.element_ty), is_inside)


@triton.jit(do_not_specialize=["batch", "window"])  # type: ignore[untyped-decorator]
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
    query_extras: tl.tuple,
    key_extras: tl.tuple,
    scale: tl.tensor,
    batch: tl.tensor,
    window: tl.tensor,
    LOAD_HEADS: tl.constexpr,
    PDL: tl.constexpr,
    SOFTCAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    TILE_GROUP: tl.constexpr,
    TILE_KEY: tl.constexpr,
    TILE_VALUE: tl.constexpr,
    TILE_SLOTS: tl.constexpr,
    MERGED_GROUP: tl.constexpr,
    MERGED_SPLITS: tl.constexpr,
) -> None:
    pair, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    row, kv_head = pair // KV_HEADS, pair % KV_HEADS
    members, key_dims, value_dims = (
        tl.arange(0, TILE_GROUP),
        tl.arange(0, TILE_KEY),
        tl.arange(0, TILE_VALUE),
    )
    is_member = members < GROUP
    in_key, in_value = key_dims < KEY_WIDTH, value_dims < VALUE_WIDTH
    result += pair.to(tl.int64) * GROUP * VALUE_WIDTH
    if row >= batch:
        if split == 0:
            _wait_for_last_kernel(PDL)
            tl.store(
                result + members[:, None] * VALUE_WIDTH + value_dims,
                0.0,
                is_member[:, None] & in_value,
            )
        return
    if new_key is None:  # The kernel before may be the one that stores this step's key.
        _wait_for_last_kernel(PDL)
    first = tl.load(first_at)
    end = tl.load(position_at) - first + 1
    start = tl.maximum(end - window, 0)
    split_length = tl.cdiv(tl.cdiv(end - start, splits), TILE_SLOTS) * TILE_SLOTS
    active_splits = tl.cdiv(end - start, split_length)
    if split >= active_splits:
        return  # Split 0 always waits, so the next kernel still comes after the last one.

    # Splits and tiles count back from the end, so the new token is in the first tile of the first.
    own_end = end - split * split_length
    own_start = tl.maximum(own_end - split_length, start)
    slots = (own_end - TILE_SLOTS + tl.arange(0, TILE_SLOTS)).to(tl.int64)
    is_held = slots >= own_start
    is_stored = is_held if new_key is None else is_held & (slots < end - 1)
    heads = kv_head * GROUP + members
    keys = _at(keys, key_strides, row, kv_head) + key_dims[None, :] * key_strides[3]
    values = _at(values, value_strides, row, kv_head) + value_dims[None, :] * value_strides[3]
    k = tl.load(keys + slots[:, None] * key_strides[2], is_stored[:, None] & in_key, 0.0)
    v = tl.load(values + slots[:, None] * value_strides[2], is_stored[:, None] & in_value, 0.0)
    is_real += row.to(tl.int64) * real_strides[0] + first * real_strides[1]
    is_visible = tl.load(is_real + slots * real_strides[1], is_held, 0) != 0
    if new_key is not None:
        _wait_for_last_kernel(PDL)

    query = _at(query, query_strides, row, heads)[:, None]
    is_query = is_member[:, None] & in_key
    queries = LOAD_HEADS(query, query_strides[2], key_dims[None, :], is_query, row, query_extras)
    if new_key is not None:
        own_head = kv_head + tl.zeros([1, 1], tl.int32)
        is_key, is_value = in_key[None, :], in_value[None, :]
        new_key = _at(new_key, new_key_strides, row, own_head)
        key = LOAD_HEADS(new_key, new_key_strides[2], key_dims[None, :], is_key, row, key_extras)
        new_value = _at(new_value, new_value_strides, row, own_head)
        value = tl.load(new_value + value_dims[None, :] * new_value_strides[2], is_value, 0.0)
        if split == 0:
            newest = (end - 1).to(tl.int64)
            tl.store(keys + newest * key_strides[2], key, is_key)
            tl.store(values + newest * value_strides[2], value, is_value)
        is_new = (slots == end - 1)[:, None]
        k, v = tl.where(is_new, key, k), tl.where(is_new, value, v)

    state = (
        tl.full([TILE_GROUP], _LOWEST, tl.float32),
        tl.zeros([TILE_GROUP], tl.float32),
        tl.zeros([TILE_GROUP, TILE_VALUE], tl.float32),
    )
    if bias is not None:
        bias += heads[:, None] * bias_strides[0]
    row_max, row_sum, acc = _attend_to_tile(
        state, queries, k, v, is_visible, None if bias is None else bias + slots * bias_strides[1],
        is_member[:, None] & is_held, scale, SOFTCAP,
    )  # fmt: skip
    for done in range(TILE_SLOTS, own_end - own_start, TILE_SLOTS):
        earlier = slots - done
        is_held = earlier >= own_start
        is_visible = tl.load(is_real + earlier * real_strides[1], is_held, 0) != 0
        k = tl.load(keys + earlier[:, None] * key_strides[2], is_held[:, None] & in_key, 0.0)
        v = tl.load(values + earlier[:, None] * value_strides[2], is_held[:, None] & in_value, 0.0)
        row_max, row_sum, acc = _attend_to_tile(
            (row_max, row_sum, acc), queries, k, v, is_visible,
            None if bias is None else bias + earlier * bias_strides[1],
            is_member[:, None] & is_held, scale, SOFTCAP,
        )  # fmt: skip

    # A split's partial result is its weighted sum of values, then its row max and row sum.
    WIDTH: tl.constexpr = TILE_VALUE + 4
    partials += pair.to(tl.int64) * splits * GROUP * WIDTH
    own = partials + (split * GROUP + members) * WIDTH
    tl.store(own[:, None] + value_dims, acc, is_member[:, None] & in_value)
    tl.store(own + TILE_VALUE, row_max, is_member)
    tl.store(own + TILE_VALUE + 1, row_sum, is_member)
    tl.debug_barrier()
    if tl.atomic_add(counters + pair, 1, sem="acq_rel") != active_splits - 1:
        return
    tl.store(counters + pair, 0)
    if sinks is not None:
        sinks += kv_head * GROUP * sink_strides[0]
    _merge_splits(
        partials, active_splits, sinks, sink_strides, result,
        GROUP, VALUE_WIDTH, MERGED_GROUP, TILE_VALUE, MERGED_SPLITS,
    )  # fmt: skip


def _tile(size: int) -> int:
    """Round a size up to a tile: a power of two, and at least 16 for a matrix product."""
    return max(16, triton.next_power_of_2(size))


def _has_pdl() -> bool:
    """Whether the current device has programmatic dependent launch."""
    if triton.knobs.runtime.interpret:
        return False
    target = triton.runtime.driver.active.get_current_target()
    return target.backend == "cuda" and target.arch >= 90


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
    prologue: AttentionPrologue | None = None,
) -> Tensor:
    (rows, heads, key_width), (batch, kv_heads, _, value_width) = query.shape, values.shape
    group, key_tile, value_tile = heads // kv_heads, _tile(key_width), _tile(value_width)
    splits = max(1, min(_MAX_SPLITS, _PROGRAMS // (batch * kv_heads)))
    slots = _TILE_BYTES // (2 * max(key_tile, value_tile) * keys.itemsize)
    partials = query.new_empty(batch * heads * splits, value_tile + 4, dtype=torch.float32)
    result = query.new_empty(rows, heads, value_width)
    load_heads, *extras = (_load_heads, None, None) if prologue is None else prologue.for_kernel()
    has_pdl = _has_pdl()
    strided = query, *(new or (None, None)), keys, values, span.is_real, bias, sinks
    _decode_attention[rows * kv_heads, splits](
        *(part for x in strided for part in (x, None if x is None else x.stride())),
        span.position,
        span.first,
        span.counters,
        partials,
        result,
        *extras,
        scale,
        batch,
        window or 2**30,
        LOAD_HEADS=load_heads,
        PDL=has_pdl,
        SOFTCAP=softcap,
        KV_HEADS=kv_heads,
        GROUP=group,
        KEY_WIDTH=key_width,
        VALUE_WIDTH=value_width,
        TILE_GROUP=_tile(group),
        TILE_KEY=key_tile,
        TILE_VALUE=value_tile,
        TILE_SLOTS=max(16, min(_MAX_SLOTS, slots)),
        MERGED_GROUP=triton.next_power_of_2(group),
        MERGED_SPLITS=_MERGED_SPLITS,
        # One row has few programs, whose latency is all that counts.
        num_warps=8 if batch == 1 else 4,
        num_stages=2,
        **({"launch_pdl": True} if has_pdl else {}),
    )
    return result
