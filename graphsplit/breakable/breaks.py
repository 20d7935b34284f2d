"""Make a split point's call between two graphs, and hand its results on to the second."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from graphsplit import _torch
from graphsplit.base.arguments import Arguments, Slot
from graphsplit.base.bodies import Bodies
from graphsplit.base.contents import Contents
from graphsplit.base.global_modes import Modes
from graphsplit.base.nesting import is_container, map_leaves, outline, tensors_in
from graphsplit.base.source import calling_line
from graphsplit.base.targets import sole_overload
from graphsplit.base.tensors import is_ordinary, storage_address, strides_like
from graphsplit.base.tracking import Tracked
from graphsplit.breakable.listing import Point
from graphsplit.breakable.padding_check import PaddingPlan, PlannedCall
from graphsplit.breakable.rebuilding import builder
from graphsplit.breakable.results import FIXED_RESULTS, Results
from graphsplit.declarations.context import metadata_fields
from graphsplit.errors import CaptureError, Reason
from graphsplit.padding.rows import Rows, on_real_rows
from graphsplit.runtime.executor import Body
from graphsplit.runtime.trial import Trial
from graphsplit.watching import hazards
from graphsplit.watching.sightings import WriteSpy

_data_dependent: dict[_torch.OpOverload, bool] = {}


@dataclass(frozen=True)
class Padding:
    plan: PaddingPlan
    size: int
    count: Any
    """The real count, as the executor hands it out."""


@dataclass(frozen=True)
class _Returned:
    """What a plain function has returned. Unlike an op, it may return what is not new."""

    results: Results
    storages: set[int]
    arguments: set[int]
    writes_before: int


class Breaks:
    def __init__(self, executor: Trial, live: dict[int, Any], padding: Padding | None) -> None:
        """`live` has, by id, the values that op bodies get anew on every call."""
        self._executor, self._live, self._padding = executor, live, padding
        self._callers_modes = Modes.current()
        self._returned: list[_Returned] = []
        self._bodies = Bodies()

    def call(
        self,
        name: str,
        function: Any,
        args: Any,
        kwargs: Any,
        planned: PlannedCall | None,
        *,
        is_plain: bool,
    ) -> Any:
        executor, seen = self._executor, self._executor.seen
        given = tensors_in((args, kwargs))
        storages = seen.note_used(given)
        results = Results(name, calling_line(), storages, planned.results if planned else None)
        executor.log.reached(Point(name, results.source))
        if is_plain:
            seen.exposed |= storages
            function = self._keeping_containers(function, args, kwargs, results)
        elif op := sole_overload(function):
            seen.note_op(op, args, kwargs)
            if op not in _data_dependent:
                _data_dependent[op] = _torch.fake_has_dynamic_size(op, args, kwargs)
            if _data_dependent[op]:
                executor.scope.note(Reason(hazards.DATA_DEPENDENT, FIXED_RESULTS, results.source))
        if executor.records or not torch.is_grad_enabled():
            function = self._bodies.of(function, args, kwargs)
        if executor.records:
            function = Modes.current().since(self._callers_modes).around(function)

        with self._noting_writes():
            new = self._run(function, args, kwargs, results, planned)
        first, results.first = results.first, None
        assert first is not None
        if any(type(entry.value) in (bool, int, float) for entry in first.entries):
            executor.scope.note(results.reason("returns a number, which a graph would freeze"))
        elif torch.is_grad_enabled() and any(tensor.grad_fn for tensor in first.tensors):
            executor.scope.note(hazards.GRADIENTS)
        placed = self._placed(first.tensors, new, results)
        if is_plain:
            made = {storage_address(t) for t in placed if results.is_new(t)}
            self._returned.append(_Returned(results, made, storages, len(seen.writes)))
        return self._with_tensors(first, placed, results)

    def finish(self) -> None:
        """Results are copied, which shows once the model writes to them or to their source."""
        if not self._returned:
            return
        writes = self._executor.seen.writes
        last_write = {address: index for index, address in enumerate(writes)}
        known = Contents((metadata_fields(), self._executor.values([*self._live.values()])))
        state = {storage_address(tensor) for tensor in known.tensors if is_ordinary(tensor)}
        for returned in self._returned:
            written = {
                address
                for address in returned.storages | returned.arguments
                if last_write.get(address, -1) >= returned.writes_before
            }
            if written:
                returned.results.forbid_arguments()
            if written & returned.storages & state:
                problem = "returns a buffer or other state, which is then written to"
                self._executor.scope.note(returned.results.reason(problem, "return a clone."))

    def _keeping_containers(
        self, function: Callable[..., Any], args: Any, kwargs: Any, results: Results
    ) -> Callable[..., Any]:
        """On a replay it gets copies of its lists and dicts, so a change to one would be lost."""
        if not any(map(is_container, (*args, *kwargs.values()))):
            return function
        reason = results.reason("changes a list or dict argument", "keep such state in metadata.")
        found = None if self._executor.records else self._executor.scope.found

        def checked(*args: Any, **kwargs: Any) -> Any:
            before = outline((args, kwargs))
            result = function(*args, **kwargs)
            if outline((args, kwargs)) != before:
                if found is None:
                    raise CaptureError(reason)
                found.append(reason)
            return result

        return checked

    def _noting_writes(self) -> AbstractContextManager[Any]:
        """A trial also sees the writes that a body does not declare."""
        return (
            nullcontext() if self._executor.records else WriteSpy(self._executor.seen).seeing_ops()
        )

    def _run(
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

    def _placed(self, tensors: list[Tensor], new: Sequence[Any], results: Results) -> list[Tensor]:
        """As the rest of the model gets them: at fixed addresses, and padded."""
        remaining = iter(new)
        return [
            self._place(tensor, next(remaining) if results.is_new(tensor) else None, rows)
            for tensor, rows in zip(tensors, results.rows or [None] * len(tensors), strict=True)
        ]

    def _place(self, tensor: Tensor, new: Any, rows: Rows | None) -> Tensor:
        shape = rows.shape(tensor.shape, self._padding.size) if rows and self._padding else None
        if new is None:
            return tensor if shape is None else tensor.as_strided(shape, tensor.stride())
        if tensor.device != self._executor.device.device and shape is None:
            self._executor.seen.own.add(storage_address(tensor))
            self._live[id(tensor)] = new  # Only op bodies can use it.
            return tensor
        return self._executor.place(new, (shape, strides_like(tensor, shape)) if shape else None)

    def _with_tensors(self, first: Tracked, tensors: list[Tensor], results: Results) -> Any:
        result = first.entries[0].value
        try:
            build = builder(result, {id(t): index for index, t in enumerate(first.tensors)})
        except ValueError as error:
            self._executor.scope.note(results.reason(f"returns {error}"))
            return result
        return build(tensors) if self._executor.records or self._padding else result
