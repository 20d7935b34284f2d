"""The pass that moves QK-norm and RoPE into the launch of a transformers decoder's attention.

In a decode step, that launch also writes the cache. Where attention is not that kernel, as for a
short prompt, one launch before it does the norm and RoPE of both the queries and the keys.
"""

import functools
import importlib
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx

import graphsplit
from graphsplit.passes import Rewriting, usual_name
from graphsplit_passes.decode.launches import (
    DTYPES,
    MAX_TOKENS,
    Norm,
    check_reads,
    reshaped,
    substitute,
)
from graphsplit_passes.decode.norm import is_vector, normalized
from graphsplit_passes.decode.samples import (
    JOINS,
    REDUCTIONS,
    Samples,
    Upstream,
    has_any,
    possible_epsilons,
)
from graphsplit_passes.edit import NearMissError
from graphsplit_passes.kernels.launch import (
    ABSENT,
    Kernel,
    Tiles,
    as_triton_argument,
    device_function,
    has_kernels,
    tl,
)
from graphsplit_passes.kernels.tiles import at, pdl_wait, read_float, span, write
from graphsplit_passes.shapes import numel_of, shape_of

# The adapter for transformers defines this op, once it is imported.
_OP = "graphsplit::attention"
_OTHER_WORK = "what is done to each head is not an RMSNorm, RoPE, or the one and then the other."


class HeadWork(NamedTuple):
    """What is done to each head of the queries, or of the keys: an RMSNorm, and then RoPE."""

    gain: Any = None
    cos: Any = None
    sin: Any = None
    """[tokens, columns], with a column for each dim that is rotated, or for each pair of those."""
    offset: float = 0.0
    eps: float | None = None
    """None if there is no norm."""
    rotated: int = 0
    """How many of the first dims are rotated."""
    is_interleaved: bool = False
    """Whether a pair is two neighbours, and not a dim of each half."""


def fuse_rope(rewriting: Rewriting) -> None:
    for call in rewriting.calls_of(_OP):
        arguments: Any = call.args
        query, key, *others = arguments
        if key is None or not rewriting.at_most(rewriting.value(query).shape[0], MAX_TOKENS):
            continue
        try:
            found = [_work_before(rewriting, heads, call) for heads in (query, key)]
        except NearMissError as miss:
            rewriting.note_near_miss(call, miss.reason, miss.blocker)
            continue
        if all(work == HeadWork() for *_, work in found):
            continue
        rewriting.note_fusion(call)
        sources, tensors = [], list[Any]()
        for heads, (source, is_head_major, work) in zip((query, key), found, strict=True):
            if is_head_major:
                source = rewriting.insert("transpose", (source, -3, -2), {}, call)
            sources.append(reshaped(rewriting, source, shape_of(rewriting.value(heads)), call))
            tensors += work[:3]
        settings = json.dumps([work[3:] for *_, work in found])
        op = torch.ops.graphsplit.attention_with_rope.default
        fused = rewriting.insert(op, (*sources, *others, *tensors, settings), {}, call)
        substitute(rewriting, [call], [fused])


def _work_before(
    rewriting: Rewriting, heads: fx.Node, call: fx.Node
) -> tuple[fx.Node, bool, HeadWork]:
    """Return the earliest tensor from which a `HeadWork` makes `heads`, and that work.

    In between is whether that tensor has its heads before its tokens.
    """
    region, suspect = Upstream(rewriting, heads), None
    tokens, count, width = shape_of(like := rewriting.value(heads))
    for source in region.sources():
        calls, others = region.since(source)
        gains = [node for node in others if is_vector(rewriting, node, width)]
        tables = [node for node in others if node not in gains]
        rotates, has_norm = has_any(calls, JOINS), has_any(calls, REDUCTIONS)
        if rotates:
            suspect = next(node for node in calls if usual_name(node) in JOINS)
        columns = {_columns_of(rewriting.value(table), tokens) for table in tables}
        if (
            not (rotates or has_norm)
            or rewriting.value(source).dtype != like.dtype
            or len(gains) > has_norm
            or (len(tables), len(columns)) != (2 * rotates, rotates)
            or None in columns
        ):
            continue
        orders = {False, shape_of(rewriting.value(source))[-3:] == (count, tokens, width)}
        for eps in possible_epsilons(calls) if has_norm else [None]:
            agrees = region.comparison(source, eps)
            works = _possible_work(gains, tables, eps, next(iter(columns), 0) or 0, width)
            for work, is_head_major in itertools.product(works, orders):
                if agrees(functools.partial(_on_samples, work, source, is_head_major, like)):
                    check_reads(rewriting, calls, call)
                    return source, is_head_major, work
    if suspect is not None:
        raise NearMissError(_OTHER_WORK, suspect)
    return heads, False, HeadWork()


def _columns_of(table: Any, tokens: Any) -> int | None:
    """Return the width of a tensor that has one row for each token, or else None."""
    if not isinstance(table, Tensor) or table.dtype not in DTYPES:
        return None
    columns = sympy.sympify(numel_of(table)) / tokens
    return int(columns) if columns.is_Integer else None


def _possible_work(
    gains: Sequence[fx.Node], tables: Sequence[fx.Node], eps: float | None, columns: int, width: int
) -> Iterator[HeadWork]:
    counts = [count for count in {columns, 2 * columns} if count <= width and count % 2 == 0]
    for (cos, sin), rotated, is_interleaved, offset in itertools.product(
        [*itertools.permutations(tables)] if tables else [(None, None)],
        counts,
        (False, True),
        (0.0, 1.0),
    ):
        yield HeadWork(next(iter(gains), None), cos, sin, offset, eps, rotated, is_interleaved)


def _on_samples(
    work: HeadWork, source: fx.Node, is_head_major: bool, like: Tensor, given: Samples
) -> Tensor:
    x, (gain, cos, sin) = given[source], map(given.get, work[:3])
    heads = (x.transpose(-3, -2) if is_head_major else x).reshape(-1, *shape_of(like)[1:])
    return heads_reference(heads, work._replace(gain=gain, cos=cos, sin=sin))


def heads_reference(x: Tensor, work: HeadWork) -> Tensor:
    """Do the work on x, [tokens, heads, width], in float32, and round once."""
    y = x.float()
    if work.eps is not None:
        y = normalized(y, Norm(work.gain, None, work.offset, work.eps, centers=False))
    if work.rotated:
        dims, half = torch.arange(work.rotated, device=x.device), work.rotated // 2
        pairs, is_second = (
            (dims // 2, dims % 2 == 1) if work.is_interleaved else (dims % half, dims >= half)
        )
        distance = 1 if work.is_interleaved else half
        partners = torch.where(is_second, -1, 1) * distance + dims
        cos, sin = (table.reshape(len(x), 1, -1).float() for table in (work.cos, work.sin))
        if cos.shape[-1] == half:
            cos, sin = cos[..., pairs], sin[..., pairs]
        turned = y[..., dims] * cos + y[..., partners] * torch.where(is_second, sin, -sin)
        y = torch.cat([turned, y[..., work.rotated :]], -1)
    return y.to(x.dtype).contiguous()


@device_function
def _load_heads(
    heads: tl.tensor,
    step: tl.tensor,
    dims: tl.tensor,
    mask: tl.tensor,
    row: tl.tensor,
    work: tl.tuple,
) -> tl.tensor:
    """Load the `dims` of one row's `heads`, which are [heads, 1] addresses, and do the work.

    `work` has the fields of `HeadWork`, then the head's width and the tables' columns. A dim's
    partner is loaded a second time, since a tile cannot be shuffled.
    """
    ROTATED: tl.constexpr = work[5]
    is_dim, is_rotated = dims < work[7], dims < ROTATED
    x = read_float(heads + dims * step, mask)
    y = x if len(work[0]) == 1 else x * (read_float(at(work[0], 0, dims), is_dim) + work[3])
    if ROTATED > 0:
        DISTANCE: tl.constexpr = 1 if work[6] else ROTATED // 2
        is_second = dims // DISTANCE % 2 == 1
        partners = tl.where(is_second, dims - DISTANCE, dims + DISTANCE)
        other = read_float(heads + partners * step, mask & is_rotated)
        if len(work[0]) > 1:
            other *= read_float(at(work[0], 0, partners), is_rotated) + work[3]
        pairs = dims // 2 if work[6] else dims % DISTANCE
        columns = dims if work[8] == ROTATED else pairs
        cos = read_float(at(work[1], row, columns), is_rotated)
        sin = read_float(at(work[2], row, columns), is_rotated)
        y = tl.where(is_rotated, y * cos + other * tl.where(is_second, sin, -sin), y)
    if work[4] > 0:  # The norm's scale commutes with the rotation.
        y *= tl.rsqrt(tl.sum(x * x, 1)[:, None] / work[7] + work[4])
    return y.to(heads.dtype.element_ty)


@Kernel
def _norm_and_rope(query: tl.tuple, key: tl.tuple) -> None:
    """Do the work on one token's heads. Each argument is the heads, the result and the work."""
    pdl_wait()
    _store_heads(query[0], query[1], query[2], query[3])
    if key is not None:
        _store_heads(key[0], key[1], key[2], key[3])


@device_function
def _store_heads(x: tl.tuple, out: tl.tuple, work: tl.tuple, HEADS: tl.constexpr) -> None:
    row, head, dims = (
        tl.program_id(0),
        tl.program_id(1) + tl.zeros((1, 1), tl.int32),
        span(work[7])[None, :],
    )
    mask = (head < HEADS) & (dims < work[7])
    write(
        at(out, row, head, dims), _load_heads(at(x, row, head), x[3], dims, mask, row, work), mask
    )


class Prologue(NamedTuple):
    """The work on the queries and on the keys, as the adapter's `AttentionPrologue`."""

    query: HeadWork
    key: HeadWork
    tokens: int
    width: int

    def __call__(self, query: Tensor, key: Tensor | None) -> tuple[Tensor, Any]:
        if not has_kernels(query.device):
            return self.reference(query, key)
        with torch.cuda.device(query.device):
            return self.triton(query, key)

    def reference(self, query: Tensor, key: Tensor | None) -> tuple[Tensor, Any]:
        return heads_reference(query, self.query), key if key is None else heads_reference(
            key, self.key
        )

    def triton(self, query: Tensor, key: Tensor | None) -> tuple[Tensor, Any]:
        first, second = (
            None if x is None else (x, x.new_empty(x.shape), self._for_triton(work), x.shape[1])
            for x, work in ((query, self.query), (key, self.key))
        )
        assert first is not None
        _norm_and_rope.launch(query.shape[:2], Tiles(warps=1), first, second)
        return first[1], second and second[1]

    def for_kernel(self) -> tuple[Any, Any, Any]:
        extras = (as_triton_argument(self._for_triton(work)) for work in (self.query, self.key))
        return _load_heads, *extras  # type: ignore[return-value]

    def _for_triton(self, work: HeadWork) -> tuple[Any, ...]:
        gain = ABSENT if work.gain is None else work.gain.reshape(1, -1)
        tables = [ABSENT if x is None else x.reshape(self.tokens, -1) for x in work[1:3]]
        columns = 0 if work.cos is None else work.cos.numel() // self.tokens
        return gain, *tables, work.offset, work.eps or 0.0, *work[5:], self.width, columns


@graphsplit.allow_padding
@graphsplit.split_op("graphsplit::attention_with_rope")
def attention_with_rope(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    site: int,
    query_gain: Tensor | None,
    query_cos: Tensor | None,
    query_sin: Tensor | None,
    key_gain: Tensor | None,
    key_cos: Tensor | None,
    key_sin: Tensor | None,
    settings: str,
) -> Tensor:
    """Run `graphsplit::attention` after two `HeadWork`s, whose other fields are JSON `settings`."""
    for_queries, for_keys = json.loads(settings)
    prologue = Prologue(
        HeadWork(query_gain, query_cos, query_sin, *for_queries),
        HeadWork(key_gain, key_cos, key_sin, *for_keys),
        len(query),
        query.shape[2],
    )
    # The adapter needs transformers, which this package must not import for other models.
    adapter = importlib.import_module("graphsplit.transformers.ops")
    return adapter.attend(query, key, value, sinks, site, prologue)


@attention_with_rope.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return query.new_empty(*query.shape[:-1], value.shape[-1])
