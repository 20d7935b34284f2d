"""Run ops on fake tensors, and work out the results of equal calls only once.

torch's own cache leaves out custom ops, and repeats its arithmetic on symbolic sizes at each hit.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from graphsplit import _torch
from graphsplit.analysis.intercept import Interceptor
from graphsplit.breakable.lazy.traces import CannotDeferError, key_of
from graphsplit.utils.nesting import map_leaves, tensors_in
from graphsplit.utils.targets import is_custom_op, written_arguments, written_by
from graphsplit.utils.tensors import storage_ids

_ALIGNMENT = 16
ResultFactory = Callable[[Sequence[Tensor]], Tensor]
"""A function that takes the tensor arguments of a call, and makes one of its results."""


class CachedFakeOps(Interceptor):
    """Runs each op on fake tensors, and caches the layouts of its results.

    It makes the arguments fake first: given real tensors alone, torch's fake mode runs some ops for
    real.
    """

    def __init__(self, mode: _torch.FakeTensorMode) -> None:
        self._mode = mode
        self.written: set[int] = set()
        """The ids of the storages that ops have written to."""
        self.custom_calls: set[Hashable] = set()
        """The distinct calls of custom ops, as a kernel's compiler would tell them apart."""
        self._results: dict[Hashable, Any] = {}
        """The result of each call, with a `ResultFactory` in place of each tensor."""

    def to_fake(self, leaf: Any) -> Any:
        """Return a fake tensor for a real one, and any other leaf as it is."""
        is_real = isinstance(leaf, Tensor) and not isinstance(leaf, _torch.FakeTensor)
        return self._mode.from_tensor(leaf, static_shapes=True) if is_real else leaf

    def on_op(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op is torch.ops.aten.lift_fresh.default:
            return op(*args, **kwargs)
        args, kwargs = map_leaves(self.to_fake, (args, kwargs))
        if not isinstance(op, _torch.OpOverload) or op.namespace == "prim":
            return op(*args, **kwargs)
        self.written |= storage_ids(written_by(op, args, kwargs))
        given = tensors_in((args, kwargs))
        if is_custom_op(op):
            self.custom_calls.add(_signature(op, args, kwargs, _misalignment) or object())
        if (key := _cache_key(op, args, kwargs, given)) is None:
            return op(*args, **kwargs)
        if key in self._results:
            return map_leaves(lambda make: make(given), self._results[key])
        result = op(*args, **kwargs)
        if _is_cacheable(result, given) and _cache_key(op, args, kwargs, given) == key:
            self._results[key] = map_leaves(lambda leaf: _factory_for(leaf, given), result)
        return result


def _cache_key(
    op: _torch.OpOverload, args: Any, kwargs: Any, given: list[Tensor]
) -> Hashable | None:
    """Return a key that holds all that the results depend on, or None if there is no such key.

    An aten op that writes has none, because it can resize a tensor.
    """
    if (written_arguments(op) and not is_custom_op(op)) or not all(
        map(_torch.is_plain_fake, given)
    ):
        return None

    signature = _signature(op, args, kwargs, lambda tensor: tensor.storage_offset())
    storages = [*map(_torch.storage_id, given)]
    return signature and (signature, torch.get_default_dtype(), *map(storages.index, storages))


def _signature(
    op: Any, args: Any, kwargs: Any, offset_key: Callable[[Tensor], Any]
) -> Hashable | None:
    """Return a key of the op, its scalars and its tensors' layouts, or None if there is none.

    `offset_key` gives what counts of a tensor's storage offset.
    """

    def layout(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        return [
            *leaf.shape,
            *leaf.stride(),
            offset_key(leaf),
            leaf.dtype,
            leaf.device,
            leaf.requires_grad,
        ]

    if any(tensor.layout is not torch.strided for tensor in tensors_in((args, kwargs))):
        return None
    try:
        return op, key_of(map_leaves(layout, (args, kwargs)))
    except CannotDeferError:
        return None


def _misalignment(tensor: Tensor) -> Any:
    """Return the storage offset in bytes, modulo the alignment that kernels specialize on."""
    offset = tensor.storage_offset()
    return offset * tensor.itemsize % _ALIGNMENT if type(offset) is int else offset


def _is_cacheable(result: Any, given: list[Tensor]) -> bool:
    """Whether each result is either in a new storage of its own, or a plain view of an argument."""
    results = result if type(result) in (tuple, list) else [result]
    if not all(map(_torch.is_plain_fake, results)) or free_unbacked_symbols(results):
        return False
    dtypes = {_torch.storage_id(tensor): tensor.dtype for tensor in reversed(given)}
    new = [_torch.storage_id(x) for x in results if _torch.storage_id(x) not in dtypes]
    return len(set(new)) == len(new) and all(
        not x.requires_grad
        and dtypes.get(_torch.storage_id(x), x.dtype) == x.dtype
        and not any(x is tensor for tensor in given)
        for x in results
    )


def _factory_for(result: Any, given: list[Tensor]) -> ResultFactory:
    """Return a factory for tensors like `result`, which alias the same argument if it does."""
    layout = result.shape, result.stride(), result.storage_offset()
    storages = [*map(_torch.storage_id, given)]
    if _torch.storage_id(result) in storages:
        base = storages.index(_torch.storage_id(result))
        return lambda given: _torch.fake_view(given[base], *layout)
    count = result.untyped_storage().nbytes() // result.itemsize
    mode, dtype, device = result.fake_mode, result.dtype, result.device
    return lambda _: _torch.fake_view(_torch.new_fake(mode, count, dtype, device), *layout)
