"""Merge a program's pieces and split points into one step, which a full graph captures whole."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from graphsplit.analysis import hazards
from graphsplit.analysis.frozen_bodies import run_body
from graphsplit.analysis.tracker import OpTracker
from graphsplit.compiled.program import (
    EagerStep,
    Program,
    ProgramStep,
    RunContext,
    Schedule,
    ViewStep,
)
from graphsplit.runtime.executor import Body, CheckedRun, Executor
from graphsplit.utils.nesting import tensors_in
from graphsplit.utils.op_bodies import direct_body
from graphsplit.utils.tensors import storage_address


def merged_schedule(program: Program, is_captured: Callable[[EagerStep], bool]) -> Schedule:
    """Return the schedule of a full graph. An eager step that `is_captured` rejects splits it."""
    capturable: list[bool] = []
    for step in reversed(program.steps):
        if isinstance(step, ViewStep):  # A view belongs with the step that it is taken for.
            capturable.append(capturable[-1])
        else:
            capturable.append(not isinstance(step, EagerStep) or is_captured(step))

    steps: list[ProgramStep] = []
    done = 0
    for is_capturable, run in itertools.groupby(reversed(capturable)):
        group = program.steps[done : (done := done + len(list(run)))]
        if is_capturable and any(isinstance(step, EagerStep) for step in group):
            later = {slot for step in program.steps[done:] for slot in step.inputs}
            steps.append(_MergedStep(group, later.union(program.results), group[0].source))
        else:
            steps += group
    return Schedule(steps, program.results)


class _MergedStep:
    """A run of steps that is captured as one piece."""

    def __init__(
        self, steps: Sequence[ProgramStep], needed_later: set[int], source: str | None
    ) -> None:
        made = {slot for step in steps for slot in step.outputs}
        self.inputs = tuple(sorted({slot for step in steps for slot in step.inputs} - made))
        self.outputs = tuple(sorted(made & needed_later))
        self._schedule, self._source = Schedule(steps, self.outputs), source

    def run(self, context: RunContext, slots: list[Any]) -> Sequence[Any]:
        executor, slot_count = context.executor, len(slots)
        assert isinstance(executor, CheckedRun)
        inner = RunContext(inside := _InsideGraph(executor), context.outputs)

        def body(*values: Any) -> Sequence[Any]:
            slots: list[Any] = [None] * slot_count
            for index, value in zip(self.inputs, values, strict=True):
                slots[index] = value
            self._schedule.run(inner, slots)
            return [slots[index] for index in self.outputs]

        results = executor.piece(body, [slots[index] for index in self.inputs], self._source)
        inside.detach()
        return results


class _InsideGraph(Executor):
    """The executor for steps inside an open graph. It tracks their op bodies for hazards."""

    def __init__(self, outer: CheckedRun) -> None:
        self._outer: CheckedRun | None = outer
        self._tracker: OpTracker | None = OpTracker(outer.device.device, outer.accesses, None)

    def detach(self) -> None:
        """Let go of the run that has ended. A simulated replay runs the steps again."""
        self._outer = self._tracker = None

    def reached(self, position: int, eager_name: str | None = None) -> None:
        if self._outer is not None:
            self._outer.reached(position, eager_name)

    def skip_dispatcher(
        self, function: Callable[..., Any], args: Any, kwargs: Any
    ) -> Callable[..., Any]:
        return direct_body(function, args, kwargs)

    def eager(self, body: Body, args: Any, kwargs: Any) -> Sequence[Any]:
        if self._outer is None or self._tracker is None:
            return run_body(body, *args, **kwargs)
        self._outer.accesses.own.update(map(storage_address, tensors_in((args, kwargs))))
        scope = hazards.current_scope()
        with hazards.inside(scope, None, hazards.KEEP_OUT_OF_FULL_GRAPHS), self._tracker.tracking():
            return run_body(body, *args, **kwargs)
