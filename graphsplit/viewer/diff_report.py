"""Put the difference between two runs into words, for the terminal and the page alike."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from graphsplit.viewer.diff import COUNTED
from graphsplit.viewer.repeats import Hunk
from graphsplit.viewer.summary import Json
from graphsplit.viewer.times import piece_name
from graphsplit.viewer.words import count, mebibytes, micros, seconds, some, tape_size

_SIDES = ("before", "after")
_MOST_TYPES = 3
_NOISE = 0.05


@dataclass(frozen=True)
class Row:
    kind: str
    what: str
    before: str = ""
    after: str = ""
    change: str = ""
    trend: str = ""
    """For a time: "better", "worse", or "noise"."""


@dataclass
class GraphReport:
    title: str
    code: list[tuple[str, list[Hunk]]] = field(default_factory=list)
    """What the model computes differently, under titles. It is shown before the rows."""
    rows: list[Row] = field(default_factory=list)


@dataclass
class DiffReport:
    is_same: bool
    verdict: str
    facts: list[str]
    graphs: list[GraphReport]


def report_on(found: Json) -> DiffReport:
    """`found` is the result of `compare`."""
    facts = [f"{side + ':':7} {_run_name(found[side])}" for side in _SIDES]
    if any(size is not None for size in found["pool_bytes"].values()):
        sizes = (mebibytes(found["pool_bytes"][side]) or "none" for side in _SIDES)
        facts.append(f"pool:   {' -> '.join(sizes)}")
    if found["changed_files"]:
        facts.append(f"edited: {some(found['changed_files'], 5)}")
    graphs, shown = [], list[object]()
    for graph in found["graphs"]:
        report = GraphReport(" -> ".join(dict.fromkeys(_graph_name(graph[s]) for s in _SIDES)))
        # The graphs of one model share its attributes, and often their changed calls.
        for title, found_hunks in _code(graph):
            if (key := (title, [hunk.lines for hunk in found_hunks])) not in shown:
                shown.append(key)
                report.code.append((title, found_hunks))
        report.rows = [*_structure_rows(graph), *_time_rows(graph)]
        graphs.append(report)
    return DiffReport(found["same"], _verdict(found), facts, graphs)


def _run_name(run: Json) -> str:
    share = "" if run["calls"] is None else f"{run['replays']:,} of {run['calls']:,} calls replayed"
    return "  ".join(filter(None, (run["file"], run["command"], share)))


def _verdict(found: Json) -> str:
    graphs = found["graphs"]
    if found["same"]:
        options = ", but the options do" if any(graph["options"] for graph in graphs) else ""
        unseen = ", and ".join(found["not_compared"])
        return f"No call, split point, fusion or fallback differs{options}. Not compared: {unseen}."
    pairs = [graph for graph in graphs if graph["before"] and graph["after"]]
    names = ("attributes", "calls", "bodies", "types", *COUNTED, "pieces")
    kinds = [name for name in names if any(graph[name] for graph in pairs)]
    kinds += ["order of split points"] * any(graph["split_points_reordered"] for graph in pairs)
    kinds += ["mode"] * any(graph["before"]["mode"] != graph["after"]["mode"] for graph in pairs)
    kinds += ["number of graphs"] * (len(pairs) < len(graphs))
    words = {"bodies": "split points' code", "types": "shapes or dtypes"}
    return f"Changed: {', '.join(words.get(kind, kind.replace('_', ' ')) for kind in kinds)}."


def _graph_name(graph: Json | None) -> str:
    return f"graph {graph['id']} ({graph['name']}, {graph['mode']})" if graph else "no graph"


def _code(graph: Json) -> Iterator[tuple[str, list[Hunk]]]:
    def listed(found: list[Json]) -> list[Hunk]:
        return [Hunk(**hunk) for hunk in found]

    if graph["calls"]:
        yield "changed calls", listed(graph["calls"])
    if graph["attributes"]:
        yield "changed attributes", [*map(_attribute_hunk, graph["attributes"])]
    for body in graph["bodies"]:
        yield f"the body of {body['op']}", listed(body["hunks"])
    # A changed call changes its piece's FX, and that its Inductor code. Each would only repeat it.
    for change in [] if graph["calls"] else graph["pieces"]:
        language = "fx" if change["fx"] or graph["types"] else "inductor"
        if change[language]:
            title = f"{_piece_names(change)}, {'FX' if language == 'fx' else 'Inductor'}"
            yield title, listed(change[language])


def _attribute_hunk(change: Json) -> Hunk:
    signs = zip("-+", map(change.get, _SIDES), strict=True)
    lines = [f"{sign}{change['what']} = {value}" for sign, value in signs if value is not None]
    return Hunk(0, lines, change["times"])


def _structure_rows(graph: Json) -> Iterator[Row]:
    for change in graph["options"]:
        yield Row("option", f"{change['what']}: {change['before']!r} -> {change['after']!r}")
    if graph["types"]:
        pairs = (f"{change['before']} -> {change['after']}" for change in graph["types"])
        yield Row("types", some(pairs, _MOST_TYPES))
    if graph["split_points_reordered"]:
        yield Row("split points", "the same ops, in another order")
    for name in COUNTED:
        for change in graph[name]:
            yield _counts(name.replace("_", " "), change["what"], *map(change.get, _SIDES))
    # The heading already says that all pieces of a new or lost graph are new or gone.
    for change in graph["pieces"] if graph["before"] and graph["after"] else []:
        counts = (change[side]["count"] if change[side] else 0 for side in _SIDES)
        yield _counts("pieces", _piece_change(change), *counts)


def _counts(kind: str, what: str, before: int, after: int) -> Row:
    return Row(kind, what, str(before), str(after), f"{after - before:+}" * (after != before))


def _piece_names(change: Json) -> str:
    names = (piece_name(change[side]["code"]) for side in _SIDES if change[side])
    return " -> ".join(dict.fromkeys(names))


def _piece_change(change: Json) -> str:
    before, after = change["before"], change["after"]
    if not before or not after:
        what = "gone" if before else "new"
    elif change["fx"] and before["ops"] == after["ops"]:
        what = "other code"
    elif before["ops"] != after["ops"]:
        what = f"other code, {before['ops']} -> {count(after['ops'], 'op')}"
    elif before["count"] != after["count"]:
        what = "more or fewer twins"
    else:
        what = "other Inductor code" if change["inductor"] else "other shapes or dtypes"
    return f"{_piece_names(change)}: {what}"


def _time_rows(graph: Json) -> Iterator[Row]:
    compiled = [graph[side] and graph[side]["compiled"] for side in _SIDES]
    if any(compiled):
        starts = (("warm" if each["warm"] else "cold") if each else "none" for each in compiled)
        old, new = (each and each["seconds"] for each in compiled)
        what = " -> ".join(dict.fromkeys(starts))
        yield Row("compile", what, seconds(old), seconds(new), *_ratio(old, new))
    paired = [pair for pair in graph["tapes"] if all(pair.values())]
    if len(paired) < len(graph["tapes"]):
        counts = (sum(pair[side] is not None for pair in graph["tapes"]) for side in _SIDES)
        yield _counts("tapes", f"{len(paired)} in both", *counts)
    for lane, name in (("host_us", "host time"), ("gpu_us", "GPU time")):
        for pair in paired:
            tape, (old, new) = pair["after"], (pair[side][lane] for side in _SIDES)
            if old is not None or new is not None:
                what = f"{tape['graphs']}, {tape_size(tape['tokens'], tape['inputs'])}"
                yield Row(name, what, micros(old), micros(new), *_ratio(old, new))


def _ratio(before: float | None, after: float | None) -> tuple[str, str]:
    if not before or after is None:
        return "", ""
    change = after / before - 1
    return f"{change:+.0%}", "noise" if abs(
        change
    ) < _NOISE else "worse" if change > 0 else "better"
