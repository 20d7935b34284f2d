"""What the recorder needs from an accelerator."""

import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import Tensor

Replay = Callable[[], Any]
T = TypeVar("T")


# This is longer than a recording takes. Without a timeout, a holder that waits for this thread
# would deadlock.
LOCK_TIMEOUT_SECONDS = 2.0


class Capture(ABC):
    """The graphs of one recording. Each holds the work between a `begin` and an `end`."""

    @abstractmethod
    def begin(self) -> None:
        """Begin to capture a graph."""

    @abstractmethod
    def launched(self, function: Callable[..., Any], args: Any, kwargs: Any, result: Any) -> None:
        """Note a call that has launched work in the open graph."""

    @abstractmethod
    def end(self) -> Replay | None:
        """End the graph, and return its replay, or None if it is empty. Its work has run once."""

    @abstractmethod
    def abort(self) -> None:
        """Discard the open graph."""


class Pool(ABC):
    """Memory that graphs share. It is freed when the last tape and borrowed output are gone."""

    def keep(self, view: Tensor, tensor: Tensor) -> Tensor:
        """Make an unowned view of pool memory stay valid, though captures may reuse the bytes."""
        vars(view.untyped_storage()).update(pool=self, owner=self._owner_of(tensor))
        return view

    def holds(self, value: Any) -> bool:
        """Whether `value` is a view that `keep` has returned, or shares the storage of one."""
        return isinstance(value, Tensor) and getattr(value.untyped_storage(), "pool", None) is self

    def size(self) -> int | None:
        """Return the size in bytes, or None if it is not known."""
        return None

    @abstractmethod
    def capture(self, keep: Callable[[Any], Any]) -> Capture:
        """Prepare for a recording. `keep` returns a value in the form that a graph may hold."""

    @abstractmethod
    def allocating(self) -> AbstractContextManager[Any]:
        """Return a context in which new tensors come from the pool."""

    @abstractmethod
    def _owner_of(self, tensor: Tensor) -> object:
        """Return what must stay alive, besides the pool, for the tensor's address to stay valid."""


class Device(ABC):
    """A device with graphs. It runs one tape at a time, because tapes share their memory."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._lock = threading.RLock()  # It is never re-entered, but it knows its owner.
        self._holder: int | None = None
        self._pools: weakref.WeakValueDictionary[Hashable, Pool] = weakref.WeakValueDictionary()

    def with_device_lock(self, work: Callable[..., T], *args: Any) -> T | None:
        """Run `work` with the device to itself, or return None if the device is busy.

        This waits for another thread, but not for an op body further up this very call.
        """
        thread = threading.get_ident()
        if self._holder == thread:
            return None
        try:
            if not self._lock.acquire(timeout=LOCK_TIMEOUT_SECONDS):
                return None
            self._holder = thread
            return work(*args) if self._acquire_stream() else None
        finally:
            # An interrupt can land in any Python call, so none comes before the release.
            if self._holder == thread:
                self._holder = None
            try:  # noqa: SIM105
                self._lock.release()
            except RuntimeError:  # This thread never got it.
                pass

    def _acquire_stream(self) -> bool:
        """Order this call after the last one. Return False if other code has taken the device."""
        return True

    def note_launch(self) -> None:
        """Note that a warm-up run or a recording has launched work for a graph."""
        return

    def saved_state(self) -> Callable[[], None]:
        """Return a function that ends any capture, and puts back the device's settings."""
        return lambda: None

    def is_capture_error(self, error: Exception) -> bool:
        """Whether code that raised this in a capture would have run outside one."""
        return False

    def pool(self, name: Hashable) -> Pool:
        """Return the pool of this name, or a new one if it has been freed or is unusable."""
        pool = self._pools.get(name)
        if pool is None or not self._is_usable(pool):
            pool = self._pools[name] = self._new_pool()
        return pool

    def _is_usable(self, pool: Pool) -> bool:
        return True

    @abstractmethod
    def _new_pool(self) -> Pool: ...

    @abstractmethod
    def reporting_syncs(self) -> AbstractContextManager[Any]:
        """Return a context in which a wait for the device is reported to `hazards`."""
