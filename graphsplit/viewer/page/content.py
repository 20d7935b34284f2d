"""The data that the page's scripts read. Unlike the summary, it may change with each release."""

from collections import Counter
from dataclasses import asdict

from graphsplit.viewer.costs import costs, entry_name, gpu_us, host_us, typical_tape
from graphsplit.viewer.dumps import Dump
from graphsplit.viewer.folding import Outline, Repeat, outline
from graphsplit.viewer.hunks import hunks
from graphsplit.viewer.notices import notices
from graphsplit.viewer.records import Graph, Piece, Split, Step, Tape
from graphsplit.viewer.summary import Json, describe_run


class _Strings:
    """Each long or frequent string is stored once, and referred to by its position."""

    def __init__(self) -> None:
        self.positions: dict[str, int] = {}

    def add(self, string: str | None) -> int | None:
        return None if string is None else self.positions.setdefault(string, len(self.positions))


def page_content(dump: Dump) -> Json:
    run, strings = dump.run, _Strings()
    typical = typical_tape(run.graphs)
    first = typical[0] if typical else max(run.graphs, key=lambda graph: len(graph.steps))
    return {
        "run": describe_run(run),
        "equalRuns": [other.path.name for other in dump.equal],
        "differentRuns": [other.path.name for runs in dump.different for other in runs],
        "warnings": dump.warnings,
        "poolBytes": run.pool_bytes,
        "files": [[path, strings.add(text)] for path, text in run.files.items()],
        "graphs": [_graph(graph, strings) for graph in run.graphs],
        "firstGraph": run.graphs.index(first),
        "strings": list(strings.positions),
    }


def _graph(graph: Graph, strings: _Strings) -> Json:
    typical, bytecode = typical_tape([graph]), graph.bytecode
    return {
        "id": str(graph.id),
        "mode": graph.mode,
        "name": graph.name,
        "source": graph.source,
        "device": graph.device,
        "options": [[name, repr(value)] for name, value in graph.options.items()],
        "compiled": graph.compilation and asdict(graph.compilation),
        "notices": [asdict(notice) for notice in notices(graph)],
        "steps": [_step(step, strings) for step in graph.steps],
        "outline": _outline(outline(graph.steps)),
        "codes": {
            number: asdict(code) | {"inductor": strings.add(code.inductor)}
            for number, code in graph.codes.items()
        },
        "fusions": [
            asdict(note) | {"times": times}
            for counted in (Counter(graph.fusions), Counter(graph.near_misses))
            for note, times in counted.items()
        ],
        "passes": [
            {
                "name": each.name,
                "scope": each.scope,
                "hunks": [asdict(hunk) for hunk in hunks(each.before, each.after)],
            }
            for each in graph.passes
        ],
        "traced": strings.add(graph.traced),
        "python": strings.add(bytecode.python if bytecode else None),
        "disassembly": strings.add(bytecode.disassembly if bytecode else None),
        "tapes": [_tape(graph, tape, strings) for tape in graph.tapes],
        "firstTape": typical and graph.tapes.index(typical[1]),
    }


def _step(step: Step, strings: _Strings) -> Json:
    if isinstance(step, Piece):
        return {
            "kind": "piece",
            "code": step.code,
            "ops": step.ops,
            "source": step.source,
            "lines": list(map(strings.add, step.lines)),
            "fx": strings.add(step.fx),
        }
    return {"kind": "split" if isinstance(step, Split) else "uncaptured", **asdict(step)}


def _outline(parts: Outline) -> list[int | Json]:
    items: list[int | Json] = []
    for part in parts:
        if isinstance(part, Repeat):
            items.append({"times": part.times, "body": _outline(part.body)})
        else:
            items.extend(part)
    return items


def _tape(graph: Graph, tape: Tape, strings: _Strings) -> Json:
    return {
        "id": str(tape.id),
        "graphs": tape.graphs,
        "tokens": tape.tokens,
        "inputs": tape.inputs,
        "seconds": tape.seconds,
        "poolBytes": tape.pool_bytes,
        "entries": [
            [
                entry.kind,
                strings.add(entry.name),
                strings.add(entry_name(graph, entry)),
                entry.steps,
            ]
            for entry in tape.entries
        ],
        "replays": tape.timing and tape.timing.replays,
        "host": tape.timing and tape.timing.host_us,
        "gpu": tape.timing and tape.timing.gpu_us,
        "hostTotal": host_us(tape),
        "gpuTotal": gpu_us(tape),
        "costs": [asdict(cost) for cost in costs(graph, tape)],
    }
