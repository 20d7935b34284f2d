"""A real run that notes what a capture would trip over. A recording is one that also captures."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import torch
from torch import Tensor

from graphsplit.base.nesting import tensors_in
from graphsplit.base.tensors import copy_padded, storage_address
from graphsplit.declarations.context import metadata_fields
from graphsplit.errors import Reason
from graphsplit.guards.guard_set import GuardSet
from graphsplit.guards.mutations import MutationCheck
from graphsplit.guards.outside_state import OutsideState
from graphsplit.guards.read_set import functions_behind
from graphsplit.guards.tracer import StateTracer
from graphsplit.runtime.devices import Device
from graphsplit.runtime.executor import Body, Executor
from graphsplit.runtime.log import Log
from graphsplit.runtime.recordings import Shape
from graphsplit.runtime.workspaces import Workspaces
from graphsplit.watching import hazards
from graphsplit.watching.sightings import Sightings

Padded = tuple[Sequence[int], Sequence[int]]
"""The sizes and strides of a tensor with its padding rows."""

REPLACED = Reason(
    "it replaces a tensor that is kept outside the model and its arguments, such as a global.",
    "update that tensor in place.",
)


class Trial(Executor):
    """A context manager. Between `begin` and `end`, all that runs is meant for one graph."""

    def __init__(self, device: Device, log: Log, *, claims_capturing: bool) -> None:
        self.device, self.log = device, log
        self.scope = hazards.Scope(self.records, claims_capturing)
        self.seen = Sightings()
        self._open_graph: ExitStack | None = None
        self._source: str | None = None
        self.tracer = None if self.records else StateTracer(hazards.current_scope)
        self.stores = (
            MutationCheck(self.tracer.captured, self.tracer.bodies) if self.tracer else None
        )
        self.workspaces = Workspaces()
        self.seen.on_use = self.workspaces.used
        self._body_source: list[str | None] = []
        """It has the line of the user's call that the next `eager` makes, if that makes one."""
        self._writes_judged = 0
        self.state: OutsideState | None = None
        """What captured code reads outside the call's inputs. A trial sets it as it concludes."""
        self.warmed: Shape | None = None
        """The runner sets this after a trial that a recording may follow."""
        self._tracing = ExitStack()

    def __enter__(self) -> Self:
        self._blocks = ExitStack()
        self._blocks.enter_context(_no_garbage_collection())
        self._blocks.enter_context(hazards.guarding())
        self._blocks.enter_context(_no_cached_casts())
        if self.tracer is not None:
            self.tracer.bodies.add_value(metadata_fields(), "metadata")
            self._tracing.enter_context(self.tracer.tracing())
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._tracing.close()
        self.abort()
        self._blocks.close()
        if error is None:
            self.conclude()

    def given(self, *states: GuardSet, function: Any = None) -> None:
        """Tell of state that is in the call's key, and of the function that is about to run."""
        if self.tracer is not None:
            for state in states:
                self.tracer.captured.add_inputs(state)
            for each in [*functions_behind(function)]:
                self.tracer.captured.discover(each)

    def conclude(self) -> None:
        """Judge what the model has done to Python's state. None of its code may run after this."""
        if self.state is not None or self.tracer is None or self.stores is None:
            return
        self._tracing.close()
        self.state = OutsideState() if self.tracer.has_failed else self.stores.finish()
        # A change goes first: such a call has other hazards too, which follow from it.
        found = [*self.stores.hazards, *self.tracer.hazards, *self.scope.errors, *self.scope.found]
        self.workspaces.written(self.seen.writes[self._writes_judged :])
        found += self.workspaces.hazards
        is_replaced = any(ref() is None for ref in self.seen.outside.values())
        self.scope.found[:] = found + [REPLACED] * is_replaced

    def outside(self, value: Any) -> Any:
        """Returns what stands for `value` in an `eager` call, if it is part of the `state`."""
        return value

    def at_split_point(
        self, function: Callable[..., Any], source: str | None
    ) -> Callable[..., Any]:
        if self.stores is not None and self.state is None:
            self.stores.at_split_point()
            self._body_source = [source]
        return function

    def eager(self, body: Body, args: Any, kwargs: Any) -> Sequence[Any]:
        sources, self._body_source = self._body_source, []
        self.workspaces.used(tensors_in((args, kwargs)))
        self.workspaces.written(self.seen.writes[self._writes_judged :])
        try:
            results = body(*args, **kwargs)
        except Exception as error:
            hazards.note_error(error, self.scope)
            raise
        self._writes_judged = len(self.seen.writes)
        if not sources or self.tracer is None:
            return results
        reachable = {*map(storage_address, self.tracer.bodies.tensors)}
        return self.workspaces.returned(results, (args, kwargs), sources[0], reachable)

    def writing(self, tensors: Sequence[Any]) -> None:
        self.workspaces.written(map(storage_address, tensors_in(tensors)))

    def inputs(self, inputs: Sequence[Any]) -> Sequence[Any]:
        self.seen.own.update(storage_address(x) for x in inputs if isinstance(x, Tensor))
        return inputs

    def begin(self, source: str | None = None) -> None:
        self._open_graph, self._source = ExitStack(), source
        self._open_graph.enter_context(hazards.inside(self.scope, source))
        self._open_graph.enter_context(self.device.reporting_syncs())

    def launched(self, function: Callable[..., Any], args: Any, kwargs: Any, result: Any) -> None:
        """Tell of a call that has made work for the open graph."""
        self.device.note_launch()
        self.log.launched(function, args, kwargs, result)

    def end(self) -> None:
        self._leave_graph()
        self.log.graph_ended()

    def abort(self) -> None:
        """Give up the open graph, if there is one."""
        self._leave_graph()

    def piece(self, body: Body, args: Sequence[Any], source: str | None) -> Sequence[Any]:
        self.workspaces.used(tensors_in(args))
        self.begin(source)
        results = body(*args)
        self.seen.own.update(map(storage_address, tensors_in((args, results))))
        self.launched(body, args, {}, results)
        self.end()
        return results

    def place(self, value: Any, padded: Padded | None = None) -> Any:
        """`value` as graphs will find it: at a fixed address, and with its padding rows.

        From here on, only what this returns stands for an op's result.
        """
        if padded is not None:
            buffer = torch.empty_strided(*padded, dtype=value.dtype, device=value.device)
            vars(buffer).update(vars(value))
            value = copy_padded(buffer, value)
        if isinstance(value, Tensor):
            self.seen.own.add(storage_address(value))
        return value

    def _leave_graph(self) -> None:
        if self._open_graph is not None:
            graph, self._open_graph = self._open_graph, None
            graph.close()


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Freeing an old CUDA graph would spoil a capture, and finalizers would pass for the model."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _no_cached_casts() -> Iterator[None]:
    """Autocast would share its casts of the weights between graphs and the code around them."""
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    torch.clear_autocast_cache()  # A block in the model can turn the cache on again.
    try:
        yield
    finally:
        torch.clear_autocast_cache()
        torch.set_autocast_cache_enabled(before)
