"""Compile a program's pieces with Inductor, once for each distinct piece not in the cache."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from graphsplit import _torch
from graphsplit._torch.inductor import Artifact, compile_with_inductor
from graphsplit.compiled.hashing import NotStorableError
from graphsplit.compiled.piece_cache import PieceCache
from graphsplit.compiled.program import Piece, Program
from graphsplit.events import EventStream, PieceCompiled, PiecesReused


@dataclass(frozen=True)
class CompiledPiece:
    """The code of one distinct piece, from Inductor or from the cache."""

    function: Callable[..., Any]
    artifact: Artifact
    was_cached: bool
    seconds: float
    not_stored: str | None
    """Why the code cannot be cached, or None if it can."""


def compile_pieces(
    program: Program, cache: PieceCache, events: EventStream
) -> dict[int, CompiledPiece]:
    """Return the code for each of `program.code_numbers`.

    This must run inside the backend call, while Dynamo still collects guards.
    """
    codes: dict[int, CompiledPiece] = {}
    numbers = program.code_numbers
    for piece in program.pieces:
        if not piece.compilable:
            continue
        if (number := numbers[piece.fingerprint]) in codes:
            events.emit(PiecesReused(1))
        else:
            with torch.set_grad_enabled(program.needs_grad and torch.is_grad_enabled()):
                code = codes[number] = _load_or_compile(piece, cache)
            events.emit(PieceCompiled(number, code.artifact.source, code.seconds, code.was_cached))
        piece.compiled = codes[number].function
    return codes


def _load_or_compile(piece: Piece, cache: PieceCache) -> CompiledPiece:
    start, name, not_stored = time.perf_counter(), None, None
    with _torch.backend_fake_mode():
        placeholders = piece.module.graph.find_nodes(op="placeholder")
        inputs = [_example_input(node.meta["example_value"]) for node in placeholders]
    try:
        if torch.is_grad_enabled():
            raise NotStorableError("it needs gradients")
        name = cache.hash_of(piece)
    except NotStorableError as error:
        not_stored = str(error)
    if name and (found := cache.load(name, inputs)):
        return CompiledPiece(*found, True, time.perf_counter() - start, None)
    function, artifact = compile_with_inductor(_copy_for_inductor(piece), inputs, name)
    try:
        if name:
            cache.save(name, artifact)
    except NotStorableError as error:
        not_stored = str(error)
    return CompiledPiece(function, artifact, False, time.perf_counter() - start, not_stored)


def _copy_for_inductor(piece: Piece) -> fx.GraphModule:
    """Copy the piece's module, since Inductor edits the one that it is given."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(piece.module.graph, {}))
    for node in graph.nodes:
        # Inductor cannot trace through inference mode. Compiled code skips its checks anyway.
        if "function" in node.meta:
            node.target = replace(node.meta["modes"], inference=None).around(node.meta["function"])
    return fx.GraphModule(piece.module, graph)


def _example_input(traced: Any) -> Any:
    """Return the traced layout in new memory, so that no offset or alias is compiled in."""
    if isinstance(traced, torch.SymInt):
        # Inductor names a size by its first symbol, and strides by one that has replaced it since.
        return traced + 0
    if not isinstance(traced, Tensor):
        return traced
    return torch.empty_strided(
        traced.shape,
        traced.stride(),
        dtype=traced.dtype,
        device=traced.device,
        requires_grad=traced.requires_grad,
    )
