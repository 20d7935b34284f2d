"""Run the passes on Dynamo's graph, and cut a copy of it into a program at its split points.

Steps keep program order, so in-place writes land as they do in eager mode.
"""

import functools
import operator
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from graphsplit import _torch
from graphsplit.analysis.effects import Effects, cached_effects
from graphsplit.analysis.hazards import GRADIENTS
from graphsplit.compiled.growing_sizes import seen_to_grow
from graphsplit.compiled.partition.attention import simplify_attention
from graphsplit.compiled.partition.builder import StepBuilder
from graphsplit.compiled.partition.growth import find_growth
from graphsplit.compiled.partition.normalize import (
    annotate_modes,
    reshape_out_of_place,
    specialize_floats,
    unpack_results,
    unpack_sizes,
    use_returned_arguments,
    validate,
)
from graphsplit.compiled.partition.padding import plan_padding
from graphsplit.compiled.partition.roles import NodePlacement, Role, assign_roles
from graphsplit.compiled.program import Program
from graphsplit.compiled.short_steps import bound_for_short_steps, is_worth_having
from graphsplit.debug.dump import reporting_passes
from graphsplit.declarations import registry
from graphsplit.declarations.options import AxisDims, Options
from graphsplit.errors import Reason
from graphsplit.events import EventStream
from graphsplit.fusion.discovery import Passes, passes_on
from graphsplit.fusion.rewrite import SizeBound, run_passes
from graphsplit.runtime.devices import has_graphs
from graphsplit.utils.nesting import tensors_in
from graphsplit.utils.nodes import (
    UnsplittableError,
    calls,
    copy_graph,
    input_values,
    name_of,
    symbols_in,
    value_of,
)
from graphsplit.utils.targets import Target, sole_overload
from graphsplit.utils.tensors import storage_ids


@dataclass(frozen=True)
class Partition:
    """The result of splitting one graph."""

    program: Program | None
    """The split graph, or None if the graph must run as it is."""
    obstacle: Reason | None
    """Why none of the graph is captured."""


def partition_graph(
    graph: fx.GraphModule,
    options: Options,
    passes: Passes,
    events: EventStream,
    short_events: EventStream,
) -> Partition:
    """Split the graph as `options` ask. If it cannot be split, the partition says why.

    The streams are told what the passes do to the program, and to its copy for short steps.
    """
    registry.note_compiled(code := _torch.code_being_compiled())
    points = registry.split_points(options)
    split = functools.partial(
        split_graph,
        graph,
        points,
        folds_constants=options.compiler == "inductor",
        token_dims=options.argument_token_dims if options.capture_sizes else None,
        uncut=[point for point in points.values() if _is_compiled_through(point, options)],
        growing=seen_to_grow(code),
        effects_of=cached_effects(points.values()),
    )
    try:
        passes = _passes_for(graph, options, passes)
        program = split(passes=reporting_passes(passes, None, events))
        if bound := bound_for_short_steps(program, options):
            short = split(passes=reporting_passes(passes, None, short_events), bound=bound)
            program.short = short if is_worth_having(short, program) else None
    except UnsplittableError as error:
        return Partition(None, error.reason)
    return partition_of(program, options)


def _passes_for(graph: fx.GraphModule, options: Options, passes: Passes) -> Passes:
    """Leave out the passes that are only for what Inductor compiles and a GPU captures."""
    device = _main_device(graph.graph)
    is_captured = options.graphs != "none" and has_graphs(device, False)
    target = device if is_captured and options.compiler == "inductor" else None
    chosen, anywhere = passes_on(target, passes, options.passes or ()), passes_on(None, passes)
    if chosen == anywhere:
        return chosen
    needs_grad, _ = annotate_modes(copy_graph(graph))
    return anywhere if needs_grad else chosen


def _is_compiled_through(point: Target, options: Options) -> bool:
    """Whether a split point stays inside its piece.

    In a full graph, a cut at one of torch's own ops would only keep Inductor from fusing.
    """
    is_aten_op = point.name.startswith("aten::") and not point.is_plain_function
    # Padding needs the cut, for an op that mixes tokens.
    is_whole = options.graphs == "full" and not options.capture_sizes
    return (
        is_whole and options.compiler == "inductor" and is_aten_op and registry.is_capturable(point)
    )


def partition_of(program: Program, options: Options) -> Partition:
    """Return the partition of a program, which may be new or from the trace cache."""
    can_capture = has_graphs(program.device, options.simulate)
    is_blocked = can_capture and program.needs_grad and options.graphs != "none"
    return Partition(program, GRADIENTS if is_blocked else None)


def split_graph(
    module: fx.GraphModule,
    targets: Mapping[Hashable, Target],
    *,
    passes: Passes | None = None,
    folds_constants: bool = True,
    token_dims: Mapping[str | int, AxisDims] | None = None,
    uncut: Collection[Target] = (),
    growing: Collection[str] = (),
    bound: SizeBound | None = None,
    effects_of: Callable[[fx.Node], Effects] | None = None,
) -> Program:
    """Cut a copy of the graph at `targets`. Raise UnsplittableError if it must run as it is.

    With `token_dims`, even empty ones, the program also says whether and how it can be padded.
    The `uncut` targets stay inside their pieces, wherever a graph can hold them. `growing` names
    the sizes that earlier calls have shown to keep changing. The passes may assume `bound`.
    """
    graph = copy_graph(module)
    constants = _lift_tensor_attributes(graph)
    needs_grad, grad_at_exit = annotate_modes(graph)
    validate(graph)

    specialize_floats(graph)
    reshape_out_of_place(graph)
    unpack_sizes(graph)
    unpack_results(graph)
    effects_of = effects_of or cached_effects(targets.values())
    # A pass may put an op of its own in the place of a split op.
    op_effects = [effects_of(node) for node in calls(graph) if sole_overload(node.target)]
    notes = run_passes(passes or {}, graph, effects_of, targets, bound=bound)
    effects = {node: effects_of(node) for node in calls(graph)}
    written = set().union(*(effect.writes for effect in effects.values()))
    use_returned_arguments(graph, written)
    _drop_unused(graph, effects, targets)
    kernels = {
        node: effect
        for node in calls(graph)
        if (effect := effects[node]).launches and targets.keys().isdisjoint(effect.keys)
    }
    # A graph that needs gradients is never captured, so a cut would gain nothing.
    changing, suspects = find_growth(graph, {} if needs_grad else kernels, growing)
    if changing:
        simplify_attention(graph, kernels, effects, changing)
        _drop_unused(graph, effects, targets)

    inputs = graph.find_nodes(op="placeholder")
    sizes = {i: x for i, x in enumerate(map(value_of, inputs)) if isinstance(x, torch.SymInt)}
    known_symbols = symbols_in([size for size in sizes.values() if size.node.expr.is_Symbol])
    known_symbols -= changing
    # Building the steps can show two symbols to be equal, and earlier steps then name the other.
    expressions = {index: size.node.expr for index, size in sizes.items()}
    device = _main_device(graph)
    placements = assign_roles(
        graph,
        effects,
        targets,
        device,
        known_symbols,
        changing=changing,
        folds_constants=folds_constants,
        uncut=uncut,
    )

    def inputs_where(test: Any) -> tuple[int, ...]:
        return tuple(index for index, node in enumerate(inputs) if test(node, value_of(node)))

    loose = inputs_where(lambda node, _: placements[node].is_loose)
    in_place = written - _used_only_at_changing_sizes(graph, placements)
    mutated_inputs = inputs_where(lambda _, value: storage_ids(value) & in_place)
    parameters = inputs_where(lambda _, value: isinstance(value, torch.nn.Parameter))
    state = inputs_where(
        lambda node, value: (
            (_torch.is_module_state(node) or "attribute" in node.meta)
            and not storage_ids(value) & written
        )
    )
    mutated_inputs = tuple(index for index in mutated_inputs if index not in loose)
    static = tuple(sorted({*mutated_inputs, *parameters, *state} - {*loose}))
    tokens = None
    if token_dims is not None and not needs_grad:
        # Padding copies an input into a buffer of fixed shape, where writes would be lost.
        unpadded = {*static, *loose, *inputs_where(lambda _, value: storage_ids(value) & written)}
        tokens = plan_padding(graph, placements, effects, unpadded, token_dims)
    builder = StepBuilder(graph, placements, effects, written, known_symbols, needs_grad)
    steps, results, output_views, outputs = builder.build()
    if tokens is not None and tokens.plan is not None:
        tokens.plan.outputs = [node.meta.get("padded_dims", [None])[0] for node in results]
    keyed = [
        i for i, size in sizes.items() if i not in loose and symbols_in(size) & builder.symbols
    ]
    padded = tokens.plan.symbols if tokens and tokens.plan else {}
    return Program(
        steps=steps,
        results=tuple(map(builder.slot_of, results)),
        output_views=output_views,
        outputs=outputs,
        slot_count=builder.slot_count,
        constants=constants,
        sizes={index: expressions[index] for index in keyed},
        static=static,
        mutated=mutated_inputs,
        parameters=parameters,
        device=device,
        needs_grad=needs_grad,
        grad_at_exit=grad_at_exit,
        matched=frozenset(
            targets[key]
            for effect in (*op_effects, *effects.values())
            for key in effect.keys
            if key in targets
        ),
        integers={index: size.node.expr for index, size in sizes.items()},
        changing=frozenset(sizes.keys() & loose),
        suspects={i: x for i, x in suspects.items() if i in keyed and expressions[i] not in padded},
        tokens=tokens,
        notes=notes,
        graph=graph,
    )


def _used_only_at_changing_sizes(
    graph: fx.Graph, placements: Mapping[fx.Node, NodePlacement]
) -> set[int]:
    """Return the storages that no graph ever uses, so that each call may bring new ones."""
    between: set[int] = set()
    others: set[int] = set()
    for node in calls(graph):
        if (placement := placements[node]).role is not Role.DERIVED:
            (between if placement.follows_a_size else others).update(
                storage_ids(input_values(node))
            )
    return between - others


def _lift_tensor_attributes(graph: fx.Graph) -> tuple[Tensor, ...]:
    """Make the tensors that the graph holds its last inputs, so that they are checked too."""
    tensors = []
    for node in graph.find_nodes(op="get_attr"):
        if isinstance(node.meta["attribute"], Tensor):
            with graph.inserting_before(graph.output_node()):
                lifted = graph.placeholder(node.name)
            lifted.meta = node.meta
            tensors.append(node.meta["attribute"])
            node.replace_all_uses_with(lifted)
            graph.erase_node(node)
    first = next(iter(graph.nodes))
    for placeholder in graph.find_nodes(op="placeholder"):
        if placeholder is not first:
            first.prepend(placeholder)
        else:
            first = first.next
    return tuple(tensors)


def _drop_unused(
    graph: fx.Graph, effects: Mapping[fx.Node, Effects], targets: Mapping[Hashable, Target]
) -> None:
    """Remove the calls that have no users and no effect that matters."""
    device = _main_device(graph)
    for node in reversed(list(calls(graph))):
        effect = effects[node]
        # LayerDrop draws on the host even in eval mode, which would cut each layer in two.
        draws_elsewhere = effect.only_draws and all(
            tensor.device != device for tensor in tensors_in(value_of(node))
        )
        is_assertion = value_of(node) is None and not _always_holds(node)
        if node.users or not (effect.pure or draws_elsewhere) or is_assertion:
            continue
        if "returns_argument" not in node.meta and targets.keys().isdisjoint(effect.keys):
            for argument in node.all_input_nodes:  # The trace may have read its size through this.
                argument.meta["had_other_users"] = True
            graph.erase_node(node)


def _always_holds(assertion: fx.Node) -> bool:
    """Whether it asserts that a size is not negative, as Dynamo does of each one that varies."""
    match name_of(assertion), assertion.args:
        case "_assert_scalar.default", (
            fx.Node(target=operator.ge, args=(fx.Node() as size, 0)),
            _,
        ):
            return name_of(size) == "sym_size.int"
    return False


def _main_device(graph: fx.Graph) -> torch.device:
    """Return the first accelerator that the graph uses, or else the CPU."""
    devices = [tensor.device for node in graph.nodes for tensor in tensors_in(value_of(node))]
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))
