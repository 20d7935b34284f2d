"""Decide whether a graph can hold a call. Both modes ask `why_uncapturable`.

Compiled mode asks about each FX node, on fake tensors, and runs the node between graphs if not.
Breakable mode asks about each op as it runs.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from graphsplit import _torch
from graphsplit.analysis import hazards
from graphsplit.utils.nesting import tensors_in
from graphsplit.utils.targets import is_custom_op, is_random, named_arguments
from graphsplit.utils.tensors import is_ordinary, storage_address

aten = torch.ops.aten
# These have no hazard inside, and looking into them would double the cost of tracking.
_COMMON_COMPOSITES = {
    *(aten.linear.default, aten.matmul.default, aten.layer_norm.default, aten.softmax.int),
    *(aten.to.dtype, aten.type_as.default, aten.contiguous.default, aten.reshape.default),
    *(aten.flatten.using_ints, aten.unflatten.int, aten.chunk.default, aten.dropout.default),
}
# These wait for a GPU, though no tag says so. A batch of LU factorizations goes through MAGMA.
_SYNCING_OPS = {
    _torch.CHECK_LINALG_ERRORS,
    aten.linalg_lu.default,
    aten.linalg_lu_factor_ex.default,
}


def waits_for_the_device(op: Any) -> bool:
    return torch.Tag.data_dependent_output in op.tags or op in _SYNCING_OPS


class OpKind(NamedTuple):
    """What the tracker needs to know about an op, whatever its arguments are."""

    is_higher_order: bool = False
    is_composite: bool = False
    is_common: bool = False
    """Whether it is a composite that is known to have no hazard inside."""
    is_harmless: bool = False
    """Whether a graph can hold it whatever its arguments are, as long as they are on the device."""
    is_custom: bool = False
    launches: bool = True
    """False for an op that only makes a view."""


@functools.cache
def kind_of(op: Any) -> OpKind:
    if isinstance(op, _torch.HigherOrderOperator):
        return OpKind(is_higher_order=True)
    names = {argument.name for argument in _torch.schema_of(op).arguments}
    tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    is_composite = _torch.is_composite(op)
    return OpKind(
        is_composite=is_composite,
        is_common=op in _COMMON_COMPOSITES,
        is_harmless=tags.isdisjoint(op.tags)
        and op not in _SYNCING_OPS
        and names.isdisjoint({"device", "generator", "indices"}),
        is_custom=is_custom_op(op),
        launches=is_composite or not (op.is_view or torch.Tag.inplace_view in op.tags),
    )


class Hazard(NamedTuple):
    """Why a graph cannot hold a call."""

    cause: str
    fix: str | None = None
    """The remedy, or None if that depends on the code around the call."""


class DispatchedOp(NamedTuple):
    """One call of an op, as a dispatch mode sees it."""

    op: _torch.OpOverload
    args: Any
    kwargs: Any


def why_uncapturable(
    ops: Iterable[DispatchedOp],
    tensors: Iterable[Tensor],
    device: torch.device,
    is_constant: Callable[[Tensor], bool] = lambda _: False,
) -> Hazard | None:
    """Return the first hazard of a call that runs `ops` and uses `tensors`, real or fake.

    `is_constant` says whether a tensor on the host holds nothing but Python's own numbers.
    """
    for op, args, kwargs in ops:
        if waits_for_the_device(op):
            return Hazard(hazards.HOST_SYNC)
        if _has_data_dependent_size(op, args, kwargs):
            fix = f"keep sizes fixed, as `torch.where` does, or {hazards.MAKE_SPLIT_OP}"
            return Hazard(hazards.DATA_DEPENDENT, fix)
        if kwargs.get("generator") is not None:
            return Hazard("it has a random generator of its own.", "use the default one.")
    for tensor in tensors:
        if tensor.device == device:
            continue
        if not is_constant(tensor):
            return Hazard(f"it uses a tensor on {tensor.device}.", f"keep that tensor on {device}.")
        if tensor.dim():  # A 0-d constant reaches the kernel as a scalar.
            return Hazard(*hazards.UPLOAD)
    return None


class HostConstants:
    """Tracks the host memory of one real run that holds nothing but Python's own numbers.

    Work on the host is a hazard, unless all that goes into it is constant.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.storages: set[int] = set()

    def holds(self, tensor: Tensor) -> bool:
        """Whether `tensor` is such a constant."""
        return is_ordinary(tensor) and storage_address(tensor) in self.storages

    def note_op(
        self, op: _torch.OpOverload, used: set[int], filled: set[int], *, on_host: bool
    ) -> None:
        """Note an op that has read the `used` storages, and made or written the `filled` ones."""
        if on_host and used <= self.storages and not is_random(op):
            self.storages.update(filled)
        elif self.storages:
            self.storages.difference_update(filled)

    def hazard_of(self, call: DispatchedOp, tensors: list[Tensor]) -> Hazard | None:
        """Return `why_uncapturable` for one real op, which may also make a tensor on the host."""
        device_type = (named_device := call.kwargs.get("device")) and torch.device(
            named_device
        ).type
        if all(tensor.is_cpu and self.holds(tensor) for tensor in tensors):
            if tensors and device_type not in (None, "cpu"):
                return Hazard(*hazards.UPLOAD)
            if not is_random(call.op):
                return None
        hazard = why_uncapturable([call], tensors, self._device, self.holds)
        if hazard is None and device_type not in (None, self._device.type):
            return Hazard(hazards.HOST_SYNC if tensors else f"it makes a tensor on {named_device}.")
        return hazard


def _has_data_dependent_size(op: _torch.OpOverload, args: Any, kwargs: Any) -> bool:
    """Whether a size in the op depends on a tensor's values, as with indexing by a mask."""
    if op.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
        has_mask = any(index.dtype == torch.bool for index in tensors_in(args[1]))
        is_fill = op.overloadpacket is not aten.index and statically_known_true(
            args[2].numel() <= 1
        )
        return has_mask and not is_fill
    if torch.Tag.dynamic_output_shape not in op.tags:
        return False
    return named_arguments(op, args, kwargs).get("output_size") is None
