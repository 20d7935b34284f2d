"""Diff two listings of calls by what they compute, whatever their values are named.

One new input or call renumbers the names after it, so a diff of the text would bury the change.
"""

import re
from dataclasses import dataclass, field

from graphsplit.viewer.repeats import Hunk, changes_between, folded_hunks

# The space tells a comment from a directive in Inductor's C++.
_COMMENT = re.compile(r"(^|\s)# .*")
_DECLARATION = re.compile(r"([\w.]+): ([^=]*)")
_ASSIGNMENT = re.compile(r"(\w+)(?:: ([^=]*))? = (.*)")
# A name that is neither a keyword argument, a function, nor part of a string or a number.
_NAME = re.compile(r"""'[^']*'|"[^"]*"|(?<![\w.])([A-Za-z_][\w.]*+)(?![=\w])""")
# These inputs are numbered in order, so only their uses tell which is which.
_NUMBERED = re.compile(r"(input_|[su])\d+")
_DYNAMO_PATH = re.compile(r"\b(?:[lLgG]_)?(\w+_(?:modules|parameters|buffers)_\w*?)_?\b")
_DYNAMO_STEP = re.compile(r"_+(?:modules|parameters|buffers)_")


def without_comments(code: str) -> str:
    """Strip comments, which hold paths and line numbers, and blank lines."""
    lines = (_COMMENT.sub("", line).rstrip() for line in code.split("\n"))
    return "\n".join(filter(None, lines))


@dataclass
class _Call:
    line: int
    text: str
    name: str | None
    type: str
    pattern: str
    """The call with `_` for each operand. A weight keeps its name."""
    operands: list[str]


@dataclass
class _ParsedListing:
    inputs: dict[str, str] = field(default_factory=dict)
    """The type of each input."""
    calls: list[_Call] = field(default_factory=list)


@dataclass
class CallChanges:
    calls: list[Hunk]
    types: list[tuple[str, str]]
    """Each distinct change of type among the values that both listings have."""


def compare_calls(before: str, after: str) -> CallChanges:
    if before == after:
        return CallChanges([], [])
    old, new = _parse(before), _parse(after)
    patterns = [[call.pattern for call in listing.calls] for listing in (old, new)]
    changes = list(changes_between(*patterns))
    removed = {place for places, _ in changes for place in places}
    added = {place for _, places in changes for place in places}
    kept = zip(
        (place for place in range(len(old.calls)) if place not in removed),
        (place for place in range(len(new.calls)) if place not in added),
        strict=True,
    )
    # Calls with one pattern still differ if their operands do not correspond.
    named = (
        name for name in old.inputs.keys() & new.inputs.keys() if not _NUMBERED.fullmatch(name)
    )
    partners = {name: name for name in named}
    sources = dict(partners)
    types: dict[tuple[str, str], None] = {}
    for old_place, new_place in kept:
        first, second = old.calls[old_place], new.calls[new_place]
        pairs = list(zip(first.operands, second.operands, strict=False))
        if any(partners.get(a, b) != b or sources.get(b, a) != a for a, b in pairs):
            changes.append((range(old_place, old_place + 1), range(new_place, new_place + 1)))
            pairs = []
        types.update({(old.inputs.get(a, ""), new.inputs.get(b, "")): None for a, b in pairs})
        types[first.type, second.type] = None
        for a, b in [*pairs, *([(first.name, second.name)] if first.name and second.name else [])]:
            partners[a], sources[b] = b, a
    changes.sort(key=lambda change: (change[0].start, change[1].start))
    texts = ([call.text for call in listing.calls] for listing in (old, new))
    found = folded_hunks(changes, *texts, context=0)
    for hunk in found:  # So far it counts calls, and not lines.
        hunk.line = old.calls[min(hunk.line, len(old.calls)) - 1].line if old.calls else 1
    return CallChanges(found, [(a, b) for a, b in types if a and b and a != b])


def _parse(text: str) -> _ParsedListing:
    listing, known = _ParsedListing(), set[str]()
    operands: list[str] = []

    def blanked(match: re.Match[str]) -> str:
        """Find the operand at the start of a dotted name, such as `x.cos` or `net.0.weight.t`."""
        name = match[1] or ""
        while name and name not in known:
            name = name.rpartition(".")[0]
        if not name or (name == match[0] and match.string.startswith("(", match.end())):
            return match[0]
        operands.append(name)
        return match[0] if "." in name else "_" + match[0].removeprefix(name)

    for number, whole in enumerate(_DYNAMO_PATH.sub(_dotted, text).split("\n"), 1):
        if not (line := without_comments(whole)):
            continue
        if declaration := _DECLARATION.fullmatch(line):
            listing.inputs[declaration[1]] = declaration[2]
            known.add(declaration[1])
            continue
        assignment = _ASSIGNMENT.fullmatch(line)
        name, kind, expression = assignment.groups() if assignment else (None, "", line)
        operands = []
        pattern = _NAME.sub(blanked, expression)
        shown = (f"{name} = {expression}" if name else expression) + whole[len(line) :]
        listing.calls.append(_Call(number, shown, name, kind or "", pattern, operands))
        known.update([name] if name else [])
    return listing


def _dotted(match: re.Match[str]) -> str:
    """Turn Dynamo's `l_self_modules_up_parameters_bias_` into `self.up.bias`."""
    return _DYNAMO_STEP.sub(".", match[1])
