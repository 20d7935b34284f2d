"""Make a split point's call between two graphs, and hand its results on to the second."""

import inspect
import itertools
import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from numbers import Number
from typing import Any

import torch
from torch import Tensor

from graphsplit import _torch
from graphsplit.base.arguments import Arguments, Slot
from graphsplit.base.bodies import Bodies
from graphsplit.base.global_modes import Modes, users_modes
from graphsplit.base.nesting import is_container, map_leaves, outline, tensors_in
from graphsplit.base.source import calling_line
from graphsplit.base.targets import sole_overload
from graphsplit.base.tensors import is_dense, is_ordinary, storage_address, strides_like
from graphsplit.breakable.listing import Point
from graphsplit.breakable.padding_check import PaddingPlan, PlannedCall
from graphsplit.breakable.results import FIXED_RESULTS, Results
from graphsplit.declarations.context import metadata_fields
from graphsplit.errors import CaptureError, Reason
from graphsplit.guards.bytecode import catches_at
from graphsplit.guards.flatten import FlatInputs, items_of
from graphsplit.guards.guard_set import GuardSet
from graphsplit.guards.origins import Origin, origin_of
from graphsplit.guards.rebuild import builder
from graphsplit.padding.rows import Rows, on_real_rows
from graphsplit.runtime.executor import Body
from graphsplit.runtime.trial import Trial
from graphsplit.watching import hazards
from graphsplit.watching.sightings import WriteSpy

_UNUSUAL = "{} a sparse, nested, quantized or subclassed tensor"
_MAKE_DENSE = "use such tensors inside a split op only."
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
        self._callers_settings = _torch.precision_choices(), users_modes()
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
        self._check_surroundings(given, results)
        dense = [*filter(is_dense, given)]
        forms = [(tensor.shape, tensor.stride(), dict(vars(tensor))) for tensor in dense]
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
        function = executor.at_split_point(function, results.source)
        if executor.records:
            function = Modes.current().since(self._callers_modes).around(function)

        with self._noting_writes():
            new = self._run(function, args, kwargs, results, planned)
        first, results.first = results.first, None
        assert first is not None
        if not all(map(_has_form, dense, forms)):
            fix = "return a new tensor."
            executor.scope.note(results.reason("changes an argument's shape or attributes", fix))
        elif not all(map(is_dense, first.tensors)):
            executor.scope.note(results.reason(_UNUSUAL.format("returns"), _MAKE_DENSE))
        elif any(isinstance(guard.value, Number) for guard in first.guards):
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
        known = FlatInputs((metadata_fields(), self._executor.values([*self._live.values()])))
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

    def _check_surroundings(self, given: Sequence[Tensor], results: Results) -> None:
        """A replay calls the body with plain tensors, under its caller's modes and settings."""
        scope, (precisions, modes) = self._executor.scope, self._callers_settings
        if not all(map(is_dense, given)):
            scope.note(results.reason(_UNUSUAL.format("is given"), _MAKE_DENSE))
        if len(now := users_modes()) > len(modes):
            scope.note(hazards.under_mode(now[-1], results.source))
        if _torch.precision_choices() != precisions:
            problem = "runs while the model has changed a global setting, such as TF32"
            scope.note(results.reason(problem, "change it around the call, or inside the op."))
        if not self._executor.records and (line := _handling_line()):
            cause = "the model would catch an error of this op, which a replay could not."
            scope.note(Reason(cause, hazards.CATCH_IN_SPLIT_OP, line))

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
            is_input = id(leaf) in self._live
            return self._live[id(leaf)] if is_input else self._executor.outside(leaf)

        if planned is None or self._padding is None:
            if self._executor.records:
                args, kwargs = map_leaves(live, (args, kwargs))
            return self._executor.eager(body_for(0), args, kwargs)
        values: list[Any] = []
        positions, cuts = itertools.count(), planned.cuts or {}

        def slot(leaf: Any) -> Any:
            position = next(positions)
            value = live(leaf)
            if position not in cuts and value is leaf and not isinstance(leaf, Tensor):
                return leaf
            values.append(value)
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

    def _with_tensors(self, first: GuardSet, tensors: list[Tensor], results: Results) -> Any:
        result = first.guards[0].value
        try:
            positions = {id(tensor): index for index, tensor in enumerate(first.tensors)}
            build = builder(
                result, positions, bare={*map(id, filter(results.is_new, first.tensors))}
            )
        except ValueError as error:
            self._executor.scope.note(results.reason(f"returns {error}"))
            return result
        are_same = all(map(operator.is_, tensors, first.tensors))
        return result if are_same and not self._executor.records else build(tensors)


def _has_form(tensor: Tensor, form: tuple[Any, Any, dict[str, Any]]) -> bool:
    shape, strides, attributes = form
    now = dict(items_of(tensor, vars(tensor)))
    are_same = all(name in attributes and attributes[name] is now[name] for name in now)
    return are_same and (tensor.shape, tensor.stride()) == (shape, strides)


def _handling_line() -> str | None:
    """Returns the line of the model's that is under way in a `try` with an `except`, if any."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__") != "graphsplit.breakable.forward":
        code = frame.f_code
        if origin_of(code.co_filename) is Origin.USER and catches_at(code, frame.f_lasti):
            return f"{code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return None
