"""Small facts about, and operations on, tensor memory."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.immutable_collections import immutable_dict, immutable_list

from graphsplit import _torch

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_ORDINARY = (Tensor, torch.nn.Parameter)
_COMMON_LEAVES = frozenset({*_ORDINARY, int, float, bool, type(None)})
# Other subclasses have state and behaviour of their own, so they are leaves.
_LISTS, _DICTS = (list, immutable_list), (dict, immutable_dict)


def is_container(value: Any) -> bool:
    return isinstance(value, tuple) or type(value) in _LISTS or type(value) in _DICTS


def tuple_like(kind: Any, items: list[Any]) -> Any:
    if hasattr(kind, "n_fields"):  # What `topk` and its like return.
        return kind(items)
    return kind(*items) if hasattr(kind, "_fields") else tuple(items)


def leaves(value: Any) -> list[Any]:
    """The values inside nested tuples, lists, dicts and slices, in order."""
    found: list[Any] = []
    _add_leaves((value,), found)
    return found


def _add_leaves(values: Iterable[Any], found: list[Any]) -> None:
    for value in values:
        if type(value) in _COMMON_LEAVES:
            found.append(value)
        elif isinstance(value, tuple) or type(value) in _LISTS:
            _add_leaves(value, found)
        elif type(value) in _DICTS:
            _add_leaves(value.values(), found)
        elif type(value) is slice:
            _add_leaves((value.start, value.stop, value.step), found)
        else:
            found.append(value)


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Like `fx.node.map_aggregate`, but lists stay mutable and a `torch.Size` is one leaf."""
    if type(value) in _COMMON_LEAVES or isinstance(value, torch.Size):
        return function(value)
    if type(value) is tuple:
        return tuple([map_leaves(function, item) for item in value])
    if isinstance(value, tuple):
        return tuple_like(type(value), [map_leaves(function, item) for item in value])
    if type(value) in _LISTS:
        return [map_leaves(function, item) for item in value]
    if type(value) in _DICTS:
        return {key: map_leaves(function, item) for key, item in value.items()}
    if isinstance(value, slice):
        return slice(*map_leaves(function, (value.start, value.stop, value.step)))
    return function(value)


def outline(value: Any) -> Any:
    """Equal before and after a call only if the call changed no list or dict in `value`."""
    if isinstance(value, dict):
        return [(key, outline(item)) for key, item in value.items()]
    return [*map(outline, value)] if isinstance(value, list | tuple) else id(value)


def tensors_in(value: Any) -> list[Tensor]:
    if type(value) is Tensor:
        return [value]
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]


def is_ordinary(tensor: Tensor) -> bool:
    """Whether its address, sizes and strides say all there is to say about it."""
    return (
        type(tensor) in _ORDINARY
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
    )


def layout_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad


def storage_ids(value: Any) -> set[int]:
    return {_torch.storage_id(tensor) for tensor in tensors_in(value)}


def storage_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def may_overlap(first: Tensor, second: Tensor) -> bool:
    """Whether the address ranges meet. Interleaved views count, though they share no element."""
    if storage_address(first) != storage_address(second) or not first.numel() * second.numel():
        return False
    return first.data_ptr() < _end(second) and second.data_ptr() < _end(first)


def overlaps_itself(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether two elements may have one address, other than by being expanded."""
    span = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if stride and size > 1:
            if stride < span:
                return True
            span += stride * (size - 1)
    return False


def _end(tensor: Tensor) -> int:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.element_size()


def _contiguous_strides(shape: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def padded_layout(tensor: Tensor, dim: int, size: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The sizes and strides of a contiguous tensor like `tensor`, with `size` rows in `dim`."""
    shape = list(tensor.shape)
    shape[dim] = size
    return tuple(shape), _contiguous_strides(shape)


def strides_like(tensor: Tensor, shape: Sequence[int]) -> tuple[int, ...]:
    """Dense strides for `shape`, with the dims in the order that `tensor` has them in memory."""
    order = sorted(range(tensor.dim()), key=lambda dim: -tensor.stride()[dim] or -math.inf)
    strides = _contiguous_strides([shape[dim] for dim in order])
    return tuple(strides[order.index(dim)] for dim in range(tensor.dim()))


def empty_strided_like(tensor: Tensor, strides: tuple[int, ...] | None = None) -> Tensor:
    strides = tensor.stride() if strides is None else strides
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device)


def copy_into(target: Tensor, source: Tensor) -> Tensor:
    """`target.copy_(source)`, for expanded targets too."""
    if 0 in target.stride() and target.numel():
        first = tuple(slice(None) if stride else slice(1) for stride in target.stride())
        target[first].copy_(source[first])
        return target
    return target.copy_(source)


def copy_padded(target: Tensor, source: Tensor) -> Tensor:
    """Fill a larger `target` with `source`, and then with its last row.

    Stale or zero rows could be out of range as indices. A real row never is.
    """
    if target.shape == source.shape:
        return copy_into(target, source)
    *others, last = (dim for dim, size in enumerate(source.shape) if size != target.shape[dim])
    for dim in others:
        source = source.index_select(
            dim, _clamped(source.shape[dim], target.shape[dim], source.device)
        )
    rows = _clamped(source.shape[last], target.shape[last], source.device)
    if 0 in target.stride():
        return copy_into(target, source.index_select(last, rows))
    return torch.index_select(source, last, rows, out=target)


@functools.lru_cache(maxsize=1024)
def _clamped(count: int, size: int, device: torch.device) -> Tensor:
    return torch.arange(size, dtype=torch.int32, device=device).clamp_(max=count - 1)


def have_same_bits(first: Tensor, second: Tensor) -> bool:
    return torch.equal(*(t.contiguous()[..., None].view(torch.uint8) for t in (first, second)))


def clone_strided(tensor: Tensor) -> Tensor:
    """A copy with the very same strides. `clone` alone closes gaps."""
    copy = tensor.clone()
    if copy.stride() == tensor.stride():
        return copy
    return copy_into(empty_strided_like(tensor), tensor)


def unowned_view(tensor: Tensor, *, inference: bool) -> Tensor:
    """A tensor at the same address that does not keep the memory allocated."""
    with torch.inference_mode(inference):
        view = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        storage = _torch.unowned_storage(tensor.untyped_storage())
        view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    vars(view).update(vars(tensor))
    return view
