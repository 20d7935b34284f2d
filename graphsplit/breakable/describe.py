"""Describe what an uncompiled model runs: its split points, and the launches between them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from graphsplit import _torch
from graphsplit.debug import render
from graphsplit.debug.dump_file import StoredText, never_raising
from graphsplit.events import StepInfo, StepsFound
from graphsplit.fusion.rewrite import FusionNotes
from graphsplit.runtime.executor import WarmupRun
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

    def __init__(self, run: WarmupRun) -> None:
        self._run = run
        self._steps: list[StepInfo | _Segment] = []
        self._open: _Segment | None = None
        self._next_name: str | None = None
        self._in_split_point = False

    @property
    def is_empty(self) -> bool:
        return not self._steps

    def split_point(self, name: str, source: str | None, *, is_captured: bool) -> None:
        self._open, self._in_split_point = None, is_captured
        self._steps.append(StepInfo("split", source, name))
        self._run.reached(len(self._steps) - 1, None if is_captured else name)

    def calling(self, function: Callable[..., Any]) -> None:
        """Note that the next launch is a call of this function as a whole."""
        op = sole_overload(function)
        self._next_name = str(op) if op else _name_of(function)

    def launched(self, function: Callable[..., Any], args: Any, kwargs: Any, result: Any) -> None:
        name, self._next_name = self._next_name or _name_of(function), None
        if self._in_split_point:
            self._in_split_point = False
            return
        if self._open is None:
            self._steps.append(segment := _Segment())
            self._open = segment
        self._open.names.append(name := name.removesuffix(".default"))
        self._open.sources.append(source := calling_line())
        self._run.reached(len(self._steps) - 1)
        with _torch.without_function_modes():
            self._open.code.add(name, args, kwargs, result, source)

    def steps_found(self, notes: FusionNotes) -> StepsFound:
        codes: dict[tuple[str, ...], int] = {}
        steps = [
            step
            if isinstance(step, StepInfo)
            else StepInfo(
                "piece",
                step.sources[0],
                code_id=codes.setdefault((*step.names,), len(codes)),
                op_count=len(step.names),
                lines=[*dict.fromkeys(filter(None, step.sources))],
                text=step.code.text(),
            )
            for step in self._steps
        ]
        device = self._run.device.device
        graph = device, *[s.op if isinstance(s, StepInfo) else (*s.names,) for s in self._steps]
        return StepsFound(graph, steps, notes, device, [*self._run.scope.found])


def _name_of(function: Any) -> str:
    is_op = sole_overload(function) is not None
    return str(function) if is_op else getattr(function, "__qualname__", type(function).__name__)


class _Listing:
    """The launches of a segment as text. It keeps no tensor alive.

    Views launch nothing, so a tensor goes by the name of its storage.
    """

    def __init__(self) -> None:
        self._names: dict[int, str] = {}
        self._inputs: list[str] = []
        self._lines: list[str] = []

    @never_raising
    def add(self, function: str, args: Any, kwargs: Any, result: Any, source: str | None) -> None:
        expression = render.call(function, *map_leaves(self._name_of, (args, kwargs)))
        given = set(map(_memory_of, tensors_in((args, kwargs))))
        results = [x for x in map(_memory_of, tensors_in(result)) if x not in given]
        name = f"{function.rpartition('::')[2].split('.')[:2][-1]}_{len(self._lines)}"
        for index, memory in enumerate(results):
            self._names[memory] = f"{name}[{index}]" if results[1:] else name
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
        if (memory := _memory_of(leaf)) not in self._names:
            self._names[memory] = f"input_{len(self._inputs)}"
            self._inputs.append(f"{self._names[memory]}: {render.type_of(leaf)}")
        return render.ValueName(self._names[memory])


def _memory_of(tensor: Tensor) -> int:
    return _torch.storage_id(tensor) if is_ordinary(tensor) else id(tensor)
