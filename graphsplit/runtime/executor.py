"""Executors: a mode runs its model in one way, and hands each part of the work to an executor.

`Executor` just does the work. A `CheckedRun` also looks for hazards to a capture, and is of two
kinds: a `WarmupRun` finds the state that the model reads, and a `recorder.Recorder` writes a tape.
"""

import gc
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import torch
from torch import Tensor

from graphsplit.analysis import hazards
from graphsplit.analysis.accesses import StorageAccesses
from graphsplit.analysis.call_paths import CallPath
from graphsplit.declarations.context import metadata_fields
from graphsplit.errors import Reason
from graphsplit.events import EventStream
from graphsplit.guards.flatten import Hidden
from graphsplit.guards.guard_set import GuardSet
from graphsplit.guards.mutations import MutationCheck
from graphsplit.guards.outside_state import OutsideState
from graphsplit.guards.read_set import functions_behind
from graphsplit.guards.tracer import StateTracer
from graphsplit.runtime.devices import Device
from graphsplit.runtime.kept_memory import WorkspaceCheck
from graphsplit.utils.nesting import tensors_in
from graphsplit.utils.targets import Target
from graphsplit.utils.tensors import copy_padded, storage_address

Body = Callable[..., Sequence[Any]]
"""A function that returns a flat sequence of results."""

PaddedLayout = tuple[Sequence[int], Sequence[int]]
"""The sizes and strides of a tensor with its padding rows."""

REPLACED = Reason(
    "it replaces a tensor that is kept outside the model and its arguments, such as a global.",
    "update that tensor in place.",
)


class Executor:
    """The plain executor, which runs all work at once and without graphs."""

    records = False
    """Whether results may be placeholders for per-call values, which `values` resolves."""

    def values(self, nested: Any) -> Any:
        """Return `nested` with the real value in place of each placeholder."""
        return nested

    def reached(self, position: int, eager_name: str | None = None) -> None:
        """Note that the work which follows belongs to the model's step at `position`."""

    def piece(self, body: Body, args: Sequence[Any], source: str | None) -> Sequence[Any]:
        """Run device work that a graph can hold."""
        return body(*args)

    def note_writes(self, tensors: Sequence[Any]) -> None:
        """Note that the next piece writes to `tensors`."""

    def skip_dispatcher(
        self, function: Callable[..., Any], args: Any, kwargs: Any
    ) -> Callable[..., Any]:
        """Return what to call for `function`. On a tape, a custom op is its Python body."""
        return function

    def split_point(
        self,
        function: Callable[..., Any],
        body_around: Callable[[Callable[..., Any]], Body],
        args: Any,
        kwargs: Any,
        source: str | None,
    ) -> Sequence[Any]:
        """Run `body_around(function)` as `eager` does, where `function` is the user's code."""
        return self.eager(body_around(function), args, kwargs)

    def eager(self, body: Body, args: Any, kwargs: Any) -> Sequence[Any]:
        """Run code that must run on every call, between graphs."""
        return body(*args, **kwargs)

    def derive(self, body: Body, args: Any, kwargs: Any) -> Sequence[Any]:
        """Take views, or do arithmetic on sizes: the same arguments give the same result."""
        return body(*args, **kwargs)

    def setup(self, body: Body, args: Any, kwargs: Any) -> Sequence[Any]:
        """Allocate, or query sizes. Such code reads no tensor's contents, so a replay skips it."""
        return body(*args, **kwargs)

    def place(self, value: Any, padded: PaddedLayout | None = None) -> Any:
        """Return `value` as graphs will find it: at a fixed address, and with its padding rows.

        The caller must use the result in place of `value` from here on.
        """
        if padded is None:
            return value
        buffer = torch.empty_strided(*padded, dtype=value.dtype, device=value.device)
        vars(buffer).update(vars(value))
        return copy_padded(buffer, value)


class CheckedRun(Executor, ABC):
    """A context manager around one real run of the model, which notes its hazards in `scope`.

    The work between `begin` and `end` belongs to one graph.
    """

    def __init__(self, device: Device, events: EventStream, *, claims_capturing: bool) -> None:
        self.device, self.events = device, events
        self.scope = hazards.CaptureScope(self.records, claims_capturing)
        self.accesses = StorageAccesses()
        self.state: OutsideState | None = None
        """What captured code reads outside the call's inputs. A warm-up run finds it."""
        self.split_points: set[Target] = set()
        """The split points that uncompiled code has called."""
        self.left_out: list[Reason] = []
        """Why split points that could be captured are not in the full graph."""
        self.counts_writes = False
        """Whether the tensors that a tape gives to bodies count writes in inference mode too."""
        self._open_graph: ExitStack | None = None
        self._source: str | None = None

    @property
    def is_full_graph(self) -> bool:
        return self.scope.is_full_graph

    def __enter__(self) -> Self:
        self._blocks = ExitStack()
        self._blocks.enter_context(_no_garbage_collection())
        self._blocks.enter_context(hazards.patching_torch())
        self._blocks.enter_context(_no_cached_casts())
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self.abort()
        self._blocks.close()
        if error is None:
            self.conclude()

    def add_keyed_state(self, *states: GuardSet, function: Any = None) -> None:
        """Note the state that the call's key already covers, and the function about to run."""

    @abstractmethod
    def conclude(self) -> None:
        """Check what the model has done to Python's state. None of its code may run after this."""

    @property
    @abstractmethod
    def outside_ids(self) -> Container[int]:
        """The ids of the objects in the `state`."""

    def outside(self, value: Any) -> Any:
        """Return what stands for `value` in an `eager` call, if it is part of the `state`."""
        return value

    def eager(self, body: Body, args: Any, kwargs: Any) -> Sequence[Any]:
        try:
            return body(*args, **kwargs)
        except Exception as error:
            hazards.note_error(error, self.scope)
            raise

    def inputs(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """Return the executor's values for the call's inputs."""
        self.accesses.own.update(storage_address(x) for x in inputs if isinstance(x, Tensor))
        return inputs

    def begin(self, source: str | None = None) -> None:
        """Open a graph. `source` is the line to blame for a hazard that has no other."""
        self._open_graph, self._source = ExitStack(), source
        self._open_graph.enter_context(hazards.inside(self.scope, source))
        self._open_graph.enter_context(self.device.reporting_syncs())

    def launched(self, function: Callable[..., Any], args: Any, kwargs: Any, result: Any) -> None:
        """Note a call that has launched work in the open graph."""
        self.device.note_launch()

    def end(self) -> None:
        """Close the open graph."""
        self._leave_graph()

    def abort(self) -> None:
        """Give up the open graph, if there is one."""
        self._leave_graph()

    def piece(self, body: Body, args: Sequence[Any], source: str | None) -> Sequence[Any]:
        self.begin(source)
        results = body(*args)
        self.accesses.own.update(map(storage_address, tensors_in((args, results))))
        self.launched(body, args, {}, results)
        self.end()
        return results

    def place(self, value: Any, padded: PaddedLayout | None = None) -> Any:
        value = super().place(value, padded)
        if isinstance(value, Tensor):
            self.accesses.own.add(storage_address(value))
        return value

    def leave_unplaced(self, value: Any) -> Tensor:
        """Return the real tensor for a result that no graph will read."""
        tensor: Tensor = self.values(value)
        self.accesses.own.add(storage_address(tensor))
        return tensor

    def _leave_graph(self) -> None:
        if self._open_graph is not None:
            graph, self._open_graph = self._open_graph, None
            graph.close()


class WarmupRun(CheckedRun):
    """The uncaptured run before a recording. It finds the Python state that the model uses."""

    def __init__(
        self, device: Device, events: EventStream, hidden: Hidden | None, *, claims_capturing: bool
    ) -> None:
        super().__init__(device, events, claims_capturing=claims_capturing)
        self.tracer = StateTracer(hazards.current_scope, hidden)
        self.stores = MutationCheck(self.tracer.captured, self.tracer.bodies)
        self.path = CallPath()
        """The torch calls of uncompiled code, where a padding plan will be compared with them."""
        self._workspaces = WorkspaceCheck()
        self.accesses.on_use = self._workspaces.used
        self._writes_checked = 0
        self._tracing = ExitStack()

    def __enter__(self) -> Self:
        super().__enter__()
        self.tracer.bodies.add_value(metadata_fields(), "metadata")
        self._tracing.enter_context(self.tracer.tracing())
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._tracing.close()
        super().__exit__(kind, error, trace)

    @property
    def outside_ids(self) -> Container[int]:
        return self.tracer.captured

    def leave_unplaced(self, value: Any) -> Tensor:
        self._workspaces.forget(value)
        return super().leave_unplaced(value)

    def add_keyed_state(self, *states: GuardSet, function: Any = None) -> None:
        for state in states:
            self.tracer.captured.add_inputs(state)
        for each in [*functions_behind(function)]:
            self.tracer.captured.discover(each)

    def conclude(self) -> None:
        if self.state is not None:
            return
        self._tracing.close()
        self.state = OutsideState() if self.tracer.has_failed else self.stores.finish()
        # Mutations are listed first, since a call's other hazards often follow from them.
        found = [*self.stores.hazards, *self.tracer.hazards, *self.scope.errors, *self.scope.found]
        self._workspaces.written(self.accesses.writes[self._writes_checked :])
        found += self._workspaces.hazards
        is_replaced = any(ref() is None for ref in self.accesses.outside.values())
        self.scope.found[:] = found + [REPLACED] * is_replaced

    def piece(self, body: Body, args: Sequence[Any], source: str | None) -> Sequence[Any]:
        self._workspaces.used(tensors_in(args))
        return super().piece(body, args, source)

    def note_writes(self, tensors: Sequence[Any]) -> None:
        self._workspaces.written(map(storage_address, tensors_in(tensors)))

    def split_point(
        self,
        function: Callable[..., Any],
        body_around: Callable[[Callable[..., Any]], Body],
        args: Any,
        kwargs: Any,
        source: str | None,
    ) -> Sequence[Any]:
        self.stores.at_split_point(source)
        results = self.eager(body_around(function), args, kwargs)
        reachable = {*map(storage_address, self.tracer.bodies.tensors)}
        return self._workspaces.returned(results, (args, kwargs), source, reachable)

    def eager(self, body: Body, args: Any, kwargs: Any) -> Sequence[Any]:
        self._workspaces.used(tensors_in((args, kwargs)))
        self._workspaces.written(self.accesses.writes[self._writes_checked :])
        results = super().eager(body, args, kwargs)
        self._writes_checked = len(self.accesses.writes)
        return results


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Turn the garbage collector off in this block.

    Freeing an old CUDA graph would invalidate a capture, and finalizers would be taken for the
    model's own code.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _no_cached_casts() -> Iterator[None]:
    """Turn off autocast's cache, which would share casts between graphs and the code around."""
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    torch.clear_autocast_cache()  # A block in the model can turn the cache on again.
    try:
        yield
    finally:
        torch.clear_autocast_cache()
        torch.set_autocast_cache_enabled(before)
