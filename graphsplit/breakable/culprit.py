"""Find the line that changes an attribute or a container, which no torch mode can see."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, Self

from graphsplit import _torch
from graphsplit.base.source import is_users, line_of_frame


class Culprit:
    """A context manager. Follows the user's code line by line, until `has_changed` holds."""

    def __init__(self, has_changed: Callable[[], bool] | None) -> None:
        self._has_changed = has_changed
        self._running: str | None = None
        self.line: str | None = None

    def __enter__(self) -> Self:
        # A debugger keeps its place, and the warning goes without a line.
        if self._has_changed and sys.gettrace() is None:
            _torch.never_compile(self._trace.__code__)
            sys.settrace(self._trace)
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def _stop(self) -> None:
        if sys.gettrace() == self._trace:
            sys.settrace(None)

    def _trace(self, frame: FrameType, event: str, _: Any) -> Any:
        if self._has_changed is None or not is_users(frame.f_code.co_filename):
            return None
        if self._has_changed():
            self.line, self._has_changed = self._running, None
            self._stop()
        elif event != "call":
            self._running = line_of_frame(frame.f_back if event == "return" else frame)
        return self._trace
