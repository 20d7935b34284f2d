"""The gated delta rule on a [key, value] state for each head, in recurrent and chunkwise form.

The chunkwise (WY) form takes two launches. The first does the work that needs no state, for all
chunks at once. The second scans each request's chunks in order, with the state in registers.
"""

import torch
from torch import Tensor

from graphsplit_passes.kernels.gemm import dot
from graphsplit_passes.kernels.launch import Kernel, Tiles, ceil_div, device_function, tiles_for, tl
from graphsplit_passes.kernels.tiles import (
    at,
    cast_like,
    in_bounds,
    pdl_wait,
    read,
    read_float,
    span,
    write,
)
from qwen4exp.ops.batch import (
    Batch,
    final_slot,
    first_item,
    prefill_start,
    request_end,
    slot_and_index,
    work_item,
)

CHUNK = 64
# The keys are the largest key dims. With fewer than 3 stages, a chunk waits for its operands.
_SCAN = {128: Tiles(CHUNK, 64, stages=3), torch.inf: Tiles(CHUNK, 64, stages=2)}
"""The tiles of the scan, whose `rows` is the chunk size."""
_SOLVE = {2: Tiles(registers=128), torch.inf: Tiles()}
"""The keys are the bytes of an element."""


def delta_step(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Run one token of each request, [requests, heads, ...], for outputs, states and updates."""
    decay = log_decay.exp()[..., None]
    recalled = torch.einsum("rhkv,rhk->rhv", state * decay[..., None], k)
    update = torch.cat([k, beta[..., None] * (v - recalled), decay], -1)
    state = apply_update(state, update)
    return torch.einsum("rhkv,rhk->rhv", state, q), state, update


def apply_update(state: Tensor, update: Tensor) -> Tensor:
    """Apply a token's update to a state. An update is the token's key, correction and decay."""
    k, correction, decay = update.split([*state.shape[-2:], 1], -1)
    return state * decay[..., None] + k[..., None] * correction[..., None, :]


def delta_chunk(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """Run `delta_step` over a chunk of one request, [tokens, heads, ...], in the WY form.

    With G the running sum of `log_decay`, and D[i, j] = exp(G[i] - G[j]) for i >= j, or else 0:

        A = strictly lower part of beta * (K @ K^T) * D
        U = inverse(I + A) @ (beta * (V - exp(G) * (K @ S)))    the corrections
        O = exp(G) * (Q @ S) + ((Q @ K^T) * D) @ U
        S = exp(G[-1]) * S + (exp(G[-1] - G) * K)^T @ U
    """
    q, k, v = (x.transpose(0, 1) for x in (q, k, v))
    decay_sum, beta = log_decay.T.cumsum(-1)[..., None], beta.T[..., None]
    # Above the diagonal the exponent is positive and could overflow, so it is cleared first.
    decay = (decay_sum - decay_sum.mT).tril().exp().tril()
    corrections = torch.linalg.solve_triangular(
        (beta * (k @ k.mT) * decay).tril(-1),
        beta * (v - decay_sum.exp() * (k @ state)),
        upper=False,
        unitriangular=True,
    )
    out = decay_sum.exp() * (q @ state) + (q @ k.mT * decay) @ corrections
    last = decay_sum[:, -1:]
    return out.transpose(0, 1), last.exp() * state + ((last - decay_sum).exp() * k).mT @ corrections


@device_function
def log_decay_and_beta(
    a: tl.tuple,
    b: tl.tuple,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    rows: tl.tensor,
    head: tl.tensor,
    is_row: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Return both gates. They are 0 where there is no row, which leaves a state as it is.

    `a_log` and `dt_bias` are the head's own values.
    """
    x = read_float(at(a, rows, head), is_row) + dt_bias.to(tl.float32)
    softplus = tl.where(x > 20, x, tl.log(1 + tl.exp(x)))
    log_decay = -tl.exp(a_log.to(tl.float32)) * softplus
    beta = tl.sigmoid(read_float(at(b, rows, head), is_row))
    return tl.where(is_row, log_decay, 0), tl.where(is_row, beta, 0)


@device_function
def _chunk_of(
    x: tl.tuple, first: tl.tensor, offset: tl.tensor, steps: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """Return where `offset` lies in a chunk's rows of `x`, which is contiguous and `WIDTH` wide.

    With a constant stride, a tile needs one address and not one for each row.
    """
    return x[0] + (tl.cast(first, tl.int64) * WIDTH + offset) + steps.to(tl.int64) * WIDTH


@device_function
def _unit_lower_inverse(lower: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Invert the identity plus `lower`, by joining diagonal blocks of size 2, 4, 8 and so on.

    With unit keys, no entry of either matrix exceeds 1, so `DTYPE` may be float16.
    """
    SIZE: tl.constexpr = lower.shape[0]
    apart = tl.arange(0, SIZE)[:, None] ^ tl.arange(0, SIZE)[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0))
    negated, size = (-lower).to(DTYPE), 2
    while size < SIZE:
        blocks = inverse.to(DTYPE)
        joined = dot(dot(blocks, negated).to(DTYPE), blocks)
        inverse = tl.where((apart >= size) & (apart < 2 * size), joined, inverse)
        size *= 2
    return inverse


@Kernel
def _delta_solve(
    qkv: tl.tuple,
    a: tl.tuple,
    b: tl.tuple,
    a_log: tl.tuple,
    dt_bias: tl.tuple,
    decays: tl.tuple,
    matrices: tl.tuple,
    batch: tl.tuple,
    prefills: tl.int32,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Compute the part of the chunkwise WY form that needs no state, for all chunks in parallel.

    In the terms of `delta_chunk`, `decays` gets `exp(G)` and `exp(G[-1] - G)`. `matrices` gets
    `(Q @ K^T) * D`, and `inverse(I + A) * beta` as the sum of a high and a low part.

    WY form: Yang et al., "Parallelizing Linear Transformers with the Delta Rule over Sequence
    Length" (2024, arXiv:2406.06484). With decay: Yang, Kautz and Hatamizadeh, "Gated Delta
    Networks: Improving Mamba2 with Delta Rule" (2024, arXiv:2412.06464).
    """
    pdl_wait()
    item, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    first, end = work_item(batch, prefills, item, ROWS)
    if first >= end:
        return
    steps, dims = tl.arange(0, ROWS), span(KEY_DIM, 16)[None, :]
    rows, is_row = first + steps, first + steps < end
    mask = is_row[:, None] & (dims < KEY_DIM)
    place = _chunk_of(qkv, first, head // GROUP * KEY_DIM, steps[:, None], WIDTH) + dims
    queries, keys = read(place, mask), read(place + HEADS // GROUP * KEY_DIM, mask)
    rate, bias = tl.load(at(a_log, head)), tl.load(at(dt_bias, head))
    log_decay, beta = log_decay_and_beta(a, b, rate, bias, rows, head, is_row)
    decay_sum = tl.cumsum(log_decay)
    last = tl.sum(tl.where(steps == ROWS - 1, decay_sum, 0))
    tl.store(at(decays, item, head, 0, steps), tl.exp(decay_sum))
    tl.store(at(decays, item, head, 1, steps), tl.exp(last - decay_sum))

    # Above the diagonal the exponent is positive and could overflow, so it is cleared first.
    lag = steps[:, None] - steps[None, :]
    decay = tl.exp(tl.where(lag >= 0, decay_sum[:, None] - decay_sum[None, :], float("-inf")))
    own = _chunk_of(matrices, first, head * 3 * ROWS, steps[:, None], HEADS * 3 * ROWS) + steps
    write(own, cast_like(dot(queries, tl.trans(keys)) * decay, matrices), is_row[:, None])
    lower = tl.where(lag > 0, dot(keys, tl.trans(keys)) * decay * beta[:, None], 0)
    DTYPE: tl.constexpr = tl.float16 if keys.dtype == tl.bfloat16 else tl.float32
    solve = _unit_lower_inverse(lower, DTYPE) * beta[None, :]
    # Where keys repeat, terms cancel, and a single 16-bit part's error would grow with each chunk.
    solve_high = cast_like(solve, matrices)
    write(own + ROWS, solve_high, is_row[:, None])
    write(own + 2 * ROWS, cast_like(solve - solve_high, matrices), is_row[:, None])


@Kernel
def _delta_scan(
    qkv: tl.tuple,
    decays: tl.tuple,
    matrices: tl.tuple,
    recurrent: tl.tuple,
    out: tl.tuple,
    batch: tl.tuple,
    snapshot_slots: tl.tuple,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Scan a request's chunks in order, with the state in registers: the recurrence of the WY form.

    Every tile is transposed, so that each product feeds the next one from registers. See Yang et
    al., "Parallelizing Linear Transformers with the Delta Rule over Sequence Length" (2024,
    arXiv:2406.06484).
    """
    pdl_wait()
    head, prefill = tl.program_id(1), tl.program_id(2)
    KEYS: tl.constexpr = HEADS // GROUP * KEY_DIM
    WIDTH: tl.constexpr = 2 * KEYS + HEADS * VALUE_DIM
    steps, dims = tl.arange(0, ROWS)[:, None], span(KEY_DIM, 16)[None, :]
    values = tl.program_id(0) * COLS + tl.arange(0, COLS)[None, :]
    is_value, is_dim = in_bounds(values, VALUE_DIM, COLS), dims < KEY_DIM
    slot, index = slot_and_index(batch, prefill_start(batch, prefill))
    stop, is_state = request_end(snapshot_slots, prefill), tl.trans(is_value) & is_dim
    has_state = (index > 0) & (stop > prefill)
    state = read_float(at(recurrent, slot, head, dims, tl.trans(values)), is_state & has_state)
    # Triton loads only the operands of a product ahead of time, and transposes those for free.
    identity = cast_like(tl.where(steps == tl.trans(steps), 1.0, 0.0), qkv)
    for each in range(prefill, stop):
        start, end = prefill_start(batch, each), prefill_start(batch, each + 1)
        item = first_item(batch, each, start, ROWS)
        for first in tl.range(start, end, ROWS, num_stages=STAGES):
            is_row = steps < end - first
            q = _chunk_of(qkv, first, head // GROUP * KEY_DIM, steps, WIDTH) + dims
            keys, queries = read(q + KEYS, is_row & is_dim), read(q, is_row & is_dim)
            own = _chunk_of(matrices, first, head * 3 * ROWS, steps, HEADS * 3 * ROWS)
            own += tl.trans(steps)
            attention = read(own, is_row)
            solve, solve_low = read(own + ROWS, is_row), read(own + 2 * ROWS, is_row)
            v = _chunk_of(qkv, first, 2 * KEYS + head * VALUE_DIM, steps, WIDTH) + values
            targets = tl.trans(read(v, is_row & is_value))
            factors = at(decays, item + (first - start) // ROWS, head)
            so_far = tl.load(factors + tl.arange(0, ROWS))[None, :]
            to_come = tl.load(factors + ROWS + tl.arange(0, ROWS))[None, :]
            whole = tl.load(factors + ROWS - 1)

            before = cast_like(state, qkv)
            recalled = so_far * dot(before, tl.trans(keys))
            errors = cast_like(dot(targets, identity, -recalled), qkv)
            corrections = dot(errors, tl.trans(solve), dot(errors, tl.trans(solve_low)))
            result = so_far * dot(before, tl.trans(queries))
            result = dot(cast_like(corrections, qkv), tl.trans(attention), result)
            state = dot(cast_like(corrections * to_come, qkv), keys, state * whole)
            result = tl.trans(cast_like(result, out))
            write(at(out, first + steps, head, values), result, is_row & is_value)
        final = final_slot(snapshot_slots, each, slot)
        place = at(recurrent, final, head, dims, tl.trans(values))
        write(place, cast_like(state, recurrent), is_state)


def delta_prefills(
    qkv: Tensor,
    key_heads: int,
    gate_inputs: tuple[Tensor, Tensor, Tensor, Tensor],
    recurrent: Tensor,
    out: Tensor,
    batch: Batch,
) -> None:
    """Run `delta_chunk` over every prefill.

    `qkv` must be contiguous. Its q and k have `key_heads` heads, one for each group of v's.
    """
    tokens, (_, heads, key_dim, value_dim) = qkv.shape[0], recurrent.shape
    tiles, views, prefills = tiles_for(_SCAN, key_dim, qkv), batch.views, batch.prefills
    items = batch.work_items(tiles.rows)
    decays = qkv.new_empty(items, heads, 2, tiles.rows, dtype=torch.float32)
    matrices = qkv.new_empty(tokens, heads, 3, tiles.rows)
    (a, b, a_log, dt_bias), group = gate_inputs, heads // key_heads
    _delta_solve.launch(
        (items * heads,), tiles_for(_SOLVE, qkv.itemsize, qkv)._replace(rows=tiles.rows),
        qkv, a, b, a_log, dt_bias, decays, matrices, views, prefills,
        HEADS=heads, GROUP=group, KEY_DIM=key_dim, WIDTH=qkv.shape[1],
    )  # fmt: skip
    _delta_scan.launch(
        (ceil_div(value_dim, tiles.cols), heads, prefills), tiles,
        qkv, decays, matrices, recurrent, out, views, batch.snapshot_slots,
        HEADS=heads, GROUP=group, KEY_DIM=key_dim, VALUE_DIM=value_dim,
    )  # fmt: skip
