"""What a call carries besides its arguments: metadata, its kind of graphs, and any warm-up."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from graphsplit import _torch
from graphsplit.analysis import hazards
from graphsplit.declarations.options import GRAPHS, Options
from graphsplit.errors import GraphsplitError, suggest
from graphsplit.fusion.discovery import flush_deferred


class MissingMetadataError(GraphsplitError, AttributeError):
    """A field is missing. As an AttributeError, this lets `getattr` with a default work."""


class Metadata(SimpleNamespace):
    """The read-only fields that `graphsplit.metadata` gives to op bodies."""

    def __getattr__(self, name: str) -> Any:
        raise MissingMetadataError(
            f"this call has no metadata named {name!r}.{suggest(name, vars(self))} "
            f"Call the model inside `with graphsplit.metadata({name}=...):`."
        )

    def __setattr__(self, name: str, value: Any) -> None:
        raise GraphsplitError(
            f"cannot set {name!r}: metadata is read-only. Use `with graphsplit.metadata(...):`, "
            "or pass the value to the op as an argument."
        )


_NO_METADATA = Metadata()
_current: ContextVar[Metadata] = ContextVar("metadata", default=_NO_METADATA)
_graphs: ContextVar[str | None] = ContextVar("graphs", default=None)
_warm_up_memo: ContextVar[dict[Hashable, Any] | None] = ContextVar("warm_up", default=None)


@contextmanager
def metadata(**fields: Any) -> Iterator[None]:
    """Give `fields` to the op bodies that run in this block, on this thread.

    An inner block adds to the fields of the outer one.
    """
    # Dynamo would apply the change after the whole graph, too late for the op bodies in it.
    if torch.compiler.is_dynamo_compiling():
        _torch.break_graph()
    flush_deferred("a change of metadata")
    hazards.report("it sets metadata, which a replay would not do.", "set it around the call.")
    scope = hazards.current_scope()
    token = _current.set(Metadata(**(vars(_current.get()) | fields)))
    scope_metadata = scope and scope.metadata
    if scope and scope_metadata:  # A warm-up run goes on, and its results must be right.
        scope.metadata = Metadata(**(vars(scope_metadata) | fields))
    try:
        yield
        flush_deferred("a change of metadata")
    finally:
        _current.reset(token)
        if scope:
            scope.metadata = scope_metadata


def current_metadata() -> Metadata:
    """Return the fields of the enclosing `graphsplit.metadata(...)` block, as attributes."""
    # From torch 2.14 on Dynamo would trace the read, and then the whole model for each new value.
    if torch.compiler.is_dynamo_compiling():
        _torch.break_graph()
    scope = hazards.current_scope()
    if scope is not None:
        if scope.is_full_graph:
            return scope.metadata
        hazards.report("it reads per-call metadata, which a CUDA graph would freeze.")
    return _current.get()


def metadata_fields() -> dict[str, Any]:
    """Return the present fields, without counting that as a read by captured code."""
    return vars(_current.get())


def token_count() -> Tensor | None:
    """Return how many tokens are real, as a 0-d int32 tensor, to an op that gets padding rows.

    With two padded dims, the tensor has both counts. Return None wherever every row is real. See
    `graphsplit.allow_padding`.
    """
    scope = hazards.current_scope()
    return scope.token_count if scope else None


@contextmanager
def use_graphs(graphs: str) -> Iterator[None]:
    """Override the "graphs" option for the calls in this block, on this thread."""
    token = _graphs.set(graphs if graphs in GRAPHS else Options.parse({"graphs": graphs}).graphs)
    try:
        yield
    finally:
        _graphs.reset(token)


def graphs_for_call(options: Options) -> str:
    """Return the kind of graphs for this call. `use_graphs` overrides the option."""
    return _graphs.get() or options.graphs


@contextmanager
def warming_up() -> Iterator[None]:
    """Make this thread's calls in the block part of one `graphsplit.warm_up`."""
    memo: dict[Hashable, Any] = {}
    token = _warm_up_memo.set(memo)
    try:
        yield
    finally:
        _warm_up_memo.reset(token)
        memo.clear()  # A simulated graph keeps a copy of the context alive.


def warm_up_memo() -> dict[Hashable, Any] | None:
    """Return what the calls of the present warm-up pass on to each other, or None outside one."""
    return _warm_up_memo.get()
