"""See which Python code runs in a warm-up run, through the interpreter's profiling hook."""

import datetime
import functools
import gc
import io
import itertools
import os
import random
import sys
import threading
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol

import torch

from graphsplit import _torch
from graphsplit.errors import Reason, summary_of
from graphsplit.guards.bytecode import is_logging_at
from graphsplit.guards.flatten import Hidden, Referent
from graphsplit.guards.origins import Origin, is_library_name, is_standard, origin_of
from graphsplit.guards.read_set import ENVIRONMENT, ReadSet, functions_behind
from graphsplit.utils.nesting import is_container
from graphsplit.utils.source import line_of_frame

_PASS_IT = (
    "do that outside the model and pass the result as a tensor, or name the function or module "
    'class that does it in the "split_ops" option.'
)
_CLOCK = "it reads the clock"
_RANDOM = "it draws from Python's random numbers"
_SEED = "it sets or reads the seed of a random generator"
_OUTSIDE = "it uses a file, a socket or a queue"
_THREAD = "it asks which thread it runs on, which a replay would not do."
_USE_A_LOCAL = "keep what differs between threads in a `threading.local`."
_CLOCKS = ("time", "monotonic", "perf_counter", "process_time", "thread_time", "clock_gettime")
_IMPURE: dict[str, str] = {
    **dict.fromkeys([*_CLOCKS, *(f"{name}_ns" for name in _CLOCKS)], _CLOCK),
    **dict.fromkeys(["now", "utcnow", "today", "localtime", "gmtime"], _CLOCK),
    **dict.fromkeys(["random", "getrandbits", "urandom", "seed"], _RANDOM),
    **dict.fromkeys(["manual_seed", "set_state", "set_offset", "initial_seed"], _SEED),
    **dict.fromkeys(["open", "read", "readline", "write"], _OUTSIDE),
    **dict.fromkeys(["stat", "lstat", "access", "listdir", "scandir"], _OUTSIDE),
    **dict.fromkeys(["put", "put_nowait", "get_nowait", "send", "sendall", "recv"], _OUTSIDE),
}
_IMPURE_MODULES = {"time", "posix", "nt", "io", "_io"}
_IMPURE_CLASSES = ("SimpleQueue", "socket")
_ENVIRON = type(os.environ)
_READS_VARIABLE, _READS_ALL = _ENVIRON.__getitem__.__code__, _ENVIRON.__iter__.__code__
_FINDS_THREAD = threading.current_thread.__code__
_CONSOLES = sys.__stdout__, sys.__stderr__
_BUSY = Reason(
    "a profiler that records Python's stacks is running, so the state that the call reads cannot "
    "be learnt.",
    "call the model twice with this shape before the profiler starts.",
)


class CapturedCodeListener(Protocol):
    """Hears what captured code does, while its frames are still on the stack."""

    def on_hazard(self, reason: Reason, *, is_certain: bool = False) -> None: ...

    def on_native_call(self) -> None:
        """Code runs that may use tensors without any torch call."""

    def on_compiled_code(self, function: Any) -> None:
        """A function runs under `torch.compile`, with no frames or torch calls of its own."""

    def on_frame(self, frame: types.FrameType) -> bool:
        """A frame begins. Return whether to hear of the later frames of its code too."""


class StateTracer:
    """Adds code that runs inside a graph to `captured`, and code between graphs to `bodies`."""

    def __init__(self, is_captured: Callable[[], Any], hidden: Hidden | None) -> None:
        self.captured, self.bodies = ReadSet(hidden=hidden), ReadSet()
        self.hazards: list[Reason] = []
        self.listener: CapturedCodeListener | None = None
        self._watched: set[int] = set()
        """The ids of the code objects whose every frame the listener wants."""
        self.runs_compiled_code = self.has_failed = False
        self._is_captured = is_captured
        self._seen: tuple[set[int], set[int]] = set(), set()
        self._alive: list[types.CodeType] = []

    @contextmanager
    def tracing(self) -> Iterator[None]:
        with profiling(self._hook()) as is_profiling:
            self.hazards += [] if is_profiling else [_BUSY]
            yield

    def _hook(self) -> Callable[[types.FrameType, str, Any], None]:
        ignored: set[int] = set()
        skipped_frame: types.FrameType | None = None

        # This runs on every call, however deep in a library, so it must be quick.
        def on_event(frame: types.FrameType, event: str, argument: Any) -> None:
            nonlocal skipped_frame
            if skipped_frame is not None:
                if frame is skipped_frame and event == "return":
                    skipped_frame = None
            elif event == "call":
                if id(frame.f_code) not in ignored and self._on_call(frame, ignored):
                    skipped_frame = frame
            elif event == "c_call":
                if (name := argument.__name__) in _IMPURE:
                    self._on_impure_call(frame, argument)
                elif name == "get" and type(argument.__self__) is ContextVar:
                    self._on_lookup(argument.__self__)
                elif self.listener and _is_extension(argument.__module__) and self._is_captured():
                    self.listener.on_native_call()

        return on_event

    def _on_call(self, frame: types.FrameType, ignored: set[int]) -> bool:
        """Handle a new frame. Return whether to ignore all that it calls."""
        code, is_captured = frame.f_code, bool(self._is_captured())
        is_new = id(code) not in self._seen[is_captured]
        if not (is_new or (is_captured and id(code) in self._watched)):
            return False
        if (origin := origin_of(code.co_filename)) is Origin.IGNORED:
            return True
        if code.co_filename == "<string>" and is_library_name(_module_of_generated(frame)):
            origin = Origin.INTERNAL
        if is_new:
            self._alive.append(code)
        try:
            with _torch.without_function_modes():
                if origin is not Origin.INTERNAL:
                    if is_new:
                        self._seen[is_captured].add(id(code))
                        self._add_frame(frame, self.captured if is_captured else self.bodies)
                    if is_captured and self.listener and self.listener.on_frame(frame):
                        self._watched.add(id(code))
                elif not self._on_internal(frame, is_captured=is_captured):
                    ignored.add(id(code))
        except Exception as error:  # If it escaped, it would look like the model's own error.
            if is_captured:
                cause = f"the state that it names could not be examined: {summary_of(error)}"
                self.hazards.append(Reason(cause, _PASS_IT, line_of_user(frame)))
                self.has_failed = True
        return False

    def _add_frame(self, frame: types.FrameType, read_set: ReadSet) -> None:
        code = frame.f_code
        is_local = read_set.has_code(code)
        read_set.add_code(code, frame.f_globals)
        if origin_of(code.co_filename) is not Origin.USER:
            return
        values = [*frame.f_locals.values()]
        read_set.add_names(value for value in values if type(value) is str)
        if read_set is self.bodies and not is_local:
            # Its containers are likely the call's own.
            for value in itertools.filterfalse(is_container, values):
                read_set.add_value(value)
            read_set.add_value([frame.f_locals.get(name) for name in code.co_freevars])
        if not (is_local or read_set.knows_closure_of(code) or _torch.is_rewritten(code)):
            for function in _functions_of(frame, is_thorough=read_set is self.captured):
                read_set.discover(function)

    def _on_internal(self, frame: types.FrameType, *, is_captured: bool) -> bool:
        """Handle a frame of internal code. Return whether that code is of any interest."""
        code = frame.f_code
        if code is _READS_VARIABLE or code is _READS_ALL:
            if is_captured and _is_for_the_user(frame):
                if code is _READS_ALL:
                    self.captured.add_value(ENVIRONMENT, "os.environ")
                else:
                    self.captured.add_variable(frame.f_locals["key"])
        elif code is _FINDS_THREAD:
            if is_captured and frame.f_back and _uses_the_result(frame.f_back):
                self._note(Reason(_THREAD, _USE_A_LOCAL, line_of_user(frame)))
        elif (op := _torch.custom_op_run_by(frame)) is not None:
            self.captured.add_kernels(op)
        elif (function := _torch.function_compiled_by(frame)) is not None:
            if is_captured:  # Dynamo's own guards do not run on a replay.
                self.runs_compiled_code = True
                self.captured.assume_runs(function)
                if self.listener:
                    self.listener.on_compiled_code(function)
        else:
            return False
        return True

    def _on_lookup(self, variable: ContextVar[Any]) -> None:
        if not self._is_captured():
            self.bodies.lookups[variable].append(Referent(variable)[""])

    def _on_impure_call(self, frame: types.FrameType, function: Any) -> None:
        owner, cause = getattr(function, "__self__", None), _IMPURE[function.__name__]
        if isinstance(owner, torch.Generator):
            cause = _SEED
        elif not _is_impure(owner):
            return
        if self._is_captured() and _is_for_the_user(frame):
            cause += ", which a replay would not do."
            self._note(Reason(cause, _PASS_IT, line_of_user(frame)))

    def _note(self, reason: Reason) -> None:
        self.hazards.append(reason)
        if self.listener:
            self.listener.on_hazard(reason)


def line_of_user(frame: types.FrameType | None) -> str | None:
    while frame is not None and origin_of(frame.f_code.co_filename) is not Origin.USER:
        frame = frame.f_back
    return line_of_frame(frame)


@contextmanager
def profiling(hook: Callable[[types.FrameType, str, Any], None]) -> Iterator[bool]:
    """Install `hook`. Yield False, and do nothing, if a running profiler could not be restored."""
    before = sys.getprofile()
    if not (before is None or callable(before) or hasattr(before, "enable")):
        yield False
        return
    _torch.never_compile(hook.__code__)
    try:
        sys.setprofile(hook)
        yield True
    finally:
        restore_profiler(before)


def restore_profiler(profiler: Any) -> None:
    """Reinstall a profiler. Before Python 3.12, `cProfile` is one, and must enable itself."""
    sys.setprofile(profiler if callable(profiler) else None)
    if profiler is not None and not callable(profiler):
        profiler.enable()


@contextmanager
def untraced() -> Iterator[None]:
    """Suspend the tracer. Use this around a compilation, which makes millions of calls."""
    hook = sys.getprofile()
    is_ours = getattr(hook, "__globals__", None) is globals()
    try:
        sys.setprofile(None) if is_ours else None
        yield
    finally:
        sys.setprofile(hook) if is_ours else None


@functools.lru_cache(maxsize=1024)
def _is_extension(module: str | None) -> bool:
    return module is not None and not is_library_name(module)


def _is_impure(owner: Any) -> bool:
    if isinstance(owner, types.ModuleType):
        return owner.__name__ in _IMPURE_MODULES
    if isinstance(owner, io.IOBase):  # Printing counts as logging.
        is_console = any(owner is x for x in (sys.stdout, sys.stderr, *_CONSOLES))
        return not (is_console or isinstance(owner, io.StringIO | io.BytesIO))
    if isinstance(owner, type):
        return issubclass(owner, datetime.date)
    return isinstance(owner, random.Random) or type(owner).__name__ in _IMPURE_CLASSES


def _module_of_generated(frame: types.FrameType) -> str:
    """Return the module of the class that a generated method is for, as of a dataclass."""
    module = str(frame.f_globals.get("__name__"))
    if module.startswith("namedtuple_"):  # Its `__new__` has globals of its own.
        return str(getattr(frame.f_locals.get("_cls"), "__module__", module))
    return module


def _is_for_the_user(frame: types.FrameType | None) -> bool:
    """Whether the user's code has made this call, through nothing but public functions."""
    while frame is not None:
        path = frame.f_code.co_filename
        origin = origin_of(path)
        is_public = origin is Origin.LIBRARY or is_standard(path) or _torch.sets_seeds(frame)
        if origin is Origin.USER or not is_public:
            return origin is Origin.USER
        frame = frame.f_back
    return False


def _uses_the_result(caller: types.FrameType) -> bool:
    is_users = origin_of(caller.f_code.co_filename) is Origin.USER
    return is_users and not is_logging_at(caller.f_code, caller.f_lasti)


def _functions_of(frame: types.FrameType, *, is_thorough: bool) -> list[Any]:
    """Find the frame's function, which a frame does not expose and only native code may hold."""
    code = frame.f_code
    callers = [each for each in (frame.f_back, frame.f_back and frame.f_back.f_back) if each]
    near = (f for each in callers for x in each.f_locals.values() for f in functions_behind(x))
    found = [function for function in near if function.__code__ is code]
    if found or not is_thorough or not {*code.co_freevars} - {"__class__"}:
        return found
    if found := [x for x in gc.get_referrers(code) if type(x) is types.FunctionType]:
        return found
    raise LookupError(f"`gc.freeze()` hides the closure of {code.co_qualname}")
