"""Check a graph, and rewrite it into a form that can be cut at any node.

`annotate_modes` replaces the nodes that enter and leave global modes by a note on each node in
between. Every node then carries its own modes, so a cut can fall anywhere in an autocast or no_grad
region, and an exception cannot leave one open.

`validate` makes sure that every node has a known value of a kind that a cut preserves. The other
functions are rewrites that keep the graph's meaning, and leave only tensors and numbers to cross a
cut.
"""

import operator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from graphsplit import _torch
from graphsplit.analysis.hazards import LEAVES_MODE, REACHES_OUTSIDE
from graphsplit.errors import SPLIT_AROUND_IT
from graphsplit.utils.global_modes import Modes
from graphsplit.utils.nesting import leaves, tensors_in
from graphsplit.utils.nodes import (
    UnsplittableError,
    calls,
    input_values,
    name_of,
    replace_uses,
    run_on_fakes,
    unpacked_from,
    value_of,
)
from graphsplit.utils.tensors import SYMBOLIC, storage_ids


def annotate_modes(graph: fx.Graph) -> tuple[bool, bool | None]:
    """Note each call's global modes in its meta, and remove the nodes that switch them.

    Return whether gradients are needed, and the grad mode that the graph leaves set, if it changes.
    """
    grad_at_entry = torch.is_grad_enabled()
    modes = Modes(grad=grad_at_entry)
    before: dict[Any, Modes] = {}
    switches = []
    for node in calls(graph):
        if change := _torch.state_change(node):
            before[node] = modes
            modes = _modes_after(change, node, modes, before)
            switches.append(node)
        else:
            node.meta["modes"] = modes
    if modes != Modes(grad=modes.grad):
        raise UnsplittableError(switches[-1], LEAVES_MODE.cause, LEAVES_MODE.fix)
    for node in reversed(switches):
        graph.erase_node(node)

    needs_grad = any(
        node.meta["modes"].grad and any(t.requires_grad for t in tensors_in(value_of(node)))
        for node in calls(graph)
    )
    for node in calls(graph):
        # A program that needs no gradients runs under no_grad as a whole.
        if not needs_grad or node.meta["modes"].grad == grad_at_entry:
            node.meta["modes"] = replace(node.meta["modes"], grad=None)
    return needs_grad, None if modes.grad == grad_at_entry else modes.grad


def _modes_after(change: str, node: fx.Node, modes: Modes, before: dict[Any, Modes]) -> Modes:
    """Return the modes after `node` makes its change. `before` has those before each switch."""
    args: Any = node.args
    match change:
        case "grad":
            return replace(modes, grad=args[0])
        case "enter autocast":
            return replace(modes, autocasts=(*modes.autocasts, tuple(args)))
        case "exit autocast":
            return replace(modes, autocasts=before[args[0]].autocasts)
        case "enter inference":
            return replace(modes, inference=args[0], grad=not args[0])
        case "exit inference":
            return replace(modes, inference=before[args[0]].inference, grad=before[args[0]].grad)
        case "attention":
            names, set_priority = [backend.args[0] for backend in args[0]], args[1]
            order = list if set_priority else sorted
            if order(names) == order(_torch.enabled_attention_backends()):
                return replace(modes, attention=None)
            return replace(modes, attention=(tuple(names), set_priority))
        case "enter device" if args[0] >= 0 and args[0] != torch.cuda.current_device():
            raise UnsplittableError(node, "it switches to another device.", SPLIT_AROUND_IT)
    return modes


def validate(graph: fx.Graph) -> None:
    """Give every node a value, and raise UnsplittableError for one that a cut would break."""
    for node in list(calls(graph)):
        if isinstance(node.target, type) and hasattr(node.target, "_fields"):
            # A namedtuple that is passed to an op: only its items can cross a cut.
            replace_uses(node, node.target(*node.args, **node.kwargs))
            graph.erase_node(node)
            continue
        if node.users and "example_value" not in node.meta and tensors_in(input_values(node)):
            # Dynamo leaves some out, such as the indexing behind `.tolist()`.
            node.meta["example_value"] = run_on_fakes(node)
        _reject_other_state(node)
    _reject_unusual_values(graph)


def _reject_other_state(node: fx.Node) -> None:
    """Reject a call that involves state other than tensors, such as a stream.

    A call that neither takes nor returns a tensor or number can only be there for its effect.
    """
    values = leaves([value_of(node), input_values(node)])
    is_op = isinstance(node.target, _torch.OpOverload | _torch.OpOverloadPacket)
    on_a_stream = "stream" in (node.meta.get("custom") or {})
    if is_op:
        unknown = str(node.target).startswith(("streams.", "profiler."))
    else:
        computes = any(isinstance(value, (torch.Tensor, int, float, *SYMBOLIC)) for value in values)
        unknown = not computes and "leaf_call" not in node.meta
    # With no value, a node would be taken for an assertion, which a replay skips.
    unknown |= bool(node.users) and "example_value" not in node.meta
    if unknown or on_a_stream:
        raise UnsplittableError(
            node,
            f"`{name_of(node)}` involves state that a cut would lose (such as a stream or vmap).",
            SPLIT_AROUND_IT,
        )


def _reject_unusual_values(graph: fx.Graph) -> None:
    inputs = storage_ids(
        [v for n in graph.find_nodes(op="placeholder") if _is_dense(v := value_of(n))]
    )
    for node in graph.nodes:
        value = value_of(node)
        where = next(iter(node.users), node) if node.op == "placeholder" else node
        is_object = node.op == "placeholder" and not isinstance(
            value, Tensor | torch.SymInt | _torch.ObjectInput
        )
        is_dense = all(map(_is_dense, tensors_in(value))) and not _quantizes(node)
        if is_object or node.op == "call_module" or not is_dense or _torch.is_subclass_input(node):
            raise UnsplittableError(
                where,
                "it uses an object, or a sparse, nested, quantized, conjugated or "
                "subclassed tensor.",
                f"use ordinary dense tensors here, or {SPLIT_AROUND_IT}",
            )
        if name_of(node).startswith("as_strided") and storage_ids(input_values(node)) & inputs:
            raise UnsplittableError(node, *REACHES_OUTSIDE)


def _quantizes(node: fx.Node) -> bool:
    """Whether the call names a quantized dtype. Its fake result is a float in torch 2.16."""
    dtypes = (x for x in leaves((node.args, node.kwargs)) if isinstance(x, torch.dtype))
    return any(str(dtype).startswith(("torch.qint", "torch.quint")) for dtype in dtypes)


def _is_dense(value: Any) -> bool:
    return (
        type(value) is _torch.FakeTensor
        and value.layout == torch.strided
        and not (value.is_nested or value.is_conj() or value.is_neg())
    )


_HAVE_A_VIEW_FORM = {"squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_"}
_CHANGE_METADATA = {"as_strided_", "detach_", "requires_grad_", "resize_", "resize_as_", "set_"}
_DROPOUTS = {F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, torch.dropout}
_DROPOUTS |= {F.alpha_dropout, F.feature_alpha_dropout}


def add_before(
    anchor: fx.Node, like: fx.Node, target: Any, args: tuple[Any, ...], value: Any
) -> fx.Node:
    """Insert a call before `anchor`, with the modes and the source line of `like`."""
    with anchor.graph.inserting_before(anchor):
        kind = "call_method" if isinstance(target, str) else "call_function"
        node = anchor.graph.create_node(kind, target, args)
    node.meta = {key: like.meta.get(key) for key in ("modes", "stack_trace")}
    node.meta["example_value"] = value
    return node


def reshape_out_of_place(graph: fx.Graph) -> None:
    """Turn `x.unsqueeze_(0)` into a view, so that each node has one shape for good."""
    reshaped = set()
    for node in calls(graph):
        name = name_of(node).partition(".")[0]
        if name in _HAVE_A_VIEW_FORM and node.op == "call_method":
            reshaped.add(id(value_of(node)))
        elif name in _HAVE_A_VIEW_FORM | _CHANGE_METADATA:
            raise _changes_metadata(node)

    # Dynamo gave all names of such a tensor one fake value, which has its last shape.
    newest: dict[int, fx.Node] = {}
    tensor_of: dict[fx.Node, int] = {}
    for node in graph.nodes if reshaped else ():
        node.args, node.kwargs = fx.map_arg(
            (node.args, node.kwargs),
            lambda arg: newest[tensor_of[arg]] if arg in tensor_of else arg,
        )
        shared = value_of(node)
        if id(shared) not in reshaped:
            continue
        producer = unpacked_from(node) or node
        if "modes" not in node.meta or "leaf_call" in producer.meta:
            raise _changes_metadata(node)
        if node.target in _HAVE_A_VIEW_FORM:
            node.target = name_of(node).removesuffix("_")
        fresh = run_on_fakes(producer)
        if producer is not node:
            fresh = fresh[node.args[1]]
        with torch.enable_grad():
            restored = shared.as_strided(fresh.shape, fresh.stride(), fresh.storage_offset())
        if producer is not node:
            producer.meta["example_value"] = [
                restored if item is shared else item for item in value_of(producer)
            ]
        node.meta["example_value"] = restored
        tensor_of[node], newest[id(shared)] = id(shared), node


def _changes_metadata(node: fx.Node) -> UnsplittableError:
    return UnsplittableError(
        node,
        "a tensor's shape or autograd state is changed in place.",
        f"use the form of the op that returns a new tensor, or {SPLIT_AROUND_IT}",
    )


def specialize_floats(graph: fx.Graph) -> None:
    """Guard on each float argument and make it a constant: a graph would freeze it anyway."""
    for placeholder in filter(_torch.is_wrapped_float, graph.find_nodes(op="placeholder")):
        for read in [user for user in placeholder.users if user.target == "item"]:
            replace_uses(read, float(value_of(read)))
            graph.erase_node(read)


def unpack_sizes(graph: fx.Graph) -> None:
    """Read sizes one by one, and from the graph's inputs where possible, not from a tensor."""
    size_inputs = {
        value_of(node).node.expr: node
        for node in graph.find_nodes(op="placeholder")
        if isinstance(value_of(node), torch.SymInt)
    }

    def known(size: Any) -> Any:
        if not isinstance(size, torch.SymInt):
            return size
        return int(size.node.expr) if size.node.expr.is_number else size_inputs.get(size.node.expr)

    for node in list(calls(graph)):
        name = node.args[1] if node.target is getattr else name_of(node)
        if name not in ("size", "shape", "stride", "numel", "sym_size.int", "sym_stride.int"):
            continue
        if not tensors_in(input_values(node)):
            continue
        value = value_of(node)
        if isinstance(value, tuple):
            method = "stride" if name == "stride" else "size"
            sizes = [
                add_before(node, node, method, (node.args[0], dim), size)
                if known(size) is None
                else known(size)
                for dim, size in enumerate(value)
            ]
            replace_uses(node, add_before(node, node, type(value), (sizes,), value))
        elif known(value) is not None:
            replace_uses(node, known(value))
        else:
            continue
        graph.erase_node(node)


def unpack_results(graph: fx.Graph) -> None:
    """Take each tuple or list of results apart right where it is made."""
    for node in calls(graph):
        value = value_of(node)
        if not isinstance(value, tuple | list) or not tensors_in([value, input_values(node)]):
            continue
        users, following = list(node.users), node.next
        items = [
            None
            if item is None
            else add_before(following, node, operator.getitem, (node, index), item)
            for index, item in enumerate(value)
        ]
        whole = items if isinstance(value, list) else tuple(items)
        for user in users:
            if unpacked_from(user) is node:
                item = items[user.args[1]]  # type: ignore[index]
                if item is not None and isinstance(value_of(user), Tensor):
                    item.meta["example_value"] = value_of(user)
                replace_uses(user, item)
                graph.erase_node(user)
            else:
                replace_uses(node, whole, [user])


def use_returned_arguments(graph: fx.Graph, written: set[int]) -> None:
    """Where an op hands back its own argument, as `x.add_(1)` does, go on using the argument.

    Dropout does so in eval mode. Left in, it would be repeated after a cut as a view is, and the
    layer after the embedding's dropout would not share the other layers' code. Other calls that
    happen to do nothing stay: whether `contiguous` copies depends on the real strides.
    """
    for node in calls(graph):
        value = value_of(node)
        if not isinstance(value, Tensor):
            continue
        if _torch.storage_id(value) not in written and node.target not in _DROPOUTS:
            continue
        producer = node
        while container := unpacked_from(producer):
            producer = container
        for argument in producer.all_input_nodes:
            if value_of(argument) is value:
                node.replace_all_uses_with(argument)
                node.meta["returns_argument"] = True
                break
