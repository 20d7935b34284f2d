"""Typed access to one JSON object of a dump, so that nothing after the reader meets a bad value."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from graphsplit.viewer.errors import DamageError
from graphsplit.viewer.records import Id

T = TypeVar("T")

# Far above any real count or time, and low enough that sums stay finite.
_LARGEST = 2**62


def _is_string(value: object) -> bool:
    return isinstance(value, str)


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < _LARGEST


def _is_number(value: object) -> bool:
    return _is_count(value) or (type(value) is float and 0 <= value < _LARGEST)


class Fields:
    def __init__(self, values: object) -> None:
        if not isinstance(values, dict):
            raise DamageError("a JSON object was expected")
        self._values = values

    def maybe(self, read: Callable[[str], T], name: str) -> T | None:
        """For a field that may be null."""
        return None if self._values.get(name) is None else read(name)

    def string(self, name: str) -> str:
        return self._one(name, _is_string, "a string")

    def strings(self, name: str) -> list[str]:
        return self._many(name, _is_string, "strings")

    def count(self, name: str) -> int:
        return self._one(name, _is_count, "a whole number, 0 or more")

    def counts(self, name: str) -> list[int]:
        return self._many(name, _is_count, "whole numbers, 0 or more")

    def number(self, name: str) -> float:
        return self._one(name, _is_number, "a number, 0 or more")

    def numbers(self, name: str) -> list[float]:
        return self._many(name, _is_number, "numbers, 0 or more")

    def flag(self, name: str) -> bool:
        return self._one(name, lambda value: isinstance(value, bool), "true or false")

    def choice(self, name: str, *choices: str) -> str:
        return self._one(name, choices.__contains__, f"one of {', '.join(choices)}")

    def mapping(self, name: str) -> dict[str, Any]:
        return self._one(name, lambda value: isinstance(value, dict), "an object")

    def objects(self, name: str) -> list["Fields"]:
        return list(map(Fields, self._many(name, lambda item: isinstance(item, dict), "objects")))

    def words(self, name: str, separator: str) -> str:
        """A string, or a list of them joined."""
        if isinstance(self._values.get(name), list):
            return separator.join(self.strings(name))
        return self.string(name)

    def source(self) -> str | None:
        return self.maybe(self.string, "source")

    def id(self, name: str = "id") -> Id:
        return self._one(name, lambda value: _is_count(value) or _is_string(value), "an id")

    def referent(self, name: str, known: Mapping[Id, T], kind: str) -> T:
        if (key := self.id(name)) not in known:
            raise DamageError(f'"{name}" refers to {kind} {key!r:.40}, which no earlier line holds')
        return known[key]

    def _one(self, name: str, fits: Callable[[Any], bool], expected: str) -> Any:
        if name not in self._values:
            raise DamageError(f'"{name}" is missing')
        if not fits(self._values[name]):
            raise DamageError(f'"{name}" should be {expected}')
        return self._values[name]

    def _many(self, name: str, fits: Callable[[Any], bool], expected: str) -> list[Any]:
        return self._one(
            name,
            lambda value: isinstance(value, list) and all(map(fits, value)),
            f"a list of {expected}",
        )
