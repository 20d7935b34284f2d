"""Tell whether calls did nothing but replay."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from graphsplit.base.counters import listening, stats
from graphsplit.errors import counted
from graphsplit.testing.comparison import MismatchError, tallied

__tracebackhide__ = True


@dataclass
class Activity:
    work: list[str] = field(default_factory=list)
    """A sentence for each compilation, trial and recording."""
    replays: int = 0
    fallbacks: int = 0

    @property
    def preparations(self) -> list[str]:
        return tallied(self.work)

    @property
    def departures(self) -> list[str]:
        """From a steady state, in which every call replays."""
        found = self.preparations
        if self.fallbacks:
            found.append(f"had {counted(self.fallbacks, 'fallback')} to uncaptured code")
        return found or ([] if self.replays else ["replayed nothing"])


@contextmanager
def watching_activity() -> Iterator[Activity]:
    """What it yields is filled in when the block ends."""
    before = stats()
    with listening() as work:
        yield (activity := Activity(work))
    after = stats()
    activity.replays = after.replays - before.replays
    activity.fallbacks = after.fallbacks - before.fallbacks


@contextmanager
def assert_steady(*, replays: bool = True) -> Iterator[None]:
    """Check that the block compiles nothing, records nothing and meets no new shape.

    It must also replay, and have no fallback, unless `replays` is False.
    """
    with watching_activity() as activity:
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
