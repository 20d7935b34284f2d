"""Hold a model to the split points and fusions that it should have."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from graphsplit.base.targets import resolve
from graphsplit.errors import GraphsplitError, counted
from graphsplit.frontend.explaining import explain
from graphsplit.reporting.report import Report
from graphsplit.testing.basics import MismatchError, as_arguments, tallied
from graphsplit.testing.diffs import diff, shared_start

__tracebackhide__ = True

_OTHER_CUTS = "the split points match, but the model has other cuts (`strict=False` allows them)"


def assert_splits(
    model: Callable[..., Any],
    args: Any,
    expected: Iterable[object],
    *,
    kwargs: Mapping[str, Any] | None = None,
    options: Mapping[str, Any] | None = None,
    strict: bool = True,
) -> None:
    """Call `model(*args, **kwargs)` once, and check that it is cut at `expected`, in that order.

    Each expected item is a name as `explain` gives it, or the op or function itself.
    Graph breaks and uncaptured code are cuts too, and fail unless `strict` is off.
    """
    wanted = _names(expected, "split points")
    report = report_of(model, args, kwargs, options)
    fail_on(split_differences(wanted, report, strict), report)


def assert_fusions(
    model: Callable[..., Any],
    args: Any,
    expected: Iterable[object],
    *,
    kwargs: Mapping[str, Any] | None = None,
    options: Mapping[str, Any] | None = None,
) -> None:
    """Call `model(*args, **kwargs)` once, and check that its fusions are `expected`, in any order.

    Each expected item is the name of a pass, or a fused op, once for each time that it is fused.
    """
    wanted = _names(expected, "fused ops")
    report = report_of(model, args, kwargs, options)
    fail_on(fusion_differences(wanted, report), report)


def report_of(
    model: Callable[..., Any],
    args: Any,
    kwargs: Mapping[str, Any] | None,
    options: Mapping[str, Any] | None,
) -> Report:
    return explain(model, *as_arguments(args), options=options, **(kwargs or {}))


def split_differences(wanted: Sequence[str], report: Report, strict: bool) -> list[str]:
    if (found := [point.op for point in report.split_points]) == wanted:
        return [_OTHER_CUTS] if strict and (report.uncaptured or report.graph_breaks) else []
    headline = (
        f"split points differ from number {shared_start(wanted, found) + 1} on: "
        f"expected {len(wanted)}, found {len(found)} (- missing, + unexpected)"
    )
    return [headline, *diff(wanted, found, [point.source for point in report.split_points])]


def fusion_differences(wanted: Sequence[str], report: Report) -> list[str]:
    """The order is left out, since it depends on the mode."""
    expected, found = Counter(wanted), Counter(fusion.name for fusion in report.fusions)
    if expected == found:
        return []
    lines = [f"fusions differ: expected {expected.total()}, found {found.total()}"]
    for name in sorted(name for name in expected | found if expected[name] != found[name]):
        sign = "-" if found[name] < expected[name] else "+"
        lines.append(f"{sign} {name}: expected {expected[name]}, found {found[name]}")
        lines += tallied(f"    at {x.source}" for x in report.fusions if x.name == name)
    return lines


def fail_on(differences: Sequence[str], report: Report, *advice: str) -> None:
    if not differences:
        return
    causes = [
        *(f"near miss of {x.name}{_at(x.source)}: {x.reason}" for x in report.near_misses),
        *(f"uncaptured{_at(x.source)}: {x.cause}" for x in report.uncaptured),
    ]
    if report.graph_breaks:
        causes.append(f"the call has {counted(report.graph_breaks, 'graph break')}")
    raise MismatchError("\n".join([*differences, *tallied(causes), *advice]))


def _names(expected: object, kind: str) -> list[str]:
    # Going through a dict of counts would quietly drop the counts.
    if isinstance(expected, str | Mapping) or not isinstance(expected, Iterable):
        raise GraphsplitError(
            f'expected must be a list of {kind}, such as ["demo::op"] * 4, not {expected!r}.'
        )
    return [item if isinstance(item, str) else resolve(item).name for item in expected]


def _at(source: str | None) -> str:
    return f" at {source}" if source else ""
