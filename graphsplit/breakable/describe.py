"""Describe what an uncompiled model runs: its split points, and the launches between them."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from graphsplit import _torch
from graphsplit.breakable.lazy.region import LazyFuser
from graphsplit.breakable.listing import Listing
from graphsplit.debug.attributes import named_modules
from graphsplit.debug.dump_file import never_raising
from graphsplit.declarations import registry
from graphsplit.errors import Reason
from graphsplit.events import StepInfo, StepsFound
from graphsplit.fusion.rewrite import FusionNotes, NearMiss
from graphsplit.guards.tracer import untraced
from graphsplit.runtime.executor import CheckedRun
from graphsplit.utils.nesting import tensors_in
from graphsplit.utils.source import calling_line
from graphsplit.utils.targets import aten_name, sole_overload

_UNMARKED = "the op is in no function marked with `@graphsplit.fusible`."


@dataclass
class _Segment:
    """The launches between two split points."""

    names: list[str] = field(default_factory=list)
    sources: list[str | None] = field(default_factory=list)
    code: Listing = field(default_factory=Listing)


class StepLog:
    """Lists the steps of one warm-up run or recording, for a dump or for `explain`."""

    def __init__(self, run: CheckedRun) -> None:
        self._run = run
        self._steps: list[StepInfo | _Segment] = []
        self._segment: _Segment | None = None
        self._next_name: str | None = None
        self._in_split_point = False
        self._whole = Listing(shows_views=True)
        """Every launch and every call between graphs, for comparing two runs."""

    @never_raising
    def name_inputs(self, state: Mapping[str, Any], arguments: Mapping[str, Any]) -> None:
        """Name the modules in `state` and their weights by their paths, and the arguments."""
        with untraced(), _torch.without_function_modes():
            for path, module in named_modules(state).items():
                self._whole.module_names[id(module)] = path
                for named in (module.named_parameters, module.named_buffers):
                    for name, tensor in named(path, recurse=False):
                        self._whole.declare(name, tensor)
            for name, value in arguments.items():
                for index, tensor in enumerate(tensors_in(value)):
                    self._whole.declare(
                        re.sub(r"\W", "_", name) + f"_{index}" * bool(index), tensor
                    )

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

    def returned(self, name: str, function: Any, args: Any, kwargs: Any, result: Any) -> None:
        """Add a call that has ended to the listing of the whole run."""
        is_python = sole_overload(function) is None and not aten_name(function)
        with _torch.without_function_modes():
            name = name.removesuffix(".default")
            self._whole.add(name, args, kwargs, result, calling_line(), is_python=is_python)

    def finished(self, output: Any) -> None:
        with _torch.without_function_modes():
            self._whole.add("return ", tensors_in(output), {}, None, None)

    def calling(self, function: Callable[..., Any]) -> None:
        """Note that the next launch is a call of this function as a whole."""
        self._next_name = call_name(function)

    def launched(self, function: Callable[..., Any], args: Any, kwargs: Any, result: Any) -> None:
        """Add a launch to the current segment, unless it is a captured split point's own."""
        name, self._next_name = self._next_name or call_name(function), None
        self.returned(name, function, args, kwargs, result)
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

    def steps_found(self, fuser: LazyFuser) -> StepsFound:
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
        notes = with_misses_outside_passes(fuser.notes, fuser, self._run)
        return StepsFound(
            graph_key, steps, notes, device, [*self._run.scope.found], self._whole.text()
        )


def with_misses_outside_passes(
    notes: FusionNotes, fuser: LazyFuser, run: CheckedRun
) -> FusionNotes:
    """Add a near miss for each op with an epilogue that only ran where no pass could see it."""
    custom_ops, misses = run.accesses.custom_ops, []
    noted = {x.op for x in fuser.notes.fusions} | {x.op for x in fuser.notes.near_misses}
    for name, epilogue in registry.epilogues.items():
        op = epilogue.op.name()
        if name not in fuser.passes or op not in custom_ops or op in noted:
            continue
        if op not in fuser.ops:
            misses.append(NearMiss(name, op, _UNMARKED, custom_ops[op]))
        elif reason := fuser.ops[op]:
            misses.append(NearMiss(name, op, f"{reason.cause} {reason.fix}", reason.source))
    return replace(notes, near_misses=notes.near_misses + misses)


def call_name(function: Any) -> str:
    """Return the name of an op or a function, as a report shows it."""
    op = sole_overload(function)
    return str(op) if op else getattr(function, "__qualname__", type(function).__name__)
