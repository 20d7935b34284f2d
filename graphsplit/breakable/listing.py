"""List what an uncompiled model runs: its split points, and the launches between them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from graphsplit.base.source import calling_line
from graphsplit.base.targets import sole_overload
from graphsplit.runtime.log import Log


@dataclass(frozen=True)
class Point:
    """A call of a split point."""

    name: str
    source: str | None
    is_captured: bool = False


@dataclass
class Stretch:
    """The launches between two split points."""

    names: list[str] = field(default_factory=list)
    sources: list[str | None] = field(default_factory=list)


class Listing(Log):
    def __init__(self) -> None:
        self.steps: list[Point | Stretch] = []
        self._open: Stretch | None = None
        self._next_name: str | None = None
        self._in_point = False

    @property
    def codes(self) -> dict[tuple[str, ...], int]:
        """A number for each distinct stretch, by its names."""
        distinct = dict.fromkeys((*s.names,) for s in self.steps if isinstance(s, Stretch))
        return {names: number for number, names in enumerate(distinct)}

    def reached(self, step: Point) -> None:
        self._open, self._in_point = None, step.is_captured
        self.steps.append(step)

    def calling(self, function: Callable[..., Any]) -> None:
        op = sole_overload(function)
        self._next_name = str(op) if op else _name_of(function)

    def launched(self, function: Callable[..., Any], args: Any, kwargs: Any, result: Any) -> None:
        name, self._next_name = self._next_name or _name_of(function), None
        if self._in_point:
            self._in_point = False
            return
        if self._open is None:
            self.steps.append(stretch := Stretch())
            self._open = stretch
        self._open.names.append(name.removesuffix(".default"))
        self._open.sources.append(calling_line())
        self.listed(self._open, args, kwargs, result)

    def listed(self, stretch: Stretch, args: Any, kwargs: Any, result: Any) -> None:
        """The last launch of `stretch` had these values."""

    def graph_ended(self) -> None:
        self._open = None


def _name_of(function: Any) -> str:
    is_op = sole_overload(function) is not None
    return str(function) if is_op else getattr(function, "__qualname__", type(function).__name__)
