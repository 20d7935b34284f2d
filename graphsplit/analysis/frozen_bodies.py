"""Freeze an op's body in a simulated graph, as a CUDA graph would.

A replay then repeats the ops that the body ran while it was captured, and none of its Python. A
body that runs native code of its own, as a Triton kernel or a collective, is repeated as a whole.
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

_POINTERS = {"data_ptr", "numpy", "untyped_storage", "_to_dlpack", "tolist"}
_COLLECTIVES = os.path.join(TORCH_FOLDER, "distributed")


class _FrozenBody(Interceptor):
    """The ops of one call of a body, over numbered tensors."""

    def __init__(self, keep: Callable[[Any], Any]) -> None:
        self._keep: Any = keep
        self._ops: list[tuple[Callable[..., Any], ArgumentTemplate]] = []
        self._numbers: dict[int, int] = {}
        self._tensors: list[Tensor] = []
        self._others: list[weakref.ref[torch.UntypedStorage]] = []
        self.is_whole = True
        """It has all the work of the call."""

    def record(self, body: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._add((args, kwargs))
        with self.seeing_ops(), profiling(self._on_event) as is_profiling:
            result = body(*args, **kwargs)
        known = all(id(x) in self._numbers or type(x) in CONSTANTS for x in leaves(result))
        self._result = ArgumentTemplate([map_leaves(self._slot, result) if known else None], {})
        self._keep, self._tensors, self._numbers = None, [], {}
        # Memory that it neither got from an op nor found in place is from native code.
        # So is the work of a body with no op: the hook does not hear of a native class's methods.
        self.is_whole &= bool(self._ops) and (
            is_profiling and known and all(other() is not None for other in self._others)
        )
        return result

    def replay(self, args: Any, kwargs: Any) -> Any:
        tensors = tensors_in((args, kwargs))
        for op, arguments in self._ops:
            given, named = arguments.filled(tensors)
            tensors += tensors_in(op(*given, **named))
        return self._result.filled(tensors)[0][0]

    def on_op(self, op: Any, args: Any, kwargs: Any) -> Any:
        self.is_whole &= isinstance(op, _torch.OpOverload) and op is not _torch.READ_SCALAR
        if op is torch.ops.aten.lift_fresh.default:
            self._ops.append((args[0].clone().clone, ArgumentTemplate((), {})))
        elif self.is_whole:
            self._ops.append((op, ArgumentTemplate(*map_leaves(self._slot, (args, kwargs)))))
        self._add(result := op(*args, **kwargs))
        return result

    def _add(self, value: Any) -> None:
        for tensor in tensors_in(value):
            self._numbers[id(tensor)] = len(self._tensors)
            self._tensors.append(tensor)

    def _slot(self, leaf: Any) -> Any:
        if id(leaf) in self._numbers:
            return Slot(self._numbers[id(leaf)])
        if not isinstance(leaf, Tensor):
            return leaf
        with _torch.without_modes(lambda _: True):
            ours = {storage_address(tensor) for tensor in self._tensors}
            self.is_whole &= is_dense(leaf) and storage_address(leaf) not in ours
            if not self.is_whole:
                return None
            self._others.append(weakref.ref(leaf.untyped_storage()))
            return self._keep(leaf)

    def _on_event(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "call" and frame.f_code.co_filename.startswith(_COLLECTIVES):
            self.is_whole = False  # They may go past the dispatcher, and their waits always do.
        elif event == "c_call" and not frame.f_code.co_filename.startswith(OUR_FOLDER):
            module = getattr(function, "__module__", None) or "torch"
            if function.__name__ in _POINTERS or not is_library_name(module):
                self.is_whole = False


class BodyFreezer:
    """It has the scripts of the bodies that one launch of a simulated graph calls, in order."""

    def __init__(self, keep: Callable[[Any], Any]) -> None:
        self._keep = keep
        self._scripts: list[_FrozenBody | None] = []

    def take(self) -> list[_FrozenBody | None]:
        scripts, self._scripts = self._scripts, []
        return scripts

    def __call__(self, body: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        script = _FrozenBody(self._keep)
        with running_bodies(None):
            result = script.record(body, args, kwargs)
        self._scripts.append(script if script.is_whole else None)
        return result


BodyRunner = Callable[[Callable[..., Any], Any, Any], Any]
_runner: ContextVar[BodyRunner | None] = ContextVar("runner", default=None)


def run_body(body: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a body that is inside a graph."""
    runner = _runner.get()
    return body(*args, **kwargs) if runner is None else runner(body, args, kwargs)


@contextmanager
def running_bodies(runner: BodyRunner | None) -> Iterator[None]:
    token = _runner.set(runner)
    try:
        yield
    finally:
        _runner.reset(token)


def forget_freezer() -> None:
    """Call this in a context that outlives the recording."""
    _runner.set(None)


def frozen_runner(scripts: list[_FrozenBody | None]) -> BodyRunner:
    """Returns what runs each body's script in its place, for one replay."""
    remaining = iter(scripts)

    def run(body: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        script = next(remaining, None)
        with running_bodies(None):
            return script.replay(args, kwargs) if script else body(*args, **kwargs)

    return run
