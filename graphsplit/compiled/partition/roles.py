"""Decide for each node whether it is captured, runs eagerly, or is only a view or a size."""

import enum
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, replace

import sympy
import torch
from torch import fx

from graphsplit import _torch
from graphsplit.analysis.capturability import Hazard, why_uncapturable
from graphsplit.analysis.effects import Effects
from graphsplit.analysis.hazards import DATA_DEPENDENT, HOST_SYNC, UPLOAD
from graphsplit.errors import SPLIT_AROUND_IT, Reason, or_split_around_it
from graphsplit.utils.nesting import tensors_in
from graphsplit.utils.nodes import (
    input_values,
    symbols_in,
    unpacked_from,
    value_of,
)
from graphsplit.utils.source import source_of_node
from graphsplit.utils.targets import Target
from graphsplit.utils.tensors import storage_ids

CHANGING_SIZE = "it uses a size or a position that changes from call to call."
_KEPT = "it uses a tensor that a split point keeps, of which a graph would get a copy."

# Such a node already runs between graphs. A split point around it makes one call of many.
_FIXES = {
    HOST_SYNC: f"keep the value in a tensor, or {SPLIT_AROUND_IT}",
    DATA_DEPENDENT: f"keep sizes fixed, as `torch.where` does, or {SPLIT_AROUND_IT}",
    _KEPT: SPLIT_AROUND_IT,
    CHANGING_SIZE: 'use a cache of fixed size, or set the "graphs" option to "none".',
}


class Role(enum.Enum):
    """The part that a node plays in a program."""

    INPUT = enum.auto()
    DERIVED = enum.auto()
    """A view, or arithmetic on sizes. Each step that needs it works it out for itself, so no two
    values that cross a cut share memory, and no compiler has to preserve that they do."""
    SETUP = enum.auto()
    """An allocation, size query or assertion: it has a place in the order, but no kernel."""
    KERNEL = enum.auto()
    EAGER = enum.auto()


@dataclass(frozen=True)
class NodePlacement:
    """A node's role, and the reason for it."""

    role: Role
    split_at: Target | None = None
    reason: Reason | None = None
    """Why a node runs eagerly although nobody asked for that."""
    capturable: bool = False
    """Whether this call of a split point has no hazard that keeps it out of a full graph."""
    uncut: Target | None = None
    """The split point that the node calls, if the node stays in its piece."""
    is_loose: bool = False
    """Whether its value has no fixed shape, or is a view of one that has none. No piece uses it."""

    @property
    def follows_a_size(self) -> bool:
        """Whether it runs eagerly because of a size that keeps changing."""
        return self.reason is not None and self.reason.cause == CHANGING_SIZE


def assign_roles(
    graph: fx.Graph,
    effects: Mapping[fx.Node, Effects],
    targets: Mapping[Hashable, Target],
    device: torch.device,
    known_symbols: set[sympy.Symbol],
    *,
    changing: set[sympy.Symbol],
    folds_constants: bool,
    uncut: Collection[Target],
) -> dict[fx.Node, NodePlacement]:
    """Return the placement of each node.

    Pieces use only the `known_symbols`. Any other size is `changing`, or depends on data.
    """
    placements: dict[fx.Node, NodePlacement] = {}
    loose: dict[fx.Node, str] = {}  # Each node whose value no piece may use, with the cause.
    kept = {
        x for node in effects if (call := node.meta.get("leaf_call")) for x in call.kept_results
    }
    shared = kept | _shared_storages(graph, effects)

    def place(node: fx.Node) -> NodePlacement:
        if node.op == "placeholder":
            return NodePlacement(Role.INPUT)
        if node.op == "get_attr":
            return NodePlacement(Role.DERIVED)
        if container := unpacked_from(node):
            return NodePlacement(placements[container].role)
        effect = effects[node]
        if target := next((targets[key] for key in effect.keys if key in targets), None):
            changes_state = "leaf_call" in node.meta and node.meta["leaf_call"].changes_state
            capturable = not (changes_state or obstacle(node, effect))
            if not (capturable and effect.launches and target in uncut):
                return NodePlacement(Role.EAGER, split_at=target, capturable=capturable)
            return NodePlacement(Role.KERNEL, uncut=target)
        if _is_derived(node, effect) and not is_copied_view(node):
            return NodePlacement(Role.DERIVED)
        if hazard := obstacle(node, effect):
            fix = _FIXES.get(hazard.cause) or or_split_around_it(hazard.fix or SPLIT_AROUND_IT)
            return NodePlacement(Role.EAGER, reason=Reason(hazard.cause, fix, source_of_node(node)))
        return NodePlacement(Role.KERNEL if effect.launches else Role.SETUP)

    def is_copied_view(node: fx.Node) -> bool:
        """Whether pieces get a copy of this view, whose shape is fixed though its place is not."""
        value = value_of(node)
        is_fixed = isinstance(value, torch.Tensor) and node not in loose
        return is_fixed and why_loose(node) == CHANGING_SIZE and not storage_ids(value) & shared

    def why_loose(node: fx.Node) -> str | None:
        return next(filter(None, map(loose.get, (node, *node.all_input_nodes))), None)

    def obstacle(node: fx.Node, effect: Effects) -> Hazard | None:
        if effect.syncs:  # A branch waits for the device too, though it runs no op that does.
            return Hazard(HOST_SYNC)
        if cause := why_loose(node):
            return Hazard(cause)
        tensors = tensors_in([value_of(node), input_values(node)])
        hazard = why_uncapturable(effect.ops, tensors, device)
        return hazard or (Hazard(*UPLOAD) if effect.uploads and not folds_constants else None)

    for node in graph.nodes:
        if node.op == "output":
            continue
        if unknown := symbols_in(value_of(node)) - known_symbols:
            loose[node] = CHANGING_SIZE if unknown <= changing else DATA_DEPENDENT
        elif isinstance(value_of(node), _torch.ObjectInput) or storage_ids(value_of(node)) & kept:
            loose[node] = _KEPT
        placements[node] = place(node)
        if placements[node].role is Role.DERIVED and (cause := why_loose(node)):
            loose[node] = cause
        if node in loose:
            placements[node] = replace(placements[node], is_loose=True)
    return placements


def _shared_storages(graph: fx.Graph, effects: Mapping[fx.Node, Effects]) -> set[int]:
    """Return the storages for whose views a copy cannot stand, since something may write to them.

    The caller may write to an output, and a plain function to any argument.
    """
    users = [graph.output_node(), *(node for node in effects if "leaf_call" in node.meta)]
    given = storage_ids([input_values(node) for node in users])
    return given.union(*(effect.writes for effect in effects.values()))


def _is_derived(node: fx.Node, effect: Effects) -> bool:
    """Whether the node only takes a view or does arithmetic on sizes."""
    if effect.launches or effect.syncs or value_of(node) is None:
        return False
    results, arguments = storage_ids(value_of(node)), storage_ids(input_values(node))
    return results <= arguments if results else not arguments
