"""Run a call once, for real, and write a tape that repeats it.

Each value is static or per-call. A static tensor has one address for good: it is in the pool, or is
a view of a static input. A per-call value, such as another input or an op body's result, is looked
up on every replay. It is copied into the pool only if, and when, a graph reads it.
"""

import traceback
import weakref
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import Tensor

from graphsplit.analysis import hazards
from graphsplit.errors import CaptureError, Reason, summary_of
from graphsplit.events import EventStream, TapeEntryInfo
from graphsplit.guards.mutations import changed, changes_in, holds_tensors
from graphsplit.runtime import tape as entries
from graphsplit.runtime.cache import CacheEntry
from graphsplit.runtime.devices import Device, Pool
from graphsplit.runtime.executor import REPLACED, Body, CheckedRun, PaddedLayout
from graphsplit.runtime.kept_memory import RetentionCheck
from graphsplit.runtime.tape import InputCopy, Tape, TapeEntry
from graphsplit.utils.nesting import (
    ArgumentTemplate,
    Slot,
    leaves,
    map_distinct_leaves,
    map_leaves,
    tensors_in,
)
from graphsplit.utils.op_bodies import DirectBodies, unchecked_bodies
from graphsplit.utils.source import calling_line, source_of_stack
from graphsplit.utils.targets import is_custom_op, sole_overload
from graphsplit.utils.tensors import (
    clone_strided,
    copy_into,
    copy_padded,
    empty_strided_like,
    have_same_bits,
    storage_address,
    unowned_view,
)


@dataclass(eq=False)
class _PerCall:
    """The placeholder for a value that each replay looks up in a slot."""

    slot: int
    value: Any
    is_input: bool = False
    is_static: bool = False
    copy: Tensor | None = None
    """The buffer in the pool where graphs find it."""
    input_copy: InputCopy | None = None
    copied_after_call: int = 0
    """The number of eager calls that had been made when `copy` was last filled."""
    made_from: Sequence[Any] = ()
    """The values that it was taken from, if it is a view."""
    only_result_of: tuple[TapeEntry, Body, RetentionCheck] | None = None
    """The tape entry, body and check of the call that made it, if that has no other result."""


class _TapeLabels:
    """The labels that tell a dump which of the model's steps each tape entry runs."""

    def __init__(self) -> None:
        self.entries: list[TapeEntryInfo] = []
        self._pending: list[int] = []
        self._eager_name: str | None = None

    def reached(self, position: int, eager_name: str | None) -> None:
        if position not in self._pending[-1:]:
            self._pending.append(position)
        self._eager_name = eager_name

    def add(self, kind: str, name: str) -> None:
        steps: list[int] = []
        if kind == "graph":
            name, steps = "graph", self._pending
        elif kind == "call" and self._eager_name is not None:
            name, steps = self._eager_name, self._pending[-1:]
        elif kind != "copy":
            kind, name = "other", "views" if kind == "other" else "token count or outputs"
        if steps:
            self._pending, self._eager_name = [], None
        self.entries.append(TapeEntryInfo(kind, name, steps))


class Recorder(CheckedRun):
    """The executor that captures a call's graphs, and writes the tape that replays them."""

    records = True

    def __init__(
        self,
        device: Device,
        events: EventStream,
        pool: Pool,
        entry: CacheEntry,
        retaining_lines: set[str | None],
    ) -> None:
        """`retaining_lines` is shared by each `RetentionCheck` of the tape."""
        super().__init__(device, events, claims_capturing=True)
        self._pool, self._static = pool, set(entry.static)
        self.state, self._retaining_lines = entry.state, retaining_lines
        self.labels = _TapeLabels()
        self._bodies = DirectBodies()
        self._before = entry.state.snapshot()
        self._outside = {id(value): index for index, value in enumerate(entry.state.values())}
        self.state_change: Reason | None = None
        """How the run has changed `state`, if it has. Its results are right, but not its tape."""
        self.has_stored_tensors = False
        self._last_arguments: Any = None
        self._retention_checks: list[RetentionCheck] = []
        self._owners: dict[int, weakref.ref[torch.UntypedStorage]] = {}
        self._entries: list[TapeEntry] = []
        self._input_count = self._slot_count = self._calls_made = 0
        self._free_slots: list[int] = []
        self._static_input_storages: set[int] = set()
        self._static_storages: set[int] = set()
        self._placed_inputs: list[tuple[_PerCall, Tensor]] = []
        self._placed_results: list[Tensor] = []
        self._in_inference_mode = torch.is_inference_mode_enabled()
        self.was_aborted = False

    def __enter__(self) -> "Recorder":
        self._capture = self._pool.capture(self._for_tape)
        return super().__enter__()

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        """Raise CaptureError for a failed capture. Pass on any error that eager mode has too."""
        try:
            super().__exit__(kind, error, trace)
        finally:
            # Break the reference cycle, so that a dropped tape is freed without the collector.
            del self._capture
        if isinstance(error, CaptureError) or not isinstance(error, Exception | None):
            return
        # The model or Dynamo may have caught the first report.
        if reasons := self.scope.found or (self.scope.errors if error is None else []):
            raise CaptureError(reasons[0]) from error
        if error is not None and self.was_aborted and self.device.is_capture_error(error):
            raise CaptureError(self.reason_for(error)) from error

    def reason_for(self, error: BaseException) -> Reason:
        """Return the reason to report for an error that was raised during a capture."""
        where = source_of_stack(traceback.extract_tb(error.__traceback__)) or self._source
        cause = f"while being captured, it raised {summary_of(error)}"
        return Reason(cause, hazards.MAKE_SPLIT_OP, where)

    def conclude(self) -> None:
        if changes := changes_in(self._before):
            self.state_change = changed(changes[0].path, None)
            self.has_stored_tensors = holds_tensors(changes)
        elif any(ref() is None for ref in self.accesses.outside.values()):
            self.scope.note(REPLACED)

    @property
    def outside_ids(self) -> Container[int]:
        return self._outside

    def outside(self, value: Any) -> Any:
        if (index := self._outside.get(id(value))) is None or (state := self.state) is None:
            return value
        return self._call("other", lambda: [state.values()[index]], (), {}, set())[0]

    def reached(self, position: int, eager_name: str | None = None) -> None:
        self.labels.reached(position, eager_name)

    def skip_dispatcher(
        self, function: Callable[..., Any], args: Any, kwargs: Any
    ) -> Callable[..., Any]:
        if sole_overload(function) is None:
            return function
        return self._bodies.of(function, *self.values((args, kwargs)))

    def split_point(
        self,
        function: Callable[..., Any],
        body_around: Callable[[Callable[..., Any]], Body],
        args: Any,
        kwargs: Any,
        source: str | None,
    ) -> Sequence[Any]:
        op = sole_overload(function)
        if isinstance(function, BuiltinFunctionType) or (op and not is_custom_op(op)):
            return self.eager(body_around(function), args, kwargs)  # torch's ops keep no tensor.
        if isinstance(function, FunctionType):
            function = unchecked_bodies.get(function, function)
        retention = RetentionCheck(function, source, self._retaining_lines)
        return self.eager(body_around(retention.call), args, kwargs, retention)

    def inputs(self, inputs: Sequence[Any]) -> Sequence[Any]:
        super().inputs(inputs)
        self._input_count = self._slot_count = len(inputs)
        self._static_input_storages = {storage_address(inputs[index]) for index in self._static}
        return [_PerCall(i, value, True, i in self._static) for i, value in enumerate(inputs)]

    def values(self, nested: Any) -> Any:
        return map_leaves(lambda leaf: _value(_for_eager_calls(leaf)), nested)

    def piece(self, body: Body, args: Sequence[Any], source: str | None) -> Sequence[Any]:
        static_args = [self._for_graphs(arg) for arg in args]
        return super().piece(body, [*map(self._for_tape, static_args)], source)

    def begin(self, source: str | None = None) -> None:
        self._last_arguments = None
        self._capture.begin()
        super().begin(source)

    def launched(self, function: Callable[..., Any], args: Any, kwargs: Any, result: Any) -> None:
        self._capture.launched(function, args, kwargs, result)
        super().launched(function, args, kwargs, result)

    def end(self) -> None:
        self._leave_graph()
        try:
            replay = self._capture.end()
        except RuntimeError as error:
            cause = f"the graph that ends here could not be captured: {summary_of(error)}"
            where = self._source or calling_line()
            self.scope.note(Reason(cause, hazards.MAKE_SPLIT_OP, where))
        self._placed_results.clear()
        if replay is not None:
            self._add(entries.graph_entry(replay), "graph")

    def abort(self) -> None:
        if self._open_graph is not None:
            self.was_aborted = True
            self._leave_graph()
            self._capture.abort()

    def place(self, value: Any, padded: PaddedLayout | None = None) -> Any:
        if not isinstance(value, _PerCall):
            return super().place(value)
        source = value.value
        if value.is_static or not isinstance(source, Tensor):
            return source
        with self._pool.allocating():
            layout = padded or (source.shape, source.stride())
            buffer = torch.empty_strided(*layout, dtype=source.dtype, device=source.device)
        vars(buffer).update(vars(source))
        entry = entries.padding_entry if padded else entries.copy_entry
        if padded or not self._fuse_copy_into_call(value, buffer):
            self._add(entry(self._for_tape(buffer), value.slot), "copy", _label_of(value))
        if value.is_input:
            self._placed_inputs.append((value, buffer))
        else:
            # The next graph may read it on a side stream, of which the allocator knows nothing.
            self._placed_results.append(buffer)
        return super().place(copy_padded(buffer, source))

    def _fuse_copy_into_call(self, value: _PerCall, buffer: Tensor) -> bool:
        """Fuse the copy to `buffer` into the last entry, if that entry makes the value.

        Return whether the two were fused.
        """
        made_by = value.only_result_of
        if not made_by or made_by[0] is not self._entries[-1] or 0 in buffer.stride():
            return False
        _, body, retention = made_by
        self._entries[-1] = retention.checked(
            entries.call_and_copy_entry(body, retention, self._for_tape(buffer))
        )
        return True

    def eager(
        self, body: Body, args: Any, kwargs: Any, retention: RetentionCheck | None = None
    ) -> Sequence[Any]:
        results = self._call("call", body, args, kwargs, self._static_storages, retention)
        # The body may write to an input without declaring it, and leave the copy stale.
        self._calls_made += 1
        _forget_input_copies((args, kwargs))
        return results

    def derive(self, body: Body, args: Any, kwargs: Any) -> Sequence[Any]:
        operands = [_for_eager_calls(leaf) for leaf in leaves((args, kwargs))]
        if all(leaf.is_static for leaf in operands if isinstance(leaf, _PerCall)):
            real_args, real_kwargs = self.values((args, kwargs))
            results = body(*real_args, **real_kwargs)
            # A reshape that was traced as a view must really be one, or it would go stale.
            bases = set(map(storage_address, tensors_in((real_args, real_kwargs))))
            if bases.issuperset(map(storage_address, tensors_in(results))):
                return results
        views = self._call("other", body, args, kwargs, set())
        for view in views:
            view.made_from = operands
        return views

    def setup(self, body: Body, args: Any, kwargs: Any) -> Sequence[Any]:
        args, kwargs = self.values((args, kwargs))
        with self._pool.allocating():
            return body(*args, **kwargs)

    def finish(self, results: Sequence[Any], borrow_outputs: bool) -> tuple[Tape, list[Any]]:
        """Return the tape, and this call's own outputs."""
        self._write_inputs_back()
        self._last_arguments = None
        for retention in self._retention_checks:
            retention.set_baseline()
        results = [_for_eager_calls(result) for result in results]
        spare_slots = [None] * (self._slot_count - self._input_count)
        tape = Tape(self._entries, spare_slots, self._template(results), borrow_outputs)
        return tape, [
            result.value if isinstance(result, _PerCall) else tape.output_for_caller(static)
            for result, static in zip(results, tape.outputs, strict=True)
        ]

    def _write_inputs_back(self) -> None:
        """Copy back each input whose buffer uncompiled code, or a raw kernel, may have changed."""
        touched = self.accesses.escaped.union(self.accesses.writes)
        buffers, slots = {}, [None] * self._input_count
        for per_call, buffer in self._placed_inputs:
            is_exact = buffer.shape == per_call.value.shape
            if storage_address(buffer) in touched or (
                is_exact and not have_same_bits(buffer, per_call.value)
            ):
                buffers[per_call.slot], slots[per_call.slot] = (
                    self._for_tape(buffer),
                    per_call.value,
                )
        if buffers:
            self._add(entry := entries.write_back_entry(buffers), "copy", "input, back")
            entry(slots)

    def _add(self, entry: TapeEntry, kind: str, name: str = "") -> None:
        self._entries.append(entry)
        self.labels.add(kind, name)

    def _call(
        self,
        kind: str,
        body: Body,
        args: Any,
        kwargs: Any,
        must_copy: set[int],
        retention: RetentionCheck | None = None,
    ) -> list[_PerCall]:
        """Run `body` and put it on the tape. A result in one of the `must_copy` storages is cloned.

        `retention` is given if the body calls the user's code.
        """
        arguments = ArgumentTemplate(*self._template((args, kwargs)))
        if retention is None:
            retention = RetentionCheck(body, None, set())
            retention.arguments = arguments
        else:
            retention.pooled = (
                {*map(storage_address, arguments.tensors())} - self._owners.keys() - {0}
            )
            retention.track(arguments, self._owners)
            self._retention_checks.append(retention)
        real_args, real_kwargs = self.values((args, kwargs))
        # A result may be a view of one of these, so the buffer for it must not take their memory.
        self._last_arguments = real_args, real_kwargs
        results = [
            self._new_per_call(
                clone_strided(result)
                if isinstance(result, Tensor) and storage_address(result) in must_copy
                else result
            )
            for result in super().eager(body, real_args, real_kwargs)
        ]
        entry = entries.call_entry(body, retention, [result.slot for result in results], must_copy)
        self._add(retention.checked(entry), kind)
        if len(results) == 1:
            results[0].only_result_of = self._entries[-1], body, retention
        return results

    def _new_per_call(self, value: Any) -> _PerCall:
        if not self._free_slots:
            self._free_slots.append(self._slot_count)
            self._slot_count += 1
        per_call = _PerCall(self._free_slots.pop(), value)
        # Reusing the slot is what frees its value during a replay.
        weakref.finalize(per_call, self._free_slots.append, per_call.slot)
        return per_call

    def _for_graphs(self, value: Any) -> Any:
        """Return a value as a graph reads it. Copy a per-call tensor to the pool if need be."""
        if not isinstance(value, _PerCall):
            return value
        if value.is_static or not isinstance(value.value, Tensor):
            return value.value
        if value.copy is None:
            with self._pool.allocating():
                value.copy = empty_strided_like(value.value)
            if self._fuse_copy_into_call(value, value.copy):
                return copy_into(value.copy, value.value)
            entry = entries.copy_entry(self._for_tape(value.copy), value.slot)
            if value.is_input:
                entry = value.input_copy = InputCopy(entry, value.slot)
        elif value.input_copy and value.copied_after_call != self._calls_made:
            entry = value.input_copy.refresh
        else:
            return value.copy
        copy_into(value.copy, value.value)
        value.copied_after_call = self._calls_made
        self._add(entry, "copy", _label_of(value))
        return value.copy

    def _template(self, nested: Any) -> Any:
        """Return `nested` as the tape holds it, with a `Slot` for each per-call value."""

        def on_tape(leaf: Any) -> Any:
            leaf = _for_eager_calls(leaf)
            return Slot(leaf.slot) if isinstance(leaf, _PerCall) else self._for_tape(leaf)

        return map_distinct_leaves(on_tape, nested)

    def _for_tape(self, static: Any) -> Any:
        """Return a static value as the tape holds it: a view that keeps no memory allocated."""
        if not isinstance(static, Tensor):
            return static
        address = storage_address(static)
        self._static_storages.add(address)
        # Views of an inference tensor are cheaper to take, and op bodies take many.
        is_inference = self._in_inference_mode and static.is_inference() and not self.counts_writes
        view = unowned_view(static, inference=is_inference)
        if address not in self._static_input_storages and address not in self.accesses.outside:
            return self._pool.keep(view, static)
        self._owners.setdefault(address, weakref.ref(static.untyped_storage()))
        return view


def _for_eager_calls(value: Any) -> Any:
    """Return a value as an op body gets it.

    An input is the caller's own tensor. Any other value is the copy that graphs write to, if it has
    one.
    """
    if isinstance(value, _PerCall) and value.copy is not None and not value.is_input:
        return value.copy
    return value


def _label_of(per_call: _PerCall) -> str:
    return "input" if per_call.is_input else "result"


def _value(value: Any) -> Any:
    return value.value if isinstance(value, _PerCall) else value


def _forget_input_copies(arguments: Any) -> None:
    """Have the inputs among `arguments` copied again before the next graph reads them.

    A raw kernel can write to what its op was given, and leave no trace for `InputCopy`.
    """
    for per_call in leaves(arguments):
        if isinstance(per_call, _PerCall):
            if per_call.is_input:
                per_call.copy = None
            _forget_input_copies(per_call.made_from)
