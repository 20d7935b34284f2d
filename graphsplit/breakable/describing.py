"""For `explain`: one trial run of an uncompiled model, which lists what it meets."""

from collections.abc import Iterator

from graphsplit.breakable.forward import Findings, Forward
from graphsplit.breakable.listing import Listing, Point
from graphsplit.breakable.model import ModelCall
from graphsplit.declarations import registry
from graphsplit.declarations.unmatched import warn_unmatched
from graphsplit.fusion.rewrite import FusionNotes, NearMiss
from graphsplit.reporting.report import PieceInfo, Report, Row, SplitPoint, Uncaptured
from graphsplit.runtime.devices import graph_device
from graphsplit.runtime.full import UNUSUAL_TENSOR
from graphsplit.runtime.trial import Trial

_UNMARKED = "the op is in no function marked with `@graphsplit.fusible`."


def describe(call: ModelCall) -> Report:
    if not call.contents.is_ordinary:
        call.run()
        return Report([Uncaptured(UNUSUAL_TENSOR.cause, None)], [call.fuser.notes], 0)
    forward, listing = Forward(call, None), Listing()
    device = graph_device(call.device, call.device.type != "cuda")
    with Trial(device, listing, claims_capturing=False) as trial:
        forward.execute(trial, trial.inputs(call.inputs))
    assert forward.findings is not None
    warn_unmatched(call.model.options, forward.findings.matched)
    rows = [*(Uncaptured(each.cause, each.source) for each in trial.scope.found), *_rows(listing)]
    notes = _padded_notes(call, forward.findings) or call.fuser.notes
    return Report(rows, [notes, FusionNotes(near_misses=_unseen(call, trial.seen.custom_ops))], 0)


def _rows(listing: Listing) -> Iterator[Row]:
    codes = listing.codes
    for step in listing.steps:
        if isinstance(step, Point):
            yield SplitPoint(step.name, step.source)
        else:
            yield PieceInfo(codes[(*step.names,)], len(step.names), step.sources[0])


def _padded_notes(call: ModelCall, findings: Findings) -> FusionNotes | None:
    """Later calls are padded, and then only what holds at every size is fused."""
    options, fused = call.model.options, call.fuser.notes.fusions
    can_pad = options.capture_sizes and not findings.trial.scope.found
    found = fused and can_pad and call.tokens(findings.written)
    if not found or found[1] < 2 or not options.padded_size(found[1]):
        return None
    plan = call.check_padding(*found, findings.trial)
    return None if plan.refusal else plan.notes


def _unseen(call: ModelCall, ran: dict[str, str | None]) -> list[NearMiss]:
    """For each op with an epilogue that only ran where no pass could see what follows it."""
    fuser, misses = call.fuser, []
    noted = {x.op for x in fuser.notes.fusions} | {x.op for x in fuser.notes.near_misses}
    for name, epilogue in registry.epilogues.items():
        op = epilogue.op.name()
        if name not in fuser.passes or op not in ran or op in noted:
            continue
        if op not in fuser.ops:
            misses.append(NearMiss(name, op, _UNMARKED, ran[op]))
        elif reason := fuser.ops[op]:
            misses.append(NearMiss(name, op, f"{reason.cause} {reason.fix}", reason.source))
    return misses
