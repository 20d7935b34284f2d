"""What a graph would freeze of a Python value: its structure and scalars, and its tensors."""

from collections.abc import Hashable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from graphsplit import _torch
from graphsplit.base.holders import CONSTANTS, holders_of, items_of
from graphsplit.base.nesting import is_container
from graphsplit.base.tensors import is_ordinary


class ModuleContents(Protocol):
    key: Any
    is_ordinary: bool
    accelerator: torch.device | None


class KnownModules(Protocol):
    def current(self, module: nn.Module) -> tuple[ModuleContents, list[Tensor]]:
        """What a walk of the module would find now, and its tensors."""


class Contents:
    def __init__(self, value: Any, snapshots: KnownModules | None = None) -> None:
        """With `snapshots`, a module is not walked again while its snapshot there still holds."""
        self.tensors: list[Tensor] = []
        self.pinned: set[int] = set()
        """The positions in `tensors` of those that are in an object, or marked as static."""
        self.weights: list[Tensor] = []
        """The tensors of the modules that have a snapshot. Their layouts are in the key."""
        self.objects: list[Any] = []
        self.is_ordinary = True
        self.accelerator: torch.device | None = None
        """The device of the first tensor that is not on the CPU."""
        self._snapshots = snapshots
        self._seen: dict[int, int] = {}
        self._key: list[Any] = []
        self._visit(value, False, "")
        self.key: Hashable = tuple(self._key)

    @property
    def loose(self) -> list[int]:
        return [index for index in range(len(self.tensors)) if index not in self.pinned]

    @property
    def bound(self) -> list[int]:
        """The positions in `tensors + weights` of those that are never copied."""
        count = len(self.tensors)
        return [*self.pinned, *range(count, count + len(self.weights))]

    def _visit(self, value: Any, in_object: bool, path: str) -> None:
        kind, key = type(value), self._key
        if kind in CONSTANTS:
            key += (kind, value)
        elif kind is tuple and CONSTANTS.issuperset(kinds := (*map(type, value),)):
            key += (kinds, value)  # It cannot change, so a snapshot need not check its items.
        elif isinstance(value, Tensor):
            position = self._seen.setdefault(id(value), len(self.tensors))
            if position == len(self.tensors):
                self.tensors.append(value)
                self.is_ordinary &= is_ordinary(value)
                self.accelerator = self.accelerator or accelerator_of([value])
            if in_object or _torch.is_marked_static(value):
                self.pinned.add(position)
            key += (Tensor, position)
        elif id(value) in self._seen:
            key += (id, self._seen[id(value)])
        elif self._snapshots is not None and isinstance(value, nn.Module):
            snapshot, weights = self._snapshots.current(value)
            self._seen[id(value)] = len(self._seen)
            self.weights += weights
            self.is_ordinary &= snapshot.is_ordinary
            self.accelerator = self.accelerator or snapshot.accelerator
            key.append(snapshot.key)
        elif (holders := holders_of(value)) is None:
            key += (kind, as_key(value))
        else:
            if not isinstance(value, tuple):
                self._seen[id(value)] = len(self._seen)
            if not is_container(value):
                self.objects.append(value)
                in_object = True
            key.append(kind)
            for holder in holders:
                self._visit_holder(value, holder, in_object, path)

    def _visit_holder(self, owner: Any, holder: Any, in_object: bool, path: str) -> None:
        self._key.append(len(holder))
        for name, item in items_of(owner, holder):
            self._key.append(name)
            self._visit(item, in_object, path)


def accelerator_of(tensors: Sequence[Tensor]) -> torch.device | None:
    return next((tensor.device for tensor in tensors if not tensor.is_cpu), None)


def as_key(value: Any) -> Hashable:
    if isinstance(value, float | complex):
        return repr(value)  # NaN equals itself here, and -0.0 differs from 0.0.
    if isinstance(value, Hashable):
        return value
    if isinstance(value, set):
        return frozenset(value)
    if hasattr(value, "tobytes"):
        return getattr(value, "shape", None), getattr(value, "dtype", None), value.tobytes()
    return repr(value)
