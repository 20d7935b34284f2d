"""Spare a warm-up the watching of an op body in layer after layer, at size after size.

Every call is watched until a whole run has shown that the op is *steady*: that calls with equal
layouts and scalars touch the same things. From then on, a run watches the first of each such group
of calls, and takes the others to touch what that one did.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from graphsplit.base.tensors import is_ordinary
from graphsplit.guards.flatten import CONSTANTS


class Footprint(NamedTuple):
    """What a body has touched, besides memory that it made."""

    written: tuple[int, ...]
    """By position among the tensors that it was given."""
    exposed: tuple[int, ...]
    others: tuple[frozenset[int], ...]
    """The addresses of whatever else it used, wrote to and exposed."""


@dataclass
class Repeats:
    """Of one run."""

    steady: set[Hashable]
    """Shared by the runs of one model that differ only in their sizes."""
    _first: dict[Hashable, Footprint | None] = field(default_factory=dict)
    _is_steady: dict[Hashable, bool] = field(default_factory=dict)

    def known(self, op: Hashable, signature: Hashable) -> Footprint | None:
        """None if the call must be watched."""
        return self._first.get((op, signature)) if op in self.steady else None

    def note(self, op: Hashable, signature: Hashable, footprint: Footprint | None) -> None:
        """With None for a call that no other can be taken to be like."""
        first = self._first.setdefault((op, signature), footprint)
        is_alike = footprint is not None and footprint == first
        self._is_steady[op] = is_alike and self._is_steady.get(op, True)
        if not is_alike:
            self.steady.discard(op)

    @property
    def are_steady(self) -> bool:
        """All ops of the run so far."""
        return all(self._is_steady.values())

    def finish(self) -> None:
        """For a run that has met no hazard."""
        self.steady.update(op for op, is_steady in self._is_steady.items() if is_steady)


def signature_of(args: Sequence[Any], kwargs: dict[str, Any]) -> Hashable | None:
    """Equal for calls that differ only in where their tensors are. None if that is not known."""
    parts: list[Any] = [*kwargs]
    for value in (*args, *kwargs.values()):
        kind = type(value)
        if kind in CONSTANTS:
            parts += kind, value
        elif isinstance(value, Tensor) and is_ordinary(value):
            parts += value.dtype, value.device, value.shape, value.stride(), value.requires_grad
        elif kind is float:
            parts += kind, repr(value)
        elif kind in (list, tuple) and (items := signature_of(value, {})) is not None:
            parts += kind, items
        else:
            return None
    return tuple(parts)
