"""Choose each token's experts."""

import torch
from torch import Tensor

import graphsplit
from qwen4exp.ops.kernel import Kernel, Tiles, either, tl
from qwen4exp.ops.tiles import (
    LOWEST,
    at,
    from_ordered,
    ordered,
    read,
    rounded,
    span,
    take_turn,
    write,
)

_TILES = Tiles(warps=1)


def route_reference(
    logits: Tensor, top_k: int, renormalizes: bool, first: int, held: int
) -> tuple[Tensor, Tensor]:
    """[tokens, experts] -> the weights and the experts, each [tokens, top_k], best first.

    Ties go to the lower expert. A row's experts are distinct even if its logits are NaN.
    This rank has `held` experts, which are numbered from its `first`. Any other is given as -1.
    """
    chosen = logits.sort(descending=True, stable=True).indices[:, :top_k]
    weights = logits.float().softmax(-1).gather(1, chosen)
    if renormalizes:
        weights = weights / weights.sum(-1, keepdim=True)
    chosen = (chosen - first).where((chosen >= first) & (chosen < first + held), -1)
    return weights.to(logits.dtype).contiguous(), chosen.int().contiguous()


@Kernel
def _route(
    logits: tl.tuple,
    weights: tl.tuple,
    chosen: tl.tuple,
    count: tl.tuple,
    is_padded: tl.int32,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZES: tl.constexpr,
    FIRST: tl.constexpr,
    HELD: tl.constexpr,
) -> None:
    take_turn()
    row, experts, ranks = tl.program_id(0), span(EXPERTS, 32), span(TOP_K, 32)
    is_real = row < read(count[0], is_padded != 0, row + 1)
    x = read(at(logits, row, experts), experts < EXPERTS, float("-inf")).to(tl.float32)
    keys = tl.where(experts < EXPERTS, ordered(x), LOWEST)
    picks, best = tl.zeros_like(ranks), tl.zeros_like(ranks)
    for rank in tl.static_range(TOP_K):
        key = tl.max(keys)
        expert = tl.min(tl.where(keys == key, experts, EXPERTS))
        picks, best = tl.where(ranks == rank, expert, picks), tl.where(ranks == rank, key, best)
        keys = tl.where(experts == expert, LOWEST, keys)

    peak = tl.max(x)
    mass, whole = (
        tl.where(ranks < TOP_K, tl.exp(from_ordered(best) - peak), 0),
        tl.sum(tl.exp(x - peak)),
    )
    if RENORMALIZES:
        whole = tl.where(whole == whole, tl.sum(mass), whole)  # A NaN anywhere must show.
    write(at(weights, row, ranks), rounded(mass / whole, weights), ranks < TOP_K)
    is_held = is_real & (picks >= FIRST) & (picks < FIRST + HELD)
    write(at(chosen, row, ranks), tl.where(is_held, picks - FIRST, -1), ranks < TOP_K)


def route_triton(
    logits: Tensor, top_k: int, renormalizes: bool, first: int, held: int
) -> tuple[Tensor, Tensor]:
    """Padding rows choose -1, so that no expert is read for them."""
    weights, chosen = _fake(logits, top_k)
    count = graphsplit.token_count()
    # Any int32 address will do for a count that is not read, and saves a second compilation.
    padding = (chosen.new_empty(()), 0) if count is None else (count, 1)
    sizes = logits.shape[1], top_k, renormalizes, first, held
    _route((len(logits),), _TILES, logits, weights, chosen, *padding, *sizes)
    return weights, chosen


def _fake(logits: Tensor, top_k: int, *_: object) -> tuple[Tensor, Tensor]:
    shape = logits.shape[0], top_k
    return logits.new_empty(shape), logits.new_empty(shape, dtype=torch.int32)


route = torch.library.custom_op(
    "qwen4exp::route", either(route_reference, route_triton), mutates_args=()
)
route.register_fake(_fake)
graphsplit.allow_padding(route)
