"""Errors and warnings. Each gives the user's line, the cause, then the fix."""

import difflib
import functools
import linecache
import logging
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

NOT_CAPTURING = "not capturing"
SPLIT_AROUND_IT = 'name the module class, method or function around it in the "split_ops" option.'


class GraphsplitError(Exception):
    """The base class of every error that graphsplit raises."""


class GraphsplitWarning(UserWarning):
    """Results are right, but something did not run the way it was asked to."""


@dataclass(frozen=True)
class Reason:
    """Why some code cannot be handled, and what its author can do."""

    cause: str
    fix: str
    source: str | None = None

    def message(self, headline: str) -> str:
        """Return the headline with the user's line, then the cause and the fix."""
        lines = [f"{headline} {self.source}" if self.source else f"{headline} this call"]
        if code := _code_at(self.source):
            lines.append(f"    {code}")
        return "\n".join([*lines, f"Cause: {self.cause}", f"Fix: {self.fix}"])


class CaptureError(GraphsplitError):
    """A capture failed part-way through a call."""

    def __init__(self, reason: Reason) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return (
            f"{self.reason.message('cannot capture')}\n"
            "The call stopped part-way and was not retried, so state may be partly updated."
        )


@functools.cache
def log_once(message: str) -> None:
    """Log trouble with a dump or the cache. A warning could be made to raise, and end a call."""
    logging.getLogger("graphsplit").warning("graphsplit: %s", message)


def mostly_uncaptured(cuts: Counter[Reason], captured: int) -> str | None:
    """Return a warning if automatic cuts hold more ops than the `captured` ones, or else None.

    `cuts` has the number of ops at each cut. The cause with the most is blamed, at its first line.
    """
    if cuts.total() <= captured:
        return None
    by_cause = Counter(reason.cause for reason in cuts.elements())
    reason = max(cuts, key=lambda reason: by_cause[reason.cause])
    share = f"{cuts.total()} of {counted(cuts.total() + captured, 'op')}"
    return reason.message(f"{NOT_CAPTURING} {share}, which run between graphs because of")


def or_split_around_it(fix: str) -> str:
    """Add to `fix` the remedy that needs no edit, since the code may be another package's."""
    return fix if '"split_ops"' in fix else f"{fix.removesuffix('.')}, or {SPLIT_AROUND_IT}"


def summary_of(error: BaseException) -> str:
    """Return the error's type and the first line of its message."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def raise_interrupt_behind(error: BaseException, earlier: BaseException | None = None) -> None:
    """Raise the interrupt that led to `error`, if there is one.

    After Ctrl-C has skipped one `__exit__`, the next may fail, and must not hide the interrupt.
    `earlier` is the exception that was being handled before the failing code began.
    """
    cause: BaseException | None = error
    while cause is not None and cause is not earlier:
        if not isinstance(cause, Exception | GeneratorExit):
            raise cause from None
        cause = cause.__context__


def suggest(wrong: object, valid: Iterable[str]) -> str:
    """Return a sentence that names the nearest valid name, or "" if none is near."""
    nearest = difflib.get_close_matches(str(wrong), list(valid), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def counted(number: int, noun: str, plural: str = "s") -> str:
    """Return the number with its noun, as in "1 piece" or "2 pieces"."""
    return f"{number} {noun}{'' if number == 1 else plural}"


def _code_at(source: str | None) -> str:
    if source is None:
        return ""
    path, _, line = source.rpartition(":")
    return linecache.getline(path, int(line)).strip()
