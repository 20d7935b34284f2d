"""The MoE router, which picks each token's experts, with the projection that gives its logits."""

import torch
from torch import Tensor

import graphsplit
from graphsplit_passes.kernels.gemm import accumulate, k_offsets, preload_tiles, zero_acc
from graphsplit_passes.kernels.launch import Kernel, Tiles, device_function, tl
from graphsplit_passes.kernels.tiles import (
    LOWEST_KEY,
    at,
    cast_like,
    from_sort_key,
    in_bounds,
    pdl_wait,
    read,
    span,
    to_sort_key,
    write,
)
from qwen4exp.ops.batch import count_of_real_rows
from qwen4exp.ops.bodies import reference_or_triton
from qwen4exp.ops.linear import linear_reference, linear_triton
from qwen4exp.ops.mailbox import collect, post

_TILES = Tiles(depth=256, warps=1)


def route_reference(
    x: Tensor,
    weight: Tensor,
    mailbox: Tensor,
    experts: int,
    top_k: int,
    renormalizes: bool,
    first: int,
    held: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return `x @ weight.T`, and the routing weights and expert ids: [tokens, top_k], best first.

    The first `experts` outputs are the logits. Ties go to the lower expert, and a row's experts are
    distinct even if its logits are NaN. This rank holds `held` experts, which are renumbered from
    its `first`. Any other expert gets the id -1.
    """
    projected = linear_reference(x, weight)
    logits = projected[:, :experts]
    topk_ids = logits.sort(descending=True, stable=True).indices[:, :top_k]
    weights = logits.float().softmax(-1).gather(1, topk_ids)
    if renormalizes:
        weights = weights / weights.sum(-1, keepdim=True)
    topk_ids = (topk_ids - first).where((topk_ids >= first) & (topk_ids < first + held), -1)
    return projected, weights.to(logits.dtype).contiguous(), topk_ids.int().contiguous()


@device_function
def _store_routing(
    x: tl.tensor,
    weights: tl.tuple,
    topk_ids: tl.tuple,
    row: tl.tensor,
    is_real: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZES: tl.constexpr,
    FIRST: tl.constexpr,
    HELD: tl.constexpr,
) -> None:
    experts, ranks = span(EXPERTS, 32), span(TOP_K, 32)
    x = tl.where(experts < EXPERTS, x, float("-inf"))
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
    row, experts = tl.program_id(0), span(EXPERTS, 32)
    is_real = row < read(count[0], is_padded != 0, row + 1)
    x = read(at(logits, row, experts), experts < EXPERTS).to(tl.float32)
    _store_routing(x, weights, topk_ids, row, is_real, EXPERTS, TOP_K, RENORMALIZES, FIRST, HELD)


@Kernel
def _route_one(
    x: tl.tuple,
    weight: tl.tuple,
    mailbox: tl.tuple,
    projected: tl.tuple,
    weights: tl.tuple,
    topk_ids: tl.tuple,
    INPUTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZES: tl.constexpr,
    FIRST: tl.constexpr,
    HELD: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Project one token as a GEMV, with one output in a program, and route it in the same launch.

    The program after those of the logits does what `_route` does. The weights are preloaded under
    PDL.
    """
    program = tl.program_id(0)
    if program == EXPERTS:
        pdl_wait()
        _store_routing(
            collect(mailbox, EXPERTS), weights, topk_ids, 0, True,
            EXPERTS, TOP_K, RENORMALIZES, FIRST, HELD,
        )  # fmt: skip
        return
    col = tl.where(program > EXPERTS, program - 1, program) + tl.arange(0, 1)
    tiles = preload_tiles(weight, col, in_bounds(col, 1, 1), 0, INPUTS, DEPTH, 1, INPUTS)
    pdl_wait()
    acc = zero_acc(1, 1, DEPTH)
    for step in tl.static_range(len(tiles)):
        inner = step * DEPTH + k_offsets(DEPTH)
        acc = accumulate(acc, read(at(x, 0, inner), in_bounds(inner, INPUTS, DEPTH)), tiles[step])
    result = cast_like(tl.sum(acc, 1), projected)
    post(mailbox, col, result.to(tl.float32), col < EXPERTS)
    tl.store(at(projected, 0, col), result)


def route_triton(
    x: Tensor,
    weight: Tensor,
    mailbox: Tensor,
    experts: int,
    top_k: int,
    renormalizes: bool,
    first: int,
    held: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Padding rows get the id -1, so that no expert's weights are read for them."""
    projected, weights, topk_ids = _fake(x, weight, mailbox, experts, top_k)
    if len(x) == 1:
        _route_one.launch(
            (len(weight) + 1,), _TILES, x, weight, mailbox, projected, weights, topk_ids,
            INPUTS=x.shape[1], EXPERTS=experts, TOP_K=top_k, RENORMALIZES=renormalizes,
            FIRST=first, HELD=held,
        )  # fmt: skip
        return projected, weights, topk_ids
    projected, (count, is_padded) = linear_triton(x, weight), count_of_real_rows(x)
    _route.launch(
        (len(x),), _TILES, projected, weights, topk_ids, count, is_padded,
        EXPERTS=experts, TOP_K=top_k, RENORMALIZES=renormalizes, FIRST=first, HELD=held,
    )  # fmt: skip
    return projected, weights, topk_ids


def _fake(
    x: Tensor, weight: Tensor, mailbox: Tensor, experts: int, top_k: int, *_: object
) -> tuple[Tensor, Tensor, Tensor]:
    tokens = x.shape[0]
    weights, topk_ids = x.new_empty(tokens, top_k), x.new_empty(tokens, top_k, dtype=torch.int32)
    return x.new_empty(tokens, weight.shape[0]), weights, topk_ids


route = torch.library.custom_op(
    "qwen4exp::route", reference_or_triton(route_reference, route_triton), mutates_args=()
)
route.register_fake(_fake)
graphsplit.allow_padding(route)
