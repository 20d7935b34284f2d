"""A split graph: pieces and single calls, in program order, over numbered slots.

There is one way to run a program. A plain run, a warm-up run and a recording differ only in the
executor that its steps hand their work to.
"""

import functools
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, Protocol

import sympy
import torch
from torch import Tensor, fx

from graphsplit import _torch
from graphsplit.errors import Reason
from graphsplit.fusion.rewrite import FusionNotes
from graphsplit.padding.plan import CallPadding, Counts, PaddingPlan
from graphsplit.padding.symbols import TokenSymbols
from graphsplit.runtime.eager_call import EagerCall
from graphsplit.runtime.executor import Executor
from graphsplit.runtime.output_specs import OutputSpec, SymbolValues, TensorOutput, TracedOutputs
from graphsplit.utils.global_modes import Modes
from graphsplit.utils.nesting import ArgumentTemplate, Slot, leaves, tensors_in
from graphsplit.utils.targets import Target, sole_overload
from graphsplit.utils.tensors import clone_strided, may_overlap, storage_address


class RunContext(NamedTuple):
    """What the steps of one run share."""

    executor: Executor
    outputs: Mapping["ProgramStep", TracedOutputs]
    """The output specs of each step, at the sizes of this call."""
    counts: Any = None
    """In a padded call, the executor's value for the real token count."""


class ProgramStep(Protocol):
    """A step that reads the `inputs` slots, and returns a value for each `outputs` slot."""

    @property
    def inputs(self) -> tuple[int, ...]: ...
    @property
    def outputs(self) -> tuple[int, ...]: ...
    def run(self, context: RunContext, slots: list[Any]) -> Sequence[Any]: ...


@dataclass(eq=False)
class Piece:
    """A run of ops that is compiled, and captured, as one."""

    position: int
    """The step's index among the program's pieces and eager steps."""
    module: fx.GraphModule
    fingerprint: Hashable
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    specs: Sequence[OutputSpec]
    writes: tuple[int, ...]
    """The positions in `inputs` of the tensors that it writes to."""
    compilable: bool
    source: str | None
    op_count: int
    uncut: tuple[tuple[str, str | None], ...]
    """The name and line of each split point that is compiled with it."""
    compiled: Callable[..., Any] | None = None

    name = "an op in the piece that starts here"

    def run(self, context: RunContext, slots: list[Any]) -> Sequence[Any]:
        executor, body = context.executor, functools.partial(self._call, context.outputs[self])
        executor.reached(self.position)
        executor.note_writes([slots[self.inputs[position]] for position in self.writes])
        return executor.piece(body, [slots[index] for index in self.inputs], self.source)

    def _call(self, outputs: TracedOutputs, *args: Any) -> list[Any]:
        # Compiled code takes each input for separate memory, and Dynamo does not guard that.
        function = self.compiled
        # It also ignores a conjugate or negative bit that an op body has set on its result.
        if (
            function is None
            or self._writes_to_shared_memory(args)
            or any(map(_has_conj_or_neg_bit, args))
        ):
            function = self.module.forward
        results = list(outputs.check(function(*args), args))
        # Tracing saw separate tensors, but a compiler may drop a copy.
        used_storages = set(map(storage_address, tensors_in(args)))
        for index, result in enumerate(results):
            if isinstance(result, Tensor) and result.numel():
                if storage_address(result) in used_storages:
                    results[index] = clone_strided(result)
                used_storages.add(storage_address(result))
        return results

    def _writes_to_shared_memory(self, args: Sequence[Any]) -> bool:
        return any(
            index != written and isinstance(other, Tensor) and may_overlap(args[written], other)
            for written in self.writes
            for index, other in enumerate(args)
        )


def _has_conj_or_neg_bit(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_conj() or value.is_neg())


@dataclass(eq=False)
class NodeStep:
    """One node of the graph that is in no piece."""

    name: str
    source: str | None
    function: Callable[..., Any]
    modes: Modes
    arguments: ArgumentTemplate
    outputs: tuple[int, ...]
    specs: Sequence[OutputSpec]

    @property
    def inputs(self) -> tuple[int, ...]:
        return self.arguments.slots


class ViewStep(NodeStep):
    """A view, or arithmetic on sizes. Its results follow from its arguments, and have no specs."""

    def run(self, context: RunContext, slots: list[Any]) -> Sequence[Any]:
        return context.executor.derive(self.call, *self.arguments.filled(slots))

    def call(self, /, *args: Any, **kwargs: Any) -> Sequence[Any]:
        result = self.modes.around(self.function)(*args, **kwargs)
        return (result,) if isinstance(result, Tensor | torch.Size) else leaves(result)


class SetupStep(NodeStep):
    """An allocation, size query or assertion with no kernel beside it. A replay skips it."""

    def run(self, context: RunContext, slots: list[Any]) -> Sequence[Any]:
        outputs = context.outputs[self]
        body = outputs.checked(self.modes.around(self.function))
        return outputs.by_spec(context.executor.setup(body, *self.arguments.filled(slots)))


@dataclass(eq=False)
class EagerStep(NodeStep):
    """A split point, or another node that a graph cannot hold."""

    position: int
    """The step's index among the program's pieces and eager steps."""
    reason: Reason | None
    """Why a graph cannot hold it. None for a split point."""
    captures_as: Target | None
    """The split point, if nothing around this call keeps it out of a full graph."""
    modules: Sequence["weakref.ref[torch.nn.Module]"]
    """The modules that a plain function is given."""
    padding: CallPadding | None
    others: Sequence[tuple[str, Reason]] = ()
    """The name and reason of each further node, if `function` runs several in a row."""

    @property
    def cuts(self) -> list[tuple[str, Reason]]:
        """The name and reason of each of its nodes, unless it is a split point."""
        return [(self.name, self.reason), *self.others] if self.reason else []

    def run(self, context: RunContext, slots: list[Any]) -> Sequence[Any]:
        executor, outputs, counts = context
        executor.reached(self.position, self.name)
        padding = None if counts is None else self.padding
        is_users = self.reason is None or sole_overload(self.function) is not None
        call = EagerCall(self.function, outputs[self], self.modes, is_users, padding)
        return call.run(executor, *self.arguments.filled(slots), counts).values


class Schedule:
    """Steps in order, each with the slots that no later step needs."""

    def __init__(self, steps: Sequence[ProgramStep], kept: Iterable[int]) -> None:
        last = {slot: i for i, step in enumerate(steps) for slot in (*step.outputs, *step.inputs)}
        self._steps: list[tuple[ProgramStep, list[int]]] = [(step, []) for step in steps]
        for slot in last.keys() - kept:
            self._steps[last[slot]][1].append(slot)

    def run(self, context: RunContext, slots: list[Any]) -> None:
        for step, dead_slots in self._steps:
            _store(slots, step.outputs, step.run(context, slots))
            # A recording can reuse pool memory only once it is released here.
            for slot in dead_slots:
                slots[slot] = None


@dataclass
class TokenInputs:
    """Where a graph's token count is read from, and how to pad its inputs."""

    count_dims: list[list[tuple[int, int]]]
    """For each axis, the position and the token dim of each input that has its count."""
    plan: PaddingPlan | None = None
    """The padding plan. None if the count is not symbolic, so that the graph is not padded."""
    layouts: dict[int, TensorOutput] = field(default_factory=dict)
    """The symbolic layout of each input that is padded, by position."""
    mode: _torch.FakeTensorMode | None = None
    """The fake mode that collects the padding plan's guards, until `Program.seal`."""
    fixed_axes: Collection[int] = ()
    """The axes whose count is not symbolic, though another's is."""


@dataclass(eq=False)
class Program:
    """The steps of a split graph, and what the driver must know of its inputs and outputs."""

    steps: list[Piece | ViewStep | SetupStep | EagerStep]
    results: tuple[int, ...]
    """The slots that the caller's outputs are made from."""
    output_views: list[ViewStep]
    """The outputs that are views. They are taken last, so that they share memory as in eager."""
    outputs: Any
    """The graph's outputs, with a `Slot` in place of each node."""
    slot_count: int
    constants: tuple[Tensor, ...]
    """Tensors that the graph holds. They follow the caller's inputs."""
    integers: dict[int, Any]
    """The position of each integer input, and its symbol."""
    sizes: dict[int, Any]
    """The `integers` that pieces depend on. The others only reach op bodies."""
    changing: frozenset[int]
    """The `integers` that keep changing. No graph uses them, not even a full graph."""
    suspects: dict[int, str]
    """The name of each of the `sizes` that would leave the pieces if it kept growing."""
    static: tuple[int, ...]
    """The positions of the inputs that graphs use in place."""
    mutated: tuple[int, ...]
    parameters: tuple[int, ...]
    device: torch.device
    needs_grad: bool
    grad_at_exit: bool | None
    """The grad mode that the graph leaves set, or None if it does not change it."""
    matched: frozenset[Target]
    """The split points that the graph calls."""
    tokens: TokenInputs | None
    """The token inputs, or None without capture sizes or an input to read the count from."""
    notes: FusionNotes
    graph: fx.Graph | None
    """The graph that the steps were cut from, until `seal`."""
    short: "Program | None" = None
    """The program for steps of a few tokens, if the passes have made one."""

    def __post_init__(self) -> None:
        self._schedule = Schedule(self.steps, self.results)
        self._outputs_at = functools.lru_cache(maxsize=256)(self._evaluate_specs)
        self._output_template = ArgumentTemplate(self.outputs, {})
        self._outputs_are_results = [
            x.index if type(x) is Slot else None for x in self.outputs
        ] == [*self.results]

    def __reduce__(self) -> tuple[Any, ...]:
        return Program, tuple(getattr(self, each.name) for each in fields(self))

    def seal(self) -> None:
        """Release the trace.

        Call this after the pieces are compiled, since Inductor adds guards.
        """
        self.graph = None
        if (tokens := self.tokens) and tokens.plan and tokens.mode:
            tokens.plan.guards = TokenSymbols(tokens.plan.symbols).guards(tokens.mode)
            tokens.mode = None

    @property
    def variants(self) -> list["Program"]:
        """The program itself, and then its program for short steps, if it has one."""
        return [self, self.short] if self.short else [self]

    @property
    def code_numbers(self) -> dict[Hashable, int]:
        """A number for each distinct piece, by fingerprint."""
        distinct = dict.fromkeys(piece.fingerprint for piece in self.pieces)
        return {fingerprint: number for number, fingerprint in enumerate(distinct)}

    @property
    def pieces(self) -> list[Piece]:
        return [step for step in self.steps if isinstance(step, Piece)]

    @property
    def eager_steps(self) -> list[EagerStep]:
        return [step for step in self.steps if isinstance(step, EagerStep)]

    def run(
        self,
        executor: Executor,
        inputs: Sequence[Any],
        schedule: Schedule | None = None,
        counts: Any = None,
    ) -> list[Any]:
        """Return the `results`. A full graph has a `schedule` of its own."""
        outputs = self._outputs_at(tuple([inputs[index] for index in self.sizes]))
        slots = self._slots(inputs)
        (schedule or self._schedule).run(RunContext(executor, outputs, counts), slots)
        return [slots[slot] for slot in self.results]

    def finish(self, inputs: Sequence[Any], results: Sequence[Any]) -> tuple[Any, ...]:
        """Return the graph's outputs, from the caller's own inputs and what `run` returned."""
        if self._outputs_are_results:
            return tuple(results)
        slots = self._slots(inputs)
        _store(slots, self.results, results)
        for step in self.output_views:
            args, kwargs = step.arguments.filled(slots)
            _store(slots, step.outputs, step.call(*args, **kwargs))
        return tuple(self._output_template.filled(slots)[0])

    def token_counts(self, inputs: Sequence[Any]) -> Counts | None:
        if (tokens := self.tokens) is None:
            return None
        return tuple([inputs[x[0][0]].size(x[0][1]) if x else 1 for x in tokens.count_dims])

    def symbol_values(self, sizes: Iterable[int]) -> SymbolValues:
        """Map each symbol of `self.sizes` to its value in one call."""
        return dict(zip(self.sizes.values(), map(sympy.Integer, sizes), strict=True))

    def _slots(self, inputs: Sequence[Any]) -> list[Any]:
        return [*inputs, *[None] * (self.slot_count - len(inputs))]

    def _evaluate_specs(self, sizes: tuple[int, ...]) -> dict[ProgramStep, TracedOutputs]:
        """Return the output specs of each step at these sizes."""
        values = self.symbol_values(sizes)
        evaluate = functools.cache(lambda spec: spec.at(values))
        return {
            step: TracedOutputs(step.name, step.source, [*map(evaluate, step.specs)])
            for step in self.steps
            if not isinstance(step, ViewStep)
        }


def _store(slots: list[Any], indices: Sequence[int], values: Sequence[Any]) -> None:
    for index, value in zip(indices, values, strict=True):
        slots[index] = value
