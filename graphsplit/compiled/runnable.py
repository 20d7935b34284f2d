"""The function that Dynamo's bytecode calls in place of a graph."""

import functools
from collections.abc import Callable
from types import CodeType
from typing import Any

from torch.overrides import TorchFunctionMode

from graphsplit import _torch
from graphsplit.base.counters import count_call, progress, totals
from graphsplit.base.global_modes import users_modes
from graphsplit.compiled.calls import CompiledGraph
from graphsplit.compiled.planning import Plan
from graphsplit.compiled.programs.program import Program
from graphsplit.declarations.context import graphs_for_call
from graphsplit.declarations.options import Options
from graphsplit.declarations.unmatched import warn_unmatched, warn_unmatched_later
from graphsplit.errors import NOT_CAPTURING, Reason, warn, warn_uncaptured
from graphsplit.fusion.rewrite import INPUTS_OVERLAP
from graphsplit.runtime.journal import Journal

_NOT_SPLITTING = "not splitting or compiling the graph of"


def runnable(
    plan: Plan,
    forward: Any,
    options: Options,
    code: CodeType,
    journal: Journal,
    *,
    is_whole_frame: bool,
) -> Callable[..., Any]:
    """`forward` runs the graph as Dynamo traced it. Call this while Dynamo awaits the frame."""
    call, is_outermost = _torch.enclosing_call()
    is_whole_call = is_outermost and is_whole_frame
    notices = _notices(plan, options)

    def unsplit(reason: Reason, headline: str, *inputs: Any) -> Any:
        count_call()
        progress.obstacle = reason
        falls_back = graphs_for_call(options) != "none"
        totals.fallbacks += falls_back
        journal.fell_back(reason, headline, falls_back)
        return forward(*inputs)

    function: Callable[..., Any]
    if plan.program is None:
        assert plan.obstacle is not None
        function = functools.partial(unsplit, plan.obstacle, _NOT_SPLITTING)
    else:
        if is_whole_call:
            notices.append(functools.partial(warn_unmatched, options, plan.program.matched))
        elif call is not None:
            warn_unmatched_later(options, plan.program.matched, call)
        # One graph of several may run again, or feed the next, before the caller's call ends.
        borrower = id(code) if options.borrow_outputs and is_whole_call else None
        function = CompiledGraph(plan.program, options, borrower, journal).run
        if plan.program.notes.disjoint_inputs:
            unfused = functools.partial(unsplit, INPUTS_OVERLAP, NOT_CAPTURING)
            function = _where_fusions_hold(plan.program, function, unfused)

    def run(*inputs: Any) -> Any:
        while notices:
            notices.pop()()
        if traced := [*filter(_is_traced, users_modes())]:
            with _torch.without_modes(traced.__contains__):
                return function(*inputs)
        return function(*inputs)

    return run


def _is_traced(mode: Any) -> bool:
    """The graph has such a mode's effects already. Not every Dynamo takes it off the stack."""
    return isinstance(mode, TorchFunctionMode) and _torch.default_device_of(mode) is None


def _where_fusions_hold(
    program: Program, compiled: Callable[..., Any], unsplit: Callable[..., Any]
) -> Callable[..., Any]:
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
        headline = NOT_CAPTURING if plan.program else _NOT_SPLITTING
        return [functools.partial(warn, plan.obstacle.message(headline))]
    if plan.program is None or not plan.has_graphs or options.graphs == "none":
        return []
    # Later lines mostly follow from the first with the same cause.
    reasons = {c.reason.cause: c.reason for c in reversed(plan.program.eager_calls) if c.reason}
    return [functools.partial(warn_uncaptured, reason) for reason in reasons.values()]
