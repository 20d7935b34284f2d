"""What went wrong in a graph, or cost a compilation, in the order in which it matters."""

from collections import Counter
from dataclasses import dataclass

from graphsplit.viewer.records import Graph

LEVELS = ("error", "warning", "note")
_SKIPPED = "Dynamo made no graph of this function, so its own lines run eagerly."
_SKIPPED_FIX = "remove the graph break, or move it out of any loop or `with` block."


@dataclass(frozen=True)
class Notice:
    level: str
    title: str
    cause: str
    source: str | None = None
    fix: str | None = None
    times: int = 1
    traceback: str | None = None


def notices(graph: Graph) -> list[Notice]:
    found = [
        Notice("error", "error", error.message, error.source, traceback=error.traceback)
        for error in graph.errors
    ]
    found += [
        Notice("warning", each.headline, each.cause, each.source, each.fix, max(each.calls, 1))
        for each in graph.fallbacks
    ]
    # One line of the user's is often several ops, which the outline names.
    uncaptured = Counter((step.cause, step.source, step.fix) for step in graph.uncaptured)
    found += [Notice("warning", "uncaptured", *why, times) for why, times in uncaptured.items()]
    found += [
        Notice("warning", "graph break", each.reason, each.source, times=times)
        for each, times in Counter(graph.graph_breaks).items()
    ]
    if graph.graph_breaks and graph.traced is None and not graph.errors:
        found.append(Notice("warning", "uncaptured", _SKIPPED, graph.source, _SKIPPED_FIX))
    if graph.recompile_reasons:
        found.append(Notice("note", "recompiled", "\n".join(graph.recompile_reasons)))
    if graph.compilation and graph.compilation.not_stored:
        found.append(Notice("note", "no warm start", graph.compilation.not_stored))
    # After a recompile, the entry that missed is mostly the one that this process has just stored.
    elif graph.compilation and graph.compilation.missed and not graph.recompile_reasons:
        found.append(Notice("note", "cache miss", graph.compilation.missed))
    return found
