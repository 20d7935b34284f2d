"""Record the storages that a run reads, allocates and writes to, and the custom ops it calls."""

import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphsplit import _torch
from graphsplit.analysis.capturability import kind_of
from graphsplit.analysis.intercept import Interceptor
from graphsplit.guards.flatten import CONSTANTS
from graphsplit.utils.source import calling_line
from graphsplit.utils.targets import written_by
from graphsplit.utils.tensors import is_ordinary, storage_address


class AccessPattern(NamedTuple):
    """The storages that one call of an op body has accessed, other than those it allocated."""

    written: tuple[int, ...]
    """The positions of the tensor arguments that it wrote to."""
    escaped: tuple[int, ...]
    """The positions of the tensor arguments whose pointer escaped."""
    others: tuple[frozenset[int], ...]
    """The addresses of all other storages, in three sets: used, written to, and escaped."""


@dataclass
class StorageAccesses:
    """The storages that a run has accessed. Each is identified by its address."""

    writes: list[int] = field(default_factory=list)
    """The storage of each write, in program order."""
    escaped: set[int] = field(default_factory=set)
    """Storages whose pointer escaped, so raw kernels may mutate them."""
    own: set[int] = field(default_factory=set)
    """The storages of the call's inputs, and those that the run has allocated."""
    outside: dict[int, "weakref.ref[torch.UntypedStorage]"] = field(default_factory=dict)
    """All other storages that the run has used, such as those of globals."""
    custom_ops: dict[str, str | None] = field(default_factory=dict)
    """The name of each custom op that the run has called, with a line that calls it."""
    allocated: "weakref.WeakSet[torch.UntypedStorage] | None" = None
    """The storages that the run has allocated and that are still alive. None turns this off."""
    on_use: Callable[[Iterable[Tensor]], None] | None = None
    """A callback that gets the tensors of each `note_used`."""

    def note_op(self, op: _torch.OpOverload, args: Any, kwargs: Any) -> None:
        """Note a call of a custom op, and the writes that its schema declares."""
        self.writes += map(storage_address, written_by(op, args, kwargs))
        if op.name() not in self.custom_ops:
            self.custom_ops[op.name()] = calling_line()

    def note_used(self, tensors: Sequence[Tensor]) -> set[int]:
        """Note that the run uses `tensors`, and return the addresses of their storages."""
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
        """Merge in a part of the run, which took all that it did not allocate for outside."""
        self.writes += inner.writes
        self.escaped |= inner.escaped
        for address, storage in inner.outside.items():
            if address not in self.own:
                self.outside.setdefault(address, storage)
        self.own |= inner.own

    def pattern_for(self, given: list[int]) -> AccessPattern:
        """Return the pattern of one call of a body, whose arguments are in the `given` storages."""
        writes, excluded = set(self.writes), self.own.union(given)
        return AccessPattern(
            tuple(i for i, address in enumerate(given) if address in writes),
            tuple(i for i, address in enumerate(given) if address in self.escaped),
            tuple(frozenset(each) - excluded for each in (self.outside, writes, self.escaped)),
        )


class WriteTracker(Interceptor):
    """Notes the writes of code that runs between graphs."""

    def __init__(self, accesses: StorageAccesses) -> None:
        self._writes = accesses.writes
        self.launches = 0
        self.escaped: set[int] = set()
        """The storages whose pointer the code has taken. Only `intercept_all` sees that."""

    def on_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        if function is Tensor.data_ptr and not isinstance(args[0], torch.nn.Parameter):
            self.escaped.add(storage_address(args[0]))
        return function(*args, **kwargs)

    def on_op(self, op: Any, args: Any, kwargs: Any) -> Any:
        if isinstance(op, _torch.OpOverload):
            with _torch.without_function_modes():
                written = filter(is_ordinary, written_by(op, args, kwargs))
                self._writes += map(storage_address, written)
            self.launches += kind_of(op).launches
        return op(*args, **kwargs)


@dataclass
class RepeatedCalls:
    """Spares one run the tracking of an op's body in layer after layer.

    An op is *steady* if its calls with equal layouts and scalars have the same `AccessPattern`.
    Every call is tracked until a whole run has shown that. From then on, a run tracks the first
    call of each such group, and assumes that the others access what that one did.
    """

    steady: set[Hashable]
    """The steady ops. The runs of one model that differ only in their sizes share this set."""
    _first_patterns: dict[Hashable, AccessPattern | None] = field(default_factory=dict)
    _is_steady: dict[Hashable, bool] = field(default_factory=dict)

    def known(self, op: Hashable, signature: Hashable) -> AccessPattern | None:
        """Return the pattern to assume for a call, or None if the call must be tracked."""
        return self._first_patterns.get((op, signature)) if op in self.steady else None

    def note(self, op: Hashable, signature: Hashable, pattern: AccessPattern | None) -> None:
        """Note a tracked call. Its `pattern` is None if no other call may be assumed to match."""
        first = self._first_patterns.setdefault((op, signature), pattern)
        matches = pattern is not None and pattern == first
        self._is_steady[op] = matches and self._is_steady.get(op, True)
        if not matches:
            self.steady.discard(op)

    @property
    def are_steady(self) -> bool:
        """Whether every op of the run has been steady so far."""
        return all(self._is_steady.values())

    def finish(self) -> None:
        """Pass on the steady ops to later runs. Call this only if the run has met no hazard."""
        self.steady.update(op for op, is_steady in self._is_steady.items() if is_steady)


def signature_of(args: Sequence[Any], kwargs: dict[str, Any]) -> Hashable | None:
    """Return a key that is equal for calls which differ only in their tensors' addresses.

    Return None if an argument is of a type that cannot be compared.
    """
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
