"""How a value depends on the token count, and what is left of it without its padding."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from graphsplit.base.arguments import Arguments
from graphsplit.base.tensors import copy_padded
from graphsplit.runtime.executor import Body
from graphsplit.runtime.trial import Trial


class Cut(Protocol):
    def real(self, padded: Any, count: int) -> Any: ...


@dataclass(frozen=True)
class Rows:
    """A tensor with rows for each token."""

    dims: tuple[tuple[int, int], ...]
    """Each token dim, and how many rows a token has in it."""
    has_gaps: bool = False
    """Its strides depend on the count, so its real rows are not laid out as in eager mode."""
    refills: bool = False
    """A body writes indices to it, so its padding rows must be made valid afterwards."""

    def shape(self, other: Sequence[int], count: int) -> tuple[int, ...]:
        shape = list(other)
        for dim, rows in self.dims:
            shape[dim] = rows * count
        return tuple(shape)

    def view(self, padded: Tensor, count: int) -> Tensor:
        for dim, rows in self.dims:
            if padded.size(dim) != rows * count:
                padded = padded.narrow(dim, 0, rows * count)
        return padded

    def real(self, padded: Tensor, count: int) -> Tensor:
        view = self.view(padded, count)
        return view.clone() if self.has_gaps and view is not padded else view

    def for_caller(self, padded: Tensor, count: int, borrows: bool) -> Tensor:
        view = self.view(padded, count)
        return view.detach() if borrows and not self.has_gaps else view.clone()


@dataclass(frozen=True)
class Number:
    per_token: int
    offset: int

    def real(self, padded: int, count: int) -> int:
        return self.per_token * count + self.offset


@dataclass(frozen=True)
class Sizes:
    items: tuple[Cut | None, ...]

    def real(self, padded: torch.Size, count: int) -> torch.Size:
        pairs = zip(self.items, padded, strict=True)
        return torch.Size(cut.real(size, count) if cut else size for cut, size in pairs)


def on_real_rows(
    body_for: Callable[[int], Body], arguments: Arguments, cuts: Mapping[int, Cut]
) -> Body:
    """A body that takes the real count, and then the value of each of `arguments.slots`."""
    body_for = functools.lru_cache(maxsize=8)(body_for)
    refilled = [slot for slot, cut in cuts.items() if isinstance(cut, Rows) and cut.refills]

    def body(count: int, *values: Any) -> Sequence[Any]:
        padded = dict(zip(arguments.slots, values, strict=True))
        real = padded | {slot: cut.real(padded[slot], count) for slot, cut in cuts.items()}
        args, kwargs = arguments.filled(real)
        results = body_for(count)(*args, **kwargs)
        for slot in refilled:
            if real[slot] is not padded[slot]:
                copy_padded(padded[slot], real[slot].clone())
        return results

    return body


def share_token_count(executor: Trial, count: Any) -> None:
    """Keep `graphsplit.token_count()` right, for the ops that are given padding rows."""

    def allocate() -> list[Tensor]:
        return [torch.empty((), dtype=torch.int32, device=executor.device.device)]

    def fill(buffer: Tensor, count: int) -> Sequence[Any]:
        buffer.fill_(count)
        return ()

    (buffer,) = executor.setup(allocate, (), {})
    executor.eager(fill, (buffer, count), {})
    executor.scope.token_count = executor.place(buffer)
