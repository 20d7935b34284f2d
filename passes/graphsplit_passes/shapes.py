"""Read the shapes and strides of fake tensors as expressions, without adding a guard."""

import math
from typing import Any

import torch
from torch import Tensor, fx


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    fx.node.map_aggregate(value, found.append)
    return found


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]


def size_of(size: Any) -> Any:
    """Return a size as a plain number or a sympy expression."""
    if not isinstance(size, torch.SymInt | torch.SymFloat):
        return size
    return int(size.node.expr) if size.node.expr.is_Integer else size.node.expr


def shape_of(tensor: Tensor) -> tuple[Any, ...]:
    return tuple(map(size_of, tensor.shape))


def numel_of(tensor: Tensor) -> Any:
    return math.prod(shape_of(tensor))


def strides_of(tensor: Tensor) -> list[Any]:
    """Return the strides of the dims whose size is not 1."""
    pairs = zip(shape_of(tensor), tensor.stride(), strict=True)
    return [size_of(stride) for size, stride in pairs if size != 1]


def is_dense(tensor: Tensor) -> bool:
    sizes = [size for size in shape_of(tensor) if size != 1]
    return strides_of(tensor) == [math.prod(sizes[dim + 1 :]) for dim in range(len(sizes))]


def describe(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{[*shape_of(tensor)]}"
