"""Decide for each node whether it is captured, run eagerly, or just a way of naming memory."""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass

import sympy
import torch
from torch import fx

from graphsplit.base.nesting import tensors_in
from graphsplit.base.nodes import input_values, symbols_in, unpacked_from, value_of
from graphsplit.base.source import source_of_node
from graphsplit.base.targets import Target
from graphsplit.base.tensors import storage_ids
from graphsplit.compiled.programs.steps import Role
from graphsplit.errors import Reason
from graphsplit.watching.effects import Effects
from graphsplit.watching.hazards import DATA_DEPENDENT, HOST_SYNC, UPLOAD, on_another_device


@dataclass(frozen=True)
class Verdict:
    role: Role
    split_at: Target | None = None
    reason: Reason | None = None
    """Why a node runs eagerly although nobody asked for that."""
    capturable: bool = False
    """Nothing around this split point keeps it out of a full graph."""
    uncut: Target | None = None
    """The split point that it is, if it stays in its piece."""


def assign_roles(
    graph: fx.Graph,
    effects: Mapping[fx.Node, Effects],
    targets: Mapping[Hashable, Target],
    device: torch.device,
    known_symbols: set[sympy.Symbol],
    *,
    folds_constants: bool,
    uncut: Collection[Target],
) -> dict[fx.Node, Verdict]:
    verdicts: dict[fx.Node, Verdict] = {}
    data_dependent: set[fx.Node] = set()

    def judge(node: fx.Node) -> Verdict:
        if node.op == "placeholder":
            return Verdict(Role.INPUT)
        if node.op == "get_attr":
            return Verdict(Role.DERIVED)
        if container := unpacked_from(node):
            return Verdict(verdicts[container].role)
        effect = effects[node]
        if target := next((targets[key] for key in effect.keys if key in targets), None):
            capturable = not obstacle(node, effect)
            if not (capturable and effect.launches and target in uncut):
                return Verdict(Role.EAGER, split_at=target, capturable=capturable)
            return Verdict(Role.KERNEL, uncut=target)
        if _is_derived(node, effect):
            return Verdict(Role.DERIVED)
        if problem := obstacle(node, effect):
            return Verdict(Role.EAGER, reason=Reason(*problem, source_of_node(node)))
        return Verdict(Role.KERNEL if effect.launches else Role.SETUP)

    def obstacle(node: fx.Node, effect: Effects) -> tuple[str, str] | None:
        if effect.syncs:
            return HOST_SYNC, "keep the value in a tensor."
        if node in data_dependent or not data_dependent.isdisjoint(node.all_input_nodes):
            return DATA_DEPENDENT, "use a mask and fixed sizes."
        for tensor in tensors_in([value_of(node), input_values(node)]):
            if tensor.device != device:
                return on_another_device(tensor.device, device)
        if effect.uploads and not folds_constants:
            return UPLOAD
        return None

    for node in graph.nodes:
        if node.op == "output":
            continue
        if not symbols_in(value_of(node)) <= known_symbols:
            data_dependent.add(node)
        verdicts[node] = judge(node)
        if verdicts[node].role is Role.DERIVED and data_dependent & set(node.all_input_nodes):
            data_dependent.add(node)
    return verdicts


def _is_derived(node: fx.Node, effect: Effects) -> bool:
    if effect.launches or effect.syncs or value_of(node) is None:
        return False
    results, arguments = storage_ids(value_of(node)), storage_ids(input_values(node))
    return results <= arguments if results else not arguments
