"""What went wrong in a run, with its fix, and which of it matters most."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from graphsplit.viewer.schema import GraphBreakRecord, GraphRecord, RunRecord
from graphsplit.viewer.times import run_costs
from graphsplit.viewer.words import count, graph_names, path_and_line, short_source

_LEVELS = ("error", "warning", "note")
_SKIPPED = "Dynamo made no graph of this function, so its own lines run eagerly."
_SKIPPED_FIX = "remove the graph break, or move it out of any loop or `with` block."
_TOO_MANY_COMPILES = (
    "Dynamo has reached its recompile limit, so this function runs eagerly in calls that are not "
    "counted here."
)
_SPLIT_AROUND_IT = (
    "move this line and the code that depends on it into a function that returns new tensors, and "
    'name that in the "split_ops" option.'
)
# Dynamo's own hints are for stock Inductor, and most would only move the trouble into a capture.
_BREAKS: dict[str, tuple[str | None, str]] = {
    "cannot be one step of a graph": (
        None,
        "have the split point return only tensors, and a clone in place of an argument.",
    ),
    "recompile.limit": (
        _TOO_MANY_COMPILES,
        'keep the value that changes in a tensor, or use `mode="breakable"`. The notes on '
        "recompiles name it.",
    ),
    r"\.item\(\)|tolist|_local_scalar_dense|data.dependent operator": (
        "it reads a tensor's value into Python, which waits for the device.",
        f"keep the value as a tensor, as with `torch.where`, or {_SPLIT_AROUND_IT}",
    ),
    r"data.dependent (branch|jump|assert)|generic_jump": (
        "it branches on a tensor's value, which waits for the device.",
        f"compute both sides and choose with `torch.where`, or {_SPLIT_AROUND_IT}",
    ),
    r"dynamic shape operator": (
        "a size here depends on the values in a tensor.",
        f"keep sizes fixed, as `torch.where` does, or {_SPLIT_AROUND_IT}",
    ),
    r"\bprint\b|logging\.Logger": (
        "it prints or logs, which Dynamo cannot trace.",
        f"remove the line, or {_SPLIT_AROUND_IT}",
    ),
}

# An obstacle weighs the share of calls that it keeps from replaying. One that slows every call
# has a fixed weight.
_ERROR_WEIGHT, _UNCOMPILED_WEIGHT = 2, 0.5
_BREAK_WEIGHT, _CUT_WEIGHT, _LEAST_WEIGHT = 0.1, 0.05, 0.001
# Placing automatic cuts takes a few warm-up runs. More than this many calls, or this share, are not
# just the start of a run.
_FEW_CALLS, _SMALL_SHARE = 8, 0.25


@dataclass(frozen=True)
class Notice:
    """Something that went wrong in a graph, or cost a compilation."""

    level: str
    title: str
    cause: str
    source: str | None = None
    fix: str | None = None
    times: int = 1
    detail: str | None = None
    """A traceback, or Dynamo's own words."""
    lost_calls: int = 0
    """How many calls it kept from replaying."""
    graphs: str = ""
    """The graphs that have it, in words."""
    code: str = ""
    """The text of its source line, if the dump has that."""


def advice_on(graph_break: GraphBreakRecord) -> tuple[str, str]:
    """Return the cause of a graph break in plain words, and its fix."""
    heading, *rest = graph_break.reason.strip().split("\n")
    explanations = (line.partition("Explanation:")[2].strip() for line in rest)
    explanation = next(filter(None, explanations), heading)
    said = f"{heading} {explanation}"
    known = (advice for pattern, advice in _BREAKS.items() if re.search(pattern, said, re.I))
    cause, fix = next(
        known, (heading, f"rewrite it so that Dynamo can trace it, or {_SPLIT_AROUND_IT}")
    )
    return cause or explanation, fix


def notices(run: RunRecord, graphs: Sequence[GraphRecord]) -> list[Notice]:
    """Return the notices of these graphs, the most important first. Equal ones are merged."""
    groups: dict[Notice, list[tuple[GraphRecord, Notice]]] = {}
    for graph in graphs:
        for notice in _notices_of(graph):
            groups.setdefault(replace(notice, times=1, lost_calls=0), []).append((graph, notice))
    merged = []
    for notice, group in groups.items():
        lost = sum(each.lost_calls for _, each in group)
        times = lost or max(each.times for _, each in group)
        names, code = graph_names([graph.id for graph, _ in group]), _code_at(run, notice.source)
        merged.append(replace(notice, times=times, lost_calls=lost, graphs=names, code=code))
    return sorted(merged, key=lambda notice: (_LEVELS.index(notice.level), -notice.lost_calls))


def _code_at(run: RunRecord, source: str | None) -> str:
    path, number = path_and_line(source or "")
    return "".join(
        run.files.get(path, "").split("\n")[number - 1 : number] if number else ""
    ).strip()


def _notices_of(graph: GraphRecord) -> Iterator[Notice]:
    for error in graph.errors:
        yield Notice("error", "error", error.message, error.source, detail=error.traceback)
    for each in graph.fallbacks:
        why = each.cause, each.source, each.fix
        yield Notice("warning", each.headline, *why, lost_calls=each.calls)
    # One line of the user's is often several ops, which the outline names.
    cuts = Counter((step.cause, step.source, step.fix) for step in graph.uncaptured)
    for (cause, source, fix), times in cuts.items():
        yield Notice("warning" if fix else "note", "automatic cut", cause, source, fix, times)
    causes = []
    for found, times in Counter(graph.graph_breaks).items():
        cause, fix = advice_on(found)
        causes.append(cause)
        source = found.source or graph.source
        yield Notice("warning", "graph break", cause, source, fix, times, found.reason)
    # With bytecode, Dynamo has only found nothing to compile before the break.
    if causes and not (
        graph.traced or graph.bytecode or graph.errors or _TOO_MANY_COMPILES in causes
    ):
        yield Notice("warning", "uncaptured", _SKIPPED, graph.source, _SKIPPED_FIX)
    if graph.recompile_reasons:
        failed = "\n".join(" ".join(reason.split()) for reason in graph.recompile_reasons)
        yield Notice("note", "recompiled", f"a guard failed: {failed}")
    if graph.compilation and graph.compilation.not_stored:
        yield Notice("note", "no warm start", graph.compilation.not_stored)
    # After a recompile, the entry that missed is mostly the one that this process has just stored.
    elif graph.compilation and graph.compilation.missed and not graph.recompile_reasons:
        yield Notice("note", "cache miss", graph.compilation.missed)


@dataclass(frozen=True)
class Verdict:
    """How well some graphs have replayed, and the largest thing in the way."""

    calls: int | None
    """None if the dump does not count them."""
    replays: int | None
    obstacle: Notice | None
    sentence: str

    def first_among(self, others: Sequence[Notice]) -> list[Notice]:
        """Return the notices with the obstacle first, also if it is not one of them."""
        return [*dict.fromkeys(filter(None, [self.obstacle, *others]))]


def verdict(run: RunRecord, graphs: Sequence[GraphRecord]) -> Verdict:
    tapes = [tape for graph in graphs for tape in graph.tapes]
    is_counted = any(graph.calls is not None for graph in run.graphs)
    replays = sum(tape.replays for tape in tapes)
    # In breakable mode, a call is counted before its graph is known.
    calls = max(sum(graph.calls or 0 for graph in graphs), replays)
    found = [notice for notice in notices(run, graphs) if notice.level != "note"]
    lost = sum(notice.lost_calls for notice in found)
    weights = {notice: _weight(notice, max(calls, lost, 1)) for notice in found}
    # A tape that replays has needed two calls before that, and so has a hazard to show itself.
    useful = sum(x.replays > 0 for x in tapes) + sum(x.title == "not capturing" for x in found)
    wasted = calls - replays - lost - 2 * useful
    if wasted > min(_FEW_CALLS, _SMALL_SHARE * calls) or not (tapes or found):
        unpadded = (notice for notice in found if notice.title == "not padding")
        weights[next(unpadded, _first_calls(wasted))] = wasted / max(calls, 1)
    obstacle = max(weights, key=weights.__getitem__, default=None)
    if not is_counted:
        share = "This dump does not count calls." if tapes else "Nothing was recorded."
        blame = _blame(run, obstacle, "It shows no obstacle.")
        return Verdict(None, None, obstacle, f"{share} {blame}")
    each = ", a call for each graph" * any(graph.graph_breaks for graph in graphs if replays)
    if ahead := sum(graph.warm_up_calls for graph in graphs):
        each += f", after {ahead:,} in `warm_up`"
    # Rounded down, so that 100% means all.
    share = f"{100 * replays // max(calls, 1)}% of calls replayed ({replays:,} of {calls:,}{each})."
    if ahead and not calls:
        share = "The model was called only by `warm_up`."
    rest = "The rest were warm-up." if replays < calls else "Nothing is in the way."
    return Verdict(calls, replays, obstacle, f"{share} {_blame(run, obstacle, rest)}")


def _weight(notice: Notice, calls: int) -> float:
    if notice.level == "error":
        return _ERROR_WEIGHT
    if notice.cause in (_SKIPPED, _TOO_MANY_COMPILES):
        return _UNCOMPILED_WEIGHT
    fixed = {"graph break": _BREAK_WEIGHT, "automatic cut": _CUT_WEIGHT}
    return notice.lost_calls / calls or fixed.get(notice.title, _LEAST_WEIGHT)


def _first_calls(calls: int) -> Notice:
    return Notice(
        "warning",
        "too few repeats",
        "a shape is recorded on its second call at the earliest, and replays only after that.",
        fix="call the model more often, or use `graphsplit.warm_up`. If its shapes vary, set "
        '"capture_sizes".',
        times=max(calls, 1),
        lost_calls=max(calls, 0),
    )


def _blame(run: RunRecord, obstacle: Notice | None, otherwise: str) -> str:
    if obstacle is not None:
        place = f" at {short_source(obstacle.source)}" if obstacle.source else ""
        calls = f", {count(obstacle.lost_calls, 'call')}" if obstacle.lost_calls else ""
        cause = obstacle.cause.strip().partition("\n")[0]
        return f"Largest obstacle ({obstacle.title}{place}{calls}): {cause}"
    costs = run_costs(run)
    most = f" Most time goes to {costs[0].label} ({costs[0].share:.0%})." if costs else ""
    return otherwise + most
