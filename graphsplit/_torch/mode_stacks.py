"""The stacks of function modes and dispatch modes."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class without_modes:
    """Take some function and dispatch modes off their stacks, wherever on them they are."""

    def __init__(self, unwanted: Callable[[Any], bool]) -> None:
        self._unwanted = unwanted

    def __enter__(self) -> None:
        c, without = torch._C, itertools.filterfalse
        functions = [*map(c._get_function_stack_at, range(c._len_torch_function_stack()))]
        dispatches = [*map(c._get_dispatch_stack_at, range(c._len_torch_dispatch_stack()))]
        self._stacks = functions, dispatches
        self._install([*without(self._unwanted, functions)], [*without(self._unwanted, dispatches)])

    def __exit__(self, *_: object) -> None:
        self._install(*self._stacks)

    @staticmethod
    def _install(functions: Sequence[Any], dispatches: Sequence[Any]) -> None:
        while torch._C._len_torch_function_stack():
            torch._C._pop_torch_function_stack()
        while torch._C._len_torch_dispatch_stack():
            torch._C._pop_torch_dispatch_stack(None)
        for mode in functions:
            torch._C._push_on_torch_function_stack(mode)
        for mode in dispatches:
            torch._C._push_on_torch_dispatch_stack(mode)


def without_function_modes() -> Any:
    """Quicker than `without_modes`, for code that runs no op."""
    return torch._C.DisableTorchFunction()


class UnguardedDispatchMode(TorchDispatchMode):
    """Without the costly wrapper that keeps Dynamo out of its hook. Use `never_compile` instead."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False
