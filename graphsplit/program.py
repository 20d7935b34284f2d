"""A split graph: pieces and single calls, in program order, over numbered slots.

There is one way to run a program. What differs between a plain run, a trial run and a recording
is the executor that its steps are handed to.
"""

import enum
import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from graphsplit.bodies import direct_body
from graphsplit.errors import GraphsplitError, Reason
from graphsplit.expectations import Expectation, MismatchError
from graphsplit.modes import Modes
from graphsplit.runtime.executor import Executor
from graphsplit.runtime.tape import Arguments
from graphsplit.targets import Target
from graphsplit.tensors import clone_strided, leaves, may_overlap, storage_address, tensors_in

Expected = Sequence[Expectation] | None


def _accept(results: Sequence[Any], expected: Sequence[Expectation], arguments: Any) -> list[Any]:
    if len(results) != len(expected):
        raise MismatchError(f"{len(results)} values where {len(expected)} were traced")
    return [want.accept(got, arguments) for want, got in zip(expected, results, strict=True)]


def _mismatch(name: str, error: MismatchError, source: str | None) -> GraphsplitError:
    reason = Reason(
        f"{name} returned {error}. State may be partly updated.",
        "make the op's fake function describe what its body returns. "
        "A size that varies from call to call must follow from the arguments' sizes.",
        source,
    )
    return GraphsplitError(reason.message("cannot go on after"))


@dataclass(eq=False)
class Piece:
    """A run of ops that is compiled, and captured, as one."""

    module: fx.GraphModule
    fingerprint: Hashable
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    expected: Expected
    writes: tuple[int, ...]
    """Positions in `inputs`."""
    compilable: bool
    source: str | None
    op_count: int
    compiled: Callable[..., Any] | None = None

    def execute(self, executor: Executor, slots: list[Any], expected: Expected) -> Sequence[Any]:
        function = functools.partial(self._run, expected or ())
        return executor.piece(function, [slots[index] for index in self.inputs], self.source)

    def _run(self, expected: Sequence[Expectation], *args: Any) -> list[Any]:
        # Compiled code takes each input for separate memory, and Dynamo does not guard that.
        function = self.compiled
        if function is None or self._writes_to_shared_memory(args):
            function = self.module.forward
        try:
            results = _accept(function(*args), expected, args)
        except MismatchError as error:
            raise _mismatch("an op in the piece that starts here", error, self.source) from None
        # Tracing saw separate tensors, but a compiler may drop a copy.
        taken = set(map(storage_address, tensors_in(args)))
        for index, result in enumerate(results):
            if isinstance(result, Tensor) and result.numel():
                if storage_address(result) in taken:
                    results[index] = clone_strided(result)
                taken.add(storage_address(result))
        return results

    def _writes_to_shared_memory(self, args: Sequence[Any]) -> bool:
        return any(
            index != written and isinstance(other, Tensor) and may_overlap(args[written], other)
            for written in self.writes
            for index, other in enumerate(args)
        )


class CallKind(enum.Enum):
    DERIVE = enum.auto()
    SETUP = enum.auto()
    EAGER = enum.auto()


@dataclass(eq=False)
class Call:
    """One op outside any piece."""

    kind: CallKind
    function: Callable[..., Any]
    modes: Modes
    arguments: Arguments
    outputs: tuple[int, ...]
    expected: Expected
    name: str
    source: str | None
    reason: Reason | None
    """Set for an eager call that is not a split point."""
    undeclared_writes: bool

    @property
    def inputs(self) -> tuple[int, ...]:
        return self.arguments.slots

    def execute(self, executor: Executor, slots: list[Any], expected: Expected) -> Sequence[Any]:
        args, kwargs = self.arguments.filled(slots)
        function = self.function
        if self.kind is CallKind.EAGER and executor.records:
            function = direct_body(function, *executor.values((args, kwargs)))
        body = self._flattening(self.modes.around(function), expected)
        if self.kind is CallKind.DERIVE:
            return executor.derive(body, args, kwargs)
        if self.kind is CallKind.SETUP:
            return executor.setup(body, args, kwargs)
        return executor.eager(body, args, kwargs, undeclared_writes=self.undeclared_writes)

    def _flattening(self, function: Callable[..., Any], expected: Expected) -> Callable[..., Any]:
        only = expected[0].accept if expected and len(expected) == 1 else None
        name, source = self.name, self.source

        def body(*args: Any, **kwargs: Any) -> Sequence[Any]:
            result = function(*args, **kwargs)
            try:
                if only is not None and not isinstance(result, (tuple, list)):
                    return (only(result, (args, kwargs)),)
                results = [result] if isinstance(result, torch.Size) else leaves(result)
                return results if expected is None else _accept(results, expected, (args, kwargs))
            except MismatchError as error:
                raise _mismatch(name, error, source) from None

        return body


Step = Piece | Call


@dataclass(eq=False)
class Program:
    steps: list[Step]
    results: tuple[int, ...]
    """The slots that the caller's outputs are made from."""
    epilogue: list[Call]
    """Takes the outputs that are views, last of all, so that they share memory as in eager."""
    outputs: Any
    slot_count: int
    constants: tuple[Tensor, ...]
    """Tensors that the graph holds. They follow the caller's inputs."""
    sizes: dict[int, Any]
    """The integer inputs that a recording depends on, and the symbol of each."""
    bound: tuple[int, ...]
    """The inputs that are used where they are, never copied."""
    written: tuple[int, ...]
    parameters: tuple[int, ...]
    device: torch.device
    needs_grad: bool
    grad_at_exit: bool | None
    matched: frozenset[Target]
    _last_uses: list[list[int]] = field(init=False)

    def __post_init__(self) -> None:
        last = {slot: i for i, s in enumerate(self.steps) for slot in (*s.outputs, *s.inputs)}
        self._last_uses = [[] for _ in self.steps]
        for slot in last.keys() - self.results:
            self._last_uses[last[slot]].append(slot)
        self._expected_at = functools.lru_cache(maxsize=256)(self._evaluate_expectations)
        self._output_arguments = Arguments(self.outputs, {})

    @property
    def pieces(self) -> list[Piece]:
        return [step for step in self.steps if isinstance(step, Piece)]

    @property
    def eager_calls(self) -> list[Call]:
        return [s for s in self.steps if isinstance(s, Call) and s.kind is CallKind.EAGER]

    def shape_key(self, inputs: Sequence[Any]) -> tuple[int, ...]:
        """Dynamo's guards hold everything else about the inputs fixed."""
        return tuple([inputs[index] for index in self.sizes])

    def execute(self, executor: Executor, inputs: Sequence[Any]) -> list[Any]:
        expectations = self._expected_at(self.shape_key(inputs))
        slots = self._slots(executor.inputs(inputs))
        for step, expected, done in zip(self.steps, expectations, self._last_uses, strict=True):
            _store(slots, step.outputs, step.execute(executor, slots, expected))
            # A recording reuses pool memory only as early as it is let go here.
            for slot in done:
                slots[slot] = None
        return [slots[slot] for slot in self.results]

    def finish(self, inputs: Sequence[Any], results: Sequence[Any]) -> tuple[Any, ...]:
        slots = self._slots(inputs)
        _store(slots, self.results, results)
        for call in self.epilogue:
            _store(slots, call.outputs, call.execute(Executor(), slots, None))
        return tuple(self._output_arguments.filled(slots)[0])

    def _slots(self, inputs: Sequence[Any]) -> list[Any]:
        return [*inputs, *[None] * (self.slot_count - len(inputs))]

    def _evaluate_expectations(self, shape_key: tuple[int, ...]) -> list[Expected]:
        sizes = dict(zip(self.sizes.values(), map(sympy.Integer, shape_key), strict=True))
        evaluate = functools.cache(lambda expectation: expectation.at(sizes))
        return [
            None if step.expected is None else [*map(evaluate, step.expected)]
            for step in self.steps
        ]


def _store(slots: list[Any], indices: Sequence[int], values: Sequence[Any]) -> None:
    for index, value in zip(indices, values, strict=True):
        slots[index] = value
