"""Group nodes into pieces and calls, and give each value that passes between them a slot."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from graphsplit import _torch
from graphsplit.analysis.effects import Effects
from graphsplit.compiled.fingerprint import fingerprint
from graphsplit.compiled.partition.roles import NodePlacement, Role
from graphsplit.compiled.program import EagerStep, NodeStep, Piece, SetupStep, ViewStep
from graphsplit.runtime.output_specs import AliasOutput, OutputSpec, TensorOutput, spec_of_traced
from graphsplit.utils.global_modes import Modes
from graphsplit.utils.nesting import ArgumentTemplate, Slot, leaves, map_leaves, tensors_in
from graphsplit.utils.nodes import (
    UnsplittableError,
    argument_values,
    calls,
    function_of,
    input_values,
    name_of,
    symbols_in,
    unpacked_from,
    value_of,
)
from graphsplit.utils.source import source_of_node
from graphsplit.utils.targets import is_custom_op, sole_overload
from graphsplit.utils.tensors import storage_ids

_SPLIT_AROUND_BOTH = (
    'in "split_ops", name a module class, method or function that holds both this and the write.'
)


class StepBuilder:
    """A builder of a program's steps from a graph whose nodes have their roles."""

    def __init__(
        self,
        graph: fx.Graph,
        placements: Mapping[fx.Node, NodePlacement],
        effects: Mapping[fx.Node, Effects],
        written: set[int],
        known_symbols: set[sympy.Symbol],
        needs_grad: bool,
    ) -> None:
        self._graph, self._placements, self._effects = graph, placements, effects
        self._written, self._known_symbols, self._needs_grad = written, known_symbols, needs_grad
        self._order = {node: index for index, node in enumerate(graph.nodes)}
        self._writes: defaultdict[int, list[int]] = defaultdict(list)
        self._last_use: dict[int, int] = {}
        for node, index in self._order.items():
            for storage in effects[node].writes if node in effects else ():
                self._writes[storage].append(index)
            # A plain function may keep what it is given.
            end = len(self._order) if "leaf_call" in node.meta else index
            for storage in storage_ids(input_values(node)):
                self._last_use[storage] = max(end, self._last_use.get(storage, 0))
        self._last_write = {storage: writes[-1] for storage, writes in self._writes.items()}
        self._inputs = graph.find_nodes(op="placeholder")
        # A node's slot, or for a tuple of results the same nesting of slots.
        self._slots: dict[fx.Node, Any] = {n: Slot(i) for i, n in enumerate(self._inputs)}
        self._size_inputs = {
            value_of(node).node.expr: node
            for node in reversed(self._inputs)
            if isinstance(value_of(node), torch.SymInt)
        }
        self._positions = itertools.count()
        self.slot_count = len(self._inputs)
        self.symbols = symbols_in([v for n in self._inputs if isinstance(v := value_of(n), Tensor)])
        """The sizes that a recording depends on. Other integer inputs only reach op bodies."""

    def build(self) -> tuple[list[Any], list[fx.Node], list[Any], Any]:
        """Return the steps, the nodes behind the outputs, the output views and the outputs."""
        output = self._graph.output_node()
        groups = self._groups()
        dependencies = [self._dependencies(group) for group in groups]
        output_views, output_bases = self._dependencies([output])
        crossing = {*output_bases, *(node for _, bases in dependencies for node in bases)}
        self._reject_shared_memory(crossing)
        self._reject_writes_to_kept_memory()

        steps: list[Piece | NodeStep] = []
        for group, (derived, _) in zip(groups, dependencies, strict=True):
            outputs = [node for node in group if node in crossing]
            if any(self._role(node) is Role.KERNEL for node in group):
                steps.append(self._build_piece([*derived, *group], outputs))
            elif self._joins_its_neighbours(group[0]):
                steps += self._build_joined(derived, group, outputs)
            else:
                steps += self._build_steps([*derived, *group])
        results = [node for node in output_bases if self._role(node) is not Role.INPUT]
        return steps, results, self._build_steps(output_views), self._with_slots(output.args[0])

    def slot_of(self, node: fx.Node) -> int:
        return self._slots[node].index

    def _role(self, node: fx.Node) -> Role:
        return self._placements[node].role

    def _groups(self) -> list[list[fx.Node]]:
        """Return runs of nodes in program order. Most eager nodes are alone with their results."""
        groups: list[list[fx.Node]] = []
        placed = (node for node in calls(self._graph) if self._role(node) is not Role.DERIVED)
        for eager, run in itertools.groupby(placed, lambda node: self._role(node) is Role.EAGER):
            for index, node in enumerate(run):
                is_apart = index == 0 or (
                    eager
                    and not unpacked_from(node)
                    and not all(map(self._joins_its_neighbours, (groups[-1][0], node)))
                )
                if is_apart:
                    groups.append([])
                groups[-1].append(node)
        return groups

    def _joins_its_neighbours(self, node: fx.Node) -> bool:
        """Whether this eager node can be one call with others like it, which costs less host time.

        A padded call and a custom op each need a step of their own.
        """
        if not self._placements[node].follows_a_size or "padding" in node.meta:
            return False
        return not any(is_custom_op(call.op) for call in self._effects[node].ops)

    def _dependencies(self, group: Sequence[fx.Node]) -> tuple[list[fx.Node], list[fx.Node]]:
        """Return the derived nodes that `group` uses, and the earlier steps' nodes behind them."""
        seen, pending = set(group), list(group)
        derived, bases = [], []
        while pending:
            for node in pending.pop().all_input_nodes:
                if node in seen:
                    continue
                seen.add(node)
                if self._role(node) is Role.DERIVED:
                    derived.append(node)
                    pending.append(node)
                else:
                    bases.append(node)
        return self._in_order(derived), self._in_order(bases)

    def _in_order(self, nodes: Iterable[fx.Node]) -> list[fx.Node]:
        return sorted(nodes, key=self._order.__getitem__)

    def _reject_shared_memory(self, crossing: set[fx.Node]) -> None:
        """Raise if two values that cross a cut share memory that is written to.

        Slots are copied one by one, so a write to one would not reach the other.
        """
        sharing = defaultdict(list)
        for node in self._in_order({*crossing, *self._inputs}):
            for storage in storage_ids(value_of(node)) & self._written:
                sharing[storage].append(node)
        for storage, nodes in sharing.items():
            # A view that is an automatic cut may be a copy, if it is taken after the last write.
            nodes = [
                node
                for node in nodes
                if self._placements[unpacked_from(node) or node].reason is None
                or self._order[node] <= self._last_write[storage]
            ]
            if len(nodes) > 1 and self._role(nodes[-1]) is not Role.INPUT:
                raise UnsplittableError(
                    nodes[-1],
                    "its result is a view of another tensor, and one of them is written to.",
                    _SPLIT_AROUND_BOTH,
                )

    def _reject_writes_to_kept_memory(self) -> None:
        """Raise if a tensor is written to once a split point keeps it, since it may keep a copy."""
        inputs = storage_ids([*map(value_of, self._inputs)])
        for node in calls(self._graph):
            if call := node.meta.get("leaf_call"):
                kept = call.kept_results | (call.kept_arguments - inputs)
                if any(self._last_write.get(storage, 0) > self._order[node] for storage in kept):
                    raise UnsplittableError(
                        node,
                        "the split point keeps a tensor that the model then writes to.",
                        _SPLIT_AROUND_BOTH,
                    )

    def _new_slot(self, _: Any = None) -> Slot:
        self.slot_count += 1
        return Slot(self.slot_count - 1)

    def _with_slots(self, arguments: Any) -> Any:
        return map_leaves(lambda a: self._slots[a] if isinstance(a, fx.Node) else a, arguments)

    def _spec_of(self, value: Any) -> OutputSpec:
        symbols = symbols_in(value)
        if not symbols <= self._known_symbols:  # No piece uses it, so anything will do.
            return OutputSpec()
        self.symbols |= symbols
        return spec_of_traced(value)

    def _build_piece(self, nodes: Sequence[fx.Node], outputs: Sequence[fx.Node]) -> Piece:
        nodes, used = self._in_order(nodes), self._used_by(nodes)
        symbols = symbols_in([value_of(node) for node in used])
        self.symbols |= symbols
        # Inductor needs each symbol as an input: a size such as 2 * n does not tell it n.
        sizes = [self._size_inputs[symbol] for symbol in sorted(symbols, key=str)]
        inputs = list(dict.fromkeys([*sizes, *used]))
        graph = _subgraph(inputs, nodes, outputs)
        key = fingerprint(graph)
        writes = set().union(*(self._effects[n].writes for n in nodes if n in self._effects))
        touched = storage_ids([value_of(node) for node in (*inputs, *outputs)])
        kernels = [node for node in nodes if self._role(node) is Role.KERNEL]
        # Inductor would take its time, and then call the same ops.
        ops = [sole_overload(node.target) for node in kernels if not unpacked_from(node)]
        is_opaque = all(op is not None and is_custom_op(op) for op in ops)
        self._slots.update({node: self._new_slot() for node in outputs})
        return Piece(
            position=next(self._positions),
            module=_module_of(graph, "Piece"),
            fingerprint=key,
            inputs=tuple(self._slots[node].index for node in inputs),
            outputs=tuple(self._slots[node].index for node in outputs),
            specs=tuple(self._spec_of(value_of(node)) for node in outputs),
            writes=tuple(i for i, n in enumerate(inputs) if storage_ids(value_of(n)) & writes),
            # A compiled backward may save a tensor that eager would not, and then find it changed.
            compilable=not (is_opaque or (self._needs_grad and touched & self._written)),
            source=source_of_node(kernels[0]),
            op_count=sum(not unpacked_from(node) for node in kernels),
            uncut=tuple(
                (point.name, source_of_node(node))
                for node in kernels
                if (point := self._placements[node].uncut)
            ),
        )

    def _used_by(self, nodes: Sequence[fx.Node]) -> list[fx.Node]:
        inside = set(nodes)
        used = (a for node in self._in_order(nodes) for a in node.all_input_nodes)
        return [node for node in dict.fromkeys(used) if node not in inside]

    def _build_joined(
        self, derived: Sequence[fx.Node], group: Sequence[fx.Node], outputs: Sequence[fx.Node]
    ) -> list[NodeStep]:
        """Return one step for a run of eager nodes, after those for the views that never change."""
        fixed: list[fx.Node] = []
        for node in derived:
            if all(base in fixed or self._is_fixed(base) for base in node.all_input_nodes):
                fixed.append(node)
        steps = self._build_steps(fixed)
        nodes = self._in_order([node for node in (*derived, *group) if node not in fixed])
        inputs = self._used_by(nodes)
        arguments = ArgumentTemplate(self._with_slots(inputs), {})
        self._slots.update({node: self._new_slot() for node in outputs})
        (name, reason), *others = [
            (name_of(node), why) for node in group if (why := self._placements[node].reason)
        ]
        step = EagerStep(
            name,
            reason.source,
            _module_of(_subgraph(inputs, nodes, outputs), "BetweenGraphs").forward,
            Modes(),
            arguments,
            tuple(map(self.slot_of, outputs)),
            [self._spec_of(value_of(node)) for node in outputs],
            position=next(self._positions),
            reason=reason,
            captures_as=None,
            modules=(),
            padding=None,
            others=others,
        )
        for _ in others:  # A dump lists each node.
            next(self._positions)
        return [*steps, step]

    def _is_fixed(self, node: fx.Node) -> bool:
        """Whether the node has one address, or one value, in all replays of a tape."""
        if isinstance(value := value_of(node), torch.SymInt) and self._role(node) is Role.INPUT:
            return symbols_in(value) <= self._known_symbols
        return self._role(node) in (Role.KERNEL, Role.SETUP)

    def _build_steps(self, nodes: Sequence[fx.Node]) -> list[NodeStep]:
        """Return a step for each of these nodes that needs one. They are in no piece."""
        steps = []
        for node in self._in_order(nodes):
            if node.op == "get_attr":
                self._slots[node] = node.meta["attribute"]
            elif (whole := unpacked_from(node)) and not isinstance(value_of(whole), torch.Size):
                self._slots[node] = operator.getitem(*self._with_slots(node.args))
            else:
                steps.append(self._build_step(node))
        return steps

    def _build_step(self, node: fx.Node) -> NodeStep:
        placement, value = self._placements[node], value_of(node)
        arguments = ArgumentTemplate(*self._with_slots((node.args, node.kwargs)))
        is_size = isinstance(value, torch.Size)
        self._slots[node] = self._new_slot() if is_size else map_leaves(self._new_slot, value)
        name = placement.split_at.name if placement.split_at else name_of(node)
        outputs = tuple(slot.index for slot in leaves(self._slots[node]))
        call = name, source_of_node(node), function_of(node), node.meta["modes"], arguments, outputs
        if placement.role is Role.DERIVED:
            return ViewStep(*call, ())
        specs = [
            self._result_spec(node, result) for result in ([value] if is_size else leaves(value))
        ]
        if placement.role is Role.SETUP:
            self.symbols |= symbols_in([value_of(argument) for argument in node.all_input_nodes])
            return SetupStep(*call, specs)
        return EagerStep(
            *call,
            specs,
            position=next(self._positions),
            reason=placement.reason,
            captures_as=placement.split_at if placement.capturable else None,
            modules=node.meta["leaf_call"].modules if "leaf_call" in node.meta else (),
            padding=node.meta.get("padding"),
        )

    def _result_spec(self, node: fx.Node, result: Any) -> OutputSpec:
        spec = self._spec_of(result)
        if id(result) in _returned_arguments(node):
            return AliasOutput()
        if self._may_have_any_shape(node, result):
            return OutputSpec()
        # An op never returns its argument, but a plain function may do so on some calls only.
        if "leaf_call" not in node.meta or not isinstance(spec, TensorOutput):
            return spec
        arguments = tensors_in(argument_values(node))
        if _torch.storage_id(result) in storage_ids(arguments):
            return spec

        if self._last_write.get(_torch.storage_id(result), 0) > self._order[node]:
            return replace(spec, must_not_alias=tuple(range(len(arguments))))
        # The check costs host time, and a write after the result's last use cannot reach it.
        lifetime = range(
            self._order[node] + 1, self._last_use.get(_torch.storage_id(result), 0) + 1
        )
        positions = tuple(
            position
            for position, argument in enumerate(arguments)
            if any(index in lifetime for index in self._writes[_torch.storage_id(argument)])
        )
        return replace(spec, must_not_alias=positions)

    def _may_have_any_shape(self, node: fx.Node, result: Any) -> bool:
        """Whether only split points use this result of one, and the trace has not read its size."""
        point = self._placements[node].split_at
        if point is None or not isinstance(result, Tensor) or any(node.meta.get("padded_dims", ())):
            return False
        if _torch.was_size_read(result) or self._last_write.keys() & storage_ids(
            [result, input_values(node)]
        ):
            return False
        holders = [x for x in (node, *filter(unpacked_from, node.users)) if value_of(x) is result]
        users = [self._placements.get(user) for holder in holders for user in holder.users]
        if not users or any("had_other_users" in holder.meta for holder in holders):
            return False
        return all(user and user.split_at for user in users)


def _subgraph(
    inputs: Sequence[fx.Node], nodes: Sequence[fx.Node], outputs: Sequence[fx.Node]
) -> fx.Graph:
    graph, copies = fx.Graph(), {}
    for index, node in enumerate(inputs):
        copies[node] = graph.placeholder(f"input_{index}")
        copies[node].meta["example_value"] = value_of(node)
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        if node.op == "get_attr":
            copies[node].target = node.name
    graph.output(tuple(copies[node] for node in outputs))
    return graph


def _module_of(graph: fx.Graph, name: str) -> fx.GraphModule:
    """Return a module that runs each of the graph's nodes under that node's modes."""
    root = torch.nn.Module()
    for node in graph.find_nodes(op="get_attr"):
        setattr(root, str(node.target), node.meta["attribute"])
    for node in calls(graph):
        function = function_of(node)
        if (wrapped := node.meta["modes"].around(function)) is not function:
            with graph.inserting_before(node):
                replacement = graph.call_function(wrapped, node.args, node.kwargs)
            replacement.meta = node.meta | {"function": function}
            node.replace_all_uses_with(replacement)
            graph.erase_node(node)
    return fx.GraphModule(root, graph, name)


def _returned_arguments(node: fx.Node) -> set[int]:
    """Return the ids of the results of `node` that the graph has replaced by its arguments."""
    found = {id(value_of(node))} if "returns_argument" in node.meta else set()
    for user in node.users:
        if unpacked_from(user):
            found |= _returned_arguments(user)
    return found
