"""A cache that is bounded by the sizes of its values, and drops the least recently used."""

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

_Value = TypeVar("_Value")


class LruCache(Generic[_Value]):
    def __init__(self, capacity: int, size_of: Callable[[_Value], int]) -> None:
        self.capacity, self.size, self._size_of = capacity, 0, size_of
        self._values: dict[Hashable, _Value] = {}

    def get(self, key: Hashable) -> _Value | None:
        if (value := self._values.pop(key, None)) is not None:
            self._values[key] = value
        return value

    def add(self, key: Hashable, value: _Value) -> None:
        if self.get(key) is None:
            self._values[key] = value
            self.size += self._size_of(value)
        while self.size > self.capacity:
            self.size -= self._size_of(self._values.pop(next(iter(self._values))))
