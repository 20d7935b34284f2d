"""Make a split point's call between two graphs, and hand its results on to the second."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import repeat
from numbers import Number
from typing import Any

import torch
from torch import Tensor

from graphsplit import _torch
from graphsplit.analysis import hazards
from graphsplit.analysis.accesses import WriteTracker
from graphsplit.breakable.call_sites import model_frames
from graphsplit.declarations.context import metadata_fields
from graphsplit.errors import CaptureError, Reason
from graphsplit.guards.bytecode import catches_at
from graphsplit.guards.flatten import FlatInputs, items_of
from graphsplit.guards.guard_set import GuardSet
from graphsplit.guards.origins import Origin, origin_of
from graphsplit.guards.rebuild import builder
from graphsplit.padding.plan import CallPadding, Counts, PaddedDims
from graphsplit.runtime.eager_call import EagerCall, EagerResult
from graphsplit.runtime.executor import CheckedRun
from graphsplit.runtime.output_specs import FIXED_RESULTS, AliasOutput, ObservedOutputs, OutputSpec
from graphsplit.utils.global_modes import Modes, users_modes
from graphsplit.utils.nesting import (
    is_container,
    map_leaves,
    outline,
    tensors_in,
)
from graphsplit.utils.op_bodies import DirectBodies
from graphsplit.utils.targets import sole_overload
from graphsplit.utils.tensors import is_dense, is_ordinary, storage_address

_NOT_DENSE = "{} a sparse, nested, quantized or subclassed tensor"
_MAKE_DENSE = "use such tensors inside a split op only."
_data_dependent: dict[_torch.OpOverload, bool] = {}
"""Whether each op's fake function gives a size that depends on a tensor's values."""


@dataclass(frozen=True)
class _PlainResult:
    """What a plain Python function has returned. Unlike an op, it may return existing tensors."""

    outputs: ObservedOutputs
    storages: set[int]
    """The storages of its results, as the model got them."""
    argument_storages: set[int]
    argument_count: int
    writes_before: int
    """The number of writes that the run had made when the function returned."""


class Breaks:
    """Makes the `EagerCall` at each break of one run, and checks that a replay could repeat it."""

    def __init__(
        self, executor: CheckedRun, per_call: dict[int, Any], count: Any, bucket: Counts
    ) -> None:
        """`per_call` has, by id, the executor's value for what op bodies get anew on every call.

        In a padded run, `count` is the executor's value for the real token count.
        """
        self._executor, self._per_call = executor, per_call
        self._count, self._bucket = count, bucket
        self._callers_modes = Modes.current()
        self._callers_settings = _torch.precision_choices(), users_modes()
        self._plain_results: list[_PlainResult] = []
        self._bodies = DirectBodies()

    def call(
        self,
        name: str,
        source: str | None,
        function: Any,
        args: Any,
        kwargs: Any,
        padding: CallPadding | None,
        *,
        is_plain: bool,
    ) -> Any:
        """Make the call, and return its result with the tensors at fixed addresses, and padded.

        `is_plain` says that the function is a plain Python function, and not an op.
        """
        executor, accesses = self._executor, self._executor.accesses
        given = tensors_in((args, kwargs))
        storages = accesses.note_used(given)
        dims = padding.outputs if padding else None
        outputs = ObservedOutputs(name, source, storages, dims, self._bucket)
        self._check_call_site(given, outputs)
        dense = [*filter(is_dense, given)]
        snapshots = [(tensor.shape, tensor.stride(), dict(vars(tensor))) for tensor in dense]
        if is_plain:
            accesses.escaped |= storages
            function = self._with_container_check(function, args, kwargs, outputs)
        elif op := sole_overload(function):
            accesses.note_op(op, args, kwargs)
            if op not in _data_dependent:
                _data_dependent[op] = _torch.fake_has_dynamic_size(op, args, kwargs)
            if _data_dependent[op]:
                executor.scope.note(Reason(hazards.DATA_DEPENDENT, FIXED_RESULTS, source))

        values, first = self._run(function, args, kwargs, outputs, padding)
        assert first is not None
        if not all(map(_matches_snapshot, dense, snapshots)):
            fix = "return a new tensor."
            executor.scope.note(outputs.reason("changes an argument's shape or attributes", fix))
        elif not all(map(is_dense, first.tensors)):
            executor.scope.note(outputs.reason(_NOT_DENSE.format("returns"), _MAKE_DENSE))
        elif any(isinstance(guard.value, Number) for guard in first.guards):
            executor.scope.note(outputs.reason("returns a number, which a graph would freeze"))
        elif torch.is_grad_enabled() and any(tensor.grad_fn for tensor in first.tensors):
            executor.scope.note(hazards.GRADIENTS)

        placed = [*map(self._place, first.tensors, values, outputs.specs, dims or repeat(None))]
        if is_plain:
            new = {storage_address(x) for x, y in zip(placed, values, strict=True) if y is not None}
            result = _PlainResult(outputs, new, storages, len(given), len(accesses.writes))
            self._plain_results.append(result)
        return self._with_tensors(first, values, placed, outputs)

    def finish(self) -> None:
        """Check the results of plain functions against the writes that followed them.

        A replay copies each result. That differs from eager mode once the model writes to the
        result, or to a tensor that it aliases.
        """
        if not self._plain_results:
            return
        writes = self._executor.accesses.writes
        last_write = {address: index for index, address in enumerate(writes)}
        known = FlatInputs((metadata_fields(), self._executor.values([*self._per_call.values()])))
        state = {storage_address(tensor) for tensor in known.tensors if is_ordinary(tensor)}
        for result in self._plain_results:
            written = {
                address
                for address in result.storages | result.argument_storages
                if last_write.get(address, -1) >= result.writes_before
            }
            if written:
                result.outputs.forbid_aliases(result.argument_count)
            if written & result.storages & state:
                problem = "returns a buffer or other state, which is then written to"
                self._executor.scope.note(result.outputs.reason(problem, "return a clone."))

    def _run(
        self,
        function: Any,
        args: Any,
        kwargs: Any,
        outputs: ObservedOutputs,
        padding: CallPadding | None,
    ) -> EagerResult:
        executor = self._executor
        if executor.records:
            modes = Modes.current().since(self._callers_modes)
            call = EagerCall(function, outputs, modes, True, padding)
            args, kwargs = map_leaves(self._value_of, (args, kwargs))
            return call.run(executor, args, kwargs, self._count)
        # Past the dispatcher, a warm-up run also sees the writes that a body does not declare.
        if not torch.is_grad_enabled():
            function = self._bodies.of(function, args, kwargs)
        call = EagerCall(function, outputs, Modes(), True, padding)
        with WriteTracker(executor.accesses).intercept_ops():
            return call.run(executor, args, kwargs, self._count)

    def _value_of(self, leaf: Any) -> Any:
        """Return the executor's value for one argument of a recorded call."""
        is_input = id(leaf) in self._per_call
        return self._per_call[id(leaf)] if is_input else self._executor.outside(leaf)

    def _check_call_site(self, given: Sequence[Tensor], outputs: ObservedOutputs) -> None:
        """Note a hazard if a replay could not make the call as the model makes it here.

        A replay calls the body with dense tensors, under its caller's modes and settings, and
        outside any `try` statement of the model's.
        """
        scope, (precisions, modes) = self._executor.scope, self._callers_settings
        if not all(map(is_dense, given)):
            scope.note(outputs.reason(_NOT_DENSE.format("is given"), _MAKE_DENSE))
        if len(current_modes := users_modes()) > len(modes):
            scope.note(hazards.under_mode(current_modes[-1], outputs.source))
        if _torch.precision_choices() != precisions:
            problem = "runs while the model has changed a global setting, such as TF32"
            scope.note(outputs.reason(problem, "change it around the call, or inside the op."))
        if not self._executor.records and (line := _line_inside_try()):
            cause = "the model would catch an error of this op, which a replay could not."
            scope.note(Reason(cause, hazards.CATCH_IN_SPLIT_OP, line))

    def _with_container_check(
        self, function: Callable[..., Any], args: Any, kwargs: Any, outputs: ObservedOutputs
    ) -> Callable[..., Any]:
        """Wrap `function` to check that it does not change a list or dict argument.

        On a replay it gets copies of them, so the change would be lost.
        """
        if not any(map(is_container, (*args, *kwargs.values()))):
            return function
        reason = outputs.reason("changes a list or dict argument", "keep such state in metadata.")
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

    def _place(self, tensor: Tensor, value: Any, spec: OutputSpec, dims: PaddedDims | None) -> Any:
        """Return what the model gets for one `tensor` of the result."""
        if isinstance(spec, AliasOutput):
            return (
                tensor.as_strided(spec.view.shape, tensor.stride())
                if dims and spec.view
                else tensor
            )
        if dims is not None:  # The eager call has placed it, to add its padding rows.
            return value
        if tensor.device != self._executor.device.device:
            self._executor.accesses.own.add(storage_address(tensor))
            self._per_call[id(tensor)] = value  # Only op bodies can use it.
            return tensor
        return self._executor.place(value)

    def _with_tensors(
        self, first: GuardSet, values: list[Any], tensors: list[Tensor], outputs: ObservedOutputs
    ) -> Any:
        """Return the `first` result, rebuilt around the placed `tensors`."""
        result = first.guards[0].value
        try:
            positions = {id(tensor): index for index, tensor in enumerate(first.tensors)}
            new = {id(x) for x, y in zip(first.tensors, values, strict=True) if y is not None}
            build = builder(result, positions, bare=new)
        except ValueError as error:
            self._executor.scope.note(outputs.reason(f"returns {error}"))
            return result
        are_same = all(map(operator.is_, tensors, first.tensors))
        return result if are_same and not self._executor.records else build(tensors)


def _matches_snapshot(tensor: Tensor, snapshot: tuple[Any, Any, dict[str, Any]]) -> bool:
    """Whether `tensor` still has this shape and these strides, and no new or changed attribute."""
    shape, strides, attributes = snapshot
    now = dict(items_of(tensor, vars(tensor)))
    are_same = all(name in attributes and attributes[name] is now[name] for name in now)
    return are_same and (tensor.shape, tensor.stride()) == (shape, strides)


def _line_inside_try() -> str | None:
    """Return the model's line that is running inside a `try` with an `except`, if there is one."""
    for frame in model_frames():
        code = frame.f_code
        if origin_of(code.co_filename) is Origin.USER and catches_at(code, frame.f_lasti):
            return f"{code.co_filename}:{frame.f_lineno}"
    return None
