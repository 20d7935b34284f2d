"""Find the passes, and the code that they apply to.

Installed packages offer passes through an entry point. In breakable mode, which has no compiler,
the passes apply only to the functions that are marked `fusible`.
"""

import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.metadata import entry_points
from typing import Any, Protocol, TypeVar, cast

import torch

from graphsplit.errors import GraphsplitError, suggest, summary_of
from graphsplit.events import warn

Passes = Mapping[str, Callable[[Any], None]]
"""The passes by name, in the order in which they run. Each takes a `Rewriting`."""

_Function = TypeVar("_Function", bound=Callable[..., Any])


def selected_passes(names: Collection[str] | None) -> Passes:
    """Return the passes with these names, but for those that are named after a minus sign.

    If `names` is None, or has only names to leave out, it starts from all of them.
    """
    if names is not None and not names:
        return {}
    given = {*(names or ())}
    takes_all = all(name.startswith("-") for name in given)
    offered = {name: run for offer in _offers() for name, run in offer().items()}
    return {
        name: run
        for name, run in offered.items()
        if (takes_all or name in given) and f"-{name}" not in given
    }


def passes_on(device: torch.device | None, passes: Passes, named: Collection[str] = ()) -> Passes:
    """Leave out the passes whose kernels do not run on `device`, by their attribute `runs_on`.

    Such a pass is for graphs that Inductor compiles and a GPU captures. For other graphs, `device`
    is None. A pass that is `named` runs on those too.
    """

    def suits(name: str, run: Any) -> bool:
        if not hasattr(run, "runs_on"):
            return True
        return name in named if device is None else run.runs_on(device)

    return {name: run for name, run in passes.items() if suits(name, run)}


def check_names(names: Collection[str]) -> None:
    """Raise an error if any of the names is not that of a pass."""
    known = list(selected_passes(None))
    for name in sorted({name.removeprefix("-") for name in names} - {*known}):
        raise GraphsplitError(
            f"no pass is named {name!r}.{suggest(name, known)} An epilogue's pass has the name of "
            f"its fused op, once it is declared. The passes are: {', '.join(known) or 'none'}."
        )


@functools.cache
def _offers() -> list[Callable[[], Passes]]:
    """Load the entry points. Each is a function that returns one package's passes."""
    offers = []
    for point in sorted(entry_points(group="graphsplit.passes"), key=lambda point: point.name):
        try:
            offer = point.load()
            if not isinstance(offer(), Mapping):
                raise TypeError("it must return a dict from names to passes")
            offers.append(offer)
        except Exception as error:
            warn(
                f"leaving out the passes of {point.value}, which failed to load "
                f"({summary_of(error)}). Repair or uninstall its package."
            )
    return offers


class FusibleHandler(Protocol):
    """What runs the `fusible` functions in breakable mode, and defers their torch calls."""

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run a marked function."""

    def flush_deferred(self, why: str | None) -> None:
        """Run the calls that have been deferred."""


_handler: ContextVar[FusibleHandler | None] = ContextVar("handler", default=None)


@contextmanager
def handled_by(current: FusibleHandler | None) -> Iterator[None]:
    """Send the calls of `fusible` functions in this block to `current`."""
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

    # Dynamo counts recompilations for each code object, so each function gets its own.
    marked.__code__ = marked.__code__.replace(co_name=function.__name__)  # type: ignore[attr-defined]
    return cast(_Function, marked)


def flush_deferred(why: str) -> None:
    """Run any deferred calls. Call this before changing anything that an op's body reads."""
    if (current := _handler.get()) is not None:
        current.flush_deferred(why)
