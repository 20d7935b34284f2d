"""Write a run as one offline web page, which holds its own style, scripts and data."""

import base64
import fnmatch
import hashlib
import json
import os
from collections import Counter
from dataclasses import asdict
from pathlib import Path

from graphsplit.viewer.diff_report import DiffReport
from graphsplit.viewer.notices import notices, verdict
from graphsplit.viewer.reader import ViewError
from graphsplit.viewer.repeats import Outline, RepeatedBlock, hunks, outline
from graphsplit.viewer.schema import (
    FILE_PATTERN,
    FORMAT,
    DumpFolder,
    GraphRecord,
    PieceRecord,
    RunRecord,
    SplitRecord,
    StepRecord,
    TapeRecord,
)
from graphsplit.viewer.summary import Json, describe_run
from graphsplit.viewer.times import (
    costs,
    entry_name,
    gpu_us,
    host_us,
    missing_times,
    run_costs,
    typical_tape,
)
from graphsplit.viewer.words import graph_names

_ASSETS = Path(__file__).parent / "assets"
# The scripts share one scope, and `main` starts the page.
_SCRIPTS = ("basics", "listing", "strip", "step", "overview", "tabs", "search", "address", "main")

_PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>graphsplit</title>
<style>{style}</style>
</head>
<body>
<noscript>This page needs JavaScript.</noscript>
<script id="content" type="application/json">{content}</script>
<script>{script}</script>
</body>
</html>
"""


def export(dump: DumpFolder, path: Path, diff: DiffReport | None = None) -> None:
    """Write the page of a run. With `diff`, it opens on what has changed since another."""
    try:
        if _belongs_to_a_dump(path):
            raise ViewError(
                f"{path} is a dump file, or is named like one",
                "give --html another name, such as dump.html.",
            )
        # Write bytes, since translated line endings would not match the hashes.
        path.write_bytes(_page(dump, diff).encode())
    except BrokenPipeError:
        raise
    except OSError as error:
        raise ViewError(
            f"cannot write {path}: {error.strerror}",
            "give --html a file in a folder that exists and can be written to.",
        ) from None


def _belongs_to_a_dump(path: Path) -> bool:
    """Whether a file is a dump, by its name or its first line, so links and renamed files count."""
    if fnmatch.fnmatch(os.path.basename(os.path.realpath(path)), FILE_PATTERN):
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return FORMAT.encode() in file.readline(1 << 20)


def _page(dump: DumpFolder, diff: DiffReport | None) -> str:
    style = (_ASSETS / "page.css").read_text("utf-8")
    scripts = ((_ASSETS / f"{name}.js").read_text("utf-8") for name in _SCRIPTS)
    script = "\n".join(['"use strict";', *scripts])
    policy = (
        f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}; "
        "base-uri 'none'; form-action 'none'"
    )
    # ASCII with no "<" cannot end its element, open a comment, or fail to encode.
    data = _page_content(dump) | {"diff": diff and asdict(diff)}
    content = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return _PAGE.format(policy=policy, style=style, content=content, script=script)


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


class _StringTable:
    """Stores each long or frequent string once. The page refers to it by its position."""

    def __init__(self) -> None:
        self.positions: dict[str, int] = {}

    def add(self, string: str | None) -> int | None:
        return None if string is None else self.positions.setdefault(string, len(self.positions))


def _page_content(dump: DumpFolder) -> Json:
    """Return the data that the page's scripts read. Unlike the summary, it may change freely."""
    run, strings = dump.run, _StringTable()
    typical, found = typical_tape(run.graphs), verdict(run, run.graphs)
    first = typical[0] if typical else max(run.graphs, key=lambda graph: len(graph.steps))
    return {
        "run": describe_run(run),
        "equalRuns": [other.path.name for other in dump.equal],
        "differentRuns": [other.path.name for other in dump.different],
        "warnings": dump.warnings,
        "poolBytes": run.pool_bytes,
        "notices": [*map(asdict, found.first_among(notices(run, run.graphs)))],
        "costs": [vars(x) | {"graph": run.graphs.index(x.graph)} for x in run_costs(run)],
        "missingTimes": missing_times(run),
        "files": [[path, strings.add(text)] for path, text in run.files.items()],
        "graphs": [_graph(run, graph, strings) for graph in run.graphs],
        "firstGraph": run.graphs.index(first),
        "strings": list(strings.positions),
    }


def _graph(run: RunRecord, graph: GraphRecord, strings: _StringTable) -> Json:
    typical, bytecode = typical_tape([graph]), graph.bytecode
    return {
        "id": str(graph.id),
        "mode": graph.mode,
        "name": graph.name,
        "source": graph.source,
        "device": graph.device,
        "options": [[name, repr(value)] for name, value in graph.options.items()],
        "compiled": graph.compilation and asdict(graph.compilation),
        "worst": next((asdict(x) for x in notices(run, [graph]) if x.level != "note"), None),
        "whyNoTape": None if graph.tapes else _why_no_tape(run, graph),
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


def _why_no_tape(run: RunRecord, graph: GraphRecord) -> str:
    if not graph.steps and graph.graph_breaks and graph.bytecode:
        return "There is nothing to record before this function's graph break."
    # In breakable mode, one function has a graph for each sequence of ops that it ran.
    same = [
        other for other in run.graphs if (other.name, other.source) == (graph.name, graph.source)
    ]
    recorded = [other.id for other in same if other.tapes]
    if recorded and not (graph.fallbacks or graph.errors):
        return (
            f"This graph did not run twice at one shape. See {graph_names(recorded)} for its tapes."
        )
    why = verdict(run, [graph] if recorded else same).obstacle
    return (
        f"No tape was recorded: {why.cause} {f'Fix: {why.fix}' if why.fix else ''}" if why else ""
    )


def _step(step: StepRecord, strings: _StringTable) -> Json:
    if isinstance(step, PieceRecord):
        return {
            "kind": "piece",
            "code": step.code,
            "ops": step.ops,
            "source": step.source,
            "lines": list(map(strings.add, step.lines)),
            "fx": strings.add(step.fx),
        }
    return {"kind": "split" if isinstance(step, SplitRecord) else "uncaptured", **asdict(step)}


def _outline(parts: Outline) -> list[int | Json]:
    items: list[int | Json] = []
    for part in parts:
        if isinstance(part, RepeatedBlock):
            items.append({"times": part.times, "body": _outline(part.body)})
        else:
            items.extend(part)
    return items


def _tape(graph: GraphRecord, tape: TapeRecord, strings: _StringTable) -> Json:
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
        "allReplays": None if graph.calls is None else tape.replays,
        "replays": tape.timing and tape.timing.replays,
        "host": tape.timing and tape.timing.host_us,
        "gpu": tape.timing and tape.timing.gpu_us,
        "hostTotal": host_us(tape),
        "gpuTotal": gpu_us(tape),
        "costs": [asdict(cost) for cost in costs(graph, tape)],
    }
