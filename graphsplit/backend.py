"""The Dynamo entry: `torch.compile(model, backend="graphsplit")` calls `compile_graph`."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NoReturn

import torch
from torch import fx

from graphsplit import _torch, opaque
from graphsplit.compiler import compile_pieces
from graphsplit.counters import totals
from graphsplit.devices import graph_device
from graphsplit.errors import GraphsplitError, warn, warn_uncaptured
from graphsplit.options import Options
from graphsplit.planning import Plan, plan_graph
from graphsplit.program import Program
from graphsplit.runtime.executor import Executor
from graphsplit.runtime.recordings import Recordings
from graphsplit.runtime.runner import Runner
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
    except GraphsplitError as error:
        # Raised from here, Dynamo would wrap it in an error of its own, or suppress it.
        return functools.partial(_raise, str(error))

    plan = plan_graph(graph, parsed)
    call, is_outermost = _torch.enclosing_call()
    is_whole_call = is_outermost and not _torch.ends_in_graph_break(graph)
    notices = _notices(plan)
    function: Callable[..., Any] = graph.forward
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
        function = _callable(plan.program, _runner(plan, parsed, borrower))
    falls_back = plan.wants_graphs and plan.obstacle is not None

    def run(*inputs: Any) -> Any:
        while notices:
            notices.pop()()
        if falls_back:
            totals.fallbacks += 1
        return function(*inputs)

    return run


# torch.compile imports this module when it looks the backend up, which is before it traces.
opaque.serve(compile_graph)
# torch.compiler.reset() calls this. Dynamo itself can keep a compiled function for good.
compile_graph.reset = Recordings.drop_all  # type: ignore[attr-defined]


def _raise(message: str, *inputs: Any) -> NoReturn:
    raise GraphsplitError(message)


def _notices(plan: Plan) -> list[Callable[[], None]]:
    """Warnings for the first call. Given while compiling, Dynamo could turn them into failures."""
    if plan.obstacle is not None:
        headline = "not capturing" if plan.program else "not splitting or compiling the graph of"
        return [functools.partial(warn, plan.obstacle.message(headline))]
    if plan.program is None or not plan.wants_graphs:
        return []
    # Later lines mostly follow from the first with the same cause.
    reasons = {c.reason.cause: c.reason for c in reversed(plan.program.eager_calls) if c.reason}
    return [functools.partial(warn_uncaptured, reason) for reason in reasons.values()]


def _runner(plan: Plan, options: Options, borrower: Hashable | None) -> Runner | None:
    if plan.program is None or plan.obstacle is not None or not plan.wants_graphs:
        return None
    device = graph_device(plan.program.device, options.simulate)
    return Runner(plan.program, device, options.max_recordings, borrower)


def _callable(program: Program, runner: Runner | None) -> Callable[..., Any]:
    execute = runner or functools.partial(program.execute, Executor())

    def run_program(*inputs: Any) -> Any:
        inputs += program.constants
        if program.needs_grad or not torch.is_grad_enabled():
            outputs = program.finish(inputs, execute(inputs))
        else:
            with torch.no_grad():
                outputs = program.finish(inputs, execute(inputs))
        if program.grad_at_exit is not None:
            torch.set_grad_enabled(program.grad_at_exit)
        return outputs

    return run_program
