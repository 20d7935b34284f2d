"""Learn what a plain Python function returns by running it on fake tensors.

The function was not written for this, so it runs on copies of the state that it names, and is
given made-up answers when it reads a value from a tensor.
"""

import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from graphsplit import _torch
from graphsplit.tensors import leaves, map_leaves

# A loop that waits for a tensor's value to change would otherwise never end.
_MAX_GUESSES = 10_000


class _Guesses(_torch.TorchDispatchMode):
    def __init__(self, truth: bool, integer: int, real: float) -> None:
        super().__init__()
        self._truth, self._integer, self._real = truth, integer, real
        self.count = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is not _torch.READ_SCALAR:
            return op(*args, **(kwargs or {}))
        self.count += 1
        if self.count > _MAX_GUESSES:
            raise RuntimeError("it keeps reading values from tensors")
        if args[0].dtype == torch.bool:
            return self._truth
        return self._real if args[0].is_floating_point() else self._integer


def rehearse(
    function: Callable[..., Any], args: Any, kwargs: Any, mode: _torch.FakeTensorMode
) -> Any:
    """The fake result of the call. Raises ValueError where it cannot be known."""

    def run(guesses: _Guesses) -> Any:
        def copy_module(value: Any) -> Any:
            return _copy(value, mode) if isinstance(value, torch.nn.Module) else value

        copied_args, copied_kwargs = map_leaves(copy_module, (args, kwargs))
        stand_in = _with_copied_state(function, mode)
        try:
            with _torch.fake_execution(mode), guesses:
                return stand_in(*copied_args, **copied_kwargs)
        except Exception as error:
            summary = str(error).strip().partition("\n")[0].rstrip(".")
            raise ValueError(
                f"on fake tensors it raised {type(error).__name__}: {summary}"
            ) from error

    guesses = _Guesses(True, 1, 1.0)
    result = run(guesses)
    _check_holds_only_tensors(result)
    if free_unbacked_symbols(leaves(result)) or (
        guesses.count and _shapes(run(_Guesses(False, 2, 0.5))) != _shapes(result)
    ):
        raise ValueError("the shape of its result depends on the values in a tensor")
    return result


def _check_holds_only_tensors(result: Any) -> None:
    if isinstance(result, tuple | list):
        for item in result:
            _check_holds_only_tensors(item)
    elif isinstance(result, Tensor) and not isinstance(result, _torch.FakeTensor):
        raise ValueError("it returns a tensor that it did not compute")
    elif not isinstance(result, Tensor | None):
        raise ValueError(f"it returns a value of type {type(result).__name__}")


def _shapes(result: Any) -> list[object]:
    return [(str(t.shape), t.dtype) if isinstance(t, Tensor) else t for t in leaves(result)]


def _copy(value: Any, mode: _torch.FakeTensorMode) -> Any:
    try:
        return _torch.copy_with_fake_tensors(value, mode)
    except Exception:
        return value  # A Python module, a lock or a file.


def _with_copied_state(function: Any, mode: _torch.FakeTensorMode) -> Any:
    """The same code, over copies of the globals and closure variables that it names."""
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
