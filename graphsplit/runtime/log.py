"""What happens in one trial or recording. This class ignores it; `explain` and dumps extend it."""

from collections.abc import Callable
from typing import Any


class Log:
    def reached(self, step: Any) -> None:
        """A step of a program is about to run, or a split point of uncompiled code."""

    def calling(self, function: Callable[..., Any]) -> None:
        """The next launch is of this function as a whole."""

    def launched(self, function: Callable[..., Any], args: Any, kwargs: Any, result: Any) -> None:
        """A call has made work for the open graph."""

    def fused(self, notes: Any) -> None:
        """What the passes did in uncompiled code."""

    def graph_ended(self) -> None:
        """Whether or not it holds any work."""

    def taped(self, kind: str, name: str = "") -> None:
        """The tape has one more entry: a "graph", a "call", a "copy" or "other"."""
