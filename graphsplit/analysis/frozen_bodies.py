"""Freeze an op's body in a simulated graph, as a CUDA graph would.

A replay then repeats the ops that the body ran while it was captured, and none of its Python. A
body that runs native code of its own, such as a Triton kernel or a collective, is called again as a
whole.
"""

import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from graphsplit import _torch
from graphsplit.analysis.intercept import Interceptor
from graphsplit.guards.flatten import CONSTANTS
from graphsplit.guards.origins import is_library_name
from graphsplit.guards.tracer import profiling
from graphsplit.utils.nesting import ArgumentTemplate, Slot, leaves, map_leaves, tensors_in
from graphsplit.utils.source import OUR_FOLDER, TORCH_FOLDER
from graphsplit.utils.tensors import is_dense, storage_address

_MEMORY_ACCESSORS = {"data_ptr", "numpy", "untyped_storage", "_to_dlpack", "tolist"}
_COLLECTIVES = os.path.join(TORCH_FOLDER, "distributed")


class _FrozenBody(Interceptor):
    """The ops that one call of a body has run, with a numbered slot for each tensor."""

    def __init__(self, keep: Callable[[Any], Any]) -> None:
        self._keep: Any = keep
        self._ops: list[tuple[Callable[..., Any], ArgumentTemplate]] = []
        self._numbers: dict[int, int] = {}
        self._tensors: list[Tensor] = []
        self._outside_storages: list[weakref.ref[torch.UntypedStorage]] = []
        self.is_complete = True
        """Whether the ops are all the work of the call, so that they can be replayed for it."""

    def record(self, body: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._add((args, kwargs))
        with self.intercept_ops(), profiling(self._on_event) as is_profiling:
            result = body(*args, **kwargs)
        is_known = all(id(x) in self._numbers or type(x) in CONSTANTS for x in leaves(result))
        self._result = ArgumentTemplate([map_leaves(self._slot, result) if is_known else None], {})
        self._keep, self._tensors, self._numbers = None, [], {}
        # Memory that no op made, and that has not outlived the call, is from native code. So is
        # the work of a body with no op: the profile hook misses the methods of a native class.
        self.is_complete &= bool(self._ops) and (
            is_profiling
            and is_known
            and all(storage() is not None for storage in self._outside_storages)
        )
        return result

    def replay(self, args: Any, kwargs: Any) -> Any:
        tensors = tensors_in((args, kwargs))
        for op, arguments in self._ops:
            op_args, op_kwargs = arguments.filled(tensors)
            tensors += tensors_in(op(*op_args, **op_kwargs))
        return self._result.filled(tensors)[0][0]

    def on_op(self, op: Any, args: Any, kwargs: Any) -> Any:
        self.is_complete &= isinstance(op, _torch.OpOverload) and op is not _torch.READ_SCALAR
        if op is torch.ops.aten.lift_fresh.default:
            self._ops.append((args[0].clone().clone, ArgumentTemplate((), {})))
        elif self.is_complete:
            self._ops.append((op, ArgumentTemplate(*map_leaves(self._slot, (args, kwargs)))))
        self._add(result := op(*args, **kwargs))
        return result

    def _add(self, value: Any) -> None:
        """Number the tensors in `value`."""
        for tensor in tensors_in(value):
            self._numbers[id(tensor)] = len(self._tensors)
            self._tensors.append(tensor)

    def _slot(self, leaf: Any) -> Any:
        """Return what the recorded op holds for `leaf`: a slot, a constant or an outside tensor."""
        if id(leaf) in self._numbers:
            return Slot(self._numbers[id(leaf)])
        if not isinstance(leaf, Tensor):
            return leaf
        with _torch.without_modes(lambda _: True):
            numbered = {storage_address(tensor) for tensor in self._tensors}
            self.is_complete &= is_dense(leaf) and storage_address(leaf) not in numbered
            if not self.is_complete:
                return None
            self._outside_storages.append(weakref.ref(leaf.untyped_storage()))
            return self._keep(leaf)

    def _on_event(self, frame: FrameType, event: str, function: Any) -> None:
        """Notice, as a profile hook, native code that may do work past the dispatcher."""
        if event == "call" and frame.f_code.co_filename.startswith(_COLLECTIVES):
            self.is_complete = False  # They may go past the dispatcher, and their waits always do.
        elif event == "c_call" and not frame.f_code.co_filename.startswith(OUR_FOLDER):
            module = getattr(function, "__module__", None) or "torch"
            if function.__name__ in _MEMORY_ACCESSORS or not is_library_name(module):
                self.is_complete = False


class BodyFreezer:
    """A `BodyRunner` that freezes the bodies which one launch of a simulated graph calls."""

    def __init__(self, keep: Callable[[Any], Any]) -> None:
        self._keep = keep
        self._frozen_bodies: list[_FrozenBody | None] = []

    def take(self) -> list[_FrozenBody | None]:
        """Return the bodies since the last `take`, in order. One that is not frozen is None."""
        frozen_bodies, self._frozen_bodies = self._frozen_bodies, []
        return frozen_bodies

    def __call__(self, body: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        frozen = _FrozenBody(self._keep)
        with running_bodies(None):
            result = frozen.record(body, args, kwargs)
        self._frozen_bodies.append(frozen if frozen.is_complete else None)
        return result


BodyRunner = Callable[[Callable[..., Any], Any, Any], Any]
"""A function that takes a body, its args and its kwargs, and makes or replays the call."""
_runner: ContextVar[BodyRunner | None] = ContextVar("runner", default=None)


def run_body(body: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a body that is inside a graph, through the current `BodyRunner` if there is one."""
    runner = _runner.get()
    return body(*args, **kwargs) if runner is None else runner(body, args, kwargs)


@contextmanager
def running_bodies(runner: BodyRunner | None) -> Iterator[None]:
    """Send the calls of `run_body` in this block to `runner`."""
    token = _runner.set(runner)
    try:
        yield
    finally:
        _runner.reset(token)


def forget_freezer() -> None:
    """Unset the current `BodyRunner`. Call this in a context that outlives the recording."""
    _runner.set(None)


def frozen_runner(frozen_bodies: list[_FrozenBody | None]) -> BodyRunner:
    """Return a `BodyRunner` for one replay, which runs each frozen body in place of its Python."""
    remaining = iter(frozen_bodies)

    def run(body: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        frozen = next(remaining, None)
        with running_bodies(None):
            return frozen.replay(args, kwargs) if frozen else body(*args, **kwargs)

    return run
