"""A compiled program that runs at a capture size, for any smaller token count."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from graphsplit.compiled.programs.expectations import Expectation, Layout
from graphsplit.compiled.programs.program import Program
from graphsplit.compiled.programs.steps import Call, Expected, Role, Step
from graphsplit.padding.rows import Rows, on_real_rows, share_token_count
from graphsplit.runtime.executor import Body
from graphsplit.runtime.trial import Trial


def padded_program(
    program: Program,
    count_at: tuple[int, int],
    layouts: dict[int, Expectation],
    *,
    shares_count: bool,
    borrow_outputs: bool,
) -> Program:
    """It takes the real tensors, but the padded sizes. Its results have real rows only."""
    count = program.slot_count
    steps: list[Step] = [_Count((count_at[0],), (count,), count_at[1], shares_count)]
    steps += [_PadInput((slot,), (slot,), (layout,)) for slot, layout in layouts.items()]
    for step in program.steps:
        if isinstance(step, Call) and step.role is Role.EAGER:
            step = _CallOnRealRows(step, count)
        steps.append(step)
    steps += [
        _CutResult((count, slot), (slot,), rows, borrow_outputs)
        for slot, rows in zip(program.results, program.result_rows, strict=True)
        if rows is not None
    ]
    return replace(program, steps=steps, slot_count=count + 1)


@dataclass(eq=False)
class _Count:
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    dim: int
    is_shared: bool
    expected: Expected = None

    def execute(self, executor: Trial, slots: list[Any], expected: Expected) -> Sequence[Any]:
        (count,) = executor.derive(lambda x: [x.size(self.dim)], (slots[self.inputs[0]],), {})
        if self.is_shared:
            share_token_count(executor, count)
        return (count,)


@dataclass(eq=False)
class _PadInput:
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    expected: Expected

    def execute(self, executor: Trial, slots: list[Any], expected: Any) -> Sequence[Any]:
        return (_place(executor, slots[self.inputs[0]], expected[0]),)


class _CallOnRealRows:
    def __init__(self, call: Call, count: int) -> None:
        self._call, self.expected = call, call.expected
        self.inputs, self.outputs = (count, *call.inputs), call.outputs

    def execute(self, executor: Trial, slots: list[Any], expected: Any) -> Sequence[Any]:
        call = self._call
        executor.log.reached(call)
        function = call.function_for(executor, *call.arguments.filled(slots))
        padded = list(zip(expected, call.result_rows, strict=True))

        def body_for(count: int) -> Body:
            return call.flattening(
                function,
                [e.reshaped(rows.shape, count) if rows else e for e, rows in padded],
            )

        body = on_real_rows(body_for, call.arguments, call.cuts)
        results = executor.eager(body, [slots[index] for index in self.inputs], {})
        return [
            _place(executor, result, layout) if rows else result
            for result, (layout, rows) in zip(results, padded, strict=True)
        ]


@dataclass(eq=False)
class _CutResult:
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    rows: Rows
    is_borrowed: bool
    expected: Expected = None

    def execute(self, executor: Trial, slots: list[Any], expected: Expected) -> Sequence[Any]:
        return executor.derive(self._cut, [slots[index] for index in self.inputs], {})

    def _cut(self, count: int, padded: Tensor) -> Sequence[Tensor]:
        return (self.rows.for_caller(padded, count, self.is_borrowed),)


def _place(executor: Trial, value: Any, expected: Expectation) -> Any:
    """An op's own argument has no layout, and no use, as a result."""
    layout = getattr(expected, "layout", expected)
    return (
        executor.place(value, (layout.shape, layout.strides)) if type(layout) is Layout else value
    )
