"""Take over the calls of a Python function for a while, under every name that it goes by.

The function's code is swapped for a stub, and put back when the last block that diverts it ends.
Calls from other threads pass through the stub to the original.
"""

import functools
import threading
from collections.abc import Callable
from contextvars import ContextVar
from types import CodeType, FunctionType
from typing import Any

import torch

from graphsplit import _torch

Handler = Callable[..., Any]
"""Takes the function to go on with, then the call's own arguments."""

_active: ContextVar[tuple["Diversions", ...]] = ContextVar("diversions", default=())
_stubs: dict[int, "_Stub"] = {}
_lock = threading.Lock()


def can_divert(function: object) -> bool:
    return isinstance(function, FunctionType | functools.partial)


class Diversions:
    """A context manager. The innermost block that diverts a function gets its calls first."""

    def __init__(self) -> None:
        self.handlers: dict[int, Handler] = {}

    def __enter__(self) -> "Diversions":
        self._token = _active.set((*_active.get(), self))
        return self

    def add(self, function: Any, handler: Handler) -> None:
        if id(function) not in self.handlers:
            with _lock:
                if id(function) not in _stubs:
                    _stubs[id(function)] = _Stub(function)
                _stubs[id(function)].users += 1
        self.handlers[id(function)] = handler

    def __exit__(self, *_: object) -> None:
        _active.reset(self._token)
        with _lock:
            for key in self.handlers:
                _stubs[key].users -= 1
                if not _stubs[key].users:
                    _stubs.pop(key).restore()
        self.handlers.clear()


class _Stub:
    def __init__(self, function: Any) -> None:
        self.users, self._function = 0, function
        self._original: Any
        if isinstance(function, functools.partial):
            self._original = functools.partial(function.func, *function.args, **function.keywords)
            function.__setstate__((self.call, (), {}, vars(function)))  # type: ignore[attr-defined]
            return
        code = function.__code__
        self._original = FunctionType(
            code, function.__globals__, None, function.__defaults__, function.__closure__
        )
        self._original.__kwdefaults__ = function.__kwdefaults__
        blank = _stub_code(len(code.co_freevars))
        constants = tuple(self if value == "stub" else value for value in blank.co_consts)
        stub = blank.replace(co_consts=constants)
        for entry in (stub, _Stub.call.__code__):
            _torch.never_compile(entry)
        function.__code__ = stub

    def restore(self) -> None:
        original = self._original
        if isinstance(original, functools.partial):
            state = original.func, original.args, original.keywords, vars(self._function)
            self._function.__setstate__(state)
        else:
            self._function.__code__ = original.__code__

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            _torch.break_graph()
        proceed = self._original
        for diversions in _active.get():
            if handler := diversions.handlers.get(id(self._function)):
                proceed = functools.partial(handler, proceed)
        return proceed(*args, **kwargs)


@functools.cache
def _stub_code(free_variables: int) -> CodeType:
    """Code can only be swapped for code with as many free variables."""
    names = ", ".join(f"v{index}" for index in range(free_variables))
    source = (
        f"def outer({names}):\n"
        "    def diverted(*args, **kwargs):\n"
        f"        {f'nonlocal {names}' if names else 'pass'}\n"
        "        return 'stub'.call(*args, **kwargs)\n"
        "    return diverted"
    )
    namespace: dict[str, Any] = {}
    exec(compile(source, __file__, "exec"), namespace)
    return namespace["outer"](*[None] * free_variables).__code__
