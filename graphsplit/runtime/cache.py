"""A bounded cache of tapes.

A lookup has three levels: the call's key gives an `EntriesByState`, the value of the Python state
outside the model gives a `CacheEntry`, and the addresses of the static inputs give a `Recording`.
"""

import itertools
import weakref
from collections import OrderedDict
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import Tensor, UntypedStorage

from graphsplit.errors import CaptureError, Reason
from graphsplit.guards.outside_state import OutsideState
from graphsplit.runtime.devices.interface import Pool
from graphsplit.runtime.tape import Tape
from graphsplit.utils.tensors import clone_strided, may_overlap, storage_address

# Recording costs many calls, so a new key must show that it recurs before it evicts a tape.
CALLS_BEFORE_EVICTING = 8
# One failure may be a one-off, such as a constant that an op uploads on its first call.
MAX_FAILURES = 2
_MAX_UNRECORDED = 1024
_MAX_KEYS = 4096
_MAX_ENTRIES_FOR_A_KEY = 256
_MAX_STATES = 8

CheckedState = tuple[OutsideState, Hashable]
"""An outside state, and its present key."""


@dataclass(eq=False)
class CacheEntry:
    """What is known of the calls that differ only in the addresses of their tensors."""

    static: Sequence[int] = ()
    """The positions of the inputs that graphs use in place. They include the `mutated` ones."""
    mutated: Sequence[int] = ()
    copied: Sequence[int] = ()
    """The positions of the other tensors."""
    mutated_outside: Collection[int] = ()
    """The storages that the calls write to, other than those of their inputs."""
    # Libraries set up handles and caches for each thread, which a capture must not see.
    warm_threads: set[int] = field(default_factory=set)
    failures: int = 0
    reason: Reason | None = None
    """The cause of the last failure."""
    bucket: int | None = None
    """The number of tokens in its bucket."""
    state: OutsideState = field(default_factory=OutsideState)
    """The Python state outside the model that the calls read."""
    state_key: Hashable = None
    """The key of `state` for which this entry holds."""
    is_retry: bool = False
    """Whether the next warm-up run tells libraries that a capture is under way."""

    def add_static_inputs(
        self, inputs: Sequence[Any], static: Iterable[int], mutated: Iterable[int]
    ) -> None:
        self.mutated = sorted({*self.mutated, *mutated})
        all_static = {*self.static, *static, *self.mutated}
        self.copied = [
            i for i, x in enumerate(inputs) if i not in all_static and isinstance(x, Tensor)
        ]
        self.static = sorted(all_static)
        self._is_static = [index in all_static for index in range(len(inputs))]

    def addresses(self, inputs: Sequence[Any]) -> tuple[int, ...]:
        """Return the addresses of the static inputs."""
        return tuple(map(Tensor.data_ptr, itertools.compress(inputs, self._is_static)))

    def clone_borrowed_inputs(self, inputs: Sequence[Any], pool: Pool) -> list[Any]:
        """Clone each input that is a borrowed output of the last call, as this call reuses it."""
        inputs = list(inputs)
        for index in self.copied:
            if pool.holds(inputs[index]):
                inputs[index] = clone_strided(inputs[index])
        return inputs

    def note_failure(self, reason: Reason) -> None:
        self.failures += 1
        self.reason = reason
        self.warm_threads.clear()

    @property
    def has_given_up(self) -> bool:
        return self.failures >= MAX_FAILURES

    def retry_warmup(self) -> bool:
        """Ask for one more warm-up run. Return False if the entry has had that one already."""
        if self.is_retry:
            return False
        self.is_retry = True
        self.warm_threads.clear()
        return True


class EntriesByState:
    """The entries of the calls that have one key, by the outside state that each has read."""

    def __init__(self) -> None:
        self._states: list[OutsideState] = []
        self.entries: dict[tuple[int, Hashable], CacheEntry] = {}
        self.has_grown = False
        """Whether the last warm-up run added to a cache of the model's own."""

    def find(self, checked: CheckedState | None) -> CacheEntry | None:
        """Return the entry for the present state. `checked` saves computing one key again."""
        for state in self._states:
            key = checked[1] if checked and checked[0] is state else state.key()
            if (entry := self.entries.get((id(state), key))) is not None:
                return entry
        return None

    def add(
        self, entry: CacheEntry, state: OutsideState | None = None, *, last: bool = False
    ) -> CacheEntry:
        """Store `entry` under the present value of `state`, or else of the likeliest state.

        If another entry is there already, return that one. With `last`, `find` tries it last.
        """
        state = state or next(iter(self._states), entry.state)
        if self.entries.get(old := (id(entry.state), entry.state_key)) is entry:
            del self.entries[old]
        entry.state, entry.state_key = state, state.key()
        found = self.entries.setdefault((id(state), entry.state_key), entry)
        used = {state_id for state_id, _ in self.entries}
        others = [x for x in self._states if x is not state and id(x) in used][: _MAX_STATES - 1]
        self._states = [*others, state] if last else [state, *others]
        kept = {*map(id, self._states)}
        items = [item for item in self.entries.items() if item[0][0] in kept]
        if len(items) > _MAX_ENTRIES_FOR_A_KEY:  # Entries that were never warm go first.
            items.remove(min(items[:-1], key=lambda item: bool(item[1].warm_threads)))
        self.entries = dict(items)
        return found


@dataclass(eq=False)
class Recording:
    """The tape of one entry, for one set of addresses of its static inputs."""

    entry: CacheEntry
    key: Hashable
    finalizers: list[object]
    """Weak references that drop this recording when one of its tensors dies."""
    calls: int = 0
    """The number of calls before it had a tape."""
    tape: Tape | None = None
    pool: Pool | None = None
    last_use: int = 0
    is_speculative: bool = False
    """Whether it was recorded on the first call at its addresses, and not replayed since."""
    _mutated_storages: set[int] | None = None

    def replay(self, inputs: Sequence[Any]) -> list[Any]:
        """Replay the tape.

        Raise CaptureError if that changes state which the graphs have frozen.
        """
        entry, tape = self.entry, self.tape
        assert tape is not None
        if tape.borrow_outputs and self.pool is not None:
            inputs = entry.clone_borrowed_inputs(inputs, self.pool)
        results = tape.replay(inputs)
        # An op body can reach some state that captured code reads, and may have changed it.
        if (reason := entry.state.if_changed) and entry.state.key() != entry.state_key:
            entry.failures = MAX_FAILURES
            raise CaptureError(reason)
        return results

    def copies_mutated_memory(self, inputs: Sequence[Any]) -> bool:
        """Whether an input that is copied shares memory with a tensor that the call writes to."""
        entry = self.entry
        if self._mutated_storages is None:
            self._mutated_storages = {storage_address(inputs[index]) for index in entry.mutated}
        return any(
            (address := storage_address(inputs[index])) in entry.mutated_outside
            or (
                address in self._mutated_storages
                and any(may_overlap(inputs[index], inputs[other]) for other in entry.mutated)
            )
            for index in entry.copied
        )


class RecordingCache:
    """The entries and recordings of one driver. It evicts the least recently used tape."""

    _all: ClassVar["weakref.WeakSet[RecordingCache]"] = weakref.WeakSet()

    @classmethod
    def drop_all(cls) -> None:
        """Empty every cache in this process."""
        for cache in list(cls._all):
            cache.drop()

    def __init__(self, limit: int) -> None:
        self._all.add(self)
        self._limit = limit
        self._recorded: dict[Hashable, Recording] = {}
        self._uses = itertools.count()
        self._unrecorded: OrderedDict[Hashable, Recording] = OrderedDict()
        self.by_key: dict[Hashable, EntriesByState] = {}
        self._states: weakref.WeakValueDictionary[int, OutsideState] = weakref.WeakValueDictionary()
        self.drops = 0
        """How often the cache was dropped. What a mode has learned from its calls is then stale."""

    def drop(self) -> None:
        self.drops += 1
        self._recorded.clear()
        self._unrecorded.clear()
        self.by_key.clear()

    def entries_for(self, key: Hashable) -> EntriesByState:
        """Return the entries of a key. Past a limit, forget the keys that have no tape."""
        if (found := self.by_key.get(key)) is not None:
            return found
        if len(self.by_key) >= _MAX_KEYS + self._limit:
            in_use = {recording.entry for recording in list(self._recorded.values())}
            known = list(self.by_key.items())
            self.by_key = {k: x for k, x in known if not in_use.isdisjoint(x.entries.values())}
        return self.by_key.setdefault(key, EntriesByState())

    def intern(self, state: OutsideState) -> OutsideState:
        """Return the equal state that other entries have, so that they share its guards."""
        for each in list(self._states.values()):
            each.release()
        known = self._states.setdefault(hash(state), state)
        return known if known == state else state

    def find(self, entry: CacheEntry, inputs: Sequence[Any]) -> Recording | None:
        """Return the recording with a tape for the addresses of these static inputs."""
        # The key has an address for each weight, so it is hashed only once.
        if (found := self._recorded.get((entry, entry.addresses(inputs)))) is not None:
            found.last_use = next(self._uses)
        return found

    def count_miss(self, entry: CacheEntry, inputs: Sequence[Any]) -> Recording:
        """Count a call with no tape. New tensors at the addresses of dead ones start from zero."""
        key = entry, entry.addresses(inputs)
        static = [inputs[index] for index in entry.static] + entry.state.tensors()
        recording = self._unrecorded.pop(key, None) or Recording(
            entry, key, self._drop_when_freed(key, (tensor.untyped_storage() for tensor in static))
        )
        recording.calls += 1
        self._unrecorded[key] = recording
        if len(self._unrecorded) > max(_MAX_UNRECORDED, self._limit):
            self._unrecorded.popitem(last=False)
        return recording

    def holds(self, recording: Recording) -> bool:
        return self._recorded.get(recording.key) is recording

    def has_seen(self, key: Hashable) -> bool:
        return key in self._unrecorded or key in self._recorded

    def has_room_for(self, recording: Recording) -> bool:
        """Whether there is a free place, or `recording` has recurred enough to evict a tape."""
        return len(self._recorded) < self._limit or recording.calls >= CALLS_BEFORE_EVICTING

    def remove(self, recording: Recording) -> None:
        self._recorded.pop(recording.key, None)

    def add(self, recording: Recording, also_used: Iterable[UntypedStorage]) -> None:
        """Keep a recording that has its tape, until one of the `also_used` storages is freed."""
        recording.finalizers += self._drop_when_freed(recording.key, also_used)
        self._unrecorded.pop(recording.key, None)
        self._recorded[recording.key], recording.last_use = recording, next(self._uses)
        while len(self._recorded) > self._limit:
            self.remove(min(list(self._recorded.values()), key=lambda each: each.last_use))

    def _drop_when_freed(self, key: Hashable, storages: Iterable[UntypedStorage]) -> list[object]:
        """Return weak references that drop `key` as soon as one of the `storages` is freed."""
        cache = weakref.ref(self)

        def drop(_: object) -> None:
            if (recordings := cache()) is not None:
                recordings._recorded.pop(key, None)
                recordings._unrecorded.pop(key, None)

        # Track storages, since a caller may pass a new view of the same memory each time.
        return [weakref.ref(storage, drop) for storage in storages]
