"""Per-call metadata, which reaches op bodies without passing through the traced graph."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

from graphsplit import hazards
from graphsplit.errors import GraphsplitError, suggest


class MissingMetadataError(GraphsplitError, AttributeError):
    """Also an AttributeError, so that `getattr(metadata, name, default)` works."""


class Metadata(SimpleNamespace):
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


_NONE = Metadata()
_current: ContextVar[Metadata] = ContextVar("metadata", default=_NONE)


@contextmanager
def metadata(**fields: Any) -> Iterator[None]:
    """Give `fields` to the op bodies that run in this block, on this thread.

    An inner block adds to the fields of the outer one.
    """
    token = _current.set(Metadata(**(vars(_current.get()) | fields)))
    try:
        yield
    finally:
        _current.reset(token)


def current_metadata() -> Metadata:
    """The fields of the enclosing `graphsplit.metadata(...)` block, as attributes."""
    hazards.report("it reads per-call metadata, which a CUDA graph would freeze.")
    return _current.get()
