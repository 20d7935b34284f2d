"""Gated delta net: a causal conv, then a recurrence on a [key, value] matrix for each head."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

import graphsplit
from qwen4exp.ops.batch import current_batch
from qwen4exp.ops.history import causal_conv

_CHUNK = 64


def delta_step(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """One token of each request: [requests, heads, ...] -> the outputs and the new states."""
    state = state * log_decay.exp()[..., None, None]
    correction = beta[..., None] * (v - torch.einsum("rhkv,rhk->rhv", state, k))
    state = state + k[..., None] * correction[..., None, :]
    return torch.einsum("rhkv,rhk->rhv", state, q), state


def delta_chunk(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """`delta_step` over consecutive tokens of one request, at once: [tokens, heads, ...]."""
    q, k, v = (x.transpose(0, 1) for x in (q, k, v))
    total, beta = log_decay.T.cumsum(-1)[..., None], beta.T[..., None]
    # Above the diagonal the exponent is positive and could overflow, so it is cleared first.
    decay = (total - total.mT).tril().exp().tril()
    corrections = torch.linalg.solve_triangular(
        (beta * (k @ k.mT) * decay).tril(-1),
        beta * (v - total.exp() * (k @ state)),
        upper=False,
        unitriangular=True,
    )
    out = total.exp() * (q @ state) + (q @ k.mT * decay) @ corrections
    last = total[:, -1:]
    return out.transpose(0, 1), last.exp() * state + ((last - total).exp() * k).mT @ corrections


def gdn_reference(
    qkv: Tensor,
    a: Tensor,
    b: Tensor,
    conv_weight: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    conv_ring: Tensor,
    recurrent: Tensor,
) -> Tensor:
    """[tokens, q + k + v] and twice [tokens, heads] -> [tokens, heads, value_dim].

    `recurrent` is [slots, heads, key_dim, value_dim].
    """
    batch = current_batch()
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

    out, bounds = qkv.new_empty(len(qkv), heads, value_dim), batch.prefill_bounds()
    if bounds[0]:
        rows = slice(bounds[0])
        out[rows], state = delta_step(states_before(rows), *(x[rows] for x in inputs))
        recurrent[batch.slots[rows]] = state.to(recurrent.dtype)
    for start, end in itertools.pairwise(bounds):
        first_row = slice(start, start + 1)
        state = states_before(first_row)[0]
        for at in range(start, end, _CHUNK):
            rows = slice(at, min(at + _CHUNK, end))
            out[rows], state = delta_chunk(state, *(x[rows] for x in inputs))
        recurrent[batch.slots[first_row]] = state.to(recurrent.dtype)
    return out


gdn = graphsplit.split_op("qwen4exp::gdn", mutates_args=("conv_ring", "recurrent"))(gdn_reference)
gdn.register_fake(lambda qkv, *rest: qkv.new_empty(qkv.shape[0], *rest[-1].shape[1::2]))
graphsplit.allow_padding(gdn)
