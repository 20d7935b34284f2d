"""Decide for each call whether to run it plainly, record it or replay it. It takes effect once."""

import gc
import threading
from collections.abc import Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from graphsplit import hazards
from graphsplit.counters import totals
from graphsplit.devices import Device, Pool
from graphsplit.errors import CaptureError, Reason, warn_uncaptured
from graphsplit.runtime.executor import Body, Executor
from graphsplit.runtime.recorder import Recorder
from graphsplit.runtime.recordings import Recording, Recordings
from graphsplit.tensors import clone_strided, may_overlap, storage_address

# One failure may be a one-off, such as a constant that an op uploads on its first call.
_MAX_FAILURES = 2
_MAX_WASTED_RECORDINGS = 3
_MAX_SHAPES = 4096

_BUSY = Reason(
    "another graph is being replayed or captured on this device, further up this call or on "
    "another thread, and all graphs share one memory pool.",
    "call compiled models one after the other.",
)
_SHARED_MEMORY = Reason(
    "an input shares memory with a tensor that the model writes to.", "pass a clone of it."
)
_CHANGING_ADDRESSES = Reason(
    "a parameter, buffer or mutated input is at a new address call after call, and a graph is "
    "bound to its address.",
    "allocate it once, and update it in place.",
)
_FULL = Reason(
    "more shapes are in use than there is room to record. A shape that keeps coming back will "
    "replace the least recently used one.",
    'use fewer distinct shapes, or raise the "max_recordings" option.',
)


class Recordable(Protocol):
    """A function of flat inputs that hands its work to an executor."""

    @property
    def sizes(self) -> Collection[int]:
        """The positions of the inputs whose values are part of the key."""

    @property
    def bound(self) -> Sequence[int]: ...
    @property
    def written(self) -> Sequence[int]: ...
    @property
    def parameters(self) -> Sequence[int]: ...
    def shape_key(self, inputs: Sequence[Any]) -> Hashable: ...
    def execute(self, executor: Executor, inputs: Sequence[Any]) -> list[Any]: ...


@dataclass
class _Shape:
    # Libraries set up handles and caches for each thread, which a capture must not see.
    warm_threads: set[int] = field(default_factory=set)
    failures: int = 0
    reason: Reason | None = None


class _Trial(Executor):
    """A plain run that notes what a capture would trip over."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self.hazards: list[Reason] = []

    def piece(self, body: Body, args: Sequence[Any], source: str | None) -> Sequence[Any]:
        with hazards.listening(self.hazards.append, source), self._device.reporting_syncs():
            return body(*args)


class Runner:
    def __init__(
        self, function: Recordable, device: Device, max_recordings: int, borrower: Hashable | None
    ) -> None:
        """With a `borrower`, outputs stay in a pool that only calls with that name share."""
        self._function, self._device, self._borrower = function, device, borrower
        self._recordings = Recordings(max_recordings)
        self._shapes: dict[Hashable, _Shape] = {}
        self._unbound: list[int] | None = None
        self._wasted_recordings = 0
        self._last_missed_key: Hashable = None
        self._last_missed_parameters: tuple[int, ...] = ()
        self._said: set[Reason] = set()

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        function = self._function
        shape_key = function.shape_key(inputs)
        key = shape_key, tuple([inputs[index].data_ptr() for index in function.bound])
        recording = self._recordings.find(key)
        if recording is None:
            return self._miss(shape_key, key, inputs)
        return self._with_graphs(recording, inputs)

    def _miss(self, shape_key: Hashable, key: Hashable, inputs: Sequence[Any]) -> list[Any]:
        if len(self._shapes) >= _MAX_SHAPES and shape_key not in self._shapes:
            self._shapes.clear()
        shape = self._shapes.setdefault(shape_key, _Shape())
        if shape.failures >= _MAX_FAILURES:
            return self._fall_back(shape.reason, inputs)
        recording = self._recordings.note_call(key, (inputs[i] for i in self._function.bound))
        is_another_layer = self._follows_another_layer(key, inputs)

        if threading.get_ident() not in shape.warm_threads:
            return self._try_out(shape, inputs)
        if not self._recordings.has_room_for(recording):
            return self._fall_back(_FULL, inputs)
        recording.speculative = recording.calls == 1
        if recording.speculative and self._wasted_recordings >= _MAX_WASTED_RECORDINGS:
            if is_another_layer:
                return self._function.execute(Executor(), inputs)
            return self._fall_back(_CHANGING_ADDRESSES, inputs)
        try:
            return self._with_graphs(recording, inputs)
        except CaptureError as error:
            self._note_failure(shape, error.reason)
            raise

    def _follows_another_layer(self, key: Hashable, inputs: Sequence[Any]) -> bool:
        """Layers that share one graph each come with their own parameters, and come again."""
        last_key, last_parameters = self._last_missed_key, self._last_missed_parameters
        parameters = self._parameter_addresses(inputs)
        self._last_missed_key, self._last_missed_parameters = key, parameters
        return parameters != last_parameters and self._recordings.knows(last_key)

    def _try_out(self, shape: _Shape, inputs: Sequence[Any]) -> list[Any]:
        if not self._device.is_free():
            return self._fall_back(_BUSY, inputs)
        trial = _Trial(self._device)
        results = self._function.execute(trial, inputs)
        if trial.hazards:
            self._note_failure(shape, trial.hazards[0])
        else:
            shape.warm_threads.add(threading.get_ident())
        return results

    def _note_failure(self, shape: _Shape, reason: Reason) -> None:
        shape.failures += 1
        shape.reason = reason
        shape.warm_threads.clear()

    def _with_graphs(self, recording: Recording, inputs: Sequence[Any]) -> list[Any]:
        if self._shares_memory(recording, inputs):
            return self._fall_back(_SHARED_MEMORY, inputs)
        if not self._device.acquire():
            return self._fall_back(_BUSY, inputs)
        try:
            pool = recording.pool or self._pool_for(inputs)
            if self._borrower is not None:
                if recording.tape is None and any(
                    pool.holds(inputs[i]) for i in self._function.bound
                ):
                    return self._fall_back(_SHARED_MEMORY, inputs)
                # An output of the last call is about to be overwritten.
                inputs = list(inputs)
                for index in self._unbound_tensors(inputs):
                    if pool.holds(inputs[index]):
                        inputs[index] = clone_strided(inputs[index])
            if recording.tape is None:
                return self._record(recording, pool, inputs)
            if recording.speculative:
                recording.speculative = False
                self._wasted_recordings -= 1
            totals.replays += 1
            return recording.tape.replay(inputs)
        finally:
            self._device.release()
            if self._function.written:
                # Autograd must learn of writes that went past the dispatcher.
                written = [inputs[index] for index in self._function.written]
                torch.autograd.graph.increment_version(written)

    def _record(self, recording: Recording, pool: Pool, inputs: Sequence[Any]) -> list[Any]:
        recorder = Recorder(pool, self._function.bound, self._function.sizes)
        with _no_garbage_collection():
            pool.prepare()
            results = self._function.execute(recorder, inputs)
            recording.tape, outputs = recorder.finish(results, self._borrower is not None)
        recording.pool = pool
        self._recordings.add(recording)
        self._wasted_recordings += recording.speculative
        totals.recordings += 1
        return outputs

    def _pool_for(self, inputs: Sequence[Any]) -> Pool:
        if self._borrower is None:
            return self._device.pool(None)
        # Two instances of a class share their compiled code, but must not share outputs.
        return self._device.pool((self._borrower, self._parameter_addresses(inputs)))

    def _parameter_addresses(self, inputs: Sequence[Any]) -> tuple[int, ...]:
        return tuple(inputs[index].data_ptr() for index in self._function.parameters)

    def _unbound_tensors(self, inputs: Sequence[Any]) -> list[int]:
        if self._unbound is None:
            tensors = {index for index, value in enumerate(inputs) if isinstance(value, Tensor)}
            self._unbound = sorted(tensors.difference(self._function.bound))
        return self._unbound

    def _shares_memory(self, recording: Recording, inputs: Sequence[Any]) -> bool:
        """A copy of such an input would miss the write."""
        written = self._function.written
        if not written:
            return False
        if recording.written_storages is None:
            recording.written_storages = {storage_address(inputs[index]) for index in written}
        return any(
            storage_address(inputs[index]) in recording.written_storages
            and any(may_overlap(inputs[index], inputs[other]) for other in written)
            for index in self._unbound_tensors(inputs)
        )

    def _fall_back(self, reason: Reason | None, inputs: Sequence[Any]) -> list[Any]:
        if reason is not None and reason not in self._said:
            self._said.add(reason)
            warn_uncaptured(reason)
        totals.fallbacks += 1
        return self._function.execute(Executor(), inputs)


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Collecting an old CUDA graph in the middle of a capture would spoil the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
