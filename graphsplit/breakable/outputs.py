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
from graphsplit.runtime.executor import CheckedRun
from graphsplit.utils.tensors import clone_strided, is_dense, storage_address, view_of_storage

Maker = Callable[[Sequence[Any], dict[int, Any]], Any]
"""A function that makes one part of the output.

It takes the values of a call, the first of which is the real token count, and the storages that
have been copied for that call so far.
"""


class ModelOutputs:
    """A recipe for the model's output, which each replay or padded run follows."""

    def __init__(
        self,
        output: Any,
        given: Sequence[Any],
        per_call: Sequence[Any],
        existing: Collection[int],
        dims: Sequence[PaddedDims | None] | None,
        padded: Collection[int],
        run: CheckedRun,
        *,
        unplaced: Mapping[int, Any],
        borrows: bool,
    ) -> None:
        """Work out the recipe from one `output`. Raise ValueError if that cannot be made again.

        `given` is what the model got for each input, and `per_call` is the executor's value for the
        caller's own. `existing` has the ids of objects that are returned as they are. `dims` has
        the padded dims of each output tensor, and `padded` has the positions of the padded inputs.
        `unplaced` has, by id, each result of a split op that no graph holds, such as one on the
        CPU.
        """
        self._borrows = borrows
        outside = run.state.values() if run.state else []
        existing = {*existing, *(id(x) for x in outside if not isinstance(x, Tensor))}
        found = GuardSet({"output": output}, opaque=existing)
        if dims is not None and len(dims) != len(found.tensors):
            raise ValueError("other tensors than the padding check saw")
        self.values: list[Any] = []
        """The arguments of the `body`, after the token count."""

        def per_call_value(index: int) -> Any:
            return (
                per_call[index - len(outside)]
                if index >= len(outside)
                else run.outside(sources[index])
            )

        sources, padded = [*outside, *given], {len(outside) + index for index in padded}
        source_index = {id(value): index for index, value in enumerate(sources)}
        bases = {storage_address(t): i for i, t in enumerate(sources) if isinstance(t, Tensor)}
        for tensor in found.tensors:
            if not is_dense(tensor) or not (type(tensor) is Tensor or id(tensor) in source_index):
                raise ValueError(_describe_unusual(tensor))
        storage_users = Counter(map(storage_address, found.tensors))
        self._makers: list[Maker] = []
        positions = {}
        for tensor, tensor_dims in zip(
            found.tensors, dims or [None] * len(found.tensors), strict=True
        ):
            address, positions[id(tensor)] = storage_address(tensor), len(self._makers)
            base = bases.get(address) if tensor.numel() else None
            has_eager_layout = tensor_dims is None or not tensor_dims.has_gaps
            if id(tensor) in source_index:
                maker = self._pass_through(per_call_value(source_index[id(tensor)]))
            elif id(tensor) in unplaced:
                maker = self._pass_through(unplaced[id(tensor)])
            elif base is not None and base not in padded:
                maker = _unpadded(
                    self._view_of_input(tensor, sources[base], per_call_value(base)), tensor_dims
                )
            elif storage_users[address] > 1 and tensor.numel() and has_eager_layout and not borrows:
                maker = _unpadded(self._view_of_copy(tensor), tensor_dims)
            else:
                maker = self._copy(tensor, tensor_dims)
            self._makers.append(maker)
        for guard in found.guards:
            if id(guard.value) in source_index and id(guard.value) not in positions:
                positions[id(guard.value)] = len(self._makers)
                self._makers.append(
                    self._pass_through(per_call_value(source_index[id(guard.value)]))
                )
        bare = {id(tensor) for tensor in found.tensors} - source_index.keys() - unplaced.keys()
        self._build = builder(output, positions, existing, bare)

    def body(self) -> Callable[..., Sequence[Any]]:
        """Return the function that makes the output.

        Its one result is a list, so that the output inside is not taken apart or copied.
        """
        makers, build = self._makers, self._build

        def make(*values: Any) -> Sequence[Any]:
            copies: dict[int, Any] = {}
            return ([build([maker(values, copies) for maker in makers])],)

        return make

    def _add(self, value: Any) -> int:
        """Add an argument of the body, and return its position. The count is at position 0."""
        self.values.append(value)
        return len(self.values)

    def _pass_through(self, per_call: Any) -> Maker:
        """Return a maker that hands back this call's own value."""
        index = self._add(per_call)
        return lambda values, _: values[index]

    def _view_of_input(self, view: Tensor, base: Tensor, per_call: Any) -> Maker:
        """Return a maker that takes the same view of this call's own `base`."""
        index, dtype = self._add(per_call), view.dtype
        layout, start = (view.shape, view.stride()), view.data_ptr() - base.data_ptr()
        bits = _torch.with_bits_of(torch.empty(0, dtype=dtype, device="cpu"), view)

        def make(values: Sequence[Any], _: Any) -> Tensor:
            source = values[index]
            offset = (source.storage_offset() * source.itemsize + start) // dtype.itemsize
            if source.dtype is not dtype:
                source = source.new_empty(0, dtype=dtype).set_(source.untyped_storage())
            return _torch.with_bits_of(source.as_strided(*layout, offset), bits)

        return make

    def _view_of_copy(self, tensor: Tensor) -> Maker:
        """Return a maker for a tensor whose storage other outputs share. That is copied once."""
        index, address = self._add(tensor), storage_address(tensor)

        def make(values: Sequence[Any], copies: dict[int, Any]) -> Tensor:
            static = values[index]
            if address not in copies:
                copies[address] = static.untyped_storage().clone()
            return view_of_storage(copies[address], static)

        return make

    def _copy(self, tensor: Tensor, dims: PaddedDims | None) -> Maker:
        """Return a maker that copies or borrows the real rows of `tensor`."""
        index, borrows = self._add(tensor), self._borrows
        if dims is not None:
            return lambda values, _: dims.for_caller(values[index], values[0], borrows)
        return lambda values, _: values[index].detach() if borrows else clone_strided(values[index])


def _describe_unusual(tensor: Tensor) -> str:
    is_subclass = type(tensor) is not Tensor
    return f"a {type(tensor).__name__}" if is_subclass else "a sparse, nested or quantized tensor"


def _unpadded(make: Maker, dims: PaddedDims | None) -> Maker:
    if dims is None:
        return make
    return lambda values, copies: dims.view(make(values, copies), values[0])
