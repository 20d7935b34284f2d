"""Inspect, copy and view the memory of tensors."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from graphsplit import _torch
from graphsplit.utils.nesting import tensors_in

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_ORDINARY = (Tensor, torch.nn.Parameter)
_replicate_edges = torch.ops.aten.replication_pad2d.out


def is_ordinary(tensor: Tensor) -> bool:
    """Whether the tensor's address, sizes and strides describe it fully."""
    return is_dense(tensor) and not (tensor.is_conj() or tensor.is_neg())


def is_dense(tensor: Tensor) -> bool:
    """Whether the tensor is ordinary apart from a conjugate or negative bit, which copies keep."""
    is_strided = type(tensor) in _ORDINARY and tensor.layout is torch.strided
    return is_strided and not (tensor.is_nested or tensor.is_quantized)


def layout_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad


def storage_ids(value: Any) -> set[int]:
    return {_torch.storage_id(tensor) for tensor in tensors_in(value)}


def storage_address(tensor: Tensor) -> int:
    """Return the storage's address, or 0 for a tensor without one, such as a sparse tensor."""
    try:
        return tensor.untyped_storage().data_ptr()
    except (NotImplementedError, RuntimeError):
        return 0


def may_overlap(first: Tensor, second: Tensor) -> bool:
    """Whether the address ranges meet. Interleaved views count, though they share no element."""
    if storage_address(first) != storage_address(second) or not first.numel() * second.numel():
        return False
    return first.data_ptr() < _end_address(second) and second.data_ptr() < _end_address(first)


def overlaps_itself(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether two elements may have one address, other than by being expanded."""
    span = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if stride and size > 1:
            if stride < span:
                return True
            span += stride * (size - 1)
    return False


def _end_address(tensor: Tensor) -> int:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.element_size()


def _contiguous_strides(shape: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def padded_layout(
    tensor: Tensor, axes: Mapping[int, int], counts: Sequence[Any]
) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Return contiguous sizes and strides like `tensor`'s, with `counts[axes[dim]]` in each dim."""
    shape = list(tensor.shape)
    for dim, axis in axes.items():
        shape[dim] = counts[axis]
    return tuple(shape), _contiguous_strides(shape)


def hint_of(size: Any) -> Any:
    """Return the value that a size has in the call that is being traced, without a guard."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def memory_order(tensor: Tensor) -> tuple[int, ...]:
    """Return the tensor's dims, from the outermost in memory to the innermost."""
    strides = [*map(hint_of, tensor.stride())]
    return tuple(sorted(range(tensor.dim()), key=lambda dim: -strides[dim] or -math.inf))


def strides_like(tensor: Tensor, shape: Sequence[int]) -> tuple[int, ...]:
    """Return dense strides for `shape`, with the dims in the memory order of `tensor`."""
    order = memory_order(tensor)
    strides = _contiguous_strides([shape[dim] for dim in order])
    return tuple(strides[order.index(dim)] for dim in range(tensor.dim()))


def empty_strided_like(tensor: Tensor, strides: tuple[int, ...] | None = None) -> Tensor:
    strides = tensor.stride() if strides is None else strides
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device)


def copy_into(target: Tensor, source: Tensor) -> Tensor:
    """Do `target.copy_(source)`, in a way that works for an expanded target too."""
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
    if not source.numel():
        return target.zero_()
    if source.dtype is torch.long and source.dim() == 2 and target.is_contiguous():
        # A batch of token ids takes one launch this way, whichever of its dims grow.
        (rows, columns), (all_rows, all_columns) = source.shape, target.shape
        padding = 0, all_columns - columns, 0, all_rows - rows
        _replicate_edges(source.unsqueeze(0), padding, out=target.unsqueeze(0))
        return target
    *others, last = (dim for dim, size in enumerate(source.shape) if size != target.shape[dim])
    for dim in others:
        source = source.index_select(
            dim, _clamped_indices(source.shape[dim], target.shape[dim], source.device)
        )
    indices = _clamped_indices(source.shape[last], target.shape[last], source.device)
    if 0 in target.stride():
        return copy_into(target, source.index_select(last, indices))
    return torch.index_select(source, last, indices, out=target)


@functools.lru_cache(maxsize=1024)
def _clamped_indices(count: int, size: int, device: torch.device) -> Tensor:
    return torch.arange(size, dtype=torch.int32, device=device).clamp_(max=count - 1)


def have_same_bits(first: Tensor, second: Tensor) -> bool:
    return torch.equal(*(t.contiguous()[..., None].view(torch.uint8) for t in (first, second)))


def clone_strided(tensor: Tensor) -> Tensor:
    """Return a copy with the same strides and conjugate and negative bits, unlike `clone`."""
    copy = tensor.clone()
    if copy.stride() == tensor.stride() and not (tensor.is_conj() or tensor.is_neg()):
        return copy
    return copy_into(_torch.with_bits_of(empty_strided_like(tensor), tensor), tensor)


def unowned_view(tensor: Tensor, *, inference: bool) -> Tensor:
    """Return a tensor at the same address that does not keep the memory allocated."""
    with torch.inference_mode(inference):
        return view_of_storage(_torch.unowned_storage(tensor.untyped_storage()), tensor)


def view_of_storage(storage: torch.UntypedStorage, like: Tensor) -> Tensor:
    """Return a tensor in `storage` with the offset, layout, bits and attributes of `like`."""
    view = torch.empty(0, dtype=like.dtype, device=like.device)
    view.set_(storage, like.storage_offset(), like.shape, like.stride())
    vars(view).update(vars(like))
    return _torch.with_bits_of(view, like)
