"""Random numbers that are drawn on another device, as LayerDrop's are even in eval mode.

A replay draws none, which is harmless only if none is given to any call or outlives the model's.
"""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from graphsplit import _torch
from graphsplit.base.nesting import tensors_in
from graphsplit.base.source import calling_line
from graphsplit.base.targets import is_random
from graphsplit.base.tensors import is_ordinary
from graphsplit.errors import Reason


class Draws:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._alive = weakref.WeakKeyDictionary[torch.UntypedStorage, Reason]()

    def is_one(self, op: Any, args: Any, kwargs: Any) -> bool:
        target = kwargs.get("device")
        return (
            target is not None
            and torch.device(target).type != self._device.type
            and isinstance(op, _torch.OpOverload)
            and is_random(op)
            and kwargs.get("generator") is None
            and not tensors_in((args, kwargs))
        )

    def add(self, result: Any) -> None:
        for tensor in tensors_in(result):
            self._alive[tensor.untyped_storage()] = Reason(
                f"it draws random numbers on {tensor.device}, which a replay would not do.",
                f"draw them on {self._device}.",
                calling_line(),
            )

    def kept(self) -> Reason | None:
        return next(self._alive.values(), None)

    def among(self, tensors: Iterable[Tensor]) -> Reason | None:
        storages = (tensor.untyped_storage() for tensor in tensors if is_ordinary(tensor))
        return next(filter(None, map(self._alive.get, storages)), None)
