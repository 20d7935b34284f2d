"""The Dynamo entry: `torch.compile(model, backend="graphsplit")` calls `compile_graph`.

Before Dynamo traces a frame for it, `_compile_frame` looks for the result in the cache.
"""

import functools
import time
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NoReturn

from torch import fx

from graphsplit import _torch
from graphsplit._torch.frames import Frame, intercept_frames, is_failure_on_fakes
from graphsplit.compiled import leaf_calls, token_marks
from graphsplit.compiled.assumptions import Assumptions, OpBodies, bodies_in, bodies_of
from graphsplit.compiled.codegen import CompiledPiece, compile_pieces
from graphsplit.compiled.describe import steps_found
from graphsplit.compiled.graph import function_for_dynamo
from graphsplit.compiled.growing_sizes import HAS_GROWN, GrowthWatch, forget_growth
from graphsplit.compiled.hashing import NotStorableError
from graphsplit.compiled.partition.split import partition_graph, partition_of
from graphsplit.compiled.piece_cache import PieceCache, store_for
from graphsplit.compiled.program import Program
from graphsplit.compiled.trace_cache.frames import BackendResult, TraceCache
from graphsplit.compiled.trace_cache.portable_guards import custom_op_calls
from graphsplit.debug.dump import Dump
from graphsplit.debug.dump_file import never_raising
from graphsplit.declarations import registry
from graphsplit.declarations.options import Options
from graphsplit.errors import GraphsplitError, Reason, summary_of
from graphsplit.events import (
    BytecodeRewritten,
    CompilationEnded,
    Compiled,
    EventStream,
    Failed,
    GraphBroke,
    Noticed,
    PiecesReused,
    Recompiling,
    Traced,
    is_listened_to,
    warn,
)
from graphsplit.fusion.discovery import Passes, selected_passes
from graphsplit.guards.guard_set import modules_in, state_of
from graphsplit.runtime.cache import RecordingCache
from graphsplit.runtime.devices import has_graphs
from graphsplit.runtime.interrupts import restoring_after_interrupts
from graphsplit.utils.nodes import copy_graph
from graphsplit.utils.source import name_and_line, source_of_stack

_NOT_COMPILING = "not compiling or capturing"


# The reasons that were warned of. Dynamo goes on to the frames that a refused frame calls, and
# they are refused for the same reason.
_refusals: set[Reason] = set()


class _Compilation:
    """What the backend call shares with the compilation of the frame around it.

    Dynamo stands between the two and passes nothing on, so they meet through a context variable.
    """

    def __init__(self, frame: Frame | None, subject: Any, options: Options) -> None:
        self.frame = frame
        self.state = _state_of(frame, subject)
        new_dump = functools.partial(Dump, subject, "compiled", options, self.state)
        self.dump = new_dump() if options.dump_dir else None
        self.short_dump = self.dump and new_dump(", short steps")
        self.events, self.short_events = EventStream(self.dump), EventStream(self.short_dump)
        """The program for short steps is a graph of its own in a dump."""
        self.result: BackendResult | str = "Dynamo made no graph of it"
        """What the trace cache can store, or why there is nothing."""
        self.cache: TraceCache | str = "the cache is off"
        """The frame's trace cache, or why it has none."""
        self.bodies = OpBodies()
        self.program: Program | None = None
        self.assumptions: Assumptions | None = None
        self.watch: GrowthWatch | None = None

    def use(self, program: Program | None, options: Options) -> None:
        """Note the frame's program, and watch the sizes that it may have to be cut at."""
        self.program = program
        if self.frame is None or program is None or options.graphs == "none":
            return
        if program.suspects and has_graphs(program.device, options.simulate):
            self.watch = GrowthWatch(self.frame.code, program.suspects, program.sizes)


def _state_of(frame: Frame | None, subject: Any) -> dict[str, Any]:
    """Return the model that a frame calls, or else the modules that it names, by name."""
    if frame is None:
        return {}
    if subject is not frame.code:
        return state_of(subject) | {"model": subject}
    named = {name: frame.globals.get(name) for name in frame.code.co_names} | frame.locals
    return {name: value for name, value in named.items() if modules_in(value)}


_current: ContextVar[_Compilation | None] = ContextVar("compilation", default=None)


def compile_graph(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: object = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Split and compile one graph of Dynamo's, and return the function that runs it."""
    code, compilation = _torch.code_being_compiled(), _current.get()
    try:
        if mode is not None:
            raise GraphsplitError(
                f"mode={mode!r} belongs to the inductor backend. Leave it out: graphsplit uses "
                "CUDA graphs by default."
            )
        parsed = Options.parse(options)
        if compilation and compilation.frame and compilation.frame.code is code:
            compilation.frame.note_backend_call()
        else:  # A backend of the user's has called this one.
            compilation = _Compilation(None, code, parsed)
            compilation.events.emit(Compiled(name_and_line(code)[0]))
        events = compilation.events
        events.emit(Traced(graph.graph))
        compilation.bodies = bodies_in(graph.graph)
        passes = selected_passes(parsed.passes)
        partition = partition_graph(graph, parsed, passes, events, compilation.short_events)
    except GraphsplitError as error:
        if compilation is not None:
            compilation.events.emit(Failed(error))
        # Raised from here, Dynamo would wrap it in an error of its own, or suppress it.
        return functools.partial(_raise, str(error))
    streams = events, compilation.short_events
    variants = partition.program.variants if partition.program and events.is_detailed else []
    for program, stream in zip(variants, streams, strict=False):
        if found := never_raising(steps_found)(replace(partition, program=program)):
            stream.emit(found)
    compilation.use(partition.program, parsed)
    compilation.result = _generate_code(graph, partition.program, parsed, passes, streams)
    is_whole_frame = not _torch.ends_in_graph_break(graph)
    return function_for_dynamo(
        partition,
        graph.forward,
        parsed,
        code,
        compilation.state,
        *streams,
        is_whole_frame=is_whole_frame,
        watch=compilation.watch,
    )


def _generate_code(
    graph: fx.GraphModule,
    program: Program | None,
    options: Options,
    passes: Passes,
    streams: Sequence[EventStream],
) -> BackendResult | str:
    """Compile and seal the program. Return what the trace cache can store, or why nothing."""
    if program is None or program.graph is None:
        return "its graph cannot be split"
    cache, variants = PieceCache(options, passes), program.variants
    codes: list[dict[int, CompiledPiece]] = [
        compile_pieces(variant, cache, events) if options.compiler == "inductor" else {}
        for variant, events in zip(variants, streams, strict=False)
    ]
    rewritten = [variant.graph for variant in variants if variant.graph]
    for variant in variants:
        variant.seal()
    reasons = [code.not_stored for each in codes for code in each.values() if code.not_stored]
    if program.needs_grad or reasons:
        return reasons[0] if reasons else "it needs gradients"
    try:
        uses = custom_op_calls(copy_graph(graph), *rewritten)
    except NotStorableError as error:
        return str(error)
    artifacts = [{number: code.artifact for number, code in each.items()} for each in codes]
    may_run_unsplit = any(variant.notes.disjoint_inputs for variant in variants)
    return BackendResult(program, graph if may_run_unsplit else None, artifacts, uses)


def _compile_frame(frame: Frame) -> Any:
    """Load or compile one frame in Dynamo's place, and add the guards that the result needs."""
    start = time.perf_counter()
    try:
        options = Options.parse(frame.options)
    except GraphsplitError:
        return frame.compile()  # The backend reports it.
    if (marks := token_marks.current.get()) is not None:
        marks.add()
    compilation = _Compilation(frame, frame.subject, options)
    events = compilation.events
    reasons = frame.recompile_reasons() if events.is_detailed or is_listened_to() else []
    events.emit(Recompiling(reasons))
    token = _current.set(compilation)
    try:
        result, is_warm, not_stored = _load_or_compile(frame, options, compilation)
    except Exception as error:
        _report_graph_breaks(frame, compilation)
        if not frame.is_skipped:
            events.emit(Failed(error))
        raise
    finally:
        _current.reset(token)
        if frame.bytecode is not None or reasons:
            events.emit(Compiled(name_and_line(frame.subject)[0], reasons))
    missed = compilation.cache.missed if isinstance(compilation.cache, TraceCache) else None
    events.emit(CompilationEnded(time.perf_counter() - start, is_warm, missed, not_stored))
    if compilation.assumptions is None:
        return result
    if reason := compilation.assumptions.fallback_reason(compilation.bodies):
        registry.declined.update(compilation.program.matched if compilation.program else ())
        return _leave_uncompiled(frame, reason, events)
    compilation.assumptions.add_guards(result)
    if compilation.watch is not None:
        frame.add_guard(result, compilation.watch.is_steady, HAS_GROWN)
    return result


def _report_graph_breaks(frame: Frame, compilation: _Compilation) -> None:
    if (dump := compilation.dump) is None:
        return
    if frame.subject is not frame.code and frame.bytecode and not dump.is_started:
        return  # This frame only calls the model, whose own frame will meet the break again.
    breaks = [(reason.strip(), source_of_stack(stack)) for reason, stack in frame.breaks]
    for reason, source in dict.fromkeys(breaks):
        compilation.events.emit(GraphBroke(reason, source))


def _leave_uncompiled(frame: Frame, reason: Reason, events: EventStream) -> Any:
    """Tell Dynamo to skip the frame, and warn once of the reason."""
    events.emit(Noticed(reason, _NOT_COMPILING))
    if (skipped := frame.skip()) is None:
        raise GraphsplitError(reason.message("cannot compile"))
    if reason not in _refusals:
        _refusals.add(reason)
        warn(reason.message(_NOT_COMPILING))
    return skipped


def _load_or_compile(
    frame: Frame, options: Options, compilation: _Compilation
) -> tuple[Any, bool, str | None]:
    """Return Dynamo's result, whether it is from the cache, and why it is not in the cache."""
    if store := store_for(options):
        passes = selected_passes(options.passes)
        compilation.cache = _result_or_reason(TraceCache, frame, store, options, passes)
    cache, events = compilation.cache, compilation.events
    dumps = [dump for dump in (compilation.dump, compilation.short_dump) if dump]
    if isinstance(cache, TraceCache) and frame.can_adopt and (found := cache.load()):
        stored, trace, guards, compilation.assumptions = found
        registry.note_compiled(frame.code)
        compilation.bodies = OpBodies(bodies_of(call.op for call in stored.custom_op_calls))
        compilation.use(program := stored.program, options)
        pieces = [piece for variant in program.variants for piece in variant.pieces]
        events.emit(PiecesReused(sum(piece.compiled is not None for piece in pieces)))
        for dump, lines in zip(dumps, stored.dump_lines or [], strict=False):
            dump.restore(lines)
        partition, unsplit = (
            partition_of(program, options),
            stored.unsplit and stored.unsplit.forward,
        )
        function = function_for_dynamo(
            partition,
            unsplit,
            options,
            frame.code,
            compilation.state,
            events,
            compilation.short_events,
            is_whole_frame=True,
            watch=compilation.watch,
        )
        return frame.adopt(trace, guards, function), True, None

    result = _trace(frame, leaves := leaf_calls.start_frame(frame.code))
    if leaves.inlined:  # A warm start would not warn of it.
        compilation.result = "a split point is inlined"
    _report_graph_breaks(frame, compilation)
    if frame.bytecode:
        events.emit(BytecodeRewritten(frame.bytecode))
        compilation.assumptions = Assumptions(frame)
    if isinstance(cache, str) or isinstance(compilation.result, str):
        return result, False, cache if isinstance(cache, str) else str(compilation.result)
    compilation.result.dump_lines = [dump.lines_to_store or [] for dump in dumps] or None
    compilation.result.aliases = compilation.assumptions.aliases if compilation.assumptions else []
    return result, False, _result_or_reason(cache.save, compilation.result)


def _trace(frame: Frame, leaves: leaf_calls.FrameLeaves) -> Any:
    """Trace the frame. If it cannot take some symbolic size, trace it again without that."""
    try:
        result = frame.compile()
        if not leaves.needs_another_trace(reason for reason, _ in frame.breaks):
            return result
        return _trace(frame, leaves)
    except Exception as error:
        if leaves.needs_another_trace([str(error)]):
            return _trace(frame, leaves)
        if not is_failure_on_fakes(error):
            raise
        reason = token_marks.refusal_for(error)
    if (marks := token_marks.current.get()) is not None:
        marks.remove()
        marks.refusal = reason
    return frame.compile_statically()


def _result_or_reason(function: Callable[..., Any], *args: Any) -> Any:
    """Return the result of a call into the trace cache, or a string that says why it failed.

    The cache inspects the user's objects, which can raise anything. That only costs a warm start.
    """
    try:
        return function(*args)
    except NotStorableError as error:
        return str(error)
    except Exception as error:
        return f"looking at it raised {summary_of(error)}"


def _raise(message: str, *inputs: Any) -> NoReturn:
    raise GraphsplitError(message)


def _reset() -> None:
    RecordingCache.drop_all()
    _refusals.clear()
    forget_growth()


# torch.compile imports this module when it looks the backend up, which is before it traces.
leaf_calls.register_backend(compile_graph)
intercept_frames(compile_graph, functools.partial(restoring_after_interrupts, _compile_frame))
# torch.compiler.reset() calls this. Dynamo itself can keep a compiled function for good.
compile_graph.reset = _reset  # type: ignore[attr-defined]
