"""Where the time goes, in one tape and in a whole run."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace

from graphsplit.viewer.schema import (
    EntryRecord,
    GraphRecord,
    PieceRecord,
    RunRecord,
    StepRecord,
    TapeRecord,
)
from graphsplit.viewer.words import graph_names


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
    return _step_name(graph.steps[entry.steps[0]])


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


@dataclass(frozen=True)
class RunCost:
    """The time of one op, or of twins, in all the replays of a run."""

    kind: str
    label: str
    graph: GraphRecord
    """The first graph that has it."""
    step: int | None
    count: int = 0
    host_us: float = 0
    gpu_us: float | None = None
    share: float = 0
    """Of the run's time, with each row at the longer of its host and GPU times."""


def run_costs(run: RunRecord) -> list[RunCost]:
    """Return the costs of every timed tape of every graph, largest first.

    Each tape counts as often as it replayed, since a call with graph breaks runs several.
    """
    found: dict[Hashable, RunCost] = {}
    alike: dict[Hashable, int] = {}
    for graph in run.graphs:
        cuts, steps = alike.setdefault(graph.cuts, len(alike)), _first_steps(graph)
        for tape in graph.tapes:
            replays = max(tape.replays, tape.timing.replays if tape.timing else 0)
            for cost in costs(graph, tape):
                is_graph = cost.kind == "graph"
                part = cost.name if cost.name in steps else "full capture"
                label = f"{part} of graph {graph.id}" if is_graph else cost.name
                first = RunCost(cost.kind, label, graph, steps.get(cost.name))
                total = found.setdefault(key := (cost.name, cuts if is_graph else None), first)
                gpu = None if cost.gpu_us is None else (total.gpu_us or 0) + replays * cost.gpu_us
                found[key] = replace(
                    total,
                    count=total.count + replays * cost.count,
                    host_us=total.host_us + replays * cost.host_us,
                    gpu_us=total.gpu_us if gpu is None else gpu,
                )
    longer = [max(cost.host_us, cost.gpu_us or 0) for cost in found.values()]
    whole = sum(longer) or 1
    shares = (replace(x, share=us / whole) for x, us in zip(found.values(), longer, strict=True))
    return sorted(shares, key=lambda cost: -cost.share)


def _first_steps(graph: GraphRecord) -> dict[str, int]:
    return {_step_name(step): place for place, step in reversed([*enumerate(graph.steps)])}


def _step_name(step: StepRecord) -> str:
    return piece_name(step.code) if isinstance(step, PieceRecord) else step.op


def missing_times(run: RunRecord) -> str | None:
    """Return a sentence on what `run_costs` lacks, if it lacks anything."""
    timed = {(x.name, x.source) for x in run.graphs if any(tape.timing for tape in x.tapes)}
    if not timed:
        replays = any(
            graph.calls is None or tape.replays for graph in run.graphs for tape in graph.tapes
        )
        return "For times, dump again with GRAPHSPLIT_DUMP_TIMINGS=1." if replays else None
    untimed = [x.id for x in run.graphs if x.steps and (x.name, x.source) not in timed]
    gaps = [f"{graph_names(untimed)}, with no timed replay"] if untimed else []
    gaps += ["the Python at graph breaks"] * any(graph.graph_breaks for graph in run.graphs)
    gaps += ["calls that fell back"] * any(x.calls for g in run.graphs for x in g.fallbacks)
    return f"Not in these times: {'; '.join(gaps)}." if gaps else None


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
