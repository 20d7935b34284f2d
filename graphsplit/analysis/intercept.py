"""Intercept the calls that uncompiled code makes: of torch's functions, and of the ops below."""

import inspect
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from graphsplit import _torch
from graphsplit.analysis import call_paths


class Interceptor:
    """A pair of hooks, which run in a torch function mode and in a dispatch mode.

    A hook does not see the calls that it makes itself, unless it enters its mode again.
    """

    def on_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        return function(*args, **kwargs)

    def on_op(self, op: Any, args: Any, kwargs: Any) -> Any:
        return op(*args, **kwargs)

    def intercept_functions(self) -> AbstractContextManager[Any]:
        """Return a function mode that sends calls to `on_function`."""
        _torch.never_compile(_FunctionMode.__torch_function__.__code__)
        return _FunctionMode(self)

    def intercept_ops(self) -> AbstractContextManager[Any]:
        """Return a dispatch mode that sends ops to `on_op`."""
        _torch.never_compile(_OpMode.__torch_dispatch__.__code__)
        return _OpMode(self)

    @contextmanager
    def intercept_all(self) -> Iterator[None]:
        """Enter both modes, in place of any of this interceptor's that are active."""
        with self.suspended(), self.intercept_functions(), self.intercept_ops():
            yield

    def suspended(self) -> AbstractContextManager[Any]:
        """Return a context manager that takes this interceptor's modes off torch's stacks."""
        return _torch.without_modes(lambda mode: getattr(mode, "interceptor", None) is self)


class _FunctionMode(TorchFunctionMode):
    """Sends torch calls to an interceptor, and adds them to the current `CallPath`."""

    def __init__(self, interceptor: Interceptor) -> None:
        super().__init__()
        self.interceptor = interceptor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        result = self.interceptor.on_function(func, args, kwargs or {})
        if (path := call_paths.current.get()) is not None:
            path.note(inspect.currentframe(), func, (args, kwargs), result)
        return result


class _OpMode(_torch.UnguardedDispatchMode):
    """Sends ops to an interceptor."""

    supports_higher_order_operators = True

    def __init__(self, interceptor: Interceptor) -> None:
        super().__init__()
        self.interceptor = interceptor

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Return True, or else a nested `torch.compile` would not compile."""
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.interceptor.on_op(op, args, kwargs or {})
