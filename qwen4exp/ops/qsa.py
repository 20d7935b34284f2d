"""Sparse attention: an indexer picks blocks of tokens, and each query attends to those alone."""

import torch
from torch import Tensor

import graphsplit
from qwen4exp.ops.batch import SCRATCH, Batch, current_batch
from qwen4exp.ops.history import look_back
from qwen4exp.ops.norm import norm
from qwen4exp.slicing import slices


def rotate(x: Tensor, turns: Tensor) -> Tensor:
    """Turn the first dims of [tokens, heads, dim] by `turns`: [tokens, cosines + sines]."""
    cos, sin = turns[:, None].chunk(2, -1)
    a, b, rest = x.tensor_split([cos.shape[-1], turns.shape[-1]], -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)


def store_block_keys(
    keys: Tensor,
    turns: Tensor,
    weight: Tensor,
    ring: Tensor,
    cache: Tensor,
    batch: Batch,
    ratio: int,
    eps: float,
) -> None:
    """A token that completes a block stores the block's mean key, turned as its first token is."""
    window = look_back(torch.cat([keys, turns], 1), ring, batch, ratio)
    window, turns = window.tensor_split([keys.shape[1]], -1)
    mean = window.float().mean(1, keepdim=True).to(keys.dtype)
    blocks, per_page = batch.indices // ratio, cache.shape[1]
    pages = batch.page_table[batch.slots, blocks // per_page]
    pages = pages.where(batch.indices % ratio == ratio - 1, SCRATCH)
    cache[pages, blocks % per_page] = rotate(norm(mean, weight, eps), turns[:, 0])[:, 0]


def select_tokens(
    queries: Tensor, cache: Tensor, pages: Tensor, indices: Tensor, ratio: int, budget: int
) -> Tensor:
    """For each row, the indices of the tokens in its best blocks and its tail; -1 in empty places.

    `pages` has a row of the page table for each query.
    """
    keys = cache[pages].flatten(1, 2)
    complete = (indices[:, None] + 1) // ratio
    # The model also divides by a constant here, which changes no rank.
    scores = (queries.float() @ keys.float().mT).relu().sum(1)
    scores = scores.where(torch.arange(keys.shape[1], device=keys.device) < complete, -torch.inf)
    # Ties at 0 are common. A stable sort gives them to the earlier block, whatever the batch.
    best = scores.sort(descending=True, stable=True).indices[:, : budget // ratio]

    within = torch.arange(ratio, device=keys.device)
    chosen = (best[..., None] * ratio + within).where((best < complete)[..., None], -1)
    tail = complete * ratio + within[:-1]
    return torch.cat([chosen.flatten(1), tail.where(tail <= indices[:, None], -1)], 1)


def attend(q: Tensor, cache: Tensor, pages: Tensor, selected: Tensor) -> Tensor:
    """[tokens, heads, dim] -> the same, in float32."""
    # An empty place rereads the first token: a stale value could be NaN, which no weight cancels.
    tokens, page_tokens = selected.clamp(min=0), cache.shape[1]
    k, v = cache[pages.gather(1, tokens // page_tokens), tokens % page_tokens].float().unbind(2)
    groups = q.float().unflatten(1, (k.shape[2], -1))
    scores = torch.einsum("tkgd,tskd->tkgs", groups, k) * q.shape[-1] ** -0.5
    weights = scores.masked_fill(selected[:, None, None] < 0, -torch.inf).softmax(-1)
    return torch.einsum("tkgs,tskd->tkgd", weights, v).flatten(1, 2)


def qsa_reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    index_q: Tensor,
    index_k: Tensor,
    turns: Tensor,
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
    """The raw projections, [tokens, heads, dim] and for `index_k` [tokens, dim] -> like `q`.

    `kv_cache` is [pages, tokens, 2, heads, dim], and `index_cache` [pages, blocks, dim].
    """
    batch, page_tokens = current_batch(), kv_cache.shape[1]
    ratio = page_tokens // index_cache.shape[1]
    q, k = rotate(norm(q, q_norm, eps), turns), rotate(norm(k, k_norm, eps), turns)
    index_q = rotate(norm(index_q, index_q_norm, eps), turns)

    own_pages = batch.page_table[batch.slots, batch.indices // page_tokens]
    kv_cache[own_pages, batch.indices % page_tokens] = torch.stack([k, v], 1)
    store_block_keys(index_k, turns, index_k_norm, index_ring, index_cache, batch, ratio, eps)

    out, width = q.new_empty(q.shape), batch.page_table.shape[1]
    attended = min(budget + ratio, width * page_tokens)
    gathered = max(width * index_cache[0].numel(), attended * kv_cache[0, 0].numel())
    for rows in slices(len(q), gathered):
        pages, indices = batch.page_table[batch.slots[rows]], batch.indices[rows]
        selected = select_tokens(index_q[rows], index_cache, pages, indices, ratio, budget)
        out[rows] = attend(q[rows], kv_cache, pages, selected)
    return out


qsa = graphsplit.split_op("qwen4exp::qsa", mutates_args=("kv_cache", "index_cache", "index_ring"))(
    qsa_reference
)
qsa.register_fake(lambda q, *_: q.new_empty(q.shape))
graphsplit.allow_padding(qsa)
