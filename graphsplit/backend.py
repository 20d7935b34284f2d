"""The Dynamo entry: `torch.compile(model, backend="graphsplit")` calls `compile_graph`.

Before Dynamo traces a frame for it, `_compile_frame` looks for the result in the cache.
"""

import functools
import time
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NoReturn

from torch import fx

from graphsplit import _torch
from graphsplit._torch.frames import Frame, intercept_frames, is_failure_on_fakes
from graphsplit.base.counters import announce, is_listened_to, progress, totals
from graphsplit.base.nodes import copy_graph
from graphsplit.base.source import name_and_line, source_of_error
from graphsplit.compiled import opaque, token_marks
from graphsplit.compiled.assumptions import Assumptions, OpBodies, bodies_in, bodies_of
from graphsplit.compiled.codegen import Code, compile_pieces
from graphsplit.compiled.dump import FrameDump
from graphsplit.compiled.hashing import NotStorableError
from graphsplit.compiled.piece_cache import PieceCache, store_for
from graphsplit.compiled.planning import Plan, plan_for, plan_graph
from graphsplit.compiled.programs.program import Program
from graphsplit.compiled.runnable import runnable
from graphsplit.compiled.trace_cache.frames import BackendResult, TraceCache
from graphsplit.compiled.trace_cache.portable_guards import custom_op_calls
from graphsplit.declarations import registry
from graphsplit.declarations.options import Options
from graphsplit.errors import GraphsplitError, Reason, summary_of, warn
from graphsplit.fusion.discovery import Passes, selected_passes
from graphsplit.padding.symbols import MOVE_IT
from graphsplit.runtime.interrupts import restoring_after_interrupts
from graphsplit.runtime.recordings import Recordings

_NOT_COMPILING = "not compiling or capturing"


@dataclass
class _Attempt:
    """What the backend call shares with the compilation of the frame around it."""

    frame: Frame | None
    dump: FrameDump
    built: BackendResult | str = "Dynamo made no graph of it"
    """Or why it cannot be stored."""
    cache: TraceCache | str = "the cache is off"
    """Or why there is none."""
    bodies: OpBodies = field(default_factory=OpBodies)
    program: Program | None = None
    assumptions: Assumptions | None = None


_attempt: ContextVar[_Attempt | None] = ContextVar("attempt", default=None)


def compile_graph(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: object = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    code, attempt = _torch.code_being_compiled(), _attempt.get()
    try:
        if mode is not None:
            raise GraphsplitError(
                f"mode={mode!r} belongs to the inductor backend. Leave it out: graphsplit uses "
                "CUDA graphs by default."
            )
        parsed = Options.parse(options)
        if attempt is not None and attempt.frame is not None and attempt.frame.code is code:
            attempt.frame.note_backend_call()
        else:  # Called by a backend of the user's.
            announce(f"compiled {name_and_line(code)[0]}")
            attempt = _Attempt(None, FrameDump(code, parsed))
        attempt.dump.traced(graph)
        attempt.bodies = bodies_in(graph.graph)
        passes = selected_passes(parsed.passes)
        plan = plan_graph(graph, parsed, attempt.dump.watching(passes))
    except GraphsplitError as error:
        if attempt is not None:
            attempt.dump.failed(error)
        # Raised from here, Dynamo would wrap it in an error of its own, or suppress it.
        return functools.partial(_raise, str(error))
    attempt.dump.planned(plan)
    attempt.program = plan.program
    attempt.built = _build(graph, plan, parsed, passes, attempt.dump)
    is_whole_frame = not _torch.ends_in_graph_break(graph)
    return runnable(plan, graph.forward, parsed, code, attempt.dump, is_whole_frame=is_whole_frame)


def _build(
    graph: fx.GraphModule, plan: Plan, options: Options, passes: Passes, dump: FrameDump
) -> BackendResult | str:
    if (program := plan.program) is None or program.graph is None:
        return "its graph cannot be split"
    codes: dict[int, Code] = {}
    if options.compiler == "inductor":
        codes = compile_pieces(program, PieceCache(options, passes), dump.compiled_piece)
    rewritten = program.graph
    program.seal()
    reasons = [code.not_stored for code in codes.values() if code.not_stored]
    if program.needs_grad or reasons:
        return reasons[0] if reasons else "it needs gradients"
    try:
        uses = custom_op_calls(copy_graph(graph), rewritten)
    except NotStorableError as error:
        return str(error)
    artifacts = {number: code.artifact for number, code in codes.items()}
    return BackendResult(program, graph if program.notes.disjoint_inputs else None, artifacts, uses)


def _compile_frame(frame: Frame) -> Any:
    start = time.perf_counter()
    try:
        options = Options.parse(frame.options)
    except GraphsplitError:
        return frame.compile()  # The backend reports it.
    attempt = _Attempt(frame, FrameDump(frame.subject, options))
    reasons = frame.recompile_reasons() if options.dump_dir or is_listened_to() else []
    attempt.dump.recompiling(reasons)
    token = _attempt.set(attempt)
    try:
        result, is_warm, not_stored = _load_or_compile(frame, options, attempt)
    except Exception as error:
        attempt.dump.broke(frame)
        if not frame.is_skipped:
            attempt.dump.failed(error)
        raise
    finally:
        _attempt.reset(token)
        if frame.bytecode is not None or reasons:
            why = f", because {reasons[0].partition(chr(10))[0]}" if reasons else ""
            announce(f"compiled {name_and_line(frame.subject)[0]}{why}")
    missed = attempt.cache.missed if isinstance(attempt.cache, TraceCache) else None
    attempt.dump.finished(time.perf_counter() - start, is_warm, missed, not_stored)
    if attempt.assumptions is None:
        return result
    if reason := attempt.assumptions.fallback_reason(attempt.bodies):
        registry.declined.update(attempt.program.matched if attempt.program else ())
        return _left_uncompiled(frame, reason, attempt.dump)
    attempt.assumptions.add_guards(result)
    return result


def _left_uncompiled(frame: Frame, reason: Reason, dump: FrameDump) -> Any:
    dump.fell_back(reason, _NOT_COMPILING, 0)
    if (skipped := frame.skip()) is None:
        raise GraphsplitError(reason.message("cannot compile"))
    if progress.obstacle != reason:  # Dynamo goes on to the frames that this one calls.
        progress.obstacle = reason
        warn(reason.message(_NOT_COMPILING))
    return skipped


def _load_or_compile(
    frame: Frame, options: Options, attempt: _Attempt
) -> tuple[Any, bool, str | None]:
    """Returns Dynamo's result, whether it is from the cache, and why it is not in the cache."""
    if store := store_for(options):
        passes = selected_passes(options.passes)
        attempt.cache = _or_why_not(TraceCache, frame, store, options, passes)
    cache = attempt.cache
    if isinstance(cache, TraceCache) and frame.can_adopt and (found := cache.load()):
        built, trace, guards, attempt.assumptions = found
        registry.note_compiled(frame.code)
        attempt.bodies = OpBodies(bodies_of(use.op for use in built.custom_op_calls))
        attempt.program = built.program
        totals.cache_hits += sum(piece.compiled is not None for piece in built.program.pieces)
        attempt.dump.restore(built.dump_lines or [], built.program)
        plan, unsplit = plan_for(built.program, options), built.unsplit and built.unsplit.forward
        function = runnable(plan, unsplit, options, frame.code, attempt.dump, is_whole_frame=True)
        return frame.adopt(trace, guards, function), True, None

    result = _trace(frame)
    attempt.dump.broke(frame)
    attempt.dump.rewrote(frame.bytecode)
    attempt.assumptions = Assumptions(frame) if frame.bytecode else None
    if isinstance(cache, str) or isinstance(attempt.built, str):
        return result, False, cache if isinstance(cache, str) else str(attempt.built)
    attempt.built.dump_lines = attempt.dump.lines_to_store
    attempt.built.aliases = attempt.assumptions.aliases if attempt.assumptions else []
    return result, False, _or_why_not(cache.save, attempt.built)


def _trace(frame: Frame) -> Any:
    """Some of torch's ops cannot take a symbolic size. Their frames are traced for each size."""
    try:
        return frame.compile()
    except Exception as error:
        if not is_failure_on_fakes(error):
            raise
        cause = "an op here cannot be traced with a symbolic token count."
        reason = Reason(cause, MOVE_IT, source_of_error(error))
    if (marks := token_marks.current.get()) is not None:
        marks.remove()
        marks.refusal = reason
    return frame.compile_statically()


def _or_why_not(function: Callable[..., Any], *args: Any) -> Any:
    """The cache looks at the user's objects, which can raise anything. That costs a warm start."""
    try:
        return function(*args)
    except NotStorableError as error:
        return str(error)
    except Exception as error:
        return f"looking at it raised {summary_of(error)}"


def _raise(message: str, *inputs: Any) -> NoReturn:
    raise GraphsplitError(message)


# torch.compile imports this module when it looks the backend up, which is before it traces.
opaque.serve(compile_graph)
intercept_frames(compile_graph, functools.partial(restoring_after_interrupts, _compile_frame))
# torch.compiler.reset() calls this. Dynamo itself can keep a compiled function for good.
compile_graph.reset = Recordings.drop_all  # type: ignore[attr-defined]
