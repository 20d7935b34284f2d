"""The gated delta rule on a [key, value] state for each head, in recurrent and chunkwise form.

The chunkwise (WY) form takes two launches. The first does the work that needs no state, for all
chunks at once. The second scans each request's chunks in order, with the state in registers.
"""

import torch
from torch import Tensor

from graphsplit_passes.kernels.gemm import dot
from graphsplit_passes.kernels.launch import Kernel, Tiles, ceil_div, device_function, tl
from graphsplit_passes.kernels.tiles import at, cast_like, pdl_wait, read, read_float, span, write
from qwen4exp.ops.batch import (
    Batch,
    final_slot,
    prefill_start,
    request_end,
    slot_and_index,
    work_item,
)

CHUNK = 64
_TILES = Tiles(CHUNK, 64, warps=4, stages=2)
"""The tiles of both launches, whose `rows` is the chunk size."""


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
    a_log: tl.tuple,
    dt_bias: tl.tuple,
    rows: tl.tensor,
    head: tl.tensor,
    is_row: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Return both gates. They are 0 where there is no row, which leaves a state as it is."""
    x = read_float(at(a, rows, head), is_row) + tl.load(at(dt_bias, head)).to(tl.float32)
    softplus = tl.where(x > 20, x, tl.log(1 + tl.exp(x)))
    log_decay = -tl.exp(tl.load(at(a_log, head)).to(tl.float32)) * softplus
    beta = tl.sigmoid(read_float(at(b, rows, head), is_row))
    return tl.where(is_row, log_decay, 0), tl.where(is_row, beta, 0)


@device_function
def _heads_of(
    qkv: tl.tuple, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr
) -> tuple[tl.tuple, tl.tuple, tl.tuple]:
    """Return q, k and v, each as [tokens, heads, dim]. Making the views here saves host time."""
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    return (
        (qkv[0], qkv[1], KEY_DIM, 1),
        (qkv[0] + KEYS, qkv[1], KEY_DIM, 1),
        (qkv[0] + 2 * KEYS, qkv[1], VALUE_DIM, 1),
    )


@device_function
def _unit_lower_inverse(lower: tl.tensor, EXACT: tl.constexpr) -> tl.tensor:
    """Invert the identity plus `lower`, by joining diagonal blocks of size 1, 2, 4 and so on."""
    SIZE: tl.constexpr = lower.shape[0]
    apart = tl.arange(0, SIZE)[:, None] ^ tl.arange(0, SIZE)[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0))
    PRECISION: tl.constexpr = "tf32x3" if EXACT else "tf32"
    size = 2
    while size < SIZE:
        between = tl.where((apart >= size) & (apart < 2 * size), -lower, 0.0)
        left = tl.dot(inverse, between, input_precision=PRECISION)
        inverse = tl.dot(left, inverse, inverse, input_precision=PRECISION)
        size *= 2
    return inverse


@Kernel
def _delta_solve(
    qkv: tl.tuple,
    a: tl.tuple,
    b: tl.tuple,
    a_log: tl.tuple,
    dt_bias: tl.tuple,
    decay_sums: tl.tuple,
    matrices: tl.tuple,
    batch: tl.tuple,
    prefills: tl.int32,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Compute the part of the chunkwise WY form that needs no state, for all chunks in parallel.

    In the terms of `delta_chunk`, it stores G in `decay_sums`. `matrices` gets `(Q @ K^T) * D`, and
    `inverse(I + A) * beta` as the sum of a high and a low part.

    WY form: Yang et al., "Parallelizing Linear Transformers with the Delta Rule over Sequence
    Length" (2024, arXiv:2406.06484). With decay: Yang, Kautz and Hatamizadeh, "Gated Delta
    Networks: Improving Mamba2 with Delta Rule" (2024, arXiv:2412.06464).
    """
    pdl_wait()
    head = tl.program_id(0) % HEADS
    first, end = work_item(batch, prefills, tl.program_id(0) // HEADS, ROWS)
    if first >= end:
        return
    q, k, _ = _heads_of(qkv, HEADS // GROUP, KEY_DIM, 0)
    steps, dims = tl.arange(0, ROWS), span(KEY_DIM, 16)[None, :]
    rows, is_row = first + steps, first + steps < end
    mask = is_row[:, None] & (dims < KEY_DIM)
    keys = read(at(k, rows[:, None], head // GROUP, dims), mask)
    queries = read(at(q, rows[:, None], head // GROUP, dims), mask)
    log_decay, beta = log_decay_and_beta(a, b, a_log, dt_bias, rows, head, is_row)
    decay_sum = tl.cumsum(log_decay)
    write(at(decay_sums, rows, head), decay_sum, is_row)

    # Above the diagonal the exponent is positive and could overflow, so it is cleared first.
    lag = steps[:, None] - steps[None, :]
    decay = tl.exp(tl.where(lag >= 0, decay_sum[:, None] - decay_sum[None, :], float("-inf")))
    attention = cast_like(dot(queries, tl.trans(keys)) * decay, matrices)
    write(at(matrices, rows[:, None], head, 0, steps[None, :]), attention, is_row[:, None])
    lower = tl.where(lag > 0, dot(keys, tl.trans(keys)) * decay * beta[:, None], 0)
    solve = _unit_lower_inverse(lower, keys.dtype != tl.bfloat16) * beta[None, :]
    # Where keys repeat, terms cancel, and a single 16-bit part's error would grow with each chunk.
    solve_high = cast_like(solve, matrices)
    write(at(matrices, rows[:, None], head, 1, steps[None, :]), solve_high, is_row[:, None])
    solve_low = cast_like(solve - solve_high, matrices)
    write(at(matrices, rows[:, None], head, 2, steps[None, :]), solve_low, is_row[:, None])


@Kernel
def _delta_scan(
    qkv: tl.tuple,
    decay_sums: tl.tuple,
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
    q, k, v = _heads_of(qkv, HEADS // GROUP, KEY_DIM, VALUE_DIM)
    values = tl.program_id(0) * COLS + tl.arange(0, COLS)[:, None]
    steps, dims = tl.arange(0, ROWS), span(KEY_DIM, 16)[None, :]
    is_value, is_dim = values < VALUE_DIM, dims < KEY_DIM
    slot, index = slot_and_index(batch, prefill_start(batch, prefill))
    stop, is_state = request_end(snapshot_slots, prefill), is_value & is_dim
    has_state = (index > 0) & (stop > prefill)
    state = read_float(at(recurrent, slot, head, dims, values), is_state & has_state)
    for each in range(prefill, stop):
        start, end = prefill_start(batch, each), prefill_start(batch, each + 1)
        for first in tl.range(start, end, ROWS, num_stages=STAGES):
            rows = first + steps
            is_row = rows < end
            keys = read(at(k, rows[:, None], head // GROUP, dims), is_row[:, None] & is_dim)
            queries = read(at(q, rows[:, None], head // GROUP, dims), is_row[:, None] & is_dim)
            attention = read(at(matrices, rows[:, None], head, 0, steps[None, :]), is_row[:, None])
            solve = read(at(matrices, rows[:, None], head, 1, steps[None, :]), is_row[:, None])
            solve_low = read(at(matrices, rows[:, None], head, 2, steps[None, :]), is_row[:, None])
            targets = read(at(v, rows[None, :], head, values), is_row[None, :] & is_value)
            decay_sum = read(at(decay_sums, rows, head), is_row)
            last = tl.load(at(decay_sums, tl.minimum(first + ROWS, end) - 1, head))

            before, decay = cast_like(state, k), tl.exp(decay_sum)[None, :]
            errors = cast_like(targets - decay * dot(before, tl.trans(keys)), k)
            corrections = dot(errors, tl.trans(solve), dot(errors, tl.trans(solve_low)))
            decayed = corrections * tl.exp(last - decay_sum)[None, :]
            state = dot(cast_like(decayed, k), keys, state * tl.exp(last))
            result = decay * dot(before, tl.trans(queries))
            result = dot(cast_like(corrections, k), tl.trans(attention), result)
            write(
                at(out, rows[None, :], head, values),
                cast_like(result, out),
                is_row[None, :] & is_value,
            )
        place = at(recurrent, final_slot(snapshot_slots, each, slot), head, dims, values)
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
    tiles, views, prefills = _TILES.fitted(qkv), batch.views, batch.prefills
    decay_sums = qkv.new_empty(tokens, heads, dtype=torch.float32)
    matrices = qkv.new_empty(tokens, heads, 3, tiles.rows)
    (a, b, a_log, dt_bias), group = gate_inputs, heads // key_heads
    _delta_solve.launch(
        (batch.work_items(tiles.rows) * heads,), tiles,
        qkv, a, b, a_log, dt_bias, decay_sums, matrices, views, prefills,
        HEADS=heads, GROUP=group, KEY_DIM=key_dim,
    )  # fmt: skip
    _delta_scan.launch(
        (ceil_div(value_dim, tiles.cols), heads, prefills), tiles,
        qkv, decay_sums, matrices, recurrent, out, views, batch.snapshot_slots,
        HEADS=heads, GROUP=group, KEY_DIM=key_dim, VALUE_DIM=value_dim,
    )  # fmt: skip
