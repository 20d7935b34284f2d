"""What this process has compiled, recorded and replayed."""

import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from graphsplit.errors import Reason


@dataclass
class Stats:
    compiles: int = 0
    """Pieces that Inductor compiled."""
    cache_hits: int = 0
    """Pieces that reused the code of an equal piece, of the same graph or from the disk."""
    recordings: int = 0
    """Tapes recorded."""
    replays: int = 0
    """Calls that replayed a tape."""
    fallbacks: int = 0
    """Calls that could not use graphs. The first call of a shape is not one."""
    calls: int = 0
    """Every call, the first of a shape too. Each graph of a model with graph breaks counts."""


class _Progress(threading.local):
    """How a wrapper or a warm-up on this thread and the runners it calls know of each other."""

    trials = 0
    warming_up = False
    learnt: dict[Hashable, Any] | None = None
    """What the calls of a warm-up pass on to each other. It ends with the warm-up."""
    calls = 0
    """Of code that could have graphs."""
    graph_calls = 0
    """The calls that recorded or replayed."""
    obstacle: Reason | None = None
    """Why the last call that could not use graphs did not."""
    token_count: int | None = None


totals = Stats()
progress = _Progress()
_listeners: dict[object, list[str]] = {}


def stats() -> Stats:
    """A snapshot of this process's counters."""
    return replace(totals)


def count_call() -> None:
    progress.calls += 1
    totals.calls += 1


def announce(work: str) -> None:
    """Tell of a compilation, a trial or a recording. A model in its steady state has none."""
    for heard in list(_listeners.values()):
        heard.append(work)


def is_listened_to() -> bool:
    return bool(_listeners)


@contextmanager
def listening() -> Iterator[list[str]]:
    """Yields a list that gets what any thread announces during the block."""
    heard = _listeners[token := object()] = list[str]()
    try:
        yield heard
    finally:
        del _listeners[token]
