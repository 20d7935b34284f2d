"""The listener that writes events to a dump, for both modes."""

import functools
import weakref
from collections.abc import Hashable, Mapping
from dataclasses import asdict
from typing import Any

import torch

from graphsplit.debug.attributes import attributes_text, bodies, module_names
from graphsplit.debug.dump_file import StoredText, never_raising
from graphsplit.debug.dump_section import DumpSection, write_new_counts
from graphsplit.debug.render import bytecode_texts, graph_text
from graphsplit.declarations import registry
from graphsplit.declarations.context import warm_up_memo
from graphsplit.declarations.options import Options
from graphsplit.errors import NOT_CAPTURING
from graphsplit.events import (
    BytecodeRewritten,
    CallSkipped,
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
    RanWithoutGraphs,
    Recompiling,
    Recorded,
    Replayed,
    StepInfo,
    StepsFound,
    Traced,
    WarmupStarted,
)
from graphsplit.fusion.discovery import Passes
from graphsplit.fusion.rewrite import Rewriting

# A line for each call would grow without end, so later counts are written as they grow by a share.
_EXACT_COUNTS, _COUNT_GROWTH = 16, 1.125
_OUTCOMES = Replayed, Recorded, WarmupStarted, FellBack, RanWithoutGraphs, CallSkipped
_WITHOUT_GRAPHS = "without graphs"


class Dump:
    """A writer of the events of one frame that Dynamo compiles, or of one uncompiled model.

    Each distinct graph gets a section of the file. A frame has one, and an uncompiled model has one
    for each sequence of ops that it runs.
    """

    def __init__(
        self, subject: Any, mode: str, options: Options, state: Mapping[str, Any], suffix: str = ""
    ) -> None:
        """The graphs are named after `subject`, and then `suffix`. `state` has their modules."""
        self._new_section = functools.partial(DumpSection, subject, mode, options, suffix)
        self._options, self._state = options, state
        self._calls = self._calls_when_written = 0
        self._tapes: weakref.WeakKeyDictionary[Any, tuple[DumpSection, int]]
        self._tapes = weakref.WeakKeyDictionary()
        """The section and the id of each tape."""
        self._sections: dict[Hashable, DumpSection] = {}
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
        # The calls of `warm_up` are not meant to replay, so they are counted apart.
        calls = int(warm_up_memo() is None)
        match event:
            case CallStarted():
                self._count_call(is_traffic=bool(calls))
            case Replayed(tape) if calls and tape in self._tapes:
                owner, number = self._tapes[tape]
                owner.count_replay(number)
            case CallSkipped(reason):
                self._count_call(is_traffic=bool(calls))
                section.add_fallback(reason, NOT_CAPTURING, calls)
            case RanWithoutGraphs(reason) if calls:
                section.add_fallback(reason, _WITHOUT_GRAPHS, 1)
            case FellBack(reason, headline):
                section.add_fallback(reason, headline, calls)
            case Noticed(reason, headline):
                section.add_fallback(reason, headline, 0)
            case Failed(error):
                section.add_error(error)
            case Recorded():
                self._tapes[event.tape] = section, section.add_tape(event)
            case StepsFound():
                self._add_steps(event)
            case PassRan():
                self._add_pass(event)
            case Recompiling(reasons) if reasons:
                section.preface = {"kind": "recompile", "reasons": reasons}
            case Traced(graph):
                self._write("traced", fx=graph_text(graph, module_names=module_names(self._state)))
            case GraphBroke(reason, source):
                self._write("graph_break", reason=reason, source=source)
            case PieceCompiled(code, source, seconds, was_cached):
                text = StoredText(source) or None
                self._write("code", code=code, inductor=text, seconds=seconds, cached=was_cached)
            case BytecodeRewritten(bytecode) if section.is_started:
                python, disassembly = bytecode_texts(bytecode)
                self._write("bytecode", python=python, disassembly=disassembly)
            case CompilationEnded(seconds, warm, missed, not_stored):
                # Dynamo keeps this object, which must not keep the frame's modules alive.
                self.lines_to_store, self._state = None, {}
                if section.is_started:
                    fields = {"warm": warm, "missed": missed, "not_stored": not_stored}
                    section.write("compiled", seconds=seconds, **fields)
        if isinstance(event, _OUTCOMES):
            self._write_counts_if_due()

    @never_raising
    def restore(self, lines: list[dict[str, Any]]) -> None:
        """Write the `lines_to_store` of the process that compiled the frame."""
        for line in lines:
            if line["kind"] == "code":
                line.update(seconds=0.0, cached=True)
            self._latest.write(**line)
            if line["kind"] == "steps":
                self._write_model(line["steps"], torch.device(line["device"]))

    def _count_call(self, *, is_traffic: bool) -> None:
        self._calls += is_traffic
        self._latest.count_call(is_traffic=is_traffic)

    def _write_counts_if_due(self) -> None:
        if self._calls <= _EXACT_COUNTS or self._calls >= _COUNT_GROWTH * self._calls_when_written:
            self._calls_when_written = self._calls
            write_new_counts()

    @never_raising
    def _write_model(self, steps: list[dict[str, Any]], device: torch.device) -> None:
        """Write what can change without a new trace, and so is never stored with one."""
        called = {step.get("op") for step in steps}
        points = registry.split_points(self._options).values()
        found = bodies([point for point in points if point.name in called], device)
        self._latest.write("model", attributes=attributes_text(self._state), bodies=found)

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
        if event.listing:
            self._write("traced", fx=StoredText(event.listing))
        steps = [*map(_step_fields, event.steps)]
        self._write("steps", device=str(event.device), steps=steps)
        self._write_model(steps, event.device)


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
