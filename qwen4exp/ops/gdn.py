"""Gated DeltaNet: a causal conv, the gated delta rule, and a gated RMS norm.

A decode does all three in one launch, with one head's whole state in a program.

A state cannot be rolled back, so drafts never change the stored one. Each draft stores its rank-one
update beside the state, which is far smaller than a copy. The next call first applies the updates
of the accepted drafts.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

import graphsplit
from graphsplit_passes.kernels.launch import Kernel, Tiles, ceil_div, device_function, tl
from graphsplit_passes.kernels.tiles import (
    at,
    cast_like,
    pdl_wait,
    read,
    read_float,
    sigmoid,
    silu,
    span,
    write,
)
from qwen4exp.ops.batch import (
    Batch,
    current_batch,
    is_inside_request,
    prefill_start,
    slot_and_index,
)
from qwen4exp.ops.bodies import reference_or_triton
from qwen4exp.ops.delta import (
    CHUNK,
    apply_update,
    delta_chunk,
    delta_prefills,
    delta_step,
    log_decay_and_beta,
)
from qwen4exp.ops.norm import rms
from qwen4exp.ops.ring_buffer import (
    causal_conv,
    causal_conv_tile,
    load_lagged,
    ring_store_jobs,
    ring_store_last_rows,
)

_STEP = Tiles(warps=4)
_CONV = Tiles(16, warps=2)
_FINISH = Tiles(16)

_DeltaInputs = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]
"""The q, k, v, log decay and beta of the delta rule, each [tokens, heads, ...]."""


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
    """Write the gated, normed output of the delta rule to `out`. `layers.GDN` has the equations.

    `qkv` is [tokens, q + k + v], and `a` and `b` are [tokens, heads]. The gate `z` and `out` are
    [tokens, heads, value_dim], and `recurrent` is [slots, heads, key_dim, value_dim]. With drafts,
    `updates` is float32 [slots, drafts, heads, key_dim + value_dim + 1].
    """
    batch = current_batch(len(qkv)).without_padding()
    _, heads, key_dim, value_dim = recurrent.shape
    qk, v = causal_conv(qkv, conv_weight, conv_ring, batch).tensor_split([-heads * value_dim], 1)
    qk = qk.unflatten(1, (2, -1, key_dim))
    qk = qk * torch.rsqrt(qk.square().sum(-1, keepdim=True) + 1e-6)
    q, k = qk.repeat_interleave(heads // qk.shape[2], dim=2).unbind(1)
    log_decay = -a_log.float().exp() * F.softplus(a.float() + dt_bias.float())
    inputs = q * key_dim**-0.5, k, v.unflatten(1, (heads, -1)), log_decay, b.float().sigmoid()

    y = v.new_empty(len(qkv), heads, value_dim)
    if batch.decodes:
        _decode_rows(inputs, recurrent, updates, y, batch)
    _prefill_rows(inputs, recurrent, y, batch)
    gate = z.float().sigmoid() if gate_type == "sigmoid" else F.silu(z.float())
    # This is the only norm in the model that scales by `weight` and not by `1 + weight`.
    out.copy_(rms(y, eps) * norm_weight * gate)


def _initial_states(recurrent: Tensor, batch: Batch, rows: slice) -> Tensor:
    """Return the float32 states of these rows' requests, with zeros for a request's first token."""
    is_first = (batch.indices[rows] == 0).view(-1, 1, 1, 1)
    return recurrent[batch.slots[rows]].float().masked_fill(is_first, 0)


def _prefill_rows(inputs: _DeltaInputs, recurrent: Tensor, y: Tensor, batch: Batch) -> None:
    """Run the chunkwise delta rule over each prefill, and fill its rows of `y`."""
    for first, prefill, snapshot in batch.prefills_on_host():
        first_row = slice(first, first + 1)
        if prefill.start == first:
            state = _initial_states(recurrent, batch, first_row)[0]
        for start in prefill[::CHUNK]:
            rows = slice(start, min(start + CHUNK, prefill.stop))
            y[rows], state = delta_chunk(state, *(x[rows] for x in inputs))
        recurrent[snapshot or batch.slots[first_row]] = state.to(recurrent.dtype)


def _decode_rows(
    inputs: _DeltaInputs, recurrent: Tensor, updates: Tensor | None, y: Tensor, batch: Batch
) -> None:
    """Take one step of the delta rule for each decode, and fill its rows of `y`."""
    rows = slice(0, batch.decodes * batch.width, batch.width)
    slots, state = batch.slots[rows], _initial_states(recurrent, batch, rows)
    if updates is not None:
        state = _apply_accepted_drafts(state, updates, slots, batch, recurrent.dtype)
    y[rows], state, _ = delta_step(state, *(x[rows] for x in inputs))
    recurrent[slots] = state.to(recurrent.dtype)
    if updates is not None:
        _draft_rows(inputs, state, updates, y, slots, batch, recurrent.dtype)


def _apply_accepted_drafts(
    state: Tensor, updates: Tensor, slots: Tensor, batch: Batch, stored_dtype: torch.dtype
) -> Tensor:
    """Bring the states up to date with the drafts that the previous step accepted."""
    assert batch.accepted is not None
    for draft in range(updates.shape[1]):
        is_accepted = (batch.accepted[slots] > draft).view(-1, 1, 1, 1)
        after = apply_update(state, updates[slots, draft]).to(stored_dtype).float()
        state = after.where(is_accepted, state)
    return state


def _draft_rows(
    inputs: _DeltaInputs,
    state: Tensor,
    updates: Tensor,
    y: Tensor,
    slots: Tensor,
    batch: Batch,
    stored_dtype: torch.dtype,
) -> None:
    """Fill the drafts' rows of `y`, and store each draft's update instead of the new state.

    The state is rounded between rows as if it had been stored, so drafts change no result.
    """
    for draft in range(batch.width - 1):
        rows = slice(1 + draft, batch.decodes * batch.width, batch.width)
        step = delta_step(state.to(stored_dtype).float(), *(x[rows] for x in inputs))
        y[rows], state, updates[slots, draft] = step


@device_function
def _l2_normalize(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) + 1e-6)


@device_function
def _gated_norm(
    x: tl.tensor,
    z: tl.tensor,
    weight: tl.tensor,
    DIM: tl.constexpr,
    SIGMOID: tl.constexpr,
    EPS: tl.constexpr,
) -> tl.tensor:
    gate = sigmoid(z) if SIGMOID else silu(z)
    return x * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) / DIM + EPS) * weight * gate


@device_function
def _rank_one_update(decayed: tl.tensor, k: tl.tensor, correction: tl.tensor) -> tl.tensor:
    """Add `outer(k, correction)`. The explicit FMA makes a reapplied update round the same way."""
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
    """Run a decode's conv, recurrent delta rule and gated norm, fused, for one head in a program.

    This is the recurrent form of Yang, Kautz and Hatamizadeh, "Gated Delta Networks: Improving
    Mamba2 with Delta Rule" (2024, arXiv:2412.06464).
    """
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
    # The launch before this one is the projection, which writes nothing that is read early.
    slot, index = slot_and_index(batch, first)
    is_real = first < prefill_start(batch, 0)
    if not is_real:
        pdl_wait()
        return
    place = at(recurrent, slot, head, dims[:, None], dims[None, :])
    is_state = is_key[:, None] & is_value[None, :]
    state = read_float(place, is_state & (index > 0))
    weight = read_float(at(norm_weight, dims), is_value)
    rate, bias = tl.load(at(a_log, head)), tl.load(at(dt_bias, head))
    taps: tl.tuple = ()
    window: tl.tuple = ()
    for tap in tl.static_range(TAPS):
        taps += (read(at(conv_weight, cols, 0, tap), is_col),)
    for lag in tl.static_range(TAPS - 1, 0, -1):
        window += (load_lagged(qkv, ring, batch, first, cols, is_real, is_col, lag, LENGTH, 0),)
    if updates is not None:
        for draft in range(tl.load(at(accepted, slot))):
            key = read(at(updates, slot, draft, head, dims), is_key)
            change = read(at(updates, slot, draft, head, KEY_DIM + dims), is_value)
            state *= tl.load(at(updates, slot, draft, head, KEY_DIM + VALUE_DIM))
            state = cast_like(_rank_one_update(state, key, change), recurrent).to(tl.float32)
        tl.debug_barrier()  # The updates have been read.
    pdl_wait()

    # No load can be moved past a store, so all come first, and wait for memory together.
    gates: tl.tuple = ()
    for step in tl.static_range(WIDTH):
        window += (read(at(qkv, first + step, cols), is_col),)
        log_decay, beta = log_decay_and_beta(a, b, rate, bias, first + step, head, is_real)
        gates += ((read_float(at(z, first + step, head, dims), is_value), tl.exp(log_decay), beta),)
    is_own = is_col & ((part == 2) | (head % GROUP == 0))
    for step in tl.static_range(WIDTH):
        newest = cast_like(window[TAPS - 1 + step], ring)
        write(at(ring, slot, (index + step) % LENGTH, cols), newest, is_own)

    for step in tl.static_range(WIDTH):
        gate, decay, beta = gates[step]
        x = tl.zeros(cols.shape, tl.float32)
        for tap in tl.static_range(TAPS):
            x += window[step + tap].to(tl.float32) * taps[tap]
        x = silu(x)
        x = tl.trans(tl.where(part < 2, _l2_normalize(x), x)).reshape(dims.shape[0], 2, 2)
        q_and_v, k_and_nothing = tl.split(x)
        q, v = tl.split(q_and_v)
        k, _ = tl.split(k_and_nothing)

        state *= decay
        correction = beta * (v - tl.sum(state * k[:, None], 0))
        state = _rank_one_update(state, k, correction)
        if step == 0:
            write(place, cast_like(state, recurrent), is_state)
        else:
            write(at(updates, slot, step - 1, head, dims), k, is_key)
            write(at(updates, slot, step - 1, head, KEY_DIM + dims), correction, is_value)
            tl.store(at(updates, slot, step - 1, head, KEY_DIM + VALUE_DIM), decay)
        result = tl.sum(state * q[:, None], 0) * KEY_DIM**-0.5
        result = _gated_norm(result, gate, weight, VALUE_DIM, SIGMOID, EPS)
        write(at(out, first + step, head, dims), cast_like(result, out), is_value)
        state = cast_like(state, recurrent).to(tl.float32)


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
    """Apply the depthwise causal conv and SiLU to prefills, and L2-normalize q and k.

    A program handles one head of q, k or v. This is a plain fusion of the steps before the delta
    rule in Yang, Kautz and Hatamizadeh, "Gated Delta Networks: Improving Mamba2 with Delta Rule"
    (2024, arXiv:2412.06464).
    """
    pdl_wait()
    ALL: tl.constexpr = 2 * KEY_HEADS + HEADS
    head, top = tl.program_id(0) % ALL, decode_rows + tl.program_id(0) // ALL * ROWS
    rows = top + tl.arange(0, ROWS)[:, None]
    dims, value_head = span(max(KEY_DIM, VALUE_DIM))[None, :], tl.maximum(head - 2 * KEY_HEADS, 0)
    cols = (head - value_head) * KEY_DIM + value_head * VALUE_DIM + dims
    is_row, is_col = rows < tokens, dims < tl.where(head < 2 * KEY_HEADS, KEY_DIM, VALUE_DIM)
    if is_inside_request(batch, top, tl.minimum(top + ROWS, tokens), TAPS - 1):
        x = causal_conv_tile(
            qkv, weight, ring, batch, rows, cols, is_row, is_col, TAPS, 1, LENGTH, TAPS
        )
    else:
        x = causal_conv_tile(qkv, weight, ring, batch, rows, cols, is_row, is_col, TAPS, 1, LENGTH)
    if head < 2 * KEY_HEADS:
        x = _l2_normalize(x) * tl.where(head < KEY_HEADS, KEY_DIM**-0.5, 1.0)
    write(at(out, rows, cols), cast_like(x, out), is_row & is_col)


@Kernel
def _gdn_finish(
    x: tl.tuple,
    z: tl.tuple,
    weight: tl.tuple,
    qkv: tl.tuple,
    ring: tl.tuple,
    batch: tl.tuple,
    snapshot_slots: tl.tuple,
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
    """Apply the gated RMS norm to the prefills' rows, and store their last rows in the conv's ring.

    This is a plain row-wise fusion. RMS norm: Zhang and Sennrich, "Root Mean Square Layer
    Normalization" (2019, arXiv:1910.07467).
    """
    pdl_wait()
    ring_store_last_rows(
        qkv, ring, batch, snapshot_slots, prefills, tl.program_id(0), WIDTH, LENGTH
    )
    pairs = decode_rows * HEADS + tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    rows, heads, dims = pairs // HEADS, pairs % HEADS, span(DIM)[None, :]
    place, mask = at(x, rows, heads, dims), (rows < tokens) & (dims < DIM)
    gate, factors = (
        read_float(at(z, rows, heads, dims), mask),
        read_float(at(weight, dims), dims < DIM),
    )
    result = _gated_norm(read_float(place, mask), gate, factors, DIM, SIGMOID, EPS)
    write(place, cast_like(result, x), mask)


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
    batch = current_batch(len(qkv))
    (tokens, width), (_, heads, key_dim, value_dim) = qkv.shape, recurrent.shape
    key_heads, length = (width - heads * value_dim) // (2 * key_dim), conv_ring.shape[1]
    taps, is_sigmoid = conv_weight.shape[2], gate_type == "sigmoid"
    decode_rows, views = batch.decode_rows, batch.views

    if decodes := batch.decodes:
        _gdn_step.launch(
            (decodes * heads,), _STEP,
            qkv, z, a, b, a_log, dt_bias, conv_weight, norm_weight,
            conv_ring, recurrent, updates, batch.accepted, out, views,
            WIDTH=batch.width, HEADS=heads, KEY_HEADS=key_heads, KEY_DIM=key_dim,
            VALUE_DIM=value_dim, TAPS=taps, LENGTH=length, SIGMOID=is_sigmoid, EPS=eps,
        )  # fmt: skip
    if batch.is_decode:
        return

    mixed = qkv.new_empty(tokens, width)
    _gdn_conv.launch(
        (ceil_div(batch.prefill_rows, _CONV.rows) * (2 * key_heads + heads),), _CONV,
        qkv, conv_weight, conv_ring, mixed, views, decode_rows, tokens,
        HEADS=heads, KEY_HEADS=key_heads, KEY_DIM=key_dim, VALUE_DIM=value_dim, TAPS=taps,
        LENGTH=length,
    )  # fmt: skip
    delta_prefills(mixed, key_heads, (a, b, a_log, dt_bias), recurrent, out, batch)
    norms = ceil_div(batch.prefill_rows * heads, _FINISH.rows)
    _gdn_finish.launch(
        (max(norms, ring_store_jobs(conv_ring, batch)),), _FINISH,
        out, z, norm_weight, qkv, conv_ring, views, batch.snapshot_slots, batch.prefills,
        decode_rows, tokens,
        LENGTH=length, WIDTH=width, HEADS=heads, DIM=value_dim, SIGMOID=is_sigmoid, EPS=eps,
    )  # fmt: skip


gdn = graphsplit.split_op(
    "qwen4exp::gdn", mutates_args=("conv_ring", "recurrent", "updates", "out")
)(reference_or_triton(gdn_reference, gdn_triton))
gdn.register_fake(lambda *_: None)
graphsplit.allow_padding(gdn)
