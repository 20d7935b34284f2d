"""Record the path that a model's own code takes, as the torch calls that it makes from each line.

A run on fake tensors says nothing about the real one unless both take the same path.
"""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch import Tensor

from graphsplit import _torch
from graphsplit.guards.origins import Origin, origin_of
from graphsplit.utils.nesting import leaves
from graphsplit.utils.source import OUR_FOLDER
from graphsplit.utils.tensors import SYMBOLIC

# A call from inside one of our functions with these names is not the model's own. It is part of
# another call, of a split point, or of what a pass has made.
_INNER_FUNCTIONS = {"__torch_function__", "call_patched", "flush_deferred"}


class PathEntry(NamedTuple):
    """One torch call, and the line of the user's code that it comes from."""

    code: CodeType | None
    line: int
    name: str
    scalars: str
    """The text of its number and string arguments, with symbolic sizes at their hints."""


class CallPath:
    """The torch calls of one run, in program order."""

    def __init__(self) -> None:
        self.calls: list[PathEntry] = []
        self._base: FrameType | None = None

    @contextmanager
    def recording(self, base: FrameType | None) -> Iterator[None]:
        """Record the calls in this block. `base` is the frame that calls the model."""
        token, self._base = current.set(self), base
        try:
            yield
        finally:
            self._base = None
            current.reset(token)

    def note(self, frame: FrameType | None, function: Any, arguments: Any, result: Any) -> None:
        """Add a call, unless it is a query or part of another call.

        `frame` is the frame of the function mode that has intercepted it.
        """
        name = getattr(function, "__name__", "")
        is_query = result is None and name == "__get__"
        if is_query or not all(isinstance(x, Tensor | None) for x in leaves(result)[:1]):
            return
        site, frame = None, frame and frame.f_back
        while frame is not None and frame is not self._base:
            code = frame.f_code
            is_inner = code.co_name in _INNER_FUNCTIONS and code.co_filename.startswith(OUR_FOLDER)
            if is_inner or _torch.is_compiled_call(frame):
                return
            if site is None and origin_of(code.co_filename) is Origin.USER:
                site = code, frame.f_lineno
            frame = frame.f_back
        values = (x.node.hint if isinstance(x, SYMBOLIC) else x for x in leaves(arguments))
        scalars = [value for value in values if isinstance(value, int | float | str)]
        caller, line = site or (None, 0)
        self.calls.append(PathEntry(caller, line, name, repr(scalars)))

    def first_difference(self, other: "CallPath") -> PathEntry | None:
        """Return the first call at which the two paths differ, or None if they are the same."""
        pairs = itertools.zip_longest(self.calls, other.calls)
        return next((ours or theirs for ours, theirs in pairs if ours != theirs), None)


current: ContextVar[CallPath | None] = ContextVar("call_path", default=None)
