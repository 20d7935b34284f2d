"""Leave the process as it was after Ctrl-C.

Python can raise KeyboardInterrupt as any function begins, so it can skip any `__exit__`. But it
raises once, so a handler around the whole call can then put everything back undisturbed.
"""

import contextlib
import contextvars
import gc
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from graphsplit import _torch
from graphsplit.analysis.patching import end_abandoned
from graphsplit.errors import raise_interrupt_behind
from graphsplit.guards.tracer import restore_profiler
from graphsplit.utils.source import OUR_FOLDER, TORCH_FOLDER

T = TypeVar("T")


def surviving_interrupts(work: Callable[..., T], *args: Any) -> T:
    """Run `work`, and restore context variables and the grad mode if it is interrupted.

    `work` must change no other global state. This is cheap enough for every call.
    """
    context, grad, earlier = contextvars.copy_context(), torch.is_grad_enabled(), sys.exception()
    try:
        try:
            return work(*args)
        except Exception as error:
            raise_interrupt_behind(error, earlier)
            raise
    except Exception:
        raise
    except BaseException as interrupt:
        _close_abandoned_generators(interrupt)
        _restore_variables(context)
        torch.set_grad_enabled(grad)
        raise


def restoring_after_interrupts(
    work: Callable[..., T], *args: Any, restore_device: Callable[[], None] | None = None
) -> T:
    """Run `work`, and restore all global state if it is interrupted.

    `work` may enter modes and patch functions too. `restore_device` puts back the device's state.
    """
    restore, profiler, gc_was_enabled = _torch.thread_state(), sys.getprofile(), gc.isenabled()
    caches_casts, show_warning = torch.is_autocast_cache_enabled(), warnings.showwarning
    filters = warnings.filters
    try:
        return surviving_interrupts(work, *args)
    except Exception:
        raise
    except BaseException:
        if sys.getprofile() is not profiler:
            restore_profiler(profiler)
        restore()
        end_abandoned()
        if restore_device is not None:
            restore_device()
        torch.set_autocast_cache_enabled(caches_casts)
        warnings.showwarning, warnings.filters = show_warning, filters  # type: ignore[misc]
        gc.enable() if gc_was_enabled else gc.disable()
        raise


@contextlib.contextmanager
def postponing_interrupts() -> Iterator[None]:
    """Hold back a first Ctrl-C until the block ends. Inside a fake op, it can abort torch."""
    handler, received = signal.getsignal(signal.SIGINT), []
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return

    def postpone(*signal_args: Any) -> None:
        received.append(signal_args)
        signal.signal(signal.SIGINT, handler)

    try:
        signal.signal(signal.SIGINT, postpone)
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        for signal_args in received:
            handler(*signal_args)


def _close_abandoned_generators(interrupt: BaseException) -> None:
    """Run each abandoned generator's `finally` at once, not whenever the traceback is freed."""
    for frame, _ in traceback.walk_tb(interrupt.__traceback__):
        if frame.f_code.co_filename.startswith((OUR_FOLDER, TORCH_FOLDER, contextlib.__file__)):
            with contextlib.suppress(RuntimeError):  # It is still running.
                frame.clear()
                frame.f_locals  # noqa: B018  Before Python 3.13, this drops the copy of the locals.
    gc.collect()


def _restore_variables(before: contextvars.Context) -> None:
    for variable, value in contextvars.copy_context().items():
        with contextlib.suppress(LookupError):  # It was unset, and has no default.
            if (old := before.copy().run(variable.get)) is not value:
                variable.set(old)
