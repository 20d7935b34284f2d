"""`explain` in breakable mode, which lists the steps and hazards of one warm-up run."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from graphsplit.breakable.cuts import LearnedCuts
from graphsplit.breakable.model import BreakableModel, ModelCall
from graphsplit.breakable.plans import ModelPaddingPlan
from graphsplit.debug.report import Report, Uncaptured, report_of
from graphsplit.declarations import registry
from graphsplit.declarations.options import Options
from graphsplit.declarations.registry import warn_unmatched
from graphsplit.events import Event, EventStream, StepInfo, StepsFound
from graphsplit.fusion.rewrite import NearMiss
from graphsplit.runtime.devices import graph_device
from graphsplit.runtime.executor import WarmupRun
from graphsplit.runtime.full_graph import UNUSUAL_TENSOR

_UNMARKED = "the op is in no function marked with `@graphsplit.fusible`."


def explain_breakable(
    model: Callable[..., Any],
    args: Any,
    kwargs: Any,
    options: Options,
    learned: LearnedCuts | None = None,
) -> Report:
    """Run the model once, as a warm-up run with the `learned` cuts, and return the report."""
    events: list[Event] = []
    explained = BreakableModel(model, options, EventStream(events.append), learned)
    call = ModelCall(explained, args, kwargs)
    if not call.flat.is_ordinary:
        call.run_eagerly()
        return Report([Uncaptured(UNUSUAL_TENSOR.cause, None)], [call.fuser.notes], 0)
    device = graph_device(call.device, call.device.type != "cuda")
    with WarmupRun(device, explained.events, call.hidden, claims_capturing=True) as run:
        call.run(run, run.inputs(call.inputs), None)
    if not explained.learned.cuts:  # A cut may hold a split point.
        warn_unmatched(options, run.split_points)
    (steps,) = (event for event in events if isinstance(event, StepsFound))
    plan = _padding_plan(call, run)
    # The fusions of the later, padded calls must hold at every size.
    notes = plan.notes if plan else call.fuser.notes
    near_misses = notes.near_misses + _misses_outside_passes(call, run.accesses.custom_ops)
    notes = replace(notes, near_misses=near_misses)
    cuts = [StepInfo("uncaptured", x.source, reason=x) for x in plan.cuts.values()] if plan else []
    steps = replace(
        steps, steps=[*steps.steps, *cuts], notes=notes, obstacles=[*dict.fromkeys(run.scope.found)]
    )
    return report_of([steps])


def _padding_plan(call: ModelCall, run: WarmupRun) -> ModelPaddingPlan | None:
    """Return the plan of the later calls, if they are padded."""
    options = call.model.options
    if not options.capture_sizes or run.scope.found:
        return None
    tokens = call.find_tokens(call.mutated_in(run))
    if tokens is None or not tokens.axes or not options.bucket_for(tokens.counts):
        return None
    plan = call.plan_padding(tokens, run)
    return None if plan.refusal else plan


def _misses_outside_passes(call: ModelCall, custom_ops: dict[str, str | None]) -> list[NearMiss]:
    """Return a near miss for each op with an epilogue that only ran where no pass could see it."""
    fuser, misses = call.fuser, []
    noted = {x.op for x in fuser.notes.fusions} | {x.op for x in fuser.notes.near_misses}
    for name, epilogue in registry.epilogues.items():
        op = epilogue.op.name()
        if name not in fuser.passes or op not in custom_ops or op in noted:
            continue
        if op not in fuser.ops:
            misses.append(NearMiss(name, op, _UNMARKED, custom_ops[op]))
        elif reason := fuser.ops[op]:
            misses.append(NearMiss(name, op, f"{reason.cause} {reason.fix}", reason.source))
    return misses
