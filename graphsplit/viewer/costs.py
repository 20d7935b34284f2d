"""Where the time of a tape goes."""

from collections.abc import Iterable
from dataclasses import dataclass

from graphsplit.viewer.records import Entry, Graph, Piece, Tape


@dataclass(frozen=True)
class Cost:
    """The sum over a tape's entries that run the same thing."""

    kind: str
    name: str
    count: int
    host_us: float
    gpu_us: float | None


def piece_name(code: int) -> str:
    return f"piece {code}"


def entry_name(graph: Graph, entry: Entry) -> str:
    """The same for twins, and for all calls of one op."""
    if entry.kind == "copy":
        return "copies"
    if entry.kind == "other":
        return "other"
    if not entry.steps:
        return entry.name
    if len(entry.steps) > 1:
        return f"graph of {len(entry.steps)} steps" if entry.kind == "graph" else entry.name
    step = graph.steps[entry.steps[0]]
    return piece_name(step.code) if isinstance(step, Piece) else step.op


def costs(graph: Graph, tape: Tape) -> list[Cost]:
    """Largest first, by whichever of host and GPU takes longer. None for a tape with no times."""
    if tape.timing is None:
        return []
    places: dict[tuple[str, str], list[int]] = {}
    for place, entry in enumerate(tape.entries):
        places.setdefault((entry.kind, entry_name(graph, entry)), []).append(place)
    host, gpu = tape.timing.host_us, tape.timing.gpu_us
    found = [
        Cost(kind, name, len(at), _sum(host, at), None if gpu is None else _sum(gpu, at))
        for (kind, name), at in places.items()
    ]
    return sorted(found, key=lambda cost: -max(cost.host_us, cost.gpu_us or 0))


def _sum(times: list[float], places: Iterable[int]) -> float:
    return round(sum(times[place] for place in places), 3)


def host_us(tape: Tape) -> float | None:
    return None if tape.timing is None else round(sum(tape.timing.host_us), 3)


def gpu_us(tape: Tape) -> float | None:
    if tape.timing is None or tape.timing.gpu_us is None:
        return None
    return round(sum(tape.timing.gpu_us), 3)


def typical_tape(graphs: Iterable[Graph]) -> tuple[Graph, Tape] | None:
    """The one to show first: timed, in pieces, since a full graph is one number, and most used."""

    def merit(pair: tuple[Graph, Tape]) -> tuple[bool, bool, int, int]:
        tape = pair[1]
        replays = tape.timing.replays if tape.timing else 0
        return tape.timing is not None, tape.graphs == "piecewise", replays, len(tape.entries)

    return max(((graph, tape) for graph in graphs for tape in graph.tapes), key=merit, default=None)
