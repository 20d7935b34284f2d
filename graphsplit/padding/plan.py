"""The padding plan: where a trace holds, and how each value depends on the token count."""

import functools
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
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
    'name the module class, method or function around it in the "split_ops" option, so that it '
    "sees real rows only. " + UNTIL_THEN
)
WRITES_TOKENS = (
    "a tensor with a row for each token is written to or static, so it cannot be padded.",
    'write to a clone of it, or leave out "capture_sizes".',
)
SizeGuard = tuple[Any, str | None]
"""A condition on sizes, and the line that it comes from."""


Counts = tuple[int, ...]
"""The token count along each padded *axis*: `(tokens,)`, or `(batch, length)`."""


class Unpad(Protocol):
    """Turns a padded value into what eager mode would have at the real token counts."""

    def real(self, padded: Any, counts: Counts) -> Any: ...


@dataclass(frozen=True)
class PaddedInt:
    """An integer that is a polynomial in the token counts, such as `4 * batch * length - 1`."""

    terms: tuple[tuple[int, tuple[int, ...]], ...]
    """Each term's coefficient, and the axes whose counts multiply it."""

    def real(self, padded: Any, counts: Counts) -> int:
        total = 0
        for term, axes in self.terms:
            for axis in axes:
                term *= counts[axis]
            total += term
        return total

    @property
    def grows(self) -> bool:
        """Whether it is no smaller at the bucket than at the real counts."""
        return all(coefficient > 0 for coefficient, axes in self.terms if axes)

    @property
    def axes(self) -> set[int]:
        return {axis for _, axes in self.terms for axis in axes}

    @property
    def axis(self) -> int | None:
        """The axis whose count it equals, if there is one."""
        (coefficient, axes), *others = self.terms
        return axes[0] if coefficient == 1 and len(axes) == 1 and not others else None


@dataclass(frozen=True)
class PaddedNumber:
    """Any other number that follows from the token counts, such as `length ** -0.5`."""

    expression: sympy.Basic
    symbols: tuple[tuple[sympy.Symbol, int], ...]
    """Each symbol, with its axis."""
    kind: type

    def real(self, padded: Any, counts: Counts) -> Any:
        return _evaluate(self, counts)


@functools.lru_cache(maxsize=4096)
def _evaluate(number: PaddedNumber, counts: Counts) -> Any:
    sizes = {symbol: sympy.Integer(counts[axis]) for symbol, axis in number.symbols}
    return number.kind(number.expression.xreplace(sizes))


@dataclass(frozen=True)
class PaddedDims:
    """The dims of a tensor that have padding rows. The real rows come first."""

    dims: tuple[tuple[int, PaddedInt], ...]
    """Each token dim, and its size."""
    has_gaps: bool = False
    """Whether its strides depend on the count, so that real rows are not laid out as in eager."""
    refills: bool = False
    """Whether an op body writes indices to it, so that its padding rows must be refilled after."""

    def shape(self, other: Sequence[int], counts: Counts) -> tuple[int, ...]:
        """Return the shape `other` with each token dim sized for `counts`."""
        shape = list(other)
        for dim, size in self.dims:
            shape[dim] = size.real(None, counts)
        return tuple(shape)

    def view(self, padded: Tensor, counts: Counts) -> Tensor:
        """Return a view of the real rows."""
        for dim, size in self.dims:
            if padded.size(dim) != (rows := size.real(None, counts)):
                padded = padded.narrow(dim, 0, rows)
        return padded

    def real(self, padded: Tensor, counts: Counts) -> Tensor:
        """Return the real rows for an op body: a view, or a copy if the view would have gaps."""
        view = self.view(padded, counts)
        return view.clone() if self.has_gaps and view is not padded else view

    def for_caller(self, padded: Tensor, counts: Counts, borrows: bool) -> Tensor:
        """Return the real rows as a copy, or as a view if the caller borrows and it has no gaps."""
        view = self.view(padded, counts)
        return view.detach() if borrows and not self.has_gaps else view.clone()


@dataclass(frozen=True)
class PaddedSize:
    """A `torch.Size` with items that depend on the token counts."""

    items: tuple[Unpad | None, ...]

    def real(self, padded: torch.Size, counts: Counts) -> torch.Size:
        pairs = zip(self.items, padded, strict=True)
        return torch.Size(unpad.real(size, counts) if unpad else size for unpad, size in pairs)


@dataclass(frozen=True)
class CallPadding:
    """How a call between graphs is given real rows, and which of its results are padded."""

    unpads: Mapping[int, Unpad]
    """How to unpad each flat argument, by position."""
    outputs: Sequence[PaddedDims | None]
    target: Target | None = None
    """In uncompiled code, the split point that is called. None for an automatic cut."""
    unplaced: Collection[int] = ()
    """In uncompiled code, the positions of the results that no graph reads. None is padded."""


@dataclass(eq=False)
class PaddingPlan:
    """What one symbolic trace of a model has shown about padding it."""

    symbols: Mapping[sympy.Symbol, int] = field(default_factory=dict)
    """The symbols that stand for a token count, each with its axis."""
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
    masks_keys: bool = False
    """Whether uncompiled attention reads the real count on the device, to mask its padding keys."""

    def sizes_at(self, counts: Counts) -> dict[sympy.Symbol, sympy.Integer]:
        """Return the value of each symbol at these token counts."""
        return {symbol: sympy.Integer(counts[axis]) for symbol, axis in self.symbols.items()}

    def failed_guard(
        self, counts: Counts, others: Mapping[sympy.Symbol, sympy.Integer] | None = None
    ) -> Reason | None:
        """Return why the trace does not hold at `counts`. `others` has the rest of its sizes."""
        sizes = {**(others or {}), **self.sizes_at(counts)}
        for guard, source in self.guards:
            if guard.xreplace(sizes) != sympy.true:
                return depends_on_count(source)
        return None


@dataclass(slots=True)
class Padding:
    """How one call is padded to its bucket."""

    plan: PaddingPlan
    counts: Counts
    """The real token counts."""
    bucket: Counts
    inputs: Sequence[Any]
    """The call's inputs, with any integer that holds the token count set to the bucket."""
    checked_state: tuple[OutsideState, Hashable] | None = None
    """Outside state that was checked to find the plan, so the runner need not check it again."""


def depends_on_count(source: str | None) -> Reason:
    """Return the reason for a trace that holds only at some token counts."""
    return Reason(
        "what it does depends on the exact token count, through a branch, a loop, `len` or a "
        "tensor of fixed size.",
        MOVE_TO_SPLIT_OP,
        source,
    )
