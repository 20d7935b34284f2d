"""Notice, from call to call, a size that keeps growing though its graph shows no sign of that.

The caller may grow a cache itself, for example. The frame is then compiled once more, and the nodes
that use the size leave the pieces.
"""

from collections.abc import Collection, Mapping, Sequence
from types import CodeType
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

HAS_GROWN = "a size has grown call after call, so the ops that use it will run between graphs"
_INCREASES_IN_A_ROW = 3

_names = WeakIdKeyDictionary()


def seen_to_grow(code: CodeType) -> frozenset[str]:
    """Return Dynamo's names for the sizes that have kept growing in calls of this code."""
    return _names.get(code, frozenset())


def forget_growth() -> None:
    _names.clear()


class GrowthWatch:
    """Counts how often in a row each of a graph's suspect sizes has increased."""

    def __init__(self, code: CodeType, suspects: Mapping[int, str], sizes: Collection[int]) -> None:
        """`sizes` has the positions of all inputs that key the graphs, with the suspects."""
        self._code, self._suspects = code, suspects
        self._others = [index for index in sizes if index not in suspects]
        self._last_others: list[int] = []
        self._last: dict[int, tuple[int, int]] = {}
        self._has_grown = False

    def observe(self, inputs: Sequence[Any]) -> None:
        # A size that grows with the token count, as a mask's does, costs no recordings of its own.
        if (others := [inputs[index] for index in self._others]) != self._last_others:
            self._last_others, self._last = others, {}
        for index, name in self._suspects.items():
            size = inputs[index]
            last, increases = self._last.setdefault(index, (size, 0))
            # Layers that share a frame call it with the same size, one after the other.
            if size != last:
                self._last[index] = size, (increases := increases + 1 if size > last else 0)
                if increases == _INCREASES_IN_A_ROW:
                    _names[self._code] = seen_to_grow(self._code) | {name}
                    self._has_grown = True

    def is_steady(self, _: Any = None) -> bool:
        """Whether the graph is still cut as it should be. This is one of Dynamo's guards."""
        return not self._has_grown
