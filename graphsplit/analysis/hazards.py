"""Report hazards: code that a graph would freeze or could not hold.

Whatever is unsafe to capture is reported here. That does nothing unless the code is meant for a
graph. In a warm-up run the hazard is noted, and in a capture it raises before CUDA sees it.
"""

import inspect
import os
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from graphsplit import _torch
from graphsplit.analysis.patching import Patches
from graphsplit.errors import CaptureError, GraphsplitError, Reason, summary_of
from graphsplit.guards.tracer import CapturedCodeListener, untraced
from graphsplit.utils.source import calling_line, source_of_stack

MAKE_SPLIT_OP = (
    'name the module class, method, function or op around this code in the "split_ops" option.'
)
KEEP_OUT_OF_FULL_GRAPHS = (
    "keep this work on the device, or declare the split op with `capturable=False`. Until then, "
    "such calls get piecewise graphs."
)
CATCH_IN_SPLIT_OP = 'name the function that has the `try` statement in the "split_ops" option.'
_WARM_IT_UP = "have the first call of each shape reach it too, or " + MAKE_SPLIT_OP

HOST_SYNC = "it waits for the device, which a CUDA graph cannot do."
DATA_DEPENDENT = "a size here depends on the values in a tensor."
UPLOAD = "it copies Python data to the device.", "use torch.full, or a buffer."
GRADIENTS = Reason(
    "gradients are enabled, and graphs are for inference only.",
    'call the model under `torch.no_grad()`, or set the "graphs" option to "none".',
)
UNUSUAL_RESULT = "it makes a sparse, nested, quantized or subclassed tensor."
LEAVES_MODE = Reason("it leaves a global mode changed.", "use a `with` block for the mode.")
REACHES_OUTSIDE = (
    "as_strided can reach outside an input, where a copy of it has nothing.",
    "use view, unfold or slicing.",
)
_COMPILE = "a nested `torch.compile` first fired during the capture."
_AUTOTUNE = "a kernel's autotuning first fired during the capture."

_AUTOTUNERS = (os.path.join("_inductor", "runtime"), os.path.join("triton", "runtime", "autotuner"))
_SYNC_FUNCTIONS = (
    *(torch.cuda.synchronize, torch.cuda.Stream.synchronize, torch.cuda.Event.synchronize),
    *(torch.accelerator.synchronize, torch.cpu.synchronize),
)


@dataclass(eq=False)
class CaptureScope:
    """What code inside the graphs of one call can see, and the hazards that it has reported."""

    capturing: bool
    """True in a recording, and False in a warm-up run."""
    claims_capturing: bool
    """What `torch.cuda.is_current_stream_capturing` says. Libraries skip their syncs on it."""
    found: list[Reason] = field(default_factory=list)
    """The hazards so far."""
    metadata: Any = None
    """The metadata as a full graph has frozen it. None in piecewise graphs."""
    token_count: Tensor | None = None
    errors: list[Reason] = field(default_factory=list)
    """The errors that ops have raised. If the call still returns, the model has caught them."""
    listener: CapturedCodeListener | None = None

    @property
    def is_full_graph(self) -> bool:
        return self.metadata is not None

    def note(self, reason: Reason, *, is_certain: bool = False) -> None:
        """Add a hazard, and raise it in a recording. One that `is_certain` comes on every call."""
        self.found.append(reason)
        if self.listener:
            self.listener.on_hazard(reason, is_certain=is_certain)
        if self.capturing:
            raise CaptureError(reason)


@dataclass(frozen=True)
class _Region:
    """One `inside` block."""

    scope: CaptureScope
    source: str | None
    fix: str
    depth: int
    """The number of stack frames around the block. `report` does not blame those."""


_region: ContextVar[_Region | None] = ContextVar("region", default=None)


def under_mode(mode: Any, source: str | None) -> Reason:
    """Return the hazard of running under one of the user's function or dispatch modes."""
    cause = f"it runs under a {type(mode).__name__}, which would not see the calls of a replay."
    return Reason(cause, "leave that mode's block first.", source)


def nested_split_point(name: str) -> str:
    return f"it reaches the split op {name} from inside an op that is not one."


def current_scope() -> CaptureScope | None:
    """Return the scope of the calling code, or None unless that code is meant for a graph."""
    region = _region.get()
    return region.scope if region else None


@contextmanager
def inside(
    scope: CaptureScope | None, source: str | None = None, fix: str = MAKE_SPLIT_OP
) -> Iterator[None]:
    """Report the hazards of this block to `scope`. With None, the block is outside any graph.

    `source` is blamed for a hazard that has no line of the user's in the block, and `fix` is
    suggested for one that has no fix of its own.
    """
    # This frame and contextlib's do not count.
    depth = sum(1 for _ in traceback.walk_stack(inspect.currentframe())) - 2 if source else 0
    token = _region.set(_Region(scope, source, fix, depth) if scope else None)
    try:
        yield
    finally:
        _region.reset(token)


def report(cause: str, fix: str | None = None, *, is_certain: bool = False) -> None:
    """Report a hazard at the user's line. A warm-up run with no listener keeps only its first."""
    if (region := _region.get()) is None:
        return
    if region.scope.found and not (region.scope.capturing or region.scope.listener):
        return
    frames = traceback.walk_stack(inspect.currentframe())
    stack = traceback.StackSummary.extract(frames, lookup_lines=False)[::-1][region.depth :]
    if any(folder in frame.filename for frame in stack for folder in _AUTOTUNERS):
        if not region.scope.capturing:
            return  # It waits for the device on a kernel's first call only.
        cause, fix = _AUTOTUNE, _WARM_IT_UP
    reason = Reason(cause, fix or region.fix, source_of_stack(stack) or region.source)
    region.scope.note(reason, is_certain=is_certain)


def note_error(error: Exception, scope: CaptureScope | None = None) -> None:
    """Note an op's error. It may depend on a tensor's values, so catching it is a hazard."""
    if (scope := scope or current_scope()) is not None and not isinstance(error, GraphsplitError):
        cause = f"the model catches an error here, which a replay could not: {summary_of(error)}"
        scope.errors.append(reason := Reason(cause, CATCH_IN_SPLIT_OP, calling_line()))
        if scope.listener:
            scope.listener.on_hazard(reason)


@contextmanager
def patching_torch() -> Iterator[None]:
    """Patch torch's Python functions that sync or compile, so that they report their hazards.

    In this block, `torch.cuda.is_current_stream_capturing` also follows `claims_capturing`.
    """
    with Patches() as patches:
        for function in _SYNC_FUNCTIONS:
            patches.add(function, _on_sync)
        patches.add(torch.cuda.is_current_stream_capturing, _is_capturing)
        patches.add(_torch.frame_compiler(), _on_compile)
        yield


def _on_sync(proceed: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    report(HOST_SYNC)
    return proceed(*args, **kwargs)


def _is_capturing(proceed: Callable[[], bool]) -> bool:
    scope = current_scope()
    return (scope is not None and scope.claims_capturing) or proceed()


def _on_compile(proceed: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    scope = current_scope()
    if scope is not None and scope.capturing:
        report(_COMPILE, _WARM_IT_UP)
    with inside(None), untraced():
        return proceed(*args, **kwargs)
