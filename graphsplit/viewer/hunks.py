"""Diffs of long, repetitive texts. A change that recurs in each layer is given once."""

import bisect
import difflib
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

_CONTEXT = 2
# difflib is quadratic or worse, so it only gets the gaps between anchors, and only small ones.
_LARGEST_GAP = 250_000
# What tells one layer's names from the next: `linear_12`, `layers_3_`, `linear` for the first.
_NUMBERING = re.compile(r"_?\d+")

# A range of old lines, and the range of new lines that replaces it.
_Change = tuple[range, range]


@dataclass
class Hunk:
    line: int
    """Where it starts in the old text, from 1."""
    lines: list[str]
    """Each starts with "-", "+" or a space."""
    times: int = 1
    """How many hunks differ from this one in their numbers alone."""


def hunks(before: str, after: str) -> list[Hunk]:
    if before == after:
        return []
    old, new = before.split("\n"), after.split("\n")
    folded: dict[str, Hunk] = {}
    for group in _nearby(_changes(old, new)):
        hunk = _hunk(group, old, new)
        changed = "\n".join(line for line in hunk.lines if not line.startswith(" "))
        if (first := folded.setdefault(_NUMBERING.sub("", changed), hunk)) is not hunk:
            first.times += 1
    return list(folded.values())


def _changes(old: list[str], new: list[str]) -> Iterator[_Change]:
    old_start = new_start = 0
    for old_end, new_end in [*_anchors(old, new), (len(old), len(new))]:
        removed, added = old[old_start:old_end], new[new_start:new_end]
        if removed != added and len(removed) * len(added) > _LARGEST_GAP:
            yield range(old_start, old_end), range(new_start, new_end)
        elif removed != added:
            matcher = difflib.SequenceMatcher(None, removed, added, autojunk=False)
            for tag, a, b, c, d in matcher.get_opcodes():
                if tag != "equal":
                    yield range(old_start + a, old_start + b), range(new_start + c, new_start + d)
        old_start, new_start = old_end + 1, new_end + 1


def _anchors(old: list[str], new: list[str]) -> list[tuple[int, int]]:
    """The longest ordered chain of lines that each text has once, as in a patience diff."""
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


def _nearby(changes: Iterator[_Change]) -> list[list[_Change]]:
    groups: list[list[_Change]] = []
    for change in changes:
        if groups and change[0].start - groups[-1][-1][0].stop <= 2 * _CONTEXT:
            groups[-1].append(change)
        else:
            groups.append([change])
    return groups


def _hunk(changes: list[_Change], old: list[str], new: list[str]) -> Hunk:
    start = position = max(changes[0][0].start - _CONTEXT, 0)
    lines = []
    for removed, added in changes:
        lines += [f" {line}" for line in old[position : removed.start]]
        lines += [f"-{old[place]}" for place in removed]
        lines += [f"+{new[place]}" for place in added]
        position = removed.stop
    lines += [f" {line}" for line in old[position : position + _CONTEXT]]
    return Hunk(start + 1, lines)
