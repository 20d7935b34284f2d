"""Summarize a run: where its time goes, what went wrong, and all of that as JSON."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

from graphsplit.viewer.reader import DumpFolder
from graphsplit.viewer.schema import EntryRecord, GraphRecord, PieceRecord, RunRecord, TapeRecord

LEVELS = ("error", "warning", "note")
_SKIPPED = "Dynamo made no graph of this function, so its own lines run eagerly."
_SKIPPED_FIX = "remove the graph break, or move it out of any loop or `with` block."

JSON_VERSION = 1
"""The version of what `--json` prints, which is separate from that of the dump format."""

Json = dict[str, Any]


@dataclass(frozen=True)
class EntryCost:
    """The total time of a tape's entries that run the same thing."""

    kind: str
    name: str
    count: int
    host_us: float
    gpu_us: float | None


def piece_name(code: int) -> str:
    return f"piece {code}"


def entry_name(graph: GraphRecord, entry: EntryRecord) -> str:
    """Return a name that is the same for twins, and for all calls of one op."""
    if entry.kind == "copy":
        return "copies"
    if entry.kind == "other":
        return "other"
    if not entry.steps:
        return entry.name
    if len(entry.steps) > 1:
        return f"graph of {len(entry.steps)} steps" if entry.kind == "graph" else entry.name
    step = graph.steps[entry.steps[0]]
    return piece_name(step.code) if isinstance(step, PieceRecord) else step.op


def costs(graph: GraphRecord, tape: TapeRecord) -> list[EntryCost]:
    """Return the costs, largest first by the longer of host and GPU time, if the tape was timed."""
    if tape.timing is None:
        return []
    places: dict[tuple[str, str], list[int]] = {}
    for place, entry in enumerate(tape.entries):
        places.setdefault((entry.kind, entry_name(graph, entry)), []).append(place)
    host, gpu = tape.timing.host_us, tape.timing.gpu_us
    found = [
        EntryCost(kind, name, len(at), _sum(host, at), None if gpu is None else _sum(gpu, at))
        for (kind, name), at in places.items()
    ]
    return sorted(found, key=lambda cost: -max(cost.host_us, cost.gpu_us or 0))


def _sum(times: list[float], places: Iterable[int]) -> float:
    return round(sum(times[place] for place in places), 3)


def host_us(tape: TapeRecord) -> float | None:
    return None if tape.timing is None else round(sum(tape.timing.host_us), 3)


def gpu_us(tape: TapeRecord) -> float | None:
    if tape.timing is None or tape.timing.gpu_us is None:
        return None
    return round(sum(tape.timing.gpu_us), 3)


def typical_tape(graphs: Iterable[GraphRecord]) -> tuple[GraphRecord, TapeRecord] | None:
    """Return the tape to show first.

    It is preferably timed, piecewise (a full graph gives only one number) and the most replayed.
    """

    def priority(pair: tuple[GraphRecord, TapeRecord]) -> tuple[bool, bool, int, int]:
        tape = pair[1]
        replays = tape.timing.replays if tape.timing else 0
        return tape.timing is not None, tape.graphs == "piecewise", replays, len(tape.entries)

    return max(
        ((graph, tape) for graph in graphs for tape in graph.tapes), key=priority, default=None
    )


@dataclass(frozen=True)
class Notice:
    """Something that went wrong in a graph, or cost a compilation."""

    level: str
    title: str
    cause: str
    source: str | None = None
    fix: str | None = None
    times: int = 1
    traceback: str | None = None


def notices(graph: GraphRecord) -> list[Notice]:
    """Return a graph's notices, the most important first."""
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


def summarize(dump: DumpFolder) -> Json:
    """Return the output of `--json`. Within a version, fields are only ever added."""
    return {
        "format": "graphsplit-summary",
        "version": JSON_VERSION,
        "run": describe_run(dump.run),
        "equal_runs": [describe_run(run) for run in dump.equal],
        "different_runs": [describe_run(run) for runs in dump.different for run in runs],
        "warnings": dump.warnings,
        "pool_bytes": dump.run.pool_bytes,
        "graphs": [summarize_graph(graph) for graph in dump.run.graphs],
    }


def describe_run(run: RunRecord) -> Json:
    return {
        "file": run.path.name,
        "started": run.started.isoformat(),
        "pid": run.pid,
        "rank": run.rank,
        "command": run.command,
        "versions": run.versions,
    }


def summarize_graph(graph: GraphRecord) -> Json:
    return {
        "id": graph.id,
        "mode": graph.mode,
        "name": graph.name,
        "source": graph.source,
        "device": graph.device,
        "options": graph.options,
        "compiled": graph.compilation and asdict(graph.compilation),
        "recompile_reasons": graph.recompile_reasons,
        "graph_breaks": _counted(graph.graph_breaks),
        "errors": [error.message for error in graph.errors],
        "fallbacks": [asdict(fallback) for fallback in graph.fallbacks],
        "split_points": _counted(graph.splits),
        "uncaptured": _counted(graph.uncaptured),
        "pieces": [_piece(graph, twins) for twins in graph.twins.values()],
        "fusions": _counted(graph.fusions),
        "near_misses": _counted(graph.near_misses),
        "tapes": [_tape(graph, tape) for tape in graph.tapes],
    }


def _counted(items: Iterable[Any]) -> list[Json]:
    return [asdict(item) | {"count": count} for item, count in Counter(items).items()]


def _piece(graph: GraphRecord, twins: list[PieceRecord]) -> Json:
    first = twins[0]
    code = graph.codes.get(first.code)
    return {
        "code": first.code,
        "ops": first.ops,
        "source": first.source,
        "count": len(twins),
        "compile_seconds": code and code.seconds,
        "cached": code and code.cached,
    }


def _tape(graph: GraphRecord, tape: TapeRecord) -> Json:
    return {
        "id": tape.id,
        "graphs": tape.graphs,
        "tokens": tape.tokens,
        "inputs": tape.inputs,
        "record_seconds": tape.seconds,
        "pool_bytes": tape.pool_bytes,
        "entry_counts": dict(Counter(entry.kind for entry in tape.entries)),
        "timed_replays": tape.timing.replays if tape.timing else 0,
        "host_us": host_us(tape),
        "gpu_us": gpu_us(tape),
        "costs": [asdict(cost) for cost in costs(graph, tape)],
    }
