"""The dump of an uncompiled model: a graph for each distinct sequence of ops that it runs."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from graphsplit import _torch
from graphsplit.base.nesting import map_leaves, tensors_in
from graphsplit.base.tensors import is_ordinary
from graphsplit.breakable.listing import Listing, Point, Stretch
from graphsplit.declarations.options import Options
from graphsplit.errors import Reason
from graphsplit.fusion.discovery import Passes
from graphsplit.fusion.rewrite import FusionNotes
from graphsplit.reporting import rendering
from graphsplit.reporting.files import Text, never_raising
from graphsplit.reporting.sections import Section, TapeLog, fusion_fields, watched
from graphsplit.runtime.journal import Journal, Recorded
from graphsplit.runtime.log import Log
from graphsplit.runtime.tape import Tape


class ModelDump:
    def __init__(self, model: Callable[..., Any], options: Options) -> None:
        self._model, self._options = model, options
        self._sections: dict[Hashable, Section] = {}
        self._passes: dict[Hashable, dict[str, Any]] = {}
        self.latest = Section(model, "breakable", options)
        """What belongs to no run of the model goes here."""

    def journal(self, device: torch.device) -> Journal:
        return _DeviceJournal(self, device)

    def watching(self, passes: Passes, scope: str) -> Passes:
        def keep(fields: dict[str, Any]) -> None:
            # They run again for each size, and mostly to the same effect.
            key = scope, fields["name"], *(fields[x].count("\n") for x in ("before", "after"))
            self._passes.setdefault(key, fields)

        return watched(passes, scope, keep)

    def section_for(self, log: "_ModelLog", device: torch.device) -> Section:
        key = device, *[(*s.names,) if isinstance(s, Stretch) else s.name for s in log.steps]
        if key not in self._sections:
            section = Section(self._model, "breakable", self._options)
            section = self._sections[key] = section if self._sections else self.latest
            for fields in self._passes.values():
                section.write("pass", **fields)
            section.write("fusions", **fusion_fields(log.notes))
            section.write("steps", device=str(device), steps=log.step_fields())
        self.latest = self._sections[key]
        return self.latest


class _DeviceJournal(Journal):
    def __init__(self, dump: ModelDump, device: torch.device) -> None:
        self._dump, self._device = dump, device
        self._unfinished: _ModelLog | None = None

    def new_log(self) -> Log:
        self._unfinished = _ModelLog()
        return self._unfinished

    @never_raising
    def tried(self, log: Any) -> Section:  # type: ignore[override]
        self._unfinished = None
        return self._dump.section_for(log, self._device)

    def recorded(self, log: Any, tape: Tape, call: Recorded) -> Tape:
        section = self.tried(log)
        return (section and section.add_tape(log, tape, call, self._device)) or tape

    def failed(self, error: BaseException) -> None:
        if self._unfinished is not None and self._unfinished.steps:
            self.tried(self._unfinished)
        self._dump.latest.add_error(error)

    def fell_back(self, reason: Reason, headline: str, calls: int) -> None:
        self._dump.latest.add_fallback(reason, headline, calls)


class _ModelLog(Listing, TapeLog):
    def __init__(self) -> None:
        Listing.__init__(self)
        TapeLog.__init__(self)
        self.notes = FusionNotes()
        self._code: dict[int, _Code] = {}
        """By the position of a stretch."""

    def reached(self, step: Point) -> None:
        super().reached(step)
        self.note_step(len(self.steps) - 1, None if step.is_captured else step.name)

    def fused(self, notes: FusionNotes) -> None:
        self.notes = notes

    @never_raising
    def listed(self, stretch: Stretch, args: Any, kwargs: Any, result: Any) -> None:
        position = len(self.steps) - 1
        self.note_step(position)
        with _torch.without_function_modes():
            code = self._code.setdefault(position, _Code())
            code.add(stretch.names[-1], args, kwargs, result, stretch.sources[-1])

    def step_fields(self) -> list[dict[str, Any]]:
        codes = self.codes
        return [
            {"kind": "split", "op": step.name, "source": step.source}
            if isinstance(step, Point)
            else {
                "kind": "piece",
                "code": codes[(*step.names,)],
                "ops": len(step.names),
                "source": step.sources[0],
                "lines": [*dict.fromkeys(filter(None, step.sources))],
                "fx": self._code.get(position, _Code()).text(),
            }
            for position, step in enumerate(self.steps)
        ]


class _Code:
    """Views launch nothing, so a tensor goes by the name of its memory. None is kept alive."""

    def __init__(self) -> None:
        self._names: dict[int, str] = {}
        self._inputs: list[str] = []
        self._lines: list[str] = []

    def add(self, function: str, args: Any, kwargs: Any, result: Any, source: str | None) -> None:
        expression = rendering.call(function, *map_leaves(self._name_of, (args, kwargs)))
        given = set(map(_memory_of, tensors_in((args, kwargs))))
        results = [x for x in map(_memory_of, tensors_in(result)) if x not in given]
        name = f"{function.rpartition('::')[2].split('.')[:2][-1]}_{len(self._lines)}"
        for index, memory in enumerate(results):
            self._names[memory] = f"{name}[{index}]" if results[1:] else name
        self._lines.append(
            rendering.statement(name, result, expression, source)
            if results
            else rendering.statement("", None, expression, source)
        )

    def text(self) -> Text:
        return Text("".join(f"{line}\n" for line in [*self._inputs, *self._lines]))

    def _name_of(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        if (memory := _memory_of(leaf)) not in self._names:
            self._names[memory] = f"input_{len(self._inputs)}"
            self._inputs.append(f"{self._names[memory]}: {rendering.type_of(leaf)}")
        return rendering.Name(self._names[memory])


def _memory_of(tensor: Tensor) -> int:
    return _torch.storage_id(tensor) if is_ordinary(tensor) else id(tensor)
