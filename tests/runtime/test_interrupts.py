"""Ctrl-C, as any function of a call begins, leaves the process as it was."""

import contextvars
import gc
import itertools
import os
import signal
import sys
import traceback
import warnings

import pytest
import torch

import graphsplit
from graphsplit import _torch
from graphsplit.analysis import patching
from graphsplit.utils.global_modes import settings_key
from graphsplit.utils.source import OUR_FOLDER
from tests.support import Unguarded, wave

_POINTS = 12 * int(os.environ.get("GRAPHSPLIT_TEST_EFFORT", "1"))


def halve(x):
    return x / 2


def model(x):
    return wave(halve(x + 1) * 3) + 1


def process_state(device):
    return (
        _torch.active_modes(),
        str(torch._C._dispatch_tls_local_include_set()),
        str(torch._C._dispatch_tls_local_exclude_set()),
        torch._C._is_torch_function_enabled(),
        settings_key(),
        torch.is_autocast_cache_enabled(),
        gc.isenabled(),
        sys.getprofile(),
        warnings.showwarning,
        [*patching._stubs],
        halve.__code__,
        signal.getsignal(signal.SIGINT),
        {x: value for x, value in contextvars.copy_context().items() if value},
        device == "cuda" and (torch.cuda.current_stream(), torch.cuda.get_sync_debug_mode()),
    )


def run_until(call, is_a_point, last):
    """Returns how many points the call has passed."""
    passed = itertools.count(1)

    def trace(frame, event, _):
        if is_a_point(frame.f_code) and next(passed) == last:
            raise KeyboardInterrupt

    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(None)
    return next(passed) - 1


def is_faking():
    return any("_subclasses" in frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))


POINTS = {
    "ours": lambda code: code.co_filename.startswith(OUR_FOLDER),
    # A real signal never lands inside a fake tensor's op: see the last test.
    "blocks": lambda code: code.co_name in ("__enter__", "__exit__") and not is_faking(),
}


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("is_a_point", POINTS.values(), ids=POINTS)
@pytest.mark.parametrize("earlier_calls", [0, 1, 2], ids=["warm-up", "recording", "replay"])
def test_an_interrupt_changes_nothing(wrapped, earlier_calls, is_a_point):
    fast, x = wrapped.compile(model, split_ops=[halve], capture_sizes=[8]), wrapped.randn(4, 6)
    wrapped.check(model, fast=fast)

    def interrupt(last):
        graphsplit.drop_recordings()
        for _ in range(earlier_calls):
            fast(x)
        return run_until(lambda: fast(x), is_a_point, last)

    before, count = process_state(wrapped.device), interrupt(None)
    for last in range(1, count, max(1, count // _POINTS)):
        interrupt(last)
        assert process_state(wrapped.device) == before, last
        wrapped.check(model, fast=fast, calls=3)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupt_leaves_no_capture_open(wrapped):
    """After a drop, only the interrupted call holds the new pool."""
    names = {"begin", "fork", "end", "_close", "join", "_end_capture", "capture_end"}
    fast, x = wrapped.compile(model), wrapped.randn(4, 6)
    wrapped.check(model, fast=fast)

    def is_a_point(code):
        is_the_devices = "devices" in code.co_filename or code.co_filename.endswith("graphs.py")
        return code.co_name in names and is_the_devices

    def interrupt(last):
        graphsplit.drop_recordings()
        fast(x)
        return run_until(lambda: fast(x), is_a_point, last)

    before, count = process_state(wrapped.device), interrupt(None)
    assert count >= 4
    for last in range(1, count + 1):
        interrupt(last)
        assert process_state(wrapped.device) == before, last
        wrapped.check(model, fast=fast, calls=3)


@pytest.mark.usefixtures("ctrl_c")
def test_a_signal_waits_for_the_end_of_a_run_on_fake_tensors(breakable):
    def interrupted(x):
        if type(x) is not torch.Tensor:
            signal.raise_signal(signal.SIGINT)
            spy.went_on = True
        return x + 1

    spy, before = Unguarded(went_on=False), process_state(breakable.device)
    with pytest.raises(KeyboardInterrupt):
        breakable.compile(interrupted, capture_sizes=[8])(breakable.randn(4, 6))
    assert (spy.went_on, process_state(breakable.device)) == (True, before)
