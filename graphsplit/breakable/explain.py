"""`explain` in breakable mode, which lists the steps and hazards of one warm-up run."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from graphsplit.breakable.cuts import LearnedCuts
from graphsplit.breakable.describe import with_misses_outside_passes
from graphsplit.breakable.model import BreakableModel, ModelCall
from graphsplit.breakable.plans import ModelPaddingPlan
from graphsplit.debug.report import Report, Uncaptured, report_of
from graphsplit.declarations.options import Options
from graphsplit.declarations.unmatched import warn_unmatched
from graphsplit.errors import Reason
from graphsplit.events import Event, EventStream, PaddingDecided, StepInfo, StepsFound
from graphsplit.padding.plan import WRITES_TOKENS, Counts
from graphsplit.runtime.devices import graph_device
from graphsplit.runtime.driver import decide_padding
from graphsplit.runtime.executor import WarmupRun
from graphsplit.runtime.full_graph import UNUSUAL_TENSOR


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
    # A cut may hold a split point.
    uncalled = [] if explained.learned.cuts else warn_unmatched(options, run.split_points, [model])
    (steps,) = (event for event in events if isinstance(event, StepsFound))
    padding, plan = _padding_of(call, run)
    steps = replace(steps, obstacles=[*dict.fromkeys(run.scope.found)])
    if plan is not None:
        # The fusions of the later, padded calls must hold at every size.
        notes = with_misses_outside_passes(plan.notes, call.fuser, run)
        cuts = [StepInfo("uncaptured", x.source, reason=x) for x in plan.cuts.values()]
        steps = replace(steps, steps=[*steps.steps, *cuts], notes=notes)
    return report_of([steps, padding], uncalled)


def _padding_of(call: ModelCall, run: WarmupRun) -> tuple[PaddingDecided, ModelPaddingPlan | None]:
    """Return whether the later calls are padded, and their plan if they are."""
    options, plans = call.model.options, list[ModelPaddingPlan]()
    obstacle = call.obstacle or next(iter(run.scope.found), None)
    has_buckets = options.capture_sizes and obstacle is None
    tokens = call.find_tokens(call.mutated_in(run)) if has_buckets else None

    def pad(counts: Counts, bucket: Counts) -> object:
        if tokens is None or not tokens.axes:
            return None
        if call.writes_to(tokens):
            return Reason(*WRITES_TOKENS)
        plans.append(plan := call.plan_padding(tokens, run))
        return plan.refusal or plan.other_path_than(run) or plan.failed_guard(bucket) or plan

    padding = decide_padding(options, obstacle, tokens.counts if tokens else None, pad)
    return padding, plans[0] if padding.bucket else None
