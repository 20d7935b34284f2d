"""The first half of a backend call, which `torch.compile` and `explain` share."""

from dataclasses import dataclass

from torch import fx

from graphsplit import _torch, registry
from graphsplit.devices import has_graphs
from graphsplit.errors import Reason
from graphsplit.options import Options
from graphsplit.program import Program
from graphsplit.splitting.nodes import UnsplittableError
from graphsplit.splitting.split import split_graph

_GRADIENTS = Reason(
    "gradients are enabled, and graphs are for inference only.",
    'call the model under `torch.no_grad()`, or set the "graphs" option to "none".',
)


@dataclass(frozen=True)
class Plan:
    program: Program | None
    """None if the graph must run as it is."""
    wants_graphs: bool
    obstacle: Reason | None
    """Why none of the graph is captured."""


def plan_graph(graph: fx.GraphModule, options: Options) -> Plan:
    registry.note_compiled(_torch.code_being_compiled())
    try:
        program = split_graph(
            graph, registry.split_points(options), folds_constants=options.compiler == "inductor"
        )
    except UnsplittableError as error:
        return Plan(None, options.graphs != "none", error.reason)
    wants_graphs = options.graphs != "none" and has_graphs(program.device, options.simulate)
    return Plan(program, wants_graphs, _GRADIENTS if wants_graphs and program.needs_grad else None)
