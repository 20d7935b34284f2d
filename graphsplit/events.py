"""The one stream of events that tells what graphsplit does.

`stats` counts the events, a dump writes them down, `explain` makes its report of them, and `wrap`,
`warm_up` and `assert_steady` listen to them. No listener changes a call's results.
"""

import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from types import CodeType
from typing import Any, Literal

import torch
from torch import fx

from graphsplit.errors import NOT_CAPTURING, GraphsplitWarning, Reason

Listener = Callable[["Event"], Any]


class Event:
    """The base class of all events."""

    __slots__ = ()


# Events of a call.


@dataclass(slots=True)
class CallStarted(Event):
    """A call has reached code that could have graphs. Each graph between graph breaks has one."""

    cache: Any = None
    """The `RecordingCache` that serves the call, if there is one."""
    token_count: int | None = None


@dataclass
class CallSkipped(Event):
    """A wrapper's call has ended without reaching such code, because Dynamo skipped the model."""

    reason: Reason


@dataclass(slots=True)
class Replayed(Event):
    """A call has replayed a tape."""

    tape: Any
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    again: Callable[[Sequence[Any]], Any]
    """Replays it on inputs that differ only in the tensors that it copies. It checks no guard.

    Unless it returns a list of outputs, nothing has run.
    """


@dataclass
class RanWithoutGraphs(Event):
    """The call's device has no graphs, or the user asked for none. This is not a fallback."""

    reason: Reason


@dataclass
class FellBack(Event):
    """A call could not use the graphs that were asked for."""

    reason: Reason
    headline: str = NOT_CAPTURING
    is_first: bool = True
    """Whether this is the call's first fallback. One from a full graph may precede it."""


@dataclass
class Noticed(Event):
    """Something stands in the way of graphs, of padding or of a full graph."""

    reason: Reason
    headline: str


class Warned(Event):
    """The user has been given a `GraphsplitWarning`."""


class WarmupStarted(Event):
    """A warm-up run begins."""


class CutsMoved(Event):
    """An uncompiled model has new automatic cuts, and its recordings have been dropped."""


@dataclass
class TapeEntryInfo:
    """The label of one tape entry, for a dump."""

    kind: str
    """One of "graph", "call", "copy" and "other"."""
    name: str
    steps: list[int]
    """The positions, in `StepsFound.steps`, of the steps that the entry runs."""


@dataclass
class Recorded(Event):
    """A call has been recorded as a tape."""

    tape: Any
    entries: Sequence[TapeEntryInfo]
    pool: Any
    is_full_graph: bool
    bucket: int | None
    inputs: str
    """The dtypes and shapes of the inputs that a replay copies."""
    seconds: float
    device: torch.device


@dataclass
class Failed(Event):
    """A compilation, a warm-up run or a recording has raised."""

    error: BaseException


# Events that describe a model's graph.


@dataclass(frozen=True)
class StepInfo:
    """One step of a model: a piece, a split point, or other code that runs between graphs."""

    kind: Literal["piece", "split", "uncaptured"]
    source: str | None
    op: str = ""
    reason: Reason | None = None
    """Why an "uncaptured" step is in no graph."""
    code_id: int = 0
    """Equal pieces of one graph have the same number. The fields below are for pieces too."""
    op_count: int = 0
    lines: Sequence[str] = ()
    text: str = ""
    uncut: Sequence[tuple[str, str | None]] = ()
    """The name and line of each split point that is compiled into the piece."""


@dataclass
class StepsFound(Event):
    """Compiled mode finds a graph's steps by splitting it, and breakable mode by running it."""

    graph: Hashable
    """A key that is equal for two events only if they describe the same graph."""
    steps: Sequence[StepInfo]
    notes: Any
    """What the passes fused, and their near misses."""
    device: torch.device
    obstacles: Sequence[Reason] = ()
    """Why none of the steps is captured."""
    listing: str = ""
    """Every call of an uncompiled model as text. It takes the place of Dynamo's graph."""


@dataclass(frozen=True)
class PaddingDecided(Event):
    """Whether a call is padded. `explain` reports this for each graph."""

    tokens: tuple[int, ...] | None
    """The token count along each padded dim, if it is known."""
    bucket: tuple[int, ...] | None = None
    """The capture size that the call is padded to, or None if it is not padded."""
    reason: Reason | None = None
    """Why it is not padded."""
    needs_second_size: bool = False
    """Whether padding begins only once Dynamo has seen another size, and made that dim symbolic."""


@dataclass
class PassRan(Event):
    """A fusion pass has run. `before` and `after` are the graph as text."""

    name: str
    scope: str | None
    """The name of the `fusible` function that the pass ran on, in breakable mode."""
    before: str
    after: str


# Events of a compilation.


@dataclass
class Recompiling(Event):
    """A frame is about to be compiled. `reasons` name the guards that failed, if any did."""

    reasons: list[str]


@dataclass
class Traced(Event):
    """Dynamo has passed a graph to the backend."""

    graph: fx.Graph


@dataclass
class GraphBroke(Event):
    """Dynamo has met a graph break in the frame."""

    reason: str
    source: str | None


@dataclass
class PieceCompiled(Event):
    """A distinct piece has its code, from Inductor or from the disk."""

    code_id: int
    source_code: str
    seconds: float
    was_cached: bool


@dataclass
class PiecesReused(Event):
    """Pieces have taken the code of an equal piece, or of a stored trace."""

    count: int


@dataclass
class BytecodeRewritten(Event):
    """Dynamo has made the bytecode that replaces the frame's own."""

    bytecode: CodeType


@dataclass
class Compiled(Event):
    """Dynamo has compiled a frame, or has tried to."""

    name: str
    reasons: Sequence[str] = ()
    """Why its earlier compilations did not serve, if any listener wanted to know."""


@dataclass
class CompilationEnded(Event):
    """A frame has been compiled, or loaded from the trace cache if `is_warm`."""

    seconds: float
    is_warm: bool
    missed: str | None
    """Why the trace cache had no entry."""
    not_stored: str | None
    """Why the trace cache did not take the result."""


@dataclass
class Stats:
    """The counters that `graphsplit.stats` returns."""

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


_totals = Stats()


def stats() -> Stats:
    """Return a snapshot of this process's counters."""
    return replace(_totals)


def _count(event: Any) -> None:
    kind = type(event)  # Every replay comes through here, and `match` is slower.
    if kind is CallStarted or kind is CallSkipped:
        _totals.calls += 1
    elif kind is Replayed:
        _totals.replays += 1
    elif kind is FellBack:
        _totals.fallbacks += event.is_first
    elif kind is Recorded:
        _totals.recordings += 1
    elif kind is PieceCompiled:
        _totals.compiles += not event.was_cached
        _totals.cache_hits += event.was_cached
    elif kind is PiecesReused:
        _totals.cache_hits += event.count


# A dict, because a thread can add a listener in one step while another emits.
_process_listeners: dict[object, Listener] = {}
_context_listeners: ContextVar[tuple[Listener, ...]] = ContextVar("listeners", default=())


class EventStream:
    """The source of the events of one model, or of one graph that Dynamo has traced."""

    def __init__(self, listener: Listener | None = None) -> None:
        """`listener` gets this stream's events only. It is a dump, or `explain`."""
        self._listener = listener
        self.is_detailed = listener is not None
        """Whether to emit the events that are costly to make, such as `StepsFound`."""

    def emit(self, event: Event) -> None:
        _count(event)
        for listener in _context_listeners.get():
            listener(event)
        if _process_listeners:
            for listener in [*_process_listeners.values()]:
                listener(event)
        if self._listener is not None:
            self._listener(event)


emit = EventStream().emit
"""Emit an event that belongs to no graph."""


def warn(message: str) -> None:
    emit(Warned())
    warnings.warn(message, GraphsplitWarning, stacklevel=2)


def call_and_collect(
    events: list[Event], function: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """Call `function`, and append to `events` what this thread emits meanwhile.

    Empty the list after reading it: a simulated graph keeps a copy of the context alive.
    """
    token = _context_listeners.set((*_context_listeners.get(), events.append))
    try:
        return function(*args, **kwargs)
    finally:
        _context_listeners.reset(token)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Give `listener` what any thread emits during the block."""
    _process_listeners[token := object()] = listener
    try:
        yield
    finally:
        del _process_listeners[token]


def is_listened_to() -> bool:
    """Whether a `listening` block is open."""
    return bool(_process_listeners)
