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
    """Padding would change the model's results, or cannot be shown not to."""

    def __init__(self, cause: str, fix: str = MOVE_TO_SPLIT_OP, source: str | None = None) -> None:
        super().__init__(cause)
        self.reason = Reason(cause, fix, source)

    def at(self, source: str | None) -> "UnpaddableError":
        """Blame the line `source`, unless one is blamed already, and return this error."""
        self.reason = replace(self.reason, source=self.reason.source or source)
        return self


class TokenSymbols:
    """The symbols that stand for the token count in one trace."""

    def __init__(self, symbols: Collection[sympy.Symbol]) -> None:
        """If there are several `symbols`, they must be equal in every call that is padded."""
        self.symbols = frozenset(symbols)
        self._linear = functools.cache(self._as_linear)

    def __reduce__(self) -> tuple[Any, ...]:
        return TokenSymbols, (self.symbols,)

    def are_in(self, value: Any) -> bool:
        """Whether any number or tensor shape in `value` depends on the token count."""
        return any(map(self._are_in_leaf, leaves(value)))

    def dims(self, tensor: Tensor) -> list[int]:
        """Return the dims whose size depends on the token count."""
        return [dim for dim, size in enumerate(tensor.shape) if self._are_in_leaf(size)]

    def padded_dims(self, tensor: Any) -> PaddedDims | None:
        """Return the tensor's padded dims, or None if it has none.

        Raise UnpaddableError unless the real rows would be the first ones.
        """
        if not isinstance(tensor, Tensor) or not (dims := self.dims(tensor)):
            return None
        sizes = [self._linear(tensor.shape[dim].node.expr) for dim in dims]  # type: ignore[attr-defined]
        if any(size is None or size.offset or size.per_token < 1 for size in sizes):
            raise UnpaddableError("a size here is no multiple of the token count, so rows shift.")
        layout = zip(tensor.shape, tensor.stride(), strict=True)
        has_gaps = any(
            self.are_in(stride) and not (type(n) is int and n == 1) for n, stride in layout
        )
        rows = [size.per_token for size in sizes if size]
        return PaddedDims(tuple(zip(dims, rows, strict=True)), has_gaps)

    def unpad(self, value: Any, *, written: bool = False) -> Unpad | None:
        """Return how to give an op body `value` without its padding."""
        if isinstance(value, torch.Size) and self.are_in(value):
            return PaddedSize(tuple(map(self.unpad, value)))
        if isinstance(value, SYMBOLIC) and self.are_in(value):
            linear = self._linear(value.node.expr) if isinstance(value, torch.SymInt) else None
            if linear is None:
                raise UnpaddableError(
                    "an argument is computed from the token count.", "compute it in the op's body."
                )
            return linear
        dims = self.padded_dims(value)
        if dims is None or not written:
            return dims
        if dims.has_gaps:
            raise UnpaddableError(
                "the op writes to a tensor whose real rows are not one block of memory.",
                "make the token dim its outermost.",
            )
        return replace(dims, refills=not value.is_floating_point())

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

    def _as_linear(self, size: sympy.Expr) -> PaddedInt | None:
        """Return `size` as a linear function of the token count, or None if it is not one."""
        offset, rest = size.xreplace(dict.fromkeys(self.symbols, _COUNT)).as_coeff_Add()
        per_token, count = rest.as_coeff_Mul()
        is_linear = count == _COUNT and per_token.is_Integer and offset.is_Integer
        return PaddedInt(int(per_token), int(offset)) if is_linear else None


def specializing_line(mode: _torch.FakeTensorMode) -> str | None:
    """Return the last line that tied a size to one number."""
    ties = [s for e, s in _torch.size_guards(mode) if isinstance(e, sympy.Eq) and e.rhs.is_number]
    return ties[-1] if ties else None
