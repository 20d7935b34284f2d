"""Make each call's own outputs: new containers, around tensors that share memory as in eager."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from graphsplit import _torch
from graphsplit.guards.guard_set import GuardSet
from graphsplit.guards.rebuild import builder
from graphsplit.padding.plan import PaddedDims
from graphsplit.runtime.executor import WarmupRun
from graphsplit.utils.tensors import clone_strided, is_dense, storage_address, view_of_storage

Maker = Callable[[Sequence[Any], dict[int, Any]], Any]
"""Takes the values of a call, the first of which is the real count, and the storages copied."""


class ModelOutputs:
    def __init__(
        self,
        output: Any,
        given: Sequence[Any],
        per_call: Sequence[Any],
        existing: Collection[int],
        dims: Sequence[PaddedDims | None] | None,
        padded: Collection[int],
        run: WarmupRun,
        *,
        unplaced: Mapping[int, Any],
        borrows: bool,
    ) -> None:
        """`given` is what the model got for each of the inputs, and `live` the caller's own.

        `unplaced` has, by id, each result of a split op that no graph holds, as one on the CPU.
        Raises ValueError for an output that cannot be made again.
        """
        self._borrows = borrows
        outside = run.state.values() if run.state else []
        existing = {*existing, *(id(x) for x in outside if not isinstance(x, Tensor))}
        found = GuardSet({"output": output}, opaque=existing)
        if dims is not None and len(dims) != len(found.tensors):
            raise ValueError("other tensors than the padding check saw")
        self.values: list[Any] = []
        """What `make` needs after the count."""

        def own(index: int) -> Any:
            return (
                per_call[index - len(outside)]
                if index >= len(outside)
                else run.outside(olds[index])
            )

        olds, padded = [*outside, *given], {len(outside) + index for index in padded}
        inputs = {id(value): index for index, value in enumerate(olds)}
        bases = {storage_address(t): i for i, t in enumerate(olds) if isinstance(t, Tensor)}
        for tensor in found.tensors:
            if not is_dense(tensor) or not (type(tensor) is Tensor or id(tensor) in inputs):
                raise ValueError(_described(tensor))
        sharing = Counter(map(storage_address, found.tensors))
        self._makers: list[Maker] = []
        positions = {}
        for tensor, its_dims in zip(
            found.tensors, dims or [None] * len(found.tensors), strict=True
        ):
            address, positions[id(tensor)] = storage_address(tensor), len(self._makers)
            base = bases.get(address) if tensor.numel() else None
            is_in_place = its_dims is None or not its_dims.has_gaps
            if id(tensor) in inputs:
                maker = self._as_it_is(own(inputs[id(tensor)]))
            elif id(tensor) in unplaced:
                maker = self._as_it_is(unplaced[id(tensor)])
            elif base is not None and base not in padded:
                maker = _unpadded(self._view_of_input(tensor, olds[base], own(base)), its_dims)
            elif sharing[address] > 1 and tensor.numel() and is_in_place and not borrows:
                maker = _unpadded(self._view_of_copy(tensor), its_dims)
            else:
                maker = self._copy(tensor, its_dims)
            self._makers.append(maker)
        for guard in found.guards:
            if id(guard.value) in inputs and id(guard.value) not in positions:
                positions[id(guard.value)] = len(self._makers)
                self._makers.append(self._as_it_is(own(inputs[id(guard.value)])))
        bare = {id(tensor) for tensor in found.tensors} - inputs.keys() - unplaced.keys()
        self._build = builder(output, positions, existing, bare)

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

    def _as_it_is(self, per_call: Any) -> Maker:
        index = self._add(per_call)
        return lambda values, _: values[index]

    def _view_of_input(self, view: Tensor, base: Tensor, per_call: Any) -> Maker:
        index, dtype = self._add(per_call), view.dtype
        layout, start = (view.shape, view.stride()), view.data_ptr() - base.data_ptr()
        bits = _torch.with_bits_of(torch.empty(0, dtype=dtype, device="cpu"), view)

        def make(values: Sequence[Any], _: Any) -> Tensor:
            own = values[index]
            offset = (own.storage_offset() * own.itemsize + start) // dtype.itemsize
            if own.dtype is not dtype:
                own = own.new_empty(0, dtype=dtype).set_(own.untyped_storage())
            return _torch.with_bits_of(own.as_strided(*layout, offset), bits)

        return make

    def _view_of_copy(self, tensor: Tensor) -> Maker:
        index, address = self._add(tensor), storage_address(tensor)

        def make(values: Sequence[Any], copies: dict[int, Any]) -> Tensor:
            static = values[index]
            if address not in copies:
                copies[address] = static.untyped_storage().clone()
            return view_of_storage(copies[address], static)

        return make

    def _copy(self, tensor: Tensor, dims: PaddedDims | None) -> Maker:
        index, borrows = self._add(tensor), self._borrows
        if dims is not None:
            return lambda values, _: dims.for_caller(values[index], values[0], borrows)
        return lambda values, _: values[index].detach() if borrows else clone_strided(values[index])


def _described(tensor: Tensor) -> str:
    is_subclass = type(tensor) is not Tensor
    return f"a {type(tensor).__name__}" if is_subclass else "a sparse, nested or quantized tensor"


def _unpadded(make: Maker, dims: PaddedDims | None) -> Maker:
    if dims is None:
        return make
    return lambda values, copies: dims.view(make(values, copies), values[0])
