"""Find out what each FX node does, by tracking the ops that it runs on fake tensors."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from graphsplit import _torch
from graphsplit.analysis.capturability import DispatchedOp, waits_for_the_device
from graphsplit.analysis.intercept import Interceptor
from graphsplit.utils.nesting import tensors_in
from graphsplit.utils.nodes import (
    argument_values,
    calls,
    copy_graph,
    input_values,
    name_of,
    run_on_fakes,
    unpacked_from,
    value_of,
)
from graphsplit.utils.targets import (
    Target,
    is_custom_op,
    is_random,
    keys_of,
    sole_overload,
    written_by,
)
from graphsplit.utils.tensors import storage_ids

_ALLOCATIONS = {"empty", "empty_like", "empty_permuted", "empty_strided"}
_ALLOCATIONS |= {"new_empty", "new_empty_strided"}
_BRANCHES = {"cond", "while_loop"}


@dataclass
class Effects:
    """What one node does, besides computing its result."""

    keys: list[Any] = field(default_factory=list)
    """The key of every split target that the node calls."""
    ops: list[DispatchedOp] = field(default_factory=list)
    """The ops that it runs, with their fake arguments."""
    writes: set[int] = field(default_factory=set)
    """The ids of the storages that it writes to."""
    launches: bool = False
    """Whether it makes work for the device. Views, allocations and arithmetic on sizes do not."""
    syncs: bool = False
    """Whether it waits for the device."""
    uploads: bool = False
    """Whether it makes a device tensor from Python data."""
    pure: bool = True
    """Whether skipping it is harmless if nothing uses its result."""
    only_draws: bool = False
    """Whether it would be pure, if it did not advance a random generator."""


class EffectTracker(Interceptor):
    """Adds up the effects of the ops that run under its `intercept_ops`."""

    def __init__(self, inputs: set[int] | None = None) -> None:
        """Given the storages of the `inputs`, a write to any other storage is pure."""
        self._inputs = inputs
        self.ops: list[_torch.OpOverload] = []
        self.effects = Effects()

    def on_op(self, op: Any, args: Any, kwargs: Any) -> Any:
        result = op(*args, **kwargs)
        if isinstance(op, _torch.HigherOrderOperator):
            self.effects.launches, self.effects.pure, self.effects.only_draws = True, False, False
            self.effects.writes |= storage_ids((args, kwargs))
        elif op.namespace != "prim":
            self._note(op, args, kwargs, result)
        return result

    def _note(self, op: _torch.OpOverload, args: Any, kwargs: Any, result: Any) -> None:
        effects, name = self.effects, op.overloadpacket.__name__
        self.ops.append(op)
        effects.ops.append(DispatchedOp(op, args, kwargs))
        writes = storage_ids(written_by(op, args, kwargs))
        only_views = storage_ids(result) <= storage_ids((args, kwargs))
        effects.writes |= writes
        effects.syncs |= waits_for_the_device(op)
        effects.uploads |= name.startswith("lift_fresh") and result.device.type != "cpu"
        effects.launches |= (
            bool(writes)
            or is_custom_op(op)
            or name.startswith(("lift_fresh", "_assert_async"))
            or not (only_views or name in _ALLOCATIONS)
        )
        if (writes if self._inputs is None else writes & self._inputs) or is_custom_op(op):
            effects.pure = effects.only_draws = False
        elif effects.pure and is_random(op):
            effects.pure, effects.only_draws = False, True


def cached_effects(split_points: Iterable[Target]) -> Callable[[fx.Node], Effects]:
    """Return a function that gives the effects of a node, and caches them.

    Use it for one trace. The copies of its graph share their fake values, and so their effects.
    """
    composites = any(target.is_aten_op for target in split_points)
    known: dict[Any, tuple[Effects, Any]] = {}

    @functools.cache
    def effects_of(node: fx.Node) -> Effects:
        values = value_of(node), *input_values(node)
        if (key := (node.name, node.target, *map(id, values))) not in known:
            known[key] = _effects_of(node, composites), values  # Their ids must not be reused.
        return known[key][0]

    return effects_of


def _effects_of(node: fx.Node, composites: bool) -> Effects:
    """Run `node` on fake tensors, and return its effects.

    With `composites`, a second run finds the keys of composite ops, such as `aten::linear`.
    """
    if unpacked_from(node):
        return Effects()
    if leaf_call := node.meta.get("leaf_call"):
        return Effects(
            [leaf_call.target.key], [], set(leaf_call.written_storages), True, pure=False
        )
    if isinstance(node.target, _torch.HigherOrderOperator):
        return _effects_of_subgraphs(node, composites)
    if not tensors_in([value_of(node), input_values(node)]):
        op = sole_overload(node.target)
        custom = op is not None and is_custom_op(op)
        return Effects([*keys_of(node, [])], launches=custom, pure=not custom)
    tracker, outermost = EffectTracker(storage_ids(input_values(node))), EffectTracker()
    run_on_fakes(node, tracker.intercept_ops())
    if composites:
        run_on_fakes(node, outermost.intercept_ops(), composites=True)
    tracker.effects.keys = [*keys_of(node, outermost.ops + tracker.ops)]
    return tracker.effects


def _effects_of_subgraphs(node: fx.Node, composites: bool) -> Effects:
    """Return the effects of a higher-order op, which does what its subgraphs do.

    Examples are checkpoint, cond and an autograd function.
    """
    total = Effects([id(node.target)], launches=True, syncs=name_of(node) in _BRANCHES, pure=False)
    if name_of(node) == "triton_kernel_wrapper_mutation":
        launch = argument_values(node)[1]
        total.writes = storage_ids([launch["kwargs"][n] for n in _torch.triton_writes(launch)])
    for subgraph in input_values(node):
        if not isinstance(subgraph, fx.GraphModule):
            continue
        graph = copy_graph(subgraph)
        parameters = storage_ids([value_of(n) for n in graph.find_nodes(op="placeholder")])
        for inner in calls(graph):
            inner.meta["modes"] = node.meta["modes"]
            effects = _effects_of(inner, composites)
            total.keys += effects.keys
            total.ops += effects.ops
            total.syncs |= effects.syncs
            total.uploads |= effects.uploads
            if effects.writes & parameters:
                total.writes |= storage_ids(input_values(node))
    return total
