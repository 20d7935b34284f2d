"""Read one file of a dump into a `Run`, or say what is wrong with it."""

import codecs
import json
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import BinaryIO

from graphsplit.viewer import records
from graphsplit.viewer.errors import DamageError, ViewError
from graphsplit.viewer.fields import Fields
from graphsplit.viewer.records import Graph, Id, Run

FORMAT = "graphsplit-dump"
VERSION = 1
FILE_PATTERN = "run-*.jsonl"
DUMP_AGAIN = "run the model with GRAPHSPLIT_DUMP_DIR set to a folder, and view that folder."

# Enough for any command line. A checkpoint given by mistake is not read whole.
_LONGEST_HEADER = 1 << 22


def read_run(path: Path) -> Run:
    try:
        with path.open("rb") as file:
            return _read_lines(file, _read_header(file, path))
    except OSError as error:
        raise ViewError(f"cannot read {path}: {error.strerror}", "check its permissions.") from None


def _decode(line: bytes) -> object:
    try:
        # NaN is no JSON. As a string it fails each check for a number.
        return json.loads(line.decode(), parse_constant=str)
    except (ValueError, RecursionError):
        raise DamageError("it is not valid JSON") from None


def _damaged(path: Path, place: str, damage: DamageError) -> ViewError:
    return ViewError(f"{path} is damaged at {place}: {damage}", f"delete it, {DUMP_AGAIN}")


def _read_header(file: BinaryIO, path: Path) -> Run:
    line = file.readline(_LONGEST_HEADER).removeprefix(codecs.BOM_UTF8)
    if not line.strip() and not file.read(1):
        raise ViewError(f"{path} is empty", DUMP_AGAIN)
    try:
        header = Fields(_decode(line))
        if header.maybe(header.string, "format") != FORMAT:
            raise DamageError("it is not the header of a graphsplit dump")
        if (version := header.count("version")) > VERSION:
            raise ViewError(
                f"{path} is a dump of version {version}, and this graphsplit reads up to {VERSION}",
                "upgrade graphsplit.",
            )
        if version < 1:
            raise DamageError('"version" should be 1 or more')
        return Run(
            path=path,
            started=_moment(header.string("started")),
            pid=header.count("pid"),
            rank=header.maybe(header.count, "rank"),
            command=header.words("command", " "),
            versions={name: str(v) for name, v in header.mapping("versions").items() if v},
        )
    except DamageError as damage:
        raise _damaged(path, "line 1", damage) from None


def _moment(written: str) -> datetime:
    try:
        moment = datetime.fromisoformat(written)
    except ValueError:
        raise DamageError('"started" should be an ISO 8601 time') from None
    # Times with and without a zone cannot be ordered.
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _read_lines(file: BinaryIO, run: Run) -> Run:
    builder = _Builder(run)
    for number, line in enumerate(file, 2):
        if line.isspace():
            continue
        try:
            values = _decode(line)
        except DamageError as damage:
            if file.read().strip():
                raise _damaged(run.path, f"line {number}", damage) from None
            run.cut_short = True
            break
        try:
            builder.add(Fields(values))
        except DamageError as damage:
            raise _damaged(run.path, f"line {number}", damage) from None
    for graph in run.graphs:
        try:
            _check_positions(graph)
        except DamageError as damage:
            raise _damaged(run.path, f"graph {graph.id}", damage) from None
    return run


def _check_positions(graph: Graph) -> None:
    for tape in graph.tapes:
        if not graph.steps:
            # A graph may lack its steps. Its tapes are then shown by their names alone.
            tape.entries = [records.Entry(entry.kind, entry.name, ()) for entry in tape.entries]
        last = max((step for entry in tape.entries for step in entry.steps), default=-1)
        if last >= len(graph.steps):
            raise DamageError(f"tape {tape.id} runs step {last}, which the graph does not have")


class _Builder:
    """Adds each line after the header to a run."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._texts: dict[Id, str] = {}
        self._graphs: dict[Id, Graph] = {}
        self._parts: dict[str, Callable[[Graph, Fields], None]] = {
            "recompile": self._recompile,
            "traced": self._traced,
            "graph_break": self._graph_break,
            "pass": self._pass,
            "fusions": self._fusions,
            "steps": self._steps,
            "code": self._code,
            "bytecode": self._bytecode,
            "compiled": self._compiled,
            "error": self._error,
            "fallback": self._fallback,
            "tape": self._tape,
            "timing": self._timing,
        }

    def add(self, line: Fields) -> None:
        """Kinds that a later release adds are skipped."""
        kind = line.string("kind")
        if kind == "text":
            self._texts[line.id()] = line.string("text")
        elif kind == "file":
            self._run.files[line.string("path")] = self._text(line, "text")
        elif kind == "graph":
            self._graph(line)
        elif kind in self._parts:
            self._parts[kind](line.referent("graph", self._graphs, "graph"), line)

    def _text(self, line: Fields, name: str) -> str:
        return line.referent(name, self._texts, "text")

    def _maybe_text(self, line: Fields, name: str) -> str | None:
        return line.maybe(lambda name: self._text(line, name), name)

    def _graph(self, line: Fields) -> None:
        graph = Graph(
            line.id(),
            line.string("mode"),
            line.string("name"),
            line.source(),
            line.mapping("options"),
        )
        if graph.id in self._graphs:
            raise DamageError(f"there is a graph {graph.id} already")
        self._graphs[graph.id] = graph
        self._run.graphs.append(graph)

    def _recompile(self, graph: Graph, line: Fields) -> None:
        graph.recompile_reasons += line.strings("reasons")

    def _traced(self, graph: Graph, line: Fields) -> None:
        graph.traced = self._text(line, "fx")

    def _graph_break(self, graph: Graph, line: Fields) -> None:
        graph.graph_breaks.append(records.GraphBreak(line.string("reason"), line.source()))

    def _pass(self, graph: Graph, line: Fields) -> None:
        name, scope = line.string("name"), line.maybe(line.string, "scope")
        before, after = self._text(line, "before"), self._text(line, "after")
        graph.passes.append(records.Pass(name, scope, before, after))

    def _fusions(self, graph: Graph, line: Fields) -> None:
        graph.fusions += [
            records.Fusion(item.string("name"), item.string("op"), item.source())
            for item in line.objects("fusions")
        ]
        graph.near_misses += [
            records.NearMiss(
                item.string("name"), item.string("op"), item.source(), item.string("reason")
            )
            for item in line.objects("near_misses")
        ]

    def _steps(self, graph: Graph, line: Fields) -> None:
        graph.device = line.maybe(line.string, "device")
        graph.steps = list(map(self._step, line.objects("steps")))

    def _step(self, step: Fields) -> records.Step:
        kind = step.choice("kind", "piece", "split", "uncaptured")
        if kind == "piece":
            lines, fx = tuple(step.strings("lines")), self._text(step, "fx")
            return records.Piece(step.count("code"), step.count("ops"), step.source(), lines, fx)
        if kind == "split":
            return records.Split(step.string("op"), step.source())
        cause, fix = step.string("cause"), step.string("fix")
        return records.Uncaptured(step.string("op"), cause, fix, step.source())

    def _code(self, graph: Graph, line: Fields) -> None:
        graph.codes[line.count("code")] = records.Code(
            self._maybe_text(line, "inductor"), line.number("seconds"), line.flag("cached")
        )

    def _bytecode(self, graph: Graph, line: Fields) -> None:
        python, disassembly = self._maybe_text(line, "python"), self._text(line, "disassembly")
        graph.bytecode = records.Bytecode(python, disassembly)

    def _compiled(self, graph: Graph, line: Fields) -> None:
        graph.compilation = records.Compilation(
            line.number("seconds"),
            line.flag("warm"),
            line.maybe(line.string, "missed"),
            line.maybe(line.string, "not_stored"),
        )

    def _error(self, graph: Graph, line: Fields) -> None:
        stack, source = self._text(line, "traceback"), line.source()
        graph.errors.append(records.Failure(line.string("message"), stack, source))

    def _fallback(self, graph: Graph, line: Fields) -> None:
        headline, cause, source = line.string("headline"), line.string("cause"), line.source()
        latest = records.Fallback(headline, cause, line.string("fix"), source, line.count("calls"))
        for index, earlier in enumerate(graph.fallbacks):
            if (earlier.headline, earlier.cause, earlier.source) == (headline, cause, source):
                graph.fallbacks[index] = latest
                return
        graph.fallbacks.append(latest)

    def _tape(self, graph: Graph, line: Fields) -> None:
        entries = [
            records.Entry(
                entry.choice("kind", "graph", "call", "copy", "other"),
                entry.string("name"),
                tuple(entry.maybe(entry.counts, "steps") or ()),
            )
            for entry in line.objects("entries")
        ]
        tape = records.Tape(
            id=line.id(),
            graphs=line.string("graphs"),
            tokens=line.maybe(line.count, "tokens"),
            inputs=line.words("inputs", ", "),
            seconds=line.number("seconds"),
            pool_bytes=line.maybe(line.count, "pool_bytes"),
            entries=entries,
        )
        graph.tapes.append(tape)

    def _timing(self, graph: Graph, line: Fields) -> None:
        tape = line.referent("tape", {tape.id: tape for tape in graph.tapes}, "tape")
        host, gpu = line.numbers("host_us"), line.maybe(line.numbers, "gpu_us")
        if any(times is not None and len(times) != len(tape.entries) for times in (host, gpu)):
            raise DamageError(f"there should be one time for each entry of tape {tape.id}")
        tape.timing = records.Timing(line.count("replays"), host, gpu)
