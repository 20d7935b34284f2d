"""What a runner tells of its work. These classes ignore it; `explain` and dumps extend them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from graphsplit.errors import Reason

if TYPE_CHECKING:
    from graphsplit.runtime.devices import Pool
    from graphsplit.runtime.tape import Tape


class Log:
    """Of one trial or recording."""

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


@dataclass(frozen=True)
class Recorded:
    is_full: bool
    size: int | None
    """The capture size, if the call has one."""
    copied: Sequence[Any]
    """The tensors among the inputs that are not bound."""
    pool: "Pool"
    seconds: float

    def __str__(self) -> str:
        kind = "a full graph" if self.is_full else "piecewise graphs"
        return f"{kind} for {f'{self.size} tokens' if self.size else self.inputs or 'new inputs'}"

    @property
    def inputs(self) -> str:
        shown = [f"{str(x.dtype).removeprefix('torch.')}{[*x.shape]}" for x in self.copied[:6]]
        return ", ".join(shown + ["..."] * (len(self.copied) > 6))


class Journal:
    """Of one runner."""

    def new_log(self) -> Log:
        return Log()

    def tried(self, log: Log) -> None:
        """A trial has ended."""

    def recorded(self, log: Log, tape: "Tape", call: Recorded) -> "Tape":
        """Returns the tape to replay."""
        return tape

    def failed(self, error: BaseException) -> None:
        """A trial or a recording has raised."""

    def fell_back(self, reason: Reason, headline: str, calls: int) -> None:
        """`calls` more have run uncaptured."""
