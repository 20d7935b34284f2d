"""Describe what an uncompiled model runs: its split points, and the launches between them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from graphsplit import _torch
from graphsplit.debug import render
from graphsplit.debug.dump_file import StoredText, never_raising
from graphsplit.errors import Reason
from graphsplit.events import StepInfo, StepsFound
from graphsplit.fusion.rewrite import FusionNotes
from graphsplit.runtime.executor import CheckedRun
from graphsplit.utils.nesting import map_leaves, tensors_in
from graphsplit.utils.source import calling_line
from graphsplit.utils.targets import sole_overload
from graphsplit.utils.tensors import is_ordinary


@dataclass
class _Segment:
    """The launches between two split points."""

    names: list[str] = field(default_factory=list)
    sources: list[str | None] = field(default_factory=list)
    code: "_Listing" = field(default_factory=lambda: _Listing())


class StepLog:
    """Lists the steps of one warm-up run or recording, for a dump or for `explain`."""

    def __init__(self, run: CheckedRun) -> None:
        self._run = run
        self._steps: list[StepInfo | _Segment] = []
        self._segment: _Segment | None = None
        self._next_name: str | None = None
        self._in_split_point = False

    @property
    def is_empty(self) -> bool:
        return not self._steps

    def split_point(self, name: str, source: str | None, *, is_captured: bool) -> None:
        """Add a call of a split point. `is_captured` says that it is inside a full graph."""
        self._segment, self._in_split_point = None, is_captured
        self._steps.append(StepInfo("split", source, name))
        self._run.reached(len(self._steps) - 1, None if is_captured else name)

    def automatic_cut(self, name: str, reason: Reason) -> None:
        """Add a call that runs between graphs though it is no split point."""
        self._segment = None
        self._steps.append(StepInfo("uncaptured", reason.source, name, reason))
        self._run.reached(len(self._steps) - 1, name)

    def calling(self, function: Callable[..., Any]) -> None:
        """Note that the next launch is a call of this function as a whole."""
        self._next_name = call_name(function)

    def launched(self, function: Callable[..., Any], args: Any, kwargs: Any, result: Any) -> None:
        """Add a launch to the current segment, unless it is a captured split point's own."""
        name, self._next_name = self._next_name or call_name(function), None
        if self._in_split_point:
            self._in_split_point = False
            return
        if self._segment is None:
            self._steps.append(segment := _Segment())
            self._segment = segment
        self._segment.names.append(name := name.removesuffix(".default"))
        self._segment.sources.append(source := calling_line())
        self._run.reached(len(self._steps) - 1)
        with _torch.without_function_modes():
            self._segment.code.add(name, args, kwargs, result, source)

    def steps_found(self, notes: FusionNotes) -> StepsFound:
        """Return the event that lists the steps. Segments with the same ops share a code id."""
        code_ids: dict[tuple[str, ...], int] = {}
        steps = [
            step
            if isinstance(step, StepInfo)
            else StepInfo(
                "piece",
                step.sources[0],
                code_id=code_ids.setdefault((*step.names,), len(code_ids)),
                op_count=len(step.names),
                lines=[*dict.fromkeys(filter(None, step.sources))],
                text=step.code.text(),
            )
            for step in self._steps
        ]
        device = self._run.device.device
        graph_key = device, *[s.op if isinstance(s, StepInfo) else (*s.names,) for s in self._steps]
        return StepsFound(graph_key, steps, notes, device, [*self._run.scope.found])


def call_name(function: Any) -> str:
    """Return the name of an op or a function, as a report shows it."""
    op = sole_overload(function)
    return str(op) if op else getattr(function, "__qualname__", type(function).__name__)


class _Listing:
    """The launches of a segment as text. It keeps no tensor alive.

    Views launch nothing, so a tensor is named after its storage.
    """

    def __init__(self) -> None:
        self._names: dict[int, str] = {}
        self._inputs: list[str] = []
        self._lines: list[str] = []

    @never_raising
    def add(self, function: str, args: Any, kwargs: Any, result: Any, source: str | None) -> None:
        expression = render.call(function, *map_leaves(self._name_of, (args, kwargs)))
        given = set(map(_storage_key, tensors_in((args, kwargs))))
        results = [x for x in map(_storage_key, tensors_in(result)) if x not in given]
        name = f"{function.rpartition('::')[2].split('.')[:2][-1]}_{len(self._lines)}"
        for index, storage in enumerate(results):
            self._names[storage] = f"{name}[{index}]" if results[1:] else name
        self._lines.append(
            render.statement(name, result, expression, source)
            if results
            else render.statement("", None, expression, source)
        )

    def text(self) -> StoredText:
        return StoredText("".join(f"{line}\n" for line in [*self._inputs, *self._lines]))

    def _name_of(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        if (storage := _storage_key(leaf)) not in self._names:
            self._names[storage] = f"input_{len(self._inputs)}"
            self._inputs.append(f"{self._names[storage]}: {render.type_of(leaf)}")
        return render.ValueName(self._names[storage])


def _storage_key(tensor: Tensor) -> int:
    """Return an id that the views of one storage share."""
    return _torch.storage_id(tensor) if is_ordinary(tensor) else id(tensor)
