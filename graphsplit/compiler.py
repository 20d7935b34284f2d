"""Compile a program's pieces with Inductor, once for each distinct piece."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from graphsplit import _torch
from graphsplit.counters import totals
from graphsplit.program import Program
from graphsplit.steps import Piece


def compile_pieces(program: Program) -> None:
    """Must run inside the backend call, while Dynamo still collects guards."""
    compiled: dict[Hashable, Callable[..., Any]] = {}
    for piece in program.pieces:
        if not piece.compilable:
            continue
        piece.compiled = compiled.get(piece.fingerprint)
        if piece.compiled is None:
            with torch.set_grad_enabled(program.needs_grad and torch.is_grad_enabled()):
                piece.compiled = compiled[piece.fingerprint] = _compile(piece)
            totals.compiles += 1
        else:
            totals.cache_hits += 1


def _compile(piece: Piece) -> Callable[..., Any]:
    # Inductor edits the module that it is given, and the piece still needs its own.
    graph = fx.Graph()
    graph.output(graph.graph_copy(piece.module.graph, {}))
    for node in graph.nodes:
        # Inductor cannot trace through inference mode. Compiled code is past its checks anyway.
        if "function" in node.meta:
            node.target = replace(node.meta["modes"], inference=None).around(node.meta["function"])
    with _torch.backend_fake_mode():
        inputs = [_example(n.meta["example_value"]) for n in graph.find_nodes(op="placeholder")]
    return _torch.compile_with_inductor(fx.GraphModule(piece.module, graph), inputs)


def _example(traced: Any) -> Any:
    """The traced layout in memory of its own, so that no offset or alias is compiled in."""
    if not isinstance(traced, Tensor):
        return traced
    return torch.empty_strided(
        traced.shape,
        traced.stride(),
        dtype=traced.dtype,
        device=traced.device,
        requires_grad=traced.requires_grad,
    )
