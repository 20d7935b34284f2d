"""Gated delta net: a causal conv, the delta rule, and a gated norm.

A decode does all three in one launch, with one head's whole state in a program.

A state cannot be rolled back, so drafts never reach the stored one. Each leaves its update beside
it, which is far smaller than a copy, and the next call first applies those that were accepted.
"""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

import graphsplit
from qwen4exp.ops.batch import current_batch, is_inside_request, place_of, start_of
from qwen4exp.ops.delta import CHUNK, delta_chunk, delta_prefills, delta_step, rates, updated
from qwen4exp.ops.kernel import Kernel, Tiles, ceil_div, either, inline, tl
from qwen4exp.ops.norm import rms
from qwen4exp.ops.ring_buffer import (
    causal_conv,
    convolved,
    remember,
    remember_last_rows,
    remembering_jobs,
)
from qwen4exp.ops.tiles import at, read, read_float, rounded, span, take_turn, write

_STEP = Tiles(warps=4)
_CONV = Tiles(16, warps=2)
_FINISH = Tiles(16)


def gdn_reference(
    qkv: Tensor,
    z: Tensor,
    a: Tensor,
    b: Tensor,
    conv_weight: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    norm_weight: Tensor,
    conv_ring: Tensor,
    recurrent: Tensor,
    updates: Tensor | None,
    out: Tensor,
    gate_type: str,
    eps: float,
) -> None:
    """[tokens, q + k + v], the gate `z` and twice [tokens, heads] -> `out`, which is like `z`.

    `z` is [tokens, heads, value_dim], and `recurrent` [slots, heads, key_dim, value_dim].
    With drafts, `updates` is float32 [slots, drafts, heads, key_dim + value_dim + 1].
    """
    batch = current_batch().without_padding()
    _, heads, key_dim, value_dim = recurrent.shape
    qk, v = causal_conv(qkv, conv_weight, conv_ring, batch).tensor_split([-heads * value_dim], 1)
    qk = qk.unflatten(1, (2, -1, key_dim))
    qk = qk * torch.rsqrt(qk.square().sum(-1, keepdim=True) + 1e-6)
    q, k = qk.repeat_interleave(heads // qk.shape[2], dim=2).unbind(1)
    log_decay = -a_log.float().exp() * F.softplus(a.float() + dt_bias.float())
    inputs = q * key_dim**-0.5, k, v.unflatten(1, (heads, -1)), log_decay, b.float().sigmoid()

    def states_before(rows: slice) -> Tensor:
        is_first = (batch.indices[rows] == 0).view(-1, 1, 1, 1)
        return recurrent[batch.slots[rows]].float().masked_fill(is_first, 0)

    def as_stored(state: Tensor) -> Tensor:
        return state.to(recurrent.dtype).float()

    y, bounds = v.new_empty(len(qkv), heads, value_dim), batch.prefill_bounds()
    if end := batch.decodes * batch.width:
        rows, *drafts = (slice(offset, end, batch.width) for offset in range(batch.width))
        slots, state = batch.slots[rows], states_before(rows)
        for draft in range(len(drafts)):
            assert updates is not None
            assert batch.accepted is not None
            is_accepted = (batch.accepted[slots] > draft).view(-1, 1, 1, 1)
            state = as_stored(updated(state, updates[slots, draft])).where(is_accepted, state)
        y[rows], state, _ = delta_step(state, *(x[rows] for x in inputs))
        recurrent[slots] = state.to(recurrent.dtype)
        for draft, rows in enumerate(drafts):
            assert updates is not None
            step = delta_step(as_stored(state), *(x[rows] for x in inputs))
            y[rows], state, updates[slots, draft] = step
    for start, end in itertools.pairwise(bounds):
        first_row = slice(start, start + 1)
        state = states_before(first_row)[0]
        for first in range(start, end, CHUNK):
            rows = slice(first, min(first + CHUNK, end))
            y[rows], state = delta_chunk(state, *(x[rows] for x in inputs))
        recurrent[batch.slots[first_row]] = state.to(recurrent.dtype)
    gate = z.float().sigmoid() if gate_type == "sigmoid" else F.silu(z.float())
    # The one norm whose weight has no `1 +`.
    out.copy_(rms(y, eps) * norm_weight * gate)


@inline
def _unit(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) + 1e-6)


@inline
def _gated_norm(
    x: tl.tensor,
    z: tl.tensor,
    weight: tl.tensor,
    DIM: tl.constexpr,
    SIGMOID: tl.constexpr,
    EPS: tl.constexpr,
) -> tl.tensor:
    gate = tl.sigmoid(z) if SIGMOID else z * tl.sigmoid(z)
    return x * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) / DIM + EPS) * weight * gate


@inline
def _corrected(decayed: tl.tensor, k: tl.tensor, correction: tl.tensor) -> tl.tensor:
    """Spelt out, so that an update rounds alike when it is made and when it is applied again."""
    return tl.fma(k[:, None], correction[None, :], decayed)


@Kernel
def _gdn_step(
    qkv: tl.tuple,
    z: tl.tuple,
    a: tl.tuple,
    b: tl.tuple,
    a_log: tl.tuple,
    dt_bias: tl.tuple,
    conv_weight: tl.tuple,
    norm_weight: tl.tuple,
    ring: tl.tuple,
    recurrent: tl.tuple,
    updates: tl.tuple,
    accepted: tl.tuple,
    out: tl.tuple,
    batch: tl.tuple,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr,
    LENGTH: tl.constexpr,
    SIGMOID: tl.constexpr,
    EPS: tl.constexpr,
) -> None:
    first, head = tl.program_id(0) // HEADS * WIDTH, tl.program_id(0) % HEADS
    GROUP: tl.constexpr = HEADS // KEY_HEADS
    dims, part = span(max(KEY_DIM, VALUE_DIM)), tl.arange(0, 4)[:, None]
    is_key, is_value = dims < KEY_DIM, dims < VALUE_DIM
    # One tile has the head's q, k and v.
    firsts = tl.minimum(part, 2) * KEY_HEADS * KEY_DIM
    firsts += tl.where(part < 2, head // GROUP * KEY_DIM, head * VALUE_DIM)
    cols, is_col = (
        firsts + dims[None, :],
        tl.where(part < 2, is_key[None, :], (part == 2) & is_value),
    )
    take_turn()
    slot, index = place_of(batch, first)
    is_real = first < start_of(batch, 0)
    if not is_real:
        return
    place = at(recurrent, slot, head, dims[:, None], dims[None, :])
    is_state = is_key[:, None] & is_value[None, :]
    state = read_float(place, is_state & (index > 0))
    weight = read_float(at(norm_weight, dims), is_value)
    # No load can be moved past a store, so all come first, and wait for memory together.
    inputs: tl.tuple = ()
    for step in tl.static_range(WIDTH):
        row = first + step
        gate = read_float(at(z, row, head, dims), is_value)
        log_decay, beta = rates(a, b, a_log, dt_bias, row, head, is_real)
        x = convolved(
            qkv, conv_weight, ring, batch, row, cols, is_real, is_col, TAPS, 1, LENGTH, step
        )
        inputs += ((x, gate, tl.exp(log_decay), beta),)
    for draft in tl.static_range(WIDTH - 1):
        applies = draft < tl.load(at(accepted, slot))
        k = read(at(updates, slot, draft, head, dims), applies & is_key)
        correction = read(at(updates, slot, draft, head, KEY_DIM + dims), applies & is_value)
        decay = read(at(updates, slot, draft, head, KEY_DIM + VALUE_DIM), applies, 1)
        state = rounded(_corrected(state * decay, k, correction), recurrent).to(tl.float32)
    for step in tl.static_range(WIDTH):
        is_own = is_col & ((part == 2) | (head % GROUP == 0))
        remember(qkv, ring, batch, first + step, cols, is_own, LENGTH)
    if WIDTH > 1:
        tl.debug_barrier()  # The updates have been read.

    for step in tl.static_range(WIDTH):
        x, gate, decay, beta = inputs[step]
        x = tl.trans(tl.where(part < 2, _unit(x), x)).reshape(dims.shape[0], 2, 2)
        q_and_v, k_and_nothing = tl.split(x)
        q, v = tl.split(q_and_v)
        k, _ = tl.split(k_and_nothing)

        state *= decay
        correction = beta * (v - tl.sum(state * k[:, None], 0))
        state = _corrected(state, k, correction)
        if step == 0:
            write(place, rounded(state, recurrent), is_state)
        else:
            write(at(updates, slot, step - 1, head, dims), k, is_key)
            write(at(updates, slot, step - 1, head, KEY_DIM + dims), correction, is_value)
            tl.store(at(updates, slot, step - 1, head, KEY_DIM + VALUE_DIM), decay)
        result = tl.sum(state * q[:, None], 0) * KEY_DIM**-0.5
        result = _gated_norm(result, gate, weight, VALUE_DIM, SIGMOID, EPS)
        write(at(out, first + step, head, dims), rounded(result, out), is_value)
        state = rounded(state, recurrent).to(tl.float32)


@Kernel
def _gdn_conv(
    qkv: tl.tuple,
    weight: tl.tuple,
    ring: tl.tuple,
    out: tl.tuple,
    batch: tl.tuple,
    decode_rows: tl.int32,
    tokens: tl.int32,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr,
    LENGTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A program has one head of q, k or v."""
    take_turn()
    ALL: tl.constexpr = 2 * KEY_HEADS + HEADS
    head, top = tl.program_id(0) % ALL, decode_rows + tl.program_id(0) // ALL * ROWS
    rows = top + tl.arange(0, ROWS)[:, None]
    dims, value_head = span(max(KEY_DIM, VALUE_DIM))[None, :], tl.maximum(head - 2 * KEY_HEADS, 0)
    cols = (head - value_head) * KEY_DIM + value_head * VALUE_DIM + dims
    is_row, is_col = rows < tokens, dims < tl.where(head < 2 * KEY_HEADS, KEY_DIM, VALUE_DIM)
    if is_inside_request(batch, top, tl.minimum(top + ROWS, tokens), TAPS - 1):
        x = convolved(qkv, weight, ring, batch, rows, cols, is_row, is_col, TAPS, 1, LENGTH, TAPS)
    else:
        x = convolved(qkv, weight, ring, batch, rows, cols, is_row, is_col, TAPS, 1, LENGTH)
    if head < 2 * KEY_HEADS:
        x = _unit(x) * tl.where(head < KEY_HEADS, KEY_DIM**-0.5, 1.0)
    write(at(out, rows, cols), rounded(x, out), is_row & is_col)


@Kernel
def _gdn_finish(
    x: tl.tuple,
    z: tl.tuple,
    weight: tl.tuple,
    qkv: tl.tuple,
    ring: tl.tuple,
    batch: tl.tuple,
    prefills: tl.int32,
    decode_rows: tl.int32,
    tokens: tl.int32,
    LENGTH: tl.constexpr,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    SIGMOID: tl.constexpr,
    EPS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """The gated norm of the prefills' rows, and their last rows for the conv's ring."""
    take_turn()
    remember_last_rows(qkv, ring, batch, prefills, tl.program_id(0), WIDTH, LENGTH)
    pairs = decode_rows * HEADS + tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    rows, heads, dims = pairs // HEADS, pairs % HEADS, span(DIM)[None, :]
    place, mask = at(x, rows, heads, dims), (rows < tokens) & (dims < DIM)
    gate, factors = (
        read_float(at(z, rows, heads, dims), mask),
        read_float(at(weight, dims), dims < DIM),
    )
    result = _gated_norm(read_float(place, mask), gate, factors, DIM, SIGMOID, EPS)
    write(place, rounded(result, x), mask)


def gdn_triton(
    qkv: Tensor,
    z: Tensor,
    a: Tensor,
    b: Tensor,
    conv_weight: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    norm_weight: Tensor,
    conv_ring: Tensor,
    recurrent: Tensor,
    updates: Tensor | None,
    out: Tensor,
    gate_type: str,
    eps: float,
) -> None:
    batch = current_batch()
    (tokens, width), (_, heads, key_dim, value_dim) = qkv.shape, recurrent.shape
    key_heads, length = (width - heads * value_dim) // (2 * key_dim), conv_ring.shape[1]
    sizes = heads, key_heads, key_dim, value_dim, conv_weight.shape[2], length
    gating, rate_inputs = (gate_type == "sigmoid", eps), (a, b, a_log, dt_bias)
    decode_rows, views = batch.decode_rows, batch.views

    tensors = qkv, z, *rate_inputs, conv_weight, norm_weight, conv_ring, recurrent, updates
    grid = (batch.decodes * heads,)
    _gdn_step(grid, _STEP, *tensors, batch.accepted, out, views, batch.width, *sizes, *gating)
    if batch.is_decode:
        return

    mixed = qkv.new_empty(tokens, width)
    grid = (ceil_div(batch.prefill_rows, _CONV.rows) * (2 * key_heads + heads),)
    _gdn_conv(grid, _CONV, qkv, conv_weight, conv_ring, mixed, views, decode_rows, tokens, *sizes)
    delta_prefills(mixed, key_heads, rate_inputs, recurrent, out, batch)
    norms = ceil_div(batch.prefill_rows * heads, _FINISH.rows)
    _gdn_finish(
        (max(norms, remembering_jobs(conv_ring, batch)),),
        _FINISH,
        *(out, z, norm_weight, qkv, conv_ring, views, batch.prefills, decode_rows, tokens),
        *(length, width, heads, value_dim, *gating),
    )


gdn = graphsplit.split_op(
    "qwen4exp::gdn", mutates_args=("conv_ring", "recurrent", "updates", "out")
)(either(gdn_reference, gdn_triton))
gdn.register_fake(lambda *_: None)
graphsplit.allow_padding(gdn)
