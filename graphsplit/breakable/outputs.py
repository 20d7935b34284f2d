"""Make each call's own outputs: new containers, around tensors that share memory as in eager."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from graphsplit.base.tensors import clone_strided, storage_address
from graphsplit.base.tracking import Tracked
from graphsplit.breakable.rebuilding import builder
from graphsplit.padding.rows import Rows

Maker = Callable[[Sequence[Any], dict[int, Any]], Any]
"""Takes the values of a call, the first of which is the real count, and the storages copied."""


class Outputs:
    def __init__(
        self,
        output: Any,
        given: Sequence[Any],
        live: Sequence[Any],
        existing: Collection[int],
        rows: Sequence[Rows | None] | None,
        padded: Collection[int],
        *,
        borrows: bool,
    ) -> None:
        """`given` is what the model got for each of the inputs, and `live` the caller's own.

        Raises ValueError for an output that cannot be made again.
        """
        self._borrows = borrows
        found = Tracked({"output": output}, opaque=existing)
        if rows is not None and len(rows) != len(found.tensors):
            raise ValueError("other tensors than the padding check saw")
        self.values: list[Any] = []
        """What `make` needs after the count."""
        inputs = {id(value): index for index, value in enumerate(given)}
        bases = {storage_address(t): i for i, t in enumerate(given) if isinstance(t, Tensor)}
        sharing = Counter(map(storage_address, found.tensors))
        self._makers: list[Maker] = []
        positions = {}
        for tensor, its_rows in zip(
            found.tensors, rows or [None] * len(found.tensors), strict=True
        ):
            address, positions[id(tensor)] = storage_address(tensor), len(self._makers)
            base = bases.get(address) if tensor.numel() else None
            is_in_place = its_rows is None or not its_rows.has_gaps
            if id(tensor) in inputs:
                maker = self._as_it_is(live[inputs[id(tensor)]])
            elif base is not None and given[base].dtype == tensor.dtype and base not in padded:
                maker = _cut(self._view_of_input(tensor, given[base], live[base]), its_rows)
            elif sharing[address] > 1 and tensor.numel() and is_in_place and not borrows:
                maker = _cut(self._view_of_copy(tensor), its_rows)
            else:
                maker = self._copy(tensor, its_rows)
            self._makers.append(maker)
        for entry in found.entries:
            if id(entry.value) in inputs and id(entry.value) not in positions:
                positions[id(entry.value)] = len(self._makers)
                self._makers.append(self._as_it_is(live[inputs[id(entry.value)]]))
        self._build = builder(output, positions, existing)

    def body(self) -> Callable[..., Sequence[Any]]:
        """Its one result is a list, so that the output inside is not taken apart or copied."""
        makers, build = self._makers, self._build

        def make(*values: Any) -> Sequence[Any]:
            copies: dict[int, Any] = {}
            return ([build([maker(values, copies) for maker in makers])],)

        return make

    def _add(self, value: Any) -> int:
        self.values.append(value)
        return len(self.values)

    def _as_it_is(self, live: Any) -> Maker:
        index = self._add(live)
        return lambda values, _: values[index]

    def _view_of_input(self, view: Tensor, base: Tensor, live: Any) -> Maker:
        index, layout = self._add(live), (view.shape, view.stride())
        offset = view.storage_offset() - base.storage_offset()
        return lambda values, _: values[index].as_strided(
            *layout, values[index].storage_offset() + offset
        )

    def _view_of_copy(self, tensor: Tensor) -> Maker:
        index, address = self._add(tensor), storage_address(tensor)

        def make(values: Sequence[Any], copies: dict[int, Any]) -> Tensor:
            frozen = values[index]
            if address not in copies:
                copies[address] = frozen.untyped_storage().clone()
            view = torch.empty(0, dtype=frozen.dtype, device=frozen.device)
            return view.set_(
                copies[address], frozen.storage_offset(), frozen.shape, frozen.stride()
            )

        return make

    def _copy(self, tensor: Tensor, rows: Rows | None) -> Maker:
        index, borrows = self._add(tensor), self._borrows
        if rows is not None:
            return lambda values, _: rows.for_caller(values[index], values[0], borrows)
        return lambda values, _: values[index].detach() if borrows else clone_strided(values[index])


def _cut(make: Maker, rows: Rows | None) -> Maker:
    if rows is None:
        return make
    return lambda values, copies: rows.view(make(values, copies), values[0])
