"""The contract for adapters, which run the models of one library through their own wrappers."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Protocol

import torch

from graphsplit.breakable.explain import explain_breakable
from graphsplit.debug.report import Report
from graphsplit.declarations import registry
from graphsplit.declarations.context import graphs_for_call
from graphsplit.declarations.options import Options
from graphsplit.errors import NOT_CAPTURING, Reason
from graphsplit.events import CallStarted, FellBack, RanWithoutGraphs, warn
from graphsplit.frontend.monitor import CallMonitor
from graphsplit.guards.flatten import FlatInputs
from graphsplit.padding.plan import Counts
from graphsplit.runtime.devices import has_graphs

_OWN_OPS = "graphsplit::"


class Adapter(Protocol):
    """What a wrapper asks of the adapter for its model."""

    @property
    def model(self) -> Any:
        """What the wrapper calls in place of the user's model."""

    @property
    def warm_up_sizes(self) -> Sequence[Counts]:
        """The arguments for each call of `warm_up_step`, with the largest first."""

    def takes(self, args: Any, kwargs: Any) -> bool:
        """Whether the adapter handles this call. If not, it runs as for any other model."""

    def takes_generate(self, kwargs: Any) -> bool:
        return False

    def warm_up_step(self, *counts: int) -> None: ...
    def explain(self, args: Any, kwargs: Any) -> Report: ...
    def drop_recordings(self) -> None: ...


class AdapterHost:
    """The services that the user's wrapper offers to its adapter."""

    def __init__(
        self, mode: str, given: Mapping[str, Any], parsed: Options, monitor: CallMonitor
    ) -> None:
        self.mode, self.options = mode, given
        self.capture_sizes = parsed.capture_sizes
        self.has_own_cuts = bool(parsed.split_ops or parsed.token_dims)
        """Whether the user has named split points or token dims, and so has placed the cuts."""
        self.count = monitor.call
        """A function that makes one call, and counts it as a call of the wrapper."""
        self._parsed, self._events = parsed, monitor.events
        self._chosen = Options(graphs=given.get("graphs", ""))
        self._warned: set[Reason] = set()

    def has_graphs(self, device: torch.device) -> bool:
        return has_graphs(device, self._parsed.simulate)

    def chosen_graphs(self) -> str | None:
        """Return the kind of graphs that the user has chosen, by the option or by `use_graphs`."""
        return graphs_for_call(self._chosen) or None

    def fall_back(self, reason: Reason, *, quietly: bool = False) -> None:
        """Note that this call runs uncaptured. Warn once of each reason, unless `quietly`."""
        is_as_asked = self.chosen_graphs() == "none"
        self._events.emit(CallStarted())
        self._events.emit(RanWithoutGraphs(reason) if is_as_asked else FellBack(reason))
        if not quietly and reason not in self._warned:
            self._warned.add(reason)
            warn(reason.message(NOT_CAPTURING))

    def marks(self) -> Hashable:
        """Return a value that changes when a split point is marked for every model."""
        return registry.version

    def users_split_points(self, model: Callable[..., Any], kwargs: Any) -> list[str]:
        """Return the names of the split points that a call meets.

        If the user has marked none, the call is not made.
        """
        if all(target.name.startswith(_OWN_OPS) for target in registry.targets.values()):
            return []
        accelerator = FlatInputs((model, kwargs)).accelerator
        unmatched = set(registry.unmatched)
        try:
            registry.unmatched.clear()  # They may be meant for another model.
            devices = [accelerator] if accelerator and accelerator.type == "cuda" else []
            with torch.no_grad(), torch.random.fork_rng(devices):
                report = explain_breakable(model, (), kwargs, Options(passes=()))
            return [point.op for point in report.split_points]
        except Exception:  # It needs more than these arguments, as the adapter will find too.
            return []
        finally:
            registry.unmatched |= unmatched
