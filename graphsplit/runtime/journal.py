"""What a runner tells of its work. This journal ignores it, and a dump extends it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from graphsplit.errors import Reason
from graphsplit.runtime.devices import Pool
from graphsplit.runtime.log import Log
from graphsplit.runtime.tape import Tape


@dataclass(frozen=True)
class Recorded:
    is_full: bool
    size: int | None
    """The capture size, if the call has one."""
    copied: Sequence[Any]
    """The tensors among the inputs that are not bound."""
    pool: Pool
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

    def recorded(self, log: Log, tape: Tape, call: Recorded) -> Tape:
        """Returns the tape to replay."""
        return tape

    def failed(self, error: BaseException) -> None:
        """A trial or a recording has raised."""

    def fell_back(self, reason: Reason, headline: str, calls: int) -> None:
        """`calls` more have run uncaptured."""
