"""Run a function once, for real, and write down a tape that repeats it.

A value is either frozen or live. A frozen tensor has one address for good: it is in the pool, or
is a view of a bound input. A live value is looked up on every replay, and is copied into the
pool only if, and when, a graph reads it.
"""

import traceback
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import Tensor

from graphsplit.base.arguments import Arguments, Slot
from graphsplit.base.bodies import between_graphs
from graphsplit.base.nesting import leaves, map_leaves, tensors_in
from graphsplit.base.source import calling_line, source_of_stack
from graphsplit.base.targets import is_custom_op, sole_overload
from graphsplit.base.tensors import (
    clone_strided,
    copy_into,
    copy_padded,
    empty_strided_like,
    have_same_bits,
    storage_address,
    unowned_view,
)
from graphsplit.errors import CaptureError, Reason, summary_of
from graphsplit.guards.mutations import changed, changes_in, holds_tensors
from graphsplit.runtime import tape as entries
from graphsplit.runtime.devices import Device, Pool
from graphsplit.runtime.executor import Body
from graphsplit.runtime.loans import Loan
from graphsplit.runtime.log import Log
from graphsplit.runtime.recordings import Shape
from graphsplit.runtime.tape import Entry, InputCopy, Tape
from graphsplit.runtime.trial import REPLACED, Padded, Trial
from graphsplit.watching import hazards


@dataclass(eq=False)
class _Live:
    slot: int
    value: Any
    is_input: bool = False
    is_bound: bool = False
    copy: Tensor | None = None
    """Where graphs find it."""
    input_copy: InputCopy | None = None
    copied_after_call: int = 0
    made_from: Sequence[Any] = ()
    """For a view: what it was taken of."""
    only_result_of: tuple[Entry, Body, Loan] | None = None


class Recorder(Trial):
    records = skips_dispatcher = True

    def __init__(
        self,
        device: Device,
        log: Log,
        pool: Pool,
        shape: Shape,
        sizes: Collection[int],
        keepers: set[Any],
    ) -> None:
        """The inputs at `sizes` keep their value from call to call. For `keepers`, see `Loan`."""
        super().__init__(device, log, claims_capturing=True)
        self._pool, self._bound, self._sizes = pool, set(shape.bound), sizes
        self.state, self._keepers = shape.state, keepers
        self._before = shape.state.snapshot()
        self._outside = {id(value): index for index, value in enumerate(shape.state.values())}
        self.change: Reason | None = None
        """Set if the run has changed the `state`. Its results are right, but its tape is not."""
        self.has_stored_tensors = False
        self._next_loan: Loan | None = None
        self._last_arguments: Any = None
        self._loans: list[Loan] = []
        self._owners: dict[int, weakref.ref[torch.UntypedStorage]] = {}
        self._entries: list[Entry] = []
        self._input_count = self._slot_count = self._calls_made = 0
        self._free_slots: list[int] = []
        self._bound_storages: set[int] = set()
        self._frozen_storages: set[int] = set()
        self._placed_inputs: list[tuple[_Live, Tensor]] = []
        self._placed_results: list[Tensor] = []
        self._in_inference_mode = torch.is_inference_mode_enabled()
        self.was_aborted = False

    def __enter__(self) -> "Recorder":
        self._capture = self._pool.capture(self._keep)
        return super().__enter__()

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        """The errors that eager mode would raise too pass as they are."""
        try:
            super().__exit__(kind, error, trace)
        finally:
            del self._capture  # It refers back to this, and tapes must not wait for the collector.
        if isinstance(error, CaptureError) or not isinstance(error, Exception | None):
            return
        # The model or Dynamo may have caught the first report.
        if reasons := self.scope.found or (self.scope.errors if error is None else []):
            raise CaptureError(reasons[0]) from error
        if error is not None and self.was_aborted and self.device.is_capture_error(error):
            raise CaptureError(self.reason_for(error)) from error

    def reason_for(self, error: BaseException) -> Reason:
        where = source_of_stack(traceback.extract_tb(error.__traceback__)) or self._source
        cause = f"while being captured, it raised {summary_of(error)}"
        return Reason(cause, hazards.MAKE_SPLIT_OP, where)

    def conclude(self) -> None:
        if rows := changes_in(self._before):
            self.change = changed(rows[0].path, None)
            self.has_stored_tensors = holds_tensors(rows)
        elif any(ref() is None for ref in self.seen.outside.values()):
            self.scope.note(REPLACED)

    def outside(self, value: Any) -> Any:
        if (index := self._outside.get(id(value))) is None or (state := self.state) is None:
            return value
        return self._call("other", lambda: [state.values()[index]], (), {}, set())[0]

    def at_split_point(
        self, function: Callable[..., Any], source: str | None
    ) -> Callable[..., Any]:
        op = sole_overload(function)
        if isinstance(function, BuiltinFunctionType) or (op and not is_custom_op(op)):
            return function
        if isinstance(function, FunctionType):
            function = between_graphs.get(function, function)
        self._next_loan = Loan(function, source, self._keepers)
        return self._next_loan.call

    def inputs(self, inputs: Sequence[Any]) -> Sequence[Any]:
        super().inputs(inputs)
        self._input_count = self._slot_count = len(inputs)
        self._bound_storages = {storage_address(inputs[index]) for index in self._bound}
        return [
            value if index in self._sizes else _Live(index, value, True, index in self._bound)
            for index, value in enumerate(inputs)
        ]

    def values(self, nested: Any) -> Any:
        return map_leaves(lambda leaf: _value(_for_bodies(leaf)), nested)

    def piece(self, body: Body, args: Sequence[Any], source: str | None) -> Sequence[Any]:
        given = [self._for_graphs(arg) for arg in args]
        return super().piece(body, [*map(self._keep, given)], source)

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
        self.log.graph_ended()

    def abort(self) -> None:
        if self._open_graph is not None:
            self.was_aborted = True
            self._leave_graph()
            self._capture.abort()

    def place(self, value: Any, padded: Padded | None = None) -> Any:
        if not isinstance(value, _Live):
            return super().place(value)
        source = value.value
        if value.is_bound or not isinstance(source, Tensor):
            return source
        with self._pool.allocating():
            layout = padded or (source.shape, source.stride())
            buffer = torch.empty_strided(*layout, dtype=source.dtype, device=source.device)
        vars(buffer).update(vars(source))
        entry = entries.padding_entry if padded else entries.copy_entry
        if padded or not self._have_its_call_place(value, buffer):
            self._add(entry(self._keep(buffer), value.slot), "copy", _kind_of(value))
        if value.is_input:
            self._placed_inputs.append((value, buffer))
        else:
            # The next graph may read it on a side stream, of which the allocator knows nothing.
            self._placed_results.append(buffer)
        return super().place(copy_padded(buffer, source))

    def _have_its_call_place(self, value: _Live, buffer: Tensor) -> bool:
        """Returns whether the last entry, which makes the value, now also copies it there."""
        made_by = value.only_result_of
        if not made_by or made_by[0] is not self._entries[-1] or 0 in buffer.stride():
            return False
        _, body, loan = made_by
        self._entries[-1] = loan.checked(entries.placing_entry(body, loan, self._keep(buffer)))
        return True

    def eager(self, body: Body, args: Any, kwargs: Any) -> Sequence[Any]:
        loan, self._next_loan = self._next_loan, None
        results = self._call("call", body, args, kwargs, self._frozen_storages, loan)
        # The body may write to an input without declaring it, and leave the copy stale.
        self._calls_made += 1
        _forget_input_copies((args, kwargs))
        return results

    def derive(self, body: Body, args: Any, kwargs: Any) -> Sequence[Any]:
        given = [_for_bodies(leaf) for leaf in leaves((args, kwargs))]
        if all(leaf.is_bound for leaf in given if isinstance(leaf, _Live)):
            real_args, real_kwargs = self.values((args, kwargs))
            results = body(*real_args, **real_kwargs)
            # A reshape that was traced as a view must really be one, or it would go stale.
            bases = set(map(storage_address, tensors_in((real_args, real_kwargs))))
            if bases.issuperset(map(storage_address, tensors_in(results))):
                return results
        views = self._call("other", body, args, kwargs, set())
        for view in views:
            view.made_from = given
        return views

    def setup(self, body: Body, args: Any, kwargs: Any) -> Sequence[Any]:
        args, kwargs = self.values((args, kwargs))
        with self._pool.allocating():
            return body(*args, **kwargs)

    def finish(self, results: Sequence[Any], borrow_outputs: bool) -> tuple[Tape, list[Any]]:
        """Returns the tape, and this call's own outputs."""
        self._write_inputs_back()
        self._last_arguments = None
        for loan in self._loans:
            loan.count()
        results = [_for_bodies(result) for result in results]
        spare_slots = [None] * (self._slot_count - self._input_count)
        tape = Tape(self._entries, spare_slots, self._template(results), borrow_outputs)
        return tape, [
            result.value if isinstance(result, _Live) else tape.hand_over(frozen)
            for result, frozen in zip(results, tape.outputs, strict=True)
        ]

    def _write_inputs_back(self) -> None:
        """Placed inputs are in the hands of uncompiled code, which a raw kernel may be part of."""
        touched = self.seen.exposed.union(self.seen.writes)
        buffers, given = {}, [None] * self._input_count
        for live, buffer in self._placed_inputs:
            is_exact = buffer.shape == live.value.shape
            if storage_address(buffer) in touched or (
                is_exact and not have_same_bits(buffer, live.value)
            ):
                buffers[live.slot], given[live.slot] = self._keep(buffer), live.value
        if buffers:
            self._add(entry := entries.write_back_entry(buffers), "copy", "back")
            entry(given)

    def _add(self, entry: Entry, kind: str, name: str = "") -> None:
        self._entries.append(entry)
        self.log.taped(kind, name)

    def _call(
        self,
        kind: str,
        body: Body,
        args: Any,
        kwargs: Any,
        not_theirs: set[int],
        loan: Loan | None = None,
    ) -> list[_Live]:
        """With a `loan`, the body is the user's."""
        arguments = Arguments(*self._template((args, kwargs)))
        if loan is None:
            loan = Loan(body, None, set())
            loan.arguments = arguments
        else:
            loan.pooled = {*map(storage_address, arguments.tensors())} - self._owners.keys() - {0}
            loan.watch(arguments, self._owners)
            self._loans.append(loan)
        real_args, real_kwargs = self.values((args, kwargs))
        # A result may be a view of one of these, so the buffer for it must not take their memory.
        self._last_arguments = real_args, real_kwargs
        results = [
            self._new_live(
                clone_strided(result)
                if isinstance(result, Tensor) and storage_address(result) in not_theirs
                else result
            )
            for result in super().eager(body, real_args, real_kwargs)
        ]
        entry = entries.call_entry(body, loan, [result.slot for result in results], not_theirs)
        self._add(loan.checked(entry), kind)
        if len(results) == 1:
            results[0].only_result_of = self._entries[-1], body, loan
        return results

    def _new_live(self, value: Any) -> _Live:
        if not self._free_slots:
            self._free_slots.append(self._slot_count)
            self._slot_count += 1
        live = _Live(self._free_slots.pop(), value)
        # Reusing the slot is what frees its value during a replay.
        weakref.finalize(live, self._free_slots.append, live.slot)
        return live

    def _for_graphs(self, value: Any) -> Any:
        if not isinstance(value, _Live):
            return value
        if value.is_bound or not isinstance(value.value, Tensor):
            return value.value
        if value.copy is None:
            with self._pool.allocating():
                value.copy = empty_strided_like(value.value)
            if self._have_its_call_place(value, value.copy):
                return copy_into(value.copy, value.value)
            entry = entries.copy_entry(self._keep(value.copy), value.slot)
            if value.is_input:
                entry = value.input_copy = InputCopy(entry, value.slot)
        elif value.input_copy and value.copied_after_call != self._calls_made:
            entry = value.input_copy.refresh
        else:
            return value.copy
        copy_into(value.copy, value.value)
        value.copied_after_call = self._calls_made
        self._add(entry, "copy", _kind_of(value))
        return value.copy

    def _template(self, nested: Any) -> Any:
        def on_tape(leaf: Any) -> Any:
            leaf = _for_bodies(leaf)
            return Slot(leaf.slot) if isinstance(leaf, _Live) else self._keep(leaf)

        return map_leaves(on_tape, nested)

    def _keep(self, frozen: Any) -> Any:
        """A form of a frozen value that leaves the caller's and the pool's memory free to go."""
        if not isinstance(frozen, Tensor):
            return frozen
        address = storage_address(frozen)
        self._frozen_storages.add(address)
        # Views of an inference tensor are cheaper to take, and op bodies take many.
        view = unowned_view(frozen, inference=self._in_inference_mode and frozen.is_inference())
        if address not in self._bound_storages and address not in self.seen.outside:
            return self._pool.keep(view, frozen)
        self._owners.setdefault(address, weakref.ref(frozen.untyped_storage()))
        return view


def _for_bodies(value: Any) -> Any:
    """Bodies get the caller's own inputs. For the rest they get the copy that graphs write to."""
    if isinstance(value, _Live) and value.copy is not None and not value.is_input:
        return value.copy
    return value


def _kind_of(live: _Live) -> str:
    return "input" if live.is_input else "result"


def _value(value: Any) -> Any:
    return value.value if isinstance(value, _Live) else value


def _forget_input_copies(arguments: Any) -> None:
    """A raw kernel can write to what its op was given, and leave no trace for `InputCopy`."""
    for live in leaves(arguments):
        if isinstance(live, _Live):
            if live.is_input:
                live.copy = None
            _forget_input_copies(live.made_from)
