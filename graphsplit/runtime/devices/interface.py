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


# Longer than a recording takes. It is a limit at all because the holder may be waiting for us.
PATIENCE_SECONDS = 2.0


class Capture(ABC):
    """The graphs of one recording. Each holds the work between a `begin` and an `end`."""

    @abstractmethod
    def begin(self) -> None: ...

    @abstractmethod
    def launched(self, function: Callable[..., Any], args: Any, kwargs: Any, result: Any) -> None:
        """Told of each call that made work for the open graph."""

    @abstractmethod
    def end(self) -> Replay | None:
        """By now the work has run once. None if there was none."""

    @abstractmethod
    def abort(self) -> None: ...


class Pool(ABC):
    """Memory that graphs share. It is freed when the last tape and borrowed output are gone."""

    def keep(self, view: Tensor, tensor: Tensor) -> Tensor:
        """Make an unowned view of pool memory stay valid, though captures may reuse the bytes."""
        vars(view.untyped_storage()).update(pool=self, owner=self._owner_of(tensor))
        return view

    def holds(self, value: Any) -> bool:
        return isinstance(value, Tensor) and getattr(value.untyped_storage(), "pool", None) is self

    def size(self) -> int | None:
        """In bytes, where that is known."""
        return None

    @abstractmethod
    def capture(self, keep: Callable[[Any], Any]) -> Capture:
        """Called before each recording. `keep` gives the form in which a graph may hold a value."""

    @abstractmethod
    def allocating(self) -> AbstractContextManager[Any]:
        """Tensors made in this block come from the pool."""

    @abstractmethod
    def _owner_of(self, tensor: Tensor) -> object:
        """What must stay alive, besides the pool, for the tensor's address to stay valid."""


class Device(ABC):
    """Runs one tape at a time, because tapes overwrite each other's intermediates."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._lock = threading.RLock()  # Never re-entered, but it knows its owner.
        self._holder: int | None = None
        self._pools: weakref.WeakValueDictionary[Hashable, Pool] = weakref.WeakValueDictionary()

    def with_device_lock(self, work: Callable[..., T], *args: Any) -> T | None:
        """Runs `work` with the device to itself. None if the device is busy.

        Waits for another thread, but not for an op body further up this very call.
        """
        thread = threading.get_ident()
        if self._holder == thread:
            return None
        try:
            if not self._lock.acquire(timeout=PATIENCE_SECONDS):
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
        """False if the device is taken by other code than ours."""
        return True

    def note_launch(self) -> None:
        """A trial or a recording has made work for a graph."""
        return

    def saved_state(self) -> Callable[[], None]:
        """Returns a function that ends any capture, and puts back the device's settings."""
        return lambda: None

    def is_capture_error(self, error: Exception) -> bool:
        """Whether code that raised this in a capture would have run outside one."""
        return False

    def pool(self, name: Hashable) -> Pool:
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
        """In this block, a wait for the device is reported to `hazards`."""
