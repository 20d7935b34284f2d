"""Find the token count in the sizes of a symbolic trace."""

import functools
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import Tensor

from graphsplit import _torch
from graphsplit.errors import GraphsplitError, Reason
from graphsplit.padding.plan import (
    MOVE_TO_SPLIT_OP,
    PaddedDims,
    PaddedInt,
    PaddedSize,
    SizeGuard,
    Unpad,
)
from graphsplit.utils.nesting import leaves
from graphsplit.utils.tensors import SYMBOLIC

_COUNT = sympy.Symbol("tokens", integer=True, positive=True)


class UnpaddableError(GraphsplitError):
    def __init__(self, cause: str, fix: str = MOVE_TO_SPLIT_OP, source: str | None = None) -> None:
        super().__init__(cause)
        self.reason = Reason(cause, fix, source)

    def at(self, source: str | None) -> "UnpaddableError":
        self.reason = replace(self.reason, source=self.reason.source or source)
        return self


class TokenSymbols:
    def __init__(self, symbols: Collection[sympy.Symbol]) -> None:
        """Several symbols must have one value in every call that is padded."""
        self.symbols = frozenset(symbols)
        self._line = functools.cache(self._as_line)

    def __reduce__(self) -> tuple[Any, ...]:
        return TokenSymbols, (self.symbols,)

    def are_in(self, value: Any) -> bool:
        return any(map(self._are_in_leaf, leaves(value)))

    def dims(self, tensor: Tensor) -> list[int]:
        return [dim for dim, size in enumerate(tensor.shape) if self._are_in_leaf(size)]

    def padded_dims(self, tensor: Any) -> PaddedDims | None:
        """Raise UnpaddableError unless the real rows would be the first ones."""
        if not isinstance(tensor, Tensor) or not (dims := self.dims(tensor)):
            return None
        lines = [self._line(tensor.shape[dim].node.expr) for dim in dims]  # type: ignore[attr-defined]
        if any(line is None or line.offset or line.per_token < 1 for line in lines):
            raise UnpaddableError("a size here is no multiple of the token count, so rows shift.")
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        has_gaps = any(self.are_in(s) and not (type(n) is int and n == 1) for n, s in steps)
        rows = [line.per_token for line in lines if line]
        return PaddedDims(tuple(zip(dims, rows, strict=True)), has_gaps)

    def unpad(self, value: Any, *, written: bool = False) -> Unpad | None:
        """Return how to give an op body `value` without its padding."""
        if isinstance(value, torch.Size) and self.are_in(value):
            return PaddedSize(tuple(map(self.unpad, value)))
        if isinstance(value, SYMBOLIC) and self.are_in(value):
            line = self._line(value.node.expr) if isinstance(value, torch.SymInt) else None
            if line is None:
                raise UnpaddableError(
                    "an argument is computed from the token count.", "compute it in the op's body."
                )
            return line
        rows = self.padded_dims(value)
        if rows is None or not written:
            return rows
        if rows.has_gaps:
            raise UnpaddableError(
                "the op writes to a tensor whose real rows are not one block of memory.",
                "make the token dim its outermost.",
            )
        return replace(rows, refills=not value.is_floating_point())

    def guards(self, mode: _torch.FakeTensorMode) -> list[SizeGuard]:
        """Return the guards of the trace that involve the token count."""
        found = [(_torch.with_known_sizes(mode, x), line) for x, line in _torch.size_guards(mode)]
        return [each for each in found if each[0].free_symbols & self.symbols]

    def _are_in_leaf(self, leaf: Any) -> bool:
        if isinstance(leaf, Tensor):
            return any(map(self._are_in_leaf, leaf.shape))
        return isinstance(leaf, SYMBOLIC) and not self.symbols.isdisjoint(
            leaf.node.expr.free_symbols
        )

    def _as_line(self, size: sympy.Expr) -> PaddedInt | None:
        offset, rest = size.xreplace(dict.fromkeys(self.symbols, _COUNT)).as_coeff_Add()
        per_token, count = rest.as_coeff_Mul()
        is_line = count == _COUNT and per_token.is_Integer and offset.is_Integer
        return PaddedInt(int(per_token), int(offset)) if is_line else None


def specializing_line(mode: _torch.FakeTensorMode) -> str | None:
    """Return the last line that tied a size to one number."""
    ties = [s for e, s in _torch.size_guards(mode) if isinstance(e, sympy.Eq) and e.rhs.is_number]
    return ties[-1] if ties else None
