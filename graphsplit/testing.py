"""Helpers for testing a model's split points. They need no GPU."""

import difflib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from graphsplit.errors import GraphsplitError
from graphsplit.explaining import explain
from graphsplit.targets import resolve

__all__ = ["assert_splits"]


class SplitMismatchError(GraphsplitError, AssertionError):
    pass


def assert_splits(
    model: Callable[..., Any],
    args: Any,
    expected: Iterable[object],
    *,
    kwargs: Mapping[str, Any] | None = None,
    options: Mapping[str, Any] | None = None,
) -> None:
    """Call `model(*args, **kwargs)` once, and check that it is cut at `expected`, in that order.

    Each expected item is a name as `explain` gives it, or the op or function itself.
    """
    __tracebackhide__ = True
    if isinstance(expected, str) or not isinstance(expected, Iterable):
        raise GraphsplitError(f"expected must be a list of split points, such as [{expected!r}].")
    wanted = [item if isinstance(item, str) else resolve(item).name for item in expected]
    args = args if isinstance(args, tuple | list) else (args,)
    report = explain(model, *args, options=options, **(kwargs or {}))
    found = [point.op for point in report.split_points]
    if found != wanted:
        diff = difflib.unified_diff(wanted, found, "expected", "found", lineterm="")
        headline = f"split points differ: expected {len(wanted)}, found {len(found)}"
        raise SplitMismatchError("\n".join([headline, *diff, str(report)]))
