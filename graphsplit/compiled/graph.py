"""Compiled mode's side of a call: the function that Dynamo's bytecode calls in place of a graph.

Dynamo has already flattened the arguments and checked its guards, so a call's key is its sizes.
"""

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from types import CodeType
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from graphsplit import _torch
from graphsplit.analysis.hazards import GRADIENTS
from graphsplit.compiled.growing_sizes import GrowthWatch
from graphsplit.compiled.merge import merged_schedule
from graphsplit.compiled.partition.split import Partition
from graphsplit.compiled.program import Program, Schedule
from graphsplit.compiled.short_steps import short_step_test
from graphsplit.declarations.context import graphs_for_call
from graphsplit.declarations.options import Options
from graphsplit.declarations.unmatched import warn_unmatched, warn_unmatched_later
from graphsplit.errors import NOT_CAPTURING, Reason, mostly_uncaptured
from graphsplit.events import CallStarted, EventStream, FellBack, Noticed, warn
from graphsplit.fusion.rewrite import INPUTS_OVERLAP
from graphsplit.padding.plan import UNTIL_THEN, Counts, PaddedDims, Padding, PaddingPlan
from graphsplit.runtime.call import FlatCall
from graphsplit.runtime.devices import has_graphs
from graphsplit.runtime.driver import Driver
from graphsplit.runtime.executor import CheckedRun, Executor
from graphsplit.runtime.full_graph import joins_full_graph
from graphsplit.runtime.interrupts import surviving_interrupts
from graphsplit.runtime.output_specs import OutputSpec
from graphsplit.utils.global_modes import users_modes
from graphsplit.utils.tensors import overlaps_itself

_NOT_SPLITTING = "not splitting or compiling the graph of"
_INTERLEAVED = Reason(
    "an input is a slice of a wider tensor, whose strides leave no room for padding rows.",
    f"pass a contiguous tensor. {UNTIL_THEN}",
)


_MAX_PADDED_SIZES = 4096


class CompiledGraph:
    """A sealed program, with the driver that serves its calls."""

    def __init__(
        self, program: Program, options: Options, borrower: Hashable | None, events: EventStream
    ) -> None:
        self.program, self.borrows_outputs = program, borrower is not None
        self._driver = Driver(options, program.device, events, borrower)
        captured = [step for step in program.eager_steps if step.captures_as]
        self.modules = list({id(m()): m for step in captured for m in step.modules}.values())
        """The modules whose state a full graph may freeze."""
        self.frozen_integers = [i for i in program.integers if i not in program.changing]
        """The positions of the integer inputs that a full graph freezes."""
        self._merged: dict[bool, tuple[Schedule, list[Reason]]] = {}
        self._padded_integers: dict[tuple[Any, ...], dict[int, int] | Reason] = {}
        plan = (program.tokens and program.tokens.plan) or PaddingPlan()
        guarded = {symbol for guard, _ in plan.guards for symbol in guard.free_symbols}
        self._count_inputs = [
            i for i, x in program.integers.items() if x.free_symbols & {*plan.symbols}
        ]
        """The positions of the integer inputs that depend on the token count."""
        self._other_sizes = [
            index
            for index, size in program.integers.items()
            if index not in self._count_inputs
            and (index in program.sizes or size.free_symbols & guarded)
        ]

    def run(self, *inputs: Any) -> Any:
        """Return the graph's outputs for Dynamo's flat inputs."""
        program = self.program
        call = ProgramCall(self, inputs + program.constants)
        if program.needs_grad or not torch.is_grad_enabled():
            outputs = program.finish(call.inputs, self._driver.run(call))
        else:
            outputs = surviving_interrupts(self._run_without_grad, call)
        if program.grad_at_exit is not None:
            torch.set_grad_enabled(program.grad_at_exit)
        return outputs

    def _run_without_grad(self, call: "ProgramCall") -> Any:
        with torch.no_grad():
            return self.program.finish(call.inputs, self._driver.run(call))

    def merged(self, *, is_padded: bool) -> tuple[Schedule, list[Reason]]:
        """Return the schedule of a full graph, and why any split points are left out of it."""
        if is_padded not in self._merged:
            left_out, captured, shapeless = [], set(), set[int]()
            for step in self.program.eager_steps:
                joins: bool | Reason = False
                # A graph would read such a result from a buffer of one shape.
                if step.captures_as is not None and shapeless.isdisjoint(step.inputs):
                    joins = joins_full_graph(step.captures_as, step.source, is_padded=is_padded)
                if joins is True:
                    captured.add(step)
                    continue
                left_out += [joins] if isinstance(joins, Reason) else []
                results = zip(step.outputs, step.specs, strict=True)
                shapeless.update(slot for slot, spec in results if type(spec) is OutputSpec)
            self._merged[is_padded] = merged_schedule(self.program, captured.__contains__), left_out
        return self._merged[is_padded]

    def integers_at(self, bucket: Counts, inputs: Sequence[Any]) -> dict[int, int] | Reason:
        """Return the integer inputs that change with padding, or why the graph does not hold."""
        key = bucket, *[inputs[index] for index in self._other_sizes]
        if (found := self._padded_integers.get(key)) is not None:
            return found
        integers, tokens = self.program.integers, self.program.tokens
        assert tokens is not None
        assert tokens.plan is not None
        sizes = {symbol: sympy.Integer(inputs[i]) for i, symbol in integers.items()}
        sizes = {symbol: value for symbol, value in sizes.items() if symbol.is_Symbol}
        sizes |= tokens.plan.sizes_at(bucket)
        layouts = [layout.at(sizes) for layout in tokens.layouts.values()]
        found = tokens.plan.failed_guard(bucket, sizes)
        if found is None and any(overlaps_itself(x.shape, x.strides) for x in layouts):
            found = _INTERLEAVED
        if found is None:
            found = {i: int(integers[i].xreplace(sizes)) for i in self._count_inputs}
        if len(self._padded_integers) > _MAX_PADDED_SIZES:
            self._padded_integers.clear()
        self._padded_integers[key] = found
        return found


class ProgramCall(FlatCall):
    """One call of a compiled graph."""

    def __init__(self, graph: CompiledGraph, inputs: Sequence[Any]) -> None:
        self._graph, self._program, self.inputs = graph, graph.program, inputs
        self.parameters = graph.program.parameters
        if graph.program.needs_grad:
            self.obstacle = GRADIENTS

    def key(self, padding: Padding | None, is_full_graph: bool) -> Hashable:
        inputs = self.inputs if padding is None else padding.inputs
        sizes = map(inputs.__getitem__, self._static_integers(is_full_graph))
        return padding is None, torch.is_inference_mode_enabled(), *sizes

    def _static_integers(self, is_full_graph: bool) -> Iterable[int]:
        """Return the positions of the integer inputs that the graphs freeze.

        A full graph also freezes the integers that only op bodies read.
        """
        return self._graph.frozen_integers if is_full_graph else self._program.sizes

    def static_inputs(self) -> Sequence[int]:
        return self._program.static

    def mutated_inputs(self, padding: Padding | None) -> Sequence[int]:
        return self._program.mutated

    def modules(self) -> Sequence[Any]:
        return [module() for module in self._graph.modules]

    def token_counts(self) -> Counts | None:
        return self._program.token_counts(self.inputs)

    def pad(self, counts: Counts, bucket: Counts) -> Padding | Reason | None:
        tokens, inputs = self._program.tokens, list(self.inputs)
        if tokens is None or (plan := tokens.plan) is None:
            return None
        if plan.refusal is not None:
            return plan.refusal
        for count, dims in zip(counts, tokens.count_dims, strict=True):
            for index, dim in dims[1:]:
                if inputs[index].size(dim) != count:
                    return None
        if tokens.fixed_axes:  # The graph holds for one count of each.
            pairs = enumerate(zip(counts, bucket, strict=True))
            bucket = tuple([pair[axis not in tokens.fixed_axes] for axis, pair in pairs])
        integers = self._graph.integers_at(bucket, inputs)
        if isinstance(integers, Reason):
            return integers
        for index, value in integers.items():
            inputs[index] = value
        return Padding(plan, counts, bucket, inputs)

    def run(
        self, executor: CheckedRun, inputs: Sequence[Any], padding: Padding | None
    ) -> Sequence[Any]:
        program, inputs, schedule = self._program, list(inputs), None
        for index in self._static_integers(executor.is_full_graph):
            inputs[index] = executor.values(inputs[index])
        if executor.is_full_graph:
            schedule, left_out = self._graph.merged(is_padded=padding is not None)
            executor.left_out += left_out
        if padding is None or program.tokens is None:
            return program.run(executor, inputs, schedule)

        counts, sizes = inputs.pop(), program.symbol_values(inputs[i] for i in program.sizes)
        for index, symbolic in program.tokens.layouts.items():
            layout = symbolic.at(sizes)
            inputs[index] = executor.place(inputs[index], (layout.shape, layout.strides))
        results = program.run(executor, inputs, schedule, counts)
        for index, dims in enumerate(padding.plan.outputs):
            if dims is not None:
                unpad = functools.partial(_unpad_output, dims, self._graph.borrows_outputs)
                (results[index],) = executor.derive(unpad, (results[index], counts), {})
        return results

    def run_eagerly(self) -> Sequence[Any]:
        return self._program.run(Executor(), self.inputs)


def _unpad_output(
    dims: PaddedDims, borrows: bool, padded: Tensor, counts: Counts
) -> Sequence[Tensor]:
    return (dims.for_caller(padded, counts, borrows),)


def function_for_dynamo(
    partition: Partition,
    forward: Any,
    options: Options,
    code: CodeType,
    state: Mapping[str, Any],
    events: EventStream,
    short_events: EventStream,
    *,
    is_whole_frame: bool,
    watch: GrowthWatch | None,
) -> Callable[..., Any]:
    """Return what Dynamo calls for the graph. Call this while Dynamo awaits the frame.

    `forward` runs the graph as Dynamo traced it, for the calls that the program cannot serve.
    `state` has the model, or the modules that the frame names.
    """
    call, is_outermost = _torch.enclosing_call()
    is_whole_call = is_outermost and is_whole_frame
    # Dynamo could turn a warning during compilation into a failure, so the first call gives them.
    pending_warnings = _pending_warnings(partition, options)

    def unsplit(reason: Reason, headline: str, *inputs: Any) -> Any:
        events.emit(CallStarted())
        falls_back = graphs_for_call(options) != "none"
        events.emit(FellBack(reason, headline) if falls_back else Noticed(reason, headline))
        return forward(*inputs)

    function: Callable[..., Any]
    if (program := partition.program) is None:
        assert partition.obstacle is not None
        function = functools.partial(unsplit, partition.obstacle, _NOT_SPLITTING)
    else:
        model = [*state.values(), *([_torch.function_compiled_by(call)] if call else [])]
        if is_whole_call:
            warning = functools.partial(warn_unmatched, options, program.matched, model)
            pending_warnings.append(warning)
        elif call is not None:
            warn_unmatched_later(options, program.matched, model, call)
        # One graph of several may run again, or feed the next, before the caller's call ends.
        borrower = id(code) if options.borrow_outputs and is_whole_call else None
        unfused = functools.partial(unsplit, INPUTS_OVERLAP, NOT_CAPTURING)
        function = _with_overlap_check(CompiledGraph(program, options, borrower, events), unfused)
        if (short := program.short) is not None:
            graph = CompiledGraph(short, options, borrower, short_events)
            functions = function, _with_overlap_check(graph, unfused)
            is_short = short_step_test(short, options)
            function = lambda *inputs: functions[is_short(inputs)](*inputs)  # noqa: E731

    def called_by_dynamo(*inputs: Any) -> Any:
        while pending_warnings:
            pending_warnings.pop()()
        if watch is not None:
            watch.observe(inputs)
        if traced := [*filter(_is_traced, users_modes())]:
            with _torch.without_modes(traced.__contains__):
                return function(*inputs)
        return function(*inputs)

    return called_by_dynamo


def _is_traced(mode: Any) -> bool:
    """Whether the graph already has this mode's effects. Dynamo may leave it on the stack."""
    return isinstance(mode, TorchFunctionMode) and _torch.default_device_of(mode) is None


def _with_overlap_check(graph: CompiledGraph, unsplit: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that falls back to `unsplit` if inputs overlap, which fusions forbid."""
    program, compiled = graph.program, graph.run
    if not program.notes.disjoint_inputs:
        return compiled
    warn_once = functools.cache(lambda: warn(INPUTS_OVERLAP.message(NOT_CAPTURING)))

    def checked(*inputs: Any) -> Any:
        if program.notes.hold_for(inputs + program.constants):
            return compiled(*inputs)
        warn_once()
        return unsplit(*inputs)

    return checked


def _pending_warnings(partition: Partition, options: Options) -> list[Callable[[], Any]]:
    """Return a function for each warning that the graph's first call must give."""
    program, obstacle = partition.program, partition.obstacle
    if program is None:
        assert obstacle is not None
        return [functools.partial(warn, obstacle.message(_NOT_SPLITTING))]
    if obstacle or options.graphs == "none" or not has_graphs(program.device, options.simulate):
        return []
    cuts = (cut for step in program.eager_steps for cut in step.cuts)
    # Size queries and assertions launch nothing, so a piece does not count them either.
    causes = [reason for name, reason in cuts if not name.startswith(("sym_", "_assert"))]
    captured = sum(piece.op_count for piece in program.pieces)
    message = mostly_uncaptured(Counter(causes), captured)
    return [functools.partial(warn, message)] if message else []
