"""Patch a Python function for a while, under every name that it goes by.

The function's code is swapped for a stub, and put back when the last block that patches it ends.
Calls from other threads pass through the stub to the original.
"""

import functools
import threading
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch

from graphsplit import _torch

Handler = Callable[..., Any]
"""A function that takes the next handler or the original, and then the call's own arguments."""

_active: ContextVar[tuple["Patches", ...]] = ContextVar("patches", default=())
_stubs: dict[int, "_Stub"] = {}
_functions: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_lock = threading.RLock()


def can_patch(function: object) -> bool:
    return isinstance(function, FunctionType | functools.partial)


class Patches:
    """A block in which functions are patched. The innermost block gets a function's calls first."""

    def __init__(self) -> None:
        self.handlers: dict[int, Handler] = {}
        self.thread = threading.get_ident()

    def __enter__(self) -> "Patches":
        _active.set((*_active.get(), self))
        return self

    def add(self, function: Any, handler: Handler) -> None:
        """Send the calls of `function` to `handler` until the block ends."""
        if id(function) not in self.handlers:
            with _lock:
                if id(function) not in _stubs:
                    _stubs[id(function)] = _Stub(function)
                    _stubs[id(function)].install()
                _stubs[id(function)].users.add(self)
        self.handlers[id(function)] = handler

    def __exit__(self, *_: object) -> None:
        # Blocks need not nest: a graph's block ends at a split point, even inside another block.
        _active.set(tuple(block for block in _active.get() if block is not self))
        _release(lambda block: block is self)
        self.handlers.clear()


def end_abandoned() -> None:
    """End this thread's blocks that are no longer active, since an interrupt has skipped them."""
    thread, active = threading.get_ident(), _active.get()
    _release(lambda block: block.thread == thread and block not in active)


def _release(has_ended: Callable[[Patches], bool]) -> None:
    """Drop the blocks that have ended, and restore each function that no block patches any more."""
    with _lock:
        for key, stub in [*_stubs.items()]:
            stub.users.difference_update([*filter(has_ended, stub.users)])
            if not stub.users:
                stub.restore()
                del _stubs[key]


class _Stub:
    """One patched function, with a copy of the original and the blocks that patch it."""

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
            function.__code__ = _stub_code(id(function), function.__code__.co_freevars)

    def restore(self) -> None:
        original = self.original
        if isinstance(original, functools.partial):
            state = original.func, original.args, original.keywords, vars(self._function)
            self._function.__setstate__(state)
        else:
            self._function.__code__ = original.__code__


def call_patched(key: int, /, *args: Any, **kwargs: Any) -> Any:
    """Call the function whose id is `key` through its active handlers. Every stub calls this."""
    if torch.compiler.is_dynamo_compiling():
        _torch.break_graph()
    with _lock:
        # Another thread may have put the function back since this call began.
        proceed = _stubs[key].original if key in _stubs else _functions[key]
    for patches in _active.get():
        if handler := patches.handlers.get(key):
            proceed = functools.partial(handler, proceed)
    return proceed(*args, **kwargs)


def unpatched(function: Any) -> Any:
    """Return `function`, or while it is patched, a copy that has its own code."""
    stub = _stubs.get(id(function))
    return function if stub is None else stub.original


def patched_in(frame: FrameType) -> Any:
    """Return the patched function that the frame is calling, or None for any other frame."""
    return _functions.get(frame.f_locals["key"]) if frame.f_code is call_patched.__code__ else None


@functools.lru_cache(maxsize=1024)
def _stub_code(key: int, free_variables: tuple[str, ...]) -> CodeType:
    """Return a stub's code. Dynamo may trace it, so it is cached and has only plain constants."""
    # Code can only be swapped for code with as many free variables.
    names = ", ".join(f"v{index}" for index in range(len(free_variables)))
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
    code = namespace["outer"](*free_variables).__code__.replace(co_freevars=free_variables)
    for entry in (code, call_patched.__code__):
        _torch.never_compile(entry)
    return code
