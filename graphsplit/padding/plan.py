"""The padding plan: where a trace holds, and how each value depends on the token count."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import sympy
import torch
from torch import Tensor

from graphsplit.errors import Reason
from graphsplit.guards.outside_state import OutsideState
from graphsplit.utils.targets import Target

NOT_PADDING = "not padding"
UNTIL_THEN = "Until then, each token count is recorded at its exact size."
MOVE_TO_SPLIT_OP = (
    "move it into a function marked with `@graphsplit.split_op`, which sees real rows only. "
    + UNTIL_THEN
)
WRITES_TOKENS = (
    "a tensor with a row for each token is written to or static, so it cannot be padded.",
    "write to a clone of it.",
)
SizeGuard = tuple[Any, str | None]
"""A condition on sizes, and the line that it comes from."""


class Unpad(Protocol):
    """Turns a padded value into what eager mode would have at the real token count."""

    def real(self, padded: Any, count: int) -> Any: ...


@dataclass(frozen=True)
class PaddedDims:
    """The dims of a tensor that have rows for each token."""

    dims: tuple[tuple[int, int], ...]
    """Each token dim, and how many rows a token has in it."""
    has_gaps: bool = False
    """Whether its strides depend on the count, so that real rows are not laid out as in eager."""
    refills: bool = False
    """Whether an op body writes indices to it, so that its padding rows must be refilled after."""

    def shape(self, other: Sequence[int], count: int) -> tuple[int, ...]:
        """Return the shape `other` with each token dim sized for `count` tokens."""
        shape = list(other)
        for dim, rows in self.dims:
            shape[dim] = rows * count
        return tuple(shape)

    def view(self, padded: Tensor, count: int) -> Tensor:
        """Return a view of the real rows."""
        for dim, rows in self.dims:
            if padded.size(dim) != rows * count:
                padded = padded.narrow(dim, 0, rows * count)
        return padded

    def real(self, padded: Tensor, count: int) -> Tensor:
        """Return the real rows for an op body: a view, or a copy if the view would have gaps."""
        view = self.view(padded, count)
        return view.clone() if self.has_gaps and view is not padded else view

    def for_caller(self, padded: Tensor, count: int, borrows: bool) -> Tensor:
        """Return the real rows as a copy, or as a view if the caller borrows and it has no gaps."""
        view = self.view(padded, count)
        return view.detach() if borrows and not self.has_gaps else view.clone()


@dataclass(frozen=True)
class PaddedInt:
    """An integer that is linear in the token count."""

    per_token: int
    offset: int

    def real(self, padded: int, count: int) -> int:
        return self.per_token * count + self.offset


@dataclass(frozen=True)
class PaddedSize:
    """A `torch.Size` with items that are linear in the token count."""

    items: tuple[Unpad | None, ...]

    def real(self, padded: torch.Size, count: int) -> torch.Size:
        pairs = zip(self.items, padded, strict=True)
        return torch.Size(unpad.real(size, count) if unpad else size for unpad, size in pairs)


@dataclass(frozen=True)
class CallPadding:
    """How a call between graphs is given real rows, and which of its results are padded."""

    unpads: Mapping[int, Unpad] | None
    """How to unpad each flat argument, by position. None if the call can stay in its graph."""
    outputs: Sequence[PaddedDims | None] = ()
    target: Target | None = None
    """In uncompiled code, the split point that is called. None for a lookup such as `x[index]`."""


@dataclass(eq=False)
class PaddingPlan:
    """What one symbolic trace of a model has shown about padding it."""

    symbols: Collection[sympy.Symbol] = ()
    """The symbols that stand for the token count."""
    guards: Sequence[SizeGuard] = ()
    """What the trace has assumed of the count. They must hold at the real count and the bucket."""
    refusal: Reason | None = None
    """Why the model cannot be padded wherever the guards hold."""
    calls: Sequence[CallPadding] = ()
    """The calls that may run between graphs, in program order."""
    outputs: Sequence[PaddedDims | None] = ()
    """The padded dims of each of the model's output tensors."""
    trusts_an_op: bool = False
    """Whether an op inside a graph gets padding rows on the user's word, by `allow_padding`."""

    def sizes_at(self, count: int) -> dict[sympy.Symbol, sympy.Integer]:
        """Return the value of each symbol at `count` tokens."""
        return dict.fromkeys(self.symbols, sympy.Integer(count))

    def failed_guard(
        self, count: int, others: Mapping[sympy.Symbol, sympy.Integer] | None = None
    ) -> Reason | None:
        """Return why the trace does not hold at `count`. `others` has the rest of its sizes."""
        sizes = {**(others or {}), **self.sizes_at(count)}
        for guard, source in self.guards:
            if guard.xreplace(sizes) != sympy.true:
                return depends_on_count(source)
        return None


@dataclass(slots=True)
class Padding:
    """How one call is padded to its bucket."""

    plan: PaddingPlan
    count: int
    """The real token count."""
    bucket: int
    inputs: Sequence[Any]
    """The call's inputs, with any integer that holds the token count set to the bucket."""
    checked_state: tuple[OutsideState, Hashable] | None = None
    """Outside state that was checked to find the plan, so the runner need not check it again."""


def depends_on_count(source: str | None) -> Reason:
    """Return the reason for a trace that holds only at some token counts."""
    return Reason(
        "what it does depends on the exact token count, through a branch, a loop, `len` or a "
        "tensor of fixed size.",
        f"use `x.shape[0]` as a size only, or {MOVE_TO_SPLIT_OP}",
        source,
    )
