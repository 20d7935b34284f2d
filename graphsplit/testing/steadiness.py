"""Tell whether calls did nothing but replay."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from graphsplit.errors import counted
from graphsplit.events import (
    CallStarted,
    Compiled,
    Event,
    FellBack,
    Recorded,
    Replayed,
    WarmupStarted,
    listening,
)
from graphsplit.testing.comparison import MismatchError, tallied

__tracebackhide__ = True


@dataclass
class Activity:
    """A listener that sums up what the calls in a block have done."""

    work: list[str] = field(default_factory=list)
    """A sentence for each compilation, warm-up run and recording."""
    replays: int = 0
    fallbacks: int = 0
    token_count: int | None = None
    """The token count of the last call that had one."""

    def __call__(self, event: Event) -> None:
        match event:
            case CallStarted(token_count=int(count)):
                self.token_count = count
            case Replayed():
                self.replays += 1
            case FellBack(is_first=True):
                self.fallbacks += 1
            case Compiled(name, reasons):
                why = ", because " + reasons[0].partition("\n")[0] if reasons else ""
                self.work.append(f"compiled {name}{why}")
            case WarmupStarted():
                self.work.append("made the first call of a new shape")
            case Recorded(bucket=bucket, inputs=inputs):
                kind = "a full graph" if event.is_full_graph else "piecewise graphs"
                size = counted(bucket, "token") if bucket else inputs or "new inputs"
                self.work.append(f"recorded {kind} for {size}")

    @property
    def preparations(self) -> list[str]:
        """The compilations, warm-up runs and recordings, with equal ones counted together."""
        return tallied(self.work)

    @property
    def departures(self) -> list[str]:
        """How the calls departed from a steady state, in which every call replays."""
        found = self.preparations
        if self.fallbacks:
            found.append(f"had {counted(self.fallbacks, 'fallback')} to uncaptured code")
        return found or ([] if self.replays else ["replayed nothing"])


@contextmanager
def tracking_activity() -> Iterator[Activity]:
    """Yield an `Activity` that listens to every thread during the block."""
    with listening(activity := Activity()):
        yield activity


@contextmanager
def assert_steady(*, replays: bool = True) -> Iterator[None]:
    """Check that the block compiles nothing, records nothing and meets no new shape.

    It must also replay, and have no fallback, unless `replays` is False.
    """
    with tracking_activity() as activity:
        yield
    if not (found := activity.departures if replays else activity.preparations):
        return
    if activity.preparations:
        fix = (
            "before the block, make each kind of call until it replays, as `graphsplit.warm_up` "
            "does. Keep shapes, Python arguments and the addresses of state the same from then on."
        )
    elif activity.fallbacks:
        fix = (
            'see the GraphsplitWarning for the cause, and keep within "capture_sizes". '
            "If calls may run uncaptured, pass `replays=False`."
        )
    else:
        fix = (
            'call a wrapped or compiled model in the block; on a CPU, with the "simulate" option. '
            "If calls may run uncaptured, pass `replays=False`."
        )
    lines = ["not in a steady state. The block:", *(f"  {each}" for each in found), f"Fix: {fix}"]
    raise MismatchError("\n".join(lines))
