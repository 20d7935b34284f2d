"""The MoE router, which picks each token's experts."""

import torch
from torch import Tensor

import graphsplit
from graphsplit_passes.kernels.launch import Kernel, Tiles, tl
from graphsplit_passes.kernels.tiles import (
    LOWEST_KEY,
    at,
    cast_like,
    from_sort_key,
    pdl_wait,
    read,
    span,
    to_sort_key,
    write,
)
from qwen4exp.ops.bodies import reference_or_triton

_TILES = Tiles(warps=1)


def route_reference(
    logits: Tensor, top_k: int, renormalizes: bool, first: int, held: int
) -> tuple[Tensor, Tensor]:
    """Return the routing weights and the expert ids, each [tokens, top_k] and best first.

    `logits` is [tokens, experts]. Ties go to the lower expert, and a row's experts are distinct
    even if its logits are NaN. This rank holds `held` experts, which are renumbered from its
    `first`. Any other expert gets the id -1.
    """
    topk_ids = logits.sort(descending=True, stable=True).indices[:, :top_k]
    weights = logits.float().softmax(-1).gather(1, topk_ids)
    if renormalizes:
        weights = weights / weights.sum(-1, keepdim=True)
    topk_ids = (topk_ids - first).where((topk_ids >= first) & (topk_ids < first + held), -1)
    return weights.to(logits.dtype).contiguous(), topk_ids.int().contiguous()


@Kernel
def _route(
    logits: tl.tuple,
    weights: tl.tuple,
    topk_ids: tl.tuple,
    count: tl.tuple,
    is_padded: tl.int32,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZES: tl.constexpr,
    FIRST: tl.constexpr,
    HELD: tl.constexpr,
) -> None:
    """Compute a token's softmax and top-k in one program, by repeated argmax.

    The operation is the top-k gating of Shazeer et al., "Outrageously Large Neural Networks: The
    Sparsely-Gated Mixture-of-Experts Layer" (2017, arXiv:1701.06538).
    """
    pdl_wait()
    row, experts, ranks = tl.program_id(0), span(EXPERTS, 32), span(TOP_K, 32)
    is_real = row < read(count[0], is_padded != 0, row + 1)
    x = read(at(logits, row, experts), experts < EXPERTS, float("-inf")).to(tl.float32)
    keys = tl.where(experts < EXPERTS, to_sort_key(x), LOWEST_KEY)
    picks, best = tl.zeros_like(ranks), tl.zeros_like(ranks)
    for rank in tl.static_range(TOP_K):
        key = tl.max(keys)
        expert = tl.min(tl.where(keys == key, experts, EXPERTS))
        picks, best = tl.where(ranks == rank, expert, picks), tl.where(ranks == rank, key, best)
        keys = tl.where(experts == expert, LOWEST_KEY, keys)

    row_max = tl.max(x)
    top_probs, denominator = (
        tl.where(ranks < TOP_K, tl.exp(from_sort_key(best) - row_max), 0),
        tl.sum(tl.exp(x - row_max)),
    )
    if RENORMALIZES:
        denominator = tl.where(
            denominator == denominator, tl.sum(top_probs), denominator
        )  # A NaN anywhere must show.
    write(at(weights, row, ranks), cast_like(top_probs / denominator, weights), ranks < TOP_K)
    is_held = is_real & (picks >= FIRST) & (picks < FIRST + HELD)
    write(at(topk_ids, row, ranks), tl.where(is_held, picks - FIRST, -1), ranks < TOP_K)


def route_triton(
    logits: Tensor, top_k: int, renormalizes: bool, first: int, held: int
) -> tuple[Tensor, Tensor]:
    """Padding rows get the id -1, so that no expert's weights are read for them."""
    weights, topk_ids = _fake(logits, top_k)
    count = graphsplit.token_count()
    # Any int32 address will do for a count that is not read, and saves a second compilation.
    count, is_padded = (topk_ids.new_empty(()), 0) if count is None else (count, 1)
    _route.launch(
        (len(logits),), _TILES, logits, weights, topk_ids, count, is_padded,
        EXPERTS=logits.shape[1], TOP_K=top_k, RENORMALIZES=renormalizes, FIRST=first, HELD=held,
    )  # fmt: skip
    return weights, topk_ids


def _fake(logits: Tensor, top_k: int, *_: object) -> tuple[Tensor, Tensor]:
    shape = logits.shape[0], top_k
    return logits.new_empty(shape), logits.new_empty(shape, dtype=torch.int32)


route = torch.library.custom_op(
    "qwen4exp::route", reference_or_triton(route_reference, route_triton), mutates_args=()
)
route.register_fake(_fake)
graphsplit.allow_padding(route)
