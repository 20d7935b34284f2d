"""End one graph and begin the next at each split point, while the model runs."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from graphsplit import _torch, hazards, registry
from graphsplit.arguments import Arguments, Slot
from graphsplit.bodies import direct_body
from graphsplit.breakable.points import SplitPoints, indexes_by_tensor
from graphsplit.breakable.results import FIXED_RESULTS, Results
from graphsplit.breakable.tracing import PaddingPlan, PlannedCall
from graphsplit.contents import Tracked
from graphsplit.diverting import can_divert
from graphsplit.errors import CaptureError, Reason
from graphsplit.modes import Modes
from graphsplit.padding.rows import Rows, on_real_rows
from graphsplit.padding.symbols import unvouched
from graphsplit.rebuilding import builder
from graphsplit.runtime.executor import Body
from graphsplit.runtime.trial import Trial
from graphsplit.source import calling_line
from graphsplit.targets import Target, sole_overload, written_by
from graphsplit.tensors import map_leaves, outline, storage_address, strides_like, tensors_in
from graphsplit.watching import Sightings, Watcher

DEPARTS = "it takes another path than it did on fake tensors, when it was checked for padding."
NO_PADDING = 'leave out "capture_sizes".'


@dataclass(frozen=True)
class Padding:
    plan: PaddingPlan
    size: int
    count: Any
    """The real count, as the executor hands it out."""


class Splitter(Watcher):
    def __init__(
        self,
        executor: Trial,
        points: SplitPoints,
        live: dict[int, Any],
        padding: Padding | None,
    ) -> None:
        """`live` has, by id, the values that op bodies get anew on every call."""
        super().__init__(executor.device.device, executor.seen, executor.launched)
        self._executor, self._points, self._live, self._padding = executor, points, live, padding
        self._is_full = executor.scope.metadata is not None
        self._state = {storage_address(t) for t in tensors_in(executor.values([*live.values()]))}
        self._callers_modes = Modes.current()
        self._planned = iter(padding.plan.calls if padding else ())
        self._in_body = False
        self.matched: set[Target] = set()
        self.left_out: list[Reason] = []
        """Why split points that could be captured are not in the full graph."""

    def run(self, model: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with self.watching() as diversions:
            self._points.divert_functions(diversions, self._on_split_point)
            with self.unseen():
                self._executor.begin()
            output = model(*args, **kwargs)
            with self.unseen():
                self._executor.end()
        if next(self._planned, None):
            raise CaptureError(Reason(DEPARTS, NO_PADDING))
        return output

    def on_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        if target := self._points.called_by(function):
            return self._on_split_point(target, function, args, kwargs)
        if self._padding and not self._depth and indexes_by_tensor(function, args):
            planned = self._next_planned(None)
            if planned and planned.cuts is not None:
                return self._break(None, function, args, kwargs, planned)
        return super().on_function(function, args, kwargs)

    def on_op(self, op: Any, args: Any, kwargs: Any) -> Any:
        if not self._depth and (target := self._points.run_by(op)):
            return self._on_split_point(target, op, args, kwargs)
        return super().on_op(op, args, kwargs)

    def _on_split_point(self, target: Target, function: Any, args: Any, kwargs: Any) -> Any:
        if self._in_body:
            return function(*args, **kwargs)
        self.matched.add(target)
        is_captured = self._is_full and registry.is_capturable(target)
        if self._depth:
            if not is_captured:
                hazards.report(hazards.nested_split_point(target.name))
            if can_divert(target.function):
                return function(*args, **kwargs)
            return super().on_function(function, args, kwargs)
        planned = self._next_planned(target)
        if is_captured and planned and not registry.is_padding_safe(target):
            self.left_out.append(unvouched(target.name, calling_line()))
        elif is_captured:
            with hazards.inside(self._executor.scope, None, hazards.KEEP_OUT_OF_FULL_GRAPHS):
                return self.as_one_launch(function, args, kwargs)
        return self._break(target, function, args, kwargs, planned)

    def _next_planned(self, target: Target | None) -> PlannedCall | None:
        planned = next(self._planned, None)
        if self._padding and (planned is None or planned.target != target):
            raise CaptureError(Reason(DEPARTS, NO_PADDING, calling_line()))
        return planned

    def _break(
        self,
        target: Target | None,
        function: Any,
        args: Any,
        kwargs: Any,
        planned: PlannedCall | None,
    ) -> Any:
        with self.unseen():
            self._executor.end()
            self._in_body = True
            try:
                return self._between_graphs(target, function, args, kwargs, planned)
            finally:
                self._in_body = False
                self._executor.begin()

    def _between_graphs(
        self,
        target: Target | None,
        function: Any,
        args: Any,
        kwargs: Any,
        planned: PlannedCall | None,
    ) -> Any:
        executor, source = self._executor, calling_line()
        name = target.name if target else "indexing"
        is_plain = target is not None and can_divert(target.function)
        given = tensors_in((args, kwargs))
        storages = set(map(storage_address, given))
        self._seen.note_used(given)
        if is_plain:
            self._seen.exposed |= storages
        elif op := sole_overload(function):
            self._seen.written.update(map(storage_address, written_by(op, args, kwargs)))
            if not executor.records and _has_data_dependent_results(op, args, kwargs):
                executor.scope.note(Reason(hazards.DATA_DEPENDENT, FIXED_RESULTS, source))
        if executor.records:
            function = direct_body(function, args, kwargs)
            function = Modes.current().since(self._callers_modes).around(function)

        results = Results(name, source, storages, planned.results if planned else None)
        before = outline((args, kwargs))
        with self._noting_writes(not executor.records and not sole_overload(function)):
            new = self._call(function, args, kwargs, results, planned)
        first, results.first = results.first, None
        assert first is not None
        if outline((args, kwargs)) != before:
            problem = "changes a list or dict argument"
        elif any(type(entry.value) in (bool, int, float) for entry in first.entries):
            problem = "returns a Python number, which a graph would freeze"
        elif is_plain and (self._state - storages) & set(map(storage_address, first.tensors)):
            problem = "returns a buffer or other state"
        else:
            problem = ""
        if problem:
            executor.scope.note(Reason(f"{name} {problem}.", FIXED_RESULTS, source))
        elif any(tensor.grad_fn for tensor in first.tensors) and torch.is_grad_enabled():
            executor.scope.note(hazards.GRADIENTS)
        return self._hand_on(first, new, results, name, source)

    def _call(
        self, function: Any, args: Any, kwargs: Any, results: Results, planned: PlannedCall | None
    ) -> Sequence[Any]:
        take = results.new_tensors

        def body_for(count: int) -> Body:
            return lambda *args, **kwargs: take(count, function(*args, **kwargs))

        def live(leaf: Any) -> Any:
            return self._live.get(id(leaf), leaf)

        if planned is None or self._padding is None:
            if self._executor.records:
                args, kwargs = map_leaves(live, (args, kwargs))
            return self._executor.eager(body_for(0), args, kwargs)
        values: list[Any] = []
        positions, cuts = itertools.count(), planned.cuts or {}

        def slot(leaf: Any) -> Any:
            position = next(positions)
            if position not in cuts and id(leaf) not in self._live and not isinstance(leaf, Tensor):
                return leaf
            values.append(live(leaf))
            return Slot(position)

        body = on_real_rows(body_for, Arguments(*map_leaves(slot, (args, kwargs))), cuts)
        return self._executor.eager(body, (self._padding.count, *values), {})

    def _hand_on(
        self, first: Tracked, new: Sequence[Any], results: Results, name: str, source: str | None
    ) -> Any:
        """The result as the rest of the model gets it: at fixed addresses, and padded."""
        remaining = iter(new)
        every_rows = results.rows or [None] * len(first.tensors)
        placed = [
            self._placed(tensor, next(remaining) if results.is_new(tensor) else None, rows)
            for tensor, rows in zip(first.tensors, every_rows, strict=True)
        ]
        result = first.entries[0].value
        try:
            build = builder(result, {id(t): index for index, t in enumerate(first.tensors)})
        except ValueError as error:
            self._executor.scope.note(Reason(f"{name} returns {error}.", FIXED_RESULTS, source))
            return result
        return build(placed) if self._executor.records or self._padding else result

    def _placed(self, tensor: Tensor, new: Any, rows: Rows | None) -> Tensor:
        shape = rows.shape(tensor.shape, self._padding.size) if rows and self._padding else None
        if new is None:
            return tensor if shape is None else tensor.as_strided(shape, tensor.stride())
        if tensor.device != self._device and shape is None:
            self._seen.own.add(storage_address(tensor))
            self._live[id(tensor)] = new  # Only op bodies can use it.
            return tensor
        return self._executor.place(new, shape and (shape, strides_like(tensor, shape)))

    @contextmanager
    def _noting_writes(self, is_needed: bool) -> Iterator[None]:
        """A function, unlike an op, does not declare them."""
        if not is_needed:
            yield
            return
        with Watcher(self._device, Sightings(written=self._seen.written), None).seeing_ops():
            yield


_data_dependent: dict[Any, bool] = {}


def _has_data_dependent_results(op: _torch.OpOverload, args: Any, kwargs: Any) -> bool:
    if op not in _data_dependent:
        _data_dependent[op] = _torch.fake_has_dynamic_size(op, args, kwargs)
    return _data_dependent[op]
