"""A bounded cache of tapes, each for one shape and one set of bound tensors."""

import weakref
from collections import OrderedDict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from graphsplit.devices import Pool
from graphsplit.runtime.tape import Tape

# Recording costs many calls, so a newcomer must show that it recurs before it evicts a tape.
CALLS_BEFORE_EVICTING = 8
_MAX_UNRECORDED = 1024


@dataclass(eq=False)
class Recording:
    key: Hashable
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
            recordings._recorded.clear()
            recordings._unrecorded.clear()

    def __init__(self, limit: int) -> None:
        self._everyone.add(self)
        self._limit = limit
        self._recorded: OrderedDict[Hashable, Recording] = OrderedDict()
        self._unrecorded: OrderedDict[Hashable, Recording] = OrderedDict()

    def find(self, key: Hashable) -> Recording | None:
        try:
            self._recorded.move_to_end(key)
            return self._recorded[key]
        except KeyError:
            return None

    def note_call(self, key: Hashable, bound: Iterable[Tensor]) -> Recording:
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

    def add(self, recording: Recording) -> None:
        self._unrecorded.pop(recording.key, None)
        self._recorded[recording.key] = recording
        while len(self._recorded) > self._limit:
            self._recorded.popitem(last=False)

    def _watch(self, key: Hashable, bound: Iterable[Tensor]) -> list[object]:
        cache = weakref.ref(self)

        def drop(_: object) -> None:
            if (recordings := cache()) is not None:
                recordings._recorded.pop(key, None)
                recordings._unrecorded.pop(key, None)

        # The storage, not the tensor: a caller may pass a new view of the same memory each time.
        return [weakref.ref(tensor.untyped_storage(), drop) for tensor in bound]
