"""Graphs without a GPU, with the semantics that make CUDA graphs go wrong.

A replay runs the recorded ops on the addresses of their capture, with the Python values of their
capture, and writes to the addresses that they wrote to then. Allocator reuse and streams are not
modelled.
"""

import contextvars
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor

from graphsplit.analysis.frozen_bodies import (
    BodyFreezer,
    forget_freezer,
    frozen_runner,
    running_bodies,
)
from graphsplit.analysis.tracker import custom_ops_as_bodies, tracking_custom_ops
from graphsplit.runtime.devices.interface import Capture, Device, Pool, Replay
from graphsplit.utils.global_modes import Modes
from graphsplit.utils.nesting import leaves, map_leaves, tensors_in
from graphsplit.utils.tensors import copy_into, storage_address


class SimulatedCapture(Capture):
    """A capture that notes each launch, and replays it by calling it again."""

    def __init__(self, keep: Callable[[Any], Any]) -> None:
        self._keep = keep
        self._callers_modes = Modes.current()

    def begin(self) -> None:
        self._calls: list[Replay] = []
        self._freezer, self._blocks = BodyFreezer(self._keep), ExitStack()
        self._blocks.enter_context(running_bodies(self._freezer))

    def launched(self, function: Callable[..., Any], args: Any, kwargs: Any, result: Any) -> None:
        argument_storages = set(map(storage_address, tensors_in((args, kwargs))))
        targets = [
            self._keep(leaf)
            if isinstance(leaf, Tensor) and storage_address(leaf) not in argument_storages
            else None
            for leaf in leaves(result)
        ]
        args, kwargs = map_leaves(self._keep, (args, kwargs))
        context, scripts = contextvars.copy_context(), self._freezer.take()
        context.run(forget_freezer)
        function = Modes.current().since(self._callers_modes).around(function)

        def run_as_captured() -> Any:
            if not any(scripts):
                return function(*args, **kwargs)
            with running_bodies(frozen_runner(scripts)), custom_ops_as_bodies():
                return function(*args, **kwargs)

        def repeat() -> None:
            results = leaves(context.run(run_as_captured))
            for target, new in zip(targets, results, strict=True):
                if target is not None:
                    copy_into(target, new)
                elif isinstance(new, torch.ScriptObject):
                    _finish_collective(new)

        self._calls.append(repeat)

    def end(self) -> Replay | None:
        self._blocks.close()
        calls = self._calls

        def replay() -> None:
            for call in calls:
                call()

        return replay if calls else None

    def abort(self) -> None:
        self._blocks.close()


def _finish_collective(result: torch.ScriptObject) -> None:
    """Wait for a replayed collective, as a CUDA graph would.

    The model's own wait is not an op, so it was not recorded.
    """
    work = None
    with suppress(AttributeError, RuntimeError):  # Another kind of object.
        work = torch.distributed.Work.unbox(result)
    if work is not None:
        work.wait()


class SimulatedPool(Pool):
    """A pool that allocates as usual, and keeps each storage alive while a tape uses it."""

    def capture(self, keep: Callable[[Any], Any]) -> Capture:
        return SimulatedCapture(keep)

    def allocating(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def _owner_of(self, tensor: Tensor) -> object:
        return tensor.untyped_storage()


class SimulatedDevice(Device):
    """Any device, with simulated graphs."""

    def _new_pool(self) -> Pool:
        return SimulatedPool()

    def reporting_syncs(self) -> AbstractContextManager[Any]:
        return tracking_custom_ops(self.device)
