"""A bounded cache of tapes, each for one shape and one set of bound tensors."""

import itertools
import weakref
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import Tensor, UntypedStorage

from graphsplit.errors import Reason
from graphsplit.runtime.devices import Pool
from graphsplit.runtime.tape import Tape

# Recording costs many calls, so a newcomer must show that it recurs before it evicts a tape.
CALLS_BEFORE_EVICTING = 8
_MAX_UNRECORDED = 1024
_MAX_SHAPES = 4096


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


@dataclass(eq=False)
class Recording:
    key: tuple[Shape, tuple[int, ...]]
    watchers: list[object]
    """Weak references that drop this recording when one of its tensors dies."""
    calls: int = 0
    tape: Tape | None = None
    pool: Pool | None = None
    written_storages: set[int] | None = None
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
        self._recorded: OrderedDict[Hashable, Recording] = OrderedDict()
        self._unrecorded: OrderedDict[Hashable, Recording] = OrderedDict()
        self.shapes: dict[Hashable, Shape] = {}
        self.drops = 0

    def drop(self) -> None:
        self.drops += 1
        self._recorded.clear()
        self._unrecorded.clear()
        self.shapes.clear()

    def add_shape(self, key: Hashable, shape: Shape) -> Shape:
        if len(self.shapes) >= _MAX_SHAPES + self._limit:
            in_use = {recorded.key[0] for recorded in list(self._recorded.values())}
            self.shapes = {k: s for k, s in list(self.shapes.items()) if s in in_use}
        return self.shapes.setdefault(key, shape)

    def find(self, key: Hashable) -> Recording | None:
        try:
            self._recorded.move_to_end(key)
            return self._recorded[key]
        except KeyError:
            return None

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
        self._recorded[recording.key] = recording
        while len(self._recorded) > self._limit:
            self._recorded.popitem(last=False)

    def _watch(self, key: Hashable, storages: Iterable[UntypedStorage]) -> list[object]:
        cache = weakref.ref(self)

        def drop(_: object) -> None:
            if (recordings := cache()) is not None:
                recordings._recorded.pop(key, None)
                recordings._unrecorded.pop(key, None)

        # The storage, not the tensor: a caller may pass a new view of the same memory each time.
        return [weakref.ref(storage, drop) for storage in storages]
