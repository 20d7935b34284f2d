"""The pass that makes an RMSNorm or a LayerNorm the prologue of the projection after it.

For one token, every program normalizes the row for itself, which costs less than a launch. For
more, it would keep the tensor cores waiting, so the op launches a small kernel first.
"""

import functools
import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from graphsplit.passes import Rewriting, usual_name
from graphsplit_passes.decode.launches import (
    DTYPES,
    Launch,
    Norm,
    check_reads,
    project_op,
    reshaped,
    results_of,
    substitute,
)
from graphsplit_passes.decode.samples import (
    CASTS,
    REDUCTIONS,
    Samples,
    Upstream,
    has_any,
    possible_epsilons,
    tensor_inputs,
)
from graphsplit_passes.edit import NearMissError, second_user
from graphsplit_passes.kernels.gemm import k_offsets, prefetch
from graphsplit_passes.kernels.launch import ABSENT, Kernel, Tiles, device_function, tl
from graphsplit_passes.kernels.tiles import (
    at,
    cast_like,
    in_bounds,
    padded,
    pdl_wait,
    read,
    read_float,
    write,
)
from graphsplit_passes.shapes import numel_of, shape_of, tensors_in

_OTHER_NORM = "it is no RMSNorm or LayerNorm over the last dim, with weights that are parameters."


def fuse_norms(rewriting: Rewriting) -> None:
    for call in rewriting.calls_of(project_op()):
        launch = Launch.of(call)
        try:
            if found := _norm_before(rewriting, launch.x):
                source, norm, calls = found
                _check_users(rewriting, calls)
                check_reads(rewriting, calls, call)
                x = reshaped(rewriting, source, shape_of(rewriting.value(launch.x)), call)
                rewriting.note_fusion(call)
                new = replace(launch, x=x, norm=norm).insert(rewriting, call)
                substitute(rewriting, results_of(call), new)
        except NearMissError as miss:
            rewriting.note_near_miss(call, miss.reason, miss.blocker)


def _norm_before(rewriting: Rewriting, x: fx.Node) -> tuple[fx.Node, Norm, list[fx.Node]] | None:
    """Return the input of the norm whose result is `x`, that norm, and its calls."""
    region, width, reduction = Upstream(rewriting, x), shape_of(rewriting.value(x))[-1], None
    for source in region.sources():
        calls, weights = region.since(source)
        if not (has_any(calls, REDUCTIONS) and all(map(rewriting.is_weight, weights))):
            continue
        reduction = next(node for node in reversed(calls) if usual_name(node) in REDUCTIONS)
        if len(weights) > 2 or not all(is_vector(rewriting, each, width) for each in weights):
            continue
        for eps in possible_epsilons(calls):
            agrees = region.comparison(source, eps)
            for norm in _possible_norms(weights, eps):
                if agrees(functools.partial(_on_samples, norm, source, width)):
                    return source, norm, calls
    if reduction is not None:
        raise NearMissError(_OTHER_NORM, reduction)
    return None


def is_vector(rewriting: Rewriting, node: fx.Node, width: int) -> bool:
    value = rewriting.value(node)
    return rewriting.is_weight(node) and value.dtype in DTYPES and numel_of(value) == width


def _possible_norms(weights: Sequence[fx.Node], eps: float) -> Iterator[Norm]:
    for order in itertools.permutations(weights):
        gain, shift = (*order, None, None)[:2]
        for centers, offset in itertools.product((False, True), (0.0, 1.0) if order else (0.0,)):
            yield Norm(gain, shift, offset, eps, centers)


def _on_samples(norm: Norm, source: fx.Node, width: int, given: Samples) -> Tensor:
    norm = norm._replace(gain=given.get(norm.gain), shift=given.get(norm.shift))
    return normalized(given[source].view(-1, width), norm)


def _check_users(rewriting: Rewriting, calls: Collection[fx.Node]) -> None:
    """Raise NearMissError if Inductor would have to compute the norm anyway."""
    first = min(node for node in calls if usual_name(node) in REDUCTIONS)
    followers = [first]
    for node in followers:
        for user in [user for user in node.users if _reads(rewriting, user, node)]:
            is_view = rewriting.shares_memory(user, node) or usual_name(user) in CASTS
            if user in calls or (is_view and rewriting.is_pure(user)):
                followers += [user] * (user not in followers)
            elif user.target is not project_op():
                raise second_user("the norm's result", user)


def _reads(rewriting: Rewriting, user: fx.Node, node: fx.Node) -> bool:
    """Whether `user` reads the elements of `node`, and not just its sizes or its dtype."""
    is_query = rewriting.is_pure(user) and not tensors_in(rewriting.value(user))
    return not is_query and node in tensor_inputs(rewriting, user)


def normalized(x: Tensor, norm: Norm) -> Tensor:
    """Return the norm of each row, in float32."""
    x = x.float()
    if norm.centers:
        x = x - x.mean(-1, keepdim=True)
    x = x * (x.square().mean(-1, keepdim=True) + norm.eps).rsqrt()
    if norm.gain is not None:
        x = x * (norm.offset + norm.gain.float().flatten())
    return x if norm.shift is None else x + norm.shift.float().flatten()


def for_kernel(norm: Norm, *, may_defer: bool) -> tuple[Any, ...]:
    """Return the norm as a kernel takes it: its fields, and then whether its scale is deferred.

    An RMSNorm's scale is one number for a row, so it can wait until after the product. That saves a
    pass over the row before the first weight is used.
    """
    vectors = (ABSENT if each is None else each.reshape(1, -1) for each in norm[:2])
    return *vectors, *norm[2:], may_defer and not norm.centers and norm.shift is None


# In the device functions, `x` is the address of a row, and the stride along it.


@device_function
def prefetch_norm(norm: tl.tuple, INPUTS: tl.constexpr) -> None:
    """Bring the norm's weights into L2, or the first use would wait for device memory."""
    for index in tl.static_range(2):
        if len(norm[index]) > 1:
            prefetch(norm[index][0], 0, tl.program_id(0) == 0, INPUTS, norm[index][2])


@device_function
def _mean_of_powers(
    x: tl.tuple, center: tl.tensor, POWER: tl.constexpr, INPUTS: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    sums = tl.zeros((1, DEPTH), tl.float32)
    for start in tl.range(0, INPUTS, DEPTH, loop_unroll_factor=4):
        inner = start + k_offsets(DEPTH)
        is_input = in_bounds(inner, INPUTS, DEPTH)
        terms = tl.where(is_input, read_float(at(x, inner), is_input) - center, 0.0)
        sums += terms * terms if POWER == 2 else terms
    return tl.sum(sums) / INPUTS


@device_function
def row_statistics(
    x: tl.tuple, norm: tl.tuple, INPUTS: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tuple:
    """Return what to subtract from the row, and what to multiply it by, before the product."""
    center, scale = 0.0, 1.0
    if norm is not None:  # noqa: SIM102, since Triton would evaluate both conditions.
        if not norm[5]:
            if norm[4]:
                center = _mean_of_powers(x, center, 1, INPUTS, DEPTH)
            scale = tl.rsqrt(_mean_of_powers(x, center, 2, INPUTS, DEPTH) + norm[3])
    return center, scale


@device_function
def input_tile(
    x: tl.tuple,
    is_row: tl.tensor,
    inner: tl.tensor,
    norm: tl.tuple,
    statistics: tl.tuple,
    squares: tl.tensor,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tuple:
    """Return a tile of the input after any norm, and the sums of its squares so far."""
    is_input = in_bounds(inner, INPUTS, DEPTH)
    tile = read(at(x, inner), is_row & is_input)
    if norm is not None:
        tile = tile.to(tl.float32)
        if norm[5]:
            squares += tile * tile
        else:
            tile = (tile - statistics[0]) * statistics[1]
        if len(norm[0]) > 1:
            tile *= read_float(at(norm[0], 0, inner), is_input) + norm[2]
        if len(norm[1]) > 1:
            tile += read_float(at(norm[1], 0, inner), is_input)
    return tile, squares


@device_function
def deferred_scale(squares: tl.tensor, norm: tl.tuple, INPUTS: tl.constexpr) -> tl.tensor:
    """Return what the row's products must still be multiplied by."""
    if norm is None:
        return 1.0
    elif norm[5]:
        return tl.rsqrt(tl.sum(squares) / INPUTS + norm[3])
    else:
        return 1.0


@Kernel
def _normalize(
    x: tl.tuple, norm: tl.tuple, out: tl.tuple, INPUTS: tl.constexpr, DEPTH: tl.constexpr
) -> None:
    prefetch_norm(norm, INPUTS)
    pdl_wait()
    row = tl.program_id(0)
    statistics = row_statistics((at(x, row), x[2]), norm, INPUTS, DEPTH)
    for start in range(0, INPUTS, DEPTH):
        inner = start + k_offsets(DEPTH)
        is_input = in_bounds(inner, INPUTS, DEPTH)
        tile, _ = input_tile(
            (at(x, row), x[2]), is_input, inner, norm, statistics, 0.0, INPUTS, DEPTH
        )
        write(at(out, row, inner), cast_like(tile, out), is_input)


def normalized_triton(x: Tensor, norm: Norm, dtype: torch.dtype) -> Tensor:
    """Return the norm of each row of x, [rows, inputs], by a launch of its own."""
    out, inputs = x.new_empty(x.shape, dtype=dtype), x.shape[1]
    tiles = Tiles(depth=min(padded(inputs), 8192), warps=8 if inputs > 2048 else 4)
    _normalize.launch(x.shape[:1], tiles, x, for_kernel(norm, may_defer=False), out, INPUTS=inputs)
    return out
