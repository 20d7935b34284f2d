"""Find the token count in the sizes of a symbolic trace."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from graphsplit import _torch
from graphsplit.errors import GraphsplitError, Reason, or_split_around_it
from graphsplit.padding.plan import (
    MOVE_TO_SPLIT_OP,
    PaddedDims,
    PaddedInt,
    PaddedNumber,
    PaddedSize,
    SizeGuard,
    Unpad,
)
from graphsplit.utils.nesting import leaves
from graphsplit.utils.tensors import SYMBOLIC

_PYTHON_TYPES = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


class UnpaddableError(GraphsplitError):
    """Padding would change the model's results, or cannot be shown not to."""

    def __init__(self, cause: str, fix: str = MOVE_TO_SPLIT_OP, source: str | None = None) -> None:
        super().__init__(cause)
        self.reason = Reason(
            cause, fix if "capture_sizes" in fix else or_split_around_it(fix), source
        )

    def at(self, source: str | None) -> "UnpaddableError":
        """Blame the line `source`, unless one is blamed already, and return this error."""
        self.reason = replace(self.reason, source=self.reason.source or source)
        return self


class TokenSymbols:
    """The symbols that stand for the token counts in one trace."""

    def __init__(self, symbols: Mapping[sympy.Symbol, int]) -> None:
        """`symbols` has the axis of each. Those of one axis must be equal in every padded call."""
        self.symbols = dict(symbols)
        self._polynomial = functools.cache(self._as_polynomial)

    def __reduce__(self) -> tuple[Any, ...]:
        return TokenSymbols, (self.symbols,)

    def are_in(self, value: Any) -> bool:
        """Whether any number or tensor shape in `value` depends on the token count."""
        return any(map(self._are_in_leaf, leaves(value)))

    def dims(self, tensor: Tensor) -> list[int]:
        """Return the dims whose size depends on the token count."""
        return [dim for dim, size in enumerate(tensor.shape) if self._are_in_leaf(size)]

    def axis_of(self, size: Any) -> int | None:
        """Return the axis whose count `size` is, or None."""
        found = self._polynomial(size.node.expr) if self._are_in_leaf(size) else None
        return found.axis if found else None

    def are_equal(self, first: Any, second: Any) -> bool:
        """Whether two sizes are equal in every padded call, though their symbols may differ."""
        if statically_known_true(first == second):
            return True
        return (axis := self.axis_of(first)) is not None and axis == self.axis_of(second)

    def padded_dims(self, tensor: Any, *, is_loose: bool = False) -> PaddedDims | None:
        """Return the tensor's padded dims, or None if it has none.

        Raise UnpaddableError if a dim cannot be padded. A tensor that `is_loose` is in no graph,
        and has its real size in such a dim.
        """
        dims = []
        for dim in self.dims(tensor) if isinstance(tensor, Tensor) else ():
            size = self._polynomial(tensor.shape[dim].node.expr)
            if size is not None and size.grows:
                dims.append((dim, size))
            elif not is_loose:
                raise UnpaddableError("a size here is no sum of multiples of the token count.")
        if not dims:
            return None
        layout = zip(tensor.shape, tensor.stride(), strict=True)
        has_gaps = any(
            self.are_in(stride) and not (type(n) is int and n == 1) for n, stride in layout
        )
        return PaddedDims(tuple(dims), has_gaps)

    def unpad(
        self, value: Any, *, written: bool = False, is_loose: bool = False, may_copy: bool = False
    ) -> Unpad | None:
        """Return how to give an op body `value` without its padding.

        If it `may_copy`, the body can write to a copy of rows that have gaps, which is copied back.
        """
        if isinstance(value, torch.Size) and self.are_in(value):
            return PaddedSize(tuple(map(self.unpad, value)))
        if isinstance(value, SYMBOLIC) and self.are_in(value):
            found = self._polynomial(value.node.expr) if isinstance(value, torch.SymInt) else None
            if found is None and not value.node.expr.free_symbols <= self.symbols.keys():
                raise UnpaddableError("an argument is computed from the token count.")
            kind = _PYTHON_TYPES[type(value)]
            return found or PaddedNumber(value.node.expr, tuple(self.symbols.items()), kind)
        dims = self.padded_dims(value, is_loose=is_loose)
        if dims is None or not written:
            return dims
        if dims.has_gaps and not may_copy:
            raise UnpaddableError(
                "the op writes to a tensor whose real rows are not one block of memory."
            )
        return replace(dims, refills=dims.has_gaps or not value.is_floating_point())

    def guards(self, mode: _torch.FakeTensorMode) -> list[SizeGuard]:
        """Return the guards of the trace that involve the token count."""
        found = [(_torch.with_known_sizes(mode, x), line) for x, line in _torch.size_guards(mode)]
        return [each for each in found if each[0].free_symbols & self.symbols.keys()]

    def _are_in_leaf(self, leaf: Any) -> bool:
        if isinstance(leaf, Tensor):
            return any(map(self._are_in_leaf, leaf.shape))
        return isinstance(leaf, SYMBOLIC) and not self.symbols.keys().isdisjoint(
            leaf.node.expr.free_symbols
        )

    def _as_polynomial(self, size: sympy.Expr) -> PaddedInt | None:
        """Return `size` as a polynomial in the token counts, or None if it is not one."""
        terms = []
        # With one symbol for each axis, a size such as `a * b // c` can cancel.
        by_axis = {axis: symbol for symbol, axis in self.symbols.items()}
        size = size.xreplace({symbol: by_axis[axis] for symbol, axis in self.symbols.items()})
        for term, coefficient in size.expand().as_coefficients_dict().items():
            powers = {} if term == 1 else term.as_powers_dict()
            is_product = all(x in self.symbols and int(n) == n > 0 for x, n in powers.items())
            if not (is_product and coefficient.is_Integer):
                return None
            axes = sorted(self.symbols[x] for x, n in powers.items() for _ in range(n))
            terms.append((int(coefficient), tuple(axes)))
        return PaddedInt(tuple(sorted(terms)))


def specializing_line(mode: _torch.FakeTensorMode) -> str | None:
    """Return the last line that tied a size to one number."""
    ties = [s for e, s in _torch.size_guards(mode) if isinstance(e, sympy.Eq) and e.rhs.is_number]
    return ties[-1] if ties else None
