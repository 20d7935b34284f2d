"""Decide whether a call is warmed up, recorded or replayed, and do that.

The first call with a key is a warm-up run, the second is recorded, and the rest are replayed.
"""

import functools
import math
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from graphsplit.analysis.accesses import StorageAccesses
from graphsplit.declarations.context import warm_up_memo
from graphsplit.errors import CaptureError, Reason
from graphsplit.events import CallStarted, EventStream, Failed, Recorded, Replayed, WarmupStarted
from graphsplit.guards.guard_set import GuardSet
from graphsplit.runtime.cache import (
    MAX_FAILURES,
    CacheEntry,
    EntriesByState,
    Recording,
    RecordingCache,
)
from graphsplit.runtime.call import CallSpec
from graphsplit.runtime.devices.interface import Device
from graphsplit.runtime.executor import WarmupRun
from graphsplit.runtime.interrupts import restoring_after_interrupts
from graphsplit.runtime.output_specs import ResultMismatchError
from graphsplit.runtime.recorder import Recorder
from graphsplit.utils.tensors import storage_address

_MAX_WASTED_RECORDINGS = 3
_MAX_FIRST_CALLS_IN_A_ROW, _MAX_NEW_ENTRIES_IN_A_ROW = 8, 32
# Copying a tensor of this size in and out would cost more than a graph saves.
_LARGE_BYTES = 2**26

_BUSY = Reason(
    "another graph is being replayed or captured on this device, further up this call or on "
    "another thread, and all graphs share one memory pool.",
    "call compiled models one after the other.",
)
_SHARED_MEMORY = Reason(
    "an input shares memory with a tensor that the model writes to.", "pass a clone of it."
)
_CHANGING_ADDRESSES = Reason(
    "a parameter, buffer, mutated input, global or tensor in an object is at a new address call "
    "after call, and a graph is bound to its address.",
    "allocate it once, and update it in place.",
)
_CACHE_IS_FULL = Reason(
    "more shapes are in use than there is room to record. A shape that keeps coming back will "
    "replace the least recently used one.",
    'use fewer distinct shapes, set "capture_sizes", or raise the "max_recordings" option.',
)
_NO_REPEATS = Reason(
    "call after call has a new shape, or a new Python value that a graph would freeze: an "
    "argument, an attribute, a global, or metadata in a full graph.",
    'pass a value that changes as a tensor, and set "capture_sizes" for sizes that do.',
)
_PASS_AS_A_TENSOR = "pass it to the model as a tensor, or update one tensor in place."


@dataclass
class WarmupResult:
    """The results of a warm-up run, and what the run has shown."""

    results: Sequence[Any]
    run: WarmupRun
    entry: CacheEntry | None = None
    """The call's entry, if the next such call can be recorded."""
    hazard: Reason | None = None
    """Why such calls cannot be captured. It is set only once the hazard has recurred."""


Outcome = list[Any] | WarmupResult | Reason | None
"""What became of a call. A list holds the results of a replay or of a recording.

With a `Reason` or None, the call has not run. A `Reason` makes that a fallback, while None means
that it is only too early to record the call.
"""


class Runner:
    """The state machine that takes each cache entry from warm-up run to recording to replay."""

    def __init__(
        self, device: Device, cache: RecordingCache, borrower: Hashable | None, events: EventStream
    ) -> None:
        self._device, self._cache, self._borrower, self._events = device, cache, borrower, events
        self._wasted_recordings = self._new_entries = 0
        self._last_missed_key: Hashable = None
        self._last_missed_parameters: tuple[int, ...] = ()
        self._last_hazard: Reason | None = None
        self._why_skip_warmups: Reason | None = None
        """Why a new cache entry gets no warm-up run at present, or None if it gets one."""
        self._last_state: GuardSet | None = None
        self._retaining_lines: set[str | None] = set()
        """The lines whose split points have been seen to keep a tensor argument."""

    def run(self, spec: CallSpec) -> Outcome:
        """Warm up, record or replay the call, or return why none of these is possible."""
        entries = self._cache.entries_for(spec.key)
        entry = entries.find(spec.padding.checked_state if spec.padding else None)
        if entry is None:
            entry = entries.add(spec.new_entry(), last=True)
            self._note_new_entry(entry)
            if self._why_skip_warmups is not None and warm_up_memo() is None:
                return self._why_skip_warmups
            if self._new_entries > _MAX_FIRST_CALLS_IN_A_ROW and warm_up_memo() is None:
                return None  # A warm-up run is slow, so it waits until this key comes again.
        recording = self._cache.find(entry, spec.inputs)
        if recording is None:
            return self._miss(spec, entry)
        return self._use_graphs(spec, recording)

    def skip_warmup(self, spec: CallSpec, like: CacheEntry) -> None:
        """Let the next call of `spec` be recorded, because the entry `like` has been warmed up."""
        entry = self._cache.entries_for(spec.key).add(spec.new_entry(), like.state)
        entry.mutated_outside = like.mutated_outside
        entry.warm_threads.add(threading.get_ident())
        self._cache.count_miss(entry, spec.inputs)

    def _use_graphs(self, spec: CallSpec, recording: Recording) -> Outcome:
        """Replay the recording's tape, or record it if there is none yet."""
        entry, inputs, device = recording.entry, spec.inputs, self._device
        if (entry.mutated or entry.mutated_outside) and recording.copies_mutated_memory(inputs):
            return _SHARED_MEMORY
        was_recorded = recording.tape is not None
        try:
            if was_recorded:
                outcome = device.with_device_lock(_noting_mismatch, spec, recording.replay, inputs)
            else:
                outcome = device.with_device_lock(
                    self._interruptible, self._record, spec, recording
                )
        except Exception as error:
            if isinstance(error, CaptureError):
                self._cache.remove(recording)
            self._note_failure(entry, error)
            raise
        finally:
            if entry.mutated:
                # Autograd must learn of writes that bypassed the dispatcher.
                torch.autograd.graph.increment_version([inputs[i] for i in entry.mutated])
        if not isinstance(outcome, list):
            return outcome or _BUSY
        self._new_entries, self._why_skip_warmups, self._last_state = 0, None, None
        if was_recorded:
            self._wasted_recordings -= recording.is_speculative
            recording.is_speculative = False
            self._note_replay(spec, recording, outcome)
        return outcome

    def _note_replay(self, spec: CallSpec, recording: Recording, outputs: list[Any]) -> list[Any]:
        again = functools.partial(self._replay_again, spec, recording)
        self._events.emit(Replayed(recording.tape, spec.inputs, outputs, again))
        return outputs

    def _replay_again(self, spec: CallSpec, recording: Recording, inputs: Sequence[Any]) -> Outcome:
        if not self._cache.holds(recording):  # It was dropped, or one of its tensors was freed.
            return None
        self._events.emit(CallStarted(self._cache))
        spec.inputs = inputs
        return self._use_graphs(spec, recording)

    def _miss(self, spec: CallSpec, entry: CacheEntry) -> Outcome:
        """Handle a call that has no tape for the addresses of its static inputs."""
        if entry.has_given_up:
            return entry.reason
        entry.bucket = None if spec.bucket is None else math.prod(spec.bucket)
        recording = self._cache.count_miss(entry, spec.inputs)
        is_another_layer = self._is_another_layer(recording.key, spec.parameter_addresses())

        if threading.get_ident() not in entry.warm_threads:
            result = self._device.with_device_lock(self._interruptible, self._warm_up, spec, entry)
            return result or _BUSY
        if not self._cache.has_room_for(recording):
            return _CACHE_IS_FULL
        recording.is_speculative = recording.calls == 1
        if recording.is_speculative and self._wasted_recordings >= _MAX_WASTED_RECORDINGS:
            return None if is_another_layer else _CHANGING_ADDRESSES
        return self._use_graphs(spec, recording)

    def _note_new_entry(self, entry: CacheEntry) -> None:
        """Stop warming up new entries once many have come in a row, and none has been recorded."""
        self._new_entries += 1
        before, self._last_state = self._last_state, None
        if self._new_entries == _MAX_NEW_ENTRIES_IN_A_ROW:
            self._last_state = entry.state.snapshot()
        elif self._new_entries > _MAX_NEW_ENTRIES_IN_A_ROW and warm_up_memo() is None:
            guard = before and before.first_change()
            cause = (
                guard
                and f"`{guard.path}` has a new value call after call, which a graph would freeze."
            )
            reason = Reason(cause, _PASS_AS_A_TENSOR) if cause else _NO_REPEATS
            self._why_skip_warmups = self._why_skip_warmups or reason

    def _is_another_layer(self, key: Hashable, parameters: tuple[int, ...]) -> bool:
        """Whether this miss is another layer reusing the same code, not a reallocated weight."""
        last_key, last_parameters = self._last_missed_key, self._last_missed_parameters
        self._last_missed_key, self._last_missed_parameters = key, parameters
        return parameters != last_parameters and self._cache.has_seen(last_key)

    def _interruptible(self, work: Callable[..., Any], spec: CallSpec, *args: Any) -> Any:
        """Run `work`, and after Ctrl-C restore the process-wide state that it has changed."""
        arguments, restore = (spec, work, spec, *args), self._device.saved_state()
        return restoring_after_interrupts(_noting_mismatch, *arguments, restore_device=restore)

    def _note_failure(self, entry: CacheEntry, error: Exception) -> None:
        if isinstance(error, ResultMismatchError) and error.can_resume:
            return
        self._events.emit(Failed(error))
        if isinstance(error, CaptureError):  # Eager mode would raise any other error too.
            entry.note_failure(error.reason)

    def _warm_up(self, spec: CallSpec, entry: CacheEntry) -> WarmupResult | list[Any]:
        """Make a warm-up run, and mark the entry as ready to record if the run finds no hazard."""
        if spec.call.is_stale:
            return [*spec.call.run_eagerly()]
        try:
            self._events.emit(WarmupStarted())
            # The first run lets a library set itself up. A retry tells it that a capture is under
            # way, so that it can skip its syncs.
            is_retry = entry.is_retry or entry.failures > 0 or self._last_hazard is not None
            entries, hidden = self._cache.entries_for(spec.key), spec.call.hidden
            with WarmupRun(self._device, self._events, hidden, claims_capturing=is_retry) as run:
                results = spec.run(run, spec.inputs)
        except Exception as error:
            self._note_failure(entry, error)
            raise

        found, growth = run.scope.found, run.stores.growth
        if growth and entries.has_grown:
            found.append(growth)
        entries.has_grown = growth is not None
        entry = self._entry_after(run, spec, entries, entry)
        last_hazard, self._last_hazard = self._last_hazard, next(iter(found), None)
        hazard = self._last_hazard
        recurs = bool(hazard and last_hazard) and _place_of(hazard) == _place_of(last_hazard)
        is_last_chance = recurs or (hazard is not None and entry.failures + 1 >= MAX_FAILURES)
        if spec.call.adapt(run, is_last_chance=is_last_chance):
            self._new_entries, self._why_skip_warmups = 0, None
            return WarmupResult(results, run)
        if hazard is None:
            # A cached tensor may be a result that a hook collects, which the next run will show.
            if run.stores.has_cached_tensors:
                return WarmupResult(results, run)
            entry.warm_threads.add(threading.get_ident())
            return WarmupResult(results, run, entry)
        entry.note_failure(hazard)
        if not entry.has_given_up:
            if not recurs:
                return WarmupResult(results, run)
            self._why_skip_warmups = hazard  # Two entries have met it, so the others will too.
        return WarmupResult(results, run, hazard=hazard)

    def _entry_after(
        self, run: WarmupRun, spec: CallSpec, entries: EntriesByState, entry: CacheEntry
    ) -> CacheEntry:
        """Return the entry for the outside state that `run` has read, as `run` has left it."""
        assert run.state is not None
        if entry.warm_threads:  # Another thread's recordings hold for the state that it has read.
            entry = spec.new_entry()
            self._cache.count_miss(entry, spec.inputs)
        entry = entries.add(entry, self._cache.intern(run.state), last=bool(run.scope.found))
        self._note_writes(entry, spec.inputs, run.accesses)
        return entry

    def _note_writes(
        self, entry: CacheEntry, inputs: Sequence[Any], accesses: StorageAccesses
    ) -> None:
        """Mark the inputs that a warm-up run wrote to as mutated. Uncompiled code declares none."""
        writes, copied = set(accesses.writes), set(entry.copied)
        entry.mutated_outside = writes & accesses.outside.keys()

        def counts_as_mutated(index: int) -> bool:
            tensor, address = inputs[index], storage_address(inputs[index])
            if address in writes or address not in accesses.escaped:
                return address in writes
            if index not in copied:
                return not isinstance(tensor, nn.Parameter)
            # A raw kernel may have written to it. If it is small, a replay copies it in and out.
            return tensor.nbytes >= _LARGE_BYTES or tensor.device != self._device.device

        static = entry.static
        entry.add_static_inputs(inputs, (), filter(counts_as_mutated, (*static, *entry.copied)))
        if entry.static != static:  # The next call must not count as the first at its addresses.
            self._cache.count_miss(entry, inputs)

    def _record(self, spec: CallSpec, recording: Recording) -> list[Any] | Reason:
        """Record the call's tape and cache it. Return the call's results, or why it cannot run."""
        if recording.tape is not None:  # Another thread recorded it while this one waited.
            return self._note_replay(spec, recording, recording.replay(spec.inputs))
        if spec.call.is_stale:
            return [*spec.call.run_eagerly()]
        entry, inputs, borrows = recording.entry, spec.inputs, self._borrower is not None
        # Two instances of a class share their compiled code, but must not share outputs.
        pool = self._device.pool((self._borrower, spec.parameter_addresses()) if borrows else None)
        if borrows:
            if any(pool.holds(inputs[index]) for index in entry.static):
                return _SHARED_MEMORY
            inputs = entry.clone_borrowed_inputs(inputs, pool)

        start, entries = time.perf_counter(), self._cache.entries_for(spec.key)
        recorder = Recorder(self._device, self._events, pool, entry, self._retaining_lines)
        try:
            with recorder:
                results = spec.run(recorder, inputs)
        except Exception as error:
            # The capture itself may have caused the error, which must not recur on every call.
            if recorder.was_aborted and not isinstance(error, CaptureError):
                entry.note_failure(recorder.reason_for(error))
            raise
        tape, outputs = recorder.finish(results, borrows)
        if recorder.state_change is not None:
            entry.note_failure(recorder.state_change)
            if recorder.has_stored_tensors:  # They are in the pool, where earlier tapes write.
                RecordingCache.drop_all()
            return outputs

        entries.has_grown = False
        recorded = Recorded(
            tape=tape,
            entries=recorder.labels.entries,
            pool=pool,
            is_full_graph=spec.metadata is not None,
            bucket=entry.bucket,
            inputs=_describe([inputs[index] for index in entry.copied]),
            seconds=time.perf_counter() - start,
            device=self._device.device,
        )
        recording.pool, recording.tape = pool, tape
        outside = [reference() for reference in recorder.accesses.outside.values()]
        self._cache.add(recording, [storage for storage in outside if storage is not None])
        self._wasted_recordings += recording.is_speculative
        self._events.emit(recorded)
        return outputs


def _noting_mismatch(spec: CallSpec, work: Callable[..., Any], *args: Any) -> Any:
    try:
        return work(*args)
    except ResultMismatchError as error:
        spec.call.note_mismatch(error)
        raise


def _place_of(hazard: Reason | None) -> Hashable:
    """Leave out the fix, which a later run may know better."""
    return hazard and (hazard.cause, hazard.source)


def _describe(tensors: Sequence[Tensor]) -> str:
    shown = [f"{str(x.dtype).removeprefix('torch.')}{[*x.shape]}" for x in tensors[:6]]
    return ", ".join(shown + ["..."] * (len(tensors) > 6))
