"""Read the file of one run into records, or say what is wrong with it."""

import codecs
import json
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from graphsplit.viewer import schema
from graphsplit.viewer.schema import FORMAT, VERSION, GraphRecord, RecordId, RunRecord

T = TypeVar("T")

# Far above any real count or time, and low enough that sums stay finite.
_LARGEST = 2**62


DUMP_AGAIN = "run the model with GRAPHSPLIT_DUMP_DIR set to a folder, and view that folder."

# This is enough for any command line, and a checkpoint given by mistake is not read whole.
_LONGEST_HEADER = 1 << 22


class ViewError(Exception):
    """An error that the command reports in place of a traceback.

    It is not a `GraphsplitError`: that module imports torch, and this error never leaves the
    command.
    """

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(cause)
        self.cause, self.fix = cause, fix


class FormatError(Exception):
    """A part of a file breaks the format. The reader adds which file and line."""


def _is_string(value: object) -> bool:
    return isinstance(value, str)


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < _LARGEST


def _is_number(value: object) -> bool:
    return _is_count(value) or (type(value) is float and 0 <= value < _LARGEST)


class JsonFields:
    """Typed access to one JSON object, so that no code after the reader meets a bad value."""

    def __init__(self, values: object) -> None:
        if not isinstance(values, dict):
            raise FormatError("a JSON object was expected")
        self._values = values

    def maybe(self, read: Callable[[str], T], name: str) -> T | None:
        """Read a field that may be null or missing."""
        return None if self._values.get(name) is None else read(name)

    def string(self, name: str) -> str:
        return self._one(name, _is_string, "a string")

    def strings(self, name: str) -> list[str]:
        return self._many(name, _is_string, "strings")

    def count(self, name: str) -> int:
        return self._one(name, _is_count, "a whole number, 0 or more")

    def counts(self, name: str) -> list[int]:
        return self._many(name, _is_count, "whole numbers, 0 or more")

    def number(self, name: str) -> float:
        return self._one(name, _is_number, "a number, 0 or more")

    def numbers(self, name: str) -> list[float]:
        return self._many(name, _is_number, "numbers, 0 or more")

    def flag(self, name: str) -> bool:
        return self._one(name, lambda value: isinstance(value, bool), "true or false")

    def choice(self, name: str, *choices: str) -> str:
        return self._one(name, choices.__contains__, f"one of {', '.join(choices)}")

    def mapping(self, name: str) -> dict[str, Any]:
        return self._one(name, lambda value: isinstance(value, dict), "an object")

    def objects(self, name: str) -> list["JsonFields"]:
        return list(
            map(JsonFields, self._many(name, lambda item: isinstance(item, dict), "objects"))
        )

    def words(self, name: str, separator: str) -> str:
        """Read a string, or a list of strings to join."""
        if isinstance(self._values.get(name), list):
            return separator.join(self.strings(name))
        return self.string(name)

    def source(self) -> str | None:
        return self.maybe(self.string, "source")

    def id(self, name: str = "id") -> RecordId:
        return self._one(name, lambda value: _is_count(value) or _is_string(value), "an id")

    def referent(self, name: str, known: Mapping[RecordId, T], kind: str) -> T:
        """Read an id, and return the earlier record that it refers to."""
        if (key := self.id(name)) not in known:
            raise FormatError(f'"{name}" refers to {kind} {key!r:.40}, which no earlier line holds')
        return known[key]

    def _one(self, name: str, fits: Callable[[Any], bool], expected: str) -> Any:
        if name not in self._values:
            raise FormatError(f'"{name}" is missing')
        if not fits(self._values[name]):
            raise FormatError(f'"{name}" should be {expected}')
        return self._values[name]

    def _many(self, name: str, fits: Callable[[Any], bool], expected: str) -> list[Any]:
        return self._one(
            name,
            lambda value: isinstance(value, list) and all(map(fits, value)),
            f"a list of {expected}",
        )


def read_run(path: Path) -> RunRecord:
    try:
        with path.open("rb") as file:
            return _read_lines(file, _read_header(file, path))
    except OSError as error:
        raise ViewError(f"cannot read {path}: {error.strerror}", "check its permissions.") from None


def _decode(line: bytes) -> object:
    try:
        # NaN is not valid JSON. As a string, it fails each check for a number.
        return json.loads(line.decode(), parse_constant=str)
    except (ValueError, RecursionError):
        raise FormatError("it is not valid JSON") from None


def _damaged(path: Path, place: str, error: FormatError) -> ViewError:
    return ViewError(f"{path} is damaged at {place}: {error}", f"delete it, {DUMP_AGAIN}")


def _read_header(file: BinaryIO, path: Path) -> RunRecord:
    line = file.readline(_LONGEST_HEADER).removeprefix(codecs.BOM_UTF8)
    if not line.strip() and not file.read(1):
        raise ViewError(f"{path} is empty", DUMP_AGAIN)
    try:
        header = JsonFields(_decode(line))
        if header.maybe(header.string, "format") != FORMAT:
            raise FormatError("it is not the header of a graphsplit dump")
        if (version := header.count("version")) > VERSION:
            raise ViewError(
                f"{path} is a dump of version {version}, and this graphsplit reads up to {VERSION}",
                "upgrade graphsplit.",
            )
        if version < 1:
            raise FormatError('"version" should be 1 or more')
        return RunRecord(
            path=path,
            started=_parse_time(header.string("started")),
            pid=header.count("pid"),
            rank=header.maybe(header.count, "rank"),
            command=header.words("command", " "),
            versions={name: str(v) for name, v in header.mapping("versions").items() if v},
        )
    except FormatError as error:
        raise _damaged(path, "line 1", error) from None


def _parse_time(written: str) -> datetime:
    try:
        moment = datetime.fromisoformat(written)
    except ValueError:
        raise FormatError('"started" should be an ISO 8601 time') from None
    # Times with and without a zone cannot be ordered.
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _read_lines(file: BinaryIO, run: RunRecord) -> RunRecord:
    builder = _RunBuilder(run)
    for number, line in enumerate(file, 2):
        if line.isspace():
            continue
        try:
            values = _decode(line)
        except FormatError as error:
            if file.read().strip():
                raise _damaged(run.path, f"line {number}", error) from None
            run.is_truncated = True
            break
        try:
            builder.add(JsonFields(values))
        except FormatError as error:
            raise _damaged(run.path, f"line {number}", error) from None
    for graph in run.graphs:
        try:
            _check_positions(graph)
        except FormatError as error:
            raise _damaged(run.path, f"graph {graph.id}", error) from None
    return run


def _check_positions(graph: GraphRecord) -> None:
    for tape in graph.tapes:
        if not graph.steps:
            # A graph may lack its steps. Its tapes are then shown by their names alone.
            tape.entries = [
                schema.EntryRecord(entry.kind, entry.name, ()) for entry in tape.entries
            ]
        last = max((step for entry in tape.entries for step in entry.steps), default=-1)
        if last >= len(graph.steps):
            raise FormatError(f"tape {tape.id} runs step {last}, which the graph does not have")


class _RunBuilder:
    """Adds each line after the header to a run."""

    def __init__(self, run: RunRecord) -> None:
        self._run = run
        self._texts: dict[RecordId, str] = {}
        self._graphs: dict[RecordId, GraphRecord] = {}
        self._parts: dict[str, Callable[[GraphRecord, JsonFields], None]] = {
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
            "calls": self._calls,
            "model": self._model,
        }

    def add(self, line: JsonFields) -> None:
        """Add one line. A kind of line that a later release adds is skipped."""
        kind = line.string("kind")
        if kind == "text":
            self._texts[line.id()] = line.string("text")
        elif kind == "file":
            self._run.files[line.string("path")] = self._text(line, "text")
        elif kind == "graph":
            self._graph(line)
        elif kind in self._parts:
            self._parts[kind](line.referent("graph", self._graphs, "graph"), line)

    def _text(self, line: JsonFields, name: str) -> str:
        return line.referent(name, self._texts, "text")

    def _maybe_text(self, line: JsonFields, name: str) -> str | None:
        return line.maybe(lambda name: self._text(line, name), name)

    def _graph(self, line: JsonFields) -> None:
        graph = GraphRecord(
            line.id(),
            line.string("mode"),
            line.string("name"),
            line.source(),
            line.mapping("options"),
        )
        if graph.id in self._graphs:
            raise FormatError(f"there is a graph {graph.id} already")
        self._graphs[graph.id] = graph
        self._run.graphs.append(graph)

    def _recompile(self, graph: GraphRecord, line: JsonFields) -> None:
        graph.recompile_reasons += line.strings("reasons")

    def _traced(self, graph: GraphRecord, line: JsonFields) -> None:
        graph.traced = self._text(line, "fx")

    def _graph_break(self, graph: GraphRecord, line: JsonFields) -> None:
        graph.graph_breaks.append(schema.GraphBreakRecord(line.string("reason"), line.source()))

    def _pass(self, graph: GraphRecord, line: JsonFields) -> None:
        name, scope = line.string("name"), line.maybe(line.string, "scope")
        before, after = self._text(line, "before"), self._text(line, "after")
        graph.passes.append(schema.PassRecord(name, scope, before, after))

    def _fusions(self, graph: GraphRecord, line: JsonFields) -> None:
        graph.fusions += [
            schema.FusionRecord(item.string("name"), item.string("op"), item.source())
            for item in line.objects("fusions")
        ]
        graph.near_misses += [
            schema.NearMissRecord(
                item.string("name"), item.string("op"), item.source(), item.string("reason")
            )
            for item in line.objects("near_misses")
        ]

    def _steps(self, graph: GraphRecord, line: JsonFields) -> None:
        graph.device = line.maybe(line.string, "device")
        graph.steps = list(map(self._step, line.objects("steps")))

    def _step(self, step: JsonFields) -> schema.StepRecord:
        kind = step.choice("kind", "piece", "split", "uncaptured")
        if kind == "piece":
            lines, fx = tuple(step.strings("lines")), self._text(step, "fx")
            return schema.PieceRecord(
                step.count("code"), step.count("ops"), step.source(), lines, fx
            )
        if kind == "split":
            return schema.SplitRecord(step.string("op"), step.source())
        cause, fix = step.string("cause"), step.string("fix")
        return schema.UncapturedRecord(step.string("op"), cause, fix, step.source())

    def _code(self, graph: GraphRecord, line: JsonFields) -> None:
        graph.codes[line.count("code")] = schema.CodeRecord(
            self._maybe_text(line, "inductor"), line.number("seconds"), line.flag("cached")
        )

    def _bytecode(self, graph: GraphRecord, line: JsonFields) -> None:
        python, disassembly = self._maybe_text(line, "python"), self._text(line, "disassembly")
        graph.bytecode = schema.BytecodeRecord(python, disassembly)

    def _compiled(self, graph: GraphRecord, line: JsonFields) -> None:
        graph.compilation = schema.CompilationRecord(
            line.number("seconds"),
            line.flag("warm"),
            line.maybe(line.string, "missed"),
            line.maybe(line.string, "not_stored"),
        )

    def _error(self, graph: GraphRecord, line: JsonFields) -> None:
        stack, source = self._text(line, "traceback"), line.source()
        graph.errors.append(schema.ErrorRecord(line.string("message"), stack, source))

    def _fallback(self, graph: GraphRecord, line: JsonFields) -> None:
        headline, cause, source = line.string("headline"), line.string("cause"), line.source()
        latest = schema.FallbackRecord(
            headline, cause, line.string("fix"), source, line.count("calls")
        )
        for index, earlier in enumerate(graph.fallbacks):
            if (earlier.headline, earlier.cause, earlier.source) == (headline, cause, source):
                graph.fallbacks[index] = latest
                return
        graph.fallbacks.append(latest)

    def _tape(self, graph: GraphRecord, line: JsonFields) -> None:
        entries = [
            schema.EntryRecord(
                entry.choice("kind", "graph", "call", "copy", "other"),
                entry.string("name"),
                tuple(entry.maybe(entry.counts, "steps") or ()),
            )
            for entry in line.objects("entries")
        ]
        tape = schema.TapeRecord(
            id=line.id(),
            graphs=line.string("graphs"),
            tokens=line.maybe(line.count, "tokens"),
            inputs=line.words("inputs", ", "),
            seconds=line.number("seconds"),
            pool_bytes=line.maybe(line.count, "pool_bytes"),
            entries=entries,
        )
        graph.tapes.append(tape)

    def _timing(self, graph: GraphRecord, line: JsonFields) -> None:
        tape = line.referent("tape", {tape.id: tape for tape in graph.tapes}, "tape")
        host, gpu = line.numbers("host_us"), line.maybe(line.numbers, "gpu_us")
        if any(times is not None and len(times) != len(tape.entries) for times in (host, gpu)):
            raise FormatError(f"there should be one time for each entry of tape {tape.id}")
        tape.timing = schema.TimingRecord(line.count("replays"), host, gpu)

    def _calls(self, graph: GraphRecord, line: JsonFields) -> None:
        graph.calls, tapes = line.count("calls"), {tape.id: tape for tape in graph.tapes}
        graph.warm_up_calls = line.maybe(line.count, "warm_up") or 0
        for item in line.objects("replays"):
            if (tape := tapes.get(item.id("tape"))) is not None:
                tape.replays = item.count("count")

    def _model(self, graph: GraphRecord, line: JsonFields) -> None:
        lines = (each.partition(" = ") for each in self._text(line, "attributes").splitlines())
        graph.attributes = {path: value for path, _, value in lines}
        graph.bodies = {x.string("op"): self._text(x, "text") for x in line.objects("bodies")}
