"""What a run has touched: the memory that it used, made and wrote to, and its custom ops."""

import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphsplit import _torch
from graphsplit.analysis.intercept import Interceptor
from graphsplit.guards.flatten import CONSTANTS
from graphsplit.utils.source import calling_line
from graphsplit.utils.targets import written_by
from graphsplit.utils.tensors import is_ordinary, storage_address


class AccessPattern(NamedTuple):
    """What a body has touched, besides memory that it made."""

    written: tuple[int, ...]
    """By position among the tensors that it was given."""
    escaped: tuple[int, ...]
    others: tuple[frozenset[int], ...]
    """The addresses of whatever else it used, wrote to and exposed."""


@dataclass
class StorageAccesses:
    """Storages go by their addresses."""

    writes: list[int] = field(default_factory=list)
    """In order."""
    escaped: set[int] = field(default_factory=set)
    """Given to code that could write to them unseen."""
    own: set[int] = field(default_factory=set)
    """The call's inputs, and what it has made."""
    outside: dict[int, "weakref.ref[torch.UntypedStorage]"] = field(default_factory=dict)
    """All others that it has used, such as globals."""
    custom_ops: dict[str, str | None] = field(default_factory=dict)
    """The names of those that it has called, each with a line that does."""
    made: "weakref.WeakSet[torch.UntypedStorage] | None" = None
    """If wanted: what is still alive of the memory that it has made."""
    on_use: Callable[[Iterable[Tensor]], None] | None = None

    def note_op(self, op: _torch.OpOverload, args: Any, kwargs: Any) -> None:
        self.writes += map(storage_address, written_by(op, args, kwargs))
        if op.name() not in self.custom_ops:
            self.custom_ops[op.name()] = calling_line()

    def note_used(self, tensors: Sequence[Tensor]) -> set[int]:
        if self.on_use is not None:
            self.on_use(tensors)
        used = set()
        for tensor in filter(storage_address, tensors):
            storage = tensor.untyped_storage()
            used.add(address := storage.data_ptr())
            if address not in self.own and address not in self.outside:
                self.outside[address] = weakref.ref(storage)
        return used

    def add(self, inner: "StorageAccesses") -> None:
        """Of a part of the run, to which all but what it made was outside."""
        self.writes += inner.writes
        self.escaped |= inner.escaped
        for address, storage in inner.outside.items():
            if address not in self.own:
                self.outside.setdefault(address, storage)
        self.own |= inner.own

    def footprint(self, given: list[int]) -> AccessPattern:
        """Of the call of a body that was `given` tensors in these storages."""
        writes, theirs = set(self.writes), self.own.union(given)
        return AccessPattern(
            tuple(i for i, address in enumerate(given) if address in writes),
            tuple(i for i, address in enumerate(given) if address in self.escaped),
            tuple(frozenset(each) - theirs for each in (self.outside, writes, self.escaped)),
        )


class WriteTracker(Interceptor):
    """For `seeing_ops`, in code that is not on its way into a graph."""

    def __init__(self, accesses: StorageAccesses) -> None:
        self._writes = accesses.writes

    def on_op(self, op: Any, args: Any, kwargs: Any) -> Any:
        if isinstance(op, _torch.OpOverload):
            self._writes += map(storage_address, filter(is_ordinary, written_by(op, args, kwargs)))
        return op(*args, **kwargs)


@dataclass
class RepeatedCalls:
    """Of one run."""

    steady: set[Hashable]
    """Shared by the runs of one model that differ only in their sizes."""
    _first: dict[Hashable, AccessPattern | None] = field(default_factory=dict)
    _is_steady: dict[Hashable, bool] = field(default_factory=dict)

    def known(self, op: Hashable, signature: Hashable) -> AccessPattern | None:
        """None if the call must be watched."""
        return self._first.get((op, signature)) if op in self.steady else None

    def note(self, op: Hashable, signature: Hashable, footprint: AccessPattern | None) -> None:
        """With None for a call that no other can be taken to be like."""
        first = self._first.setdefault((op, signature), footprint)
        is_alike = footprint is not None and footprint == first
        self._is_steady[op] = is_alike and self._is_steady.get(op, True)
        if not is_alike:
            self.steady.discard(op)

    @property
    def are_steady(self) -> bool:
        """All ops of the run so far."""
        return all(self._is_steady.values())

    def finish(self) -> None:
        """For a run that has met no hazard."""
        self.steady.update(op for op, is_steady in self._is_steady.items() if is_steady)


def signature_of(args: Sequence[Any], kwargs: dict[str, Any]) -> Hashable | None:
    """Equal for calls that differ only in where their tensors are. None if that is not known."""
    parts: list[Any] = [*kwargs]
    for value in (*args, *kwargs.values()):
        kind = type(value)
        if kind in CONSTANTS:
            parts += kind, value
        elif isinstance(value, Tensor) and is_ordinary(value):
            parts += value.dtype, value.device, value.shape, value.stride(), value.requires_grad
        elif kind is float:
            parts += kind, repr(value)
        elif kind in (list, tuple) and (items := signature_of(value, {})) is not None:
            parts += kind, items
        else:
            return None
    return tuple(parts)
