"""The path that a model's own code takes, as the torch calls that it makes from each line.

A run on fake tensors says nothing of the real one unless both take the same path.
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

# Below these, a call is part of another one, of a split point, or of what a pass has made.
_INNER = {"__torch_function__", "call_patched", "flush_deferred"}


class PathEntry(NamedTuple):
    code: CodeType | None
    line: int
    name: str
    numbers: str


class CallPath:
    def __init__(self) -> None:
        self.calls: list[PathEntry] = []
        self._base: FrameType | None = None

    @contextmanager
    def followed(self, base: FrameType | None) -> Iterator[None]:
        """`base` is the frame that calls the model."""
        token, self._base = current.set(self), base
        try:
            yield
        finally:
            self._base = None
            current.reset(token)

    def note(self, frame: FrameType | None, function: Any, given: Any, result: Any) -> None:
        """`frame` is that of the mode which has seen the call."""
        name = getattr(function, "__name__", "")
        is_query = result is None and name == "__get__"
        if is_query or not all(isinstance(x, Tensor | None) for x in leaves(result)[:1]):
            return
        site, frame = None, frame and frame.f_back
        while frame is not None and frame is not self._base:
            code = frame.f_code
            is_inner = code.co_name in _INNER and code.co_filename.startswith(OUR_FOLDER)
            if is_inner or _torch.is_compiled_call(frame):
                return
            if site is None and origin_of(code.co_filename) is Origin.USER:
                site = code, frame.f_lineno
            frame = frame.f_back
        values = (x.node.hint if isinstance(x, SYMBOLIC) else x for x in leaves(given))
        numbers = [value for value in values if isinstance(value, int | float | str)]
        caller, line = site or (None, 0)
        self.calls.append(PathEntry(caller, line, name, repr(numbers)))

    def first_difference(self, other: "CallPath") -> PathEntry | None:
        pairs = itertools.zip_longest(self.calls, other.calls)
        return next((ours or theirs for ours, theirs in pairs if ours != theirs), None)


current: ContextVar[CallPath | None] = ContextVar("path", default=None)
