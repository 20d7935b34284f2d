"""Listen to a wrapper's calls: note the caches that they use, and say why if none ever replays."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from graphsplit.declarations.context import graphs_for_call
from graphsplit.declarations.options import Options
from graphsplit.errors import Reason
from graphsplit.events import (
    CallSkipped,
    CallStarted,
    Event,
    EventStream,
    FellBack,
    Noticed,
    RanWithoutGraphs,
    Recorded,
    Replayed,
    Warned,
    call_and_collect,
    warn,
)
from graphsplit.runtime.cache import RecordingCache

# The runner gives up on shapes that never repeat a little earlier, with a warning of its own.
_MANY_CALLS = 40

_SKIPPED = Reason(
    "Dynamo made no graph of the model. It skips code past its recompile limit, and a function "
    "with a graph break inside a loop.",
    'see where with `graphsplit.explain`, or use `mode="breakable"`.',
)
_NO_SECOND_CALL = Reason(
    "a shape is recorded on its second call, and none has come twice.",
    'use fewer distinct shapes, or set "capture_sizes".',
)


_CALL_EVENTS = frozenset({CallStarted, CallSkipped})


class CallMonitor:
    """A listener to the calls of one wrapper."""

    def __init__(self, options: Options, events: EventStream) -> None:
        self._options, self.events = options, events
        self._caches: set[weakref.ref[RecordingCache]] = set()  # A WeakSet is slower to add to.
        self._calls_without_replay = 0
        self._is_settled = False
        """Whether the wrapper has used its graphs, or its user has been told why not."""

    @property
    def caches(self) -> list[RecordingCache]:
        """The caches that the calls have used. Dynamo can share one among several wrappers."""
        return [cache for reference in [*self._caches] if (cache := reference()) is not None]

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Make one call of the wrapper, and look at the events that it emits."""
        events: list[Any] = []
        try:
            result = call_and_collect(events, function, args, kwargs)
            if _CALL_EVENTS.isdisjoint(map(type, events)):
                self.events.emit(skipped := CallSkipped(_SKIPPED))
                events.append(skipped)
            if not self._is_settled and graphs_for_call(self._options) != "none":
                self._warn_if_never_replayed(events)
            return result
        finally:
            for event in events:
                if type(event) is CallStarted and event.cache is not None:
                    self._caches.add(weakref.ref(event.cache))
            events.clear()

    def _warn_if_never_replayed(self, events: Sequence[Event]) -> None:
        self._calls_without_replay += 1
        self._is_settled = any(
            isinstance(x, Replayed | Recorded | Warned | Noticed) for x in events
        )
        if self._is_settled or self._calls_without_replay < _MANY_CALLS:
            return
        self._is_settled, reason = True, _NO_SECOND_CALL
        for event in events:
            if isinstance(event, FellBack | RanWithoutGraphs | CallSkipped):
                reason = event.reason
        warn(reason.message(f"no replay in {_MANY_CALLS} calls, nor in"))
