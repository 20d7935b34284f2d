"""What went wrong in a graph, or cost a compilation, in the order in which it matters."""

from collections import Counter
from dataclasses import dataclass

from graphsplit.viewer.records import Graph

LEVELS = ("error", "warning", "note")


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
        Notice("error", "error", error.message, traceback=error.traceback) for error in graph.errors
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
    if graph.recompile_reasons:
        found.append(Notice("note", "recompiled", "\n".join(graph.recompile_reasons)))
    if graph.compilation and graph.compilation.missed:
        found.append(Notice("note", "cache miss", graph.compilation.missed))
    if graph.compilation and graph.compilation.not_stored:
        found.append(Notice("note", "no warm start", graph.compilation.not_stored))
    return found
