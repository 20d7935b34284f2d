"""Count a wrapper's calls, and say why if many of them have passed without a replay."""

from collections.abc import Callable
from typing import Any

from graphsplit.base.counters import count_call, progress
from graphsplit.declarations.context import graphs_for_call
from graphsplit.declarations.options import Options
from graphsplit.errors import Reason, said, warn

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


class Tally:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._idle_calls = 0
        self._is_settled = False
        """The wrapper has used its graphs, or its user has been told why not."""

    def count(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        calls, graph_calls, warnings = progress.calls, progress.graph_calls, said.warnings
        progress.obstacle = _NO_SECOND_CALL
        result = function(*args, **kwargs)
        if progress.calls == calls:
            count_call()
            progress.calls, progress.obstacle = calls, _SKIPPED  # A warm-up must see the miss.
        if self._is_settled or graphs_for_call(self._options) == "none":
            return result
        self._idle_calls += 1
        self._is_settled = progress.graph_calls != graph_calls or said.warnings != warnings
        if self._idle_calls >= _MANY_CALLS and not self._is_settled:
            self._is_settled = True
            warn(progress.obstacle.message(f"no replay in {_MANY_CALLS} calls, nor in"))
        return result
