"""Learn what a plain Python function returns by running it on fake tensors.

The function was not written for this, so it runs on copies of the state that it names, and any
other state that it changes is restored. When it reads a value from a tensor, it gets a guess.
"""

import copy
import inspect
import types
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.overrides import TorchFunctionMode

from graphsplit import _torch
from graphsplit.declarations.context import current_metadata, metadata
from graphsplit.errors import raise_interrupt_behind, summary_of
from graphsplit.guards.mutations import reachable_from, undoing
from graphsplit.utils.nesting import leaves, map_leaves, outline, tensors_in
from graphsplit.utils.tensors import storage_ids

# A loop that waits for a tensor's value to change would otherwise never end.
_MAX_GUESSES = 10_000


class _GuessedScalars(_torch.TorchDispatchMode):
    """A mode that answers each read of a scalar with a guess, and notes each new tensor."""

    def __init__(self, truth: bool, integer: int, real: float) -> None:
        super().__init__()
        self._truth, self._integer, self._real = truth, integer, real
        self.count = 0
        self.computed: list[Tensor] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is not _torch.READ_SCALAR:
            result = op(*args, **(kwargs or {}))
            self._note_new_tensors(op, tensors_in((args, kwargs)), result)
            return result
        self.count += 1
        if self.count > _MAX_GUESSES:
            raise RuntimeError("it keeps reading values from tensors")
        if args[0].dtype == torch.bool:
            return self._truth
        return self._real if args[0].is_floating_point() else self._integer

    def _note_new_tensors(self, op: Any, arguments: list[Tensor], result: Any) -> None:
        if op is torch.ops.aten.lift_fresh.default:  # torch.tensor(...)
            arguments = []
        elif op.is_view and not isinstance(arguments[0], _torch.FakeTensor):
            return
        argument_storages = storage_ids(arguments)
        self.computed += [
            t for t in tensors_in(result) if _torch.storage_id(t) not in argument_storages
        ]


def infer_outputs(
    function: Callable[..., Any], args: Any, kwargs: Any, mode: _torch.FakeTensorMode
) -> Any:
    """Return the fake result of the call. Raise ValueError if it cannot be known."""

    def run(guesses: _GuessedScalars) -> Any:
        def copy_module(value: Any) -> Any:
            return _copy(value, mode) if isinstance(value, torch.nn.Module) else value

        copied_args, copied_kwargs = copied = map_leaves(copy_module, (args, kwargs))
        before = outline(copied)
        stand_in = _with_copied_state(function, mode)
        try:
            with (
                undoing([reads], reads.caches),
                metadata(**_copied_metadata()),
                _torch.fake_execution(mode),
                guesses,
            ):
                result = stand_in(*copied_args, **copied_kwargs)
        except Exception as error:
            raise_interrupt_behind(error)
            summary = summary_of(error).rstrip(".")
            raise ValueError(f"on fake tensors it raised {summary}") from error
        if outline(copied) != before:
            raise ValueError("it changes a list or dict argument")
        _check_holds_only_tensors(result)
        not_new = storage_ids(result) - storage_ids(guesses.computed)
        if not_new - storage_ids((args, kwargs)):
            raise ValueError("it returns a tensor that it neither computed nor was given")
        if not_new and guesses.count:
            raise ValueError("whether it returns its own argument may depend on a tensor's values")
        return result

    reads = reachable_from(function, values=leaves((args, kwargs)))
    guesses = _GuessedScalars(True, 1, 1.0)
    result = run(guesses)
    if free_unbacked_symbols(leaves(result)) or (
        guesses.count and _shapes(run(_GuessedScalars(False, 2, 0.5))) != _shapes(result)
    ):
        raise ValueError("the shape of its result depends on the values in a tensor")
    return result


def _check_holds_only_tensors(result: Any) -> None:
    if isinstance(result, tuple | list):
        for item in result:
            _check_holds_only_tensors(item)
    elif not isinstance(result, Tensor | None):
        raise ValueError(f"it returns a value of type {type(result).__name__}")


def _shapes(result: Any) -> list[object]:
    return [(str(t.shape), t.dtype) if isinstance(t, Tensor) else t for t in leaves(result)]


class _SharingTensors(TorchFunctionMode):
    """Under this mode, a deep copy copies no tensor's memory."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_copy = func in (Tensor.__deepcopy__, Tensor.clone)
        return args[0] if is_copy else func(*args, **(kwargs or {}))


def _copied_metadata() -> dict[str, Any]:
    """Copy the metadata. Its tensors stay real, since they often hold lengths to slice by."""
    fields = {}
    for name, value in vars(current_metadata()).items():
        with suppress(Exception), _SharingTensors():
            fields[name] = copy.deepcopy(value)
    return fields


def _copy(value: Any, mode: _torch.FakeTensorMode) -> Any:
    """Return a deep copy with fake tensors, or `value` itself if it cannot be copied."""
    try:
        return _torch.copy_with_fake_tensors(value, mode)
    except Exception:
        return value  # A Python module, a lock or a file.


def _with_copied_state(function: Any, mode: _torch.FakeTensorMode) -> Any:
    """Return the same function, over copies of the globals and closure variables it names."""
    if not inspect.isfunction(function):
        return function

    def copy_cell(cell: types.CellType) -> types.CellType:
        try:
            value = cell.cell_contents
        except ValueError:
            return types.CellType()
        if value is getattr(function, "__wrapped__", None):
            return types.CellType(_with_copied_state(value, mode))
        return types.CellType(_copy(value, mode))

    namespace = dict(function.__globals__)
    for name in namespace.keys() & function.__code__.co_names:
        namespace[name] = _copy(namespace[name], mode)
    cells = tuple(map(copy_cell, function.__closure__ or ()))
    stand_in = types.FunctionType(function.__code__, namespace, None, function.__defaults__, cells)
    stand_in.__kwdefaults__ = function.__kwdefaults__
    return stand_in
