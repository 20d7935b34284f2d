"""A split graph: pieces and single calls, in program order, over numbered slots.

There is one way to run a program. What differs between a plain run, a trial run and a recording
is the executor that its steps are handed to.
"""

import functools
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from graphsplit import _torch
from graphsplit.base.arguments import Arguments
from graphsplit.base.targets import Target
from graphsplit.compiled.programs.expectations import Expectation
from graphsplit.compiled.programs.steps import Call, Expected, Piece, Role, Step
from graphsplit.errors import Reason
from graphsplit.fusion.rewrite import FusionNotes
from graphsplit.padding.rows import Rows
from graphsplit.padding.symbols import Guards, Tokens
from graphsplit.runtime.executor import Executor


@dataclass
class TokenInputs:
    """Where a graph's token count is read from, and how to pad it."""

    places: list[tuple[int, int]]
    """Inputs and their dims."""
    tokens: Tokens | None = None
    """None if the graph runs at its exact size."""
    refusal: Reason | None = None
    layouts: dict[int, Expectation] = field(default_factory=dict)
    """Of the inputs that are padded."""
    mode: _torch.FakeTensorMode | None = None
    trusts_an_op: bool = False
    guards: Guards | None = None
    """Takes the place of `mode` when no more of them can come."""


@dataclass(eq=False)
class Program:
    steps: list[Step]
    results: tuple[int, ...]
    """The slots that the caller's outputs are made from."""
    output_views: list[Call]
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
    integers: dict[int, Any]
    """All integer inputs, and the symbol of each."""
    tokens: TokenInputs | None
    """Set if there are capture sizes, and an input to read the token count from."""
    result_rows: tuple[Rows | None, ...]
    notes: FusionNotes
    graph: fx.Graph | None
    """What the steps were cut from, until `seal`."""

    known = None

    def __post_init__(self) -> None:
        self._last_uses = last_uses(self.steps, self.results)
        self._expected_at = functools.lru_cache(maxsize=256)(self._evaluate_expectations)
        self._output_arguments = Arguments(self.outputs, {})

    def __reduce__(self) -> tuple[Any, ...]:
        return Program, tuple(getattr(self, each.name) for each in fields(self))

    def seal(self) -> None:
        """Let go of the trace. Call this after the pieces are compiled: Inductor adds guards."""
        self.graph = None
        if (found := self.tokens) and found.tokens and found.mode:
            found.guards, found.mode = found.tokens.guards(found.mode), None

    @property
    def code_numbers(self) -> dict[Hashable, int]:
        """Of the distinct pieces, by fingerprint."""
        distinct = dict.fromkeys(piece.fingerprint for piece in self.pieces)
        return {fingerprint: number for number, fingerprint in enumerate(distinct)}

    @property
    def pieces(self) -> list[Piece]:
        return [step for step in self.steps if isinstance(step, Piece)]

    @property
    def eager_calls(self) -> list[Call]:
        return [s for s in self.steps if isinstance(s, Call) and s.role is Role.EAGER]

    def key(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        """Dynamo's guards hold everything else about the inputs fixed."""
        return self, torch.is_inference_mode_enabled(), *[inputs[index] for index in self.sizes]

    def execute(self, executor: Executor, inputs: Sequence[Any]) -> list[Any]:
        expectations = self._expected_at(tuple([inputs[index] for index in self.sizes]))
        slots = self._slots(inputs)
        run_steps(executor, self.steps, expectations, self._last_uses, slots)
        return [slots[slot] for slot in self.results]

    def finish(self, inputs: Sequence[Any], results: Sequence[Any]) -> tuple[Any, ...]:
        slots = self._slots(inputs)
        _store(slots, self.results, results)
        for call in self.output_views:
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


def last_uses(steps: Sequence[Step], kept: Iterable[int]) -> list[list[int]]:
    """For each step, the slots that no later one needs."""
    last = {slot: i for i, step in enumerate(steps) for slot in (*step.outputs, *step.inputs)}
    done: list[list[int]] = [[] for _ in steps]
    for slot in last.keys() - kept:
        done[last[slot]].append(slot)
    return done


def run_steps(
    executor: Executor,
    steps: Sequence[Step],
    expectations: Sequence[Expected],
    done_after: Sequence[Sequence[int]],
    slots: list[Any],
) -> None:
    for step, expected, done in zip(steps, expectations, done_after, strict=True):
        executor.log.reached(step)
        _store(slots, step.outputs, step.execute(executor, slots, expected))
        # A recording reuses pool memory only as early as it is let go here.
        for slot in done:
            slots[slot] = None


def _store(slots: list[Any], indices: Sequence[int], values: Sequence[Any]) -> None:
    for index, value in zip(indices, values, strict=True):
        slots[index] = value
