"""Run passes on an FX graph, and record what they did.

A pass sees the graph as a `Rewriting`. Its fusions and near misses are collected in `FusionNotes`,
for `explain` and for dumps.
"""

import functools
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import sympy
from torch import Tensor, fx, nn

from graphsplit import _torch
from graphsplit.analysis.effects import Effects
from graphsplit.analysis.intercept import Interceptor
from graphsplit.errors import GraphsplitError, Reason, summary_of
from graphsplit.fusion.discovery import Passes
from graphsplit.utils.global_modes import Modes
from graphsplit.utils.nesting import map_leaves, tensors_in
from graphsplit.utils.nodes import (
    UnsplittableError,
    argument_values,
    calls,
    function_of,
    input_values,
    name_of,
    value_of,
    values_in,
)
from graphsplit.utils.source import source_of_node
from graphsplit.utils.targets import is_random, named_arguments, sole_overload, written_by
from graphsplit.utils.tensors import may_overlap, storage_address, storage_ids

FusionSite = tuple[str, int]
"""The name of a pass, and the position of a call in the graph before any pass."""

INPUTS_OVERLAP = Reason(
    "an input that a fused op reads shares memory with one that the call writes to.",
    'pass a clone, or set the "passes" option to [].',
)

_SPELLINGS = {
    "abs": "absolute",
    "add": "iadd radd",
    "clamp": "clip",
    "div": "divide itruediv true_divide truediv",
    "matmul": "mm",
    "mul": "imul multiply rmul",
    "neg": "negative",
    "pow": "ipow",
    "sigmoid": "expit special_expit",
    "sub": "isub rsub subtract",
}
_USUAL_NAMES = {other: name for name, others in _SPELLINGS.items() for other in others.split()}


@dataclass(frozen=True)
class Fusion:
    """A rewrite that a pass has made at a call of `op`."""

    name: str
    """The name of the pass. An epilogue's pass is named after its fused op."""
    op: str
    source: str | None
    """The line that calls `op`, as "path:line"."""


@dataclass(frozen=True)
class NearMiss:
    """A call of `op` that a pass nearly fused, and the reason why it did not."""

    name: str
    op: str
    reason: str
    source: str | None
    """The line that prevents the fusion."""


class SizeBound(NamedTuple):
    """An upper bound on a symbolic size."""

    size: sympy.Expr
    limit: int


@dataclass
class FusionNotes:
    """What the passes did to one graph, what they nearly did, and what they relied on."""

    fusions: list[Fusion] = field(default_factory=list)
    near_misses: list[NearMiss] = field(default_factory=list)
    sites: set[FusionSite] = field(default_factory=set)
    """Where the fusions were made."""
    disjoint_inputs: set[tuple[int, int]] = field(default_factory=set)
    """Pairs of inputs that must not overlap.

    A read of the first was moved past a write to the second.
    """
    bound: SizeBound | None = None
    """What the passes were told of the calls that this copy of the graph is for."""
    wanted_bounds: Counter[SizeBound] = field(default_factory=Counter)
    """How often they asked about each other bound."""

    def unfused(self) -> "FusionNotes":
        """Return the notes for a call that runs unfused because its inputs overlap."""
        lost = [NearMiss(x.name, x.op, INPUTS_OVERLAP.cause, x.source) for x in self.fusions]
        return FusionNotes(near_misses=lost + self.near_misses)

    def hold_for(self, inputs: Sequence[Any]) -> bool:
        """Whether these inputs are as disjoint as they were when traced. No guard checks that."""
        if not self.disjoint_inputs:
            return True
        is_fake = any(isinstance(value, _torch.FakeTensor) for value in inputs)
        memory_of = _torch.storage_id if is_fake else storage_address
        memory = {index: memory_of(inputs[index]) for index in set().union(*self.disjoint_inputs)}
        return not any(
            memory[read] == memory[written]
            and (is_fake or may_overlap(inputs[read], inputs[written]))
            for read, written in self.disjoint_inputs
        )


def usual_name(node: fx.Node) -> str:
    """Return one name for all spellings of a call, or "" if the node is not a call.

    For example, `a * b`, `torch.multiply(a, b)` and `a.mul_(b)` all give "mul". The spelling also
    differs between the modes.
    """
    if not node.op.startswith("call"):
        return ""
    if node.target is getattr:
        return str(node.args[1])
    name = name_of(node).partition(".")[0].strip("_")
    return _USUAL_NAMES.get(name, name)


@dataclass(frozen=True)
class OpCall:
    """An aten or custom op that has run on fake tensors."""

    name: str
    """The name without its overload, such as "aten::mul_"."""
    arguments: dict[str, Any]
    defaults: dict[str, Any]
    result: Any
    written: list[Tensor]
    is_random: bool


OnCall = Callable[[list[Tensor], list[OpCall]], None]
"""A callback that takes the tensors that a torch function was given, and the ops that it ran."""


class Rewriting:
    """A graph as a pass sees it: what each node does, and the means to change it.

    `graph` has the model's torch calls in order, in-place ones included. Code after an in-place
    call uses that call's node. Each item of a tuple of results has a node.
    """

    def __init__(
        self,
        graph: fx.Graph,
        effects_of: Callable[[fx.Node], Effects],
        split_points: Collection[Hashable],
        allowed: Collection[FusionSite] | None,
        bound: SizeBound | None,
    ) -> None:
        self._bound, self._wanted_bounds = bound, Counter[SizeBound]()
        self.graph, self._effects_of, self._split_points = graph, effects_of, split_points
        self._inputs = [value_of(node) for node in graph.find_nodes(op="placeholder")]
        self._pass_name, self._allowed = "", allowed
        self._positions = {node: position for position, node in enumerate(graph.nodes)}
        self._fusions: dict[FusionSite, Fusion] = {}
        self._misses: dict[fx.Node, list[NearMiss]] = {}
        self._disjoint: set[tuple[int, int]] = set()

    def value(self, argument: Any) -> Any:
        """Return `argument` with each node replaced by its fake tensor or symbolic number."""
        return values_in(argument)

    def calls_of(self, op: Any) -> list[fx.Node]:
        """Return the nodes that call this overload, or one of this name, and may be fused."""
        # Compare names: torch makes new objects for an op once an older definition is freed.
        overloads = {node: sole_overload(node.target) for node in calls(self.graph)}
        name = op if isinstance(op, str) else op.name()
        found = [node for node, each in overloads.items() if each and each.name() == name]
        return [x for x in found if self._allowed is None or self._site(x) in self._allowed]

    def is_split_point(self, node: fx.Node) -> bool:
        return any(key in self._split_points for key in self._effects_of(node).keys)

    def is_pure(self, node: fx.Node) -> bool:
        """Whether the node may be moved or dropped.

        A custom op is never pure, since its body may have side effects.
        """
        if node.op not in ("call_function", "call_method") or value_of(node) is None:
            return False
        effects = self._effects_of(node)
        return effects.pure and not effects.syncs and not self.is_split_point(node)

    def is_weight(self, node: fx.Node) -> bool:
        """Whether the node is a parameter, or a view of one, that the graph never writes to."""
        value = value_of(node)
        return isinstance(value, Tensor) and bool(storage_ids(value) & self._weights)

    @functools.cached_property
    def _weights(self) -> set[int]:
        parameters = storage_ids([x for x in self._inputs if isinstance(x, nn.Parameter)])
        users = (node for node in calls(self.graph) if storage_ids(input_values(node)) & parameters)
        return parameters.difference(*(self._effects_of(node).writes for node in users))

    def at_most(self, size: Any, limit: int) -> bool:
        """Whether `size` is at most `limit` in the calls that this graph is meant for.

        For a symbolic size the answer is no. The passes then run again, on a copy of the graph for
        such calls, where it is yes. It adds no guard, so a rewrite must be right at every size.
        """
        size = size if isinstance(size, int) else size.node.expr
        if isinstance(size, int) or size.is_number:
            return int(size) <= limit
        if self._bound is not None and size == self._bound.size:
            return self._bound.limit <= limit
        self._wanted_bounds[SizeBound(size, limit)] += 1
        return False

    def shares_memory(self, first: fx.Node, second: fx.Node) -> bool:
        return bool(storage_ids(value_of(first)) & storage_ids(value_of(second)))

    def writes_to(self, call: fx.Node, node: fx.Node) -> bool:
        """Whether `call` writes to the memory of `node`.

        If the answer relies on two inputs being disjoint, every later call checks that they are.
        """
        if call.op not in ("call_function", "call_method"):
            return False
        written, read = self._effects_of(call).writes, storage_ids(value_of(node))
        if written and not written & read:
            readers, writers = self._inputs_in(read), self._inputs_in(written)
            self._disjoint.update((reader, writer) for reader in readers for writer in writers)
        return bool(written & read)

    def evaluate(
        self, function: Any, args: Any, kwargs: Any, at: fx.Node, on_call: OnCall | None = None
    ) -> Any:
        """Call `function` on fake values, under the autocast state of the node `at`.

        Raises ValueError if that fails, or would hold for some of the graph's sizes only.
        """
        mode = next(x.fake_mode for x in self._inputs if isinstance(x, _torch.FakeTensor))
        modes = replace(at.meta.get("modes", Modes()), grad=False, inference=False)
        try:
            with (
                modes.entered(),
                _torch.fake_execution(mode),
                _torch.refusing_guards(mode),
                _OpCollector(on_call).intercept_all() if on_call else nullcontext(),
            ):
                return function(*args, **kwargs)
        except Exception as error:
            raise ValueError(summary_of(error).rstrip(".")) from error

    def rerun(self, node: fx.Node, args: Any, kwargs: Any, on_call: OnCall | None = None) -> Any:
        """Run a node's own call on other fake values, as `evaluate` does."""
        return self.evaluate(function_of(node), args, kwargs, node, on_call)

    def insert(self, target: Any, args: Any, kwargs: Any, before: fx.Node) -> fx.Node:
        """Add a call of a function, or of a method by its name."""
        kind = "call_method" if isinstance(target, str) else "call_function"
        with self.graph.inserting_before(before):
            node = self.graph.create_node(kind, target, tuple(args), dict(kwargs))
        self._positions[node] = self._positions[before]
        node.meta = {key: before.meta.get(key) for key in ("modes", "stack_trace")}
        node.meta["example_value"] = self.rerun(node, *argument_values(node))
        return node

    def replace(self, old: fx.Node, new: fx.Node) -> None:
        """Have the users of `old` use `new`, an inserted tensor with the same sizes and strides.

        `new` takes over the memory of `old`, so erase each earlier node that shares it.
        """
        memory, fresh, traced = storage_ids(value_of(new)), value_of(new), value_of(old)

        # The views that later nodes take must still be known as views of this result.
        def rebased(value: Any) -> Any:
            if value is fresh or not storage_ids(value) & memory:
                return traced if value is fresh else value
            return self.evaluate(traced.as_strided, (value.shape, value.stride()), {}, new)

        aliases = [new]
        for alias in aliases:
            alias.meta["example_value"] = map_leaves(rebased, value_of(alias))
            aliases += [x for x in alias.all_input_nodes if storage_ids(value_of(x)) & memory]
        old.replace_all_uses_with(new)

    def note_fusion(self, call: fx.Node) -> None:
        """Record a fusion for `explain`. It replaces any near miss at the same call."""
        self._misses.pop(call, None)
        fusion = Fusion(self._pass_name, _op_name(call), source_of_node(call))
        self._fusions[self._site(call)] = fusion

    def note_near_miss(self, call: fx.Node, reason: str, culprit: fx.Node) -> None:
        """Record why `call` was not fused. `culprit` is the node that prevents it."""
        source = source_of_node(culprit) or source_of_node(call)
        miss = NearMiss(self._pass_name, _op_name(call), reason, source)
        self._misses.setdefault(call, []).append(miss)

    def _site(self, call: fx.Node) -> FusionSite:
        return self._pass_name, self._positions[call]

    def _inputs_in(self, memory: set[int]) -> Iterable[int]:
        return [index for index, value in enumerate(self._inputs) if storage_ids(value) & memory]


class _PassRunner(Rewriting):
    def run(self, passes: Passes) -> FusionNotes:
        self._follow_writes()
        for name, rewrite in passes.items():
            self._pass_name = name
            try:
                if self._allowed is None or any(name == site[0] for site in self._allowed):
                    rewrite(self)
            except UnsplittableError:
                raise
            except Exception as error:
                raise GraphsplitError(
                    f"the pass {name} failed ({summary_of(error)}). Tell its author, and leave it "
                    'out with the "passes" option.'
                ) from error
        misses = [miss for each in self._misses.values() for miss in each]
        fusions, bounds = [*self._fusions.values()], (self._bound, self._wanted_bounds)
        return FusionNotes(fusions, misses, set(self._fusions), self._disjoint, *bounds)

    def _follow_writes(self) -> None:
        """Make later nodes use an in-place call's node, in place of the node that it wrote to.

        After `y.mul_(2)`, a trace goes on naming `y`, but passes follow values and not names.
        """
        newest: dict[int, fx.Node] = {}
        for node in self.graph.nodes:
            for earlier in node.all_input_nodes:
                if (written := newest.get(id(value_of(earlier)), earlier)) is not earlier:
                    node.replace_input_with(earlier, written)
            value = value_of(node)
            is_given = isinstance(value, Tensor) and any(x is value for x in input_values(node))
            if is_given and storage_ids(value) & self._effects_of(node).writes:
                newest[id(value)] = node


def run_passes(
    passes: Passes,
    graph: fx.Graph,
    effects_of: Callable[[fx.Node], Effects],
    split_points: Collection[Hashable],
    allowed: Collection[FusionSite] | None = None,
    bound: SizeBound | None = None,
) -> FusionNotes:
    """Rewrite `graph` in place. If `allowed` is given, fuse only at those sites."""
    return (
        _PassRunner(graph, effects_of, split_points, allowed, bound).run(passes)
        if passes
        else FusionNotes()
    )


class _OpCollector(Interceptor):
    """Reports the ops that each torch function runs."""

    def __init__(self, report: OnCall) -> None:
        self._report = report
        self._ops: list[OpCall] = []

    def on_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        ops, self._ops = self._ops, []
        if ops:
            self._report(tensors_in((args, kwargs)), ops)
        return result

    def on_op(self, op: Any, args: Any, kwargs: Any) -> Any:
        result = op(*args, **kwargs)
        if op.namespace != "prim":
            arguments = named_arguments(op, args, kwargs), named_arguments(op, (), {})
            effects = written_by(op, args, kwargs), is_random(op)
            self._ops.append(OpCall(_torch.schema_of(op).name, *arguments, result, *effects))
        return result


def _op_name(call: fx.Node) -> str:
    op = sole_overload(call.target)
    return usual_name(call) if op is None else _torch.schema_of(op).name
