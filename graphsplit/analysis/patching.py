"""Take over the calls of a Python function for a while, under every name that it goes by.

The function's code is swapped for a stub, and put back when the last block that diverts it ends.
Calls from other threads pass through the stub to the original.
"""

import functools
import threading
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from types import CodeType, FunctionType
from typing import Any

import torch

from graphsplit import _torch

Handler = Callable[..., Any]
"""Takes the function to go on with, then the call's own arguments."""

_active: ContextVar[tuple["Patches", ...]] = ContextVar("patches", default=())
_stubs: dict[int, "_Stub"] = {}
_functions: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_lock = threading.RLock()


def can_patch(function: object) -> bool:
    return isinstance(function, FunctionType | functools.partial)


class Patches:
    """A context manager. The innermost block that diverts a function gets its calls first."""

    def __init__(self) -> None:
        self.handlers: dict[int, Handler] = {}
        self.thread = threading.get_ident()

    def __enter__(self) -> "Patches":
        _active.set((*_active.get(), self))
        return self

    def add(self, function: Any, handler: Handler) -> None:
        if id(function) not in self.handlers:
            with _lock:
                if id(function) not in _stubs:
                    _stubs[id(function)] = _Stub(function)
                    _stubs[id(function)].install()
                _stubs[id(function)].users.add(self)
        self.handlers[id(function)] = handler

    def __exit__(self, *_: object) -> None:
        # Blocks need not nest: that of a graph ends at a split point, inside any other.
        _active.set(tuple(block for block in _active.get() if block is not self))
        _release(lambda block: block is self)
        self.handlers.clear()


def end_abandoned() -> None:
    """End this thread's blocks that are no longer active, since an interrupt has skipped them."""
    thread, active = threading.get_ident(), _active.get()
    _release(lambda block: block.thread == thread and block not in active)


def _release(has_ended: Callable[[Patches], bool]) -> None:
    with _lock:
        for key, stub in [*_stubs.items()]:
            stub.users.difference_update([*filter(has_ended, stub.users)])
            if not stub.users:
                stub.restore()
                del _stubs[key]


class _Stub:
    def __init__(self, function: Any) -> None:
        self.users: set[Patches] = set()
        self._function = function
        self.original: Any
        _functions[id(function)] = function
        if isinstance(function, functools.partial):
            self.original = functools.partial(function.func, *function.args, **function.keywords)
            return
        code = function.__code__
        self.original = FunctionType(
            code, function.__globals__, None, function.__defaults__, function.__closure__
        )
        self.original.__kwdefaults__ = function.__kwdefaults__
        vars(self.original)["__copy_of__"] = function  # Guards must outlast the copy.

    def install(self) -> None:
        function = self._function
        if isinstance(function, functools.partial):
            function.__setstate__((call_patched, (id(function),), {}, vars(function)))  # type: ignore[attr-defined]
        else:
            function.__code__ = _stub_code(id(function), len(function.__code__.co_freevars))

    def restore(self) -> None:
        original = self.original
        if isinstance(original, functools.partial):
            state = original.func, original.args, original.keywords, vars(self._function)
            self._function.__setstate__(state)
        else:
            self._function.__code__ = original.__code__


def call_patched(key: int, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        _torch.break_graph()
    with _lock:
        # Another thread may have put the function back since this call began.
        proceed = _stubs[key].original if key in _stubs else _functions[key]
    for patches in _active.get():
        if handler := patches.handlers.get(key):
            proceed = functools.partial(handler, proceed)
    return proceed(*args, **kwargs)


@functools.lru_cache(maxsize=1024)
def _stub_code(key: int, free_variables: int) -> CodeType:
    """The same code each time, and with plain constants only, since Dynamo may trace it."""
    # Code can only be swapped for code with as many free variables.
    names = ", ".join(f"v{index}" for index in range(free_variables))
    source = (
        f"def outer({names}):\n"
        "    def patched(*args, **kwargs):\n"
        f"        {f'nonlocal {names}' if names else 'pass'}\n"
        f"        from {__name__} import call_patched\n"
        f"        return call_patched({key}, *args, **kwargs)\n"
        "    return patched"
    )
    namespace: dict[str, Any] = {}
    exec(compile(source, __file__, "exec"), namespace)
    code = namespace["outer"](*[None] * free_variables).__code__
    for entry in (code, call_patched.__code__):
        _torch.never_compile(entry)
    return code
