"""One call of an uncompiled model, as a function that the runner can record."""

import inspect
from collections.abc import Collection, Hashable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

from graphsplit.base.source import name_and_line
from graphsplit.base.targets import Target
from graphsplit.base.tensors import layout_of, padded_layout, storage_address
from graphsplit.breakable.breaks import Padding
from graphsplit.breakable.model import ModelCall
from graphsplit.breakable.outputs import Outputs
from graphsplit.breakable.padding_check import PaddingPlan
from graphsplit.breakable.points import SplitPoints
from graphsplit.breakable.splitter import NO_PADDING, Splitter
from graphsplit.errors import CaptureError, Reason
from graphsplit.guards.mutations import changed, changes_in
from graphsplit.padding.rows import share_token_count
from graphsplit.runtime.recordings import Sighting
from graphsplit.runtime.trial import Trial
from graphsplit.watching.paths import Path
from graphsplit.watching.repeats import Repeats


@dataclass(frozen=True)
class Findings:
    matched: Collection[Target]
    left_out: Sequence[Reason]
    """Why split points that could be captured are not in the full graph."""
    written: Sequence[int]
    """The inputs that the model wrote to."""
    trial: Trial
    path: Path | None
    """Set for a trial at the exact size, if there are capture sizes."""

    @property
    def runs_compiled_code(self) -> bool:
        return self.trial.tracer is not None and self.trial.tracer.runs_compiled_code


class Forward:
    """With a `plan`, the real token count follows the call's inputs."""

    sizes: Collection[int] = ()
    parameters: Sequence[int] = ()

    def __init__(
        self,
        call: ModelCall,
        structure: Hashable,
        written: Sequence[int] = (),
        token_dims: Mapping[int, int] | None = None,
        size: int = 0,
    ) -> None:
        """`token_dims` is by the position of an input."""
        self._call, self._size, self.written = call, size, written
        self._structure, self._token_dims = structure, token_dims or {}
        layouts: list[Any] = [*map(layout_of, call.contents.tensors)]
        for index, dim in self._token_dims.items():
            shape, _, *rest = layouts[index]
            layouts[index] = shape[:dim], shape[dim + 1 :], *rest
        self.without_size = structure, *layouts
        self.plan: PaddingPlan | None = None
        self.known: Sighting | None = None
        self.findings: Findings | None = None
        """Set if the call is a trial or a recording."""

    @property
    def bound(self) -> Sequence[int]:
        return self._call.contents.all_static

    def key(self, inputs: Sequence[Any]) -> Hashable:
        return self.without_size, self.plan, self._size

    def execute(self, executor: Trial, inputs: Sequence[Any]) -> Sequence[Any]:
        call, plan, options = self._call, self.plan, self._call.model.options
        given = list(call.inputs)
        for index, tensor in enumerate(call.contents.tensors):
            if (dim := self._token_dims.get(index)) is not None:
                given[index] = executor.place(inputs[index], padded_layout(tensor, dim, self._size))
            elif tensor.device == executor.device.device:
                given[index] = executor.place(inputs[index])
        padding = Padding(plan, self._size, inputs[-1]) if plan else None
        if plan and (plan.trusts_an_op or executor.scope.metadata is not None):
            share_token_count(executor, inputs[-1])
        args, kwargs = call.args, call.kwargs
        is_as_given = not executor.records and plan is None
        live = {id(x): inputs[index] for index, x in enumerate(call.inputs) if x is given[index]}
        if not is_as_given:
            stand_ins = {id(x): y for x, y in zip(call.inputs, given, strict=True)}
            args, kwargs = call.with_tensors(stand_ins)
            objects = ModelCall(call.model, args, kwargs).contents.objects
            given[len(given) - len(objects) :] = objects

        states = call.guard_sets(args, kwargs)
        executor.given(*states, function=call.model.function)
        copied = {storage_address(given[index]) for index in call.contents.non_static}
        # What was not fused at a symbolic size has not been checked for padding.
        fuser = replace(call.fuser, allowed=plan.sites) if plan else call.fuser
        if plan:
            fuser.traces.adopt(plan.traces, plan.guards.sizes_at(self._size))
        lessons = call.model.lessons((self._structure, executor.scope.metadata is None))
        repeats = Repeats(lessons.steady) if lessons else None
        # Without padding rows, the model needs no help to get past a split point.
        is_exact_trial = plan is not None and not executor.records and inputs[-1] == self._size
        eases = lessons and is_exact_trial and lessons.recall(plan, given, executor.seen)
        points, on_easing = SplitPoints(options), fuser.stop if eases else None
        splitter = Splitter(executor, points, live, copied, padding, repeats, on_easing)
        path = Path() if is_as_given and options.capture_sizes else None
        with path.followed(inspect.currentframe()) if path else nullcontext():
            output = splitter.run(fuser.around(call.model.function), args, kwargs)
        executor.log.fused(fuser.notes)
        executor.conclude()
        if executor.records:
            for row in (row for state in states for row in changes_in(state)):
                executor.scope.note(changed(row.path, None))
        try:
            outputs = Outputs(
                output,
                given,
                inputs,
                {number for state in states for number in state.ids},
                plan.outputs if plan else None,
                self._token_dims,
                executor,
                unplaced=live,
                borrows=options.borrow_outputs,
            )
        except ValueError as error:
            fix = NO_PADDING if plan else "return dense tensors, in containers or plain objects."
            cause = f"it returns {error}, which a replay could not make again."
            reason = Reason(cause, fix, name_and_line(call.model.function)[1])
            if not is_as_given:
                raise CaptureError(reason) from None
            executor.scope.note(reason)

        if lessons and executor.stores and executor.stores.has_cached_tensors:
            lessons.has_cached_tensors = True
        if lessons and repeats and not (executor.scope.found or lessons.has_cached_tensors):
            repeats.finish()
            # A dump lists all that a trial runs.
            if is_exact_trial and repeats.are_steady and not options.dump_dir:
                lessons.note(plan, given, executor.seen)
        writes = set(executor.seen.writes)
        written = [
            i for i in range(len(call.contents.tensors)) if storage_address(given[i]) in writes
        ]
        self.findings = Findings(splitter.matched, splitter.left_out, written, executor, path)
        if is_as_given:
            return [[output]]
        return executor.eager(outputs.body(), (padding and padding.count, *outputs.values), {})
