"""Rewrite the attention over a growing cache, which runs between graphs, to cost the host less.

It avoids cuDNN, which plans anew for each length. For a single query it also repeats no keys for
grouped heads, and all layers share one conversion of the mask.
"""

from collections.abc import Collection
from typing import Any

import sympy
import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from graphsplit import _torch
from graphsplit.analysis.effects import Effects
from graphsplit.compiled.partition.normalize import add_before
from graphsplit.utils.nodes import name_of, symbols_in, value_of
from graphsplit.utils.tensors import storage_ids

_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


def decode_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float | None
) -> Tensor:
    """Attend with one query a head. The heads of a group become the queries of its one KV head."""
    batch, heads, _, width = query.shape
    grouped = query.reshape(batch, key.shape[1], -1, width)
    mixed = _torch.attention_without_cudnn(grouped, key, value, bias, scale=scale)
    return mixed.reshape(batch, heads, 1, -1)


def simplify_attention(
    graph: fx.Graph,
    kernels: Collection[fx.Node],
    effects: dict[fx.Node, Effects],
    changing: set[sympy.Symbol],
) -> None:
    """Rewrite each attention among the `kernels` whose keys have a `changing` size."""
    biases: dict[tuple[fx.Node, torch.dtype], fx.Node] = {}
    written = set().union(*(effect.writes for effect in effects.values()))
    for node in kernels:
        if node.target is not F.scaled_dot_product_attention:
            continue
        given: dict[str, Any] = dict(zip(_PARAMETERS, node.args, strict=False)) | node.kwargs
        query, key, value, mask = map(given.get, _PARAMETERS[:4])
        if not symbols_in(value_of(given["key"])) & changing:
            continue
        node.target = _torch.attention_without_cudnn
        if not _is_decode_step(given) or (mask and storage_ids(value_of(mask)) & written):
            continue
        sources = [_before_repeat(given[name], node, effects) for name in ("key", "value")]
        if _are_equal(*(value_of(source).shape[1] for source in sources)):
            key, value = sources
        dtype = value_of(given["query"]).dtype
        if mask is not None and (mask, dtype) not in biases:
            with _torch.fake_execution(value_of(mask).fake_mode):
                bias = torch.empty_like(value_of(mask), dtype=dtype)
            biases[mask, dtype] = add_before(node, node, _torch.attention_bias, (mask, dtype), bias)
            effects[biases[mask, dtype]] = Effects(launches=True)
        node.target, node.kwargs = decode_attention, {}
        node.args = query, key, value, mask and biases[mask, dtype], given.get("scale")


def _is_decode_step(given: dict[str, Any]) -> bool:
    """Whether the call has one query a head, and treats all heads alike."""
    query, key, value = (value_of(given[name]) for name in _PARAMETERS[:3])
    if any(x.dim() != 4 for x in (query, key, value)) or any(map(given.get, _PARAMETERS[4:])):
        return False
    pairs = [(query.shape[2], 1), (key.shape[1], value.shape[1])]
    pairs += [(query.shape[0], key.shape[0]), (query.shape[0], value.shape[0])]
    pairs += [] if given.get("enable_gqa") else [(query.shape[1], key.shape[1])]
    if (mask := given.get("attn_mask")) is not None:
        *outer, keys = value_of(mask).shape or [1]
        pairs += [(keys, key.shape[2]), *((size, 1) for size in outer[-2:])]
        if value_of(mask).dtype not in (torch.bool, query.dtype):
            return False
    return all(_are_equal(*pair) for pair in pairs)


def _before_repeat(heads: fx.Node, user: fx.Node, effects: dict[fx.Node, Effects]) -> fx.Node:
    """Return the tensor whose heads `heads` repeats, each in a row, or else `heads` itself."""
    source: Any = heads.args[0] if heads.args else None
    if name_of(heads) == "repeat_interleave":
        repeats, dim = (*heads.args[1:], *map(heads.kwargs.get, ("dim", "dim")), None)[:2]
        is_repeat = type(repeats) is int and dim in (1, -3)
    elif is_repeat := name_of(heads) in ("reshape", "flatten") and value_of(source).dim() == 5:
        expanded = value_of(source)
        while value_of(source).dim() == 5 and source.args and not effects[source].launches:
            if not isinstance(source := source.args[0], fx.Node) or not _is_tensor(source):
                return heads
        is_repeat = _is_expanded(value_of(source), expanded, value_of(heads))
    between = heads
    while is_repeat and between is not user:  # The repeat is a copy, which no later write reaches.
        between = between.next
        is_repeat = not effects[between].writes
    return source if is_repeat else heads


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(value_of(node), Tensor)


def _is_expanded(source: Tensor, expanded: Tensor, merged: Tensor) -> bool:
    """Whether `expanded` is `source` with a dim after its heads, which `merged` joins to them."""
    if source.dim() != 4 or storage_ids(source) != storage_ids(expanded):
        return False
    batch, heads, length, width = source.shape
    groups, strides = expanded.shape[2], expanded.stride()
    pairs = [
        *zip(expanded.shape, (batch, heads, groups, length, width), strict=True),
        *zip(merged.shape, (batch, heads * groups, length, width), strict=True),
        (strides[2], 0),
        (source.storage_offset(), expanded.storage_offset()),
    ]
    layout = zip(source.shape, source.stride(), (*strides[:2], *strides[3:]), strict=True)
    pairs += [(first, second) for size, first, second in layout if not _are_equal(size, 1)]
    return all(_are_equal(*pair) for pair in pairs)


def _are_equal(first: Any, second: Any) -> bool:
    return statically_known_true(first == second)
