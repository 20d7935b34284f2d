"""Describe the steps of split graphs, for a dump and for `explain`."""

import types
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, fx

from graphsplit import _torch
from graphsplit._torch.frames import in_own_frame, is_failure_on_fakes
from graphsplit.compiled import leaf_calls
from graphsplit.compiled.graph import CompiledGraph, ProgramCall
from graphsplit.compiled.partition.growth import may_grow
from graphsplit.compiled.partition.split import Partition, partition_graph
from graphsplit.compiled.program import EagerStep, Piece, Program
from graphsplit.compiled.short_steps import short_step_test
from graphsplit.compiled.token_marks import TokenMarks, refusal_for
from graphsplit.debug.render import graph_text
from graphsplit.debug.report import Report, Uncaptured, report_of
from graphsplit.declarations.options import AxisDims, Options
from graphsplit.declarations.unmatched import warn_unmatched
from graphsplit.errors import Reason
from graphsplit.events import Event, EventStream, PaddingDecided, StepInfo, StepsFound
from graphsplit.fusion.discovery import selected_passes
from graphsplit.fusion.rewrite import FusionNotes
from graphsplit.runtime.driver import decide_padding
from graphsplit.utils.nodes import calls
from graphsplit.utils.source import source_of_node

_NO_GRAPH = (
    "Dynamo traced no graph. It gives up on a function with a graph break inside a loop or a "
    "`with` block; `torch.compile(..., fullgraph=True)` names the line."
)


def steps_found(partition: Partition) -> StepsFound:
    """Return the event that describes a partition's steps."""
    obstacles = [partition.obstacle] if partition.obstacle else []
    if (program := partition.program) is None:
        return StepsFound(object(), [], FusionNotes(), torch.device("cpu"), obstacles)
    numbers, steps = program.code_numbers, []
    for step in program.steps:
        if isinstance(step, Piece):
            graph = step.module.graph
            piece = StepInfo(
                "piece",
                step.source,
                code_id=numbers[step.fingerprint],
                op_count=step.op_count,
                lines=[*dict.fromkeys(filter(None, map(source_of_node, calls(graph))))],
                text=graph_text(graph, renumbered=True),
                uncut=step.uncut,
            )
            steps.append(piece)
        elif isinstance(step, EagerStep):
            cuts = [StepInfo("uncaptured", why.source, name, why) for name, why in step.cuts]
            steps += cuts or [StepInfo("split", step.source, step.name)]
    return StepsFound(object(), steps, program.notes, program.device, obstacles)


@dataclass
class _Explanation:
    """What one call of `explain` shares with its backend."""

    events: EventStream
    marks: TokenMarks
    tried: list[bool] = field(default_factory=list)
    """Whether the sizes were symbolic, for each trace so far."""
    partitions: list[Partition] = field(default_factory=list)
    first_compiled: list[types.CodeType] = field(default_factory=list)
    """The code objects that had no compiled version before this call."""


class _RetraceError(Exception):
    """The model has not run yet, and another trace will describe it better."""


# Dynamo compares backends to find its cache entries, so the backend cannot be a closure.
_explanation: ContextVar[_Explanation] = ContextVar("explanation")


def explain_compiled(
    model: Callable[..., Any],
    args: Any,
    kwargs: Any,
    options: Mapping[str, Any] | None,
    token_dims: Sequence[tuple[Tensor, AxisDims]],
) -> Report:
    """Trace, fuse and split the model, but run each graph as Dynamo traced it."""
    leaf_calls.register_backend(_backend)
    found, marks = list[Event](), TokenMarks(lambda: token_dims)
    token = _explanation.set(explanation := _Explanation(EventStream(found.append), marks))
    try:
        with _torch.no_recompile_limit(), _torch.separate_symbols(), marks:
            marks.add()
            try:
                _trace_and_call(model, args, kwargs, options, explanation)
            except Exception as error:
                if found or not (token_dims and is_failure_on_fakes(error)):
                    raise
                marks.remove()  # As `wrap` does.
                marks.refusal, explanation.tried = refusal_for(error), []
                _trace_and_call(model, args, kwargs, options, explanation)
    finally:
        _explanation.reset(token)
        # After a graph break, the model's own frames were compiled. That must not count against
        # their recompile limit.
        for code in explanation.first_compiled:
            _torch.forget_compiled(code)
    programs = [partition.program for partition in explanation.partitions]
    if not programs:
        return Report([Uncaptured(_NO_GRAPH, None)], [], 0)
    matched = [target for program in programs if program for target in program.matched]
    uncalled = [] if None in programs else warn_unmatched(Options.parse(options), matched, [model])
    return report_of(found, uncalled)


def _trace_and_call(
    model: Callable[..., Any],
    args: Any,
    kwargs: Any,
    options: Mapping[str, Any] | None,
    explanation: _Explanation,
) -> None:
    # One call has static sizes. Only symbolic ones show where a growing cache is cut.
    for dynamic in (False, True, False):
        explanation.tried.append(dynamic)
        traced = torch.compile(
            in_own_frame(model), backend=_backend, options=dict(options or {}), dynamic=dynamic
        )
        try:
            traced(*args, **kwargs)
            return
        except Exception as error:
            is_premature = dynamic and not explanation.partitions and is_failure_on_fakes(error)
            if not (is_premature or isinstance(error, _RetraceError)):
                raise


def _padding_of(
    program: Program | None,
    options: Options,
    obstacle: Reason | None,
    inputs: Sequence[Any],
    *,
    follows_a_break: bool,
) -> PaddingDecided:
    if program is None:
        return PaddingDecided(None, reason=obstacle)
    graph = CompiledGraph(program, options, None, EventStream())
    call = ProgramCall(graph, (*inputs, *program.constants))
    # After a graph break the inputs are the model's own tensors, whose token dims nothing marks.
    is_static = follows_a_break and program.tokens is not None and program.tokens.plan is None
    pad = (lambda counts, bucket: bucket) if is_static else call.pad
    found = decide_padding(options, obstacle or call.obstacle, call.token_counts(), pad)
    return replace(found, needs_second_size=is_static and found.reason is None)


def _backend(
    graph: fx.GraphModule, example_inputs: Sequence[Any], options: object = None
) -> Callable[..., Any]:
    parsed = Options.parse(options)
    passes, unheard = selected_passes(parsed.passes), EventStream()
    partition = partition_graph(graph, parsed, passes, unheard, unheard)
    code, short = _torch.code_being_compiled(), partition.program and partition.program.short
    is_short = short_step_test(short, parsed) if short else lambda inputs: False
    found = [steps_found(partition), steps_found(replace(partition, program=short))]
    variants = [partition.program, short]
    for program in filter(None, variants):
        program.seal()
    if not _torch.compiled_version_count(code):
        _explanation.get().first_compiled.append(code)
    is_whole_call = _torch.enclosing_call()[1] and not _torch.ends_in_graph_break(graph)
    tried = _explanation.get().tried
    needs_another_trace = is_whole_call and (
        not (partition.program and partition.program.changing)
        if tried[-1]
        else len(tried) == 1 and may_grow(graph.graph)
    )

    def run(*inputs: Any) -> Any:
        explanation = _explanation.get()
        if needs_another_trace and not explanation.partitions:
            raise _RetraceError
        explanation.partitions.append(partition)
        variant, obstacle = is_short(inputs), partition.obstacle or explanation.marks.refusal
        explanation.events.emit(found[variant])
        is_later = len(explanation.partitions) > 1
        padding = _padding_of(variants[variant], parsed, obstacle, inputs, follows_a_break=is_later)
        explanation.events.emit(padding)
        return graph(*inputs)

    return run
