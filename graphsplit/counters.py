"""What this process has compiled, recorded and replayed."""

import threading
from dataclasses import dataclass, replace


@dataclass
class Stats:
    compiles: int = 0
    """Pieces that Inductor compiled."""
    cache_hits: int = 0
    """Pieces that reused the code of an equal piece."""
    recordings: int = 0
    """Tapes recorded."""
    replays: int = 0
    """Calls that replayed a tape."""
    fallbacks: int = 0
    """Calls that could not use graphs. The first call of a shape is not one."""


class _Progress(threading.local):
    """How a warm-up on this thread and the runners that it calls know of each other."""

    trials = 0
    warming_up = False
    calls = 0
    """Of code that could have graphs."""
    token_count: int | None = None


totals = Stats()
progress = _Progress()


def stats() -> Stats:
    """A snapshot of this process's counters."""
    return replace(totals)
