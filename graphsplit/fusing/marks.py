"""`fusible`: mark the functions in which passes can work without a compiler."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar, cast

import torch

from graphsplit.errors import GraphsplitError

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Handler(Protocol):
    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run a marked function."""

    def catch_up(self, why: str | None) -> None:
        """Make the calls that have been put off."""


_handler: ContextVar[Handler | None] = ContextVar("handler", default=None)


@contextmanager
def handled_by(current: Handler | None) -> Iterator[None]:
    token = _handler.set(current)
    try:
        yield
    finally:
        _handler.reset(token)


def fusible(function: _Function) -> _Function:
    """In breakable mode, have the passes rewrite the torch calls of this function or method.

    Those calls are then made when it returns. In the other modes the mark does nothing.
    """
    if not inspect.isroutine(function) or isinstance(function, staticmethod | classmethod):
        raise GraphsplitError(
            f"fusible marks a function or a method such as `forward`, not {function!r}. Put it "
            "directly above the `def`."
        )

    @functools.wraps(function)
    def marked(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or (current := _handler.get()) is None:
            return function(*args, **kwargs)
        return current.call(function, args, kwargs)

    # Dynamo counts recompilations for each code.
    marked.__code__ = marked.__code__.replace(co_name=function.__name__)  # type: ignore[attr-defined]
    return cast(_Function, marked)


def catch_up(why: str) -> None:
    """Call this before changing anything that an op's body reads."""
    if (current := _handler.get()) is not None:
        current.catch_up(why)
