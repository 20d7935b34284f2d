"""The Dynamo entry: `torch.compile(model, backend="graphsplit")` calls `compile_graph`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from torch import fx

from graphsplit import _torch, opaque
from graphsplit.compiled_graph import CompiledGraph
from graphsplit.compiler import compile_pieces
from graphsplit.context import graphs_for_call
from graphsplit.counters import announce, progress, totals
from graphsplit.errors import GraphsplitError, warn, warn_uncaptured
from graphsplit.fusing.notes import INPUTS_OVERLAP
from graphsplit.options import Options
from graphsplit.planning import Plan, plan_graph
from graphsplit.program import Program
from graphsplit.runtime.recordings import Recordings
from graphsplit.unmatched import warn_unmatched, warn_unmatched_later


def compile_graph(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: object = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    try:
        if mode is not None:
            raise GraphsplitError(
                f"mode={mode!r} belongs to the inductor backend. Leave it out: graphsplit uses "
                "CUDA graphs by default."
            )
        parsed = Options.parse(options)
        plan = plan_graph(graph, parsed)
    except GraphsplitError as error:
        # Raised from here, Dynamo would wrap it in an error of its own, or suppress it.
        return functools.partial(_raise, str(error))

    announce(f"compiled {_torch.code_being_compiled().co_name}")
    call, is_outermost = _torch.enclosing_call()
    is_whole_call = is_outermost and not _torch.ends_in_graph_break(graph)
    notices = _notices(plan, parsed)
    function: Callable[..., Any] = functools.partial(_run_unsplit, graph.forward, parsed)
    if plan.program is not None:
        if is_whole_call:
            notices.append(functools.partial(warn_unmatched, parsed, plan.program.matched))
        elif call is not None:
            warn_unmatched_later(parsed, plan.program.matched, call)
        if parsed.compiler == "inductor":
            compile_pieces(plan.program)
        # One graph of several may run again, or feed the next, before the caller's call ends.
        borrows = parsed.borrow_outputs and is_whole_call
        borrower = id(_torch.code_being_compiled()) if borrows else None
        compiled = CompiledGraph(plan.program, parsed, borrower).run
        function = _where_fusions_hold(plan.program, compiled, function)

    def run(*inputs: Any) -> Any:
        while notices:
            notices.pop()()
        return function(*inputs)

    return run


# torch.compile imports this module when it looks the backend up, which is before it traces.
opaque.serve(compile_graph)
# torch.compiler.reset() calls this. Dynamo itself can keep a compiled function for good.
compile_graph.reset = Recordings.drop_all  # type: ignore[attr-defined]


def _raise(message: str, *inputs: Any) -> NoReturn:
    raise GraphsplitError(message)


def _run_unsplit(forward: Callable[..., Any], options: Options, *inputs: Any) -> Any:
    progress.calls += 1
    totals.fallbacks += graphs_for_call(options) != "none"
    return forward(*inputs)


def _where_fusions_hold(
    program: Program, compiled: Callable[..., Any], unsplit: Callable[..., Any]
) -> Callable[..., Any]:
    if not program.notes.apart:
        return compiled
    warn_once = functools.cache(functools.partial(warn_uncaptured, INPUTS_OVERLAP))

    def run(*inputs: Any) -> Any:
        if program.notes.hold_for(inputs + program.constants):
            return compiled(*inputs)
        warn_once()
        return unsplit(*inputs)

    return run


def _notices(plan: Plan, options: Options) -> list[Callable[[], None]]:
    """Warnings for the first call. Given while compiling, Dynamo could turn them into failures."""
    if plan.obstacle is not None:
        headline = "not capturing" if plan.program else "not splitting or compiling the graph of"
        return [functools.partial(warn, plan.obstacle.message(headline))]
    if plan.program is None or not plan.has_graphs or options.graphs == "none":
        return []
    # Later lines mostly follow from the first with the same cause.
    reasons = {c.reason.cause: c.reason for c in reversed(plan.program.eager_calls) if c.reason}
    return [functools.partial(warn_uncaptured, reason) for reason in reasons.values()]
