"""Replace the nodes that enter and leave global modes by a note on each node in between.

Every node then carries its own modes, so a cut can fall anywhere in an autocast or no_grad
region, and an exception cannot leave one open.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import fx

from graphsplit import _torch
from graphsplit.base.global_modes import Modes
from graphsplit.base.nesting import tensors_in
from graphsplit.base.nodes import UnsplittableError, calls, value_of
from graphsplit.watching.hazards import LEAVES_MODE


def annotate_modes(graph: fx.Graph) -> tuple[bool, bool | None]:
    """Returns whether gradients are needed, and the grad mode that the graph switches to."""
    grad_at_entry = torch.is_grad_enabled()
    modes = Modes(grad=grad_at_entry)
    before: dict[Any, Modes] = {}
    switches = []
    for node in calls(graph):
        if change := _torch.state_change(node):
            before[node] = modes
            modes = _after(change, node, modes, before)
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


def _after(change: str, node: fx.Node, modes: Modes, before: dict[Any, Modes]) -> Modes:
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
            raise UnsplittableError(
                node, "it switches to another device.", "switch devices outside the model."
            )
    return modes
