"""`assert_splits` and `assert_fusions`: check where a model is split, and what is fused."""

import difflib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from graphsplit.debug.report import Report
from graphsplit.errors import GraphsplitError, counted
from graphsplit.frontend.explain import explain
from graphsplit.testing.comparison import MismatchError, as_arguments, tallied
from graphsplit.utils.targets import resolve

__tracebackhide__ = True

_OTHER_CUTS = "the split points match, but the model has other cuts (`strict=False` allows them)"

_MAX_PERIOD = 64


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
        f"split points differ from number {_common_prefix(wanted, found) + 1} on: "
        f"expected {len(wanted)}, found {len(found)} (- missing, + unexpected)"
    )
    return [headline, *_diff(wanted, found, [point.source for point in report.split_points])]


def fusion_differences(wanted: Sequence[str], report: Report) -> list[str]:
    """Describe how the fusions differ. Their order is ignored, since it depends on the mode."""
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
    """Raise if there are any differences, and add what the report says of their causes."""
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
    # Iterating over a dict of counts would silently drop the counts.
    if isinstance(expected, str | Mapping) or not isinstance(expected, Iterable):
        raise GraphsplitError(
            f'expected must be a list of {kind}, such as ["demo::op"] * 4, not {expected!r}.'
        )
    return [item if isinstance(item, str) else resolve(item).name for item in expected]


def _at(source: str | None) -> str:
    return f" at {source}" if source else ""


class _DiffLine(NamedTuple):
    sign: str
    name: str
    source: str | None = None


def _diff(wanted: Sequence[str], found: Sequence[str], sources: Sequence[str | None]) -> list[str]:
    """Return a diff with repeated layers folded. An unexpected name is shown with its source."""
    lines: list[_DiffLine] = []
    for is_equal, old, new in _aligned(wanted, found):
        lines += [_DiffLine(" " if is_equal else "-", name) for name in wanted[old]]
        if not is_equal:
            lines += map(_DiffLine, "+" * len(found), found[new], sources[new])
    return [*_folded(lines, "")]


def _common_prefix(first: Sequence[str], second: Sequence[str]) -> int:
    """Return the length of the common prefix."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


def _aligned(wanted: Sequence[str], found: Sequence[str]) -> Iterator[tuple[bool, slice, slice]]:
    # difflib starts from the longest match, which among equal layers may be a few layers off.
    start = _common_prefix(wanted, found)
    end = _common_prefix(wanted[start:][::-1], found[start:][::-1])
    old, new = wanted[start : len(wanted) - end], found[start : len(found) - end]
    yield True, slice(start), slice(start)
    for tag, a, b, c, d in difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        yield tag == "equal", slice(start + a, start + b), slice(start + c, start + d)
    yield True, slice(len(wanted) - end, None), slice(len(found) - end, None)


def _folded(lines: Sequence[_DiffLine], indent: str) -> Iterator[str]:
    start = 0
    while start < len(lines):
        period, times = _longest_repeat(lines[start:])
        if period == 1:
            sign, name, source = lines[start]
            repeats = f" ({times} times)" if times > 1 else ""
            yield f"{sign} {indent}{name}{repeats}" + (f"  at {source}" if source else "")
        else:
            yield f"  {indent}{counted(times, 'time')}:"
            yield from _folded(lines[start : start + period], indent + "    ")
        start += period * times


def _longest_repeat(lines: Sequence[_DiffLine]) -> tuple[int, int]:
    """Return the period and the count of the repetition that covers the longest prefix."""
    best = 1, 1
    for period in range(1, min(len(lines) // 2, _MAX_PERIOD) + 1):
        times = 1
        while lines[times * period : (times + 1) * period] == lines[:period]:
            times += 1
        if times > 1 and period * times > best[0] * best[1]:
            best = period, times
    return best
