"""What the recorder needs from an accelerator."""

import threading
import traceback
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NoReturn

from torch import Tensor

from graphsplit import hazards
from graphsplit.errors import CaptureError, Reason
from graphsplit.source import source_of_stack
from graphsplit.tensors import unowned_view

Replay = Callable[[], Any]


class Pool(ABC):
    """Memory that graphs share. It is freed when the last tape and borrowed output are gone."""

    def capture(
        self, body: Callable[..., Sequence[Any]], args: Sequence[Any], source: str | None
    ) -> tuple[Replay | None, Sequence[Any]]:
        """Capture `body` and run it once. The replay is None if it launched nothing."""
        try:
            with hazards.listening(_refuse, source):
                return self._capture(body, args)
        except CaptureError:
            raise
        except Exception as error:
            summary = str(error).strip().partition("\n")[0]
            where = source_of_stack(traceback.extract_tb(error.__traceback__)) or source
            cause = f"it raised {type(error).__name__} while being captured: {summary}"
            raise CaptureError(Reason(cause, hazards.MAKE_SPLIT_OP, where)) from error

    def keep(self, tensor: Tensor) -> Tensor:
        """A view of pool memory that stays valid, though later captures may reuse the bytes."""
        view = unowned_view(tensor)
        vars(view.untyped_storage()).update(pool=self, owner=self._owner_of(tensor))
        return view

    def holds(self, value: Any) -> bool:
        return isinstance(value, Tensor) and getattr(value.untyped_storage(), "pool", None) is self

    def prepare(self) -> None:  # noqa: B027
        """Called before each recording."""

    @abstractmethod
    def allocating(self) -> AbstractContextManager[Any]:
        """Tensors made in this block come from the pool."""

    @abstractmethod
    def _capture(
        self, body: Callable[..., Sequence[Any]], args: Sequence[Any]
    ) -> tuple[Replay | None, Sequence[Any]]: ...

    @abstractmethod
    def _owner_of(self, tensor: Tensor) -> object:
        """What must stay alive, besides the pool, for the tensor's address to stay valid."""


def _refuse(reason: Reason) -> NoReturn:
    raise CaptureError(reason)


class Device(ABC):
    """Runs one tape at a time, because tapes overwrite each other's intermediates."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pools: weakref.WeakValueDictionary[Hashable, Pool] = weakref.WeakValueDictionary()

    def is_free(self) -> bool:
        return not self._lock.locked()

    def acquire(self) -> bool:
        """Never waits: the holder may be an op body further up this very call."""
        return self._lock.acquire(blocking=False)

    def release(self) -> None:
        self._lock.release()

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
