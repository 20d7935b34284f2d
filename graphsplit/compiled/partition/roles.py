"""Decide for each node whether it is captured, runs eagerly, or is only a view or a size."""

import enum
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, replace

import sympy
import torch
from torch import fx

from graphsplit.analysis.capturability import Hazard, why_uncapturable
from graphsplit.analysis.effects import Effects
from graphsplit.analysis.hazards import DATA_DEPENDENT, HOST_SYNC, MAKE_SPLIT_OP, UPLOAD
from graphsplit.errors import Reason
from graphsplit.utils.nesting import tensors_in
from graphsplit.utils.nodes import input_values, symbols_in, unpacked_from, value_of
from graphsplit.utils.source import source_of_node
from graphsplit.utils.targets import Target
from graphsplit.utils.tensors import storage_ids

# Such a node already runs between graphs, so a split op would not help.
_FIXES = {
    HOST_SYNC: "keep the value in a tensor.",
    DATA_DEPENDENT: "keep sizes fixed, as `torch.where` does.",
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


def assign_roles(
    graph: fx.Graph,
    effects: Mapping[fx.Node, Effects],
    targets: Mapping[Hashable, Target],
    device: torch.device,
    known_symbols: set[sympy.Symbol],
    *,
    folds_constants: bool,
    uncut: Collection[Target],
) -> dict[fx.Node, NodePlacement]:
    """Return the placement of each node. A size outside `known_symbols` depends on data."""
    placements: dict[fx.Node, NodePlacement] = {}
    data_dependent: set[fx.Node] = set()

    def place(node: fx.Node) -> NodePlacement:
        if node.op == "placeholder":
            return NodePlacement(Role.INPUT)
        if node.op == "get_attr":
            return NodePlacement(Role.DERIVED)
        if container := unpacked_from(node):
            return NodePlacement(placements[container].role)
        effect = effects[node]
        if target := next((targets[key] for key in effect.keys if key in targets), None):
            capturable = not obstacle(node, effect)
            if not (capturable and effect.launches and target in uncut):
                return NodePlacement(Role.EAGER, split_at=target, capturable=capturable)
            return NodePlacement(Role.KERNEL, uncut=target)
        if _is_derived(node, effect):
            return NodePlacement(Role.DERIVED)
        if hazard := obstacle(node, effect):
            fix = _FIXES.get(hazard.cause) or hazard.fix or MAKE_SPLIT_OP
            return NodePlacement(Role.EAGER, reason=Reason(hazard.cause, fix, source_of_node(node)))
        return NodePlacement(Role.KERNEL if effect.launches else Role.SETUP)

    def obstacle(node: fx.Node, effect: Effects) -> Hazard | None:
        if effect.syncs:  # A branch waits for the device too, though it runs no op that does.
            return Hazard(HOST_SYNC)
        if node in data_dependent or not data_dependent.isdisjoint(node.all_input_nodes):
            return Hazard(DATA_DEPENDENT)
        tensors = tensors_in([value_of(node), input_values(node)])
        hazard = why_uncapturable(effect.ops, tensors, device)
        return hazard or (Hazard(*UPLOAD) if effect.uploads and not folds_constants else None)

    for node in graph.nodes:
        if node.op == "output":
            continue
        if not symbols_in(value_of(node)) <= known_symbols:
            data_dependent.add(node)
        placements[node] = place(node)
        if placements[node].role is Role.DERIVED and data_dependent & set(node.all_input_nodes):
            data_dependent.add(node)
        if node in data_dependent:
            placements[node] = replace(placements[node], is_loose=True)
    return placements


def _is_derived(node: fx.Node, effect: Effects) -> bool:
    """Whether the node only takes a view or does arithmetic on sizes."""
    if effect.launches or effect.syncs or value_of(node) is None:
        return False
    results, arguments = storage_ids(value_of(node)), storage_ids(input_values(node))
    return results <= arguments if results else not arguments
