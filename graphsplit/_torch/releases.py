"""The installed and tested releases of torch, and the error for a private name that one lacks.

graphsplit has no upper bound on torch, so it has to fail clearly on a release that it has not met.
"""

import functools
import importlib
import importlib.util
import inspect
import os
import platform
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from graphsplit.errors import GraphsplitError, summary_of

TESTED_RELEASES = ["2.11", "2.13", "2.14.1", "2.16"]

_FOLDER = os.path.dirname(__file__) + os.sep
# `config.patch`, which is defined here, only looks up the names that its caller gives it.
_CONFIG_MODULE = "_config_module.py"


def versions() -> dict[str, str | None]:
    """Return the installed versions that the disk caches depend on, and that a dump names."""
    has_triton = importlib.util.find_spec("triton") is not None
    return {
        "torch": str(torch.__version__),
        "triton": importlib.import_module("triton").__version__ if has_triton else None,
        "python": platform.python_version(),
    }


def is_newer_than_tested() -> bool:
    """Whether torch's minor version is newer than every tested one.

    A patch release counts as tested: it fixes bugs, and leaves Dynamo's design alone.
    """

    def minor(version: str) -> list[int]:
        return [int(number) for number in version.split(".")[:2]]

    return minor(torch.__version__) > max(map(minor, TESTED_RELEASES))


def advice_on_releases() -> str:
    *older, newest = TESTED_RELEASES
    return (
        f"graphsplit is tested with torch {', '.join(older)} and {newest}. Upgrade graphsplit, or "
        f"install one of those: pip install 'torch=={newest}.*'."
    )


@contextmanager
def reporting_missing_names() -> Iterator[None]:
    """Raise a GraphsplitError if code of this package, run in the block, misses a name in torch."""
    try:
        yield
    except Exception as error:
        _raise_if_name_is_missing(error)
        raise


def report_missing_names_in(namespace: dict[str, Any]) -> None:
    """Apply `reporting_missing_names` to a module's public functions and its classes' methods."""
    for name, value in list(namespace.items()):
        if _is_ours(value) and not name.startswith("_"):
            namespace[name] = _reporting(value)
        elif inspect.isclass(value) and value.__module__.startswith(f"{__package__}."):
            for key, member in list(vars(value).items()):
                if _is_ours(member):
                    setattr(value, key, _reporting(member))
                elif isinstance(member, property) and member.fget:
                    setattr(value, key, member.getter(_reporting(member.fget)))


def _is_ours(value: Any) -> bool:
    path = inspect.isfunction(value) and inspect.unwrap(value).__code__.co_filename
    return bool(path) and str(path).startswith(_FOLDER) and path != __file__


def _reporting(function: Callable[..., Any]) -> Callable[..., Any]:
    def block(*args: Any, **kwargs: Any) -> Iterator[Any]:
        with reporting_missing_names(), function(*args, **kwargs) as value:
            yield value

    def call(*args: Any, **kwargs: Any) -> Any:
        try:  # Replays pay for this wrapper, so it avoids a context manager.
            return function(*args, **kwargs)
        except Exception as error:
            _raise_if_name_is_missing(error)
            raise

    is_block = inspect.isgeneratorfunction(inspect.unwrap(function))
    # Dynamo counts recompilations per code object, so each wrapper needs its own.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return functools.wraps(function)(contextmanager(block) if is_block else call)


def _raise_if_name_is_missing(error: BaseException) -> None:
    """Check the error and its context, since Dynamo wraps what a backend or a hook raises."""
    earlier: BaseException | None = None if isinstance(error, GraphsplitError) else error
    while earlier is not None:
        if isinstance(earlier, AttributeError | ImportError) and _was_looked_up_here(earlier):
            raise GraphsplitError(
                f"torch {torch.__version__} lacks a private name that graphsplit uses "
                f"({summary_of(earlier)}). {advice_on_releases()}"
            ) from earlier
        earlier = earlier.__context__


def _was_looked_up_here(error: AttributeError | ImportError) -> bool:
    """Whether this package did the failed lookup, and not a model or an op body that it called."""
    is_of_module = isinstance(getattr(error, "obj", None), torch.nn.Module)
    if is_of_module and hasattr(torch.nn.Module(), error.name or ""):
        return False  # The user's module has skipped `super().__init__()`.
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    paths = [
        code.co_filename
        for code in codes
        if code.co_name != "__getattr__" and not code.co_filename.endswith(_CONFIG_MODULE)
    ]
    return bool(paths) and paths[-1].startswith(_FOLDER)
