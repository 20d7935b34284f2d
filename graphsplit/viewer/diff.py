"""Compare two runs. The result is the output of `--diff --json`.

Paths and line numbers are left out, so that an edit or another checkout is no change in itself.
"""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import asdict
from typing import TypeVar

from graphsplit.viewer.call_diff import CallChanges, compare_calls, without_comments
from graphsplit.viewer.repeats import Hunk, hunks
from graphsplit.viewer.schema import DumpFolder, GraphRecord, PieceRecord, RunRecord, TapeRecord
from graphsplit.viewer.summary import JSON_VERSION, Json, describe_run
from graphsplit.viewer.times import gpu_us, host_us
from graphsplit.viewer.words import short_source

T = TypeVar("T")

# What is counted in a graph, by its key in the result.
_COUNTED: dict[str, Callable[[GraphRecord], list[str]]] = {
    "split_points": lambda graph: [split.op for split in graph.splits],
    "uncaptured": lambda graph: [step.cause for step in graph.uncaptured],
    "fusions": lambda graph: [f"{each.name} at {each.op}" for each in graph.fusions],
    "near_misses": lambda graph: [f"{m.name} at {m.op}: {m.reason}" for m in graph.near_misses],
    "fallbacks": lambda graph: [f"{each.headline}: {each.cause}" for each in graph.fallbacks],
    "graph_breaks": lambda graph: [each.reason.partition("\n")[0] for each in graph.graph_breaks],
    "errors": lambda graph: [each.message.partition("\n")[0] for each in graph.errors],
}
COUNTED = tuple(_COUNTED)

_NO_GRAPH = GraphRecord(id="", mode="", name="", source=None, options={})
_NO_CHANGES = CallChanges([], [])
_INDEX = re.compile(r"(?<=\.)\d+(?=\.|$)")


def compare(before: DumpFolder, after: DumpFolder) -> Json:
    old, new = before.run, after.run
    graphs = list(_graph_changes(old, new))
    has_all = all(g.attributes is not None for g in (*old.graphs, *new.graphs) if g.steps)
    return {
        "format": "graphsplit-diff",
        "version": JSON_VERSION,
        "before": describe_run(old),
        "after": describe_run(new),
        "warnings": before.warnings + after.warnings,
        "same": all(graph["same"] for graph in graphs),
        "not_compared": [
            "the values of tensors and of other libraries' objects",
            "the code that split points call"
            if has_all
            else "module attributes, split points' code and breakable mode's constants, which a "
            "dump of an earlier release lacks",
        ],
        "changed_files": _changed_files(old, new),
        "pool_bytes": _both(old.pool_bytes, new.pool_bytes),
        "graphs": graphs,
    }


def are_same(old: RunRecord, new: RunRecord) -> bool:
    return len(old.graphs) == len(new.graphs) and all(x["same"] for x in _graph_changes(old, new))


def _graph_changes(old: RunRecord, new: RunRecord) -> Iterator[Json]:
    pairs = _paired(
        old.graphs,
        new.graphs,
        lambda graph: (graph.name, graph.mode),
        lambda graph: graph.name,
        _anything,
    )
    return itertools.starmap(_compare_graphs, pairs)


def _changed_files(old: RunRecord, new: RunRecord) -> list[str]:
    """Return the names of the source files that both runs have, but with other code."""
    before, after = (
        {(short_source(path), without_comments(text)) for path, text in run.files.items()}
        for run in (old, new)
    )
    return sorted({name for name, _ in before - after} & {name for name, _ in after - before})


def _both(before: object, after: object) -> Json:
    return {"before": before, "after": after}


def _anything(item: object) -> None:
    """Give every item the same key, so that whatever is left pairs up in order."""


def _paired(
    old: Sequence[T], new: Sequence[T], *keys: Callable[[T], Hashable]
) -> list[tuple[T | None, T | None]]:
    """Pair items that are equal under the first key, then the rest under the next."""
    partners: dict[int, T] = {}
    free = dict(enumerate(new))
    for key in keys:
        waiting: dict[Hashable, list[int]] = {}
        for place, item in free.items():
            waiting.setdefault(key(item), []).append(place)
        for place, item in enumerate(old):
            if place not in partners and (places := waiting.get(key(item))):
                partners[place] = free.pop(places.pop(0))
    pairs = [(item, partners.get(place)) for place, item in enumerate(old)]
    return [*pairs, *zip(itertools.repeat(None), free.values())]


def _compare_graphs(before: GraphRecord | None, after: GraphRecord | None) -> Json:
    old, new = before or _NO_GRAPH, after or _NO_GRAPH
    changes = {name: _count_changes(names(old), names(new)) for name, names in _COUNTED.items()}
    changes["pieces"] = _piece_changes(old, new)
    # The two modes spell the same ops differently, so that every line would differ.
    is_comparable = old.mode == new.mode and old.traced and new.traced
    calls = compare_calls(old.traced or "", new.traced or "") if is_comparable else _NO_CHANGES
    changes["calls"] = _as_json(calls.calls)
    changes["types"] = [_both(*pair) for pair in calls.types]
    changes["attributes"] = _attribute_changes(old.attributes, new.attributes)
    changes["bodies"] = [
        {"op": op, "hunks": _as_json(found)}
        for op, body in old.bodies.items()
        if (found := hunks(without_comments(body), without_comments(new.bodies.get(op, body))))
    ]
    old_order, new_order = ([split.op for split in graph.splits] for graph in (old, new))
    reordered = old_order != new_order and not changes["split_points"]
    return {
        **_both(before and _describe_graph(before), after and _describe_graph(after)),
        "same": old.mode == new.mode and not reordered and not any(changes.values()),
        "split_points_reordered": reordered,
        **changes,
        "options": [
            {"what": name, **_both(old.options.get(name), new.options.get(name))}
            for name in old.options
            if name in new.options and old.options[name] != new.options[name]
        ],
        "tapes": [
            _both(old_tape and _describe_tape(old_tape), new_tape and _describe_tape(new_tape))
            for old_tape, new_tape in _paired(
                old.tapes,
                new.tapes,
                lambda tape: (tape.graphs, tape.tokens, tape.inputs),
                lambda tape: (tape.graphs, tape.inputs if tape.tokens is None else tape.tokens),
            )
        ],
    }


def _describe_graph(graph: GraphRecord) -> Json:
    compiled = graph.compilation and asdict(graph.compilation)
    return {"id": graph.id, "mode": graph.mode, "name": graph.name, "compiled": compiled}


def _describe_tape(tape: TapeRecord) -> Json:
    return {
        "id": tape.id,
        "graphs": tape.graphs,
        "tokens": tape.tokens,
        "inputs": tape.inputs,
        "host_us": host_us(tape),
        "gpu_us": gpu_us(tape),
    }


def _count_changes(before: list[str], after: list[str]) -> list[Json]:
    old, new = Counter(before), Counter(after)
    return [
        {"what": name, **_both(old[name], new[name])}
        for name in old | new
        if old[name] != new[name]
    ]


def _as_json(found: list[Hunk]) -> list[Json]:
    return [asdict(hunk) for hunk in found]


def _attribute_changes(old: dict[str, str] | None, new: dict[str, str] | None) -> list[Json]:
    """Return the changed attributes. One change to the same attribute of each layer is one item."""
    if old is None or new is None or old == new:
        return []
    groups: dict[tuple[str, str | None, str | None], list[str]] = {}
    for path in old | new:
        if old.get(path) != new.get(path):
            groups.setdefault((_INDEX.sub("", path), old.get(path), new.get(path)), []).append(path)
    return [
        {"what": paths[0], **_both(before, after), "times": len(paths)}
        for (_, before, after), paths in groups.items()
    ]


def _piece_changes(old: GraphRecord, new: GraphRecord) -> list[Json]:
    changes = []
    for before, after in _paired(
        list(old.twins.values()),
        list(new.twins.values()),
        lambda twins: without_comments(twins[0].fx),
        lambda twins: (twins[0].code, len(twins)),
        _anything,
    ):
        fx, inductor = [], []
        if before and after:
            calls = (
                compare_calls(before[0].fx, after[0].fx) if old.mode == new.mode else _NO_CHANGES
            )
            fx = calls.calls
            old_code, new_code = _inductor(old, before[0]), _inductor(new, after[0])
            if old_code and new_code:
                inductor = hunks(old_code, new_code)
            as_large = (len(before), before[0].ops) == (len(after), after[0].ops)
            if as_large and not (fx or calls.types or inductor):
                continue
        changes.append(
            {
                **_both(before and _describe_twins(before), after and _describe_twins(after)),
                "fx": _as_json(fx),
                "inductor": _as_json(inductor),
            }
        )
    return changes


def _inductor(graph: GraphRecord, piece: PieceRecord) -> str | None:
    code = graph.codes.get(piece.code)
    return without_comments(code.inductor) if code and code.inductor else None


def _describe_twins(twins: list[PieceRecord]) -> Json:
    return {"code": twins[0].code, "ops": twins[0].ops, "count": len(twins)}
