"""Small facts about, and operations on, tensor memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from graphsplit import _torch


def leaves(value: Any) -> list[Any]:
    """The values inside nested tuples, lists, dicts and slices, in order."""
    if isinstance(value, (tuple, list)):
        return [leaf for item in value for leaf in leaves(item)]
    if isinstance(value, dict):
        return leaves(list(value.values()))
    if isinstance(value, slice):
        return leaves((value.start, value.stop, value.step))
    return [value]


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Like `fx.node.map_aggregate`, but lists stay mutable and a `torch.Size` stays one."""
    if isinstance(value, torch.Size):
        return value
    if isinstance(value, tuple):
        items = [map_leaves(function, item) for item in value]
        if hasattr(value, "n_fields"):  # What `topk` and its like return.
            return type(value)(items)
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if isinstance(value, list):
        return [map_leaves(function, item) for item in value]
    if isinstance(value, dict):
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
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]


def storage_ids(value: Any) -> set[int]:
    return {_torch.storage_id(tensor) for tensor in tensors_in(value)}


def storage_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def may_overlap(first: Tensor, second: Tensor) -> bool:
    """Whether the address ranges meet. Interleaved views count, though they share no element."""
    if storage_address(first) != storage_address(second) or not first.numel() * second.numel():
        return False
    return first.data_ptr() < _end(second) and second.data_ptr() < _end(first)


def _end(tensor: Tensor) -> int:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.element_size()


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


def clone_strided(tensor: Tensor) -> Tensor:
    """A copy with the very same strides. `clone` alone closes gaps."""
    copy = tensor.clone()
    if copy.stride() == tensor.stride():
        return copy
    return copy_into(empty_strided_like(tensor), tensor)


def unowned_view(tensor: Tensor) -> Tensor:
    """A tensor at the same address that does not keep the memory allocated."""
    with torch.inference_mode(False):
        view = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        storage = _torch.unowned_storage(tensor.untyped_storage())
        view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    vars(view).update(vars(tensor))
    return view
