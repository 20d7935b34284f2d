"""See each use of an attribute for a while, by putting a descriptor on its class.

Bytecode shows only the uses that name an attribute, and not those of `attrgetter`, a `match`
statement or native code.
"""

import inspect
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from graphsplit.guards.flatten import IMMUTABLE_TYPE, MISSING, Transparent

OnUse = Callable[[type, str, FrameType | None], None]
"""A callback that takes the class, the attribute's name and the frame that uses it."""

_lock = threading.RLock()
_is_data_descriptor: Callable[[Any], bool] = inspect.isdatadescriptor


def can_trap(kind: type) -> bool:
    return not kind.__flags__ & IMMUTABLE_TYPE


@contextmanager
def trapping(attributes: Iterable[tuple[type, str]], on_use: OnUse) -> Iterator[None]:
    """Call `on_use` for each get, set or delete on an instance of exactly one of these classes."""
    traps: list[_Trap] = []
    try:
        with _lock:
            for kind, name in attributes:
                found = vars(kind).get(name, MISSING)
                traps.append(trap := found if type(found) is _Trap else _Trap(kind, name, found))
                trap.listeners.append(on_use)
                type.__setattr__(kind, name, trap)
        yield
    finally:
        with _lock:
            for trap in traps:
                trap.remove(on_use)


class _Trap(Transparent):
    """Does what Python would do without it, after telling its listeners."""

    def __init__(self, kind: type, name: str, replaced: Any) -> None:
        self._kind, self._name, self._replaced = kind, name, replaced
        self.listeners: list[OnUse] = []

    def remove(self, listener: OnUse) -> None:
        self.listeners = [each for each in self.listeners if each is not listener]
        if not self.listeners and vars(self._kind).get(self._name) is self:
            if self._replaced is MISSING:
                type.__delattr__(self._kind, self._name)
            else:
                type.__setattr__(self._kind, self._name, self._replaced)

    def __get__(self, instance: Any, kind: Any = None) -> Any:
        behind = self._tell(instance, kind or type(instance))
        if instance is not None and not _is_data_descriptor(behind):
            found = getattr(instance, "__dict__", {}).get(self._name, MISSING)
            if found is not MISSING:
                return found
        if behind is MISSING:
            raise AttributeError(f"{self._kind.__name__!r} object has no attribute {self._name!r}")
        return behind.__get__(instance, kind) if hasattr(type(behind), "__get__") else behind

    def __set__(self, instance: Any, value: Any) -> None:
        behind = self._tell(instance, type(instance))
        if _is_data_descriptor(behind):
            behind.__set__(instance, value)
        else:
            vars(instance)[self._name] = value

    def __delete__(self, instance: Any) -> None:
        behind = self._tell(instance, type(instance))
        if _is_data_descriptor(behind):
            behind.__delete__(instance)
        elif vars(instance).pop(self._name, MISSING) is MISSING:
            raise AttributeError(self._name)

    def _tell(self, instance: Any, kind: type) -> Any:
        """Report a use, and return the class attribute that this trap hides."""
        if type(instance) is self._kind:
            frame = (frame := inspect.currentframe()) and frame.f_back
            for listener in self.listeners:
                listener(self._kind, self._name, frame and frame.f_back)
        if self._replaced is not MISSING:
            return self._replaced
        bases = kind.__mro__[kind.__mro__.index(self._kind) + 1 :]
        return next((vars(base)[self._name] for base in bases if self._name in vars(base)), MISSING)
