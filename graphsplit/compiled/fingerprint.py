"""A key that is equal for two pieces only if one compiled function can serve both."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from graphsplit import _torch
from graphsplit.utils.nodes import copy_graph, value_of
from graphsplit.utils.targets import is_custom_op, sole_overload
from graphsplit.utils.tensors import SYMBOLIC

_LITERALS = (bool, int, float, complex, str, torch.dtype, torch.device, torch.layout)


@dataclass(frozen=True)
class Reference:
    """An object, such as a function, that equals only itself."""

    address: int
    value: Any = field(compare=False)


def fingerprint(graph: fx.Graph) -> Hashable:
    """Return a key of the ops, constants, modes, and the inputs' layout and aliasing.

    The names of nodes play no part.
    """
    position = {node: index for index, node in enumerate(graph.nodes)}
    storages: dict[int, int] = {}

    def describe(value: Any) -> Any:
        if isinstance(value, fx.Node):
            return "node", position[value]
        if isinstance(value, Tensor):
            alias = storages.setdefault(_torch.storage_id(value), len(storages))
            layout = describe((tuple(value.shape), value.stride()))
            return layout, value.dtype, value.device, value.requires_grad, value.is_leaf, alias
        if isinstance(value, SYMBOLIC):
            return type(value), value.node.expr
        if isinstance(value, _LITERALS):
            return type(value), repr(value)  # 1, 1.0 and True are equal, as are 0.0 and -0.0.
        if isinstance(value, tuple | list):
            return isinstance(value, list), tuple(map(describe, value))
        if isinstance(value, dict):
            return "dict", describe(list(value.items()))
        if isinstance(value, slice):
            return "slice", describe((value.start, value.stop, value.step))
        if isinstance(value, fx.GraphModule):
            return fingerprint(copy_graph(value))
        return Reference(id(value), value)

    def describe_node(node: fx.Node) -> Hashable:
        if node.op == "placeholder":
            return describe(value_of(node))
        if node.op == "get_attr":
            attribute = node.meta["attribute"]
            is_tensor = isinstance(attribute, Tensor)
            return Reference(id(attribute), attribute) if is_tensor else describe(attribute)
        kwargs: dict[str, Any] = dict(node.kwargs)
        if "constant_args_idx" in kwargs:  # Each Triton launch has an index of its own.
            kwargs["constant_args_idx"] = _torch.triton_constants(kwargs["constant_args_idx"])
        # Compiled code relies on what a fake function says, and that can be edited.
        fake_result = (
            value_of(node) if (op := sole_overload(node.target)) and is_custom_op(op) else None
        )
        return (
            node.op,
            describe((node.target, node.args, kwargs, fake_result)),
            node.meta.get("modes"),
        )

    return tuple(map(describe_node, graph.nodes))
