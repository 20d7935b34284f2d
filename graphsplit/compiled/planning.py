"""The first half of a backend call, which `torch.compile` and `explain` share."""

from dataclasses import dataclass

from torch import fx

from graphsplit import _torch
from graphsplit.base.nodes import UnsplittableError
from graphsplit.base.targets import Target
from graphsplit.compiled.programs.program import Program
from graphsplit.compiled.splitting.split import split_graph
from graphsplit.declarations import registry
from graphsplit.declarations.options import Options
from graphsplit.errors import Reason
from graphsplit.fusion.discovery import Passes
from graphsplit.runtime.devices import has_graphs
from graphsplit.watching.hazards import GRADIENTS


@dataclass(frozen=True)
class Plan:
    program: Program | None
    """None if the graph must run as it is."""
    has_graphs: bool
    """Whether its device has them."""
    obstacle: Reason | None
    """Why none of the graph is captured."""


def plan_graph(graph: fx.GraphModule, options: Options, passes: Passes) -> Plan:
    registry.note_compiled(_torch.code_being_compiled())
    points = registry.split_points(options)
    try:
        program = split_graph(
            graph,
            points,
            passes=passes,
            folds_constants=options.compiler == "inductor",
            token_dims=options.argument_token_dims if options.capture_sizes else None,
            uncut=[point for point in points.values() if _is_compiled_through(point, options)],
        )
    except UnsplittableError as error:
        return Plan(None, True, error.reason)
    return plan_for(program, options)


def _is_compiled_through(point: Target, options: Options) -> bool:
    """In a full graph, a cut at one of torch's own ops would only keep Inductor from fusing."""
    is_torchs = point.name.startswith("aten::") and not point.is_plain_function
    # Padding needs the cut, for an op that mixes tokens.
    is_whole = options.graphs == "full" and not options.capture_sizes
    return (
        is_whole and options.compiler == "inductor" and is_torchs and registry.is_capturable(point)
    )


def plan_for(program: Program, options: Options) -> Plan:
    can_capture = has_graphs(program.device, options.simulate)
    is_blocked = can_capture and program.needs_grad and options.graphs != "none"
    return Plan(program, can_capture, GRADIENTS if is_blocked else None)
