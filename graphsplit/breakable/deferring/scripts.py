"""Make the calls that were put off, as the passes have left them."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx

from graphsplit.base.arguments import Arguments, Slot
from graphsplit.base.nodes import calls, function_of
from graphsplit.base.source import calling_from, source_of_node
from graphsplit.base.targets import sole_overload
from graphsplit.fusion.rewrite import FusionNotes


class Script:
    """A graph's calls. Each is made from the line that the user wrote it on."""

    def __init__(self, graph: fx.Graph, notes: FusionNotes) -> None:
        self.notes = notes
        self.ops = {op.name() for node in calls(graph) if (op := sole_overload(node.target))}
        slots: dict[fx.Node, Any] = {node: Slot(index) for index, node in enumerate(graph.nodes)}
        last_user = {x: node for node in graph.nodes for x in (node, *node.all_input_nodes)}

        def arguments(node: fx.Node) -> Arguments:
            return Arguments(*fx.map_arg((node.args, node.kwargs), slots.__getitem__))

        self.calls: list[tuple[Callable[..., Any], Arguments, int, list[int]]] = [
            (
                calling_from(source_of_node(node), function_of(node)),
                arguments(node),
                slots[node].index,
                [slots[x].index for x in (node, *node.all_input_nodes) if last_user[x] is node],
            )
            for node in calls(graph)
        ]
        self._outputs = arguments(graph.output_node()).slots

    def with_leaves(self, convert: Callable[[Any], Any]) -> "Script":
        """A copy in which the calls' arguments are converted."""
        script = copy.copy(self)
        script.calls = [
            (f, given.mapped(convert), slot, done) for f, given, slot, done in self.calls
        ]
        return script

    def run(self, inputs: Sequence[Tensor], outputs: dict[int, Tensor]) -> None:
        """Fills `outputs`, by position: if a call raises, with those that there are."""
        values = dict(enumerate(inputs))
        try:
            for function, arguments, slot, finished in self.calls:
                values[slot] = function(*arguments.filled(values))
                # A recording reuses pool memory only as early as it is let go here.
                for index in finished:
                    del values[index]
        finally:
            outputs |= {i: values[slot] for i, slot in enumerate(self._outputs) if slot in values}
