"""Show how two lists of names differ, with repeated layers folded."""

import difflib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from graphsplit.errors import counted

_MAX_PERIOD = 64


class Line(NamedTuple):
    sign: str
    name: str
    source: str | None = None


def diff(wanted: Sequence[str], found: Sequence[str], sources: Sequence[str | None]) -> list[str]:
    """Each of the `found` that was not wanted is shown with its source."""
    lines: list[Line] = []
    for is_equal, old, new in _aligned(wanted, found):
        lines += [Line(" " if is_equal else "-", name) for name in wanted[old]]
        if not is_equal:
            lines += map(Line, "+" * len(found), found[new], sources[new])
    return [*_folded(lines, "")]


def shared_start(first: Sequence[str], second: Sequence[str]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


def _aligned(wanted: Sequence[str], found: Sequence[str]) -> Iterator[tuple[bool, slice, slice]]:
    # difflib starts from the longest match, which among equal layers may be a few layers off.
    start = shared_start(wanted, found)
    end = shared_start(wanted[start:][::-1], found[start:][::-1])
    old, new = wanted[start : len(wanted) - end], found[start : len(found) - end]
    yield True, slice(start), slice(start)
    for tag, a, b, c, d in difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        yield tag == "equal", slice(start + a, start + b), slice(start + c, start + d)
    yield True, slice(len(wanted) - end, None), slice(len(found) - end, None)


def _folded(lines: Sequence[Line], indent: str) -> Iterator[str]:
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


def _longest_repeat(lines: Sequence[Line]) -> tuple[int, int]:
    """The period of the repetition that covers most of the first lines, and how often it comes."""
    best = 1, 1
    for period in range(1, min(len(lines) // 2, _MAX_PERIOD) + 1):
        times = 1
        while lines[times * period : (times + 1) * period] == lines[:period]:
            times += 1
        if times > 1 and period * times > best[0] * best[1]:
            best = period, times
    return best
