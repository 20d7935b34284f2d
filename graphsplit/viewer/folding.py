"""Fold a model's steps into the shortest outline, in which repeated layers appear once."""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from graphsplit.viewer.records import Piece, Step

# In rows. The search costs this much for each row, and a longer block would fill a screen anyway.
_LONGEST_BLOCK = 48

Row = range
"""The positions of a piece and the eager step after it, or of one step that has no such partner."""


@dataclass(frozen=True)
class Repeat:
    times: int
    body: list["Row | Repeat"]
    """Its first round."""


Outline = list[Row | Repeat]

# Each part is a block and how often it runs in a row. A block of one that runs once is a plain row.
_Plan = tuple[tuple[tuple[int, ...], int], ...]


def outline(steps: Sequence[Step]) -> Outline:
    rows = _rows(steps)
    numbers: dict[Hashable, int] = {}
    keys = [tuple(_identity(steps[position]) for position in row) for row in rows]
    return _unfold(tuple(numbers.setdefault(key, len(numbers)) for key in keys), rows)


def _identity(step: Step) -> Hashable:
    """Equal for steps that fold together."""
    return step.code if isinstance(step, Piece) else step


def _rows(steps: Sequence[Step]) -> list[Row]:
    rows: list[Row] = []
    for position, step in enumerate(steps):
        if position and isinstance(steps[position - 1], Piece) and not isinstance(step, Piece):
            rows[-1] = range(position - 1, position + 1)
        else:
            rows.append(range(position, position + 1))
    return rows


def _unfold(keys: tuple[int, ...], rows: Sequence[Row]) -> Outline:
    parts: Outline = []
    start = 0
    for block, times in _shortest(keys)[1]:
        first_round = rows[start : start + len(block)]
        parts.append(Repeat(times, _unfold(block, first_round)) if times > 1 else rows[start])
        start += len(block) * times
    return parts


@functools.cache
def _shortest(keys: tuple[int, ...]) -> tuple[int, _Plan]:
    """The fewest rows that spell `keys`, and how.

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
