"""A bounded cache of tapes, each for one shape and one set of bound tensors."""

import itertools
import weakref
from collections import OrderedDict
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import Tensor, UntypedStorage

from graphsplit.errors import Reason
from graphsplit.guards.outside_state import OutsideState
from graphsplit.runtime.devices import Pool
from graphsplit.runtime.tape import Tape

# Recording costs many calls, so a newcomer must show that it recurs before it evicts a tape.
CALLS_BEFORE_EVICTING = 8
_MAX_UNRECORDED = 1024
_MAX_SHAPES = 4096
_MAX_VARIANTS = 256
_MAX_STATES = 8

Sighting = tuple[OutsideState, Hashable]
"""Some outside state, and the key that it has at present."""


@dataclass(eq=False)
class Shape:
    """What is known of the calls that differ only in the addresses of their tensors."""

    bound: Sequence[int] = ()
    written: Sequence[int] = ()
    copied: Sequence[int] = ()
    # Libraries set up handles and caches for each thread, which a capture must not see.
    warm_threads: set[int] = field(default_factory=set)
    failures: int = 0
    reason: Reason | None = None
    size: int | None = None
    """The capture size."""
    state: OutsideState = field(default_factory=OutsideState)
    state_key: Hashable = None
    written_outside: Collection[int] = ()
    """The storages that it writes to, other than those of its inputs."""
    is_retry: bool = False
    """Its next trial tells libraries that it is a capture."""

    def bind(self, inputs: Sequence[Any], bound: Iterable[int], written: Iterable[int]) -> None:
        """Adds to the inputs that are bound, and to those of them that are written."""
        self.written = sorted({*self.written, *written})
        fixed = {*self.bound, *bound, *self.written}
        self.copied = [i for i, x in enumerate(inputs) if i not in fixed and isinstance(x, Tensor)]
        self.bound = sorted(fixed)
        self._is_bound = [index in fixed for index in range(len(inputs))]

    def addresses(self, inputs: Sequence[Any]) -> tuple[int, ...]:
        return tuple(map(Tensor.data_ptr, itertools.compress(inputs, self._is_bound)))

    def note_failure(self, reason: Reason) -> None:
        self.failures += 1
        self.reason = reason
        self.warm_threads.clear()


class Variants:
    """The shapes of the calls that have one key, by the outside state that each has read."""

    def __init__(self) -> None:
        self._states: list[OutsideState] = []
        self.shapes: dict[tuple[int, Hashable], Shape] = {}
        self.has_grown = False
        """The last trial added to a cache of the model's own."""

    def find(self, known: Sighting | None) -> Shape | None:
        """`known` has been checked in this call already."""
        for state in self._states:
            key = known[1] if known and known[0] is state else state.key()
            if (shape := self.shapes.get((id(state), key))) is not None:
                return shape
        return None

    def add(self, shape: Shape, state: OutsideState | None = None, *, last: bool = False) -> Shape:
        """File the shape under the present value of `state`, or else of the likeliest one.

        Returns the shape that is there already, if one is.
        """
        state = state or next(iter(self._states), shape.state)
        if self.shapes.get(old := (id(shape.state), shape.state_key)) is shape:
            del self.shapes[old]
        shape.state, shape.state_key = state, state.key()
        found = self.shapes.setdefault((id(state), shape.state_key), shape)
        used = {number for number, _ in self.shapes}
        others = [x for x in self._states if x is not state and id(x) in used][: _MAX_STATES - 1]
        self._states = [*others, state] if last else [state, *others]
        kept = {*map(id, self._states)}
        entries = [entry for entry in self.shapes.items() if entry[0][0] in kept]
        if len(entries) > _MAX_VARIANTS:  # Those that were never warm go first.
            entries.remove(min(entries[:-1], key=lambda entry: bool(entry[1].warm_threads)))
        self.shapes = dict(entries)
        return found


@dataclass(eq=False)
class Recording:
    key: tuple[Shape, tuple[int, ...]]
    watchers: list[object]
    """Weak references that drop this recording when one of its tensors dies."""
    calls: int = 0
    tape: Tape | None = None
    pool: Pool | None = None
    written_storages: set[int] | None = None
    last_use: int = 0
    speculative: bool = False
    """Recorded the first time that its addresses were seen, and not replayed yet."""


class Recordings:
    _everyone: ClassVar["weakref.WeakSet[Recordings]"] = weakref.WeakSet()

    @classmethod
    def drop_all(cls) -> None:
        for recordings in list(cls._everyone):
            recordings.drop()

    def __init__(self, limit: int) -> None:
        self._everyone.add(self)
        self._limit = limit
        self._recorded: dict[Hashable, Recording] = {}
        self._uses = itertools.count()
        self._unrecorded: OrderedDict[Hashable, Recording] = OrderedDict()
        self.variants: dict[Hashable, Variants] = {}
        self._states: weakref.WeakValueDictionary[int, OutsideState] = weakref.WeakValueDictionary()
        self.drops = 0

    def drop(self) -> None:
        self.drops += 1
        self._recorded.clear()
        self._unrecorded.clear()
        self.variants.clear()

    def variants_for(self, key: Hashable) -> Variants:
        if (found := self.variants.get(key)) is not None:
            return found
        if len(self.variants) >= _MAX_SHAPES + self._limit:
            in_use = {recorded.key[0] for recorded in list(self._recorded.values())}
            known = list(self.variants.items())
            self.variants = {k: x for k, x in known if not in_use.isdisjoint(x.shapes.values())}
        return self.variants.setdefault(key, Variants())

    def intern(self, state: OutsideState) -> OutsideState:
        """Returns the equal state that other shapes have, so that they share its guards."""
        for each in list(self._states.values()):
            each.release()
        known = self._states.setdefault(hash(state), state)
        return known if known == state else state

    def find(self, key: Hashable) -> Recording | None:
        """A key has an address for each weight, so this hashes it only once."""
        if (found := self._recorded.get(key)) is not None:
            found.last_use = next(self._uses)
        return found

    def note_call(
        self, key: tuple[Shape, tuple[int, ...]], bound: Iterable[UntypedStorage]
    ) -> Recording:
        """Count a call with no tape. New tensors at the addresses of dead ones start from zero."""
        recording = self._unrecorded.pop(key, None) or Recording(key, self._watch(key, bound))
        recording.calls += 1
        self._unrecorded[key] = recording
        if len(self._unrecorded) > max(_MAX_UNRECORDED, self._limit):
            self._unrecorded.popitem(last=False)
        return recording

    def knows(self, key: Hashable) -> bool:
        return key in self._unrecorded or key in self._recorded

    def has_room_for(self, recording: Recording) -> bool:
        return len(self._recorded) < self._limit or recording.calls >= CALLS_BEFORE_EVICTING

    def remove(self, recording: Recording) -> None:
        self._recorded.pop(recording.key, None)

    def add(self, recording: Recording, also_used: Iterable[UntypedStorage]) -> None:
        recording.watchers += self._watch(recording.key, also_used)
        self._unrecorded.pop(recording.key, None)
        self._recorded[recording.key], recording.last_use = recording, next(self._uses)
        while len(self._recorded) > self._limit:
            self.remove(min(list(self._recorded.values()), key=lambda each: each.last_use))

    def _watch(self, key: Hashable, storages: Iterable[UntypedStorage]) -> list[object]:
        cache = weakref.ref(self)

        def drop(_: object) -> None:
            if (recordings := cache()) is not None:
                recordings._recorded.pop(key, None)
                recordings._unrecorded.pop(key, None)

        # The storage, not the tensor: a caller may pass a new view of the same memory each time.
        return [weakref.ref(storage, drop) for storage in storages]
