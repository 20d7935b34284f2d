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
    """Run `work`, which changes context variables and the grad mode at most. This is quick."""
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
        _finish_blocks(interrupt)
        _restore_variables(context)
        torch.set_grad_enabled(grad)
        raise


def restoring_after_interrupts(
    work: Callable[..., T], *args: Any, also: Callable[[], None] | None = None
) -> T:
    """Run `work`, which may enter modes and divert functions too. `also` puts back the rest."""
    restore, profiler, collects = _torch.thread_state(), sys.getprofile(), gc.isenabled()
    caches_casts, shown = torch.is_autocast_cache_enabled(), warnings.showwarning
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
        if also is not None:
            also()
        torch.set_autocast_cache_enabled(caches_casts)
        warnings.showwarning, warnings.filters = shown, filters  # type: ignore[misc]
        gc.enable() if collects else gc.disable()
        raise


@contextlib.contextmanager
def postponing_interrupts() -> Iterator[None]:
    """A first Ctrl-C waits for the block's end. Inside a fake tensor's op, it can abort torch."""
    handler, received = signal.getsignal(signal.SIGINT), []
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return

    def postpone(*given: Any) -> None:
        received.append(given)
        signal.signal(signal.SIGINT, handler)

    try:
        signal.signal(signal.SIGINT, postpone)
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        for given in received:
            handler(*given)


def _finish_blocks(interrupt: BaseException) -> None:
    """An abandoned generator would run its `finally` whenever the traceback happens to go."""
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
