"""Graphs without a GPU, with the semantics that make CUDA graphs go wrong.

A replay runs one recorded callable on the addresses of its capture, under the metadata of its
capture, and writes to the addresses that it wrote to then. Allocator reuse and streams are not
modelled.
"""

import contextvars
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from graphsplit import _torch, hazards
from graphsplit.devices.interface import Device, Pool, Replay
from graphsplit.targets import is_custom_op, sole_overload
from graphsplit.tensors import copy_into

_SYNCS = {
    *(Tensor.item, Tensor.tolist, Tensor.cpu, Tensor.numpy, Tensor.nonzero, Tensor.unique),
    *(Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.__index__),
    *(torch.nonzero, torch.unique, torch.equal, torch.allclose, torch.masked_select),
}


class _SyncDetector(TorchFunctionMode):
    """Watches the bodies of custom ops. A sync in the graph itself was cut out when splitting.

    A dispatch mode would miss `.tolist()` and `.cpu()` on CPU tensors.
    """

    def __init__(self, inside_body: bool = False) -> None:
        super().__init__()
        self._inside_body = inside_body

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op = sole_overload(func)
        if op is not None and is_custom_op(op) and op.namespace != "inductor":
            with _SyncDetector(inside_body=True):
                return _torch.call_past_function_modes(op, args, kwargs or {})
        if self._inside_body and func in _SYNCS:
            hazards.report(hazards.HOST_SYNC)
        return func(*args, **(kwargs or {}))


class SimulatedPool(Pool):
    def allocating(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def _owner_of(self, tensor: Tensor) -> object:
        return tensor.untyped_storage()

    def _capture(
        self, body: Callable[..., Sequence[Any]], args: Sequence[Any]
    ) -> tuple[Replay | None, Sequence[Any]]:
        with _SyncDetector():
            results = body(*args)
        targets = [self.keep(result) if isinstance(result, Tensor) else None for result in results]
        context = contextvars.copy_context()

        def replay() -> None:
            for target, result in zip(targets, context.run(body, *args), strict=True):
                if target is not None:
                    copy_into(target, result)

        return replay, results


class SimulatedDevice(Device):
    def _new_pool(self) -> Pool:
        return SimulatedPool()

    def reporting_syncs(self) -> AbstractContextManager[Any]:
        return _SyncDetector()
