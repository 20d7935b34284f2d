"""The summary of a run that `--json` prints."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from graphsplit.viewer.notices import verdict
from graphsplit.viewer.schema import DumpFolder, GraphRecord, PieceRecord, RunRecord, TapeRecord
from graphsplit.viewer.times import costs, gpu_us, host_us

JSON_VERSION = 1
"""The version of what `--json` prints, which is separate from that of the dump format."""

Json = dict[str, Any]


def summarize(dump: DumpFolder) -> Json:
    """Return the output of `--json`. Within a version, fields are only ever added."""
    return {
        "format": "graphsplit-summary",
        "version": JSON_VERSION,
        "run": describe_run(dump.run),
        "equal_runs": [describe_run(run) for run in dump.equal],
        "different_runs": [describe_run(run) for run in dump.different],
        "warnings": dump.warnings,
        "pool_bytes": dump.run.pool_bytes,
        "graphs": [summarize_graph(graph) for graph in dump.run.graphs],
    }


def describe_run(run: RunRecord) -> Json:
    found = verdict(run, run.graphs)
    return {
        "file": run.path.name,
        "started": run.started.isoformat(),
        "pid": run.pid,
        "rank": run.rank,
        "command": run.command,
        "versions": run.versions,
        "calls": found.calls,
        "replays": found.replays,
        "verdict": found.sentence,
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
        "replays": None if graph.calls is None else tape.replays,
        "timed_replays": tape.timing.replays if tape.timing else 0,
        "host_us": host_us(tape),
        "gpu_us": gpu_us(tape),
        "costs": [asdict(cost) for cost in costs(graph, tape)],
    }
