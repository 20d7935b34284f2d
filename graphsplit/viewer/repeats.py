"""Fold what repeats from layer to layer, in a model's steps and in diffs of its code."""

import bisect
import difflib
import functools
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from graphsplit.viewer.schema import PieceRecord, StepRecord

# The longest block, in rows. The search costs this much for each row, and a longer block would
# fill a screen anyway.
_LONGEST_BLOCK = 48

OutlineRow = range
"""The positions of a piece and the eager step after it, or of one step that has no such partner."""

_CONTEXT = 2
# difflib is quadratic or worse, so it only gets the gaps between anchors, and only small ones.
_LARGEST_GAP = 250_000
# What tells one layer's names from the next: `linear_12`, `layers_3_`, `linear` for the first.
_NUMBERING = re.compile(r"_\d+|(?<=[A-Za-z])\d+|(?<=[A-Za-z]\.)\d+")

# A range of old lines, and the range of new lines that replaces it.
Change = tuple[range, range]


@dataclass(frozen=True)
class RepeatedBlock:
    """A block of rows that runs several times in succession."""

    times: int
    body: list["OutlineRow | RepeatedBlock"]
    """The first repetition."""


Outline = list[OutlineRow | RepeatedBlock]

# Each part is a block and its repeat count. A block of one row that runs once is a plain row.
_FoldPlan = tuple[tuple[tuple[int, ...], int], ...]


def outline(steps: Sequence[StepRecord]) -> Outline:
    """Fold steps into the shortest outline, in which repeated layers appear once."""
    rows = _rows(steps)
    numbers: dict[Hashable, int] = {}
    keys = [tuple(_identity(steps[position]) for position in row) for row in rows]
    return _unfold(tuple(numbers.setdefault(key, len(numbers)) for key in keys), rows)


def _identity(step: StepRecord) -> Hashable:
    """Return a key that is equal for steps that fold together."""
    return step.code if isinstance(step, PieceRecord) else step


def _rows(steps: Sequence[StepRecord]) -> list[OutlineRow]:
    rows: list[OutlineRow] = []
    for position, step in enumerate(steps):
        if (
            position
            and isinstance(steps[position - 1], PieceRecord)
            and not isinstance(step, PieceRecord)
        ):
            rows[-1] = range(position - 1, position + 1)
        else:
            rows.append(range(position, position + 1))
    return rows


def _unfold(keys: tuple[int, ...], rows: Sequence[OutlineRow]) -> Outline:
    parts: Outline = []
    start = 0
    for block, times in _shortest(keys)[1]:
        first_round = rows[start : start + len(block)]
        parts.append(
            RepeatedBlock(times, _unfold(block, first_round)) if times > 1 else rows[start]
        )
        start += len(block) * times
    return parts


@functools.cache
def _shortest(keys: tuple[int, ...]) -> tuple[int, _FoldPlan]:
    """Return the fewest rows that can stand for `keys`, and the plan that gives them.

    Taking the first repeat from the left would start in the middle of a block after an odd layer.
    """
    size = len(keys)
    lengths = [0] * (size + 1)
    choices = [(1, 1)] * size
    # For each period, how many keys from `start` on equal the key that far after them.
    matched = [0] * (_LONGEST_BLOCK + 1)
    for start in reversed(range(size)):
        lengths[start] = 1 + lengths[start + 1]
        for period in range(1, min(_LONGEST_BLOCK, size - start - 1) + 1):
            matched[period] = matched[period] + 1 if keys[start] == keys[start + period] else 0
            if (times := 1 + matched[period] // period) > 1:
                block = keys[start : start + period]
                length = _shortest(block)[0] + lengths[start + period * times]
                if length < lengths[start]:
                    lengths[start], choices[start] = length, (period, times)
    plan, start = [], 0
    while start < size:
        period, times = choices[start]
        plan.append((keys[start : start + period], times))
        start += period * times
    return lengths[0], tuple(plan)


@dataclass
class Hunk:
    """A group of nearby changes, with the lines around them."""

    line: int
    """The first line in the old text, counted from 1. It is 0 where lines have no order."""
    lines: list[str]
    """The lines, each starting with "-", "+" or a space."""
    times: int = 1
    """The number of hunks that are equal to this one but for their numbers, itself included."""


def hunks(before: str, after: str) -> list[Hunk]:
    """Diff two long, repetitive texts. A change that recurs in each layer is given once."""
    if before == after:
        return []
    old, new = before.split("\n"), after.split("\n")
    return folded_hunks(changes_between(old, new), old, new, context=_CONTEXT)


def folded_hunks(
    changes: Iterable[Change], old: list[str], new: list[str], *, context: int
) -> list[Hunk]:
    """Return the hunks of these changes. Those that differ only in their names' numbers fold."""
    folded: dict[str, Hunk] = {}
    for group in _nearby(changes, context):
        hunk = _hunk(group, old, new, context)
        changed = "\n".join(line for line in hunk.lines if not line.startswith(" "))
        if (first := folded.setdefault(_NUMBERING.sub("", changed), hunk)) is not hunk:
            first.times += 1
    return list(folded.values())


def changes_between(old: list[str], new: list[str]) -> Iterator[Change]:
    old_start = new_start = 0
    for old_end, new_end in [*_anchors(old, new), (len(old), len(new))]:
        removed, added = old[old_start:old_end], new[new_start:new_end]
        if removed != added and len(removed) * len(added) > _LARGEST_GAP:
            yield from _coarse_changes(removed, added, old_start, new_start)
        elif removed != added:
            matcher = difflib.SequenceMatcher(None, removed, added, autojunk=False)
            for tag, a, b, c, d in matcher.get_opcodes():
                if tag != "equal":
                    yield range(old_start + a, old_start + b), range(new_start + c, new_start + d)
        old_start, new_start = old_end + 1, new_end + 1


def _coarse_changes(old: list[str], new: list[str], first: int, second: int) -> Iterator[Change]:
    """Pair the lines of a large gap in order, if they are as many. Else all of it has changed."""
    if len(old) != len(new):
        yield range(first, first + len(old)), range(second, second + len(new))
        return
    for place in (place for place, line in enumerate(old) if line != new[place]):
        yield range(first + place, first + place + 1), range(second + place, second + place + 1)


def _anchors(old: list[str], new: list[str]) -> list[tuple[int, int]]:
    """Return the longest ordered chain of lines that are unique in both texts (patience diff)."""
    in_old, in_new = Counter(old), Counter(new)
    places = {line: place for place, line in enumerate(new) if in_new[line] == in_old[line] == 1}
    pairs = [(place, places[line]) for place, line in enumerate(old) if line in places]
    # The best last pair for a chain of each length, and the pair that comes before each pair.
    ends: list[int] = []
    previous: list[int] = []
    for index, (_, place) in enumerate(pairs):
        length = bisect.bisect(ends, place, key=lambda end: pairs[end][1])
        previous.append(ends[length - 1] if length else -1)
        ends[length : length + 1] = [index]
    chain, index = [], ends[-1] if ends else -1
    while index >= 0:
        chain.append(pairs[index])
        index = previous[index]
    return chain[::-1]


def _nearby(changes: Iterable[Change], context: int) -> list[list[Change]]:
    groups: list[list[Change]] = []
    for change in changes:
        if groups and change[0].start - groups[-1][-1][0].stop <= 2 * context:
            groups[-1].append(change)
        else:
            groups.append([change])
    return groups


def _hunk(changes: list[Change], old: list[str], new: list[str], context: int) -> Hunk:
    start = position = max(changes[0][0].start - context, 0)
    lines = []
    for removed, added in changes:
        lines += [f" {line}" for line in old[position : removed.start]]
        lines += [f"-{old[place]}" for place in removed]
        lines += [f"+{new[place]}" for place in added]
        position = removed.stop
    lines += [f" {line}" for line in old[position : position + context]]
    return Hunk(start + 1, lines)
