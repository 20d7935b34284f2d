"""The dump of one frame that Dynamo compiles."""

import functools
from collections.abc import Callable
from types import CodeType
from typing import Any, Concatenate, ParamSpec

import torch
from torch import fx

from graphsplit._torch.frames import Frame
from graphsplit.base.nodes import calls
from graphsplit.base.source import source_of_node, source_of_stack
from graphsplit.compiled.codegen import Code
from graphsplit.compiled.planning import Plan
from graphsplit.compiled.programs.program import Program
from graphsplit.compiled.programs.steps import Call, Piece, Role
from graphsplit.declarations.options import Options
from graphsplit.errors import Reason
from graphsplit.fusion.discovery import Passes
from graphsplit.reporting.files import Text, never_raising
from graphsplit.reporting.rendering import bytecode_texts, graph_text
from graphsplit.reporting.sections import Section, TapeLog, fusion_fields, watched
from graphsplit.runtime.journal import Journal, Recorded
from graphsplit.runtime.log import Log
from graphsplit.runtime.tape import Tape

_P = ParamSpec("_P")


def _if_dumping(
    method: Callable[Concatenate["FrameDump", _P], None],
) -> Callable[Concatenate["FrameDump", _P], None]:
    @functools.wraps(method)
    def guarded(self: "FrameDump", /, *args: _P.args, **kwargs: _P.kwargs) -> None:
        if self.lines_to_store is not None:
            never_raising(method)(self, *args, **kwargs)

    return guarded


class FrameDump(Journal):
    """Without a `dump_dir` it does nothing."""

    def __init__(self, subject: Any, options: Options) -> None:
        self._section = Section(subject, "compiled", options)
        self._positions: dict[int, int] = {}
        """Of the steps that are shown, by id."""
        self._device = torch.device("cpu")
        self.lines_to_store: list[dict[str, Any]] | None = [] if options.dump_dir else None
        """Those that a process could not write if it skipped Dynamo."""

    def _write(self, kind: str, **fields: Any) -> None:
        if self.lines_to_store is not None:
            self.lines_to_store.append({"kind": kind, **fields})
            self._section.write(kind, **fields)

    @_if_dumping
    def recompiling(self, reasons: list[str]) -> None:
        if reasons:
            self._section.preface = {"kind": "recompile", "reasons": reasons}

    @_if_dumping
    def traced(self, graph: fx.GraphModule) -> None:
        self._write("traced", fx=graph_text(graph.graph))

    def watching(self, passes: Passes) -> Passes:
        if self.lines_to_store is None:
            return passes
        return watched(passes, None, lambda fields: self._write("pass", **fields))

    @_if_dumping
    def planned(self, plan: Plan) -> None:
        if (program := plan.program) is not None:
            numbers = program.code_numbers
            steps = [_step_fields(step, numbers) for step in self._follow(program)]
            self._write("fusions", **fusion_fields(program.notes))
            self._write("steps", device=str(program.device), steps=steps)

    @_if_dumping
    def compiled_piece(self, number: int, code: Code) -> None:
        source = Text(code.artifact.source) or None
        self._write(
            "code", code=number, inductor=source, seconds=code.seconds, cached=code.was_cached
        )

    @_if_dumping
    def broke(self, frame: Frame) -> None:
        if frame.subject is not frame.code and frame.bytecode and not self._section.is_started:
            return  # This frame only calls the model, whose own frame will meet the break again.
        breaks = [(reason, source_of_stack(stack)) for reason, stack in frame.breaks]
        for reason, source in dict.fromkeys(breaks):
            self._write("graph_break", reason=reason.strip(), source=source)

    @_if_dumping
    def rewrote(self, bytecode: CodeType | None) -> None:
        if bytecode is not None and self._section.is_started:
            python, disassembly = bytecode_texts(bytecode)
            self._write("bytecode", python=python, disassembly=disassembly)

    @_if_dumping
    def restore(self, lines: list[dict[str, Any]], program: Program) -> None:
        self._follow(program)
        for line in lines:
            if line["kind"] == "code":
                line.update(seconds=0.0, cached=True)
            self._section.write(**line)

    @_if_dumping
    def finished(
        self, seconds: float, is_warm: bool, missed: str | None, not_stored: str | None
    ) -> None:
        self.lines_to_store = []
        if self._section.is_started:
            self._section.write(
                "compiled", seconds=seconds, warm=is_warm, missed=missed, not_stored=not_stored
            )

    def _follow(self, program: Program) -> list[Piece | Call]:
        shown = [
            step
            for step in program.steps
            if isinstance(step, Piece) or (isinstance(step, Call) and step.role is Role.EAGER)
        ]
        self._positions = {id(step): position for position, step in enumerate(shown)}
        self._device = program.device
        return shown

    def new_log(self) -> Log:
        return Log() if self.lines_to_store is None else _ProgramLog(self._positions)

    def recorded(self, log: Log, tape: Tape, call: Recorded) -> Tape:
        if not isinstance(log, TapeLog):
            return tape
        return self._section.add_tape(log, tape, call, self._device) or tape

    @_if_dumping
    def failed(self, error: BaseException) -> None:
        self._section.add_error(error)

    @_if_dumping
    def fell_back(self, reason: Reason, headline: str, calls: int) -> None:
        self._section.add_fallback(reason, headline, calls)


class _ProgramLog(TapeLog):
    def __init__(self, positions: dict[int, int]) -> None:
        super().__init__()
        self._positions = positions

    def reached(self, step: Any) -> None:
        if (position := self._positions.get(id(step))) is not None:
            self.note_step(position, step.name if isinstance(step, Call) else None)


def _step_fields(step: Piece | Call, numbers: dict[Any, int]) -> dict[str, Any]:
    if isinstance(step, Piece):
        lines = dict.fromkeys(filter(None, map(source_of_node, calls(step.module.graph))))
        return {
            "kind": "piece",
            "code": numbers[step.fingerprint],
            "ops": step.op_count,
            "source": step.source,
            "lines": [*lines],
            "fx": graph_text(step.module.graph, renumbered=True),
        }
    fields = {"kind": "split", "op": step.name, "source": step.source}
    if step.reason is None:
        return fields
    return fields | {"kind": "uncaptured", "cause": step.reason.cause, "fix": step.reason.fix}
