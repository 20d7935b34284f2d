"""The listener that writes events to a dump, for both modes."""

import atexit
import functools
import traceback
import weakref
from collections.abc import Hashable
from dataclasses import asdict
from typing import Any

from graphsplit.debug.dump_file import DumpFile, StoredText, file_in, never_raising
from graphsplit.debug.render import bytecode_texts, graph_text
from graphsplit.debug.timing import TapeTimer
from graphsplit.declarations.options import Options
from graphsplit.errors import Reason
from graphsplit.events import (
    BytecodeRewritten,
    CallStarted,
    CompilationEnded,
    Event,
    EventStream,
    Failed,
    FellBack,
    GraphBroke,
    Noticed,
    PassRan,
    PieceCompiled,
    Recompiling,
    Recorded,
    Replayed,
    StepInfo,
    StepsFound,
    Traced,
)
from graphsplit.fusion.discovery import Passes
from graphsplit.fusion.rewrite import Rewriting
from graphsplit.utils.source import name_and_line, source_of_error

_MAX_ERRORS = 16
_sections_with_fallbacks: "weakref.WeakSet[_Section]" = weakref.WeakSet()


class Dump:
    """A writer of the events of one frame that Dynamo compiles, or of one uncompiled model.

    Each distinct graph gets a section of the file. A frame has one, and an uncompiled model has one
    for each sequence of ops that it runs.
    """

    def __init__(self, subject: Any, mode: str, options: Options, suffix: str = "") -> None:
        """The graphs are named after `subject`, and then `suffix`."""
        self._new_section = functools.partial(_Section, subject, mode, options, suffix)
        self._options = options
        self._sections: dict[Hashable, _Section] = {}
        self._latest = self._new_section()
        """The section for an event that names no graph."""
        self._scoped_passes: dict[Hashable, dict[str, Any]] = {}
        self.lines_to_store: list[dict[str, Any]] | None = [] if mode == "compiled" else None
        """The lines of a compilation so far, which a warm start could not write again itself."""

    @property
    def is_started(self) -> bool:
        return self._latest.is_started

    @never_raising
    def __call__(self, event: Event) -> None:
        section = self._latest
        match event:
            case CallStarted() | Replayed():
                return
            case FellBack(reason, headline):
                section.add_fallback(reason, headline, 1)
            case Noticed(reason, headline):
                section.add_fallback(reason, headline, 0)
            case Failed(error):
                section.add_error(error)
            case Recorded():
                section.add_tape(event)
            case StepsFound():
                self._add_steps(event)
            case PassRan():
                self._add_pass(event)
            case Recompiling(reasons) if reasons:
                section.preface = {"kind": "recompile", "reasons": reasons}
            case Traced(graph):
                self._write("traced", fx=graph_text(graph))
            case GraphBroke(reason, source):
                self._write("graph_break", reason=reason, source=source)
            case PieceCompiled(code, source, seconds, was_cached):
                text = StoredText(source) or None
                self._write("code", code=code, inductor=text, seconds=seconds, cached=was_cached)
            case BytecodeRewritten(bytecode) if section.is_started:
                python, disassembly = bytecode_texts(bytecode)
                self._write("bytecode", python=python, disassembly=disassembly)
            case CompilationEnded(seconds, warm, missed, not_stored):
                self.lines_to_store = None
                if section.is_started:
                    fields = {"warm": warm, "missed": missed, "not_stored": not_stored}
                    section.write("compiled", seconds=seconds, **fields)

    @never_raising
    def restore(self, lines: list[dict[str, Any]]) -> None:
        """Write the `lines_to_store` of the process that compiled the frame."""
        for line in lines:
            if line["kind"] == "code":
                line.update(seconds=0.0, cached=True)
            self._latest.write(**line)

    def _write(self, kind: str, **fields: Any) -> None:
        if self.lines_to_store is not None:
            self.lines_to_store.append({"kind": kind, **fields})
        self._latest.write(kind, **fields)

    def _add_pass(self, event: PassRan) -> None:
        before, after = StoredText(event.before), StoredText(event.after)
        fields = {"name": event.name, "scope": event.scope, "before": before, "after": after}
        if event.scope is None:
            self._write("pass", **fields)
        else:  # Its graph is not known yet. It runs again for each size, mostly to the same effect.
            key = event.scope, event.name, before.count("\n"), after.count("\n")
            self._scoped_passes.setdefault(key, fields)

    def _add_steps(self, event: StepsFound) -> None:
        if event.graph in self._sections:
            self._latest = self._sections[event.graph]
            return
        if self._sections:
            self._latest = self._new_section()
        self._sections[event.graph] = self._latest
        for fields in self._scoped_passes.values():
            self._write("pass", **fields)
        fusions, near_misses = event.notes.fusions, event.notes.near_misses
        self._write(
            "fusions", fusions=[*map(asdict, fusions)], near_misses=[*map(asdict, near_misses)]
        )
        self._write("steps", device=str(event.device), steps=[*map(_step_fields, event.steps)])


def _step_fields(step: StepInfo) -> dict[str, Any]:
    if step.kind == "piece":
        fields = {
            "kind": "piece",
            "code": step.code_id,
            "ops": step.op_count,
            "source": step.source,
        }
        return fields | {"lines": [*step.lines], "fx": StoredText(step.text)}
    why = {"cause": step.reason.cause, "fix": step.reason.fix} if step.reason else {}
    return {"kind": step.kind, "op": step.op, "source": step.source, **why}


class _Section:
    """The lines of one graph. The graph appears in the dump once it has a line."""

    def __init__(self, subject: Any, mode: str, options: Options, suffix: str) -> None:
        self._options, self._mode = options, mode
        name, self._source = name_and_line(subject)
        self._name = name + suffix
        self._file: DumpFile | None = None
        self._id = 0
        self.preface: dict[str, Any] | None = None
        """A line that is written before the first other line, and not at all without one."""
        self._fallbacks: dict[tuple[Reason, str], list[int]] = {}
        """The number of calls for each fallback, and the number that was last written."""
        self._errors: set[str] = set()

    @property
    def is_started(self) -> bool:
        return self._file is not None

    @never_raising
    def write(self, kind: str, **fields: Any) -> None:
        if self._file is None:
            self._file = file_in(str(self._options.dump_dir))
            self._id = next(self._file.ids)
            heading = {"mode": self._mode, "name": self._name, "source": self._source}
            options = _as_json(self._options)
            self._file.write({"kind": "graph", "id": self._id, **heading, "options": options})
            if self.preface is not None:
                self._file.write(self.preface | {"graph": self._id})
        self._file.write({"kind": kind, "graph": self._id, **fields})

    def add_error(self, error: BaseException) -> None:
        message = f"{type(error).__name__}: {str(error).strip()}"
        # A caller that retries would grow the dump without end.
        if message not in self._errors and len(self._errors) < _MAX_ERRORS:
            self._errors.add(message)
            stack = StoredText("".join(traceback.format_exception(error)))
            self.write("error", message=message, source=source_of_error(error), traceback=stack)

    def add_fallback(self, reason: Reason, headline: str, calls: int) -> None:
        counts = self._fallbacks.setdefault((reason, headline), [0, -1])
        counts[0] += calls
        _sections_with_fallbacks.add(self)
        # A line for each call would grow without end.
        if counts[0] > counts[1] and (counts[0] <= 16 or counts[0] >= 2 * counts[1]):
            self.write_fallbacks()

    def write_fallbacks(self) -> None:
        """Write each fallback whose count has changed."""
        for (reason, headline), counts in list(self._fallbacks.items()):
            if counts[0] != counts[1]:
                counts[1] = counts[0]
                self.write("fallback", headline=headline, **asdict(reason), calls=counts[0])

    def add_tape(self, event: Recorded) -> None:
        """Write a new tape, and start to time it if the options ask for that."""
        if self._file is None:
            return
        number = next(self._file.ids)
        self.write(
            "tape",
            id=number,
            graphs="full" if event.is_full_graph else "piecewise",
            tokens=event.bucket,
            inputs=event.inputs,
            seconds=event.seconds,
            pool_bytes=event.pool.size(),
            entries=[*map(asdict, event.entries)],
        )

        def report(replays: int, host: list[float], gpu: list[float] | None) -> None:
            self.write("timing", tape=number, replays=replays, host_us=host, gpu_us=gpu)

        if self._options.dump_timings:
            is_on_gpu = event.device.type == "cuda" and not self._options.simulate
            TapeTimer(event.tape, event.device if is_on_gpu else None, report)


def reporting_passes(passes: Passes, scope: str | None, events: EventStream) -> Passes:
    """Return the same passes, for one graph. Each emits `PassRan` if a listener wants that."""
    texts: list[StoredText | None] = []

    def run(name: str, rewriting: Rewriting) -> None:
        render = never_raising(functools.partial(graph_text, rewriting.graph))
        before = texts.pop() if texts else render()
        try:
            passes[name](rewriting)
        finally:
            texts.append(after := render())
            if before and after:
                events.emit(PassRan(name, scope, before, after))

    return {name: functools.partial(run, name) for name in passes} if events.is_detailed else passes


def _as_json(options: Options) -> dict[str, Any]:
    return options.affecting_code | {
        "split_ops": [target.name for target in options.split_ops],
        "token_dims": {
            str(name): [*dims] if dims[1:] else dims[0] for name, dims in options.token_dims
        },
    }


@atexit.register
def _write_last_counts() -> None:
    for section in list(_sections_with_fallbacks):
        section.write_fallbacks()
