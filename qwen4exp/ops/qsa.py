"""Sparse attention: an indexer picks blocks of tokens, and each query attends to those alone."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

import graphsplit
from qwen4exp.memory import slices
from qwen4exp.ops.attention import attend_reference, attend_triton, is_dense
from qwen4exp.ops.batch import current_batch
from qwen4exp.ops.bodies import reference_or_triton, with_epilogue
from qwen4exp.ops.indexer import row_groups, select_reference, select_triton
from qwen4exp.ops.rotary import prepare_reference, prepare_triton


def qsa_reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    index_q: Tensor,
    index_k: Tensor,
    cos_sin: Tensor,
    q_norm: Tensor,
    k_norm: Tensor,
    index_q_norm: Tensor,
    index_k_norm: Tensor,
    kv_cache: Tensor,
    index_cache: Tensor,
    index_ring: Tensor,
    budget: int,
    eps: float,
) -> Tensor:
    """Return the attention's output, shaped like `q`. `layers.QSA` has the equations.

    It takes the raw projections, which are [tokens, heads, dim], or [tokens, dim] for `index_k`.
    `kv_cache` is [pages, tokens, 2, heads, dim], and `index_cache` is [pages, blocks, dim].
    """
    batch, out = current_batch(len(q)).without_padding(), q.new_empty(q.shape)
    projections, norms = (q, k, v, index_q, index_k), (q_norm, k_norm, index_q_norm, index_k_norm)
    caches, ratio = (kv_cache, index_cache, index_ring), kv_cache.shape[1] // index_cache.shape[1]
    q, index_q = prepare_reference(projections, cos_sin, norms, caches, batch, eps)
    keys = batch.page_table.shape[1] * index_cache[0].numel()
    for rows in slices(len(q), max(keys, (budget + ratio) * kv_cache[0, 0].numel())):
        blocks = select_reference(index_q, index_cache, batch, rows, ratio, budget // ratio)
        attend_reference(q, kv_cache, blocks, out, batch, rows, ratio)
    return out


def qsa_triton(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    index_q: Tensor,
    index_k: Tensor,
    cos_sin: Tensor,
    q_norm: Tensor,
    k_norm: Tensor,
    index_q_norm: Tensor,
    index_k_norm: Tensor,
    kv_cache: Tensor,
    index_cache: Tensor,
    index_ring: Tensor,
    budget: int,
    eps: float,
    gate: Tensor | None = None,
) -> Tensor:
    batch, out = current_batch(len(q)), q.new_empty(q.shape)
    projections, norms = (q, k, v, index_q, index_k), (q_norm, k_norm, index_q_norm, index_k_norm)
    caches, ratio = (kv_cache, index_cache, index_ring), kv_cache.shape[1] // index_cache.shape[1]
    q, index_q = prepare_triton(projections, cos_sin, norms, caches, batch, eps)
    for rows in row_groups(index_cache, batch, ratio):
        blocks = None
        if not is_dense(batch, rows, (budget // ratio + 1) * ratio - 1):
            blocks = select_triton(index_q, index_cache, batch, rows, ratio, budget // ratio)
        attend_triton(q, kv_cache, blocks, out, batch, rows, ratio, gate)
    return out


def output_gate(out: Tensor, gate: Tensor) -> Tensor:
    return out * gate.sigmoid()


qsa_gated_reference = with_epilogue(qsa_reference, output_gate)


def _define(name: str, reference: Callable[..., Tensor]) -> Any:
    caches = "kv_cache", "index_cache", "index_ring"
    op = graphsplit.split_op(name, mutates_args=caches)(reference_or_triton(reference, qsa_triton))
    op.register_fake(lambda q, *_: q.new_empty(q.shape))
    return graphsplit.allow_padding(op)


qsa = _define("qwen4exp::qsa", qsa_reference)
graphsplit.epilogue(qsa, fused=_define("qwen4exp::qsa_gated", qsa_gated_reference))(output_gate)
