"""Keys that are equal for two calls only if fake tensors would give equal results."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from graphsplit.base.arguments import Slot
from graphsplit.base.tensors import SYMBOLIC

_CONSTANTS = {bool, float, complex, str, type(None), type(...)}
_CONSTANTS |= {torch.dtype, torch.device, torch.layout, torch.memory_format}


class CannotDeferError(Exception):
    """With what stands in the way, unless that is the call itself."""


def call_key(function: Any, arguments: Any, new_inputs: Sequence[Tensor]) -> Hashable:
    layouts = [(key_of((*x.shape, *x.stride())), x.dtype) for x in new_inputs]
    return function, key_of(arguments), *layouts


def key_of(value: Any) -> Any:
    """Of arguments in which slots stand for the tensors."""
    kind = type(value)
    if kind is int:
        return value
    if kind is Slot:
        return kind, value.index
    if kind is tuple:
        return kind, *[item if type(item) is int else key_of(item) for item in value]
    if kind in _CONSTANTS:
        return kind, repr(value)  # 1, 1.0 and True are equal, as are 0.0 and -0.0.
    if isinstance(value, SYMBOLIC):
        return kind, value.node.expr
    if isinstance(value, tuple | list):
        return kind, *map(key_of, value)
    if kind is dict:
        return kind, *map(key_of, value.items())
    if kind is slice:
        return kind, key_of((value.start, value.stop, value.step))
    raise CannotDeferError
