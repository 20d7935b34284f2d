"""The pass that makes one launch of the projections of one input, such as q, k and v.

The launch is given each weight where it lies, and each of its programs works on one of them.
"""

from collections.abc import Hashable
from dataclasses import replace

from torch import fx

from graphsplit.passes import Rewriting, usual_name
from graphsplit_passes.decode.launches import (
    Launch,
    check_movable,
    project_op,
    results_of,
    substitute,
    tensors_of,
)
from graphsplit_passes.decode.samples import tensor_inputs
from graphsplit_passes.edit import NearMissError
from graphsplit_passes.shapes import shape_of, size_of, strides_of

# The kernel has a branch for each result, and Triton takes its time over each.
_MAX_RESULTS = 4


def merge_projections(rewriting: Rewriting) -> None:
    firsts: dict[Hashable, fx.Node] = {}
    for call in rewriting.calls_of(project_op()):
        key = _key_of(rewriting, Launch.of(call))
        first, firsts[key] = firsts.get(key), call
        if first is not None and len(first.users) + len(call.users) <= _MAX_RESULTS:
            try:
                firsts[key] = _merged(rewriting, first, call)
            except NearMissError as miss:
                rewriting.note_near_miss(call, miss.reason, miss.blocker)


def _key_of(rewriting: Rewriting, launch: Launch) -> Hashable:
    """Return a key that is equal for launches that read the same rows, and want the same tiles."""
    x, weight = rewriting.value([launch.x, tensors_of(launch.formulas, "product")[0]])
    layout = shape_of(x), tuple(strides_of(x)), size_of(x.storage_offset()), x.dtype
    base = _base_of(rewriting, launch.x)
    return base, layout, launch.choices, weight.dtype, weight.stride(-1) == 1


def _base_of(rewriting: Rewriting, node: fx.Node) -> fx.Node:
    """Return the node that `node` is a view of.

    Its memory would not do: two inputs that share theirs in the trace may be apart in later calls.
    """
    earlier = tensor_inputs(rewriting, node)[:1]
    is_view = earlier and rewriting.shares_memory(node, earlier[0])
    return _base_of(rewriting, earlier[0]) if is_view else node


def _merged(rewriting: Rewriting, first: fx.Node, second: fx.Node) -> fx.Node:
    """Move the second launch's work up into the first, and return the call that does both."""
    launch, other = Launch.of(first), Launch.of(second)
    check_movable(rewriting, second, first)
    late = [x for x in second.all_input_nodes if x > first and x is not other.x]
    for node in late:
        if not rewriting.is_weight(node):
            raise NearMissError(
                f"`{usual_name(node)}` is computed after the first projection.", node
            )
        late += [earlier for earlier in node.all_input_nodes if earlier > first]
    rewriting.note_fusion(second)
    for node in sorted(set(late)):
        first.prepend(node)
    new = replace(launch, formulas=[*launch.formulas, *other.formulas]).insert(rewriting, first)
    substitute(rewriting, results_of(first) + results_of(second), new)
    return new[0].all_input_nodes[0]
